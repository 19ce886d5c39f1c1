"""Fit a GARCH(1, 1) volatility model by maximum likelihood, with standard errors from the Hessian.

Usage: python examples/fit_garch.py [plot.png]
"""

import math
import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import jitgrad

TRUE_PARAMS = {"omega": 0.05, "alpha": 0.10, "beta": 0.85}


@jitgrad.jit
def simulate(shocks, omega, alpha, beta):
    returns = np.empty_like(shocks)
    variance = omega / (1 - alpha - beta)
    for t in range(len(shocks)):
        returns[t] = math.sqrt(variance) * shocks[t]
        variance = omega + alpha * returns[t] ** 2 + beta * variance
    return returns


def variances(params, returns):
    omega, alpha, beta = params
    variance = np.empty_like(returns)
    variance[0] = np.var(returns)
    for t in range(1, len(returns)):
        variance[t] = omega + alpha * returns[t - 1] ** 2 + beta * variance[t - 1]
    return variance


def negative_log_likelihood(params, returns):
    variance = variances(params, returns)
    return 0.5 * np.sum(np.log(2 * np.pi * variance) + returns**2 / variance)


def fit(returns):
    objective = jitgrad.value_and_grad(negative_log_likelihood)
    return minimize(objective, [0.2, 0.2, 0.5], args=(returns,), jac=True, bounds=[(1e-6, 1)] * 3, tol=1e-12)


def standard_errors(params, returns):
    information = jitgrad.hessian(negative_log_likelihood)(params, returns)
    return np.sqrt(np.diag(np.linalg.inv(information)))


def plot(returns, fitted, errors, path):
    layout = [["series"] * 3, list(TRUE_PARAMS)]
    figure, axes = plt.subplot_mosaic(layout, figsize=(8, 4.5), height_ratios=[4, 1], layout="constrained")
    days = np.arange(len(returns))[-300:]
    series = axes["series"]
    series.plot(days, np.abs(returns[days]), ".", color="0.75", label="size of the return")
    series.plot(days, np.sqrt(variances(TRUE_PARAMS.values(), returns)[days]), "k", label="true volatility")
    series.plot(days, np.sqrt(variances(fitted, returns)[days]), "C1--", label="fitted volatility")
    series.set(xlabel="day", ylabel="per cent", title=f"The last {len(days)} of {len(returns):,} days")
    series.legend(ncols=3, loc="upper center")
    series.set_ylim(0, 1.2 * np.abs(returns[days]).max())
    for (name, true), estimate, error in zip(TRUE_PARAMS.items(), fitted, errors, strict=True):
        axes[name].axvline(true, color="k", label="true value")
        axes[name].errorbar(estimate, 0, xerr=2 * error, fmt="C1o", capsize=4, label="estimate ± 2 standard errors")
        axes[name].set(xlabel=name, yticks=[])
    figure.legend(*axes["omega"].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path)


def main(path="fit_garch.png"):
    returns = simulate(np.random.default_rng(0).standard_normal(20_000), **TRUE_PARAMS)
    result = fit(returns)
    errors = standard_errors(result.x, returns)
    print(f"{result.nfev} gradients of a {len(returns):,}-step recurrence; converged: {result.success}")
    for (name, true), estimate, error in zip(TRUE_PARAMS.items(), result.x, errors, strict=True):
        print(f"{name:>6} = {estimate:.4f} ± {error:.4f}  (true {true:.4f})")
    plot(returns, result.x, errors, path)
    print(f"Saved {path}")
    return returns, result.x, errors


if __name__ == "__main__":
    main(*sys.argv[1:])
