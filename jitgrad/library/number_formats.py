"""Functions of how numbers are made up: divisors and bits of integers, exponents and neighbours of floats."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.builder import region
from jitgrad.ir.control import Loop
from jitgrad.ir.poly import INT
from jitgrad.ir.values import Atom, Var, fresh_like, use
from jitgrad.library.maths import number, on_floats
from jitgrad.library.ufuncs import KERNELS, define, map_elements
from jitgrad.ops import arithmetic as op
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.reductions import reduce_max
from jitgrad.ops.transcendental import exp2, fmod, log2, sqrt
from jitgrad.tracing.arrays import as_operand, dtype_of, poly_of
from jitgrad.tracing.state import require
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Traced, scalar


def _nonzero(x: Atom) -> Atom:
    return op.select(op.equal(x, 0), 1, x)


def _gcd(x: Atom, y: Atom) -> Atom:
    """Euclid's algorithm, until every element has finished."""
    start = [stretched(atom, x.shape or y.shape) for atom in (x, y)]
    carries = [fresh_like(atom) for atom in start]
    starts = reduce_max(op.not_equal(y, 0))
    with region() as inside:
        a, b = map(use, carries)
        following = op.select(op.equal(b, 0), a, b), op.remainder(a, _nonzero(b))
        again = reduce_max(op.not_equal(following[1], 0))
    loop = Loop(starts, start, Var(INT, name="i"), carries, inside.nodes, following, again=again).emit()
    return KERNELS[np.absolute](use(loop.finals[0]))


def _lcm(x: Atom, y: Atom) -> Atom:
    return op.floor_divide(KERNELS[np.absolute](x), _nonzero(_gcd(x, y))) * KERNELS[np.absolute](y)


def _bit_count(x: Atom) -> Atom:
    size = KERNELS[np.absolute](x)
    bits = (
        op.cast(op.bitwise_and(op.right_shift(size, k), 1), np.dtype(np.uint8)) for k in range(8 * x.dtype.itemsize)
    )
    return functools.reduce(op.add, bits)


def _scaled_down(x: Atom, exponent: Atom) -> Atom:
    """In two factors, since the whole power of two need not be finite."""
    half = op.floor(exponent / 2)
    return x * exp2(-half) * exp2(half - exponent)


def _exponent(x: Atom) -> Atom:
    """That of `frexp`, as a float. The logarithm may round to the next integer, which the mantissa then shows."""
    size = op.absolute(op.stop_gradient(x))
    guess = op.floor(log2(size)) + 1
    mantissa = _scaled_down(size, guess)
    exponent = guess + op.indicator(op.less_equal(1, mantissa), x) - op.indicator(op.less(mantissa, 0.5), x)
    return op.select(op.less(0, size) & op.less(size, math.inf), exponent, 0)


def _mantissa(x: Atom) -> Atom:
    return _scaled_down(x, _exponent(x))


def _gap(x: Atom, shrinks: Atom | None = None) -> Atom:
    """The distance from a finite `x` to the next float away from zero, or towards it where it `shrinks`."""
    info, exponent = np.finfo(x.dtype), _exponent(x)
    if shrinks is not None:
        exponent = exponent - op.indicator(shrinks & op.equal(op.absolute(_mantissa(x)), 0.5), x)
    is_subnormal = op.less_equal(op.absolute(x), float(info.smallest_normal))
    return exp2(op.select(is_subnormal, info.minexp, exponent - 1) - info.nmant)


def _nextafter(x: Atom, y: Atom) -> Atom:
    rises = op.less(x, y)
    step = _gap(x, op.equal(rises, op.less(x, 0)))
    largest = np.finfo(x.dtype).max
    moved = op.select(op.equal(op.absolute(x), math.inf), float(largest), x + op.select(rises, step, -step))
    signed = op.copysign(moved, op.select(op.equal(x, 0), y, x))
    return op.select(op.equal(x, y), y, op.select(rises | op.less(y, x), signed, math.nan))


def _spacing(x: Atom) -> Atom:
    x = op.stop_gradient(x)
    step = op.select(op.less(x, 0), -_gap(x), _gap(x))
    return (x + step) - x


def _ulp(x: Atom) -> Atom:
    return op.select(op.less(op.absolute(x), math.inf), _gap(x), op.absolute(x))


def _nearest_remainder(x: Atom, y: Atom) -> Atom:
    """What is left after taking away the nearest multiple of `y`, or at a tie the even one."""
    size, period = op.absolute(x), op.absolute(y)
    below = fmod(size, period)
    is_odd = op.less_equal(period, fmod(size, 2 * period))
    rounds_up = op.less(period - below, below) | (op.equal(period - below, below) & is_odd)
    return op.select(op.equal(x, 0), x, op.copysign(1, x) * op.select(rounds_up, below - period, below))


define(np.gcd, _gcd)
define(np.lcm, _lcm)
define(np.bitwise_count, _bit_count)
define(np.nextafter, _nextafter)
define(np.spacing, _spacing)
for _function, _kernel in ((math.nextafter, _nextafter), (math.ulp, _ulp), (math.remainder, _nearest_remainder)):
    FUNCTIONS[_function] = on_floats(_kernel)


@implements(np.frexp)
def frexp(x: Any, /) -> tuple[Any, Any]:
    x = as_operand(x)
    dtype, _, whole = np.frexp.resolve_dtypes((dtype_of(x), None, None))
    return map_elements(_mantissa, [x], [dtype]), map_elements(lambda x: op.cast(_exponent(x), whole), [x], [dtype])


@implements(math.frexp)
def math_frexp(x: Any, /) -> tuple[Any, Any]:
    return scalar(_mantissa(number(x)), weak=True), scalar(op.cast(_exponent(number(x)), INT), weak=True)


def _on_integers(native: Callable[..., int], kernel: Callable[..., Atom]) -> Callable[..., Any]:
    def apply(*values: Any) -> Any:
        is_traced = any(isinstance(value, Traced) for value in values)
        return scalar(kernel(*map(poly_of, values)), weak=True) if is_traced else native(*values)

    return apply


def _folded(kernel: Callable[[Atom, Atom], Atom]) -> Callable[..., Atom]:
    return lambda first, *others: functools.reduce(kernel, others, KERNELS[np.absolute](first))


def _isqrt(n: Atom) -> Atom:
    require(op.less_equal(0, n), ValueError, "isqrt() argument must be nonnegative")
    # Rounding makes the float's root at most one too large, and its square still fits.
    root = op.cast(sqrt(op.cast(n, np.dtype(float))), INT)
    return root - op.indicator(op.less(n, root * root), root)


for _native, _on_atoms in ((math.gcd, _folded(_gcd)), (math.lcm, _folded(_lcm)), (math.isqrt, _isqrt)):
    FUNCTIONS[_native] = _on_integers(_native, _on_atoms)
