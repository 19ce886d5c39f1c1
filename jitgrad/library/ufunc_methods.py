"""The methods of ufuncs: `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import size_of, unravel
from jitgrad.library import number_formats, reductions, ufuncs  # noqa: F401  (The first defines ufuncs too.)
from jitgrad.library.checks import require_all
from jitgrad.library.creation import asarray_, empty
from jitgrad.library.joining import append
from jitgrad.library.loops import for_each
from jitgrad.library.shapes import axis_number, moveaxis, window
from jitgrad.ops.indexing import add_at
from jitgrad.tracing import arrays, subscripts
from jitgrad.tracing.arrays import asarray, atom_of, poly_of
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array, concrete, integer

_REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: reductions.sum_,
    np.multiply: reductions.prod,
    np.maximum: reductions.max_,
    np.minimum: reductions.min_,
    np.logical_or: reductions.any_,
    np.logical_and: reductions.all_,
}


def _accumulator(ufunc: np.ufunc, a: Array, dtype: Any) -> np.dtype:
    return ufunc.accumulate(np.ones(1, a.dtype), dtype=dtype).dtype


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    a = asarray(array)
    a, axis = asarray_(a, _accumulator(ufunc, a, dtype)), axis if a.ndim else None
    if ufunc in _REDUCTIONS:
        return ufuncs.deliver(_REDUCTIONS[ufunc](a, axis, keepdims=keepdims, **options).astype(a.dtype), out)
    if options:
        raise TraceError(f"{ufunc.__name__}.reduce is not supported with {[*options]}.", "Use np.where beforehand.")
    if ufunc.identity is None:
        reductions.require_elements(a, axis, ufunc.__name__)
        ufunc.reduce(np.ones([1] * a.ndim, a.dtype), concrete(axis))  # Raises if the order of the axes would matter.
    return reductions.reduce(reductions.folding(ufunc, ufunc.identity), a, axis, None, out, keepdims)


def accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    a = asarray(array)
    return reductions.accumulate(ufunc, None, a, axis_number(axis, a.ndim), _accumulator(ufunc, a, dtype), out)


def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0) -> Array:
    a, starts = moveaxis(array, axis, 0), asarray(indices)
    require_all((starts >= 0) & (starts < a.shape[0]), IndexError, "an index of reduceat is out of bounds")
    stops = ufuncs.apply(np.maximum, (append(starts, a.shape[0])[1:], starts + 1))
    reduced = empty((*starts.shape, *a.shape[1:]), _accumulator(ufunc, a, None))

    def step(k: Any) -> None:
        reduced[k] = reduce(ufunc, window(a, 0, poly_of(starts[k]), poly_of(stops[k] - starts[k])))

    for_each(starts.shape[0], step)
    return moveaxis(reduced, 0, axis)


def outer(ufunc: np.ufunc, a: Any, b: Any, /, out: Any = None, dtype: Any = None) -> Any:
    a, b = asarray(a), asarray(b)
    return ufuncs.apply(ufunc, (a[(..., *[None] * b.ndim)], b), out, dtype)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    if not isinstance(a, Array):
        raise TypeError("the first operand of `at` must be an array")
    if (b is None) != (ufunc.nin == 1):
        raise ValueError(f"{ufunc.__name__}.at takes {ufunc.nin} operands besides the indices")
    target, _ = subscripts.select_view(a, indices)
    if not target.writeable:
        raise ValueError("assignment destination is read-only")
    others = [] if b is None else [Array.new(arrays.broadcast(asarray(b), target.extents).atom)]
    if ufunc in (np.add, np.subtract) and a.dtype.kind != "b" and np.can_cast(others[0].dtype, a.dtype, "same_kind"):
        change = atom_of(others[0], a.dtype)
        a.cell.write(add_at(a.cell.read(), change if ufunc is np.add else -change, target.coordinates))
        return

    def step(k: Any) -> None:
        place = unravel(poly_of(k), target.extents)
        elements = [x.view((), place) for x in (target, *others)]
        elements[0][...] = ufuncs.apply(ufunc, elements)

    for_each(integer(size_of(target.extents)), step)


for _ufunc in ufuncs.KERNELS:
    for _method in (at, outer, reduce, reduceat, accumulate) if _ufunc.nin == 2 else (at,):
        FUNCTIONS[getattr(_ufunc, _method.__name__)] = functools.partial(_method, _ufunc)
