"""Negative log-posterior of a Poisson regression with crossed random effects of site and species."""

import numpy as np
from scipy.special import gammaln


def loss(params, X, site, species, effort, counts):
    # Non-centred: the effects are standard normal, scaled by a standard deviation with a half-normal prior.
    sd = np.exp(params["log_sd"])
    site_effect = sd[0] * params["site"]
    species_effect = sd[1] * params["species"]
    species_slope = sd[2] * params["slope"]
    log_rate = X @ params["beta"] + site_effect[site] + species_effect[species] + species_slope[species] * X[:, 1]
    log_rate += np.log(effort)
    log_likelihood = np.sum(counts * log_rate - np.exp(log_rate) - gammaln(counts + 1))
    log_prior = -0.5 * (np.sum(params["site"] ** 2) + np.sum(params["species"] ** 2) + np.sum(params["slope"] ** 2))
    log_prior += np.sum(params["log_sd"] - 0.5 * sd**2) - 0.5 * np.sum((params["beta"] / 5.0) ** 2)
    return -(log_likelihood + log_prior)


def inputs(size, seed=0):
    n, n_sites, n_species, n_fixed = {"small": (40, 5, 4, 3), "large": (400_000, 5_000, 300, 6)}[size]
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.standard_normal((n, n_fixed - 1))])
    site, species = rng.integers(n_sites, size=n), rng.integers(n_species, size=n)
    effort = rng.uniform(0.5, 2.0, n)
    effects = rng.normal(0, 0.5, n_sites)[site] + rng.normal(0, 0.5, n_species)[species]
    counts = rng.poisson(effort * np.exp(X @ rng.normal(0, 0.3, n_fixed) + effects))
    params = {
        "beta": rng.normal(0, 0.2, n_fixed),
        "log_sd": rng.normal(-1.0, 0.2, 3),
        "site": rng.standard_normal(n_sites),
        "species": rng.standard_normal(n_species),
        "slope": rng.standard_normal(n_species),
    }
    return params, X, site, species, effort, counts


def jax_loss(params, X, site, species, effort, counts):
    import jax.numpy as jnp
    from jax.scipy.special import gammaln

    def effect(k, name, index):
        return (sd[k] * params[name]).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    sd = jnp.exp(params["log_sd"])
    eta = X @ params["beta"] + effect(0, "site", site) + effect(1, "species", species)
    eta += effect(2, "slope", species) * X[:, 1]
    # The terms of the data alone stand apart, so that the gradient drops them.
    log_likelihood = jnp.sum(counts * eta - effort * jnp.exp(eta))
    constant = jnp.sum(counts * jnp.log(effort) - gammaln(counts + 1.0))
    squares = sum(jnp.sum(z**2) for z in (params["site"], params["species"], params["slope"], sd, params["beta"] / 5))
    return 0.5 * squares - jnp.sum(params["log_sd"]) - log_likelihood - constant


def torch_loss(params, X, site, species, effort, counts):
    """Without the terms of the data alone, which PyTorch would compute though the gradient does not need them."""
    import torch

    def effect(k, name, index):
        return (sd[k] * params[name]).gather(0, index)

    sd = params["log_sd"].exp()
    eta = torch.addmv(effect(0, "site", site) + effect(1, "species", species), X, params["beta"])
    eta = torch.addcmul(eta, effect(2, "slope", species), X[:, 1])
    z = torch.cat([params["site"], params["species"], params["slope"], sd, params["beta"] / 5])
    return 0.5 * (z @ z) - params["log_sd"].sum() - counts.to(eta.dtype) @ eta + effort @ eta.exp()
