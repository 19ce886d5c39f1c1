"""Copy code, sending its loads and stores of some buffers to other buffers."""

from collections.abc import Mapping, Sequence

from jitgrad.ir.nodes import Node
from jitgrad.ir.poly import Shape, axes
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.buffers import LOAD, STORE
from jitgrad.ops.reductions import kept
from jitgrad.ops.routines import Routine
from jitgrad.optimize.storage import Place


class Relocator(Rewriter):
    def __init__(self, places: Mapping[Var, Place], values: Mapping[Var, Atom] | None = None) -> None:
        super().__init__(values)
        self.places = places

    def place(self, buffer: Var, coordinates: Shape) -> Place:
        return self.places.get(buffer, Place.whole(self(buffer))).through(self.all(coordinates))

    def node(self, node: Node) -> Sequence[Atom]:
        if node.op is LOAD and node.inputs[0] in self.places:
            return [self.places[node.inputs[0]].load(self.all(node.inputs[1:]))]
        if node.op is STORE and node.inputs[0] in self.places:
            self.places[node.inputs[0]].store(
                self.all(node.inputs[2:]), self(node.inputs[1]), node.attrs.get("combine")
            )
            return ()
        if isinstance(node.op, Routine):
            places = (self.place(*part) for part in node.op.parts(node))
            node.op(self.all(node.op.scalars(node)), *places, **node.attrs)
            return ()
        return super().node(node)


def without_axes(buffer: Var, dropped: Sequence[int]) -> Place:
    """`buffer` as the stand-in for one that also has the axes `dropped`."""
    return Place(buffer, kept(axes(len(buffer.shape) + len(dropped)), dropped))
