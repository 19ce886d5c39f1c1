"""The benchmark programs and the example, against plain NumPy and finite differences."""

import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from checks import assert_same, interpreted, leaves

import jitgrad

ROOT = Path(__file__).parents[1]
WORKLOADS = sorted(ROOT.glob("bench/workloads/*.py"))


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def moved(params, directions, step):
    if isinstance(params, dict):
        return {key: moved(value, directions, step) for key, value in params.items()}
    return (
        tuple(moved(p, directions, step) for p in params)
        if isinstance(params, tuple)
        else params + step * next(directions)
    )


def assert_slope_matches(loss, params, data, gradient, step):
    rng = np.random.default_rng(0)
    direction = [rng.standard_normal(np.shape(leaf)) for leaf in leaves(params)]
    above, below = (loss(moved(params, iter(direction), s), *data) for s in (step, -step))
    terms = [np.vdot(g, d) for g, d in zip(leaves(gradient), direction, strict=True)]
    scale = np.sqrt(sum(np.vdot(g, g) for g in leaves(gradient)))
    assert sum(terms) == pytest.approx((above - below) / (2 * step), abs=1e-5 * float(scale))


@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_small_on_the_interpreter_after_every_pass(path):
    workload = load(path)
    params, *data = workload.inputs("small")
    value, gradient = interpreted(jitgrad.value_and_grad(workload.loss), params, *data, every_pass=True)
    assert_same(value, workload.loss(params, *data))
    assert_slope_matches(workload.loss, params, data, gradient, 1e-6)


@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_large_compiled(path):
    workload = load(path)
    params, *data = workload.inputs("large")
    both = jitgrad.value_and_grad(workload.loss)
    value, gradient = both(params, *data)
    assert value == pytest.approx(workload.loss(params, *data), rel=1e-5 if value.dtype == np.float32 else 1e-9)
    # The loops would be too slow in plain Python, and the compiled value has just been checked.
    assert_slope_matches(lambda *args: both(*args)[0], params, data, gradient, 1e-7)
    np.testing.assert_equal(both(params, *data), (value, gradient))


def test_the_example_recovers_its_parameters():
    example = load(ROOT / "examples/fit_garch.py")
    returns = example.simulate(np.random.default_rng(1).standard_normal(200_000), **example.TRUE_PARAMS)
    assert example.fit(returns).x == pytest.approx(list(example.TRUE_PARAMS.values()), abs=0.01)


@pytest.mark.parametrize("path", WORKLOADS, ids=lambda path: path.stem)
def test_the_other_transformations(path):
    """On the interpreter before lowering, unless JITGRAD_COMPILE_ALL_CASES is set."""
    workload = load(path)
    params, *data = workload.inputs("small")
    compiled = bool(os.environ.get("JITGRAD_COMPILE_ALL_CASES"))

    def call(transformed, *args):
        return transformed(*args) if compiled else interpreted(transformed, *args, lowers=False)

    def loss(params):
        return workload.loss(params, *data)

    def gradient_at(step):
        return leaves(call(jitgrad.grad(loss), moved(params, iter(direction), step)))

    rng, is_single = np.random.default_rng(0), leaves(params)[0].dtype == np.float32
    direction = [rng.standard_normal(leaf.shape).astype(leaf.dtype) for leaf in leaves(params)]
    tangent = moved(moved(params, iter(leaves(params)), -1), iter(direction), 1)
    pulled = leaves(call(jitgrad.jit(lambda p: jitgrad.vjp(loss, p)[1](1.0)), params))
    slope = call(jitgrad.jit(lambda p, v: jitgrad.jvp(loss, (p,), (v,))[1]), params, tangent)
    assert slope == pytest.approx(sum(map(np.vdot, pulled, direction, strict=False)), rel=1e-4 if is_single else 1e-9)

    step = 1e-3 if is_single else 1e-6
    above, below = gradient_at(step), gradient_at(-step)
    found = np.concatenate(leaves(call(jitgrad.hvp(loss), params, tangent)), None)
    expected = (np.concatenate(above, None) - np.concatenate(below, None)) / (2 * step)
    assert np.linalg.norm(found - expected) <= (1e-2 if is_single else 1e-5) * np.linalg.norm(expected)

    steps = np.array([step, -step], direction[0].dtype)
    mapped = jitgrad.vmap(lambda step: jitgrad.grad(loss)(moved_within(params, tangent, step)))
    assert_same(leaves(call(mapped, steps)), list(map(np.stack, zip(above, below, strict=True))))


def moved_within(params, tangent, step):
    if isinstance(params, dict):
        return {key: moved_within(value, tangent[key], step) for key, value in params.items()}
    if isinstance(params, tuple):
        return tuple(moved_within(p, t, step) for p, t in zip(params, tangent, strict=True))
    return params + step * tangent
