"""`scipy.linalg`. Unlike NumPy, it computes in float32 when given float32, and checks for inf and NaN.

The `overwrite_*` options only permit SciPy to spoil an argument, so there is nothing to do for them.
"""

import operator
import sys
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import Poly, axes
from jitgrad.ir.values import Atom, constant, is_complex
from jitgrad.library import linalg_decompositions as decompositions, norms
from jitgrad.library.checks import refuse_option
from jitgrad.library.creation import full
from jitgrad.library.joining import concatenate
from jitgrad.library.linalg import (
    cholesky_factor,
    determinant,
    matrices,
    refuse_any,
    result_dtype,
    rounded,
    solve_general,
    solved,
    squares,
    stacked,
)
from jitgrad.library.packages import implements_in
from jitgrad.ops import linalg, linalg_banded
from jitgrad.ops.arithmetic import equal, less_equal, not_equal, select, stop_gradient
from jitgrad.ops.complex import conjugate
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import index
from jitgrad.ops.linalg_complex import embedded, embedded_band, hermitian
from jitgrad.ops.linalg_stacks import corner, diagonal, diagonal_number, from_lower, identity_like, per_column, triangle
from jitgrad.ops.products import transposed
from jitgrad.ops.reductions import reduce_max
from jitgrad.tracing import arrays, sequences
from jitgrad.tracing.arrays import asarray, atom_of
from jitgrad.tracing.state import require
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array, concrete, result

square = partial(squares, error=ValueError)


def checked_dtype(check_finite: bool, *operands: Any) -> np.dtype:
    for x in map(asarray, operands):
        if x.dtype.itemsize < 4:  # SciPy's functions disagree on whether these become float32.
            raise TraceError(f"scipy.linalg is not supported for {x.dtype} arrays.", "Convert with .astype(float).")
        if check_finite and x.dtype.kind in "fc":
            refuse_any(not_equal(x.atom - x.atom, 0), "array must not contain infs or NaNs", ValueError)
    return result_dtype(*operands)


def returned(x: Atom | Array) -> Array:
    """SciPy's results are often in Fortran order."""
    return Array.new(x.atom if isinstance(x, Array) else x, row_major=False)


def is_transposed(trans: Any) -> bool:
    if (trans := concrete(trans)) not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    return trans not in (0, "N")


def _solve_triangular(a: Atom, b: Any, lower: bool, unit: bool = False, flipped: bool = False) -> Array:
    if not unit:
        refuse_any(equal(diagonal(a), 0), "singular matrix: there is a zero on the diagonal")
    if is_complex(a):
        # With ones on its diagonal, the embedding is triangular too.
        a, lower, dtype = transposed(a) if flipped else a, lower != flipped, a.dtype
        scales = stretched(constant(1, dtype), a.shape[:-1]) if unit else diagonal(a)
        m = embedded(triangle(a / per_column(scales, a.shape), lower, strict=True))
        scaled = solved(m, b, partial(linalg.solve_triangular, lower=lower, unit=True), dtype)
        return returned(scaled / (Array.new(scales) if asarray(b).ndim == 1 else Array.new(scales)[..., None]))
    return returned(solved(a, b, partial(linalg.solve_triangular, lower=lower, unit=unit, transposed=flipped), a.dtype))


@implements_in("scipy.linalg")
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    x = square(a, checked_dtype(check_finite, a, b))
    x = conjugate(x) if concrete(trans) in (2, "C") else x
    return _solve_triangular(x, b, bool(lower), bool(unit_diagonal), is_transposed(trans))


@implements_in("scipy.linalg")
def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return returned(cholesky_factor(square(a, checked_dtype(check_finite, a)), bool(lower)))


@implements_in("scipy.linalg")
def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, bool]:
    refuse_option(len(asarray(a).extents) > 2, "a stack of matrices", "Use cholesky, which takes one.")
    x, lower = square(a, checked_dtype(check_finite, a)), bool(lower)
    number = diagonal_number(x.shape)
    # The other triangle is left as it was.
    return returned(select(less_equal(number if lower else -number, 0), cholesky_factor(x, lower), x)), lower


def _solve_cholesky(factor: Atom, b: Any, lower: bool) -> Array:
    if is_complex(factor):
        first, second = (factor, conjugate(factor)) if lower else (conjugate(factor), factor)
        return _solve_triangular(second, _solve_triangular(first, b, lower, flipped=not lower), lower, flipped=lower)

    def both(m: Atom, x: Atom) -> Atom:
        half = linalg.solve_triangular(m, x, lower, transposed=not lower)
        return linalg.solve_triangular(m, half, lower, transposed=lower)

    return returned(solved(factor, b, both, factor.dtype))


@implements_in("scipy.linalg")
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Array:
    c, lower = sequences.items_of(c_and_lower)
    return _solve_cholesky(square(c, checked_dtype(check_finite, c, b)), b, bool(lower))


def _solve_structured(a: Atom, b: Any, structure: str | None, lower: bool, flipped: bool) -> Array:
    refuse_option(flipped and is_complex(a), "transposed=True for a complex matrix", "Pass `a.T`.")
    if structure in ("pos", "positive definite"):
        return _solve_cholesky(cholesky_factor(a, lower), b, lower)
    if structure in ("lower triangular", "upper triangular"):
        return _solve_triangular(a, b, structure == "lower triangular", flipped=flipped)
    if structure in ("her", "hermitian"):
        a = hermitian(a, lower)
    elif structure in ("sym", "symmetric"):
        a = from_lower(a if lower else transposed(a))
    else:
        refuse_option(structure not in (None, "gen", "general"), f"assume_a={structure!r}")
    return returned(solve_general(transposed(a) if flipped else a, b, a.dtype))


@implements_in("scipy.linalg")
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    return _solve_structured(square(a, checked_dtype(check_finite, a, b)), b, assume_a, bool(lower), bool(transposed))


@implements_in("scipy.linalg")
def inv(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: str | None = None, lower: bool = False
) -> Array:
    x = square(a, checked_dtype(check_finite, a))
    return _solve_structured(x, Array.new(identity_like(x)), assume_a, bool(lower), False)


@implements_in("scipy.linalg")
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    checked_dtype(check_finite, a)
    return result(determinant(square(a)))


@implements_in("scipy.linalg")
def solve_banded(
    l_and_u: Any, ab: Any, b: Any, overwrite_ab: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    below, above = map(operator.index, sequences.items_of(l_and_u))
    if min(below, above) < 0:
        raise ValueError("the numbers of diagonals cannot be negative")
    band, width = matrices(ab, checked_dtype(check_finite, ab, b)), Poly.of(below + above + 1)
    complaint = "l + u + 1 is {}, but ab has {} rows"
    arrays.require_equal(width, band.shape[-2], ValueError, complaint, width, band.shape[-2])
    band, dtype = corner(band, width, band.shape[-1]), band.dtype
    if is_complex(band):
        band, below, above = embedded_band(band), 2 * below + 1, 2 * above + 1
    factors, pivots = linalg_banded.factor_band(transposed(band), below, above)
    entries = index(factors, (*axes(len(pivots.shape)), Poly.of(below + above)), pivots.shape)
    refuse_any(equal(entries, 0), "singular matrix")

    def solver(m: Atom, x: Atom) -> Atom:
        swaps = stacked(pivots, m.shape[:-2], 1)
        return linalg_banded.BAND_SOLVE(m, x, swaps, below=below, above=above, transposed=False)

    return returned(solved(factors, b, solver, dtype))


@implements_in("scipy.linalg")
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    driver: str | None = None,
) -> Any:
    routines = {None: "syevr", "evr": "syevr", "evd": "syevd"} if b is None else {None: "syevd", "gvd": "syevd"}
    refuse_option(driver not in routines, f"driver={driver!r}")
    dtype, lower = checked_dtype(check_finite, a, *[b] * (b is not None)), bool(lower)
    x = square(a, dtype)
    if b is None:
        values, vectors = decompositions.symmetric_eigen(x, lower, routines[driver])
    else:
        refuse_option(is_complex(x), "a generalised problem with complex matrices", "Reduce it with cholesky.")
        factor = cholesky_factor(square(b, dtype), lower)
        factor, x = (factor, x) if lower else (transposed(factor), transposed(x))
        half = _solve_triangular(factor, Array.new(from_lower(x)), True)
        reduced = _solve_triangular(factor, half.mT, True)
        values, vectors = decompositions.symmetric_eigen(square(reduced, dtype), lower)
        vectors = _solve_triangular(factor, Array.new(vectors), True, flipped=True)
    return returned(values) if eigvals_only else (returned(values), returned(vectors))


@implements_in("scipy.linalg")
def eigvalsh(
    a: Any, b: Any = None, *, lower: bool = True, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    return eigh(a, b, lower=lower, eigvals_only=True, check_finite=check_finite)


@implements_in("scipy.linalg")
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    x = matrices(a, checked_dtype(check_finite, a))
    parts = tuple(map(returned, decompositions.singular_decomposition(x, bool(full_matrices), bool(compute_uv))))
    return parts if compute_uv else parts[0]


@implements_in("scipy.linalg")
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return svd(a, compute_uv=False, check_finite=check_finite)


@implements_in("scipy.linalg")
def qr(a: Any, overwrite_a: bool = False, *, mode: str = "full", check_finite: bool = True) -> tuple[Array, ...]:
    refuse_option(mode not in ("full", "economic"), f"mode={mode!r}", "Use 'economic'.")
    return tuple(map(returned, decompositions.thin_qr(matrices(a, checked_dtype(check_finite, a)), mode == "full")))


@implements_in("scipy.linalg")
def pinv(a: Any, *, rtol: Any = None, check_finite: bool = True) -> Array:
    x = matrices(a, checked_dtype(check_finite, a))
    return returned(decompositions.pseudo_inverse(x, rtol, float(np.finfo(x.dtype).eps)))


@implements_in("scipy.linalg")
def lstsq(
    a: Any, b: Any, cond: Any = None, overwrite_a: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> tuple[Any, ...]:
    a, b, dtype = asarray(a), asarray(b), checked_dtype(check_finite, a, b)
    cutoff = float(np.finfo(dtype).eps) if cond is None else cond
    x, residuals, rank, s = decompositions.least_squares(a, b, cutoff, dtype)
    is_tall = concrete(a.shape[0] > a.shape[1])
    if 0 not in a.extents and isinstance(sys.modules["scipy.linalg"].lstsq(np.eye(1), np.ones(1))[2], np.generic):
        # From version 1.18, the rank is a NumPy integer, and at a lower one the residuals are NaN.
        if is_tall:
            residuals = concatenate([residuals, full(b.shape[1:] or 1, np.nan, residuals.dtype)])
            residuals = residuals[: b.shape[1]] if b.ndim == 2 else residuals[0, ...]
        return returned(x), residuals, rank, s
    if len(b.extents) == 1 and is_tall:
        # SciPy gives a number, or at a lower rank an empty array.
        require(atom_of(rank == a.shape[1]), TraceError, _deficient_rank)
        residuals = residuals.sum()
    return returned(x), residuals, FUNCTIONS[int](rank), s


def _deficient_rank() -> TraceError:
    cause = "scipy.linalg.lstsq returns other types for a tall matrix whose columns are not independent."
    return TraceError(cause, "Use np.linalg.lstsq.")


@implements_in("scipy.linalg")
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Any:
    a = asarray(a)
    checked_dtype(check_finite, a)
    is_length = a.ndim == 1 and axis is None and not keepdims and concrete(ord) in (None, 2)
    if is_length and a.dtype.kind in "fc" and a.extents[0] != 0:
        # SciPy gives a Python number here, and scales so that the squares cannot overflow or underflow.
        size = rounded(stop_gradient(reduce_max(abs(a).atom)), a.dtype)
        size = FUNCTIONS[np.where]((size > 0) & (size < np.inf), size, 1)
        return FUNCTIONS[float](size * norms.norm(a / size))
    return norms.norm(a, ord, axis, keepdims)
