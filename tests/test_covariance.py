"""`scipy.stats.multivariate_normal` accepts and rejects the covariance matrices that SciPy does."""

import numpy as np
import pytest
from checks import assert_same, check_gradient
from scipy import stats

import jitgrad
from jitgrad.runtime import devices

THRESHOLD = 1e6 * np.finfo(float).eps


def compute_log_density(cov):
    return stats.multivariate_normal.logpdf(np.ones(len(cov)), cov=cov)


def create_covariance(eigenvalues, seed=0):
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(eigenvalues),) * 2))[0]
    return np.tril(basis * eigenvalues @ basis.T)  # SciPy reads only this triangle.


def assert_same_outcome(compiled, cov):
    try:
        expected = compute_log_density(cov)
    except ValueError as error:
        with pytest.raises(ValueError, match="test_covariance.py") as raised:
            compiled(cov)
        assert raised.type is type(error)
    else:
        # Both results have a relative error of about the condition number times the machine epsilon.
        assert compiled(cov) == pytest.approx(expected, rel=100 * np.finfo(float).eps / THRESHOLD)


@pytest.mark.parametrize("order", [2, 6, 30])
def test_eigenvalue_threshold(order):
    compiled, rng = jitgrad.jit(compute_log_density), np.random.default_rng(order)
    for ratio in (1e9, 1e3, 3, 1.001, 0.999, 1e-3, 0, -0.999, -1.001, -1e9, -1e12):
        for scale in (1e-100, 1, 1e100):
            for others in (np.ones(order - 2), 10 ** rng.uniform(-8, 0, order - 2)):
                assert_same_outcome(compiled, scale * create_covariance([1, ratio * THRESHOLD, *others]))
    for diagonal in (0.0, -1.0, np.nan, np.inf):
        assert_same_outcome(compiled, np.diag(np.full(order, diagonal)))


def test_scalar_and_vector_covariances():
    compiled = jitgrad.jit(lambda cov: stats.multivariate_normal(np.zeros(2), cov).pdf(np.ones(2)))
    assert_same(compiled(np.array([1, 1e9])), stats.multivariate_normal(cov=np.diag([1, 1e9])).pdf(np.ones(2)))
    for cov in (np.array([1, 1e10]), 0.0):
        with pytest.raises(np.linalg.LinAlgError):
            compiled(cov)


def test_the_check_is_kept_in_gradients_and_under_vmap():
    regular, singular = create_covariance(np.logspace(0, -2, 12)), create_covariance(np.logspace(0, -12, 12))
    check_gradient(compute_log_density, regular + np.eye(12) / 20, compiled=True)
    mapped = jitgrad.vmap(compute_log_density)
    assert_same(mapped(np.stack([regular, np.eye(12)])), np.array([*map(compute_log_density, (regular, np.eye(12)))]))
    with pytest.raises(np.linalg.LinAlgError):
        mapped(np.stack([regular, singular]))
    with pytest.raises(np.linalg.LinAlgError):
        jitgrad.grad(compute_log_density)(singular)


def test_a_small_covariance_needs_no_lapack():
    assert "lapack" not in jitgrad.grad(compute_log_density).lower(np.eye(3)).source


@pytest.mark.parametrize("order", [2, 9])
def test_eigenvalue_threshold_in_the_cuda_simulator(order, monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(devices, "is_simulated", lambda: True)
    compiled = jitgrad.jit(compute_log_density, device="cuda")
    for ratio in (1e9, 2, 0.5):
        assert_same_outcome(compiled, create_covariance([ratio * THRESHOLD, *np.ones(order - 1)]))
