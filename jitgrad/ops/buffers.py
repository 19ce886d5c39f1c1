"""Mutable memory, which only lowered programs have. A buffer is dense and row-major.

A primitive that touches memory other than by `load` and `store` says what it reads and writes in
`buffers(node)`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.cost import is_small
from jitgrad.ir.interpreter import Box
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import INT, Poly, Shape
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.elementwise import Elementwise

TAPE = "tape"  # Ends the name of each tape, which is how `explain` finds their buffers.


def garbage(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, np.nan if dtype.kind == "f" else 77).astype(dtype)


class Statement(Primitive):
    """A step of a lowered program that has no results, and is there for what it does to memory."""

    has_effect = touches_memory = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return ()


def _locate(buffer: Var, coordinates: Sequence[Poly], machine: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    place = tuple(int(machine(coordinate)) for coordinate in coordinates)
    assert min(place, default=0) >= 0, "a negative coordinate"
    return machine(buffer).data, place


class _Allocate(Primitive):
    """A buffer with undefined contents. If `growable`, its first extent is set by `grow`.

    If `in_lanes`, its last axis has an element for each lane of a vector. Allocations with the same `storage`
    number use the same memory, so each invalidates the buffer of the previous one.
    """

    touches_memory = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(attrs["dtype"], attrs["shape"], is_buffer=True),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        box = Box(garbage(tuple(max(n, 0) for n in machine.shape(node.outputs[0].shape)), node.outputs[0].dtype))
        if storage := node.attrs.get("storage"):
            if previous := machine.values.get((self, storage)):
                previous.data = garbage(previous.data.shape, previous.data.dtype)
            machine.values[self, storage] = box
        return box

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.allocate(node)


class _Grow(Statement):
    """grow(buffer, rows): make room for that many rows, keeping the contents."""

    def buffers(self, node: Node) -> tuple[Sequence[Var], Sequence[Var]]:
        return (), node.inputs[:1]

    def evaluate(self, node: Node, machine: Any) -> Any:
        box, rows = map(machine, node.inputs)
        if rows > len(box.data):
            box.data = np.concatenate([box.data, garbage((rows, *box.data.shape[1:]), box.data.dtype)])
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.grow(*node.inputs)


class _Load(Primitive):
    touches_memory = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        data, place = _locate(node.inputs[0], node.inputs[1:], machine)
        return data[place]

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.element(node.inputs[0], node.inputs[1:])


class Store(Statement):
    """store(buffer, value, *coordinates). With `combine`, stores of that kind may be reordered."""

    def type_error(self, node: Node) -> str | None:
        buffer, value, *coordinates = node.inputs
        return None if (buffer.dtype, len(buffer.shape)) == (value.dtype, len(coordinates)) else "the types differ"

    def evaluate(self, node: Node, machine: Any) -> Any:
        data, place = _locate(node.inputs[0], node.inputs[2:], machine)
        value, combine = machine(node.inputs[1]), node.attrs.get("combine")
        data[place] = combine.reference(data[place], value) if combine else value
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.store(node.inputs[0], node.inputs[2:], node.inputs[1], node.attrs.get("combine"))


class _Prefetch(Statement):
    """prefetch(buffer, offset, length): a hint that this run of elements, if it exists, will soon be used."""

    def evaluate(self, node: Node, machine: Any) -> Any:
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        return f"prefetch({emitter.listed(node.inputs)})"


class _ChunkCount(Primitive):
    """chunk_count(most, cheap): how many chunks suit the threads, at least 1 and otherwise at most `most`."""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(INT, name="chunks"),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        return np.clip(machine(node.inputs[0]), 1, 3)

    def source(self, node: Node, emitter: Any) -> str:
        return f"chunk_count({emitter.listed(node.inputs)})"


class _TapeBudget(Primitive):
    """The bytes that one loop may use for its kept states and its tape."""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(INT, name="budget"),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        return np.int64(256)  # So little that the interpreter has to reuse its slots.

    def element(self, node: Node, read: Any, position: Sequence[Atom]) -> Atom:
        return emit(self)

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.tape_budget()


TAPE_BUDGET = _TapeBudget("tape_budget")
CHUNK_COUNT, PREFETCH = _ChunkCount("chunk_count"), _Prefetch("prefetch")
ALLOCATE, GROW, LOAD, STORE = _Allocate("allocate"), _Grow("grow"), _Load("load"), Store("store")


def allocate(shape: Shape, dtype: np.dtype, name: str = "", **flags: bool) -> Var:
    buffer = emit(ALLOCATE, shape=shape, dtype=dtype, **flags)
    buffer.name = name
    return buffer


def is_on_stack(allocation: Node) -> bool:
    shape = allocation.outputs[0].shape[: -1 if allocation.attrs.get("in_lanes") else None]
    return is_small(shape) and not allocation.attrs.get("growable")


def load(buffer: Var, coordinates: Iterable[Poly]) -> Atom:
    return emit(LOAD, buffer, *coordinates)


def store(buffer: Var, coordinates: Iterable[Poly], value: Atom, combine: Elementwise | None = None) -> None:
    emit(STORE, buffer, value, *coordinates, **({"combine": combine} if combine else {}))
