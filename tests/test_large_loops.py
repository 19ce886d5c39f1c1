"""The passes that only large inputs bring out, compiled, against closed forms at awkward sizes."""

import numpy as np
import pytest
import scipy.linalg
from checks import assert_same, check_both, check_value, sample

import jitgrad
from jitgrad.ir.control import is_loop
from jitgrad.ir.nodes import walk
from jitgrad.ops.buffers import LOAD
from jitgrad.ops.products import GEMM


def innermost_loops(transformed, *args):
    loops = filter(is_loop, walk(transformed.lower(*args).optimized_ir.body.nodes))
    return [loop for loop in loops if not any(map(is_loop, walk(loop.blocks[0].nodes)))]


@pytest.mark.parametrize(("first", "reach", "spare"), [(0, 1, 0), (5, 3, 7), (0, 8, 0)])
@pytest.mark.parametrize("row", [(), (37,)])
def test_a_stencil_zeroes_every_row_of_its_gradient_once(first, reach, spare, row):
    def f(x):
        end = len(x) - spare
        return np.sum(x[first : end - reach] * x[first + reach : end])

    gradient = jitgrad.grad(f)
    for length in (400_003, 30_001, 1_025, 50):
        x, end = sample(length // (9 if row else 1) + 16, *row), -spare or None
        expected = np.zeros_like(x)
        expected[first:end][:-reach] += x[first:end][reach:]
        expected[first:end][reach:] += x[first:end][:-reach]
        for _ in range(2):  # The second result gets the memory of the first, which is not zero.
            assert_same(gradient(x), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_layers_run_in_tiles_of_rows(dtype):
    def loss(weights, x):
        return np.sum((np.tanh(x @ weights[0]) @ weights[1].T) ** 2)

    gradient = jitgrad.grad(loss)
    for rows, inputs, hidden, outputs in [(3001, 67, 131, 45), (1013, 301, 70, 33), (35, 40, 700, 90)]:
        x, a, b = (0.3 * sample(*s).astype(dtype) for s in [(rows, inputs), (inputs, hidden), (outputs, hidden)])
        h = np.tanh(x @ a)
        d_out = 2 * h @ b.T
        assert_same(gradient((a, b), x), (x.T @ (d_out @ b * (1 - h**2)), d_out.T @ h))
    nodes = gradient.lower((a, b), x).optimized_ir.body.nodes
    assert sum(any(inner.op is GEMM for inner in walk([node])) for node in nodes) == 1


def test_threads_take_their_rows_through_every_step():
    def loss(w, xs):
        state = np.zeros(xs.shape[1:])
        for x in xs:
            state = np.tanh(state @ w + x)
        return state.sum()

    w, xs = 0.2 * sample(41, 41), sample(33, 203, 41)
    states, expected, d_state = [np.zeros(xs.shape[1:])], np.zeros_like(w), 1
    for x in xs:
        states.append(np.tanh(states[-1] @ w + x))
    for before, after in zip(states[-2::-1], states[:0:-1], strict=True):
        expected += before.T @ (d_sum := d_state * (1 - after**2))
        d_state = d_sum @ w.T
    assert_same(jitgrad.grad(loss)(w, xs), expected)


def test_a_reshape_leaves_no_division_in_an_inner_loop():
    def f(x, scale):
        return (x * scale[:, None]).reshape(-1) * np.repeat(scale, x.shape[1])

    x, scale, jitted = sample(41, 53), sample(41), jitgrad.jit(f)
    assert_same(jitted(x, scale), f(x, scale))
    for loop in innermost_loops(jitted, x, scale):
        places = [p for node in walk(loop.blocks[0].nodes) if node.op is LOAD for p in node.inputs[1:]]
        assert all(p.slope(loop.blocks[0].params[0]) is not None for p in places)


def substitute(b, lower):
    y = b.copy()
    for i in range(1, len(y)):
        y[i] -= lower[i] * y[i - 1]
    return y


def test_a_recurrence_keeps_its_last_element_in_a_variable():
    b, lower, jitted = sample(50), sample(50, seed=1), jitgrad.jit(substitute)
    assert_same(jitted(b, lower), scipy.linalg.solve_triangular(np.eye(50) + np.diag(lower[1:], -1), b, lower=True))
    assert any(loop.outputs for loop in innermost_loops(jitted, b, lower))


@pytest.mark.parametrize("count", [0, 1, 2, 12])
def test_a_recurrence_that_may_not_run(count):
    check_both(lambda b, n: np.sum(substitute(b[: n[0]], b) ** 2), sample(12), np.array([count]))


def test_a_large_call_has_constants_of_its_own():
    gradient = jitgrad.grad(lambda x: np.sum(x**2))

    def extents(*shape):
        gradient(x := np.ones(shape))
        return [extent.constant for extent in gradient.lower(x).forward_ir.body.params[-1].shape]

    assert extents(20, 3) == [None, 3]
    assert extents(2000, 20) == [None, 20]
    assert extents(2000, 21) == [None, None]


def test_a_product_for_each_row_of_a_product():
    def attend(x, w, tokens):
        scores = np.tanh((tokens * (x @ w)[:, None]) @ tokens.transpose(0, 2, 1))
        return (scores @ tokens).sum(axis=1) @ w.T

    check_value(attend, sample(37, 40), 0.2 * sample(40, 41), sample(37, 35, 41), compiled=True)


def test_a_row_that_wraps_round_stays_in_its_product():
    def feed_back(w, gains):
        state = np.ones((30, 40))
        for _ in range(len(gains) % 9):
            y = state @ w
            for i in range(30):
                state[i, 1] = y[i, 0] * gains[(i - 1) % len(gains)]
        return state

    check_value(feed_back, sample(40, 40), sample(103), compiled=True)


def test_the_first_cell_to_go_wrong_in_a_stencil_is_the_one_reported():
    @jitgrad.jit
    def deposit(x):
        faces = np.zeros(len(x) + 1)
        for i in range(len(x)):
            if x[i] < 0:
                raise ValueError(f"cell {i}")
            faces[i] += np.sin(x[i])
            faces[i + 1] += np.cos(x[i])
        return faces

    for first in range(10_000, 600_000, 20_000):
        with pytest.raises(ValueError, match=rf"cell {first}\b"):
            deposit(np.where(np.arange(600_000) < first, 1.0, -1.0))
