"""`numpy.fft` and `scipy.fft`: values against the libraries, and gradients against differences."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.fft
from checks import assert_same, check_gradient, check_value, sample

import jitgrad
from jitgrad.backends.cpu import foreign

NAMES = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
NORMS = [None, "backward", "ortho", "forward"]
EVERY_FORM = [
    pytest.param(module, name, form, id=f"{module.__name__}.{name}{form}")
    for module in (np.fft, scipy.fft)
    for name in NAMES
    for form in ("", "2", "n")
    if hasattr(module, name + form)
]
OPTIONS = {
    "": [{}, {"n": 3, "axis": 0}, {"n": 8, "axis": -2}, {"n": 7}, {"n": 1}],
    "2": [{}, {"s": (3, 8)}, {"axes": (2, 0)}, {"s": (-1, -1), "axes": (0, 1)}],
    "n": [{}, {"axes": [1]}, {"s": (5, 2, 7), "axes": (1, 2, 0)}],
}


def operand(name, x):
    return x if name in ("rfft", "ihfft") else x + 1j * x[::-1] ** 2


def weighted(y):
    """A real number in which every real and imaginary part has a weight of its own."""
    weights = np.arange(y.size).reshape(y.shape)
    return np.sum(np.sin(weights) * y.real + np.cos(weights) * y.imag)


@pytest.mark.parametrize(("module", "name", "form"), EVERY_FORM)
def test_values_and_gradients(module, name, form):
    transform = getattr(module, name + form)

    def results(x):
        return [transform(operand(name, x), norm=NORMS[k % 4], **options) for k, options in enumerate(OPTIONS[form])]

    check_value(results, sample(2, 4, 5))
    check_gradient(lambda x: sum(weighted(y) for y in results(x)), sample(2, 4, 5))


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f4", "f8", "c8", "c16"])
def test_dtypes(dtype):
    def f(x):
        return [(m.fft(x), m.irfft(x, norm="ortho"), m.rfft(x.real), m.fftshift(x)) for m in (np.fft, scipy.fft)]

    check_value(f, (5 * sample(6)).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_compilation_serves_every_length(dtype):
    def f(x):
        return [getattr(np.fft, name)(operand(name, x)) for name in NAMES], np.fft.irfft(np.fft.rfft(x), len(x))

    compiled = jitgrad.jit(f)
    for n in (20, 21, 64, 97, 1000, 10_007):
        x = sample(n).astype(dtype)
        assert_same(compiled(x), f(x))
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("shape", [(301, 203), (20, 4000), (4000, 20), (21, 60, 70), (2, 90, 200), (1, 300, 1, 100)])
def test_large_arrays_are_shared_between_threads(shape):
    def f(x):
        return np.fft.fftn(x), np.fft.irfft2(np.fft.rfft2(x) ** 2, x.shape[-2:]), scipy.fft.dct(x, axis=0)

    check_value(f, sample(*shape), compiled=True)


def test_operands_in_use_are_not_transformed_in_place():
    def f(x):
        y = scipy.fft.dct(x)
        return scipy.fft.dst(y) * y + x

    check_value(f, sample(30), compiled=True)


def test_no_lanes():
    check_value(lambda x: (np.fft.fft(x), np.fft.rfft(x), np.fft.irfft(x)), np.zeros((0, 4)), compiled=True)


def test_lengths_from_data():
    def f(x):
        return np.fft.rfft(x[x > 0]), np.fft.ifft(x, np.sum(x > 0)), np.fft.irfft(x[x > 0], len(x))

    check_value(f, sample(30), compiled=True)


def test_gradient_through_a_loop_of_transforms():
    def heat(u, steps):
        decay = np.exp(-0.1 * np.fft.rfftfreq(len(u), 0.1) ** 2)
        for _ in range(steps):
            u = np.fft.irfft(decay * np.fft.rfft(u - 0.1 * u**3), len(u))
        return weighted(u)

    for n in (20, 21):
        check_gradient(heat, sample(n), 30, compiled=True)


@pytest.mark.parametrize("name", ["dct", "idct", "dst", "idst"])
@pytest.mark.parametrize("variant", [1, 2, 3, 4])
def test_cosine_and_sine_transforms(name, variant):
    along, over = getattr(scipy.fft, name), getattr(scipy.fft, f"{name}n")

    def results(x):
        plain = [along(x, variant, norm=norm) for norm in NORMS]
        mixed = [along(x, variant, 7, 0, "ortho", orthogonalize=False), along(x, variant, n=2, orthogonalize=True)]
        return [*plain, *mixed, over(x, variant), over(x, type=variant, s=[6], norm="ortho")]

    check_value(results, sample(3, 4))
    check_gradient(lambda x: sum(weighted(y) for y in results(x)), sample(3, 4))


@pytest.mark.parametrize("module", [np.fft, scipy.fft])
@pytest.mark.parametrize("shape", [(1, 2), (4, 5), (21, 20)])
def test_shifts_and_frequencies(module, shape):
    def results(x):
        shifted = [shift(x, axes) for shift in (module.fftshift, module.ifftshift) for axes in (None, 0, (-1,))]
        return [*shifted, module.fftfreq(len(x)), module.fftfreq(x.shape[1], x[0, 0]), module.rfftfreq(len(x), d=0.3)]

    check_value(results, sample(*shape))
    check_gradient(lambda x: sum(weighted(y) for y in results(x)), sample(*shape))


def test_other_options():
    def f(x, out):
        repeated = np.fft.fftn(x, axes=(0, 0))
        padded = scipy.fft.rfft(x, scipy.fft.next_fast_len(len(x) + 7), overwrite_x=False, workers=-1)
        return repeated, padded, np.fft.irfft(x, out=out), scipy.fft.fft2(x[:, None] * x, (3,), (0,))

    check_value(f, sample(6), np.zeros(10))


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: np.fft.fft(x, 0), ValueError),
        (lambda x: np.fft.fft(x, -1), ValueError),
        (lambda x: np.fft.fft(x[x > 9]), ValueError),
        (lambda x: np.fft.irfft(x[:1]), ValueError),
        (lambda x: np.fft.fft(x, norm="unitary"), ValueError),
        (lambda x: np.fft.fft2(x), IndexError),
        (lambda x: np.fft.fftn(x, (3, 4), (0,)), ValueError),
        (lambda x: np.fft.irfft(x, out=np.zeros((2, 10))), ValueError),
        (lambda x: np.fft.rfft(1j * x), TypeError),
        (lambda x: np.fft.fftfreq(4.0), ValueError),
        (lambda x: scipy.fft.fftn(x, axes=(0, 0)), ValueError),
        (lambda x: scipy.fft.dct(x, 5), ValueError),
    ],
)
def test_errors_are_the_libraries(f, error):
    for version in (f, jitgrad.jit(f)):
        with pytest.raises(error):
            version(sample(6))


@pytest.mark.parametrize("f", [lambda x: scipy.fft.fft(x, plan=object()), lambda x: scipy.fft.dct(1j * x)])
def test_refused_options(f):
    with pytest.raises(jitgrad.TraceError):
        jitgrad.jit(f)(sample(6))


def test_another_version_of_the_library_is_refused(monkeypatch):
    monkeypatch.setattr(foreign, "ROCKET_FFT_ABI", -1)
    with pytest.raises(jitgrad.JitgradError, match="pip install"):
        foreign.fourier_transform.__wrapped__()


def test_threads_of_the_caller_do_not_disturb_each_other():
    transform, images = jitgrad.jit(np.fft.rfft2), [sample(200 + k, 190, seed=k) for k in range(4)] * 10
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(transform, images)), [np.fft.rfft2(image) for image in images])
