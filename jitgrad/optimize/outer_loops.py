"""Choose the loops whose iterations run in the lanes of a vector.

LLVM vectorises simple innermost loops. The rest, such as a loop over paths that each have a recurrence,
are vectorised on trial, and kept that way if that looks much faster.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from jitgrad.ir import cost
from jitgrad.ir.builder import append, region
from jitgrad.ir.control import CHECK, FOR, Loop, contains_loop, is_loop
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.poly import AXES, ZERO, Opaque, flat_position
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import BOOL, TRUE, Atom, Var
from jitgrad.ops.buffers import ALLOCATE, GROW, LOAD, STORE, TAPE_BUDGET
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.indexing import INDEX
from jitgrad.ops.lanes import ADD_LANES, LOAD_LANES, LaneAccess
from jitgrad.optimize.accesses import (
    accesses,
    can_fail,
    defined_in,
    must_fail_in_turn,
    only_combine,
    owned_axes,
    shared_accumulators,
)
from jitgrad.optimize.sums import with_local_accumulators
from jitgrad.optimize.vectorize import Unsuitable, in_lanes
from jitgrad.processor import has_only_avx2

WIDTH = 8 if has_only_avx2() else 16  # Two registers of the widest kind, so that one's latency hides the other's.
SCHEDULES = ("lanes", "wavefront")
LEAST_TRIPS, SHORT_LOOP, SHORT_OUTER_LOOP = 5, 32, 16
LEAST_GAIN = 1.6
LEAST_SHARE = 0.05
MAX_NODES = 2500

# Times, in simple scalar operations.
REGISTER = 8  # Lanes that cost as much as one scalar.
GATHER, SCATTER, STRIDED = 6, 8, 1.5  # For each lane.
FOLD = 5
WAITING = 2.5  # How much slower a recurrence runs than independent work.
LOOP_START = 15
NEAR = 4  # LLVM reads elements this far apart as whole vectors.


def choose_lanes(program: Program) -> Program:
    if any(node.op is TAPE_BUDGET for node in walk(program.body.nodes)):
        return program  # Memory is short, and each lane would have a tape.
    least = LEAST_SHARE * _scalar_time(program.body.nodes)
    return replace(program, body=_chosen(program.body, least, bool(program.write_backs))[0])


def _chosen(block: Block, least: float, shows_writes: bool) -> tuple[Block, float]:
    """The block with its best loops marked, and the time that this saves."""
    nodes, saved = [], 0.0
    for node in block.nodes:
        runs = cost.nominal_trips(node) if is_loop(node) else 1
        inner = [_chosen(part, least / max(runs, 1), shows_writes) for part in node.blocks]
        best = replace(node, blocks=tuple(part for part, _ in inner)) if inner else node
        gain = runs * sum(gain for _, gain in inner)
        if (schedule := _schedule_for(node)) and _may_fail_out_of_turn(node, shows_writes):
            before = _scalar_time([node])
            is_worth_a_trial = before >= least or _is_short(node)
            after = _time_in_lanes(node, schedule) if is_worth_a_trial else math.inf
            if after * LEAST_GAIN < before - gain:
                best, gain = replace(node, attrs=node.attrs | {"schedule": schedule}), before - after
        nodes.append(best)
        saved += gain
    return replace(block, nodes=tuple(nodes)), saved


def _schedule_for(node: Node) -> str:
    if node.op is not FOR or "schedule" in node.attrs or cost.is_small(node.inputs[:1], LEAST_TRIPS - 1):
        return ""
    if (_is_simple(node) and not _is_short(node)) or node.size > MAX_NODES:
        return ""
    if shared_accumulators(node) is not None:
        return "lanes"
    return "wavefront" if _is_wavefront(node) else ""


def _may_fail_out_of_turn(node: Node, shows_writes: bool) -> bool:
    """A later lane may reach a check first. That may change which bad value is named, but not a user's own error."""
    if shows_writes and any(inner.op is CHECK for inner in walk([node])):
        return False
    return not must_fail_in_turn(node)


def _is_short(node: Node) -> bool:
    """Whether one vector of just the right length can do for the whole loop."""
    is_innermost = not contains_loop(node.blocks[0].nodes)
    return cost.is_small(node.inputs[:1], SHORT_LOOP if is_innermost else SHORT_OUTER_LOOP)


def width_of(node: Node) -> int:
    return max(node.inputs[0].constant, 1) if _is_short(node) else WIDTH


def _is_wavefront(node: Node) -> bool:
    """Whether it fills in a table, where each cell needs only cells that are neither below nor to the right of it."""
    outer, varying = Loop.of(node), defined_in(node)
    rows = [n for n in outer.nodes if not isinstance(n.op, Elementwise) and n.op is not LOAD]
    if outer.carries or node.is_ordered or len(rows) != 1 or rows[0].op is not FOR:
        return False
    inner = Loop.of(rows[0])
    if not varying.isdisjoint(inner.head.leaves):
        return False
    for buffer, uses in accesses(node).items():
        if not any(u.writes for u in uses) or only_combine(uses) or owned_axes(uses, [outer.index], varying):
            continue
        if len(buffer.shape) != 2 or accesses(rows[0]).get(buffer) != uses or not all(u.coordinates for u in uses):
            return False
        for a, b in product(uses, uses):
            delays = []
            for x, y, index in zip(a.coordinates or (), b.coordinates or (), (outer.index, inner.index), strict=True):
                slope, gap = x.slope(index), (x - y).constant
                if varying & x.leaves != {index} or slope not in (1, -1) or gap is None:
                    return False
                delays.append(gap if slope == 1 else -gap)
            if (a.writes or b.writes) and delays[0] > 0 and sum(delays) <= 0:
                return False
    return True


def _is_simple(node: Node) -> bool:
    """Whether LLVM will vectorise it."""
    inner = list(walk(node.blocks[0].nodes))
    if any(map(is_loop, inner)) or can_fail(node) or (shared := shared_accumulators(node)) is None:
        return False
    index, varying = node.blocks[0].params[0], defined_in(node)
    return all(c.leaves & varying <= {index} for uses in shared.values() for u in uses for c in u.coordinates or ())


def _scalar_time(nodes: Iterable[Node]) -> float:
    total = 0.0
    for node in nodes:
        inner = sum(_scalar_time(block.nodes) for block in node.blocks)
        if not is_loop(node):
            total += inner if node.blocks else cost.nominal_work([node])
        elif node.op is FOR and _is_simple(node) and not _is_short(node):
            trips = cost.nominal_trips(node)
            total += LOOP_START + inner * -(-trips // REGISTER) + trips * _time_scattered(node)
        else:
            waits = shared_accumulators(node) is None and not contains_loop(node.blocks[0].nodes)
            total += (inner + 1) * cost.nominal_trips(node) * (WAITING if waits else 1)
    return total


def _time_scattered(loop: Node) -> float:
    """For an iteration's accesses to elements that are far from those of the next."""
    index, varying, total = loop.blocks[0].params[0], defined_in(loop), 0.0
    for buffer, uses in accesses(loop).items():
        for use in uses:
            offset = flat_position(use.coordinates, buffer.shape) if use.coordinates else ZERO
            if offset.leaves & varying - {index} or offset.slope(index) not in range(-NEAR, NEAR + 1):
                total += SCATTER if use.writes else GATHER
    return total / 2


def _time_in_lanes(node: Node, schedule: str) -> float:
    try:
        with region(isolated=True) as trial:
            originals = _emit(node, schedule)
    except Unsuitable:
        return math.inf
    if _is_short(node):
        return _vector_time(trial.nodes, originals)
    return -(-cost.nominal_trips(node) // WIDTH) * _vector_time(trial.nodes[-1].blocks[0].nodes, originals)


def _vector_time(nodes: Iterable[Node], originals: dict[Var, Loop]) -> float:
    total = 0.0
    for node in nodes:
        if is_loop(node):
            original = originals.get(node.blocks[0].params[0])
            runs = cost.nominal_trips(original.node() if original else node)
            total += runs * (1 + _vector_time(node.blocks[0].nodes, originals))
        elif node.blocks:
            total += sum(_vector_time(block.nodes, originals) for block in node.blocks if not _only_fails(block))
        else:
            total += _operation_time(node)
    return total


def _operation_time(node: Node) -> float:
    shape = node.attrs.get("shape") or next((x.shape for x in (*node.outputs, *node.inputs) if x.shape), ())
    if node.op in (ALLOCATE, INDEX):
        return 0
    if not shape or node.op in (LOAD, STORE, GROW):
        return getattr(node.op, "cost", 1)
    width = shape[0].offset
    registers, divisions = -(-width // REGISTER), 8 * width * sum(map(_divides_lanes, node.inputs))
    if isinstance(node.op, LaneAccess):
        stride = flat_position(node.op.coordinates(node), node.inputs[0].shape).slope(AXES[0])
        if stride == 1 and node.op is not ADD_LANES:
            return registers
        is_regular = stride is not None and node.inputs[1] == TRUE
        return divisions + width * (STRIDED if is_regular else GATHER if node.op is LOAD_LANES else SCATTER)
    if isinstance(node.op, Elementwise):
        return divisions + node.op.cost * (registers if node.op.vectorises else width)
    return divisions + registers + FOLD * ("over" in node.attrs and node.inputs[0].dtype != BOOL)


def _only_fails(block: Block) -> bool:
    return bool(block.nodes) and block.nodes[-1].op is CHECK


def _divides_lanes(atom: Atom) -> bool:
    return any(
        isinstance(f, Opaque) and f.kind in ("floordiv", "mod") and any(AXES[0] in p.leaves for p in f.operands)
        for f in getattr(atom, "factors", ())
    )


def _emit(node: Node, schedule: str) -> dict[Var, Loop]:
    loop = Loop.of(node)
    return in_lanes(
        replace(loop, nodes=with_local_accumulators(loop.nodes)).node(), width_of(node), schedule == "wavefront"
    )


class _Vectorizer(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        node = self.copy_loop(loop).node()
        if loop.schedule not in SCHEDULES:
            return append(node)
        _emit(node, loop.schedule)
        return ()


def vectorize(program: Program) -> Program:
    is_wanted = any(node.attrs.get("schedule") in SCHEDULES for node in walk(program.body.nodes))
    return _Vectorizer().program(program) if is_wanted else program
