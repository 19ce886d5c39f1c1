"""Derivative rules for the determinants of complex matrices. Those of `det` hold at a singular matrix too."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jitgrad.ir.control import branch, repeat
from jitgrad.ir.poly import ZERO, Poly, axes, larger, look_up
from jitgrad.ir.values import Atom, constant
from jitgrad.ops.arithmetic import absolute, equal, less, less_equal, mul0, not_equal, select, stop_gradient
from jitgrad.ops.complex import imag, real
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import index, tabulate
from jitgrad.ops.linalg import solve
from jitgrad.ops.linalg_complex import as_real_rows, embedded, from_real_rows
from jitgrad.ops.linalg_determinants import create_derivative_guard
from jitgrad.ops.linalg_stacks import (
    WithOwnRule,
    diagonal,
    identity_like,
    on_diagonal,
    per_column,
    per_matrix,
    per_row,
    sample_matrices,
)
from jitgrad.ops.products import matmul, transposed
from jitgrad.ops.reductions import reduce_max, reduce_min, reduce_sum
from jitgrad.ops.transcendental import log

# The relative error of `det(a) * inv(a)` is about this condition number times the machine epsilon.
MAX_CONDITION = 1e5


class _Diagonalization(NamedTuple):
    """`left @ a @ right.T` is diagonal, with `pivots` on its diagonal. `sign` is `det(left) * det(right)`."""

    left: Atom
    right: Atom
    pivots: Atom
    sign: Atom

    def transform_cofactors(self, cofactors: Atom) -> Atom:
        """From the cofactors of the diagonal matrix to those of `a`."""
        return per_matrix(self.sign, cofactors.shape) * matmul(matmul(transposed(self.left), cofactors), self.right)


def _get_matrix_axes(x: Atom) -> tuple[int, int]:
    return len(x.shape) - 2, len(x.shape) - 1


def _tabulate_indices(x: Atom) -> tuple[Atom, Atom]:
    *_, i, j = axes(len(x.shape))
    return tabulate(i, x.shape), tabulate(j, x.shape)


def _compute_magnitudes(x: Atom) -> Atom:
    x = stop_gradient(x)
    return absolute(real(x)) + absolute(imag(x))


def _get_row(x: Atom, k: Poly) -> Atom:
    *batch, j = axes(len(x.shape) - 1)
    return index(x, (*batch, k, j), x.shape[:-1])


def _swap_rows(x: Atom, k: Poly, other_row: Atom) -> Atom:
    """`other_row` has one index for each matrix."""
    *batch, i, j = axes(len(x.shape))
    rows, other = tabulate(i, x.shape[:-1]), per_matrix(other_row, x.shape[:-1])
    order = select(equal(rows, k), other, select(equal(rows, other), k, rows))
    return index(x, (*batch, look_up(order, (*batch, i)), j), x.shape)


def _subtract_row(x: Atom, k: Poly, ratios: Atom) -> Atom:
    return x - per_row(ratios, x.shape) * per_column(_get_row(x, k), x.shape)


def _compute_ratios(line: Atom, k: Poly) -> Atom:
    """The elements of a row or column after its pivot at `k`, divided by the pivot. After a zero they are zero."""
    *batch, i = axes(len(line.shape))
    reciprocal = 1 / index(line, (*batch, k), line.shape[:-1])
    return mul0(select(less(k, tabulate(i, line.shape)), line, 0), per_matrix(reciprocal, line.shape))


def _diagonalize(a: Atom) -> _Diagonalization:
    """Gaussian elimination with complete pivoting, which keeps both transforms well conditioned."""

    def eliminate(k: Poly, a: Atom, left: Atom, right: Atom, sign: Atom) -> Sequence[Atom]:
        (rows, columns), over = _tabulate_indices(a), _get_matrix_axes(a)
        magnitudes = select(less_equal(k, rows) & less_equal(k, columns), _compute_magnitudes(a), -1)
        is_largest = equal(magnitudes, per_matrix(reduce_max(magnitudes, over), a.shape))
        row = reduce_max(select(is_largest, rows, k), over)
        column = reduce_max(select(is_largest & equal(rows, per_matrix(row, a.shape)), columns, k), over)
        a = _swap_rows(transposed(_swap_rows(transposed(a), k, column)), k, row)
        row_ratios, column_ratios = (_compute_ratios(_get_row(x, k), k) for x in (transposed(a), a))
        left = _subtract_row(_swap_rows(left, k, row), k, row_ratios)
        right = _subtract_row(_swap_rows(right, k, column), k, column_ratios)
        # Eliminating the rest of row `k` would change no element that is read again.
        return _subtract_row(a, k, row_ratios), left, right, select(equal(equal(row, k), equal(column, k)), sign, -sign)

    identity, one = identity_like(a), stretched(constant(1, a.dtype), a.shape[:-2])
    a, left, right, sign = repeat(a.shape[-1], eliminate, [a, identity, identity, one])
    return _Diagonalization(left, right, diagonal(a), sign)


def _multiply_other_pivots(pivots: Atom, like: Atom) -> Atom:
    """At (i, j), the product of all pivots except those at i and j."""
    rows, columns = _tabulate_indices(like)

    def multiply_by_pivot(k: Poly, product: Atom) -> list[Atom]:
        pivot = index(pivots, (*axes(len(like.shape) - 2), k), like.shape)
        return [select(not_equal(rows, k) & not_equal(columns, k), product * pivot, product)]

    return repeat(like.shape[-1], multiply_by_pivot, [stretched(constant(1, like.dtype), like.shape)])[0]


def _invert(a: Atom) -> Atom:
    return from_real_rows(solve(embedded(a), as_real_rows(identity_like(a))))


def _compute_cofactors(a: Atom, determinant: Atom) -> Atom:
    def compute_by_elimination() -> list[Atom]:
        parts = _diagonalize(a)
        return [parts.transform_cofactors(select(on_diagonal(a.shape), _multiply_other_pivots(parts.pivots, a), 0))]

    inverse = _invert(a)
    largest, largest_in_inverse = (reduce_max(_compute_magnitudes(x), _get_matrix_axes(a)) for x in (a, inverse))
    is_regular = less(largest * largest_in_inverse, MAX_CONDITION) & less(0, _compute_magnitudes(determinant))
    regular = per_matrix(determinant, a.shape) * transposed(inverse)
    return COMPLEX_COFACTORS(branch(reduce_min(is_regular), lambda: [regular], compute_by_elimination)[0], a)


def _differentiate_cofactors(change: Atom, cofactors: Atom, a: Atom) -> Atom:
    parts = _diagonalize(a)
    inner = matmul(matmul(parts.left, change), transposed(parts.right))
    others = select(on_diagonal(a.shape), 0, _multiply_other_pivots(parts.pivots, a))
    # Elimination divides by every pivot but the last.
    divisors = index(parts.pivots, axes(len(a.shape) - 1), (*a.shape[:-2], larger(a.shape[-1] - 1, ZERO)))
    others = others + create_derivative_guard(a, _compute_magnitudes(divisors))
    traces = per_row(reduce_sum(others * per_column(diagonal(inner), a.shape), [len(a.shape) - 1]), a.shape)
    return parts.transform_cofactors(select(on_diagonal(a.shape), traces, -(others * transposed(inner))))


def _differentiate_determinant(change: Atom, determinant: Atom, a: Atom) -> Atom:
    return reduce_sum(change * _compute_cofactors(a, determinant), _get_matrix_axes(a))


def _differentiate_log_determinant(change: Atom, logarithm: Atom, a: Atom) -> Atom:
    return reduce_sum(change * transposed(_invert(a)), _get_matrix_axes(a))


def _create_samples(apply: Callable[[Atom, Atom], Atom]) -> Iterable[tuple[Any, ...]]:
    """`apply(determinant, a)` emits the primitive."""

    def apply_to_matrix(a: Atom) -> Atom:
        p, q, r, s = (index(a, (Poly.of(i), Poly.of(j)), ()) for i in range(2) for j in range(2))
        return apply(p * s - q * r, a)

    yield apply_to_matrix, sample_matrices(2, 2) + 0.3j * sample_matrices(2, 2, seed=1)


COMPLEX_DETERMINANT: WithOwnRule = WithOwnRule(
    "complex_determinant", _differentiate_determinant, lambda: _create_samples(COMPLEX_DETERMINANT)
)
COMPLEX_LOG_DETERMINANT: WithOwnRule = WithOwnRule(
    "complex_log_determinant",
    _differentiate_log_determinant,
    lambda: _create_samples(lambda determinant, a: COMPLEX_LOG_DETERMINANT(log(determinant), a)),
)
COMPLEX_COFACTORS: WithOwnRule = WithOwnRule(
    "complex_cofactors",
    _differentiate_cofactors,
    lambda: _create_samples(lambda determinant, a: _compute_cofactors(a, determinant)),
)
