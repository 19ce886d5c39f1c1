"""Zero the rows that a stencil adds to just before it gets to them, instead of in a pass of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jitgrad.ir.control import FOR, repeat
from jitgrad.ir.nodes import Node, walk
from jitgrad.ir.poly import ONE, ZERO, Poly, larger, size_of, smaller
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Const, Var, use
from jitgrad.ops.arithmetic import equal, named, select
from jitgrad.ops.buffers import STORE
from jitgrad.optimize.accesses import accesses

BLOCK = 128  # Elements. With more, the fill waits for memory while nothing else is being fetched.


@dataclass(frozen=True)
class LateFill:
    """Iteration `i` of the stencil adds to rows `i + low` to `i + high` of the buffer that `node` fills."""

    node: Node
    buffer: Var
    low: int
    high: int

    @staticmethod
    def of(stencil: Node, buffer: Var, earlier: Sequence[Node]) -> LateFill | None:
        fill = next((node for node in reversed(earlier) if buffer in node.free or buffer in node.outputs), None)
        if fill is None or fill.op is not FOR or fill.outputs or "schedule" in fill.attrs:
            return None
        row = use(fill.blocks[0].params[0])
        for node in (node for node in walk([fill]) if node.op is not FOR):
            if (
                node.op is not STORE
                or node.attrs
                or node.inputs[0] is not buffer
                or node.inputs[2:3] != (row,)
                or not isinstance(node.inputs[1], Const)
            ):
                return None
        index = use(stencil.blocks[0].params[0])
        offsets = [(access.coordinates[0] - index).constant for access in accesses(stencil)[buffer]]  # type: ignore[index]
        return None if None in offsets else LateFill(fill, buffer, min(offsets), max(offsets))

    def fill(self, outer: Rewriter, start: Poly, end: Poly) -> None:
        start = named(larger(start, ZERO))
        count = larger(smaller(end, outer(self.node.inputs[0])) - start, ZERO)
        repeat(count, lambda i: Rewriter(outer.values).inline(self.node.blocks[0], [start + i]))

    def fill_borders(self, outer: Rewriter, chunks: Poly, start_of: Callable[[Poly], Poly]) -> None:
        """All but the rows that only one chunk adds to."""

        def fill_border(k: Poly) -> None:
            start, end = start_of(k) + self.low, start_of(k) + self.high
            self.fill(outer, select(equal(k, 0), 0, start), select(equal(k, chunks), outer(self.node.inputs[0]), end))

        repeat(chunks + 1, fill_border)

    def run_chunk(self, outer: Rewriter, start: Poly, length: Poly, run: Callable[[Poly, Poly], None]) -> None:
        rows = named(larger(Poly.of(BLOCK) // larger(size_of(outer.all(self.buffer.shape[1:])), ONE), ONE))

        def run_block(k: Poly) -> None:
            first, count = named(start + k * rows), named(smaller(rows, length - k * rows))
            self.fill(outer, first + self.high, smaller(first + count + self.high, start + length + self.low))
            run(first, count)

        repeat((length + rows - 1) // rows, run_block)
