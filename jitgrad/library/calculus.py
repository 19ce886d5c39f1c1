"""Differences, integrals and interpolation on sampled data."""

import operator
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import array, as_double, as_float, as_real, empty
from jitgrad.library.joining import concatenate
from jitgrad.library.reductions import sum_
from jitgrad.library.selection import picked
from jitgrad.library.shapes import along, axis_number, axis_numbers, broadcast_to, moveaxis, ndim, ravel
from jitgrad.library.sorting import argsort, searchsorted
from jitgrad.library.ufuncs import clip, detach, select
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    if (n := operator.index(n)) <= 0:
        if n < 0:
            raise ValueError(f"order must be non-negative but got {n}")
        return a
    a = asarray(a)
    axis = axis_number(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [asarray(part) for part in (prepend, a, append) if part is not None]
        a = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    steps = diff(ravel(ary))
    return concatenate([ravel(part) for part in (to_begin, steps, to_end) if part is not None], dtype=steps.dtype)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Array:
    p = asarray(p)
    if arrays.promoted(p, period).kind != "f":
        raise TraceError("np.unwrap is not supported on integers or complex numbers.", "Pass it floats.")
    steps, half = diff(p, axis=axis), period / 2
    wrapped = (steps + half) % period - half
    wrapped = select((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = select(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    unwrapped = array(p, jumps.dtype)
    unwrapped[along(axis_number(axis, p.ndim), slice(1, None))] += jumps.cumsum(axis)
    return unwrapped


def _parabola_slope(f: Any, gaps: Any, at: int) -> Any:
    """The slope of the parabola through three samples, at the first, second or third (`at` 0, 1 or 2)."""
    before, after = (f[1] - f[0]) / gaps[0], (f[2] - f[1]) / gaps[1]
    bend = (after - before) / (gaps[0] + gaps[1])
    return after + bend * gaps[1] if at == 2 else before + bend * gaps[0] * (1 if at else -1)


def _slopes(values: Array, axis: int, spacing: Any, edge_order: int) -> Array:
    derivative = empty(values.shape, values.dtype, "C" if values.is_row_major else "K")
    f, slopes = moveaxis(values, axis, 0), moveaxis(derivative, axis, 0)
    require_nonnegative(f.extents[0] - 1 - edge_order, "the array is too small to calculate a numerical gradient")
    if ndim(spacing):
        spacing = as_float(spacing)
        if spacing.ndim != 1:
            raise ValueError("distances must be either scalars or 1d")
        arrays.require_same(spacing.extents, f.extents[:1], "distances of shape {} do not match an axis of shape {}")
        gaps = diff(spacing)[(..., *[None] * (f.ndim - 1))]
        slopes[1:-1] = _parabola_slope((f[:-2], f[1:-1], f[2:]), (gaps[:-1], gaps[1:]), 1)
    else:
        gaps = broadcast_to(spacing, f.shape[0] - 1)
        slopes[1:-1] = (f[2:] - f[:-2]) / (2.0 * spacing)
    if edge_order == 1:
        slopes[0], slopes[-1] = (f[1] - f[0]) / gaps[0], (f[-1] - f[-2]) / gaps[-1]
    else:
        slopes[0], slopes[-1] = _parabola_slope(f, gaps, 0), _parabola_slope(f[-3:], gaps[-2:], 2)
    return derivative


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    f = as_float(f)
    over, spacings = axis_numbers(axis, f.ndim), varargs or (1.0,)
    if len(spacings) == 1 and not ndim(spacings[0]):
        spacings *= len(over)
    if len(spacings) != len(over):
        raise TypeError("invalid number of arguments")
    if (edge_order := operator.index(edge_order)) not in (1, 2):
        raise ValueError("'edge_order' must be 1 or 2")
    slopes = tuple(_slopes(f, k, spacing, edge_order) for k, spacing in zip(over, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def trapezoids(y: Any, x: Any, dx: Any, axis: Any) -> Array:
    """The area over each interval."""
    y = asarray(y)
    number = axis_number(axis, y.ndim)
    if x is not None:
        dx = diff(x)[(..., *[None] * (y.ndim - 1 - number))] if ndim(x) == 1 else diff(x, axis=axis)
    return dx * (y[along(number, slice(1, None))] + y[along(number, slice(-1))]) / 2.0


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    return sum_(trapezoids(y, x, dx, axis), axis)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    x, xp, fp = as_real(x), as_real(xp), as_double(fp)
    if xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("Data points must be 1-D sequences")
    arrays.require_same(xp.extents, fp.extents, "xp and fp have the different shapes {} and {}")
    if xp.extents[0] == 0 and 0 in x.extents:
        np.interp([], [], [])  # An error in some versions of NumPy.
        return array(x, fp.dtype)
    require_nonnegative(xp.extents[0] - 1, "array of sample points is empty")
    if period is not None:
        period, left, right = abs(period), None, None
        order = argsort(xp % period)
        x, xp, fp = x % period, xp[order] % period, fp[order]
        xp, fp = concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])
    following = searchsorted(xp, x, "right")
    ends = [clip(k, 0, xp.shape[0] - 1) for k in (following - 1, following)]
    (x0, x1), (f0, f1) = ([picked(values, k) for k in ends] for values in (xp, fp))
    slope = (f1 - f0) / (x1 - x0)
    value = slope * (x - x0) + f0
    # That is NaN next to an infinite sample, and beyond the samples, where both ends are the same one.
    retried = select((detach(x) == detach(x0)) | (detach(f0) == detach(f1)), f0, slope * (x - x1) + f1)
    value = select((value != value) & (x == x), retried, value)
    value = value if left is None else select(x < xp[0], left, value)
    return value if right is None else select(x > xp[-1], right, value)
