"""Ask ahead for the rows of an array that a nest streams through once, as it does through a tape.

The processor's own prefetcher loses its stride at the end of each short row, and cannot follow a row for each lane.
"""

from dataclasses import replace
from functools import partial

from jitgrad.ir.control import is_loop
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.poly import AXES, ONE, ZERO, at, flat_position
from jitgrad.ir.rewrite import map_blocks
from jitgrad.ir.values import Atom, Var, use
from jitgrad.ops.buffers import PREFETCH
from jitgrad.ops.lanes import LaneAccess
from jitgrad.optimize.accesses import accesses, defined_in

ROWS_AHEAD, LANES_AHEAD, CACHE_LINE = 8192, 256, 64  # In bytes.


def add_prefetches(program: Program) -> Program:
    return replace(program, body=_prefetching(program.body, ()))


def _prefetching(block: Block, outer: tuple[Var, ...]) -> Block:
    """`outer` has the indices of the loops around the block."""
    nodes: list[Node] = []
    for node in block.nodes:
        if node.attrs.get("schedule") == "simd" and outer and node.inputs[0].constant is None:
            nodes += _requests(node, outer)
        if is_loop(node) and (requests := _lane_requests(node)):
            node = replace(node, blocks=(replace(node.blocks[0], nodes=(*requests, *node.blocks[0].nodes)),))
        is_counted = is_loop(node) and node.attrs.get("schedule") != "parallel"
        around = (*outer, node.blocks[0].params[0]) if is_counted else outer
        nodes.append(map_blocks(node, partial(_prefetching, outer=around)))
    return replace(block, nodes=tuple(nodes))


def _requests(loop: Node, outer: tuple[Var, ...]) -> list[Node]:
    index, found = loop.blocks[0].params[0], []
    for buffer, uses in accesses(loop).items():
        start = flat_position(uses[0].coordinates or (), buffer.shape)
        is_streamed = start.leaves.issuperset(outer) and defined_in(loop) & start.leaves == {index}
        if is_streamed and start.slope(index) == 1 and len(buffer.shape) > 1 and buffer.shape[0].constant in (None, 0):
            ahead = start.substitute({index: ZERO}) + ROWS_AHEAD // buffer.dtype.itemsize
            found.append(Node(PREFETCH, (buffer, ahead, loop.inputs[0]), (), {}, (), loop.location))
    return found


def _lane_requests(loop: Node) -> list[Node]:
    """Each step asks for a few of the lanes in turn, so that every cache line is asked for once."""
    (body,) = loop.blocks
    inner = list(walk(body.nodes))
    if any(map(is_loop, inner)):
        return []
    index = body.params[0]
    wanted: dict[tuple[Atom, ...], Node] = {}
    for node in (node for node in inner if isinstance(node.op, LaneAccess)):
        buffer, (width,) = node.inputs[0], node.attrs["shape"]
        offset = flat_position(LaneAccess.coordinates(node), buffer.shape)
        step, stride = offset.slope(index), offset.slope(AXES[0])
        if step in (1, -1) and stride and stride.factors and defined_in(loop) & offset.leaves == {index}:
            each = -(-width.constant * buffer.dtype.itemsize // CACHE_LINE)
            ahead = offset - offset.offset + step * (LANES_AHEAD // buffer.dtype.itemsize)
            wanted |= {(buffer, at([ahead], [(each * use(index) + k) % width])[0], ONE): node for k in range(each)}
    return [Node(PREFETCH, request, (), {}, (), node.location) for request, node in wanted.items()]
