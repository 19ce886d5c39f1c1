"""Sparse matrices stay inputs, and a damaged one raises an error. Their products are in the table of cases."""

import types

import numpy as np
import pytest
import scipy.sparse
from checks import assert_same, check_gradient, defined, sample

import jitgrad


def matrix(layout, shape=(30, 20), seed=0):
    values = sample(*shape, seed=seed)
    return getattr(scipy.sparse, f"{layout}_array")(values * (values > 0.4))


def energy(x, a):
    return np.sum((a @ x) ** 2)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "dia"])
def test_one_kernel_serves_other_sizes_and_edits(layout):
    both = jitgrad.value_and_grad(energy)
    for a in (matrix(layout), matrix(layout, (900, 700) if layout != "dia" else (50, 40), 1)):
        for _ in range(2):
            x = sample(a.shape[1])
            assert_same(both(x, a), (energy(x, a), 2 * (a.T @ (a @ x))))
            a.data *= 3
    assert both.cache_info().traces == 1


def test_a_global_and_an_attribute_are_read_at_each_call():
    model, x = types.SimpleNamespace(), sample(20)
    names = defined("def f(x, model):\n    return model.a.T @ (A @ x)")
    jitted = jitgrad.jit(names["f"])
    for seed, layout in enumerate(["csr", "csr", "csc"]):
        names["A"], model.a = matrix(layout, seed=seed), matrix("coo", seed=seed + 5)
        assert_same(jitted(x, model), names["f"](x, model))


def test_products_in_a_loop():
    def descend(x):
        back = a.T
        for _ in range(12):
            x = x - 0.01 * back @ np.tanh(a @ x)
        return x @ x

    a = matrix("csr")
    check_gradient(descend, sample(20), compiled=True)


def test_repeated_entries_add_up():
    a = scipy.sparse.csr_array(([1.0, 2, 3], [1, 1, 0], [0, 3, 3]), (2, 2))
    assert_same(jitgrad.jit(lambda a: (a.toarray(), a.diagonal(1)))(a), (a.toarray(), a.diagonal(1)))


DAMAGE = {
    "csr": [("indices", 3, 20), ("indices", 3, -1), ("indptr", 30, 10**6), ("indptr", 0, -1), ("indptr", 9, 0)],
    "csc": [("indices", 3, 30), ("indptr", 5, 10**6)],
    "coo": [("row", 3, 30), ("col", 3, -1)],
}


@pytest.mark.parametrize("layout", DAMAGE)
def test_damaged_indices_raise(layout):
    gradient = jitgrad.grad(lambda x, a: np.sum(a @ x))
    for name, position, value in DAMAGE[layout]:
        a = matrix(layout)
        getattr(a, name)[position] = value
        with pytest.raises(ValueError if name == "indptr" else IndexError):
            gradient(sample(20), a)
    a = matrix(layout)
    a.data = a.data[:-1]
    with pytest.raises(ValueError, match="shapes"):
        gradient(sample(20), a)


def test_a_sparse_matrix_made_inside_cannot_be_returned():
    with pytest.raises(jitgrad.TraceError, match="cannot return"):
        jitgrad.jit(lambda a: a.T)(matrix("csr"))


def test_a_sparse_argument_has_no_gradient():
    with pytest.raises(TypeError):
        jitgrad.grad(energy, 1)(sample(20), matrix("csr"))
