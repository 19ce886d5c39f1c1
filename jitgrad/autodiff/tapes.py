"""Give a loop the stacked outputs that its backward loop needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitgrad.autodiff.residuals import choose_residuals
from jitgrad.ir.builder import region
from jitgrad.ir.control import Loop
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.poly import INT, ZERO, Poly, axes, flat_position, size_of
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, called, use, variables_in
from jitgrad.ops.buffers import TAPE
from jitgrad.ops.indexing import index, row


def _tape_name(var: Var) -> str:
    if var.name.endswith(TAPE):
        return var.name
    place = var.node and var.node.location
    return f"{var.name}_{TAPE}" if var.name else f"line_{place.line}_{TAPE}" if place else TAPE


def with_tapes(loop: Loop, backward: Loop, outer_cost: Callable[[Var], float]) -> tuple[Node, Node]:
    """The two loops, given a backward one that is written as if each iteration's forward values were in scope."""
    draft = prune(Block(tuple(backward.carries), tuple(backward.nodes), tuple(backward.nexts)))
    local = {loop.index, *loop.carries, *(out for inner in loop.nodes for out in inner.outputs)}
    plan = choose_residuals(loop.nodes, loop.carries, draft.free, outer_cost)
    first = len(loop.collected)
    ragged = [not local.isdisjoint(variables_in(var.shape)) for var in plan.stored]
    loop = replace(loop, collected=[*loop.collected, *map(use, plan.stored)], ragged=[*loop.ragged, *ragged])
    loop, offsets = with_offsets(loop, range(first, len(loop.collected)))
    starts = [offset for offset in offsets.values() if offset is not None]
    loop = replace(loop, collected=[*loop.collected, *starts], ragged=[*loop.ragged, *[False] * len(starts)])
    saving = loop.node()
    tapes = dict(zip(loop.collected[first:], Loop.of(saving).stacks[first:], strict=True))
    for var in plan.stored:
        called(_tape_name(var), tapes[use(var)])
    for start in starts:
        called(f"offset_{TAPE}", tapes[start])

    step = Var(INT, name=f"{loop.index.name}_back")
    position = backward.head - 1 - use(step)
    copy = Rewriter({loop.index: position})

    def fetch(var: Var) -> Atom:
        offset = offsets[first + list(plan.stored).index(var)]
        start = None if offset is None else row(tapes[offset], position)
        return slot(tapes[use(var)], position, start, copy.all(var.shape))

    carries = [copy.fresh(carry) for carry in backward.carries]
    with region() as inside:
        plan.restore(copy, fetch)
        nexts = copy.inline(draft, carries)
    return saving, Loop(backward.head, backward.inits, step, carries, inside.nodes, nexts).node()


def slot(stack: Atom, position: Poly, offset: Poly | None, shape: tuple[Poly, ...]) -> Atom:
    """One iteration's part of a stacked output or, from `offset` on, of a ragged one."""
    if offset is None:
        return row(stack, position)
    return index(stack, [offset + flat_position(axes(len(shape)), shape)], shape)


def with_offsets(loop: Loop, which: Sequence[int]) -> tuple[Loop, dict[int, Poly | None]]:
    """Add carries that count where each iteration's part of the ragged outputs among `which` starts."""
    sizes = {k: size_of(loop.collected[k].shape) for k in which if loop.ragged[k]}
    counters = {size: Var(INT, name="offset") for size in sizes.values()}
    loop = replace(
        loop,
        inits=[*loop.inits, *[ZERO] * len(counters)],
        carries=[*loop.carries, *counters.values()],
        nexts=[*loop.nexts, *(use(counter) + size for size, counter in counters.items())],
    )
    return loop, {k: use(counters[sizes[k]]) if k in sizes else None for k in which}
