"""The densities of `scipy.stats.multivariate_normal` and `scipy.stats.dirichlet`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ONE
from jitgrad.library import linalg_scipy
from jitgrad.library.checks import refuse_option, require_all, require_nonnegative
from jitgrad.library.covariance import factor_covariance
from jitgrad.library.creation import as_real, eye, zeros
from jitgrad.library.families import LOG_ROOT_2PI, exp, lgamma, xlogy
from jitgrad.library.joining import concatenate
from jitgrad.library.packages import on_import
from jitgrad.library.products import diag
from jitgrad.library.shapes import at_least
from jitgrad.tracing import arrays
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array

Density = Callable[[Any], Any]  # The logarithm of one.
SINGULAR_WORKAROUND = "Leave it out. If `cov` can be singular, add a small multiple of the identity to it."


def _gaussian(mean: Array, whiten: Callable[[Array], Array], log_determinant: Any) -> Density:
    def log_density(x: Any) -> Any:
        x = at_least(1, as_real(x))
        deviations = (x[:, None] if x.ndim == 1 and arrays.is_one(mean.extents[0]) else x) - mean
        white = whiten(deviations.copy().reshape(-1, mean.size))
        squares = (white**2).sum(-1).reshape(deviations.shape[:-1])
        return (-0.5 * (squares + log_determinant) - mean.size * LOG_ROOT_2PI).squeeze()[()]

    return log_density


def normal(mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Density:
    refuse_option(allow_singular, "allow_singular=True", SINGULAR_WORKAROUND)
    cov = as_real(1.0 if cov is None else cov)
    mean = zeros(cov.shape[0] if cov.ndim == 2 else 1) if mean is None else at_least(1, as_real(mean))
    if mean.ndim != 1 or cov.ndim > 2:
        raise ValueError("'mean' must be a vector, and 'cov' at most two-dimensional")
    require_nonnegative(mean.extents[0] - 1, "'mean' cannot be empty")
    cov = cov if cov.ndim == 2 else diag(cov) if cov.ndim else cov * eye(mean.size)
    arrays.require_same(cov.extents, mean.extents * 2, "'cov' has the shape {}, but 'mean' calls for {}")
    factor, log_determinant = factor_covariance(cov)

    def whiten(rows: Array) -> Array:
        return linalg_scipy.solve_triangular(factor, rows.T, lower=True, check_finite=False).T

    return _gaussian(mean, whiten, log_determinant)


def _whitening(frozen: Any) -> tuple[np.ndarray, float]:
    refuse_option(frozen.allow_singular, "allow_singular=True", SINGULAR_WORKAROUND)
    return frozen.cov_object.whiten(np.eye(frozen.dim)), float(frozen.cov_object.log_pdet)


def _normal_from_outside(frozen: Any) -> Density:
    outside = current.outside
    source = f"{outside.refer(_whitening)}({outside.source_of(frozen)})"
    matrix, log_determinant = outside.read(_whitening(frozen), source, "whitening")
    return _gaussian(outside.attribute(frozen, "mean"), lambda rows: rows @ matrix, log_determinant)


def dirichlet(alpha: Any) -> Density:
    alpha = arrays.asarray(alpha)
    if alpha.ndim != 1:
        raise ValueError("Parameter vector 'a' must be one dimensional")
    require_all(~(alpha <= 0), ValueError, "All parameters must be greater than 0")

    def log_density(x: Any) -> Any:
        x = arrays.asarray(x)
        if x.ndim not in (1, 2):
            raise ValueError("The input must be one dimensional or a two dimensional matrix containing the entries.")
        if current.extents.is_zero(x.extents[0] + ONE - alpha.extents[0]):
            x = concatenate([x, (1 - x.sum(0))[None]])
        arrays.require_same(x.extents[:1], alpha.extents, "'x' has {} entries, but the parameter vector has {}")
        require_all(~((x.min() < 0) | (x.max() > 1)), ValueError, "Each entry in 'x' must be between 0 and 1")
        require_all(~((x.T == 0) & (alpha < 1)), ValueError, "An entry in 'x' cannot be 0 if its alpha is less than 1")
        require_all(~(abs(x.sum(0) - 1) > 1e-9), ValueError, "The input vector 'x' must lie within the normal simplex")
        return (xlogy(alpha - 1, x.T).sum(-1) - (lgamma(alpha).sum() - lgamma(alpha.sum()))).squeeze()[()]

    return log_density


class Frozen:
    def __init__(self, log_density: Density) -> None:
        self.logpdf = log_density

    def pdf(self, x: Any) -> Any:
        return exp(self.logpdf(x))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise TraceError(f"cannot compile `{name}` of a multivariate distribution.", "Use `logpdf` or `pdf`.")


def _freeze(make: Callable[..., Density], /, *args: Any, **kwargs: Any) -> Frozen:
    return Frozen(make(*args, **kwargs))


def _evaluate(make: Callable[..., Density], method: str, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(_freeze(make, *args, **kwargs), method)(x)


def _evaluate_frozen(make: Callable[..., Density], method: str, frozen: Any, /, x: Any) -> Any:
    return _evaluate(make, method, x, frozen)


@on_import("scipy.stats")
def _register(stats: Any) -> None:
    families: list[tuple[Any, Any, Any]] = [
        (stats.multivariate_normal, normal, _normal_from_outside),
        (stats.dirichlet, dirichlet, lambda frozen: dirichlet(current.outside.attribute(frozen, "alpha"))),
    ]
    for family, make, from_outside in families:
        FUNCTIONS[family] = functools.partial(_freeze, make)
        for method in ("logpdf", "pdf"):
            FUNCTIONS[getattr(family, method)] = functools.partial(_evaluate, make, method)
            FUNCTIONS[getattr(type(family([1.0])), method)] = functools.partial(_evaluate_frozen, from_outside, method)
