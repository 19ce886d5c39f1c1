"""Soft dynamic-time-warping discrepancy between a template and a multivariate time series."""

import math

import numba
import numpy as np


@numba.njit
def softmin(a, b, c, gamma):
    lowest = min(a, b, c)  # guards against underflow; cancels from the result
    total = math.exp((lowest - a) / gamma) + math.exp((lowest - b) / gamma) + math.exp((lowest - c) / gamma)
    return lowest - gamma * math.log(total)


def loss(params, series, gamma):
    n, dim = params.shape
    m = series.shape[0]
    R = np.full((n + 1, m + 1), np.inf)
    R[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            cost = 0.0
            for k in range(dim):
                cost += (params[i - 1, k] - series[j - 1, k]) ** 2
            R[i, j] = cost + softmin(R[i - 1, j - 1], R[i - 1, j], R[i, j - 1], gamma)
    return R[n, m]


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    n, m, dim = {"small": (5, 6, 2), "large": (400, 450, 3)}[size]
    freq = rng.uniform(4.0, 12.0, dim)
    template = np.sin(np.linspace(0, 1, n)[:, None] * freq) + 0.1 * rng.standard_normal((n, dim))
    series = np.sin(np.linspace(0, 1, m)[:, None] ** 1.3 * freq) + 0.1 * rng.standard_normal((m, dim))
    return template, series, 0.5


def jax_loss(params, series, gamma):
    import jax.numpy as jnp
    from jax import lax

    n, m = params.shape[0], series.shape[0]
    big = 1e30  # finite stand-in for infinity outside the table
    cost = jnp.sum(params**2, 1)[:, None] + jnp.sum(series**2, 1) - 2.0 * params @ series.T
    # Shear the table so that each anti-diagonal is one row.
    sheared = jnp.pad(cost / gamma, ((0, 0), (0, n)), constant_values=big)
    diagonals = sheared.ravel()[: n * (n + m - 1)].reshape(n, n + m - 1).T

    def step(carry, c):
        before, last = carry
        a, b, d = before[:-1], last[:-1], last[1:]
        lowest = lax.stop_gradient(jnp.minimum(jnp.minimum(a, b), d))
        new = c + lowest - jnp.log(jnp.exp(lowest - a) + jnp.exp(lowest - b) + jnp.exp(lowest - d))
        return (last, jnp.pad(new, (1, 0), constant_values=big)), None

    outside = jnp.full(n + 1, big)
    (_, last), _ = lax.scan(step, (outside.at[0].set(0.0), outside), diagonals)
    return gamma * last[-1]
