"""Run several iterations of a loop at once, one in each lane of a vector, inner loops and branches included.

A value that differs between lanes becomes a vector, or stays a polynomial in the lane `@0`. A buffer of
the body's own gains a last axis of lanes. Where lanes go separate ways, a mask says which are running.
At least one always is, so whatever they all share is still done once, as a scalar.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

from jitgrad.ir import cost
from jitgrad.ir.builder import emit, region
from jitgrad.ir.control import CHECK, FOR, Loop, branch, check, contains_loop, nest, repeat, when
from jitgrad.ir.dataflow import dependents
from jitgrad.ir.nodes import Node, walk
from jitgrad.ir.poly import AXES, INT, ZERO, Poly, Shape, look_up, smaller
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import BOOL, FALSE, FLOAT, TRUE, Atom, Var, constant, fresh_like, use
from jitgrad.ops.arithmetic import add, cast, less, less_equal, named, select
from jitgrad.ops.buffers import ALLOCATE, GROW, LOAD, STORE, allocate, load, store
from jitgrad.ops.elementwise import Elementwise, stretched, uniform_value
from jitgrad.ops.indexing import index, tabulate
from jitgrad.ops.lanes import ADD_LANES, LOAD_LANES, STORE_LANES
from jitgrad.ops.reductions import FOLDS, identity_of, reduce_max, reduce_min
from jitgrad.optimize.accesses import accesses, are_apart, defined_in, only_combine
from jitgrad.optimize.loops import MAX_SPECULATED_COST

LANE = Poly.of(AXES[0])
LIBRARY_COST = 20  # From here up, a function may be slow on the leftovers in idle lanes.
UNROLLED_TRIPS = 16


class Unsuitable(Exception):
    """The loop has to run one iteration at a time."""


def in_lanes(node: Node, width: int, is_staggered: bool) -> dict[Var, Loop]:
    """Emit a loop without carries. If `is_staggered`, each lane runs its inner loop one step behind the last lane.

    Returns the original of each inner loop, by its new index.
    """
    loop, varying = Loop.of(node), defined_in(node)
    shared = {
        buffer: uses[0].combine
        for buffer, uses in accesses(node).items()
        if only_combine(uses) and not are_apart(uses, [loop.index], varying)
    }
    loaded = (n.outputs[0] for n in walk(loop.nodes) if n.op is LOAD and n.inputs[0] in varying)
    # Staggered lanes are at different steps, so even a carry that only counts the steps differs.
    staggered = [var for n in loop.nodes if is_staggered and n.op is FOR for var in n.blocks[0].params]
    differing = dependents(loop.nodes, [loop.index, *loaded, *staggered])
    has_loops = contains_loop(loop.nodes)
    small = {b: combine for b, combine in shared.items() if combine and has_loops and _fits_in_registers(b)}
    lanes = _Lanes(width, differing, set(shared), staggered)

    def run_group(group: Poly) -> None:
        lanes.running = smaller(loop.head - group * width, Poly.of(width))
        is_full = loop.head.constant is not None and loop.head.constant % width == 0
        lanes.mask = TRUE if is_full else less(lanes.vector(LANE), lanes.running)
        for buffer, combine in small.items():
            lanes.open_accumulator(buffer, combine)
        lanes.inline(node.blocks[0], [group * width + LANE])
        for buffer, combine in small.items():
            lanes.close_accumulator(buffer, combine)

    repeat((loop.head + width - 1) // width, run_group, schedule="scalar")
    return lanes.originals


def _fits_in_registers(accumulator: Var) -> bool:
    return cost.is_small(accumulator.shape, UNROLLED_TRIPS) and ZERO not in accumulator.shape


def _differs(atom: Atom) -> bool:
    return AXES[0] in atom.leaves if isinstance(atom, Poly) else bool(atom.shape)


def _counts_from_end(loop: Loop) -> bool:
    """Whether it reads at `count - index`, as a backward loop does. Lanes that end together then read together."""
    places = (c for uses in accesses(loop.node()).values() for use in uses for c in use.coordinates or ())
    return any(loop.head.leaves & c.leaves - c.substitute({loop.index: loop.head}).leaves for c in places)


class _Lanes(Rewriter):
    mask: Atom
    running: Poly  # How many of the lanes have an iteration.

    def __init__(self, width: int, differing: set[Var], shared: set[Var], staggered: Sequence[Var]) -> None:
        super().__init__()
        self.shape: Shape = (Poly.of(width),)
        self.differing, self.shared, self.staggered = differing, shared, staggered
        self.private: dict[Var, Atom] = {}  # With the mask under which each was made, if that is known.
        self.originals: dict[Var, Loop] = {}

    def bind(self, variables: Iterable[Var], atoms: Iterable[Atom]) -> None:
        super().bind(variables, map(self.held, atoms))

    def held(self, atom: Atom) -> Atom:
        atom = uniform_value(atom)
        is_vector = isinstance(atom, Var) and atom.shape and not atom.is_buffer
        return look_up(atom, [LANE]) if is_vector and atom.dtype == INT else atom

    def vector(self, atom: Atom) -> Atom:
        if not isinstance(atom, Poly) or not _differs(atom):
            return stretched(atom, self.shape)
        return getattr(atom.sole_factor, "array", None) or tabulate(atom, self.shape)

    def operand(self, atom: Atom) -> Atom:
        return self.vector(atom) if _differs(atom) else atom

    def any(self, mask: Atom) -> Atom:
        return reduce_max(mask) if (mask := uniform_value(mask)).shape else mask

    def largest(self, count: Poly) -> Poly:
        return reduce_max(select(self.mask, self.vector(count), 0)) if _differs(count) else count

    @contextmanager
    def masked(self, mask: Atom) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer

    def node(self, node: Node) -> Sequence[Atom]:
        if node.blocks:
            return super().node(node)
        inputs = self.all(node.inputs)
        if isinstance(node.op, Elementwise):
            return [self.elementwise(node, inputs)]
        if node.op is LOAD:
            return [self.load(inputs[0], inputs[1:])]
        if node.op is ALLOCATE and not any(map(_differs, shape := self.all(node.attrs["shape"]))):
            buffer = emit(ALLOCATE, **node.attrs | {"shape": (*shape, *self.shape), "in_lanes": True})
            self.private[buffer] = self.mask
            return [buffer]
        if node.op is STORE:
            self.store(inputs[0], inputs[2:], inputs[1], node.attrs.get("combine"))
        elif node.op is GROW and inputs[0] in self.private:
            emit(GROW, inputs[0], self.largest(inputs[1]))
        elif node.op is CHECK:
            self.check(node, inputs[0], inputs[1:])
        else:
            raise Unsuitable
        return ()

    def elementwise(self, node: Node, inputs: Sequence[Atom]) -> Atom:
        if any(map(_differs, inputs)) and all(isinstance(x, Poly) for x in inputs):
            if (folded := inputs[0] if node.op is named else node.op.fold(inputs, node.attrs)) is not None:
                return folded
        operands = list(map(self.operand, inputs))
        if getattr(node.op, "cost", 0) >= LIBRARY_COST:
            operands = [select(self.mask, x, 0.5) if x.shape else x for x in operands]
        return emit(node.op, *operands, **node.attrs)

    def load(self, buffer: Var, place: Shape) -> Atom:
        is_scattered = any(map(_differs, place))
        if buffer in self.private:
            return emit(LOAD_LANES, buffer, self.mask if is_scattered else TRUE, *place, LANE, shape=self.shape)
        return emit(LOAD_LANES, buffer, self.mask, *place, shape=self.shape) if is_scattered else load(buffer, place)

    def store(self, buffer: Var, place: Shape, value: Atom, combine: Elementwise | None) -> None:
        is_scattered, mask, value = any(map(_differs, place)), self.mask, cast(self.vector(value), buffer.dtype)
        if buffer in self.shared:
            assert combine
            if not is_scattered:
                terms = select(mask, value, identity_of(combine, value.dtype))
                return store(buffer, place, FOLDS[combine](terms), combine)
            if combine is not add or buffer.dtype == BOOL:
                raise Unsuitable
            return emit(ADD_LANES, buffer, mask, value, *place, shape=self.shape)
        if buffer not in self.private and not is_scattered:
            raise Unsuitable
        old = cache(partial(self.load, buffer, place))
        if combine:
            value = combine.expanded(old(), value)
        if buffer in self.private:
            if not is_scattered:  # A whole vector is written, so that small buffers can live in registers.
                value = value if self.private[buffer] is mask else select(mask, value, old())
                mask = TRUE
            place = (*place, LANE)
        emit(STORE_LANES, buffer, mask, self.vector(value), *place, shape=self.shape)

    def open_accumulator(self, buffer: Var, combine: Elementwise) -> None:
        dtype = FLOAT if buffer.dtype.kind == "f" and combine is add else buffer.dtype
        own = self.values[buffer] = allocate((*buffer.shape, *self.shape), dtype, buffer.name, in_lanes=True)
        self.private[own] = TRUE
        with self.masked(TRUE):
            nest(buffer.shape, lambda at: self.store(own, at, identity_of(combine, dtype), None))

    def close_accumulator(self, buffer: Var, combine: Elementwise) -> None:
        def fold_in(at: Shape) -> None:
            store(buffer, at, cast(FOLDS[combine](self.load(self(buffer), at)), buffer.dtype), combine)

        nest(buffer.shape, fold_in)

    def check(self, node: Node, condition: Atom, values: Sequence[Atom]) -> None:
        failing = self.vector(self.mask & ~condition)

        def fail() -> None:
            first = reduce_min(select(failing, self.vector(LANE), self.shape[0]))
            check(FALSE, node.attrs["failure"], *(index(self.vector(value), [first], ()) for value in values))

        when(self.any(failing), fail)

    def branch(self, node: Node) -> Sequence[Atom]:
        condition = self(node.inputs[0])
        if any(out.is_buffer for out in node.outputs):
            raise Unsuitable

        def run(side: int, mask: Atom) -> list[Atom]:
            with self.masked(mask):
                return self.like(node.outputs, self.inline(node.blocks[side]))

        if not _differs(condition):
            return branch(condition, partial(run, 0, self.mask), partial(run, 1, self.mask))
        sides = []
        for side, mask in enumerate((self.mask & condition, self.mask & ~condition)):
            nodes = node.blocks[side].nodes
            is_pure = all(isinstance(n.op, Elementwise) for n in nodes)
            is_cheap = is_pure and cost.nominal_work(nodes) <= MAX_SPECULATED_COST
            unused = [self.vector(constant(0, out.dtype)) for out in node.outputs]
            sides.append(branch(TRUE if is_cheap else self.any(mask), partial(run, side, mask), unused.copy))
        return [select(condition, a, b) for a, b in zip(*sides, strict=True)]

    def like(self, variables: Iterable[Var], atoms: Iterable[Atom]) -> list[Atom]:
        """As vectors, where those variables may differ between lanes."""
        pairs = zip(variables, atoms, strict=True)
        return [self.vector(atom) if var in self.differing and not var.is_buffer else atom for var, atom in pairs]

    def loop(self, loop: Loop) -> Sequence[Atom]:
        head, inits = self(loop.head), self.like(loop.carries, self.all(loop.inits))
        counter, carries = Var(INT, name=loop.index.name), list(map(fresh_like, inits))
        step, trips, self.originals[counter] = use(counter), head, loop
        may_diverge = bool(loop.trips) or _differs(head) or loop.index in self.staggered
        diverges = may_diverge and loop.index in self.differing  # The lanes do not start and end together.
        if any(init.is_buffer and (diverges or init not in self.private) for init in inits if isinstance(init, Var)):
            raise Unsuitable
        if loop.index in self.staggered:
            step, trips = step - LANE, select(less(0, head), head + self.running - 1, 0)
        elif diverges and loop.trips:
            inits += [self.vector(ZERO), self.vector(self.mask & head)]
            carries += [fresh_like(inits[-2], "trips"), fresh_like(inits[-1], "running")]
            trips = self.any(inits[-1])
        elif diverges:
            trips = self.largest(head)
            step += (head - trips) * _counts_from_end(loop)

        with region() as inside:
            mask = self.mask
            if diverges:
                mask = carries[-1] if loop.trips else mask & self.is_within(step, head)
            self.private.update((carry, None) for carry in carries if carry.is_buffer)
            self.bind([loop.index, *loop.carries], [step, *map(use, carries)])
            with self.masked(mask):
                self.nodes(loop.nodes)
            nexts, again = self.like(loop.carries, self.all(loop.nexts)), loop.trips and self(loop.again)
            if diverges:
                nexts += [self.vector(step + 1)] * bool(loop.trips)
                nexts = [self.vector(select(mask, new, old)) for new, old in zip(nexts, carries, strict=False)]
            if diverges and loop.trips:
                nexts.append(self.vector(mask & again))
                again = self.any(nexts[-1])
        schedule = "" if not loop.trips and cost.is_small((trips,), UNROLLED_TRIPS) else "scalar"
        new = Loop(trips, inits, counter, carries, inside.nodes, nexts, again=again, schedule=schedule).emit()
        self.private.update((final, None) for final in new.finals if final.is_buffer)
        return [*map(use, new.finals), *[new.count] * bool(loop.trips)]

    def is_within(self, step: Poly, count: Poly) -> Atom:
        started = less_equal(0, self.operand(step)) if _differs(step) else TRUE
        return started & less(self.operand(step), self.operand(count))
