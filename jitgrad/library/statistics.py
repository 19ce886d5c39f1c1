"""Weighted averages, covariances and correlations."""

from typing import Any

import numpy as np

from jitgrad.ir.poly import axes
from jitgrad.library import ufuncs
from jitgrad.library.checks import require_all
from jitgrad.library.creation import array, as_double, as_float, as_real, asarray_
from jitgrad.library.joining import concatenate
from jitgrad.library.products import diagonal
from jitgrad.library.reductions import sum_
from jitgrad.library.shapes import at_least, axis_numbers, broadcast_to, size
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.table import implements


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = asarray(a)
    if weights is None:
        value = a.mean(axis, keepdims=keepdims)
        total = asarray_(size(a, axis), value.dtype)
    else:
        weights, over = asarray(weights), axis_numbers(axis, a.ndim)
        over = tuple(range(a.ndim)) if weights.ndim == a.ndim else over
        if weights.ndim != len(over):
            raise TypeError("the weights need the shape of the array, or of the axes that are averaged over")
        arrays.require_same(weights.extents, tuple(a.extents[k] for k in over), "weights of shape {} do not fit {}")
        dtype = np.result_type(as_float(a).dtype, weights.dtype)
        weights = asarray_(weights, dtype).view(a.extents, tuple(axes(a.ndim)[k] for k in over))
        total = sum_(weights, axis, keepdims=keepdims)
        require_all(total != 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
        value = sum_(a * weights, axis, keepdims=keepdims) / total
    return (value, array(broadcast_to(total, value.shape))[()]) if returned else value


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
) -> Any:
    parts = [as_double(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in parts):
        raise ValueError("the data has more than 2 dimensions")
    x = concatenate([part.T if part.ndim == 2 and not rowvar else at_least(2, part) for part in parts])
    ddof = int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        weighted = centred = x - x.mean(1, keepdims=True)
        freedom = x.shape[1] - ddof
    else:
        counts, reliabilities = (as_real(1 if given is None else given) for given in (fweights, aweights))
        require_all(counts == counts.round(), TypeError, "fweights must be integer")
        require_all(~((counts < 0) | (reliabilities < 0)), ValueError, "the weights cannot be negative")
        weights = counts * reliabilities
        centred = x - average(x, 1, weights, keepdims=True)
        weighted, freedom = centred * weights, weights.sum() - ddof * (weights * reliabilities).sum() / weights.sum()
    return (centred @ weighted.T.conj() / ufuncs.apply(np.maximum, (freedom, 0))).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = diagonal(covariance).real ** 0.5
    scaled = covariance / deviations[:, None] / deviations
    if scaled.dtype.kind == "c":
        return ufuncs.clip_rounding(scaled.real) + 1j * ufuncs.clip_rounding(scaled.imag)
    return ufuncs.clip_rounding(scaled)
