"""Entropic transport cost between two weighted point clouds, by Sinkhorn iterations in the log domain."""

import numpy as np
from scipy.special import logsumexp

EPSILON = 0.1
ITERATIONS = 15


def loss(x, y, a, b):
    cost = np.sum((x[:, None, :] - y[None, :, :]) ** 2, axis=-1)
    f, g = np.zeros(len(a)), np.zeros(len(b))
    for _ in range(ITERATIONS):
        f = EPSILON * (np.log(a) - logsumexp((g[None, :] - cost) / EPSILON, axis=1))
        g = EPSILON * (np.log(b) - logsumexp((f[:, None] - cost) / EPSILON, axis=0))
    plan = np.exp((f[:, None] + g[None, :] - cost) / EPSILON)
    return np.sum(plan * cost)


def inputs(size, seed=0):
    n, m, dim = {"small": (6, 8, 2), "large": (200, 250, 3)}[size]
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0.0, 1.0, (n, dim)), rng.normal(0.7, 0.3, (m, dim))
    return x, y, rng.dirichlet(np.full(n, 5.0)), rng.dirichlet(np.full(m, 5.0))


def jax_loss(x, y, a, b):
    import jax
    import jax.numpy as jnp

    cost = jnp.sum(x**2, axis=1)[:, None] + jnp.sum(y**2, axis=1) - 2.0 * x @ y.T
    log_kernel, log_a, log_b = cost / -EPSILON, jnp.log(a), jnp.log(b)

    # The potentials are in units of EPSILON.
    def step(potentials, _):
        f = log_a - jax.nn.logsumexp(log_kernel + potentials[1], axis=1)
        return (f, log_b - jax.nn.logsumexp(log_kernel + f[:, None], axis=0)), None

    (f, g), _ = jax.lax.scan(step, (jnp.zeros_like(a), jnp.zeros_like(b)), length=ITERATIONS)
    return jnp.sum(jnp.exp(log_kernel + f[:, None] + g) * cost)


def torch_loss(x, y, a, b):
    import torch

    cost = torch.addmm(x.square().sum(dim=1, keepdim=True) + y.square().sum(dim=1), x, y.T, alpha=-2.0)
    log_kernel, log_a, log_b = cost / -EPSILON, a.log()[:, None], b.log()
    g = torch.zeros_like(b)  # The potentials are in units of EPSILON.
    for _ in range(ITERATIONS):
        f = log_a - torch.logsumexp(log_kernel + g, dim=1, keepdim=True)
        g = log_b - torch.logsumexp(log_kernel + f, dim=0)
    return ((log_kernel + f + g).exp() * cost).sum()
