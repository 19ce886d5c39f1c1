"""`numpy.linalg` and `scipy.linalg`. What is compared does not depend on the arbitrary signs of vectors."""

import numpy as np
import scipy.linalg as sl

la = np.linalg


def recomposed(u, s, vh):
    return s, (u * s[..., None, :] ** 2) @ vh


def of_eigenpairs(values, vectors):
    return values, (vectors * np.sqrt(values)[..., None, :]) @ vectors.mT.conj()


def swapped(a):
    """A matrix that needs pivoting."""
    return np.roll(a, 1, -2)


OF_NUMPY = [
    lambda e, v, m: (la.solve(swapped(e), v), la.solve(e[0], m), la.inv(swapped(e))),
    lambda e: (la.det(swapped(e) / 50), la.slogdet(swapped(e))),
    lambda e: (la.cholesky(e), la.cholesky(e[0], upper=True)),
    lambda e: (la.eigvalsh(e), la.eigvalsh(e[0], "U")),
    lambda e: of_eigenpairs(*la.eigh(e)),
    lambda t: (la.svdvals(t), la.svd(t[0].T, compute_uv=False), la.matrix_rank(t)),
    lambda t: recomposed(*la.svd(t, full_matrices=False)),
    lambda t: (la.qr(t), la.qr(t[0].T, "r")),
    lambda t: (la.pinv(t), la.pinv(t[0].T)),
    lambda m, v: la.lstsq(m, v),
    lambda s, a: (la.matrix_power(s, 3), la.matrix_power(s, 0), la.matrix_power(a, -2)),
    lambda m, q, v: la.multi_dot([v, m, q, m]),
    lambda m, v: [la.norm(v, order) for order in (None, 0, 1, 3, np.inf)] + [la.norm(m, axis=1), la.norm(0 * v, 3)],
    lambda m: [la.norm(m, order, keepdims=True) for order in ("fro", 1, -1, np.inf)],
    lambda t: [la.norm(t, order, (2, 1), order == 2) for order in (2, -2, "nuc")],
    lambda v: la.norm(v, "fro"),
    lambda t: (la.vector_norm(t), la.vector_norm(t, axis=(0, 2), ord=1), la.matrix_norm(t, ord=np.inf, keepdims=True)),
    lambda e: [la.cond(e, order) for order in (None, -2, 1, "fro")],
    lambda t, q, u: (la.matmul(t, q), la.matrix_transpose(t), la.vecdot(t, u), la.tensordot(t, q, axes=1)),
    lambda t, v, u: (la.diagonal(t, offset=1), la.trace(t), la.outer(v, u), la.cross(t[..., :3], u[:3])),
]

OF_SCIPY = [
    lambda a, m: (sl.solve(swapped(a), m), sl.solve(a, m, assume_a="pos"), sl.inv(a)),
    lambda a: (sl.det(swapped(np.float64(a)) / 50), sl.det(a).dtype.itemsize),
    lambda a, m, v: (sl.solve_triangular(a, m), sl.solve_triangular(a, v, "C", lower=True)),
    lambda a, v: (sl.cholesky(a), sl.cho_solve(sl.cho_factor(a, lower=True), v)),
    lambda a, v, m: (factors := sl.lu_factor(swapped(a)), sl.lu_solve(factors, v), sl.lu_solve(factors, m, 1)),
    lambda s, m: sl.solve_banded((1, 1), s[:3] + np.array([[0], [20], [0]], np.float32), m),
    lambda a: (sl.eigvalsh(a), sl.eigh(a, lower=False, eigvals_only=True)),
    lambda a: of_eigenpairs(*sl.eigh(a)),
    lambda m: (recomposed(*sl.svd(m, full_matrices=False)), sl.qr(m, mode="economic")),
    lambda m: (sl.svdvals(m), sl.pinv(m)),
    lambda q, u: sl.lstsq(q, u)[::2],
    lambda s: sl.expm(s / 2),
    lambda m, v: (sl.norm(v), sl.norm(v, 1), sl.norm(m), sl.norm(m, axis=0)),
    lambda m, u, c: sl.block_diag(m, u, c),
]

CASES = OF_NUMPY + OF_SCIPY

REFUSED = [
    lambda m: la.qr(m, mode="complete"),
    lambda s: la.svd(s, hermitian=True),
    lambda s: la.eig(s),
    lambda s: sl.eigh(s, subset_by_index=(0, 0)),
    lambda m: sl.qr(m, mode="economic", pivoting=True),
    lambda a, v: sl.solve(a, v, assume_a="tridiagonal"),
    lambda m: sl.lu_factor(m),
]
