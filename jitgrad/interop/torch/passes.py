"""The compiled passes behind a PyTorch operation. Only arrays get here; the tensors stay with the caller.

One kernel runs the function and gives what its derivatives will need, and others run later on those values
alone. So they see no later change to a global, and repeat no draw, print or callback.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitgrad.api.closed import Closed
from jitgrad.api.compiled import Compiled
from jitgrad.api.products import Pullback, jvp, vjp
from jitgrad.api.staging import Transform, trace_for_derivative
from jitgrad.errors import TraceError
from jitgrad.ir import blocks
from jitgrad.ir.dataflow import prune
from jitgrad.tracing import trees
from jitgrad.tracing.arrays import atom_of
from jitgrad.tracing.bodies import Body
from jitgrad.tracing.calls import call
from jitgrad.tracing.capture import Reference
from jitgrad.tracing.state import open_ended
from jitgrad.tracing.structure import is_numeric
from jitgrad.tracing.values import Array


class Slot(int):
    """Stands in the arguments for the array with this position."""


class Holder(NamedTuple):
    """An argument with slots in it. Other containers are handed on as they are."""

    tree: Any


@dataclass(frozen=True)
class Forward(Transform):
    """`(arrays, tracked, kwargs, *args)` to the value alone, or if any array is tracked, to
    `(value, derivatives, kept arrays, kept scalars)`. What `derivatives` calls `saved` is the given arrays, then those.
    """

    name = "to_torch"

    def inline(self, arrays: Sequence[Any], tracked: Sequence[bool], kwargs: dict[str, Any], /, *args: Any) -> Any:
        wrt = [k for k, is_tracked in enumerate(tracked) if is_tracked]

        def run(*primals: Any) -> Any:
            fill = functools.partial(_filled, _replaced(arrays, wrt, primals))
            value = call(self.function, *map(fill, args), **{name: fill(arg) for name, arg in kwargs.items()})
            # A scalar would come back from a GPU, where an array stays.
            return trees.map_leaves(lambda leaf: Array.new(atom_of(leaf)) if is_numeric(leaf) else leaf, value)

        if not wrt:
            return run()
        atoms = list(map(atom_of, arrays))
        with open_ended():
            body, _ = trace_for_derivative(run, [arrays[k] for k in wrt], "to_torch", has_aux=False)
        primals = [Array.new(atoms[k]) for k in wrt]
        value, pullback = call(vjp, functools.partial(_inlined, body), *primals)
        pure = blocks.bound(prune(body.block, keep_effects=False), [atoms[k] for k in wrt])
        function, captured = (None, ()) if any(node.is_ordered for node in pure.nodes) else Closed.of(pure)

        needed = {_identity(item): item for item in (*pullback.residuals, *captured) if _identity(item) not in atoms}
        kept_arrays = [item for item in needed.values() if isinstance(item, Array)]
        kept_scalars = [item for item in needed.values() if not isinstance(item, Array)]
        order = [*atoms, *map(_identity, (*kept_arrays, *kept_scalars))]
        residual_places, captured_places = (
            [order.index(_identity(x)) for x in xs] for xs in (pullback.residuals, captured)
        )
        derivatives = Derivatives(wrt, pullback.backward, residual_places, function, captured_places)
        return value, derivatives, kept_arrays, kept_scalars


def _filled(arrays: Sequence[Any], argument: Any) -> Any:
    if type(argument) is Holder:
        return trees.map_leaves(functools.partial(_filled, arrays), argument.tree)
    return arrays[argument] if type(argument) is Slot else argument


def _replaced(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, others, strict=True))
    return [changes.get(k, item) for k, item in enumerate(items)]


def _inlined(body: Body, *primals: Any) -> Any:
    return body.rebuilt(blocks.call(body.block, map(atom_of, primals)))[0]


def _identity(item: Any) -> Any:
    return item.source if isinstance(item, Reference) else atom_of(item)


class Derivatives:
    """Of one trace, in the saved arrays at the places `wrt`. Each is compiled when it is first needed."""

    is_closed = True

    def __init__(
        self,
        wrt: Sequence[int],
        backward: Any,
        residual_places: Sequence[int],
        function: Closed | None,
        captured_places: Sequence[int],
    ) -> None:
        """`function` computes the results again from the saved values. It is None if that would repeat an effect."""
        self.wrt, self.backward, self.residual_places = wrt, backward, residual_places
        self.function, self.captured_places = function, captured_places

    @functools.cached_property
    def gradients(self) -> Any:
        """`(saved, cotangent)` to a tuple. It uses the residuals, which hide how they depend on the arguments."""
        return Compiled(Transform(self._from_residuals)).dispatch

    @functools.cached_property
    def differentiable_gradients(self) -> Any:
        """The `Forward` of a function like `gradients`."""
        return Compiled(Forward(self._pulled_back)).dispatch

    @functools.cached_property
    def differentiable_tangents(self) -> Any:
        """The `Forward` of a function from `(saved, tangents)` to the value's tangent."""
        return Compiled(Forward(self._pushed_forward)).dispatch

    def _from_residuals(self, saved: Sequence[Any], cotangent: Any) -> Any:
        return self.backward.inline([saved[k] for k in self.residual_places], cotangent)

    def _pulled_back(self, saved: Sequence[Any], cotangent: Any) -> Any:
        _, pullback = call(vjp, functools.partial(self._again, saved), *(saved[k] for k in self.wrt))
        return call(Pullback.__call__, pullback, cotangent)

    def _pushed_forward(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return call(jvp, functools.partial(self._again, saved), [saved[k] for k in self.wrt], tangents)[1]

    def _again(self, saved: Sequence[Any], *primals: Any) -> Any:
        if self.function is None:
            raise TraceError(
                "create_graph=True and forward mode run the function again, which would repeat a draw or a callback.",
                "Get those values outside the function, and pass them in.",
            )
        values = _replaced(saved, self.wrt, primals)
        results = self.function.call([values[k] for k in self.captured_places], (), "")
        return self.backward.outputs.build(map(Array.new, results))
