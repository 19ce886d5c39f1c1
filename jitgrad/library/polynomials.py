"""Polynomials given by their coefficients in the powers of x."""

import operator
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import arange, array, as_float, astype, zeros
from jitgrad.library.iterables import fold
from jitgrad.library.joining import concatenate
from jitgrad.library.loops import MAX_UNROLLED
from jitgrad.library.reductions import cumprod
from jitgrad.library.shapes import at_least, ndim
from jitgrad.library.ufuncs import select
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, integer


def _horner(coefficients: Array, x: Any, dtype: np.dtype) -> Any:
    """The highest power comes first. A constant number of terms is unrolled, so that it fuses."""
    start = zeros(tuple(map(integer, arrays.broadcast_shapes(coefficients.extents[1:], arrays.extents_of(x)))), dtype)
    terms = (
        items_of(coefficients) if (coefficients.extents[0].constant or 0) in range(1, MAX_UNROLLED) else coefficients
    )
    return fold(lambda value, coefficient: value * x + coefficient, terms, start[()])


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    p, x = asarray(p), asarray(x)
    return _horner(p, x, np.result_type(p.dtype, x.dtype))


@implements(polynomial.polyval)
def polyval_ascending(x: Any, c: Any) -> Any:
    c, x = as_float(at_least(1, c)), arrays.as_operand(x)
    return _horner(c[(slice(None, None, -1), ..., *[None] * ndim(x))], x, arrays.promoted(c, x))


@implements(np.polyder)
def polyder(p: Any, m: Any = 1) -> Array:
    p = asarray(p)
    if (m := operator.index(m)) < 0:
        raise ValueError("Order of derivative must be positive (see polyint)")
    for _ in range(m):
        p = p[:-1] * arange(p.shape[0] - 1, 0, -1)
    return p


@implements(np.polyint)
def polyint(p: Any, m: Any = 1) -> Array:
    p = asarray(p)
    if (m := operator.index(m)) < 0:
        raise ValueError("Order of integral must be positive (see polyder)")
    for _ in range(m):
        p = concatenate([p / arange(p.shape[0], 0, -1), [0.0]])
    return p


def _aligned(a1: Any, a2: Any) -> list[Array]:
    """Coefficients with zeros in front, so that there are as many of both."""
    parts = [at_least(1, a1), at_least(1, a2)]
    length = integer(current.extents.larger(*(part.extents[0] for part in parts)))
    return [concatenate([zeros(length - part.shape[0], part.dtype), part]) for part in parts]


FUNCTIONS[np.polyadd] = lambda a1, a2: operator.add(*_aligned(a1, a2))
FUNCTIONS[np.polysub] = lambda a1, a2: operator.sub(*_aligned(a1, a2))


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Array:
    x, y = as_float(x), as_float(y)
    require_nonnegative(arrays.poly_of(deg), "expected deg >= 0")
    if x.ndim != 1 or y.ndim not in (1, 2):
        raise TypeError("expected a 1D vector for x, and a 1D or 2D array for y")
    require_nonnegative(x.extents[0] - 1, "expected non-empty vector for x", TypeError)
    powers, per_row = vander(x, deg + 1), (..., *[None] * (y.ndim - 1))
    for other in (y,) if w is None else (y, asarray(w)):
        arrays.require_equal(x.extents[0], other.extents[0], TypeError, "expected x, y and w to have the same length")
    if w is not None:
        powers, y = powers * asarray(w)[:, None], astype(y * asarray(w)[per_row], y.dtype)
    lengths = FUNCTIONS[np.linalg.norm](powers, axis=0)
    rcond = x.size * np.finfo(x.dtype).eps if rcond is None else rcond
    return FUNCTIONS[np.linalg.lstsq](powers / lengths, y, rcond)[0] / lengths[per_row]


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Array:
    x = asarray(x)
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    factors = select(arange(x.size if N is None else N) > 0, astype(x, np.promote_types(x.dtype, int))[:, None], 1)
    powers = cumprod(factors, 1)
    return powers if increasing else array(powers[:, ::-1])
