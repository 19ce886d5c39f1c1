"""check_grads passes right derivatives, and finds small mistakes in wrong ones."""

import dataclasses
import math
import os

import numpy as np
import pytest
from checks import sample
from test_workloads import WORKLOADS, load

import jitgrad
from jitgrad import check_grads


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    b: float


def network(layer, options, picks, count):
    picks += 1
    hidden = layer.w[picks] * options["scale"]
    for _ in range(count):
        hidden = np.tanh(hidden + layer.b)
    layer.w[0] = 0
    return {"hidden": hidden, "best": hidden.argmax(), "total": (hidden.sum() if options["mode"] == "sum" else 0.0,)}


def test_containers_integers_and_writes():
    layer, picks = Layer(sample(4, 3), 0.3), np.array([0, 2, 2])
    check_grads(network, (layer, {"scale": np.array(2.0), "mode": "sum"}, picks, 3), order=2)
    np.testing.assert_equal((layer.w, picks), (sample(4, 3), [0, 2, 2]))


def skewed_sine(factors, kind="jvp"):
    """sin, with a rule that is `factors` times the right one."""
    if kind == "jvp":
        f = jitgrad.custom_jvp(lambda x: np.sin(x))
        f.defjvps(lambda tangent, out, x: tangent * np.cos(x) * factors)
    else:
        f = jitgrad.custom_vjp(lambda x: np.sin(x))
        f.defvjp(lambda x: (np.sin(x), x), lambda x, cotangent: (cotangent * np.conj(np.cos(x)) * factors,))
    return f


@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128, np.complex64])
@pytest.mark.parametrize("summed", [False, True])
def test_one_percent_in_one_element_is_found(summed, dtype, mode):
    x = sample(20, 30) + (1j * sample(20, 30, seed=1) if np.dtype(dtype).kind == "c" else 0)
    factors = np.ones(x.shape, np.finfo(dtype).dtype)
    sine = skewed_sine(factors, {"fwd": "jvp", "rev": "vjp"}[mode])

    def f(scale, p):
        return scale * (sine(p["x"]).sum() if summed else sine(p["x"]))

    check_grads(f, (2.0, {"x": x.astype(dtype)}), modes=[mode])
    factors[7, 11] = 1.01
    with pytest.raises(AssertionError, match=rf"\({mode}\), order 1: the worst element is args\[1\]\['x'\]\[7, 11\]"):
        check_grads(f, (2.0, {"x": x.astype(dtype)}), modes=[mode])


def test_the_message_has_both_slopes_and_the_options_are_used():
    f = skewed_sine(1.01)
    for mode in ("fwd", "rev"):
        with pytest.raises(AssertionError, match=r"slope of result in it is 1.01, but central differences give 1\b"):
            check_grads(f, (0.0,), modes=[mode])
    check_grads(f, (0.0,), rtol=0.02)
    check_grads(f, (0.0,), atol=0.02)
    with pytest.raises(AssertionError):
        check_grads(f, (0.0,), eps=1e-4)
    check_grads(skewed_sine(1.0), (0.5,), eps=1e-4)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (np.log, np.array([1e-9, 3e-9])),
        (np.log, np.array([1e-8, 1.0, 1e8])),
        (lambda x: np.sin(1 + x), 1e-13),
        (np.sin, 1e6),
        (lambda x: 1e9 + x * x, 0.5),
        (lambda x: x**3, np.zeros(3)),
        (lambda x: np.maximum(x - 1, 0), np.array([1 - 1e-7, 1 + 1e-7])),
        (lambda x: math.sqrt(x - 1), 1 + 1e-6),
        (lambda x: np.exp(x.astype(np.float32)), sample(5)),
        (lambda x: np.tanh(x * 9).cumsum(), sample(200).astype(np.float32)),
    ],
)
def test_steps_suit_the_scale(f, x):
    check_grads(f, (x,))
    if np.any(x):
        wrong = jitgrad.custom_jvp(lambda x: x * 1)
        wrong.defjvps(lambda tangent, out, x: 1.01 * tangent)
        with pytest.raises(AssertionError):
            check_grads(lambda x: f(wrong(x)), (x,))


def test_a_mistake_in_the_second_derivative_alone():
    f = jitgrad.custom_jvp(lambda x: -np.cos(x))
    sine = skewed_sine(np.array([1, 1.01, 1]))
    f.defjvps(lambda tangent, out, x: tangent * sine(x))
    check_grads(f, (sample(3),))
    with pytest.raises(
        AssertionError, match=r"forward over forward mode .* order 2: the worst element is args\[0\]\[1\]"
    ):
        check_grads(f, (sample(3),), order=2)


def test_higher_orders():
    check_grads(lambda x: np.sin(x[0] * x).sum(), (sample(3),), order=3)
    check_grads(lambda z: abs(z) * np.exp(z), (sample(3) + 1j,), order=2)
    check_grads(lambda x: np.tanh(x) @ x, (sample(3).astype(np.float32),), order=2)


def test_a_conjugate_left_out_is_found():
    f = jitgrad.custom_vjp(lambda z: z * z)
    f.defvjp(lambda z: (z * z, z), lambda z, cotangent: (2 * z * cotangent,))
    with pytest.raises(AssertionError, match="reverse mode"):
        check_grads(f, (1 + 2j,), modes=["rev"])


def test_a_mode_without_a_rule_is_skipped_but_not_both():
    def with_slope(slope):
        f = jitgrad.custom_vjp(lambda x: 2 * x)
        f.defvjp(lambda x: (2 * x, None), lambda _, ct: (jitgrad.callback(lambda ct: slope * ct, ct, ct),))
        return f

    check_grads(with_slope(2), (sample(3),))
    with pytest.raises(AssertionError, match="reverse mode"):
        check_grads(with_slope(3), (sample(3),))
    with pytest.raises(jitgrad.TraceError, match="no forward rule"):
        check_grads(with_slope(2), (sample(3),), modes=["fwd"])
    with pytest.raises(jitgrad.TraceError, match="no derivative"):
        check_grads(lambda x: jitgrad.callback(np.sin, x, x), (sample(3),))


def test_a_generator_is_held_fixed():
    check_grads(lambda x, rng: rng.normal(x, x[0] ** 2) ** 2, (sample(3), np.random.default_rng(0)))


def test_bad_calls():
    with pytest.raises(TypeError, match="as a tuple"):
        check_grads(np.sin, sample(3))
    with pytest.raises(TypeError, match="nothing to check"):
        check_grads(np.sin, (3,))
    with pytest.raises(ValueError, match="modes"):
        check_grads(np.sin, (3.0,), modes=["forward"])


@pytest.mark.parametrize(
    "path", WORKLOADS[:: 1 if os.environ.get("JITGRAD_COMPILE_ALL_CASES") else 4], ids=lambda path: path.stem
)
def test_workloads(path):
    workload = load(path)
    params, *data = workload.inputs("small")
    check_grads(lambda params: workload.loss(params, *data), (params,))
