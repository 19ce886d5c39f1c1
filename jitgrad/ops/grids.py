"""What only a program for a GPU has. There, a "parallel" loop is a launch, with one thread for each iteration."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import INT
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.buffers import Store


class _GridSize(Primitive):
    """grid_size(wanted): a number of threads that is whole blocks, and no more than the card can keep busy."""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(INT, name="threads"),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        return np.clip(machine(node.inputs[0]), 1, 5)

    def source(self, node: Node, emitter: Any) -> str:
        return f"call.grid_size({emitter.listed(node.inputs)})"


class _SharedStore(Store):
    """A combining store to an element that other threads may be storing to."""

    def source(self, node: Node, emitter: Any) -> str:
        buffer, value, *coordinates = node.inputs
        return getattr(emitter, self.name)(buffer, coordinates, value, node.attrs["combine"])


GRID_SIZE = _GridSize("grid_size")
# For the second, all the threads of a block must come to it with the same element.
STORE_ATOMIC, STORE_FOR_BLOCK = _SharedStore("store_atomic"), _SharedStore("store_for_block")
