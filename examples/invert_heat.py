"""Recover a plate's map of thermal diffusivity from noisy thermometers, by differentiating the solver.

Usage: python examples/invert_heat.py [plot.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import jitgrad

CELLS = 32
READINGS, STEPS_PER_READING = 10, 20
TIME_STEP = 0.1  # The explicit scheme is stable while diffusivity * TIME_STEP < 1 / 4.
DIFFUSIVITY_BOUNDS = (0.2, 2.4)
SENSORS = slice(1, None, 3)
NOISE = 0.005
SMOOTHING = 30.0

y, x = (np.mgrid[:CELLS, :CELLS] + 0.5) / CELLS
TRUE_DIFFUSIVITY = np.ones((CELLS, CELLS))
TRUE_DIFFUSIVITY += 0.8 * np.exp(-((x - 0.3) ** 2 + (y - 0.65) ** 2) / 0.03)
TRUE_DIFFUSIVITY -= 0.6 * np.exp(-((x - 0.7) ** 2 + (y - 0.3) ** 2) / 0.03)
# Two experiments, so that heat flows along each axis.
INITIAL_TEMPERATURES = np.cos(4 * np.pi * np.stack([x, y]))


def simulate(diffusivity):
    """The sensors' readings, as heat spreads through a plate with insulated edges."""
    between_columns = TIME_STEP * (diffusivity[:, 1:] + diffusivity[:, :-1]) / 2
    between_rows = TIME_STEP * (diffusivity[1:] + diffusivity[:-1]) / 2
    u = INITIAL_TEMPERATURES.copy()
    readings = []
    for _ in range(READINGS):
        for _ in range(STEPS_PER_READING):
            flow_x = between_columns * np.diff(u, axis=2)
            flow_y = between_rows * np.diff(u, axis=1)
            u[:, :, :-1] += flow_x
            u[:, :, 1:] -= flow_x
            u[:, :-1] += flow_y
            u[:, 1:] -= flow_y
        readings.append(u[:, SENSORS, SENSORS].copy())
    return np.array(readings)


@jitgrad.value_and_grad
def objective(unknowns, observed):
    diffusivity = unknowns.reshape(CELLS, CELLS)
    misfit = np.sum(((simulate(diffusivity) - observed) / NOISE) ** 2)
    roughness = np.sum(np.diff(diffusivity, axis=0) ** 2) + np.sum(np.diff(diffusivity, axis=1) ** 2)
    return misfit + SMOOTHING * roughness


def invert(observed):
    start = np.ones(CELLS**2)
    bounds = [DIFFUSIVITY_BOUNDS] * start.size
    return minimize(objective, start, args=(observed,), jac=True, bounds=bounds, tol=1e-6)


def plot(recovered, path):
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3.4), layout="constrained")
    style = {"origin": "lower", "extent": (0, 1, 0, 1), "cmap": "RdBu_r", "vmin": 0.2, "vmax": 1.8}
    left.imshow(TRUE_DIFFUSIVITY, **style)
    left.plot(x[SENSORS, SENSORS], y[SENSORS, SENSORS], "k.", markersize=2)
    left.set(title="True diffusivity, and the sensors", xlabel="x", ylabel="y")
    figure.colorbar(middle.imshow(recovered, **style))
    middle.set(title="Recovered diffusivity", xlabel="x", ylabel="y")
    right.plot(x[0], np.flipud(TRUE_DIFFUSIVITY).diagonal(), "k", label="true")
    right.plot(x[0], np.flipud(recovered).diagonal(), "C1o", markersize=4, label="recovered")
    right.axhline(1, color="0.6", linestyle=":", label="first guess")
    right.set(title="Along the diagonal y = 1 − x", xlabel="x", ylabel="diffusivity")
    right.legend()
    figure.savefig(path)


def main(path="invert_heat.png"):
    observed = np.random.default_rng(0).normal(simulate(TRUE_DIFFUSIVITY), NOISE)
    result = invert(observed)
    recovered = result.x.reshape(CELLS, CELLS)
    print(f"{recovered.size:,} unknowns from {observed.size:,} readings")
    print(f"{result.nfev} gradients of {READINGS * STEPS_PER_READING} time steps; converged: {result.success}")
    for name, diffusivity in [("first guess", np.ones_like(recovered)), ("recovered", recovered)]:
        misfit = np.sqrt(np.mean((simulate(diffusivity) - observed) ** 2))
        error = np.sqrt(np.mean((diffusivity - TRUE_DIFFUSIVITY) ** 2))
        print(f"{name:>12}: RMS misfit {misfit:.4f} (noise {NOISE}), RMS error in the diffusivity {error:.3f}")
    plot(recovered, path)
    print(f"Saved {path}")
    return observed, recovered


if __name__ == "__main__":
    main(*sys.argv[1:])
