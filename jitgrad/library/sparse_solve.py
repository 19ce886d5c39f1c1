"""`scipy.sparse.linalg.spsolve`. SciPy does the solving, also for the derivatives."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.builder import emit
from jitgrad.ir.nodes import Node
from jitgrad.ir.poly import Poly, axes, look_up
from jitgrad.ir.values import Atom
from jitgrad.library.creation import array
from jitgrad.library.joining import concatenate
from jitgrad.library.packages import implements_in
from jitgrad.library.sparse import as_sparse, is_sparse
from jitgrad.library.sparse_entries import Entries
from jitgrad.ops.host import Host
from jitgrad.ops.indexing import add_at, index, tabulate, zeros_like
from jitgrad.ops.reductions import reduce_sum
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.capture import Reference
from jitgrad.tracing.state import current
from jitgrad.tracing.values import Array


def _solve_on_host(rows: Any, columns: Any, values: Any, b: Any, order: Any, count: Any) -> tuple[np.ndarray]:
    import scipy.sparse.linalg

    if not b.size:
        return (b,)
    indices = rows.astype(np.intc), columns.astype(np.intc)
    x = scipy.sparse.linalg.spsolve(scipy.sparse.csc_array((values, indices), (order, order)), b)
    return (np.ascontiguousarray(x.reshape(order, count), b.dtype),)


def _solve(function: Atom, rows: Atom, columns: Atom, values: Atom, b: Atom) -> Atom:
    return emit(SPARSE_SOLVE, function, rows, columns, values, b, *b.shape, label="spsolve", results=((b.dtype, 2),))


def _rows_of(x: Atom, chosen: Atom) -> Atom:
    entry, side = axes(2)
    return index(x, (look_up(chosen, (entry,)), side), (*chosen.shape, x.shape[1]))


class _SparseSolve(Host):
    """A host call that depends on its operands alone, and is linear in the right-hand sides."""

    has_effect = touches_memory = is_ordered = False
    is_linear = True  # `transpose` covers the values too.

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        function, rows, columns, values, b = node.inputs[:5]
        d_values, d_b = tangents[3:5]
        change = zeros_like(b) if d_b is None else d_b
        if d_values is not None:
            (entry, side), x = axes(2), _rows_of(node.result, columns)
            products = index(d_values, (entry,), x.shape) * x
            change = add_at(change, -products, (look_up(rows, (entry,)), side))
        return _solve(function, rows, columns, values, change)

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        function, rows, columns, values, b = node.inputs[:5]
        share = _solve(function, columns, rows, values, cotangent)
        adjoints.add(b, share)
        if adjoints.wants(values):
            adjoints.add(
                values, -reduce_sum(_rows_of(share, rows) * _rows_of(node.result, columns), [1]), discards=True
            )

    def samples(self) -> Iterable[tuple[Any, ...]]:
        def solve(values: Atom, b: Atom) -> Atom:
            (k,) = axes(1)
            rows, columns = (tabulate(place % 3, values.shape) for place in (k, k + k // 3))
            return _solve(Poly.of(id(_solve_on_host)), rows, columns, values, b)

        yield solve, np.array([3.0, -4, 5, 0.5, 1]), np.arange(6.0).reshape(3, 2)


SPARSE_SOLVE = _SparseSolve("sparse_solve")


def _solved(matrix: Entries, b: Array) -> Array:
    rows, columns, values, (order, _) = matrix
    if b.dtype.kind == "c":  # As a real system of twice the order.
        rows, columns = (
            concatenate([rows, rows, rows + order, rows + order]),
            concatenate([columns, columns + order] * 2),
        )
        values = concatenate([values.real, -values.imag, values.imag, values.real])
        x = _solved(Entries(rows, columns, values, (2 * order, 2 * order)), concatenate([b.real, b.imag]))
        return x[:order] + 1j * x[order:]
    function = current.outside.address(Reference(current.outside.refer(_solve_on_host), _solve_on_host))
    return Array.new(_solve(function, rows.atom, columns.atom, values.atom, b.atom), row_major=False)


@implements_in("scipy.sparse.linalg")
def spsolve(A: Any, b: Any) -> Array:
    if is_sparse(b):
        raise TraceError("spsolve with a sparse right-hand side is not supported.", "Pass `b.toarray()`.")
    matrix, b = as_sparse(A).entries(), asarray(b)
    if b.ndim not in (1, 2):
        raise ValueError("the right-hand side must be a vector or a matrix")
    order = b.extents[:1]
    arrays.require_same(tuple(map(poly_of, matrix.shape)), order * 2, "the matrix has the shape {} and not {}")
    dtype = np.result_type(np.float32, matrix.values.dtype, b.dtype)
    x = _solved(matrix._replace(values=array(matrix.values, dtype)), array(b[:, None] if b.ndim == 1 else b, dtype))
    return x[:, 0] if b.ndim == 1 or arrays.is_one(b.extents[1]) else x
