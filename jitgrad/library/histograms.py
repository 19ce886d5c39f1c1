"""Counting values in bins."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT
from jitgrad.ir.values import FLOAT
from jitgrad.library.calculus import diff
from jitgrad.library.checks import require_all, require_nonnegative
from jitgrad.library.creation import array, as_float, as_real, asarray_, linspace, shape_of, zeros
from jitgrad.library.shapes import at_least, ndim, ravel
from jitgrad.library.sorting import searchsorted
from jitgrad.library.ufunc_methods import at
from jitgrad.library.ufuncs import detach, select
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, integer


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Array:
    x = asarray(x)
    if x.ndim != 1:
        raise ValueError("bincount needs a one-dimensional array")
    if not np.can_cast(x.dtype, INT, "same_kind"):
        raise TypeError(f"cannot cast array data from {x.dtype} to int64")
    x = asarray_(x, INT)
    require_nonnegative(poly_of(x.min(initial=0)), "bincount needs non-negative integers")
    if weights is not None:
        weights = as_real(weights)
        arrays.require_same(x.extents, weights.extents, "the values and weights have shapes {} and {}")
    length = current.extents.larger(poly_of(x.max(initial=-1)) + 1, *shape_of(minlength))
    totals = zeros(integer(length), INT if weights is None else FLOAT)
    at(np.add, totals, x, 1 if weights is None else weights)
    return totals


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None) -> Array:
    if isinstance(bins, str):
        raise TraceError(f"bins={bins!r} is not supported.", "Give the number of bins, or their edges.")
    if ndim(bins):
        edges = asarray(bins)
        require_all(edges[1:] >= edges[:-1], ValueError, "`bins` must increase monotonically")
        return edges
    require_nonnegative(poly_of(bins) - 1, "`bins` must be positive")
    a = as_float(a)
    if range is None:
        range = select(a.size > 0, a.min(initial=np.inf), 0), select(a.size > 0, a.max(initial=-np.inf), 1)
    low, high = items_of(range)
    require_all((low <= high) & (high - low < np.inf), ValueError, "the range must be finite, and not reversed")
    margin = asarray_(low == high, arrays.promoted(low, high, 0.0)) / 2
    return linspace(low - margin, high + margin, bins + 1, dtype=arrays.promoted(low, high, a))


def _bin_of(values: Array, edges: Array) -> Array:
    """There is an extra bin at each end for what lies outside. The last real one includes its right edge."""
    return select(detach(values) == detach(edges[-1]), edges.size - 1, searchsorted(edges, values, "right"))


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, Array]:
    edges, values = histogram_bin_edges(a, bins, range), ravel(a)
    if weights is not None:
        weights = asarray(weights)
        arrays.require_same(arrays.extents_of(a), weights.extents, "the values and weights have shapes {} and {}")
    totals = zeros(edges.size + 1, INT if weights is None else weights.dtype)
    at(np.add, totals, _bin_of(values, edges), 1 if weights is None else ravel(weights))
    counts = array(totals[1:-1])
    return counts / asarray_(diff(edges), FLOAT) / counts.sum() if density else counts, edges


def _joint_histogram(
    columns: list[Array], bins: list[Any], ranges: Any, density: Any, weights: Any
) -> tuple[Array, list[Array]]:
    ranges = [None] * len(columns) if ranges is None else items_of(ranges)
    if not len(columns) == len(bins) == len(ranges):
        raise ValueError("bins and range must have one entry for each dimension of the sample")
    edges = [
        histogram_bin_edges(x if limits is None else as_real(x), count, limits)
        for x, count, limits in zip(columns, bins, ranges, strict=True)
    ]
    if weights is not None:
        arrays.require_same(
            columns[0].extents, arrays.extents_of(weights), "the values and weights have shapes {} and {}"
        )
    totals = zeros([along.size + 1 for along in edges])
    at(np.add, totals, tuple(map(_bin_of, columns, edges, strict=False)), 1 if weights is None else as_real(weights))
    counts = array(totals[(slice(1, -1),) * len(edges)])
    if density:
        counts /= counts.sum()
        for k, along in enumerate(edges[::-1]):
            counts /= diff(along)[(..., *[None] * k)]
    return counts, edges


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, list[Array]]:
    is_table = isinstance(sample, Array) and sample.ndim == 2
    columns = items_of(sample.T if is_table else at_least(2, sample))
    is_one_count = not isinstance(bins, list | tuple) and not ndim(bins)
    return _joint_histogram(columns, [bins] * len(columns) if is_one_count else items_of(bins), range, density, weights)


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, ...]:
    is_pair = (isinstance(bins, list | tuple) or ndim(bins)) and FUNCTIONS[len](bins) == 2
    counts, edges = histogramdd([x, y], bins if is_pair else [bins, bins], range, density, weights)
    return counts, *edges
