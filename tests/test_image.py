"""`scale_and_translate` against its definition, one dense weight at a time, and `identity`."""

import math

import numpy as np
import pytest
from checks import assert_same, check_gradient, interpreted, sample

import jitgrad
from jitgrad.image import KERNELS, scale_and_translate


def lanczos(radius):
    return lambda x: (x < radius) * radius * math.sin(math.pi * x) * math.sin(math.pi * x / radius) / (math.pi * x) ** 2


def bicubic(b, c):
    """Mitchell and Netravali's family."""

    def weight(x):
        if x < 1:
            return (12 - 9 * b - 6 * c) * x**3 + (12 * b + 6 * c - 18) * x**2 + 6 - 2 * b
        return (x < 2) * (-(b + 6 * c) * x**3 + (6 * b + 30 * c) * x**2 - (12 * b + 48 * c) * x + 8 * b + 24 * c)

    return weight


DEFINITIONS = {
    "box": lambda x: x < 0.5,
    "triangle": lambda x: max(1 - x, 0),
    "gaussian": lambda x: (x < 1.5) * math.exp(-(x**2) / (2 * 0.5**2)),
    **{f"lanczos{radius}": lanczos(radius) for radius in (1, 3, 5)},
    "keyscubic": bicubic(0, 0.5),
    "mitchellcubic": bicubic(1 / 3, 1 / 3),
}


def dense_weights(weight, length, count, scale, shift, antialias):
    rows = np.zeros((count, length))
    for k in range(count):
        if 0 <= (centre := (k + 0.5 - shift) / scale) <= length:
            rows[k] = [weight(abs(j + 0.5 - centre) * (min(scale, 1) if antialias else 1)) for j in range(length)]
            rows[k] /= rows[k].sum()
    return rows


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("antialias", [True, False])
def test_against_dense_weights(kernel, antialias):
    image, shape, scale, shift = sample(2, 40, 11, 3), (19, 24), (0.413, 1.71), (1.36, -2.23)
    sides = zip(image.shape[1:3], shape, scale, shift, strict=True)
    rows, columns = (dense_weights(DEFINITIONS[kernel], *side, antialias) for side in sides)
    expected = np.einsum("ih,jw,bhwc->bijc", rows, columns, image)
    assert_same(scale_and_translate(image, shape, scale, shift, kernel, antialias), expected)


def test_a_box_splits_ties_and_an_infinite_pixel_stays_local():
    image = np.array([[0, 2, 4, np.inf]])
    moved = scale_and_translate(image, (1, 3), (1, 1), (0, -0.5), "box")
    assert moved.tolist() == [[1, 3, np.inf]]


def test_one_kernel_serves_every_scale():
    def f(p, image):
        return np.sum(np.sin(scale_and_translate(image, (12, 10), p[:2], p[2:])))

    check_gradient(f, np.array([0.31, 1.4, 0.2, -1.1]), sample(33, 9, 2), compiled=True)
    image, jitted = sample(33, 9, 2), jitgrad.value_and_grad(f)
    for scale in (1e-3, 0.3, 1, 7):
        assert_same(jitted(p := np.array([scale, scale, 0.5, 0.5]), image)[0], f(p, image), scale=1)
    assert jitted.cache_info().traces == 1
    with pytest.raises(ValueError, match="positive"):
        jitted(np.array([1.0, 0, 0, 0]), image)


@pytest.mark.parametrize("kernel", ["gaussian", "mitchellcubic"])
def test_curvature_where_pixels_line_up(kernel):
    def f(shift, image):
        return np.sum(scale_and_translate(image, (1, 5), (0.8, 1), (0.1 + shift, 0.2), kernel) ** 2)

    image, step = sample(5, 5), 1e-4
    expected = (f(step, image) - 2 * f(0.0, image) + f(-step, image)) / step**2
    curvature = interpreted(jitgrad.grad(jitgrad.grad(f)), 0.0, image, lowers=False)
    assert curvature == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "wrong",
    [
        {"image": np.ones(3)},
        {"shape": (2, 2, 2)},
        {"shape": (0, 2)},
        {"scale": (1, -1)},
        {"scale": (1, 1, 1)},
        {"translation": (0, np.nan)},
        {"kernel_type": "bilinear"},
    ],
    ids=str,
)
def test_bad_arguments(wrong):
    right = {"image": np.ones((3, 3, 1)), "shape": (2, 2), "scale": (1, 1), "translation": (0, 0)}
    with pytest.raises(ValueError):
        scale_and_translate(**right | wrong)


def test_an_unused_output_of_identity_costs_nothing():
    def f(x, y):
        return jitgrad.identity(x * x, np.exp(y))[0].sum()

    x = sample(20)
    assert jitgrad.identity(x) is x
    assert "exp" not in jitgrad.grad(f, (0, 1)).lower(x, x + 1).source
