"""SciPy's optimisers and integrators take transformed functions as they are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, sparse

import jitgrad

START = np.array([-1.2, 1.0, 0.8, 1.1])


def rosenbrock(x, steepness, shift):
    y = x - shift
    return np.sum(steepness * (y[1:] - y[:-1] ** 2) ** 2 + (1 - y[:-1]) ** 2)


def shifted(function):
    return lambda x, *others: function(x - others[-1], *others[:-2])


OURS = {
    "jac": jitgrad.grad(rosenbrock),
    "hess": jitgrad.hessian(rosenbrock),
    "hessp": jitgrad.hvp(rosenbrock),
}
SCIPYS = {
    "jac": shifted(optimize.rosen_der),
    "hess": shifted(optimize.rosen_hess),
    "hessp": shifted(optimize.rosen_hess_prod),
}


@pytest.mark.parametrize(
    ("method", "derivatives"),
    [
        ("BFGS", "jac"),
        ("L-BFGS-B", "jac"),
        ("SLSQP", "jac"),
        ("Newton-CG", "jac hessp"),
        ("Newton-CG", "jac hess"),
        ("trust-ncg", "jac hessp"),
        ("trust-exact", "jac hess"),
        ("trust-constr", "jac hess"),
        ("trust-constr", "jac hessp"),
    ],
)
def test_minimize_ends_where_it_does_with_scipys_derivatives(method, derivatives):
    def minimum(source):
        given = {name: source[name] for name in derivatives.split()}
        return optimize.minimize(rosenbrock, START + 2, args=(100.0, 0.5), method=method, tol=1e-12, **given).x

    assert_allclose(minimum(OURS), minimum(SCIPYS), rtol=1e-6)
    assert_allclose(minimum(OURS), 1.5, rtol=1e-6)


def test_minimize_with_value_and_grad_traces_once():
    both = jitgrad.value_and_grad(rosenbrock)
    found = optimize.minimize(both, START + 2, args=(100.0, 0.5), jac=True, tol=1e-10)
    assert_allclose(found.x, 1.5, rtol=1e-9)
    assert both.cache_info().traces == 1


def test_minimize_with_a_sparse_hessian_and_a_constraint():
    def distance(x):
        return np.sum((x - np.array([3.0, 0.0, 4.0])) ** 2)

    def squared_length(x):
        return np.sum(x**2, keepdims=True)

    on_sphere = optimize.NonlinearConstraint(
        squared_length,
        1,
        1,
        jac=jitgrad.jacobian(squared_length, sparse=True),
        hess=jitgrad.hessian(lambda x, weights: weights @ squared_length(x), sparse=True),
    )
    derivatives = {"jac": jitgrad.grad(distance), "hess": jitgrad.hessian(distance, sparse=True)}
    found = optimize.minimize(distance, np.ones(3), method="trust-constr", constraints=on_sphere, **derivatives)
    assert_allclose(found.x, [0.6, 0, 0.8], atol=1e-8)


def test_minimize_over_nested_parameters():
    x = np.random.default_rng(0).normal(size=(30, 2))
    y = np.sin(x).sum(axis=1)
    start, unravel = jitgrad.ravel({"w": np.zeros(2), "b": 0.0})

    def loss(params):
        return np.sum((x @ params["w"] + params["b"] - y) ** 2)

    found = optimize.minimize(jitgrad.value_and_grad(lambda v: loss(unravel(v))), start, jac=True, tol=1e-10)
    assert_allclose(found.x, np.linalg.lstsq(np.column_stack([x, np.ones(30)]), y)[0], atol=1e-8)


def chain(x, right_side, *, weight=1.0):
    """Broyden's tridiagonal system."""
    left_side = (3 - 2 * x) * x
    left_side[1:] -= x[:-1]
    left_side[:-1] -= 2 * x[1:]
    return weight * (left_side - right_side)


ROOT = -np.linspace(0.5, 0.9, 20)
RIGHT_SIDE = chain(ROOT, 0.0)


@pytest.mark.parametrize(("method", "is_sparse"), [("trf", False), ("lm", False), ("trf", True), ("dogbox", True)])
def test_least_squares(method, is_sparse):
    jacobian = jitgrad.jacobian(chain, sparse=is_sparse)
    found = optimize.least_squares(
        jitgrad.jit(chain), -np.ones(20), jacobian, method=method, args=(RIGHT_SIDE,), kwargs={"weight": 2.0}
    )
    assert sparse.issparse(found.jac) == is_sparse
    assert_allclose(found.x, ROOT, rtol=1e-8)
    expected = np.diag(3 - 4 * found.x) - np.eye(20, k=-1) - 2 * np.eye(20, k=1)
    assert_allclose(found.jac @ np.eye(20), 2 * expected, rtol=1e-12)


def test_a_robust_loss_does_not_spoil_later_sparse_jacobians():
    jacobian = jitgrad.jacobian(chain, sparse=True)
    before = jacobian(ROOT, RIGHT_SIDE).toarray()
    found = optimize.least_squares(chain, ROOT - 0.05, jacobian, loss="soft_l1", args=(RIGHT_SIDE,))
    assert_allclose(found.x, ROOT, rtol=1e-8)
    assert_allclose(jacobian(ROOT, RIGHT_SIDE).toarray(), before, rtol=0)


@pytest.mark.parametrize("method", ["hybr", "lm"])
def test_root(method):
    found = optimize.root(jitgrad.jit(chain), -np.ones(20), (RIGHT_SIDE,), method, jitgrad.jacobian(chain), tol=1e-12)
    assert_allclose(found.x, ROOT, rtol=1e-10)


def test_newtons_and_halleys_method_on_a_number():
    def cubic(x):
        return x**3 - 2

    slope = jitgrad.grad(cubic)
    assert optimize.newton(cubic, 1.0, slope, fprime2=jitgrad.grad(slope)) == pytest.approx(2 ** (1 / 3), rel=1e-12)


def test_curve_fit():
    @jitgrad.jit
    def decay(t, size, rate):
        return size * np.exp(-rate * t)

    columns = jitgrad.jacfwd(decay, argnums=(1, 2))
    t = np.linspace(0, 2, 30)
    y = 3 * np.exp(-1.5 * t) + 0.01 * np.sin(40 * t)
    # With no starting point, SciPy counts the parameters in the signature.
    ours = optimize.curve_fit(decay, t, y, jac=lambda *args: np.column_stack(columns(*args)))
    by_hand = optimize.curve_fit(
        decay.__wrapped__, t, y, jac=lambda t, a, k: np.column_stack([np.exp(-k * t), -a * t * np.exp(-k * t)])
    )
    for got, expected in zip(ours, by_hand, strict=True):
        assert_allclose(got, expected, rtol=1e-9)


def logistic(t, y, rates):
    return rates * y * (1 - y)


@pytest.mark.parametrize(
    ("method", "is_sparse"), [("Radau", False), ("BDF", False), ("LSODA", False), ("Radau", True), ("BDF", True)]
)
def test_solve_ivp_on_a_stiff_system(method, is_sparse):
    rates, jacobian = np.geomspace(1, 1e5, 12), jitgrad.jacobian(logistic, argnums=1, sparse=is_sparse)

    def solve(slope, jac):
        return integrate.solve_ivp(slope, (0, 1), np.full(12, 0.5), method, args=(rates,), jac=jac, rtol=1e-8, atol=0)

    ours, by_hand = solve(jitgrad.jit(logistic), jacobian), solve(logistic, lambda t, y, k: np.diag(k * (1 - 2 * y)))
    assert_allclose(ours.y[:, -1], 1 / (1 + np.exp(-rates)), rtol=1e-7)
    assert ours.njev > 0
    assert ours.nfev < 1.2 * by_hand.nfev  # A wrong Jacobian would give the same answer, in many more steps.
