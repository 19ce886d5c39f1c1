"""Random draws that a kernel makes through NumPy's C interface, without the GIL.

The first operand is the address of a lease on the bit generator. The kernel takes the generator's lock at its
first draw, and keeps it until it draws from another, calls Python or returns.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import INT
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.buffers import Statement


def lease_on(generator: Any) -> list[Any]:
    """What the kernel needs of a `Generator` or `RandomState`, and last the object itself."""
    bits = generator._bit_generator
    return [bits.lock.acquire, bits.lock.release, bits.capsule, generator]


def routine_for(kind: str, dtype: np.dtype) -> str:
    return "random_bounded_uint64_fill" if dtype == INT else f"random_standard_{kind}_fill{'_f' * (dtype == 'f4')}"


def draw_standard(kind: str, lease: int, bounds: Sequence[int], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    bits = ctypes.cast(int(lease), ctypes.py_object).value[-1]._bit_generator
    bounds = list(map(int, bounds))
    if dtype != INT:
        return getattr(np.random.Generator(bits), "random" if kind == "uniform" else f"standard_{kind}")(shape, dtype)
    if kind == "masked":
        return np.random.RandomState(bits).randint(bounds[0], bounds[1] + 1, shape, dtype)
    return np.random.Generator(bits).integers(bounds[0], bounds[1], shape, endpoint=True)


def _drawn(node: Node, machine: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    lease, *bounds = map(machine, node.inputs[: 3 if dtype == INT else 1])
    return draw_standard(node.attrs["kind"], lease, bounds, shape, dtype)


class _Draw(Primitive):
    """draw(lease) has a standard distribution: `kind` is "uniform", "normal" or "exponential".

    draw(lease, least, most) gives integers, by the method "lemire" of `Generator` or "masked" of `RandomState`.
    """

    has_effect = touches_memory = is_ordered = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(attrs["dtype"], attrs["shape"]),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        return _drawn(node, machine, machine.shape(node.outputs[0].shape), node.outputs[0].dtype)[()]

    def lower(self, node: Node, memory: Any) -> None:
        target = memory.new_dense(node.outputs[0])
        emit(FILL_RANDOM, *map(memory.read, node.inputs), target.buffer, kind=node.attrs["kind"])
        memory.define(node.outputs[0], target)


class _FillRandom(Statement):
    """In a lowered program. The last operand is the buffer for the result."""

    is_ordered = True

    def buffers(self, node: Node) -> tuple[Sequence[Var], Sequence[Var]]:
        return (), node.inputs[-1:]

    def evaluate(self, node: Node, machine: Any) -> Any:
        data = machine(node.inputs[-1]).data
        data[...] = _drawn(node, machine, data.shape, data.dtype)
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.fill_random(node.attrs["kind"], node.inputs[0], node.inputs[1:-1], node.inputs[-1])


DRAW, FILL_RANDOM = _Draw("draw"), _FillRandom("fill_random")
