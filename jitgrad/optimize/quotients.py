"""Get rid of the integer divisions that reshaping leaves in coordinates."""

from collections.abc import Iterable, Sequence
from math import gcd
from typing import Any

from jitgrad.ir import cost
from jitgrad.ir.bounds import Prover, Range
from jitgrad.ir.builder import append
from jitgrad.ir.control import FOR, Loop, contains_loop, repeat
from jitgrad.ir.nodes import Node, Program, walk
from jitgrad.ir.poly import CONSTRUCTORS, ONE, ZERO, Factor, Opaque, Poly, larger, smaller
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, use
from jitgrad.ops.arithmetic import equal, named, select
from jitgrad.optimize.accesses import defined_in

SHORT_RUN = 3


def _quotients(nodes: Iterable[Node]) -> list[Opaque]:
    factors = {f for node in nodes for atom in node.inputs if isinstance(atom, Poly) for f in atom.factors}
    return sorted((f for f in factors if isinstance(f, Opaque) and f.kind == "floordiv"), key=lambda f: f.key)


def _divided(p: Poly, factor: Factor | int) -> tuple[Poly, Poly]:
    """The terms that have the factor, without it; and the other terms."""
    whole: dict[Any, int] = {}
    for monomial, c in p.terms.items():
        if isinstance(factor, int):
            whole |= {monomial: c // factor} if c % factor == 0 else {}
        elif factor in monomial:
            k = monomial.index(factor)
            whole[monomial[:k] + monomial[k + 1 :]] = c
    return Poly(whole), p - Poly(whole) * Poly.of(factor)


class _Ranged(Rewriter):
    """Knows the ranges of extents and of the indices of the loops that it is in."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.ranges: dict[Any, Range] = {}
        self.known: dict[Var, Poly | None] = dict.fromkeys(program.body.params[: program.extent_count])
        self.known |= {n.blocks[0].params[0]: n.inputs[0] - 1 for n in walk(program.body.nodes) if n.op is FOR}

    def fresh(self, var: Var) -> Var:
        new = super().fresh(var)
        if var in self.known:
            self.ranges[new] = ZERO, self.known[var] and self(self.known[var])
        return new

    def holds(self, *claims: Poly) -> bool:
        return all(Prover(self.ranges).nonnegative(claim) is not None for claim in claims)


class _Canceller(_Ranged):
    def __call__(self, atom: Atom) -> Atom:
        return self.cancelled(super().__call__(atom)) if isinstance(atom, Poly) else super().__call__(atom)

    def cancelled(self, p: Poly) -> Poly:
        return p.map_factors(self.simpler) if any(isinstance(f, Opaque) for f in p.factors) else p

    def simpler(self, factor: Factor) -> Poly:
        # Extents must go on looking the same in every type.
        if not isinstance(factor, Opaque) or not any(self.ranges.get(x, (0, 0))[1] for x in Poly.of(factor).leaves):
            return Poly.of(factor)
        a, b = map(self.cancelled, factor.operands)
        parts: list[Factor | int] = [*sorted(b.factors, key=lambda f: f.key), gcd(*b.terms.values())]
        for part in parts:
            if factor.kind == "floordiv" and part not in (0, 1):
                (whole, rest), (divisor, left) = _divided(a, part), _divided(b, part)
                if left == 0 and self.holds(rest, Poly.of(part) - 1 - rest, divisor):
                    return self.cancelled(whole // divisor)
        return CONSTRUCTORS[factor.kind](a, b)


def cancel_quotients(program: Program) -> Program:
    """(n * i + j) // n is i, where j is an index below n."""
    return _Canceller(program).program(program) if _quotients(walk(program.body.nodes)) else program


class _Nester(_Ranged):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        new = self.copy_loop(loop)
        node = new.node()
        if new.again is None and not contains_loop(new.nodes):
            for quotient in _quotients(walk(new.nodes)):
                dividend, divisor = quotient.operands
                is_steady = dividend == use(new.index) and defined_in(node).isdisjoint(divisor.leaves)
                if is_steady and not cost.is_small((divisor,), SHORT_RUN) and self.holds(divisor):
                    return _in_runs(node, quotient)
        return append(node)


class _Replacing(Rewriter):
    def __init__(self, factor: Factor, value: Poly) -> None:
        super().__init__()
        self.factor, self.value = factor, value

    def __call__(self, atom: Atom) -> Atom:
        if isinstance(atom, Poly):
            atom = atom.map_factors(lambda factor: self.value if factor == self.factor else Poly.of(factor))
        return super().__call__(atom)


def _in_runs(node: Node, quotient: Opaque) -> Sequence[Atom]:
    loop, divisor = Loop.of(node), quotient.operands[1]
    length = named(select(equal(divisor, 0), larger(loop.head, ONE), divisor))

    def run(number: Poly, *carries: Atom) -> Sequence[Atom]:
        copy, start = _Replacing(quotient, number), number * divisor
        count = named(smaller(length, loop.head - start))
        return repeat(count, lambda i, *state: copy.inline(node.blocks[0], [start + i, *state]), carries)

    return repeat((loop.head + length - 1) // length, run, loop.inits)


def nest_quotients(program: Program) -> Program:
    """Turn an innermost loop that divides its index into a nest, in whose inner loop the quotient stays the same."""
    return _Nester(program).program(program) if _quotients(walk(program.body.nodes)) else program
