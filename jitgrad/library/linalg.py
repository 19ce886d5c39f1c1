"""`numpy.linalg`: solves, determinants, Cholesky factors and powers.

Like NumPy, these compute in double precision and round the result if every operand had single precision.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from jitgrad.ir.cost import nominal
from jitgrad.ir.poly import ONE, Shape, axes
from jitgrad.ir.values import FLOAT, Atom, complex_dtype, is_complex, real_dtype
from jitgrad.library import linalg_complex
from jitgrad.library.creation import as_double
from jitgrad.library.products import dot, matmul
from jitgrad.ops import linalg, linalg_determinants
from jitgrad.ops.arithmetic import cast, equal, less_equal
from jitgrad.ops.indexing import index
from jitgrad.ops.linalg_complex import as_real_rows, embedded, extracted, from_real_rows, hermitian
from jitgrad.ops.linalg_stacks import corner, diagonal, identity_like
from jitgrad.ops.products import transposed
from jitgrad.ops.reductions import reduce_max
from jitgrad.tracing import arrays, sequences
from jitgrad.tracing.arrays import asarray, atom_of
from jitgrad.tracing.state import current, require
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, result

SlogdetResult: Any = type(np.linalg.slogdet(np.empty((0, 0))))


def result_dtype(*operands: Any) -> np.dtype:
    dtypes = (asarray(x).dtype for x in operands)
    return np.result_type(*(dtype if dtype.kind in "fc" else FLOAT for dtype in dtypes))


def rounded(x: Atom, dtype: np.dtype) -> Any:
    """In the precision of `dtype`. What is real by nature stays real."""
    return result(cast(x, dtype if is_complex(x) else real_dtype(dtype)))


def matrices(a: Any, dtype: np.dtype | None = None) -> Atom:
    a = as_double(a) if dtype is None else asarray(a)
    if len(a.extents) < 2:
        raise LinAlgError(f"{len(a.extents)}-dimensional array given. Array must be at least two-dimensional")
    return atom_of(a, dtype)


def squares(a: Any, dtype: np.dtype | None = None, error: type[Exception] = LinAlgError) -> Atom:
    x = matrices(a, dtype)
    m, n = x.shape[-2:]
    arrays.require_equal(m, n, error, "the last 2 dimensions of the array must be square, not {} by {}", m, n)
    order = current.extents.canonical(n if n.constant is not None else m)
    return corner(x, order, order)


def refuse_any(wrong: Atom, message: str, error: type[Exception] = LinAlgError) -> None:
    require(~reduce_max(wrong), error, message)


def stacked(x: Atom, batch: Shape, kept: int = 2) -> Atom:
    """Broadcast all but the last axes."""
    return arrays.broadcast(Array.new(x), (*batch, *x.shape[-kept:])).atom


def solved(m: Atom, b: Any, solver: Callable[[Atom, Atom], Atom], dtype: np.dtype) -> Array:
    """Apply `solver(m, columns)` to one vector or to stacks of matrices, with the stacks broadcast together.

    If `dtype` is complex, `m` is made from an embedded matrix.
    """
    b = asarray(b)
    if not b.extents:
        raise ValueError("the right-hand side must have at least one dimension")
    is_vector, is_embedded = len(b.extents) == 1, dtype.kind == "c"
    columns = atom_of(b, complex_dtype(m.dtype) if is_embedded else m.dtype)
    columns = index(columns, axes(1), (*b.extents, ONE)) if is_vector else columns
    order, rows = m.shape[-2] // (1 + is_embedded), columns.shape[-2]
    complaint = "the matrix has {} rows, but the right-hand side has {}"
    arrays.require_equal(order, rows, ValueError, complaint, order, rows)
    batch = arrays.broadcast_shapes(m.shape[:-2], columns.shape[:-2])
    m, columns = stacked(m, batch), stacked(corner(columns, order, columns.shape[-1]), batch)
    x = rounded(from_real_rows(solver(m, as_real_rows(columns))) if is_embedded else solver(m, columns), dtype)
    return Array.new(x[..., 0].atom) if is_vector else x


def solve_general(a: Atom, b: Any, dtype: np.dtype) -> Array:
    factors, pivots = linalg.lu(embedded(a))
    refuse_any(equal(diagonal(factors), 0), "Singular matrix")
    return solved(
        factors, b, lambda m, x: linalg.LU_SOLVE(m, x, stacked(pivots, m.shape[:-2], 1), transposed=False), dtype
    )


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Array:
    return solve_general(squares(a, np.promote_types(result_dtype(a, b), FLOAT)), b, result_dtype(a, b))


@implements(np.linalg.inv)
def inv(a: Any) -> Array:
    x = squares(a)
    return solve_general(x, Array.new(identity_like(x)), result_dtype(a))


def determinant(a: Atom) -> Atom:
    return (linalg_complex if is_complex(a) else linalg_determinants).det(a)


@implements(np.linalg.det)
def det(a: Any) -> Any:
    return rounded(determinant(squares(a)), result_dtype(a))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    x = squares(a)
    parts = (linalg_complex if is_complex(x) else linalg_determinants).slogdet(x)
    return SlogdetResult(*(rounded(part, result_dtype(a)) for part in parts))


def cholesky_factor(a: Atom, lower: bool) -> Atom:
    a = a if lower else transposed(a)
    factor = linalg.cholesky(embedded(hermitian(a, True)) if is_complex(a) else a)
    refuse_any(less_equal(diagonal(factor), 0), "Matrix is not positive definite")
    factor = extracted(factor, a)
    return factor if lower else transposed(factor)


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Array:
    return rounded(cholesky_factor(squares(a), not upper), result_dtype(a))


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Array:
    a, n = asarray(a), operator.index(n)
    x = squares(a, a.dtype)
    if n == 0:
        return Array.new(identity_like(x))
    power, product = a if n > 0 else inv(a), None
    for k, bit in enumerate(reversed(f"{abs(n):b}")):
        power = matmul(power, power) if k else power
        if bit == "1":
            product = power if product is None else matmul(product, power)
    assert product is not None
    return product


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    chain = [asarray(item) for item in sequences.items_of(arrays)]
    if len(chain) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(chain) == 2:
        return dot(chain[0], chain[1], out)
    for k, item in enumerate(chain):
        if len(item.extents) != 2 and (len(item.extents) != 1 or 0 < k < len(chain) - 1):
            raise LinAlgError(f"{len(item.extents)}-dimensional array given. Array must be two-dimensional")
    cut = _cheapest_cuts(chain)

    def product(start: int, stop: int, out: Any = None) -> Any:
        if stop - start == 1:
            return chain[start]
        return matmul(product(start, cut(start, stop)), product(cut(start, stop), stop), out)

    return product(0, len(chain), out)


def _cheapest_cuts(chain: Sequence[Array]) -> Callable[[int, int], int]:
    """Where to split each run of the chain. Extents that are not constant count as large."""
    first, last = (chain[k].extents[k] if len(chain[k].extents) == 2 else ONE for k in (0, -1))
    sizes = [nominal(extent) for extent in (first, *(item.extents[0] for item in chain[1:]), last)]

    @functools.cache
    def best(start: int, stop: int) -> tuple[float, int]:
        costs = (
            (best(start, cut)[0] + best(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop], cut)
            for cut in range(start + 1, stop)
        )
        return min(costs, default=(0, start))

    return lambda start, stop: best(start, stop)[1]
