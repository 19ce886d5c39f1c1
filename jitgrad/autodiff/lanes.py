"""What differs between the lanes of a batch, and how they are best laid out."""

import enum
from collections.abc import Sequence

from jitgrad.ir import cost
from jitgrad.ir.control import is_loop
from jitgrad.ir.dataflow import dependents, tests_of
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.ir.values import Atom, Var, variables_in
from jitgrad.ops.products import INLINE_PRODUCT, matmul


class Layout(enum.Enum):
    FIRST = "all lanes at once, along a first axis"
    LAST = "all lanes at once, along a last axis"
    TILES = "a few lanes at a time, along a last axis"
    LOOP = "one lane at a time"


class Lanes:
    """The block's parameters differ between lanes. A `divergent` node must run lane by lane."""

    def __init__(self, block: Block, effects_per_lane: bool) -> None:
        ordered = [node for node in walk(block.nodes) if node.is_ordered and effects_per_lane]
        self.in_order = bool(ordered)
        self.divergent: set[Node] = set()
        roots = {*block.params, *(out for node in ordered if not node.blocks for out in node.outputs)}
        while True:
            self.varying: set[Var] = dependents(block.nodes, roots)
            found = [n for n in walk(block.nodes) if n.blocks and n not in self.divergent and self.diverges(n)]
            if not found:
                break
            self.divergent.update(found)
            roots.update(out for node in found for out in node.outputs)

    def differs(self, atom: Atom) -> bool:
        return not self.varying.isdisjoint(variables_in([atom]))

    def is_ragged(self, nodes: Sequence[Node]) -> bool:
        return any(self.differs(extent) for node in nodes for out in node.outputs for extent in out.shape)

    def diverges(self, node: Node) -> bool:
        inner = [child for block in node.blocks for child in block.nodes]
        # Gathering the lanes of a large array on every iteration would cost more than the loop itself.
        copies = any(
            not cost.is_small(out.shape) for child in inner if child in self.divergent for out in child.outputs
        )
        return any(map(self.differs, tests_of(node))) or self.is_ragged(inner) or copies

    def layout(self, nodes: Sequence[Node]) -> Layout:
        if self.in_order or self.is_ragged(nodes):
            return Layout.LOOP
        every = [node for node in walk(nodes) if any(map(self.differs, node.outputs))]
        has_products = any(
            node.op is matmul
            and not all(map(self.differs, node.inputs))
            and not cost.is_small((*node.inputs[0].shape, node.outputs[0].shape[-1]), INLINE_PRODUCT)
            for node in every
        )
        loops = [node for node in every if is_loop(node)]
        if has_products or not loops:
            return Layout.FIRST
        if any(node.is_ordered for node in nodes):
            return Layout.LAST
        together = [node for node in nodes if node.blocks and node not in self.divergent]
        return Layout.TILES if together else Layout.LOOP
