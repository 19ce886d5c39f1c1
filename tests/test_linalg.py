"""numpy.linalg and scipy.linalg: values against the real ones, and gradients against differences."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg as sl
from checks import assert_same, check_gradient, check_value, differences, interpreted
from numpy.linalg import LinAlgError

import jitgrad
from jitgrad.ir.interpreter import interpret
from jitgrad.ir.nodes import walk

la = np.linalg


def noise(*shape, seed=1):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def dominant(*shape):
    """Not symmetric, so reading the wrong triangle shows, but positive definite whichever is read."""
    n = shape[-1]
    return noise(*shape, seed=0) + np.eye(*shape[-2:]) * (2 * np.sqrt(n) + 1 + np.arange(n))


def pivoted(*shape):
    return np.roll(dominant(*shape), 1, axis=-2) / shape[-1]


def weighted(f):
    """A scalar that depends on every element of every result, each with a weight of its own."""

    def total(*args):
        results = f(*args)
        parts = results if isinstance(results, tuple) else (results,)
        return sum(np.sum(np.ravel(part) * np.cos(1.0 + np.arange(np.size(part)))) for part in parts)

    return total


def check(f, *args, compiled=False):
    check_value(f, *args, compiled=compiled)
    check_gradient(weighted(f), *args, compiled=compiled)


OF_SQUARES = {
    "inv": (lambda a: la.inv(a), pivoted),
    "det": (lambda a: la.det(a), pivoted),
    "slogdet": (lambda a: la.slogdet(a), pivoted),
    "solve": (lambda a: la.solve(a, np.sin(a[..., :2])), pivoted),
    "cholesky": (lambda a: la.cholesky(a), dominant),
    "cholesky upper": (lambda a: la.cholesky(a, upper=True), dominant),
    "eigh": (lambda a: la.eigh(a), dominant),
    "eigh upper": (lambda a: la.eigh(a, UPLO="U"), dominant),
    "eigvalsh": (lambda a: la.eigvalsh(a), dominant),
    "svd": (lambda a: la.svd(a), pivoted),
    "qr": (lambda a: la.qr(a), pivoted),
    "matrix_power": (lambda a: la.matrix_power(a, -3), pivoted),
    "expm": (lambda a: sl.expm(3 * a), pivoted),
    "solve_triangular": (lambda a: sl.solve_triangular(a, np.sin(a[..., :2])), dominant),
}


# Small orders are unrolled up to 4 and loops up to 8; larger ones are symbols, and go to LAPACK.
INLINED = ["inv", "det", "slogdet", "solve", "cholesky", "solve_triangular"]
CASES = [(name, shape) for name in OF_SQUARES for shape in [(2, 2, 2), (9, 9)]]
CASES += [(name, shape) for name in INLINED for shape in [(1, 1), (3, 3), (5, 5)]]


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_functions_of_square_matrices(name, shape):
    f, make = OF_SQUARES[name]
    check(f, make(*shape))


@pytest.mark.parametrize("name", OF_SQUARES)
@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3)], ids=str)
def test_empty_matrices_and_stacks(name, shape):
    if name != "solve_triangular" or len(shape) == 2:  # SciPy refuses an empty stack.
        check_value(OF_SQUARES[name][0], np.zeros(shape))


def test_integers_become_float64():
    check_value(lambda a: (la.inv(a), la.det(a), la.cholesky(a), la.matrix_power(a, 5)), np.array([[4, 1], [2, 3]]))


@pytest.mark.parametrize("n", [3, 9])
def test_nan_spreads_without_an_error(n):
    a = dominant(n, n)
    a[1, 1] = np.nan
    check_value(lambda a: (la.cholesky(a), la.det(a), la.slogdet(a).logabsdet), a)


def test_results_are_new_arrays():
    def f(a):
        first, second = la.cholesky(a), la.cholesky(a)
        first[0] = 5
        a[1] *= 2
        return first, second, la.cholesky(a)

    check_value(f, dominant(9, 9))


def test_numpy_works_in_float64_on_float32():
    hilbert = sl.hilbert(5).astype(np.float32)
    check_value(lambda a: la.inv(a), hilbert)


@pytest.mark.parametrize(
    ("left", "right"), [((3, 3), (3,)), ((2, 3, 3), (3,)), ((9, 9), (2, 9, 2)), ((2, 1, 2, 2), (3, 2, 1))], ids=str
)
def test_solve_broadcasts(left, right):
    check(lambda a, b: la.solve(a, b), pivoted(*left), noise(*right))
    check_gradient(weighted(lambda b, a: la.solve(a, b)), noise(*right), pivoted(*left))


@pytest.mark.parametrize("n", [3, 9])
@pytest.mark.parametrize(("lower", "trans", "unit"), [(True, 0, False), (False, "T", False), (True, 1, True)])
def test_solve_triangular_reads_one_triangle(n, lower, trans, unit):
    def f(a):
        return sl.solve_triangular(a, a[0], trans, lower, unit), sl.solve_triangular(a.T, a[:, :2], trans, lower, unit)

    check(f, dominant(n, n))


@pytest.mark.parametrize(("n", "lower"), [(3, False), (3, True), (9, False)])
def test_cho_factor_and_cho_solve(n, lower):
    def f(a, b):
        factor = sl.cho_factor(a, lower=lower)
        triangle = np.tril if lower else np.triu  # SciPy leaves the other one unspecified.
        return triangle(factor[0]), sl.cho_solve(factor, b), sl.cholesky(a, lower=lower)

    check(f, dominant(n, n), noise(n))


@pytest.mark.parametrize("structure", [None, "pos", "sym", "lower triangular", "upper triangular"])
@pytest.mark.parametrize("flag", [False, True])
def test_scipy_solve_and_inv(structure, flag):
    def f(a, b):
        return sl.solve(a, b, lower=flag, assume_a=structure, transposed=flag), sl.inv(
            a, assume_a=structure, lower=flag
        )

    check_value(f, dominant(3, 3), noise(3))


def test_scipy_decompositions():
    def f(a):
        thin = sl.qr(a[:, :2], mode="economic")
        return *sl.eigh(a, driver="evd"), sl.eigvalsh(a, lower=False), *sl.svd(a), *thin, sl.pinv(a[:2]), sl.det(a)

    check_value(f, dominant(9, 9))


@pytest.mark.parametrize("lower", [False, True])
def test_scipy_eigh_plain_and_generalised(lower):
    check(lambda a: sl.eigh(np.sin(a), a, lower=lower), dominant(9, 9))
    check_value(lambda a: sl.eigh(a, lower=lower), dominant(9, 9))
    # The default driver's signs flip at the slightest change.
    check_gradient(weighted(lambda a: sl.eigh(a, lower=lower)[1] ** 2), dominant(9, 9))


@pytest.mark.parametrize(("widths", "right"), [((1, 1), (10,)), ((2, 1), (4, 2)), ((0, 2), (10, 2))], ids=str)
def test_solve_banded(widths, right):
    band = 2 + noise(sum(widths) + 1, right[0])
    check(lambda ab, b: sl.solve_banded(widths, ab, b), band, noise(*right))
    check_gradient(weighted(lambda b, ab: sl.solve_banded(widths, ab, b)), noise(*right), band)


@pytest.mark.parametrize("shape", [(11, 9), (2, 2, 9)], ids=str)
def test_rectangular_decompositions(shape):
    check(lambda a: (*la.svd(a, full_matrices=False), la.svdvals(a)), noise(*shape))
    check(lambda a: (*la.qr(a), la.qr(a, mode="r"), la.pinv(a)), noise(*shape))


@pytest.mark.parametrize("shape", [(4, 2), (2, 4)], ids=str)
def test_full_svd_has_a_gradient_except_in_its_completed_basis(shape):
    a, small, large = noise(*shape), *((2, 0) if shape[0] > shape[1] else (0, 2))
    check_value(lambda a: la.svd(a), a)
    check(lambda a: (la.svd(a).S, la.svd(a)[small]), a)
    with pytest.raises(jitgrad.TraceError, match="full_matrices=False"):
        interpreted(jitgrad.grad(lambda a: la.svd(a)[large].sum()), a)


@pytest.mark.parametrize(("left", "right"), [((5, 2), (5,)), ((10, 3), (10, 2)), ((2, 4), (2,))], ids=str)
def test_lstsq(left, right):
    check(lambda a, b: la.lstsq(a, b), noise(*left), noise(*right, seed=2))
    check_value(lambda a, b: (*sl.lstsq(a, b), *la.lstsq(a, b, rcond=-1)), noise(*left), noise(*right, seed=2))


def test_lstsq_fits_closely_however_ill_conditioned():
    a = np.vander(np.linspace(0, 1, 30), 15)
    check_value(lambda a, b: a @ la.lstsq(a, b)[0], a, a.sum(1))


def test_the_condition_number_of_a_singular_matrix_is_infinite():
    check_value(lambda a: (la.cond(a), la.cond(a, 1)), np.zeros((3, 3)))


def test_lu_factors_have_second_derivatives_and_may_come_from_outside():
    check_second_derivative(lambda a: sl.lu_solve(sl.lu_factor(a), a[0] ** 2), pivoted(3, 3))
    check(lambda b, factors: sl.lu_solve(factors, b), noise(9), sl.lu_factor(pivoted(9, 9)), compiled=True)
    with pytest.raises(IndexError):
        interpreted(jitgrad.jit(lambda a, pivots: sl.lu_solve((a, pivots), a)), np.eye(2), np.array([0, 2]))


def test_matrix_rank():
    stack = np.stack([singular(4, 1), singular(4, 2), pivoted(4, 4)])
    check_value(lambda a: (la.matrix_rank(a), la.matrix_rank(a[2], 1.5), la.matrix_rank(a, rtol=0.5)), stack)


def test_least_squares_at_deficient_rank_and_equal_singular_values():
    def of_rank_two(x, y, b):
        return la.lstsq(x @ y, b, rcond=1e-10)[:3]

    check(of_rank_two, noise(5, 2), noise(2, 4, seed=2), noise(5, seed=3))
    check(lambda a: la.pinv(a), np.eye(4, 3))


@pytest.mark.parametrize("shape", [(4, 3), (3, 4)], ids=str)
def test_pinv_gradient_allows_for_truncation(shape):
    a = noise(*shape)
    values = la.svdvals(a)
    check(lambda a, cutoff: la.pinv(a, cutoff), a, float(values[1:].mean() / values[0]))


@pytest.mark.parametrize("n", [0, 1, 2, 6])
def test_matrix_power(n):
    check(lambda a: la.matrix_power(a, n), noise(3, 3))


def test_multi_dot():
    check(lambda a, b, v: la.multi_dot([a, b, b.T, v]), noise(3, 4), noise(4, 9), noise(4))
    check(lambda a, v: la.multi_dot([v, a, v]), noise(3, 3), noise(3))


def test_multi_dot_multiplies_by_the_vector_first():
    lowered = jitgrad.jit(lambda a, v: la.multi_dot([a, a, a, v])).lower(noise(20, 20), noise(20))
    assert "matmul" not in [node.op.name for node in walk(lowered.forward_ir.body.nodes)]


@pytest.mark.parametrize("a", [np.zeros((2, 2)), np.array([[1, 1e8], [0, -1.0]]), noise(2, 3, 3) * [[[0.01]], [[30]]]])
def test_expm_at_all_scales(a):
    check_value(lambda a: sl.expm(a), a)


def singular(n, lost):
    a = pivoted(n, n)
    a[1 : 1 + lost] = a[0]
    return a


SINGULAR = [np.array([[1.0, 2], [4, 8]]), np.zeros((3, 3)), np.eye(5, k=1), singular(4, 1), singular(4, 2)]
SINGULAR += [singular(9, 1), np.arange(16.0).reshape(4, 4) / 7, np.stack([singular(4, 1), pivoted(4, 4)])]


@pytest.mark.parametrize("a", SINGULAR)
def test_det_has_a_gradient_at_singular_matrices(a):
    # det is linear in each element, so a large step is exact.
    expected = differences(lambda a: np.sum(la.det(a)), a, step=1)
    gradient = interpreted(jitgrad.grad(lambda a: np.sum(la.det(a))), a)
    np.testing.assert_allclose(gradient, expected, atol=1e-12 * max(1, np.abs(expected).max()))


def test_slogdet_of_a_singular_matrix():
    check_value(lambda a: la.slogdet(a), singular(3, 1))


def evaluated(gradient, a):
    """On the array program alone, which is much quicker than checking its lowering too."""
    lowered = gradient.lower(a)
    return interpret(lowered.backward_ir, lowered.staged.trace.example)[0]


def check_second_derivative(f, a):
    gradient = jitgrad.grad(weighted(f))
    along = noise(*a.shape, seed=5)
    product = evaluated(jitgrad.grad(lambda a: np.sum(gradient(a) * along)), a)
    ahead, behind = (evaluated(gradient, a + step * along) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(product, (ahead - behind) / 2e-5, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", OF_SQUARES)
def test_second_derivatives(name):
    f, make = OF_SQUARES[name]
    check_second_derivative(f, make(3, 3))


def test_second_derivatives_of_other_shapes():
    check_second_derivative(lambda a: (la.pinv(a), la.svd(a).Vh), noise(3, 2))
    check_second_derivative(lambda ab: sl.solve_banded((1, 1), ab, ab[0]), 2 + noise(3, 4))


@pytest.mark.parametrize("a", [singular(4, 1), singular(4, 2), np.eye(4)])
def test_second_derivative_of_det(a):
    check_second_derivative(lambda a: la.det(a), a)


def test_a_simple_eigenvector_has_a_gradient_although_others_are_degenerate():
    check(lambda a: la.eigh(a).eigenvectors[:, 0] ** 2 + la.eigh(a).eigenvectors[:, 0] ** 3, np.diag([1.0, 3, 3]))


def test_eigenvalues_that_differ_by_rounding_give_the_right_gradient():
    def root(a):
        values, vectors = la.eigh(a)
        return (vectors * np.sqrt(values)) @ vectors.T

    q = la.qr(noise(3, 3)).Q
    check_gradient(weighted(root), q * [1, 3, 3] @ q.T)


def test_the_triangle_that_cholesky_ignores_contributes_exactly_zero():
    gradient = interpreted(jitgrad.grad(lambda a: la.cholesky(np.sqrt(a)).sum()), np.array([[4.0, 0], [1, 9]]))
    assert gradient[0, 1] == 0


@pytest.mark.parametrize(("f", "routine"), [(la.eigvalsh, "dsyevd"), (la.svdvals, "dgesdd")])
def test_vectors_are_computed_once_and_only_for_the_gradient(f, routine):
    def jobs(transform):
        nodes = walk(transform(lambda a: f(a).max()).lower(noise(9, 9)).optimized_ir.body.nodes)
        return [node.attrs["flags"][0] != "N" for node in nodes if node.attrs.get("routine") == routine]

    # The first call of each pair asks for the size of the workspace.
    assert (jobs(jitgrad.jit), jobs(jitgrad.value_and_grad)) == ([False, False], [True, True])


def test_blocked_cholesky_gradient_against_the_closed_form():
    gradient = jitgrad.grad(gaussian_loss)
    for n in (20, 96, 131):
        a, y = dominant(n, n), noise(n)
        inverse = la.inv(np.tril(a) + np.tril(a, -1).T)
        symmetric = inverse - np.outer(inverse @ y, inverse @ y)
        assert_same(gradient(a, y), np.tril(symmetric) + np.tril(symmetric, -1))
    assert gradient.cache_info().traces == 1


def gaussian_loss(a, y):
    factor = la.cholesky(a)
    z = sl.solve_triangular(factor, y, lower=True)
    return z @ z + 2 * np.sum(np.log(np.diag(factor)))


def test_one_factorisation_serves_solve_inv_slogdet_and_their_gradient():
    def f(a, b):
        return b @ la.solve(a, b) + la.slogdet(a)[1] + np.trace(la.inv(a))

    assert jitgrad.grad(f).lower(dominant(20, 20), noise(20)).source.count("getrf") == 1


def in_a_loop(a, rows):
    total = 0.0
    for row in rows:
        a = a + 0.1 * np.outer(row, la.solve(a, row))
        if row[0] > 0:
            total += la.slogdet(a)[1] + la.cholesky(a)[-1, 0] + la.eigvalsh(a)[0]
    return total


@pytest.mark.parametrize("n", [5, 9])
def test_compiled_in_a_loop(n):
    check_gradient(in_a_loop, dominant(n, n), noise(10, n), compiled=True)


def test_compiled_decompositions():
    def f(a):
        band = 3 + a[0, :3]
        return *la.eigh(a[:, 1:]), *la.svd(a), *la.qr(a), sl.solve_banded((1, 1), band, a[1, 1:]), la.det(a[:, 1:])

    check_value(f, noise(2, 10, 9), compiled=True)
    check_value(lambda a: (sl.cholesky(a), sl.solve(a, a[0]), sl.svdvals(a)), np.float32(dominant(9, 9)), compiled=True)


def complex_matrix(*shape):
    return pivoted(*shape) + 0.3j * noise(*shape, seed=3)


def test_compiled_on_complex_numbers():
    def f(a):
        return np.sum(np.sin(la.solve(a, a[0] ** 2) + la.det(a / 3))).real

    check_gradient(f, complex_matrix(9, 9), compiled=True)


def test_complex_matrices_that_are_singular_or_read_in_part():
    a = complex_matrix(3, 3)
    check_value(lambda a: [sl.solve(a, a[0], side, assume_a=kind) for side in (0, 1) for kind in ("her", "sym")], a)
    check_value(lambda a: (sl.solve_triangular(a, a, "T", unit_diagonal=True), sl.cho_solve((a, False), a)), a)
    a[1] = 0
    check_value(lambda a: (la.det(a), la.slogdet(a), la.matrix_rank(a), la.pinv(a)), a)
    with pytest.raises(LinAlgError):
        interpreted(jitgrad.jit(lambda a: la.inv(a)), a)


@pytest.mark.parametrize("lower", [False, True])
def test_complex_eigenvectors_have_the_phases_of_lapack(lower):
    def f(a):
        return *la.eigh(a, "UL"[lower]), *sl.eigh(a[0], lower=lower), *sl.eigh(a[0].astype(np.complex64), driver="evd")

    check_value(f, complex_matrix(2, 9, 9), compiled=lower)
    check_gradient(lambda a: np.sum(np.sin(la.eigh(a, "UL"[lower])[1]).imag), complex_matrix(3, 3))


def test_a_complex_eigenvector_with_a_zero_in_it_has_a_gradient():
    a = np.array([[1, 0, 0], [0, 2, -1j], [0, 1j, 4]])
    check_gradient(lambda a: np.sum(abs(np.dot([1, 2, 3j], la.eigh(a)[1])) ** 4), a + 1e-13)


def test_second_derivative_of_a_complex_determinant():
    check_second_derivative(lambda a: (la.det(a + 1j * a.T**2).real, la.slogdet(a + 1j).sign.imag), pivoted(3, 3))


def expand_determinant(a):
    """Leibniz's formula, a polynomial whose derivatives need no special rule."""
    total = 0j
    for order in itertools.permutations(range(len(a))):
        inversion_count = sum([int(i > j) for i, j in itertools.combinations(order, 2)])
        total = total + (-1) ** inversion_count * math.prod([a[i, j] for i, j in enumerate(order)])
    return total


@pytest.mark.parametrize("rank", range(5))
def test_derivatives_of_a_complex_determinant_at_any_rank(rank):
    left, right = complex_matrix(4, 4)[:, :rank], complex_matrix(4, 4).conj()[:rank]
    direction = noise(4, 4, seed=4) + 1j * noise(4, 4, seed=5)

    def compute_derivatives(det, a):
        gradient = jitgrad.grad(lambda a: (det(a) * (1 + 2j)).real)
        second = jitgrad.grad(lambda a: np.vdot(direction, gradient(a)).real)
        return interpreted(gradient, a, lowers=False), interpreted(second, a, lowers=False)

    # Rounding leaves the first matrix nearly singular. The second is exactly singular.
    for a in (left @ right, np.hstack([np.zeros((4, 4 - rank)), left])):
        assert_same(compute_derivatives(la.det, a), compute_derivatives(expand_determinant, a), scale=1)


@pytest.mark.parametrize("rank", range(5))
@pytest.mark.parametrize("convert", [np.real, np.asarray])
def test_the_third_derivative_of_det_is_right_or_nan(convert, rank):
    direction = noise(4, 4, seed=4)

    def compute_third_derivative(det, a):
        first = jitgrad.grad(lambda a: det(a).real)
        second = jitgrad.grad(lambda a: np.vdot(direction, first(a)).real)
        return interpreted(jitgrad.grad(lambda a: np.vdot(direction.T, second(a)).real), a, lowers=False)

    columns = convert(complex_matrix(4, 4))[:, :rank]
    for a in (columns @ columns.T, np.hstack([np.zeros((4, 4 - rank)), columns])):
        actual = compute_third_derivative(la.det, a)
        if rank == 4 or not np.isnan(actual).all():
            assert_same(actual, compute_third_derivative(expand_determinant, a))


def test_compiled_gradient_of_complex_determinants_of_which_one_is_singular():
    stack = np.stack([complex_matrix(3, 3), np.arange(1, 10).reshape(3, 3) * (0.3 + 0.7j), np.diag([1j, 0, 2])])
    check_gradient(lambda a: np.sum(la.det(a) * (1 + 2j)).real, stack, compiled=True)


def test_orders_that_depend_on_the_iteration():
    def minors(a):
        return sum(la.slogdet(a[:k, :k])[1] + la.cholesky(a[:k, :k]).sum() for k in range(len(a) + 1))

    check_gradient(minors, dominant(9, 9), compiled=True)


@pytest.mark.parametrize("n", [3, 9])
@pytest.mark.parametrize(
    "f", [lambda a: la.solve(a, a[0]), lambda a: la.cholesky(a), lambda a: sl.solve_triangular(a, a[0])]
)
def test_a_failed_factorisation_names_the_line_and_leaves_the_function_usable(f, n):
    good, bad = dominant(n, n), dominant(n, n)
    bad[1] = 0
    jitted = jitgrad.jit(f)
    with pytest.raises(LinAlgError, match=f"test_linalg.py:{f.__code__.co_firstlineno}"):
        jitted(bad)
    assert_same(jitted(good), f(good))


@pytest.mark.parametrize(
    ("f", "a", "error"),
    [
        (lambda a: la.inv(a), noise(2, 3), LinAlgError),
        (lambda a: la.det(a), noise(3), LinAlgError),
        (lambda a: la.solve(a, a[0, :2]), noise(3, 3), ValueError),
        (lambda a: la.cholesky(a), np.stack([np.eye(2), -np.eye(2)]), LinAlgError),
        (lambda a: la.svd(a), np.full((3, 3), np.nan), LinAlgError),
        (lambda a: sl.cholesky(a), np.array([[1, 0], [np.inf, 1]]), ValueError),
        (lambda a: sl.solve_banded((1, 1), a, a[0]), np.zeros((3, 4)), LinAlgError),
        (lambda a: sl.solve_banded((1, 2), a, a[0]), noise(3, 4), ValueError),
    ],
)
def test_bad_input_raises_as_it_does_in_numpy(f, a, error):
    with pytest.raises(error):
        f(a)
    with pytest.raises(error):
        interpreted(jitgrad.jit(f), a)


def test_importing_jitgrad_does_not_import_scipy_linalg():
    code = "import sys, jitgrad; sys.exit('scipy.linalg' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
