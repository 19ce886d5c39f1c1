"""`scipy.stats`: location, scale, support and invalid parameters, for the formulas in `families`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.library.creation import as_real
from jitgrad.library.families import FAMILIES, Family, exp, floor, log, log1p
from jitgrad.library.packages import on_import
from jitgrad.library.ufuncs import select
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS

REMEDY = "Call it outside and pass the result in, or write the formula with `scipy.special`."


class Distribution:
    """A family with its parameters converted and checked. Its public methods are SciPy's."""

    def __init__(self, family: Family, parameters: dict[str, Any]) -> None:
        self.family = family
        values: dict[str, Any] = {name: as_real(value) for name, value in parameters.items()}
        self.loc, self.scale = values.pop("loc"), values.pop("scale", as_real(1.0))
        self.shapes = list(values.values())
        self.valid = family.valid(*self.shapes) & (self.scale > 0)
        self.lower, self.upper = family.support(*self.shapes)

    def _standard(self, x: Any) -> Any:
        return (as_real(x) - self.loc) / self.scale

    def _checked(self, is_defined: Any, value: Any) -> Any:
        # A product, unlike a selection, makes the slopes NaN as well.
        return value * select(self.valid & is_defined, 1.0, math.nan)

    def _is_outside(self, z: Any) -> Any:
        outside = (z < self.lower) | (z > self.upper)
        if self.family.is_open:
            outside = outside | (z == self.lower) | (z == self.upper)
        if self.family.is_discrete:
            outside = outside | (z > floor(z))
        return outside

    def logpdf(self, x: Any) -> Any:
        z = self._standard(x)
        inside = self.family.log_density(z, *self.shapes) - log(self.scale)
        return self._checked(z == z, select(self._is_outside(z), -math.inf, inside))

    def pdf(self, x: Any) -> Any:
        logarithm, z, formula = self.logpdf(x), self._standard(x), self.family.vanishing_mass
        zero = select(self._is_outside(z), 0, formula(z, *self.shapes)) if formula else 0
        # Where the density vanishes, the slope of its logarithm is not finite and has to be discarded.
        return select(logarithm == -math.inf, zero, exp(logarithm))

    def _cumulative(self, x: Any, formula: Callable[..., Any], below: float, above: float) -> Any:
        z = self._standard(x)
        if self.family.is_discrete:
            is_below, value = z < self.lower, formula(floor(z), *self.shapes)
        else:
            is_below, value = z <= self.lower, formula(z, *self.shapes)
        return self._checked(z == z, select(is_below, below, select(z >= self.upper, above, value)))

    def cdf(self, x: Any) -> Any:
        return self._cumulative(x, self.family.cdf, 0.0, 1.0)

    def sf(self, x: Any) -> Any:
        return self._cumulative(x, self.family.sf, 1.0, 0.0)

    def logcdf(self, x: Any) -> Any:
        value = self._cumulative(x, self.family.logcdf or _log_of(self.family.cdf, self.family.sf), -math.inf, 0.0)
        # Above a discrete support, SciPy gives 0 even for invalid parameters.
        return select(self._standard(x) >= self.upper, 0, value) if self.family.is_discrete else value

    def logsf(self, x: Any) -> Any:
        return self._cumulative(x, self.family.logsf or _log_of(self.family.sf, self.family.cdf), 0.0, -math.inf)

    def ppf(self, q: Any) -> Any:
        assert self.family.ppf
        q = as_real(q)
        quantile = self.loc + self.scale * self.family.ppf(q, *self.shapes)
        return self._checked((q >= 0) & (q <= 1), quantile)

    logpmf, pmf = logpdf, pdf


def _log_of(tail: Callable[..., Any], complement: Callable[..., Any]) -> Callable[..., Any]:
    def logarithm(*operands: Any) -> Any:
        probability = tail(*operands)
        return select(probability < 0.5, log(probability), log1p(-complement(*operands)))

    return logarithm


def methods_of(family: Family) -> list[str]:
    densities = ["logpmf", "pmf"] if family.is_discrete else ["logpdf", "pdf"]
    return [*densities, "cdf", "sf", "logcdf", "logsf", *["ppf"] * bool(family.ppf)]


def _bind(family: Family, args: tuple[Any, ...], kwargs: dict[str, Any], *leading: str) -> dict[str, Any]:
    defaults = {"loc": 0.0} if family.is_discrete else {"loc": 0.0, "scale": 1.0}
    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    names = [*leading, *family.shapes.split(), *defaults]
    signature = inspect.Signature([inspect.Parameter(n, kind, default=defaults.get(n, required)) for n in names])
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _call(name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    family = FAMILIES[name]
    point = "q" if method == "ppf" else "k" if family.is_discrete else "x"
    parameters = _bind(family, args, kwargs, point)
    x = parameters.pop(point)
    with np.errstate(all="ignore"):  # Constants are worked out now, discarded ones too.
        return getattr(Distribution(family, parameters), method)(x)


class Frozen:
    """Like SciPy's, it holds on to its arguments and reads them at each use."""

    def __init__(self, name: str, /, *args: Any, **kwds: Any) -> None:
        self._name, self._parameters = name, _bind(FAMILIES[name], args, kwds)

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        if method not in methods_of(FAMILIES[self._name]):
            raise TraceError(f"cannot compile `{method}` of `scipy.stats.{self._name}`.", REMEDY)
        return functools.partial(_call, self._name, method, **self._parameters)


def _call_frozen_outside(method: str, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method of a distribution that was frozen before the call. Its parameters stay inputs."""
    import scipy.stats

    outside, dist = current.outside, frozen.dist
    standard = getattr(scipy.stats, dist.name) if dist.name in FAMILIES else None
    if standard is None or (type(dist), dist.a, dist.b) != (type(standard), standard.a, standard.b):
        raise TraceError(f"cannot compile the distribution `{dist.name}`.", REMEDY)
    source = f"{outside.source_of(frozen)}.dist"
    outside.guard(f"(type({source}), {source}.a, {source}.b) == {outside.refer((type(dist), dist.a, dist.b))}")
    traced = Frozen(dist.name, *outside.attribute(frozen, "args"), **outside.attribute(frozen, "kwds"))
    return getattr(traced, method)(*args, **kwargs)


@on_import("scipy.stats")
def _register(stats: Any) -> None:
    for name, family in FAMILIES.items():
        dist = getattr(stats, name)
        FUNCTIONS[dist] = functools.partial(Frozen, name)
        for method in methods_of(family):
            FUNCTIONS[getattr(dist, method)] = functools.partial(_call, name, method)
    for frozen, family in ((stats.norm(), FAMILIES["norm"]), (stats.poisson(1), FAMILIES["poisson"])):
        for method in methods_of(family):
            FUNCTIONS[getattr(type(frozen), method)] = functools.partial(_call_frozen_outside, method)
