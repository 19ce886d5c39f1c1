"""Memory, threads and processes: buffers are shared and freed, limits follow the system, and `fork` is safe."""

import gc
import os
import re
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest
from checks import Cases, assert_same, check_both, sample

import jitgrad
from jitgrad.backends.cpu import layout, machine, support
from jitgrad.runtime import devices, system_memory, workspaces

MEGABYTE = 2**20
WEIGHTS = tuple(np.linspace(0.1, 1, 10))
chains = Cases()


@chains
def smooth_repeatedly(x):
    for weight in WEIGHTS:
        x = x + weight * (np.roll(x, 1) - x) / (1 + x.var())
    return x.sum()


@chains
def smooth_within_a_loop(x):
    total = 0.0
    for step in range(int(x[0] > -9) + 1):
        total = smooth_repeatedly(x + np.sin(total + step))
    return total


@chains
def shorten_repeatedly(x):
    for weight in WEIGHTS:
        x = np.cumsum(x[1:] - weight * x[:-1]) / (1 + x.var()) / len(x)
    return x.sum()


@chains
def filter_repeatedly(x):
    for weight in WEIGHTS:
        x = np.sin(x[x > -1 + weight / 100])
    return x.sum()


@chains
def sort_in_branches(x):
    total = 0.0
    for weight in WEIGHTS:
        if x[0] < 9 * weight + 1:
            total += np.sort(np.cumsum(x * weight))[1]
    return total


@chains.each
def test_dead_buffers_are_reused(f):
    check_both(f, sample(40))
    x = sample(100_000)
    assert_same(jitgrad.jit(f, memory_limit=5 * x.nbytes)(x), f(x), scale=100)


def test_shared_buffers_are_reserved_before_effects():
    def print_and_shorten(x):
        print("started")
        return shorten_repeatedly(x)

    source = jitgrad.jit(print_and_shorten).lower(sample(100)).source
    before, after = (set(re.findall(r"heap\(\w+, \d+, work, (\d+)", part)) for part in source.split("call_host"))
    assert after and after <= before


def diffuse(u, step_count):
    for _ in range(step_count):
        u = u + 0.1 * np.sin(np.roll(u, 1) - u)
    return np.sum(u * u)


class ResidentMemory:
    def __init__(self):
        self.baseline = psutil.Process().memory_info().rss

    @property
    def holds_tape(self):
        return psutil.Process().memory_info().rss - self.baseline > 60 * MEGABYTE


@pytest.fixture
def large_gradient():
    """Yield a list with a gradient that has just made a tape of 160 MB, and the resident memory."""
    functions = [jitgrad.grad(diffuse)]
    functions[0](sample(10_000), 10)
    gc.collect()
    gc.disable()
    memory = ResidentMemory()
    functions[0](sample(10_000), 2000)
    assert memory.holds_tape
    yield functions, memory
    gc.enable()


def test_a_tape_is_freed_with_its_function(large_gradient):
    functions, memory = large_gradient
    functions.clear()
    assert not memory.holds_tape


def test_a_tape_shrinks_to_later_calls(large_gradient):
    (gradient,), memory = large_gradient
    for _ in range(support.RETAINED_CALL_COUNT + 1):
        gradient(sample(100), 10)
    assert not memory.holds_tape


def test_an_idle_tape_is_freed(large_gradient):
    _, memory = large_gradient
    deadline = time.monotonic() + 10 * workspaces.IDLE_SECONDS
    while memory.holds_tape and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not memory.holds_tape


def test_the_tape_of_jvp_is_freed_with_the_function():
    def run_jvp(step_count):
        gradient = jitgrad.grad(lambda u: diffuse(u, step_count))
        jitgrad.jvp(gradient, (u := sample(10_000),), (u,))
        return gradient

    run_jvp(10)
    memory, gradient = ResidentMemory(), run_jvp(1000)
    assert memory.holds_tape
    del gradient
    assert not memory.holds_tape


def test_the_default_limit_follows_the_available_memory(monkeypatch):
    available_bytes = MEGABYTE
    monkeypatch.setattr(devices, "measure_available_bytes", lambda: available_bytes)
    compiled = jitgrad.jit(lambda x: np.sort(np.cumsum(np.sort(x))).mean())
    assert compiled(np.ones(5000)) == 2500.5
    available_bytes = 1000 * MEGABYTE
    assert compiled(np.ones(1_000_000)) == 500_000.5
    available_bytes = MEGABYTE
    with pytest.raises(MemoryError, match="test_resources.py"):
        compiled(np.ones(4_000_000))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "9000", "job/memory.current": "4000", "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "9000", "memory.current": "4000"}),
        (
            "3:cpu:/\n2:memory:/unmounted",
            {"memory/memory.limit_in_bytes": "9000", "memory/memory.usage_in_bytes": "4000"},
        ),
    ],
)
def test_cgroup_limits_bound_the_available_memory(membership, files, tmp_path, monkeypatch):
    for name, text in files.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        path.with_name("memory.stat").write_text("anon 3000\ninactive_file 500\ntotal_inactive_file 500\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(system_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system_memory, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    assert system_memory.measure_available_bytes() == 5500


@pytest.mark.parametrize(
    ("requested", "cpu_count", "expected"), [("", 3, 3), ("64", 2, 2), ("2", 999, 2), ("", 999, layout.CHUNK_LIMIT)]
)
def test_the_pool_never_exceeds_the_usable_cpus(requested, cpu_count, expected, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", requested)
    monkeypatch.setattr("loky.cpu_count", lambda: cpu_count)
    assert machine.thread_count() == expected


def run_script(source, directory):
    (script := directory / "script.py").write_text("import numpy as np, jitgrad\n" + textwrap.dedent(source))
    environment = os.environ | {"JITGRAD_CACHE_DIR": str(directory / "cache")}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_compiling_retains_no_objects(tmp_path):
    source = """
        import gc

        def count_objects_after(labels):
            for label in labels:
                jitgrad.grad(lambda x, label: np.sum(np.sin(x * len(label))))(np.ones(100), label)
            gc.collect()
            return len(gc.get_objects())

        before = count_objects_after(["ab", "abc", "abcd"])
        print(count_objects_after("a" * length for length in range(5, 13)) - before)
    """
    assert int(*run_script(source, tmp_path)) < 100


def test_fork_waits_for_a_compilation_in_another_thread(tmp_path):
    source = """
        import os, signal, threading, time
        from jitgrad.backends.cpu import build
        import logging

        def compute_energy(x):
            return np.sum(np.sin(x) ** 2)

        def emit_slowly(*args, emit=build._emit):
            is_compiling.set()
            time.sleep(0.3)
            logging.getLogger("compiler")  # Takes a lock that `logging` holds during a fork.
            return emit(*args)

        gradient, is_compiling = jitgrad.grad(compute_energy), threading.Event()
        build._emit = emit_slowly
        threading.Thread(target=gradient, args=(np.ones(100),)).start()
        is_compiling.wait()
        if (child := os.fork()) == 0:
            signal.alarm(100)
            os._exit(not np.allclose(gradient(np.ones((10, 10))), np.sin(2)))
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(source, tmp_path) == ["0"]


def test_an_interrupt_during_draws_releases_the_generator(tmp_path):
    source = """
        import signal, threading

        @jitgrad.jit
        def sum_draws(generator, count):
            total = 0.0
            for _ in range(count):
                total += generator.random()
            return total

        sum_draws(generator := np.random.default_rng(0), 100)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            sum_draws(generator, 10**11)
        except KeyboardInterrupt:
            threading.Thread(target=lambda: print(generator.bit_generator.lock.acquire(timeout=9))).start()
    """
    assert run_script(source, tmp_path) == ["True"]
