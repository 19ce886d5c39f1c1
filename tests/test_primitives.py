"""One test for every primitive's rules. Declaring a primitive enrols it."""

import numpy as np
import pytest
from checks import assert_same

import jitgrad
from jitgrad.autodiff.reverse import pull_back
from jitgrad.ir.builder import region
from jitgrad.ir.interpreter import interpret
from jitgrad.ir.nodes import Primitive, Program, walk
from jitgrad.ir.poly import Poly
from jitgrad.ir.values import REGISTRY, Var, fresh_like, is_inexact, use
from jitgrad.ir.verifier import verify
from jitgrad.optimize.pipeline import optimize
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import result

SAMPLES = [
    pytest.param(op, sample[0], sample[1:], id=f"{name}-{k}")
    for name, op in REGISTRY.items()
    for k, sample in enumerate(op.samples())
]


def variables_for(arrays):
    return [Var(array.dtype, tuple(map(Poly.of, array.shape))) for array in map(np.asarray, arrays)]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def build(emit, params):
    with region(isolated=True) as inside:
        program = Program("sample", inside.finish(params, as_tuple(emit(*map(use, params)))))
    verify(program)
    return program


def pushed_forward(program, tangents):
    """The results' tangents, by applying each node's forward rule."""
    body = program.body
    params = [fresh_like(param) for param in body.params]
    known = {param: tangent for param, tangent in zip(body.params, params, strict=True) if is_inexact(param)}
    with region(isolated=True) as inside:
        for node in body.nodes:
            inside.nodes.append(node)
            if any(atom in known for atom in node.op.differentiable_inputs(node)) and any(
                map(is_inexact, node.outputs)
            ):
                changes = node.op.jvp(node, [known.get(atom) for atom in node.inputs])
                changes = changes if len(node.outputs) > 1 else [changes]
                known.update((out, change) for out, change in zip(node.outputs, changes, strict=True) if change)
    live = [k for k, output in enumerate(body.results) if output in known]
    forward = Program("jvp", inside.finish([*body.params, *params], [known[body.results[k]] for k in live]))
    verify(forward)
    return dict(zip(live, interpret(forward, tangents), strict=True))


def gradient_program(program, cotangents):
    body, seeds = program.body, variables_for(cotangents)
    with region(isolated=True) as inside:
        inputs = list(filter(is_inexact, body.params))
        _, gradients = pull_back(body, inputs, [seed if is_inexact(seed) else None for seed in seeds])
    backward = Program("vjp", inside.finish([*body.params, *seeds], gradients))
    verify(backward)
    return backward


def random_like(arrays, rng):
    def draw(x):
        values = rng.standard_normal(x.shape) + (1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else 0)
        return (values * is_inexact(x)).astype(x.dtype)

    return [draw(np.asarray(x)) for x in arrays]


def inner(left, right):
    return sum(np.vdot(a.astype(complex), np.asarray(b, complex)).real for a, b in zip(left, right, strict=True))


def check_reverse_mode(program, args, rng):
    """Against central differences along a random direction. Returns the gradient's program and its arguments."""
    direction, cotangents = random_like(args, rng), random_like(interpret(program, args), rng)

    def weighted(step):
        moved = [x + step * d if is_inexact(x) else x for x, d in zip(args, direction, strict=True)]
        return inner(cotangents, interpret(program, moved))

    backward = gradient_program(program, cotangents)
    gradients = interpret(backward, [*args, *cotangents])
    slope = inner([d for d in direction if is_inexact(d)], gradients)
    assert slope == pytest.approx((weighted(1e-6) - weighted(-1e-6)) / 2e-6, rel=1e-6, abs=1e-7)
    changes = pushed_forward(program, [*args, *direction])
    assert slope == pytest.approx(inner([cotangents[k] for k in changes], changes.values()), rel=1e-10, abs=1e-12)
    return backward, [*args, *cotangents]


def test_every_array_primitive_has_samples():
    structural = {"for", "while", "if", "check", "chunk_count", "tape_budget", "with_rule"}
    structural |= {"add_product", "grid_size", "library"}  # Made by passes.
    for name, op in REGISTRY.items():
        assert type(op).evaluate is not Primitive.evaluate, name
        assert name in structural or op.touches_memory or list(op.samples()), name


@pytest.mark.parametrize(("op", "emit", "args"), SAMPLES)
def test_rules(op, emit, args):
    args, rng = list(map(np.asarray, args)), np.random.default_rng(1)
    program = build(emit, variables_for(args))
    assert op.name == "convert" or any(node.op is op for node in walk(program.body.nodes))
    values = interpret(program, args)
    for value, declared in zip(values, program.body.results, strict=True):
        assert (value.dtype, value.shape) == (declared.dtype, tuple(n.constant for n in declared.shape))

    for device in ("cpu", "cuda"):
        verify(lowered := optimize(program, device))
        assert_same(interpret(lowered, args), values)

    floats = {x.real.dtype for x in (*args, *values) if is_inexact(x)}
    if floats == {np.dtype(float)} and any(map(is_inexact, args)):
        backward, backward_args = check_reverse_mode(program, args, rng)
        if not any(node.blocks for node in backward.body.nodes):
            check_reverse_mode(backward, backward_args, rng)  # Second order.


@pytest.mark.parametrize("part", range(4))
def test_compiled_code_agrees_with_the_interpreter(part, monkeypatch):
    samples = [sample.values[1:] for sample in SAMPLES[part::4]]

    def apply_all(inputs):
        raise NotImplementedError

    def traced(inputs):
        outputs = (as_tuple(emit(*(x.atom for x in args))) for (emit, _), args in zip(samples, inputs, strict=True))
        return [list(map(result, atoms)) for atoms in outputs]

    monkeypatch.setitem(FUNCTIONS, apply_all, traced)
    monkeypatch.setattr("jitgrad.tracing.capture.SMALL_EXTENT", 10**6)  # As the samples' shapes are constant.
    inputs = [[np.asarray(x) for x in args] for _, args in samples]
    for (emit, _), args, actual in zip(samples, inputs, jitgrad.jit(apply_all)(inputs), strict=True):
        assert_same(actual, interpret(build(emit, variables_for(args)), args))
