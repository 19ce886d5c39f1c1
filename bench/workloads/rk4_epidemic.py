"""Fit of a seasonally forced SEIR epidemic to the prevalence in many regions, integrated by classical Runge-Kutta."""

import math

import numpy as np
from numba.extending import register_jitable

DT = 0.5  # days
OMEGA = 2 * math.pi / 365


@register_jitable
def seir(t, y, rates):
    beta, sigma, gamma, waning, seasonality = rates
    susceptible, exposed, infectious, recovered = y
    infections = beta * (1 + seasonality * math.cos(OMEGA * t)) * susceptible * infectious
    return np.array(
        [
            waning * recovered - infections,
            infections - sigma * exposed,
            sigma * exposed - gamma * infectious,
            gamma * infectious - waning * recovered,
        ]
    )


@register_jitable
def rk4_step(t, y, rates):
    k1 = seir(t, y, rates)
    k2 = seir(t + DT / 2, y + DT / 2 * k1, rates)
    k3 = seir(t + DT / 2, y + DT / 2 * k2, rates)
    k4 = seir(t + DT, y + DT * k3, rates)
    return y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def loss(params, y0, prevalence):
    rates = np.exp(params)
    n_regions, n_steps = prevalence.shape
    sse = 0.0
    for region in range(n_regions):
        y = y0[region].copy()
        for step in range(n_steps):
            y = rk4_step(step * DT, y, rates)
            sse += (y[2] - prevalence[region, step]) ** 2
    return sse / n_regions


def inputs(size, seed=0):
    n_regions, n_steps = {"small": (2, 10), "large": (100, 500)}[size]
    rng = np.random.default_rng(seed)
    infected = rng.uniform(0.001, 0.02, (n_regions, 2))
    recovered = rng.uniform(0.0, 0.3, n_regions)
    y0 = np.column_stack([1 - infected.sum(axis=1) - recovered, infected, recovered])
    truth = np.array([0.4, 0.25, 0.15, 0.01, 0.2])
    y, prevalence = y0.T, 0.002 * rng.standard_normal((n_regions, n_steps))
    for step in range(n_steps):
        y = rk4_step(step * DT, y, truth)
        prevalence[:, step] += y[2]
    return np.log(truth) + rng.normal(0, 0.1, 5), y0, prevalence


def jax_loss(params, y0, prevalence):
    import jax
    import jax.numpy as jnp

    beta, sigma, gamma, waning, seasonality = jnp.exp(params)
    n_regions, n_steps = prevalence.shape
    times = DT * (jnp.arange(n_steps)[:, None] + jnp.array([0.0, 0.5, 1.0]))
    contact = beta * (1 + seasonality * jnp.cos(OMEGA * times))

    # All regions advance together, one vector for each compartment.
    def f(contact, y):
        infections, onsets, recoveries, losses = contact * y[0] * y[2], sigma * y[1], gamma * y[2], waning * y[3]
        return jnp.stack([losses - infections, infections - onsets, onsets - recoveries, recoveries - losses])

    # Recomputing a step is cheaper than storing its stages.
    @jax.checkpoint
    def step(y, contact):
        k1 = f(contact[0], y)
        k2 = f(contact[1], y + DT / 2 * k1)
        k3 = f(contact[1], y + DT / 2 * k2)
        k4 = f(contact[2], y + DT * k3)
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y[2]

    _, infectious = jax.lax.scan(step, y0.T, contact)
    return jnp.sum((infectious - prevalence.T) ** 2) / n_regions
