"""Sample the posterior of an AR(2) model by Hamiltonian Monte Carlo, in a Numba loop that calls a jitgrad gradient.

Usage: python examples/sample_hmc.py [plot.png]
"""

import math
import sys

import matplotlib.pyplot as plt
import numba
import numpy as np
from scipy import stats

import jitgrad

TRUE_PARAMS = {"phi1": 0.6, "phi2": -0.3, "variance": 1.0}
DRAWS, WARM_UP = 20_000, 500


def simulate(rng, length, phi1, phi2, variance):
    series = np.zeros(length)
    for t in range(2, length):
        series[t] = rng.normal(phi1 * series[t - 1] + phi2 * series[t - 2], math.sqrt(variance))
    return series


@jitgrad.value_and_grad
def potential(params, series):
    """Minus the log of the posterior density, for priors that are flat in these parameters."""
    phi1, phi2, log_variance = params
    total = 0.0
    for t in range(2, len(series)):
        innovation = series[t] - phi1 * series[t - 1] - phi2 * series[t - 2]
        total += 0.5 * (log_variance + innovation**2 / math.exp(log_variance))
    return total


@numba.njit
def sample(position, series, rng, count, typical_step=0.05, leapfrog_steps=8):
    draws, accepted = np.empty((count, len(position))), 0
    energy, gradient = potential(position, series)
    for draw in range(count):
        step = typical_step * rng.uniform(0.2, 1.8)  # A fixed step could bring every path back to its start.
        momentum = rng.standard_normal(len(position))
        initial_total = energy + 0.5 * np.sum(momentum**2)
        proposal, new_energy, new_gradient = position, energy, gradient
        for _ in range(leapfrog_steps):
            momentum -= 0.5 * step * new_gradient
            proposal = proposal + step * momentum
            new_energy, new_gradient = potential(proposal, series)
            momentum -= 0.5 * step * new_gradient
        if math.log(rng.random()) < initial_total - new_energy - 0.5 * np.sum(momentum**2):
            position, energy, gradient = proposal, new_energy, new_gradient
            accepted += 1
        for k in range(len(position)):  # Numba takes seconds to compile the assignment of a whole row.
            draws[draw, k] = position[k]
    return draws, accepted / count


def exact_marginals(series):
    """The model is a linear regression on two lags, whose posterior is known."""
    lags = np.column_stack([series[1:-1], series[:-2]])
    centre, (squares,), *_ = np.linalg.lstsq(lags, series[2:])
    freedom = len(lags) - 2
    scales = np.sqrt(squares / freedom * np.diag(np.linalg.inv(lags.T @ lags)))
    phi1, phi2 = (stats.t(freedom, loc, scale) for loc, scale in zip(centre, scales, strict=True))
    return phi1, phi2, stats.invgamma(freedom / 2, scale=squares / 2)


def plot(draws, marginals, path):
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
    for panel, (name, true), column, exact in zip(axes, TRUE_PARAMS.items(), draws.T, marginals, strict=True):
        grid = np.linspace(*exact.interval(0.999), 200)
        panel.hist(column, bins=grid[::5], density=True, color="C1", alpha=0.7, label=f"{len(draws):,} draws")
        panel.plot(grid, exact.pdf(grid), "k", label="exact posterior")
        panel.axvline(true, color="k", linestyle=":", label="true value")
        panel.set_xlabel(name)
    axes[0].set_ylabel("density")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path)


def main(path="sample_hmc.png"):
    rng = np.random.default_rng(0)
    series = simulate(rng, 100, **TRUE_PARAMS)
    chain, acceptance = sample(np.zeros(3), series, rng, WARM_UP + DRAWS)
    draws = chain[WARM_UP:]
    draws[:, 2] = np.exp(draws[:, 2])
    marginals = exact_marginals(series)
    print(f"{len(draws):,} draws; {acceptance:.0%} of proposals accepted")
    for name, column, exact in zip(TRUE_PARAMS, draws.T, marginals, strict=True):
        print(f"{name:>8} = {column.mean():6.3f} ± {column.std():.3f}  (exact {exact.mean():6.3f} ± {exact.std():.3f})")
    plot(draws, marginals, path)
    print(f"Saved {path}")
    return series, draws


if __name__ == "__main__":
    main(*sys.argv[1:])
