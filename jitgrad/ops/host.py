"""Calls from a kernel back into Python: `print`, random draws and callbacks. They run in order, on the caller's thread.

The first operand is the address of a Python function. It gets copies of the other operands, then the
extents of the results, and gives a tuple of dense arrays with those shapes.
"""

import ctypes
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit_all
from jitgrad.ir.interpreter import Box
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.buffers import Statement


def run_python(values: Iterable[Any]) -> tuple[np.ndarray, ...]:
    address, *operands = (np.array(value.data if isinstance(value, Box) else value)[()] for value in values)
    return ctypes.cast(int(address), ctypes.py_object).value(*operands)


class Host(Primitive):
    """`results` has the dtype and rank of each. `label` names the call for the user.

    If `is_discrete`, its results are integers whose distribution depends on its operands, so zero is no derivative.
    """

    has_effect = touches_memory = is_ordered = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        extents = iter(inputs[len(inputs) - sum(rank for _, rank in attrs["results"]) :])
        return tuple(Var(dtype, tuple(islice(extents, rank))) for dtype, rank in attrs["results"])

    def evaluate(self, node: Node, machine: Any) -> Any:
        results = tuple(result[()] for result in run_python(map(machine, node.inputs)))
        return results[0] if len(results) == 1 else results

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        raise NotImplementedError(f"`{node.attrs['label']}` has no derivative")

    def lower(self, node: Node, memory: Any) -> None:
        operands = [memory.dense(atom) if atom.shape else memory.read(atom) for atom in node.inputs]
        targets = [memory.new_dense(out) for out in node.outputs]
        emit_all(HOST_CALL, [*operands, *(target.buffer for target in targets)], {"given": len(operands)})
        for out, target in zip(node.outputs, targets, strict=True):
            memory.define(out, target)


class _HostCall(Statement):
    """In a lowered program. The operands after the first `given` are buffers for the results."""

    is_ordered = True

    def buffers(self, node: Node) -> tuple[Sequence[Var], Sequence[Var]]:
        return [atom for atom in node.inputs if atom.shape], node.inputs[node.attrs["given"] :]

    def evaluate(self, node: Node, machine: Any) -> Any:
        results = run_python(map(machine, node.inputs[: node.attrs["given"]]))
        for target, result in zip(self.buffers(node)[1], results, strict=True):
            machine(target).data[...] = result
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        return emitter.call_host(node.inputs[0], node.inputs[1 : node.attrs["given"]], self.buffers(node)[1])


HOST, HOST_CALL = Host("host"), _HostCall("host_call")
