"""Python integers that may not fit in int64.

Arithmetic on one never fails. Using it as a float takes its approximation, and using it as an integer checks that it
fits. Whichever parts a program does not use are removed as dead code.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jitgrad.ir.builder import cursor, located
from jitgrad.ir.poly import INT, Poly
from jitgrad.ir.values import BOOL, FLOAT, TRUE, Atom, constant
from jitgrad.ops.arithmetic import absolute, cast, is_finite, less, less_equal, opaque
from jitgrad.tracing.integer_bounds import INT64_MAX, INT64_MIN
from jitgrad.tracing.state import current, require
from jitgrad.tracing.values import Scalar, is_weak

_WORKAROUND = "Start the computation from a float, as in `product = 1.0`, or reduce it with `%` as it grows."
TOO_LARGE_FOR_INT64 = f"a Python int here does not fit in 64 bits, which only float arithmetic allows. {_WORKAROUND}"
TOO_LARGE_FOR_FLOAT = f"a Python int here is too large for a float, or has lost its digits to rounding. {_WORKAROUND}"


class WideParts(NamedTuple):
    low_bits: Atom  # The value modulo 2**64, if `is_modular`.
    fits: Atom  # True only if the value equals `low_bits`.
    approximation: Atom  # The value as a float64, or NaN if it is unknown.
    is_modular: Atom


class WideInteger(Scalar):
    """`is_marginal` means that only operands near the limits of int64 can have made it overflow."""

    weak, dtype = True, INT

    def __init__(self, parts: WideParts, is_marginal: bool = False) -> None:
        self.parts, self.is_marginal, self.boxes = parts, is_marginal, set()
        self.location = cursor.location

    @property
    def atom(self) -> Atom:
        with located(cursor.location or self.location):  # A returned value is converted outside any statement.
            require(self.parts.fits, OverflowError, TOO_LARGE_FOR_INT64)
        return self.parts.low_bits

    def convert(self, dtype: np.dtype) -> Atom:
        if dtype == np.uint64 and not self.is_marginal:
            unsigned = cast(opaque(self.parts.low_bits), dtype)
            is_exact = self.parts.is_modular & is_near(self.parts.approximation, cast(unsigned, FLOAT))
            require(is_exact, OverflowError, "Python integer out of bounds for uint64")
            return unsigned
        if dtype.kind not in "fc":
            return super().convert(dtype)
        if not self.is_marginal:
            require(is_finite(self.parts.approximation), OverflowError, TOO_LARGE_FOR_FLOAT)
        return cast(self.parts.approximation, dtype)


class IntegerOrFloat(Scalar):
    """A float that Python holds as an exact int, unless the exponent of the power that it comes from is negative."""

    def require_exact(self) -> None:
        message = (
            "this integer exceeds 2**53, and is a float because its exponent might be negative. Write `a ** max(k, 0)`."
        )
        require(less_equal(absolute(self.atom), 2.0**53), OverflowError, message)

    def convert(self, dtype: np.dtype) -> Atom:
        if dtype.kind in "iu":
            self.require_exact()
        return super().convert(dtype)


def is_near(a: Atom, b: Atom) -> Atom:
    """Return whether the integers that `a` and `b` approximate are equal, if they are congruent modulo 2**64."""
    return less(absolute(a - b), 2.0**62)


def convert_from_uint64(unsigned: Atom) -> WideInteger:
    low_bits = opaque(cast(unsigned, INT))
    return WideInteger(WideParts(low_bits, less_equal(0, low_bits), cast(unsigned, FLOAT), TRUE))


def is_python_integer(value: Any) -> bool:
    """Return whether `value` is a traced or plain Python int or bool."""
    return is_weak(value) and (value.dtype.kind in "ib" if isinstance(value, Scalar) else isinstance(value, int))


def is_wide(value: Any) -> bool:
    return isinstance(value, WideInteger) or (type(value) is int and not INT64_MIN <= value <= INT64_MAX)


def get_int64(value: Any) -> Poly:
    """Return the operand for the Python integer `value`, checking that it fits in int64."""
    if isinstance(value, Scalar):
        return value.convert(INT)
    if is_wide(value):
        raise OverflowError(TOO_LARGE_FOR_INT64)
    return Poly.of(value)


def split_integer(value: Any) -> WideParts:
    """Return the parts of the Python integer `value`, which need not be wide."""
    if isinstance(value, WideInteger):
        return value.parts
    if isinstance(value, Scalar):
        low_bits = get_int64(value)
        return WideParts(low_bits, TRUE, cast(low_bits, FLOAT), TRUE)
    approximation = float(value) if value.bit_length() < 1024 else math.inf if value > 0 else -math.inf
    low_bits = Poly.of((value - INT64_MIN) % 2**64 + INT64_MIN)
    return WideParts(low_bits, constant(not is_wide(value), BOOL), constant(approximation, FLOAT), TRUE)


def hide_wraparound(atom: Atom) -> Atom:
    """Return `atom`, made opaque to the simplifier if it is an int64 that may have wrapped.

    The simplifier and the prover treat int64 as unbounded. That is right modulo 2**64 for sums and products, so only
    the operands of divisions and comparisons need this.
    """
    if atom.dtype != INT or current.bounds.prove_at_most(current.bounds.infer(atom).magnitude, 2**62):
        return atom
    return opaque(atom)
