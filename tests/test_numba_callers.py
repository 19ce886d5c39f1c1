"""Transformed functions, called from a user's own `@njit` code."""

import os
import subprocess
import sys
import types
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import psutil
import pytest
import scipy.optimize
from checks import assert_same, sample

import jitgrad


def rosenbrock(x, scale=100.0):
    return np.sum(scale * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


both = jitgrad.value_and_grad(rosenbrock)


@numba.njit(nogil=True)
def descend(x, steps):
    value = 0.0
    for _ in range(steps):
        value, gradient = both(x)
        x = x - 1e-4 * gradient
    return value, x


@numba.njit
def apply(function, *args):
    return function(*args)


def plainly_descended(x, steps):
    for _ in range(steps):
        value, x = scipy.optimize.rosen(x), x - 1e-4 * scipy.optimize.rosen_der(x)
    return np.float64(value), x


def test_one_caller_serves_every_length():
    for length in (3, 12, 50, 3, 2):
        assert_same(descend(sample(length), 20), plainly_descended(sample(length), 20))


def test_no_python_runs_between_the_calls():
    sine = jitgrad.jit(np.sin)
    descend_twice = numba.njit(lambda x, steps: [descend(x, 1)[1] + sine(x) for _ in range(steps)][-1])

    def python_calls(x, steps):
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
        try:
            descend_twice(x, steps)
        finally:
            sys.setprofile(None)
        return calls

    descend_twice(x := sample(12), 1)
    assert python_calls(x, 1000) == python_calls(x, 1)  # Each site checks its guards once.


def test_threads_and_prange():
    @numba.njit(parallel=True)
    def rows(points):
        found = np.empty_like(points)
        for k in numba.prange(len(points)):
            found[k] = both(points[k])[1]
        return found

    points = sample(2000, 11)
    assert_same(rows(points), scipy.optimize.rosen_der(points.T).T)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(descend, points[:8], [300] * 8))
    assert_same(found, [plainly_descended(x, 300) for x in points[:8]])


def test_keywords_strides_and_constants_that_change():
    gradient = jitgrad.grad(lambda x, power, flip, scale=2.0: scale * np.sum((-x if flip else x) ** power))

    @numba.njit
    def call(x, power, flip):
        return gradient(x[:, ::2].T, scale=3.0, flip=flip, power=power)

    x = sample(5, 6)
    for power, flip in [(3, False), (3, True), (2, True), (3, False)]:
        assert_same(call(x, power, flip), 3 * power * (-1) ** (flip * power) * x[:, ::2].T ** (power - 1))


def test_the_differentiated_argument_as_a_keyword():
    gradient = jitgrad.grad(lambda x, y: x * y**2, argnums=1)
    assert numba.njit(lambda: gradient(2.0, y=3.0))() == 12.0


Model = namedtuple("Model", "weights bias unused")


def test_tuples_and_dtypes():
    def loss(model, z):
        return np.sum(model.weights**2) * model.bias + abs(z) ** 2

    model = Model(sample(9).astype(np.float32), np.float32(0.5), None)
    found, d_z = apply(jitgrad.grad(loss, argnums=(0, 1)), model, 1 + 2j)
    assert type(found) is Model and found.unused is None and d_z == pytest.approx(2 + 4j)
    assert_same(found.weights, model.weights)
    assert found.bias == pytest.approx(np.sum(model.weights**2), rel=1e-6)


def test_other_transformations():
    def marching(u, kappa):
        for _ in range(len(u)):
            u = kappa * np.roll(u, 1)
        return u[u > 0], np.fft.fft(u), np.any(u > 0), len(u)

    x = sample(10)
    assert_same(apply(jitgrad.jit(marching), x, x + 2), marching(x, x + 2))
    assert_same(apply(jitgrad.hessian(rosenbrock), x), scipy.optimize.rosen_hess(x))
    assert_same(apply(jitgrad.hvp(rosenbrock), x, x + 1), scipy.optimize.rosen_hess_prod(x, x + 1))
    assert_same(apply(jitgrad.grad(lambda x: (x @ x, x + 1), has_aux=True), x), (2 * x, x + 1))


def test_rebound_state_is_seen_for_every_shape():
    data, scale, settings = np.ones(12), 2.0, {"transform": np.sin}
    gradient = jitgrad.grad(lambda x: scale * settings["transform"](x @ data[: len(x)]))
    helper = numba.njit(lambda x: gradient(x))
    caller = numba.njit(lambda x: helper(x) + gradient(x))

    def assert_current():
        for x in (sample(12), sample(3)):
            assert_same(caller(x), 2 * gradient(x))

    assert_current()
    data[:], scale = 5.0, 3.0
    assert_current()
    data = sample(20)
    assert_current()
    settings["transform"] = np.tanh
    assert_current()


def test_state_that_another_thread_rebinds_between_its_calls_is_seen():
    model = types.SimpleNamespace(scale=0.0)
    gradient = jitgrad.grad(lambda x: model.scale * x**2)
    caller = numba.njit(nogil=True)(lambda x: gradient(x))

    def call_with(scale):
        model.scale = scale
        return caller(0.5)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: [call_with(float(k)) for k in range(200)]).result() == list(range(200))


def test_a_strided_global_that_the_caller_writes_to_is_current():
    table = np.zeros((12, 2))
    column = table[:, 0]
    total = jitgrad.jit(lambda: column.sum())

    @numba.njit
    def fill_and_sum(table):
        before = total()
        table[:] = 1.0
        return before, total()

    assert fill_and_sum(table) == (0.0, 12.0)


def test_a_rebound_array_is_freed():
    data = np.ones(12)
    compiled = jitgrad.jit(lambda: data.sum())
    caller = numba.njit(lambda: compiled())
    references = []
    for value in range(4):
        references.append(weakref.ref(data := np.full(12, float(value))))
        assert caller() == 12 * value
    assert [reference() is None for reference in references[1:]] == [True, True, False]


PARALLEL_CALLERS = """
import numba, numpy as np, jitgrad

@jitgrad.jit
def double(value):
    if value < 0:
        raise ValueError("negative")
    return 2 * value

helper = numba.njit(lambda value: double(value))

@numba.njit(parallel=True)
def sum_doubled(x):
    total = 0.0
    for index in numba.prange(len(x)):
        total += helper(x[index])
    print("finished")
    return total

doubled = numba.vectorize(["f8(f8)"], target="parallel")(lambda value: double(value))
for caller in (sum_doubled, doubled):
    for bad_index in (0, 90, -1):
        try:
            print(np.sum(caller(np.where(np.arange(100) == bad_index, -1.0, 1.0))))
        except ValueError as error:
            print(str(error).split()[0])
"""


@pytest.mark.parametrize("layer", ["workqueue", "default"])
def test_an_error_on_a_worker_thread_is_raised(layer, tmp_path):
    (script := tmp_path / "parallel.py").write_text(PARALLEL_CALLERS)
    environment = os.environ | {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == "negative negative finished 200.0 negative negative 200.0".split(), done.stderr


def test_results_that_overlap_are_rejected():
    split = jitgrad.jit(lambda x: ((y := 2 * x)[:4], y[4:], y[:0:-1].copy()))
    assert_same(numba.njit(lambda x: split(x))(sample(12)), split(sample(12)))
    overlap = jitgrad.jit(lambda x: ((y := 2 * x), y[4:]))
    with pytest.raises(jitgrad.TraceError, match="share memory"):
        numba.njit(lambda x: overlap(x))(sample(12))


def test_writes_reach_the_caller_unless_arrays_overlap():
    @jitgrad.jit
    def shift(target, source):
        for k in range(len(target)):
            target[k] += source[k]

    x = np.arange(30.0)
    apply(shift, x[:10], x[10:20])
    assert_same(x[:10], 2 * np.arange(10.0) + 10)
    with pytest.raises(jitgrad.TraceError, match="shares memory"):
        apply(shift, x[1:11], x[:10])
    with pytest.raises(jitgrad.TraceError, match="not C-contiguous"):
        apply(shift, x[:20:2], x[20:])
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        apply(shift, x[:10], x[10:20])


def test_errors_name_the_line_and_leak_nothing():
    gradient = jitgrad.grad(lambda x, places: np.sum(x[places] ** 2))
    x, places = sample(10**6), np.arange(10)
    with pytest.raises(IndexError, match=r"out of bounds(.|\n)*x\[places\]"):
        apply(gradient, x, places + len(x))
    before = psutil.Process().memory_info().vms
    for _ in range(40):
        with pytest.raises(IndexError):
            apply(gradient, x, places + len(x))
        assert_same(apply(gradient, x, places)[:11], np.r_[2 * x[:10], 0])
    assert psutil.Process().memory_info().vms - before < 10 * x.nbytes


def test_a_tape_that_does_not_fit_is_recomputed():
    def f(u, steps):
        for _ in range(steps):
            u = u / (1 + u)
        return u.sum()

    gradient = jitgrad.grad(f, memory_limit=40_000)
    assert_same(apply(gradient, np.full(100, 0.01), 200), np.full(100, 1 / 9))


def test_effects_happen_in_each_call(capsys):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)

    @jitgrad.grad
    def noisy(x):
        print("called")
        return x * rng.standard_normal()

    assert [apply(noisy, 1.0) for _ in range(3)] == twin.standard_normal(3).tolist()
    assert capsys.readouterr().out == "called\n" * 3


@pytest.mark.parametrize(
    ("function", "argument", "error", "cause"),
    [
        (jitgrad.grad(np.sin), 3, numba.TypingError, "with respect to a value of type int64"),
        (jitgrad.grad(np.sin), "text", numba.TypingError, "an argument is a unicode_type"),
        (jitgrad.jit(lambda x: {"x": x}), 1.0, numba.TypingError, "cannot be given a dict"),
        (jitgrad.jit(lambda x: x[1:]), np.ones(9), jitgrad.TraceError, "a view of an argument"),
        (jitgrad.grad(sum), (1.0,) * 40, jitgrad.TraceError, "more than 32 numbers"),
        (jitgrad.grad(np.sin, device="cuda"), 1.0, jitgrad.TraceError, "cannot run on a GPU"),
        (jitgrad.grad(lambda x: x * np.random.default_rng(0).random()), 1.0, jitgrad.TraceError, "random generator"),
    ],
)
def test_refusals(function, argument, error, cause):
    with pytest.raises(error, match=cause):
        apply(function, argument)


def test_a_caller_is_never_cached_on_disk():
    with pytest.warns(numba.NumbaWarning, match="Cannot cache"):
        numba.njit(descend.py_func, cache=True)(sample(12), 1)
