"""The Cholesky and LU factorisations, and the solves that use them.

None of them fails. What cannot be factored leaves a pivot that shows it, for the library to check.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.ir.nodes import Attrs, Node
from jitgrad.ir.values import Atom, Var
from jitgrad.ops import linalg_kernels as kernels
from jitgrad.ops.lapack import C_INT, Matrix
from jitgrad.ops.linalg_stacks import (
    PerMatrix,
    Solve,
    WithOwnRule,
    identity_like,
    in_place,
    read_lower,
    read_transposed,
    sample_matrices,
    triangle,
)
from jitgrad.ops.products import matmul, transposed


def scipy_routine(name: str, like: np.ndarray) -> Any:
    import scipy.linalg  # Slow to import, and only the interpreter needs it.

    return scipy.linalg.get_lapack_funcs(name, (like,))


class _TriangularSolve(Solve):
    """M is the `lower` or the upper triangle of m, with ones on its diagonal if `unit`."""

    def reference(self, m: Any, b: Any, *, lower: bool, unit: bool, transposed: bool) -> Sequence[Any]:
        import scipy.linalg

        trsm = scipy.linalg.get_blas_funcs("trsm", (m,))
        return [trsm(1, m, b, lower=lower, trans_a=transposed, diag=unit) if b.size else b]

    def apply(self, change: Atom, x: Atom, attrs: Attrs) -> Atom:
        return super().apply(triangle(change, attrs["lower"], attrs["unit"]), x, attrs)

    def outer(self, left: Atom, right: Atom, attrs: Attrs) -> Atom:
        return triangle(super().outer(left, right, attrs), attrs["lower"], attrs["unit"])

    def solve_in_place(self, m: Matrix, x: Matrix, *helpers: Any, **attrs: Any) -> None:
        flipped = attrs["transposed"]
        kernels.solve_triangular(m.T if flipped else m, x, attrs["lower"] != flipped, attrs["unit"])

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield solve_triangular, sample_matrices(2, 3, 3), sample_matrices(2, 3, 2, seed=1)
        yield partial(solve_triangular, lower=False, unit=True), sample_matrices(6, 6), sample_matrices(6, 1, seed=1)
        yield partial(solve_triangular, transposed=True), sample_matrices(9, 9), sample_matrices(9, 1, seed=1)
        yield solve_triangular, sample_matrices(9, 9, dtype=np.float32), sample_matrices(9, 2, dtype=np.float32)


class _Cholesky(PerMatrix):
    """The lower factor, from the lower triangle. If there is none, the diagonal has an entry <= 0."""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, inputs[0].shape),)

    def reference(self, a: Any) -> Sequence[Any]:
        factor, info = scipy_routine("potrf", a)(a, lower=True)
        if info:
            factor[info - 1, info - 1] = 0
        return [factor]

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return CHOLESKY_CHANGE(node.result, tangents[0], transposed=False)

    def lower(self, node: Node, memory: Any) -> None:
        read = partial(read_lower, memory, node.inputs[0])
        in_place(memory, node.outputs[0], read, (), lambda at, a: kernels.cholesky(a))

    def samples(self) -> Iterable[tuple[Any, ...]]:
        for shape in ((2, 3, 3), (6, 6), (9, 9)):
            yield self, sample_matrices(*shape)
        yield self, sample_matrices(9, 9, dtype=np.float32)


class _CholeskyChange(Solve):
    """The change in a Cholesky factor m. M maps a lower triangle x to that of x m.T + m x.T.

    It is a primitive because its transpose has an algorithm several times cheaper than its formula.
    """

    reads_lower_triangle = True

    def reference(self, m: Any, b: Any, *, transposed: bool) -> Sequence[Any]:
        m, b, half = np.tril(m), np.tril(b), np.tri(len(m)) - np.eye(len(m)) / 2
        inverse = scipy_routine("trtri", m)(m, lower=True)[0]
        if transposed:
            part = half * (m.T @ b)
            return [half * (inverse.T @ (part + part.T) @ inverse)]
        return [m @ (half * (inverse @ (b + np.tril(b, -1).T) @ inverse.T))]

    def apply(self, change: Atom, x: Atom, attrs: Attrs) -> Atom:
        if attrs["transposed"]:
            return self.outer(x, triangle(change), attrs)
        product = matmul(triangle(change), transposed(x))
        return triangle(product + transposed(product))

    def outer(self, left: Atom, right: Atom, attrs: Attrs) -> Atom:
        return triangle(matmul(left + transposed(left), right))

    def solve_in_place(self, m: Matrix, x: Matrix, *helpers: Any, **attrs: Any) -> None:
        (kernels.pull_through_cholesky if attrs["transposed"] else kernels.push_through_cholesky)(m, x)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        for n, flipped in ((3, False), (3, True), (9, False), (9, True)):
            yield partial(self, transposed=flipped), sample_matrices(n, n), sample_matrices(n, n, seed=1)


class _Lu(PerMatrix):
    """The factors, transposed since LAPACK is column-major, and the pivots.

    The factors stand for the matrix: their tangent is by definition that of the transposed matrix, so a
    derivative never passes through the elimination. Only rules that know this may differentiate them.
    """

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return Var(inputs[0].dtype, inputs[0].shape, "factors"), Var(C_INT, inputs[0].shape[:-1], "pivots")

    def reference(self, a: Any) -> Sequence[Any]:
        factors, pivots, _ = scipy_routine("getrf", a)(a)
        return factors.T, pivots + 1

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return transposed(tangents[0]), None

    def lower(self, node: Node, memory: Any) -> None:
        factors, pivots = node.outputs
        read = partial(read_transposed, memory, node.inputs[0])
        in_place(memory, factors, read, [pivots], lambda at, a, swaps: kernels.lu(a.T, swaps))

    def samples(self) -> Iterable[tuple[Any, ...]]:
        for shape in ((2, 3), (6,), (9,)):
            rolled = np.roll(sample_matrices(*shape, shape[-1]), 1, axis=-2)  # So that rows are swapped.
            yield solve, rolled, sample_matrices(*shape, 2, seed=1)


class _LuSolve(Solve):
    """lu_solve(factors, b, pivots)"""

    def reference(self, m: Any, b: Any, pivots: Any, *, transposed: bool) -> Sequence[Any]:
        return [scipy_routine("getrs", m)(m.T, pivots - 1, b, trans=transposed)[0] if b.size else b]

    def apply(self, change: Atom, x: Atom, attrs: Attrs) -> Atom:
        return super().apply(transposed(change), x, attrs)

    def outer(self, left: Atom, right: Atom, attrs: Attrs) -> Atom:
        return super().outer(right, left, attrs)

    def solve_in_place(self, m: Matrix, x: Matrix, *helpers: Any, **attrs: Any) -> None:
        kernels.solve_lu(m.T, helpers[0], x, attrs["transposed"])

    def samples(self) -> Iterable[tuple[Any, ...]]:
        for n, dtype in ((3, np.float64), (9, np.float32)):
            rolled = np.roll(sample_matrices(n, n, dtype=dtype), 1, axis=0)
            yield partial(solve, transposed=True), rolled, sample_matrices(n, 1, dtype=dtype)


cholesky, lu = _Cholesky("cholesky"), _Lu("lu")
TRIANGULAR_SOLVE, LU_SOLVE = _TriangularSolve("triangular_solve"), _LuSolve("lu_solve")
CHOLESKY_CHANGE = _CholeskyChange("cholesky_change")


def solve_triangular(a: Atom, b: Atom, lower: bool = True, unit: bool = False, transposed: bool = False) -> Atom:
    return TRIANGULAR_SOLVE(a, b, lower=lower, unit=unit, transposed=transposed)


def solve(a: Atom, b: Atom, transposed: bool = False) -> Atom:
    factors, pivots = lu(a)
    return LU_SOLVE(factors, b, pivots, transposed=transposed)


def _lu_entries_rule(change: Atom, entries: Atom, permuted: Atom) -> Atom:
    """With L U = A, the matrix inv(L) dA inv(U) splits into inv(L) dL below its diagonal, and dU inv(U)."""
    left = solve_triangular(entries, change, unit=True)
    both = transposed(solve_triangular(entries, transposed(left), lower=False, transposed=True))
    unit_lower = triangle(entries, strict=True) + identity_like(entries)
    return matmul(unit_lower, triangle(both, strict=True)) + matmul(triangle(both, False), triangle(entries, False))


# The factors in one matrix, as a function of the matrix whose rows have been swapped. The sample needs no swaps.
LU_ENTRIES: WithOwnRule = WithOwnRule(
    "lu_entries", _lu_entries_rule, lambda: [(lambda a: LU_ENTRIES(transposed(lu(a)[0]), a), sample_matrices(4, 4))]
)
