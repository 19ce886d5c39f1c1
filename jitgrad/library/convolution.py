"""`np.convolve` and `np.correlate`."""

from typing import Any

import numpy as np

from jitgrad.ir.poly import ZERO, Poly, axes
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import array, zeros
from jitgrad.library.reductions import sum_
from jitgrad.library.shapes import at_least, window
from jitgrad.library.ufunc_methods import at
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.state import current
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array


def _has_many_taps(shorter: Poly, longer: Poly) -> bool:
    """If so, an inner product for each result beats a pass over memory for each tap."""
    return current.extents.nonnegative(shorter - 128) and current.extents.nonnegative(longer - 8 * shorter)


def _convolved(a: Array, v: Array, mode: Any, late: Poly = ZERO) -> Array:
    """If `late` is 1, mode "same" drops its odd element at the start rather than at the end."""
    if a.ndim != 1 or v.ndim != 1:
        raise ValueError("only one-dimensional arrays can be convolved")
    if mode not in ("full", "same", "valid"):
        raise ValueError("mode must be one of 'valid', 'same' or 'full'")
    extents, (tap, place) = current.extents, axes(2)
    shorter, longer = extents.smaller(*a.extents, *v.extents), extents.larger(*a.extents, *v.extents)
    require_nonnegative(shorter - 1, "the arrays to convolve cannot be empty")
    if v.extents != (shorter,):
        a, v = v, a
    if v.extents == (shorter,) and _has_many_taps(shorter, longer):
        products = a.view((longer - shorter + 1, shorter), (tap + place,)) * v[::-1]
        middle = sum_(products, 1, products.dtype)
        if mode == "valid":
            return middle
        head, tail = (_convolved(window(a, 0, start, shorter), v, "full") for start in (ZERO, longer - shorter))
        cut = ZERO if mode == "full" else (shorter - 1 + late) // 2
        before, after = window(head, 0, cut, shorter - 1 - cut), shorter - 1 if mode == "full" else cut
        return Array.new(arrays.concatenate([before, middle, window(tail, 0, shorter, after)], 0))
    # The long axis is innermost, so that it vectorises.
    if mode == "valid" and v.extents == (shorter,):
        products = a.view((shorter, longer - shorter + 1), (place + shorter - 1 - tap,)) * v[:, None]
        return sum_(products, 0, products.dtype)
    # Scattered, since padding with zeros would turn an infinite tap into NaN.
    products = v[:, None] * a
    full = zeros(a.shape[0] + v.shape[0] - 1, products.dtype)
    at(np.add, full.view(products.extents, (tap + place,)), ..., products)
    if mode == "full":
        return full
    start, length = ((shorter - 1 + late) // 2, longer) if mode == "same" else (shorter - 1, longer - shorter + 1)
    return array(window(full, 0, start, length))


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Array:
    return _convolved(at_least(1, a), at_least(1, v), mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Array:
    a, v = asarray(a), asarray(v)
    return _convolved(a, v[::-1].conj(), mode, arrays.atom_of(a.size < v.size, np.dtype(int)))
