"""The Cholesky factor of a covariance matrix, with the errors of `scipy.stats.multivariate_normal`.

SciPy compares the smallest eigenvalue with `RELATIVE_THRESHOLD` times the largest. That comparison is made here by
factoring shifted matrices, so that a kernel on small matrices needs no LAPACK and its loops can still run in parallel.
"""

import math
from collections.abc import Sequence

import numpy as np

from jitgrad.ir.control import branch, repeat_while, when
from jitgrad.ir.poly import Poly
from jitgrad.ir.values import FALSE, FLOAT, TRUE, Atom
from jitgrad.library.linalg_scipy import checked_dtype, returned, square
from jitgrad.ops import arithmetic as op, linalg
from jitgrad.ops.linalg_stacks import diagonal, from_lower, on_diagonal
from jitgrad.ops.reductions import reduce_max, reduce_min, reduce_sum
from jitgrad.ops.transcendental import log
from jitgrad.tracing.state import require
from jitgrad.tracing.values import Array, Scalar, scalar

RELATIVE_THRESHOLD = 1e6 * float(np.finfo(FLOAT).eps)
# Rounding makes an eigenvalue at the threshold uncertain by one part in 10**6, so more steps would add nothing.
BISECTION_STEPS = 30
SINGULAR_MESSAGE = (
    "When `allow_singular is False`, the input matrix must be symmetric positive definite. The smallest eigenvalue of "
    f"`cov` is at most {RELATIVE_THRESHOLD:.1e} times the largest; add a small multiple of the identity to it."
)


def _are_eigenvalues_above(a: Atom, bound: Atom) -> Atom:
    return reduce_min(op.less(0, diagonal(linalg.cholesky(op.select(on_diagonal(a.shape), a - bound, a)))))


def _is_determinant_sufficient(a: Atom, log_determinant: Atom) -> Atom:
    """A test in O(n) operations, which is false if `log_determinant` is NaN.

    The largest eigenvalue is at most the trace. The product of any n - 1 is below e * (trace / n) ** (n - 1).
    """
    order = op.cast(a.shape[0], FLOAT)
    log_ratio_bound = log_determinant - order * log(reduce_sum(diagonal(a)) / order) - log(order) - 1
    return op.less(math.log(RELATIVE_THRESHOLD), log_ratio_bound)


def _bisect_largest_eigenvalue(a: Atom, lower: Atom, upper: Atom) -> tuple[Atom, Atom]:
    middle = 0.5 * lower + 0.5 * upper
    is_below_middle = _are_eigenvalues_above(-a, -middle)
    return op.select(is_below_middle, lower, middle), op.select(is_below_middle, middle, upper)


def _check_eigenvalues(a: Atom, has_factor: Atom) -> None:
    """Bisect for the largest eigenvalue until the smallest is known to exceed the threshold: usually at once."""

    def test_and_bisect(step: Poly, lower: Atom, upper: Atom, _: Atom) -> tuple[Atom, Sequence[Atom]]:
        is_definite = _are_eigenvalues_above(a, RELATIVE_THRESHOLD * upper)
        bounds = branch(is_definite, lambda: (lower, upper), lambda: _bisect_largest_eigenvalue(a, lower, upper))
        return ~is_definite & op.less(step, BISECTION_STEPS), [*bounds, is_definite]

    def raise_error() -> None:
        is_semidefinite = op.equal(upper, 0) | _are_eigenvalues_above(a, -RELATIVE_THRESHOLD * upper)
        require(is_semidefinite, ValueError, "The input matrix must be symmetric positive semidefinite.")
        require(FALSE, np.linalg.LinAlgError, SINGULAR_MESSAGE)

    lower = op.maximum(reduce_max(diagonal(a)), 0)
    (upper,) = branch(
        has_factor,
        lambda: [reduce_sum(diagonal(a))],
        lambda: [reduce_max(reduce_sum(op.absolute(from_lower(a)), [1]))],
    )
    _, upper, is_definite = repeat_while(TRUE, test_and_bisect, [lower, upper, FALSE])
    when(~is_definite, raise_error)


def factor_covariance(cov: Array) -> tuple[Array, Scalar]:
    """The lower Cholesky factor and the log-determinant of a non-empty float64 matrix, from its lower triangle."""
    a = square(cov, checked_dtype(True, cov))
    factor = linalg.cholesky(a)
    log_determinant = 2 * reduce_sum(log(diagonal(factor)))
    has_factor = op.less(-math.inf, log_determinant)
    when(~_is_determinant_sufficient(a, log_determinant), lambda: _check_eigenvalues(a, has_factor))
    return returned(factor), scalar(log_determinant)
