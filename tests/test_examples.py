"""Each example runs, saves its plot, and agrees with something that jitgrad did not compute."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("Agg")

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_example(name):
        """The example's module, and what its `main` returned."""
        spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
        example = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, example)
        spec.loader.exec_module(example)
        findings = example.main(tmp_path / "plot.png")
        assert example.plt.imread(tmp_path / "plot.png")[..., :3].std() > 0  # Not blank.
        example.plt.close("all")
        return example, findings

    return run_example


def test_the_garch_fit_covers_the_truth_with_the_errors_that_differences_give(run):
    example, (returns, fitted, errors) = run("fit_garch")
    assert np.all(abs(fitted - list(example.TRUE_PARAMS.values())) < 2 * errors)

    def second_difference(a, b):
        corners = [example.negative_log_likelihood(fitted + shift, returns) for shift in (a + b, a - b, b - a, -a - b)]
        return np.dot(corners, [1, -1, -1, 1]) / (4 * step**2)

    step = 1e-5
    information = [[second_difference(a, b) for a in step * np.eye(3)] for b in step * np.eye(3)]
    assert errors == pytest.approx(np.sqrt(np.diag(np.linalg.inv(information))), rel=1e-4)


def test_the_heat_inversion_finds_the_map_and_fits_down_to_the_noise(run):
    example, (observed, recovered) = run("invert_heat")
    truth, guess = example.TRUE_DIFFUSIVITY, np.ones(recovered.size)
    assert np.linalg.norm(recovered - truth) < 0.2 * np.linalg.norm(1 - truth)
    assert np.std(example.simulate(recovered) - observed) == pytest.approx(example.NOISE, rel=0.1)

    direction = np.random.default_rng(0).standard_normal(guess.size)
    above, below = (example.objective.__wrapped__(guess + step * direction, observed) for step in (1e-5, -1e-5))
    assert example.objective(guess, observed)[1] @ direction == pytest.approx((above - below) / 2e-5, rel=1e-6)


def test_the_greeks_agree_with_the_closed_form_and_with_bumped_prices(run):
    example, (shocks, estimates) = run("monte_carlo_greeks")

    def price_and_greeks(price, step):
        def bumped(name, by):
            return price(example.MARKET | {name: example.MARKET[name] + by})

        slopes = {g: (bumped(name, step) - bumped(name, -step)) / (2 * step) for g, name in example.GREEKS.items()}
        return {"price": price(example.MARKET)} | slopes

    def arithmetic_price(market):
        dt, volatility = example.MATURITY / example.FIXINGS, market["volatility"]
        log_returns = (market["rate"] - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * shocks
        averages = market["spot"] * np.exp(log_returns.cumsum(axis=1)).mean(axis=1, keepdims=True)
        return np.exp(-market["rate"] * example.MATURITY) * np.maximum(averages - example.STRIKES, 0).mean(axis=0)

    plotted = example.closed_form(example.STRIKES)
    for name, exact in price_and_greeks(lambda market: example.geometric_price(market, example.STRIKES), 1e-6).items():
        mean, error = estimates["geometric"][name]
        assert np.all(abs(mean - exact) < 3 * error)
        assert error.max() < 0.05 * exact.max()
        assert plotted[name] == pytest.approx(exact, rel=1e-6)
    # The step is so small that no path crosses a strike.
    for name, expected in price_and_greeks(arithmetic_price, 1e-7).items():
        assert estimates["arithmetic"][name][0] == pytest.approx(expected, rel=1e-5)


def test_the_compiled_sampler_has_the_moments_of_the_exact_posterior(run):
    example, (series, draws) = run("sample_hmc")
    assert example.sample.nopython_signatures
    for column, exact in zip(draws.T, example.exact_marginals(series), strict=True):
        for values, expected in [(column, exact.mean()), ((column - exact.mean()) ** 2, exact.var())]:
            batch_means = values.reshape(50, -1).mean(axis=1)  # Long batches are nearly independent; draws are not.
            assert abs(values.mean() - expected) < 3 * batch_means.std() / np.sqrt(50)
            assert values.mean() == pytest.approx(expected, rel=0.05)
