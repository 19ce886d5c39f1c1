"""Making arrays: from nothing, from ranges, and from other values."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import Shape, axes
from jitgrad.ir.values import FLOAT, real_dtype
from jitgrad.library.checks import require_all, require_nonnegative
from jitgrad.library.maths import to_integer
from jitgrad.ops import arithmetic, indexing
from jitgrad.tracing import arrays, sequences
from jitgrad.tracing.arrays import as_operand, asarray, atom_of, dtype_of, poly_of, supported
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, Derivation, integer, result


def shape_of(shape: Any) -> Shape:
    is_sequence = isinstance(shape, list | tuple) or (isinstance(shape, Array) and shape.extents)
    extents = tuple(map(poly_of, sequences.items_of(shape) if is_sequence else [shape]))
    for extent in extents:
        require_nonnegative(extent, "negative dimensions are not allowed")
    return extents


def positions(shape: Shape, axis: int) -> Array:
    """Each element's index along one axis."""
    return Array.new(indexing.tabulate(axes(len(shape))[axis], shape))


@implements(np.empty)
def empty(shape: Any, dtype: Any = None, order: str = "C") -> Array:
    return Array.new(indexing.empty(shape_of(shape), supported(dtype)), order == "C")


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Array:
    filled = empty(shape, dtype_of(as_operand(fill_value)) if dtype is None else dtype, order)
    filled[...] = fill_value
    return filled


@implements(np.zeros)
def zeros(shape: Any, dtype: Any = None, order: str = "C") -> Array:
    return full(shape, 0, supported(dtype), order)


@implements(np.ones)
def ones(shape: Any, dtype: Any = None, order: str = "C") -> Array:
    return full(shape, 1, supported(dtype), order)


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Array:
    a = asarray(a)
    order = "C" if order in "KA" and a.is_row_major else order
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, order)


def _filled_like(value: int) -> Callable[..., Array]:
    return lambda a, dtype=None, order="K", *, shape=None: full_like(a, value, dtype, order, shape=shape)


FUNCTIONS.update({np.zeros_like: _filled_like(0), np.ones_like: _filled_like(1), np.empty_like: _filled_like(0)})


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Array:
    return array(a, order=order)


@implements(method="copy")
def copy_method(a: Any, order: str = "C") -> Any:
    return copy(a, order) if isinstance(a, Array) else a


@implements(np.array)
def array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0) -> Array:
    x = asarray(object)
    dtype = x.dtype if dtype is None else supported(dtype)
    if copy is False and (dtype != x.dtype or order in ("C", "F") or not isinstance(object, Array)):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if copy or dtype != x.dtype or order in ("C", "F"):
        copied = Array.new(atom_of(x, dtype), order == "C" or (order != "F" and x.is_row_major))
        if not copy and dtype == x.dtype:
            # NumPy copies only if the layout calls for it.
            copied.mark_possible_view(x, Derivation(x, lambda source, _: np.asarray(source, order=order)))
        x = copied
    while len(x.extents) < ndmin:
        x = arrays.with_leading_axis(x)
    return x


@implements(np.asarray, np.asanyarray)
def asarray_(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Array:
    return array(a, dtype, copy=copy, order=order)


def as_float(a: Any, dtype: Any = None) -> Array:
    """Floats and complex numbers keep their precision, and everything else becomes float64."""
    a = asarray(a)
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise TraceError(f"averaging in {np.dtype(dtype)} is not supported.", "Convert the result with astype.")
    return asarray_(a, dtype or (a.dtype if a.dtype.kind in "fc" else FLOAT))


def as_double(a: Any) -> Array:
    """As float64, or complex128."""
    return asarray_(a, np.promote_types(asarray(a).dtype, FLOAT))


def as_real(a: Any) -> Array:
    """As float64, for a function that would otherwise drop an imaginary part."""
    if (a := as_double(a)).dtype != FLOAT:
        raise TraceError("this argument cannot be complex.", "Pass its `.real`, `.imag` or `abs()`.")
    return a


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite)
def asarray_chkfinite(a: Any, dtype: Any = None) -> Array:
    a = asarray_(a, dtype)
    require_all(FUNCTIONS[np.isfinite](a), ValueError, "array must not contain infs or NaNs")
    return a


@implements(np.astype, method="astype")
def astype(x: Any, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
    return array(x, dtype, copy=copy or None, order=order) if isinstance(x, Array) else result(atom_of(x, dtype))


def _conversion(dtype: np.dtype) -> Callable[..., Any]:
    def convert(value: Any = 0, /) -> Any:
        if isinstance(value, str):
            return dtype.type(value)
        return asarray_(value, dtype) if arrays.extents_of(value) else result(atom_of(value, dtype))

    return convert


for _code in "b1 i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split():
    FUNCTIONS[np.dtype(_code).type] = _conversion(np.dtype(_code))


@implements(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: Any = -1) -> Array:
    values = array(iter if isinstance(iter, list | tuple | sequences.Range) else sequences.items_of(iter), dtype)
    require_nonnegative(values.extents[0] - poly_of(count), "iterator too short")
    return values[: count + (count < 0) * (values.size - count)]  # A negative count stands for all.


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    if all(dtype_of(bound).kind in "iu" for bound in (start, stop, step)):
        return asarray_(FUNCTIONS[range](start, stop, step).as_array(), dtype)
    start, stop, step = (as_real(bound)[()] for bound in (start, stop, step))
    count = current.extents.larger(poly_of(to_integer(arithmetic.ceil)((stop - start) / step)))
    # As in NumPy, the step is the gap between the first two values once they have been converted.
    first, second = (asarray_(value, dtype) for value in (start, start + step))
    return astype(positions((count,), 0), first.dtype) * (second - first) + first


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: Any = 0
) -> Any:
    start, stop = as_operand(start), as_operand(stop)
    kind = arrays.promoted(start, stop, 0.0)
    start, stop = (asarray_(end, kind) for end in (start, stop))
    steps = astype(positions(shape_of(num), 0), real_dtype(kind))
    steps = steps[(slice(None), *[None] * max(len(start.extents), len(stop.extents)))]
    step = (stop - start) / FUNCTIONS[max](num - bool(endpoint), 1)
    values = steps * step + start
    if endpoint:
        values = FUNCTIONS[np.where]((steps == num - 1) & (num > 1), stop, values)
    if dtype is not None:
        values = astype(FUNCTIONS[np.floor](values) if np.dtype(dtype).kind in "iu" else values, dtype)
    values = FUNCTIONS[np.moveaxis](values, 0, axis)
    return (values, FUNCTIONS[np.where](num > bool(endpoint), step, np.nan)[()]) if retstep else values


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Any:
    if arrays.extents_of(base):
        raise TraceError("np.logspace with several bases is not supported.", "Use base ** np.linspace(...).")
    return asarray_(base ** linspace(start, stop, num, endpoint, axis=axis), dtype)


@implements(np.geomspace)
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: Any = 0) -> Any:
    start, stop = as_real(start), as_real(stop)
    require_all((start != 0) & (stop != 0), ValueError, "Geometric sequence cannot include zero")
    sign, log = FUNCTIONS[np.sign](start), FUNCTIONS[np.log]
    values = sign * FUNCTIONS[np.exp](linspace(log(start * sign), log(stop * sign), num, endpoint))
    if endpoint:
        values[-1:] = stop
    values[:1] = start
    return asarray_(FUNCTIONS[np.moveaxis](values, 0, axis), dtype)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Array:
    shape = tuple(current.extents.larger(poly_of(n)) for n in (N, N if M is None else M))  # Negative means empty.
    return astype(positions(shape, 1) - positions(shape, 0) <= k, dtype)


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: str = "C") -> Array:
    shape = shape_of((N, N if M is None else M))
    return astype(positions(shape, 1) - positions(shape, 0) == k, dtype, "K" if order == "C" else order)


@implements(np.identity)
def identity(n: Any, dtype: Any = float) -> Array:
    return eye(n, dtype=dtype)


@implements(method="fill")
def fill(a: Array, value: Any) -> None:
    a[...] = value


@implements(np.copyto)
def copyto(dst: Array, src: Any, *, where: Any = True) -> None:
    if not np.can_cast(arrays.promoted(dst, as_operand(src)), dst.dtype, "same_kind"):
        raise TypeError(f"cannot cast the source to {dst.dtype} with casting rule 'same_kind'")
    dst[...] = src if where is True else FUNCTIONS[np.where](where, src, dst)


@implements(np.fill_diagonal)
def fill_diagonal(a: Array, val: Any) -> None:
    if len(a.extents) != 2:
        raise TraceError("fill_diagonal is supported for matrices only.", "Assign to a[i, i, i] with i = np.arange(n).")
    if arrays.extents_of(val):
        values, length = asarray(val).ravel(), current.extents.smaller(*a.extents)
        a.view((length,), axes(1) * 2)[...] = values[positions((length,), 0) % values.size]
    else:
        # As a selection, this fuses with what comes before and after.
        a[...] = FUNCTIONS[np.where](eye(a.shape[0], a.shape[1], dtype=bool), astype(asarray(val), a.dtype), a)


@implements(operator.index)
def index(value: Any) -> Any:
    return integer(poly_of(value))
