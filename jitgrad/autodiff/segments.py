"""Reverse a long loop in bounded memory: keep a few of its states, and tape one segment at a time.

When every segment's first state fits in memory, the loop runs once more. With fewer slots, they are
reused on Griewank's binomial schedule, and the extra runs grow only slowly with the length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from jitgrad.autodiff.tapes import with_tapes
from jitgrad.ir.builder import emit, region
from jitgrad.ir.control import Loop, branch, repeat, repeat_while
from jitgrad.ir.cost import is_small
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.poly import INT, ONE, ZERO, Poly, axes, larger, size_of, smaller
from jitgrad.ir.rewrite import Rewriter, without_checks
from jitgrad.ir.values import FLOAT, Atom, Var, fresh_like, use, variables_in
from jitgrad.ops.arithmetic import cast, equal, less, named, select
from jitgrad.ops.buffers import TAPE_BUDGET
from jitgrad.ops.indexing import INDEX, empty, row, tabulate, update
from jitgrad.ops.transcendental import sqrt

LEAST_SLOTS = 4  # With fewer, the time would approach the square of the length.
SHORT_LOOP = 8
CACHED_TAPE = 2**24  # Bytes. Running a loop once more costs less than sending its tape to main memory and back.
_levels: ContextVar[int] = ContextVar("levels", default=0)


@contextmanager
def segmented(levels: int) -> Iterator[None]:
    """Reverse mode cuts this many levels of nested loops into segments."""
    token = _levels.set(levels)
    try:
        yield
    finally:
        _levels.reset(token)


def is_segmented(loop: Loop, level: int) -> bool:
    if level >= _levels.get() or (loop.again is None and is_small((loop.head,), SHORT_LOOP)):
        return False
    local = {loop.index, *loop.carries, *(out for node in loop.nodes for out in node.outputs)}
    return all(local.isdisjoint(variables_in(out.shape)) for out in _unrepeatable(loop))


def _unrepeatable(loop: Loop) -> list[Var]:
    """What random draws and callbacks give. It has to be kept for every iteration."""
    return [out for node in loop.nodes if node.is_ordered for out in node.outputs]


@dataclass(frozen=True)
class _Schedule:
    length: Poly  # Of a segment, in iterations.
    count: Poly
    slots: Poly

    @staticmethod
    def of(trips: Poly, state: Poly, tape: Poly | None) -> _Schedule:
        """`state` and `tape` are bytes per iteration. A tape of unknown size is kept to one iteration."""
        half, state = emit(TAPE_BUDGET) // 2, larger(state, ONE)
        length = ONE
        if tape is not None:
            tape = larger(tape, ONE)
            balanced = cast(sqrt(cast(trips, FLOAT) * cast(state, FLOAT) / cast(tape, FLOAT)), INT)
            length = named(larger(smaller(smaller(balanced, trips), smaller(half, Poly.of(CACHED_TAPE)) // tape), ONE))
        count = named((trips + length - 1) // length)
        return _Schedule(length, count, named(smaller(larger(count, ONE), larger(half // state, Poly.of(LEAST_SLOTS)))))


def _bytes(variables: Sequence[Var], skipped_axes: int = 0) -> Poly:
    return sum((size_of(var.shape[skipped_axes:]) * var.dtype.itemsize for var in variables), ZERO)


def _put(stacks: Sequence[Atom], values: Sequence[Atom], slot: Poly) -> list[Atom]:
    return [update(stack, x, (slot, *axes(len(x.shape)))) for stack, x in zip(stacks, values, strict=True)]


def in_segments(loop: Loop, backward: Loop, outer_cost: Callable[[Var], float]) -> tuple[list[Node], Sequence[Atom]]:
    """Emit the backward pass. Returns the forward nodes, and the backward loop's results."""
    kept = _unrepeatable(loop)
    first = Loop.of(
        replace(loop, collected=[*loop.collected, *map(use, kept)], ragged=[*loop.ragged, *[False] * len(kept)]).node()
    )
    body = _replayed(loop, dict(zip(kept, first.stacks[len(loop.collected) :], strict=True)))
    segment, tapes = _segment(body, backward, outer_cost)
    tape = None if tapes.totals else _bytes(tapes.stacks, 1)

    def plan(trips: Poly) -> tuple[_Schedule, Sequence[Atom]]:
        schedule = _Schedule.of(trips, _bytes(loop.carries), tape)
        return schedule, [empty((schedule.slots, *carry.shape), carry.dtype) for carry in loop.carries]

    if loop.trips:  # How far apart to keep states is not known until the loop has ended.
        forward, (schedule, stacks) = [first.node()], plan(loop.count)
        stacks, stride = _put(stacks, loop.inits, ZERO), larger(schedule.count, ONE)
    else:
        with region(isolated=True) as before:
            schedule, stacks = plan(loop.count)
            sparse = (schedule.count - 1) // (schedule.slots // 2) + 1
            stride = select(less(schedule.slots, schedule.count), sparse, 1)
            stacks = _keeping_states(first, stacks, stride * schedule.length)
        forward = before.nodes
    return forward, _unwind(body, segment, backward.inits, stacks, schedule, stride, loop.count)


def _replayed(loop: Loop, records: dict[Var, Var]) -> Block:
    """The body for a second run: it has passed its checks, and reads the records instead of having effects."""
    nodes: list[Node] = []
    for node in loop.nodes:
        for out in node.outputs if node.is_ordered else ():
            place = (use(loop.index), *axes(len(out.shape)))
            nodes.append(Node(INDEX, (records[out], *place), (out,), {"shape": out.shape}, (), node.location))
        if not node.is_ordered and node.op.name != "check":
            nodes.append(without_checks(node))
    return Block((loop.index, *loop.carries), tuple(nodes), tuple(loop.nexts))


def _segment(body: Block, backward: Loop, outer_cost: Callable[[Var], float]) -> tuple[Block, Loop]:
    """A block from (start, length, *state, *cotangents) to the cotangents at the start; and its taped loop."""
    start, length, step = (Var(INT, name=name) for name in ("start", "length", "i"))
    state, cotangents = (list(map(fresh_like, group)) for group in (body.params[1:], backward.carries))
    nodes = [Node(named, (use(start) + use(step),), body.params[:1]), *body.nodes]
    forward = Loop(use(length), list(map(use, state)), step, body.params[1:], nodes, body.results)
    loops = with_tapes(forward, replace(backward, head=use(length), inits=cotangents), outer_cost)
    return Block((start, length, *state, *cotangents), loops, loops[1].outputs), Loop.of(loops[0])


def _keeping_states(loop: Loop, stacks: Sequence[Atom], stride: Poly) -> Sequence[Atom]:
    """Emit the loop so that it also writes every `stride`th state to the stacks."""
    filled, carried = Var(INT, name="filled"), list(map(fresh_like, stacks))
    with region() as inside:
        kept = branch(
            equal(use(loop.index), use(filled) * stride),
            lambda: [use(filled) + 1, *_put(carried, list(map(use, loop.carries)), use(filled))],
            lambda: [use(filled), *carried],
        )
    longer = replace(
        loop,
        inits=[*loop.inits, ZERO, *stacks],
        carries=[*loop.carries, filled, *carried],
        nodes=[*inside.nodes, *loop.nodes],
        nexts=[*loop.nexts, *kept],
    )
    return longer.emit().finals[len(loop.carries) + 1 :]


def _segments_to_skip(span: Poly, free: Poly) -> Poly:
    """Where to put the next state, so that `free` more slots can reverse what follows with the fewest runs."""

    def one_more_run(runs: Poly, after: Poly, whole: Poly) -> tuple[Atom, Sequence[Atom]]:
        more = after * (free + runs + 1) // (runs + 1)
        return less(whole + more, span), (more, whole + more)

    after, _ = repeat_while(less(1, span), one_more_run, (ONE, ONE))
    return named(smaller(larger(span - after, ONE), span - 1))


def _unwind(
    body: Block,
    segment: Block,
    cotangents: Sequence[Atom],
    stacks: Sequence[Atom],
    schedule: _Schedule,
    stride: Poly,
    trips: Poly,
) -> Sequence[Atom]:
    """`marks` has the segment at which each slot's state stands. The segments from `end` on have been reversed."""
    length, held = schedule.length, len(stacks)

    def turn(_: Poly, end: Poly, top: Poly, marks: Atom, *rest: Atom) -> tuple[Atom, Sequence[Atom]]:
        stacks, cotangents, mark = rest[:held], rest[held:], row(marks, top)
        skipped = _segments_to_skip(end - mark, schedule.slots - 1 - top)
        state = repeat(
            skipped * length,
            lambda i, *state: Rewriter().inline(body, [mark * length + i, *state]),
            [row(stack, top) for stack in stacks],
        )
        start = (mark + skipped) * length

        def reverse() -> list[Atom]:
            earlier = Rewriter().inline(segment, [start, named(smaller(length, trips - start)), *state, *cotangents])
            return [end - 1, select(equal(skipped, 0), top - 1, top), marks, *stacks, *earlier]

        def keep() -> list[Atom]:
            return [end, top + 1, *_put([marks, *stacks], [mark + skipped, *state], top + 1), *cotangents]

        carries = branch(equal(mark + skipped, end - 1), reverse, keep)
        return less(0, carries[0]), carries

    marks = tabulate(axes(1)[0] * stride, (schedule.slots,))
    inits = [schedule.count, (schedule.count - 1) // stride, marks, *stacks, *cotangents]
    return repeat_while(less(0, schedule.count), turn, inits)[3 + held :]
