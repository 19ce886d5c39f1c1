"""Misfit of a screened-diffusion problem on an irregular sparse network, solved by conjugate gradients in CSR form."""

import math

import numba
import numpy as np

TOL = 1e-10
MAX_ITER = 70


@numba.njit
def csr_matvec(indptr, indices, values, x, out):
    for i in range(len(indptr) - 1):
        acc = 0.0
        for k in range(indptr[i], indptr[i + 1]):
            acc += values[k] * x[indices[k]]
        out[i] = acc


def loss(params, indptr, indices, laplacian, b, observed):
    n = b.size
    # The unknown absorption rates go on the diagonal of the network Laplacian.
    values = laplacian.copy()
    for i in range(n):
        for k in range(indptr[i], indptr[i + 1]):
            if indices[k] == i:
                values[k] += math.exp(params[i])

    x = np.zeros(n)
    r = b.copy()
    p = r.copy()
    Ap = np.empty(n)
    rs = r @ r
    stop = TOL * np.linalg.norm(b)
    iteration = 0
    while math.sqrt(rs) > stop and iteration < MAX_ITER:
        csr_matvec(indptr, indices, values, p, Ap)
        alpha = rs / np.dot(p, Ap)
        x += alpha * p
        r -= alpha * Ap
        rs_new = np.dot(r, r)
        p = r + (rs_new / rs) * p
        rs = rs_new
        iteration += 1
    return 0.5 * np.sum((x - observed) ** 2)


def inputs(size, seed=0):
    import scipy.sparse as sp

    rng = np.random.default_rng(seed)
    side = {"small": 3, "large": 90}[size]
    n = side * side
    node = np.arange(n).reshape(side, side)
    braced = rng.random((side - 1, side - 1)) < 0.5
    i = np.concatenate([node[:, :-1].ravel(), node[:-1].ravel(), node[:-1, :-1][braced]])
    j = np.concatenate([node[:, 1:].ravel(), node[1:].ravel(), node[1:, 1:][braced]])
    W = sp.coo_matrix((rng.uniform(0.5, 1.5, i.size), (i, j)), shape=(n, n))
    W = W + W.T
    L = (sp.diags(np.asarray(W.sum(axis=1)).ravel()) - W).tocsr()
    L.sort_indices()
    params = math.log(0.3) + 0.3 * rng.standard_normal(n)
    return (
        params,
        L.indptr.astype(np.int64),
        L.indices.astype(np.int64),
        L.data,
        rng.uniform(0.0, 1.0, n),
        rng.normal(1.0, 0.1, n),
    )


def jax_loss(params, indptr, indices, laplacian, b, observed):
    import jax.numpy as jnp
    from jax import lax

    n, nnz = b.shape[0], indices.shape[0]
    rows = jnp.cumsum(jnp.zeros(nnz, indices.dtype).at[indptr[1:-1]].add(1))
    absorption = jnp.exp(params)
    stop = TOL**2 * (b @ b)

    def matvec(p):
        products = laplacian * p.at[indices].get(mode="promise_in_bounds")
        return (absorption * p).at[rows].add(products, indices_are_sorted=True, mode="promise_in_bounds")

    def step(carry, _):
        x, r, p, rs = carry
        active = rs > stop
        Ap = matvec(p)
        alpha = jnp.where(active, rs / jnp.where(active, p @ Ap, 1.0), 0.0)
        r = r - alpha * Ap
        rs_new = r @ r
        beta = jnp.where(active, rs_new / jnp.where(active, rs, 1.0), 0.0)
        return (x + alpha * p, r, r + beta * p, rs_new), None

    # Conjugate gradients needs at most n steps in exact arithmetic.
    (x, _, _, _), _ = lax.scan(step, (jnp.zeros(n), b, b, b @ b), None, length=min(n + 1, MAX_ITER))
    return 0.5 * jnp.sum((x - observed) ** 2)
