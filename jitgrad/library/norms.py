"""Norms of vectors and matrices, and condition numbers."""

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from jitgrad.ir.values import real_dtype
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import array, as_float
from jitgrad.library.linalg import result_dtype, squares
from jitgrad.library.linalg_decompositions import svdvals
from jitgrad.library.reductions import root_of_squares, squared_size
from jitgrad.library.shapes import axis_numbers, expand_dims, moveaxis, size
from jitgrad.library.ufuncs import detach, select
from jitgrad.ops import linalg
from jitgrad.ops.linalg_complex import embedded, extracted
from jitgrad.ops.linalg_stacks import identity_like
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, concrete


def _extreme(x: Array, ord: Any, over: Any, keepdims: bool = False) -> Any:
    return x.max(over, keepdims=keepdims, initial=0) if ord > 0 else x.min(over, keepdims=keepdims)


def _of_vectors(x: Any, ord: Any, over: tuple[int, ...], keepdims: bool) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    if ord in (None, 2):
        return root_of_squares(squared_size(x).sum(over, keepdims=keepdims))
    if ord in (math.inf, -math.inf):
        return _extreme(abs(x), ord, over, keepdims)
    if ord == 0:
        return (x != 0).sum(over, real_dtype(x.dtype), keepdims=keepdims)
    total = (abs(x) ** ord).sum(over, keepdims=keepdims)
    # The root's slope at 0 is not finite, but a norm's is 0.
    return select(detach(total) == 0, 0, total ** (1 / ord)) if ord > 1 else total ** (1 / ord)


def _of_matrices(x: Array, ord: Any, over: tuple[int, ...], keepdims: bool) -> Any:
    if ord in (None, "fro", "f"):
        return _of_vectors(x, 2, over, keepdims)
    if ord in (1, -1, math.inf, -math.inf):
        return _extreme(abs(x).sum(over[abs(ord) != 1], keepdims=True), ord, over, keepdims)
    if ord not in (2, -2, "nuc"):
        raise ValueError("Invalid norm order for matrices.")
    values = svdvals(moveaxis(x, over, (-2, -1)))
    value = values.sum(-1) if ord == "nuc" else _extreme(values, ord, -1)
    return expand_dims(value, over) if keepdims else value


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_float(x)
    over = axis_numbers(axis, x.ndim)
    if (axis is not None or ord is not None) and len(over) not in (1, 2):
        raise ValueError("Improper number of dimensions to norm.")
    return (_of_matrices if len(over) == 2 else _of_vectors)(x, concrete(ord), over, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = as_float(x)
    return _of_vectors(x, concrete(ord), axis_numbers(axis, x.ndim), keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    x, p = asarray(x), concrete(p)
    if x.ndim >= 2:
        require_nonnegative(poly_of(size(x, (-2, -1))) - 1, "cond is not defined on empty arrays", LinAlgError)
    if p in (None, 2, -2):
        values = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        a = squares(x)
        inverse = Array.new(extracted(linalg.solve(embedded(a), identity_like(embedded(a))), a))
        ratio = array(matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p), real_dtype(result_dtype(x)))
    return select((ratio != ratio) & (x == x).all((-2, -1)), math.inf, ratio)
