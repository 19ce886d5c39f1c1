"""Tell the back end which innermost loops are safe to vectorise, which spares it run-time overlap tests."""

from dataclasses import replace
from itertools import product

from jitgrad.ir.control import FOR, Loop, is_loop
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.rewrite import map_blocks
from jitgrad.ir.values import Var
from jitgrad.ops.buffers import ALLOCATE, LOAD, is_on_stack
from jitgrad.ops.lanes import LaneAccess
from jitgrad.ops.routines import Routine
from jitgrad.optimize.accesses import Access, accesses, can_fail, defined_in, owned_axes

MAX_PARTS = 8


def add_hints(program: Program) -> Program:
    """A "simd" loop passes nothing between iterations through memory, except through small local arrays."""
    small: set[Var] = set()
    from_data: set[Var] = set()
    for node in walk(program.body.nodes):
        small.update(node.outputs if node.op is ALLOCATE and is_on_stack(node) else ())
        if node.op is LOAD or (not node.blocks and not from_data.isdisjoint(node.free)):
            from_data.update(node.outputs)

    def hinted(block: Block) -> Block:
        nodes = []
        for node in (map_blocks(node, hinted) for node in block.nodes):
            hint = _hint(node, small, from_data) if node.op is FOR and "schedule" not in node.attrs else ""
            nodes.append(replace(node, attrs=node.attrs | {"schedule": hint}) if hint else node)
        return replace(block, nodes=tuple(nodes))

    return replace(program, body=hinted(program.body))


def _hint(node: Node, small: set[Var], from_data: set[Var]) -> str:
    loop, varying = Loop.of(node), defined_in(node)
    if any(
        is_loop(n) or isinstance(n.op, Routine | LaneAccess) or (n.op is ALLOCATE and n.outputs[0] not in small)
        for n in walk(loop.nodes)
    ):
        return ""
    groups = [set(uses) for buffer, uses in accesses(node).items() if buffer not in small]
    read_from = {leaf for uses in groups for use in uses for c in use.coordinates or () for leaf in c.leaves}
    if read_from & (varying - {loop.index}) and not from_data.isdisjoint(loop.head.leaves):
        return "scalar"  # Gathers do not pay in short ragged loops.
    pairs = ((a, b) for uses in groups for a, b in product(uses, uses) if a.writes)
    is_safe = all(_never_meet(a, b, loop, varying) for a, b in pairs)
    return "simd" if is_safe and not can_fail(node) and not any(carry.is_buffer for carry in loop.carries) else ""


def _never_meet(a: Access, b: Access, loop: Loop, varying: set[Var]) -> bool:
    """Whether two accesses in different iterations always touch different elements."""
    if a.coordinates is None or b.coordinates is None:
        return False
    for x, y in zip(a.coordinates, b.coordinates, strict=True):
        moving = varying & (x.leaves | y.leaves)
        if not moving and (x - y).constant:
            return True
        # The same place in step, or different parts of one row, as np.split makes.
        if moving == {loop.index} and x.slope(loop.index) == 1:
            if any(x - y == loop.head * k for k in range(-MAX_PARTS, MAX_PARTS + 1)):
                return True
    return bool(owned_axes([a, b], [loop.index], varying))
