"""`vmap`: a function of one example, run for all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from jitgrad.api.staging import Transform, finished, tidied
from jitgrad.autodiff.batching import batch
from jitgrad.errors import TraceError
from jitgrad.ir.poly import Poly, axes
from jitgrad.ir.values import Atom
from jitgrad.ops.indexing import index
from jitgrad.ops.reductions import kept
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import as_operand, extents_of, poly_of
from jitgrad.tracing.bodies import trace_body
from jitgrad.tracing.calls import call
from jitgrad.tracing.foreign import is_foreign_array
from jitgrad.tracing.structure import flatten, is_numeric
from jitgrad.tracing.values import concrete


@dataclass(frozen=True)
class Mapping(Transform):
    in_axes: Any
    out_axes: Any
    axis_size: Any
    writes = True

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        is_listed = isinstance(self.in_axes, tuple | list)
        if is_listed and len(self.in_axes) != len(args):
            raise ValueError(
                f"in_axes has {len(self.in_axes)} items, but {len(args)} arguments were passed by position"
            )
        wanted = dict(enumerate(self.in_axes if is_listed else [self.in_axes] * len(args))) | dict.fromkeys(kwargs, 0)
        given = dict(enumerate(args)) | kwargs
        prefix = {key: axis for key, axis in wanted.items() if axis is not None}
        leaves, structure = flatten({key: _as_array(given[key]) for key in prefix}, is_leaf=_takes_an_axis)
        mapped = {}
        for k, axis in enumerate(structure.match(prefix, "in_axes", True)):
            if axis is not None:
                leaves[k] = arrays.asarray(leaves[k])
                mapped[k] = _checked(axis, leaves[k])
        count = self.count([leaves[k].extents[axis] for k, axis in mapped.items()])

        def run(*rows: Any) -> Any:
            own = dict(zip(mapped, rows, strict=True))
            final = given | structure.build(own.get(k, leaf) for k, leaf in enumerate(leaves))
            before = [row.atom for row in rows]
            value = call(self.function, *(final[k] for k in range(len(args))), **{key: final[key] for key in kwargs})
            return value, {k: row for (k, row), old in zip(own.items(), before, strict=True) if row.atom != old}

        shapes = [kept(leaves[k].extents, [axis]) for k, axis in mapped.items()]
        body = trace_body(run, [leaves[k] for k in mapped], "vmap", shapes=shapes, keep_runs=False)
        if body.writes_shared:
            raise TraceError(
                "a function under vmap writes to an array that all the examples share.", "Write to a copy of it."
            )
        stacks = [_to_front(leaves[k].atom, axis, count) for k, axis in mapped.items()]
        results = batch(finished(tidied(body.block)), stacks, count, effects_per_lane=True)
        returned, written = body.structure.children
        places = [*returned.match(self.out_axes, "out_axes", True), *map(mapped.get, written.keys)]
        value, rows = body.rebuilt(
            [_placed(*parts, count) for parts in zip(results, body.block.results, places, strict=True)]
        )
        for k, contents in rows.items():
            leaves[k][...] = contents
        return value

    def count(self, extents: list[Poly]) -> Poly:
        sizes = extents if self.axis_size is None else [poly_of(self.axis_size), *extents]
        if not sizes:
            raise ValueError("vmap needs an argument to map over, or axis_size")
        for size in sizes:
            arrays.require_equal(sizes[0], size, ValueError, "vmap got axes of sizes {} and {}", sizes[0], size)
        return sizes[0]


def _as_array(value: Any) -> Any:
    """A list of numbers has no array in it to map over, so it is the array."""
    is_numbers = isinstance(value, list) and value and flatten(value)[1].size and _holds_scalars(value)
    return as_operand(value) if is_numbers else value


def _takes_an_axis(leaf: Any) -> bool:
    """Anything else, such as a string, goes whole to every example."""
    is_sequence = isinstance(leaf, Sequence | Iterator) and not isinstance(leaf, str | bytes)
    return is_numeric(leaf) or is_sequence or hasattr(leaf, "as_array") or is_foreign_array(leaf)


def _holds_scalars(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_holds_scalars, value))
    return isinstance(value, arrays.Rows) or (is_numeric(value) and not extents_of(value))


def _checked(axis: Any, leaf: Any) -> int:
    if not extents_of(leaf):
        raise ValueError("vmap cannot map over a scalar; give it None in in_axes")
    return normalize_axis_index(concrete(axis), len(leaf.extents))


def _to_front(x: Atom, axis: int, count: Poly) -> Atom:
    lane, *others = axes(len(x.shape))
    return index(x, (*others[:axis], lane, *others[axis:]), (count, *kept(x.shape, [axis])))


def _placed(stack: Atom, one: Atom, axis: Any, count: Poly) -> Atom:
    rank = len(one.shape)
    if axis is None:
        if len(stack.shape) > rank:
            raise ValueError("out_axes is None for a result that differs between the examples")
        return stack
    axis = normalize_axis_index(concrete(axis), rank + 1)
    shape, every = stack.shape[len(stack.shape) - rank :], axes(rank + 1)
    lane = [every[axis]] * (len(stack.shape) - rank)
    return index(stack, (*lane, *kept(every, [axis])), (*shape[:axis], count, *shape[axis:]))
