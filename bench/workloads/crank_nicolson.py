"""Misfit of soil temperatures as a function of the diffusivity profile, by Crank-Nicolson steps and Thomas solves."""

import numpy as np
from numba.extending import register_jitable


@register_jitable
def thomas(lower, diagonal, upper, rhs):
    n = len(rhs)
    c, d = np.empty(n), np.empty(n)
    c[0] = upper[0] / diagonal[0]
    d[0] = rhs[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - lower[i] * c[i - 1]
        c[i] = upper[i] / pivot
        d[i] = (rhs[i] - lower[i] * d[i - 1]) / pivot
    x = np.empty(n)
    x[n - 1] = d[n - 1]
    for i in range(n - 2, -1, -1):
        x[i] = d[i] - c[i] * x[i + 1]
    return x


def loss(params, initial, surface, sensors, measured, dt, dx):
    """params holds the log diffusivity between neighbouring nodes. The top node is forced, the bottom one fixed."""
    n = len(initial)
    r = np.exp(params) * dt / (2 * dx**2)
    lower, diagonal, upper = np.zeros(n), np.ones(n), np.zeros(n)
    lower[1:-1] = -r[:-1]
    upper[1:-1] = -r[1:]
    diagonal[1:-1] += r[:-1] + r[1:]

    u = initial.copy()
    rhs = np.empty(n)
    misfit = 0.0
    for step in range(len(surface)):
        rhs[0] = surface[step]
        for i in range(1, n - 1):
            rhs[i] = u[i] + r[i] * (u[i + 1] - u[i]) - r[i - 1] * (u[i] - u[i - 1])
        rhs[n - 1] = u[n - 1]
        u = thomas(lower, diagonal, upper, rhs)
        for k in range(len(sensors)):
            misfit += (u[sensors[k]] - measured[step, k]) ** 2
    return misfit / measured.size


def inputs(size, seed=0):
    n, n_steps, n_sensors = {"small": (10, 6, 2), "large": (400, 1000, 8)}[size]
    rng = np.random.default_rng(seed)
    dt, dx = 0.01, 1.0 / (n - 1)  # days and metres
    depth, phase = dx * np.arange(n), 2 * np.pi * dt * np.arange(n_steps + 1)[:, None]
    wave = np.exp(-depth / 0.15) * np.sin(phase - depth / 0.15)  # the daily wave in a uniform soil
    sensors = np.linspace(1, n // 2, n_sensors).astype(np.int64)
    measured = wave[1:, sensors] + 0.02 * rng.standard_normal((n_steps, n_sensors))
    return (
        np.log(0.04) + 0.2 * rng.standard_normal(n - 1),
        wave[0].copy(),
        wave[1:, 0].copy(),
        sensors,
        measured,
        dt,
        dx,
    )


def jax_loss(params, initial, surface, sensors, measured, dt, dx):
    import jax.numpy as jnp
    from jax import lax

    r = jnp.exp(params) * dt / (2 * dx**2)
    lower, upper = jnp.pad(-r[:-1], 1), jnp.pad(-r[1:], 1)
    diagonal = 1 - lower - upper

    # With A on the left, the right side is (2 - A) u, so that a step is 2 A^-1 u - u and needs no stencil.
    def step(u, top):
        rhs = u.at[0].set(0.5 * (top + u[0]))
        u = 2 * lax.linalg.tridiagonal_solve(lower, diagonal, upper, rhs[:, None])[:, 0] - u
        return u, u[sensors]

    _, predicted = lax.scan(step, initial, surface)
    return jnp.mean((predicted - measured) ** 2)
