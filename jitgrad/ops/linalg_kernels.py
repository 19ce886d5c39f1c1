"""Factorisations and triangular algebra in place, for lowered programs: loops if small, otherwise LAPACK."""

from collections.abc import Callable
from typing import Any

from jitgrad.ir.control import repeat, when
from jitgrad.ir.poly import INT, ONE, ZERO, Poly, smaller
from jitgrad.ir.values import Atom, constant
from jitgrad.ops.arithmetic import absolute, cast, equal, less, less_equal, select
from jitgrad.ops.buffers import load
from jitgrad.ops.lapack import C_INT, Matrix, call, pointer_to, scratch
from jitgrad.ops.transcendental import sqrt

INLINE_ORDER = 8  # Up to this order, loops beat the cost of a call.
UNROLLED_ORDER = 4
BLOCK = 48


def _is_within(order: Poly, limit: int) -> bool:
    return order.constant is not None and order.constant <= limit


def _over(order: Poly, start: Poly, stop: Poly, body: Callable[..., Any], *carries: Atom) -> Any:
    """Run `body(i, *carries)` for i from `start` to `stop`, unrolled if the matrix is of a tiny order."""
    count = stop - start
    if count.constant is None or not _is_within(order, UNROLLED_ORDER):
        return repeat(count, lambda i, *values: body(start + i, *values), carries)
    for i in range(count.constant):
        carries = body(start + i, *carries) or ()
    return carries


def _less_dot(order: Poly, start: Poly, stop: Poly, total: Atom, term: Callable[[Poly], Atom]) -> Atom:
    return _over(order, start, stop, lambda k, rest: [rest - term(k)], total)[0]


def _triangle_flags(a: Matrix, lower: bool, unit: bool, as_it_is: bool) -> str:
    """Which triangle BLAS sees, whether it must transpose it to get `a` (or else `a.T`), and the diagonal."""
    return "UL"[lower == a.is_column_major] + "TN"[a.is_column_major == as_it_is] + "NU"[unit]


def _call_triangular(routine: str, a: Matrix, x: Matrix, lower: bool, unit: bool) -> None:
    flags = "RL"[x.is_column_major] + _triangle_flags(a, lower, unit, x.is_column_major)
    seen = x if x.is_column_major else x.T
    call(routine, flags, seen.rows, seen.columns, 1.0, a, x, unchanged=[a])


def solve_triangular(a: Matrix, x: Matrix, lower: bool, unit: bool = False) -> None:
    """x = inv(a) @ x"""
    n = a.rows

    def substitute(step: Poly, column: Poly) -> None:
        i = step if lower else n - 1 - step
        start, stop = (ZERO, i) if lower else (i + 1, n)
        rest = _less_dot(n, start, stop, x[i, column], lambda k: a[i, k] * x[k, column])
        x[i, column] = rest if unit else rest / a[i, i]

    if _is_within(n, INLINE_ORDER):
        repeat(x.columns, lambda column: _over(n, ZERO, n, lambda step: substitute(step, column)))
    elif x.columns == 1:
        stride = 1 if x.is_column_major else x.leading_dimension
        call("trsv", _triangle_flags(a, lower, unit, True), n, a, x.pointer, stride, unchanged=[a])
    else:
        _call_triangular("trsm", a, x, lower, unit)


def multiply_triangular(a: Matrix, x: Matrix, lower: bool) -> None:
    """x = a @ x"""
    n = a.rows

    def combine(step: Poly, column: Poly) -> None:
        i = n - 1 - step if lower else step
        start, stop = (ZERO, i) if lower else (i + 1, n)
        x[i, column] = _less_dot(n, start, stop, a[i, i] * x[i, column], lambda k: -a[i, k] * x[k, column])

    if _is_within(n, INLINE_ORDER):
        repeat(x.columns, lambda column: _over(n, ZERO, n, lambda step: combine(step, column)))
    else:
        _call_triangular("trmm", a, x, lower, False)


def _subtract_product(c: Matrix, a: Matrix, b: Matrix) -> None:
    """c -= a @ b"""
    if not c.is_column_major:
        return _subtract_product(c.T, b.T, a.T)
    flags = "TN"[a.is_column_major] + "TN"[b.is_column_major]
    call("gemm", flags, c.rows, c.columns, a.columns, -1.0, a, b, 1.0, c, unchanged=[a, b])


def cholesky(a: Matrix) -> None:
    """Factor the lower triangle. If that fails, the diagonal gets an entry that is zero or negative."""
    n = a.rows

    def column(j: Poly) -> None:
        def reduced(i: Poly) -> Atom:
            return _less_dot(n, ZERO, j, a[i, j], lambda k: a[i, k] * a[j, k])

        def scale(i: Poly) -> None:
            a[i, j] = reduced(i) / root

        pivot = reduced(j)
        root = a[j, j] = select(less_equal(pivot, 0), pivot, sqrt(pivot))
        _over(n, j + 1, n, scale)

    if _is_within(n, INLINE_ORDER):
        _over(n, ZERO, n, column)
    else:
        info = scratch(1, C_INT)
        call("potrf", "UL"[a.is_column_major], n, a, info)
        # MKL also stops at a NaN pivot, and leaves the rest of the matrix unfactored.
        failed = cast(load(info.buffer, [ZERO]), INT) - 1
        when(less_equal(0, failed), lambda: a.place.store((failed, failed), constant(0, a.dtype)))


def _below_diagonal(x: Matrix, body: Callable[[Poly, Poly], None]) -> None:
    _over(x.rows, ZERO, x.rows, lambda i: _over(x.rows, ZERO, i, lambda j: body(i, j)))


def _mirror_lower(x: Matrix) -> None:
    _below_diagonal(x, lambda i, j: x.place.store((j, i), x[i, j]))


def _lower_half(x: Matrix) -> None:
    """Keep the triangle that, added to its transpose, gives the symmetric `x`."""
    _below_diagonal(x, lambda i, j: x.place.store((j, i), constant(0, x.dtype)))
    _over(x.rows, ZERO, x.rows, lambda i: x.place.store((i, i), 0.5 * x[i, i]))


def _solve_both_sides(a: Matrix, x: Matrix, lower: bool) -> None:
    """x = inv(a) @ s @ inv(a).T, where s is symmetric and has the lower triangle of x."""
    _mirror_lower(x)
    solve_triangular(a, x, lower)
    solve_triangular(a, x.T, lower)


def push_through_cholesky(factor: Matrix, x: Matrix) -> None:
    """Turn a change in the lower triangle of a matrix into the change in its factor."""
    _solve_both_sides(factor, x, lower=True)
    _lower_half(x)
    multiply_triangular(factor, x, lower=True)


def pull_through_cholesky(factor: Matrix, x: Matrix) -> None:
    """The transpose of `push_through_cholesky`, for an `x` that is zero above the diagonal.

    A large one runs the blocked factorisation backwards, in 2n³/3 operations where the formula takes 3n³.
    """
    n = factor.rows

    def by_formula(triangle: Matrix, square: Matrix) -> None:
        multiply_triangular(triangle.T, square, lower=False)
        _solve_both_sides(triangle.T, square, lower=False)

    def block_column(step: Poly) -> None:
        stop = n - BLOCK * step
        width = smaller(stop, Poly.of(BLOCK))
        start = stop - width
        (left, d_left), (diagonal, d_diagonal), (corner, d_corner), (below, d_below) = (
            (factor.block(*where), x.block(*where))
            for where in (
                (start, ZERO, width, start),
                (start, start, width, width),
                (stop, ZERO, n - stop, start),
                (stop, start, n - stop, width),
            )
        )
        solve_triangular(diagonal.T, d_below.T, lower=False)
        _subtract_product(d_corner, d_below, left)
        _subtract_product(d_diagonal, d_below.T, below)
        by_formula(diagonal, d_diagonal)
        _subtract_product(d_left, d_below.T, corner)
        _subtract_product(d_left, d_diagonal, left)
        _lower_half(d_diagonal)

    if _is_within(n, BLOCK):
        by_formula(factor, x)
        _lower_half(x)
    else:
        repeat((n + BLOCK - 1) // BLOCK, block_column)


def _swap_rows(x: Matrix, i: Poly, j: Poly) -> None:
    """Row `j` depends on data, and is not above row `i`."""

    def swap(column: Poly) -> None:
        x[i, column], x[j, column] = x[j, column], x[i, column]

    def swap_by_selection(column: Poly) -> None:
        for k in map(Poly.of, range(i.offset + 1, x.rows.offset)):
            chosen, upper, lower = equal(j, k), x[i, column], x[k, column]
            x[i, column], x[k, column] = select(chosen, lower, upper), select(chosen, upper, lower)

    # With every address a constant, a tiny matrix stays in registers.
    _over(x.columns, ZERO, x.columns, swap_by_selection if _is_within(x.rows, UNROLLED_ORDER) else swap)


def lu(a: Matrix, pivots: Any) -> None:
    """Factor a column-major matrix with partial pivoting. Step i swaps row i with row `pivots[i] - 1`."""
    n = a.rows

    def eliminate(j: Poly) -> None:
        def compare(i: Poly, best: Poly, largest: Atom) -> list[Atom]:
            wins = less(largest, size := absolute(a[i, j]))
            return [select(wins, i, best), select(wins, size, largest)]

        def reduce_row(i: Poly) -> None:
            # Dividing, unlike multiplying by the reciprocal, cancels equal rows exactly.
            ratio = a[i, j] = a[i, j] / divisor
            _over(n, j + 1, n, lambda k: a.place.store((i, k), a[i, k] - ratio * a[j, k]))

        best, _ = _over(n, j + 1, n, compare, j, absolute(a[j, j]))
        pivots.store([j], cast(best + 1, C_INT))
        _swap_rows(a, j, best)
        divisor = select(equal(a[j, j], 0), 1, a[j, j])
        _over(n, j + 1, n, reduce_row)

    if _is_within(n, INLINE_ORDER):
        _over(n, ZERO, n, eliminate)
    else:
        # `info` reports only a zero pivot, which stays on the diagonal.
        call("getrf", "", n, n, a, pointer_to(pivots), scratch(1, C_INT))


def solve_lu(a: Matrix, pivot: Callable[[Poly], Atom], x: Matrix, transposed: bool) -> None:
    n = a.rows

    def swap(i: Poly) -> None:
        _swap_rows(x, i, cast(pivot(i), INT) - 1)

    if _is_within(n, UNROLLED_ORDER) and x.columns != 1:
        repeat(x.columns, lambda column: solve_lu(a, pivot, x.block(ZERO, column, n, ONE), transposed))
    elif transposed:
        solve_triangular(a.T, x, lower=True)
        solve_triangular(a.T, x, lower=False, unit=True)
        _over(n, ONE, n, lambda step: swap(n - 1 - step))
    else:
        _over(n, ZERO, n - 1, swap)
        solve_triangular(a, x, lower=True, unit=True)
        solve_triangular(a, x, lower=False)
