"""Grids of coordinates and indices, and the objects that build arrays from subscripts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ONE, ZERO, axes, size_of, unravel
from jitgrad.ir.values import BOOL
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import arange, array, asarray_, empty, linspace, positions, shape_of
from jitgrad.library.joining import concatenate, stack
from jitgrad.library.loops import for_each
from jitgrad.library.selection import flatnonzero
from jitgrad.library.shapes import axis_number, moveaxis, ravel
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import as_operand, asarray, poly_of
from jitgrad.tracing.sequences import Indexed
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, integer


def _spread(vectors: Sequence[Array], sparse: bool) -> tuple[Array, ...]:
    """Views in which the k-th vector runs along the k-th axis."""
    position = axes(len(vectors))
    return tuple(
        vector.view(
            tuple(ONE if sparse and j != k else other.extents[0] for j, other in enumerate(vectors)),
            (position[k],),
            writeable=sparse,
        )
        for k, vector in enumerate(vectors)
    )


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    grids = _spread(list(map(ravel, xi)), sparse)
    if indexing == "xy" and len(grids) > 1:
        grids = tuple(grid.swapaxes(0, 1) for grid in grids)
    return tuple(grid.copy() for grid in grids) if copy else grids


@implements(np.ix_)
def ix(*args: Any) -> tuple[Array, ...]:
    vectors = [asarray(np.zeros(0, int) if isinstance(arg, list | tuple) and not arg else arg) for arg in args]
    if any(vector.ndim != 1 for vector in vectors):
        raise ValueError("Cross index must be 1 dimensional")
    return _spread([flatnonzero(vector) if vector.dtype == BOOL else vector for vector in vectors], True)


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    grids = _spread([asarray_(positions((extent,), 0), dtype) for extent in shape_of(dimensions)], sparse)
    return grids if sparse else stack(grids)


@implements(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return current.outside.call(function, *indices(shape, dtype), **kwargs)


@implements(np.diag_indices)
def diag_indices(n: Any, ndim: int = 2) -> tuple[Array, ...]:
    return (arange(n),) * ndim


@implements(np.diag_indices_from)
def diag_indices_from(arr: Array) -> tuple[Array, ...]:
    arrays.require_same(arr.extents, arr.extents[:1] * max(arr.ndim, 2), "the shape {} is not {}")
    return diag_indices(arr.shape[0], arr.ndim)


def _triangle_of(function: Any) -> Any:
    def triangle(arr: Array, k: Any = 0) -> Any:
        rows, columns = arr.shape
        return current.outside.call(function, rows, k, columns)

    return triangle


FUNCTIONS[np.tril_indices_from] = _triangle_of(np.tril_indices)
FUNCTIONS[np.triu_indices_from] = _triangle_of(np.triu_indices)


def _points(part: slice) -> Array:
    """The range that a slice stands for. An imaginary step is a number of points."""
    start = 0 if part.start is None else part.start
    if part.step is not None and FUNCTIONS[np.iscomplexobj](part.step):
        return linspace(start, part.stop, FUNCTIONS[int](abs(part.step)))
    return arange(start, part.stop, 1 if part.step is None else part.step)


@implements(type(np.mgrid).__getitem__)
def grid(maker: Any, key: Any) -> Any:
    if isinstance(key, slice):
        return _points(key)
    vectors = list(map(_points, key))
    dtype = np.result_type(*(vector.dtype for vector in vectors))
    grids = _spread([asarray_(vector, dtype) for vector in vectors], maker.sparse)
    return grids if maker.sparse else stack(grids)


@implements(type(np.r_).__getitem__)
def joined(maker: Any, key: Any) -> Array:
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, str) for item in items):
        raise TraceError("string directives in np.r_ and np.c_ are not supported.", "Use np.concatenate.")
    parts = [_points(item) if isinstance(item, slice) else as_operand(item) for item in items]
    dtype = arrays.promoted(*parts)
    parts = [array(part, dtype, ndmin=1) for part in parts]
    return concatenate([p[:, None] if p.ndim == 1 else p for p in parts], -1) if maker.axis else concatenate(parts)


@implements(np.ndindex)
def ndindex(*shape: Any) -> Indexed:
    extents = shape_of(shape[0] if len(shape) == 1 else shape)
    return Indexed(size_of(extents), lambda k: tuple(map(integer, unravel(k, extents))))


@implements(np.ndenumerate)
def ndenumerate(arr: Any) -> Indexed:
    arr = asarray(arr)
    places = ndindex(arr.shape)
    return Indexed(places.span, lambda k: (places.item(k), arr[places.item(k)]))


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Array:
    axis = axis_number(axis, asarray(arr).ndim)
    lanes = moveaxis(asarray(arr), axis, -1)
    places = ndindex(lanes.shape[:-1])
    require_nonnegative(places.span - 1, "Cannot apply_along_axis when any iteration dimensions are 0")

    def applied(k: Any) -> Array:
        return asarray(current.outside.call(func1d, lanes[places.item(poly_of(k))], *args, **kwargs))

    first = applied(0)
    results = empty((*lanes.shape[:-1], *first.shape), first.dtype, "K")
    results[places.item(ZERO)] = first
    for_each(integer(places.span - 1), lambda k: results.__setitem__(places.item(poly_of(k + 1)), applied(k + 1)))
    return moveaxis(results, tuple(range(-first.ndim, 0)), tuple(range(axis, axis + first.ndim)))
