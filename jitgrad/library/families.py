"""The standard form (loc 0, scale 1) of each `scipy.stats` family, on traced float64 values.

A formula need hold only inside the support and for valid parameters; `stats` discards the rest.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitgrad.library import special
from jitgrad.library.ufuncs import select
from jitgrad.ops import arithmetic, special as sp, transcendental as fn

Formula = Callable[..., Any]
LOG_2, LOG_PI, LOG_ROOT_2PI = math.log(2), math.log(math.pi), 0.5 * math.log(2 * math.pi)


def _lifted(*kernels: Formula) -> list[Formula]:
    return [functools.partial(special.on_floats, kernel) for kernel in kernels]


exp, expm1, log, log1p = _lifted(fn.exp, fn.expm1, fn.log, fn.log1p)
bounded_exp, floor = _lifted(sp.bounded_exp, arithmetic.floor)
arctan2, hypot, erf, erfc, lgamma = _lifted(fn.arctan2, fn.hypot, fn.erf, fn.erfc, fn.lgamma)
expit, log_expit, logit, xlogy, xlog1py = _lifted(fn.expit, special.log_expit, sp.logit, sp.xlogy, sp.xlog1py)
ndtr, log_ndtr, ndtri, stdtr = _lifted(special.ndtr, sp.log_ndtr, sp.ndtri, sp.stdtr)
betaln, betainc, betaincc = _lifted(sp.betaln, sp.betainc, sp.betaincc)
gammainc, gammaincc, student_log_density = _lifted(sp.gammainc, sp.gammaincc, sp.student_log_density)


def _all_positive(*shapes: Any) -> Any:
    return functools.reduce(lambda valid, shape: valid & (shape > 0), shapes, True)


@dataclass(frozen=True)
class Family:
    """Each formula takes (x, *shapes), but for `valid` and `support`, which take the shapes alone."""

    shapes: str
    log_density: Formula
    cdf: Formula
    sf: Formula
    logcdf: Formula | None = None  # Where the logarithm outlives an underflow.
    logsf: Formula | None = None
    ppf: Formula | None = None
    support: Formula = lambda *shapes: (-math.inf, math.inf)
    is_open: bool = False  # The density's formula fails at the ends of the support.
    valid: Formula = _all_positive
    is_discrete: bool = False
    vanishing_mass: Formula | None = None  # Where a parameter is at the end of its range and makes the mass zero.


def _mirrored(formula: Formula) -> Formula:
    return lambda x, *shapes: formula(-x, *shapes)


def _symmetric(shapes: str, log_density: Formula, cdf: Formula, logcdf: Formula | None = None, **rest: Any) -> Family:
    return Family(shapes, log_density, cdf, _mirrored(cdf), logcdf, logcdf and _mirrored(logcdf), **rest)


def _from_logsf(shapes: str, log_density: Formula, logsf: Formula, **rest: Any) -> Family:
    return Family(shapes, log_density, lambda *a: -expm1(logsf(*a)), lambda *a: exp(logsf(*a)), logsf=logsf, **rest)


def _from_zero(*shapes: Any) -> tuple[float, float]:
    return 0.0, math.inf


def _normal(x: Any) -> Any:
    return -0.5 * x * x - LOG_ROOT_2PI


def _cauchy(x: Any) -> Any:
    return -LOG_PI - 2 * log(hypot(x, 1))


def _gamma(x: Any, a: Any) -> Any:
    return xlogy(a - 1, x) - x - lgamma(a)


def _log_choices(k: Any, n: Any) -> Any:
    return lgamma(n + 1) - (lgamma(k + 1) + lgamma(n - k + 1))


def _nbinom_factor(k: Any, n: Any, p: Any) -> Any:
    return lgamma(n + k) - lgamma(k + 1) - lgamma(n) + n * log(p)


def _binomial(k: Any, n: Any, p: Any) -> Any:
    return _log_choices(k, n) + xlogy(k, p) + xlog1py(n - k, -p)


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


FAMILIES = {
    "norm": _symmetric("", _normal, ndtr, log_ndtr, ppf=ndtri),
    "t": _symmetric("df", lambda x, df: student_log_density(df, x), lambda x, df: stdtr(df, x)),
    "cauchy": _symmetric("", _cauchy, lambda x: arctan2(1, -x) / math.pi),
    "logistic": _symmetric("", lambda x: log_expit(x) + log_expit(-x), expit, log_expit, ppf=logit),
    "laplace": _symmetric(
        "",
        lambda x: -abs(x) - LOG_2,
        lambda x: select(x > 0, 1 - 0.5 * exp(-x), 0.5 * exp(x)),
        lambda x: select(x > 0, log1p(-0.5 * exp(-x)), x - LOG_2),
    ),
    "gumbel_r": Family(
        "", lambda x: -x - exp(-x), lambda x: exp(-exp(-x)), lambda x: -expm1(-exp(-x)), logcdf=lambda x: -exp(-x)
    ),
    "uniform": Family("", lambda x: 0.0, lambda x: x, lambda x: 1 - x, ppf=lambda q: q, support=lambda: (0.0, 1.0)),
    "expon": _from_logsf("", lambda x: -x, lambda x: -x, ppf=lambda q: -log1p(-q), support=_from_zero),
    "weibull_min": _from_logsf(
        "c", lambda x, c: log(c) + xlogy(c - 1, x) - x**c, lambda x, c: -(x**c), support=_from_zero
    ),
    "pareto": _from_logsf(
        "b", lambda x, b: log(b) - (b + 1) * log(x), lambda x, b: -b * log(x), support=lambda b: (1.0, math.inf)
    ),
    "halfnorm": Family(
        "",
        lambda x: _normal(x) + LOG_2,
        lambda x: erf(x * math.sqrt(0.5)),
        lambda x: erfc(x * math.sqrt(0.5)),
        support=_from_zero,
    ),
    "halfcauchy": Family(
        "",
        lambda x: _cauchy(x) + LOG_2,
        lambda x: arctan2(x, 1) * (2 / math.pi),
        lambda x: arctan2(1, x) * (2 / math.pi),
        support=_from_zero,
    ),
    "lognorm": Family(
        "s",
        lambda x, s: _normal(log(x) / s) - log(x) - log(s),
        lambda x, s: ndtr(log(x) / s),
        lambda x, s: ndtr(-log(x) / s),
        lambda x, s: log_ndtr(log(x) / s),
        lambda x, s: log_ndtr(-log(x) / s),
        lambda q, s: exp(s * ndtri(q)),
        support=_from_zero,
        is_open=True,
    ),
    "gamma": Family("a", _gamma, lambda x, a: gammainc(a, x), lambda x, a: gammaincc(a, x), support=_from_zero),
    "chi2": Family(
        "df",
        lambda x, df: _gamma(x / 2, df / 2) - LOG_2,
        lambda x, df: gammainc(df / 2, x / 2),
        lambda x, df: gammaincc(df / 2, x / 2),
        support=_from_zero,
    ),
    "invgamma": Family(
        "a",
        lambda x, a: -(a + 1) * log(x) - lgamma(a) - 1 / x,
        lambda x, a: gammaincc(a, 1 / x),
        lambda x, a: gammainc(a, 1 / x),
        support=_from_zero,
        is_open=True,
    ),
    "beta": Family(
        "a b",
        lambda x, a, b: xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b),
        lambda x, a, b: betainc(a, b, x),
        lambda x, a, b: betaincc(a, b, x),
        support=lambda a, b: (0.0, 1.0),
    ),
    "bernoulli": Family(
        "p",
        lambda k, p: select(k == 1, log(p), log1p(-p)),
        lambda k, p: 1 - p,
        lambda k, p: p,
        support=lambda p: (0.0, 1.0),
        valid=_is_probability,
        is_discrete=True,
        vanishing_mass=lambda k, p: select(k == 1, p, 1 - p),
    ),
    "binom": Family(
        "n p",
        _binomial,
        lambda k, n, p: betaincc(k + 1, n - k, p),
        lambda k, n, p: betainc(k + 1, n - k, p),
        support=lambda n, p: (0.0, n),
        valid=lambda n, p: (n >= 0) & (n == floor(n)) & _is_probability(p),
        is_discrete=True,
        vanishing_mass=lambda k, n, p: p**k * (1 - p) ** (n - k) * bounded_exp(_log_choices(k, n)),
    ),
    "poisson": Family(
        "mu",
        lambda k, mu: xlogy(k, mu) - lgamma(k + 1) - mu,
        lambda k, mu: gammaincc(k + 1, mu),
        lambda k, mu: gammainc(k + 1, mu),
        support=_from_zero,
        valid=lambda mu: mu >= 0,
        is_discrete=True,
        vanishing_mass=lambda k, mu: mu**k * exp(-lgamma(k + 1) - mu),
    ),
    "nbinom": Family(
        "n p",
        lambda k, n, p: _nbinom_factor(k, n, p) + xlog1py(k, -p),
        lambda k, n, p: betainc(n, k + 1, p),
        lambda k, n, p: betaincc(n, k + 1, p),
        support=_from_zero,
        valid=lambda n, p: _all_positive(n, p) & (p <= 1),
        is_discrete=True,
        vanishing_mass=lambda k, n, p: (1 - p) ** k * bounded_exp(_nbinom_factor(k, n, p)),
    ),
    "geom": _from_logsf(
        "p",
        lambda k, p: xlog1py(k - 1, -p) + log(p),
        lambda k, p: k * log1p(-p),
        support=lambda p: (1.0, math.inf),
        valid=lambda p: (p > 0) & (p <= 1),
        is_discrete=True,
        vanishing_mass=lambda k, p: (1 - p) ** (k - 1) * p,
    ),
}
