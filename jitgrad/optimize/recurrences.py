"""The chain of operations that each iteration of a loop has to wait for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jitgrad.ir.builder import append, emit, region
from jitgrad.ir.control import Loop, branch, contains_loop, is_loop
from jitgrad.ir.dataflow import reachable
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.poly import ZERO, Poly
from jitgrad.ir.rewrite import Rewriter, map_blocks
from jitgrad.ir.values import Atom, Var, constant, use, variables_in
from jitgrad.ops.arithmetic import less, mul0, mul0_by_branch
from jitgrad.ops.buffers import LOAD, STORE, store
from jitgrad.optimize.accesses import accesses, can_fail, defined_in, dependencies, only_combine, owned_axes

MAX_BODY = 100  # A longer one has enough other work to do meanwhile.


class Recurrence(NamedTuple):
    """Nodes of a loop's body, by position."""

    parents: dict[int, set[int]]
    late: set[int]  # Those that wait for the previous iteration.
    chain: set[int]  # Those of them that the next iteration waits for.


def carried_buffers(node: Node) -> set[Var]:
    """Those through which one iteration may pass something to another."""
    index, varying = node.blocks[0].params[0], defined_in(node)
    return {
        buffer
        for buffer, uses in accesses(node).items()
        if any(u.writes for u in uses) and not only_combine(uses) and not owned_axes(uses, [index], varying)
    }


def recurrence_of(node: Node, carried: set[Var]) -> Recurrence:
    loop = Loop.of(node)
    parents, children = dict(enumerate(dependencies(loop.nodes, {}))), defaultdict(set)
    for k, before in parents.items():
        for parent in before:
            children[parent].add(k)
    touching = [k for k, n in enumerate(loop.nodes) if not carried.isdisjoint(accesses(n))]
    reading = [k for k, n in enumerate(loop.nodes) if not n.free.isdisjoint(loop.carries)]
    writing = [k for k, n in enumerate(loop.nodes) if not variables_in(loop.nexts).isdisjoint(n.outputs)]
    late = reachable(reading + touching, children)
    return Recurrence(parents, late, late & reachable(writing + touching, parents))


class _Carrier(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        new = self.copy_loop(loop)
        node = new.node()
        if new.again is not None or can_fail(node) or contains_loop(new.nodes):
            return append(node)
        varying, step = defined_in(node) - {new.index}, use(new.index)

        def at_step(element: Sequence[Atom], index: Poly) -> tuple[Atom, ...]:
            return Rewriter({new.index: index}).all(element)

        stored = {(n.inputs[0], *n.inputs[2:]) for n in new.nodes if n.op is STORE}
        read = dict.fromkeys(n.inputs for n in new.nodes if n.op is LOAD and n.free.isdisjoint(varying))
        passed = [x for x in read if new.index in variables_in(x) and at_step(x, step + 1) in stored]
        if not passed:
            return append(node)
        carries = [Var(buffer.dtype, name=buffer.name) for buffer, *_ in passed]
        inits = branch(
            less(0, new.head),
            lambda: [emit(LOAD, *at_step(x, ZERO)) for x in passed],
            lambda: [constant(0, carry.dtype) for carry in carries],
        )
        # These stores and loads change nothing, but show store forwarding what is in memory.
        with region() as inside:
            for (buffer, *place), carry in zip(passed, carries, strict=True):
                store(buffer, place, use(carry))
            for x in passed:
                emit(LOAD, *at_step(x, step + 1))
            inside.nodes += new.nodes
            nexts = [emit(LOAD, *at_step(x, step + 1)) for x in passed]
        longer = {"inits": [*new.inits, *inits], "carries": [*new.carries, *carries], "nexts": [*new.nexts, *nexts]}
        return append(replace(new, nodes=inside.nodes, **longer).node())[: len(new.carries)]  # type: ignore[arg-type]


def carry_neighbours(program: Program) -> Program:
    """Pass in a variable the element that one iteration stores and the next one loads."""
    return _Carrier().program(program)


def shorten_recurrences(program: Program) -> Program:
    return replace(program, body=_shortened(program.body))


def _shortened(block: Block) -> Block:
    nodes = []
    for node in block.nodes:
        inner = list(walk(node.blocks[0].nodes)) if is_loop(node) else []
        if len(inner) > MAX_BODY or any(map(is_loop, inner)) or not any(n.op is mul0 for n in inner):
            nodes.append(map_blocks(node, _shortened))
            continue
        body = list(node.blocks[0].nodes)
        for k in recurrence_of(node, set()).chain:
            if body[k].op is mul0:
                body[k] = replace(body[k], op=mul0_by_branch)
        nodes.append(replace(node, blocks=(replace(node.blocks[0], nodes=tuple(body)),)))
    return replace(block, nodes=tuple(nodes))
