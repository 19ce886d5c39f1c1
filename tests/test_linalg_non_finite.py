"""Matrices with inf or NaN give NumPy's outcome with the LAPACK at hand, and never unset values."""

import numpy as np
import pytest
import scipy.linalg
from checks import interpreted, sample

import jitgrad

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def create_matrix(order, value, index=(1, 1)):
    a = 16 * np.eye(order) + 1
    a[index] = value
    return a


def assert_same_outcome(compiled, function, a):
    try:
        expected = function(a)
    except np.linalg.LinAlgError:
        with pytest.raises(np.linalg.LinAlgError, match="test_linalg_non_finite.py"):
            compiled(a)
    else:
        np.testing.assert_allclose(compiled(a), expected, rtol=1e-12)


def test_cholesky():
    def factor(a):
        return np.linalg.cholesky(a)

    compiled = jitgrad.jit(factor)
    for value in (np.nan, np.inf, -np.inf):
        for index in ((0, 0), (1, 1), (5, 2), (11, 11), (2, 5)):
            a = create_matrix(12, value, index)
            assert_same_outcome(compiled, factor, a)
            assert_same_outcome(lambda a: interpreted(compiled, a), factor, a)


@pytest.mark.parametrize("order", [2, 3, 40])
@pytest.mark.parametrize("function", [lambda a: np.linalg.eigh(a)[0], lambda a: np.linalg.eigvalsh(a)])
def test_eigenvalues_do_not_depend_on_whether_the_vectors_are_used(function, order):
    compiled = jitgrad.jit(function)
    for value in (np.nan, np.inf):
        for index in ((0, 0), (1, 1), (1, 0), (0, 1)):
            assert_same_outcome(compiled, function, create_matrix(order, value, index))
            assert_same_outcome(compiled, function, np.diag(np.diag(create_matrix(order, value, index))))


@pytest.mark.parametrize("dtype", [float, complex])
def test_unchecked_scipy_eigh_gives_nan_where_lapack_may_not_terminate(dtype):
    compiled = jitgrad.jit(lambda a: scipy.linalg.eigh(a, check_finite=False))
    for value in (np.nan, np.inf):
        a = create_matrix(12, value).astype(dtype)
        assert all(np.isnan(part).all() for part in (*compiled(a), *interpreted(compiled, a)))
    ignored = create_matrix(12, np.nan, (0, 1)).astype(dtype)
    np.testing.assert_allclose(compiled(ignored)[0], [*[16] * 11, 28])


@pytest.mark.parametrize("order", [3, 12])
@pytest.mark.parametrize("dtype", [float, complex])
def test_a_zero_pivot_makes_the_determinant_zero(dtype, order):
    def compute_determinants(a):
        return np.linalg.det(a), *np.linalg.slogdet(a)

    a = create_matrix(order, np.nan, (-1, -1)).astype(dtype)
    a[:, 0] = 0
    assert_same_outcome(jitgrad.jit(compute_determinants), compute_determinants, a)


def test_a_failed_svd_in_the_derivative_of_det_gives_nan():
    curvature = jitgrad.jit(jitgrad.grad(lambda a: jitgrad.grad(np.linalg.det)(a)[0, 0]))
    assert np.isfinite(curvature(sample(5, 5))).all()  # This leaves finite values in the workspace.
    assert np.isnan(curvature(create_matrix(5, np.nan))).all()
