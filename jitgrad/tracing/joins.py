"""Merge the values that reach one point along two edges: two arms, or a loop's entry and back edge.

Merging gathers pairs of operands, which become the results of an `if` or the carries of a loop, and
returns a recipe that builds the merged value once the variables for those pairs exist.
"""

import copy
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.ir.builder import Region, region
from jitgrad.ir.poly import AXES, INT, ZERO, Poly, Shape, axes
from jitgrad.ir.values import Atom, Var, variable_of
from jitgrad.ops.arithmetic import cast
from jitgrad.ops.indexing import empty, index
from jitgrad.tracing.arrays import atom_of, dtype_of, has_runs, promoted
from jitgrad.tracing.integer_bounds import LoopCounters
from jitgrad.tracing.integer_joins import IntegerJoin
from jitgrad.tracing.journal import Edge
from jitgrad.tracing.layouts import Layout, get_cell_layout, get_unshared_layout, get_view_layout
from jitgrad.tracing.state import NeedsUnrolling, current, require
from jitgrad.tracing.values import NUMBERS, Array, Cell, CellState, Scalar, is_weak, scalar
from jitgrad.tracing.wide_integers import WideInteger

Recipe = Callable[[], Any]
UNBOUND, ANYTHING = object(), object()  # No value at all; a value that will never be looked at.


class Variables(dict[str, Any]):
    """The local variables of one call. Names that start with $ track pending exits."""


@dataclass(frozen=True, eq=False)
class Partial:
    """A variable that only some paths have assigned."""

    is_bound: Any
    value: Any


@dataclass(frozen=True, eq=False)
class Conflict:
    """Values that cannot be merged. This is an error only if it is used."""

    name: str
    difference: str
    may_grow: bool = False  # An array whose shape a loop changes.

    def error(self) -> NeedsUnrolling:
        remedy = "Give it a value of the same kind and shape on every path, before the loop or branch."
        if self.may_grow:
            remedy += " To collect values, append them to a list, and call np.array on it after the loop."
        return NeedsUnrolling(f"{self.name} {self.difference}, depending on data or on the iteration.", remedy)


def usable(value: Any, name: str = "an item") -> Any:
    if isinstance(value, Partial):
        require(atom_of(value.is_bound), UnboundLocalError, lambda: UnboundLocalError(f"{name} has no value yet"))
        value = value.value
    if isinstance(value, Conflict):
        raise value.error()
    if isinstance(value, tuple):
        for item in value:
            usable(item)
    return value


def _constantly(value: Any) -> Recipe:
    return lambda: value


def _describe(value: Any) -> str:
    if isinstance(value, Array):
        return f"an array of shape ({', '.join(map(repr, value.extents))})"
    return "a number" if isinstance(value, (Scalar, *NUMBERS)) else f"a {type(value).__name__}"


def _are_same(a: Any, b: Any) -> bool:
    if isinstance(a, Array) and isinstance(b, Array):
        return (a.cell, a.extents, a.coordinates) == (b.cell, b.extents, b.coordinates)
    if isinstance(a, WideInteger) or isinstance(b, WideInteger):
        return a is b
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return a.atom == b.atom and a.weak == b.weak
    return a is b or (type(a) is type(b) and isinstance(a, (str, *NUMBERS)) and repr(a) == repr(b))


class Join:
    """For a loop, which has `counters`, extents must agree between the edges, and `local` is what its body defines."""

    def __init__(
        self, edges: Sequence[Edge], regions: Sequence[Region], counters: LoopCounters | None, local: Container[Var]
    ) -> None:
        self.edges, self.regions, self.is_loop, self.local = edges, regions, counters is not None, local
        self.integers = IntegerJoin(counters)
        self.skips_first_edge = False  # After a loop that surely runs.
        self.pairs: list[tuple[Atom, Atom]] = []
        self.names: list[str] = []
        self.signature: list[Any] = []  # Equal signatures mean recipes that build alike.
        self.conflicts: list[Conflict] = []
        self.sources: list[tuple[Cell | None, ...]] = []  # For each merged array, its cell on each edge.
        self.recipes: dict[Any, Recipe] = {}
        self.atoms: Sequence[Atom] = ()
        self.built: dict[Any, Any] = {}
        self.cells: dict[int, Cell] = {}

    def supply(self, atoms: Sequence[Atom]) -> None:
        """Give the variables that the recipes are to use next."""
        self.atoms, self.built, self.cells = atoms, {}, {}

    def slot(self, name: str, on_edge: Callable[[int], Atom]) -> Recipe:
        pair = []
        for side, inside in enumerate(self.regions):
            with region(resume=inside):
                pair.append(on_edge(side))
        number = len(self.pairs)
        self.pairs.append((pair[0], pair[1]))
        self.names.append(name)
        self.signature.append((name, pair[0].dtype, pair[0].shape))
        return lambda: self.atoms[number]

    def merge(self, name: str, a: Any, b: Any) -> Recipe:
        values = (a, b)
        if _are_same(a, b) or (a is ANYTHING and b is UNBOUND):
            # Two equal views are still two objects, as `is` could tell.
            return _constantly(a.view(a.extents, axes(len(a.extents))) if isinstance(a, Array) and a is not b else a)
        if any(isinstance(v, Partial) or v is UNBOUND for v in values):
            parts = [
                (v.is_bound, v.value) if isinstance(v, Partial) else (False, ANYTHING) if v is UNBOUND else (True, v)
                for v in values
            ]
            flag, value = (self.merge(name, *pair) for pair in zip(*parts, strict=True))
            return lambda: Partial(flag(), value())
        present = [v for v in values if v is not ANYTHING]
        first = present[0]
        store = vars(first) if current.outside.is_own_object(first) else first
        if len(present) == 1 and isinstance(store, list | dict) and self.is_older(store):
            return lambda: first
        if all(isinstance(v, (Scalar, *NUMBERS)) or (isinstance(v, Array) and not v.extents) for v in present):
            boxes = [v.cell for v in present if isinstance(v, Array)]
            if len(boxes) < len(present):
                return self.scalars(name, values, present, boxes)
        if all(isinstance(v, Array) and len(v.extents) == len(first.extents) for v in present):
            key = tuple(v if v is ANYTHING else (v.cell, v.extents, v.coordinates) for v in values)
            return self.once(key, lambda: self.arrays(name, values, present))
        if all(type(v) is type(first) for v in present):
            if isinstance(first, tuple) and len(first) == len(present[-1]):
                items = self.items(name, values, range(len(first)))
                return lambda: tuple.__new__(type(first), (item() for item in items))
            if isinstance(first, list | dict) or current.outside.is_own_object(first):
                return self.once((id(a), id(b)), lambda: self.containers(name, values, present))
        if len(present) == 1 and not any(map(current.outside.holds_traced_values, present)):
            return lambda: first
        return self.conflict(name, a, b)

    def conflict(self, name: str, a: Any, b: Any) -> Recipe:
        earlier = [v for v in (a, b) if isinstance(v, Conflict)]
        shown = "the result" if name.startswith("$") else f"`{name}`"
        may_grow = self.is_loop and isinstance(a, Array | list) and isinstance(b, Array)
        conflict = earlier[0] if earlier else Conflict(shown, f"is either {_describe(a)} or {_describe(b)}", may_grow)
        self.conflicts.append(conflict)
        self.signature.append((name, "conflict"))
        return lambda: conflict

    def once(self, key: Any, make: Callable[[], Recipe]) -> Recipe:
        """Names that refer to one object on both edges go on doing so."""
        if key not in self.recipes:
            self.recipes[key] = make()
        self.signature.append(list(self.recipes).index(key))

        def build() -> Any:
            if key not in self.built:
                self.built[key] = self.recipes[key]()
            return self.built[key]

        return build

    def items(self, name: str, states: Sequence[Any], keys: Iterable[Any]) -> list[Recipe]:
        return [self.merge(name, *(s if s is ANYTHING else s[key] for s in states)) for key in keys]

    def scalars(self, name: str, values: Sequence[Any], present: Sequence[Any], boxes: Sequence[Cell]) -> Recipe:
        """`boxes` are the cells of any 0-d arrays among the values."""
        boxes = [
            *filter(lambda cell: self.is_older(cell.state), boxes),
            *(c for v in present if isinstance(v, Scalar) for c in v.boxes),
        ]
        self.signature.append(set(boxes))
        dtype, weak = promoted(*present), all(map(is_weak, present))
        self.signature.append(weak)
        current.promoted_kinds |= {dtype_of(value).kind for value in present} - {dtype.kind}
        if weak and dtype == INT and not boxes:
            return self.integers.merge(self, name, [0 if value is ANYTHING else value for value in values])

        def on_edge(side: int) -> Atom:
            value = values[side]
            if isinstance(value, Array):
                return self.read(value, side, dtype, ())
            return empty((), dtype) if value is ANYTHING else atom_of(value, dtype)

        atom = self.slot(name, on_edge)
        return lambda: Scalar(atom(), weak, boxes) if boxes else scalar(atom(), weak)

    def read(self, x: Array, side: int, dtype: np.dtype, shape: Shape) -> Atom:
        return cast(index(self.edges[side].state(x.cell.state)["value"], x.coordinates, shape), dtype)

    def is_local(self, polys: Iterable[Poly]) -> bool:
        return any(leaf in self.local for p in polys for leaf in p.leaves)

    def arrays(self, name: str, values: Sequence[Any], present: Sequence[Array]) -> Recipe:
        first, last = present[0], present[-1]
        extents = current.extents
        agree = [
            not self.is_local((m, n)) and extents.is_zero(m - n) is True
            for m, n in zip(first.extents, last.extents, strict=True)
        ]
        if self.is_loop and not all(agree):
            return self.conflict(name, *values)
        if all(agree) and (views := self.views(name, present)):
            return views
        dtype = np.result_type(*map(dtype_of, present))

        def on_edge(side: int) -> Atom:
            own = [ZERO] * len(agree) if values[side] is ANYTHING else values[side].extents
            shape = tuple(shared if same else n for shared, n, same in zip(first.extents, own, agree, strict=True))
            return empty(shape, dtype) if values[side] is ANYTHING else self.read(values[side], side, dtype, shape)

        atom, number = self.slot(name, on_edge), len(self.sources)
        cells = tuple(None if v is ANYTHING else v.cell for v in values)
        self.sources.append(cells)
        layout = self.merge_layouts(name, values, dtype, len(agree)) if current.tracks_layouts else lambda: None
        row_major, writeable = all(v.is_row_major for v in present), all(v.writeable for v in present)

        def origins(sides: Sequence[int]) -> tuple[bool, set[Cell], list[int]]:
            """Whether the result is spoiled, and the older cells and merged arrays that it may be."""
            own = {side: cell for side in sides if (cell := cells[side])}
            return (
                any(self.edges[side].state(cell.state)["spoiled"] for side, cell in own.items()),
                {c for cell in own.values() for c in (cell, *cell.rivals) if self.is_older(c.state)},
                [k for k in range(number) if any(cell.may_be(self.sources[k][side]) for side, cell in own.items())],
            )

        either, second = origins((0, 1)), origins((1,))
        self.signature.append((row_major, writeable, either))

        def build() -> Array:
            value, (spoiled, older, siblings) = atom(), second if self.skips_first_edge else either
            extents.ranges.update(
                {
                    var: (ZERO, None)
                    for n in value.shape
                    if (var := variable_of(n)) and var not in extents.ranges and n not in first.extents
                }
            )
            cell = self.cells[number] = Cell(value, row_major)
            cell.state["spoiled"], cell.is_merged, cell.layout = spoiled, True, layout()
            cell.rival(*older, *(self.cells[k] for k in siblings if k in self.cells))
            return Array(cell, value.shape, axes(len(value.shape)), writeable)

        return build

    def merge_layouts(self, name: str, values: Sequence[Any], dtype: np.dtype, rank: int) -> Recipe:
        layouts = [
            (value is not ANYTHING and value.dtype == dtype and get_view_layout(value, get_cell_layout(value.cell)))
            or get_unshared_layout(rank)
            for value in values
        ]
        pairs = zip(*(layout.flatten() for layout in layouts), strict=True)
        parts = [self.slot(f"{name}_layout", pair.__getitem__) for pair in pairs]
        return lambda: Layout.unflatten([get_part() for get_part in parts])

    def is_older(self, container: Any) -> bool:
        return current.journal.is_older(container, self.edges[0])

    def views(self, name: str, present: Sequence[Array]) -> Recipe | None:
        """Views of one array that differ only in where they start stay views."""
        first, last = present[0], present[-1]
        if first.cell is not last.cell or not self.is_older(first.cell.state):
            return None
        starts = [[c.substitute(dict.fromkeys(AXES, ZERO)) for c in v.coordinates] for v in present]
        steps = [
            [c - s for c, s in zip(v.coordinates, own, strict=True)] for v, own in zip(present, starts, strict=True)
        ]
        # An edge that has no value has no place where a view could start, either.
        if steps[0] != steps[-1] or self.is_local(steps[0]) or (len(present) == 1 and self.is_local(starts[0])):
            return None
        self.signature.append((first.cell, steps[0]))
        offsets = [
            self.slot(name, (a, b).__getitem__) if a != b or self.is_local([a]) else _constantly(a)
            for a, b in zip(starts[0], starts[-1], strict=True)
        ]
        return lambda: Array(
            first.cell,
            first.extents,
            tuple(step + offset() for step, offset in zip(steps[0], offsets, strict=True)),
            first.writeable and last.writeable,
        )

    def containers(self, name: str, values: Sequence[Any], present: Sequence[Any]) -> Recipe:
        journal, first = current.journal, present[0]
        stores = [v if v is ANYTHING or isinstance(v, list | dict) else vars(v) for v in values]
        states = [edge.state(store) for edge, store in zip(self.edges, stores, strict=True)]
        keys = [list(s) if isinstance(s, dict) else range(len(s)) for s in states if s is not ANYTHING]
        if keys[0] != keys[-1] or any(isinstance(state, list) and has_runs(state) for state in states):
            return self.conflict(name, *values)
        items = self.items(name, states, keys[0])

        def build() -> Any:
            # One that is older than the join, or is merged under two names, is still there to be changed.
            seen = Counter(part for key in self.recipes for part in set(key) if isinstance(part, int))
            pairs = [(store, value) for store, value in zip(stores, values, strict=True) if value is not ANYTHING]
            originals = [store for store, value in pairs if self.is_older(store) or seen[id(value)] > 1]
            merged: Any = [None] * len(items) if isinstance(first, list) else copy.copy(first)
            store = merged if isinstance(merged, list | dict) else vars(merged)
            if isinstance(store, dict):
                store.clear()
            for key, item in zip(keys[0], items, strict=True):
                store[key] = item()
            journal.adopt(store)
            for container in [store, *originals] if originals else []:
                journal.freeze_joined(container)
            return merged

        return build

    def entries(self, container: dict[Any, Any], live: Container[str] | None) -> Recipe:
        """The merged state of a scope, dict, object or cell that one of the edges has changed."""
        states = [edge.state(container) for edge in self.edges]
        self.signature.append(id(container))
        if isinstance(container, CellState):
            return self.contents(container.name, states)
        keys = [key for key in {**states[0], **states[1]} if live is None or key in live or key.startswith("$")]
        if not isinstance(container, Variables) and list(states[0]) != list(states[1]):
            raise NeedsUnrolling(
                "a dict or object gains or loses a key, depending on data or on the iteration.",
                "Give the key a value before the loop or branch.",
            )
        recipes = {key: self.merge(str(key), *(state.get(key, UNBOUND) for state in states)) for key in keys}
        return lambda: {key: recipe() for key, recipe in recipes.items()}

    def contents(self, name: str, states: Sequence[dict[str, Any]]) -> Recipe:
        spoiled, value = any(state["spoiled"] for state in states), states[0]["value"]
        self.signature.append(spoiled)
        same = value == states[1]["value"]
        name = name or getattr(value, "name", "")
        atom = (lambda: value) if same else self.slot(name, lambda side: states[side]["value"])
        return lambda: {"value": atom(), "spoiled": spoiled}
