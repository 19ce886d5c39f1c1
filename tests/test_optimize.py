"""The shape of the generated code, which is what makes it fast. Nothing here is timed."""

import re

import numpy as np
import pytest
from checks import sample

import jitgrad
from jitgrad.ir.control import is_loop
from jitgrad.ir.nodes import walk
from jitgrad.ops.buffers import ALLOCATE, LOAD, is_on_stack
from jitgrad.ops.products import GEMM


def optimized(f, *args):
    return jitgrad.grad(f).lower(*args).optimized_ir.body


def heap_buffers(body):
    allocations = (node for node in walk(body.nodes) if node.op is ALLOCATE and not is_on_stack(node))
    return [node.outputs[0] for node in allocations if node.outputs[0] not in body.results]


def test_an_elementwise_gradient_needs_no_temporaries():
    assert not heap_buffers(optimized(lambda x: np.sum((x[1:] - x[:-1] ** 2) ** 2 + np.tanh(x[1:])), sample(50)))


def test_all_pairs_are_never_stored():
    def energy(points):
        distances = np.sum((points[:, None] - points[None]) ** 2, axis=-1)
        return np.sum(np.exp(-distances))

    body = optimized(energy, sample(50, 3))
    n = body.params[0]
    assert all(sum(n in extent.leaves for extent in buffer.shape) <= 1 for buffer in heap_buffers(body))


def test_a_regression_reads_its_matrix_in_one_nest():
    body = optimized(lambda w, x: np.sum(np.logaddexp(0, x @ w)), sample(20), sample(50, 20))
    assert sum(body.params[-1] in node.free for node in body.nodes) == 1


def test_a_stencil_in_a_time_loop_stores_one_field_per_step():
    def waves(speed, steps):
        u, old = np.ones_like(speed), np.zeros_like(speed)
        for _ in range(steps):
            for i in range(1, len(u) - 1):
                old[i] = 2 * u[i] - old[i] + speed[i] * (u[i + 1] - 2 * u[i] + u[i - 1])
            u, old = old, u
        return np.sum(u**2)

    body = optimized(waves, sample(50), 30)
    assert sum(body.params[-1] in buffer.shape[0].leaves for buffer in heap_buffers(body)) == 1
    inside_loops = (inner for node in body.nodes if is_loop(node) for inner in node.blocks[0].nodes)
    assert not any(node.op is ALLOCATE and not is_on_stack(node) for node in inside_loops)


def test_element_writes_copy_no_array():
    def smooth(x):
        y = x.copy()
        for i in range(1, len(y)):
            if y[i] > y[i - 1]:
                y[i] = np.sin(y[i - 1]) * y[i]
        return np.sum(y)

    for loop in (node for node in optimized(smooth, sample(50)).nodes if is_loop(node)):
        scalar_steps = [node for node in walk(loop.blocks[0].nodes) if is_loop(node)]
        assert all(node.inputs[0].leaves.isdisjoint(loop.inputs[0].leaves) for node in scalar_steps)


def test_transposed_operands_go_to_blas_without_a_copy():
    body = optimized(lambda a, b: np.sum((a.T @ b) ** 2), sample(30, 20), sample(30, 40))
    assert sum(node.op is GEMM for node in walk(body.nodes)) == 2
    assert not any(node.op is LOAD and node.inputs[0] in body.params for node in walk(body.nodes))


@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh])
def test_llvm_vectorises(function):
    llvm = jitgrad.value_and_grad(lambda x: np.sum(function(x))).lower(sample(50)).llvm
    assert re.search(r"call <\d+ x double> @llvm.fmuladd", llvm)
    assert not re.search(r"@(exp|log|tanh)\(", llvm)


def test_no_call_needs_a_stub_from_the_loader():
    def f(x):
        return np.zeros(len(x)), x.copy(), np.cbrt(x), np.sin(x), x // 3

    assert "@PLT" not in jitgrad.jit(f).lower(sample(50)).asm
