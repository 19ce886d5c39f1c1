"""Small passes on loops and branches that clear the way for fusion and for LLVM's vectoriser."""

from collections.abc import Sequence
from dataclasses import replace

from jitgrad.ir.blocks import split
from jitgrad.ir.builder import append, region
from jitgrad.ir.control import FOR, Loop, is_loop
from jitgrad.ir.nodes import Block, Node, Program, defined_by, walk
from jitgrad.ir.poly import Poly
from jitgrad.ir.rewrite import Rewriter, map_blocks
from jitgrad.ir.values import Atom, use
from jitgrad.ops.arithmetic import add, multiply, select, subtract
from jitgrad.ops.buffers import ALLOCATE, STORE, TAPE_BUDGET, is_on_stack, store
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.products import row_products
from jitgrad.optimize.accesses import accesses, can_fail, shared_accumulators

MAX_UNROLLED_TRIPS = 4
MAX_UNROLLED_NODES = 400
MAX_SPECULATED_COST = 16


class _Unroller(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        new = self.copy_loop(loop)
        count = new.head.constant if new.again is None else None
        if (
            count is None
            or new.schedule == "parallel"
            or count > MAX_UNROLLED_TRIPS
            or any(n.op is FOR for n in walk(new.nodes))
            or count * sum(node.size for node in new.nodes) > MAX_UNROLLED_NODES
        ):
            return append(new.node())
        body, carries = new.node().blocks[0], tuple(new.inits)
        for k in range(count):
            carries = Rewriter().inline(body, [Poly.of(k), *carries])
        return carries


def unroll(program: Program) -> Program:
    """Unroll tiny loops, so that small arrays turn into scalars and the loop around them vectorises."""
    return _Unroller().program(program)


class _Straightener(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        new = self.copy_loop(loop)
        node = new.node()
        slopes = [c.slope(new.index) for uses in accesses(node).values() for u in uses for c in u.coordinates or ()]
        direction = sum(slope.constant or 0 for slope in slopes if slope is not None)
        if direction >= 0 or shared_accumulators(node) is None or can_fail(node) or row_products(node):
            return append(node)
        flipped = Rewriter()
        index = flipped.fresh(new.index)
        with region() as inside:
            flipped.inline(node.blocks[0], [new.head - 1 - use(index)])
        return append(replace(new, index=index, nodes=inside.nodes).node())


def run_forwards(program: Program) -> Program:
    """Turn round the loops that walk memory backwards for no reason, as reversed independent loops do."""
    return _Straightener().program(program)


def _adds_to_scalar(node: Node) -> bool:
    return node.op is STORE and len(node.inputs) == 2 and node.attrs.get("combine") is add


def _choose(condition: Atom, a: Atom, b: Atom) -> Atom:
    """`x + t if c else x` selects the term instead of the sum, which keeps the selection off a recurrence."""
    for test, changed, kept in ((condition, a, b), (~condition, b, a)):
        for op, neutral in ((add, -0.0), (subtract, 0.0), (multiply, 1.0)):
            step = defined_by(changed, op)
            if step and step.inputs[0] == kept and kept.dtype.kind == "f":
                return op(kept, select(test, step.inputs[1], neutral))
    return select(condition, a, b)


class _Flattener(Rewriter):
    def join(self, condition: Atom, arms: Sequence[Block]) -> Sequence[Atom]:
        nodes = [node for arm in arms for node in arm.nodes]
        cost = sum(getattr(node.op, "cost", 1) for node in nodes)
        is_safe = all(isinstance(node.op, Elementwise) or _adds_to_scalar(node) for node in nodes)
        if cost > MAX_SPECULATED_COST or not is_safe or any(result.shape for result in arms[0].results):
            return super().join(condition, arms)
        for taken, arm in zip((condition, ~condition), arms, strict=True):
            for node in arm.nodes:
                if node.op is STORE:
                    store(node.inputs[0], (), select(taken, node.inputs[1], 0), add)
                else:
                    append(node)
        return [_choose(condition, a, b) for a, b in zip(arms[0].results, arms[1].results, strict=True)]


def flatten_branches(program: Program) -> Program:
    """Compute both arms of a cheap branch and select, since branches on data are seldom predictable."""
    return _Flattener().program(program)


def hoist_allocations(program: Program) -> Program:
    """Allocate as far out as the size is known. Each thread keeps its own buffers."""

    def hoisted(block: Block) -> Block:
        nodes: list[Node] = []
        for node in (map_blocks(node, hoisted) for node in block.nodes):
            if is_loop(node) and node.attrs.get("schedule") != "parallel":
                (body,) = node.blocks
                moved = [
                    n for n in body.nodes if n.op is ALLOCATE and n.free.isdisjoint(body.defined) and not is_on_stack(n)
                ]
                nodes += moved
                node = replace(node, blocks=(replace(body, nodes=tuple(n for n in body.nodes if n not in moved)),))
            nodes.append(node)
        return replace(block, nodes=tuple(nodes))

    body = hoisted(program.body)
    if program.write_backs or any(node.is_ordered for node in body.nodes):
        # If memory is short, the call can be tried again as long as it has had no effect.
        early, _ = split(body.nodes, (out for n in body.nodes if _must_stay(n) for out in n.outputs))
        first = dict.fromkeys(node for node in early if not _must_stay(node))
        body = replace(body, nodes=(*first, *(node for node in body.nodes if node not in first)))
    return replace(program, body=body)


def _must_stay(node: Node) -> bool:
    return node.op not in (ALLOCATE, TAPE_BUDGET) and not isinstance(node.op, Elementwise)
