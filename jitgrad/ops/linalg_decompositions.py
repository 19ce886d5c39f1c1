"""The symmetric eigenproblem, the singular value decomposition and QR.

They call the routines that NumPy calls, on the same layout, so the vectors have NumPy's signs. Vectors of
equal eigenvalues or singular values have no derivative: unless they are discarded, it comes out inf or NaN.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.ir.control import branch, nest, repeat
from jitgrad.ir.nodes import Attrs, Node
from jitgrad.ir.poly import Poly, Shape, axes, size_of
from jitgrad.ir.values import TRUE, Atom, Var, constant
from jitgrad.ops.arithmetic import absolute, less, less_equal, mul0, select
from jitgrad.ops.indexing import update, zeros_like
from jitgrad.ops.lapack import C_INT, Matrix, call, pointer_to, scratch, with_workspace
from jitgrad.ops.linalg import scipy_routine, solve_triangular
from jitgrad.ops.linalg_stacks import (
    PerMatrix,
    WithOwnRule,
    corner,
    from_lower,
    in_place,
    on_diagonal,
    per_column,
    per_matrix,
    per_row,
    read_transposed,
    sample_matrices,
    triangle,
)
from jitgrad.ops.products import matmul, transposed
from jitgrad.ops.reductions import reduce_max, reduce_sum

NOISE = 16  # The error in an eigenvalue, in units in the last place of the largest.
SYEVD_VALUES = "syevd_values"
DECOMPOSITION_WORK = 10  # Per n³, against a matrix product.


def column_dots(a: Atom, b: Atom) -> Atom:
    return reduce_sum(a * b, [len(a.shape) - 2])


def over_gaps(x: Atom, values: Atom) -> Atom:
    """x[i, j] / (values[j] - values[i]), and zero on the diagonal or where x is."""
    gaps = per_column(values, x.shape) - per_row(values, x.shape)
    noise = NOISE * float(np.finfo(x.dtype).eps) * reduce_max(absolute(values), [len(values.shape) - 1])
    # Dividing by a gap that is only rounding would give a wrong answer that looks like a right one.
    gaps = select(less_equal(absolute(gaps), per_matrix(noise, x.shape)), 0, gaps)
    return mul0(x, 1 / select(on_diagonal(x.shape), np.inf, gaps))


def _flipped(x: Atom) -> Var:
    return Var(x.dtype, (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def _is_used(memory: Any, *outputs: Var) -> bool:
    return any(memory.frame.uses[out] for out in outputs)


def is_finite_matrix(a: Matrix, is_read: Callable[[Poly, Poly], Atom] = lambda i, j: TRUE) -> Atom:
    """In a lowered program: whether the elements for which `is_read(i, j)` holds are all finite."""

    def scan_row(i: Poly, is_finite: Atom) -> Sequence[Atom]:
        return repeat(a.columns, lambda j, ok: [ok & (less(absolute(a[i, j]), np.inf) | ~is_read(i, j))], [is_finite])

    return repeat(a.rows, scan_row, [TRUE])[0]


def branch_on_calls(condition: Atom, on_true: Callable[[], Any], on_false: Callable[[], Any]) -> None:
    branch(condition, lambda: on_true() or (), lambda: on_false() or ())


def store_nan_eigenpairs(status: Any, values: Any, vectors: Matrix) -> None:
    """In place of `syevr` or `heevr`, which on a matrix with inf or NaN may never return, or leave results unset."""
    nan = constant(np.nan, vectors.dtype)
    status.store((), constant(0, C_INT))
    nest((vectors.rows,), lambda position: values.store(position, nan))
    nest((vectors.rows, vectors.columns), lambda position: vectors.place.store(position, nan))


class Decomposition(PerMatrix):
    """Results that are matrices are transposed, since LAPACK is column-major.

    Vectors are always among the results, so that a derivative can share them, but are computed only if used.
    """

    def work(self, node: Node) -> Atom:
        return DECOMPOSITION_WORK * size_of(node.inputs[0].shape) * (node.inputs[0].shape[-1] + 20)


class _Eigh(Decomposition):
    """LAPACK's status, the eigenvalues and the eigenvectors. Reads the `lower` triangle or the upper.

    `routine` is "syevd" or "syevr", which give the vectors different signs. It is `SYEVD_VALUES` if the user's call
    asks for no vectors: on a matrix with inf or NaN, that changes whether LAPACK fails or returns NaN.
    """

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        (a,) = inputs
        return Var(C_INT, a.shape[:-2]), Var(a.dtype, a.shape[:-1]), _flipped(a)

    def reference(self, a: Any, *, lower: bool, routine: str) -> Sequence[Any]:
        if routine == "syevr" and not np.isfinite(np.tril(a) if lower else np.triu(a)).all():
            return 0, np.nan, np.nan
        values, vectors, *_, status = scipy_routine(routine.removesuffix("_values"), a)(a, lower=lower)
        return status, values, vectors.T

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        _, values, rows = node.outputs
        v = transposed(rows)
        moved = matmul(from_lower(tangents[0] if node.attrs["lower"] else transposed(tangents[0])), v)
        return None, column_dots(v, moved), matmul(transposed(over_gaps(matmul(rows, moved), values)), rows)

    def lower(self, node: Node, memory: Any) -> None:
        (operand,), (*others, rows), is_lower = node.inputs, node.outputs, node.attrs["lower"]
        routine, uses_vectors = node.attrs["routine"].removesuffix("_values"), _is_used(memory, rows)

        def call_routine(job: str, a: Matrix, status: Any, values: Any, *vectors: Matrix) -> None:
            n, w, info = a.rows, pointer_to(values), pointer_to(status)
            integers = scratch(10 * n + 3, C_INT)
            flags = job + "UL"[is_lower]
            middle: list[Any] = [w]
            if vectors:  # All eigenvalues, so no bounds; then how many were found, and where the vectors are not zero.
                unbounded, found, support = (0.0, 0.0, 1, n, 0.0), scratch(1, C_INT), scratch(2 * n, C_INT)
                flags, middle = job + "A" + "UL"[is_lower], [*unbounded, found, w, *vectors, support]
            with_workspace(
                a.dtype, lambda work, size: call(routine, flags, n, a, *middle, work, size, integers, 10 * n + 3, info)
            )

        def decompose(at: Shape, a: Matrix, *results: Any) -> None:
            on_finite = partial(call_routine, "NV"[uses_vectors], a, *results)
            if routine == "syevr":
                on_non_finite = partial(store_nan_eigenpairs, *results)
            elif uses_vectors or node.attrs["routine"] == SYEVD_VALUES:
                return on_finite()
            else:
                on_non_finite = partial(call_routine, "V", a, *results)
            is_finite = is_finite_matrix(a, lambda i, j: less_equal(i, j) if is_lower else less_equal(j, i))
            branch_on_calls(is_finite, on_finite, on_non_finite)

        held, rest = (rows, others) if routine == "syevd" else (_flipped(operand), node.outputs)
        in_place(memory, held, partial(read_transposed, memory, operand), rest, decompose)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda a: self(a, lower=True, routine="syevd")[1], sample_matrices(2, 3, 3)
        yield lambda a: self(a, lower=False, routine="syevd")[2], sample_matrices(4, 4)
        yield lambda a: absolute(self(a, lower=True, routine="syevr")[2]), sample_matrices(4, 4)


class _Svd(Decomposition):
    """svd(a, k), where k is the lesser extent: LAPACK's status, the singular values, U and Vh.

    If `full`, both are square, and the tangent of the vectors beyond the first k is given as zero.
    """

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        a, k = inputs
        *batch, m, n = a.shape
        shapes = [(m, m), (n, n)] if attrs["full"] else [(k, m), (n, k)]
        return Var(C_INT, (*batch,)), *(Var(a.dtype, (*batch, *shape)) for shape in [(k,), *shapes])

    def reference(self, a: Any, k: Any, *, full: bool) -> Sequence[Any]:
        u, s, vh, status = scipy_routine("gesdd", a)(a + (a - a), full_matrices=full)
        return status, s, u.T, vh.T

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        (a, k), (_, s, all_rows, all_v), da = node.inputs, node.outputs, tangents[0]
        u, v = corner(transposed(all_rows), a.shape[-2], k), corner(all_v, a.shape[-1], k)
        moved = matmul(da, v)
        inner = matmul(transposed(u), moved)
        in_rows, in_columns = per_row(s, inner.shape), per_column(s, inner.shape)
        over_sums = 1 / select(on_diagonal(inner.shape), 1, in_rows + in_columns)

        def turned(basis: Atom, within: Atom, whole: Atom, like: Atom) -> Atom:
            weighted = within * in_columns
            change = matmul(basis, over_gaps(mul0(weighted + transposed(weighted), over_sums), s))
            if basis.shape[-2] != k:
                change += mul0(whole - matmul(basis, within), per_column(1 / s, basis.shape))
            return update(zeros_like(like), change, axes(len(like.shape)))

        du = turned(u, inner, moved, transposed(all_rows))
        dv = turned(v, transposed(inner), matmul(transposed(da), u), all_v)
        return None, column_dots(u, moved), transposed(du), dv

    def lower(self, node: Node, memory: Any) -> None:
        operand, k = node.inputs
        job = "SA"[node.attrs["full"]] if _is_used(memory, *node.outputs[2:]) else "N"

        def element(position: Shape) -> Atom:
            x = read_transposed(memory, operand, position)
            return x + (x - x)  # LAPACK rejects a NaN, but an inf can make it loop for ever.

        def decompose(at: Shape, a: Matrix, status: Any, values: Any, u: Matrix, vh: Matrix) -> None:
            first = a.columns, a.rows, a, pointer_to(values), u, vh
            last = scratch(8 * memory.read(k), C_INT), pointer_to(status)
            with_workspace(a.dtype, lambda work, size: call("gesdd", job, *first, work, size, *last))

        in_place(memory, _flipped(operand), element, node.outputs, decompose)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda a: self(a, a.shape[-1], full=True)[1], sample_matrices(2, 4, 3)
        yield lambda a: self(a, a.shape[-1], full=False)[2], sample_matrices(4, 3)
        yield lambda a: self(a, a.shape[-2], full=False)[3], sample_matrices(2, 4)


class _Qr(Decomposition):
    """The thin Q and the square R of a matrix that is not wide."""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        (a,) = inputs
        return _flipped(a), Var(a.dtype, (*a.shape[:-2], a.shape[-1], a.shape[-1]))

    def reference(self, a: Any) -> Sequence[Any]:
        return [factor.T for factor in np.linalg.qr(a)]

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        qt, rt = node.outputs
        scaled = solve_triangular(rt, transposed(tangents[0]))
        inner = matmul(scaled, transposed(qt))
        # Q.T dQ is skew and dR inv(R) is triangular, and they add up to the transpose of `inner`.
        growth = triangle(inner) + transposed(triangle(inner, lower=False, strict=True))
        return scaled - matmul(growth, qt), triangle(matmul(rt, growth))

    def lower(self, node: Node, memory: Any) -> None:
        qt, rt = node.outputs

        def decompose(at: Shape, a: Matrix, r: Matrix) -> None:
            n, m = a.rows, a.columns
            tau, info = scratch(n, a.dtype), scratch(1, C_INT)

            def step(routine: str, *extents: Atom) -> None:
                with_workspace(a.dtype, lambda work, size: call(routine, "", *extents, a, tau, work, size, info))

            step("geqrf", m, n)
            memory.nest(rt.shape[-2:], lambda ij: r.place.store(ij, select(less_equal(ij[1], ij[0]), a[ij], 0)))
            step("orgqr", m, n, n)

        in_place(memory, qt, partial(read_transposed, memory, node.inputs[0]), [rt], decompose)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda a: self(a)[0], sample_matrices(2, 4, 3)
        yield lambda a: self(a)[1], sample_matrices(3, 3)


eigh, svd, qr = _Eigh("eigh"), _Svd("svd"), _Qr("qr")


def _refuse_completed_basis(*_: Atom) -> Atom:
    raise NotImplementedError(
        "the square factor of a non-square matrix's SVD has no derivative; `full_matrices=False` gives one that has."
    )


# The basis that completes the singular vectors is arbitrary.
COMPLETED_BASIS: WithOwnRule = WithOwnRule(
    "completed_basis", _refuse_completed_basis, lambda: [(lambda k: COMPLETED_BASIS(k, k), np.arange(3))]
)
