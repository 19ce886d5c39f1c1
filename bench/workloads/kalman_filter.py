"""Kalman-filter negative log-likelihood of a linear state-space model with missing observations."""

import math

import numpy as np
from numba.extending import register_jitable


@register_jitable
def unpack(params, n, m):
    A = params[: n * n].reshape((n, n))
    Q = np.diag(np.exp(params[n * n : n * n + n]))
    R = np.diag(np.exp(params[-m:]))
    return A, Q, R


def loss(params, H, ys):
    m, n = H.shape
    A, Q, R = unpack(params, n, m)
    x = np.zeros(n)
    P = np.eye(n)
    nll = 0.0
    for t in range(ys.shape[0]):
        x = A @ x
        P = A @ P @ A.T + Q
        if np.isnan(ys[t]).any():
            continue
        v = ys[t] - H @ x
        S = H @ P @ H.T + R
        K = P @ H.T @ np.linalg.inv(S)
        x += K @ v
        P = (np.eye(n) - K @ H) @ P
        P = 0.5 * (P + P.T)
        nll += 0.5 * (np.log(np.linalg.det(S)) + np.dot(v, np.linalg.solve(S, v)) + m * math.log(2.0 * math.pi))
    return nll / ys.shape[0]


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    n, m, steps = {"small": (3, 2, 8), "large": (6, 3, 1500)}[size]
    A = 0.9 * np.linalg.qr(rng.standard_normal((n, n)))[0]
    H = rng.standard_normal((m, n))
    x = rng.standard_normal(n)
    ys = np.empty((steps, m))
    for t in range(steps):
        x = A @ x + 0.3 * rng.standard_normal(n)
        ys[t] = H @ x + 0.5 * rng.standard_normal(m)
    ys[rng.choice(steps, max(1, steps // 20), replace=False)] = np.nan
    params = np.concatenate(
        [(A + 0.03 * rng.standard_normal((n, n))).ravel(), rng.normal(-2.0, 0.2, n), rng.normal(-1.0, 0.2, m)]
    )
    return params, H, ys


def jax_loss(params, H, ys):
    import jax.numpy as jnp
    from jax import lax

    m, n = H.shape
    A = params[: n * n].reshape(n, n)
    Q = jnp.diag(jnp.exp(params[n * n : n * n + n]))
    r = jnp.exp(params[-m:])
    seen = ~jnp.isnan(ys).any(axis=1)
    ys = jnp.where(seen[:, None], ys, 0.0)

    # R is diagonal, so the channels can be assimilated one at a time without a matrix solve.
    def step(carry, row):
        x, P = carry
        y, w = row
        x = A @ x
        P = A @ P @ A.T + Q
        vs, ss = [], []
        for k in range(m):
            Ph = P @ H[k]
            s = H[k] @ Ph + r[k]
            v = y[k] - H[k] @ x
            x = x + Ph * (w * v / s)
            P = P - jnp.outer(Ph, Ph) * (w / s)
            vs.append(v)
            ss.append(s)
        return (x, 0.5 * (P + P.T)), (jnp.stack(vs), jnp.stack(ss))

    w = seen.astype(params.dtype)
    _, (v, s) = lax.scan(step, (jnp.zeros(n), jnp.eye(n)), (ys, w))
    return 0.5 * jnp.sum(w[:, None] * (jnp.log(2.0 * jnp.pi * s) + v**2 / s)) / ys.shape[0]
