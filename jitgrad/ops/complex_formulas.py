"""Each elementwise function of complex numbers, in real arithmetic.

These are used after differentiation, so they need not be smooth. Zeros keep the signs that they
have in NumPy, since those pick the side of a branch cut.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitgrad.ir.values import REGISTRY, Atom, constant, real_dtype
from jitgrad.ops import (
    complex as _,  # noqa: F401
    transcendental as real,
)
from jitgrad.ops.arithmetic import absolute, cast, copysign, equal, exact_add, less, less_equal, mul0, select


@dataclass(frozen=True)
class Pair:
    x: Atom
    y: Atom

    def __add__(self, w: Pair) -> Pair:
        return Pair(exact_add(self.x, w.x), exact_add(self.y, w.y))

    def __sub__(self, w: Pair) -> Pair:
        return Pair(self.x - w.x, self.y - w.y)

    def __neg__(self) -> Pair:
        return Pair(-self.x, -self.y)

    def __mul__(self, w: Pair) -> Pair:
        return Pair(self.x * w.x - self.y * w.y, exact_add(self.x * w.y, self.y * w.x))

    def __truediv__(self, w: Pair) -> Pair:
        """Smith's method, which does not overflow on the way."""
        is_wide = less_equal(absolute(w.y), absolute(w.x))
        top, bottom = (choose(is_wide, v, v.turned(-1)) for v in (self, w))
        ratio = select(equal(bottom.x, 0), 0, bottom.y / bottom.x)
        return Pair(top.x + top.y * ratio, top.y - top.x * ratio).scaled(1 / (bottom.x + bottom.y * ratio))

    def scaled(self, factor: Any) -> Pair:
        return Pair(self.x * factor, self.y * factor)

    def turned(self, quarters: int) -> Pair:
        """Times i, or times -i."""
        return Pair(-self.y, self.x) if quarters > 0 else Pair(self.y, -self.x)

    def number(self, value: float) -> Pair:
        return Pair(constant(value, self.x.dtype), constant(0, self.x.dtype))

    @property
    def is_zero(self) -> Atom:
        return equal(self.x, 0) & equal(self.y, 0)


def choose(condition: Atom, z: Pair, w: Pair) -> Pair:
    return Pair(select(condition, z.x, w.x), select(condition, z.y, w.y))


def _sqrt(z: Pair) -> Pair:
    larger = real.sqrt(0.5 * absolute(z.x) + 0.5 * real.hypot(z.x, z.y))
    larger = select(equal(absolute(z.y), math.inf), math.inf, larger)
    smaller = select(z.is_zero, 0, select(equal(absolute(z.y), math.inf), math.inf, 0.5 * absolute(z.y) / larger))
    left = less(z.x, 0)
    return Pair(select(left, smaller, larger), copysign(select(left, larger, smaller), z.y))


def _exp(z: Pair) -> Pair:
    length = real.exp(z.x)
    return Pair(length * real.cos(z.y), select(equal(z.y, 0), z.y, length * real.sin(z.y)))


def _expm1(z: Pair) -> Pair:
    half = real.sin(0.5 * z.y)
    return Pair(real.expm1(z.x) * real.cos(z.y) - 2 * half * half, _exp(z).y)


def _log(z: Pair) -> Pair:
    return Pair(real.log(real.hypot(z.x, z.y)), real.arctan2(z.y, z.x))


def _power(z: Pair, w: Pair) -> Pair:
    at_zero = choose(less(0, w.x), z.number(0), z.number(1).scaled(math.nan))
    return choose(w.is_zero, z.number(1), choose(z.is_zero, at_zero, _exp(w * _log(z))))


def _integer_power(z: Pair, exponent: int) -> Pair:
    if exponent < 2:
        return z if exponent == 1 else z.number(1) / _integer_power(z, -exponent)
    half = _integer_power(z, exponent // 2)
    return half * half * z if exponent % 2 else half * half


def _sinh(z: Pair) -> Pair:
    return Pair(real.sinh(z.x) * real.cos(z.y), mul0(real.sin(z.y), real.cosh(z.x)))


def _cosh(z: Pair) -> Pair:
    return Pair(real.cosh(z.x) * real.cos(z.y), select(equal(z.y, 0), z.y * z.x, real.sin(z.y) * real.sinh(z.x)))


def _tanh(z: Pair) -> Pair:
    t, s, stretch = real.tanh(z.x), real.tan(z.y), real.cosh(z.x)
    return Pair(t * (1 + s * s), s / (stretch * stretch)).scaled(1 / (1 + t * t * s * s))


# The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
def _arcsin(z: Pair) -> Pair:
    a, b = _sqrt(Pair(1 - z.x, -z.y)), _sqrt(Pair(1 + z.x, z.y))
    return Pair(real.arctan2(z.x, (a * b).x), real.arcsinh(a.x * b.y - a.y * b.x))


def _arccos(z: Pair) -> Pair:
    a, b = _sqrt(Pair(1 - z.x, -z.y)), _sqrt(Pair(1 + z.x, z.y))
    return Pair(2 * real.arctan2(a.x, b.x), real.arcsinh(b.x * a.y - b.y * a.x))


def _arccosh(z: Pair) -> Pair:
    a, b = _sqrt(Pair(z.x - 1, z.y)), _sqrt(Pair(z.x + 1, z.y))
    return Pair(real.arcsinh(a.x * b.x + a.y * b.y), 2 * real.arctan2(a.y, b.x))


def _arctanh(z: Pair) -> Pair:
    x, square = absolute(z.x), z.y * z.y
    size = 0.25 * real.log1p(4 * x / ((1 - x) * (1 - x) + square))
    return Pair(copysign(size, z.x), 0.5 * real.arctan2(2 * z.y, (1 - x) * (1 + x) - square))


def _rotated(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    return lambda z: function(z.turned(1)).turned(-1)


def _partwise(name: str) -> Callable[..., Pair]:
    return lambda z: Pair(REGISTRY[name](z.x), REGISTRY[name](z.y))


def _equal(z: Pair, w: Pair) -> Atom:
    return equal(z.x, w.x) & equal(z.y, w.y)


def _convert(z: Pair, dtype: Any) -> Pair:
    return Pair(cast(z.x, real_dtype(dtype)), cast(z.y, real_dtype(dtype)))


FORMULAS: dict[str, Callable[..., Any]] = {
    "complex": Pair,
    "real": lambda z: z.x,
    "imag": lambda z: z.y,
    "conjugate": lambda z: Pair(z.x, -z.y),
    "add": Pair.__add__,
    "subtract": Pair.__sub__,
    "multiply": Pair.__mul__,
    "divide": Pair.__truediv__,
    "mul0": lambda z, w: choose(z.is_zero, z, z * w),
    "select": choose,
    "convert": _convert,
    "equal": _equal,
    "not_equal": lambda z, w: ~_equal(z, w),
    **{name: _partwise(name) for name in ("negative", "rint", "stop_gradient")},
    "integer_power": _integer_power,
    "power": _power,
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(z.scaled(math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z).scaled(1 / math.log(2)),
    "log10": lambda z: _log(z).scaled(1 / math.log(10)),
    "log1p": lambda z: _log(Pair(1 + z.x, z.y)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(z.turned(1)),
    "tan": _rotated(_tanh),
    "arcsin": _arcsin,
    "arccos": _arccos,
    "arctan": _rotated(_arctanh),
    "arcsinh": _rotated(_arcsin),
    "arccosh": _arccosh,
    "arctanh": _arctanh,
}
for _name in FORMULAS:
    REGISTRY[_name].takes_complex = True
