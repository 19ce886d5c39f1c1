"""Random programs against plain NumPy, finite differences, and the interpreter after every pass.

Set JITGRAD_TEST_SEEDS to a range such as 1000:2000 to search further.
"""

import contextlib
import copy
import os

import numpy as np
import pytest
from checks import assert_same, defined, interpreted, leaves, sample
from random_programs import arguments_for, indexing_source_for, mixing_arguments_for, mixing_source_for, source_for

import jitgrad
from jitgrad.api.patterns import pattern_of
from jitgrad.autodiff import batching
from jitgrad.ir.interpreter import interpret
from jitgrad.ir.verifier import verify
from jitgrad.optimize import fills, fission, outer_loops, parallel, sums
from jitgrad.tracing import capture

SEEDS = range(*map(int, os.environ.get("JITGRAD_TEST_SEEDS", "0:18").split(":")))
SHAPES = [(5, 3), (4, 2), (3, 4), (5, 1), (1, 3), (0, 2), (2, 2)]
PLAIN_ERRORS = (IndexError, ValueError)


def program_from(source):
    print(source)  # Shown if the test fails.
    return defined(source)["program"]


def assert_close(actual, expected):
    """Values here are of order 1, so what cancels to nearly 0 is compared on that scale."""
    assert_same(actual, expected, scale=100)


def assert_matches_differences(f, args, gradients):
    rng = np.random.default_rng(0)
    direction = [rng.standard_normal(gradient.shape) for gradient in gradients]

    def along(step):
        return f(*(x + step * dx for x, dx in zip(args, direction, strict=False)), *args[len(direction) :])[0]

    # A long step may cross a branch, and a short one drowns in rounding.
    estimates = [(along(step) - along(-step)) / (2 * step) for step in (1e-6, 1e-8)]
    slope = sum(np.sum(gradient * dx) for gradient, dx in zip(gradients, direction, strict=True))
    assert pytest.approx(slope, rel=1e-5, abs=1e-5) in estimates


def assert_matches_forward_mode(f, args, gradients, call):
    count = len(gradients)
    direction = tuple(np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype) for x in gradients)

    def along(moving, direction, *rest):
        return jitgrad.jvp(lambda *xs: f(*xs, *rest)[0], moving, direction)[1]

    slope = call(jitgrad.jit(along), tuple(args[:count]), direction, *args[count:])
    terms = np.concatenate([(gradient * dx).ravel() for gradient, dx in zip(gradients, direction, strict=True)])
    tolerance = 1e-5 if any(x.dtype == np.float32 for x in gradients) else 1e-9
    assert slope == pytest.approx(terms.sum(), abs=tolerance * (1 + abs(terms).sum()))


def compare(f, args, call, jit, gradient, forward=False):
    """Gives False if plain Python divides by zero, or the values grow too large to be compared."""
    theirs, ours = copy.deepcopy(args), copy.deepcopy(args)
    try:
        expected = f(*theirs)
    except ZeroDivisionError:
        return False
    except PLAIN_ERRORS:
        with pytest.raises(PLAIN_ERRORS):
            call(gradient, *ours)
        return True
    if is_moderate := all(np.all(np.abs(leaf) < 1e4) for leaf in leaves(expected)):
        result, gradients = call(gradient, *ours)
        assert_close((result, ours), (expected, args))
        assert_matches_differences(f, args, gradients)
        if forward:
            assert_matches_forward_mode(f, args, gradients, call)
        if jit:
            assert_close((call(jit, *ours), ours), (expected, theirs))
    return is_moderate


def check_program(seed, shapes, call):
    f = program_from(source_for(seed))
    transformed = jitgrad.jit(f), jitgrad.value_and_grad(f, argnums=(0, 1, 2), has_aux=True)
    for shape in shapes:
        with contextlib.suppress(jitgrad.TraceError):
            compare(f, arguments_for(seed, *shape), call, *transformed)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_pass_keeps_the_meaning(seed, monkeypatch):
    if seed % 3:  # Symbolic extents, at sizes that the interpreter gets through quickly.
        monkeypatch.setattr(capture, "SMALL_EXTENT", 1)
    check_program(seed, [SHAPES[seed % len(SHAPES)]], lambda *args: interpreted(*args, every_pass=True, scale=100))


def force_large_passes(monkeypatch):
    """Make the passes that are meant for large loops apply to small ones."""
    settings = {
        parallel: {"CHUNK_WORK": 1, "ACCUMULATOR_WORK": 0, "LEAST_SHARE": 0},
        fission: {"RECURRENCE_TILE": 3, "ROW_TILE": 2, "LEAST_GAIN": 0, "PASSING_COST": 0},
        outer_loops: {"WIDTH": 4, "SHORT_OUTER_LOOP": 4, "LEAST_TRIPS": 2, "LEAST_GAIN": 1e-9, "LEAST_SHARE": 0},
        fills: {"BLOCK": 2},
        sums: {"SUM_BLOCK": 3},
        capture: {"SMALL_EXTENT": 1},
    }
    for module, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


@pytest.fixture
def eager_passes(monkeypatch):
    force_large_passes(monkeypatch)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_chunks_and_tiles_keep_the_meaning(seed, eager_passes):
    check_program(seed, [(7, 3)], lambda *args: interpreted(*args, scale=100))


@pytest.mark.parametrize("seed", SEEDS[3::9])
def test_compiled_chunks_and_tiles(seed, eager_passes):
    check_program(seed, [(67, 19)], lambda transformed, *args: transformed(*args))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_program_in_each_lane(seed, eager_passes):
    f, (_, y, m, idx, k) = program_from(source_for(seed)), arguments_for(seed, 4, 2)

    def each(xs, ks):
        total = 0.0
        for row in range(len(xs)):
            total += f(xs[row].copy(), y * 1, m * 1, (idx + row) % len(y), k + ks[row] * (seed % 4))[0]
        return total

    xs, ks = sample(6, 4, seed=seed), np.arange(6) % 2
    try:
        expected, transformed = each(xs, ks), jitgrad.value_and_grad(each)
        gradient = interpreted(transformed, xs, ks, lowers=False)[1]
    except (*PLAIN_ERRORS, ZeroDivisionError, jitgrad.TraceError):
        pytest.skip("the program fails or is refused")
    found = transformed(xs, ks) if seed % 8 == 2 else interpreted(transformed, xs, ks, scale=100)
    assert_close(found, (expected, gradient))


@pytest.mark.parametrize("seed", SEEDS[1::9])
def test_compiled_program_over_changing_shapes(seed):
    check_program(seed, [(9, 3), (37, 3), (10, 3)], lambda transformed, *args: transformed(*args))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_guards_cover_what_index_arithmetic_assumed(seed):
    f, rng = program_from(indexing_source_for(seed)), np.random.default_rng(seed)
    compiled = jitgrad.jit(f)
    for _ in range(4):
        args = sample(rng.integers(9, 14)), *(int(rng.choice([-1, 1]) * rng.integers(9, 15)) for _ in range(2))
        try:
            expected = f(*args)
        except PLAIN_ERRORS as error:
            with pytest.raises(type(error)):
                compiled(*args)
        else:
            assert_close(compiled(*args), expected)


def compare_dtypes(f, args, call):
    theirs, ours = copy.deepcopy(args), copy.deepcopy(args)
    gradient = jitgrad.value_and_grad(f, argnums=(0, 1), has_aux=True)
    try:
        expected = f(*theirs)
    except (*PLAIN_ERRORS, TypeError, OverflowError):
        with pytest.raises((*PLAIN_ERRORS, TypeError, OverflowError)):
            call(gradient, *ours)
        return True
    result, gradients = call(gradient, *ours)
    assert_same((result, ours), (expected, args), scale=1)
    assert_matches_forward_mode(f, args, gradients, lambda *given: interpreted(*given, lowers=False))
    return True


@pytest.mark.parametrize("seed", SEEDS)
def test_mixed_dtypes(seed):
    def call(transformed, *args):
        return transformed(*args) if seed % 9 == 0 else interpreted(transformed, *args)

    compare_dtypes(program_from(mixing_source_for(seed)), mixing_arguments_for(seed, [1, 3, 12][seed % 3]), call)


def test_most_programs_are_accepted():
    refused = 0
    for seed in range(60):
        try:
            jitgrad.jit(program_from(source_for(seed))).lower(*arguments_for(seed, 10, 3))
        except jitgrad.TraceError:
            refused += 1
    assert refused <= 12


def scalar_program(seed):
    """A function of one vector, and a point where it has a moderate value; or a skip."""
    f, (x, *rest) = program_from(source_for(seed)), arguments_for(seed, 4 + seed % 3, 2)

    def loss(x):
        return f(x.copy(), rest[0] * np.cos(x), rest[1].copy(), rest[2].copy(), rest[3])[0]

    try:
        if abs(loss(x)) < 1e3:
            return loss, x, interpreted(jitgrad.grad(loss), x, scale=100)
    except (*PLAIN_ERRORS, ZeroDivisionError, jitgrad.TraceError):
        pass
    pytest.skip("the program fails, is refused or explodes")


def unoptimized(transformed, *args):
    lowered = transformed.lower(*args)
    verify(lowered.backward_ir)
    return interpret(lowered.backward_ir, lowered.staged.trace.example)[0]


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_the_transformations_agree(seed, monkeypatch):
    monkeypatch.setattr(capture, "SMALL_EXTENT", 1 if seed % 4 else 8)
    monkeypatch.setattr(batching, "TILE", 2)
    loss, x, gradient = scalar_program(seed)
    assert_close(interpreted(jitgrad.jacfwd(loss), x, scale=100), gradient)
    assert_close(unoptimized(jitgrad.grad(loss)._jitgrad.fallback.fallback.dispatch, x), gradient)
    assert_close(unoptimized(jitgrad.jit(lambda x: jitgrad.vjp(loss, x)[1](1.0)), x), gradient)
    assert_close(unoptimized(jitgrad.grad(jitgrad.checkpoint(loss)), x), gradient)
    second = unoptimized(jitgrad.hessian(loss), x)
    assert_close(second, second.T)
    assert_close(unoptimized(jitgrad.jacrev(jitgrad.grad(loss)), x), second)
    points = np.stack([x, 0.9 * x, x[::-1]])
    try:
        rows = np.stack([unoptimized(jitgrad.grad(loss), point) for point in points])
    except PLAIN_ERRORS:
        return
    assert_close(interpreted(jitgrad.vmap(jitgrad.grad(loss)), points, scale=100), rows)
    # A pattern found at one point holds at the others.
    graph = jitgrad.jacobian(loss, sparse=True).lower(x)
    first = pattern_of(*interpret(graph.backward_ir, graph.staged.trace.example)).toarray()[0]
    assert not rows[:, ~first].any()
    graph = jitgrad.hessian(loss, sparse=True).lower(points[1])
    assert not second[~pattern_of(*interpret(graph.backward_ir, graph.staged.trace.example)).toarray()].any()
