"""Make the views that a call returns. These functions run in the dispatcher, after the kernel."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jitgrad.tracing.layouts import UNSHARED

Integers = Sequence[int]


def create_view(base: np.ndarray, offset: int, shape: Integers, strides: Integers, writeable: bool) -> np.ndarray:
    """Return a view of `base`, which may have any strides. `offset` and `strides` count its elements in C order.

    The result is a copy if the strides of `base` cannot express it.
    """
    if 0 in shape:
        return np.empty(shape, base.dtype)
    if base.flags.c_contiguous:
        view = np.ndarray(shape, base.dtype, base, offset * base.itemsize, [s * base.itemsize for s in strides])
        view.flags.writeable &= writeable
        return view
    start = np.array(np.unravel_index(offset, base.shape))
    following = [offset + stride * (extent > 1) for extent, stride in zip(shape, strides, strict=True)]
    steps = np.array([np.unravel_index(index, base.shape) for index in following], int).reshape(-1, base.ndim) - start
    spans = steps * (np.array(shape, int)[:, None] - 1)
    if (start + spans.clip(max=0).sum(0) < 0).any() or (start + spans.clip(min=0).sum(0) >= base.shape).any():
        return create_view(np.ascontiguousarray(base), offset, shape, strides, writeable)
    corner = base[tuple(slice(index, None) for index in start)]
    return as_strided(corner, shape, steps @ base.strides, writeable=writeable)


def resolve_aliases(*members: tuple[np.ndarray, bool, int, int, Integers]) -> list[np.ndarray]:
    """Return the arrays of `members`, with those of one allocation made to share memory.

    A member is an array, whether it is a whole allocation, and the allocation ID, offset and strides of its layout.
    """
    arrays, groups = [member[0] for member in members], defaultdict(list)
    for index, (array, _, allocation, _, _) in enumerate(members):
        if allocation != UNSHARED and array.size:
            groups[allocation].append(index)
    for group in (group for group in groups.values() if len(group) > 1):
        owner = next((members[index][0] for index in group if members[index][1]), None)
        base = (
            owner if owner is not None else np.empty(max(_get_end(*members[k]) for k in group), arrays[group[0]].dtype)
        )
        views: dict[tuple[object, ...], np.ndarray] = {} if owner is None else {_get_dense_key(owner.shape): owner}
        for index in group:
            array, _, _, offset, strides = members[index]
            if (key := (offset, array.shape, tuple(strides))) not in views:
                views[key] = create_view(base, offset, array.shape, strides, True)
                if owner is None:
                    views[key][...] = array
            arrays[index] = views[key]
    return arrays


def _get_end(array: np.ndarray, is_owner: bool, allocation: int, offset: int, strides: Integers) -> int:
    return offset + 1 + sum(max(stride, 0) * (extent - 1) for extent, stride in zip(array.shape, strides, strict=True))


def _get_dense_key(shape: tuple[int, ...]) -> tuple[object, ...]:
    return 0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
