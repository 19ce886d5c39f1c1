"""`scipy.linalg.lu_factor` and `lu_solve`, whose factors are ordinary arrays with derivatives of their own."""

import sys
from typing import Any

import numpy as np

from jitgrad.ir.values import Atom
from jitgrad.library.checks import refuse_option
from jitgrad.library.creation import arange
from jitgrad.library.linalg import solved
from jitgrad.library.linalg_scipy import checked_dtype, is_transposed, returned, square
from jitgrad.library.loops import for_each
from jitgrad.library.packages import implements_in
from jitgrad.ops import linalg
from jitgrad.ops.arithmetic import stop_gradient
from jitgrad.ops.products import transposed
from jitgrad.tracing import arrays, sequences
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.values import Array


def _row_order(pivots: Array) -> Array:
    order = arange(pivots.size)

    def swap(k: Any) -> None:
        order[k], order[pivots[k]] = order[pivots[k]], order[k]

    for_each(pivots.size, swap)
    return order


def _one_square(a: Any, check_finite: bool, *others: Any) -> Atom:
    dtype = checked_dtype(check_finite, a, *others)
    refuse_option(dtype.kind == "c", "the LU factorisation of a complex system", "Use solve or inv.")
    refuse_option(asarray(a).ndim > 2, "a stack of matrices", "Loop over it.")
    return square(a, dtype)


@implements_in("scipy.linalg")
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    shape = asarray(a).shape
    refuse_option(len(shape) == 2 and shape[0] != shape[1], "a matrix that is not square", "Use the QR factorisation.")
    x = _one_square(a, check_finite)
    factors, swaps = linalg.lu(stop_gradient(x))
    pivots = Array.new(swaps) - 1
    entries = linalg.LU_ENTRIES(transposed(factors), Array.new(x)[_row_order(pivots)].atom)
    # SciPy's Python wrappers and its Cython interface can be built with different integer widths.
    return returned(entries), pivots.astype(sys.modules["scipy.linalg"].lu_factor(np.eye(1))[1].dtype)


@implements_in("scipy.linalg")
def lu_solve(lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    factors, pivots = map(asarray, sequences.items_of(lu_and_piv))
    b, flipped = asarray(b), is_transposed(trans)
    refuse_option(b.ndim > 2, "a stack of right-hand sides", "Reshape it to a matrix.")
    # SciPy checks the right-hand side alone.
    checked_dtype(check_finite, b)
    m = _one_square(factors, False, b)
    for given in (pivots, b):
        arrays.require_same(given.extents[:1], m.shape[:1], "the lengths {} and {} are incompatible")
    order = _row_order(pivots)

    def both(m: Atom, x: Atom) -> Atom:
        for lower in (not flipped, flipped):
            x = linalg.solve_triangular(m, x, lower, unit=lower, transposed=flipped)
        return x

    x = solved(m, b if flipped else b[order], both, m.dtype)
    if flipped:
        x[order] = x.copy()
    return returned(x)
