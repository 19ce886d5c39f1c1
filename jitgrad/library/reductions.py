"""Reductions and scans."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.builder import region
from jitgrad.ir.control import Loop
from jitgrad.ir.poly import INT, ONE, axes, size_of
from jitgrad.ir.values import BOOL, Atom, Var, constant, use
from jitgrad.library import ufuncs
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import as_float, asarray_, full, positions
from jitgrad.library.shapes import at_least, axis_number, axis_numbers, moveaxis, on_axis, ravel, size
from jitgrad.ops import arithmetic
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import index, row
from jitgrad.ops.reductions import kept, reduce_max, reduce_min, reduce_sum
from jitgrad.ops.transcendental import norm_root
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, atom_of
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, is_weak, result

Reducer = Callable[[Atom, tuple[int, ...]], Atom]


def reduce(reducer: Reducer, a: Any, axis: Any, dtype: Any, out: Any, keepdims: bool) -> Any:
    """Apply `reducer(operand, axes)` with NumPy's handling of the other arguments."""
    a = asarray(a)
    over = axis_numbers(axis, len(a.extents))
    reduced = reducer(atom_of(a, dtype), over)
    if keepdims:
        shape = tuple(ONE if k in over else extent for k, extent in enumerate(a.extents))
        reduced = index(reduced, kept(axes(len(shape)), over), shape)
    return ufuncs.deliver(result(reduced, a.is_row_major), out)


def _masked(a: Any, where: Any, neutral: Any) -> Any:
    return a if where is True else ufuncs.select(arrays.broadcast(asarray(where), arrays.extents_of(a)), a, neutral)


def _started(ufunc: np.ufunc, reduced: Any, initial: Any, out: Any) -> Any:
    """A reduction's result, combined with `initial` if there is one."""
    if initial is None:
        return ufuncs.deliver(reduced, out)
    return ufuncs.apply(ufunc, (reduced, result(atom_of(initial, reduced.dtype))), out)


def _summing_dtype(a: Any, dtype: Any) -> np.dtype:
    return np.zeros(0, asarray(a).dtype).sum(dtype=dtype).dtype


def count_along(a: Array, axis: Any, keepdims: bool = False, where: Any = True) -> Any:
    """How many elements each result of a reduction stands for."""
    if where is True:
        return size(a, axis)
    return sum_(arrays.broadcast(asarray(where), a.extents), axis, keepdims=keepdims)


@implements(np.sum, method="sum")
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    dtype = _summing_dtype(a, dtype)
    total = reduce(reduce_max if dtype == BOOL else reduce_sum, _masked(a, where, False), axis, dtype, None, keepdims)
    return _started(np.add, total, initial, out)


def _scan(x: Atom, ufunc: np.ufunc, start: Any) -> Loop:
    """Fold along the first axis, stacking the partial results. As a loop it needs no rule, and is right at zeros.

    If `start` is None, the fold starts from the first row.
    """
    position, so_far = Var(INT, name="i"), Var(x.dtype, x.shape[1:])
    first = stretched(constant(0 if start is None else start, x.dtype), so_far.shape)
    with region() as inside:
        item = row(x, use(position))
        following = ufuncs.KERNELS[ufunc](use(so_far), item)
        if start is None:
            following = arithmetic.select(arithmetic.equal(use(position), 0), item, following)
    return Loop(x.shape[0], [first], position, [so_far], inside.nodes, [following], [following], [False]).emit()


def folding(ufunc: np.ufunc, start: Any) -> Reducer:
    def fold(x: Atom, over: tuple[int, ...]) -> Atom:
        for axis in sorted(over, reverse=True):
            x = use(_scan(moveaxis(Array.new(x), axis, 0).atom, ufunc, start).finals[0])
        return x

    return fold


def _is_python_integer(value: Any) -> bool:
    return is_weak(value) and arrays.dtype_of(value) == INT


@implements(np.prod, method="prod")
def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    is_shape = isinstance(a, tuple | list) and not arrays.has_runs(a) and all(map(_is_python_integer, a))
    if is_shape and a and (axis, dtype, keepdims) == (None, None, False) and where is True:
        # A product of extents stays a polynomial in them, so that slices and shapes made from it need no checks.
        return _started(np.multiply, result(size_of(map(arrays.poly_of, a))), initial, out)
    product = reduce(folding(np.multiply, 1), _masked(a, where, True), axis, _summing_dtype(a, dtype), None, keepdims)
    return _started(np.multiply, product, initial, out)


def accumulate(ufunc: np.ufunc, start: Any, a: Any, axis: Any, dtype: Any, out: Any) -> Any:
    a, axis = on_axis(at_least(1, a), axis)
    (partial,) = _scan(atom_of(moveaxis(a, axis, 0), dtype), ufunc, start).stacks
    return ufuncs.deliver(Array.new(moveaxis(Array.new(partial), 0, axis).atom, a.is_row_major), out)


@implements(np.cumsum, method="cumsum")
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    # Adding to 0.0 would lose the sign of a leading -0.0.
    return accumulate(np.add, complex(-0.0, -0.0), a, axis, _summing_dtype(a, dtype), out)


@implements(np.cumprod, method="cumprod")
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return accumulate(np.multiply, 1, a, axis, _summing_dtype(a, dtype), out)


def _cumulative(scan: Callable[..., Any], start: int) -> Callable[..., Any]:
    def cumulative(x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        x = at_least(1, x)
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension `axis` argument is required.")
        axis = axis_number(0 if axis is None else axis, x.ndim)
        partial = scan(x, axis, dtype)
        if not include_initial:
            return partial
        first = full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), start, partial.dtype)
        return Array.new(arrays.concatenate([first, partial], axis))

    return cumulative


implements(np.cumulative_sum)(_cumulative(cumsum, 0))
implements(np.cumulative_prod)(_cumulative(cumprod, 1))


def require_elements(a: Array, axis: Any, name: str) -> None:
    require_nonnegative(atom_of(size(a, axis)) - 1, f"zero-size array to reduction operation {name}")


def _extreme(reducer: Reducer, ufunc: np.ufunc) -> Callable[..., Any]:
    def extreme(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        a = asarray(a)
        if initial is not None:
            a = _masked(a, where, result(atom_of(initial, a.dtype)))
        elif where is not True:
            raise ValueError(f"to use a where mask with {ufunc.__name__}, one has to specify 'initial'")
        else:
            require_elements(a, axis, ufunc.__name__)
        return _started(ufunc, reduce(reducer, a, axis, None, None, keepdims), initial, out)

    return extreme


max_ = implements(np.max, np.amax, method="max")(_extreme(reduce_max, np.maximum))
min_ = implements(np.min, np.amin, method="min")(_extreme(reduce_min, np.minimum))


def _position_of(extreme: Callable[..., Any]) -> Callable[..., Any]:
    def find(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        if axis is None:
            found = find(ravel(a), 0)
            return ufuncs.deliver(asarray(found)[(None,) * asarray(a).ndim] if keepdims else found, out)
        a = asarray(a)
        wins = (a == extreme(a, axis, keepdims=True)) | (a != a)
        where = positions(a.extents, axis_number(axis, len(a.extents)))
        return min_(ufuncs.select(wins, where, np.iinfo(INT).max), axis, out, keepdims)

    return find


argmax = implements(np.argmax, method="argmax")(_position_of(max_))
argmin = implements(np.argmin, method="argmin")(_position_of(min_))


@implements(np.any, method="any")
def any_(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
    return reduce(reduce_max, _masked(a, where, False), axis, BOOL, out, keepdims)


@implements(np.all, method="all")
def all_(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
    return reduce(reduce_min, _masked(a, where, True), axis, BOOL, out, keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum_(asarray_(a, BOOL), axis, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return ufuncs.apply(np.subtract, (max_(a, axis, None, keepdims), min_(a, axis, None, keepdims)), out)


def _divided(total: Any, count: Any, out: Any) -> Any:
    return ufuncs.apply(np.divide, (total, count), out, total.dtype)


@implements(np.mean, method="mean")
def mean_(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    a = as_float(a, dtype)
    return _divided(sum_(a, axis, keepdims=keepdims, where=where), count_along(a, axis, keepdims, where), out)


@implements(np.var, method="var")
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    if correction is not None and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    ddof = ddof if correction is None else correction
    if dtype is not None and "c" in (np.dtype(dtype).kind, asarray(a).dtype.kind):
        raise TraceError("the variance of complex numbers is not supported with `dtype`.", "Convert them beforehand.")
    a = as_float(a, dtype)
    deviations = a - (mean_(a, axis, keepdims=axis is not None, where=where) if mean is None else mean)
    freedom = ufuncs.apply(np.maximum, (count_along(a, axis, keepdims, where) - ddof, 0))
    return _divided(sum_(squared_size(deviations), axis, keepdims=keepdims, where=where), freedom, out)


def deviation_of(variance: Callable[..., Any]) -> Callable[..., Any]:
    def std(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any) -> Any:
        return ufuncs.deliver(root_of_squares(variance(a, axis, dtype, None, *args, **options)), out)

    return std


implements(np.std, method="std")(deviation_of(var))


def squared_size(x: Any) -> Any:
    return (abs(x) if x.dtype.kind == "c" else x) ** 2


def root_of_squares(squares: Any) -> Any:
    return ufuncs.map_elements(norm_root, [squares], [None])
