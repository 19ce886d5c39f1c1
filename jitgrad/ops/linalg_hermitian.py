"""Eigenvalues and eigenvectors of complex Hermitian matrices, by the routines that NumPy and SciPy call.

Those make one element of each vector real: the first if they read the lower triangle, and otherwise the last.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.ir.nodes import Attrs, Node
from jitgrad.ir.poly import ONE, ZERO, Shape, axes, larger
from jitgrad.ir.values import TRUE, Atom, Var, complex_dtype
from jitgrad.ops.arithmetic import absolute, less, select
from jitgrad.ops.complex import conjugate, from_parts, imag, real
from jitgrad.ops.indexing import index
from jitgrad.ops.lapack import C_INT, Matrix, call, pointer_to, scratch
from jitgrad.ops.linalg import scipy_routine
from jitgrad.ops.linalg_complex import as_real_rows, from_real_rows, hermitian
from jitgrad.ops.linalg_decompositions import (
    Decomposition,
    branch_on_calls,
    column_dots,
    is_finite_matrix,
    over_gaps,
    store_nan_eigenpairs,
)
from jitgrad.ops.linalg_stacks import WithOwnRule, in_place, per_column, sample_matrices
from jitgrad.ops.products import matmul, transposed

BLOCK = 64  # LAPACK's blocked code wants this many columns of workspace.


class _HermitianEigh(Decomposition):
    """LAPACK's status, the eigenvalues and the eigenvectors, without derivatives.

    The operand and the vectors are real, and laid out as LAPACK's complex matrices are: n rows of n pairs.
    """

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        (a,) = inputs
        return Var(C_INT, a.shape[:-2]), Var(a.dtype, a.shape[:-1]), Var(a.dtype, a.shape)

    def reference(self, pairs: Any, *, lower: bool, routine: str) -> Sequence[Any]:
        a = np.ascontiguousarray(pairs).view(complex_dtype(pairs.dtype)).T
        if routine == "heevr" and not np.isfinite(a).all():
            return 0, np.nan, np.nan
        values, vectors, *_, status = scipy_routine(routine, a)(a, lower=lower)
        return status, values, np.ascontiguousarray(vectors.T).view(pairs.dtype)

    def differentiable_inputs(self, node: Node) -> Iterable[Atom]:
        return ()

    def lower(self, node: Node, memory: Any) -> None:
        (operand,), (*others, rows), routine = node.inputs, node.outputs, node.attrs["routine"]
        half = "UL"[node.attrs["lower"]]

        def call_routine(a: Matrix, status: Any, values: Any, *vectors: Matrix) -> None:
            n, w, flags = a.rows, pointer_to(values), "V" + half
            middle: list[Any] = [w]
            work, reals, integers = n * (n + BLOCK + 2) + 1, 2 * n * n + 24 * n + 1, 10 * n + 3
            if vectors:
                unbounded, found, support = (0.0, 0.0, 1, n, 0.0), scratch(1, C_INT), scratch(2 * n, C_INT)
                flags, middle = "VA" + half, [*unbounded, found, w, vectors[0].pointer, larger(n, ONE), support]
            spaces = (
                scratch(2 * work, a.dtype),
                work,
                scratch(reals, a.dtype),
                reals,
                scratch(integers, C_INT),
                integers,
            )
            call(routine, flags, n, a.pointer, larger(n, ONE), *middle, *spaces, pointer_to(status), is_complex=True)

        def decompose(at: Shape, a: Matrix, *results: Any) -> None:
            is_safe = TRUE if routine == "heevd" else is_finite_matrix(a)
            branch_on_calls(is_safe, partial(call_routine, a, *results), partial(store_nan_eigenpairs, *results))

        held, rest = (rows, others) if routine == "heevd" else (Var(operand.dtype, operand.shape), node.outputs)
        in_place(memory, held, partial(memory.read, operand), rest, decompose)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda a: eigh(a, True, "heevd")[1], _sample(2, 3, 3)


def _sample(*shape: int) -> np.ndarray:
    return sample_matrices(*shape) + 1j * sample_matrices(*shape, seed=1)


def _values_rule(change: Atom, values: Atom, a: Atom, vectors: Atom) -> Atom:
    return real(column_dots(conjugate(vectors), matmul(change, vectors)))


def _vectors_rule(change: Atom, vectors: Atom, a: Atom, values: Atom, real_row: Atom) -> Atom:
    values, mixing = EIGENVALUES(values, a, vectors), matmul(transposed(conjugate(vectors)), matmul(change, vectors))
    moved = matmul(vectors, from_parts(*(over_gaps(part(mixing), values) for part in (real, imag))))

    # Each vector also turns, so that one element stays real. Where that is zero but for rounding, the phase jumps and
    # has no derivative, and turning would only magnify the rounding in a result that does not depend on the phase.
    *batch, j = axes(len(values.shape))
    pinned, drift = (index(x, (*batch, real_row, j), values.shape) for x in (real(vectors), imag(moved)))
    is_clear = less(float(np.finfo(values.dtype).eps) ** 0.5, absolute(pinned))
    turn = per_column(drift * select(is_clear, 1 / pinned, 0), vectors.shape)
    return moved - vectors * from_parts(0, turn)


HERMITIAN_EIGH = _HermitianEigh("hermitian_eigh")
EIGENVALUES: WithOwnRule = WithOwnRule(
    "eigenvalues", _values_rule, lambda: [(lambda a: eigh(a, False, "heevr")[1], _sample(3, 3))]
)
EIGENVECTORS: WithOwnRule = WithOwnRule(
    "eigenvectors",
    _vectors_rule,
    lambda: [(lambda a, lower=lower: eigh(a, lower, "heevd")[2], _sample(3, 3)) for lower in (True, False)],
)


def eigh(a: Atom, lower: bool, routine: str) -> tuple[Atom, Atom, Atom]:
    """The status, the eigenvalues, and the eigenvectors as columns."""
    whole = hermitian(a, lower)
    status, values, rows = HERMITIAN_EIGH(transposed(as_real_rows(whole)), lower=lower, routine=routine)
    vectors = EIGENVECTORS(from_real_rows(transposed(rows)), whole, values, ZERO if lower else a.shape[-1] - 1)
    return status, EIGENVALUES(values, whole, vectors), vectors
