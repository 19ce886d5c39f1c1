"""Monte Carlo price of an up-and-out call with a Brownian-bridge correction.

Its gradient is delta, rho and bucketed vega.
"""

import math

import numba
import numpy as np


def loss(params, normals, strike, barrier, expiry):
    spot, rate = params[0], params[1]
    vols = params[2:]
    n_paths, n_steps = normals.shape
    dt = expiry / n_steps
    log_barrier = math.log(barrier)
    total = 0.0
    for p in numba.prange(n_paths):
        x = math.log(spot)
        survival = 1.0
        alive = True
        for k in range(n_steps):
            var = vols[k] ** 2 * dt
            x_new = x + rate * dt - 0.5 * var + math.sqrt(var) * normals[p, k]
            if x_new >= log_barrier:
                alive = False
                break
            # Chance that the path stayed below the barrier between the two dates.
            survival *= 1.0 - math.exp(-2.0 * (log_barrier - x) * (log_barrier - x_new) / var)
            x = x_new
        if alive:
            total += survival * max(math.exp(x) - strike, 0.0)
    return math.exp(-rate * expiry) * total / n_paths


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    n_paths, n_steps = {"small": (12, 5), "large": (12_000, 64), "huge": (2**19, 256)}[size]
    spot, rate, strike, barrier, expiry = 100.0, 0.03, 90.0, 125.0, 1.0
    vols = np.linspace(0.28, 0.22, n_steps)
    dt = expiry / n_steps
    normals = rng.standard_normal((n_paths, n_steps))
    while True:  # redraw the few paths that graze the barrier or finish on the strike
        x = math.log(spot) + np.cumsum((rate - 0.5 * vols**2) * dt + vols * math.sqrt(dt) * normals, axis=1)
        gap = np.minimum(np.abs(x - math.log(barrier)).min(axis=1), np.abs(x[:, -1] - math.log(strike)))
        grazing = gap < 2e-5
        if not grazing.any():
            return np.concatenate([[spot, rate], vols]), normals, strike, barrier, expiry
        normals[grazing] = rng.standard_normal((grazing.sum(), n_steps))


def jax_loss(params, normals, strike, barrier, expiry):
    import jax
    import jax.numpy as jnp
    from jax import lax

    spot, rate = params[0], params[1]
    n_paths, n_steps = normals.shape
    dt = expiry / n_steps
    var = params[2:] ** 2 * dt
    log_barrier = jnp.log(barrier)

    @jax.checkpoint
    def step(carry, row):
        x, survival = carry
        z, drift, sd, scale = row
        x_new = x + drift + sd * z
        # The clipped gap makes the survival factor exactly zero from the knock-out onwards.
        gaps = jnp.where((x < log_barrier) & (x_new < log_barrier), (log_barrier - x) * (log_barrier - x_new), 0.0)
        return (x_new, survival * (1.0 - jnp.exp(scale * gaps))), None

    start = (jnp.full(n_paths, jnp.log(spot)), jnp.ones(n_paths))
    (x, survival), _ = lax.scan(step, start, (normals.T, rate * dt - 0.5 * var, jnp.sqrt(var), -2.0 / var))
    return jnp.exp(-rate * expiry) * jnp.mean(survival * jnp.maximum(jnp.exp(x) - strike, 0.0))
