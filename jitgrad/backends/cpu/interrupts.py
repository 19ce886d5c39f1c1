"""Where a kernel counts its steps, so that it can look for Ctrl-C often enough and no more."""

from jitgrad.backends.cpu.layout import FUEL
from jitgrad.ir.control import FOR, Loop, is_loop
from jitgrad.ir.cost import NOMINAL_EXTENT, is_small
from jitgrad.ir.nodes import Node, defined_by, walk
from jitgrad.ir.poly import ZERO, Poly
from jitgrad.ir.values import Var, variable_of
from jitgrad.ops.buffers import CHUNK_COUNT, LOAD, STORE
from jitgrad.ops.lanes import STORE_LANES, LaneAccess
from jitgrad.ops.routines import Routine


def _is_call(node: Node) -> bool:
    return isinstance(node.op, Routine) or node.op.name in ("lapack", "fill_random")


def _steps_elsewhere(node: Node, local: set[Var]) -> Poly:
    """For a library call or a threaded loop, which keeps no count of ours."""
    if node.attrs.get("schedule") != "parallel":
        return Poly.of(FUEL // 4) if _is_call(node) else ZERO
    counting = defined_by(variable_of(node.inputs[0]), CHUNK_COUNT)
    most = counting and counting.inputs[0]  # How many chunks the work is worth.
    return FUEL // 64 + FUEL * most if most and local.isdisjoint(most.leaves) else Poly.of(FUEL + 1)


def _is_long(node: Node) -> bool:
    return is_loop(node) and not (node.op is FOR and is_small(node.inputs[:1]))


def _overwrites(node: Node) -> bool:
    """Or adds to an array. Only a loop that just sums into scalars is worth keeping free of counts."""
    return node.op is STORE_LANES or (node.op is STORE and (len(node.inputs) > 2 or "combine" not in node.attrs))


def _walks_through_memory(loop: Loop) -> bool:
    places = (
        x for n in walk(loop.nodes) if n.op in (LOAD, STORE) or isinstance(n.op, LaneAccess) for x in n.inputs[1:]
    )
    return any(isinstance(x, Poly) and x.slope(loop.index) not in (None, 0) for x in places)


def steps_in_iteration(loop: Loop) -> Poly:
    """Zero for an innermost loop that counting would keep from vectorising. The loop round it counts for it."""
    if loop.schedule == "parallel":
        return ZERO
    inner = list(walk(loop.nodes))
    local = {*loop.node().blocks[0].defined, *(var for n in inner for block in n.blocks for var in block.defined)}
    elsewhere = sum(dict.fromkeys(_steps_elsewhere(node, local) for node in inner), ZERO)
    if not (long := list(filter(_is_long, inner))):
        has_state = loop.carries or any(_overwrites(node) and node.inputs[0] not in local for node in inner)
        is_recurrence = has_state and _is_long(loop.node()) and not _walks_through_memory(loop)
        return elsewhere + int(bool(loop.trips or is_recurrence))
    counts = [node.inputs[0] for node in long if node.op is FOR and local.isdisjoint(node.inputs[0].leaves)]
    return sum(dict.fromkeys(counts), elsewhere + (NOMINAL_EXTENT if len(counts) < len(long) else 1))
