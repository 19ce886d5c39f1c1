"""What is particular to complex numbers: their parts, length and angle, and `cmath`."""

import cmath
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.values import Atom, is_complex, real_dtype
from jitgrad.library import ufuncs
from jitgrad.library.operators import weakened
from jitgrad.ops import arithmetic as op, complex as parts
from jitgrad.ops.transcendental import direction_cosine, hypot
from jitgrad.tracing import flow
from jitgrad.tracing.arrays import as_operand, asarray, atom_of, dtype_of
from jitgrad.tracing.table import ATTRIBUTES, FUNCTIONS, implements
from jitgrad.tracing.values import Array, Derivation, is_weak, scalar

COMPLEX = np.dtype(complex)


@implements(np.iscomplexobj)
def is_complex_value(x: Any) -> bool:
    return dtype_of(as_operand(x)).kind == "c"


def _part(z: Any, take: Callable[[Atom], Atom]) -> Any:
    if not isinstance(z, Array):
        return scalar(take(atom_of(z)), is_weak(z))
    derivation = Derivation(
        z, lambda source, _: source.real if take is parts.real else source.imag, depends_on_strides=False
    )
    return Array.new(take(z.atom), row_major=False).mark_possible_view(z, derivation)


def _as_number(value: Any) -> Any:
    """Python's bool has the attributes of an int, which give ints."""
    value = as_operand(value)
    return FUNCTIONS[int](value) if is_weak(value) and dtype_of(value).kind == "b" else value


@implements(np.real)
def real(val: Any) -> Any:
    val = _as_number(val)
    return _part(val, parts.real) if is_complex_value(val) else val


@implements(np.imag)
def imag(val: Any) -> Any:
    val = as_operand(val)
    if is_complex_value(val):
        return _part(val, parts.imag)
    if isinstance(val, Array):
        return FUNCTIONS[np.broadcast_to](val.dtype.type(0), val.shape)
    return (0.0 if dtype_of(val).kind == "f" else 0) if is_weak(val) else dtype_of(val).type(0)


def set_part(z: Array, name: str, value: Any) -> None:
    if name == "imag" and not is_complex(z):
        raise TypeError("array does not have imaginary part to set")
    if is_complex(z):
        both = {"real": real(z), "imag": imag(z), name: value}
        value = ufuncs.map_elements(parts.from_parts, list(both.values()), [real_dtype(z.dtype)] * 2)
    z[...] = value


@implements(method="conj conjugate")
def conjugate(z: Any) -> Any:
    z = _as_number(z)
    if not is_complex_value(z):
        return z
    return weakened(FUNCTIONS[np.conjugate](z)) if is_weak(z) else FUNCTIONS[np.conjugate](z)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = FUNCTIONS[np.arctan2](imag(z) if is_complex_value(z) else 0, real(z))
    return radians * (180 / math.pi) if deg else radians


@implements(complex)
def complex_(real: Any = 0.0, imag: Any = 0.0) -> Any:
    if isinstance(real, str):
        return complex(real)
    a, b = (atom_of(asarray(x).reshape(()), COMPLEX) for x in (real, imag))
    x = parts.real(a) - parts.imag(b)
    return scalar(parts.from_parts(x, parts.real(b) + parts.imag(a)), weak=True)


def _length(z: Atom) -> Atom:
    return hypot(parts.real(z), parts.imag(z))


def _sign(z: Atom) -> Atom:
    x, y, length = parts.real(z), parts.imag(z), _length(z)
    return parts.from_parts(direction_cosine(x, y, length), direction_cosine(y, x, length))


def _of_parts(ufunc: np.ufunc, combine: Callable[[Atom, Atom], Atom]) -> Callable[[Atom], Atom]:
    return lambda z: combine(*(ufuncs.KERNELS[ufunc](take(z)) for take in (parts.real, parts.imag)))


def _ordered(compare: Callable[[Atom, Atom], Atom]) -> Callable[[Atom, Atom], Atom]:
    """By the real parts, and where those are equal by the imaginary ones."""

    def kernel(z: Atom, w: Atom) -> Atom:
        (a, b), (c, d) = ((parts.real(x), parts.imag(x)) for x in (z, w))
        return (op.less(a, c) & ~op.is_nan(b) & ~op.is_nan(d)) | (op.equal(a, c) & compare(b, d))

    return kernel


_less, _less_equal = _ordered(op.less), _ordered(op.less_equal)
ufuncs.COMPLEX_KERNELS.update(
    {
        np.less: _less,
        np.less_equal: _less_equal,
        np.greater: lambda z, w: _less(w, z),
        np.greater_equal: lambda z, w: _less_equal(w, z),
        np.maximum: lambda z, w: op.select(op.is_nan(z) | _less_equal(w, z), z, w),
        np.minimum: lambda z, w: op.select(op.is_nan(z) | _less_equal(z, w), z, w),
        np.absolute: _length,
        np.sign: _sign,
        np.isinf: _of_parts(np.isinf, op.bitwise_or),
        np.isfinite: _of_parts(np.isfinite, op.bitwise_and),
    }
)
ATTRIBUTES.update(real=real, imag=imag)
FUNCTIONS.update(
    {
        np.isrealobj: lambda x: not is_complex_value(x),
        np.iscomplex: lambda x: FUNCTIONS[np.not_equal](imag(x), 0),
        np.isreal: lambda x: FUNCTIONS[np.equal](imag(x), 0),
    }
)


def _on_python_complex(function: Any) -> Callable[..., Any]:
    return lambda z: weakened(FUNCTIONS[function](complex_(z)))


for _name in "sqrt exp log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh isnan isinf isfinite".split():
    FUNCTIONS[getattr(cmath, _name)] = _on_python_complex(getattr(np, _name))
FUNCTIONS[cmath.phase] = _on_python_complex(np.angle)


@implements(cmath.log)
def log(z: Any, *base: Any) -> Any:
    value = _on_python_complex(np.log)(z)
    return weakened(FUNCTIONS[np.divide](value, log(*base))) if base else value


@implements(cmath.polar)
def polar(z: Any) -> tuple[Any, Any]:
    return _on_python_complex(np.absolute)(z), FUNCTIONS[cmath.phase](z)


@implements(cmath.rect)
def rect(r: Any, phi: Any) -> Any:
    return complex_(r * FUNCTIONS[math.cos](phi), r * FUNCTIONS[math.sin](phi))


def _widening(ufunc: np.ufunc) -> Any:
    """As in `np.emath`, the result is complex if any element is negative. As with any such choice, it is promoted."""

    def apply(x: Any) -> Any:
        x = asarray(x)
        if x.dtype.kind in "buc":
            return FUNCTIONS[ufunc](x)
        dtype = np.result_type(x.dtype, np.complex64)
        return flow.branch((x < 0).any(), lambda: FUNCTIONS[ufunc](x.astype(dtype)), lambda: FUNCTIONS[ufunc](x))

    return apply


for _name in ("sqrt", "log", "log10", "log2"):
    FUNCTIONS[getattr(np.emath, _name)] = _widening(getattr(np, _name))
