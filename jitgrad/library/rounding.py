"""The built-in `round`. Python's numbers round exactly, and NumPy's scalars as `np.round` does."""

import math
import operator
from typing import Any

import numpy as np

from jitgrad.ir.poly import INT, ZERO, Poly, larger, smaller
from jitgrad.ir.values import FLOAT, Atom, value_of
from jitgrad.library.builtins import type_
from jitgrad.library.maths import to_integer
from jitgrad.ops import arithmetic as op
from jitgrad.ops.decimal_rounding import MAX_DIGITS, compute_power_of_ten, round_decimal
from jitgrad.tracing.arrays import atom_of, poly_of
from jitgrad.tracing.state import require
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Traced, concrete, is_weak, scalar

MAX_INTEGER_POWER = 18  # 10**18 is the largest power of ten that is an int64.
MAX_INT64 = 2**63 - 1


def _round_float(x: Atom, digits: Poly) -> Atom:
    rounded = round_decimal(x, digits)
    if (known_digits := value_of(digits)) is None or known_digits < 0:
        overflows = op.equal(op.absolute(rounded), math.inf) & op.less(op.absolute(x), math.inf)
        require(~overflows, OverflowError, "rounded value too large to represent")
    return rounded


def _round_integer(x: Atom, digits: Poly) -> Atom:
    exponent = larger(-larger(digits, Poly.of(-MAX_DIGITS)), ZERO)
    if exponent == 0:
        return x
    power = compute_power_of_ten(smaller(exponent, Poly.of(MAX_INTEGER_POWER)), INT)
    quotient, remainder = op.floor_divide(x, power), op.remainder(x, power)
    rounded = quotient + op.cast(op.less(power, 2 * remainder + op.bitwise_and(quotient, 1)), INT)
    limit, is_large_power = op.floor_divide(Poly.of(MAX_INT64), power), op.less(MAX_INTEGER_POWER, exponent)
    half = 5 * 10**MAX_INTEGER_POWER
    overflows = op.select(
        is_large_power,
        op.equal(exponent, MAX_INTEGER_POWER + 1) & (op.less(half, x) | op.less(x, -half)),
        op.less(0, exponent) & (op.less(limit, rounded) | op.less(rounded, -limit)),
    )
    require(~overflows, OverflowError, "round({}, {}) does not fit in int64; convert the value to float", x, digits)
    return op.select(is_large_power, ZERO, rounded * power)


@implements(round)
def round_(number: Any, ndigits: Any = None) -> Any:
    if not isinstance(number, Traced) and not (is_weak(number) and isinstance(ndigits, Traced)):
        return round(number, concrete(ndigits))
    if not hasattr(kind := type_(number), "__round__"):
        raise TypeError(f"type {kind.__name__} doesn't define __round__ method")
    if ndigits is None:
        return to_integer(op.rint)(number)
    if not is_weak(number):
        return FUNCTIONS[np.round](number, ndigits)
    if not isinstance(ndigits, Traced):
        ndigits = max(-MAX_DIGITS, min(operator.index(ndigits), MAX_DIGITS))
    round_atom = _round_float if kind is float else _round_integer
    return scalar(round_atom(atom_of(number, FLOAT if kind is float else INT), poly_of(ndigits)), weak=True)
