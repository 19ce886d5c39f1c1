"""Lists, dicts, ranges and iteration, where lengths and indices may be traced."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ONE, ZERO, Poly, axes
from jitgrad.ops.indexing import tabulate
from jitgrad.tracing import subscripts
from jitgrad.tracing.arrays import (
    Pending,
    Rows,
    asarray,
    has_runs,
    kind_of_items,
    poly_of,
    recent_items,
    unfinished_list,
)
from jitgrad.tracing.joins import usable
from jitgrad.tracing.state import NeedsUnrolling, current
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import NUMBERS, Array, Scalar, Traced, concrete, integer, scalar

MAX_UNROLL = 2000


@dataclass
class Indexed:
    """Something that a rolled loop can run over. A negative `span` means that it is empty."""

    span: Poly
    item: Callable[[Poly], Any]
    taken: int = 0

    @property
    def length(self) -> Poly:
        return current.extents.larger(self.span)

    def __iter__(self) -> Iterator[Any]:
        return (self.item(Poly.of(k)) for k in range(unrolled_length(self.length)))

    def single_use(self) -> Indexed:
        """Python's `zip`, `enumerate` and `reversed` are spent after one pass."""
        self.taken += 1
        if self.taken > 1 and not isinstance(self, Range):
            raise TraceError("this iterator has been used before.", "Make a list of it, or make it afresh.")
        return self


class Range(Indexed):
    def __init__(self, start: Poly, stop: Poly, step: int) -> None:
        super().__init__(subscripts.range_length(start, stop, step), lambda k: integer(start + k * step))
        self.start, self.stop, self.step = start, stop, step

    def as_array(self) -> Array:
        return Array.new(tabulate(self.start + axes(1)[0] * self.step, (self.length,)))

    def as_range(self) -> range:
        return range(concrete(integer(self.start)), concrete(integer(self.stop)), self.step)


def unrolled_length(length: Poly) -> int:
    if (current.extents.example(length) or 0) > MAX_UNROLL:
        raise TraceError(
            f"this would have to be unrolled more than {MAX_UNROLL} times.",
            "Keep the values in an array instead of a Python list or tuple.",
        )
    return concrete(integer(length))


def indexed(value: Any) -> Indexed | None:
    """The value as something to roll a loop over, if it is not just a Python collection."""
    if isinstance(value, Indexed):
        return value.single_use()
    if isinstance(value, range):
        return Range(Poly.of(value.start), Poly.of(value.stop), value.step)
    if isinstance(value, list | tuple) and has_runs(value):
        rows = _as_rows(value)
        return Indexed(rows.extents[0], lambda k: _row(value, rows[integer(k)]))
    if isinstance(value, Traced):
        length(value)
        return Indexed(value.extents[0], lambda k: value[integer(k)])
    return None


def _as_rows(items: Any) -> Array:
    if len(items) == 1 and isinstance(items[0], Rows):
        return items[0].array
    rows = asarray(items)
    parts = [item.array if isinstance(item, Rows) else item for item in items]
    rows.cell.rival(*(cell for part in parts if isinstance(part, Array) for cell in (part.cell, *part.cell.rivals)))
    return rows


def _row(items: Any, found: Any) -> Any:
    weak, row_type = kind_of_items(items)
    if row_type:
        row = row_type([Rows(found, weak)])
        if row_type is list:
            current.journal.freeze_joined(row)
        return row
    return scalar(found.atom, weak) if isinstance(found, Scalar) else found


def items_of(value: Any) -> list[Any]:
    """Every item, one by one."""
    return [usable(item) for item in indexed(value) or current.outside.iterable(value)]


@implements(len)
def length(value: Any) -> Any:
    if isinstance(value, Traced):
        if not value.extents:
            raise TypeError("len() of unsized object")
        return integer(value.extents[0])
    if isinstance(value, Range):
        return integer(value.length)
    if isinstance(value, list | tuple) and has_runs(value):
        if any(isinstance(item, Pending) for item in value):
            raise unfinished_list()
        return integer(sum((item.array.extents[0] if isinstance(item, Rows) else ONE for item in value), ZERO))
    method = current.outside.special_method(value, "__len__")
    return method() if method else len(value)


@implements(operator.getitem)
def get_item(container: Any, key: Any) -> Any:
    if isinstance(container, Traced):
        return subscripts.get_item(container, key)
    if isinstance(container, Range):
        if isinstance(key, slice):
            return container.as_range()[concrete(key)]
        return container.item(subscripts.checked(poly_of(key), container.length))
    if isinstance(container, list | tuple):
        return usable(_sequence_item(container, key))
    if getattr(container, "default_factory", None) and isinstance(container, dict) and concrete(key) not in container:
        set_item(container, key, current.outside.call(container.default_factory))  # type: ignore[attr-defined]
    method = current.outside.special_method(container, "__getitem__")
    return method(key) if method else usable(container[concrete(key)])


def _sequence_item(items: Any, key: Any) -> Any:
    if not has_runs(items):
        is_table = isinstance(key, Scalar) and all(isinstance(item, (Scalar, *NUMBERS)) for item in items)
        if is_table and current.extents.example(poly_of(key)) is None:
            return _row(items, asarray(items)[integer(poly_of(key))])
        return current.journal.adopt(items[concrete(key)])
    if isinstance(key, int):
        if -len(recent := recent_items(items)) <= key < 0:
            return recent[key]
        if key >= 0 and not has_runs(items[: key + 1]):
            return items[key]
    found = _as_rows(items)[key]
    if isinstance(key, slice):
        weak, row_type = kind_of_items(items)
        return current.journal.adopt(type(items)([Rows(found, weak, (), row_type)]))
    return _row(items, found)


@implements(operator.setitem)
def set_item(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, Traced):
        subscripts.set_item(container, key, value)
    elif method := current.outside.special_method(container, "__setitem__"):
        method(key, value)
    else:
        if isinstance(container, list | dict):
            prepare_change(container)
        container[concrete(key)] = value


def prepare_change(container: Any, appends: bool = False) -> None:
    current.journal.touch(container)
    if isinstance(container, list) and has_runs(container) and not appends:
        raise NeedsUnrolling(
            "a list of variable length can only be appended to.", "Turn it into an array with np.array first."
        )
