"""Run a block for many lanes at once: what `vmap` and Jacobians are made of.

A value that differs between lanes gains an axis. Where lanes go separate ways, as at a branch on
their own data, or a primitive has no rule here, that node runs in a loop over the lanes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from jitgrad.autodiff.contractions import expose_products
from jitgrad.autodiff.lanes import Lanes, Layout
from jitgrad.errors import TraceError
from jitgrad.ir.blocks import call, split
from jitgrad.ir.builder import emit, region
from jitgrad.ir.control import Loop
from jitgrad.ir.cost import is_small
from jitgrad.ir.dataflow import prune, slice_of
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.poly import AXES, INT, ONE, ZERO, Poly, Shape, axes, look_up, size_of, smaller, unravel
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, in_order, use, variables_in
from jitgrad.ops.elementwise import Elementwise, stretched
from jitgrad.ops.indexing import ADD_AT, INDEX, TABULATE, UPDATE, index, row, tabulate
from jitgrad.ops.products import INLINE_PRODUCT, matmul, transposed
from jitgrad.ops.reductions import Reduction, reduce_sum

TILE = 16  # Lanes that go through loops together, in vector registers.


def batch(block: Block, arguments: Sequence[Atom], count: Poly, effects_per_lane: bool) -> list[Atom]:
    """Emit `block` for each row of the arguments. A result that all lanes share gets no new axis."""
    block = prune(expose_products(block, Lanes(block, effects_per_lane)))
    lanes = Lanes(block, effects_per_lane)
    if any(lanes.differs(extent) for result in block.results for extent in result.shape):
        raise TraceError(
            "the shape of a result differs between the examples.", "Give it a fixed shape, padded if need be."
        )
    shared, own = ([], list(block.nodes)) if lanes.in_order else split(block.nodes, block.params)
    outer = Rewriter()
    outer.nodes(shared)
    varying = [result for result in block.results if lanes.differs(result)]
    common = [result for result in block.results if not lanes.differs(result)]
    layout = lanes.layout(own)
    whole = _Batcher(lanes, count, layout is not Layout.FIRST, outer.values)
    whole.bind(block.params, map(whole.from_front, arguments))
    if layout is Layout.LOOP:
        outputs = list(map(whole.to_front, whole.lane_by_lane(own, varying)))
    elif layout is Layout.TILES and not is_small((count,), TILE):
        outputs = _in_tiles(Block(block.params, tuple(own), tuple(varying)), arguments, count, lanes, outer)
    else:
        whole.nodes(own)
        return [whole.to_front(whole.lifted(r)) if lanes.differs(r) else whole(r) for r in block.results]
    found = dict(zip(varying, outputs, strict=True))
    found.update(zip(common, outer.inline(slice_of(own, common)), strict=True))
    return [found[result] for result in block.results]


def _in_tiles(block: Block, arguments: Sequence[Atom], count: Poly, lanes: Lanes, outer: Rewriter) -> list[Atom]:
    tile, width = Var(INT, name="tile"), Poly.of(TILE)
    batcher = _Batcher(lanes, width, True, outer.values)
    with region() as inside:
        for param, argument in zip(block.params, arguments, strict=True):
            *others, lane = axes(len(argument.shape))
            position = smaller(use(tile) * TILE + lane, count - 1)  # The last tile repeats a lane.
            batcher.bind([param], [index(argument, (position, *others), (*argument.shape[1:], width))])
        batcher.nodes(block.nodes)
        results = [batcher.lifted(result) for result in block.results]
    loop = Loop((count + TILE - 1) // TILE, (), tile, (), inside.nodes, (), results, [False] * len(results)).emit()
    outputs = []
    for stack in loop.stacks:
        lane, *others = axes(len(stack.shape) - 1)
        outputs.append(index(stack, (lane // TILE, *others, lane % TILE), (count, *stack.shape[1:-1])))
    return outputs


class _Batcher(Rewriter):
    """Binds each variable that differs between lanes to an array with the lanes first, or last."""

    def __init__(self, lanes: Lanes, count: Poly, last: bool, values: dict[Var, Atom]) -> None:
        super().__init__(values)
        self.lanes, self.count, self.last = lanes, count, last

    def with_lane(self, items: Iterable[Any], lane: Any) -> tuple[Any, ...]:
        return (*items, lane) if self.last else (lane, *items)

    def shape(self, shape: Shape) -> Shape:
        return self.with_lane(self.all(shape), self.count)

    def position(self, rank: int) -> tuple[Poly, Shape]:
        """The lane, and the place within it, in a lifted array."""
        every = axes(rank + 1)
        return (every[-1], every[:-1]) if self.last else (every[0], every[1:])

    def to_front(self, x: Atom) -> Atom:
        lane, *others = axes(len(x.shape))
        return index(x, (*others, lane), (x.shape[-1], *x.shape[:-1])) if self.last else x

    def from_front(self, x: Atom, last: bool = False) -> Atom:
        *others, lane = axes(len(x.shape))
        return index(x, (lane, *others), (*x.shape[1:], x.shape[0])) if self.last or last else x

    def coordinate(self, p: Poly, rank: int) -> Poly:
        lane, place = self.position(rank)
        values: dict[Any, Any] = dict(zip(AXES, place, strict=False))
        for var in variables_in([p]):
            is_number = self.lanes.differs(var) and not var.shape
            values[var] = look_up(self.values[var], [lane]) if is_number else self(use(var))

        def lookup(array: Var, where: Shape) -> Poly:
            return look_up(array, self.with_lane(where, lane) if len(array.shape) > len(where) else where)

        return p.substitute(values, lookup)

    def coordinates(self, polys: Iterable[Poly], rank: int, with_lane: bool = True) -> Shape:
        place = tuple(self.coordinate(p, rank) for p in polys)
        return self.with_lane(place, self.position(rank)[0]) if with_lane else place

    def lifted(self, atom: Atom) -> Atom:
        if isinstance(atom, Poly):
            return tabulate(self.coordinate(atom, 0), (self.count,))
        if self.lanes.differs(atom):
            return self.values[atom]
        return index(self(atom), self.position(len(atom.shape))[1], self.shape(atom.shape))

    def node(self, node: Node) -> Sequence[Atom]:
        if not any(map(self.lanes.differs, node.free)):
            return super().node(node)
        if node in self.lanes.divergent:
            return self.lane_by_lane([node], list(map(use, node.outputs)))
        if node.blocks:
            return super().node(node)
        if (result := self.primitive(node)) is None:
            return self.lane_by_lane([node], list(map(use, node.outputs)))
        return [result]

    def primitive(self, node: Node) -> Atom | None:
        op, inputs, shape = node.op, node.inputs, node.outputs[0].shape if node.outputs else ()
        if isinstance(op, Elementwise):
            operands = [self.spread(x, shape) if x.shape or self.lanes.differs(x) else self(x) for x in inputs]
            return stretched(emit(op, *operands, **node.attrs), self.shape(shape))
        if op is TABULATE:
            return tabulate(self.coordinate(inputs[0], len(shape)), self.shape(shape))
        if op is INDEX:
            differs = self.lanes.differs(inputs[0])
            source = self.lifted(inputs[0]) if differs else self(inputs[0])
            return index(source, self.coordinates(inputs[1:], len(shape), differs), self.shape(shape))
        if op in (UPDATE, ADD_AT):
            place = self.coordinates(inputs[2:], len(inputs[1].shape))
            return emit(op, self.lifted(inputs[0]), self.lifted(inputs[1]), *place, **node.attrs)
        if isinstance(op, Reduction):
            return op(self.lifted(inputs[0]), (axis + (not self.last) for axis in node.attrs["over"]))
        return self.product(*inputs) if op is matmul else None

    def spread(self, x: Atom, shape: Shape) -> Atom:
        return self.lifted(x) if x.shape else index(self.lifted(x), self.position(len(shape))[:1], self.shape(shape))

    def product(self, a: Atom, b: Atom) -> Atom:
        *stack, m, k = a.shape
        n = b.shape[-1]
        differs = [self.lanes.differs(x) for x in (a, b)]
        if self.last and (is_small((m, k, n), INLINE_PRODUCT) or (ONE in (m, k, n) and all(differs))):
            *outer, i, inner, j, lane = axes(len(stack) + 4)
            shape = self.shape((*stack, m, k, n))
            left, right = (
                index(self.lifted(x), (*outer, *at, lane), shape) for x, at in ((a, (i, inner)), (b, (inner, j)))
            )
            return reduce_sum(left * right, [len(stack) + 1])
        if all(differs) or stack or (is_small((m, k, n), INLINE_PRODUCT) and ONE not in (m, n)):
            return self.from_front(matmul(*(self.to_front(self.lifted(x)) for x in (a, b))))
        if differs[0]:
            return self.from_front(_rows_times(self.to_front(self.lifted(a)), self(b)))
        return self.from_front(transposed(_rows_times(transposed(self.to_front(self.lifted(b))), transposed(self(a)))))

    def lane_by_lane(self, nodes: Sequence[Node], results: Sequence[Atom]) -> list[Atom]:
        block, lane = Block((), tuple(nodes), tuple(results)), Var(INT, name="lane")
        with region() as inside:
            free = in_order(block.free)
            given = [
                row(self.to_front(self.values[v]), use(lane)) if self.lanes.differs(v) else self(use(v)) for v in free
            ]
            rows = call(replace(block, params=tuple(free)), given)
        loop = Loop(self.count, (), lane, (), inside.nodes, (), rows, [False] * len(rows)).emit()
        return list(map(self.from_front, loop.stacks))

    def fresh(self, var: Var) -> Var:
        if not self.lanes.differs(var):
            return super().fresh(var)
        self.values[var] = new = Var(var.dtype, self.shape(var.shape), var.name)
        return new

    def like(self, variables: Iterable[Var], atoms: Iterable[Atom]) -> list[Atom]:
        pairs = zip(variables, atoms, strict=True)
        return [self.lifted(atom) if self.lanes.differs(var) else self(atom) for var, atom in pairs]

    def loop(self, loop: Loop) -> Sequence[Atom]:
        head, inits = self(loop.head), self.like(loop.carries, loop.inits)
        counter, carries = self.fresh(loop.index), list(map(self.fresh, loop.carries))
        totals = [Var(INT, name="total") for _ in loop.totals]
        with region() as inside:
            self.nodes(loop.nodes)
            nexts, collected = self.like(loop.carries, loop.nexts), self.like(loop.stacks, loop.collected)
            ragged = [k for k, is_ragged in enumerate(loop.ragged) if is_ragged]
            for total, k in zip(totals, ragged, strict=True):
                nexts.append(use(total) + size_of(self.all(loop.collected[k].shape)))
                if self.lanes.differs(loop.stacks[k]) and not self.last:
                    collected[k] = self.from_front(collected[k], last=True)
        again = None if loop.again is None else self(loop.again)
        inits += [ZERO] * len(totals)
        new = Loop(head, inits, counter, [*carries, *totals], inside.nodes, nexts, collected, loop.ragged, again).emit()
        sizes = list(map(use, new.finals[len(carries) :]))
        stacks: list[Atom] = []
        for k, (old, stack) in enumerate(zip(loop.stacks, new.stacks, strict=True)):
            lane, (step, *others) = self.position(len(old.shape))
            if loop.ragged[k] and self.lanes.differs(old):
                stack = index(stack, [step * self.count + lane], self.with_lane([sizes[ragged.index(k)]], self.count))
            elif loop.ragged[k]:
                stack = index(stack, axes(1), (sizes[ragged.index(k)],))
            elif self.lanes.differs(old) and not self.last:
                stack = index(stack, (step, lane, *others), (self.count, stack.shape[0], *stack.shape[2:]))
            stacks.append(stack)
        return [*map(use, new.finals[: len(carries)]), *stacks, *sizes, *[new.count] * bool(new.trips)]

    def branch(self, node: Node) -> Sequence[Atom]:
        arms = (replace(arm, results=tuple(map(_Like, node.outputs, arm.results, strict=False))) for arm in node.blocks)
        return super().branch(replace(node, blocks=tuple(arms)))

    def __call__(self, atom: Any) -> Atom:
        return self.like([atom.var], [atom.value])[0] if isinstance(atom, _Like) else super().__call__(atom)


class _Like:
    """An arm's result, which is lifted if the other arm's is."""

    def __init__(self, var: Var, value: Atom) -> None:
        self.var, self.value = var, value


def _rows_times(stack: Atom, matrix: Atom) -> Atom:
    """Each matrix of a stack times one matrix, as a single product."""
    count, rows, depth = stack.shape
    lane, i, j = axes(3)
    tall = index(stack, (*unravel(axes(2)[0], (count, rows)), axes(2)[1]), (count * rows, depth))
    return index(matmul(tall, matrix), (lane * rows + i, j), (count, rows, matrix.shape[1]))
