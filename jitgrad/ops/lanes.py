"""Loads and stores of vectors, which only lowered programs have.

A vector is an array value with one short axis, and each position along it is a lane. Coordinates
range over the lanes as `@0`. Lanes outside the mask touch no memory, and load undefined values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import Poly
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.buffers import Statement, garbage


class LaneAccess(Primitive):
    """Its operands start with a buffer and a mask, and end with coordinates."""

    touches_memory = True

    @staticmethod
    def coordinates(node: Node) -> Sequence[Poly]:
        return node.inputs[len(node.inputs) - len(node.inputs[0].shape) :]

    def locate(self, node: Node, machine: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]:
        shape = node.attrs["shape"]
        mask = np.broadcast_to(machine(node.inputs[1]), machine.shape(shape))
        place = tuple(coordinate[mask] for coordinate in machine.grid(self.coordinates(node), shape))
        assert all((coordinate >= 0).all() for coordinate in place), "a negative coordinate"
        return machine(node.inputs[0]).data, place, mask

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.lane_access(node, self.coordinates(node))


class _LoadLanes(LaneAccess):
    """load_lanes(buffer, mask, *coordinates)"""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, attrs["shape"]),)

    def buffers(self, node: Node) -> tuple[Sequence[Var], Sequence[Var]]:
        return node.inputs[:1], ()

    def evaluate(self, node: Node, machine: Any) -> Any:
        data, place, mask = self.locate(node, machine)
        values = garbage(mask.shape, data.dtype)
        values[mask] = data[place]
        return values


class _StoreLanes(LaneAccess, Statement):
    """store_lanes(buffer, mask, values, *coordinates). Only those of `add_lanes` may repeat."""

    def buffers(self, node: Node) -> tuple[Sequence[Var], Sequence[Var]]:
        return (), node.inputs[:1]

    def evaluate(self, node: Node, machine: Any) -> Any:
        data, place, mask = self.locate(node, machine)
        if self is ADD_LANES:
            np.add.at(data, place, machine(node.inputs[2])[mask])
        else:
            assert len(set(zip(*place, strict=True))) == mask.sum(), "two lanes store to one element"
            data[place] = machine(node.inputs[2])[mask]
        return ()


LOAD_LANES, STORE_LANES, ADD_LANES = _LoadLanes("load_lanes"), _StoreLanes("store_lanes"), _StoreLanes("add_lanes")
