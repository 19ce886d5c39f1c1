"""Negative log-likelihood of a GJR-GARCH(1,1) model with Student-t innovations."""

import math

import numpy as np


def loss(params, returns):
    mu, omega, alpha, gamma, beta, nu = params
    n = len(returns)
    const = math.lgamma(0.5 * (nu + 1.0)) - math.lgamma(0.5 * nu) - 0.5 * math.log(math.pi * (nu - 2.0))
    sigma2 = np.var(returns)
    loglik = 0.0
    for t in range(n):
        eps = returns[t] - mu
        loglik += const - 0.5 * math.log(sigma2)
        loglik -= 0.5 * (nu + 1.0) * math.log1p(eps**2 / (sigma2 * (nu - 2.0)))
        sigma2 = omega + alpha * eps**2 + beta * sigma2
        if eps < 0:  # leverage effect
            sigma2 += gamma * eps**2
    return -loglik / n


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    n = {"small": 30, "large": 200_000}[size]
    shocks = rng.standard_t(7.0, n) * math.sqrt(5.0 / 7.0)
    returns = np.empty(n)
    sigma2 = 1.0
    for t in range(n):
        eps = math.sqrt(sigma2) * shocks[t]
        returns[t] = 0.03 + eps
        sigma2 = 0.05 + (0.04 + 0.08 * (eps < 0)) * eps**2 + 0.87 * sigma2
    returns = np.round(returns, 3)  # quoted in percent, to a tenth of a basis point
    return np.array([0.0105, 0.08, 0.07, 0.05, 0.80, 9.0]), returns


def jax_loss(params, returns):
    import jax.numpy as jnp
    from jax import lax
    from jax.scipy.special import gammaln

    mu, omega, alpha, gamma, beta, nu = params
    eps = returns - mu
    drive = omega + jnp.where(eps < 0, alpha + gamma, alpha) * eps**2

    # Only the linear variance recurrence is sequential.
    _, sigma2 = lax.scan(lambda s, d: (d + beta * s, s), jnp.var(returns), drive, unroll=4)
    const = gammaln(0.5 * (nu + 1.0)) - gammaln(0.5 * nu) - 0.5 * jnp.log(jnp.pi * (nu - 2.0))
    terms = 0.5 * jnp.log(sigma2) + 0.5 * (nu + 1.0) * jnp.log1p(eps**2 / (sigma2 * (nu - 2.0)))
    return jnp.mean(terms) - const
