"""Special functions whose values or slopes would be inaccurate if composed from other primitives."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, locate
from jitgrad.ir.control import branch
from jitgrad.ir.nodes import Node
from jitgrad.ir.values import FLOAT, Atom
from jitgrad.ops.arithmetic import (
    absolute,
    cast,
    equal,
    integer_power,
    is_nan,
    less,
    less_equal,
    minimum,
    mul0,
    rint,
    select,
    sign,
)
from jitgrad.ops.elementwise import Elementwise, Rule
from jitgrad.ops.special_series import (
    BERNOULLI,
    ERROR_FUNCTION_TAIL,
    select_scaled_bessel_derivative,
    sum_error_function_tail,
    sum_polygamma_increment,
)
from jitgrad.ops.transcendental import (
    POSITIVE,
    UNIT,
    call_template,
    cos,
    digamma,
    exp,
    from_scipy,
    lgamma,
    log,
    log1p,
    power,
    sin,
)

PROBABILITY, REAL = [(0.1, 0.9)], [(-2.0, 2.0)]
ROOT_PI = math.sqrt(math.pi)
SPECIAL: dict[str, Special] = {}


def _unknown_slope(*operands: Atom) -> Atom:
    """In place of None, which would stand for a slope of zero."""
    raise NotImplementedError


class Special(Elementwise):
    """The function of this name in `scipy.special`. Unless it has `code`, compiled code calls SciPy's.

    `partials` is for the last operands. Those before them are the `parameters`, in which no slope is known.
    """

    def __init__(
        self,
        name: str,
        partials: Sequence[Rule],
        domain: Sequence[tuple[float, float]] = POSITIVE,
        parameters: str = "",
        code: Rule | None = None,
    ) -> None:
        self.parameters, self.calls_scipy = parameters.split(), code is None
        slopes = [*(_unknown_slope for _ in self.parameters), *partials]
        call = call_template(name, len(slopes))
        super().__init__(name, from_scipy(name), code or call, slopes, domain=domain, cost=20 if code else 100)
        SPECIAL[name] = self

    def compute_partial_factors(self, node: Node, k: int) -> tuple[Any, ...]:
        """The formulas in SciPy's functions lose some digits to cancellation, so they are evaluated in float64."""
        if not self.calls_scipy or node.result.dtype == FLOAT:
            return super().compute_partial_factors(node, k)
        operands = [cast(operand, FLOAT) for operand in node.inputs]
        return (cast(self.partials[k](*operands, self(*operands)), node.result.dtype),)  # type: ignore[misc]

    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        if k < len(self.parameters):
            cause = f"`scipy.special.{self.name}` has no derivative in its parameter `{self.parameters[k]}`."
            remedy = "Keep that parameter off the differentiated path, or apply jitgrad.stop_gradient to it."
            raise locate(TraceError(cause, remedy), node.location)
        return super().scaled(node, k, change, guarded)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        fixed = (2.5, 1.5)[: len(self.parameters)]
        return [(functools.partial(self, *fixed) if fixed else self, *draws) for _, *draws in super().samples()]


def _times(logarithm: Rule) -> Rule:
    return lambda x, y: select(is_nan(y), y, mul0(x, logarithm(y)))


# x / y, but zero wherever x is. The derivative of mul0(x, 1 / y) would overflow or underflow in 1 / y ** 2.
divide0: Elementwise = Elementwise(
    "divide0",
    lambda x, y: np.where(x == 0, x, x / y),
    lambda x, y: select(equal(x, 0), x, x / y),
    [lambda x, y, out: 1 / y, lambda x, y, out: -divide0(out, y)],
    domain=POSITIVE * 2,
    cost=4,
)
xlogy = Special("xlogy", [lambda x, y, out: log(y), lambda x, y, out: divide0(x, y)], POSITIVE * 2, code=_times(log))
xlog1py = Special(
    "xlog1py", [lambda x, y, out: log1p(y), lambda x, y, out: divide0(x, 1 + y)], POSITIVE * 2, code=_times(log1p)
)
entr = Special(
    "entr",
    [lambda x, out: select(less(x, 0), 0, -1 - log(x))],
    code=lambda x: select(less(x, 0), -math.inf, -xlogy.expanded(x, x)),
)


def _compute_log_ratio(x: Atom, y: Atom) -> Atom:
    """The quotient may overflow, and the difference of logarithms cancels where `x` is close to `y`."""
    difference = log(x) - log(y)
    return select(less(absolute(difference), 30), log(x / y), difference)


rel_entr = Special(
    "rel_entr", [lambda x, y, out: _compute_log_ratio(x, y) + 1, lambda x, y, out: -divide0(x, y)], POSITIVE * 2
)


def _logit(p: Atom) -> Atom:
    # Near 1/2 the odds round to 1, which would lose the digits of a result near 0.
    return select(less(absolute(p - 0.5), 0.2), log1p((2 * p - 1) / (1 - p)), log(p / (1 - p)))


logit = Special("logit", [lambda p, out: 1 / (p * (1 - p))], PROBABILITY, code=_logit)


def _differentiate_erfcx(x: Atom, out: Atom) -> Atom:
    return 2 * select(less(ERROR_FUNCTION_TAIL, x), sum_error_function_tail(x, -1) / ROOT_PI, x * out - 1 / ROOT_PI)


def _differentiate_dawsn(x: Atom, out: Atom) -> Atom:
    return select(less(ERROR_FUNCTION_TAIL, absolute(x)), sum_error_function_tail(x, 1), 1 - 2 * x * out)


def _differentiate_log_ndtr(x: Atom, out: Atom) -> Atom:
    """The density over the distribution function, which both underflow in the lower tail."""
    lower = select(less(x, -1e9), -x, math.sqrt(2 / math.pi) / erfcx(-x / math.sqrt(2)))
    return select(less(x, 0), lower, exp(-0.5 * x * x - out) / math.sqrt(2 * math.pi))


def _differentiate_expi(x: Atom, out: Atom) -> Atom:
    """exp(x) overflows before exp(x) / x does."""
    root = exp(0.5 * x)
    return root * (root / x)


erfcx = Special("erfcx", [_differentiate_erfcx], REAL)
dawsn = Special("dawsn", [_differentiate_dawsn], REAL)
erfinv = Special("erfinv", [lambda x, out: ROOT_PI / 2 * exp(out * out)], UNIT)
erfcinv = Special("erfcinv", [lambda x, out: -ROOT_PI / 2 * exp(out * out)], PROBABILITY)
ndtri = Special("ndtri", [lambda p, out: math.sqrt(2 * math.pi) * exp(0.5 * out * out)], PROBABILITY)
log_ndtr = Special("log_ndtr", [_differentiate_log_ndtr], REAL)
expi = Special("expi", [_differentiate_expi])
exp1 = Special("exp1", [lambda x, out: -exp(-x) / x])

betaln = Special(
    "betaln",
    [lambda a, b, out: -polygamma_increment(a, b, order=0), lambda a, b, out: -polygamma_increment(b, a, order=0)],
    POSITIVE * 2,
)
beta = Special(
    "beta", [lambda a, b, out, of_log=of_log: out * of_log(a, b, None) for of_log in betaln.partials], POSITIVE * 2
)


def _differentiate_binom(n: Atom, k: Atom, out: Atom) -> tuple[Atom, Atom]:
    """Both partials. At the zeros of binom, digamma(n - k + 1) has poles, which its reflection formula cancels."""
    is_reflected = less(n - k, -0.5)
    argument = select(is_reflected, k - n, n - k + 1)
    pole_term = select(is_reflected, beta(n + 1, argument) * cos(math.pi * argument), 0)
    in_n = polygamma_increment(argument, select(is_reflected, n + 1 - argument, k), order=0)
    in_k = polygamma_increment(k + 1, argument - (k + 1), order=0)
    return out * in_n - pole_term, out * in_k + pole_term


binom = Special(
    "binom",
    [lambda *operands, k=k: _differentiate_binom(*operands)[k] for k in range(2)],
    [(0, 6), (0.3, 5)],
)


def bounded_exp(x: Atom) -> Atom:
    """For the factor beside a power of zero, which must stay finite. In logarithms, that power would have no slopes."""
    return exp(minimum(x, 0.5 * math.log(np.finfo(x.dtype).max)))


def _is_near_zero(x: Atom) -> Atom:
    """Whether a density needs its power of `x` as a factor: it may underflow although its derivative does not."""
    return less_equal(0, x) & less(x, 1e-8)


def _gamma_density(a: Atom, x: Atom, out: Atom) -> Atom:
    at_zero = power(x, a - 1) * exp(-x - lgamma(a))
    return select(equal(x, math.inf), 0, select(_is_near_zero(x), at_zero, exp(xlogy(a - 1, x) - x - lgamma(a))))


def _beta_density(a: Atom, b: Atom, x: Atom, out: Atom) -> Atom:
    at_ends = power(x, a - 1) * power(1 - x, b - 1) * bounded_exp(-betaln(a, b))
    is_bounded = less(-betaln(a, b), 0.5 * math.log(np.finfo(x.dtype).max))
    is_at_end = equal(x, 0) | equal(x, 1) | (_is_near_zero(x) & is_bounded)
    return select(is_at_end, at_ends, exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)))


def student_log_density(df: Atom, x: Atom) -> Atom:
    finite = -betaln(0.5 * df, 0.5) - 0.5 * log(df) - 0.5 * (df + 1) * log1p(x * x / df)
    return select(equal(df, math.inf), -0.5 * (x * x + math.log(2 * math.pi)), finite)


gammainc = Special("gammainc", [_gamma_density], parameters="a")
gammaincc = Special("gammaincc", [lambda *operands: -_gamma_density(*operands)], parameters="a")
betainc = Special("betainc", [_beta_density], PROBABILITY, "a b")
betaincc = Special("betaincc", [lambda *operands: -_beta_density(*operands)], PROBABILITY, "a b")
stdtr = Special("stdtr", [lambda df, x, out: exp(student_log_density(df, x))], REAL, "df")


def _hurwitz_zeta(s: int, z: Atom) -> Atom:
    """For z > 0: ten terms, and the Euler-Maclaurin series for the rest."""
    r = 1 / (z + 10)
    raised = integer_power.expanded  # What a primitive expands into is not expanded again.
    series: Any = 0
    for k in range(len(BERNOULLI), 0, -1):
        series = BERNOULLI[k - 1] * math.perm(s + 2 * k - 2, 2 * k - 1) / math.factorial(2 * k) + series * (r * r)
    total = raised(r, exponent=s - 1) * (1 / (s - 1) + r * (0.5 + r * series))
    for k in range(9, -1, -1):
        total = total + raised(z + k, exponent=-s)
    return total


def _polygamma(x: Atom, order: int) -> Atom:
    """Below zero, by the reflection formula. Each derivative of the cotangent in it is a polynomial in that."""
    wide, is_reflected = cast(x, FLOAT), less(x, 0)
    zeta = _hurwitz_zeta(order + 1, select(is_reflected, 1 - wide, absolute(wide))) * float(math.factorial(order))
    derivative = np.polynomial.Polynomial([0.0, 1.0])
    for _ in range(order):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    offset = select(is_reflected, wide - rint(wide), 0.5)
    # Exactly 0 at a half, where the large coefficients would magnify its rounding.
    cotangent = sin(math.pi * (0.5 - absolute(offset))) / sin(math.pi * offset)
    poles = functools.reduce(
        lambda total, c: total * cotangent + float(c), derivative.coef[-2::-1], float(derivative.coef[-1])
    )
    parity = 1 if order % 2 else -1
    reflected = select(equal(offset, 0), parity * math.inf, -zeta - math.pi * poles)
    return cast(select(is_reflected, reflected, parity * zeta), x.dtype)


def _polygamma_in_scipy(x: Any, order: int) -> Any:
    return from_scipy("polygamma")(order, np.asarray(x, FLOAT))


class _Polygamma(Elementwise):
    def samples(self) -> Iterable[tuple[Any, ...]]:
        return [(functools.partial(self, order=order), np.array([-2.3, -0.4, 0.6, 30.0])) for order in (1, 2, 5)]


# For orders from 1.
polygamma: Elementwise = _Polygamma(
    "polygamma", _polygamma_in_scipy, _polygamma, [lambda x, out, order: polygamma(x, order=order + 1)], cost=100
)


def _expand_polygamma_increment(x: Atom, step: Atom, order: int) -> Atom:
    evaluate = functools.partial(_polygamma, order=order) if order else digamma
    return branch(
        less(0, x) & less(-0.5 * x, step) & less(x + step, math.inf),
        lambda: [sum_polygamma_increment(x, step, order, log1p)],
        lambda: [evaluate(x + step) - evaluate(x)],
    )[0]


def _evaluate_polygamma_increment(x: Any, step: Any, order: int) -> Any:
    difference = _polygamma_in_scipy(x + step, order) - _polygamma_in_scipy(x, order)
    series = sum_polygamma_increment(x, step, order, np.log1p)
    return np.where((x > 0) & (step > -0.5 * x) & (x + step < math.inf), series, difference)


class _PolygammaIncrement(Elementwise):
    """polygamma(order, x + step) - polygamma(order, x), which does not cancel where `step` is much smaller than `x`."""

    def samples(self) -> Iterable[tuple[Any, ...]]:
        x, step = np.array([-2.3, 0.6, 3.0, 30.0]), np.array([0.9, 1.5, -2.5, -0.1])
        return [(functools.partial(self, order=order), x, step) for order in (0, 2)]


polygamma_increment: Elementwise = _PolygammaIncrement(
    "polygamma_increment",
    _evaluate_polygamma_increment,
    _expand_polygamma_increment,
    [
        lambda x, step, out, order: polygamma_increment(x, step, order=order + 1),
        lambda x, step, out, order: polygamma(x + step, order=order + 1),
    ],
    cost=200,
    vectorises=False,
)


def _over_x(first_order: Atom, x: Atom, alternation: int, factor: Any = 1) -> Atom:
    """J1(x) / x or I1(x) / x, times any `factor` that is in `first_order`. Near 0, the quotient's slopes cancel."""
    step = alternation * 0.25 * x * x
    series: Any = 1
    for k in range(10, 0, -1):
        series = 1 + step * (1 / (k * (k + 1))) * series
    return select(less(absolute(x), 1), 0.5 * series * factor, first_order / x)


j0 = Special("j0", [lambda x, out: -j1(x)], REAL)
j1: Special = Special("j1", [lambda x, out: j0(x) - _over_x(out, x, -1)], REAL)
y0 = Special("y0", [lambda x, out: -y1(x)])
y1: Special = Special("y1", [lambda x, out: y0(x) - out / x])
i0 = Special("i0", [lambda x, out: i1(x)], REAL)
i1: Special = Special("i1", [lambda x, out: i0(x) - _over_x(out, x, 1)], REAL)


def _differentiate_i1e(x: Atom, out: Atom) -> Atom:
    closed_form = i0e(x) - sign(x) * out - _over_x(out, x, 1, exp(-absolute(x)))
    return select_scaled_bessel_derivative(1, x, out, closed_form, -1)


i0e = Special("i0e", [lambda x, out: select_scaled_bessel_derivative(0, x, out, i1e(x) - sign(x) * out, -1)], REAL)
i1e: Special = Special("i1e", [_differentiate_i1e], REAL)
k0 = Special("k0", [lambda x, out: -k1(x)])
k1: Special = Special("k1", [lambda x, out: -k0(x) - out / x])
k0e = Special("k0e", [lambda x, out: select_scaled_bessel_derivative(0, x, out, out - k1e(x), 1)])
k1e: Special = Special("k1e", [lambda x, out: select_scaled_bessel_derivative(1, x, out, out - k0e(x) - out / x, 1)])

jv: Special = Special("jv", [lambda v, x, out: 0.5 * (jv(v - 1, x) - jv(v + 1, x))], parameters="v")
yv: Special = Special("yv", [lambda v, x, out: 0.5 * (yv(v - 1, x) - yv(v + 1, x))], parameters="v")
iv: Special = Special("iv", [lambda v, x, out: 0.5 * (iv(v - 1, x) + iv(v + 1, x))], parameters="v")
kv: Special = Special("kv", [lambda v, x, out: -0.5 * (kv(v - 1, x) + kv(v + 1, x))], parameters="v")


def _differentiate_ive(v: Atom, x: Atom, out: Atom) -> Atom:
    return select_scaled_bessel_derivative(v, x, out, 0.5 * (ive(v - 1, x) + ive(v + 1, x)) - sign(x) * out, -1)


def _differentiate_kve(v: Atom, x: Atom, out: Atom) -> Atom:
    return select_scaled_bessel_derivative(v, x, out, out - 0.5 * (kve(v - 1, x) + kve(v + 1, x)), 1)


ive: Special = Special("ive", [_differentiate_ive], parameters="v")
kve: Special = Special("kve", [_differentiate_kve], parameters="v")
