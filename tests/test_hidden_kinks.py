"""Differentiable functions at points where the chain rule fails. References are closed forms or SciPy's."""

import math

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from checks import interpreted, run, sample

import jitgrad
from jitgrad.runtime import devices

WEIGHTS = sample(3, 3)


def assert_close(actual, expected, tolerance=1e-7):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.max(np.abs(expected)))


def compute_gradient(f, x, *args):
    return interpreted(jitgrad.grad(f), np.array(x, float), *args, lowers=False)


def compute_sigmoid(x):
    decay = np.exp(-np.abs(x))
    return np.where(x >= 0, 1 / (1 + decay), decay / (1 + decay))


def sum_softplus(x):
    return np.sum(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def rotate_vector(rotation):
    vector, angle = np.array([1.0, 2.0, 3.0]), np.linalg.norm(rotation)
    if angle < 1e-9:
        return vector
    axis = rotation / angle
    return (
        vector * np.cos(angle) + np.cross(axis, vector) * np.sin(angle) + axis * (axis @ vector) * (1 - np.cos(angle))
    )


def apply_matrix_function(function, a):
    values, vectors = np.linalg.eigh((a + a.T) / 2)
    return (vectors * function(values)) @ vectors.T


def iterate_to_fixed_point(parameters, guess):
    x, change = guess, 1.0
    while change > 1e-13:
        following = 0.5 * np.cos(x) * parameters[0] + parameters[1]
        change, x = abs(following - x), following
    return x


def solve_by_conjugate_gradients(diagonal):
    x, residual = np.zeros(6), np.ones(6)
    direction, size = residual.copy(), 6.0
    while size > 1e-24:
        product = diagonal * direction + 0.25 * direction.sum()
        step = size / (direction @ product)
        x, residual = x + step * direction, residual - step * product
        size, previous = residual @ residual, size
        direction = residual + size / previous * direction
    return x[0]


def find_cube_root(target):
    low, high = 0.0, target + 1
    for _ in range(60):
        middle = 0.5 * (low + high)
        if (low**3 - target) * (middle**3 - target) <= 0:
            high = middle
        else:
            low = middle
    return 0.5 * (low + high)


def find_cube_root_with_early_return(target):
    low, high = 0.0, 10.0
    while True:
        middle = low + (high - low) / 2
        residual = middle**3 - target
        if abs(residual) < 1e-12:
            return middle
        low, high = (middle, high) if residual < 0 else (low, middle)


def find_cube_roots(targets):
    low, high = np.zeros_like(targets), np.full_like(targets, 10.0)
    for _ in range(60):
        middle = (low + high) / 2
        is_low = middle**3 < targets
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return np.sum(low)


def compute_polar_factor(a):
    u, _, vt = np.linalg.svd(a)
    return u @ vt


def sum_clipped_matern(scale):
    points = scale * np.arange(3.0)
    distances = np.sqrt(np.maximum(points[:, None] ** 2 + points**2 - 2 * np.outer(points, points), 0))
    return np.sum((1 + distances) * np.exp(-distances))


GRADIENTS = {
    "sigmoid": (lambda x: compute_sigmoid(x).sum(), [0, 0, 40], [0.25, 0.25, 0]),
    "signed logarithm": (lambda x: np.sum(np.sign(x) * np.log1p(abs(x))), [0, 1], [1, 0.5]),
    "positive and negative parts": (lambda x: max(x[0], 0.0) + min(x[0], 0.0), [0], [1]),
    "order statistics": (lambda x: np.sort(x)[:2].sum() + x.max(), [1, 3, 3], [1, 1, 1]),
    "equality branch": (lambda x: 1.0 if x[0] == 0 else math.expm1(x[0]) / x[0], [0], [0.5]),
    "isclose branch": (lambda x: 1.0 if np.isclose(x[0], 1) else np.log(x[0]) / (x[0] - 1), [1], [-0.5]),
    "clamped divisor": (lambda x: x[0] * np.sin(r := np.linalg.norm(x)) / np.maximum(r, 1e-12), [0, 0], [1, 0]),
    "small angle": (lambda x: rotate_vector(x)[0], [0, 0, 0], [0, 3, -2]),
    "Taylor branch": (lambda x: 1 + x[0] / 2 if abs(x[0]) < 1e-5 else np.expm1(x[0]) / x[0], [0], [0.5]),
    "divided difference": (lambda x: np.expm1(x[0] - x[1]) / (x[0] - x[1]), [1 + 2**-50, 1], [0.5, -0.5]),
    "root of an identical zero": (lambda x: sum_clipped_matern(x[0]), [1], [-4 / math.e - 8 / math.e**2]),
    "matrix exponential": (
        lambda a: np.sum(WEIGHTS * apply_matrix_function(np.exp, a)),
        np.diag([1, 1, 2]),
        scipy.linalg.expm_frechet(np.diag([1.0, 1, 2]), (WEIGHTS + WEIGHTS.T) / 2)[1],
    ),
    "polar factor": (lambda a: np.sum(WEIGHTS * compute_polar_factor(a)), np.eye(3), (WEIGHTS - WEIGHTS.T) / 2),
    "warm start": (lambda p: iterate_to_fixed_point(p, 0.0), [2, -1], [0.5, 1]),
    "Krylov breakdown": (solve_by_conjugate_gradients, np.ones(6), (0.1 - np.eye(6)[0]) * 0.4),
    "bisection by signs": (lambda x: find_cube_root(x[0]), [8], [1 / 12]),
    "bisection with early return": (lambda x: find_cube_root_with_early_return(x[0]), [8], [1 / 12]),
    "bisection of an array": (find_cube_roots, [8, 27], [1 / 12, 1 / 27]),
    "bisection that ends at its bracket": (find_cube_roots, [2000, 27], [0, 1 / 27]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_and_directional_derivative(name):
    f, x, expected = GRADIENTS[name]
    assert_close(compute_gradient(f, x), expected)
    tangent = sample(*np.shape(x))
    along = jitgrad.jit(lambda x: jitgrad.jvp(f, (x,), (tangent,))[1])
    assert_close(interpreted(along, np.array(x, float), lowers=False), np.sum(tangent * expected), 1e-6)


def compute_matern32(offset):
    distance = np.sqrt(3 * np.sum(offset**2))
    return (1 + distance) * np.exp(-distance)


HESSIANS = {
    "softplus": (lambda w: sum_softplus(WEIGHTS @ w), [0, 0, 0], WEIGHTS.T @ WEIGHTS / 4),
    "Matern": (compute_matern32, [0, 0], -3 * np.eye(2)),
    "small angle": (lambda x: rotate_vector(x)[0], [0, 0, 0], [[0, 1, 1.5], [1, -1, 0], [1.5, 0, -1]]),
    "bisection": (lambda x: find_cube_root(x[0]), [8], [[-1 / 144]]),
    "genuine kink": (lambda x: np.linalg.norm(x) + np.sum(abs(x)), [0, 0], np.zeros((2, 2))),
}


@pytest.mark.parametrize("name", HESSIANS)
def test_hessian_in_every_form(name):
    f, x, expected = HESSIANS[name]
    x, vector = np.array(x, float), sample(len(x))
    for transformed in (jitgrad.hessian(f), jitgrad.jacrev(jitgrad.grad(f))):
        assert_close(interpreted(transformed, x, lowers=False), expected, 1e-5)
    assert_close(interpreted(jitgrad.hvp(f), x, vector, lowers=False), np.array(expected) @ vector, 1e-5)


def test_every_caller_gets_the_limit(capsys):
    def total(x):
        return compute_sigmoid(x).sum()

    def total_with_effects(x, generator):
        print("called")
        return total(x)

    gradient, x, expected = jitgrad.grad(total), np.array([0.0, 40.0]), [0.25, 0]
    assert_close(gradient(x + 1), scipy.special.expit(x + 1) * scipy.special.expit(-x - 1))
    assert gradient.cache_info().traces == 1
    assert_close(gradient(x), expected)
    assert_close(numba.njit(lambda x: gradient(x))(x), expected)
    assert_close(jitgrad.vmap(gradient)(np.stack([x, x[::-1]])), [expected, expected[::-1]])
    assert_close(jitgrad.vjp(total, x)[1](2.0)[0], [0.5, 0])
    assert_close(jitgrad.jacobian(compute_sigmoid, sparse=True)(x).diagonal(), expected)
    assert_close(jitgrad.grad(total_with_effects)(x, None), expected)
    assert capsys.readouterr().out == "called\n"


def test_a_gpu_takes_the_limit(monkeypatch):
    pytest.importorskip("numba_cuda")
    monkeypatch.setattr(devices, "is_simulated", lambda: True)
    assert_close(jitgrad.grad(lambda x: compute_sigmoid(x).sum(), device="cuda")(np.zeros(2)), [0.25, 0.25])


def test_a_limit_in_float32():
    gradient = interpreted(jitgrad.grad(lambda x: rotate_vector(x)[0]), np.zeros(3, np.float32))
    assert gradient.dtype == np.float32
    assert_close(gradient, [0, 3, -2], 1e-3)


def test_all_samples_share_a_draw():
    def total(x, generator):
        return compute_sigmoid(x * generator.normal(size=3)).sum()

    gradient = run(jitgrad.grad(total), np.zeros(3), generator := np.random.default_rng(0), compiled=True)
    reference = np.random.default_rng(0)
    assert_close(gradient, reference.normal(size=3) / 4)
    assert generator.random() == reference.random()


def test_a_discarded_nan_does_not_spread_through_a_product():
    features, weights = sample(20, 12), sample(12, 10)
    features[3, 4] = np.nan
    kept = np.delete(features, 3, axis=0)
    assert_close(compute_gradient(lambda w: np.nansum((features @ w) ** 2), weights), 2 * kept.T @ kept @ weights)


def compute_pair_energy(positions):
    distance = np.linalg.norm(positions[0] - positions[1])
    return 1e-9 / distance if distance < 1e-6 else 0.0


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: np.sum(np.where(x == 0, 1.0, 2 * x)), [0], [0]),
        (lambda x: np.sum(abs(x) + np.where(x > 0, x, 0)), [0, 1], [0, 2]),
        (lambda x: x.max() + np.sort(x)[0] * 0, [1, 1, 1], [1 / 3] * 3),
        (compute_pair_energy, [[1.0], [1 + 2**-30]], [[1e-9 * 2**60], [-1e-9 * 2**60]]),
    ],
)
def test_jumps_genuine_kinks_and_small_cutoffs_keep_the_chain_rule(f, x, expected):
    assert_close(compute_gradient(f, x), expected, 1e-14)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(np.maximum(np.maximum(x @ x, 0) @ x, 0) ** 2),
        lambda x: np.sum((x - 1) ** 2) + np.sum(abs(x)),
        lambda v: np.sum(np.maximum(v, 0) * v[::-1] + np.minimum(v, 0) * v.T) + abs(v).max(),
        lambda v: np.sum(v * np.where(v > 0, v[::-1], v.T)),
    ],
    ids=["ReLU", "L1", "flux splitting", "upwind"],
)
def test_benign_ties_have_no_markers(f):
    assert "SingularPoint" not in str(jitgrad.grad(f).lower(np.zeros((3, 3))).backward_ir)


def minimize_by_ternary_search(center):
    low, high = -5.0, 5.0
    while high - low > 1e-9:
        left, right = low + (high - low) / 3, high - (high - low) / 3
        if (left - center[0]) ** 2 < (right - center[0]) ** 2:
            high = right
        else:
            low = left
    return low


def sum_noisy_sigmoids(x):
    total = 0.0
    for _ in range(20):
        total += compute_sigmoid(x * np.random.random()).sum()
    return total


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (minimize_by_ternary_search, "narrows a bracket"),
        (sum_noisy_sigmoids, "draws random numbers"),
        (lambda x: np.log(np.exp(x - 720).sum()), "underflowed"),
        (lambda x: jitgrad.grad(lambda y: compute_sigmoid(y * (x[0] + 2)))(0.0), "could not be computed"),
    ],
)
def test_a_derivative_that_cannot_be_computed_raises(f, cause):
    with pytest.raises(jitgrad.TraceError, match=rf"(?s){cause}.*test_hidden_kinks.py:\d+"):
        compute_gradient(f, [0.0])


def test_quotient_that_a_series_replaces_near_zero_needs_no_limit():
    gradient = jitgrad.grad(lambda x: np.sum(np.where(np.abs(x) < 1e-3, 1 + x / 2 + x * x / 6, np.expm1(x) / x)))
    assert_close(gradient(np.array([0.0, 1e-12])), 0.5)
    assert gradient.cache_info().traces == 1


def test_allclose_as_convergence_test_needs_a_limit_only_from_a_warm_start():
    def relax(source, guess):
        u = guess.copy()
        for _ in range(1000):
            previous = u.copy()
            u[1:-1] = 0.25 * (previous[2:] + previous[:-2]) + source
            if np.allclose(u, previous, rtol=0, atol=1e-13):
                break
        return u[1]

    inverse = np.linalg.inv(np.eye(3) - 0.25 * (np.eye(3, k=1) + np.eye(3, k=-1)))
    gradient = jitgrad.grad(relax)
    assert_close(gradient(np.ones(3), np.zeros(5)), inverse[0])
    assert gradient.cache_info().traces == 1
    assert_close(gradient(np.ones(3), np.pad(inverse.sum(1), 1)), inverse[0], 1e-6)


def test_hat_functions_written_with_builtin_max_are_differentiable_at_collinear_nodes():
    def interpolate(x):
        total = 0.0
        for node_index in range(12):
            total += (3.0 * node_index + 1) * max(0.0, 1.0 - abs(x - node_index))
        return total

    assert_close(compute_gradient(interpolate, 4.0), 3.0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: np.expm1(x) / x, 0.5), (lambda x: x / np.expm1(2 * x), -0.5), (lambda x: np.log1p(x) / x, -0.5)],
)
@pytest.mark.parametrize("point", [1e-17, -3e-14])
def test_quotient_with_removable_singularity_is_differentiable_next_to_it(function, expected, point):
    assert_close(compute_gradient(function, point), expected)
