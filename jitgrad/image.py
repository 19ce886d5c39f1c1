"""Resampling of images. It works on plain NumPy arrays and inside compiled functions alike."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.library.dual import call, detach_if_traced, require_true
from jitgrad.tracing.recorded import recordable

__all__ = ["scale_and_translate"]

# Weights that sum to less than this are taken to be none, as in TensorFlow.
LEAST_TOTAL = 1000 * float(np.finfo(np.float32).tiny)
Kernel = tuple[float, Callable[[Any], Any]]  # The radius, and the weight at a signed distance within it.


def _lanczos(radius: int) -> Kernel:
    return radius, lambda x: call(np.sinc, x) * call(np.sinc, x / radius)


def _cubic(near: tuple[float, ...], far: tuple[float, ...]) -> Kernel:
    def weight(offset: Any) -> Any:
        x = call(np.where, offset < 0, -offset, offset)  # With `abs`, the curvature at 0 would be lost.
        return call(np.where, x < 1, call(np.polyval, near, x), call(np.polyval, far, x))

    return 2, weight


KERNELS: dict[str, Kernel] = {
    "box": (1, lambda x: call(np.heaviside, 0.5 - abs(x), 0.5)),
    "triangle": (1, lambda x: 1 - abs(x)),
    "gaussian": (1.5, lambda x: call(np.exp, -2 * x * x)),
    **{f"lanczos{radius}": _lanczos(radius) for radius in (1, 3, 5)},
    "keyscubic": _cubic((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2)),
    "mitchellcubic": _cubic((7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9)),
}


def _taps(length: Any, count: Any, scale: Any, shift: Any, kernel: Kernel, antialias: Any) -> tuple[Any, Any]:
    """For each of `count` results, which of `length` pixels it is made from and their weights, in rows of one width."""
    radius, weight_at = kernel
    stretch = call(np.where, (scale < 1) & call(bool, antialias), 1 / scale, 1.0)
    reach = radius * stretch
    width = call(int, call(np.minimum, 2 * reach + 1, length))
    centres = (call(np.arange, count)[:, None] + 0.5 - shift) / scale
    first = call(np.ceil, centres - reach - 0.5).clip(0, length - width)
    sources = first.astype(np.int64) + call(np.arange, width)
    offsets = (sources + 0.5 - centres) / stretch
    weights = call(np.where, abs(offsets) < radius, weight_at(offsets), 0)
    totals = weights.sum(1, keepdims=True)
    is_sampled = (centres >= 0) & (centres <= length) & (abs(detach_if_traced(totals)) >= LEAST_TOTAL)
    return sources, call(np.where, is_sampled, weights / call(np.where, is_sampled, totals, 1), 0)


def _resampled(image: Any, axis: int, sources: Any, weights: Any) -> Any:
    pixels = image[(*[slice(None)] * axis, sources)]
    weights = weights.astype(image.dtype)[(..., *[None] * (image.ndim - 1 - axis))]
    # A pixel beyond the kernel's reach plays no part, even if it is not finite.
    return (call(np.where, call(np.isfinite, pixels) | (detach_if_traced(weights) != 0), pixels, 0) * weights).sum(
        axis + 1
    )


@recordable
def scale_and_translate(
    image: Any, shape: Any, scale: Any, translation: Any, kernel_type: str = "lanczos3", antialias: Any = True
) -> Any:
    """Resample so that the point `p` of the image lands at `p * scale + translation`, as TensorFlow does.

    `image` has the axes (batch, height, width, channels), (height, width, channels) or (height, width). `shape` is the
    result's (height, width), or its whole shape; `scale` and `translation` have one number for each of those two axes.
    Pixel `k` has its centre at `k + 0.5`, and what would come from outside the image is 0. With `antialias`, the
    kernel widens where the image shrinks. A float64 image gives float64, and any other float32.
    """
    if (kernel := KERNELS.get(kernel_type.lower())) is None:
        raise ValueError(f"kernel_type must be one of {', '.join(KERNELS)}, not {kernel_type!r}")
    image = call(np.asarray, image)
    if image.dtype.kind == "c":
        raise TypeError("the image must be real")
    if image.ndim not in (2, 3, 4):
        raise ValueError(f"the image must have 2, 3 or 4 axes, not {image.ndim}")
    spatial, shape = (1, 2) if image.ndim == 4 else (0, 1), list(shape)
    if len(shape) not in (2, image.ndim):
        raise ValueError("shape must be (height, width), or have one extent for each axis of the image")
    if len(shape) > 2:
        for axis in sorted({*range(image.ndim)} - {*spatial}):
            require_true(shape[axis] == image.shape[axis], "only the height and the width can change")
        shape = [shape[axis] for axis in spatial]
    scale, translation = (call(np.asarray, pair, np.float64) for pair in (scale, translation))
    for pair in (scale, translation):
        require_true(pair.ndim == 1 and pair.size == 2, "scale and translation must each have two elements")
        require_true(call(np.isfinite, pair).all(), "scale and translation must be finite")
    require_true((scale > 0).all(), "scale must be positive")

    image = call(np.asarray, image, np.float64 if image.dtype == np.float64 else np.float32)
    for k, axis in enumerate(spatial):
        count = call(operator.index, shape[k])
        require_true(count > 0, "the height and the width must be positive")
        image = _resampled(image, axis, *_taps(image.shape[axis], count, scale[k], translation[k], kernel, antialias))
    return image
