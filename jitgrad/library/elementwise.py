"""Elementwise functions that are made of several ufuncs, and comparisons of whole arrays."""

import math
import operator
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.library.complexes import set_part
from jitgrad.library.creation import array, as_float, as_real, asarray_
from jitgrad.library.reductions import all_
from jitgrad.library.ufuncs import apply, clip, map_elements, select
from jitgrad.ops import special
from jitgrad.tracing import flow
from jitgrad.tracing.arrays import as_operand, asarray, dtype_of
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array

# For abs(y) < 1, these terms of sin(y) / y in y ** 2 give it and its first derivatives to float64 rounding.
SINC_COEFFICIENTS = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]


@implements(np.sinc)
def sinc(x: Any) -> Any:
    y = np.pi * as_float(x)
    # The quotient's derivatives cancel catastrophically near zero.
    square = y * y
    series: Any = SINC_COEFFICIENTS[-1]
    for coefficient in reversed(SINC_COEFFICIENTS[:-1]):
        series = series * square + coefficient
    return select(abs(y) < 1, series, apply(np.sin, (y,)) / y)


@implements(np.i0)
def i0(x: Any) -> Array:
    x = as_float(x)
    return asarray(map_elements(special.i0, [x], [x.dtype]))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = array(x, copy=copy or None)
    if x.dtype.kind == "c":
        for name in ("real", "imag"):
            set_part(x, name, nan_to_num(getattr(x, name), True, nan, posinf, neginf))
    elif x.dtype.kind == "f":
        largest = np.finfo(x.dtype).max
        finite = select(x == np.inf, largest if posinf is None else posinf, x)
        x[...] = select(x != x, nan, select(x == -np.inf, -largest if neginf is None else neginf, finite))
    return x if x.ndim else x[()]


@implements(np.real_if_close)
def real_if_close(a: Any, tol: Any = 100) -> Array:
    if (a := asarray(a)).dtype.kind == "c":
        cause = "the dtype that np.real_if_close gives for complex numbers depends on their values."
        raise TraceError(cause, "Use `.real`.")
    return a


@implements(np.isposinf)
def isposinf(x: Any) -> Any:
    return apply(np.equal, (as_real(x), np.inf))


@implements(np.isneginf)
def isneginf(x: Any) -> Any:
    return apply(np.equal, (as_real(x), -np.inf))


@implements(np.fix)
def fix(x: Any, out: Any = None) -> Any:
    return apply(np.trunc, (x,), out)


@implements(np.divmod)
def divmod_(x1: Any, x2: Any, /) -> tuple[Any, Any]:
    return apply(np.floor_divide, (x1, x2)), apply(np.remainder, (x1, x2))


@implements(np.modf)
def modf(x: Any, /) -> tuple[Any, Any]:
    x = asarray_(x, np.modf.resolve_dtypes((dtype_of(as_operand(x)), None, None))[0])
    whole, sign = apply(np.trunc, (x,)), apply(np.copysign, (1, x))
    return sign * select(abs(x) == np.inf, 0, sign * x - sign * whole), whole  # A zero keeps the sign of x.


@implements(np.ldexp)
def ldexp(x1: Any, x2: Any, /) -> Any:
    x, exponent = asarray(x1), asarray(x2)
    x = asarray_(x, np.ldexp.resolve_dtypes((x.dtype, exponent.dtype, None))[0])
    # In three factors, each of which is finite, since the whole power need not be.
    limit = 3 * (np.finfo(x.dtype).maxexp - 3)
    exponent = clip(asarray_(exponent, int), -limit, limit)
    for k in range(3):
        x = x * apply(np.exp2, (asarray_((exponent + k) // 3, x.dtype),))
    return x


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = as_operand(a), as_operand(b) * 1.0
    near = (abs(a - b) <= atol + rtol * abs(b)) & apply(np.isfinite, (b,)) | (a == b)
    return near | ((a != a) & (b != b)) if equal_nan else near


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return flow.truth(all_(isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = asarray(a1), asarray(a2)

    def same_elements() -> Any:
        return flow.truth(all_((a == b) | ((a != a) & (b != b)) if equal_nan else a == b))

    return flow.branch(FUNCTIONS[operator.eq](a.shape, b.shape), same_elements, lambda: False)
