"""NumPy's ufuncs: promotion, broadcasting, `out` and `where`, round a kernel that works on IR operands."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT, ONE, ZERO
from jitgrad.ir.values import BOOL, FLOAT, Atom
from jitgrad.library.ufunc_kernels import NUMPY_KERNELS, Kernel
from jitgrad.ops import arithmetic as op
from jitgrad.ops.elementwise import stretched
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import as_operand, atom_of, dtype_of, extents_of, promoted, python_type
from jitgrad.tracing.integer_bounds import INT64_MAX
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, Scalar, is_weak, result, scalar
from jitgrad.tracing.wide_integers import WideInteger, hide_wraparound, is_python_integer

KERNELS: dict[np.ufunc, Kernel] = {}
COMPLEX_KERNELS: dict[np.ufunc, Kernel] = {}  # Where they differ.
UINT = np.dtype(np.uint64)
COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
# On int64, these depend on more than the operands' values modulo 2**64.
ORDER_DEPENDENT = COMPARISONS | {
    np.floor_divide, np.remainder, np.fmod, np.maximum, np.minimum, np.fmax, np.fmin, np.absolute, np.sign,
    np.left_shift, np.right_shift, np.gcd, np.lcm,
}  # fmt: skip
LOGICAL = {np.logical_and, np.logical_or, np.logical_xor, np.logical_not}


def map_elements(kernel: Kernel, operands: Sequence[Any], dtypes: Sequence[Any], out: Any = None) -> Any:
    """Broadcast the operands, convert each to its dtype, and apply a function of IR operands."""
    shape = arrays.broadcast_shapes(*map(extents_of, [*operands, *[out] * (out is not None)]))
    atoms = [atom_of(operand, dtype, shape) for operand, dtype in zip(operands, dtypes, strict=True)]
    return deliver(result(stretched(kernel(*atoms), shape), arrays.all_row_major(operands)), out)


def deliver(value: Any, out: Any) -> Any:
    """The value, or `out` once the value has been stored in it."""
    if out is None:
        return value
    (out,) = out if isinstance(out, tuple) else (out,)
    if not isinstance(out, Array):
        raise TypeError("`out` must be an array")
    if not np.can_cast(dtype_of(value), out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the result from {dtype_of(value)} to {out.dtype} with casting rule 'same_kind'")
    if len(extents_of(value)) > len(out.extents):
        raise ValueError("the output array has too few dimensions")
    out[...] = value
    return out


def resolution_types(operands: Sequence[Any]) -> list[Any]:
    """For `ufunc.resolve_dtypes`, which is told of Python's numbers by their types, and adapts them."""
    types: list[Any] = [python_type(x) if is_weak(x) and dtype_of(x) != BOOL else dtype_of(x) for x in operands]
    return list(map(np.dtype, types)) if all(isinstance(kind, type) for kind in types) else types


def _loop_dtypes(ufunc: np.ufunc, operands: Sequence[Any], dtype: Any) -> list[np.dtype]:
    """Those to which NumPy converts the operands."""
    types = resolution_types(operands)
    wanted: dict[str, Any] = {} if dtype is None else {"signature": (*[None] * len(types), np.dtype(dtype))}
    *inputs, _ = ufunc.resolve_dtypes((*types, None), **wanted)
    return [BOOL] * len(inputs) if ufunc in LOGICAL else inputs


def _by_value(compare: Kernel, operands: Sequence[Any]) -> tuple[Kernel, Sequence[Any], list[np.dtype]]:
    """The kernel, operands and dtypes that compare two integers exactly, whatever their types can hold."""
    if any(dtype_of(x).kind == "O" for x in operands):  # A Python integer beyond 64 bits.
        operands = [Scalar(x.atom, weak=True) if isinstance(x, WideInteger) else x for x in operands]
        operands = [(math.inf if x > 0 else -math.inf) if dtype_of(x).kind == "O" else x for x in operands]
        return compare, operands, [FLOAT] * 2

    def across_signs(x: Atom, y: Atom) -> Atom:
        signed, if_negative = (x, compare(-ONE, ZERO)) if x.dtype == INT else (y, compare(ZERO, -ONE))
        return op.select(op.less(signed, 0), if_negative, compare(op.cast(x, UINT), op.cast(y, UINT)))

    dtypes = [UINT if dtype_of(x) == UINT else INT for x in operands]
    return (compare if dtypes[0] == dtypes[1] else across_signs), operands, dtypes


def _with_wraparound(kernel: Kernel) -> Kernel:
    return lambda *atoms: kernel(*map(hide_wraparound, atoms))


def apply(ufunc: np.ufunc, operands: Sequence[Any], out: Any = None, dtype: Any = None, where: Any = True) -> Any:
    operands = list(map(as_operand, operands))
    inputs = _loop_dtypes(ufunc, operands, dtype)
    kernel = COMPLEX_KERNELS[ufunc] if inputs[0].kind == "c" and ufunc in COMPLEX_KERNELS else KERNELS[ufunc]
    if ufunc in COMPARISONS and inputs[0].kind in "iu" and (inputs[0] != inputs[1] or any(map(is_weak, operands))):
        kernel, operands, inputs = _by_value(kernel, operands)
    if ufunc in ORDER_DEPENDENT and INT in inputs and not all(map(is_weak, operands)):
        kernel = _with_wraparound(kernel)
    (out,) = out if isinstance(out, tuple) else (out,)
    if where is True:
        return map_elements(kernel, operands, inputs, out)
    if out is None:
        raise TraceError("`where=` without `out=` leaves elements undefined.", "Pass `out=`, or use np.where.")
    return deliver(select(where, map_elements(kernel, operands, inputs), out), out)


def define(ufunc: np.ufunc, kernel: Kernel) -> None:
    def call(*operands: Any, out: Any = None, dtype: Any = None, where: Any = True, order: str = "K") -> Any:
        if not ufunc.nin <= len(operands) <= ufunc.nin + 1:
            raise TypeError(f"{ufunc.__name__}() takes {ufunc.nin} arguments")
        out = operands[-1] if len(operands) > ufunc.nin else out
        value = apply(ufunc, operands[: ufunc.nin], out, dtype, where)
        return FUNCTIONS[np.copy](value, order) if order != "K" and out is None and extents_of(value) else value

    KERNELS[ufunc], FUNCTIONS[ufunc] = kernel, call


for _ufunc, _kernel in NUMPY_KERNELS.items():
    define(_ufunc, _kernel)


def select(condition: Any, x: Any, y: Any) -> Any:
    operands = list(map(as_operand, (condition, x, y)))
    dtype = promoted(*operands[1:])
    return map_elements(op.select, operands, (BOOL, dtype, dtype))


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    return arrays.asarray(select(condition, *choices)) if choices else FUNCTIONS[np.nonzero](condition)


@implements(np.clip, method="clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = as_operand(a)
    for ufunc, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in bounds:
            if type(bound) is int and dtype_of(a).kind in "iu":  # A bound beyond the type's range has no effect.
                limits = np.iinfo(dtype_of(a))
                bound = None if (bound <= limits.min if ufunc is np.maximum else bound >= limits.max) else bound
            elif isinstance(bound, Scalar) and is_python_integer(bound) and dtype_of(a).kind in "iu":
                bound = _clamp_bound(atom_of(bound, INT), dtype_of(a), is_lower=ufunc is np.maximum)
            a = a if bound is None else apply(ufunc, (a, bound))
    return deliver(apply(np.positive, (a,)), out)


def detach(x: Any) -> Any:
    """Return `x` as a constant. An equality test on it is then not taken for a special case that needs a limit."""
    return map_elements(op.stop_gradient, [x], [None])


def _clamp_bound(bound: Atom, dtype: np.dtype, is_lower: bool) -> Any:
    limits = np.iinfo(dtype)
    return scalar(
        op.maximum(bound, limits.min) if is_lower else op.minimum(bound, min(limits.max, INT64_MAX)), weak=True
    )


def clip_rounding(a: Any) -> Any:
    """Clip to [-1, 1] what only rounding takes beyond. That is no kink, so the derivatives stay those of `a`."""

    def kernel(x: Atom) -> Atom:
        fixed = op.stop_gradient(x)
        change = op.select(op.less(op.absolute(fixed), math.inf), fixed - x, 0)
        return op.minimum(op.maximum(fixed, -1), 1) - change

    return map_elements(kernel, [a], [None])


@implements(np.round, np.around, method="round")
def round_(a: Any, decimals: int = 0, out: Any = None) -> Any:
    a, digits = as_operand(a), abs(operator.index(decimals))
    scale = 10.0**digits if digits <= sys.float_info.max_10_exp else math.inf
    if dtype_of(a).kind not in "fc" and decimals >= 0:
        return deliver(apply(np.positive, (a,)), out)
    into, back = (np.multiply, np.divide) if decimals >= 0 else (np.divide, np.multiply)
    rounded = apply(back, (apply(np.rint, (apply(into, (a, scale)),)), scale))
    return deliver(result(atom_of(rounded, dtype_of(a))), out)
