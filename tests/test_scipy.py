"""SciPy's functions and `jitgrad.nn`, against SciPy itself, differences and closed forms."""

import subprocess
import sys

import numpy as np
import pytest
from cases.scientific import shapes_of
from checks import assert_same, check_gradient, check_value, interpreted
from scipy import special, stats
from scipy.spatial.distance import cdist, pdist, squareform

import jitgrad
from jitgrad import nn
from jitgrad.library.families import FAMILIES
from jitgrad.library.special import COMPOSED
from jitgrad.library.stats import methods_of
from jitgrad.ops.special import SPECIAL

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
rng = np.random.default_rng(0)
X, WEIGHTS = rng.standard_normal((3, 10)), rng.uniform(0.5, 2, (3, 10))
EDGES = np.array([-np.inf, -40, -2.5, -1, -1e-9, 0, 1e-9, 0.3, 0.5 + 1e-9, 1, 2, 3.5, 40, np.inf, np.nan])
UFUNCS = sorted(SPECIAL | COMPOSED)


def assert_close(actual, expected, rtol=1e-11):
    """Element by element, so that the tails count as much as the bulk."""
    assert (np.shape(actual), actual.dtype) == (np.shape(expected), expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=rtol)


def slopes(f, x):
    return jitgrad.grad(lambda x: np.sum(f(x)))(np.array(x))


def test_importing_jitgrad_imports_no_scipy():
    subprocess.run([sys.executable, "-c", "import sys, jitgrad; assert 'scipy' not in sys.modules"], check=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_ufuncs_compiled_at_the_edges(dtype):
    ufuncs = [getattr(special, name) for name in UFUNCS]

    def every(x, first):
        return [f(*[first] * (f.nin - 1), x) for f in ufuncs]

    x, first = EDGES[1:-2].astype(dtype), np.array([[-1], [0], [0.5], [3]], dtype)
    for name, got, wanted in zip(UFUNCS, jitgrad.jit(every)(x, first), every(x, first), strict=True):
        assert got.dtype == wanted.dtype
        rtol = 1e-12 if dtype is np.float64 else 1e-5
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=np.finfo(dtype).tiny, err_msg=name)


def test_slopes_in_the_tails_and_at_zero():
    assert_close(slopes(special.log_ndtr, [-1e8, 50.0]), np.array([1e8, 0]))
    assert_close(slopes(special.erfcx, [1e8]), np.array([-1e-16 / np.sqrt(np.pi)]))
    x = np.array([-60.0, 60.0])
    assert_close(slopes(special.dawsn, x), 1 - 2 * x * special.dawsn(x), rtol=1e-10)
    assert_close(slopes(special.log_expit, [-800.0, 40.0]), np.array([1, np.exp(-40)]))
    assert_close(slopes(lambda y: special.xlogy(0, y) + special.j1(y) + special.i1e(y), [0.0]), np.array([1.0]))
    assert_close(slopes(lambda x: special.xlogy(x, 2.0), [0.0]), np.log([2]))


@pytest.mark.parametrize(
    "f",
    [
        lambda a: special.gammainc(a, 1.0),
        lambda b: special.betainc(1.0, b, 0.5),
        lambda v: special.kv(v, 1.0),
        lambda df: stats.t.cdf(1.0, df),
    ],
)
def test_a_missing_slope_is_an_error(f):
    with pytest.raises(jitgrad.TraceError, match=r"(?s)no derivative in its parameter.*test_scipy.py"):
        jitgrad.grad(f)(2.0)


def test_polygamma_compiled():
    x = np.concatenate([EDGES[1:], [-7.25, -0.5, 12, 90, 1e6]])
    orders = (1, 2, 3, 8, 25)
    for order, got in zip(orders, jitgrad.jit(lambda x: [special.polygamma(n, x) for n in orders])(x), strict=True):
        # At -0.5 and -2.5, an even order is what is left when terms cancel, in SciPy but not here.
        kept = (x % 1 != 0.5) | (x > 0) | (order % 2 == 1)
        assert_close(got[kept], special.polygamma(order, x[kept]), rtol=1e-12)


def test_a_multivariate_distribution_frozen_outside_is_read_at_each_call():
    score = jitgrad.grad(lambda x, prior: prior.logpdf(x))
    for variance in (2.0, 4.0):
        assert_same(score(np.ones(2), stats.multivariate_normal([0, 3], variance)), np.array([-1, 2]) / variance)
    assert score.cache_info().traces == 1


def test_counting_functions():
    n = np.arange(-1, 9)
    check_value(lambda n: (special.factorial(n), special.comb(n, 3), special.comb(6, n)), n)
    check_value(lambda x: x * special.factorial(5, exact=True) * special.comb(6, 2, exact=True), X)
    check_gradient(lambda x: np.sum(special.factorial(x) + special.comb(x + 2, x[0])), WEIGHTS)


@pytest.mark.parametrize(
    ("axis", "other"), [(None, 1e4 * X), (0, X.astype(np.float32)), (-1, np.arange(1, 7).reshape(2, 3)), ((0, 1), X.T)]
)
def test_softmax_family(axis, other):
    for f in (
        lambda x: special.softmax(x, axis),
        lambda x: special.log_softmax(x, axis=axis),
        lambda x: special.logsumexp(x, axis),
        lambda x: special.logsumexp(x[0], axis, b=x * x, keepdims=True),
        lambda x: special.logsumexp(x, axis, b=x, return_sign=True)[0],
    ):
        check_gradient(lambda x, f=f: np.sum(np.sin(f(x))), X)
        check_value(f, other)


def test_logsumexp_edges():
    a = np.array([[-np.inf, -np.inf], [0, -np.inf], [np.inf, 0], [np.nan, 0], [1e4, 1e4]])
    check_value(lambda a: (special.logsumexp(a, 1), special.log_softmax(a, 1)), a, compiled=True)
    check_value(lambda a: special.logsumexp(a, 1, b=[0, -2], return_sign=True), a[[0, 1, 4]], compiled=True)
    check_value(lambda a: special.logsumexp(a, 1, b=[0, 2]), a, compiled=True)
    check_value(lambda a: special.logsumexp(a, 1), np.zeros((2, 0)))
    check_value(lambda x: (special.logsumexp(x), special.logsumexp([x, 1.0])), 2.0)
    nested = slopes(lambda a: special.logsumexp(special.logsumexp(a, 1)), a[:2])
    assert_same(nested, np.array([[0.0, 0], [1, 0]]))
    check_gradient(lambda b: special.logsumexp([1.0, 0.0], b=b), np.array([0.0, 1.0]))


@pytest.mark.parametrize("name", FAMILIES)
def test_distribution_values(name):
    dist, family = getattr(stats, name), FAMILIES[name]
    methods = [getattr(dist, method) for method in methods_of(family)]
    shapes = [np.array([[shape], [1], [0], [-1]]) for shape in shapes_of(name)]
    placing = (1,) if family.is_discrete else (0, np.array([2, 2, 2, -1])[:, None, None])

    def every(x, shapes):
        return [method(x, *shapes, *placing) for method in methods]

    for method, got, wanted in zip(
        methods, interpreted(jitgrad.jit(every), EDGES, shapes), every(EDGES, shapes), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-11, atol=1e-15, err_msg=method.__name__)


@pytest.mark.parametrize("name", FAMILIES)
def test_distribution_gradients(name):
    dist, family, shapes = getattr(stats, name), FAMILIES[name], shapes_of(name)
    if family.is_discrete:
        k = np.array([-1, 0, 1, 2, 9])

        def f(p):
            frozen = dist(*shapes[:-1], p[0])
            return np.sum(frozen.pmf(k) + frozen.cdf(k) ** 2 + frozen.sf(k)) + frozen.logpmf(1) + frozen.logsf(0)

        return check_gradient(f, np.array(shapes[-1:]))

    def f(p):
        x, frozen = p[2:5], dist(*shapes, loc=p[0], scale=p[1])
        tails = np.where(x > 0, frozen.logcdf(x), 0) + frozen.logsf(x - 2) + frozen.cdf(x) ** 2 + frozen.sf(x)
        return np.sum(tails + dist.pdf(x, *p[5:], p[0], p[1]))

    check_gradient(f, np.array([-0.2, 0.3 if name == "pareto" else 2.0, -1.0, 0.4, 1.3, *shapes]))


def test_distributions_compiled_at_the_ends_of_the_support():
    t, bins = np.linspace(0, 5, 11), np.array([-np.inf, 0, 1, np.inf])

    def f(p):
        mass = stats.norm.cdf(bins, p[0], p[1])
        return stats.gamma.pdf(t, p[0], scale=p[1]).sum() + np.log(mass[1:] - mass[:-1]).sum()

    check_gradient(f, np.array([2.5, 1.2]), compiled=True)
    check_value(lambda x: (stats.norm.logcdf(x), stats.norm(1, 2).ppf(0.975)), np.float32(-1e3), compiled=True)


def test_an_undefined_density_has_an_undefined_slope_unless_it_is_discarded():
    y = np.array([1.0, np.nan])
    assert np.isnan(slopes(lambda loc: stats.norm.logpdf(y, loc), 0.0))
    assert np.isnan(slopes(lambda scale: stats.norm.logpdf(1.0, 0, scale), -1.0))
    assert slopes(lambda loc: np.where(np.isnan(y), 0, stats.norm.logpdf(y, loc)), 0.0) == 1


def test_a_distribution_frozen_outside_is_read_at_each_call():
    score = jitgrad.grad(lambda x, prior: prior.logpdf(x))
    assert score(1.0, stats.norm(0.0, scale=2.0)) == -0.25
    assert score(1.0, stats.norm(3.0, scale=1.0)) == 2
    assert score.cache_info().traces == 1
    assert score(1.0, stats.laplace(3.0, scale=1.0)) == 1


def test_a_distribution_cannot_be_returned():
    with pytest.raises(jitgrad.TraceError):
        jitgrad.jit(lambda x: stats.norm(x))(X)


def test_distance_options_and_coincident_points():
    for p in (1, 3.0, np.inf):
        check_gradient(lambda x, p: cdist(x, x, "minkowski", p=p, w=WEIGHTS[0]).sum(), X, p)
    check_gradient(lambda x: np.exp(-cdist(x, x)).sum(), X, compiled=True)
    with pytest.raises(ValueError, match="columns"):
        jitgrad.jit(lambda x: cdist(x, x[:, :1]))(X)


def test_one_kernel_serves_every_number_of_points():
    def f(x):
        return pdist(x), squareform(pdist(x)), squareform(cdist(x, x))

    compiled = jitgrad.jit(f)
    for n in (20, 33, 150):
        x = np.random.default_rng(n).standard_normal((n, 2))
        assert_same(compiled(x), f(x))
    assert compiled.cache_info().traces == 1
    check_value(f, X[:1])
    check_gradient(lambda x: np.sum(squareform(pdist(x)) @ x), X.T, compiled=True)
    for bad in (np.ones(4), np.ones((3, 3))):
        with pytest.raises(ValueError):
            jitgrad.jit(lambda x: squareform(x))(bad)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_cross_entropy(scale):
    logits, labels = scale * X, np.array([0, 9, 4])
    expected = special.logsumexp(logits, 1) - logits[np.arange(3), labels]
    assert_same(nn.sparse_softmax_cross_entropy(logits, labels), expected)
    check_value(lambda z, y: (nn.sparse_softmax_cross_entropy(z, y), nn.log_softmax(z)), logits.astype("f4"), labels)
    gradient = jitgrad.grad(lambda z, y: nn.sparse_softmax_cross_entropy(z, y).sum())(logits, labels)
    assert_same(gradient, special.softmax(logits, 1) - np.eye(10)[labels])


@pytest.mark.parametrize("transform", [lambda f: f, jitgrad.jit])
def test_cross_entropy_rejects_bad_labels(transform):
    loss = transform(lambda z, y: nn.sparse_softmax_cross_entropy(z, y))
    for labels in ([0, 10, 1], [0, -1, 1], [0], [[0, 1, 2]]):
        with pytest.raises(ValueError, match="labels must"):
            loss(X, np.array(labels))
    with pytest.raises(TypeError, match="integers"):
        loss(X, np.zeros(3))
