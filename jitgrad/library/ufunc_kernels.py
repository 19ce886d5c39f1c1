"""The function of IR operands behind each of NumPy's ufuncs. The operands already have one dtype and fit together."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.control import repeat
from jitgrad.ir.nodes import defined_by
from jitgrad.ir.poly import INT, Poly
from jitgrad.ir.values import BOOL, FLOAT, REGISTRY, Atom, constant, is_complex, is_inexact, value_of
from jitgrad.ops import arithmetic as op, transcendental
from jitgrad.ops.elementwise import Elementwise, stretched
from jitgrad.ops.reductions import reduce_min
from jitgrad.tracing.state import current, require

Kernel = Callable[..., Atom]
MAX_REPEATED_PRODUCT = 32


def _by_kind(floats: Kernel, integers: Kernel | None = None, bools: Kernel | None = None) -> Kernel:
    """A kind that has no kernel takes that of the wider kind. Complex numbers count as floats."""
    integers = integers or floats
    kernels = {"f": floats, "c": floats, "i": integers, "u": integers, "b": bools or integers}
    return lambda *atoms: kernels[atoms[0].dtype.kind](*atoms)


def _decided(comparison: Kernel, decide: Callable[[Poly], bool | None]) -> Kernel:
    """Settle a comparison of integers while tracing, where their ranges or a guard can."""

    def kernel(x: Atom, y: Atom) -> Atom:
        known = decide(x - y) if isinstance(x, Poly) and isinstance(y, Poly) else None
        return comparison(x, y) if known is None else constant(known, BOOL)

    return kernel


def _without_kink(base: Atom, exponent: Atom) -> Atom:
    """For 1 < y <= 2, abs(x) ** y is flat at 0 but curved, which the slope of 0 in `abs` would hide."""
    if not (size := defined_by(base, op.absolute)):
        return base
    (x,), is_curved = size.inputs, op.less(1, exponent) & op.less_equal(exponent, 2)
    return op.select(op.equal(x, 0) & is_curved, x, base)


def raise_to_power(x: Atom, y: Atom) -> Atom:
    exponent = value_of(y)
    if exponent is not None and abs(exponent) <= MAX_REPEATED_PRODUCT and exponent == int(exponent.real):
        if is_inexact(x) or exponent >= 0:
            raised = op.integer_power.expanded if isinstance(x, Poly) else op.integer_power  # A polynomial stays one.
            return raised(x, exponent=int(exponent.real))
    if is_inexact(x):
        return transcendental.sqrt(x) if exponent == 0.5 else transcendental.power(_without_kink(x, y), y)
    require(op.less_equal(0, reduce_min(y)), ValueError, "integers to negative integer powers are not allowed")

    def square_and_multiply(_: Poly, total: Atom, base: Atom, bits: Atom) -> tuple[Atom, ...]:
        return (
            op.select(op.equal(op.bitwise_and(bits, 1), 1), total * base, total),
            base * base,
            op.right_shift(bits, 1),
        )

    start = [stretched(atom, x.shape or y.shape) for atom in (constant(1, x.dtype), x, y)]
    return repeat(Poly.of(8 * x.dtype.itemsize), square_and_multiply, start)[0]


def _power_as_in_c(x: Atom, y: Atom) -> Atom:
    """np.power takes the square root for an exponent of 0.5, which differs from C's `pow` at -inf and -0.0."""
    if is_complex(x) or value_of(y) != 0.5:
        return raise_to_power(x, y)
    return op.select(op.equal(x, -math.inf), math.inf, op.exact_add(transcendental.sqrt(x), constant(0, x.dtype)))


def _floor_divide(x: Atom, y: Atom) -> Atom:
    """The least int64 over -1 wraps round, where Numba gives 0. A quotient of extents stays a polynomial."""
    if x.dtype != INT or (isinstance(y, Poly) and current.extents.is_zero(y + 1) is False):
        return op.floor_divide(x, y)
    return op.select(op.equal(y, -1), -x, op.floor_divide(x, y))


def _integer_reciprocal(x: Atom) -> Atom:
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(x.dtype.type(0))  # NumPy converts inf, and the outcome depends on the processor.
    return op.select(op.equal(x, 0), constant(of_zero, x.dtype), op.cast(1 / op.cast(x, FLOAT), x.dtype))


def _truncated_remainder(x: Atom, y: Atom) -> Atom:
    """Not by way of magnitudes, since the least integer has none."""
    floored = op.remainder(x, y)
    signs_differ = (op.less(x, 0) & op.less(0, y)) | (op.less(0, x) & op.less(y, 0))
    return op.select(signs_differ & op.not_equal(floored, 0), floored - y, floored)


def _shift(shift: Kernel, beyond: Kernel) -> Kernel:
    def kernel(x: Atom, y: Atom) -> Atom:
        bits = 8 * x.dtype.itemsize
        return op.select(op.less(y, bits) & op.less_equal(0, y), shift(x, op.bitwise_and(y, bits - 1)), beyond(x))

    return kernel


def _ignoring_nan(extreme: Kernel) -> Kernel:
    return lambda x, y: op.select(op.is_nan(x), y, op.select(op.is_nan(y), x, extreme(x, y)))


def _same(x: Atom) -> Atom:
    return x


def _never(x: Atom) -> Atom:
    return stretched(constant(False, BOOL), x.shape)


_less = _decided(op.less, lambda gap: current.extents.is_negative(gap))
_equal = _decided(op.equal, lambda gap: current.extents.is_zero(gap))
_less_equal = _decided(op.less_equal, lambda gap: current.extents.is_negative(gap - 1))
_not_equal = _by_kind(op.not_equal, lambda x, y: ~_equal(x, y))
_COMPOSED: dict[np.ufunc, Any] = {
    np.add: _by_kind(op.exact_add, op.add, op.bitwise_or),
    np.multiply: _by_kind(op.multiply, bools=op.bitwise_and),
    np.maximum: _by_kind(op.maximum, bools=op.bitwise_or),
    np.minimum: _by_kind(op.minimum, bools=op.bitwise_and),
    np.absolute: _by_kind(op.absolute, lambda x: op.maximum(x, -x) if x.dtype.kind == "i" else x),
    np.floor_divide: _floor_divide,
    np.fmod: _by_kind(transcendental.fmod, _truncated_remainder),
    **{getattr(np, name): _by_kind(REGISTRY[name], _same) for name in ("floor", "ceil", "trunc")},
    np.fabs: op.absolute,
    np.positive: _same,
    np.square: lambda x: op.integer_power(x, exponent=2),
    np.reciprocal: _by_kind(lambda x: 1 / x, _integer_reciprocal),
    np.power: raise_to_power,
    np.float_power: _power_as_in_c,
    np.less: _less,
    np.less_equal: _less_equal,
    np.greater: lambda x, y: _less(y, x),
    np.greater_equal: lambda x, y: _less_equal(y, x),
    np.equal: _equal,
    np.not_equal: _not_equal,
    np.logical_and: op.bitwise_and,
    np.logical_or: op.bitwise_or,
    np.logical_xor: op.bitwise_xor,
    np.logical_not: op.invert,
    np.left_shift: _shift(op.left_shift, lambda x: constant(0, x.dtype)),
    np.right_shift: _shift(op.right_shift, lambda x: -op.indicator(op.less(x, 0), x)),
    np.isnan: _by_kind(op.is_nan, _never),
    np.isinf: _by_kind(lambda x: op.equal(op.absolute(x), math.inf), _never),
    np.isfinite: _by_kind(op.is_finite, lambda x: ~_never(x)),
    np.signbit: lambda x: op.less(op.copysign(1, x), 0),
    np.fmax: _ignoring_nan(op.maximum),
    np.fmin: _ignoring_nan(op.minimum),
    np.heaviside: lambda x, at_zero: op.select(op.equal(x, 0), at_zero, op.maximum(op.sign(x), 0)),
    np.logaddexp2: lambda x, y: transcendental.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
}


# A primitive with the name of a ufunc is that ufunc's kernel, unless there is one above.
_PRIMITIVES = {
    ufunc: primitive
    for name, primitive in REGISTRY.items()
    if isinstance(primitive, Elementwise) and isinstance(ufunc := getattr(np, name, None), np.ufunc)
}
NUMPY_KERNELS: dict[np.ufunc, Kernel] = _PRIMITIVES | _COMPOSED
