"""Sparse Jacobians and Hessians against dense ones, at points other than where the pattern was found."""

import numpy as np
import pytest
import scipy.sparse
from checks import Cases, assert_same, interpreted, sample

import jitgrad
from jitgrad import hessian, jacfwd, jacobian

residuals = Cases()
N = 14


@residuals
def stencil(x):
    return np.diff(np.sin(x), 2) * x[1:-1], 3 * (N - 2)


@residuals
def branches_on_the_input(x):
    out = np.zeros(len(x))
    for k in range(len(x)):
        if x[k] > 0 and k + 2 < len(x):
            out[k] = x[k + 2] ** 2
        elif x[k] < -0.5:
            out[k] = x[k] * x[k - 1]
    return out, 3 * N


@residuals
def iterates_each_element(x):
    out = np.empty(len(x))
    for k in range(len(x)):
        root, previous = 1.0, x[k - 1]
        while abs(root * root - x[k] - 2) > 1e-12:
            root, previous = 0.5 * (root + (x[k] + 2) / root), root + previous
        out[k] = root * previous
    return out, 2 * N


@residuals
def indices_from_the_input(x):
    pairs = x.reshape(-1, 2)
    larger = pairs[np.arange(len(pairs)), pairs.argmax(1)]
    return np.concatenate([larger**2, [(x[:3][x[:3] > 0] ** 2).sum()], np.sort(x[-3:]) ** 2]), 2 * N + 9


@residuals
def dense_row_and_column(x):
    return np.append(x[1:] ** 2 * x[0], (x**3).sum()), 2 * (N - 1) + N


@residuals
def dense_row(x):
    return np.array([(x**2).sum(), x[0] * x[1], x[5]]), N + 3


@residuals
def products_and_scatters(x):
    out = np.zeros(5)
    np.add.at(out, np.arange(len(x)) % 5, np.where(np.arange(len(x)) > 3, x, 0) ** 2)
    return np.append(out, x[:12].reshape(4, 3) @ np.ones((3, 2)) * x[-1]), N - 4 + 8 * 4


@residuals.each
def test_a_pattern_holds_for_every_input(f):
    def values(x):
        return f(x)[0]

    def loss(x):
        return (f(x)[0] ** 2).sum()

    first, second = jacobian(values, sparse=True), hessian(loss, sparse=True)
    for x in (np.zeros(N), sample(N), sample(N, seed=1)):
        found = first(x)
        assert isinstance(found, scipy.sparse.csr_array) and found.nnz <= f(x)[1]
        assert_same(found.toarray(), interpreted(jacfwd(values), x))
        assert_same(second(x).toarray(), interpreted(hessian(loss), x))


def lanes(derivative, *args):
    derivative(*args)
    (route,) = derivative._jitgrad.dispatcher.routes
    return sum(route.__globals__["kernel_0"].plan.parts[1::5])


def test_dense_lines_need_few_directions():
    x = sample(5000)
    assert lanes(jacobian(lambda x: dense_row_and_column(x)[0], sparse=True), x) == 3
    assert lanes(hessian(lambda x: np.sin(x[1:] * x[0]).sum(), sparse=True), x) == 2
    assert lanes(jacobian(lambda x: np.array([np.sin(x).sum()]), sparse=True), x) == 1


def test_changed_index_data_gives_a_new_pattern():
    left = np.arange(20)

    def f(x, right, weights):
        return weights * x[left] * x[right]

    derivative, x, right = jacobian(f, sparse=True), sample(30), np.arange(20) + 1
    for change in (lambda: None, lambda: right.__setitem__(3, 29), lambda: left.__setitem__(0, 25)):
        change()
        for weights in (np.zeros(20), sample(20)):
            found = derivative(x, right, weights)
            assert_same(found.toarray(), jacobian(f)(x, right, weights))
            found.indices[:] = 0  # What the caller does to a result must not matter.
    assert derivative(sample(40), right, sample(20)).shape == (20, 40)
    with pytest.raises(IndexError):
        derivative(x, right + 20, sample(20))


def test_containers_and_column_major_arrays_are_flattened_in_order():
    def f(p):
        return {"rows": p["a"].sum(1) * p["b"], "corner": p["a"][0, 2] ** 2}

    p = {"a": sample(3, 2).T, "b": 2.0}
    expected = np.zeros((3, 7))
    expected[0, :3] = expected[1, 3:6] = 2
    expected[:2, 6], expected[2, 2] = p["a"].sum(1), 2 * p["a"][0, 2]
    assert_same(jacobian(f, sparse=True)(p).toarray(), expected)


def test_effects_happen_once_and_nesting_is_refused(capsys):
    def f(x, rng):
        print("once")
        return dense_row_and_column(x[rng.permutation(len(x))])[0]

    found = jacobian(f, sparse=True)(sample(9), np.random.default_rng(0))
    assert capsys.readouterr().out == "once\n"
    assert_same(found.toarray(), jacobian(f)(sample(9), np.random.default_rng(0)))
    with pytest.raises(jitgrad.TraceError, match="sparse"):
        jitgrad.jit(lambda x: jacobian(np.sin, sparse=True)(x))(sample(3))
