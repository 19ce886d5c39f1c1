"""`numpy.linalg`: eigenvalues of symmetric matrices, singular values, QR and least squares."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from jitgrad.errors import TraceError
from jitgrad.ir.poly import Poly, axes
from jitgrad.ir.values import FLOAT, Atom, is_complex, real_dtype, value_of
from jitgrad.library.checks import refuse_option
from jitgrad.library.linalg import matrices, refuse_any, result_dtype, rounded, squares
from jitgrad.library.reductions import squared_size
from jitgrad.ops import linalg_decompositions as decompositions, linalg_hermitian
from jitgrad.ops.arithmetic import not_equal
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import index
from jitgrad.ops.linalg_complex import as_real_rows, embedded, extracted, from_real_rows, unpaired
from jitgrad.ops.linalg_pseudo_inverse import TruncatedSvd
from jitgrad.ops.linalg_stacks import corner
from jitgrad.ops.products import matmul, transposed
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, atom_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, integer, result

_EMPTY = np.empty((0, 0))
EighResult: Any = type(np.linalg.eigh(_EMPTY))
QRResult: Any = type(np.linalg.qr(_EMPTY))
SVDResult: Any = type(np.linalg.svd(_EMPTY))
ROUNDING_CUTOFF = 1e-14
_UNSET = object()


def _with_rank(a: Atom) -> tuple[Atom, Poly]:
    """The matrices, with one extent for both if they are square, and the lesser extent."""
    m, n = map(current.extents.canonical, a.shape[-2:])
    if current.extents.is_zero(m - n):
        m = n = current.extents.canonical(n if n.constant is not None else m)
    return corner(a, m, n), current.extents.smaller(m, n)


def symmetric_eigen(a: Atom, lower: bool, routine: str = "syevd") -> tuple[Atom, Atom]:
    if is_complex(a):
        status, values, vectors = linalg_hermitian.eigh(a, lower, "heevr" if routine == "syevr" else "heevd")
    else:
        status, values, rows = decompositions.eigh(a, lower=lower, routine=routine)
        vectors = transposed(rows)
    refuse_any(not_equal(status, 0), "Eigenvalues did not converge")
    return values, vectors


def _decompose_symmetric(a: Any, UPLO: str, routine: str) -> list[Any]:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return [rounded(part, result_dtype(a)) for part in symmetric_eigen(squares(a), UPLO.upper() == "L", routine)]


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return EighResult(*_decompose_symmetric(a, UPLO, "syevd"))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    return _decompose_symmetric(a, UPLO, decompositions.SYEVD_VALUES)[0]


def _check_svd(status: Atom) -> None:
    refuse_any(not_equal(status, 0), "SVD did not converge")


def singular_decomposition(a: Atom, full: bool, vectors: bool) -> list[Atom]:
    if is_complex(a):
        refuse_option(vectors, "finding the singular vectors of a complex matrix", "Use svdvals, pinv or lstsq.")
        return [unpaired(values, a) for values in singular_decomposition(embedded(a), full, vectors)]
    a, k = _with_rank(a)
    full = full and vectors and a.shape[-1] != a.shape[-2]
    if full and not current.extents.nonnegative(k - 1):
        raise TraceError("the full SVD of a matrix that may be empty is not supported.", "Pass full_matrices=False.")
    status, s, *bases = decompositions.svd(a, k, full=full)
    _check_svd(status)
    if not vectors:
        return [s]
    u, vh = (x if k in x.shape[-2:] else decompositions.COMPLETED_BASIS(x, a) for x in map(transposed, bases))
    return [u, s, vh]


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    refuse_option(hermitian, "hermitian=True")
    parts = singular_decomposition(matrices(a), bool(full_matrices), bool(compute_uv))
    results = [rounded(part, result_dtype(a)) for part in parts]
    return SVDResult(*results) if compute_uv else results[0]


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Array:
    return svd(x, compute_uv=False)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    refuse_option(len(asarray(A).extents) < 2, "the rank of a vector", "Use np.any.")
    s = svdvals(A)
    if tol is None:
        rtol = FUNCTIONS[max](*asarray(A).shape[-2:]) * np.finfo(s.dtype).eps if rtol is None else rtol
        tol = s.max(-1, initial=0) * rtol
    return (s > asarray(tol)[..., None]).sum(-1)


def thin_qr(a: Atom, must_be_square: bool) -> tuple[Atom, Atom]:
    refuse_option(is_complex(a), "the QR factorisation of a complex matrix", "Use lstsq or cholesky.")
    a, k = _with_rank(a)
    m, n = a.shape[-2:]
    if k not in (m, n):
        raise TraceError("QR needs to know while compiling whether the matrix is tall or wide.", "Use the SVD.")
    refuse_option(must_be_square and k != m, "the complete QR factorisation of a tall matrix", "Ask for the thin one.")
    qt, rt = decompositions.qr(corner(a, m, k))
    if k == n:
        return transposed(qt), transposed(rt)
    *position, j = axes(len(a.shape))
    rest = matmul(qt, index(a, (*position, j + k), (*a.shape[:-1], n - k)))
    return transposed(qt), arrays.concatenate([Array.new(transposed(rt)), Array.new(rest)], len(a.shape) - 1)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    refuse_option(mode not in ("reduced", "complete", "r"), f"mode={mode!r}", "Use 'reduced' or 'r'.")
    q, r = (rounded(part, result_dtype(a)) for part in thin_qr(matrices(a), mode == "complete"))
    return r if mode == "r" else QRResult(q, r)


def truncated_svd(a: Atom, cutoff: Any, epsilon: float) -> TruncatedSvd:
    """The default cutoff is `epsilon` times the larger extent. That of a complex matrix is of its embedding."""
    epsilon /= 1 + is_complex(a)
    a, k = _with_rank(embedded(a))
    relative = FUNCTIONS[max](*map(integer, a.shape[-2:])) * epsilon if cutoff is None else cutoff
    ratio = atom_of(relative, a.dtype, a.shape[:-2])
    known = value_of(ratio)
    is_rounding = epsilon <= np.finfo(a.dtype).eps if cutoff is None else known is not None and known < ROUNDING_CUTOFF
    truncated = TruncatedSvd.of(a, k, stretched(ratio, a.shape[:-2]), is_rounding)
    _check_svd(truncated.status)
    return truncated


def pseudo_inverse(a: Atom, cutoff: Any, epsilon: float) -> Atom:
    return extracted(truncated_svd(a, cutoff, epsilon).pseudo_inverse(), a)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Array:
    refuse_option(hermitian, "hermitian=True")
    if rcond is not None and rtol is not _UNSET:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    cutoff = rtol if rtol is not _UNSET else 1e-15 if rcond is None else rcond
    dtype = result_dtype(a)
    return rounded(pseudo_inverse(matrices(a), cutoff, float(np.finfo(dtype).eps)), dtype)


def least_squares(a: Array, b: Array, cutoff: Any, dtype: np.dtype) -> tuple[Array, Array, Any, Array]:
    """The solution, each column's sum of squares (or none, unless the problem is overdetermined), the rank and s."""
    if len(a.extents) != 2 or len(b.extents) not in (1, 2):
        raise LinAlgError("lstsq takes one matrix, and a vector or a matrix")
    (m, n), rows = a.extents, b.extents[0]
    arrays.require_equal(m, rows, LinAlgError, "Incompatible dimensions: {} and {} rows", m, rows)
    epsilon = float(np.finfo(FLOAT).eps)
    if cutoff is not None:  # LAPACK takes any other cutoff to mean machine precision.
        cutoff = FUNCTIONS[np.where]((cutoff > 0) & (cutoff < 1), cutoff, epsilon / 2)[()]
    matrix = atom_of(a, np.promote_types(dtype, FLOAT))
    truncated, copies = truncated_svd(matrix, cutoff, epsilon), 1 + is_complex(matrix)
    rank = Array.new(unpaired(truncated.kept, matrix)).sum()
    columns = b[:, None] if len(b.extents) == 1 else b
    right = atom_of(columns, matrix.dtype, (truncated.a.shape[0] // copies, columns.extents[1]))
    x = result(from_real_rows(truncated.solve(as_real_rows(right))) if is_complex(right) else truncated.solve(right))
    squares_left = squared_size(columns - a @ x).sum(0)
    residuals = squares_left[: columns.shape[1] * ((rank == integer(n)) & (integer(m) > integer(n)))]
    x = x[:, 0] if len(b.extents) == 1 else x
    return x.astype(dtype), residuals.astype(real_dtype(dtype)), rank, rounded(unpaired(truncated.s, matrix), dtype)


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    x, residuals, rank, s = least_squares(asarray(a), asarray(b), rcond, result_dtype(a, b))
    return x, residuals, rank.astype(np.int32), s
