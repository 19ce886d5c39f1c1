"""Finding NaNs, running without compiling, Ctrl-C, and the warning about tracing again."""

import math
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import Cases, assert_same, sample
from test_cache import output_of

import jitgrad


def nan_report(call, *args):
    with jitgrad.debug_nans(), pytest.raises(FloatingPointError) as caught:
        call(*args)
    return str(caught.value)


def energy(x):
    safe = np.where(x > 0, np.log(x), 0)
    level = 0.0
    for value in x:
        level += math.sqrt(value + 2)
    return np.sum(np.exp(safe)) + np.sqrt(np.float32(level)) + np.sqrt(x[0] + abs(x[0]) ** 3) ** 2


def test_a_nan_is_traced_to_its_line_and_pass():
    both = jitgrad.value_and_grad(energy)
    both(np.ones(3))
    report = nan_report(both, np.array([1.0, -1, -3]))
    assert "forward pass makes a NaN, in `sqrt`" in report and "math.sqrt(value + 2)" in report
    report = nan_report(both, np.array([0.0, -1, 1]))
    assert "backward pass" in report and "np.sqrt(x[0] + abs" in report
    assert "tangent pass" in nan_report(jitgrad.jvp, lambda x: np.sqrt(x**3), (0.0,), (1.0,))
    assert "the input `x`" in nan_report(both, np.array([1, np.nan, 1]))
    assert "`log`" in nan_report(jitgrad.jit(lambda x: np.exp(1j * np.log(x)).sum()), -np.ones(30, np.float32))
    assert np.isnan(both(np.array([1.0, -1, -3]))[0])


def test_a_discarded_nan_is_no_error_and_results_are_as_usual():
    def update(x, data):
        x[1:] += np.where(np.isnan(data), 0, data)
        return {"x": x * 1, "total": energy(x), "count": len(x) + int(x[0])}

    ours, theirs, data = sample(12), sample(12), np.r_[np.nan, 0.5 * sample(10)]
    with jitgrad.debug_nans(), np.errstate(invalid="ignore"):
        jitted = jitgrad.jit(update)
        assert_same((jitted(ours, data), ours), (update(theirs, data), theirs))
        assert_same(jitted(ours[:5], data[:4]), update(theirs[:5], data[:4]))
        with pytest.raises(ValueError):
            jitted(ours, data[:9])
    assert jitted.cache_info().compiles == 0


def test_looking_for_nans_leaves_other_threads_alone():
    root = jitgrad.jit(np.sqrt)
    with jitgrad.debug_nans(), ThreadPoolExecutor(1) as pool:
        assert np.isnan(pool.submit(root, -1.0).result())


def test_without_jit_nothing_is_compiled():
    script = """
def f(x):
    try:
        return np.sum(x**3)
    finally:
        print("plain Python")
sparse = jitgrad.jacobian(lambda x: x[1:] * x[:-1], sparse=True)(np.arange(3.0))
print(jitgrad.jit(f)(np.ones(2)), jitgrad.hessian(lambda x: x**3)(2.0), sparse.sum(), "numba" in sys.modules)
"""
    assert output_of(script, JITGRAD_DISABLE_JIT="1") == "plain Python\n2.0 12.0 4.0 False"


endless = Cases()


@endless
def scalar_loop(x, count):
    level = x[0]
    for _ in range(count):
        level = np.cos(level)
    return level


@endless
def small_state(x, count):
    state = x[:6].copy()
    for _ in range(count):
        state += 0.1 * np.cos(state[::-1])
    return state


@endless
def time_loop(x, count):
    step = 0
    while step < count:
        x, step = np.cos(x), step + 1
    return x.sum()


@endless
def products(x, count):
    a = x[:90_000].reshape(300, 300) / 300
    for _ in range(count):
        a = a @ a
    return a.sum()


@endless
def only_the_last_thread(x, count):
    total = 0.0
    for i in range(len(x)):
        level = x[i]
        for _ in range(count if i == len(x) - 1 else 1):
            level = np.cos(level)
        total += level
    return total


@endless.each
def test_ctrl_c_stops_a_kernel_and_leaves_it_usable(f):
    jitted, x = jitgrad.jit(f), sample(3_000_000)
    jitted(x, 10)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            jitted(x, 10**15)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert_same(jitted(x[:90_000], 10), f(x[:90_000], 10))
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize(
    ("f", "arguments", "cause"),
    [
        (
            lambda x, options: x * len(options["mode"]),
            lambda k: (1.0, {"mode": "a" * k}),
            "`options['mode']` has changed",
        ),
        (lambda x: x.sum(), lambda k: (np.ones((1,) * k),), "the dtype, shape or layout of `x` has changed"),
        (lambda x: x * np.hanning(len(x)), lambda k: (np.ones(40 + k),), "`x.shape[0] == 54` no longer holds"),
    ],
)
def test_tracing_again_and_again_warns_once_with_the_cause(f, arguments, cause):
    jitted = jitgrad.jit(f)
    with warnings.catch_warnings(record=True, action="always") as caught, jitgrad.debug_nans():
        for k in range(20):
            jitted(*arguments(k))
    assert [(cause in str(warning.message), warning.filename) for warning in caught] == [(True, __file__)]
