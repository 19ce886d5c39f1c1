"""Merge loops that run over the same range, and shrink the buffers that then live for one iteration."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jitgrad.ir.builder import region
from jitgrad.ir.control import FOR, Loop
from jitgrad.ir.nodes import Block, Node, Program
from jitgrad.ir.rewrite import Rewriter, map_blocks
from jitgrad.ir.values import Var, use, variables_in
from jitgrad.ops.buffers import ALLOCATE, allocate
from jitgrad.ops.products import row_products
from jitgrad.ops.reductions import kept
from jitgrad.optimize.accesses import (
    Accesses,
    accesses,
    accesses_through,
    are_apart,
    can_be_tiled,
    can_fail,
    defined_in,
    dependencies,
    only_combine,
    owned_axes,
    shared_accumulators,
)
from jitgrad.optimize.relocate import Relocator, without_axes

MAX_FUSED_NODES = 1500


@dataclass(eq=False)
class _Group:
    """Nodes that will become one. `members` and `ancestors` are sets of positions, as bits."""

    nodes: dict[int, Node]
    members: int
    ancestors: int
    uses: Accesses
    varying: set[Var]
    parents: set[int]


def fuse(program: Program) -> Program:
    return replace(program, body=_fuse_block(program.body))


def _fuse_block(block: Block) -> Block:
    nodes: Sequence[Node] = block.nodes
    if sum(map(_is_fusable, nodes)) > 1:
        nodes = _schedule(_group(nodes))
    nodes = _contract(nodes, variables_in(block.results))
    return replace(block, nodes=tuple(map_blocks(node, _fuse_block) for node in nodes))


def _is_fusable(node: Node) -> bool:
    return node.op is FOR and len(node.inputs) == 1 and not can_fail(node)


def _group(nodes: Sequence[Node]) -> list[_Group]:
    groups: list[_Group] = []  # By position; merged groups appear several times.
    loops: list[_Group] = []
    aliases = {
        out: [atom for atom in node.inputs if getattr(atom, "is_buffer", False)]
        for node in nodes
        for out in node.outputs
        if out.is_buffer and node.blocks
    }
    for k, (node, before) in enumerate(zip(nodes, dependencies(nodes, aliases), strict=True)):
        ancestors = 0
        for parent in before:
            ancestors |= groups[parent].ancestors | groups[parent].members
        fusable = _is_fusable(node)
        group = _Group(
            {k: node},
            1 << k,
            ancestors,
            accesses_through(node, aliases),
            defined_in(node) if fusable else set(),
            before,
        )
        groups.append(group)
        if not fusable:
            continue
        for other in reversed(loops.copy()):
            if _can_merge(other, group, groups):
                loops.remove(other)
                _absorb(group, other, groups)
        loops.append(group)
    return groups


def _can_merge(a: _Group, b: _Group, groups: Sequence[_Group]) -> bool:
    shared = a.uses.keys() & b.uses.keys()
    members = [*a.nodes.values(), *b.nodes.values()]
    if members[0].inputs[0] != members[-1].inputs[0] or not shared or len(a.varying) > MAX_FUSED_NODES:
        return False
    if any(map(row_products, members)) and not all(map(_suits_products, members)):
        return False
    for first, second in ((a, b), (b, a)):
        if any(
            groups[p] is not first and groups[p] is not second and groups[p].ancestors & first.members
            for p in second.parents
        ):
            return False
    indices, varying = [node.blocks[0].params[0] for node in members], a.varying | b.varying
    for buffer in shared:
        uses = a.uses[buffer] + b.uses[buffer]
        if any(u.writes for u in uses) and not only_combine(uses) and not are_apart(uses, indices, varying):
            return False
    return True


def _suits_products(loop: Node) -> bool:
    """The loop will be cut into stages at each product."""
    return can_be_tiled(loop) and shared_accumulators(loop) is not None


def _absorb(group: _Group, other: _Group, groups: list[_Group]) -> None:
    group.nodes = dict(sorted((group.nodes | other.nodes).items()))
    group.members |= other.members
    group.ancestors = (group.ancestors | other.ancestors) & ~group.members
    group.uses = {b: group.uses.get(b, []) + other.uses.get(b, []) for b in group.uses | other.uses}
    group.varying |= other.varying
    group.parents |= other.parents
    for k, candidate in enumerate(groups):
        if candidate is other:
            groups[k] = group
        elif candidate.ancestors & group.members:
            candidate.ancestors |= group.ancestors | group.members


def _schedule(groups: Sequence[_Group]) -> list[Node]:
    """Order the groups, as near to the original order as their dependencies allow."""
    distinct = list(dict.fromkeys(groups))
    waiting = {group: {groups[parent] for parent in group.parents} - {group} for group in distinct}
    children = defaultdict(list)
    for group in distinct:
        for parent in waiting[group]:
            children[parent].append(group)
    ready = [group.members.bit_length() - 1 for group in distinct if not waiting[group]]
    heapq.heapify(ready)
    nodes = []
    while ready:
        group = groups[heapq.heappop(ready)]
        nodes.append(_merged(list(group.nodes.values())))
        for child in children[group]:
            waiting[child].remove(group)
            if not waiting[child]:
                heapq.heappush(ready, child.members.bit_length() - 1)
    assert len(nodes) == len(distinct), "fusion made a cycle"
    return nodes


def _merged(nodes: Sequence[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    first = Loop.of(nodes[0])
    with region(isolated=True) as inside:
        for node in nodes:
            Rewriter().inline(node.blocks[0], [use(first.index)])
    return replace(first, nodes=inside.nodes).node()


def _contract(nodes: Sequence[Node], escaping: set[Var]) -> list[Node]:
    """Move an allocation into the one loop that uses it, without the axis that the loop runs along."""
    users = defaultdict(list)
    for node in nodes:
        for var in node.free:
            users[var].append(node)
    sinking: dict[Node, dict[Var, int]] = defaultdict(dict)
    for node in nodes:
        if node.op is ALLOCATE and not node.attrs.get("growable") and (buffer := node.outputs[0]) not in escaping:
            if len(users[buffer]) == 1 and (user := users[buffer][0]).op is FOR and buffer in accesses(user):
                if owned := owned_axes(accesses(user)[buffer], user.blocks[0].params[:1], defined_in(user)):
                    sinking[user][buffer] = owned[0]
    moved = {buffer for buffers in sinking.values() for buffer in buffers}
    return [_sunk(node, sinking[node]) if node in sinking else node for node in nodes if moved.isdisjoint(node.outputs)]


def _sunk(node: Node, dropped: dict[Var, int]) -> Node:
    loop = Loop.of(node)
    with region(isolated=True) as inside:
        smaller = {b: allocate(kept(b.shape, [axis]), b.dtype, b.name) for b, axis in dropped.items()}
        copy = Relocator({b: without_axes(smaller[b], [axis]) for b, axis in dropped.items()})
        copy.nodes(loop.nodes)
    return replace(loop, nodes=inside.nodes, nexts=copy.all(loop.nexts)).node()
