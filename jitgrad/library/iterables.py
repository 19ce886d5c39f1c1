"""Python's built-ins that make or consume iterables. Where the length is traced, they are rolled loops."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.poly import ZERO, Poly
from jitgrad.ir.values import in_order, variables_in
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.operators import negate
from jitgrad.library.packages import on_import
from jitgrad.ops.arithmetic import in_range
from jitgrad.tracing import flow, sequences
from jitgrad.tracing.arrays import Rows, dtype_of, poly_of, require_equal
from jitgrad.tracing.integer_bounds import Bounds
from jitgrad.tracing.joins import ANYTHING, usable
from jitgrad.tracing.sequences import Indexed, Range, indexed, items_of
from jitgrad.tracing.state import current, require
from jitgrad.tracing.streams import Consumer, Stream
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, Scalar, concrete, integer, is_weak

MAX_RANGE_START = 2**54
_MISSING = object()


def _call(function: Any, *args: Any) -> Any:
    return current.outside.call(function, *args)


@implements(range)
def range_(*bounds: Any) -> Range:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if (step := operator.index(step)) == 0:
        raise ValueError("range() arg 3 must not be zero")
    return Range(_limit_start(poly_of(start)) if abs(step) == 1 else poly_of(start), poly_of(stop), step)


def _limit_start(start: Poly) -> Poly:
    """Check once that a start read from data is moderate, so that arithmetic on the range's items needs no check."""
    for var in in_order(variables_in([start])):
        if var in start.factors and current.bounds.infer(Poly.of(var)).magnitude.offset > 2**62:
            message = f"a range cannot start at {{}}, which exceeds {MAX_RANGE_START}. Add the start inside the loop."
            is_moderate = in_range(Poly.of(var) + MAX_RANGE_START, 2 * MAX_RANGE_START)
            require(is_moderate, OverflowError, message, Poly.of(var))
            current.bounds.record(var, Bounds.between(-MAX_RANGE_START, MAX_RANGE_START))
    return start


@on_import("numba")
def _register_prange(numba: Any) -> None:
    FUNCTIONS[numba.prange] = range_


@implements(enumerate)
def enumerate_(iterable: Any, start: Any = 0) -> Any:
    if isinstance(iterable, Stream):
        return Stream(lambda consume: iterable.counted(lambda k, item: consume((start + k, item))))
    if rolled := indexed(iterable):
        return Indexed(rolled.span, lambda k: (integer(k + poly_of(start)), rolled.item(k)))
    return ((start + k, usable(item)) for k, item in enumerate(current.outside.iterable(iterable)))


@implements(zip)
def zip_(*iterables: Any, strict: bool = False) -> Any:
    streams = [k for k, iterable in enumerate(iterables) if isinstance(iterable, Stream)]
    if len(streams) == 1 and not strict:
        return _zip_with_stream(iterables, streams[0])
    parts = [indexed(iterable) or items_of(iterable) for iterable in iterables]
    lengths = [part.length if isinstance(part, Indexed) else Poly.of(len(part)) for part in parts]
    for length in lengths if strict else ():
        require_equal(length, lengths[0], ValueError, "zip() arguments have different lengths")
    shortest = functools.reduce(current.extents.smaller, lengths) if parts else ZERO

    def item(k: Poly) -> tuple[Any, ...]:
        return tuple(p.item(k) if isinstance(p, Indexed) else sequences.get_item(p, integer(k)) for p in parts)

    together = Indexed(shortest, item)
    return together if any(isinstance(part, Indexed) for part in parts) else list(together)


def _zip_with_stream(iterables: tuple[Any, ...], place: int) -> Stream:
    if len(iterables) == 1:
        return Stream(lambda consume: iterables[0].each(lambda item: consume((item,))))
    others = zip_(*iterables[:place], *iterables[place + 1 :])
    length = integer(others.length) if isinstance(others, Indexed) else len(others)

    def run(consume: Consumer) -> None:
        def pair(k: Any, item: Any) -> Any:
            rest = others.item(poly_of(k)) if isinstance(others, Indexed) else sequences.get_item(others, k)
            return consume((*rest[:place], item, *rest[place:]))

        if place:
            take(iterables[place], length, pair)
        else:  # Python asks the generator for one more item before it finds that the others have ended.
            iterables[0].counted(lambda k, item: flow.branch(k < length, lambda: pair(k, item), lambda: False))

    return Stream(run)


def take(stream: Stream, most: Any, consume: Callable[[Any, Any], Any]) -> None:
    def step(k: Any, item: Any) -> Any:
        return flow.branch(consume(k, item), lambda: k + 1 < most, lambda: False)

    flow.branch(most > 0, lambda: stream.counted(step), lambda: None)


@implements(reversed)
def reversed_(sequence: Any) -> Any:
    if rolled := indexed(sequence):
        return Indexed(rolled.span, lambda k: rolled.item(rolled.span - 1 - k))
    return items_of(sequence)[::-1]


@implements(map)
def map_(function: Any, *iterables: Any) -> Any:
    if isinstance(together := zip_(*iterables), Stream):
        return Stream(lambda consume: together.each(lambda items: consume(_call(function, *items))))
    return [_call(function, *items) for items in together]


@implements(filter)
def filter_(function: Any, iterable: Any) -> list[Any]:
    kept = current.journal.adopt([])

    def consider(_: None, item: Any) -> None:
        passes = item if function is None else _call(function, item)
        flow.branch(passes, lambda: _call(kept.append, item), lambda: None)

    fold(consider, iterable, None)
    return kept


def _collection(kind: Any) -> Callable[..., Any]:
    def collect(items: Any = ()) -> Any:
        items = items.as_list() if isinstance(items, Stream) else items
        return kind(items if isinstance(items, list | tuple) else items_of(items))

    return collect


FUNCTIONS.update({list: _collection(list), tuple: _collection(tuple)})


@implements(dict)
def dict_(entries: Any = (), /, **named: Any) -> dict[Any, Any]:
    pairs = entries.items() if isinstance(entries, dict) else map(items_of, items_of(entries))
    return {concrete(key): value for key, value in pairs} | named


@implements(sorted)
def sorted_(iterable: Any, *, key: Any = None, reverse: bool = False) -> list[Any]:
    step = -1 if reverse else 1
    if key is None and isinstance(iterable, Array) and iterable.ndim == 1:
        return [Rows(FUNCTIONS[np.sort](iterable)[::step])]
    items = items_of(iterable)
    keys = items if key is None else [_call(key, item) for item in items]
    if not any(isinstance(k, Scalar) and not (k.weak and k.dtype.kind == "i") for k in keys):
        return [items[k] for k in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]
    # Reversing before and after keeps equal items in their order.
    return [sequences.get_item(items[::step], place) for place in FUNCTIONS[np.argsort](keys[::step])[::step]]


def fold(step: Callable[[Any, Any], Any], iterable: Any, start: Any = _MISSING) -> Any:
    """A left fold, which is a rolled loop if the number of items is traced."""
    if isinstance(iterable, Stream):
        return _fold_stream(step, iterable, start)
    rolled, skipped = indexed(iterable), start is _MISSING
    if rolled is None:
        items = items_of(iterable)
        if skipped and not items:
            raise ValueError("the sequence is empty")
        return functools.reduce(step, items[skipped:], items[0] if skipped else start)
    if skipped:
        require_nonnegative(rolled.span - 1, "the sequence is empty")
    state = current.journal.adopt([rolled.item(ZERO) if skipped else start])

    def advance(k: Poly) -> bool:
        current.journal.assign(state, [step(usable(state[0]), rolled.item(k + int(skipped)))])
        return True

    flow.loop(rolled.span - int(skipped), True, advance, flow.Live())
    return usable(state[0])


def _fold_stream(step: Callable[[Any, Any], Any], stream: Stream, start: Any) -> Any:
    state = current.journal.adopt([start is not _MISSING, ANYTHING if start is _MISSING else start])

    def advance(item: Any) -> bool:
        current.journal.assign(state, [True, flow.branch(state[0], lambda: step(usable(state[1]), item), lambda: item)])
        return True

    stream.each(advance)
    require_nonnegative(poly_of(state[0]) - 1, "the sequence is empty")
    return usable(state[1])


def _search(iterable: Any, stops_at: bool) -> Any:
    """`any` or `all`. A generator is not asked for more items than are needed."""
    if not isinstance(iterable, Stream):
        combine = FUNCTIONS[operator.or_ if stops_at else operator.and_]
        return fold(lambda so_far, item: combine(so_far, flow.truth(item)), iterable, not stops_at)
    outcome = current.journal.adopt([not stops_at])

    def test(item: Any) -> Any:
        current.journal.assign(outcome, [flow.truth(item)])
        return negate(outcome[0]) if stops_at else outcome[0]

    iterable.each(test)
    return outcome[0]


FUNCTIONS.update({all: lambda iterable: _search(iterable, False), any: lambda iterable: _search(iterable, True)})


@implements(functools.reduce)
def reduce(function: Any, iterable: Any, initial: Any = _MISSING) -> Any:
    return fold(functools.partial(_call, function), iterable, initial)


@implements(sum)
def sum_(iterable: Any, start: Any = 0) -> Any:
    return fold(FUNCTIONS[operator.add], iterable, start)


def _extreme(beats: Any, on_integers: str) -> Callable[..., Any]:
    def choose(*values: Any, key: Any = None, default: Any = _MISSING) -> Any:
        if default is not _MISSING:
            (items,) = values
            items = items if isinstance(items, Array | Range | list | tuple) else items_of(items)
            return usable(flow.branch(sequences.length(items), lambda: choose(items, key=key), lambda: default))

        def better(best: Any, other: Any) -> Any:
            if key is None and all(is_weak(x) and dtype_of(x).kind == "i" for x in (best, other)):
                return integer(getattr(current.extents, on_integers)(poly_of(best), poly_of(other)))
            wins = FUNCTIONS[beats](*(x if key is None else _call(key, x) for x in (other, best)))
            return usable(flow.branch(wins, lambda: other, lambda: best))

        return fold(better, values[0] if len(values) == 1 else values)

    return choose


FUNCTIONS.update({max: _extreme(operator.gt, "larger"), min: _extreme(operator.lt, "smaller")})
