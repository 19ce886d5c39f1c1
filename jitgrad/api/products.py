"""Products of a Jacobian or a Hessian with a vector: `jvp`, `vjp` and `hvp`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

from jitgrad.api.closed import Closed
from jitgrad.api.compiled import Compiled, call_compiled, decorate
from jitgrad.api.function import Function
from jitgrad.api.gradient import Gradient
from jitgrad.api.singular_points import (
    Differentiated,
    differentiate_safely,
    emit_with_limit,
    get_current_order,
    is_taking_limits,
    needs_limit,
    prepare_block,
    reject_markers,
)
from jitgrad.api.staging import Transform, direction, flatten_differentiable, trace_for_derivative
from jitgrad.autodiff.forward import push_forward
from jitgrad.autodiff.reverse import pull_back_at, pull_back_later
from jitgrad.autodiff.singular.markers import remove_markers
from jitgrad.ir import blocks
from jitgrad.ir.nodes import Block
from jitgrad.ir.values import Atom, is_inexact
from jitgrad.tracing.arrays import atom_of
from jitgrad.tracing.calls import call
from jitgrad.tracing.state import current, open_ended
from jitgrad.tracing.structure import Structure, like
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, result


def jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`(fun(*primals), its derivative along the tangents)`, and then `aux` if the function returns `(value, aux)`.

    `tangents` has the structure and shapes of `primals`. The caller's arrays are never changed.
    """
    return call_compiled(jvp, fun, primals, tangents, has_aux)


@implements(jvp)
def _jvp(fun: Any, primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    return _push_tangents(fun, primals, tangents, has_aux, is_hessian=False)


def _push_tangents(fun: Any, primals: Any, tangents: Any, has_aux: bool, is_hessian: bool) -> Any:
    """If `is_hessian`, `fun` returns a gradient, and as its auxiliary result the value that was differentiated."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes its primals and tangents as tuples, with one item per argument")
    leaves, structure = flatten_differentiable(primals)
    arguments = list(map(atom_of, leaves))
    given = [
        direction(t, x, "a tangent") for t, x in zip(structure.match(tangents, "tangents"), arguments, strict=True)
    ]
    body, count = trace_for_derivative(lambda *xs: call(fun, *structure.build(xs)), leaves, "jvp", has_aux)

    def differentiate(block: Block, at: Sequence[Atom]) -> Differentiated:
        results, changes = push_forward(block, at, given)
        changes = [change if is_inexact(change) else direction(None, change, "") for change in changes[:count]]
        return Differentiated(results[count:] if is_hessian else results[:count], changes, results)

    _, changes, results = differentiate_safely(body.block, arguments, differentiate, count)
    value, aux = body.rebuilt(results)
    return value, body.structure.children[0].build(map(like, body.leaves, changes, strict=False)), *[aux] * has_aux


@dataclass(frozen=True)
class HessianProduct(Transform):
    name = "hvp"

    def inline(self, x: Any, v: Any, /, *args: Any, **kwargs: Any) -> Any:
        gradient = Gradient(self.function, 0, has_aux=False, keeps_value=True, is_inner=True)

        def compute_gradient_and_value(at: Any) -> Any:
            return gradient.inline(at, *args, **kwargs)[::-1]

        return _push_tangents(compute_gradient_and_value, (x,), (v,), has_aux=True, is_hessian=True)[1]


def hvp(
    fun: Callable[..., Any] | None = None, *, memory_limit: float | None = None, device: str | None = None
) -> Function:
    """Compile `(x, v, *args)` to the Hessian of `fun(x, *args)` in `x`, times `v`, as SciPy's `hessp` is called."""
    return decorate(fun, HessianProduct, memory_limit, device)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`(fun(*primals), pullback)`, and then `aux` if the function returns `(value, aux)`.

    `pullback(cotangent)` gives a tuple with a gradient for each primal. It holds copies of what it
    needs, so it can be called many times, and does not see later changes.
    """
    return call_compiled(vjp, fun, *primals, has_aux=has_aux)


@implements(vjp)
def _vjp(fun: Any, *primals: Any, has_aux: bool = False) -> Any:
    leaves, structure = flatten_differentiable(primals)
    with open_ended():
        body, count = trace_for_derivative(lambda *xs: call(fun, *structure.build(xs)), leaves, "vjp", has_aux)
    seeded = [k < count and is_inexact(atom) for k, atom in enumerate(body.block.results)]
    results, block = _split_pullback(body.block, list(map(atom_of, leaves)), seeded, count)
    closed, residuals = Closed.of(block)
    arrays = [isinstance(leaf, Array) for leaf in leaves]
    value, aux = body.rebuilt(results)
    backward = _Backward(closed, body.structure.children[0], seeded[:count], structure, arrays)
    return value, Pullback(backward, residuals), *[aux] * has_aux


def _split_pullback(
    block: Block, arguments: Sequence[Atom], seeded: Sequence[bool], count: int
) -> tuple[Sequence[Atom], Block]:
    """Emit the forward pass. Return its results, and a block from their cotangents to the gradients."""
    marked = prepare_block(block, block.params, count, get_current_order(), marks_infinities=True)
    if not needs_limit(marked) or any(node.is_ordered for node in marked.block.nodes):
        if is_taking_limits():
            marked = marked._replace(block=reject_markers(marked.block))
        results, backward = pull_back_later(marked.block, arguments, seeded)
        return results, remove_markers(backward)

    def pull_back_with_limit(*cotangents: Atom) -> Sequence[Atom]:
        given = iter(cotangents)
        seeds = [next(given) if is_seeded else None for is_seeded in seeded]

        def differentiate(function: Block, at: Sequence[Atom]) -> Differentiated:
            values, gradients = pull_back_at(function, at, [True] * len(at), seeds)
            return Differentiated(values[:count], gradients)

        return emit_with_limit(marked, arguments, differentiate).derivatives

    results = blocks.call(marked.block, arguments)
    return results, remove_markers(blocks.build(compress(results, seeded), pull_back_with_limit))


class _Backward:
    """The part of a pullback that is the same for every call of one trace."""

    is_closed = True

    def __init__(
        self, closed: Closed, outputs: Structure, seeded: Sequence[bool], inputs: Structure, arrays: Sequence[bool]
    ) -> None:
        self.closed, self.outputs, self.seeded, self.inputs, self.arrays = closed, outputs, seeded, inputs, arrays

    def inline(self, residuals: Sequence[Any], cotangent: Any) -> Any:
        pairs = zip(self.outputs.match(cotangent, "the cotangent"), self.seeded, strict=True)
        given = [value for value, is_seeded in pairs if is_seeded]
        gradients = self.closed.call(residuals, given, "a cotangent")
        return self.inputs.build((Array.new if a else result)(g) for a, g in zip(self.arrays, gradients, strict=True))

    @functools.cached_property
    def compiled(self) -> Any:
        return Compiled(_Pulling(self.inline)).dispatch


class _Pulling(Transform):
    def entered(self) -> Any:
        return self

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args)


class Pullback(NamedTuple):
    backward: _Backward
    residuals: tuple[Any, ...]

    def __call__(self, cotangent: Any) -> Any:
        return self.backward.compiled(self.residuals, cotangent)


@implements(Pullback.__call__)
def _pull(self: Pullback, cotangent: Any) -> Any:
    return current.outside.pin(self.backward).inline(self.residuals, cotangent)
