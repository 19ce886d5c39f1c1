"""Linear filters from `scipy.ndimage` and `scipy.signal`."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.cost import is_small
from jitgrad.ir.poly import axes
from jitgrad.library.checks import require_all, require_nonnegative
from jitgrad.library.creation import arange, array, as_double, empty, zeros
from jitgrad.library.loops import MAX_UNROLLED, for_each
from jitgrad.library.packages import implements_in
from jitgrad.library.padding import pad
from jitgrad.library.shapes import at_least, axis_number, axis_numbers, listed, moveaxis
from jitgrad.library.ufuncs import select
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array

# What `np.pad` calls the modes of each package.
IMAGE_MODES = {
    **{"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"},
    **{"grid-mirror": "symmetric", "grid-wrap": "wrap", "grid-constant": "constant"},
}
BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _extended(x: Array, widths: Sequence[tuple[Any, Any]], mode: str, modes: dict[str, str], fill: Any) -> Array:
    if mode not in modes:
        raise TraceError(f"the boundary mode {mode!r} is not supported.", f"Use one of {[*modes]}.")
    return pad(x, widths, constant_values=fill) if modes[mode] == "constant" else pad(x, widths, modes[mode])


def _correlated(x: Array, weights: Array, times: Any = operator.mul) -> Array:
    """At each place where all of `weights` fits within `x`. A few taps are unrolled, so that they fuse."""
    rank, position = x.ndim, axes(2 * x.ndim)
    places = tuple(n - k + 1 for n, k in zip(x.extents, weights.extents, strict=True))
    shifted = x.view((*weights.extents, *places), tuple(position[k] + position[rank + k] for k in range(rank)))
    if is_small(weights.extents, MAX_UNROLLED):
        return functools.reduce(operator.add, (times(shifted[tap], weights[tap]) for tap in np.ndindex(weights.shape)))
    return times(shifted, weights[(..., *[None] * rank)]).sum(tuple(range(rank)))


def _image(input: Any) -> Array:
    image = asarray(input)
    if image.dtype.kind != "f" or not image.ndim:
        raise TraceError("scipy.ndimage is supported on arrays of floats, not complex or integer.", "Pass it floats.")
    return image


def _per_axis(setting: Any, rank: int) -> list[Any]:
    items = listed(setting) if not isinstance(setting, str) else [setting]
    if len(items) != rank and (isinstance(setting, list | tuple) or len(items) != 1):
        raise RuntimeError("sequence argument must have length equal to input rank")
    return items if len(items) == rank else items * rank


def _times_unless_zero(x: Any, weight: Any) -> Any:
    """SciPy skips negligible weights, so that they hide inf and NaN. The slope in such a weight is kept."""
    return select((abs(weight) <= sys.float_info.epsilon) & ~FUNCTIONS[np.isfinite](x), 0, x) * weight


def _filtered(image: Array, weights: Any, mode: str, cval: Any, flip: bool, times: Any = operator.mul) -> Array:
    """As in SciPy, the sums are in double precision."""
    weights = _image(as_double(weights))
    if weights.ndim != image.ndim:
        raise RuntimeError("filter weights array has incorrect shape.")
    require_nonnegative(poly_of(weights.size) - 1, "no filter weights given", RuntimeError)
    if 0 in image.extents:
        return array(image)
    widths = [((k - flip) // 2, (k - 1 + flip) // 2) for k in weights.shape]
    extended = _extended(as_double(image), widths, mode, IMAGE_MODES, cval)
    return array(_correlated(extended, FUNCTIONS[np.flip](weights) if flip else weights, times), image.dtype)


def _along(image: Array, weights: Any, axis: Any, mode: str, cval: Any, flip: bool = False) -> Array:
    axis, weights = axis_number(axis, image.ndim), asarray(weights)
    spread = weights[(*[None] * axis, ..., *[None] * (image.ndim - 1 - axis))]
    return _filtered(image, spread, mode, cval, flip)


@implements_in("scipy.ndimage")
def correlate(input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Array:
    return _filtered(_image(input), weights, mode, cval, False, _times_unless_zero)


@implements_in("scipy.ndimage")
def convolve(input: Any, weights: Any, *, mode: str = "reflect", cval: Any = 0.0) -> Array:
    return _filtered(_image(input), weights, mode, cval, True, _times_unless_zero)


@implements_in("scipy.ndimage")
def correlate1d(input: Any, weights: Any, axis: Any = -1, *, mode: str = "reflect", cval: Any = 0.0) -> Array:
    return _along(_image(input), weights, axis, mode, cval)


@implements_in("scipy.ndimage")
def convolve1d(input: Any, weights: Any, axis: Any = -1, *, mode: str = "reflect", cval: Any = 0.0) -> Array:
    return _along(_image(input), weights, axis, mode, cval, flip=True)


@implements_in("scipy.ndimage")
def gaussian_filter1d(
    input: Any, sigma: Any, axis: Any = -1, *, mode: str = "reflect", cval: Any = 0.0, truncate: Any = 4.0
) -> Array:
    sigma = FUNCTIONS[float](sigma)
    radius = FUNCTIONS[int](truncate * sigma + 0.5)
    require_nonnegative(poly_of(radius), "Radius must be a nonnegative integer.")
    distance = arange(2 * radius + 1) - radius
    weights = FUNCTIONS[np.exp](select(distance == 0, 0, -0.5 * (distance / sigma) ** 2))
    return _along(_image(input), weights / weights.sum(), axis, mode, cval)


@implements_in("scipy.ndimage")
def gaussian_filter(
    input: Any, sigma: Any, *, mode: Any = "reflect", cval: Any = 0.0, truncate: Any = 4.0, axes: Any = None
) -> Array:
    image = array(_image(input))
    over = axis_numbers(axes, image.ndim)
    for axis, width, edge in zip(over, _per_axis(sigma, len(over)), _per_axis(mode, len(over)), strict=True):
        image = gaussian_filter1d(image, FUNCTIONS[max](width, 0.0), axis, mode=edge, cval=cval, truncate=truncate)
    return image


@implements_in("scipy.ndimage")
def laplace(input: Any, *, mode: Any = "reflect", cval: Any = 0.0) -> Array:
    image = _image(input)
    terms = (_along(image, [1, -2, 1], axis, edge, cval) for axis, edge in enumerate(_per_axis(mode, image.ndim)))
    return functools.reduce(operator.add, terms)


@implements_in("scipy.signal")
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Array:
    dtype = np.result_type(asarray(in1).dtype, asarray(in2).dtype)
    x, weights = array(in1, dtype), array(in2, dtype)
    if x.ndim != 2 or weights.ndim != 2:
        raise ValueError("convolve2d inputs must both be 2-D arrays")
    if mode not in ("full", "same", "valid"):
        raise ValueError("Acceptable mode flags are 'valid', 'same', or 'full'.")
    if 0 in (*x.extents, *weights.extents):
        raise TraceError("convolve2d of an empty array is not supported.", "Test for that case first.")
    if mode == "valid":
        if x.shape[0] < weights.shape[0] or x.shape[1] < weights.shape[1]:
            x, weights = weights, x
        for n, k in zip(x.extents, weights.extents, strict=True):
            require_nonnegative(n - k, "For 'valid' mode, one must be at least as large as the other on every axis")
    else:
        widths = [(k - 1, k - 1) if mode == "full" else (k // 2, (k - 1) // 2) for k in weights.shape]
        x = _extended(x, widths, boundary, BOUNDARIES, fillvalue)
    return array(_correlated(x, weights[::-1, ::-1]), dtype)


@implements_in("scipy.signal")
def lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    """The transposed direct form II, as in SciPy."""
    b, a, x = at_least(1, b), at_least(1, a), asarray(x)
    if b.ndim != 1 or a.ndim != 1:
        raise ValueError("the coefficients must be one-dimensional")
    require_nonnegative(poly_of(FUNCTIONS[min](a.size, b.size)) - 1, "the coefficients cannot be empty")
    dtype = np.result_type(*(asarray(part).dtype for part in (b, a, x, zi) if part is not None))
    if dtype.kind not in "fc":
        raise TraceError("lfilter is not supported when all its arguments are integers.", "Pass it floats.")
    if a.extents == (1,):
        require_nonnegative(x.extents[axis_number(axis, x.ndim)] - 1, "the signal cannot be empty")
    else:
        require_all(a[0] != 0, ValueError, "the filter coefficient a[0] cannot be zero")
    result = empty(x.shape, dtype)
    samples, outputs = moveaxis(x, axis, 0), moveaxis(result, axis, 0)
    b, a = ((array(part, dtype) / a[0])[(..., *[None] * (x.ndim - 1))] for part in (b, a))
    # Row 0 is the output under way, and the others are the delays.
    state = zeros((FUNCTIONS[max](a.size, b.size), *samples.shape[1:]), dtype)
    if zi is not None:
        given = moveaxis(asarray(zi), axis, 0)
        if given.ndim != x.ndim:
            raise ValueError("zi must have as many axes as x")
        arrays.require_same(given.extents[:1], state[1:].extents[:1], "zi has the length {} and not {}")
        state[1:] = given

    def step(k: Any) -> None:
        state[:-1] = state[1:]
        state[-1] = 0
        state[: b.size] += b * samples[k]
        outputs[k] = state[0]
        state[1 : a.size] -= a[1:] * state[0]

    for_each(samples.shape[0], step)
    return result if zi is None else (result, array(moveaxis(state[1:], 0, axis)))
