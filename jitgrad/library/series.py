"""Series of orthogonal polynomials, summed by Clenshaw's recurrence."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre

from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import as_float, zeros
from jitgrad.library.loops import MAX_UNROLLED, for_each
from jitgrad.library.shapes import at_least, ndim
from jitgrad.tracing import arrays
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import integer

# Each gives (p, q, r) for P[k + 1] = (p * x + q) * P[k] - r * P[k - 1], where P[0] is 1 and P[-1] is 0.
RECURRENCES: dict[Any, Callable[[Any], tuple[Any, Any, Any]]] = {
    chebyshev.chebval: lambda k: (FUNCTIONS[min](k + 1, 2), 0, 1),
    legendre.legval: lambda k: ((2 * k + 1) / (k + 1), 0, k / (k + 1)),
    laguerre.lagval: lambda k: (-1 / (k + 1), (2 * k + 1) / (k + 1), k / (k + 1)),
    hermite.hermval: lambda k: (2, 0, 2 * k),
    hermite_e.hermeval: lambda k: (1, 0, k),
}


def _series(recurrence: Callable[[Any], tuple[Any, Any, Any]], x: Any, c: Any) -> Any:
    c, x = as_float(at_least(1, c)), arrays.as_operand(x)
    require_nonnegative(c.extents[0] - 1, "the series has no coefficients", IndexError)
    c, count = c[(..., *[None] * ndim(x))], c.shape[0]
    shape = tuple(map(integer, arrays.broadcast_shapes(c.extents[1:], arrays.extents_of(x))))
    latest, earlier = (zeros(shape, arrays.promoted(c, x)) for _ in range(2))
    latest[...] = c[-1]

    def step(done: Any) -> None:
        k = count - 2 - done
        (p, q, _), r = recurrence(k), recurrence(k + 1)[2]
        following = c[k] + (p * x + q) * latest - r * earlier
        earlier[...] = latest
        latest[...] = following

    if isinstance(count, int) and count <= MAX_UNROLLED:
        for done in range(count - 1):
            step(done)
    else:
        for_each(count - 1, step)
    return latest[()]


FUNCTIONS.update({function: partial(_series, recurrence) for function, recurrence in RECURRENCES.items()})
