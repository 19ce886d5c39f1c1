"""Lists that are appended to under a branch or in a rolled loop. The new items become one array."""

from collections.abc import Iterable, Sequence
from typing import Any

from jitgrad.ir.builder import region
from jitgrad.ir.poly import ZERO, Poly, axes, flat_position, size_of, unravel
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.indexing import empty, index
from jitgrad.tracing.arrays import Pending, Rows, atom_of, dtype_of, has_runs, kind_of_items, recent_items, stack_items
from jitgrad.tracing.joins import Join, Recipe
from jitgrad.tracing.state import NeedsUnrolling, current
from jitgrad.tracing.values import NUMBERS, Array, Cell, Scalar

# Up to this length a list of integers is built item by item, since they may be needed as plain values.
SHORT_LIST = 8
RECENT_ITEMS = 3


def _refusal() -> NeedsUnrolling:
    return NeedsUnrolling(
        "a list whose length depends on data can only gain numbers, or arrays of one shape that are not written again.",
        "Append copies, use one list per quantity, or fill an array that is allocated beforehand.",
    )


def _cells(items: Sequence[Any]) -> set[Cell]:
    parts = [item.array if isinstance(item, Rows) else item for item in items]
    return {cell for part in parts if isinstance(part, Array) for cell in (part.cell, *part.cell.rivals)}


def _is_row(item: Any) -> bool:
    """Whether it is a list or tuple of numbers of one dtype, and so can be kept as a row of an array."""
    if type(item) not in (list, tuple):
        return False
    parts = [part.array if isinstance(part, Rows) and len(part.array.extents) == 1 else part for part in item]
    are_numbers = all(isinstance(p, (Scalar, *NUMBERS)) or p is not given for p, given in zip(parts, item, strict=True))
    return are_numbers and len(set(map(dtype_of, parts))) == 1


def _appended(join: Join, side: int, items: Sequence[Any]) -> Atom:
    """The items as they are at the end of an edge, stacked unless there is just a single one."""
    if not all(isinstance(item, (Rows, Array, Scalar, *NUMBERS)) or _is_row(item) for item in items):
        raise _refusal()
    edge = join.edges[side]
    for item in items:
        if isinstance(item, list):  # From now on there is only the array.
            if join.is_older(item):
                raise _refusal()
            current.journal.freeze_joined(item)
    with region(resume=join.regions[side]), current.journal.trial():
        for container in edge.touched():
            current.journal.assign(container, edge.state(container))
        try:
            return atom_of(items[0]) if join.is_loop and _is_single(items) else stack_items(items)
        except ValueError:
            raise _refusal() from None


def _is_single(items: Sequence[Any]) -> bool:
    return len(items) == 1 and not has_runs(items)


def _recent(join: Join, states: Sequence[list[Any]]) -> Recipe:
    """The merged last items, which can then be read without building the whole array."""
    conflicts, recipes = list(join.conflicts), []
    for pair in zip(*(recent_items(state)[::-1][:RECENT_ITEMS] for state in states), strict=False):
        recipe = join.merge("item", *pair)
        if len(join.conflicts) > len(conflicts) or any(isinstance(item, list) for item in pair):
            break
        recipes.append(recipe)
    join.conflicts = conflicts
    return lambda: [recipe() for recipe in reversed(recipes)]


def _rows(atom: Atom, items: Sequence[Any], recent: Sequence[Any], rivals: Iterable[Cell]) -> Rows:
    array, (weak, row_type) = Array.new(atom), kind_of_items(items)
    array.cell.rival(*rivals, *_cells(recent))
    return Rows(array, weak, recent, row_type)


def join_list(join: Join, container: list[Any]) -> Recipe:
    """The merged state of a list that one of the edges has changed."""
    states = [edge.state(container) for edge in join.edges]
    join.signature.append(id(container))
    if len(states[0]) == len(states[1]) and not any(has_runs(s[len(container) :]) for s in states):
        items = join.items("item", states, range(len(states[0])))
        return lambda: [item() for item in items]
    kept = len(container)
    if any(len(state) < kept for state in states):
        raise _refusal()
    old = join.items("item", states, range(kept))
    tails = [_appended(join, side, state[kept:]) if state[kept:] else None for side, state in enumerate(states)]
    some: Atom = tails[0] or tails[1]
    if join.is_local(some.shape[1:]) or any(
        t and (t.dtype, t.shape[1:]) != (some.dtype, some.shape[1:]) for t in tails
    ):
        raise _refusal()
    rows = join.slot("items", lambda side: tails[side] or empty((ZERO, *some.shape[1:]), some.dtype))
    new = [*states[0][kept:], *states[1][kept:]]
    recent = _recent(join, states)
    return lambda: [*(item() for item in old), _rows(rows(), new, recent(), _cells(new))]


class Growth:
    """A list that the body of a loop appends to."""

    def __init__(self, join: Join, container: list[Any], count: Poly | None) -> None:
        self.join, self.container, self.kept = join, container, len(container)
        state = join.edges[1].state(container)
        is_short = count is not None and count.constant is not None and count.constant <= SHORT_LIST
        has_integers = any(
            isinstance(item, Scalar | int) and dtype_of(item).kind not in "fc" for item in state[self.kept :]
        )
        if len(state) < self.kept or (is_short and has_integers):
            raise _refusal()
        self.items = state[self.kept :]
        if self.items and isinstance(self.items[0], Pending) and self.items[0].owner is container:
            del self.items[0]
        self.old = join.items("item", (container, state), range(self.kept))
        join.signature.append((id(container), "grows"))
        self.recent = _recent(join, (container, state))

    def while_running(self) -> list[Any]:
        return [*(item() for item in self.old), Pending(self.recent(), self.container)]

    def collect(self, head: Join) -> Atom:
        """What one iteration adds. `head` built the arrays that this iteration started from."""
        join, edge, cells = self.join, self.join.edges[1], _cells(self.items)
        # An appended array that outlives its iteration could be changed by a later one.
        handed_on = [k for k, (_, end) in enumerate(join.sources) if end in cells]
        survivors = {head.cells[k] for k in handed_on if k in head.cells} | cells
        for cell in survivors:
            before = cell.state["value"] if join.is_older(cell.state) else None
            if before is not None and edge.state(cell.state)["value"] != before:
                raise _refusal()
            if cell in head.cells.values() and cell.state["value"] not in head.atoms:
                raise _refusal()
        self.handed_on = handed_on
        self.value = _appended(join, 1, self.items)
        if join.is_local(self.item_shape):
            raise _refusal()
        return self.value

    @property
    def item_shape(self) -> tuple[Poly, ...]:
        return self.value.shape if _is_single(self.items) else self.value.shape[1:]

    def finish(self, stack: Var) -> None:
        rows: Atom = stack
        if not _is_single(self.items):
            shape = (size_of(stack.shape) // size_of(self.item_shape), *self.item_shape)
            if len(stack.shape) > 1:
                shape = (size_of(stack.shape[:2]), *self.item_shape)
            rows = index(stack, unravel(flat_position(axes(len(shape)), shape), stack.shape), shape)
        recent = self.recent()
        rivals = [self.join.cells[k] for k in self.handed_on if k in self.join.cells]
        rivals += [cell for cell in _cells(self.items) if self.join.is_older(cell.state)]
        current.journal.assign(self.container, [*self.container[: self.kept], _rows(rows, self.items, recent, rivals)])
