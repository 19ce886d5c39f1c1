"""Roots, exponentials, trigonometry and special functions."""

import importlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.nodes import Node
from jitgrad.ir.values import REGISTRY, Atom, is_complex
from jitgrad.ops.arithmetic import (
    NONZERO_PAIR,
    PAIR,
    absolute,
    copysign,
    equal,
    integer_power,
    less,
    maximum,
    minimum,
    mul0,
    select,
    stop_gradient,
)
from jitgrad.ops.complex import from_parts, imag, real
from jitgrad.ops.elementwise import Elementwise, Rule
from jitgrad.ops.encoded_tanh import decode_sech_squared, decode_tanh, encode_tanh

POSITIVE, UNIT = [(0.3, 3)], [(-0.8, 0.8)]
IN_LIBM: dict[str, str] = {}  # The C function behind each primitive. A back end may have a faster way.


def call_template(name: str, arity: int) -> str:
    """As in "hypot({0}, {1})"."""
    return f"{name}({', '.join(f'{{{k}}}' for k in range(arity))})"


def _function(
    name: str,
    partials: Sequence[Rule | None],
    reference: Rule | None = None,
    *,
    in_c: str = "",
    primitive_class: type[Elementwise] = Elementwise,
    **options: Any,
) -> Elementwise:
    """A function of C's math library. By default NumPy has it under this name, and C too, with "a" for "arc"."""
    IN_LIBM[name] = in_c or name.replace("arc", "a")
    options.setdefault("cost", 20)
    return primitive_class(
        name, reference or getattr(np, name), call_template(name, len(partials)), partials, **options
    )


def from_scipy(name: str) -> Rule:
    """The function of this name in `scipy.special`, which is slow to import and seldom needed."""
    return lambda *operands: getattr(importlib.import_module("scipy.special"), name)(*operands)


sqrt = _function("sqrt", [lambda x, out: 0.5 / out], domain=POSITIVE, cost=6)
# The square root of a sum of squares. Its slope at 0 is 0, as that of `abs` is.
norm_root = Elementwise(
    "norm_root", np.sqrt, sqrt, [lambda x, out: select(equal(x, 0), 0, 0.5 / out)], domain=POSITIVE, cost=6
)
cbrt = _function("cbrt", [lambda x, out: 1 / (3 * out * out)], domain=POSITIVE, vectorises=False)
exp = _function("exp", [lambda x, out: (1, out)], cost=12, saturates=True)
exp2 = _function("exp2", [lambda x, out: out * math.log(2)], saturates=True)
# Reusing out + 1 would cancel to zero at x = -40.
expm1 = _function("expm1", [lambda x, out: exp(x)], cost=14, saturates=True)
log = _function("log", [lambda x, out: 1 / x], domain=POSITIVE, cost=14)
log2 = _function("log2", [lambda x, out: (1 / math.log(2)) / x], domain=POSITIVE)
log10 = _function("log10", [lambda x, out: (1 / math.log(10)) / x], domain=POSITIVE)
log1p = _function("log1p", [lambda x, out: 1 / (1 + x)], domain=POSITIVE, cost=16)


def _power_slope_in_base(x: Atom, y: Atom, out: Atom) -> Atom:
    # x ** 0 is constant, also at x = 0, where x ** -1 is not finite.
    return mul0(y, power(x, y - 1))


def _power_slope_in_exponent(x: Atom, y: Atom, out: Atom) -> Atom:
    return out * log(select(equal(x, 0), 1, x)) if is_complex(x) else power_log(x, y, out, order=1)


class _Power(Elementwise):
    def detect_saturation(self, node: Node, k: int) -> Atom | None:
        """A zero result is a limit at infinity unless the base is zero."""
        return equal(node.result, 0) & ~equal(node.inputs[0], 0)


# np.power is not the reference, since it takes a square root where the exponent is a scalar 0.5.
power = _function(
    "power",
    [_power_slope_in_base, _power_slope_in_exponent],
    np.float_power,
    in_c="pow",
    primitive_class=_Power,
    domain=[(0.3, 3), (-2, 2)],
    cost=40,
)


class _PowerLog(Elementwise):
    """x ** y * log(x) ** order, given x, y and x ** y. Unlike that product, it has the right slopes at x = 0."""

    def samples(self) -> Iterable[tuple[Any, ...]]:
        x, y = np.array([0.4, 1.0, 2.5]), np.array([1.5, -0.7, 0.0])
        return [(lambda x, y, order=order: self(x, y, power(x, y), order=order), x, y) for order in (1, 2)]


def _power_log_slope_in_base(x: Atom, y: Atom, raised: Atom, out: Atom, order: int) -> Atom:
    lower = power(x, y - 1)
    from_log = order * power_log(x, y - 1, lower, order=order - 1) if order > 1 else lower
    return mul0(y, power_log(x, y - 1, lower, order=order)) + from_log


power_log: Elementwise = _PowerLog(
    "power_log",
    lambda x, y, raised, order: mul0.reference(raised, np.log(x) ** order),
    lambda x, y, raised, order: mul0(raised, integer_power.expanded(log(x), exponent=order)),
    [_power_log_slope_in_base, lambda x, y, raised, out, order: power_log(x, y, raised, order=order + 1), None],
    cost=16,
)


def _estimate_magnitude(x: Atom) -> Atom:
    return absolute(real(x)) + absolute(imag(x)) if is_complex(x) else absolute(x)


def _multiply_by_i(z: Atom) -> Atom:
    """Unlike `1j * z`, this keeps the signs of zeros, which select the side of a branch cut."""
    return from_parts(-imag(z), real(z))


def _subtract_square_from_one(x: Atom) -> Atom:
    """The factored form is accurate near 1, but its derivative cancels near 0."""
    return select(less(_estimate_magnitude(x), 0.5), 1 - x * x, (1 - x) * (1 + x))


def _differentiate_arcsin(x: Atom) -> Atom:
    if not is_complex(x):
        return 1 / sqrt(_subtract_square_from_one(x))
    # The product of two roots does not overflow, and is on the same side of the branch cut as the function.
    roots = sqrt(from_parts(1 - real(x), -imag(x))) * sqrt(from_parts(1 + real(x), imag(x)))
    return 1 / select(less(_estimate_magnitude(x), 0.5), sqrt(1 - x * x), roots)


def _differentiate_arcsinh(x: Atom, out: Atom) -> Atom:
    return _differentiate_arcsin(_multiply_by_i(x)) if is_complex(x) else 1 / hypot(x, 1)


def _differentiate_arccosh(x: Atom, out: Atom) -> Atom:
    if is_complex(x):
        return _differentiate_arcsin(x) * from_parts(0, -copysign(1, stop_gradient(imag(x))))
    return 1 / (sqrt(x - 1) * sqrt(x + 1))


def _factor_quadratic_reciprocal(x: Atom, quadratic: Atom, sign: int) -> tuple[Atom, Atom]:
    """Two factors of 1 / quadratic, where `quadratic` is 1 + sign * x ** 2 and may have overflowed."""
    is_large = less(2 / math.sqrt(np.finfo(x.dtype).eps), _estimate_magnitude(x))
    reciprocal = 1 / select(is_large, x, quadratic)
    return reciprocal, select(is_large, sign * reciprocal, 1)


def _differentiate_arctanh(x: Atom, out: Atom) -> Any:
    quadratic = _subtract_square_from_one(x)
    return _factor_quadratic_reciprocal(x, quadratic, -1) if is_complex(x) else 1 / quadratic


def _differentiate_complex_tanh(z: Atom, out: Atom) -> Atom:
    """1 - out ** 2 cancels far from the imaginary axis, and cosh(z) may overflow there."""
    decay = exp(select(less(real(z), 0), z, -z))
    sech = 2 * decay / (1 + decay * decay)
    return select(less(absolute(real(z)), 1), 1 - out * out, sech * sech)


def _differentiate_tan(x: Atom, out: Atom) -> Atom:
    return _differentiate_complex_tanh(_multiply_by_i(x), _multiply_by_i(out)) if is_complex(x) else 1 + out * out


sin = _function("sin", [lambda x, out: cos(x)])
cos: Elementwise = _function("cos", [lambda x, out: -sin(x)])
tan = _function("tan", [_differentiate_tan], domain=UNIT)
arcsin = _function("arcsin", [lambda x, out: _differentiate_arcsin(x)], domain=UNIT)
arccos = _function("arccos", [lambda x, out: -_differentiate_arcsin(x)], domain=UNIT)
arctan = _function("arctan", [lambda x, out: _factor_quadratic_reciprocal(x, 1 + x * x, 1)], saturates=True)
sinh = _function("sinh", [lambda x, out: cosh(x)])
cosh: Elementwise = _function("cosh", [lambda x, out: sinh(x)])
tanh = _function(
    "tanh",
    [_differentiate_complex_tanh],
    kinds="c",
    simplify=lambda x: None if is_complex(x) else decode_tanh(encode_tanh(x)),
)
arcsinh = _function("arcsinh", [_differentiate_arcsinh])
arccosh = _function("arccosh", [_differentiate_arccosh], domain=[(1.3, 4)])
arctanh = _function("arctanh", [_differentiate_arctanh], domain=UNIT)


class _DirectionCosine(Elementwise):
    """x / hypot(x, y), or 0 at the origin, given x, y and hypot(x, y).

    The quotient rule would cancel in the derivative in x, where abs(x) is much larger than abs(y).
    """

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda x, y: self(x, y, hypot(x, y)), np.array([0.4, -1.0, 2.5]), np.array([1.5, -0.7, 0.0])


def _divide_by_length(side: Atom, length: Atom) -> Atom:
    return select(equal(length, 0), 0, side / length)


def _differentiate_direction_cosine(x: Atom, y: Atom, length: Atom, cofactor: Atom) -> Atom:
    return _divide_by_length(direction_cosine(y, x, length), length) * cofactor


direction_cosine: Elementwise = _DirectionCosine(
    "direction_cosine",
    lambda x, y, length: np.where(length == 0, 0, x / length),
    lambda x, y, length: _divide_by_length(x, length),
    [
        lambda x, y, length, out: _differentiate_direction_cosine(x, y, length, direction_cosine(y, x, length)),
        lambda x, y, length, out: _differentiate_direction_cosine(x, y, length, -out),
        None,
    ],
    cost=6,
)
hypot: Elementwise = _function(
    "hypot",
    [lambda x, y, out: direction_cosine(x, y, out), lambda x, y, out: direction_cosine(y, x, out)],
    domain=PAIR,
    cost=12,
)


def _factor_arctan2_partial(y: Atom, x: Atom, numerator: Atom) -> tuple[Atom, Atom]:
    """Two factors of numerator / (x ** 2 + y ** 2). The operands are scaled so that their squares stay in range."""
    tiny = float(np.finfo(x.dtype).tiny)
    scale = stop_gradient(1 / minimum(absolute(x) + absolute(y) + tiny, 1 / tiny))
    scaled_x, scaled_y = x * scale, y * scale
    return scale, (numerator * scale) * (1 / (scaled_x * scaled_x + scaled_y * scaled_y))


arctan2 = _function(
    "arctan2",
    [lambda y, x, out: _factor_arctan2_partial(y, x, x), lambda y, x, out: _factor_arctan2_partial(y, x, -y)],
    domain=POSITIVE * 2,
)
fmod = _function("fmod", [lambda x, y, out: 1, lambda x, y, out: (out - x) / y], domain=NONZERO_PAIR, vectorises=False)


def _expit(x: Atom) -> Atom:
    small = exp(-absolute(x))
    return select(less(x, 0), small, 1) / (1 + small)


def _gap(x: Atom, y: Atom) -> Atom:
    # Equal infinities differ by zero here, not by NaN.
    return select(equal(x, y) & equal(absolute(x), math.inf), 0, x - y)


# This form shares its exponential with `logaddexp`. On its own, `compute_expit` has the cheaper derivative.
expit: Elementwise = Elementwise(
    "expit",
    lambda x: np.exp(-np.logaddexp(0, -x)),
    _expit,
    [lambda x, out: 0.25 * decode_sech_squared(encode_tanh(0.5 * x))],
    cost=18,
    saturates=True,
)
logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    lambda x, y: maximum.expanded(x, y) + log1p(exp(-absolute(_gap(x, y)))),
    [lambda x, y, out: expit(_gap(x, y)), lambda x, y, out: expit(_gap(y, x))],
    domain=PAIR,
    cost=30,
)


def _lgamma_as_in_c(x: Any) -> Any:
    return np.where(np.isinf(x), np.inf, from_scipy("gammaln")(x))


_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
erf = _function("erf", [lambda x, out: _TWO_OVER_ROOT_PI * exp(-(x * x))], from_scipy("erf"), saturates=True)
erfc = _function("erfc", [lambda x, out: -_TWO_OVER_ROOT_PI * exp(-(x * x))], from_scipy("erfc"), saturates=True)
_SLOW: dict[str, Any] = {"domain": POSITIVE, "cost": 60, "vectorises": False}
lgamma = _function("lgamma", [lambda x, out: digamma(x)], _lgamma_as_in_c, **_SLOW)
gamma = _function("gamma", [lambda x, out: out * digamma(x)], from_scipy("gamma"), in_c="tgamma", **_SLOW)
# C has none, so compiled code calls SciPy's.
digamma: Elementwise = Elementwise(
    "digamma",
    from_scipy("psi"),
    "digamma({0})",
    [lambda x, out: REGISTRY["polygamma"](x, order=1)],
    domain=[(0.2, 3)],
    cost=60,
    vectorises=False,
)
