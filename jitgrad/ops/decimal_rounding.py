"""Python's `round(x, digits)` for a float: the float nearest to the decimal number that is nearest to `x`.

Where `10**abs(digits)` is a float64, this is done without branches. Other `digits` take multiple-precision integers.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.control import branch, repeat
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import INT, ZERO, Poly, larger, smaller
from jitgrad.ir.values import FLOAT, Atom, Var, constant
from jitgrad.ops import arithmetic as op
from jitgrad.ops.buffers import allocate, load, store
from jitgrad.ops.transcendental import exp2, log2

MAX_EXACT_POWER = 22  # 10**22 is the largest power of ten that is a float64.
MAX_DIGITS = 400  # Beyond this, in either direction, the result no longer depends on `digits`.
LIMB_BITS = 30
LIMB_CAPACITY = 34  # Binary exponents stay within ±900, which is 30 limbs, and the significand takes 3.
MIN_EXPONENT = -1074  # Of the smallest subnormal float64.
LOG2_10 = math.log2(10)


def compute_power_of_ten(exponent: Atom, dtype: np.dtype) -> Atom:
    """Exactly, for an `exponent` from 0 to the largest whose power `dtype` holds."""
    power = constant(1, dtype)
    for bit in range(5):
        is_set = op.not_equal(op.bitwise_and(exponent, 1 << bit), 0)
        power = power * op.select(is_set, constant(10 ** (1 << bit), dtype), 1)
    return power


def _split_significand(x: Atom) -> tuple[Atom, Atom]:
    """Veltkamp's split into two halves of 26 bits."""
    scaled = x * 2.0**27 + x
    high = scaled - (scaled - x)
    return high, x - high


def _multiply_with_error(x: Atom, y: Atom) -> tuple[Atom, Atom]:
    """Dekker's product of non-negative numbers: the rounded product and its exact error, unless it exceeds 2**200."""
    # The bound keeps a GPU compiler from fusing this multiplication into a later subtraction.
    product = op.minimum.expanded(x * y, constant(2.0**200, FLOAT))
    (x_high, x_low), (y_high, y_low) = _split_significand(x), _split_significand(y)
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _round_with_exact_power(magnitude: Atom, digits: Poly) -> Atom:
    power, is_fractional = compute_power_of_ten(larger(digits, -digits), FLOAT), op.less_equal(0, digits)
    product, error = _multiply_with_error(op.select(is_fractional, magnitude, magnitude / power), power)
    scaled = op.select(is_fractional, product, magnitude / power)
    # This has the sign of the exact `magnitude * 10**digits` minus `scaled`.
    excess = op.select(is_fractional, error, magnitude - product - error)
    is_false_tie = op.equal(scaled - op.floor(scaled), 0.5) & op.not_equal(excess, 0)
    decimal = op.select(is_false_tie, scaled + op.copysign(0.5, excess), op.rint(scaled))
    # From 2**53, decimal numbers are so dense that the nearest one converts back to `magnitude`.
    may_change = op.less(scaled, 2.0**53) | (op.equal(scaled, 2.0**53) & op.less(excess, 0))
    return op.select(may_change, op.select(is_fractional, decimal / power, decimal * power), magnitude)


def _scale_float(x: Atom, exponent: Atom) -> Atom:
    """`x * 2**exponent`, in two factors because `2**exponent` may be out of range."""
    half = exponent // 2
    return x * exp2(op.cast(half, FLOAT)) * exp2(op.cast(exponent - half, FLOAT))


def _scale_integer(value: Atom, fives: Poly, twos: Poly) -> Atom:
    """`value * 5**fives * 2**twos`, truncated, and with its lowest bit set if that was inexact.

    `value` must be below 2**60, and the result below 2**62.
    """
    limbs = allocate((Poly.of(LIMB_CAPACITY),), INT, "limbs")  # The least significant first.
    limb_shift, bit_shift = op.named(twos // LIMB_BITS), op.named(twos % LIMB_BITS)
    input_offset, output_offset = larger(limb_shift, ZERO), larger(-limb_shift, ZERO)
    limb_count, mask = input_offset + output_offset + 3, (1 << LIMB_BITS) - 1

    def store_with_carry(index: Poly, total: Atom) -> list[Atom]:
        store(limbs, [index], op.bitwise_and(total, mask))
        return [op.right_shift(total, LIMB_BITS)]

    def multiply_by_five(_: Poly) -> None:
        repeat(limb_count, lambda index, carry: store_with_carry(index, 5 * load(limbs, [index]) + carry), [ZERO])

    def divide_limb(step: Poly, remainder: Atom) -> list[Atom]:
        index = limb_count - 1 - step
        dividend = op.left_shift(remainder, LIMB_BITS) + load(limbs, [index])
        store(limbs, [index], dividend // 5)
        return [dividend % 5]

    def divide_by_five(_: Poly, discarded: Atom) -> list[Atom]:
        return [op.bitwise_or(discarded, *repeat(limb_count, divide_limb, [ZERO]))]

    repeat(limb_count, lambda index: store(limbs, [index], ZERO))
    carry = ZERO
    for k, part in enumerate((op.bitwise_and(value, mask), op.right_shift(value, LIMB_BITS), ZERO)):
        (carry,) = store_with_carry(input_offset + k, op.left_shift(part, bit_shift) + carry)
    repeat(larger(fives, ZERO), multiply_by_five)
    discarded = repeat(larger(-fives, ZERO), divide_by_five, [ZERO])
    discarded = repeat(output_offset, lambda index, bits: [op.bitwise_or(bits, load(limbs, [index]))], discarded)
    truncated = sum(op.left_shift(load(limbs, [output_offset + k]), LIMB_BITS * k) for k in range(3))
    return op.bitwise_or(truncated, op.cast(op.not_equal(discarded[0], 0), INT))


def _round_off_two_bits(value: Atom) -> Atom:
    """`value / 4`, rounded half to even."""
    return op.right_shift(value + 1 + op.bitwise_and(op.right_shift(value, 2), 1), 2)


def _round_exactly(magnitude: Atom, digits: Poly) -> Atom:
    """For `magnitude * 10**digits` between 2**-2 and 2**56. The logarithms may be off by one."""
    exponent = op.cast(op.floor(log2(magnitude)), INT) - 54
    significand = op.cast(_scale_float(magnitude, -exponent), INT)
    decimal = _round_off_two_bits(_scale_integer(significand, digits, exponent + digits + 2))

    logarithm = log2(op.cast(larger(decimal, Poly.of(1)), FLOAT)) - op.cast(digits, FLOAT) * LOG2_10
    exponent = larger(op.cast(op.floor(logarithm), INT) - 58, Poly.of(MIN_EXPONENT - 2))
    significand = _scale_integer(decimal, -digits, -digits - exponent)
    # The conversion rounds to 53 bits. A subnormal result has fewer, and must not be rounded twice.
    significand = op.select(op.less(significand, 1 << 54), 4 * _round_off_two_bits(significand), significand)
    return _scale_float(op.cast(significand, FLOAT), exponent)


def _round_with_any_power(magnitude: Atom, digits: Poly) -> Atom:
    logarithm = log2(magnitude) + op.cast(digits, FLOAT) * LOG2_10
    is_zero = op.less(logarithm, -2)
    return branch(
        ~is_zero & op.less(logarithm, 56),
        lambda: [_round_exactly(magnitude, digits)],
        lambda: [op.select(is_zero, 0, magnitude)],
    )[0]


class _RoundDecimal(Primitive):
    """round_decimal(x, digits) for a float64 scalar and an int64. It is infinite on overflow, and has derivative 0."""

    def __call__(self, x: Atom, digits: Atom) -> Atom:
        return emit(self, x, digits)

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(FLOAT),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        x, digits = map(machine, node.inputs)
        try:
            return np.float64(round(float(x), int(digits)))
        except OverflowError:
            return np.copysign(np.inf, x)

    def differentiable_inputs(self, node: Node) -> Iterable[Atom]:
        return ()

    def element(self, node: Node, read: Any, position: Sequence[Atom]) -> Atom:
        x, digits = (read(operand, position) for operand in node.inputs)
        magnitude, digits = op.absolute(x), op.named(smaller(larger(digits, Poly.of(-MAX_DIGITS)), Poly.of(MAX_DIGITS)))
        (rounded,) = branch(
            op.less_equal(larger(digits, -digits), MAX_EXACT_POWER),
            lambda: [_round_with_exact_power(magnitude, digits)],
            lambda: [_round_with_any_power(magnitude, digits)],
        )
        return op.copysign(rounded, x)

    def work(self, node: Node) -> Atom:
        return 40

    def samples(self) -> Iterable[tuple[Any, ...]]:
        for x, digits in ((1.2345, 2), (-1234.5, -2), (1.2345e30, -28)):
            yield self, np.float64(x), np.int64(digits)


round_decimal = _RoundDecimal("round_decimal")
