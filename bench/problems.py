"""Problems for Jacobians, Hessians and per-example gradients.

Each gives a NumPy function, the same for JAX, and a function from `is_large` to the arguments. A
function without loops is written once, for either array module `xp`.
"""

import importlib
from functools import partial

import numpy as np

rng = np.random.default_rng


def either(function, arguments):
    return partial(function, np), lambda *args: function(importlib.import_module("jax.numpy"), *args), arguments


def workload(name, arguments=None):
    module = importlib.import_module(f"workloads.{name}")
    return module.loss, module.jax_loss, arguments or (lambda is_large: module.inputs(("small", "large")[is_large]))


def peaks_misfit(xp, p, t, y):
    return p[0] * xp.exp(-p[1] * t) + sum(p[k] * xp.exp(-(((t - p[k + 1]) / p[k + 2]) ** 2)) for k in (2, 5)) - y


def peaks_arguments(is_large):
    t = np.linspace(0, 10, 200_000 if is_large else 50)
    return np.array([2.0, 0.3, 1.0, 3.0, 0.5, 0.7, 6.0, 0.8]), t, np.sin(t)


def combustion_residual(xp, u):
    padded = xp.pad(u, 1)
    return padded[2:] - 2 * u + padded[:-2] + 0.01 * xp.exp(u)


def network(xp, x, weights):
    for w in weights[:-1]:
        x = xp.tanh(w @ x)
    return weights[-1] @ x


def network_weights(*widths):
    return [rng(0).standard_normal((m, n)) / np.sqrt(n) for n, m in zip(widths, widths[1:], strict=False)]


def network_arguments(is_large):
    widths = (400, 800, 800, 100) if is_large else (6, 12, 4)
    return rng(1).standard_normal(widths[0]), network_weights(*widths)


def epidemic(rates, times):
    s, e, i = 0.99, 0.01, 0.0
    infected = np.empty(len(times) - 1)
    for k in range(len(infected)):
        dt, new = times[k + 1] - times[k], rates[0] * s * i / (1 + rates[3] * i)
        s, e, i = s - dt * new, e + dt * (new - rates[1] * e), i + dt * (rates[1] * e - rates[2] * i)
        infected[k] = i
    return infected


def jax_epidemic(rates, times):
    import jax

    def step(state, dt):
        s, e, i = state
        new = rates[0] * s * i / (1 + rates[3] * i)
        state = s - dt * new, e + dt * (new - rates[1] * e), i + dt * (rates[1] * e - rates[2] * i)
        return state, state[2]

    return jax.lax.scan(step, (0.99, 0.01, 0.0), times[1:] - times[:-1])[1]


def diffusion(conductivity, u):
    for _ in range(50):
        flux = conductivity * (np.roll(u, -1) - u) * (1 + 0.1 * u * u)
        u = u + 0.2 * (flux - np.roll(flux, 1))
    return u


def jax_diffusion(conductivity, u):
    import jax
    import jax.numpy as jnp

    def step(_, u):
        flux = conductivity * (jnp.roll(u, -1) - u) * (1 + 0.1 * u * u)
        return u + 0.2 * (flux - jnp.roll(flux, 1))

    return jax.lax.fori_loop(0, 50, step, u)


def diffusion_arguments(is_large):
    n = 400 if is_large else 12
    return rng(0).uniform(0.5, 1, n), np.sin(np.linspace(0, 6, n))


def logistic_example(xp, w, x, y):
    return xp.logaddexp(0, -y * (x @ w))


def logistic_examples(is_large):
    count, width = (50_000, 50) if is_large else (30, 5)
    return rng(0).standard_normal(width), rng(1).standard_normal((count, width)), rng(2).choice([-1.0, 1.0], count)


def network_example(xp, weights, x, y):
    return xp.sum((network(xp, x, weights) - y) ** 2)


def network_examples(is_large):
    count, widths = (512, (60, 100, 50, 10)) if is_large else (16, (4, 8, 2))
    return network_weights(*widths), *(rng(1).standard_normal((count, widths[k])) for k in (0, -1))


def garch_series(is_large):
    count, length = (512, 1000) if is_large else (10, 20)
    return workload("garch")[2](False)[0], rng(0).standard_normal((count, length))


def atoms(is_large):
    side = 5 if is_large else 2
    lattice = 1.2 * np.indices((side,) * 3).reshape(3, -1).T
    return (np.ascontiguousarray(lattice + rng(0).uniform(-0.08, 0.08, lattice.shape)),)


JACOBIANS = {
    "curve_fit": either(peaks_misfit, peaks_arguments),
    "combustion": either(combustion_residual, lambda is_large: (rng(0).random(1500 if is_large else 10),)),
    "network": either(network, network_arguments),
    "epidemic": (
        epidemic,
        jax_epidemic,
        lambda is_large: (np.array([0.9, 0.3, 0.2, 0.1]), np.linspace(0, 100, 100_000 if is_large else 100)),
    ),
    "diffusion": (diffusion, jax_diffusion, diffusion_arguments),
}
HESSIANS = {
    **{name: workload(name) for name in ("garch", "logistic_regression", "monte_carlo_barrier", "gaussian_process")},
    "rosenbrock": workload("rosenbrock", lambda is_large: (rng(0).random(1500 if is_large else 10),)),
    "lennard_jones_pairs": workload("lennard_jones_pairs", atoms),
}
PER_EXAMPLE = {
    "logistic": either(logistic_example, logistic_examples),
    "network": either(network_example, network_examples),
    "garch": workload("garch", garch_series),
}
