"""Functions whose derivatives are treated specially, with no rule from the user."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from jitgrad.ir import blocks
from jitgrad.ir.builder import cursor, region
from jitgrad.ir.dataflow import slice_of
from jitgrad.ir.values import Var, is_inexact, use
from jitgrad.ops import arithmetic
from jitgrad.ops.rules import Ruled
from jitgrad.tracing import trees
from jitgrad.tracing.calls import call
from jitgrad.tracing.recorded import recordable
from jitgrad.tracing.state import current, differentiated
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, CellState, Scalar


@recordable
def stop_gradient(x: Any) -> Any:
    """A copy of `x`, which may be nested, that differentiation treats as a constant."""
    return copy.deepcopy(x)


@implements(stop_gradient)
def _stop_gradient(x: Any) -> Any:
    def stopped(leaf: Any) -> Any:
        if isinstance(leaf, Array):
            return Array.new(arithmetic.stop_gradient(leaf.atom), leaf.is_row_major)
        return Scalar(arithmetic.stop_gradient(leaf.atom), leaf.weak) if isinstance(leaf, Scalar) else leaf

    return trees.map_leaves(stopped, x)


class Marked:
    """A decorated function, which differs from the plain one only under differentiation."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fun(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class not_differentiable(Marked):
    """Decorate a function whose results differentiation is to treat as constants. They are copies."""

    @recordable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return stop_gradient(self.fun(*args, **kwargs))


@implements(not_differentiable.__call__)
def _as_constant(marked: Marked, /, *args: Any, **kwargs: Any) -> Any:
    with differentiated(-current.order):
        return _stop_gradient(call(current.outside.attribute(marked, "fun"), *args, **kwargs))


class checkpoint(Marked):
    """Decorate a function so that the backward pass runs it again, instead of storing what it computes on the way."""

    def __init__(self, fun: Callable[..., Any], static_argnums: Any = ()) -> None:
        """`static_argnums` is JAX's option. Here any argument may be of any kind."""
        super().__init__(fun)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fun(*args, **kwargs)


@implements(checkpoint.__call__)
def _recomputed(marked: Marked, /, *args: Any, **kwargs: Any) -> Any:
    outer, journal = cursor.region, current.journal
    with region() as inside, journal.trial() as edge:
        try:
            value = call(current.outside.attribute(marked, "fun"), *args, **kwargs)
        finally:
            outer.nodes += inside.nodes
    for container in edge.touched():
        journal.assign(container, edge.state(container))
    leaves = trees.leaves(value)
    states = [
        *(c for c in edge.touched() if isinstance(c, CellState)),
        *(x.cell.state for x in leaves if isinstance(x, Array)),
    ]
    atoms = [*(state["value"] for state in states), *(x.atom for x in leaves if isinstance(x, Scalar))]
    made = {out for node in inside.nodes for out in node.outputs}
    values = [atom for atom in dict.fromkeys(atoms) if isinstance(atom, Var) and atom in made and is_inexact(atom)]
    again = slice_of(inside.nodes, values)
    if not current.order or any(node.is_ordered for node in again.nodes):  # A draw or a callback cannot be repeated.
        return value
    captured = blocks.captured_by(again)
    ruled = Ruled("checkpoint", values, list(map(use, captured)), again=blocks.close(again, captured))
    new = dict(zip(values, ruled.emit(), strict=True))
    for state in states:
        if state["value"] in new:
            journal.assign(state, {**state, "value": new[state["value"]]})
    return (
        trees.map_leaves(lambda x: Scalar(new[x.atom], x.weak) if isinstance(x, Scalar) and x.atom in new else x, value)
        if any(isinstance(x, Scalar) for x in leaves)
        else value
    )


for _kind in (not_differentiable, checkpoint):
    implements(_kind)(_kind)
