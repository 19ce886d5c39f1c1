"""`scipy.special` beyond its ufuncs, `scipy.stats`, distances, integrals and filters."""

import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre
from scipy import integrate, linalg, ndimage, signal, special, stats
from scipy.spatial.distance import cdist, pdist, squareform

from jitgrad.library.families import FAMILIES
from jitgrad.library.spatial import METRICS

PRIOR = stats.multivariate_normal([0.5, -1, 0], [[2, 0.3, 0], [0.3, 1, -0.2], [0, -0.2, 0.7]])
MIXTURE = stats.dirichlet([0.5, 2, 3])
SHAPES = {"binom": (7, 0.3), "nbinom": (2.5, 0.4), "bernoulli": (0.3,), "geom": (0.3,), "beta": (2.5, 1.0)}


def shapes_of(name):
    return SHAPES.get(name, (2.5,) * len(FAMILIES[name].shapes.split()))


def continuous(dist, shapes):
    return lambda m, f, c: [
        method(m, *shapes, c - 1, np.float64(f) + 1)
        for method in (dist.logpdf, dist.pdf, dist.cdf, dist.sf, dist.logcdf, dist.logsf)
    ]


def discrete(dist, shapes):
    return lambda i, f: [
        method(i[:, None], *shapes[:-1], np.float64(f) * shapes[-1])
        for method in (dist.logpmf, dist.pmf, dist.cdf, dist.sf, dist.logcdf, dist.logsf)
    ]


def quantiles(dist, shapes):
    return lambda o, c: dist.ppf(np.float64(o), *shapes, 1, c)


def distances(metric):
    return lambda m, o: (cdist(m, o[:2], metric), pdist(m, metric))


def softened(x):
    weights = np.exp(np.float64(x) / 3)
    return weights / weights.sum(0)


def filtered(mode):
    return lambda m, o, v: [
        *(
            apply(m / 1, o[:2] if len(o) else [[1]], mode=mode, cval=0.5)
            for apply in (ndimage.correlate, ndimage.convolve)
        ),
        *(apply(m / 1, np.append(v, 1), mode=mode) for apply in (ndimage.correlate1d, ndimage.convolve1d)),
    ]


SPECIAL = [
    lambda t: (special.softmax(t), special.softmax(t, 1), special.log_softmax(t, (0, 2))),
    lambda t, u: (special.logsumexp(t, 1), special.logsumexp(t, -1, b=u * u, keepdims=True)),
    lambda o, f: (special.factorial(np.float64(o)), special.comb(o + 3, f)),
    lambda m, c: [special.polygamma(order, np.float64(m) + 0.5) for order in (0, 1, 2)] + [special.polygamma(3, c)],
    *[lambda m: special.softplus(m)] * hasattr(special, "softplus"),
]

STATS = [
    *((discrete if f.is_discrete else continuous)(getattr(stats, n), shapes_of(n)) for n, f in FAMILIES.items()),
    *(quantiles(getattr(stats, name), shapes_of(name)) for name, family in FAMILIES.items() if family.ppf),
    lambda v, c: stats.norm(c, 2).logpdf(np.float64(v)),
    lambda q, v, a: (stats.multivariate_normal.logpdf(q, v, a), stats.multivariate_normal.logpdf(v, cov=a)),
    lambda t, u, f: (stats.multivariate_normal.pdf(t / 9, u, f + 1), stats.multivariate_normal(u, 2).logpdf(t[:, :1])),
    lambda v, c: (stats.multivariate_normal.logpdf(v, c, c), stats.multivariate_normal.logpdf(c)),
    lambda v, a: stats.multivariate_normal.logpdf(v, v, -a),
    lambda v, u: stats.multivariate_normal.logpdf(v, u, np.eye(len(v))),
    lambda m: (PRIOR.logpdf(m[:, :3]), PRIOR.pdf(m[0, :3] / 9), MIXTURE.logpdf(softened(m[0, :3]))),
    lambda q, f: (
        stats.dirichlet.logpdf(softened(q), np.float64(f)),
        stats.dirichlet(f * 2.0).logpdf(softened(q)).shape,
    ),
    lambda u, f: stats.dirichlet.pdf(softened(u)[:-1], np.float64(f)),
    lambda f: stats.dirichlet.logpdf(f, f),
]

SAMPLED = [
    *map(distances, METRICS),
    lambda m: squareform(squareform(cdist(m, m))),
    lambda m, r, c: (integrate.trapezoid(m, r, axis=0), integrate.trapezoid(m, dx=c)),
    lambda m, r: (integrate.cumulative_trapezoid(m, r, axis=0, initial=0), integrate.cumulative_trapezoid(m, m**2)),
    lambda m, c: [integrate.simpson(np.float64(m[:, :count]), dx=c) for count in (1, 2, 3, 99)],
    lambda m, r: [integrate.simpson(np.float64(m[k:]), np.float64(r[k:]), axis=0) for k in (0, 1, -2)],
    lambda m, o: integrate.simpson(np.float64(m), np.float64(o).cumsum(0), axis=0),
    lambda v, u: integrate.simpson(v, u),
]

FILTERS = [
    *map(filtered, ("reflect", "mirror", "nearest", "wrap", "constant")),
    lambda m, c: (ndimage.gaussian_filter(m / 1, c), ndimage.gaussian_filter(m / 1, (0, 2), mode=["wrap", "mirror"])),
    lambda t: (ndimage.gaussian_filter1d(t / 1, 0.8, 1, truncate=2), ndimage.laplace(t / 1, mode="nearest")),
    lambda g: ndimage.correlate(g, [0, 1, 0.0]),
    lambda m, u: [
        signal.convolve2d(np.vstack([m, u, u]), [u, u * u], mode, "symm") for mode in ("full", "same", "valid")
    ],
    lambda u, f: signal.convolve2d([u, f], np.outer(f, u), "same", fillvalue=2),
    lambda u, f: signal.convolve2d([u[:2]], np.outer(f, u), "valid"),
    lambda u, f, m: (signal.lfilter(u, [2, f[0] / 3], m, axis=0), signal.lfilter([1, 2], f + 1.0, m)),
    lambda u, f, v: signal.lfilter(u, f + 1.0, np.append(v, u), zi=u[1:]),
    lambda g: signal.lfilter([1.0, 2], 4, g),
]

TABLES = [
    lambda v, u: (linalg.toeplitz(v), linalg.toeplitz(v, u), linalg.hankel(v), linalg.hankel(u, v)),
    lambda v: linalg.circulant(v),
    lambda v, o: (chebyshev.chebval(o, v), legendre.legval(o, v), laguerre.lagval(o, v)),
    lambda m, u, c: (hermite.hermval(u, m), hermite_e.hermeval(c, u)),
    lambda v: [x + 0j for x in (np.emath.sqrt(v), np.emath.log(v), np.emath.log2(v * v), np.emath.log10(v))],
    lambda i, n: (np.setdiff1d(np.arange(n), i), np.union1d(i, [[1], [99]]), np.intersect1d(i, np.arange(n)[::2])),
]

CASES = SPECIAL + STATS + SAMPLED + FILTERS + TABLES

REFUSED = [
    lambda i: ndimage.laplace(i),
    lambda v: ndimage.gaussian_filter(v, 1, order=1),
    lambda v: stats.norm(v).entropy(),
    lambda v: stats.rice.logpdf(v, 1),
    lambda v, a: stats.multivariate_normal.logpdf(v, v, a, allow_singular=True),
    lambda v: stats.multivariate_normal(v).entropy(),
    lambda v: special.polygamma([[1], [2]], v),
    lambda m: cdist(m, m, "hamming"),
    lambda m: pdist(m, "cosine", w=abs(m[0])),
]
