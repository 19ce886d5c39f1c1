"""`np.pad`. The array is copied once, and the margins are then filled axis by axis."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ZERO, Poly, axes
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import empty, shape_of
from jitgrad.library.shapes import axis_number, listed, moveaxis, window
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, integer

_STATISTICS = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_OPTIONS = {"constant": "constant_values", "linear_ramp": "end_values"}


def _pairs(value: Any, rank: int) -> list[list[Any]]:
    """A setting as [before, after] for each axis."""

    def spread(part: Any, count: int) -> list[Any]:
        items = listed(part)
        if len(items) not in (1, count):
            raise ValueError("pad: a setting does not broadcast to one pair for each axis")
        return items * count if len(items) == 1 else items

    return [spread(pair, 2) for pair in (spread(value, rank) if len(arrays.extents_of(value)) > 1 else [value] * rank)]


def _source(mode: str, distance: Poly, width: Poly, length: Poly) -> Poly:
    """How far inside the edge lies the element that is copied to `distance` places beyond it."""
    if mode == "edge" or length == 1:
        return ZERO
    skipped = int(mode == "reflect")
    if current.extents.nonnegative(length - skipped - width):
        return length - 1 - distance if mode == "wrap" else distance + skipped
    if mode == "wrap":
        return length - 1 - distance % length
    period = 2 * (length - skipped)
    phase = (distance + skipped) % period
    return current.extents.smaller(phase, current.extents.larger(period - 1 + skipped - phase))


def _margin(mode: str, inner: Array, width: Poly, side: int, setting: Any) -> Any:
    """What goes before or after `inner` on its first axis."""
    if mode == "constant":
        return setting
    if mode in _STATISTICS:
        value = FUNCTIONS[_STATISTICS[mode]](inner, 0)
        return FUNCTIONS[np.round](value) if inner.dtype.kind in "iu" else value
    if mode == "linear_ramp":
        ramp = FUNCTIONS[np.linspace](setting, inner[-side], integer(width), endpoint=False, dtype=inner.dtype)
        return ramp[::-1] if side else ramp
    (first, *others), length = axes(inner.ndim), inner.extents[0]
    depth = _source(mode, first if side else width - 1 - first, width, length)
    return inner.view((width, *inner.extents[1:]), (length - 1 - depth if side else depth, *others))


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Array:
    modes = ("constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", *_STATISTICS)
    setting = options.pop(_OPTIONS.get(mode, ""), 0)
    if mode not in modes or options not in ({}, {"reflect_type": "even"}):
        raise TraceError(
            f"np.pad with mode={mode!r} and the options {[*options]} is not supported.",
            f"Use one of {modes}, with no option besides constant_values or end_values.",
        )
    a = asarray(array)
    if isinstance(pad_width, dict):
        given = {axis_number(axis, a.ndim): _pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [given.get(axis, [0, 0]) for axis in range(a.ndim)]
    widths = [shape_of(pair) for pair in _pairs(pad_width, a.ndim)]
    shape = [integer(before + length + after) for (before, after), length in zip(widths, a.extents, strict=True)]
    padded = empty(shape, a.dtype, "C" if a.is_row_major else "K")
    # Entry k is the part that is filled once the first k axes have been padded.
    filled = [padded]
    for axis in reversed(range(a.ndim)):
        filled.insert(0, window(filled[0], axis, widths[axis][0], a.extents[axis]))
    filled[0][...] = a
    for axis, ((before, after), settings) in enumerate(zip(widths, _pairs(setting, a.ndim), strict=True)):
        inner, outer = (moveaxis(part, axis, 0) for part in filled[axis : axis + 2])
        for side, (start, width) in enumerate([(ZERO, before), (before + a.extents[axis], after)]):
            if width != 0:
                if mode != "constant":
                    require_nonnegative(inner.extents[0] - 1, f"can't extend empty axis {axis} using mode {mode!r}")
                window(outer, 0, start, width)[...] = _margin(mode, inner, width, side, settings[side])
    return padded
