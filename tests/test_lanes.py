"""Loops whose iterations run in the lanes of a vector, against plain NumPy."""

import math

import numpy as np
import pytest
import scipy.special
from checks import Cases, assert_same, check_both, check_value, interpreted, sample

import jitgrad
from jitgrad.ir.nodes import walk
from jitgrad.ops.lanes import LOAD_LANES
from jitgrad.optimize import outer_loops

loops = Cases()


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(outer_loops, "LEAST_GAIN", 1e-9)
    monkeypatch.setattr(outer_loops, "LEAST_SHARE", 0)


def has_lanes(transformed, *args):
    return any(node.op is LOAD_LANES for node in walk(transformed.lower(*args).optimized_ir.body.nodes))


@loops
def paths_that_stop_early(x):
    total = 0.0
    for path in x:
        level = 1.0
        for step in path:
            if level > 1.3:
                break
            level *= math.exp(0.3 * step * level)
        else:
            total += level**2
    return total


@loops
def newton_for_each_row(x):
    roots = np.empty(len(x))
    for i in range(len(x)):
        y = np.array([1.0, x[i, 1]])
        while abs(y[0] ** 3 - 3 - 2 * x[i, 0]) > 1e-13:
            y[0] -= (y[0] ** 3 - 3 - 2 * x[i, 0]) / (3 * y[0] ** 2)
        roots[i] = y[0] ** 0.7 * np.sin(y[1])
    return np.sum(roots * x[:, 2]) + roots.max()


@loops
def ragged_rows_that_scatter(x):
    bins = np.zeros(x.shape[1])
    for i in range(len(x)):
        state = 0.1
        for j in range(i % x.shape[1]):
            state = np.tanh(state + x[i, j])
            bins[int(3 + 3 * state)] += state
    return np.sum(np.sin(bins))


@loops
def a_scratch_array_for_each_row(x):
    total = 0.0
    for row in x:
        a, b = row.copy(), np.zeros(len(row))
        for _ in range(5):
            for j in range(1, len(row)):
                b[j] = a[j] * b[j - 1] + scipy.special.gammaln(2 + a[j] ** 2)
            a, b = b, a
            a *= 0.3
        total += a[np.argmax(row)]
    return total


@loops
def a_table_filled_cell_by_cell(x):
    table = np.zeros((x.shape[0] + 1, x.shape[1] + 1))
    for i in range(len(x)):
        for j in range(x.shape[1]):
            best = np.logaddexp(table[i, j + 1], table[i + 1, j])
            table[i + 1, j + 1] = x[i, j] + 0.5 * np.logaddexp(table[i, j], best)
    return table[-1, -1]


@loops
def a_table_with_a_clock_in_each_row(x):
    table = x.copy()
    for i in range(1, len(x)):
        time, count = 0.0, 0
        for j in range(1, x.shape[1]):
            time, count = time + 0.1, count + 2
            table[i, j] = np.tanh(table[i - 1, j] / count + table[i, j - 1] * time + x[i, j])
    return table.sum()


@loops.each
def test_compiled(f, always):
    x = sample(19, 9)
    assert has_lanes(jitgrad.grad(f), x)
    check_both(f, x, compiled=True)


@loops.each
def test_after_every_pass(f, always, monkeypatch):
    monkeypatch.setattr(outer_loops, "WIDTH", 4)
    monkeypatch.setattr(outer_loops, "SHORT_OUTER_LOOP", 4)
    x = sample(10, 9, seed=1)
    assert_same(interpreted(jitgrad.value_and_grad(f), x, every_pass=True)[0], np.float64(f(x)))


@pytest.mark.parametrize("f", [paths_that_stop_early, a_table_filled_cell_by_cell])
def test_recurrences_through_exp_are_chosen(f):
    assert has_lanes(jitgrad.grad(f), sample(19, 9))


def test_a_cell_that_needs_the_one_above_and_to_the_right_keeps_its_order(always):
    def relax(u):
        for i in range(1, len(u)):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = np.tanh(u[i - 1, j + 1] + u[i, j - 1])

    check_value(relax, sample(19, 9))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, np.int64])
def test_other_dtypes(dtype, always):
    def mix(x):
        out, flags = np.empty_like(x), np.zeros(len(x), bool)
        for i in range(len(x)):
            state = x[i, 0]
            for j in range(x.shape[1]):
                state = dtype(abs(-state) // 2 + x[i, j] % 7 if x[i, j] > 20 else np.sqrt(1.0 * x[i, j]) + state)
                out[i, j] = state
                flags[i] |= state != x[i, j]
        return out, flags

    x = (50 + 50 * sample(19, 9)).astype(dtype)
    assert has_lanes(jitgrad.jit(mix), x)
    check_value(mix, x, compiled=True)


def test_only_running_lanes_are_checked(always):
    @jitgrad.jit
    def walk_to_the_end(following, counts):
        ends = np.empty(len(counts), int)
        for i in range(len(counts)):
            place = i
            for _ in range(counts[i]):
                place = following[place]
            ends[i] = place
        return ends

    following, counts = np.arange(1, 20), np.arange(19, 0, -1)
    assert has_lanes(walk_to_the_end, following, counts)
    assert walk_to_the_end(following, counts).tolist() == [19] * 19
    counts[17] += 1
    with pytest.raises(IndexError, match="index 19 is out of bounds"):
        walk_to_the_end(following, counts)


def test_the_first_path_to_go_wrong_is_the_one_reported(always):
    @jitgrad.jit
    def walk_all(x):
        for i, path in enumerate(x):
            level = 0.0
            for step in path:
                level = np.exp(level - 1) * step
                if level > 1:
                    raise ValueError(f"path {i}")

    x = np.zeros((19, 9))
    x[2, 8] = x[5, 0] = 9
    with pytest.raises(ValueError, match="path 2"):
        walk_all(x)


def test_a_store_is_kept_for_a_vector_load_that_comes_before_the_next():
    def f(x, m):
        # The cotangent of `a` starts as the ramp itself, and its first element is then overwritten.
        a, ramp = x.copy(), np.cos(np.arange(5) + 0.5)
        a[0] = 2.0
        return np.sum(a * ramp) + np.sum(np.sin(m + ramp[:, None])) + np.sum(np.cos(m.sum(axis=0)))

    x, m, both = sample(5), sample(5, 3), jitgrad.value_and_grad(f, argnums=(0, 1))
    assert has_lanes(both, x, m)
    assert_same(both(x, m)[0], f(x, m))
