"""Calls of native code on parts of buffers. The optimiser fuses and threads the loops round them."""

from collections.abc import Sequence
from typing import Any

from jitgrad.ir.builder import emit
from jitgrad.ir.nodes import Node
from jitgrad.ir.poly import Shape
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.buffers import Statement


class Routine(Statement):
    """Its operands are scalars, then parts: each a buffer and coordinates in it, which range over @0, @1 and so on.

    It touches nothing outside the parts, and changes only the last one.
    """

    def __call__(self, scalars: Sequence[Atom], *places: Any, **attrs: Any) -> None:
        emit(self, *scalars, *(atom for place in places for atom in (place.buffer, *place.coordinates)), **attrs)

    def combine(self, node: Node) -> Any:
        """The operation by which it folds its results into the last part, if it does."""
        return None

    def scalars(self, node: Node) -> Sequence[Atom]:
        return node.inputs[: node.inputs.index(self.parts(node)[0][0])]

    def parts(self, node: Node) -> list[tuple[Var, Shape]]:
        starts = [k for k, atom in enumerate(node.inputs) if getattr(atom, "is_buffer", False)]
        return [(node.inputs[k], node.inputs[k + 1 : k + 1 + len(node.inputs[k].shape)]) for k in starts]
