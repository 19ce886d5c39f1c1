"""Python's operators on Python integers, which never wrap.

A result that provably fits in int64 stays a polynomial. Any other becomes a `WideInteger`. Its low 64 bits and its
float approximation together determine it exactly up to `EXACT_LIMIT`, which is what lets a division be exact.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.control import branch
from jitgrad.ir.poly import INT, Poly
from jitgrad.ir.values import FLOAT, TRUE, Atom, constant
from jitgrad.library.ufunc_kernels import NUMPY_KERNELS, raise_to_power
from jitgrad.ops import arithmetic as op, transcendental
from jitgrad.tracing.integer_bounds import INT64_MAX, INT64_MIN, Bounds
from jitgrad.tracing.state import current, require
from jitgrad.tracing.values import scalar
from jitgrad.tracing.wide_integers import (
    TOO_LARGE_FOR_INT64,
    WideInteger,
    WideParts,
    get_int64,
    is_near,
    is_wide,
    split_integer,
)

EXACT_LIMIT = 2.0**108
MARGINAL_LIMIT = 2**67
MAX_REPEATED_PRODUCT = 64
_WORD, _HALF_RANGE = 2.0**64, 2.0**62


def _as_float(low_bits: Atom) -> Atom:
    return op.cast(op.opaque(low_bits), FLOAT)


def _round_to_low_bits(estimate: Atom, low_bits: Atom) -> Atom:
    """Return the number nearest to `estimate` that has these `low_bits`, so that rounding errors do not add up."""
    low = _as_float(low_bits)
    return low + _WORD * op.rint((estimate - low) * (1 / _WORD))


def _test_no_overflow(operation: Any, a: Poly, b: Poly, result: Poly) -> Atom:
    """Return whether `result`, which is `operation(a, b)` modulo 2**64, is exact."""
    if a.constant is not None and operation is not op.subtract:
        a, b = b, a
    if (number := b.constant) is not None and operation is not op.multiply:
        step = number if operation is op.add else -number
        operand = op.opaque(a)
        return op.less_equal(operand, INT64_MAX - step) if step >= 0 else op.less_equal(INT64_MIN - step, operand)
    if operation is op.multiply:
        return is_near(_as_float(a) * _as_float(b), _as_float(result))
    other = op.bitwise_xor(b, result if operation is op.add else a)
    return op.less_equal(0, op.bitwise_and(op.bitwise_xor(a, result), other))


def _apply_ring_operation(operation: Any, a: Any, b: Any) -> Any:
    """Return the sum, difference or product of `a` and `b`."""
    bounds = current.bounds
    if not (is_wide(a) or is_wide(b)):
        exact = bounds.infer(_combine_exactly(operation, get_int64(a), get_int64(b)))
        if bounds.prove_within(exact, INT64_MIN, INT64_MAX):
            return scalar(operation(get_int64(a), get_int64(b)), weak=True)
    x, y = split_integer(a), split_integer(b)
    low_bits = operation(x.low_bits, y.low_bits)
    fits = x.fits & y.fits & _test_no_overflow(operation, x.low_bits, y.low_bits, low_bits)
    estimate, is_modular = operation(x.approximation, y.approximation), x.is_modular & y.is_modular
    is_marginal = all(getattr(operand, "is_marginal", not is_wide(operand)) for operand in (a, b))
    magnitude = bounds.infer(_combine_exactly(operation, x.low_bits, y.low_bits)).magnitude
    is_marginal = is_marginal and magnitude.offset > 2**62 and bounds.evaluate(magnitude) <= MARGINAL_LIMIT
    approximation = op.select(is_modular, _round_to_low_bits(estimate, low_bits), estimate)
    if operation is not op.multiply and not is_marginal:
        size = op.absolute(x.approximation)
        is_accurate = op.less_equal(size, 2.0**10 * op.absolute(estimate)) | (is_modular & op.less(size, EXACT_LIMIT))
        approximation = op.select(is_accurate, approximation, math.nan)
        if is_wide(a) or is_wide(b):  # The result may fit although an operand does not.
            fits = fits | (is_modular & is_near(approximation, _as_float(low_bits)))
    return WideInteger(WideParts(low_bits, fits, approximation, is_modular), is_marginal)


def _combine_exactly(operation: Any, a: Poly, b: Poly) -> Poly:
    return a * b if operation is op.multiply else a + b if operation is op.add else a - b


def add(a: Any, b: Any) -> Any:
    return _apply_ring_operation(op.add, a, b)


def subtract(a: Any, b: Any) -> Any:
    return _apply_ring_operation(op.subtract, a, b)


def multiply(a: Any, b: Any) -> Any:
    return _apply_ring_operation(op.multiply, a, b)


def get_absolute_value(a: Any) -> Any:
    if not is_wide(negated := subtract(0, a)):
        return scalar(op.maximum(get_int64(a), get_int64(negated)), weak=True)
    x, y = split_integer(a), split_integer(negated)
    low_bits = op.select(op.less(x.approximation, 0), y.low_bits, x.low_bits)
    is_modular = x.is_modular & op.equal(x.approximation, x.approximation)
    return WideInteger(WideParts(low_bits, y.fits, op.absolute(x.approximation), is_modular))


def _narrow_if_marginal(value: Any) -> Any:
    return scalar(value.atom, weak=True) if getattr(value, "is_marginal", False) else value


def _require_nonzero(divisor: Any) -> None:
    if is_wide(divisor):
        is_nonzero = op.not_equal(split_integer(divisor).approximation, 0)
    else:
        is_nonzero = NUMPY_KERNELS[np.not_equal](get_int64(divisor), Poly.of(0))
    require(is_nonzero, ZeroDivisionError, "division by zero")


def _divide_int64(a: Poly, b: Poly) -> Poly:
    is_negative_possible = current.bounds.infer(b).below != 0 and current.extents.is_zero(b + 1) is not False
    if is_negative_possible and not current.bounds.prove_at_most(current.bounds.infer(a).below, INT64_MAX):
        require(op.not_equal(a, INT64_MIN) | op.not_equal(b, -1), OverflowError, TOO_LARGE_FOR_INT64)
    return op.floor_divide(a, b)


def _divide_wide(x: WideParts, y: WideParts) -> WideParts:
    """Return the floor of `x / y`: exactly if the remainder can be found, approximately if it is large, or unknown."""
    ratio = x.approximation / y.approximation
    nearest, size = op.rint(ratio), op.absolute(ratio)
    distance = op.absolute(ratio - nearest)
    # The remainder of the nearest quotient is right modulo 2**64, so it is exact if it is known to be small.
    is_small = y.fits | op.less(distance * op.absolute(y.approximation), _HALF_RANGE / 2)
    has_remainder = x.is_modular & y.is_modular & op.less(op.absolute(x.approximation), EXACT_LIMIT) & is_small
    is_unambiguous = op.less(size * 2.0**-30, distance)
    is_exact = has_remainder | is_unambiguous
    guess = op.select(has_remainder, nearest, op.select(is_unambiguous, op.floor(ratio), 0))
    reduced = guess - _WORD * op.floor(guess * (1 / _WORD) + 0.5)
    guess_bits = op.cast(op.select(op.less(reduced, 2.0**63), reduced, -reduced), INT)
    remainder = op.opaque(x.low_bits - guess_bits * y.low_bits)
    is_past = op.less(op.cast(remainder, FLOAT) * y.approximation, 0)
    correction = op.select(y.fits, op.floor_divide(remainder, op.opaque(y.low_bits)), -op.cast(is_past, INT))
    low_bits = guess_bits + op.select(has_remainder, correction, 0)
    approximation = op.select(op.less(2.0**46, size), op.floor(ratio), math.nan)
    approximation = op.select(is_exact, _round_to_low_bits(ratio, low_bits), approximation)
    return WideParts(low_bits, is_exact & is_near(ratio, _as_float(low_bits)), approximation, is_exact)


def floor_divide(a: Any, b: Any) -> Any:
    a, b = _narrow_if_marginal(a), _narrow_if_marginal(b)
    _require_nonzero(b)
    if not (is_wide(a) or is_wide(b)):
        return scalar(_divide_int64(get_int64(a), get_int64(b)), weak=True)
    x, y = split_integer(a), split_integer(b)

    def divide_in_int64() -> Sequence[Atom]:
        quotient = _divide_int64(op.opaque(x.low_bits), op.opaque(y.low_bits))
        return quotient, TRUE, op.cast(quotient, FLOAT), TRUE

    return WideInteger(WideParts(*branch(x.fits & y.fits, divide_in_int64, lambda: _divide_wide(x, y))))


def compute_remainder(a: Any, b: Any) -> Any:
    if is_wide(a) and type(b) is int and 0 < b <= 2**64 and b.bit_count() == 1:
        return _apply_bitwise(op.bitwise_and, a, b - 1)
    a, b = _narrow_if_marginal(a), _narrow_if_marginal(b)
    _require_nonzero(b)
    if not (is_wide(a) or is_wide(b)):
        return scalar(op.remainder(get_int64(a), get_int64(b)), weak=True)
    x, divisor = split_integer(a), get_int64(b)

    def reduce_dividend() -> Sequence[Atom]:
        quotient = _divide_wide(x, split_integer(b))
        require(quotient.is_modular & x.is_modular, OverflowError, TOO_LARGE_FOR_INT64)
        return [x.low_bits - quotient.low_bits * divisor]

    (dividend,) = branch(x.fits, lambda: [x.low_bits], reduce_dividend)
    return scalar(op.remainder(op.opaque(dividend), divisor), weak=True)


def is_nonnegative(value: Any) -> bool:
    """Return whether the Python integer `value` is known not to be negative."""
    integer = get_int64(value)
    return current.bounds.infer(integer).below == 0 or current.extents.is_negative(integer) is False


def raise_to_integer_power(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent`, for an exponent that is known not to be negative."""
    count = get_int64(exponent)
    if count.constant is not None and count.constant <= MAX_REPEATED_PRODUCT:
        if count.constant < 2:
            return add(base, 0) if count.constant else 1
        half = raise_to_integer_power(base, count.constant // 2)
        return multiply(multiply(half, half), base if count.constant % 2 else 1)
    x = split_integer(base)
    low_bits = raise_to_power(x.low_bits, count)
    if x.fits == TRUE and x.low_bits in (-1, 0, 1):
        current.bounds.record(low_bits, Bounds.between(-1, 1))
        return scalar(low_bits, weak=True)
    approximation = op.rint(transcendental.power(x.approximation, op.cast(count, FLOAT)))
    fits = x.is_modular & is_near(approximation, _as_float(low_bits))
    return WideInteger(WideParts(low_bits, fits, approximation, x.is_modular))


def _get_shift_count(count: Any) -> Poly:
    shift = get_int64(count)
    require(NUMPY_KERNELS[np.less_equal](Poly.of(0), shift), ValueError, "negative shift count")
    return shift


def _compute_power_of_two(count: Poly) -> Any:
    if count.constant is not None:
        return 2 ** max(count.constant, 0)
    low_bits = NUMPY_KERNELS[np.left_shift](Poly.of(1), count)
    approximation = _round_to_low_bits(transcendental.exp2(op.cast(count, FLOAT)), low_bits)
    return WideInteger(WideParts(low_bits, op.less(count, 63), approximation, TRUE))


def shift_left(a: Any, count: Any) -> Any:
    return multiply(a, _compute_power_of_two(_get_shift_count(count)))


def shift_right(a: Any, count: Any) -> Any:
    a, shift = _narrow_if_marginal(a), _get_shift_count(count)
    if is_wide(a):
        return floor_divide(a, _compute_power_of_two(shift))
    shifted = NUMPY_KERNELS[np.right_shift](get_int64(a), shift)
    current.bounds.record(shifted, current.bounds.infer(get_int64(a)))
    return scalar(shifted, weak=True)


def _apply_bitwise(operation: Any, a: Any, b: Any) -> Any:
    bounds, x, y = current.bounds, split_integer(a), split_integer(b)
    low_bits, is_modular = operation(x.low_bits, y.low_bits), x.is_modular & y.is_modular
    narrow = [bounds.infer(get_int64(operand)) for operand in (a, b) if not is_wide(operand)]
    masks = [operand for operand in narrow if operand.below == 0 and operation is op.bitwise_and]
    if masks or len(narrow) == 2:
        require(is_modular, OverflowError, TOO_LARGE_FOR_INT64)
        if masks:
            bounds.record(low_bits, min(masks, key=lambda mask: bounds.evaluate(mask.above)))
        elif bounds.evaluate(magnitude := narrow[0].magnitude + narrow[1].magnitude) < INT64_MAX:
            bounds.record(low_bits, Bounds(magnitude, magnitude))
        return scalar(low_bits, weak=True)

    def as_unsigned(bits: Atom) -> Atom:
        return op.cast(op.cast(bits, np.dtype(np.uint64)), FLOAT)

    are_unsigned = [is_near(part.approximation, as_unsigned(part.low_bits)) for part in (x, y)]
    is_unsigned = is_modular & (op.bitwise_or if operation is op.bitwise_and else op.bitwise_and)(*are_unsigned)
    fits = (x.fits & y.fits) | (is_unsigned & op.less_equal(0, low_bits))
    unfitting = op.select(is_unsigned, as_unsigned(low_bits), constant(math.nan, FLOAT))
    return WideInteger(WideParts(low_bits, fits, op.select(fits, _as_float(low_bits), unfitting), is_modular))


OPERATORS: dict[str, Callable[..., Any]] = {
    "add": add,
    "sub": subtract,
    "mul": multiply,
    "floordiv": floor_divide,
    "mod": compute_remainder,
    "pow": raise_to_integer_power,
    "lshift": shift_left,
    "rshift": shift_right,
    "and": lambda a, b: _apply_bitwise(op.bitwise_and, a, b),
    "or": lambda a, b: _apply_bitwise(op.bitwise_or, a, b),
    "xor": lambda a, b: _apply_bitwise(op.bitwise_xor, a, b),
    "neg": lambda a: subtract(0, a),
    "pos": lambda a: add(a, 0),
    "abs": get_absolute_value,
    "invert": lambda a: subtract(-1, a),
}
