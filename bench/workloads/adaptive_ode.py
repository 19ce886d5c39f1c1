"""Fit of Brusselator rate constants to end-point assays, integrated by an adaptive Bogacki-Shampine 3(2) pair."""

import math

import numba
import numpy as np
from numba.extending import register_jitable

RTOL = 1e-4
ATOL = 1e-6
FIRST_STEP = 0.1
MAX_ATTEMPTS = 120


@numba.njit
def rhs(y, k):
    dy = np.empty(2)
    autocatalysis = k[2] * y[0] ** 2 * y[1]
    dy[0] = k[0] - (k[1] + k[3]) * y[0] + autocatalysis
    dy[1] = k[1] * y[0] - autocatalysis
    return dy


@register_jitable
def integrate(y0, t_end, k):
    y = y0.copy()
    t = 0.0
    h = FIRST_STEP
    k1 = rhs(y, k)
    while t < t_end:
        last = t + h >= t_end
        if last:
            h = t_end - t
        k2 = rhs(y + 0.5 * h * k1, k)
        k3 = rhs(y + 0.75 * h * k2, k)
        y_new = y + h * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
        k4 = rhs(y_new, k)
        delta = h * (-5 / 72 * k1 + 1 / 12 * k2 + 1 / 9 * k3 - 1 / 8 * k4)
        err = math.sqrt(np.mean((delta / (ATOL + RTOL * np.abs(y))) ** 2) + 1e-20)
        factor = 0.9 * err ** (-1 / 3)
        if err <= 1.0:
            t = t_end if last else t + h
            y = y_new
            k1 = k4
            h *= min(5.0, factor)
        else:
            h *= max(0.2, factor)
            if h < 1e-12:
                raise RuntimeError("step size underflow")
    return y


def loss(params, y0, t_end, measured):
    k = np.exp(params)
    sse = 0.0
    for run in range(len(t_end)):
        residual = integrate(y0[run], t_end[run], k) - measured[run]
        sse += np.sum(residual**2)
    return sse / len(t_end)


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    runs = {"small": 2, "large": 128}[size]
    y0 = rng.uniform([1.2, 2.8], [2.0, 3.6], (runs, 2))
    t_end = rng.uniform(8.0, 10.0, runs)
    truth = np.array([1.0, 3.0, 1.0, 1.0])
    measured = np.array([integrate(y, t, truth) for y, t in zip(y0, t_end, strict=True)])
    measured += 0.05 * rng.standard_normal((runs, 2))
    return np.log(truth) + np.array([0.04, -0.05, 0.03, 0.02]), y0, t_end, measured


def jax_loss(params, y0, t_end, measured):
    import jax.numpy as jnp
    from jax import lax

    k = jnp.exp(params)

    def f(y):
        autocatalysis = k[2] * y[0] ** 2 * y[1]
        return jnp.stack([k[0] - (k[1] + k[3]) * y[0] + autocatalysis, k[1] * y[0] - autocatalysis])

    # All runs advance together along the last axis; finished runs are frozen.
    def attempt(carry, _):
        t, h_old, y, k1 = carry
        active = t < t_end
        last = t + h_old >= t_end
        h = jnp.where(last, t_end - t, h_old)
        k2 = f(y + 0.5 * h * k1)
        k3 = f(y + 0.75 * h * k2)
        y_new = y + h * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
        k4 = f(y_new)
        delta = h * (-5 / 72 * k1 + 1 / 12 * k2 + 1 / 9 * k3 - 1 / 8 * k4)
        scaled = delta / (ATOL + RTOL * jnp.abs(y))
        err2 = 0.5 * (scaled[0] ** 2 + scaled[1] ** 2) + 1e-20
        factor = jnp.clip(0.9 * jnp.exp(-jnp.log(err2) / 6), 0.2, 5.0)
        accept = active & (err2 <= 1.0)
        return (
            jnp.where(accept, jnp.where(last, t_end, t + h), t),
            jnp.where(active, h * factor, h_old),
            jnp.where(accept, y_new, y),
            jnp.where(accept, k4, k1),
        ), None

    start = (jnp.zeros_like(t_end), jnp.full_like(t_end, FIRST_STEP), y0.T, f(y0.T))
    (t, _, y, _), _ = lax.scan(attempt, start, None, length=MAX_ATTEMPTS)
    sse = jnp.sum((y - measured.T) ** 2) / t_end.shape[0]
    return sse * jnp.where(jnp.all(t >= t_end), 1.0, jnp.nan)
