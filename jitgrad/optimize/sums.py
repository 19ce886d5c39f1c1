"""Passes on sums. Only the additions of a sum are ever reordered."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jitgrad.ir.builder import append, region
from jitgrad.ir.control import FOR, Loop, contains_loop, repeat, when
from jitgrad.ir.cost import is_small
from jitgrad.ir.dataflow import running_sum
from jitgrad.ir.nodes import Node, Program, walk
from jitgrad.ir.poly import AXES, ZERO, Poly, Shape, smaller
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import FLOAT, TRUE, Atom, Var, called, constant, use
from jitgrad.ops.arithmetic import add, cast, less, named, not_equal, subtract
from jitgrad.ops.buffers import STORE, allocate, load, store
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.reductions import identity_of
from jitgrad.optimize.accesses import accesses, can_fail, defined_in, only_combine

MAX_STENCIL_SPAN = 4
SUM_BLOCK = 4096


class _SumExposer(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.additions: dict[Node, tuple[Var, Var]] = {}  # The accumulator, and the operand that is the sum so far.

    def loop(self, loop: Loop) -> Sequence[Atom]:
        totals = {}
        for k, carry in enumerate(loop.carries):
            additions = running_sum(loop, k) if carry.dtype.kind == "f" and not carry.is_buffer else None
            if additions and self.additions.keys().isdisjoint(additions):
                totals[k] = allocate((), carry.dtype, carry.name)
                store(totals[k], (), self(loop.inits[k]))
                self.additions.update({node: (totals[k], so_far) for node, so_far in additions.items()})
        finals = super().loop(loop)
        return [load(totals[k], ()) if k in totals else final for k, final in enumerate(finals)]

    def node(self, node: Node) -> Sequence[Atom]:
        if node not in self.additions:
            return super().node(node)
        accumulator, so_far = self.additions[node]
        term = self(node.inputs[node.inputs[0] is so_far])
        store(accumulator, (), -term if node.op is subtract else term, add)
        return [self(so_far)]


def expose_sums(program: Program) -> Program:
    """Move running sums from carries into memory, where the other passes know that they commute."""
    return _SumExposer().program(program)


class _Promoter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.redirected: dict[tuple[Var, Shape], Var] = {}
        self.existing: set[tuple[Var, Shape]] = set()  # Places that have been stored to on every path to here.

    def nodes(self, nodes: Iterable[Node]) -> None:
        outer, self.existing = self.existing, set(self.existing)
        super().nodes(nodes)
        self.existing = outer

    def loop(self, loop: Loop) -> Sequence[Atom]:
        node = loop.node()
        moving = {*defined_in(node), *AXES}
        found: dict[tuple[Var, Shape], Elementwise] = {}
        for buffer, uses in accesses(node).items():
            if only_combine(uses) and loop.schedule != "parallel" and (buffer.shape or buffer.dtype.itemsize == 4):
                for place, _, combine in uses:
                    assert place is not None and combine
                    if (buffer, place) not in self.redirected and all(moving.isdisjoint(c.leaves) for c in place):
                        found[buffer, place] = combine
        for (buffer, place), combine in found.items():
            # Adding millions of float32 terms one by one would lose whole percents.
            dtype = FLOAT if buffer.dtype.kind == "f" and combine is add else buffer.dtype
            total = self.redirected[buffer, place] = allocate((), dtype, buffer.name)
            store(total, (), identity_of(combine, dtype))
        finals = super().loop(loop)
        for (buffer, place), combine in found.items():
            self.flush(
                self(buffer),
                self.all(place),
                self.redirected.pop((buffer, place)),
                combine,
                (buffer, place) in self.existing or _always_stores(loop, buffer, place),
            )
        return finals

    @staticmethod
    def flush(buffer: Var, place: Shape, total: Var, combine: Elementwise, is_safe: bool) -> None:
        value = load(total, ())

        # If the loop never stored there, the place need not exist.
        was_stored = TRUE if is_safe else not_equal(value, identity_of(combine, total.dtype))
        when(was_stored, lambda: store(buffer, place, cast(value, buffer.dtype), combine))

    def node(self, node: Node) -> Sequence[Atom]:
        if node.op is STORE and (total := self.redirected.get((node.inputs[0], node.inputs[2:]))):
            store(total, (), cast(self(node.inputs[1]), total.dtype), node.attrs["combine"])
            return ()
        if node.op is STORE:
            self.existing.add((node.inputs[0], node.inputs[2:]))
        return super().node(node)


def _always_stores(loop: Loop, buffer: Var, place: Shape) -> bool:
    if all(
        c.constant is not None and 0 <= c.constant < (n.constant or 0) for c, n in zip(place, buffer.shape, strict=True)
    ):
        return True
    stores = any(n.op is STORE and n.inputs[0] is buffer and n.inputs[2:] == place for n in loop.nodes)
    return stores and loop.again is None and bool(loop.head.constant)


def promote_accumulators(program: Program) -> Program:
    """Fold into a local variable, instead of into the same element of an array on every iteration."""
    return _Promoter().program(program)


def with_local_accumulators(nodes: Sequence[Node]) -> Sequence[Node]:
    with region(isolated=True) as inside:
        _Promoter().nodes(nodes)
    return inside.nodes


class _Blocker(Rewriter):
    depth = 0

    def loop(self, loop: Loop) -> Sequence[Atom]:
        self.depth += loop.schedule != "parallel"
        new = self.copy_loop(loop)
        self.depth -= loop.schedule != "parallel"
        node = new.node()
        sums = [
            b
            for b, uses in accesses(node).items()
            if not b.shape and b.dtype == FLOAT and only_combine(uses) and uses[0].combine is add
        ]
        # A recurrence is summed one term at a time in plain Python too.
        is_left = new.again is not None or new.carries or is_small((new.head,))
        if not sums or is_left or new.schedule or contains_loop(new.nodes):
            return append(node)

        def run(start: Poly, count: Poly) -> None:
            partial = {total: allocate((), FLOAT, f"{total.name or 'total'}_part") for total in sums}
            for part in partial.values():
                store(part, (), constant(0, FLOAT))
            repeat(count, lambda i: Rewriter(partial).inline(node.blocks[0], [start + i]))
            for total, part in partial.items():
                store(total, (), load(part, ()), add)

        def run_block(k: Poly) -> None:
            run(k * SUM_BLOCK, called("length", named(smaller(Poly.of(SUM_BLOCK), new.head - k * SUM_BLOCK))))

        if self.depth:
            run(ZERO, new.head)
        else:
            repeat((new.head + SUM_BLOCK - 1) // SUM_BLOCK, run_block, name="block")
        return ()


def block_sums(program: Program) -> Program:
    """Sum each row, or block of a long run, by itself, so that rounding errors grow slowly with the length."""
    return _Blocker().program(program)


class _Gatherer(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        new = self.copy_loop(loop)
        stencils = _stencils(new)
        if not stencils:
            return append(new.node())
        absorbed = {node for stencil in stencils.values() for nodes in stencil.values() for node in nodes}
        carries: list[Var] = []
        nexts: list[Atom] = []
        tails: list[tuple[Var, Shape]] = []
        with region() as inside:
            inside.nodes += [node for node in new.nodes if node not in absorbed]
            for (buffer, *row, start), by_offset in stencils.items():
                offsets = range(min(by_offset), max(by_offset) + 1)
                pending = [Var(buffer.dtype, name="pending") for _ in offsets[1:]]
                sums = [
                    sum((node.inputs[1] for node in by_offset.get(offset, ())), earlier)
                    for offset, earlier in zip(offsets, [*pending, constant(0, buffer.dtype)], strict=True)
                ]
                store(buffer, (*row, start + offsets[0]), sums[0], add)
                carries, nexts = carries + pending, nexts + sums[1:]
                tails += [(buffer, (*row, start.substitute({new.index: new.head}) + offset)) for offset in offsets[:-1]]
        done = replace(
            new,
            inits=[*new.inits, *(constant(0, c.dtype) for c in carries)],
            carries=[*new.carries, *carries],
            nodes=inside.nodes,
            nexts=[*new.nexts, *nexts],
        ).emit()

        def flush() -> None:
            for (buffer, place), rest in zip(tails, done.finals[len(new.carries) :], strict=True):
                store(buffer, place, rest, add)

        when(less(0, new.head), flush)
        return list(map(use, done.finals[: len(new.carries)]))


def _stencils(loop: Loop) -> dict[tuple[Atom, ...], dict[int, list[Node]]]:
    """The additions that an innermost loop makes at neighbouring places in one row, by their offsets."""
    node = loop.node()
    if node.op is not FOR or can_fail(node) or any(inner.op is FOR for inner in walk(loop.nodes)):
        return {}
    varying, uses = defined_in(node) - {loop.index}, accesses(node)
    found: dict[tuple[Atom, ...], dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for inner in loop.nodes:
        if inner.op is STORE and inner.attrs.get("combine") is add and inner.inputs[2:]:
            buffer, _, *row, last = inner.inputs
            steady = all(varying.isdisjoint(c.leaves) for c in (*row, last)) and all(
                loop.index not in c.leaves for c in row
            )
            if (
                steady
                and last.slope(loop.index) == 1
                and buffer.dtype.kind == "f"
                and buffer in uses
                and only_combine(uses[buffer])
            ):
                found[buffer, *row, last - last.offset][last.offset].append(inner)
    return {key: group for key, group in found.items() if 0 < max(group) - min(group) <= MAX_STENCIL_SPAN}


def gather_stencils(program: Program) -> Program:
    """Carry `a[i + 1] += v` over to the next iteration, so that the loop vectorises."""
    return _Gatherer().program(program)
