"""numpy.random. NumPy's own code makes every draw, so the stream is the same as without compilation.

Where NumPy computes `loc + scale * standard draw`, that arithmetic is traced, and so has derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT, Shape, size_of
from jitgrad.ir.values import FLOAT, Atom
from jitgrad.library.checks import require_all
from jitgrad.library.creation import positions, shape_of
from jitgrad.library.generators import Made, directly, is_legacy, on_host
from jitgrad.library.operators import weakened
from jitgrad.library.packages import on_import
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import Rows, as_operand, asarray, atom_of, dtype_of, extents_of, poly_of, supported
from jitgrad.tracing.host import call_host
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.text import deferred
from jitgrad.tracing.values import NUMBERS, Array, Scalar, concrete, integer, is_weak, result, scalar

METHODS: dict[str, Callable[..., Any]] = {}
# Distributions that are left wholly to NumPy, with the parameters that come before `size`.
CONTINUOUS = {
    "beta": "a b", "chisquare": "df", "f": "dfnum dfden", "noncentral_chisquare": "df nonc",
    "noncentral_f": "dfnum dfden nonc", "pareto": "a", "power": "a", "standard_cauchy": "", "standard_t": "df",
    "triangular": "left mode right", "vonmises": "mu kappa", "wald": "mean scale", "weibull": "a",
}  # fmt: skip
DISCRETE = {
    "binomial": "n p", "geometric": "p", "hypergeometric": "ngood nbad nsample", "logseries": "p",
    "negative_binomial": "n p", "poisson": "lam", "zipf": "a", "random_integers": "low high", "tomaxint": "",
}  # fmt: skip


def method(implementation: Callable[..., Any]) -> Callable[..., Any]:
    METHODS[implementation.__name__] = implementation
    return implementation


def _shape(size: Any, *parameters: Any) -> Shape:
    common = arrays.broadcast_shapes(*(extents_of(p) for p in parameters if p is not None))
    if size is None:
        return common
    shape = shape_of(size)
    if len(common) > len(shape):
        raise ValueError("the parameters have more dimensions than `size`")
    arrays.require_same(arrays.broadcast_shapes(shape, common), shape, "parameters of shape {} do not fit size {}")
    return shape


def _size(shape: Shape) -> tuple[Any, ...]:
    return tuple(map(integer, shape))


def _returned(value: Any, size: Any) -> Any:
    """A single draw is a Python number, unless `size` is ()."""
    return asarray(value) if size is not None or extents_of(value) else weakened(value)


def _plain(name: str, parameters: str, dtype: np.dtype) -> Callable[..., Any]:
    def draw(rng: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip([*parameters.split(), "size"], args, strict=False)) | kwargs
        size = given.pop("size", None)
        return _returned(result(on_host(rng, name, dtype, _shape(size, *given.values()), *args, **kwargs)), size)

    return draw


METHODS.update({name: _plain(name, parameters, FLOAT) for name, parameters in CONTINUOUS.items()})
METHODS.update({name: _plain(name, parameters, INT) for name, parameters in DISCRETE.items()})


def _floats(rng: Any, size: Any, dtype: Any, out: Any, draw: Callable[..., Atom], *parameters: Any) -> Any:
    """The handling of `dtype` and `out` that the standard distributions share."""
    if is_legacy(rng) and (dtype is not np.float64 or out is not None):
        raise TypeError("the methods of RandomState take neither `dtype` nor `out`")
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"Unsupported dtype {dtype!r} for a random draw")
    if out is None:
        return _returned(result(draw(dtype, _shape(size, *parameters))), size)
    if not isinstance(out, Array) or out.dtype != dtype:
        raise TypeError(f"Supplied output array has the wrong type. Expected {dtype}")
    if not out.is_row_major:
        raise TraceError("NumPy fills `out` in memory order, and its layout is not known.", "Assign to out[...].")
    if size is not None:
        if len(shape := shape_of(size)) != len(out.extents):
            raise ValueError("size must match out.shape when used together")
        arrays.require_same(shape, out.extents, "size {} must match out.shape {} when used together")
    out.write(draw(dtype, _shape(out.shape, *parameters)))
    return out


def _standard(kind: str, name: str) -> Callable[..., Any]:
    def standard(rng: Any, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        def draw(dtype: np.dtype, shape: Shape) -> Atom:
            # RandomState has older methods for the others, which NumPy does not export.
            atom = directly(rng, kind, dtype, shape) if kind == "uniform" or not is_legacy(rng) else None
            return on_host(rng, name, dtype, shape, _size(shape), **_dtype_option(dtype)) if atom is None else atom

        return _floats(rng, size, dtype, out, draw)

    return standard


def _dtype_option(dtype: np.dtype) -> dict[str, Any]:
    return {} if dtype == FLOAT else {"dtype": dtype}


random, standard_normal = _standard("uniform", "random"), _standard("normal", "standard_normal")
METHODS.update(random=random, random_sample=random, standard_normal=standard_normal)
METHODS.update(rand=lambda rng, *size: random(rng, size or None))
METHODS.update(randn=lambda rng, *size: standard_normal(rng, size or None))


@method
def standard_exponential(
    rng: Any, size: Any = None, dtype: Any = np.float64, method: str = "zig", out: Any = None
) -> Any:
    def by_inversion(dtype: np.dtype, shape: Shape) -> Atom:
        return on_host(rng, "standard_exponential", dtype, shape, _size(shape), dtype, method)

    if method == "zig":
        return _standard("exponential", "standard_exponential")(rng, size, dtype, out)
    return _floats(rng, size, dtype, out, by_inversion)


@method
def standard_gamma(rng: Any, shape: Any, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
    def draw(dtype: np.dtype, extents: Shape) -> Atom:
        return on_host(rng, "standard_gamma", dtype, extents, shape, _size(extents), **_dtype_option(dtype))

    return _floats(rng, size, dtype, out, draw, shape)


def _real(parameter: Any) -> Any:
    parameter = as_operand(parameter)
    if dtype_of(parameter).kind == "c":
        raise TypeError("the parameters of a distribution must be real")
    return result(atom_of(parameter, FLOAT))


def _scale(parameter: Any, name: str = "scale") -> Any:
    """NumPy rejects -0.0, and lets NaN through."""
    scale = _real(parameter)
    require_all((scale != scale) | (FUNCTIONS[np.copysign](1.0, scale) > 0), ValueError, f"{name} < 0")
    return scale


def _shifted(standard: Callable[..., Any], rng: Any, loc: Any, scale: Any, size: Any) -> Any:
    scaled = scale * standard(rng, _size(_shape(size, loc, scale)))
    return _returned(scaled if loc is None else _real(loc) + scaled, size)


def _location_and_scale(standard: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rng, loc=0.0, scale=1.0, size=None: _shifted(standard, rng, _real(loc), _scale(scale), size)


def _scale_only(standard: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rng, scale=1.0, size=None: _shifted(standard, rng, None, _scale(scale), size)


def _by_default(name: str) -> Callable[..., Any]:
    """Draws with the default parameters, which are the standard ones."""
    return lambda rng, size: _plain(name, "", FLOAT)(rng, **({"size": size} if size else {}))


METHODS.update({name: _location_and_scale(_by_default(name)) for name in ("laplace", "logistic", "gumbel")})
METHODS.update(normal=_location_and_scale(standard_normal), exponential=_scale_only(standard_exponential))
METHODS.update(rayleigh=_scale_only(_by_default("rayleigh")))


@method
def lognormal(rng: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _returned(FUNCTIONS[np.exp](_shifted(standard_normal, rng, _real(mean), _scale(sigma, "sigma"), size)), size)


@method
def gamma(rng: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    shape, scale = _scale(shape, "shape"), _scale(scale)
    return _returned(scale * standard_gamma(rng, shape, _size(_shape(size, shape, scale))), size)


@method
def uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    low = _real(low)
    width = FUNCTIONS[np.subtract](_real(high), low)
    require_all(FUNCTIONS[np.isfinite](width), OverflowError, "high - low range exceeds valid bounds")
    return _shifted(random, rng, low, width if is_legacy(rng) else _scale(width, "high - low"), size)


def _integers(rng: Any, low: Any, high: Any, size: Any, dtype: Any, **endpoint: Any) -> Any:
    shape, kind = _shape(size, low, high), supported(dtype)
    bounds = (0, low) if high is None else (low, high)
    atom = None
    if kind == INT and all(map(_is_int64, bounds)):
        least, limit = (as_operand(bound) for bound in bounds)
        is_closed = bool(concrete(endpoint.get("endpoint", False)))
        is_valid = FUNCTIONS[np.less_equal if is_closed else np.less](least, limit) | (integer(size_of(shape)) == 0)
        complaints = ("high <= 0", "high < 0") if high is None else ("low >= high", "low > high")
        require_all(is_valid, ValueError, complaints[is_closed])
        method = "masked" if is_legacy(rng) else "lemire"
        atom = directly(rng, method, INT, shape, poly_of(least), poly_of(limit) - (not is_closed))
    if atom is None:
        atom = on_host(rng, "randint" if is_legacy(rng) else "integers", kind, shape, low, high, size, kind, **endpoint)
    return Array.new(atom) if shape or size is not None else scalar(atom, weak=dtype is int or dtype is bool)


def _is_int64(bound: Any) -> bool:
    return isinstance(bound, (Scalar, *NUMBERS)) and np.can_cast(dtype_of(bound), INT)


@method
def integers(
    rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: Any = False
) -> Any:
    return _integers(rng, low, high, size, dtype, endpoint=endpoint)


@method
def randint(rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return _integers(rng, low, high, size, dtype)


@method
def choice(
    rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None, axis: Any = 0, shuffle: Any = True
) -> Any:
    a = asarray(a)
    if is_legacy(rng) and (len(a.extents) > 1 or axis != 0 or shuffle is not True):
        raise ValueError("a must be 1-dimensional, and RandomState.choice takes neither `axis` nor `shuffle`")
    count, shape = a.shape[concrete(axis)] if a.extents else integer(poly_of(a)), _shape(size)
    if replace is True and p is None:
        is_possible = FUNCTIONS[np.greater](count, 0) | (integer(size_of(shape)) == 0)
        require_all(is_possible, ValueError, "a cannot be empty unless no samples are taken")
        chosen = _integers(rng, count, None, size, int)
    else:
        options = {} if shuffle is True else {"shuffle": shuffle}
        chosen = _returned(result(on_host(rng, "choice", INT, shape, count, size, replace, p, **options)), size)
    if not a.extents:
        return chosen
    taken = FUNCTIONS[np.take](a, chosen, axis=axis)
    return taken if size is None else asarray(taken)


@method
def permutation(rng: Any, x: Any, axis: Any = 0) -> Any:
    if is_legacy(rng) and axis != 0:
        raise TypeError("RandomState takes no `axis`")
    if not isinstance(x, Array) and not extents_of(x):
        shape = (current.extents.larger(poly_of(x)),)
        return Array.new(on_host(rng, "permutation", INT, shape, x))
    x = asarray(x)
    axis = np.lib.array_utils.normalize_axis_index(concrete(axis), len(x.extents))
    return FUNCTIONS[np.take](x, permutation(rng, x.shape[axis]), axis=axis)


@method
def shuffle(rng: Any, x: Any, axis: Any = 0) -> None:
    if isinstance(x, Array):
        if 0 not in x.extents:  # Or else NumPy draws nothing.
            x[...] = permutation(rng, x, axis)
        return
    kinds = {_kind_of_item(item) for item in x} if isinstance(x, list) and axis == 0 else {None}
    if None in kinds or len(kinds) > 1:
        remedy = "Index with rng.permutation(len(x)) instead."
        raise TraceError("only an array, or a list of numbers of one type, can be shuffled.", remedy)
    for _, weak in filter(None, kinds):
        current.journal.assign(x, [Rows(permutation(rng, x), weak)])


def _kind_of_item(item: Any) -> tuple[np.dtype, bool] | None:
    if isinstance(item, Rows):
        return (item.array.dtype, item.weak) if len(item.array.extents) == 1 else None
    return (dtype_of(item), is_weak(item)) if isinstance(item, (Scalar, *NUMBERS)) else None


@method
def permuted(rng: Any, x: Any, *, axis: Any = None, out: Any = None) -> Any:
    x = asarray(x)
    if axis is None and not (x if out is None else out).is_row_major:
        raise TraceError("`permuted` follows memory order, and the layout is not known.", "Pass x.copy(), or an axis.")
    places = positions((size_of(x.extents),), 0).reshape(x.shape)
    mixed = asarray(x.ravel()[Array.new(on_host(rng, "permuted", INT, x.extents, places, axis=axis))])
    if out is None:
        return mixed
    if len(out.extents) != len(x.extents):
        raise ValueError("out must have the same shape as x")
    arrays.require_same(out.extents, x.extents, "out of shape {} must have the same shape as x, {}")
    FUNCTIONS[np.copyto](out, mixed)
    return out


@method
def multivariate_normal(rng: Any, mean: Any, cov: Any, size: Any = None, *args: Any, **options: Any) -> Any:
    mean, cov = _real(mean), _real(cov)
    if len(extents_of(mean)) != 1:
        raise ValueError("mean must be 1 dimensional")
    shape = (*_shape(size), *mean.extents)
    if options != {"method": "cholesky"} or args or is_legacy(rng):
        centre = FUNCTIONS[np.zeros](mean.shape)
        return mean + Array.new(on_host(rng, "multivariate_normal", FLOAT, shape, centre, cov, size, *args, **options))
    if len(extents_of(cov)) != 2:
        raise ValueError("cov must be 2 dimensional and square")
    arrays.require_same(cov.extents, mean.extents * 2, "cov has shape {}, where the mean calls for {}")
    return mean + standard_normal(rng, _size(shape)) @ FUNCTIONS[np.linalg.cholesky](cov).T


def _categories(weights: Any) -> Shape:
    if not (extents := extents_of(weights)):
        raise ValueError("the parameter needs at least one dimension")
    return extents


@method
def dirichlet(rng: Any, alpha: Any, size: Any = None) -> Any:
    return Array.new(on_host(rng, "dirichlet", FLOAT, (*_shape(size), _categories(alpha)[-1]), alpha, size))


@method
def multinomial(rng: Any, n: Any, pvals: Any, size: Any = None) -> Any:
    *batch, count = _categories(pvals)
    shape = _shape(size, n, FUNCTIONS[np.empty](_size(tuple(batch))))
    return Array.new(on_host(rng, "multinomial", INT, (*shape, count), n, pvals, size))


@method
def multivariate_hypergeometric(
    rng: Any, colors: Any, nsample: Any, size: Any = None, method: str = "marginals"
) -> Any:
    shape = (*_shape(size), _categories(colors)[-1])
    return Array.new(on_host(rng, "multivariate_hypergeometric", INT, shape, colors, nsample, size, method))


def _seeding(function: Callable[..., Any]) -> Callable[..., None]:
    def seed(*args: Any, **kwargs: Any) -> None:
        call_host("random.seed", deferred(lambda args, kwargs: function(*args, **kwargs), args, kwargs))

    return seed


def _default_rng(seed: Any = None) -> Any:
    return seed if isinstance(seed, np.random.Generator) else Made(np.random.Generator, np.random.default_rng, seed)


@on_import("numpy.random")
def _register(module: Any) -> None:
    for kind in (module.Generator, module.RandomState):
        FUNCTIONS.update({vars(kind)[name]: draw for name, draw in METHODS.items() if name in vars(kind)})
    shared = module.random.__self__
    for name, same in ({name: name for name in METHODS} | {"ranf": "random", "sample": "random"}).items():
        if name in module.__all__:
            FUNCTIONS[getattr(module, name)] = functools.partial(METHODS[same], shared)
    for name in "Generator RandomState SeedSequence MT19937 PCG64 PCG64DXSM Philox SFC64".split():
        kind = getattr(module, name)
        FUNCTIONS[kind] = functools.partial(Made, kind, kind)
    FUNCTIONS.update({seed: _seeding(seed) for seed in (module.seed, module.RandomState.seed)})
    FUNCTIONS[module.default_rng] = _default_rng
