"""Medians, quantiles and percentiles, with and without NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT
from jitgrad.library import ufuncs
from jitgrad.library.checks import require_all
from jitgrad.library.creation import array, as_float, as_real, asarray_, full
from jitgrad.library.joining import concatenate
from jitgrad.library.reductions import count_nonzero
from jitgrad.library.selection import take_along_axis
from jitgrad.library.shapes import axis_numbers, expand_dims, moveaxis, size
from jitgrad.library.sorting import sort, sorted_between
from jitgrad.library.ufuncs import select
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import as_operand, asarray, poly_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array


class _Ranking:
    """An array sorted over some axes, which become its last one. Unless NaN is skipped, it spoils every rank.

    Only the ranks on either side of each of the `fractions` of the way along may be asked for.
    """

    def __init__(self, a: Array, axis: Any, fractions: Any, skips_nan: bool, may_be_empty: bool) -> None:
        over = axis_numbers(axis, a.ndim)
        self.dropped, self.batch_rank, self.skips_nan = [k - a.ndim for k in over], a.ndim - len(over), skips_nan
        lanes = moveaxis(a, over, tuple(range(-len(over), 0)))
        batch, length = lanes.shape[: self.batch_rank], size(a, over)
        lanes = array(lanes, order="C").reshape(*batch, length)
        if skips_nan:
            self.ordered = sort(lanes)
        else:
            below = asarray_(asarray(fractions) * (length - 1), INT)
            ranks = poly_of(below.min(initial=length)), poly_of(below.max(initial=0)) + 1
            self.ordered = sorted_between(lanes, *ranks)
        self.has_nan = FUNCTIONS[np.isnan](lanes).any(-1)
        self.count = count_nonzero(self.ordered == self.ordered, -1) if skips_nan else length
        if may_be_empty and a.dtype.kind == "f" and not current.extents.nonnegative(poly_of(length) - 1):
            self.ordered = concatenate([self.ordered, full((*batch, 1), np.nan, a.dtype)], -1)

    def __getitem__(self, rank: Any) -> Any:
        """The element of that rank, or the last one. Any axes of its own that `rank` has come first."""
        last = ufuncs.apply(np.maximum, (self.count - 1, 0))
        place = array(ufuncs.clip(asarray_(rank, INT), 0, last), ndmin=self.batch_rank)[..., None]
        found = take_along_axis(array(self.ordered, ndmin=place.ndim), place, -1)[..., 0]
        if self.skips_nan or found.dtype.kind != "f":
            return found[()]
        return select(self.has_nan, np.nan, found)

    def deliver(self, value: Any, out: Any, keepdims: bool) -> Any:
        return ufuncs.deliver(expand_dims(value, self.dropped) if keepdims else value, out)


def _median(skips_nan: bool) -> Callable[..., Any]:
    def median(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        ranked = _Ranking(as_float(a), axis, 0.5, skips_nan, may_be_empty=True)
        low, high = ranked[(ranked.count - 1) // 2], ranked[ranked.count // 2]
        return ranked.deliver(select(ranked.count % 2, low, (low + high) / 2), out, keepdims)

    return median


def _quantile(whole: int, skips_nan: bool) -> Callable[..., Any]:
    roundings = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}

    def quantile(
        a: Any, q: Any, axis: Any = None, out: Any = None, *, method: str = "linear", keepdims: bool = False
    ) -> Any:
        if method not in (methods := ("linear", "midpoint", *roundings)):
            raise TraceError(f"the quantile method {method!r} is not supported.", f"Use one of {methods}.")
        a, q = asarray(a), as_operand(q)
        fraction = as_real(q) / whole
        require_all((fraction >= 0) & (fraction <= 1), ValueError, f"q must be in the range [0, {whole}]")

        ranked = _Ranking(a, axis, fraction, skips_nan, may_be_empty=skips_nan)
        rank = asarray(fraction)[(..., *[None] * ranked.batch_rank)] * (ranked.count - 1)
        if method in roundings:
            return ranked.deliver(ranked[FUNCTIONS[roundings[method]](rank)], out, keepdims)
        below = FUNCTIONS[np.floor](rank)
        low, high = as_float(ranked[below]), as_float(ranked[below + 1])
        share = asarray_(rank - below, arrays.promoted(low, q / whole))
        share = share if method == "linear" else FUNCTIONS[np.ceil](share) / 2
        between = select(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
        return ranked.deliver(between, out, keepdims)

    return quantile


for _prefix in ("", "nan"):
    FUNCTIONS[getattr(np, f"{_prefix}median")] = _median(bool(_prefix))
    FUNCTIONS[getattr(np, f"{_prefix}quantile")] = _quantile(1, bool(_prefix))
    FUNCTIONS[getattr(np, f"{_prefix}percentile")] = _quantile(100, bool(_prefix))
