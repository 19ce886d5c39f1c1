"""Prices and pathwise Greeks of Asian options by Monte Carlo, each with its standard error.

Usage: python examples/monte_carlo_greeks.py [plot.png]
"""

import math
import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import jitgrad

MARKET = {"spot": 100.0, "volatility": 0.4, "rate": 0.03}
GREEKS = {"delta": "spot", "vega": "volatility", "rho": "rate"}
STRIKES = np.linspace(70, 130, 7)
MATURITY, FIXINGS, PATHS = 1.0, 52, 10_000


def discounted_payoff(market, shocks, strike, average):
    """What a call on the average price pays on one path."""
    dt = MATURITY / len(shocks)
    drift = (market["rate"] - market["volatility"] ** 2 / 2) * dt
    price, total = market["spot"], 0.0
    for shock in shocks:
        price *= math.exp(drift + market["volatility"] * math.sqrt(dt) * shock)
        total += math.log(price) if average == "geometric" else price
    mean = math.exp(total / len(shocks)) if average == "geometric" else total / len(shocks)
    return math.exp(-market["rate"] * MATURITY) * max(mean - strike, 0.0)


# A gradient for each path, because their spread gives the standard errors.
on_each_path = jitgrad.vmap(jitgrad.value_and_grad(discounted_payoff), in_axes=(None, 0, None, None))


def monte_carlo(shocks, average):
    """For the price and each Greek: the estimates at STRIKES, and their standard errors."""
    runs = [on_each_path(MARKET, shocks, strike, average) for strike in STRIKES]
    samples = {"price": [payoffs for payoffs, _ in runs]}
    samples |= {greek: [slopes[name] for _, slopes in runs] for greek, name in GREEKS.items()}
    return {name: (np.mean(s, axis=1), np.std(s, axis=1) / math.sqrt(len(shocks))) for name, s in samples.items()}


def geometric_price(market, strike):
    """A closed form, since the geometric average is lognormal. The arithmetic one has none."""
    times = MATURITY * np.arange(1, FIXINGS + 1) / FIXINGS
    mean = np.log(market["spot"]) + (market["rate"] - market["volatility"] ** 2 / 2) * times.mean()
    spread = market["volatility"] * np.sqrt(np.minimum.outer(times, times).mean())
    d = (mean - np.log(strike)) / spread
    expected = np.exp(mean + spread**2 / 2) * norm.cdf(d + spread) - strike * norm.cdf(d)
    return np.exp(-market["rate"] * MATURITY) * expected


def closed_form(strikes):
    slopes = jitgrad.jacobian(geometric_price)(MARKET, strikes)
    return {"price": geometric_price(MARKET, strikes)} | {greek: slopes[name] for greek, name in GREEKS.items()}


def plot(estimates, path):
    figure, axes = plt.subplots(2, 2, figsize=(7.5, 5), sharex=True, layout="constrained")
    strikes = np.linspace(STRIKES[0], STRIKES[-1], 100)
    for panel, (name, exact) in zip(axes.flat, closed_form(strikes).items(), strict=True):
        panel.plot(strikes, exact, "k", linewidth=1, label="geometric, closed form")
        for (average, results), style in zip(estimates.items(), ["C1o", "C0s"], strict=True):
            mean, error = results[name]
            panel.errorbar(STRIKES, mean, 2 * error, fmt=style, markersize=3, capsize=3, label=f"{average}, simulated")
        panel.set_ylabel(f"{name} = ∂ price / ∂ {GREEKS[name]}" if name in GREEKS else name)
    for panel in axes[-1]:
        panel.set_xlabel("strike")
    axes[0, 0].legend()
    figure.suptitle(f"Asian calls on {PATHS:,} paths, ± 2 standard errors")
    figure.savefig(path)


def main(path="monte_carlo_greeks.png"):
    shocks = np.random.default_rng(0).standard_normal((PATHS, FIXINGS))
    estimates = {average: monte_carlo(shocks, average) for average in ["geometric", "arithmetic"]}
    middle = len(STRIKES) // 2
    print(f"Strike {STRIKES[middle]:.0f} {'closed form':>12} {'geometric':>17} {'arithmetic':>17}")
    for name, exact in closed_form(STRIKES).items():
        simulated = [results[name] for results in estimates.values()]
        cells = [f"{mean[middle]:9.3f} ± {error[middle]:.3f}" for mean, error in simulated]
        print(f"{name:>10} {exact[middle]:12.3f}", *cells)
    plot(estimates, path)
    print(f"Saved {path}")
    return shocks, estimates


if __name__ == "__main__":
    main(*sys.argv[1:])
