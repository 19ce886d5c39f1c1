"""Products of vectors and matrices, and diagonals."""

from typing import Any

import numpy as np

from jitgrad.ir.poly import axes
from jitgrad.ir.values import BOOL
from jitgrad.library import reductions, ufuncs
from jitgrad.library.shapes import matrix_transpose, moveaxis, ravel
from jitgrad.ops import products
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, atom_of
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, result


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, /, out: Any = None) -> Any:
    a, b = asarray(a), asarray(b)
    if not a.extents or not b.extents:
        raise ValueError("matmul: an operand does not have enough dimensions")
    dtype, inner = np.result_type(a.dtype, b.dtype), a.extents[-1]
    complaint = "matmul: shapes {} and {} are not aligned"
    arrays.require_same((inner,), b.extents[-2:][:1], complaint, (a.extents, b.extents))
    # A product with a vector is a sum of elementwise products, so that it fuses with its neighbours.
    if len(b.extents) == 1:
        return reductions.sum_(a * b, -1, dtype, out)
    if len(a.extents) == 1:
        return reductions.sum_(a[:, None] * b, -2, dtype, out)
    if len(b.extents) == 2 and len(a.extents) > 2:
        return ufuncs.deliver(matmul(a.copy().reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[-1]), out)
    batch = arrays.broadcast_shapes(a.extents[:-2], b.extents[:-2])
    wide = np.dtype(np.int64) if dtype == BOOL else dtype
    left, right = atom_of(a, wide, (*batch, a.extents[-2], inner)), atom_of(b, wide, (*batch, inner, b.extents[-1]))
    return ufuncs.deliver(result(atom_of(Array.new(products.matmul(left, right)), dtype)), out)


@implements(np.dot, method="dot")
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = asarray(a), asarray(b)
    if not a.extents or not b.extents:
        return ufuncs.apply(np.multiply, (a, b), out)
    if len(b.extents) > 2 and len(a.extents) > 1:
        stacked = a[(..., *[None] * (len(b.extents) - 1), slice(None))]
        return ufuncs.deliver(matmul(stacked, b)[..., 0, :].copy(), out)
    return matmul(a, b, out)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    a, b = moveaxis(asarray(x1), axis, -1), moveaxis(asarray(x2), axis, -1)
    arrays.require_same(a.extents[-1:], b.extents[-1:], "vecdot: vectors of shapes {} and {} are not aligned")
    return reductions.sum_(a.conj() * b, -1, np.result_type(a.dtype, b.dtype))


def matvec(x1: Any, x2: Any, /) -> Any:
    if asarray(x1).ndim < 2:
        raise ValueError("matvec: the first operand does not have enough dimensions")
    return vecdot(asarray(x1).conj(), asarray(x2)[..., None, :])


def vecmat(x1: Any, x2: Any, /) -> Any:
    return vecdot(asarray(x1)[..., None, :], matrix_transpose(x2))


# NumPy has these from version 2.2.
FUNCTIONS.update({getattr(np, f.__name__): f for f in (matvec, vecmat) if hasattr(np, f.__name__)})


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    return ufuncs.apply(np.multiply, (ravel(a)[:, None], ravel(b)), out)


@implements(np.diagonal, method="diagonal")
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    a = a[..., FUNCTIONS[max](-offset, 0) :, FUNCTIONS[max](offset, 0) :]
    position = axes(len(a.extents) - 1)
    length = arrays.poly_of(FUNCTIONS[min](*a.shape[-2:]))
    return a.view((*a.extents[:-2], length), (*position, position[-1]), writeable=False)


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Array:
    v = asarray(v)
    if len(v.extents) == 2:
        return diagonal(v, k)
    if len(v.extents) != 1:
        raise ValueError("Input must be 1- or 2-d.")
    side = v.shape[0] + abs(k)
    matrix = FUNCTIONS[np.zeros]((side, side), v.dtype)
    matrix[FUNCTIONS[max](-k, 0) :, FUNCTIONS[max](k, 0) :].view(v.extents, axes(1) * 2)[...] = v
    return matrix


@implements(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Array:
    return diag(ravel(v), k)


@implements(np.trace, method="trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    return reductions.sum_(diagonal(a, offset, axis1, axis2), -1, dtype, out)


@implements(np.linalg.diagonal)
def last_diagonal(x: Any, /, *, offset: Any = 0) -> Array:
    return diagonal(x, offset, -2, -1)


@implements(np.linalg.trace)
def last_trace(x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.outer)
def outer_of_vectors(x1: Any, x2: Any, /) -> Any:
    if asarray(x1).ndim != 1 or asarray(x2).ndim != 1:
        raise ValueError("Input arrays must be one-dimensional")
    return outer(x1, x2)
