"""Let buffers whose live ranges do not overlap use the same memory.

`merge_buffers` replaces a buffer by an earlier one of the same type, which also holds for allocations that are later
hoisted out of a loop. `assign_storage` then gives the remaining buffers, of any dtype and size, shared storage.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad.ir import cost
from jitgrad.ir.dataflow import region_flows
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.poly import Poly, size_of
from jitgrad.ir.rewrite import Rewriter, map_blocks
from jitgrad.ir.values import Var, variables_in
from jitgrad.ops.buffers import ALLOCATE, TAPE, is_on_stack

MAX_SIZE_RATIO = 4  # Between the estimated sizes of buffers that share storage.


@dataclass(frozen=True)
class _LiveRange:
    """The indices of the first and last nodes of a block that use the buffer that `allocation` defines."""

    allocation: Node
    first: int
    last: int

    @property
    def buffer(self) -> Var:
        return self.allocation.outputs[0]


def _find_live_ranges(block: Block) -> list[_LiveRange]:
    """Return the live ranges of the heap buffers that `block` allocates and does not return, by first use."""
    # A loop or branch may return a buffer that it was passed, so a use of its output is a use of that buffer.
    origins: dict[Var, set[Var]] = {}
    first_use: dict[Var, int] = {}
    last_use: dict[Var, int] = {}
    for index, node in enumerate(block.nodes):
        for buffer in {origin for var in node.free for origin in origins.get(var, ())}:
            first_use.setdefault(buffer, index)
            last_use[buffer] = index
        if node.op is ALLOCATE and not is_on_stack(node):
            origins[node.outputs[0]] = {node.outputs[0]}
        elif outputs := [output for output in node.outputs if output.is_buffer]:
            passed = {origin for var in _find_forwarded_variables(node) for origin in origins.get(var, ())}
            origins.update(dict.fromkeys(outputs, passed))
    returned = {origin for var in variables_in(block.results) for origin in origins.get(var, ())}
    allocations = [
        node for node in block.nodes if node.op is ALLOCATE and node.outputs[0] in first_use.keys() - returned
    ]
    ranges = (_LiveRange(node, first_use[node.outputs[0]], last_use[node.outputs[0]]) for node in allocations)
    return sorted(ranges, key=lambda live: live.first)


def _find_forwarded_variables(node: Node) -> set[Var]:
    """Return the variables that become a carry or an output of `node` or of a region within it."""
    flows = (flow for inner in walk([node]) if inner.blocks for flow in region_flows(inner))
    return variables_in(source for _, sources in flows for source in sources)


class _Merger(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.replacements: dict[Node, Var] = {}
        for block in (program.body, *(block for node in walk(program.body.nodes) for block in node.blocks)):
            self.plan_block(block)

    def plan_block(self, block: Block) -> None:
        order = {node: index for index, node in enumerate(block.nodes)}
        groups_by_type: dict[Any, list[list[_LiveRange]]] = defaultdict(list)
        for live in _find_live_ranges(block):
            if not live.allocation.attrs.get("growable"):
                # `explain` reports tapes separately.
                groups = groups_by_type[live.buffer.name.endswith(TAPE), frozenset(live.allocation.attrs.items())]
                # The most recently used buffer is the most likely to be in the cache.
                if free := [group for group in groups if group[-1].last < live.first]:
                    max(free, key=lambda group: group[-1].last).append(live)
                else:
                    groups.append([live])
        for group in itertools.chain.from_iterable(groups_by_type.values()):
            kept, *others = sorted(group, key=lambda live: order[live.allocation])
            self.replacements.update((live.allocation, kept.buffer) for live in others)

    def node(self, node: Node) -> Sequence[Var]:
        return [self(self.replacements[node])] if node in self.replacements else super().node(node)


def merge_buffers(program: Program) -> Program:
    """Within each block, replace a buffer by a dead one of the same dtype and shape."""
    merger = _Merger(program)
    return merger.program(program) if merger.replacements else program


def _estimate_size_mismatch(a: Var, b: Var) -> float:
    """Return the log of the ratio of the estimated sizes of two buffers, or -1 if the sizes are equal."""
    if _get_byte_count(a) == _get_byte_count(b):
        return -1
    first, second = (max(cost.nominal_size(x.shape), 1) * x.dtype.itemsize for x in (a, b))
    return abs(math.log(first / second))


def _get_byte_count(buffer: Var) -> Poly:
    return size_of(buffer.shape) * buffer.dtype.itemsize


def _plan_storage(block: Block, free: list[list[Node]], groups: list[list[Node]]) -> None:
    """Add each allocation in `block` to one of `groups`. `free` lists the groups that have no live buffer."""
    starting, ending = defaultdict(list), defaultdict(list)
    for live in _find_live_ranges(block):
        starting[live.first].append(live)
    for index, node in enumerate(block.nodes):
        for live in starting[index]:
            mismatches = [_estimate_size_mismatch(group[0].outputs[0], live.buffer) for group in free]
            if min(mismatches, default=math.inf) <= math.log(MAX_SIZE_RATIO):
                group = free.pop(mismatches.index(min(mismatches)))
            else:
                groups.append(group := [])
            group.append(live.allocation)
            ending[live.last].append(group)
        for inner in node.blocks:  # Each chunk of a parallel loop has a workspace of its own.
            _plan_storage(inner, [] if node.attrs.get("schedule") == "parallel" else free, groups)
        free[:0] = ending[index]


def assign_storage(program: Program) -> Program:
    """Give allocations that can share memory one `storage` number, and move each to its buffer's first use.

    An allocation invalidates the other buffers of its storage, so no later pass may move or remove one. Allocations
    that precede all effects leave a copy behind, which reserves the memory while the call can still be retried.
    """
    has_effects = bool(program.write_backs) or any(node.is_ordered for node in program.body.nodes)
    groups: list[list[Node]] = []
    _plan_storage(program.body, [], groups)
    shared = {
        node: replace(node, attrs=node.attrs | {"storage": number})
        for number, group in enumerate(groups, 1)
        for node in group
        if len(group) > 1
    }

    def assign_block(block: Block, reserves: bool = False) -> Block:
        before: dict[int, list[Node]] = {}
        for live in _find_live_ranges(block):
            if live.allocation in shared:
                before.setdefault(live.first, []).append(shared[live.allocation])
        nodes: list[Node] = []
        for index, node in enumerate(block.nodes):
            reserves = reserves and not (node.blocks or node.has_effect or index in before)
            nodes += before.get(index, ())
            if node not in shared:
                nodes.append(map_blocks(node, assign_block))
            elif reserves:
                (buffer,) = node.outputs
                nodes.append(replace(shared[node], outputs=(Var(buffer.dtype, buffer.shape, "reserved", True),)))
        return replace(block, nodes=tuple(nodes))

    return replace(program, body=assign_block(program.body, has_effects)) if shared else program
