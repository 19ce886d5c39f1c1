"""Split loops with independent iterations into chunks for threads.

The chunks depend only on sizes and the number of threads, and each has accumulators of its own that
are combined in order, so results repeat exactly. Where iterations add to their neighbours' rows,
the even chunks run first and then the odd ones.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitgrad.ir import cost
from jitgrad.ir.builder import emit
from jitgrad.ir.control import FOR, branch, is_loop, nest, repeat, when
from jitgrad.ir.nodes import Node, Program, walk
from jitgrad.ir.poly import AXES, ONE, ZERO, Poly, Shape, larger, size_of, smaller
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import TRUE, Atom, Var, called
from jitgrad.ops.arithmetic import less, named, not_equal
from jitgrad.ops.buffers import ALLOCATE, CHUNK_COUNT, LOAD, TAPE_BUDGET, allocate, load, store
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.products import row_products
from jitgrad.ops.reductions import identity_of, kept
from jitgrad.optimize import outer_loops
from jitgrad.optimize.accesses import (
    Access,
    can_fail,
    defined_in,
    halo_width,
    must_fail_in_turn,
    shared_accumulators,
    written_by,
)
from jitgrad.optimize.fills import LateFill
from jitgrad.optimize.products import LEAST_ROWS, shared_elements
from jitgrad.optimize.relocate import Relocator, without_axes
from jitgrad.optimize.storage import Place

CHUNK_WORK = 100_000  # Operations that are worth handing to another thread.
ACCUMULATOR_WORK = 40  # Per element of a chunk's own accumulators.
SPARE_CHUNK_MARGIN = 8  # Chunks beyond one a thread must outweigh their accumulators by this much more.
LEAST_SHARE = 0.02  # Of the whole program's work. Splitting a loop adds to the compile time.
MAX_SHARED_MATRICES = 2**21


def parallelize(program: Program) -> Program:
    # LAPACK keeps its threads spinning between calls, so ours would fight them for the cores.
    if any(getattr(node.op, "uses_blas", False) for node in walk(program.body.nodes)):
        return program
    # The nominal work of a loop that is reversed in segments is far more than its real share.
    is_segmented = any(node.op is TAPE_BUDGET for node in walk(program.body.nodes))
    least_work = LEAST_SHARE * cost.nominal_work(program.body.nodes)
    return _Splitter(least_work / 101 if is_segmented else least_work).program(program)


@dataclass(frozen=True)
class _Accumulator:
    """The part of a buffer that all iterations fold values into: all of it, but for the `fixed` axes."""

    buffer: Var
    combine: Any
    fixed: dict[int, Poly]

    @staticmethod
    def of(buffer: Var, uses: Sequence[Access], varying: set[Var]) -> _Accumulator:
        columns = enumerate(zip(*(use.coordinates or () for use in uses), strict=True))
        moving = {*varying, *AXES}
        fixed = {axis: cs[0] for axis, cs in columns if len(set(cs)) == 1 and moving.isdisjoint(cs[0].leaves)}
        return _Accumulator(buffer, uses[0].combine, fixed)

    @property
    def name(self) -> str:
        return self.buffer.name or "total"

    @property
    def shape(self) -> Shape:
        return kept(self.buffer.shape, list(self.fixed))

    @property
    def is_lent(self) -> bool:
        """The first chunk then uses the real buffer, so that a loop which runs as one chunk pays nothing."""
        return not self.fixed and not cost.is_small(self.shape)

    def fresh(self, shape: Shape) -> list[Var]:
        own = allocate(shape, self.buffer.dtype, f"own_{self.name}")
        nest(shape, lambda at: store(own, at, identity_of(self.combine, own.dtype)))
        return [own]

    def gather(self, parts: Var, outer: Rewriter) -> None:
        first = int(self.is_lent)

        def fold_in(at: Shape) -> None:
            value, free = load(parts, (at[0] + first, *at[1:])), iter(at[1:])
            place = [outer(self.fixed[k]) if k in self.fixed else next(free) for k in range(len(self.buffer.shape))]
            write = partial(store, outer(self.buffer), place, value, self.combine)
            # If no chunk stored there, a fixed coordinate need not exist.
            when(not_equal(value, identity_of(self.combine, value.dtype)) if self.fixed else TRUE, write)

        nest((parts.shape[0] - first, *parts.shape[1:]), fold_in)


@dataclass(frozen=True)
class _Plan:
    """`rows` are the loops to cut up: the node itself, or loops within it."""

    rows: Sequence[Node]
    worthwhile: Sequence[Poly]  # Numbers of chunks: at most, and at little cost.
    private: Sequence[_Accumulator]
    halo: int
    fill: LateFill | None


def _plan(node: Node, rows: Sequence[Node], earlier: Sequence[Node]) -> _Plan | None:
    if not rows or (shared := shared_accumulators(node, rows)) is None:
        return None
    work, varying = cost.work([node]), defined_in(node)
    is_light = work.constant is not None and work.constant < 2 * CHUNK_WORK
    is_one_product = len(node.blocks[0].nodes) == 1 and row_products(node)  # It shares itself out.
    if is_one_product or cost.is_small(rows[0].inputs[:1], cost.SMALL_SIZE if is_light else _granule(rows)):
        return None
    index = node.blocks[0].params[0]
    may_alternate = node in rows and not must_fail_in_turn(node)  # An even chunk fails before the odd one below it.
    halos = {buffer: halo_width(uses, index, varying) * may_alternate for buffer, uses in shared.items()}
    private = [_Accumulator.of(buffer, uses, varying) for buffer, uses in shared.items() if not halos[buffer]]
    matrices = sum(map(shared_elements, rows), ZERO)
    each = ACCUMULATOR_WORK // 4 if matrices != 0 else ACCUMULATOR_WORK
    overhead = each * sum((size_of(part.shape) for part in private), ZERO)
    elements = sum(cost.nominal_size(part.shape) for part in private)
    # A growable buffer's length is not in its type. Accumulators as large as the work would never pay.
    if any(ZERO in part.shape for part in private) or cost.nominal_work([node]) < each * elements / 4:
        return None
    counts = [work // (CHUNK_WORK + k * overhead) for k in (1, SPARE_CHUNK_MARGIN)]
    if matrices != 0:  # Products like long runs of rows, and large ones are better left to BLAS's threads.
        counts = [smaller(counts[0], Poly.of(MAX_SHARED_MATRICES) // larger(matrices, ONE) * 256), ONE]
    fills = (LateFill.of(node, buffer, earlier) for buffer, width in halos.items() if width and _granule(rows) == 1)
    return _Plan(rows, counts, private, max(halos.values(), default=0), next(filter(None, fills), None))


class _Splitter(Rewriter):
    def __init__(self, least_work: float) -> None:
        super().__init__()
        self.least_work = least_work
        self.plans: dict[Node, _Plan] = {}

    def nodes(self, nodes: Iterable[Node]) -> None:
        nodes = list(nodes)
        for k, node in enumerate(nodes):
            if is_loop(node) and cost.nominal_work([node]) >= self.least_work:
                if plan := _plan(node, [node], nodes[:k]) or _plan(node, _rows_of_every_step(node), ()):
                    self.plans[node] = plan
        postponed = {plan.fill.node for plan in self.plans.values() if plan.fill}
        super().nodes(node for node in nodes if node not in postponed)

    def node(self, node: Node) -> Sequence[Atom]:
        if node in self.plans:
            self.split(node, self.plans[node])
            return ()
        least = self.least_work
        if is_loop(node):
            self.least_work = math.inf if _granule([node]) > 1 else least / max(cost.nominal_trips(node), 1)
        results = super().node(node)
        self.least_work = least
        return results

    def split(self, node: Node, plan: _Plan) -> None:
        private, trips, granule = plan.private, self(plan.rows[0].inputs[0]), _granule(plan.rows)
        count, rounds = (trips + granule - 1) // granule, 2 if plan.halo else 1
        limits = (smaller(most, count // max(plan.halo, 1)) // rounds for most in self.all(plan.worthwhile))
        per_round = emit(CHUNK_COUNT, *limits)
        chunks = per_round * rounds
        partials = [allocate((chunks, *self.all(a.shape)), a.buffer.dtype, f"{a.name}_parts") for a in private]

        def start_of(chunk: Poly) -> Poly:
            start = count * chunk // chunks * granule
            return named(smaller(start, trips) if granule > 1 else start)

        def run_chunk(chunk: Poly) -> None:
            start = called("start", start_of(chunk))
            length = called("length", named(called("stop", start_of(chunk + 1)) - start))
            is_own = [called("is_own", less(0, chunk)) if a.is_lent else TRUE for a in private]
            targets = [
                branch(own, partial(a.fresh, self.all(a.shape)), partial(self.all, [a.buffer]))[0]
                for a, own in zip(private, is_own, strict=True)
            ]
            places = {a.buffer: without_axes(target, list(a.fixed)) for a, target in zip(private, targets, strict=True)}

            def run(start: Poly, length: Poly) -> None:
                _Part(places, self.values, plan.rows, start, length).nodes([node])

            if plan.fill:
                plan.fill.run_chunk(self, start, length, run)
            else:
                run(start, length)
            for own, target, parts in zip(is_own, targets, partials, strict=True):
                when(own, partial(_keep, target, parts, chunk))

        def run_round(turn: Poly) -> None:
            repeat(per_round, lambda k: run_chunk(k * rounds + turn), schedule="parallel", name="chunk")

        if plan.fill:
            plan.fill.fill_borders(self, chunks, start_of)
        repeat(Poly.of(rounds), run_round, name="turn")
        for accumulator, parts in zip(private, partials, strict=True):
            accumulator.gather(parts, self)


class _Part(Relocator):
    """Copies code with some of its loops cut down to one chunk."""

    def __init__(
        self, places: dict[Var, Place], values: dict[Var, Atom], rows: Sequence[Node], start: Poly, length: Poly
    ) -> None:
        super().__init__(places, values)
        self.rows, self.start, self.length = rows, start, length

    def node(self, node: Node) -> Sequence[Atom]:
        if node not in self.rows:
            return super().node(node)
        schedule = node.attrs.get("schedule", "")
        return repeat(self.length, lambda i: self.inline(node.blocks[0], [self.start + i]), (), schedule)


def _rows_of_every_step(node: Node) -> list[Node]:
    """If all that each step of a loop does is to run loops over one range, those loops.

    A thread may then be able to take its part of that range through all the steps without waiting.
    """
    steps = node.blocks[0].nodes
    rows = [n for n in steps if n.op is FOR and len(n.inputs) == 1]
    counts, loaded = {n.inputs[0] for n in rows}, {n.inputs[0] for n in steps if n.op is LOAD}
    is_plain = all(n in rows or n.op in (LOAD, ALLOCATE) or isinstance(n.op, Elementwise) for n in steps)
    if node.op is not FOR or node.outputs or not is_plain or len(counts) != 1 or can_fail(node):
        return []
    written = {buffer for row in rows for buffer in written_by(row)}
    return rows if written.isdisjoint(loaded) and defined_in(node).isdisjoint(counts.pop().leaves) else []


def _granule(rows: Sequence[Node]) -> int:
    """How many iterations run as one."""
    widths = (outer_loops.width_of(row) for row in rows if row.attrs.get("schedule") in outer_loops.SCHEDULES)
    return max(widths, default=LEAST_ROWS if any(map(row_products, rows)) else 1)


def _keep(own: Var, parts: Var, chunk: Poly) -> None:
    nest(own.shape, lambda at: store(parts, (chunk, *at), load(own, at)))
