"""What is traced and compiled again, in this process and the next; threads and forks."""

import gc
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from checks import assert_same, defined, sample

import jitgrad
from jitgrad.backends.cpu.brevity import MOST_STEPS, brief_up_to
from jitgrad.runtime import cache

PRELUDE = "import os, sys\nimport numpy as np\nimport jitgrad\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def output_of(script, **environment):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.check_output(command, text=True, env=os.environ | environment, timeout=120).strip()


def cubes(x):
    return np.sum(x**3)


def test_second_process_compiles_nothing_and_needs_no_numba(folder):
    script = """
def f(x, options):
    total, other = 0.0, 1.0
    for value in x:
        if value > 0:
            total, other = total + other * value, options["gain"]
    return total + np.sum(np.exp(x) @ np.ones((len(x), 20)))
g = jitgrad.grad(f)
print(g(np.zeros(int(os.environ["LENGTH"])), {"gain": 2.0})[0], *g.cache_info(), "numba" in sys.modules)
"""
    assert output_of(script, LENGTH="100", PYTHONHASHSEED="1") == "20.0 1 1 0 True"
    assert output_of(script, LENGTH="150", PYTHONHASHSEED="2") == "20.0 1 0 1 False"


def test_equal_function_is_a_disk_hit(folder):
    first, second = jitgrad.grad(cubes), jitgrad.grad(lambda renamed: np.sum(renamed**3))
    assert_same(first(sample(20)), second(sample(20)))
    assert (first.cache_info(), second.cache_info()) == ((1, 1, 0), (1, 0, 1))


@pytest.mark.parametrize(
    "bodies",
    [
        ("x * 0.1", "x * 0.10000000000000002"),
        ("1 / (x * 0.0)", "1 / (x * -0.0)"),
        ("x[1:]", "x[:-1]"),
        ("x * np.hanning(20)", "x * np.hamming(20)"),
        ("x.astype(np.int8)", "x.astype(np.uint8)"),
    ],
)
def test_functions_that_differ_slightly_share_no_wrong_entry(bodies):
    for body in bodies:
        f, x = defined(f"def f(x): return {body}")["f"], np.arange(120.0, 140.0)
        with np.errstate(divide="ignore"):
            np.testing.assert_array_equal(jitgrad.jit(f)(x), f(x), strict=True)


def test_shared_entry_raises_each_function_s_own_error():
    for message in ("first", "second"):
        f = defined(f"def f(x):\n  assert x > 0, {message!r}\n  return x")["f"]
        with pytest.raises(AssertionError, match=message):
            jitgrad.jit(f)(-1.0)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:-500] + bytes([data[-500] ^ 1]) + data[-499:]],
    ids=["empty", "cut short", "one bit"],
)
def test_damaged_entry_is_replaced(folder, damage):
    jitgrad.grad(cubes)(x := sample(20))
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    for expected in ((1, 1, 0), (1, 0, 1)):
        g = jitgrad.grad(cubes)
        assert_same(g(x), 3 * x * x)
        assert g.cache_info() == expected


def test_cache_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file, where the folder should be")
    assert jitgrad.grad(cubes)(2.0) == 12.0


def test_entry_that_others_could_have_written_is_a_miss(folder):
    jitgrad.grad(cubes)(2.0)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))
    for entry in folder.iterdir():
        entry.chmod(0o666)
    assert (g := jitgrad.grad(cubes))(2.0) == 12.0 and g.cache_info() == (1, 1, 0)


def test_least_recently_used_entries_are_evicted(folder, monkeypatch):
    def is_hit(name):
        return cache.read_or_make(name, lambda: bytes(1000))[1]

    monkeypatch.setattr(cache, "SIZE_LIMIT", 3500)
    folder.mkdir()
    for name in ("notes.kernel", "0" * 64 + "killed.partial"):
        (folder / name).write_bytes(bytes(1000))
    hits = []
    for name in "abcadacb":
        for path in folder.iterdir():  # The file system's clock may be coarse.
            os.utime(path, (0, path.stat().st_mtime - 10))
        hits.append(is_hit(name))
    assert hits == [False, False, False, True, False, True, True, False]
    assert len([*folder.iterdir()]) == 4 and (folder / "notes.kernel").exists()


def test_full_disk_leaves_no_partial_entry(folder):
    script = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(jitgrad.grad(lambda x: x**3)(2.0))
"""
    assert output_of(script, PYTHONDONTWRITEBYTECODE="1") == "12.0" and not [*folder.iterdir()]


def test_entry_for_another_machine_is_a_miss(folder, monkeypatch):
    assert not cache.read_or_make("kernel", lambda: b"ours")[1]
    monkeypatch.setattr(cache, "cpu", lambda: ("x86_64", "pentium", ""))
    monkeypatch.setattr(cache, "_environment", cache._environment.__wrapped__)
    assert cache.read_or_make("kernel", lambda: b"theirs") == (b"theirs", False)


def test_processes_that_race_to_fill_the_cache(folder):
    with ThreadPoolExecutor(3) as pool:
        assert {*pool.map(output_of, ["print(jitgrad.grad(lambda x: x**3)(2.0))"] * 3)} == {"12.0"}
    assert {entry.suffix for entry in folder.iterdir()} == {".kernel"}


def test_lengths_share_one_trace_and_one_kernel(folder):
    def f(x):
        total = np.sum(x[1:] * x[:-1])
        for i in range(len(x) // 2):
            total += x[2 * i + 1]
        return total

    g = jitgrad.value_and_grad(f)
    for length in range(100, 151):
        assert_same(g(sample(length))[0], f(sample(length)))
    assert g.cache_info() == (1, 1, 0)


def test_small_lengths_and_integers_stop_specialising():
    g = jitgrad.jit(lambda x, k: np.sum(x) * k)
    for n in range(2, 20):
        assert g(np.ones(n), n) == n * n
    assert g.cache_info().traces == 2


def test_source_does_not_grow_with_the_number_of_steps():
    text = "def f(x):\n  for _ in range({}):\n    x = x + 0.1 * np.sin(x)\n  return np.sum(x)"
    short, long = (jitgrad.grad(defined(text.format(n))["f"]).lower(sample(3)).source for n in (100, 100_000))
    assert len(short.splitlines()) == len(long.splitlines())


def relax(x, steps):
    for _ in range(steps):
        x = np.sin(x)
    return np.sum(x)


def relax_slopes(x, steps):
    slopes = np.ones_like(x)
    for _ in range(steps):
        x, slopes = np.sin(x), slopes * np.cos(x)
    return slopes


def test_calls_from_several_threads():
    g = jitgrad.grad(relax)
    calls = [(sample(length, seed=k), 10 + k) for k in range(12) for length in (20, 1000, 60_000)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: g(*args), calls))
    assert_same(results, [relax_slopes(*args) for args in calls])


def test_threads_that_race_to_the_first_call_trace_once():
    g = jitgrad.grad(lambda x: np.sum(x**5))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(g, [np.ones(20)] * 4)), [np.full(20, 5.0)] * 4)
    assert g.cache_info().traces == 1


def test_threads_compile_different_functions_at_once(folder):
    functions = [jitgrad.grad(defined(f"def f(x): return np.sum(x * x) * {k}.5")["f"]) for k in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(lambda g: g(np.ones(20))[0], functions)), [1.0, 3.0, 5.0])


def test_a_long_kernel_lets_other_threads_run():
    jitted, ticks = jitgrad.jit(relax), 0
    jitted(np.ones(1), 10)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(jitted, np.ones(1), 20_000_000)
        while not running.done():
            time.sleep(0.001)
            ticks += 1
    assert ticks > 5  # With the GIL held, there would be one or two.


def test_errors_and_dropped_functions_leave_no_memory_behind():
    def f(x, position):
        return np.cumsum(np.cumsum(x)[::-1])[position[0]]

    x, process, sizes = np.ones(5_000_000), psutil.Process(), []
    for _ in range(6):
        jitted = jitgrad.jit(f)
        for _ in range(4):
            assert jitted(x, np.array([0])) == len(x)
            with pytest.raises(IndexError):
                jitted(x, np.array([len(x)]))
        del jitted
        gc.collect()
        sizes.append(process.memory_info().rss)
    assert sizes[-1] - sizes[1] < x.nbytes


def picked_sines(x, picks):
    total = 0.0
    for i in range(len(picks)):
        total += np.sin(x[picks[i]])
    return total


def test_threaded_loop_repeats_exactly_and_reports_its_first_error():
    g, x, picks = jitgrad.value_and_grad(picked_sines), sample(50), np.arange(1_000_000) % 50
    assert "parallel" in str(g.lower(x, picks).optimized_ir)
    first = g(x, picks)
    assert_same(first, (20_000 * np.sum(np.sin(x)), 20_000 * np.cos(x)))
    bad = picks.copy()
    bad[[490_000, 510_000, -1]] = 77, 88, 99
    for _ in range(5):
        with pytest.raises(IndexError, match="index 77 "):
            g(x, bad)
        np.testing.assert_equal(g(x, picks), first)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_child_of_a_fork_runs_threaded_loops_and_compiles():
    script = """
import psutil, signal
f, x = jitgrad.jit(lambda x: np.sum(np.exp(x))), np.zeros(2_000_000)
f(x)
if os.fork() == 0:
    signal.alarm(60)
    print(f(x), psutil.Process().num_threads(), jitgrad.grad(lambda x: x * x)(3.0), flush=True)
    os._exit(0)
os.wait()
print(f(x))
"""
    assert output_of(script, NUMBA_NUM_THREADS="2").split() == ["2000000.0", "2", "6.0", "2000000.0"]


def test_numbas_private_modules_are_imported_in_one_place_for_each_device():
    package = Path(jitgrad.__file__).parent
    private = re.compile(r"^\s*from numba\.(core|cpython|cuda\.datamodel)\b|\bnvvmutils\b", re.MULTILINE)
    users = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if private.search(path.read_text("utf-8"))
    }
    assert users == {"backends/cpu/numba_bridge.py", "backends/cuda/intrinsics.py"}


def _nested(x, steps):
    for _ in range(steps):
        for _ in range(steps):
            x = np.sin(x)
    return x


def _counted_by_data(x, steps):
    for _ in range(int(x[0])):
        x = np.sin(x)
    return x


def _until_small(x, steps):
    while x[0] > 1e-9:
        x = np.sin(x)
    return x


@pytest.mark.parametrize(
    ("f", "is_ever_brief"),
    [
        (lambda x, steps: np.sum(np.sin(x)) * steps, True),
        (_nested, True),
        (_counted_by_data, False),
        (_until_small, False),
        (lambda x, steps: np.sum(np.sin(np.arange(10**8) * x[0])), False),
        (lambda x, steps: np.sort(np.tile(x, 9)), False),
    ],
)
def test_only_a_call_that_is_sure_to_be_brief_keeps_the_gil(f, is_ever_brief):
    limit = brief_up_to(jitgrad.jit(f).lower(np.ones(3), 20).optimized_ir)
    assert (limit is not None) == is_ever_brief
    assert f is not _nested or 3 * limit**2 <= MOST_STEPS
