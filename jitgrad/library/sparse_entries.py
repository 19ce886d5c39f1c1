"""A sparse matrix as a list of entries, on which its algebra is short. Entries at the same place add up."""

from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT
from jitgrad.library.checks import require_all
from jitgrad.library.creation import arange, asarray_
from jitgrad.library.joining import concatenate
from jitgrad.library.selection import picked
from jitgrad.library.sorting import argsort
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import poly_of
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array


class Entries(NamedTuple):
    """The indices are within bounds."""

    rows: Array
    columns: Array
    values: Array
    shape: tuple[Any, ...]

    @staticmethod
    def checked(rows: Any, columns: Any, values: Array, shape: Any, error: type[Exception] = IndexError) -> Entries:
        if values.dtype.itemsize < 4:
            # SciPy adds up entries before it widens them, and so may wrap round.
            raise TraceError(f"this is not supported on a sparse matrix of {values.dtype}.", "Convert it to floats.")
        indices = [asarray_(rows, INT), asarray_(columns, INT)]
        for along, length in zip(indices, shape, strict=True):
            if along.ndim != 1 or values.ndim != 1:
                raise ValueError("the indices and data of a sparse matrix must be one-dimensional")
            arrays.require_same(along.extents, values.extents, "indices and data have the shapes {} and {}")
            require_all((along >= 0) & (along < length), error, "the sparse matrix has an index out of bounds")
        return Entries(indices[0], indices[1], values, tuple(shape))

    @property
    def T(self) -> Entries:
        return Entries(self.columns, self.rows, self.values, self.shape[::-1])

    def plus(self, other: Entries) -> Entries:
        ours, theirs = (tuple(map(poly_of, part.shape)) for part in (self, other))
        arrays.require_same(ours, theirs, "sparse matrices of shapes {} and {} cannot be added")
        rows, columns, values = (concatenate(pair) for pair in zip(self[:3], other[:3], strict=True))
        return Entries(rows, columns, values, self.shape)

    def times(self, other: Entries) -> Entries:
        inner = poly_of(self.shape[1]), poly_of(other.shape[0])
        arrays.require_equal(*inner, ValueError, "matmul: {} columns, but {} rows", *inner)
        left, right = _matches(self.columns, other.rows, self.shape[1])
        values = picked(self.values, left) * picked(other.values, right)
        return Entries(picked(self.rows, left), picked(other.columns, right), values, (self.shape[0], other.shape[1]))

    def kron(self, other: Entries) -> Entries:
        rows = (self.rows[:, None] * other.shape[0] + other.rows).ravel()
        columns = (self.columns[:, None] * other.shape[1] + other.columns).ravel()
        shape = tuple(m * n for m, n in zip(self.shape, other.shape, strict=True))
        return Entries(rows, columns, (self.values[:, None] * other.values).ravel(), shape)

    def of_rows(self, key: Any) -> Entries:
        """`matrix[key, :]` for a slice, a mask or a vector of indices."""
        if isinstance(key, slice) and key.start is key.stop is key.step is None:
            return self
        chosen = arange(self.shape[0])[key]
        kept, rows = _matches(self.rows, chosen, self.shape[0])
        return Entries(rows, picked(self.columns, kept), picked(self.values, kept), (chosen.size, self.shape[1]))


def _matches(left: Array, right: Array, bound: Any) -> tuple[Array, Array]:
    """All the pairs of positions (i, j) with `left[i] == right[j]`, for values in `range(bound)`."""
    counts = FUNCTIONS[np.bincount](right, minlength=bound)
    partners = picked(counts, left)
    i = arange(left.size).repeat(partners)
    # Where the run of equal values ends in the sorted `right`, less where the pairs of this `i` end.
    shift = picked(counts.cumsum(), left) - partners.cumsum()
    return i, picked(argsort(right, stable=True), arange(i.size) + picked(shift, i))
