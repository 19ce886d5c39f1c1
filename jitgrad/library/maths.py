"""The `math` module. Its functions work in float64 and give Python numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.poly import INT
from jitgrad.ir.values import FLOAT, Atom
from jitgrad.library.operators import weakened
from jitgrad.library.ufuncs import KERNELS
from jitgrad.ops import arithmetic, transcendental
from jitgrad.tracing import arrays
from jitgrad.tracing.integer_bounds import Bounds
from jitgrad.tracing.state import current, require
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import NUMBERS, Array, Traced, is_weak, scalar
from jitgrad.tracing.wide_integers import IntegerOrFloat, is_python_integer

_LARGEST_FLOAT_IN_INT64 = int(math.nextafter(2.0**63, 0))


def number(value: Any, dtype: np.dtype = FLOAT) -> Atom:
    if (is_weak(value) or isinstance(value, Array)) and arrays.dtype_of(value).kind == "c":
        raise TypeError("must be a real number, not complex")
    if not isinstance(value, (Traced, *NUMBERS)):
        arrays.refuse_array_like(value)
        raise TypeError(f"must be a real number, not {type(value).__name__}")
    if isinstance(value, Array) and value.extents:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    return arrays.atom_of(value, dtype)


def on_floats(kernel: Callable[..., Atom]) -> Callable[..., Any]:
    return lambda *values: scalar(kernel(*map(number, values)), weak=True)


def to_integer(rounding: Callable[[Atom], Atom]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if arrays.dtype_of(value).kind != "f":
            if is_python_integer(value):
                return +value
            return weakened(scalar(number(value, INT if arrays.dtype_of(value).kind != "u" else np.dtype(np.uint64))))
        if isinstance(value, IntegerOrFloat):
            value.require_exact()
        x = number(value)
        require(arithmetic.equal(x, x), ValueError, "cannot convert float NaN to integer")
        require(arithmetic.less(arithmetic.absolute(x), 2.0**63), OverflowError, "cannot convert {} to int64", x)
        rounded = arithmetic.cast(rounding(x), INT)
        current.bounds.record(rounded, Bounds.between(-_LARGEST_FLOAT_IN_INT64, _LARGEST_FLOAT_IN_INT64))
        return scalar(rounded, weak=True)

    return convert


for _name in (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh "
    "fabs copysign fmod isnan isinf isfinite degrees radians"
).split():
    FUNCTIONS[getattr(math, _name)] = on_floats(KERNELS[getattr(np, _name)])
FUNCTIONS[math.pow] = on_floats(KERNELS[np.float_power])
for _name in ("erf", "erfc", "lgamma", "gamma"):
    FUNCTIONS[getattr(math, _name)] = on_floats(getattr(transcendental, _name))
for _name in ("floor", "ceil", "trunc"):
    FUNCTIONS[getattr(math, _name)] = to_integer(getattr(arithmetic, _name))


@implements(math.log)
def log(x: Any, base: Any = None) -> Any:
    natural = transcendental.log(number(x))
    return scalar(natural if base is None else natural / transcendental.log(number(base)), weak=True)


@implements(math.hypot)
def hypot(*sides: Any) -> Any:
    lengths = [arithmetic.absolute(number(side)) for side in sides or (0,)]
    return scalar(functools.reduce(transcendental.hypot, lengths), weak=True)


@implements(math.isclose)
def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b, rel_tol, abs_tol = map(number, (a, b, rel_tol, abs_tol))
    require(~arithmetic.less(arithmetic.minimum(rel_tol, abs_tol), 0), ValueError, "tolerances must be non-negative")
    gap, size = arithmetic.absolute(a - b), arithmetic.maximum(arithmetic.absolute(a), arithmetic.absolute(b))
    near = arithmetic.less_equal(gap, arithmetic.maximum(rel_tol * size, abs_tol)) & arithmetic.less(size, math.inf)
    return scalar(near | arithmetic.equal(a, b), weak=True)


@implements(math.modf)
def modf(x: Any, /) -> tuple[Any, ...]:
    return tuple(scalar(number(part), weak=True) for part in FUNCTIONS[np.modf](scalar(number(x))))


@implements(math.ldexp)
def ldexp(x: Any, i: Any, /) -> Any:
    return scalar(number(FUNCTIONS[np.ldexp](scalar(number(x)), i)), weak=True)
