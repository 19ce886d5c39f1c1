"""Sorting and searching."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT, ONE, Poly, axes, larger
from jitgrad.ir.values import BOOL, FLOAT
from jitgrad.library import ufuncs
from jitgrad.library.checks import require_all
from jitgrad.library.creation import empty, ones, zeros
from jitgrad.library.joining import append
from jitgrad.library.loops import for_each
from jitgrad.library.selection import flatnonzero, picked
from jitgrad.library.shapes import at_least, axis_number, moveaxis, on_axis, ravel
from jitgrad.ops import arithmetic as op, sorting, transcendental
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, concrete, integer


def _halvings(count: Poly) -> Poly:
    """The least k with 2 ** k >= count. Taking a half off keeps the logarithm away from whole numbers."""
    return op.cast(transcendental.log2(op.cast(larger(count, ONE), FLOAT) - 0.5) + 1.0, INT)


def _is_stable(kind: Any, stable: Any) -> bool:
    kind, stable = concrete((kind, stable))
    np.sort([], kind=kind, stable=stable)  # For NumPy's own complaints.
    return bool(stable) or str(kind).lower().startswith(("s", "m"))


def _ordered(primitive: Any, a: Array, axis: int, *ranks: Poly, stable: bool = False) -> Array:
    if a.dtype.kind == "c":
        raise TraceError("sorting complex numbers is not supported.", "Index them with np.lexsort((z.imag, z.real)).")
    lanes = Array.new(primitive(moveaxis(a, axis, -1).atom, *ranks, stable=stable))
    return Array.new(moveaxis(lanes, -1, axis).atom, primitive is sorting.argsort or a.is_row_major)


@implements(np.argsort, method="argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Array:
    (a, axis), stable = on_axis(at_least(1, a), axis), _is_stable(kind, stable)
    if a.atom in current.constants:  # As in `x.transpose(np.argsort(axes))`, which needs the answer now.
        return arrays.constant_array(np.argsort(concrete(a), axis, stable=stable))
    return _ordered(sorting.argsort, a, axis, stable=stable)


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return _ordered(sorting.sort, *on_axis(a, axis), stable=_is_stable(kind, stable))


@implements(method="sort")
def sort_in_place(a: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = sort(a, axis_number(axis, a.ndim), kind, stable=stable)


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Array:
    if not (keys := [asarray(key) for key in items_of(keys)]):
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    axis, order = axis_number(axis, keys[0].ndim), None
    for key in keys:
        if key.ndim != keys[0].ndim:
            raise ValueError("all keys need to be the same shape")
        arrays.require_same(key.extents, keys[0].extents, "all keys need to be the same shape, not {} and {}")
        lanes = moveaxis(key.view(keys[0].extents, axes(key.ndim)), axis, -1).atom
        step = sorting.argsort(sorting.permuted(lanes, order) if order else lanes, stable=True)
        order = sorting.permuted(order, step) if order else step
    return Array.new(moveaxis(Array.new(order), -1, axis).atom)


def sorted_between(a: Array, first: Poly, last: Poly) -> Array:
    """Along the last axis, only the ranks from `first` to `last` are sure to be in place."""
    return _ordered(sorting.sort, a, a.ndim - 1, first, last)


def _partitioned(primitive: Any, a: Any, kth: Any, axis: Any, kind: str) -> Array:
    """As in NumPy, the order within the parts is left open."""
    (a, axis), kth = on_axis(a, axis), asarray(kth)
    if kth.dtype.kind not in "iu" or kth.ndim > 1:
        raise TypeError("the partition index must be an integer, or a sequence of them")
    if kind != "introselect":
        raise ValueError(f"select kind must be 'introselect' (got {kind!r})")
    length, kth = a.shape[axis], kth.astype(INT)
    require_all(((kth >= -length) & (kth < length)) | (a.size == 0), ValueError, "kth is out of bounds")
    ranks = kth + length * (kth < 0)
    return _ordered(primitive, a, axis, poly_of(ranks.min(initial=length)), poly_of(ranks.max(initial=0)))


@implements(np.argpartition, method="argpartition")
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Array:
    return _partitioned(sorting.argsort, a, kth, axis, kind)


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Array:
    return _partitioned(sorting.sort, a, kth, axis, kind)


@implements(method="partition")
def partition_in_place(a: Array, kth: Any, axis: Any = -1, kind: str = "introselect") -> None:
    a[...] = partition(a, kth, axis_number(axis, a.ndim), kind)


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    a, v = asarray(a) if sorter is None else asarray(a)[sorter], asarray(v)
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError("searchsorted needs a one-dimensional array, and 'left' or 'right' as its side")
    dtypes, steps = [np.result_type(a.dtype, v.dtype)] * 2, integer(_halvings(a.extents[0] + 1))
    passed = zeros(v.shape, INT)

    # All the searches advance together, one bit of the answer at a time, which has no branches.
    def halve(step: Any) -> None:
        tried = ufuncs.apply(np.minimum, (passed + (1 << (steps - 1 - step)), a.shape[0]))
        if side == "left":
            passes = ufuncs.map_elements(sorting.precedes, (picked(a, tried - 1), v), dtypes)
        else:
            passes = ~ufuncs.map_elements(sorting.precedes, (v, picked(a, tried - 1)), dtypes)
        passed[...] = ufuncs.select(passes, tried, passed)

    for_each(steps, halve)
    return passed if v.ndim else passed[()]


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = asarray(bins), "left" if right else "right"
    rises = (bins[1:] >= bins[:-1]).all()
    require_all(rises | (bins[1:] <= bins[:-1]).all(), ValueError, "bins must be monotonic")
    found = searchsorted(ufuncs.select(rises, bins, bins[::-1]), x, side)
    return ufuncs.select(rises, found, bins.size - found)


@implements(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Array:
    element, known = asarray(element), sort(test_elements, None)
    found = (searchsorted(known, element, "right") > searchsorted(known, element)) & (element == element)
    return asarray(~found if invert else found)


@implements(np.unique)
def unique(ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False) -> Any:
    flat = ravel(ar)
    order = argsort(flat, stable=return_index)
    ordered = picked(flat, order) if return_index or return_inverse else sort(flat)
    is_first = ones(flat.shape, BOOL)
    is_first[1:] = ufuncs.map_elements(sorting.precedes, (ordered[:-1], ordered[1:]), [None] * 2)
    starts = flatnonzero(is_first)
    results = [picked(ordered, starts)]
    if return_index:
        results.append(picked(order, starts))
    if return_inverse:
        inverse = empty(flat.shape, INT)
        inverse[order] = is_first.cumsum() - 1
        results.append(inverse.reshape(asarray(ar).shape))
    if return_counts:
        results.append(append(starts, flat.size)[1:] - starts)
    return tuple(results) if results[1:] else results[0]


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    values = ravel(ar1) if assume_unique else unique(ar1)
    return values[isin(values, ar2, invert=True)]


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Array:
    return unique(append(ar1, ar2))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any) -> Array:
    both = sort(append(unique(ar1), unique(ar2)))
    return both[:-1][both[1:] == both[:-1]]
