"""Hypothesis makes the choices of the random programs, so that it can shrink one that goes wrong.

Set JITGRAD_TEST_EXAMPLES to a number to search that many fresh programs, instead of the same few.
"""

import contextlib
import os

import hypothesis
import pytest
from checks import interpreted
from hypothesis import strategies
from random_programs import arguments_for, source_from
from test_random_programs import SHAPES, compare, eager_passes, program_from  # noqa: F401

import jitgrad
from jitgrad.optimize import pipeline

EXAMPLES = int(os.environ.get("JITGRAD_TEST_EXAMPLES", 0))
NEEDED_PASSES = (pipeline.drop_rules, pipeline.split_complex, pipeline.simplify, pipeline.bufferize)


def searched(share, shapes):
    settings = hypothesis.settings(
        max_examples=max(int(share * (EXAMPLES or 30)), 1),
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    sources = strategies.randoms(use_true_random=False).map(source_from)
    given = hypothesis.given(source=sources, shapes=strategies.lists(shapes, min_size=1, max_size=3))
    return lambda test: settings(given(test))


def check(source, shapes, call):
    """One pair of functions takes all the shapes, which tests their guards."""
    f = program_from(source)
    transformed = jitgrad.jit(f), jitgrad.value_and_grad(f, argnums=(0, 1, 2), has_aux=True)
    for seed, shape in enumerate(shapes):
        with contextlib.suppress(jitgrad.TraceError):
            compare(f, arguments_for(seed, *shape), call, *transformed, forward=seed == 1)


@searched(1, strategies.sampled_from(SHAPES))
def test_on_the_interpreter(source, shapes):
    check(source, shapes, lambda *args: interpreted(*args, scale=100))


@pytest.mark.parametrize("is_optimised", [False, True])
@searched(0.07, strategies.tuples(strategies.integers(0, 12), strategies.integers(1, 4)))
def test_compiled(is_optimised, request, monkeypatch, tmp_path, source, shapes):
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path))  # The cache does not know which passes have run.
    if is_optimised:
        request.getfixturevalue("eager_passes")
    else:
        monkeypatch.setattr(pipeline, "PASSES", NEEDED_PASSES)
    check(source, shapes, lambda transformed, *args: transformed(*args))
