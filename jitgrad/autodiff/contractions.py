"""Before batching, find the products of a shared matrix with each lane's vector.

They are traced as sums of elementwise products, which fuse well. Over many lanes they are one matrix product.
"""

from collections.abc import Sequence

from jitgrad.autodiff.lanes import Lanes
from jitgrad.ir.blocks import build
from jitgrad.ir.builder import cursor
from jitgrad.ir.control import branch
from jitgrad.ir.cost import is_small
from jitgrad.ir.nodes import Block, Node, Program, defined_by
from jitgrad.ir.poly import AXES, ONE, ZERO, Poly, Shape, at, axes, flat_position, size_of, unravel
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom
from jitgrad.ops.arithmetic import equal, mul0, multiply
from jitgrad.ops.indexing import ADD_AT, INDEX, add_at, index
from jitgrad.ops.products import INLINE_PRODUCT, matmul
from jitgrad.ops.reductions import kept, reduce_sum


def expose_products(block: Block, lanes: Lanes) -> Block:
    return _Finder(lanes).program(Program("f", block)).body


def _used_axes(coordinates: Sequence[Poly]) -> set[int]:
    return {axis.number for c in coordinates for axis in c.leaves.intersection(AXES)}


class _Finder(Rewriter):
    def __init__(self, lanes: Lanes) -> None:
        super().__init__()
        self.lanes = lanes

    def node(self, node: Node) -> Sequence[Atom]:
        terms = node.inputs[node.op is ADD_AT] if node.op in (reduce_sum, ADD_AT) else None
        product = defined_by(terms, multiply) or defined_by(terms, mul0)
        if not product or product.result.dtype.kind != "f" or is_small(product.result.shape, INLINE_PRODUCT):
            return super().node(node)
        rank = len(product.result.shape)
        over = node.attrs["over"] if node.op is reduce_sum else sorted(set(range(rank)) - _used_axes(node.inputs[2:]))
        for own, shared in (product.inputs, product.inputs[::-1])[: 1 if product.op is mul0 else 2]:
            spread = defined_by(own, INDEX)
            if spread and self.lanes.differs(own) and shared.shape and not self.lanes.differs(shared):
                if 0 < len(over) < rank and _used_axes(spread.inputs[1:]) <= set(over):
                    return self.contracted(node, product, self.all(spread.inputs), self(shared), over)
        return super().node(node)

    def contracted(
        self, node: Node, product: Node, spread: Sequence[Atom], shared: Atom, over: Sequence[int]
    ) -> Sequence[Atom]:
        others = kept(range(len(shared.shape)), over)
        rows, depth = (tuple(shared.shape[axis] for axis in group) for group in (others, over))
        position = axes(len(rows))

        def placed(outer: Shape, inner: Shape) -> list[Poly]:
            return [c for _, c in sorted(zip((*others, *over), (*outer, *inner), strict=True))]

        def by_product() -> list[Atom]:
            i, j = axes(2)
            matrix = index(shared, placed(unravel(i, rows), unravel(j, depth)), (size_of(rows), size_of(depth)))
            vector = index(spread[0], at(spread[1:], placed(position, unravel(i, depth))), (size_of(depth), ONE))
            return [index(matmul(matrix, vector), (flat_position(position, rows), ZERO), rows)]

        def by_terms() -> list[Atom]:
            # Built apart from the terms outside the branch, which would otherwise have to be stored.
            terms = build((), lambda: [reduce_sum(mul0(index(spread[0], spread[1:], shared.shape), shared), over)])
            cursor.region.nodes += terms.nodes
            return list(terms.results)

        # A matrix product would not let a zero beat an infinite or missing value.
        is_safe = product.op is multiply
        (total,) = by_product() if is_safe else branch(equal(reduce_sum(shared * 0), 0), by_product, by_terms)
        if node.op is reduce_sum:
            return [total]
        return [
            add_at(self(node.inputs[0]), total, at(self.all(node.inputs[2:]), placed(position, (ZERO,) * len(over))))
        ]
