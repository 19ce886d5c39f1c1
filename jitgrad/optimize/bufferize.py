"""Lower an array program to loops over buffers.

A view, or an elementwise result with one use, is never stored: its consumer computes the elements.
A write happens in place when nothing needs the old array afterwards, and whatever unstored value
still reads that array is stored first.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from jitgrad.ir import cost
from jitgrad.ir.builder import append, cursor, emit, located, region
from jitgrad.ir.control import IF, Loop, branch_node, is_loop
from jitgrad.ir.nodes import Block, Node, Program, defined_by
from jitgrad.ir.poly import AXES, INT, ZERO, Poly, Shape, axes, flat_position, size_of
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, called, constant, fresh_like, in_order, use, variables_in
from jitgrad.ops.buffers import ALLOCATE, GROW, allocate
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.indexing import INDEX
from jitgrad.optimize.storage import MANY, Held, Place, count_uses, loop_nest, overwritten

CHEAP = 4  # Operations per element that are better repeated than stored, if the operands are smaller.
MAX_INLINED = 120


@dataclass
class _Frame:
    """Progress through one block. It may overwrite the arrays that it `owns`."""

    block: Block
    owns: set[Var]
    is_reused: bool  # At its end, values may be copied into the buffers that it started with.
    step: int = 0
    last_use: dict[Var, int] = field(init=False)
    uses: Counter[Var] = field(init=False)

    def __post_init__(self) -> None:
        readers = [*(node.free for node in self.block.nodes), variables_in(self.block.results)]
        self.last_use = {var: step for step, variables in enumerate(readers) for var in variables}
        self.uses = count_uses(self.block)


class Memory:
    """What a primitive's `lower` works with. It takes operands of the array program and gives lowered ones."""

    frame: _Frame

    def __init__(self) -> None:
        self.scalars = Rewriter()
        self.arrays: dict[Var, Held] = {}
        self.destinations: dict[Var, Place] = {}
        self.computed: dict[Any, Atom] | None = None

    def shape(self, shape: Iterable[Poly]) -> Shape:
        return self.scalars.all(shape)

    def read(self, atom: Atom, position: Sequence[Poly] = ()) -> Atom:
        if isinstance(atom, Poly):
            return atom.substitute(ChainMap(dict(zip(AXES, position, strict=False)), self.scalars.values), self.read)
        return self.element(self.arrays[atom], position) if atom.shape else self.scalars(atom)

    def element(self, held: Held, position: Sequence[Poly]) -> Atom:
        key, known = (held, *position), {} if self.computed is None else self.computed
        if key not in known:
            if held.compute:
                known[key] = held.compute(position)
            elif held.place:
                known[key] = held.place.load(position)
            else:  # The contents are undefined.
                known[key] = constant(0, held.var.dtype)
        return known[key]

    def nest(self, shape: Shape, body: Callable[[Shape], object], in_order: bool = False) -> None:
        self.computed = {}
        loop_nest(self.shape(shape), body, in_order)
        self.computed = None

    def new(self, var: Var) -> Place:
        return self.destinations.get(var) or self.new_dense(var)

    def new_dense(self, var: Var) -> Place:
        return Place.whole(allocate(self.shape(var.shape), var.dtype, var.name))

    def dense(self, var: Var) -> Var:
        """A buffer that holds just this array, to be read."""
        held = self.arrays[var]
        is_whole = held.is_stored and held.place and held.place.buffer.shape == held.shape
        return self.place_of(held if is_whole else self.copied(held)).buffer

    def define(self, var: Var, place: Place, owned: bool = True) -> None:
        if not var.shape:
            return self.scalars.bind([var], [place.load(())])
        self.arrays[var] = Held(var, self.shape(var.shape), place)
        if owned and place != self.destinations.get(var):
            self.frame.owns.add(var)

    def define_undefined(self, var: Var) -> None:
        self.arrays[var] = Held(var, self.shape(var.shape))

    def define_by_element(self, node: Node) -> None:
        (out,) = node.outputs
        if not out.shape:
            return self.scalars.bind([out], [node.op.element(node, self.read, ())])
        operands = [self.arrays[var] for var in in_order(node.free) if var.shape]
        work = (node.op.cost if isinstance(node.op, Elementwise) else 0) + sum(operand.cost for operand in operands)

        def compute(position: Sequence[Poly]) -> Atom:
            with located(node.location):
                return called(out.name, node.op.element(node, self.read, position))

        held = self.arrays[out] = Held(out, self.shape(out.shape), None, compute, operands, work)
        for operand in operands:
            operand.dependents.append(held)
        if isinstance(node.op, Elementwise):
            uses, size = self.frame.uses[out], cost.nominal_size(held.shape)
            expands = all(4 * cost.nominal_size(source.shape) < size for source in held.sources())
            is_cheap = work <= CHEAP and (expands or len(held.sources()) == 1)
            if work > MAX_INLINED or (uses > 1 and not (is_cheap and uses < MANY)):
                self.materialise(held)
        elif node.op is INDEX and len(operands) == 1 and node.inputs[0].shape and operands[0].place:
            held.place = operands[0].place.through(self.shape(node.inputs[1:]))

    def copy(self, held: Held, target: Place) -> Place:
        if held.place or held.compute:
            maker = held.var.node if held.compute else None
            with located(maker.location if maker else cursor.location):
                self.nest(held.shape, lambda position: target.store(position, self.element(held, position)))
        return target

    def copied(self, held: Held) -> Held:
        buffer = allocate(held.shape, held.var.dtype, held.var.name)
        return Held(held.var, held.shape, self.copy(held, Place.whole(buffer)))

    def materialise(self, held: Held) -> None:
        place = self.copy(held, self.new(held.var))
        held.place, held.compute, held.operands, held.cost = place, None, (), 0
        self.forget_views_of(held)
        if held.var not in self.destinations:
            self.frame.owns.add(held.var)

    def forget_views_of(self, held: Held) -> None:
        for dependent in held.dependents:
            if dependent.compute and dependent.place:
                dependent.place = None
                self.forget_views_of(dependent)

    def matrices(self, var: Var) -> Place:
        """The array in a form that BLAS can read."""
        held = self.arrays[var]
        if held.place and held.place.suits_blas(held.shape):
            return held.place
        *batch, i, j = axes(len(var.shape))
        if (view := defined_by(var, INDEX)) and view.inputs[1:] == (*batch, j, i):  # Copied as it lies, not turned.
            turned = allocate((*held.shape[:-2], *held.shape[:-3:-1]), var.dtype, var.name)
            return self.copy(held, Place(turned, (*batch, j, i)))
        return self.copy(held, Place.whole(allocate(held.shape, var.dtype, var.name)))

    def unturned(self, var: Var) -> tuple[Var, bool]:
        """A buffer that holds just this stack of matrices or their transposes, and whether it is the latter."""
        held, (*batch, i, j) = self.arrays[var], axes(len(var.shape))
        turned = (*held.shape[:-2], *held.shape[:-3:-1])
        if held.place and held.place.coordinates == (*batch, j, i) and held.place.buffer.shape == turned:
            return held.place.buffer, True
        return self.dense(var), False

    def is_free_to_overwrite(self, var: Var) -> bool:
        frame = self.frame
        return var in frame.owns and self.arrays[var].is_stored and frame.last_use[var] == frame.step

    def release(self, var: Var) -> None:
        """Store every value that is still wanted and would otherwise read this array."""
        seen, pending = set(), list(self.arrays[var].dependents)
        while pending:
            if (held := pending.pop()) not in seen:
                seen.add(held)
                pending += held.dependents if held.compute else ()
        for held in sorted(seen, key=lambda held: held.var.key):
            if self.frame.last_use.get(held.var, -1) >= self.frame.step and self.arrays[var] in held.sources():
                self.materialise(held)

    def take(self, var: Var) -> Place:
        """A buffer with the array's contents, which the current node may overwrite."""
        node = self.frame.block.nodes[self.frame.step]
        mentions = sum(var in variables_in([atom]) for atom in node.inputs) + sum(var in b.free for b in node.blocks)
        if mentions == 1 and self.is_free_to_overwrite(var):
            self.release(var)
            return self.place_of(self.arrays[var])
        return self.place_of(self.copied(self.arrays[var]))

    @staticmethod
    def place_of(held: Held) -> Place:
        assert held.place
        return held.place

    def settle(self, targets: Sequence[Place], sources: Sequence[Held]) -> None:
        """Assign all the sources to their targets at once."""
        moves = [(t, s) for t, s in zip(targets, sources, strict=True) if not (s.is_stored and s.place == t)]
        while moves:
            moves = [(t, self.copied(s) if s.reads(moves[0][0].buffer) else s) for t, s in moves]
            target, source = moves.pop(0)
            self.copy(source, target)

    @contextmanager
    def entering(self, block: Block, owns: Iterable[Var], is_reused: bool = True) -> Iterator[None]:
        outer, self.frame = getattr(self, "frame", None), _Frame(block, set(owns), is_reused)
        yield
        self.frame = outer  # type: ignore[assignment]

    def run(self) -> None:
        frame = self.frame
        for step, node in enumerate(frame.block.nodes):
            frame.step = step
            with located(node.location):
                if node.op is IF:
                    self.lower_branch(node)
                elif is_loop(node):
                    self.lower_loop(Loop.of(node), node.blocks[0])
                else:
                    node.op.lower(node, self)
        frame.step = len(frame.block.nodes)

    def lower_branch(self, node: Node) -> None:
        wanted = {atom for arm in node.blocks for atom in overwritten(arm)}
        lent = [var for var in in_order(node.free) if var in wanted and var.shape and self.is_free_to_overwrite(var)]
        for var in lent:
            self.release(var)
        spare = [self.place_of(self.arrays[var]) for var in lent]
        arms, results = [], []
        for block in node.blocks:
            with region() as inside, self.entering(block, lent):
                self.run()
                results.append([self.arrays[r] if r.shape else self.read(r) for r in block.results])
            arms.append(inside)

        # An array result goes where one arm already has it. If its shape depends on the arm, each arm allocates.
        targets: dict[int, Place] = {}
        for k, out in enumerate(node.outputs):
            if out.shape and variables_in(out.shape).isdisjoint(node.outputs):
                there = [self.place_of(side[k]) for side in results if side[k].is_stored and side[k].place in spare]
                spare = [place for place in spare if place not in there[:1]]
                targets[k] = there[0] if there else self.new(out)
        passed = [k for k in range(len(node.outputs)) if k not in targets]
        blocks = []
        for inside, side in zip(arms, results, strict=True):
            with region(resume=inside):
                values = [
                    self.place_of(self.copied(side[k])).buffer if node.outputs[k].shape else side[k] for k in passed
                ]
                self.settle(list(targets.values()), [side[k] for k in targets])
            blocks.append(inside.finish((), values))
        outputs = dict(zip(passed, append(branch_node(self.read(node.inputs[0]), blocks)), strict=False))
        for k, out in sorted(enumerate(node.outputs), key=lambda pair: len(pair[1].shape)):
            if out.shape:
                self.define(out, targets.get(k) or Place.whole(outputs[k]), owned=k in targets)
            else:
                self.scalars.bind([out], [outputs[k]])

    def lower_loop(self, loop: Loop, body: Block) -> None:
        inits = [self.take(init).buffer if init.shape else self.read(init) for init in loop.inits]
        carries = [fresh_like(init, carry.name) for init, carry in zip(inits, loop.carries, strict=True)]
        for init, carry in zip(inits, carries, strict=True):
            if defined_by(init, ALLOCATE):
                init.name = carry.name
        index, offsets = self.scalars.fresh(loop.index), [Var(INT, name="offset") for _ in loop.totals]
        stacks = [self.new_stack(loop, k) for k in range(len(loop.stacks))]
        # A carry goes on its tape first, so that the body can then overwrite it.
        early = [
            k for k, value in enumerate(loop.collected) if value in loop.carries and value.shape and not loop.ragged[k]
        ]
        taped = {len(loop.nexts) + k for k in early}
        body = replace(body, results=tuple(result for k, result in enumerate(body.results) if k not in taped))
        with region() as inside, self.entering(body, ()):
            for old, carry in zip(loop.carries, carries, strict=True):
                if old.shape:
                    self.define(old, Place.whole(carry))
                else:
                    self.scalars.bind([old], [use(carry)])
            rows = self.open_rows(loop, stacks, use(index))
            for k in early:
                self.copy(self.arrays[loop.collected[k]], rows[k])
            self.run()
            ends = self.fill_rows(loop, stacks, rows, offsets, early)
            again = None if loop.again is None else self.read(loop.again)
            nexts = self.hand_on(loop, carries)
        new = Loop(
            self.read(loop.head),
            [*inits, *[ZERO] * len(offsets)],
            index,
            [*carries, *offsets],
            inside.nodes,
            [*nexts, *ends],
            again=again,
        ).emit()
        self.scalars.bind(loop.totals, map(use, new.finals[len(carries) :]))
        if loop.trips:
            self.scalars.bind([loop.trips], [new.count])
        for old, init, carry, following, final in zip(loop.finals, inits, carries, nexts, new.finals, strict=False):
            if not old.shape:
                self.scalars.bind([old], [use(final)])
            elif following is carry:
                self.define(old, Place.whole(init))
            else:
                # Which buffer this is depends on the trip count, so it must not outlive any of them.
                self.define(old, Place.whole(final), owned=False)
                if self.frame.is_reused:
                    self.materialise(self.arrays[old])
        for old, place in zip(loop.stacks, stacks, strict=True):
            self.define(old, place, owned=not _is_growable(place))

    def new_stack(self, loop: Loop, k: int) -> Place:
        stack = loop.stacks[k]
        if not loop.trips and not loop.ragged[k]:
            return self.new(stack)
        return Place.whole(allocate((ZERO, *self.shape(stack.shape[1:])), stack.dtype, stack.name, growable=True))

    def open_rows(self, loop: Loop, stacks: Sequence[Place], index: Poly) -> dict[int, Place]:
        """Where this iteration's stacked values go. One that the body computes is computed there."""
        rows = {}
        for k, (value, stack) in enumerate(zip(loop.collected, stacks, strict=True)):
            if not loop.ragged[k]:
                if loop.trips:
                    emit(GROW, stack.buffer, index + 1)
                rows[k] = stack.through((index, *axes(len(value.shape))))
                if value.shape and value in self.frame.block.defined and value not in loop.carries:
                    self.destinations.setdefault(value, rows[k])
        return rows

    def fill_rows(
        self, loop: Loop, stacks: Sequence[Place], rows: dict[int, Place], offsets: Sequence[Var], filled: Sequence[int]
    ) -> list[Poly]:
        """Returns where each ragged output now ends."""
        ends: list[Poly] = []
        for k, value in enumerate(loop.collected):
            target = rows.get(k)
            if target is None:
                shape, start = self.shape(value.shape), use(offsets[len(ends)])
                ends.append(start + size_of(shape))
                emit(GROW, stacks[k].buffer, ends[-1])
                target = stacks[k].through([start + flat_position(axes(len(shape)), shape)])
            if not value.shape:
                target.store((), self.read(value))
            elif k not in filled and not (self.arrays[value].is_stored and self.arrays[value].place == target):
                self.copy(self.arrays[value], target)
        return ends

    def hand_on(self, loop: Loop, carries: Sequence[Var]) -> list[Atom]:
        """The next carries. Large arrays that trade places trade buffers; the rest are copied into one."""
        nexts = {k: self.read(atom) for k, atom in enumerate(loop.nexts) if not atom.shape}
        sources = {k: self.arrays[atom] for k, atom in enumerate(loop.nexts) if atom.shape}
        spare = [carries[k] for k in sources]
        for own_first in (True, False):
            for k, held in sources.items():
                buffer = held.place.buffer if held.is_stored and held.place else None
                fits = buffer is carries[k] if own_first else not cost.is_small(held.shape)
                if k not in nexts and fits and buffer in spare and _same_type(buffer, carries[k]):
                    nexts[k] = spare.pop(spare.index(buffer))
        for k in sorted(sources.keys() - nexts.keys(), key=lambda k: carries[k] not in spare):
            buffer = carries[k] if carries[k] in spare else next(b for b in spare if _same_type(b, carries[k]))
            nexts[k] = spare.pop(spare.index(buffer))
        self.settle([Place.whole(nexts[k]) for k in sources], list(sources.values()))
        return [nexts[k] for k in range(len(carries))]


def _same_type(a: Any, b: Var) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape)


def _is_growable(place: Place) -> bool:
    return bool(place.buffer.node and place.buffer.node.attrs.get("growable"))


def bufferize(program: Program) -> Program:
    """Array parameters and results become buffers. Each result has an allocation of its own."""
    memory, body = Memory(), program.body
    returned = len(body.results) - len(program.write_backs)
    written = {body.params[k] for k in program.write_backs}

    def parameter(old: Var) -> Var:
        if not old.shape and old not in written:
            return memory.scalars.fresh(old)
        buffer = Var(old.dtype, memory.shape(old.shape), old.name, is_buffer=True)
        memory.define(old, Place.whole(buffer), owned=old in written)
        return buffer

    with region(isolated=True) as inside, memory.entering(body, (), bool(written)):
        params = memory.scalars.fresh_params(body.params, parameter)
        memory.run()
        results: list[Atom] = []
        for result in body.results[:returned]:
            held = memory.arrays.get(result)
            if held and (result not in memory.frame.owns or memory.place_of(held).buffer in (*params, *results)):
                held = memory.copied(held)
            results.append(memory.place_of(held).buffer if held else memory.read(result))
        stored = list(zip((Place.whole(params[k]) for k in program.write_backs), body.results[returned:], strict=True))
        memory.settle([place for place, r in stored if r.shape], [memory.arrays[r] for _, r in stored if r.shape])
        for place, result in stored:
            if not result.shape:
                place.store((), memory.read(result))
    return replace(program, body=inside.finish(params, results))
