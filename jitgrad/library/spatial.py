"""`scipy.spatial.distance`. A distance of zero has slope zero, as `np.linalg.norm` has."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT
from jitgrad.library import ufuncs
from jitgrad.library.checks import require_all
from jitgrad.library.creation import arange, as_real, astype
from jitgrad.library.packages import implements_in
from jitgrad.library.reductions import max_, mean_, root_of_squares, sum_
from jitgrad.tracing.arrays import asarray, atom_of, require_equal, require_same
from jitgrad.tracing.state import require
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import concrete


def _sqeuclidean(u: Any, v: Any, w: Any = 1) -> Any:
    return sum_(w * (u - v) ** 2, -1)


def _cityblock(u: Any, v: Any, w: Any = 1) -> Any:
    return sum_(w * abs(u - v), -1)


def _chebyshev(u: Any, v: Any) -> Any:
    return max_(abs(u - v), -1)


def _euclidean(u: Any, v: Any, w: Any = 1) -> Any:
    return root_of_squares(_sqeuclidean(u, v, w))


def _minkowski(u: Any, v: Any, p: Any = 2, w: Any = 1) -> Any:
    require(atom_of(p > 0), ValueError, "p must be greater than 0")
    total = sum_(w * abs(u - v) ** p, -1)
    finite = ufuncs.select(total == 0, 0, total ** ufuncs.apply(np.divide, (1, p)))
    return ufuncs.select(p == math.inf, max_(ufuncs.select(w > 0, abs(u - v), 0), -1), finite)


def _cosine(u: Any, v: Any) -> Any:
    lengths = FUNCTIONS[np.sqrt](sum_(u * u, -1)) * FUNCTIONS[np.sqrt](sum_(v * v, -1))
    return 1 - ufuncs.clip_rounding(sum_(u * v, -1) / lengths)


def _correlation(u: Any, v: Any) -> Any:
    return _cosine(u - mean_(u, -1, keepdims=True), v - mean_(v, -1, keepdims=True))


# Each with the options that it takes.
METRICS: dict[str, tuple[Callable[..., Any], set[str]]] = {
    "euclidean": (_euclidean, {"w"}),
    "sqeuclidean": (_sqeuclidean, {"w"}),
    "cityblock": (_cityblock, {"w"}),
    "minkowski": (_minkowski, {"p", "w"}),
    "chebyshev": (_chebyshev, set()),
    "cosine": (_cosine, set()),
    "correlation": (_correlation, set()),
}


def _distances(u: Any, v: Any, metric: Any, options: dict[str, Any]) -> Any:
    """Between the points that lie along the last axes."""
    remedy = "Write the distance with broadcasting, as in `a[:, None] - b[None]`."
    if not isinstance(metric, str) or metric.lower() not in METRICS:
        raise TraceError(f"the metric {metric!r} is not supported; these are: {', '.join(METRICS)}.", remedy)
    distance, known = METRICS[metric.lower()]
    options = {name: value for name, value in options.items() if value is not None}
    if unknown := sorted(options.keys() - known):
        raise TraceError(f"the option `{unknown[0]}` is not supported with the metric {metric!r}.", remedy)
    if "w" in options:
        w = options["w"] = _of_rank(1, options["w"], "w")
        require_same(w.extents, u.extents[-1:], "weights of shape {} do not fit points of shape {}")
        require_all(w >= 0, ValueError, "Input weights should be all non-negative")
    return distance(u, v, **options)


def _of_rank(rank: int, x: Any, name: str) -> Any:
    x = as_real(x)
    if len(x.extents) != rank:
        raise ValueError(f"{name} must be a {rank}-dimensional array.")
    return x


@implements_in("scipy.spatial.distance")
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    XA, XB = _of_rank(2, XA, "XA"), _of_rank(2, XB, "XB")
    require_equal(XA.extents[1], XB.extents[1], ValueError, "XA and XB must have the same number of columns")
    return _distances(XA[:, None], XB[None], metric, options)


def _pairs_before(row: Any, n: Any) -> Any:
    return row * (2 * n - row - 1) // 2


def _pairs(n: Any) -> tuple[Any, Any]:
    """The positions above the diagonal, row by row, for an `n` that may be symbolic."""
    count = n * (n - 1) // 2
    k = arange(count)
    rows = n - 2 - astype((FUNCTIONS[np.sqrt](8 * (count - k) - 7) - 1) / 2, INT)
    return rows, k - _pairs_before(rows, n) + rows + 1


@implements_in("scipy.spatial.distance")
def pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    X = _of_rank(2, X, "X")
    rows, columns = _pairs(X.shape[0])
    return _distances(X[rows], X[columns], metric, options)


@implements_in("scipy.spatial.distance")
def squareform(X: Any, force: str = "no", checks: Any = True) -> Any:
    X = asarray(X)
    if len(X.extents) not in {"tomatrix": (1,), "tovector": (2,)}.get(force.lower(), (1, 2)):
        raise ValueError(f"cannot convert a {len(X.extents)}-dimensional array with force={force!r}")
    if len(X.extents) == 2:
        require_equal(*X.extents, ValueError, "The matrix argument must be square.")
        if concrete(checks):
            is_distance = (X == X.T) & ((X == 0) | ~FUNCTIONS[np.eye](X.shape[0], dtype=bool))
            require_all(is_distance, ValueError, "Distance matrix must be symmetric with a zero diagonal.")
        return X[_pairs(X.shape[0])]
    n = FUNCTIONS[int](FUNCTIONS[math.sqrt](2 * X.size)) + 1
    require(atom_of(n * (n - 1) == 2 * X.size), ValueError, "Incompatible vector size: it must be n choose 2.")
    square, (rows, columns) = FUNCTIONS[np.zeros]((n, n), X.dtype), _pairs(n)
    square[rows, columns] = square[columns, rows] = X
    return square
