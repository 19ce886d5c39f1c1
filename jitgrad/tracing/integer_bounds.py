"""Prove that integer arithmetic stays within int64, so that it needs no overflow check.

A bound is a polynomial with nonnegative coefficients. Each of its variables stands for a magnitude: that of an
extent or an integer argument, which a guard can limit, or that of a loop's index, counters or iteration count.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jitgrad.ir.builder import cursor
from jitgrad.ir.interface import Guard
from jitgrad.ir.poly import AXES, INT, ONE, ZERO, Factor, Opaque, Poly
from jitgrad.ir.values import BOOL, Atom, Var, in_order, variable_of
from jitgrad.ops import arithmetic
from jitgrad.ops.indexing import INDEX, TABULATE
from jitgrad.tracing.extents import Extents

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
MAX_COUNT = 2**48  # More elements than memory holds, and more iterations than Python runs in a month.
GUARDED_LIMITS = (2**55, 2**40, 2**31, 2**26, 2**20, 2**15)  # A lower limit would often cause a new trace.
COUNTER_HEADROOM = 2**55  # The most that one loop may add to a counter.
MAX_DEFINITION_DEPTH = 32


class Bounds(NamedTuple):
    """The value lies between `-below` and `above`."""

    below: Poly
    above: Poly

    @staticmethod
    def between(low: int, high: int) -> Bounds:
        return Bounds(Poly.of(max(-low, 0)), Poly.of(max(high, 0)))

    @property
    def magnitude(self) -> Poly:
        return get_envelope(self)

    def negate(self) -> Bounds:
        return Bounds(self.above, self.below)

    def add(self, other: Bounds) -> Bounds:
        return Bounds(self.below + other.below, self.above + other.above)

    def multiply(self, other: Bounds) -> Bounds:
        below = get_envelope([self.below * other.above, self.above * other.below])
        return Bounds(below, get_envelope([self.below * other.below, self.above * other.above]))

    def unite(self, other: Bounds) -> Bounds:
        return Bounds(get_envelope([self.below, other.below]), get_envelope([self.above, other.above]))


ANY_INT64 = Bounds.between(INT64_MIN, INT64_MAX)


def get_envelope(bounds: Iterable[Poly]) -> Poly:
    """Return a bound that is at least as large as each of `bounds`."""
    terms: dict[tuple[Factor, ...], int] = {}
    for bound in bounds:
        for monomial, coefficient in bound.terms.items():
            terms[monomial] = max(terms.get(monomial, 0), coefficient)
    return Poly(terms)


class IntegerBounds:
    """The bounds of the integers of one trace, and the guards on which they depend."""

    def __init__(self, extents: Extents) -> None:
        self.extents = extents
        self.defined: dict[Var, Bounds] = {}  # For the results of branches and loops.
        self.limits: dict[Var, int] = {}  # Of the variables that occur in bounds.
        self.index_bounds: dict[Var, Poly] = {}
        self.guarded: set[Var] = set()
        self.iteration_counts: set[Var] = set()

    def create_guards(self) -> list[Guard]:
        guards = []
        for symbol in in_order(self.guarded):
            guards.append(Guard(self.limits[symbol] - Poly.of(symbol), ">="))
            if symbol not in self.extents.ranges:
                guards.append(Guard(Poly.of(symbol) + self.limits[symbol], ">="))
        return guards

    def record(self, atom: Atom, bounds: Bounds) -> None:
        """If `atom` is a variable, assume `bounds` for it in the rest of the current block."""
        if var := variable_of(atom):
            cursor.region.known[Bounds, var] = bounds

    def infer(self, atom: Atom, depth: int = 0) -> Bounds:
        """Return bounds on the elements of `atom`, as if its additions and multiplications did not wrap."""
        if not isinstance(atom, Poly):
            return self._infer_factor(atom, depth)
        total = Bounds(ZERO, ZERO)
        for monomial, coefficient in self.extents.canonical(atom).terms.items():
            factors = (self._infer_factor(factor, depth) for factor in monomial)
            total = total.add(functools.reduce(Bounds.multiply, factors, Bounds.between(coefficient, coefficient)))
        return total

    def _infer_factor(self, factor: Factor, depth: int) -> Bounds:
        if isinstance(factor, Opaque):
            return ANY_INT64 if factor.array else self._infer_opaque(factor, depth)
        if not isinstance(factor, Var):  # A position in an array.
            return Bounds.between(0, MAX_COUNT)
        if bounds := cursor.region.recall((Bounds, factor)) or self.defined.get(factor):
            return bounds
        if factor in self.extents.ranges:  # An extent, a count or a loop's index.
            if factor not in self.limits:
                self.limits[factor] = MAX_COUNT
                if (high := self.extents.ranges[factor][1]) is not None:
                    self.index_bounds[factor] = self.infer(high, depth).above
            return Bounds(ZERO, Poly.of(factor))
        if factor in self.extents.examples:
            self.limits.setdefault(factor, -INT64_MIN)
            return Bounds(Poly.of(factor), Poly.of(factor))
        bounds = self._infer_definition(factor, depth + 1) if depth < MAX_DEFINITION_DEPTH else ANY_INT64
        if self.evaluate(bounds.magnitude, GUARDED_LIMITS[-1]) > INT64_MAX:
            bounds = ANY_INT64
        self.record(factor, bounds)
        return bounds

    def _infer_opaque(self, factor: Opaque, depth: int) -> Bounds:
        a, b = (self._clip(self.infer(operand, depth)) for operand in factor.operands)
        if factor.kind == "min":
            return Bounds(a.unite(b).below, min(a.above, b.above, key=self._estimate))
        if factor.kind == "max":
            return Bounds(min(a.below, b.below, key=self._estimate), a.unite(b).above)
        if factor.kind == "mod":
            return b
        if factor.kind == "wrap":
            return a.add(b)
        divisor = max(factor.operands[1].constant or 1, 1)
        quotient = Bounds(*(Poly({m: -(-c // divisor) for m, c in side.terms.items()}) for side in a))
        return quotient if b.below == 0 else quotient.unite(quotient.negate())

    def _infer_definition(self, var: Var, depth: int) -> Bounds:
        if var.node is None:
            return ANY_INT64
        op, inputs = var.node.op, var.node.inputs
        if op is arithmetic.convert and (source := inputs[0].dtype).kind != "f":
            limits = (0, 1) if source == BOOL else (np.iinfo(source).min, np.iinfo(source).max)
            return Bounds.between(*limits)
        if op is TABULATE:
            highest = {axis: Var(INT) for axis in AXES[: len(var.shape)]}
            self.extents.ranges.update((v, (ZERO, n)) for v, n in zip(highest.values(), var.shape, strict=True))
            return self.infer(inputs[0].substitute(highest), depth)
        if op is INDEX:
            return self.infer(inputs[0], depth)
        if op is arithmetic.select:
            return self.infer(inputs[1], depth).unite(self.infer(inputs[2], depth))
        if op in (arithmetic.add, arithmetic.subtract, arithmetic.multiply):
            a, b = (self.infer(operand, depth) for operand in inputs)
            return a.multiply(b) if op is arithmetic.multiply else a.add(b if op is arithmetic.add else b.negate())
        return ANY_INT64

    def _clip(self, bounds: Bounds) -> Bounds:
        """Return bounds for a value that is known not to have wrapped."""
        return Bounds(*(min(pair, key=self._estimate) for pair in zip(bounds, ANY_INT64, strict=True)))

    def _estimate(self, bound: Poly) -> int:
        return self.evaluate(bound, GUARDED_LIMITS[-1])

    def evaluate(self, bound: Poly, symbol_limit: int = -INT64_MIN) -> int:
        """Return the largest value of `bound`, if no extent or integer argument exceeds `symbol_limit`."""

        def get_limit(var: Var) -> int:
            if var in self.index_bounds:
                return min(self.limits[var], self.evaluate(self.index_bounds[var], symbol_limit))
            return min(self.limits[var], symbol_limit) if var in self.extents.examples else self.limits[var]

        limits = {var: get_limit(var) for var in bound.leaves}
        return sum(c * math.prod(limits[var] for var in monomial) for monomial, c in bound.terms.items())

    def _find_symbols(self, bound: Poly) -> set[Var]:
        nested = (self._find_symbols(self.index_bounds[var]) for var in bound.leaves if var in self.index_bounds)
        return set(bound.leaves & self.extents.examples.keys()).union(*nested)

    def prove_at_most(self, bound: Poly, maximum: int) -> bool:
        """Return whether `bound <= maximum`, adding guards that hold in the traced call if that makes it so."""
        if self.evaluate(bound) <= maximum:
            return True
        limit = next((limit for limit in GUARDED_LIMITS if self.evaluate(bound, limit) <= maximum), None)
        symbols = self._find_symbols(bound)
        if limit is None or any(abs(self.extents.examples[symbol]) > limit for symbol in symbols):
            return False
        for symbol in symbols:
            if self.limits[symbol] > limit:
                self.limits[symbol] = limit
                self.guarded.add(symbol)
        return True

    def prove_within(self, bounds: Bounds, low: int, high: int) -> bool:
        return self.prove_at_most(bounds.above, high) and self.prove_at_most(bounds.below, -low)


class LoopCounters:
    """Finds the carried integers of a loop that grow too slowly to overflow.

    While the body is traced, `magnitude` stands for the largest of them. That hypothesis holds by induction if each
    starts well below its limit and an iteration only adds to it.
    """

    def __init__(self, bounds: IntegerBounds, depth: int) -> None:
        self.bounds, self.position = bounds, Var(INT)  # The tracer sets the index for each pass over the body.
        self.magnitude, self.iteration_count = Var(INT), Var(INT)  # The count includes the nested loops.
        bounds.limits[self.magnitude] = COUNTER_HEADROOM * (4 + 2 * depth)
        bounds.limits[self.iteration_count] = MAX_COUNT
        bounds.iteration_counts.add(self.iteration_count)

    def compute_total_bound(self, initial: Poly, following: Poly) -> tuple[Poly, Poly] | None:
        """Return bounds on the start and the total growth of a carry, or None unless it is a counter.

        `initial` and `following` bound its magnitude before the loop and after an iteration.
        """
        coefficient = following.slope(self.magnitude)
        if coefficient == 0:
            start, growth = get_envelope([initial, following]), ZERO
        elif coefficient == 1:
            steps = (following - Poly.of(self.magnitude)).terms.items()
            start, growth = initial, sum((self._sum_over_iterations(*term) for term in steps), ZERO)
        else:
            return None
        start_limit = self.bounds.limits[self.magnitude] - COUNTER_HEADROOM
        is_counter = self.bounds.prove_at_most(start, start_limit)
        return (start, growth) if is_counter and self.bounds.prove_at_most(growth, COUNTER_HEADROOM) else None

    def _sum_over_iterations(self, monomial: Sequence[Factor], coefficient: int) -> Poly:
        is_count = len(monomial) == 1 and monomial[0] in self.bounds.iteration_counts
        if not monomial or (is_count and monomial[0].key > self.magnitude.key):  # A later variable is a nested loop's.
            return coefficient * Poly.of(self.iteration_count)
        return Poly({tuple(monomial): coefficient}) * (self.bounds.infer(Poly.of(self.position)).above + ONE)
