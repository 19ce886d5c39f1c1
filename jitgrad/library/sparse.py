"""`scipy.sparse` matrices. The arrays and shape of one from outside stay inputs of the kernel."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT, axes
from jitgrad.library.checks import require_all
from jitgrad.library.creation import arange, array, asarray_, zeros
from jitgrad.library.loops import for_each
from jitgrad.library.packages import on_import
from jitgrad.library.shapes import view_or_copy
from jitgrad.library.sparse_entries import Entries
from jitgrad.ops.arithmetic import in_range
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, extents_of, poly_of
from jitgrad.tracing.state import current, require
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import NUMBERS, Array, Traced, integer

# The attributes that say where the elements of `data` lie.
STRUCTURES = {"csr": ("indptr", "indices"), "csc": ("indptr", "indices"), "coo": ("coords",), "dia": ("offsets",)}
REMEDY = "Do that outside and pass the result in, or use `.toarray()`."
Visitor = Callable[[Any, Any, Any], None]


def _position(index: Any, length: Any) -> Any:
    """Unlike NumPy's, a negative index is an error."""
    place, extent = poly_of(index), poly_of(length)
    require(
        in_range(place, extent), IndexError, "the sparse matrix has the index {} on an axis of size {}", place, extent
    )
    return integer(place)


def _at(x: Array, *position: Any) -> Array:
    """`x[position]` as a view, for a position that is known to be within bounds."""
    rest = x.extents[len(position) :]
    return x.view(rest, (*map(poly_of, position), *axes(len(rest))))


class Sparse:
    """The traced form of a matrix. What SciPy would make of it, such as its transpose, is another of these."""

    __array_ufunc__ = None

    def __init__(
        self, layout: str, values: Array, structure: Sequence[Array], shape: Sequence[Any], is_matrix: bool
    ) -> None:
        self.layout = layout  # "csr", "coo" or "dia". A CSC matrix is a transposed CSR one.
        self.values, self.structure, self.stored_shape, self.is_transposed = values, structure, tuple(shape), False
        self.is_matrix = is_matrix  # For the `spmatrix` classes, `*` is the matrix product.

    @staticmethod
    def of(entries: Entries, is_matrix: bool) -> Sparse:
        return Sparse("coo", entries.values, entries[:2], entries.shape, is_matrix)

    def entries(self) -> Entries:
        values, (height, width) = self.values, self.stored_shape
        if self.layout == "coo":
            rows, columns = self.structure
        elif self.layout == "csr":
            starts, columns = self.structure
            rows = arange(height).repeat(starts[1:] - starts[:-1])
            stored = starts[0] + arange(rows.size)
            columns, values = columns[stored], values[stored]
        else:
            rows = arange(values[:, :width].shape[1]) - self.structure[0][:, None]
            diagonals, columns = ((rows >= 0) & (rows < height)).nonzero()
            rows, values = rows[diagonals, columns], values[diagonals, columns]
        entries = Entries.checked(rows, columns, values, self.stored_shape)
        return entries.T if self.is_transposed else entries

    def _with(self, **changes: Any) -> Sparse:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("as_array", "default_factory"):  # The tracer looks for these.
            raise AttributeError(name)
        raise TraceError(f"`{name}` of a sparse matrix that was made in compiled code is not supported.", REMEDY)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.stored_shape[:: -1 if self.is_transposed else 1]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def T(self) -> Sparse:
        values = array(self.values) if self.layout == "dia" else self.values  # SciPy shares them where it can.
        return self._with(values=values, is_transposed=not self.is_transposed)

    def transpose(self) -> Sparse:
        return self.T

    def copy(self) -> Sparse:
        return self._with(values=array(self.values), structure=list(map(array, self.structure)))

    def tocsr(self) -> Sparse:
        """Only a compressed matrix can be its own conversion. The layout stays, since nothing shows it."""
        return self._with(values=view_or_copy(self.values)) if self.layout == "csr" else self.copy()

    def tocsc(self) -> Sparse:
        return self.tocsr()

    def __getitem__(self, key: Any) -> Sparse:
        keys = [*key] if isinstance(key, tuple) else [key, slice(None)]
        shapes = [None if isinstance(part, slice) else extents_of(part) for part in keys]
        if len(keys) == 2 and all(shape and len(shape) == 2 for shape in shapes):
            if (shapes[0][1], shapes[1][0]) == (1, 1):  # type: ignore[index]
                return self[asarray(keys[0])[:, 0]][:, asarray(keys[1])[0]]  # As from np.ix_.
        if len(keys) != 2 or None not in shapes or any(shape is not None and len(shape) != 1 for shape in shapes):
            cause = "a sparse matrix can be indexed only by slices, by a slice and a vector, or by np.ix_."
            raise TraceError(cause, REMEDY)
        return Sparse.of(self.entries().of_rows(keys[0]).T.of_rows(keys[1]).T, self.is_matrix).copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TraceError("cannot assign to a sparse matrix.", "Make it from `(data, (rows, columns))`.")

    def __add__(self, other: Any) -> Sparse:
        if isinstance(other, int) and other == 0:  # The start of `sum`.
            return self.copy()
        return Sparse.of(self.entries().plus(as_sparse(other).entries()), self.is_matrix)

    def __radd__(self, other: Any) -> Sparse:
        return self + other

    def __sub__(self, other: Any) -> Sparse:
        return self + -as_sparse(other)

    def __truediv__(self, other: Any) -> Sparse:
        if not _is_number(other):
            raise TraceError("a sparse matrix can be divided only by a number.", REMEDY)
        return self._with(values=array(self.values, None if self.dtype.kind == "c" else float) * (1.0 / other))

    def _for_each_entry(self, visit: Visitor) -> None:
        """Call `visit(row, column, value)` in a loop, having checked the indices."""
        walk = {"csr": self._walk_rows, "coo": self._walk_coordinates, "dia": self._walk_diagonals}[self.layout]
        walk((lambda i, j, value: visit(j, i, value)) if self.is_transposed else visit)

    def _for_each_row(self, visit: Callable[[Any, Callable[[Visitor], None]], None]) -> None:
        """Call `visit(row, walk)` in a loop, where `walk` visits that row's entries."""
        (starts, columns), (height, width) = self.structure, self.stored_shape
        arrays.require_same(starts.extents, (poly_of(height + 1),), "indptr has the shape {} and not {}")
        arrays.require_same(columns.extents, self.values.extents, "indices and data have the shapes {} and {}")

        def step(i: Any) -> None:
            start, stop = (integer(poly_of(_at(starts, k))) for k in (i, i + 1))
            is_ordered = (start >= 0) & (start <= stop) & (stop <= columns.size)
            require_all(is_ordered, ValueError, "indptr must rise from 0 to at most the number of stored elements")

            def walk(visit_entry: Visitor) -> None:
                def entry(k: Any) -> None:
                    visit_entry(i, _position(_at(columns, start + k), width), _at(self.values, start + k))

                for_each(stop - start, entry)

            visit(i, walk)

        for_each(height, step)

    def _walk_rows(self, visit: Visitor) -> None:
        self._for_each_row(lambda i, walk: walk(visit))

    def _walk_coordinates(self, visit: Visitor) -> None:
        for indices in self.structure:
            arrays.require_same(indices.extents, self.values.extents, "coords and data have the shapes {} and {}")

        def entry(k: Any) -> None:
            i, j = (_position(_at(x, k), n) for x, n in zip(self.structure, self.stored_shape, strict=True))
            visit(i, j, _at(self.values, k))

        for_each(self.values.size, entry)

    def _walk_diagonals(self, visit: Visitor) -> None:
        (offsets,), (height, width) = self.structure, self.stored_shape
        arrays.require_same(offsets.extents, self.values.extents[:1], "offsets and data have the lengths {} and {}")

        def diagonal(d: Any) -> None:
            offset = integer(poly_of(asarray_(_at(offsets, d), INT).clip(-height, width)))
            start = FUNCTIONS[max](offset, 0)
            count = FUNCTIONS[min](height + offset, width, self.values.shape[1]) - start
            for_each(count, lambda k: visit(start + k - offset, start + k, _at(self.values, d, start + k)))

        for_each(offsets.size, diagonal)

    def __matmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return Sparse.of(self.entries().times(as_sparse(other).entries()), self.is_matrix)
        x = asarray(other)
        if not x.ndim:
            raise ValueError("Scalar operands are not allowed, use '*' instead")
        if x.ndim > 2:
            raise TraceError("a sparse matrix times a stack of matrices is not supported.", "Reshape it to a matrix.")
        inner = poly_of(self.shape[1])
        arrays.require_equal(inner, x.extents[0], ValueError, "matmul: {} columns, but {} rows", inner, x.extents[0])
        product = zeros((self.shape[0], *x.shape[1:]), np.result_type(self.dtype, x.dtype))

        def sum_row(i: Any, walk: Callable[[Visitor], None]) -> None:
            total = zeros((), product.dtype)
            walk(lambda i, j, value: _add(total, value * _at(x, j)))
            _at(product, i)[...] = total

        if self.layout == "csr" and not self.is_transposed and x.ndim == 1:
            self._for_each_row(sum_row)
        else:
            self._for_each_entry(lambda i, j, value: _add(_at(product, i), value * _at(x, j)))
        return product

    def __rmatmul__(self, other: Any) -> Any:
        return (self.T @ asarray(other).T).T

    def dot(self, other: Any) -> Any:
        return self * other if _is_number(other) else self @ other

    def _scaled(self, factor: Any) -> Sparse:
        return self._with(values=self.values * factor)

    def _times(self, other: Any, product: Callable[[Any], Any]) -> Any:
        if _is_number(other):
            return self._scaled(other)
        if not self.is_matrix:
            raise TraceError("the elementwise product with a sparse array is not supported.", REMEDY)
        return product(other)

    def __mul__(self, other: Any) -> Any:
        return self._times(other, self.__matmul__)

    def __rmul__(self, other: Any) -> Any:
        return self._times(other, self.__rmatmul__)

    def __imul__(self, other: Any) -> Any:
        if not _is_number(other):
            return self * other
        FUNCTIONS[np.multiply](self.values, other, out=self.values)
        return self

    def __itruediv__(self, other: Any) -> Any:
        return self.__imul__(1.0 / other) if _is_number(other) else self / other

    def __neg__(self) -> Sparse:
        return self._with(values=FUNCTIONS[np.negative](self.values))

    def toarray(self) -> Array:
        dense = zeros(self.shape, self.dtype, "K")
        self._for_each_entry(lambda i, j, value: _add(_at(dense, i, j), value))
        return dense

    def diagonal(self, k: Any = 0) -> Array:
        top, (height, width) = FUNCTIONS[max](-k, 0), self.shape
        totals = zeros(height, self.dtype)
        self._for_each_entry(lambda i, j, value: _add(_at(totals, i), FUNCTIONS[np.where](j - i == k, value, False)))
        return totals[top : FUNCTIONS[max](width - k, 0)].copy()


def _add(target: Array, value: Any) -> None:
    target += value


def _is_number(value: Any) -> bool:
    return isinstance(value, (Traced, *NUMBERS)) and not extents_of(value)


def is_sparse(x: Any) -> bool:
    import scipy.sparse

    return isinstance(x, Sparse) or scipy.sparse.issparse(x)


def as_sparse(matrix: Any) -> Sparse:
    import scipy.sparse

    if isinstance(matrix, Sparse):
        return matrix
    if not is_sparse(matrix):
        raise TraceError("this needs a sparse matrix, and got a dense array or a number.", REMEDY)
    if matrix.format not in STRUCTURES:
        raise TraceError(f"the sparse format {matrix.format!r} is not supported.", "Convert it with .tocsr() outside.")
    read = functools.partial(current.outside.attribute, matrix)
    shape = read("_shape")
    if len(shape) != 2:
        raise TraceError("sparse arrays are supported with two axes only.", "Reshape it outside.")
    structure = read("coords") if matrix.format == "coo" else tuple(map(read, STRUCTURES[matrix.format]))
    is_matrix = isinstance(matrix, scipy.sparse.spmatrix)
    if matrix.format == "csc":
        return Sparse("csr", read("data"), structure, shape[::-1], is_matrix).T
    return Sparse(matrix.format, read("data"), structure, shape, is_matrix)


def _member(name: str, matrix: Any, /, *args: Any, **kwargs: Any) -> Any:
    member = getattr(as_sparse(matrix), name)
    if isinstance(getattr(Sparse, name), property):
        return member
    try:
        inspect.signature(member).bind(*args, **kwargs)
    except TypeError:
        raise TraceError(
            f"this form of `{name}` of a sparse matrix is not supported.", "Leave out the options."
        ) from None
    return member(*args, **kwargs)


OPERATORS: tuple[str, ...] = ("__matmul__", "__rmatmul__", "__mul__", "__rmul__", "__neg__")
OPERATORS += ("__add__", "__radd__", "__sub__", "__truediv__", "__getitem__", "__setitem__")
MEMBERS = ("shape", "dtype", "T", "transpose", "dot", "toarray", "diagonal", "copy", "tocsr", "tocsc")
FUNCTIONS.update({getattr(Sparse, name): getattr(Sparse, name) for name in (*OPERATORS, "__imul__", "__itruediv__")})


@on_import("scipy.sparse")
def _register_members(package: Any) -> None:
    for kind in (getattr(package, f"{layout}_{api}") for layout in STRUCTURES for api in ("array", "matrix")):
        for name in (*OPERATORS, *MEMBERS):
            if member := getattr(kind, name, None):
                FUNCTIONS[member.fget if isinstance(member, property) else member] = functools.partial(_member, name)
