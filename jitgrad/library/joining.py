"""Joining arrays, and splitting them."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ZERO, Poly, axes, smaller
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import array, ones
from jitgrad.library.shapes import (
    along,
    at_least,
    axis_number,
    broadcast_to,
    expand_dims,
    moveaxis,
    ndim,
    on_axis,
    ravel,
    reshape,
    window,
)
from jitgrad.library.ufuncs import deliver
from jitgrad.tracing import arrays, sequences, subscripts
from jitgrad.tracing.arrays import asarray, has_runs, poly_of
from jitgrad.tracing.state import require
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, integer


def _is_rolled(items: Any) -> bool:
    return isinstance(items, Array) or (isinstance(items, list | tuple) and has_runs(items))


def _stored(joined: Array, out: Any, dtype: Any) -> Array:
    if dtype is not None:
        raise TypeError("only one of `out` and `dtype` can be given")
    if ndim(out) != joined.ndim:
        raise ValueError("Output array has wrong dimensionality")
    arrays.require_same(arrays.extents_of(out), joined.extents, "`out` has the shape {} and not {}")
    return deliver(joined, out)


@implements(np.concatenate)
def concatenate(arrays_: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Array:
    if out is not None:
        return _stored(concatenate(arrays_, axis), out, dtype)
    if _is_rolled(arrays_) and axis is not None:
        require_nonnegative(asarray(arrays_).extents[0] - 1, "need at least one array to concatenate")
        rows = moveaxis(asarray(arrays_), 0, axis := axis_number(axis, ndim(arrays_) - 1))
        merged = (*rows.shape[:axis], rows.shape[axis] * rows.shape[axis + 1], *rows.shape[axis + 2 :])
        return array(reshape(rows, merged), dtype)
    parts = [ravel(part) if axis is None else asarray(part) for part in sequences.items_of(arrays_)]
    if not parts or not parts[0].extents:
        raise ValueError("need at least one array, of at least one dimension, to concatenate")
    joined = arrays.concatenate(parts, axis_number(0 if axis is None else axis, len(parts[0].extents)))
    return FUNCTIONS[np.asarray](Array.new(joined, arrays.all_row_major(parts)), dtype)


@implements(np.stack)
def stack(arrays_: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Array:
    if out is not None:
        return _stored(stack(arrays_, axis), out, dtype)
    if _is_rolled(arrays_):
        return array(moveaxis(asarray(arrays_), 0, axis), dtype, order="C")
    return concatenate([expand_dims(part, axis) for part in sequences.items_of(arrays_)], axis, dtype=dtype)


def _joined(parts: Any, prepare: Callable[[Array], Array], axis: Callable[[Array], int], dtype: Any = None) -> Array:
    if _is_rolled(parts):
        rows = asarray(parts)
        example = prepare(rows.view(rows.extents[1:], (ZERO, *axes(len(rows.extents) - 1))))
        return concatenate(reshape(rows, (rows.shape[0], *example.shape)), axis(example), dtype=dtype)
    prepared = [prepare(asarray(part)) for part in sequences.items_of(parts)]
    return concatenate(prepared, axis(prepared[0]) if prepared else 0, dtype=dtype)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None) -> Array:
    return _joined(tup, functools.partial(at_least, 2), lambda part: 0, dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Array:
    return _joined(tup, functools.partial(at_least, 1), lambda part: int(len(part.extents) > 1), dtype)


@implements(np.column_stack)
def column_stack(tup: Any) -> Array:
    return _joined(tup, lambda part: part if len(part.extents) > 1 else reshape(part, (-1, 1)), lambda part: 1)


@implements(np.dstack)
def dstack(tup: Any) -> Array:
    return _joined(tup, functools.partial(at_least, 3), lambda part: 2)


@implements(np.block)
def block(arrays_: Any, /) -> Array:
    def depth(part: Any) -> int:
        if isinstance(part, tuple):
            raise TypeError("only lists can be used to arrange blocks")
        depths = set(map(depth, sequences.items_of(part))) if isinstance(part, list) else {-1}
        if len(depths) != 1:
            raise ValueError("the lists of blocks must not be empty, and must be nested to one depth")
        return depths.pop() + 1

    def assembled(part: Any, levels: int, rank: int) -> Array:
        if not levels:
            return array(part, ndmin=rank)
        return concatenate([assembled(piece, levels - 1, rank) for piece in sequences.items_of(part)], -levels)

    def widest(part: Any) -> int:
        return max(map(widest, sequences.items_of(part))) if isinstance(part, list) else ndim(part)

    levels = depth(arrays_)
    return assembled(arrays_, levels, max(levels, widest(arrays_)))


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Array:
    return concatenate([asarray(arr), asarray(values)], axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Array:
    if isinstance(obj, slice) or ndim(obj):
        raise TraceError("np.insert is supported at one position only.", "Use np.concatenate on slices.")
    arr, axis = on_axis(arr, axis)
    fits = (-arr.shape[axis] <= obj) & (obj <= arr.shape[axis])
    require(arrays.atom_of(fits), IndexError, subscripts.OUT_OF_BOUNDS.format(axis), poly_of(obj), arr.extents[axis])
    values = moveaxis(array(values, arr.dtype, ndmin=arr.ndim), 0, axis)
    values = broadcast_to(values, (*arr.shape[:axis], values.shape[axis], *arr.shape[axis + 1 :]))
    return concatenate([arr[along(axis, slice(obj))], values, arr[along(axis, slice(obj, None))]], axis)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Array:
    arr, axis = on_axis(arr, axis)
    length = arr.extents[axis]
    if isinstance(obj, slice) or ndim(obj):
        stays = ones(integer(length), bool)
        stays[list(obj) if isinstance(obj, tuple) else obj] = False
        return arr[along(axis, stays)]
    gone = subscripts.checked(poly_of(obj), length, axis)
    joined = arrays.concatenate([window(arr, axis, ZERO, gone), window(arr, axis, gone + 1, length - gone - 1)], axis)
    return Array.new(joined, arr.is_row_major)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    ary = asarray(ary)
    axis = axis_number(axis, ary.ndim)
    if ndim(indices_or_sections):
        cuts = [None, *sequences.items_of(indices_or_sections), None]
        return [ary[along(axis, slice(start, stop))] for start, stop in itertools.pairwise(cuts)]
    if (count := operator.index(indices_or_sections)) <= 0:
        raise ValueError("number sections must be larger than 0.")
    least, longer = ary.extents[axis] // count, ary.extents[axis] % count
    ends = [ZERO, *(least * k + smaller(longer, Poly.of(k)) for k in range(1, count)), ary.extents[axis]]
    return [window(ary, axis, start, stop - start) for start, stop in itertools.pairwise(ends)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    if ndim(indices_or_sections) or (count := operator.index(indices_or_sections)) <= 0:
        return array_split(ary, indices_or_sections, axis)
    ary = asarray(ary)
    axis = axis_number(axis, ary.ndim)
    each = ary.extents[axis] // count
    arrays.require_equal(
        each * count, ary.extents[axis], ValueError, "array split does not result in an equal division"
    )
    return [window(ary, axis, each * k, each) for k in range(count)]


def _split_along(axis: int, least_rank: int, ary: Any, indices_or_sections: Any) -> list[Array]:
    if ndim(ary) < least_rank:
        raise ValueError(f"this split only works on arrays of {least_rank} or more dimensions")
    return split(ary, indices_or_sections, min(axis, ndim(ary) - 1))


FUNCTIONS[np.hsplit] = functools.partial(_split_along, 1, 1)
FUNCTIONS[np.vsplit] = functools.partial(_split_along, 0, 2)
FUNCTIONS[np.dsplit] = functools.partial(_split_along, 2, 3)


@implements(np.unstack)
def unstack(x: Any, /, *, axis: Any = 0) -> tuple[Any, ...]:
    return tuple(sequences.items_of(moveaxis(x, axis, 0)))
