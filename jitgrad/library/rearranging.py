"""Moving elements about: rolls, flips, repeats and triangles."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ONE, ZERO, Poly, axes, flat_position, size_of
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import arange, array, empty, shape_of, tri
from jitgrad.library.shapes import (
    axis_number,
    axis_numbers,
    broadcast_to,
    listed,
    ndim,
    on_axis,
    ravel,
    reshape,
    swapaxes,
    window,
)
from jitgrad.library.sorting import searchsorted
from jitgrad.library.ufuncs import select
from jitgrad.ops.reductions import kept
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, integer


def _reduced_shift(shift: Poly, length: Poly) -> Poly:
    """`shift % length`, without a division where the shift is less than one turn."""
    for candidate in (shift, shift + length):
        if current.extents.nonnegative(candidate) and current.extents.nonnegative(length - candidate):
            return candidate
    return shift % length


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Array:
    a = asarray(a)
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    shifts, numbers = listed(shift), listed(axis)
    (count,) = np.broadcast_shapes(len(shifts), len(numbers))
    rolled = array(a)
    for k in range(count):
        number = axis_number(numbers[k % len(numbers)], a.ndim)
        length = a.extents[number]
        cut = _reduced_shift(poly_of(shifts[k % len(shifts)]), length)
        # Two block copies, which unlike a gather modulo the length can be vectorised.
        parts = [window(rolled, number, length - cut, cut), window(rolled, number, ZERO, length - cut)]
        rolled = Array.new(arrays.concatenate(parts, number), a.is_row_major)
    return rolled


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    m = asarray(m)
    flipped = axis_numbers(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in flipped else 1) for k in range(m.ndim))]


FUNCTIONS.update({np.flipud: lambda m: flip(m, 0), np.fliplr: lambda m: flip(m, 1)})


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Array:
    m, turns = asarray(m), operator.index(k) % 4
    first, second = axis_numbers(axes, m.ndim)
    flipped = flip(m, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


def _merged(x: Array, groups: Sequence[int]) -> Array:
    """A copy in which each run of axes, of the lengths in `groups`, has become one axis."""
    runs = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(groups, initial=0))]
    merged, position = empty([integer(size_of(x.extents[run])) for run in runs], x.dtype), axes(x.ndim)
    # Written rather than gathered, which needs no division.
    merged.view(x.extents, tuple(flat_position(position[run], x.extents[run]) for run in runs))[...] = x
    return merged


def _interleaved(outer: Sequence[Any], inner: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(itertools.chain(*zip(outer, inner, strict=True)))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Array:
    counts = shape_of(reps)
    a = array(A, ndmin=len(counts))
    counts = (ONE,) * (a.ndim - len(counts)) + counts
    return _merged(a.view(_interleaved(counts, a.extents), axes(2 * a.ndim)[1::2]), [2] * a.ndim)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    if not (ndim(a) and ndim(b)):
        return asarray(a) * asarray(b)
    rank = max(ndim(a), ndim(b))
    a, b = array(a, ndmin=rank), array(b, ndmin=rank)
    shape, position = _interleaved(a.extents, b.extents), axes(2 * rank)
    return _merged(a.view(shape, position[::2]) * b.view(shape, position[1::2]), [2] * rank)


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Array:
    a, axis = on_axis(a, axis)
    if ndim(repeats):
        counts = broadcast_to(repeats, a.shape[axis])
        require_nonnegative(poly_of(counts.min(initial=0)), "repeats may not contain negative values")
        return a.take(searchsorted(counts.cumsum(), arange(counts.sum()), "right"), axis)
    shape, position = (*a.extents[: axis + 1], *shape_of(repeats), *a.extents[axis + 1 :]), axes(a.ndim + 1)
    return _merged(a.view(shape, kept(position, [axis + 1])), [1 + (k == axis) for k in range(a.ndim)])


def _on_or_below(m: Array, k: Any) -> Array:
    return tri(m.shape[-2:][0], m.shape[-1], k, bool)


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Array:
    return select(_on_or_below(m := asarray(m), k), m, False)


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Array:
    return select(_on_or_below(m := asarray(m), k - 1), False, m)


@implements(sliding_window_view)
def sliding_windows(x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False) -> Array:
    if writeable:
        raise TraceError("windows that overlap cannot be written to.", "Write to slices of the array itself.")
    x, widths = asarray(x), shape_of(window_shape)
    numbers = range(x.ndim) if axis is None else [axis_number(k, x.ndim) for k in listed(axis)]
    if len(numbers) != len(widths):
        raise ValueError("window_shape needs one length for each axis")
    shape, coordinates = list(x.extents), list(axes(x.ndim))
    for number, width, offset in zip(numbers, widths, axes(x.ndim + len(widths))[x.ndim :], strict=True):
        require_nonnegative(shape[number] - width, "window shape cannot be larger than input array shape")
        shape[number] -= width - 1
        coordinates[number] += offset
    return x.view((*shape, *widths), tuple(coordinates), writeable=False)
