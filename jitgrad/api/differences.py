"""Central differences along one direction, with the step chosen for each element of the result."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

SAFETY = 4  # An estimate of an error is only that.
STEP_RATIO = 8.0
RESOLVED = 1e-4  # Rounding below this share of a slope cannot hide a mistake that matters.


class Slope(NamedTuple):
    value: np.ndarray
    error: np.ndarray


class Differences:
    """`along(t)` is the function's result, flattened, at `t` times the direction. `noise` is its rounding error."""

    def __init__(self, along: Callable[[float], np.ndarray], noise: np.ndarray) -> None:
        self.along, self.noise = along, noise
        self.known: dict[float, Slope] = {}

    def at(self, step: float) -> Slope:
        """With the error that rounding causes."""
        if step not in self.known:
            above, below = self.along(step), self.along(-step)
            self.known[step] = Slope(np.where(above == below, 0, above - below) / (2 * step), self.noise / step)
        return self.known[step]

    def best(self, steps: Sequence[float]) -> Slope:
        """From the step that agrees best with its neighbours: larger ones meet curves and kinks, and smaller noise."""
        values, rounding = (np.array(column) for column in zip(*map(self.at, steps), strict=True))
        gaps = np.abs(np.diff(values, axis=0))
        errors = SAFETY * np.maximum(gaps[:-1], gaps[1:]) + rounding[1:-1]
        shares = errors / np.abs(values[1:-1])
        # Failing all else, take a finite value.
        ranks = np.where(np.isfinite(shares), shares, np.where(np.isfinite(errors), np.finfo(float).max, np.inf))
        chosen = ranks.argmin(axis=0), np.arange(values.shape[1])
        return Slope(values[1:-1][chosen], errors[chosen])


def ladder(first: float, precision: float, scale: float) -> list[float]:
    """Relative steps round `first`, largest first. Tiny inputs also get those that would suit inputs of order 1."""
    largest, smallest = 0.1 / min(scale, 1), 1e4 * precision if precision < 1e-10 else 10 * precision
    powers = np.arange(min(np.floor(np.log(largest / first) / np.log(STEP_RATIO)), 24), -12, -1)
    return [step for step in (first * STEP_RATIO**powers).tolist() if step >= smallest]
