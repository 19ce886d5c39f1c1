"""Poles that are discarded, kinks, ties, non-finite values and rounding."""

import math

import numpy as np
import pytest
from checks import Cases, assert_same, check_value, differences, interpreted, run, sample
from scipy import linalg, special, stats
from scipy.spatial.distance import cdist, pdist

import jitgrad

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["interpreted", "compiled"])
# Each is the sum of the square roots of the positive elements, for an argument that starts with -1 and 0.
roots = Cases()


@roots
def where(x):
    return np.sum(np.where(x > 0, np.sqrt(x), 0.0))


@roots
def where_after_more_arithmetic(x):
    return np.sum(np.where(x <= 0, 0.0, np.exp(np.log(x) / 2)))


@roots
def slice_(x):
    return np.sum(np.sqrt(x)[2:])


@roots
def mask(x):
    return np.sum((x**0.5)[x > 0])


@roots
def gather(x):
    return np.sum(np.sqrt(x)[np.arange(2, len(x))])


@roots
def overwritten_slice(x):
    y = np.sqrt(x)
    y[:2] = 0.0
    return np.sum(y)


@roots
def overwritten_by_mask(x):
    y = np.sqrt(x)
    y[x <= 0] = 0.0
    return np.sum(y)


@roots
def overwritten_by_a_repeated_index(x):
    y = np.zeros(len(x))
    y[np.maximum(np.arange(len(x)), 2)] = np.sqrt(x)
    return np.sum(y)


@roots
def branch_not_taken(x):
    total = 0.0
    for value in x:
        root = np.sqrt(value)
        if value > 0:
            total += root
    return total


@roots
def loop_skips_elements(x):
    y, total = np.sqrt(x), 0.0
    for i in range(2, len(x)):
        total += y[i]
    return total


@roots
def carry_is_reset(x):
    total = 0.0
    for value in x:
        total = total + np.sqrt(value)
        if value <= 0:
            total = 0.0
    return total


@roots
def carry_is_overwritten(x):
    total = np.sqrt(x[0]) + np.sqrt(x[1])
    for i in range(2, len(x)):
        total = np.sum(np.sqrt(x[2 : i + 1]))
    return total


@roots
def loop_runs_no_times(x):
    pole, total = np.sqrt(x[1]), np.sum(np.sqrt(x[2:]))
    for _ in range(int(x[1])):
        total += pole
    return total


@roots
def list_item_is_dropped(x):
    return sum([np.sqrt(value) for value in x][2:])


@roots
def row_is_dropped_after_a_sum(x):
    return np.sum(np.sum(np.sqrt(x[:, None] * np.ones(2)), axis=1)[2:]) / 2


@roots
def smaller_side_of_maximum(x):
    return np.sum(np.maximum(np.sqrt(np.abs(x + 1) * np.abs(x) / (np.abs(x + 1) + (x < 0))), 0.5)) - 1


@roots
def discarded_in_two_different_ways(x):
    y = np.sqrt(x)
    return 0.5 * np.sum(y[2:]) + 0.5 * np.sum(np.where(x > 0, y, 0.0))


@roots.each
@pytest.mark.parametrize("length", [4, 12])
def test_discarded_pole_contributes_zero(f, length):
    x = np.arange(-1.0, length - 1)
    expected = np.sum(np.sqrt(x[2:])), np.r_[0, 0, 0.5 / np.sqrt(x[2:])]
    assert_same(interpreted(jitgrad.value_and_grad(f), x, every_pass=True), expected)


@pytest.mark.parametrize("f", [where_after_more_arithmetic, branch_not_taken, overwritten_slice])
def test_discarded_pole_in_vectorised_code(f):
    x = np.arange(-1.0, 100)
    assert_same(jitgrad.grad(f)(x), np.r_[0, 0, 0.5 / np.sqrt(x[2:])])


def test_aux_with_a_pole_contributes_zero():
    gradient, _ = interpreted(jitgrad.grad(lambda x: (np.sum(x), np.sqrt(x)), has_aux=True), np.zeros(2))
    assert_same(gradient, np.ones(2))


def test_diagonal_of_a_distance_matrix():
    def f(x):
        distances = np.sqrt((x[:, None] - x) ** 2)
        return np.sum(np.where(np.eye(len(x)) > 0, 0.0, 1 / distances))

    assert_same(jitgrad.grad(f)(np.array([0.0, 2.0])), np.array([0.5, -0.5]))


def test_second_derivative_where_the_first_cotangent_vanishes():
    def f(x):
        return np.where(x < 1, np.sin(x) ** 2, np.sqrt(x))[()]

    assert jitgrad.grad(jitgrad.grad(f))(0.0) == 2.0


@pytest.mark.parametrize(
    "f, x, slopes",
    [
        (lambda x: np.sum(abs(x)), [-2, 0, 3], [-1, 0, 1]),
        (lambda x: np.linalg.norm(x), [0, 0], [0, 0]),
        (lambda x: np.min(x), [1, 4, 1, 1, 1], [0.25, 0, 0.25, 0.25, 0.25]),
        (lambda x: np.sum(x.reshape(2, 2).max(axis=1)), [3, 3, 1, 2], [0.5, 0.5, 0, 1]),
        (lambda x: np.max(x), [-np.inf, -np.inf], [0.5, 0.5]),
        (lambda x: np.minimum(x[0], x[1]), [2, 2], [0.5, 0.5]),
        (lambda x: np.sum(np.maximum(x, x)), [2], [1]),
        (lambda x: max(x[0], x[1]) + 2 * min(x[1], x[0]), [2, 2], [1, 2]),
        (lambda x: max(x), [1, 5, 5], [0, 1, 0]),
        (lambda x: 2 * x[0] if x[0] >= 0 else 3 * x[0], [0], [2]),
        (lambda x: x[0] ** 0 + x[1] ** 1 + x[2] ** 2 + x[3] ** 3.0, [0, 0, 0, 0], [0, 1, 0, 0]),
        (lambda x: x[0] ** x[1], [0, 2], [0, 0]),
        (lambda x: x[0] ** 3, [-2], [12]),
        (lambda x: np.prod(x), [0, 2, 0], [0, 0, 0]),
        (lambda x: np.prod(x), [3, 2, 0], [0, 0, 6]),
        (lambda x: np.sum(np.tanh(x)), [-800, 800], [0, 0]),
        (lambda x: np.expm1(x[0]) * 1e17, [-40], [1e17 * math.exp(-40)]),
        (lambda x: x[0] / x[1], [1e200, 1e200], [1e-200, -1e-200]),
        (lambda x: np.sum(np.floor(x) * x), [2.5], [2]),
        (lambda x: np.sqrt(x[0]) + np.log(x[1]), [0, 0], [np.inf, np.inf]),
        (lambda x: np.cbrt(x[0]) ** 3, [0], [1]),
        (lambda x: x[0] * x[1] + x[2], [np.nan, 2, 1], [2, np.nan, 1]),
    ],
)
def test_slope_at_a_special_point(f, x, slopes):
    assert_same(interpreted(jitgrad.grad(f), np.array(x, float)), np.array(slopes, float))


def second_differences(f, x, step=1e-4):
    def mixed(a, b):
        return (f(x + a + b) - f(x + a - b) - f(x - a + b) + f(x - a - b)) / (2 * step) ** 2

    nudges = step * np.eye(len(x))
    return np.array([[mixed(a, b) for a in nudges] for b in nudges])


def hessians(f, x):
    """Forward over reverse, and reverse over reverse."""
    return [interpreted(outer(jitgrad.grad(f)), np.array(x, float)) for outer in (jitgrad.jacfwd, jitgrad.jacrev)]


I1_SLOPES = [special.ivp(1, 0.099, order) for order in range(3)]
smooth_points = {
    "logistic loss": (lambda w: np.sum(np.logaddexp(0, -np.array([[1.0, 2.0], [-3.0, 1.0]]) @ w)), [0, 0]),
    "logaddexp": (lambda x: np.logaddexp(x[0], x[1]) + np.logaddexp2(x[0], x[1]), [2, 2]),
    "expit": (lambda x: special.expit(x[0]) ** 2 + special.log_expit(x[1]), [0, 0]),
    "softmax": (lambda x: special.logsumexp(x) + special.softmax(x)[0] ** 2 + 3 * special.log_softmax(x)[1], [1, 1]),
    "zero weight": (lambda x: special.logsumexp(x[:2], b=x[2:]), [2, 1, 0, 1]),
    "zero exponent": (lambda x: x[0] ** x[1], [2, 0]),
    "zero base": (lambda x: np.sum(x ** np.array([0.0, 1.0, 2.0, 3.0])), [0, 0, 0, 0]),
    "zero among the data": (lambda x: np.sum(np.array([0.0, 2.0]) ** x[0]), [0.5]),
    "abs squared": (lambda x: abs(x[0]) ** 2 + abs(x[1]) * abs(x[1]) + (abs(x[2]) / 3) ** 2, [0, 0, 0]),
    "abs to a variable power": (lambda x: abs(x[0]) ** x[1], [0, 2]),
    "complex abs squared": (lambda x: abs(x[0] + 1j * x[1]) ** 2, [0, 0]),
    "norm squared": (lambda x: np.linalg.norm(x) ** 2 + linalg.norm(x) ** 2 + math.hypot(x[0], x[1]) ** 2, [0, 0]),
    "std squared": (lambda x: np.var(x) + np.std(x) ** 2, [1, 1]),
    "radial kernel": (lambda x: np.exp(-((cdist(x[None, :1], x[None, 1:2]) / x[2]) ** 2)).sum(), [1, 1, 2]),
    "dist squared": (lambda x: math.dist(x[:2], x[2:]) ** 2, [1, 2, 1, 2]),
    "minkowski": (lambda x: pdist(x[:4].reshape(2, 2), "minkowski", p=x[4])[0], [1, 0, 2, 0, 2]),
    "parallel vectors": (lambda x: pdist(x.reshape(2, 2), "cosine")[0], [1, 0, 2, 0]),
    "perfect correlation": (lambda x: np.corrcoef(x, np.arange(3.0))[0, 1], [1, 2, 3]),
    "on an axis": (lambda x: np.hypot(x[0], x[1]) + np.arctan2(x[0], x[1]) + 3 * np.arctan2(x[1], x[0]), [0, 2]),
    "sinc": (lambda x: np.sinc(x[0]), [0]),
    "xlogy": (lambda x: special.xlogy(x[0], x[1]) + special.xlog1py(x[0], x[1]), [0, 2]),
    "one zero factor": (lambda x: np.prod(x) + np.cumprod(x).sum(), [3, 0, 2]),
    "two zero factors": (lambda x: np.prod(x) + np.cumprod(x).sum(), [0, 2, 0]),
    "small singular det": (lambda x: np.linalg.det(x.reshape(2, 2)), [1, 2, 2, 4]),
    "singular det": (lambda x: np.linalg.det(np.diag(x) + np.diag(x[:3], 1)), [1, 0, 2, 0]),
    "shape of one": (lambda x: stats.gamma.logpdf(x[0], x[1]) + stats.beta.logpdf(x[0], x[1], x[1]), [0.5, 1]),
    "median": (lambda x: stats.cauchy.logcdf(x[0]) + stats.logistic.logpdf(x[0]) + stats.t.logpdf(*x), [0, 1]),
}


@pytest.mark.parametrize("f, x", smooth_points.values(), ids=smooth_points)
def test_hessian_where_a_smooth_function_has_a_special_case(f, x):
    for hessian in hessians(f, x):
        np.testing.assert_allclose(hessian, second_differences(f, np.array(x, float)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "f, x, expected",
    [
        (lambda x: x[0] ** x[1], [0, 2], [[2, 0], [0, 0]]),
        (lambda x: x[0] ** x[1], [0, 1], [[0, -np.inf], [-np.inf, 0]]),
        (lambda x: abs(x[0]) ** 1.5, [0], [[np.inf]]),
        (lambda x: np.hypot(x[0], x[1]), [0, 0], [[0, 0], [0, 0]]),
        (lambda x: special.j1(x[0]), [1e-12], [[-3e-12 / 8]]),
        (lambda x: special.i1(x[0]), [1e-12], [[3e-12 / 8]]),
        (lambda x: special.j1(x[0]), [0.099], [[special.jvp(1, 0.099, 2)]]),
        (lambda x: special.i1e(x[0]), [0.099], [[np.exp(-0.099) * np.dot([1, -2, 1], I1_SLOPES)]]),
    ],
)
def test_hessian_at_a_special_point(f, x, expected):
    for hessian in hessians(f, x):
        assert_same(hessian, np.array(expected, float))


@pytest.mark.parametrize(
    "f, formula, x",
    [
        (lambda x: special.gammainc(2, x[0]), lambda x: 1 - (1 + x[0]) * np.exp(-x[0]), [0]),
        (lambda x: special.betainc(2, 2, x).sum(), lambda x: np.sum(x * x * (3 - 2 * x)), [0, 1]),
        (lambda x: stats.poisson.pmf([-1, 1, 2], x[0]).sum(), lambda x: (x[0] + x[0] ** 2 / 2) * np.exp(-x[0]), [0]),
        (lambda x: stats.binom.pmf(1, 3, x).sum(), lambda x: np.sum(3 * x * (1 - x) ** 2), [0, 1]),
        (lambda x: stats.binom.pmf(1000, 2000, x[0]), lambda x: x[0] ** 1000, [0]),
        (lambda x: stats.bernoulli.pmf(1, x[0]), lambda x: x[0], [0]),
        (lambda x: stats.geom.pmf(2, x[0]), lambda x: (1 - x[0]) * x[0], [1]),
        (lambda x: stats.nbinom.pmf(1, 2, x[0]), lambda x: 2 * x[0] ** 2 * (1 - x[0]), [1]),
    ],
)
def test_derivatives_at_the_end_of_a_range(f, formula, x):
    x = np.array(x, float)
    np.testing.assert_allclose(interpreted(jitgrad.grad(f), x), differences(formula, x), atol=1e-8)
    for hessian in hessians(f, x):
        np.testing.assert_allclose(hessian, second_differences(formula, x), atol=1e-6)


def test_odd_powers_of_lengths_compile():
    def f(x):
        return np.hypot(x, 2 * x) ** 3, abs(x) ** 3, np.linalg.norm(x) ** 3, (2 * abs(x)) ** 5, abs(x) ** 1.5

    check_value(f, np.array([1.0, -2.0, -0.0]), compiled=True)


@pytest.mark.parametrize("p", [(5.0, 12.0), (3e200, 4e200), (3e-200, 4e-200), (np.nan, np.inf), (np.nan, 1.0), ()])
def test_dist_keeps_its_range(p):
    check_value(lambda p, q: math.dist(p, q), np.array(p), np.zeros(len(p)))


def test_inf_and_nan_keep_their_meaning():
    def f(x):
        arithmetic = x - x, x * 0, x / x, 0 / x, 1 / x, 1 / (0 - x), x**0.5, np.exp(x), np.log(x), np.tanh(x)
        tests = x == x, x != x, ~(x < 1), np.isnan(x), np.array([1.0 if not v < 1 else 0.0 for v in x])
        return arithmetic, tests, np.maximum(x, 0), np.max(x), np.min(x[1:]), np.sum(x[1:]), max(x), max(x[::-1])

    check_value(f, np.tile([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0], 5), compiled=True)


@both_ways
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.int8])
def test_least_integer_over_minus_one_wraps_round(dtype, compiled):
    def f(a, b):
        in_a_loop = [a[i] // b[i] for i in range(len(a))]
        return a // b, a // b[0], a[0] // b[0], divmod(a[0], b[0]), np.floor_divide(a[0], b[0]), in_a_loop

    a, b = np.tile([[np.iinfo(dtype).min, 7, 7, -7], [-1, -1, 0, 2]], 10).astype(dtype)
    check_value(f, a, b, compiled=compiled)


@both_ways
def test_integer_argument_that_becomes_minus_one(compiled):
    quotient, a = jitgrad.jit(lambda a, divisor: a[0] // divisor), np.array([-(2**63)])
    assert [run(quotient, a, divisor, compiled=compiled) for divisor in (-2, -1, 2)] == [2**62, -(2**63), -(2**62)]


@both_ways
def test_integers_are_compared_by_value(compiled):
    def f(unsigned, signed, k):
        pairs = [(unsigned[:, None], signed), (unsigned, k), (unsigned, int(signed[0])), (unsigned[1], signed[2])]
        pairs += [(x, bound) for x in (unsigned, signed) for bound in (-1, 2**63, 2**64, -(2**63) - 1)]
        return [(x == y, x != y, x < y, y < x, x >= y) for x, y in pairs]

    unsigned, signed = np.array([0, 2**53 + 1, 2**63, 2**64 - 1], np.uint64), np.array([-1, 0, 2**53, 2**63 - 1])
    check_value(f, unsigned, signed, -1, compiled=compiled)


@both_ways
def test_fractional_part_keeps_the_sign(compiled):
    check_value(lambda x: 1 / np.modf(x)[0], np.array([-np.inf, -2, -0.5, -0.0, 0, 2, np.inf]), compiled=compiled)


@both_ways
def test_reciprocal_of_an_integer_zero(compiled):
    arrays = [np.tile([0, 1, 2, -1], 10).astype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
    check_value(lambda arrays: [(np.reciprocal(a), np.reciprocal(a[0])) for a in arrays], arrays, compiled=compiled)


@both_ways
def test_special_functions_beyond_their_domains(compiled):
    def f(x):
        return special.gammaln(x), special.loggamma(x), special.kl_div(x[:, None], x), math.lgamma(x[0])

    check_value(f, np.array([-np.inf, -2, -0.0, 0, 0.5, np.inf, np.nan]), compiled=compiled)


@both_ways
def test_half_powers_that_are_not_square_roots(compiled):
    def f(x, half):
        powers = np.float_power(x, 0.5), np.array([math.pow(value, 0.5) for value in x])
        return powers, 1 / np.array(powers), x[0] ** half, math.pow(x[0], half)

    check_value(f, np.array([-np.inf, -0.0, 0, 4, np.inf]), 0.5, compiled=compiled)


def test_kahan_sum_survives():
    def kahan(x):
        total = lost = 0.0
        for value in x:
            term = value - lost
            new = total + term
            lost = (new - total) - term
            total = new
        return total

    x = np.r_[1.0, np.full(10_000, 1e-17)]
    assert jitgrad.jit(kahan)(x) == kahan(x) > 1.0


def test_arithmetic_keeps_its_order():
    def f(x):
        return (x + 1e17) - 1e17, x * 1e300 * 1e-300 * 1e-300, x * 1e-300 / 1e-310

    check_value(f, sample(20), compiled=True)


@pytest.mark.parametrize("shape, axis", [((3_000_000,), None), ((1500, 2000), None), ((2, 1_500_000), 1)], ids=str)
def test_long_float32_sums_are_accurate(shape, axis):
    data = np.full(shape, 0.1, np.float32)
    value, slope = jitgrad.value_and_grad(lambda gain: np.sum(np.sum(gain * data, axis=axis)))(np.float32(2))
    assert_same((value, slope), (np.float32(600_000), np.float32(300_000)))


@both_ways
def test_tied_maximum_of_recomputed_values(compiled):
    x = np.tile(sample(7), 6)
    gradient = run(jitgrad.grad(lambda x: np.max(np.exp(x) * 0.3 + x)), x, compiled=compiled)
    assert_same(gradient, (x == x.max()) * (0.3 * np.exp(x) + 1) / 6)
