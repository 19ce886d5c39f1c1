"""Determinants, from an LU factorisation but with derivative rules that hold at a singular matrix too."""

from collections.abc import Callable, Sequence

import numpy as np

from jitgrad.ir.control import branch
from jitgrad.ir.poly import INT, Poly, axes
from jitgrad.ir.values import Atom, constant
from jitgrad.ops.arithmetic import absolute, cast, equal, less, maximum, not_equal, remainder, select
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import empty, index, tabulate, update
from jitgrad.ops.linalg import LU_SOLVE, lu
from jitgrad.ops.linalg_decompositions import svd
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
from jitgrad.ops.transcendental import exp, log

EXPANDED_ORDER = 3  # Up to this order, cofactors are written out as polynomials.


def _sum_last(x: Atom, count: int = 1) -> Atom:
    return reduce_sum(x, range(len(x.shape) - count, len(x.shape)))


def _entry(x: Atom, *position: int) -> Atom:
    batch = x.shape[: -len(position)]
    return index(x, (*axes(len(batch)), *map(Poly.of, position)), batch)


def _is_expanded(a: Atom) -> bool:
    return a.shape[-1].constant is not None and a.shape[-1].constant <= EXPANDED_ORDER


def _transposed_inverse(factors: Atom, pivots: Atom) -> Atom:
    return transposed(LU_SOLVE(factors, identity_like(factors), pivots, transposed=False))


def _sign_of_swaps(pivots: Atom, like: Atom, more: Atom | None = None) -> Atom:
    flips = cast(not_equal(cast(pivots, INT), tabulate(axes(len(pivots.shape))[-1] + 1, pivots.shape)), INT)
    odd = equal(remainder(_sum_last(flips if more is None else flips + cast(more, INT)), 2), 1)
    return select(odd, constant(-1, like.dtype), 1)


def _has_zero_pivot(factors: Atom) -> Atom:
    """What `getrf` reports in `info`. NumPy then gives a determinant of zero, even if other pivots are inf or NaN."""
    return reduce_max(equal(diagonal(factors), 0), [len(factors.shape) - 2])


def slogdet(a: Atom) -> tuple[Atom, Atom]:
    factors, pivots = lu(a)
    entries = diagonal(factors)
    size = select(_has_zero_pivot(factors), -np.inf, _sum_last(log(absolute(entries))))
    sign = select(equal(size, -np.inf), 0, _sign_of_swaps(pivots, a, less(entries, 0)))
    return sign, LOG_DETERMINANT(size, factors, pivots)


def _log_determinant_rule(change: Atom, result: Atom, factors: Atom, pivots: Atom) -> Atom:
    return _sum_last(transposed(change) * _transposed_inverse(factors, pivots), 2)


def det(a: Atom) -> Atom:
    factors, pivots = lu(a)
    if _is_expanded(a):
        value = _sign_of_swaps(pivots, a)
        for k in range(a.shape[-1].constant):
            value = value * _entry(factors, k, k)
        return DETERMINANT(select(_has_zero_pivot(factors), 0, value), a)
    sign, size = slogdet(a)
    return DETERMINANT(sign * exp(size), a, factors, pivots)  # A running product could overflow on the way.


def _determinant_rule(change: Atom, result: Atom, a: Atom, *factored: Atom) -> Atom:
    return _sum_last(change * (_cofactors(a, result, *factored) if factored else _expanded_cofactors(a)), 2)


def _expanded_cofactors(a: Atom) -> Atom:
    n = a.shape[-1].constant

    def minor(rows: Sequence[int], columns: Sequence[int]) -> Atom:
        if len(rows) < 2:
            return _entry(a, *rows, *columns) if rows else stretched(constant(1, a.dtype), a.shape[:-2])
        (i, k), (j, m) = rows, columns
        return _entry(a, i, j) * _entry(a, k, m) - _entry(a, i, m) * _entry(a, k, j)

    cofactors = empty(a.shape, a.dtype)
    for i, j in np.ndindex(n, n):
        value = (-1) ** (i + j) * minor(*([k for k in range(n) if k != skipped] for skipped in (i, j)))
        cofactors = update(cofactors, value, (*axes(len(a.shape) - 2), Poly.of(i), Poly.of(j)))
    return cofactors


def create_derivative_guard(a: Atom, divisors: Atom) -> Atom:
    """Zeros in the shape of `a`, whose derivative in `a` is NaN if the least of `divisors` is negligible.

    Third derivatives of `det` go through a decomposition, whose own derivative then loses all accuracy.
    """
    over, info = [len(divisors.shape) - 1], np.finfo(a.dtype)
    threshold = float(info.eps) ** 0.5 * reduce_max(divisors, over) + 2 * float(info.tiny)
    derivatives = select(per_matrix(less(reduce_min(divisors, over), threshold), a.shape), np.nan, 0)
    return DERIVATIVE_GUARD(stretched(constant(0, a.dtype), a.shape), a, cast(derivatives, a.dtype))


def _in_singular_bases(a: Atom, inner: Callable[[Atom, Atom, Atom, Atom], Atom]) -> Atom:
    """det(U V.T) U @ inner(U.T, V, log of each singular value, sum of those) @ V.T, which needs no inverse."""
    status, s, ut, v = svd(a, a.shape[-1], full=False)
    logs = log(maximum(s, float(np.finfo(a.dtype).tiny)))
    middle = inner(ut, v, logs, per_matrix(_sum_last(logs), a.shape))
    sign = per_matrix(slogdet(matmul(v, ut))[0], a.shape)
    product = sign * matmul(matmul(transposed(ut), middle), transposed(v))
    return product * per_matrix(select(equal(status, 0), constant(1, a.dtype), np.nan), a.shape)


def _cofactors(a: Atom, determinant: Atom, factors: Atom, pivots: Atom) -> Atom:
    def all_but_one(ut: Atom, v: Atom, logs: Atom, total: Atom) -> Atom:
        return select(on_diagonal(a.shape), exp(total - per_row(logs, a.shape)), 0)

    # However small a pivot is, it cancels between the determinant and the inverse. Only zero does not.
    singular = equal(determinant, 0)
    regular = per_matrix(determinant, a.shape) * _transposed_inverse(factors, pivots)
    (value,) = branch(
        reduce_max(singular),
        lambda: [select(per_matrix(singular, a.shape), _in_singular_bases(a, all_but_one), regular)],
        lambda: [regular],
    )
    return COFACTORS(value, a)


def _cofactors_rule(change: Atom, result: Atom, a: Atom) -> Atom:
    """The rule for det(a) * inv(a) would lose every digit near a singular matrix."""

    def all_but_two(ut: Atom, v: Atom, logs: Atom, total: Atom) -> Atom:
        shape, inner = a.shape, matmul(matmul(ut, change), v)
        others = exp(select(on_diagonal(shape), -np.inf, total - per_row(logs, shape) - per_column(logs, shape)))
        others = others + create_derivative_guard(a, exp(logs))
        traces = per_row(_sum_last(others * per_column(diagonal(inner), shape)), shape)
        return select(on_diagonal(shape), traces, -(others * transposed(inner)))

    return _in_singular_bases(a, all_but_two)


def _squares(*orders: int) -> list[np.ndarray]:
    return [np.roll(sample_matrices(2, n, n), 1, axis=1) / n for n in orders]


LOG_DETERMINANT = WithOwnRule(
    "log_determinant", _log_determinant_rule, lambda: [(lambda a: slogdet(a)[1], a) for a in _squares(3, 9)]
)
DETERMINANT = WithOwnRule("determinant", _determinant_rule, lambda: [(det, a) for a in _squares(2, 3, 4)])
DERIVATIVE_GUARD = WithOwnRule(
    "derivative_guard",
    lambda change, zeros, a, derivatives: per_matrix(_sum_last(change, 2), a.shape) * derivatives,
    lambda: [(lambda a: create_derivative_guard(a, absolute(diagonal(a))) + a, sample_matrices(3, 3))],
)
COFACTORS = WithOwnRule(
    "cofactors", _cofactors_rule, lambda: [(lambda a: _cofactors(a, det(a), *lu(a)), a) for a in _squares(4)]
)
