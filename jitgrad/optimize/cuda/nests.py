"""Nests of independent loops, which become grids of threads; and a pass that makes them perfect."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from jitgrad.ir import cost
from jitgrad.ir.builder import append
from jitgrad.ir.control import CHECK, FOR, Loop, is_loop, nest
from jitgrad.ir.dataflow import slice_of
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.poly import ONE, Poly, Shape, axes
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, in_order, use
from jitgrad.ops.buffers import ALLOCATE, GROW, LOAD, STORE, allocate, load, store
from jitgrad.optimize.accesses import Accesses, accesses, can_be_tiled, defined_in, shared_accumulators
from jitgrad.optimize.relocate import Relocator
from jitgrad.optimize.storage import Place

NARROW = 64  # One thread does this many iterations by itself.
REPEATED_COST = 8


def is_host_call(node: Node) -> bool:
    return node.op.has_effect and node.op not in (STORE, GROW, CHECK)


def is_independent(node: Node) -> bool:
    if (shared := shared_accumulators(node)) is None or any(map(is_host_call, walk([node]))):
        return False
    return all(b.dtype.itemsize >= 4 or b.dtype.kind == "b" for b in shared)  # Nothing else has atomic operations.


def _width(node: Node, varying: set[Var]) -> Poly:
    if node.op is not FOR or not varying.isdisjoint(node.inputs[0].leaves) or not is_independent(node):
        return ONE
    inner = [_width(child, varying | defined_in(node)) for child in node.blocks[0].nodes]
    return node.inputs[0] * max(inner, key=cost.nominal, default=ONE)


def is_wide(node: Node, within: Node | None = None) -> bool:
    """Whether it has work for many threads, and the same amount in each iteration of the loop that it is in."""
    return not cost.is_small((_width(node, defined_in(within) if within else set()),), NARROW)


@dataclass(frozen=True)
class Nest:
    """Independent loops, each the whole body of the last. `body` takes an index for each."""

    extents: Shape
    body: Block
    shared: Accesses  # What several iterations fold values into.

    @staticmethod
    def of(node: Node) -> Nest:
        loops = [node]
        while len(inner := loops[-1].blocks[0].nodes) == 1 and is_wide(inner[0], node):
            loops.append(inner[0])
        shared = {buffer: uses for loop in loops for buffer, uses in (shared_accumulators(loop) or {}).items()}
        body = Block(tuple(loop.blocks[0].params[0] for loop in loops), inner, ())
        return Nest(tuple(loop.inputs[0] for loop in loops), body, shared)


def _repeatable(loop: Node) -> set[Node]:
    """The cheap nodes that give the same value wherever in an iteration they stand."""
    changing = {b for b, uses in accesses(loop).items() if any(use.writes for use in uses)}
    found = set()
    for node in loop.blocks[0].nodes:
        is_cheap = node.op is LOAD or not (node.touches_memory or node.has_effect)
        if is_cheap and changing.isdisjoint(node.free) and cost.nominal_work([node]) <= REPEATED_COST:
            found.add(node)
        else:
            changing.update(node.outputs)
    return found


def _distribute(loop: Node) -> tuple[()]:
    """Each wide loop in the body gets a nest of its own, and so does each run of nodes between them."""
    (body,), count, repeated = loop.blocks, loop.inputs[0], _repeatable(loop)
    stages: list[list[Node]] = [[]]
    for node in (node for node in body.nodes if node not in repeated and node.op is not ALLOCATE):
        stages += [[node], []] if is_wide(node, loop) else []
        stages[-1] += [] if is_wide(node, loop) else [node]
    needs = [{var for node in stage for var in node.free} for stage in stages]
    allocations = {node.outputs[0]: node for node in body.nodes if node.op is ALLOCATE}
    made = {out: s for s, stage in enumerate(stages) for node in stage for out in node.outputs}
    crossing = in_order(var for var, s in made.items() if any(var in need for need in needs[s + 1 :]))
    in_wide = {var for stage, need in zip(stages, needs, strict=True) if stage and is_wide(stage[0]) for var in need}
    crossing += [b for b in allocations if b in in_wide or sum(b in need for need in needs) > 1]
    wider = {var: allocate((count, *var.shape), var.dtype, var.name) for var in crossing}

    def start(s: int, i: Poly) -> tuple[Relocator, set[Node]]:
        copy = Relocator({b: Place(wider[b], (i, *axes(len(b.shape)))) for b in allocations if b in wider})
        copy.bind(body.params, [i])
        copy.nodes(node for b, node in allocations.items() if b in needs[s] and b not in wider)
        for var in (var for var in crossing if var in needs[s] and made.get(var, s) < s):
            copy.bind([var], [load(wider[var], [i])])
        sources = slice_of((n for n in body.nodes if n in repeated), map(use, in_order(needs[s])))
        return copy, {n for n in repeated if not sources.defined.isdisjoint(n.outputs)}

    def run_between(s: int, position: Shape) -> None:
        copy, again = start(s, position[0])
        copy.nodes(node for node in body.nodes if node in again or node in stages[s])
        for var in (var for var in crossing if made.get(var) == s):
            store(wider[var], position, copy(use(var)))

    def run_within(s: int, inner: Nest, position: Shape) -> None:
        copy, again = start(s, position[0])
        copy.nodes(node for node in body.nodes if node in again)
        copy.inline(inner.body, position[1:])

    for s, stage in enumerate(stages):
        if stage and is_wide(stage[0], loop):
            inner = _steady_part(stage[0], loop)
            nest((count, *inner.extents), partial(run_within, s, inner))
        elif stage:
            nest((count,), partial(run_between, s))
    return ()


def _steady_part(node: Node, outer: Node) -> Nest:
    whole = Nest.of(node)
    is_steady = all(defined_in(outer).isdisjoint(extent.leaves) for extent in whole.extents)
    return whole if is_steady else Nest(node.inputs[:1], node.blocks[0], {})


def _is_recurrence(node: Node, within: Node) -> bool:
    return is_loop(node) and not is_wide(node, within) and not (node.op is FOR and cost.is_small(node.inputs[:1]))


class _Distributor(Rewriter):
    is_in_thread = False

    def loop(self, loop: Loop) -> Sequence[Atom]:
        old, outer = loop.node(), self.is_in_thread
        # A thread that has a long recurrence to run does the rest of its iteration too.
        self.is_in_thread |= is_independent(old) and any(_is_recurrence(child, old) for child in loop.nodes)
        node, is_left = self.copy_loop(loop).node(), self.is_in_thread
        self.is_in_thread, inner = outer, node.blocks[0].nodes
        if is_left or len(inner) < 2 or not is_independent(node) or not can_be_tiled(node):
            return append(node)
        return _distribute(node) if any(is_wide(child, node) for child in inner) else append(node)


def distribute(program: Program) -> Program:
    """Split a loop over rows that has wide loops in it, so that a thread can take an element instead of a row."""
    return _Distributor().program(program)
