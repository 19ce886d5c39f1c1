"""`scipy.sparse` matrices, from outside and made inside."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve


def products(matrix, u, v, q):
    return matrix @ u, matrix @ q, v @ matrix, q @ matrix, matrix.T @ v, matrix.dot(u), matrix.transpose().dot(q.T)


def parts(matrix):
    return matrix.shape, matrix.T.shape, matrix.toarray(), [matrix.diagonal(k) for k in (0, 1, -2, 99)]


def algebra(matrix, i, b):
    made = matrix + 2 * matrix, matrix.copy() - matrix / 4, matrix @ matrix.T, sp.kron(matrix, matrix.T), sum([matrix])
    rows = matrix.tocsr()
    chosen = rows[i], rows[b][:, ::-2], matrix.T.tocsc()[1:, i], rows[np.ix_(i, [0, -1, 0])]
    return [part.toarray() for part in (*made, *chosen)]


def assembled(kind, i, v):
    matrix = kind((v[i], (i, i[::-1] // 2)), shape=(len(v), len(v)))
    return matrix.toarray(), (kind(matrix) + kind((len(v), len(v)), dtype=v.dtype)) @ v, sp.issparse(matrix)


def scaled_in_place(v, z):
    matrix = same = sp.diags(v * 1.0).tocsr()
    matrix *= z[()]
    matrix /= 4
    return same.toarray()


def system(v, w):
    return sp.diags([v[1:] / 9, w * w + 9.0, w[2:] / 9], [-1, 0, 2]).tocsc()


CASES = [
    lambda csr_array, u, v, q: (products(csr_array, u, v, q), parts(csr_array)),
    lambda csc_matrix, u, v, q: (products(csc_matrix, u, v, q), parts(csc_matrix)),
    lambda coo_array, u, v, q: (products(coo_array, u, v, q), parts(coo_array)),
    lambda dia_matrix, u, v, q: (products(dia_matrix, u, v, q), parts(dia_matrix)),
    lambda csr_matrix, coo_matrix, u, v: (csr_matrix * u, v * coo_matrix, csr_matrix.T * v, csr_matrix.get_shape()),
    lambda csc_array, dia_array, u, z: (-csc_array @ u, z[()] * dia_array @ u, (csc_array * z[()]).T.toarray()),
    lambda csr_array, c: (csr_array @ ([c] * 3), csr_array.data.sum(), csr_array.dtype == "f8"),
    lambda csr_array, v: csr_array @ v,
    lambda csr_array, i, b: algebra(csr_array, i, b),
    lambda csc_matrix, i, b: algebra(csc_matrix, i, b),
    lambda dia_array, i, b: algebra(dia_array, i, b),
    lambda coo_matrix, csr_matrix: (coo_matrix * csr_matrix.T).toarray(),
    lambda csr_array: csr_array + csr_array.T,
    lambda i, v: [assembled(kind, i, v) for kind in (sp.coo_array, sp.csr_matrix, sp.csc_array)],
    lambda i, v: [assembled(kind, i, v) for kind in (sp.coo_matrix, sp.csr_array, sp.csc_matrix)],
    lambda i, v: sp.coo_array((v[i], (i, i + 1))).toarray(),
    lambda i: sp.coo_array((i, (i, i - 99)), shape=(20, 20)).toarray(),
    lambda n, c: sp.diags([c, -2.0, 1.0], [-1, 0, 2], shape=(n + 1, n + 3), format="csr").toarray(),
    lambda v, w: (sp.diags(v, -1, dtype=v.dtype) * np.append(w, 1), sp.diags_array(v * 1.0, offsets=2).toarray()),
    lambda n: [x.toarray() for x in (sp.eye(n, 3, -1), sp.eye_array(n, k=1, dtype=int), sp.identity(n))],
    lambda v, z: scaled_in_place(v, z),
    lambda v, w, m: (spsolve(system(v, w), v), spsolve(system(w, v), m), spsolve(system(v, v), m[:, :1])),
    lambda v, w, u: spsolve(system(v, w), u),
]

REFUSED = [
    lambda csr_array, i: csr_array[i, i % 3],
    lambda m: sp.csr_array(m),
    lambda csr_array: isinstance(csr_array.T, sp.sparray),
    lambda csr_array, m: csr_array * m,
    lambda csr_array, m: csr_array + m,
    lambda csr_array: csr_array.T.sum(),
    lambda csr_array: csr_array.toarray(order="F"),
    lambda lil_array, u: lil_array @ u,
]
