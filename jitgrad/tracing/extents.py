"""Reason about symbolic extents and integers while tracing.

A question about the arguments' extents alone is answered from the example call, and the answer
becomes a guard. A question that involves data becomes a run-time check.
"""

from typing import Any

from jitgrad.ir.bounds import Prover, Range
from jitgrad.ir.interface import Guard
from jitgrad.ir.poly import INT, ZERO, Poly, larger, smaller
from jitgrad.ir.values import Var, in_order


class Extents:
    def __init__(self) -> None:
        self.examples: dict[Var, int] = {}
        self.ranges: dict[Any, Range] = {}
        self.equal_to: dict[Var, Poly] = {}
        self.guards: dict[Guard, None] = {}

    def symbol(self, name: str, example: int, least: int | None = None) -> Var:
        var = Var(INT, name=name)
        self.examples[var] = example
        if least is not None:
            self.guards[Guard(Poly.of(var) - least, ">=")] = None
            self.ranges[var] = (Poly.of(least), None)
        return var

    def canonical(self, p: Poly) -> Poly:
        return p.substitute(self.equal_to)

    def example(self, p: Poly) -> int | None:
        """The value in the example call, if that is settled by extents alone."""
        p = self.canonical(p)
        return int(p.evaluate(self.examples)) if p.leaves <= self.examples.keys() else None

    def nonnegative(self, p: Poly) -> bool:
        """Whether `p >= 0` follows from what is known, helped by new guards if need be."""

        def holds_in_example(claim: Poly) -> bool:
            return (value := self.example(claim)) is not None and value >= 0

        p = self.canonical(p)
        if Prover(self.ranges).nonnegative(p) is not None:
            return True
        conditions = Prover(self.ranges, holds_in_example).nonnegative(p)
        self.guards.update((Guard(condition, ">="), None) for condition in conditions or ())
        return conditions is not None

    def is_negative(self, p: Poly) -> bool | None:
        return False if self.nonnegative(p) else True if self.nonnegative(-1 - p) else None

    def is_zero(self, p: Poly) -> bool | None:
        p = self.canonical(p)
        if p.constant is not None:
            return p == 0
        example = self.example(p)
        if example is None:
            proved = any(Prover(self.ranges).nonnegative(q - 1) is not None for q in (p, -p))
            return False if proved else None
        self.guards[Guard(p, "!=" if example else "==")] = None
        if not example:
            self._solve(p)
        return not example

    def _solve(self, zero: Poly) -> None:
        """Use an equation to get rid of one symbol, so that equal extents look equal."""
        for var in reversed(in_order(zero.leaves)):
            if (slope := zero.slope(var)) in (1, -1):
                solution = {var: Poly.of(var) - zero * slope}
                self.equal_to = {old: p.substitute(solution) for old, p in self.equal_to.items()} | solution
                return

    def specialise(self, p: Poly) -> int | None:
        example = self.example(p)
        if example is not None:
            self.is_zero(p - example)
        return example

    def larger(self, a: Poly, b: Poly = ZERO) -> Poly:
        return a if self.nonnegative(a - b) else b if self.nonnegative(b - a) else larger(a, b)

    def smaller(self, a: Poly, b: Poly) -> Poly:
        return a if self.nonnegative(b - a) else b if self.nonnegative(a - b) else smaller(a, b)
