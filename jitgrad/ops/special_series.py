"""Series for the derivatives of special functions, in the ranges where their closed forms cancel."""

import math
from collections.abc import Callable
from typing import Any

from jitgrad.ir.values import Atom
from jitgrad.ops.arithmetic import absolute, less, select

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
RECURRENCE_STEPS = 10  # From an argument of 10, the series in BERNOULLI is exact to float64 rounding.
ERROR_FUNCTION_TAIL = 8  # From this argument, the series of `sum_error_function_tail` is exact to float64 rounding.


def sum_error_function_tail(x: Atom, alternation: int) -> Atom:
    """The asymptotic derivative of Dawson's integral for `alternation` 1, and of sqrt(pi) / 2 * erfcx for -1."""
    reciprocal = 1 / x
    step = (0.5 * alternation * reciprocal) * reciprocal
    series: Any = 1
    for odd in range(41, 1, -2):
        series = 1 + odd * step * series
    return -0.5 * reciprocal * reciprocal * series


def select_scaled_bessel_derivative(order: Any, x: Atom, value: Atom, closed_form: Atom, alternation: int) -> Atom:
    """The derivative of `value`, which is ive(order, x) for `alternation` -1 and kve(order, x) for 1.

    `closed_form` cancels for large `x`, where the logarithmic derivative of Hankel's expansion replaces it.
    """
    step = (alternation / 8) / absolute(x)
    total: Any = 1
    term_count = 18
    weighted: Any = term_count + 0.5
    for k in range(term_count, 0, -1):
        ratio = ((4 * order * order - (2 * k - 1) ** 2) * (1 / k)) * step
        total, weighted = 1 + ratio * total, (k - 0.5) + ratio * weighted
    return select(less(30 + 0.5 * order * order, absolute(x)), -(value / x) * (weighted / total), closed_form)


def sum_polygamma_increment(x: Any, step: Any, order: int, log1p: Callable[[Any], Any]) -> Any:
    """polygamma(order, x + step) - polygamma(order, x), for x > 0 and step > -x / 2. Takes IR operands or arrays.

    Each term of the recurrence and of the Euler-Maclaurin series is differenced without a subtraction.
    """

    def compute_power_differences(z: Any, max_exponent: int) -> list[Any]:
        """z ** -m - (z + step) ** -m, at index m."""
        reciprocal, shifted_reciprocal = 1 / z, 1 / (z + step)
        term = step * shifted_reciprocal * reciprocal
        differences = [0, term]
        for _ in range(1, max_exponent):
            term = term * shifted_reciprocal
            differences.append(differences[-1] * reciprocal + term)
        return differences

    z = x + RECURRENCE_STEPS
    differences = compute_power_differences(z, order + 2 * len(BERNOULLI))
    total: Any = 0
    for k in range(len(BERNOULLI), 0, -1):
        coefficient = BERNOULLI[k - 1] * math.perm(order + 2 * k - 1, 2 * k - 1) / math.factorial(2 * k)
        total = total + coefficient * differences[order + 2 * k]
    total = total + 0.5 * differences[order + 1] + (differences[order] * (1 / order) if order else log1p(step / z))
    for k in range(RECURRENCE_STEPS - 1, -1, -1):
        total = total + compute_power_differences(x + k, order + 1)[-1]
    return total * float((-1) ** order * math.factorial(order))
