"""Take costly work off a loop's serial path, so that it vectorises.

The loop is cut into tiles, and its body into stages that alternate between what can be vectorised
and what cannot: a recurrence, or inner loops. Values pass between the stages in small buffers.
"""

from collections.abc import Sequence

from jitgrad.ir import cost
from jitgrad.ir.builder import append
from jitgrad.ir.control import Loop
from jitgrad.ir.nodes import Node, Program
from jitgrad.ir.poly import Poly
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom
from jitgrad.ops.buffers import ALLOCATE, LOAD, STORE
from jitgrad.ops.elementwise import Elementwise
from jitgrad.optimize.accesses import can_be_tiled, can_fail, defined_in
from jitgrad.optimize.outer_loops import SCHEDULES
from jitgrad.optimize.recurrences import carried_buffers, recurrence_of
from jitgrad.optimize.tiles import emit_tiled

RECURRENCE_TILE = 64
ROW_TILE = 16  # The rows that one stage has read should still be in the L1 cache for the next.
LEAST_GAIN = 12  # Cost of the slow operations that would be vectorised.
PASSING_COST = 3  # Of handing one value to a later stage.
MAX_ROW = 8 * cost.NOMINAL_EXTENT
MAX_BODY = 400


def split_stages(program: Program) -> Program:
    return _Fission().program(program)


class _Fission(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        if loop.schedule in SCHEDULES:
            return Rewriter(self.values).loop(loop)
        new = self.copy_loop(loop)
        node = new.node()
        is_plain = new.again is None and not new.schedule and not any(carry.is_buffer for carry in new.carries)
        is_long = new.again is None and (new.head.constant is None or new.head.constant >= ROW_TILE)
        found = _stages(node) if is_plain and is_long and len(new.nodes) <= MAX_BODY and not can_fail(node) else None
        if found is None:
            return append(node)
        stages, carrying = found
        has_rows = any(n.blocks for n in new.nodes) and cost.work(new.nodes).factors
        return emit_tiled(new, stages, Poly.of(ROW_TILE if has_rows else RECURRENCE_TILE), carrying)


def _stages(node: Node) -> tuple[list[list[Node]], int] | None:
    """The stages, of which the odd ones are serial, and which has the recurrence. None if nothing would be gained."""
    loop, varying = Loop.of(node), defined_in(node)
    nodes = loop.nodes
    # Each buffer of the body's own gets a copy per iteration, so it must be a short one.
    if not can_be_tiled(node) or any(
        n.op is ALLOCATE and cost.nominal_size(n.outputs[0].shape) > MAX_ROW for n in nodes
    ):
        return None
    parents, late, recurrence = recurrence_of(node, carried_buffers(node))
    stage: dict[int, int] = {}

    def place(k: int, least: int) -> None:
        least = max([least, *(stage[parent] for parent in parents[k])])
        n = nodes[k]
        scatters = n.op is STORE and any(not (varying - {loop.index}).isdisjoint(c.leaves) for c in n.inputs[2:])
        is_serial = (
            bool(n.blocks) or scatters or (n.has_effect and n.op is not STORE) or not getattr(n.op, "vectorises", True)
        )
        fits = n.op is ALLOCATE or is_serial == (least % 2 == 1)
        stage[k] = least if fits else least + 1

    for k in range(len(nodes)):
        if k not in late:
            place(k, 0)
    middle = max(stage.values(), default=0) | 1
    stage.update(dict.fromkeys(recurrence, middle))
    for k in sorted(late - recurrence):
        place(k, middle)
    if not loop.carries and not any(number % 2 for number in stage.values()):
        return None
    slow = [n for k, n in enumerate(nodes) if stage[k] % 2 == 0 and isinstance(n.op, Elementwise)]
    if sum(n.op.work(n).offset for n in slow if n.op.work(n).offset > 2) < LEAST_GAIN:
        return None
    made = {out: stage[k] for k, n in enumerate(nodes) for out in n.outputs if n.op is not LOAD}
    passed = {var for k, n in enumerate(nodes) for var in n.free if made.get(var, stage[k]) < stage[k]}
    if sum(n.op.work(n).offset for n in slow) < PASSING_COST * len(passed):
        return None
    last = max([middle, *stage.values()])
    return [[n for k, n in enumerate(nodes) if stage[k] == s] for s in range(last + 1)], middle
