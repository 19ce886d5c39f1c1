"""Negative log-likelihood of a hidden Markov model with Gaussian emissions, by the scaled forward algorithm."""

import math

import numpy as np


def loss(params, observations):
    logits, means, log_sds = params
    n_states = len(means)
    transition = np.exp(logits)
    for i in range(n_states):
        transition[i] /= transition[i].sum()
    sds = np.exp(log_sds)

    alpha = np.full(n_states, 1.0 / n_states)
    loglik = 0.0
    for t in range(len(observations)):
        new = np.zeros(n_states)
        for j in range(n_states):
            for i in range(n_states):
                new[j] += alpha[i] * transition[i, j]
            z = (observations[t] - means[j]) / sds[j]
            new[j] *= math.exp(-0.5 * z * z) / (sds[j] * math.sqrt(2 * math.pi))
        scale = new.sum()
        alpha = new / scale
        loglik += math.log(scale)
    return -loglik / len(observations)


def inputs(size, seed=0):
    n_states, n_steps = {"small": (4, 12), "large": (16, 10_000)}[size]
    rng = np.random.default_rng(seed)
    levels = np.arange(n_states, dtype=float)
    jumps = (rng.random(n_steps) < 0.1) * rng.integers(n_states, size=n_steps)
    observations = levels[np.cumsum(jumps) % n_states] + 0.5 * rng.standard_normal(n_steps)
    logits = 3.0 * np.eye(n_states) + 0.3 * rng.standard_normal((n_states, n_states))
    return (logits, levels + rng.normal(0, 0.2, n_states), rng.normal(-0.4, 0.1, n_states)), observations


def jax_loss(params, observations):
    import jax
    import jax.numpy as jnp

    logits, means, log_sds = params
    transition = jax.nn.softmax(logits, axis=1)
    z = (observations[:, None] - means) * jnp.exp(-log_sds)
    emissions = jnp.exp(-0.5 * z * z - log_sds)

    # Only the filter is sequential; the emissions come before it and the logarithms after.
    # Any scales give the same likelihood, so the whole derivative can flow through the last vector.
    def step(alpha, emission):
        new = jnp.sum(alpha[:, None] * transition, axis=0) * emission
        scale = jax.lax.stop_gradient(new.sum())
        return new / scale, scale

    last, scales = jax.lax.scan(step, jnp.full(len(means), 1.0 / len(means)), emissions)
    return 0.5 * math.log(2 * math.pi) - (jnp.sum(jnp.log(scales)) + jnp.log(last.sum())) / len(scales)
