"""What the stages and `explain` say, against what the functions are known to do."""

import re

import numpy as np
import pytest
from checks import assert_same, check_gradient, defined, sample

import jitgrad
from jitgrad.backends.cpu import source

PROGRAMS = defined("""\
def squash(value):
    return np.tanh(value)

def decay(rate, signal):
    level = 0.0
    for sample in signal:
        level = squash(rate * level + sample)
    return level**2

def ridge(σ, data, times):
    scaled = np.exp(σ * data)
    return times * np.sum(scaled * data)

def halving(x):
    while x > 1:
        x = np.sqrt(x) * 0.9
    return x
""")


def test_each_piece_names_the_line_that_it_differentiates():
    stages = jitgrad.grad(PROGRAMS["decay"]).lower(0.5, np.ones(100))
    assert re.search(r"tanh\(\w+\)  # line 2 in squash", str(stages.forward_ir))
    assert "backward" not in str(stages.forward_ir)
    for listing in (str(stages.backward_ir), str(stages.optimized_ir), stages.source):
        assert {"2 in squash", "7", "8"} <= {*re.findall(r"# backward of line (.*)", listing)}
        assert "d_rate" in listing and "level_tape" in listing
    assert "# tangent of line 7" in str(jitgrad.jacfwd(PROGRAMS["decay"]).lower(0.5, np.ones(100)).backward_ir)


def test_listings_keep_names_and_do_not_depend_on_what_was_traced_before():
    first, second = (str(jitgrad.grad(PROGRAMS["ridge"]).lower(np.ones(n), np.ones(n), 20)) for n in (50, 70))
    assert first == second
    assert "def ridge(σ_len: i64, σ: f64[σ_len], data: f64[σ_len], times: i64):" in first
    assert re.findall(r"^# (\w+)$", first, re.M) == ["forward_ir", "backward_ir", "optimized_ir", "source"]
    check_gradient(PROGRAMS["ridge"], sample(50), sample(50, seed=1), 20, compiled=True)


def test_explain_gives_the_tape_and_does_not_call_a_recurrence_vectorised():
    text = jitgrad.grad(PROGRAMS["decay"]).lower(0.5, np.ones(1000)).explain()
    assert "Tape: 16,000 bytes\n  line 6: `level`, float64[1000], 8,000 bytes" in text
    assert re.search(
        r"line 6: a loop of 1,000; fuses 4 operations of line 7 and line 2 in squash; not vectorised", text
    )
    assert "signal has the type float64[:]" in text and "squash.__code__ is the same object" in text
    assert (
        "a value of line 16, float64[?], 8 bytes for each row" in jitgrad.grad(PROGRAMS["halving"]).lower(9.0).explain()
    )


@pytest.mark.parametrize(("length", "threads"), [(100, "threaded for larger inputs"), (10**6, "threaded\n")])
def test_explain_gives_fusion_vectors_threads_and_guards(length, threads):
    text = jitgrad.grad(PROGRAMS["ridge"]).lower(np.ones(length), np.ones(length), 3).explain()
    assert re.search(rf"a loop of {length:,}; fuses \d operations of line 11 and backward of lines 11-12; vect", text)
    assert threads in text and "Tape: none" in text
    assert re.search(r"\w+\.shape\[0\] == \w+\.shape\[0\]", text) and "times == 3" in text


def test_explain_for_a_gpu_needs_none():
    gradient = jitgrad.grad(PROGRAMS["ridge"], device="cuda")
    assert "a kernel on a grid of threads" in gradient.lower(np.ones(100), np.ones(100), 3).explain()


def test_a_crowded_kernel_hands_out_its_loops(monkeypatch):
    def f(x, places):
        for step in [np.sin, np.cos] * 2:
            x = step(x[places]) / np.sum(np.exp(x))
            if x[0] > 0:
                x[1:] += x[:-1]
        return x @ x

    x, places = sample(20), np.arange(20)[::-1]
    expected = jitgrad.value_and_grad(f)(x, places)
    monkeypatch.setattr(source, "MOST_REGIONS", 3)
    crowded = jitgrad.value_and_grad(lambda x, places: 2 * f(x, places))
    assert len(re.findall(r"^def _\w+\(work, fuel", crowded.lower(x, places).source, re.M)) > 8
    assert_same(crowded(x, places), (2 * f(x, places), 2 * expected[1]))
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        crowded(x, places + 1)


def test_generating_source_changes_no_earlier_stage():
    stages = jitgrad.jit(lambda x: np.sum(np.sin(x) * x)).lower(np.ones(100))
    before = str(stages.optimized_ir)
    assert "x_item" in stages.source and str(stages.optimized_ir) == before


@pytest.mark.parametrize("name", ["x\u0302", "\u03b8\u0307", "\u03c3", "a\u00b7b", "\u2118"])
def test_a_swap_is_right_whatever_the_name(name, monkeypatch, tmp_path):
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path))  # Names are not part of the key.
    f = defined(f"""
        def f({name}, forces):
            old = 0.0
            for force in forces:
                {name}, old = 2 * {name} - old + force, {name}
            return {name}
    """)["f"]
    assert_same(jitgrad.jit(f)(1.0, sample(20)), f(1.0, sample(20)))
