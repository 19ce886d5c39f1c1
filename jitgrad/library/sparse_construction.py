"""Making `scipy.sparse` matrices. Any format that is asked for is as good as another, as none can be written to."""

import sys
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import array, asarray_, ones, shape_of, zeros
from jitgrad.library.packages import on_import
from jitgrad.library.shapes import at_least, listed, ndim, view_or_copy
from jitgrad.library.sparse import REMEDY, Sparse, as_sparse, is_sparse
from jitgrad.library.sparse_entries import Entries
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import integer


def _shape(shape: Any) -> tuple[Any, ...]:
    if len(extents := shape_of(shape)) != 2:
        raise TraceError("sparse arrays are supported with two axes only.", "Reshape it outside.")
    return tuple(map(integer, extents))


def _construct(layout: str, is_matrix: bool, arg1: Any, shape: Any = None, dtype: Any = None) -> Sparse:
    if is_sparse(arg1) and shape is None and dtype is None:
        entries = as_sparse(arg1).entries()
        return Sparse.of(entries._replace(values=view_or_copy(entries.values)), is_matrix)
    if not isinstance(arg1, tuple) or len(arg1) != 2:
        raise TraceError("a sparse matrix can be made only from a shape or from `(data, (rows, columns))`.", REMEDY)
    if not isinstance(arg1[1], list | tuple) and not ndim(arg1[1]):
        return Sparse.of(Entries.checked(zeros(0, int), zeros(0, int), zeros(0, dtype), _shape(arg1)), is_matrix)
    values, (rows, columns) = asarray_(arg1[0], dtype), map(asarray, listed(arg1[1]))
    shape = _shape([index.max() + 1 for index in (rows, columns)] if shape is None else shape)
    # A COO matrix may keep the caller's arrays.
    rows, columns, values = map(view_or_copy if layout == "coo" else array, (rows, columns, values))
    return Sparse.of(Entries.checked(rows, columns, values, shape, ValueError), is_matrix)


def _diags(
    is_matrix: bool, diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None, dtype: Any = None
) -> Sparse:
    diagonals = [at_least(1, part) for part in (items_of(diagonals) if ndim(offsets) else [diagonals])]
    offsets = [integer(poly_of(offset)) for offset in listed(offsets)]
    if len(diagonals) != len(offsets) or any(part.ndim != 1 for part in diagonals):
        raise ValueError("Different number of diagonals and offsets.")
    height, width = _shape([diagonals[0].size + abs(offsets[0])] * 2 if shape is None else shape)
    if dtype is None:  # What integers become depends on the version.
        examples = [np.ones(1, part.dtype) for part in diagonals]
        dtype = sys.modules["scipy.sparse"].diags(examples, range(len(examples)), (len(examples),) * 2).dtype
    values = zeros((len(offsets), width), dtype)
    for k, (diagonal, offset) in enumerate(zip(diagonals, offsets, strict=True)):
        start, length = FUNCTIONS[max](offset, 0), FUNCTIONS[min](height + offset, width - offset, height, width)
        require_nonnegative(poly_of(length), "an offset is out of bounds")
        for other in offsets[:k]:
            require_nonnegative(poly_of(abs(offset - other)) - 1, "offset array contains duplicates")
        values[k, start : start + length] = diagonal[:length]
    return Sparse("dia", values, [array(offsets, int)], (height, width), is_matrix)


def _eye(is_matrix: bool, m: Any, n: Any = None, k: Any = 0, dtype: Any = float, format: Any = None) -> Sparse:
    shape = _shape((m, m if n is None else n))
    require_nonnegative(poly_of(FUNCTIONS[min](shape[0] + k, shape[1] - k)), "the offset is out of bounds")
    return Sparse("dia", ones((1, shape[1]), dtype), [array([k], int)], shape, is_matrix)


def identity(n: Any, dtype: Any = float, format: Any = None) -> Sparse:
    return _eye(True, n, dtype=dtype)


def kron(A: Any, B: Any, format: Any = None) -> Sparse:
    left, right = as_sparse(A), as_sparse(B)
    return Sparse.of(left.entries().kron(right.entries()), left.is_matrix and right.is_matrix)


@on_import("scipy.sparse")
def _register(package: Any) -> None:
    for layout in ("coo", "csr", "csc"):
        for api in ("array", "matrix"):
            FUNCTIONS[getattr(package, f"{layout}_{api}")] = partial(_construct, layout, api == "matrix")
    for name, function in (("diags", _diags), ("eye", _eye)):
        FUNCTIONS[getattr(package, name)] = partial(function, True)
        FUNCTIONS[getattr(package, f"{name}_array")] = partial(function, False)
    FUNCTIONS.update({package.identity: identity, package.kron: kron, package.issparse: is_sparse})
