"""Passes on matrix products.

A product is lowered as a loop over rows, so that it fuses with the loops around it and its operands shrink
to a row. Such a loop is finally cut into tiles, and each product then takes a whole tile of rows at once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from jitgrad.ir.builder import emit, region
from jitgrad.ir.control import Loop, is_loop
from jitgrad.ir.cost import is_small
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Node, Program, defined_by, walk
from jitgrad.ir.poly import ONE, ZERO, Poly, Shape, at, axes, larger, size_of
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, variables_in
from jitgrad.ops.arithmetic import add, named
from jitgrad.ops.buffers import ALLOCATE
from jitgrad.ops.indexing import ADD_AT, INDEX, inverse
from jitgrad.ops.products import ADD_PRODUCT, GEMM, is_for_blas, matmul, row_products
from jitgrad.optimize.tiles import emit_tiled

LEAST_ROWS = 16
TILE_BYTES = 2**16


class _Accumulator(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        nodes = list(walk(program.body.nodes))
        blocks = [program.body, *(block for node in nodes for block in node.blocks)]
        operands = [*(x for node in nodes for x in node.inputs), *(x for block in blocks for x in block.results)]
        self.uses = Counter(var for x in operands for var in variables_in([x]))
        self.homes = {var: block for block in blocks for var in block.defined}
        self.carries = {carry for node in nodes if is_loop(node) for carry in node.blocks[0].params}

    def product_in(self, term: Atom, total: Var, place: Shape) -> tuple[Node, Shape] | None:
        """The product that nothing but this sum needs, and where each of its elements goes."""
        if self.uses[term] != 1 or self.homes[term] is not self.homes[total]:
            return None
        if (view := defined_by(term, INDEX)) and (back := inverse(view.inputs[1:], term.shape, view.inputs[0].shape)):
            return self.product_in(view.inputs[0], total, at(place, back))
        product = defined_by(term, matmul)
        return (product, place) if product and is_for_blas(*product.inputs) else None

    def node(self, node: Node) -> Sequence[Atom]:
        sums = []
        if node.op is ADD_AT:
            sums = [(*node.inputs[:2], node.inputs[2:])]
        elif node.op is add:
            # Other operands are better added by whatever reads the sum.
            pairs = ((x, term) for x, term in (node.inputs, node.inputs[::-1]) if self.is_in_memory(x))
            sums = [(x, term, axes(len(x.shape))) for x, term in pairs]
        for x, term, place in sums:
            if found := self.product_in(term, node.outputs[0], place):
                return [emit(ADD_PRODUCT, *self.all([x, *found[0].inputs, *found[1]]))]
        return super().node(node)

    def is_in_memory(self, x: Atom) -> bool:
        made = defined_by(self(x), matmul) or defined_by(self(x), ADD_PRODUCT)
        return bool(x.shape) and self.uses[x] == 1 and bool(x in self.carries or made)


def accumulate_products(program: Program) -> Program:
    """Let BLAS add a product to the array that it is summed into."""
    if not any(node.op is matmul for node in walk(program.body.nodes)):
        return program
    program = _Accumulator(program).program(program)
    return replace(program, body=prune(program.body))


def shared_elements(loop: Node) -> Poly:
    """The size of the matrices that every row of the loop's products works on."""
    return sum((size_of(product.inputs[:3]) for product in row_products(loop)), ZERO)


class _Tiler(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        if not row_products(loop.node()):
            return super().loop(loop)
        # The outer loop goes first: the tiles of an inner one have sizes that are only known inside it.
        with region(isolated=True) as tiled:
            self.cut(Rewriter(self.values).copy_loop(loop))
        _Tiler().nodes(tiled.nodes)
        return ()

    @staticmethod
    def cut(new: Loop) -> None:
        products = row_products(node := new.node())
        groups: list[list[Node]] = [[]]
        for inner in new.nodes:
            if inner in products:  # Each is a stage by itself.
                groups += [[inner], []]
            else:
                groups[-1].append(inner)
        own = [n.outputs[0] for n in new.nodes if n.op is ALLOCATE and not is_small(n.outputs[0].shape, 1)]
        row = sum((size_of(buffer.shape) for buffer in own), ZERO)
        # A tile stays in the cache, unless that would leave too few rows for each pass over the shared matrices.
        budget = TILE_BYTES // products[0].inputs[3].dtype.itemsize + shared_elements(node) // 2
        tiles = larger(new.head // larger(budget // larger(row, ONE), Poly.of(LEAST_ROWS)), ONE) if own else ONE
        emit_tiled(new, groups, named(larger((new.head + tiles - 1) // tiles, ONE)))


def tile_products(program: Program) -> Program:
    return _Tiler().program(program) if any(node.op is GEMM for node in walk(program.body.nodes)) else program
