"""The reductions that skip NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.library import reductions
from jitgrad.library.checks import require_all
from jitgrad.library.ufuncs import deliver, select
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.table import FUNCTIONS, implements


def _replaced(a: Any, neutral: Any) -> Any:
    a = asarray(a)
    return select(a != a, neutral, a) if a.dtype.kind in "fc" else a


def _with_neutral(function: Callable[..., Any], neutral: int) -> Callable[..., Any]:
    def skipping(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, **options: Any) -> Any:
        return function(_replaced(a, neutral), axis, dtype, out, **options)

    return skipping


def _extreme(function: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def skipping(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        a = asarray(a)
        found = function(_replaced(a, worst), axis, keepdims=keepdims)
        if a.dtype.kind in "fc":
            found = select(reductions.all_(a != a, axis, keepdims=keepdims), np.nan, found)
        return deliver(found, out)

    return skipping


def _position(function: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def skipping(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        a = asarray(a)
        require_all(reductions.any_(a == a, axis), ValueError, "All-NaN slice encountered")
        return function(_replaced(a, worst), axis, out, keepdims=keepdims)

    return skipping


FUNCTIONS.update(
    {
        np.nansum: _with_neutral(reductions.sum_, 0),
        np.nanprod: _with_neutral(reductions.prod, 1),
        np.nancumsum: _with_neutral(reductions.cumsum, 0),
        np.nancumprod: _with_neutral(reductions.cumprod, 1),
        np.nanmax: _extreme(reductions.max_, -np.inf),
        np.nanmin: _extreme(reductions.min_, np.inf),
        np.nanargmax: _position(reductions.argmax, -np.inf),
        np.nanargmin: _position(reductions.argmin, np.inf),
    }
)


@implements(np.nanmean)
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    a = asarray(a)
    return reductions.mean_(a, axis, dtype, out, keepdims, where=(a == a) & where)


@implements(np.nanvar)
def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    a = asarray(a)
    counted = (a == a) & where
    variance = reductions.var(a, axis, dtype, None, ddof, keepdims, where=counted, mean=mean, correction=correction)
    if a.dtype.kind in "fc":
        variance = select(
            reductions.count_along(a, axis, keepdims, counted) > (ddof if correction is None else correction),
            variance,
            np.nan,
        )
    return deliver(variance, out)


FUNCTIONS[np.nanstd] = reductions.deviation_of(nanvar)
