"""Values that mention traced ones, and so are built at run time: messages, and the arguments of host calls."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.values import Atom, is_complex
from jitgrad.tracing import trees
from jitgrad.tracing.arrays import Pending, Rows, unfinished_list
from jitgrad.tracing.capture import Reference
from jitgrad.tracing.joins import usable
from jitgrad.tracing.sequences import Range
from jitgrad.tracing.state import current
from jitgrad.tracing.values import Array, Scalar, integer

Hole = Scalar | Array | Reference
Plan = Callable[[Iterator[Any]], Any]


@dataclass(frozen=True, eq=False)
class Text:
    """`fill(*values)`, once the values of `holes` are known."""

    fill: Callable[..., Any]
    holes: Sequence[Hole]

    @property
    def atoms(self) -> list[Atom]:
        """What a failed check can report."""
        return [hole.atom for hole in self.holes if _is_reportable(hole)]  # type: ignore[union-attr]

    def make(self, *numbers: Any) -> Any:
        """From the values of `atoms`. Arrays, outside objects and a "?" are shown by their kind alone."""
        known = iter(numbers)
        values = [next(known) if _is_reportable(hole) else "?" for hole in self.holes]
        return self.fill(*(_Sketch(hole) if x == "?" else x for hole, x in zip(self.holes, values, strict=True)))

    def refuse(self, *others: Any) -> Any:
        raise TraceError(
            "text that contains an array, an object or a computed number can only be printed or raised.",
            "Use the number itself.",
        )

    __eq__ = __ne__ = __len__ = __bool__ = __hash__ = __getitem__ = __float__ = refuse

    @staticmethod
    def join(parts: Sequence[Any]) -> Any:
        return formatted(lambda *strings: "".join(strings), *parts)


def _is_reportable(hole: Hole) -> bool:
    return isinstance(hole, Scalar) and not is_complex(hole)


class _Sketch:
    def __init__(self, hole: Hole) -> None:
        kind = type(hole.example).__name__ if isinstance(hole, Reference) else hole.dtype.name
        self.text = f"<{kind}{' array' * isinstance(hole, Array)}>"

    def __repr__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return self.text


def deferred(function: Callable[..., Any], *parts: Any) -> Text:
    holes: list[Hole] = []
    fill = _plan(parts, holes)
    return Text(lambda *values: function(*fill(iter(values))), holes)


def _plan(part: Any, holes: list[Hole]) -> Plan:
    outside, part = current.outside, usable(part)
    if hasattr(type(part), "at_run_time"):
        part = part.at_run_time()
    if isinstance(part, Range):
        part = deferred(range, integer(part.start), integer(part.stop), part.step)
    if isinstance(part, functools.partial):
        whole = [part.func, *part.args][part.func is outside.call :]
        part = deferred(lambda given, named: functools.partial(*given, **named), whole, part.keywords)
    if isinstance(part, types.MethodType) and id(part.__self__) in outside.sources:
        part = deferred(types.MethodType, part.__func__, outside.reference(part.__self__))
    if isinstance(part, types.BuiltinMethodType) and id(part.__self__) in outside.copies:
        part = deferred(getattr, outside.copies[id(part.__self__)][0], part.__name__)
    if isinstance(part, Text):
        holes.extend(part.holes)
        return lambda values: part.fill(*(next(values) for _ in part.holes))
    if isinstance(part, list | tuple):
        plans = [_items(item, holes) for item in part]
        kind: Any = type(part)
        build = list if kind is list else functools.partial(tuple.__new__, kind)
        return lambda values: build([item for fill in plans for item in fill(values)])
    if isinstance(part, dict):
        keys, items = list(part), _plan(list(part.values()), holes)
        return lambda values: trees.dict_like(type(part), zip(keys, items(values), strict=True))
    if (state := trees.state_of(part)) is not None:
        fields = _plan(state, holes)
        return lambda values: trees.make_object(part.__class__, fields(values))
    if isinstance(part, Hole) or id(part) in outside.sources:
        snapshot = Array.new(part.atom) if isinstance(part, Array) else part
        holes.append(snapshot if isinstance(snapshot, Hole) else outside.reference(part))
        return next
    return lambda values: part


def _items(item: Any, holes: list[Hole]) -> Plan:
    if isinstance(item, Pending):
        raise unfinished_list()
    fill = _plan(item.array if isinstance(item, Rows) else item, holes)

    def rows(values: Iterator[Any]) -> Any:
        if isinstance(found := fill(values), _Sketch) or not isinstance(item, Rows):
            return [found]
        found = found.tolist() if item.weak else found
        return map(item.row_type, found) if item.row_type else found

    return rows


def formatted(function: Callable[..., Any], *parts: Any) -> Any:
    """`function(*parts)` now if it can be, otherwise as a `Text`."""
    text = deferred(function, *parts)
    return text if text.holes else text.fill()
