"""The CUDA back end against plain NumPy and the interpreter.

Kernels run in Numba's simulator, or on a GPU if JITGRAD_TEST_GPU is set. The simulator accepts code that does not
compile, so kernels are also compiled to machine code.
"""

import copy
import math
import os
import re
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.special
from checks import Cases, assert_same, defined, differences, interpreted, leaves, sample
from random_programs import arguments_for, source_for
from test_random_programs import PLAIN_ERRORS, SEEDS
from test_workloads import WORKLOADS, load

import jitgrad
from jitgrad.backends.cuda.scalars import FROM_LIBDEVICE
from jitgrad.ir.values import REGISTRY
from jitgrad.optimize.cuda import launches, nests, threads
from jitgrad.runtime import devices
from jitgrad.runtime.launching import Workspace
from jitgrad.tracing import capture, device_arrays

pytest.importorskip("numba_cuda")
ON_GPU = bool(os.environ.get("JITGRAD_TEST_GPU"))
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
jit, value_and_grad = (partial(f, device="cuda") for f in (jitgrad.jit, jitgrad.value_and_grad))


@pytest.fixture(autouse=True)
def simulator(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(devices, "is_simulated", lambda: True)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # The simulator waits for its threads by spinning.
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def wide(monkeypatch):
    """Treat small arrays as large ones are treated."""
    monkeypatch.setattr(capture, "SMALL_EXTENT", 1)
    monkeypatch.setattr(launches, "MANY_THREADS", 4)
    monkeypatch.setattr(threads, "LEAST_RUN", 2)


def assert_compiles(transformed, *args):
    from jitgrad.backends.cuda import build

    for ptx in build.ptx_by_kernel(transformed.lower(*args).generated, (9, 0)).values():
        symbol, code = build.assemble(ptx, (9, 0))
        assert code.startswith(b"\x7fELF") and symbol.encode() in code


def check_value(f, *args):
    theirs, ours, compiled = copy.deepcopy(args), copy.deepcopy(args), jit(f)
    with np.errstate(all="ignore"):
        assert_same((compiled(*ours), ours), (f(*theirs), theirs))
    return compiled


def launched(transformed, *args):
    return transformed.lower(*args).source.count("call.launch")


@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_workload(path):
    workload = load(path)
    args, both = workload.inputs("small"), value_and_grad(workload.loss)
    assert_same(both(*args), interpreted(jitgrad.value_and_grad(workload.loss), *args, lowers=False))


@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_workload_as_if_it_were_large(path, wide):
    workload = load(path)
    assert_same(
        interpreted(value_and_grad(workload.loss), *(args := workload.inputs("small")))[0], workload.loss(*args)
    )


@on_gpu
@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_large_workload(path):
    workload = load(path)
    args, both = workload.inputs("large"), value_and_grad(workload.loss)
    expected = np.concatenate(leaves(jitgrad.value_and_grad(workload.loss)(*args)), None)
    for _ in range(4):  # The later calls replay.
        error = np.linalg.norm(np.concatenate(leaves(both(*args)), None) - expected)
        assert error <= (1e-3 if expected.dtype == np.float32 else 1e-8) * np.linalg.norm(expected)


programs = Cases()


@programs
def stencil_in_time(x):
    u = x.copy()
    for _ in range(len(x) // 3):
        u[1:-1, 1:-1] += 0.1 * np.sin(u[2:, 1:-1] + u[:-2, 1:-1] * u[1:-1, 2:] - u[1:-1, :-2])
    return np.sum(u * x)


@programs
def sums_along_each_axis(x):
    rows = np.exp(x - x.max(axis=1, keepdims=True))
    return np.sum(np.log(rows.sum(axis=1))) + np.sum(x.sum(axis=0) ** 2) + x.min() + np.any(x > 0.9) + np.all(x < 2)


@programs
def paths_with_tapes(x):
    total = 0.0
    for row in x:
        level = 1.0
        for step in row:
            level *= math.exp(0.3 * step * level)
        total += level**2
    return total


@programs
def paths_that_share_parameters(x):
    levels = np.ones(len(x))
    for i in range(len(x)):
        for j in range(x.shape[1]):
            levels[i] = np.tanh(levels[i] * x[0, j] + i / 9)
    return levels @ x[:, -1]


@programs
def tapes_of_unknown_length(x):
    total = 0.0
    for i in range(len(x)):
        level = 2 + x[i, 0]
        while level > 0.01:
            level *= 0.95 - 0.01 * np.sin(level * x[i, 1])
        total += level
    return 100 * total


@programs
def iteration_to_a_tolerance(x):
    y, change = x[0].copy(), 1.0
    while change > 1e-3:
        step = 0.5 * (np.cos(y * x[1]) - y)
        y += step
        change = np.max(abs(step))
        if y[0] > y[1]:
            y[2:] *= 1 - 0.1 * change
    return np.sum(y) + change


@programs
def gathers_and_masks(x):
    picked = x[np.arange(len(x)) * 2 % 5, np.argmax(x, axis=1)]
    return np.sum(np.sin(np.bincount(np.arange(len(x)) % 3, picked))) + np.sum(x[x > 0.2] ** 3)


@programs
def few_long_recurrences_of_vectors(x):
    total = 0.0
    for row in x[: len(x) // 3]:
        state = row.copy()
        for _ in range(len(x)):
            state = np.tanh(state + np.roll(state, 1) * state.mean())
        total += state @ row
    return total


@programs
def products_and_factorisations(x):
    a = x.T @ x + np.eye(x.shape[1])
    low, right = np.linalg.cholesky(a), np.linalg.solve(a + x[: len(a)], x.T)
    values = np.linalg.eigvalsh(a) + np.linalg.svd(x, compute_uv=False) + np.diag(np.linalg.qr(x)[1]) ** 2
    return np.sum(scipy.linalg.solve_triangular(low, right, lower=True) ** 2) + np.sum(np.log(values))


@programs
def transforms_and_sorts(x):
    spectrum = np.fft.rfft2(x) * np.exp(1j * x[0, 0])
    return np.sum(np.sort(np.fft.irfft(spectrum**2), axis=0) * x[:, :1]) + abs(np.fft.fft(spectrum, axis=0)).sum()


@programs
def likelihood(x):
    a, b = np.exp(x[:, 0]), np.exp(3 * x[:, 1])
    return np.sum(scipy.special.gammaln(a) + scipy.special.betaln(a, b) + scipy.special.log_ndtr(9 * x[:, 2]))


@programs.each
def test_program(f, wide):
    x, both = sample(9, 7), value_and_grad(f)
    value, gradient = both(x)
    assert_same(value, np.float64(f(x)))
    np.testing.assert_allclose(gradient, differences(f, x), rtol=1e-5, atol=1e-7 * max(1, abs(value)))
    assert_same(both(x := sample(13, 5, seed=1)), interpreted(jitgrad.value_and_grad(f), x, lowers=False))


@pytest.mark.parametrize("f", programs[:7], ids=lambda f: f.__name__)
def test_kernels_compile(f, wide):
    assert_compiles(value_and_grad(f), sample(9, 7))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed, wide, monkeypatch):
    monkeypatch.setattr(nests, "NARROW", 2 if seed % 2 else 64)
    f, args = defined(source_for(seed))["program"], arguments_for(seed, 5 + seed % 3, 3)
    both = partial(jitgrad.value_and_grad, f, argnums=(0, 1, 2), has_aux=True)
    try:
        expected = interpreted(both(), *args, lowers=False)
    except jitgrad.TraceError:
        pytest.skip("the program is refused")
    except PLAIN_ERRORS:
        with pytest.raises(PLAIN_ERRORS):
            both(device="cuda")(*args)
    else:
        assert_same(both(device="cuda")(*args), expected, scale=100)
        if seed % 9 == 4:
            assert_compiles(both(device="cuda"), *args)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scalar_functions(dtype):
    ops = [REGISTRY[name] for name in FROM_LIBDEVICE]
    calls = [(getattr(np, op.name, None) if op.name not in ("i0", "gamma") else None, op) for op in ops]
    calls = [(f or getattr(scipy.special, op.name.replace("lgamma", "gammaln")), len(op.domain)) for f, op in calls]

    def f(x, y):
        return [function(*(x, y)[:count]) for function, count in calls], x // y, x % y, scipy.special.digamma(9 * x - 5)

    x, y = (0.5 + 0.4 * sample(20, seed=seed).astype(dtype) for seed in (0, 1))
    assert_compiles(check_value(f, x, y), x, y)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64, np.float32])
def test_dtypes(dtype):
    def f(x, places):
        most, totals = np.zeros(40, dtype), np.zeros(40, dtype)
        np.maximum.at(most, places, x[:, 0])
        np.add.at(totals, places, x[:, 1])
        return most, totals, x.max(axis=0), x.min(), x.sum(axis=1), np.where(x > 1, x * x, x) // (places[:, None] % 3)

    args = (9 + 9 * sample(20, 11)).astype(dtype), np.arange(20) % 7
    assert_compiles(check_value(f, *args), *args)


def test_nan_wins_a_maximum():
    x = sample(20, 40)
    x[3, 5] = np.nan
    check_value(lambda x: (x.max(), x.min(axis=0), x.max(axis=1)), x)


def test_the_threads_of_a_block_share_memory_although_they_ask_for_it_at_once(wide, monkeypatch):
    def slowly(allocate, *args, **options):
        time.sleep(0.02)
        return allocate(*args, **options)

    compiled, x = jit(np.sum), sample(20)
    compiled(x)
    for name in ("empty", "full"):
        monkeypatch.setattr(np, name, partial(slowly, getattr(np, name)))
    assert_same(compiled(x + 1), np.sum(x + 1))


def test_a_stencil_needs_one_launch_and_no_atomics():
    gradient = jitgrad.grad(lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2), device="cuda")
    assert launched(gradient, sample(50)) == 1 and "atomic" not in gradient.lower(sample(50)).source


def test_paths_and_their_gradients_share_a_kernel():
    assert launched(jitgrad.grad(paths_with_tapes, device="cuda"), sample(50, 40)) == 1


def test_a_time_loop_does_not_wait_for_its_scalars():
    def power_iteration(a, steps):
        v, growth = np.ones(len(a)), 0.0
        for _ in range(steps):
            v = a @ v
            growth += np.log(size := np.linalg.norm(v))
            v /= size
        return growth

    assert "fetch" not in check_value(power_iteration, sample(12, 12), 9).lower(sample(12, 12), 9).source


def test_arguments_and_results_of_every_kind():
    def f(x, z, scale, count, cell, empty):
        x[::2] *= scale
        z += 1j
        cell += count
        return {"sum": x.sum() * z.sum(), "z": z.conj(), "same": scale, "count": count + 1, "empty": empty.sum(axis=0)}

    check_value(f, sample(12, 3).T, sample(20).view(complex), 2.5, 30, np.array(1.5), np.ones((0, 12)))
    check_value(lambda x, z: x[::-1] * z, sample(40).astype(">f4")[::2], 1 + 2j)


def test_repeated_calls_are_replayed_with_new_values(monkeypatch):
    graphs, make = [], devices.device().graph
    monkeypatch.setattr(devices.device(), "graph", lambda steps: graphs.append(len(steps)) or make(steps))

    def f(x, a, scale):
        for _ in range(len(x) // 4):
            x = np.tanh(x @ a) * scale
        return x

    compiled, kept = jit(f), []
    for seed in range(12):
        args = sample(12, 10, seed=seed), sample(10, 10, seed=seed), 1.0 + (seed == 10)
        kept.append((compiled(*args), f(*args)))
    assert_same(*zip(*kept, strict=True))
    assert graphs and compiled.cache_info().traces == 1


def test_errors_name_the_line_and_leave_the_function_usable():
    def f(x, places):
        total = np.sum(x[places] ** 2)
        if total > 1e6:
            raise ValueError(f"too large: {total:.1f}")
        return total

    gradient, x, places = jitgrad.grad(f, device="cuda"), sample(30), np.arange(20)
    for _ in range(2):
        with pytest.raises(IndexError, match=r"index 30 is out of bounds(.|\n)*x\[places\]"):
            gradient(x, places + 11)
        with pytest.raises(ValueError, match="too large: 20000000.0"):
            gradient(np.full(30, 1e3), places)
        for _ in range(3):
            assert_same(gradient(x, places), np.r_[2 * x[:20], np.zeros(10)])
    with pytest.raises(np.linalg.LinAlgError):
        jit(np.linalg.cholesky)(-np.eye(12))


def test_a_failure_comes_before_a_shortage_and_does_not_reach_the_next_call():
    def f(x, places, count):
        return np.cumsum(np.arange(count) * np.sum(x[places]))[-1]

    compiled, x, places = jit(f, memory_limit=4000), sample(30), np.arange(20)
    with pytest.raises(IndexError):
        compiled(x, places + 11, 9000)
    assert_same(compiled(x, places, 20), f(x, places, 20))


def test_a_failure_does_not_outlast_an_interrupt(monkeypatch):
    def interrupt(workspace):
        raise KeyboardInterrupt

    compiled, x, places = jit(lambda x, places: x[places]), sample(30), np.arange(20)
    compiled(x, places)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, "wait", interrupt)
        compiled(x, places + 11)
    assert_same(compiled(x, places), x[:20])


@pytest.mark.parametrize("length", [1, 2, 9, 10, 2**13])
def test_an_inverse_real_transform_ignores_what_must_be_real(length, monkeypatch):
    def strict(x, *rest):
        assert not x[[0, -1] if length % 2 == 0 else 0].imag.any()
        return irfft(x, *rest)

    irfft, spectrum = scipy.fft.irfft, sample(length // 2 + 1, 2).astype(np.float32).view(np.complex64)
    monkeypatch.setattr(scipy.fft, "irfft", strict)
    check_value(lambda z: np.fft.irfft(z, length, axis=0), spectrum)


def test_effects_happen_once_although_a_tape_is_outgrown(capsys):
    def f(x, rng):
        noise = rng.random(len(x))
        print("drawn", x[0])
        return tapes_of_unknown_length(np.stack([x, noise], axis=1))

    x, (ours, theirs) = sample(10), (np.random.default_rng(0) for _ in range(2))
    assert_same(value_and_grad(f)(x, ours)[0], np.float64(f(x, theirs)))
    assert capsys.readouterr().out == f"drawn {x[0]}\n" * 2 and ours.random() == theirs.random()


def test_writes_happen_once_although_a_buffer_is_outgrown():
    def f(x):
        x *= 2
        found = []
        for value in np.repeat(x, 20):
            if value > 0:
                found.append(value)
        return np.array(found)

    check_value(f, sample(20))


def test_a_long_loop_in_little_memory():
    def f(u):
        for _ in range(60):
            u = u / (1 + u)
        return u.sum()

    gradient = jitgrad.grad(f, device="cuda", memory_limit=4000)
    assert_same(gradient(np.full(12, 0.01)), np.full(12, 1 / 1.6**2))
    with pytest.raises(MemoryError, match="memory_limit of 4,000"):
        gradient(np.ones(900))


def test_the_other_transformations():
    def f(x):
        return np.cumsum(np.sin(x) * x[::-1])

    def loss(x):
        return np.sum(f(x) ** 2)

    x = sample(10)
    for transform, function, args in [
        (jitgrad.jacfwd, f, [x]),
        (jitgrad.jacrev, f, [x]),
        (jitgrad.hessian, loss, [x]),
        (jitgrad.hvp, loss, [x, x + 1]),
        (jitgrad.vmap, jitgrad.grad(loss), [sample(12, 10)]),
    ]:
        assert_same(transform(function, device="cuda")(*args), interpreted(transform(function), *args, lowers=False))
    sparse = jitgrad.jacobian(lambda x: x[1:] * x[:-1], sparse=True, device="cuda")(x)
    assert_same(sparse.toarray(), np.eye(9, 10) * x[1:, None] + np.eye(9, 10, 1) * x[:-1, None])


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: scipy.special.k0(x), "scipy.special.k0"),
        (lambda x: scipy.fft.dct(x), "cosine"),
        (lambda x: scipy.linalg.solve_banded((1, 1), x * np.ones((3, 1)), x), "gbtrf"),
    ],
)
def test_what_a_gpu_lacks_is_refused(f, cause):
    with pytest.raises(jitgrad.TraceError, match=rf"{cause}(.|\n)*lambda x(.|\n)*device=\"cpu\""):
        jit(f)(sample(20) + 2)


def test_devices_cannot_be_mixed_or_misspelt():
    inner = jit(np.sin)
    assert "call.launch" in jitgrad.jit(lambda x: inner(x)).lower(sample(20)).source
    with pytest.raises(jitgrad.TraceError, match='device="cpu" was asked for'):
        jitgrad.jit(lambda x: inner(x), device="cpu")(sample(20))
    with pytest.raises(ValueError, match="'gpu'"):
        jitgrad.jit(np.sin, device="gpu")


def test_an_array_is_on_a_gpu_only_if_it_has_the_interface_itself():
    class OnTheHost:
        __cuda_array_interface__ = property()

    assert device_arrays.library_of(OnTheHost()) == ""


def test_a_tensor_that_shows_other_values_than_it_stores_is_refused():
    z = pytest.importorskip("torch").tensor([1j]).conj()
    for tensor in (z, z.imag):
        with pytest.raises(jitgrad.TraceError, match="resolve_neg"):
            device_arrays.view_of(tensor)


def output_of(script, **environment):
    command = [sys.executable, "-c", f"import sys\nimport numpy as np\nimport jitgrad\n{script}"]
    return subprocess.run(command, text=True, env=os.environ | environment, capture_output=True, timeout=300)


DEVICE_ARRAYS = """
def f(x, y, scale):
    x[1:] += y * scale
    return np.cumsum(x), x.sum()

x, y = np.arange(24.0), np.linspace(0, 1, 11)
there, jitted = to_device(x), jitgrad.jit(f)
for k in range(4):
    (ours, total), (theirs, expected) = jitted(there[::2], y, to_device(np.array(2.0))), f(x[::2], y, 2.0)
    assert type(ours) is type(there) and type(total) is np.float64, (type(ours), type(total))
    assert np.allclose(to_host(ours), theirs) and np.allclose(to_host(there), x) and np.isclose(total, expected)
assert type(jitted(x[::2], y, 2.0)[0]) is np.ndarray
assert np.allclose(to_host(jitgrad.jvp(np.sin, (there,), (there,))[1]), np.cos(to_host(there)) * to_host(there))
try:
    jitted(there[:12], there[5:16], 1.0)
except jitgrad.TraceError as error:
    print(error.cause, *jitted.cache_info())
"""
LIBRARIES = [
    "from numba.cuda import to_device\nto_host = lambda x: x.copy_to_host()",
    pytest.param("from cupy import asarray as to_device, asnumpy as to_host", marks=on_gpu),
    pytest.param(
        "import torch\nto_device, to_host = lambda x: torch.tensor(x).cuda(), lambda x: x.cpu()", marks=on_gpu
    ),
]


@pytest.mark.parametrize("library", LIBRARIES, ids=["numba", "cupy", "torch"])
def test_device_arrays_and_the_disk_cache(library, tmp_path):
    settings = {"NUMBA_ENABLE_CUDASIM": str(int(not ON_GPU)), "JITGRAD_CACHE_DIR": str(tmp_path)}
    for counts in ("2 2 0", "2 0 2"):
        done = output_of(library + DEVICE_ARRAYS, **settings)
        assert done.stdout == f"`x` is written to, and shares memory with `y`. {counts}\n", done.stderr


def test_without_a_gpu_the_stages_can_be_read_and_a_call_says_what_is_missing():
    script = """
assert not [name for name in sys.modules if name.startswith(("numba.cuda", "cupy", "cuda"))]
g = jitgrad.grad(lambda x: np.sum(np.exp(x)), device="cuda")
print(g.lower(np.ones(20)).ptx)
g(np.ones(20))
"""
    done = output_of(script, CUDA_VISIBLE_DEVICES="")
    assert re.search(r"\.target sm_75(.|\n)*\.entry", done.stdout), done.stderr
    assert re.search(r'JitgradError: device="cuda" (needs cupy.*\[cuda\]|found no GPU)', done.stderr)
