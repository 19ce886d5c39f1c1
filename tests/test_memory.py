"""Long loops in bounded memory. The reference is the gradient with a whole tape, which other tests check."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
from checks import Cases, assert_same, sample

import jitgrad
from jitgrad.ir.interpreter import interpret
from jitgrad.ir.verifier import verify
from jitgrad.optimize.pipeline import optimize

loops = Cases()


@loops
def swapped_fields(u, steps):
    before, history = u.copy(), []
    for k in range(steps):
        u, before = np.sin(u + 0.1 * before * np.roll(u, 1)), u
        history.append(u[k % len(u)])
    return (u * before).sum() + np.cos(np.array(history)).sum()


@loops
def until_enough(u, steps):
    level, k = 0.0, 0
    while level < steps:
        u[k % len(u)] = np.tanh(u[(k + 1) % len(u)] + u[k % len(u)])
        level, k = level + 1 + u[0] ** 2, k + 1
    return u.prod() + level


@loops
def inner_loops_of_unknown_length(u, steps):
    x, kept = u[0], []
    for k in range(steps):
        while abs(x) > 0.2:
            x = 0.6 * np.sin(x)
        x += u[k % len(u)]
        if x > 0:
            kept.append(x)
    return x + (np.array(kept) ** 2).sum()


@loops
def nested(u, steps):
    for _ in range(steps // 4):
        for _ in range(11):
            u = np.sin(u) + 0.05 * u[::-1] ** 2
    return u.sum()


@loops.each
@pytest.mark.parametrize("attempt", [1, 2])
def test_segments_give_the_same_gradient(f, attempt):
    g = compiled = jitgrad.value_and_grad(f)
    for _ in range(attempt):
        compiled = compiled._jitgrad.fallback.dispatch
    for steps in (9, 10, 47):
        whole, lean = g.lower(sample(5), steps), compiled.lower(sample(5), steps)
        assert "tape_budget" in str(lean.backward_ir)
        expected = interpret(whole.backward_ir, whole.staged.trace.example)
        for program in (lean.backward_ir, *[optimize(lean.backward_ir, "cpu")] * (steps == 10)):
            verify(program)
            assert_same(interpret(program, lean.staged.trace.example), expected)


@pytest.mark.parametrize(("f", "limit"), [(swapped_fields, 400_000), (until_enough, 150_000), (nested, 100_000)])
def test_a_limit_switches_to_segments(f, limit):
    u, steps = sample(500), 20_000 if f is until_enough else 2000
    g = jitgrad.grad(f, memory_limit=limit)
    assert_same(g(u, steps), jitgrad.grad(f)(u, steps))
    assert g.cache_info().traces > 1


def test_a_limit_holds_for_second_derivatives_and_inside_jit():
    u = sample(200)
    assert_same(jitgrad.hvp(nested, memory_limit=300_000)(u, u, 400), jitgrad.hvp(nested)(u, u, 400))
    g = jitgrad.jit(lambda u: jitgrad.grad(nested, memory_limit=100_000)(u, 400))
    assert_same(g(u), jitgrad.grad(nested)(u, 400))
    assert g.cache_info().traces > 1


@pytest.mark.parametrize("counted", [True, False])
def test_effects_happen_once_in_segments(counted, capsys):
    def step(u, rng, k):
        if k % 500 == 0:
            print(k)
        return np.sin(u + 0.1 * rng.normal()) + 0.5 * u

    def by_count(u, rng):
        print("start")
        for k in range(1500):
            u = step(u, rng, k)
        return u.sum()

    def by_test(u, rng):
        print("start")
        k = 0
        while k + u[0] < 1499.5:
            u, k = step(u, rng, k), k + 1
        return u.sum()

    f, u, rngs = by_count if counted else by_test, sample(300), [np.random.default_rng(0) for _ in range(3)]
    value, lean = jitgrad.value_and_grad(f, memory_limit=500_000)(u, rngs[0])
    assert capsys.readouterr().out.split() == ["start", "0", "500", "1000"]
    assert_same((value, lean), (f(u, rngs[1]), jitgrad.grad(f)(u, rngs[2])))
    assert rngs[0].random() == rngs[1].random()


def test_what_cannot_fit_names_the_size_and_the_line():
    def f(x):
        table = np.outer(x, x) @ np.outer(x, x)
        return np.sin(table).sum()

    g = jitgrad.grad(f, memory_limit=10**6)
    with pytest.raises(MemoryError, match=r"8,000,000 bytes.*\n.*test_memory.py.*np\.(outer|sin)"):
        g(sample(1000))
    assert_same(g(x := sample(20)), jitgrad.grad(f)(x))


def test_the_process_stays_small(tmp_path):
    script = tmp_path / "long.py"
    script.write_text(
        textwrap.dedent("""
            import psutil, numpy as np, jitgrad

            def f(u):
                for _ in range(5000):
                    u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2]) - 0.001 * u[1:-1] ** 3
                return (u * u).sum()

            u = np.sin(np.linspace(0, 90, 40_000))  # The whole tape would be 1.6 GB.
            slope = jitgrad.grad(f, memory_limit=50 * 2**20)(u) @ u
            assert np.isclose(slope, jitgrad.jvp(f, (u,), (u,))[1], rtol=1e-10)
            print(psutil.Process().memory_info().rss // 1000)
        """)
    )
    assert int(subprocess.run([sys.executable, script], capture_output=True, check=True).stdout) < 500_000
