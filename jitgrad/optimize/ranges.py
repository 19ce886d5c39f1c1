"""Split an innermost loop's range, so that its main part has no wraparound and no bounds checks."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from jitgrad.ir.builder import append
from jitgrad.ir.control import Loop, branch, is_loop, repeat
from jitgrad.ir.nodes import Node, Program, walk
from jitgrad.ir.poly import ZERO, Factor, Opaque, Poly, larger, smaller
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import TRUE, Atom, Var
from jitgrad.ops.arithmetic import in_range, less_equal, named, opaque
from jitgrad.ops.buffers import LOAD
from jitgrad.ops.products import row_products
from jitgrad.optimize.accesses import defined_in

MAX_SPLIT_NODES = 300
Claim = tuple[Poly, Poly]  # 0 <= position < extent


def split_ranges(program: Program) -> Program:
    return _Splitter().program(program)


class _Splitter(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        new = self.copy_loop(loop)
        node, inner = new.node(), list(walk(new.nodes))
        if new.again is not None or any(map(is_loop, inner)) or len(inner) > MAX_SPLIT_NODES:
            return append(node)
        if row_products(node):  # A part that has one row is no loop, and its product would join the loop outside.
            return append(node)
        varying = defined_in(node) - {new.index}
        claims = [c for c in dict.fromkeys(_claims(inner)) if _steps_by_one(c, new.index, varying)]
        if not claims:
            return append(node)
        bounds = [_valid_range(claim, new.index) for claim in claims]

        def run(
            start: Poly, stop: Poly, assumed: list[Claim], carries: Sequence[Atom], negative: Sequence[Claim] = ()
        ) -> Sequence[Atom]:
            def body(i: Poly, *state: Atom) -> Sequence[Atom]:
                return _Assuming(assumed, negative).inline(node.blocks[0], [start + i, *state])

            schedule = "" if assumed or negative else "scalar"
            return repeat(stop - start, body, carries, schedule) if stop != start else carries

        if any(_is_data(low) for low, _ in bounds):
            # An offset read from data is seldom out of range at all, and such loops tend to be short.
            fits = reduce(operator.and_, (less_equal(low, 0) & less_equal(new.head, high) for low, high in bounds))
            return branch(fits, *(partial(run, ZERO, new.head, assumed, new.inits) for assumed in (claims, [])))
        first = named(smaller(reduce(larger, (low for low, _ in bounds), ZERO), new.head))
        last = named(larger(reduce(smaller, (high for _, high in bounds), new.head), first))
        # With an offset that is not a constant, as in a rotation, the part that wraps round may be long.
        is_rotation = len(claims) == 1 and claims[0][0].slope(new.index) == 1 and bounds[0][0].constant is None
        wrapped = run(ZERO, first, [], new.inits, claims if is_rotation else ())
        return run(last, new.head, [], run(first, last, claims, wrapped))


def _valid_range(claim: Claim, index: Var) -> tuple[Poly, Poly]:
    position, extent = claim
    start = position.substitute({index: ZERO})
    return (-start, extent - start) if position.slope(index) == 1 else (start - extent + 1, start + 1)


def _is_data(p: Poly) -> bool:
    definitions = [leaf.node for leaf in p.leaves if leaf.node]
    return any(node.op is LOAD or (node.op is opaque and _is_data(node.inputs[0])) for node in definitions)


def _claims(nodes: Sequence[Node]) -> Iterator[Claim]:
    for node in nodes:
        if node.op is in_range:
            yield node.inputs[0], node.inputs[1]
        for atom in node.inputs:
            for factor in sorted(atom.factors if isinstance(atom, Poly) else (), key=lambda f: f.key):
                if isinstance(factor, Opaque) and factor.kind in ("wrap", "mod"):
                    yield factor.operands[0], factor.operands[1]


def _steps_by_one(claim: Claim, index: Var, varying: set[Var]) -> bool:
    position, extent = claim
    is_steady = varying.isdisjoint(position.leaves | extent.leaves) and index not in extent.leaves
    return is_steady and position.slope(index) in (1, -1) and extent.constant is None


class _Assuming(Rewriter):
    def __init__(self, claims: Sequence[Claim], negative: Sequence[Claim]) -> None:
        super().__init__()
        self.claims, self.negative = claims, negative

    def plain(self, factor: Factor) -> Poly:
        if isinstance(factor, Opaque) and factor.kind in ("wrap", "mod") and factor.operands in self.claims:
            return factor.operands[0]
        if isinstance(factor, Opaque) and factor.kind == "wrap" and factor.operands in self.negative:
            return factor.operands[0] + factor.operands[1]
        return Poly.of(factor)

    def __call__(self, atom: Atom) -> Atom:
        return super().__call__(atom.map_factors(self.plain) if isinstance(atom, Poly) else atom)

    def node(self, node: Node) -> Sequence[Atom]:
        if node.op is in_range and (node.inputs[0].map_factors(self.plain), node.inputs[1]) in self.claims:
            return [TRUE]
        return super().node(node)
