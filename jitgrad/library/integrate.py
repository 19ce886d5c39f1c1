"""`scipy.integrate`, on sampled data."""

from typing import Any

from jitgrad.library.calculus import diff, trapezoid, trapezoids
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import as_real, zeros
from jitgrad.library.joining import concatenate
from jitgrad.library.packages import implements_in
from jitgrad.library.shapes import axis_number, broadcast_to, moveaxis
from jitgrad.library.ufuncs import select
from jitgrad.tracing import arrays, flow
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.values import Array, concrete


def _check_samples(y: Array, x: Any, axis: int) -> None:
    require_nonnegative(y.extents[axis] - 1, "At least one point is required along `axis`.")
    if x is not None:
        extents = arrays.extents_of(x)
        if len(extents) not in (1, y.ndim):
            raise ValueError("If given, shape of x must be 1-D or the same as y.")
        complaint = "If given, length of x along axis must be the same as y."
        arrays.require_equal(extents[axis if len(extents) > 1 else 0], y.extents[axis], ValueError, complaint)


@implements_in("scipy.integrate")
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1, initial: Any = None) -> Array:
    y = asarray(y)
    axis = axis_number(axis, y.ndim)
    _check_samples(y, x, axis)
    totals = trapezoids(y, x, dx, axis).cumsum(axis)
    if initial is None:
        return totals
    if concrete(initial) != 0:
        raise ValueError("`initial` must be `None` or `0`.")
    return concatenate([zeros((*totals.shape[:axis], 1, *totals.shape[axis + 1 :]), totals.dtype), totals], axis)


def _ratio(a: Any, b: Any) -> Any:
    """Zero where points coincide, as in SciPy."""
    return select(b != 0, a / b, 0)


@implements_in("scipy.integrate")
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = asarray(y)
    _check_samples(y, x, axis_number(axis, y.ndim))
    y, count = moveaxis(y, axis, -1), y.shape[axis]
    first, middle, last = y[..., 0:-2:2], y[..., 1:-1:2], y[..., 2::2]
    if x is None:
        gaps = broadcast_to(as_real(dx), count - 1)
        total = (first + 4.0 * middle + last).sum(-1) * (dx / 3.0)
    else:
        x = asarray(x)
        x = moveaxis(x, axis, -1) if x.ndim > 1 else x
        gaps = as_real(diff(x))
        h0, h1 = gaps[..., :-1:2], gaps[..., 1::2]
        span, skew = h0 + h1, _ratio(h0, h1)
        heights = first * (2 - _ratio(1, skew)) + middle * (span * _ratio(span, h0 * h1)) + last * (2 - skew)
        total = (span / 6 * heights).sum(-1)

    def with_last_interval() -> Any:
        """Under the parabola through the last three points."""
        h0, h1 = gaps[..., -2], gaps[..., -1]
        ends = (
            _ratio(2 * h1**2 + 3 * h0 * h1, 6 * (h0 + h1)) * y[..., -1] - _ratio(h1**3, 6 * h0 * (h0 + h1)) * y[..., -3]
        )
        return total + ends + _ratio(h1**2 + 3 * h0 * h1, 6 * h0) * y[..., -2]

    def of_even_count() -> Any:
        return flow.branch(count == 2, lambda: trapezoid(y, x, dx), with_last_interval)

    return flow.branch(count % 2 == 0, of_even_count, lambda: total)


implements_in("scipy.integrate")(trapezoid)
