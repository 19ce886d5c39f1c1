"""The state of the trace in progress."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jitgrad.errors import TraceError, too_large
from jitgrad.ir.builder import cursor
from jitgrad.ir.control import Failure, check
from jitgrad.ir.values import TRUE, Atom, Var

if TYPE_CHECKING:
    from jitgrad.tracing.extents import Extents
    from jitgrad.tracing.integer_bounds import IntegerBounds
    from jitgrad.tracing.journal import Journal
    from jitgrad.tracing.objects import Outside

MAX_STEPS, MAX_OPERATIONS = 200_000, 20_000


class NeedsUnrolling(TraceError):
    """A refusal that an enclosing loop may be able to lift by peeling or unrolling itself."""


class _Current(threading.local):
    active = False
    outside: Outside
    extents: Extents
    bounds: IntegerBounds
    loop_indices: tuple[Var, ...]  # Of the enclosing loops that are being rolled.
    journal: Journal
    failures: list[Failure]
    constants: dict[Var, Any]  # Arrays whose contents are known while tracing.
    tracks_layouts = False  # Whether a join records which allocation each merged array lies in.
    promoted_kinds: set[str]  # The dtype kinds that a join has promoted to another kind.
    depth: int
    steps: int  # Statements, and iterations that are unrolled.
    order: int  # How many derivatives are going to be taken of the code being traced.
    is_open_ended: bool  # More may be taken after the trace has ended.
    is_differentiated: bool  # Some of the code is.
    transforms: list[Any]  # Those met so far, whose options hold for the whole call.
    suspended: list[Any]  # The live variables of the loops that are consuming generators.
    bodies: list[Any]  # The blocks that transformations have traced, innermost first.


current = _Current()


@contextmanager
def tracing(**parts: Any) -> Iterator[None]:
    outer = dict(vars(current))
    vars(current).update(parts, active=True, failures=[], constants={}, promoted_kinds=set(), depth=0, steps=0)
    vars(current).update(loop_indices=(), tracks_layouts=False)
    vars(current).update(order=0, is_open_ended=False, is_differentiated=False, transforms=[], suspended=[], bodies=[])
    try:
        yield
    finally:
        vars(current).clear()
        vars(current).update(outer)


@contextmanager
def differentiated(times: int) -> Iterator[None]:
    current.order += times
    current.is_differentiated |= times > 0
    try:
        yield
    finally:
        current.order -= times


@contextmanager
def open_ended() -> Iterator[None]:
    before, current.is_open_ended = current.is_open_ended, True
    try:
        yield
    finally:
        current.is_open_ended = before


def count_step() -> None:
    current.steps += 1
    if current.steps > MAX_STEPS:
        raise too_large(f"tracing has passed {MAX_STEPS:,} statements")
    if current.steps % 64 == 0 and cursor.region.size > MAX_OPERATIONS:
        raise too_large(f"tracing has passed {MAX_OPERATIONS:,} operations")


def require(
    condition: Atom,
    kind: type[BaseException],
    message: str | Callable[..., Any],
    *values: Atom,
    is_raised: bool = False,
) -> None:
    """Raise at run time unless the condition holds. `message` is a template, or makes the error."""
    if condition != TRUE:
        make = (lambda *numbers: kind(message.format(*numbers))) if isinstance(message, str) else message
        dtypes = tuple(value.dtype for value in values)
        current.failures.append(
            Failure(len(current.failures) + 1, kind.__name__, dtypes, make, cursor.location, is_raised)
        )
        check(condition, current.failures[-1], *values)
