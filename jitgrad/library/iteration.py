"""The finite iterators of `itertools`, and the functions of `math` that take an iterable."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.poly import Poly, size_of, unravel
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import as_real
from jitgrad.library.iterables import fold, take
from jitgrad.library.operators import weakened
from jitgrad.library.reductions import root_of_squares
from jitgrad.library.ufuncs import detach, select
from jitgrad.tracing import arrays, flow
from jitgrad.tracing.sequences import Indexed, get_item, indexed, items_of
from jitgrad.tracing.streams import Consumer, Stream
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Traced, concrete


@implements(itertools.product)
def product(*iterables: Any, repeat: Any = 1) -> Any:
    parts = [indexed(iterable) or items_of(iterable) for iterable in iterables] * operator.index(repeat)
    rolled = [part for part in parts if isinstance(part, Indexed)]
    if len(rolled) < len(parts):
        return list(itertools.product(*parts))
    lengths = tuple(part.length for part in rolled)

    def item(k: Poly) -> tuple[Any, ...]:
        return tuple(part.item(place) for part, place in zip(rolled, unravel(k, lengths), strict=True))

    return Indexed(size_of(lengths), item)


@implements(itertools.pairwise)
def pairwise(iterable: Any) -> Any:
    if rolled := indexed(iterable):
        return Indexed(rolled.span - 1, lambda k: (rolled.item(k), rolled.item(k + 1)))
    return list(itertools.pairwise(items_of(iterable)))


@implements(itertools.chain)
def chain(*iterables: Any) -> list[Any]:
    return [item for iterable in iterables for item in items_of(iterable)]


@implements(itertools.islice)
def islice(iterable: Any, *bounds: Any) -> Any:
    part = slice(*bounds)
    for bound in (bound for bound in bounds if bound is not None):
        require_nonnegative(arrays.poly_of(bound), "the bounds of islice() cannot be negative")
    if not isinstance(iterable, Stream):
        return get_item(iterable if isinstance(iterable, Traced) else FUNCTIONS[list](iterable), part)
    if part.stop is None:
        raise TraceError("`islice` of a generator needs a stop.", "Make a list of it, and slice that.")
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step

    def run(consume: Consumer) -> None:
        def offer(k: Any, item: Any) -> Any:
            return flow.branch((k >= start) & ((k - start) % step == 0), lambda: consume(item), lambda: True)

        take(iterable, part.stop, offer)

    return Stream(run)


def _unrolled(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda iterable, r=None: list(function(items_of(iterable), concrete(r)))


for _function in (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations):
    FUNCTIONS[_function] = _unrolled(_function)


@implements(math.prod)
def prod(iterable: Any, /, *, start: Any = 1) -> Any:
    return fold(FUNCTIONS[operator.mul], iterable, start)


@implements(math.dist)
def dist(p: Any, q: Any, /) -> Any:
    p, q = as_real(p), as_real(q)
    if p.ndim != 1 or q.ndim != 1:
        raise TypeError("a point must be a sequence of numbers")
    arrays.require_same(p.extents, q.extents, "points of shapes {} and {} have no distance")
    gaps = p - q
    gaps = select((abs(gaps) == math.inf).any(), math.inf, gaps)  # An infinity outweighs a NaN.
    largest = abs(detach(gaps)).max(initial=0)
    # Scaled only where the squares would overflow or underflow, so that whole distances stay whole.
    size = select(((largest > 0) & (largest < 1e-100)) | ((largest > 1e100) & (largest < math.inf)), largest, 1)
    return weakened(size * root_of_squares(((gaps / size) ** 2).sum()))
