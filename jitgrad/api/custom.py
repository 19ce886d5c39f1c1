"""Derivative rules that users give."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from jitgrad.api.callbacks import call_outside
from jitgrad.api.marks import Marked
from jitgrad.api.recording import user_location
from jitgrad.api.staging import direction
from jitgrad.errors import TraceError
from jitgrad.ir import blocks
from jitgrad.ir.builder import cursor, located
from jitgrad.ir.dataflow import dependents, prune, slice_of
from jitgrad.ir.nodes import Block
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, in_order, is_inexact
from jitgrad.ops.elementwise import is_value
from jitgrad.ops.rules import Ruled
from jitgrad.tracing.arrays import atom_of, dtype_of
from jitgrad.tracing.bodies import Body, trace_body
from jitgrad.tracing.calls import call, default_of
from jitgrad.tracing.recorded import recordable
from jitgrad.tracing.source import signature_of
from jitgrad.tracing.state import current, open_ended
from jitgrad.tracing.structure import Structure, flatten, like
from jitgrad.tracing.table import implements
from jitgrad.tracing.trace import location_of
from jitgrad.tracing.values import Array, result

Function = Callable[..., Any]


class Custom(Marked):
    """A function with rules for its derivatives. Its results are copies, also outside compiled code."""

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        super().__init__(fun)
        self.nondiff_argnums = tuple(sorted(nondiff_argnums))
        self.jvp: Function | None = None
        self.partials: tuple[Function | None, ...] | None = None
        self.fwd: Function | None = None
        self.bwd: Function | None = None

    @recordable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return copy.deepcopy(self.fun(*args, **kwargs))

    def defjvp(self, jvp: Function) -> Function:
        """`jvp(*nondiff arguments, primals, tangents)` gives the result and its tangent. Reverse mode follows."""
        self.jvp, self.partials = jvp, None
        return jvp

    def defjvps(self, *partials: Function | None) -> None:
        """For each argument, `partial(tangent, result, *primals)` gives its share of the result's tangent."""
        self.jvp, self.partials = None, partials

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*arguments)` gives `(result, residuals)`.

        `bwd(*nondiff arguments, residuals, cotangent)` gives a tuple with a gradient, or None, for each other argument.
        """
        self.fwd, self.bwd = fwd, bwd


class _Decorator(Custom):
    """Without a function, a decorator, so that options can be given first."""

    def __new__(cls, fun: Function | None = None, nondiff_argnums: Sequence[int] = ()) -> Any:
        return functools.partial(cls, nondiff_argnums=nondiff_argnums) if fun is None else super().__new__(cls)

    def __init__(self, fun: Function | None = None, nondiff_argnums: Sequence[int] = ()) -> None:
        if not callable(fun):
            raise TypeError(f"expected a function, got a {type(fun).__name__}; options are passed by keyword")
        super().__init__(fun, nondiff_argnums)

    def __getnewargs__(self) -> tuple[Any]:
        return (...,)  # Anything but None, so that copying and unpickling get an instance.


class custom_jvp(_Decorator):
    """Decorate a function, then give its forward rule to `defjvp` or `defjvps`."""


class custom_vjp(_Decorator):
    """Decorate a function, then give its reverse rule to `defvjp`."""


class Primitive(Custom):
    """A new operation, which runs as plain Python on NumPy values. `defjvp` or `defvjp` gives it a derivative.

    `like(*args)` gives a value with the result's structure, shapes and dtypes; by default, the first argument.
    """

    def __init__(
        self, name: str, evaluate: Function, like: Function | None = None, nondiff_argnums: Sequence[int] = ()
    ) -> None:
        super().__init__(evaluate, nondiff_argnums)
        self.__name__, self.like = name, like


class _Application:
    """One call of a custom function in a trace."""

    def __init__(self, custom: Custom, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.custom, self.name = custom, str(getattr(custom, "__name__", "function"))
        self.args = _positional(self.attribute("fun"), args, kwargs)
        self.fixed = [k % len(self.args) for k in self.attribute("nondiff_argnums")]
        self.leaves, self.structure = flatten(tuple(x for k, x in enumerate(self.args) if k not in self.fixed))
        self.moving = [dtype_of(leaf).kind in "fc" for leaf in self.leaves]
        self.inputs = list(compress(self.leaves, self.moving))

    def attribute(self, name: str) -> Any:
        return current.outside.attribute(self.custom, name)

    def primals(self, given: Sequence[Any]) -> tuple[Any, ...]:
        own = iter(given)
        return self.structure.build(next(own) if m else leaf for leaf, m in zip(self.leaves, self.moving, strict=True))

    def in_order(self, primals: Sequence[Any]) -> list[Any]:
        own = iter(primals)
        return [x if k in self.fixed else next(own) for k, x in enumerate(self.args)]

    def evaluate(self, *args: Any) -> Any:
        if not isinstance(self.custom, Primitive):
            return call(self.attribute("fun"), *args)
        template = self.attribute("like")
        returned = call(template, *args) if template else args[0]
        return call_outside(self.name, self.attribute("fun"), returned, args, {})

    def trace(self, function: Function, leaves: Sequence[Any]) -> Body:
        with open_ended():
            body = trace_body(function, leaves, self.name, derivatives=-1)
        if body.writes:
            raise TraceError(f"`{self.name}` or its rule writes to an array from outside it.", "Write to a copy.")
        return body

    def apply(self) -> Any:
        if not current.order or not self.inputs:
            return self.without_rule()
        has_forward = self.attribute("jvp") or self.attribute("partials")
        if self.attribute("bwd"):
            body, ruled = self.by_reverse_rule()
            return self.marked(body, self.with_both(ruled) if has_forward else ruled)
        return self.marked(*self.by_forward_rule()) if has_forward else self.without_rule()

    def without_rule(self) -> Any:
        value = self.evaluate(*self.args)
        if not (current.order or current.is_open_ended):
            return call(copy.deepcopy, value)
        leaves, structure = flatten(value)
        atoms = list(map(atom_of, leaves))
        values = list(filter(is_inexact, atoms))
        marked = iter(Ruled(self.name, values, [*values, *map(atom_of, self.inputs)]).emit())
        return structure.build(
            like(x, next(marked)) if is_inexact(a) else x for x, a in zip(leaves, atoms, strict=True)
        )

    def marked(self, body: Body, ruled: Ruled) -> Any:
        marked = iter(replace(ruled, values=list(filter(is_inexact, ruled.values))).emit())
        atoms = [next(marked) if is_inexact(atom) else atom for atom in ruled.values]
        return body.structure.children[0].build(map(like, body.leaves, atoms, strict=False))

    def with_both(self, ruled: Ruled) -> Ruled:
        """The values of the reverse rule, and the forward rule beside it."""
        other = self.by_forward_rule()[1]
        assert ruled.backward and other.forward
        return ruled.with_rule("forward", blocks.bound(other.forward.body, other.captured))

    def forward_rule(self, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        if rule := self.attribute("jvp"):
            return _pair(call(rule, *(self.args[k] for k in self.fixed), primals, tangents), self.name, "jvp")
        value, total = call(self.custom, *self.in_order(primals)), None
        for partial, tangent in zip(self.attribute("partials"), tangents, strict=True):
            if partial:
                shares = flatten(call(partial, tangent, value, *primals))[0]
                total = shares if total is None else [a + b for a, b in zip(total, shares, strict=True)]
        return value, None if total is None else flatten(value)[1].build(total)

    def by_forward_rule(self) -> tuple[Body, Ruled]:
        count = len(self.inputs)

        def run(*given: Any) -> Any:
            own = iter(given[count:])
            zeros = (like(x, direction(None, atom_of(x), "")) for x in self.leaves)
            tangents = self.structure.build(
                next(own) if m else zero for m, zero in zip(self.moving, zeros, strict=True)
            )
            value, change = self.forward_rule(self.primals(given[:count]), tangents)
            leaves, structure = flatten(value)
            return value, _directions(structure, change, leaves, f"the tangent that the rule of `{self.name}` gives")

        copies = [like(x, atom_of(x)) if isinstance(x, Array) else x for x in self.inputs]
        body = self.trace(run, [*self.inputs, *copies])
        block, size = body.block, body.structure.children[0].size
        before, after = blocks.split(block.nodes, block.params[count:])
        late = slice_of(after, block.results[:size])
        if not late.free.isdisjoint(block.params[count:]):
            raise TraceError(f"the rule of `{self.name}` computes its result from the tangents.", "Use the primals.")
        moving = dependents(after, block.params[count:])
        if not all(change in moving or is_value(change, 0) for change in block.results[size:]):
            raise TraceError(f"the rule of `{self.name}` ignores the tangents.", "Multiply by them, or return None.")
        early, arguments = Rewriter(), list(map(atom_of, self.inputs))
        early.inline(Block(block.params[:count], tuple(before), ()), arguments)
        values = Rewriter(early.values).inline(late)
        rule = prune(Block(block.params[count:], tuple(after), block.results[size:]))
        tangent = blocks.build(arguments, lambda *tangents: early.inline(rule, tangents))
        return body, Ruled(self.name, values, arguments, _hidden(block)).with_rule("forward", tangent)

    def by_reverse_rule(self) -> tuple[Body, Ruled]:
        def run(*given: Any) -> Any:
            return _pair(call(self.attribute("fwd"), *self.in_order(self.primals(given))), self.name, "fwd")

        body, arguments = self.trace(run, self.inputs), list(map(atom_of, self.inputs))
        atoms, outputs = blocks.call(body.block, arguments), body.structure.children[0]
        values, residuals = atoms[: outputs.size], body.rebuilt(atoms, keep_weak=True)[1]

        def run_backward(*given: Any) -> Any:
            own = iter(given)
            cotangent = outputs.build(next(own) if is_inexact(y) else result(direction(None, y, "")) for y in values)
            shares = call(self.attribute("bwd"), *(self.args[k] for k in self.fixed), residuals, cotangent)
            if not isinstance(shares, tuple | list) or len(shares) != len(self.structure.children):
                count = len(self.structure.children)
                raise TypeError(f"the reverse rule of `{self.name}` must return a tuple of {count} gradients")
            return _directions(self.structure, shares, self.leaves, f"a gradient that the rule of `{self.name}` gives")

        seeds = [like(leaf, y) for leaf, y in zip(body.leaves, values, strict=False) if is_inexact(y)]
        with current.journal.trial():  # The rule may write to its own residuals.
            backward = trace_body(run_backward, seeds, self.name, derivatives=-1).block
        return body, Ruled(self.name, values, arguments, _hidden(body.block)).with_rule("backward", backward)


def _hidden(block: Block) -> list[Atom]:
    return list(filter(is_inexact, in_order(block.free)))


def _pair(returned: Any, name: str, rule: str) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(f"the `{rule}` rule of `{name}` must return a pair")
    return returned[0], returned[1]


def _directions(structure: Structure, given: Any, leaves: Sequence[Any], what: str) -> list[Any]:
    pairs = zip(structure.match(given, what), map(atom_of, leaves), strict=True)
    return [result(direction(value, atom, what)) for value, atom in pairs if is_inexact(atom)]


def _positional(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """With keywords and defaults in their places, since rules take every argument by position."""
    if not inspect.isfunction(function) and not kwargs:
        return args
    signature = signature_of(function)
    given = signature.bind(*args, **kwargs)
    if given.kwargs and any(p.kind is p.KEYWORD_ONLY or p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        raise TypeError("a function with a custom rule cannot take keyword-only arguments")
    names = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][len(args) :]
    return *args, *(kwargs[name] if name in kwargs else default_of(function, name) for name in names)


@implements(Custom.__call__)
def _apply(custom: Custom, /, *args: Any, **kwargs: Any) -> Any:
    # If it is transformed directly, no traced statement calls it.
    with located(cursor.location or location_of(custom.fun) or user_location()):
        return _Application(custom, args, kwargs).apply()


for _kind in (custom_jvp, custom_vjp, Primitive):
    implements(_kind)(_kind)
