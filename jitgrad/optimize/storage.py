"""How an array value is held during bufferisation: in a buffer, or as a recipe for its elements."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from jitgrad.ir.builder import append, region
from jitgrad.ir.control import IF, Loop, is_loop
from jitgrad.ir.cost import is_small
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.poly import AXES, INT, ZERO, Opaque, Poly, Shape, at, axes
from jitgrad.ir.values import Atom, Var, use
from jitgrad.ops.buffers import LOAD, STORE, load, store
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.products import blas_layout

MANY = 100
UNROLLED_NEST = 8


@dataclass(frozen=True)
class Place:
    """An array in a buffer. `coordinates` says where each of its positions is."""

    buffer: Var
    coordinates: Shape

    @staticmethod
    def whole(buffer: Var) -> Place:
        return Place(buffer, axes(len(buffer.shape)))

    def through(self, coordinates: Iterable[Poly]) -> Place:
        return Place(self.buffer, at(self.coordinates, coordinates))

    def load(self, position: Iterable[Poly]) -> Atom:
        return load(self.buffer, at(self.coordinates, position))

    def store(self, position: Iterable[Poly], value: Atom, combine: Elementwise | None = None) -> None:
        store(self.buffer, at(self.coordinates, position), value, combine)

    def matrix(self, batch: Shape) -> tuple[Var, Poly, Poly, bool] | None:
        """The buffer, offset, leading dimension and transposition that BLAS would need, if there are such."""
        layout = blas_layout(self.buffer, at(self.coordinates, (*batch, *axes(2))))
        return layout and (self.buffer, *layout)

    def suits_blas(self, shape: Shape) -> bool:
        """Whether the last two axes have a unit stride and a leading dimension that keeps the rows apart."""
        batch = axes(len(shape) + 2)[2 : len(shape)]
        if (found := self.matrix(batch)) is None:
            return False
        leading, flipped = found[2:]
        *others, last = at(self.coordinates, (*batch, *axes(2)))
        within_rows = last.slope(AXES[not flipped]) == 1 and last.slope(AXES[flipped]) == 0
        steps = [c.slope(AXES[flipped]) for c in others if not c.leaves.isdisjoint(AXES[:2])]
        return leading == shape[-2 if flipped else -1] or (within_rows and steps == [1])


@dataclass(eq=False)
class Held:
    """With neither `place` nor `compute`, the contents are undefined. A view has both."""

    var: Var
    shape: Shape
    place: Place | None = None
    compute: Callable[[Sequence[Poly]], Atom] | None = None
    operands: Sequence[Held] = ()
    cost: int = 0
    dependents: list[Held] = field(default_factory=list)

    @property
    def is_stored(self) -> bool:
        return self.place is not None and self.compute is None

    def sources(self) -> set[Held]:
        """The stored arrays that reading this one reads."""
        seen, pending = {self}, [self]
        while pending:
            fresh = [operand for operand in pending.pop().operands if operand not in seen]
            seen.update(fresh)
            pending += fresh
        return {held for held in seen if held.is_stored}

    def reads(self, buffer: Var) -> bool:
        return any(source.place and source.place.buffer is buffer for source in self.sources())


def count_uses(block: Block) -> Counter[Var]:
    """Roughly how many times each element of an array would be computed if it were never stored."""
    uses: Counter[Var] = Counter(result for result in block.results if isinstance(result, Var))
    for node in reversed(block.nodes):
        weight = 1
        if node.op.name == "index":
            (out,), coordinates = node.outputs, node.inputs[1:]
            # Through a division or a gather, elements are cheap to load but not to compute.
            plain = {factor for c in coordinates for factor in c.factors}
            plain -= {leaf for factor in plain if isinstance(factor, Opaque) for leaf in Poly.of(factor).leaves}
            repeats = any(axis not in plain and extent != 1 for axis, extent in zip(AXES, out.shape, strict=False))
            weight = max(uses[out], 1) * (MANY if repeats else 1) if out.shape else 1
        uses.update(dict.fromkeys(node.free, weight))
        uses.update({var: MANY for inner in node.blocks for var in inner.free})
    return uses


def overwritten(block: Block) -> Iterator[Atom]:
    """The arrays whose buffers the block might like to keep for itself."""
    yield from block.results
    for node in block.nodes:
        if node.op is IF:
            for arm in node.blocks:
                yield from overwritten(arm)
        elif is_loop(node) or node.op.name in ("update", "add_at", "add_product"):
            yield from node.inputs[1:] if node.blocks else node.inputs[:1]


def loop_nest(shape: Shape, body: Callable[[Shape], object], in_order: bool = False) -> None:
    """Emit `body` for every position, with the axis that is contiguous in memory innermost."""
    if is_small(shape, UNROLLED_NEST):
        for position in product(*(range(extent.constant or 0) for extent in shape)):
            body(tuple(map(Poly.of, position)))
        return
    indices = {axis: Var(INT, name="ijk"[min(axis, 2)]) for axis, extent in enumerate(shape) if extent != 1}
    with region() as inside:
        body(tuple(use(indices[axis]) if axis in indices else ZERO for axis in range(len(shape))))
    nodes: Sequence[Node] = inside.nodes
    outwardness: Counter[Var] = Counter()
    for node in () if in_order else nodes:
        if node.op in (LOAD, STORE):
            coordinates = node.inputs[2:] if node.op is STORE else node.inputs[1:]
            moving = [c.leaves & set(indices.values()) for c in coordinates]
            for depth, found in enumerate(reversed([found for found in moving if found])):
                outwardness.update(dict.fromkeys(found, depth))
    for axis in sorted(indices, key=lambda axis: (outwardness[indices[axis]], -axis)):
        nodes = [Loop(shape[axis], (), indices[axis], (), nodes, ()).node()]
    append(nodes[0])
