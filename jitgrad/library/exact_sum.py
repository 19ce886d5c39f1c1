"""`math.fsum`: the exact sum, rounded once.

Like CPython, it keeps the sum as Shewchuk's non-overlapping partial sums. Most terms never reach those, since
compensated summation is faster and can tell when its own result is exact enough.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitgrad.ir.control import branch, repeat, repeat_while
from jitgrad.ir.poly import INT, ZERO, Poly, larger, smaller
from jitgrad.ir.values import FLOAT, Atom, constant
from jitgrad.library.iterables import fold
from jitgrad.library.maths import number
from jitgrad.ops import arithmetic as op
from jitgrad.ops.indexing import empty, index, update
from jitgrad.ops.linalg_pseudo_inverse import REFINED
from jitgrad.ops.reductions import reduce_sum
from jitgrad.tracing.arrays import asarray, atom_of, has_runs
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.state import require
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import NUMBERS, Array, scalar

PARTIALS_CAPACITY = 2100  # Partial sums do not overlap, and a float64 has 2098 bit positions.
SAFE_MAGNITUDE = 2.0**1022  # If the absolute values add up to less, no partial sum overflows.
MAX_COMPENSATED_TERM = 2.0**900  # No feasible number of smaller terms adds up to an overflow.
FLOAT_ZERO = constant(0, FLOAT)


class _Accumulator(NamedTuple):
    partials: Atom  # In increasing magnitude.
    partial_count: Atom
    non_finite_sum: Atom
    infinity_sum: Atom


def _create_accumulator(capacity: Poly) -> _Accumulator:
    return _Accumulator(empty((capacity,), FLOAT), ZERO, FLOAT_ZERO, FLOAT_ZERO)


def _zero_non_finite(term: Atom) -> Atom:
    """The selection also keeps a GPU compiler from fusing a product that yields `term` into the additions."""
    return op.select(op.is_finite(term), term, 0)


def _add_with_error(x: Atom, y: Atom) -> tuple[Atom, Atom]:
    """Knuth's two-sum: the rounded sum and its exact error, for operands far from overflow."""
    total = x + y
    added = total - x
    return total, (x - (total - added)) + (y - added)


def _add_term(state: _Accumulator, term: Atom) -> _Accumulator:
    def merge_partial(k: Poly, total: Atom, kept_count: Atom, partials: Atom) -> list[Atom]:
        partial = index(partials, [k], ())
        is_smaller = op.less(op.absolute(total), op.absolute(partial))
        high, low = op.select(is_smaller, partial, total), op.select(is_smaller, total, partial)
        total = high + low
        error = low - (total - high)
        return [total, kept_count + op.cast(op.not_equal(error, 0), INT), update(partials, error, [kept_count])]

    total, kept_count, partials = repeat(
        state.partial_count, merge_partial, [_zero_non_finite(term), ZERO, state.partials]
    )
    require(op.is_finite(total), OverflowError, "intermediate overflow in fsum")
    return _Accumulator(
        update(partials, total, [kept_count]),
        op.select(op.is_finite(term), kept_count + op.cast(op.not_equal(total, 0), INT), ZERO),
        state.non_finite_sum + op.select(op.is_finite(term), 0, term),
        state.infinity_sum + op.select(op.equal(op.absolute(term), math.inf), term, 0),
    )


def _round_accumulator(state: _Accumulator) -> Atom:
    def add_largest_partial(_: Poly, total: Atom, error: Atom, count: Atom) -> tuple[Atom, list[Atom]]:
        partial = index(state.partials, [count - 1], ())
        error = partial - ((total + partial) - total)
        return op.equal(error, 0) & op.less(1, count), [total + partial, error, count - 1]

    require(~op.is_nan(state.infinity_sum), ValueError, "-inf + inf in fsum")
    initial = [FLOAT_ZERO, FLOAT_ZERO, state.partial_count]
    total, error, count = repeat_while(op.less(0, state.partial_count), add_largest_partial, initial)
    # If the last addition was a tie, the sign of the remaining partial sums breaks it.
    remaining = op.select(op.less(0, count), index(state.partials, [larger(count - 1, ZERO)], ()), 0)
    neighbour = total + 2 * error
    is_past_tie = op.less(0, op.sign(error) * op.sign(remaining)) & op.equal(neighbour - total, 2 * error)
    return op.select(op.equal(state.non_finite_sum, 0), op.select(is_past_tie, neighbour, total), state.non_finite_sum)


def _sum_vector(terms: Atom) -> Atom:
    (length,) = terms.shape

    def add_compensated(k: Poly, total: Atom, compensation: Atom, residual: Atom, magnitude: Atom) -> list[Atom]:
        term = index(terms, [k], ())
        total, error = _add_with_error(total, _zero_non_finite(term))
        compensation, error = _add_with_error(compensation, error)
        return [total, compensation, residual + op.absolute(error), magnitude + op.absolute(term)]

    def sum_exactly() -> Sequence[Atom]:
        initial = _create_accumulator(smaller(length + 1, Poly.of(PARTIALS_CAPACITY)))
        final = repeat(length, lambda k, *state: _add_term(_Accumulator(*state), index(terms, [k], ())), initial)
        return [_round_accumulator(_Accumulator(*final))]

    total, compensation, residual, magnitude = repeat(length, add_compensated, [FLOAT_ZERO] * 4)
    total, error = _add_with_error(total, compensation)
    # The exact sum is within `residual` of `total + error`. The factors cover the rounding of the bound itself.
    bound = (1 + 2.0**-40) * op.absolute(error) + 2 * residual
    is_rounded_correctly = op.equal(residual, 0) | (op.equal(total + bound, total) & op.equal(total - bound, total))
    return branch(is_rounded_correctly & op.less(magnitude, SAFE_MAGNITUDE), lambda: [total], sum_exactly)[0]


def _sum_iterable(iterable: Any) -> Atom:
    """One term at a time, so that the terms of a generator are never stored.

    The exact sum is `total + compensation` plus the accumulator, which gets only what those two cannot hold.
    """
    initial = _create_accumulator(Poly.of(PARTIALS_CAPACITY))
    partials = Array.new(initial.partials)

    def add_item(scalars: Sequence[Any], item: Any) -> tuple[Any, ...]:
        plain_sum, total, compensation, *rest = map(atom_of, scalars)
        term, state = op.stop_gradient(number(item)), _Accumulator(partials.atom, *rest)
        is_moderate = op.less(op.absolute(term), MAX_COMPENSATED_TERM)
        total, error = _add_with_error(total, op.select(is_moderate, term, 0))
        compensation, error = _add_with_error(compensation, error)
        excess = op.select(is_moderate, error, term)
        updated, *rest = branch(op.not_equal(excess, 0), lambda: _add_term(state, excess), lambda: state)
        partials.write(updated)
        return tuple(map(scalar, (plain_sum + number(item), total, compensation, *rest)))

    start = tuple(map(scalar, (*[FLOAT_ZERO] * 3, *initial[1:])))
    plain_sum, total, compensation, *rest = map(atom_of, fold(add_item, iterable, start))
    state = _add_term(_add_term(_Accumulator(partials.atom, *rest), compensation), total)
    return REFINED(_round_accumulator(state), plain_sum)


@implements(math.fsum)
def fsum(seq: Any, /) -> Any:
    if isinstance(seq, list | tuple) and not has_runs(seq):
        items = [scalar(number(item)) for item in items_of(seq)]
        if all(isinstance(item, NUMBERS) for item in items):
            return math.fsum(items)
        seq = asarray(items)
    if not (isinstance(seq, Array) and seq.ndim == 1):
        return scalar(_sum_iterable(seq), weak=True)
    terms = atom_of(seq, FLOAT)
    return scalar(REFINED(_sum_vector(op.stop_gradient(terms)), reduce_sum(terms)), weak=True)
