"""Partial derivatives of mpmath functions, by central differences at a precision that resolves them."""

import mpmath

STEP_BITS = 80  # The relative step. It is far below the distance from a float64 to a pole at its neighbour.
RESULT_BITS = 64
GUARD_BITS = 24


def compute_difference(function, point, indices):
    """The difference quotient in the operands at `indices`, and the sum of the magnitudes of its terms."""
    if not indices:
        value = function(*point)
        return value, abs(value)
    index, *remaining = indices
    step = mpmath.ldexp(1, (mpmath.mag(point[index]) if point[index] else 0) - STEP_BITS)
    (above, above_magnitude), (below, below_magnitude) = (
        compute_difference(function, (*point[:index], point[index] + offset, *point[index + 1 :]), remaining)
        for offset in (step, -step)
    )
    return (above - below) / (2 * step), (above_magnitude + below_magnitude) / (2 * step)


def compute_derivative(function, point, indices, smallest):
    """The derivative in the operands at `indices`, to RESULT_BITS bits of its magnitude or of `smallest`."""
    precision = len(indices) * STEP_BITS + RESULT_BITS + 2 * GUARD_BITS
    while True:
        with mpmath.workprec(precision):
            derivative, magnitude = compute_difference(function, tuple(map(mpmath.mpmathify, point)), indices)
            if mpmath.ldexp(magnitude, RESULT_BITS + GUARD_BITS - precision) <= max(abs(derivative), smallest):
                return derivative
        precision *= 2


def compute_sensitivity(function, point, indices, smallest):
    """The change in that derivative per relative change in the operands: its magnitude times its condition number."""
    return sum(
        abs(operand * compute_derivative(function, point, (*indices, index), mpmath.mpf(smallest) / abs(operand)))
        for index, operand in enumerate(point)
        if operand
    )
