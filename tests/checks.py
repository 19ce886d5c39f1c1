"""Compare jitgrad with plain NumPy and with finite differences, on the IR interpreter or compiled."""

import contextlib
import copy
import itertools
import linecache
import textwrap

import numpy as np
import pytest

import jitgrad
from jitgrad.autodiff.singular.markers import SingularPointFound
from jitgrad.ir.interpreter import interpret
from jitgrad.ir.verifier import verify
from jitgrad.optimize.pipeline import CUDA_PASSES, PASSES

_cells = itertools.count()


def defined(source, **names):
    """The names that some source defines. It is registered as a notebook registers a cell."""
    source, filename = textwrap.dedent(source), f"<cell {next(_cells)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": "__main__", "np": np, **names}
    exec(compile(source, filename, "exec"), namespace)
    return namespace


def leaves(tree):
    if isinstance(tree, dict):
        return [leaf for value in tree.values() for leaf in leaves(value)]
    return [leaf for value in tree for leaf in leaves(value)] if isinstance(tree, tuple | list) else [tree]


def assert_same(actual, expected, scale=0):
    """The same leaves: equal shapes and dtypes, and values that differ by rounding alone.

    Rounding is measured against the largest element of each array, or against `scale` if that is larger.
    """
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "fc":
            tolerance = 2e-5 if np.finfo(wanted.dtype).bits == 32 else 1e-11
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=scale)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * size)
        else:
            np.testing.assert_array_equal(got, wanted)


def interpreted(transformed, *args, every_pass=False, scale=0, lowers=True):
    """Call a transformed function without compiling it: its IR runs on the interpreter, before and after lowering."""
    try:
        return _interpret_lowered(transformed.lower(*args), args, every_pass, scale, lowers)
    except SingularPointFound:
        return _interpret_lowered(transformed._jitgrad.with_limits.lower(args, {}), args, every_pass, scale, lowers)


def _interpret_lowered(lowered, args, every_pass, scale, lowers):
    trace, program = lowered.staged.trace, lowered.backward_ir
    verify(trace.program)
    verify(program)
    results = copy.deepcopy(interpret(program, trace.example))  # They may be views of the arguments.
    passes = CUDA_PASSES if trace.device == "cuda" else PASSES
    for step in passes if lowers else ():
        program = step(program)
        if every_pass or step is passes[-1]:
            verify(program)
            assert_same(interpret(program, trace.example), results, scale)
    for k, contents in zip(reversed(program.write_backs), reversed(results), strict=False):
        known = trace.outside.inputs[k - program.extent_count]
        (known.given.T if known.is_flipped else known.given)[...] = contents
    return eval(trace.returned, _names_for(trace, args, results))


def _names_for(trace, args, results):
    names = {**trace.outside.objects, "kwargs": {}, **{f"a{k}": arg for k, arg in enumerate(args)}}
    for name, expression in trace.outside.steps:
        names[name] = eval(expression, names)
    return names | {f"r{k}": result for k, result in enumerate(results)}


def run(transformed, *args, compiled):
    return transformed(*args) if compiled else interpreted(transformed, *args)


def check_value(f, *args, compiled=False):
    """The result, and what is written to the arguments, against plain NumPy."""
    theirs, ours = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = f(*theirs)
    assert_same(run(jitgrad.jit(f), *ours, compiled=compiled), expected)
    assert_same(*([leaf for leaf in leaves(given) if isinstance(leaf, np.ndarray)] for given in (ours, theirs)))


def check_right_or_refused(f, *args):
    """For code that need not compile, but must never give a wrong answer."""
    with contextlib.suppress(jitgrad.TraceError):
        check_value(f, *args)


def differences(f, x, *rest, step=1e-6):
    """Central differences of a scalar function, with respect to its first argument."""
    x = np.asarray(x, np.result_type(np.asarray(x), float))
    slopes = np.zeros_like(x)
    for position, unit in itertools.product(np.ndindex(x.shape), (1, 1j) if np.iscomplexobj(x) else (1,)):
        nudge = np.zeros_like(x)
        nudge[position] = step * unit
        with np.errstate(all="ignore"):
            rise = f(x + nudge, *copy.deepcopy(rest)) - f(x - nudge, *copy.deepcopy(rest))
        slopes[position] += unit * rise / (2 * step)
    return slopes


def check_gradient(f, x, *rest, compiled=False):
    """The value against plain NumPy, and the gradient in the float64 array `x` against differences."""
    before = copy.deepcopy((x, *rest))
    value, gradient = run(jitgrad.value_and_grad(f), x, *rest, compiled=compiled)
    np.testing.assert_equal((x, *rest), before)
    with np.errstate(all="ignore"):
        assert_same(value, np.float64(f(*before)))
    expected = differences(f, x, *rest)
    assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-7 * max(1, abs(value)))


def check_both(f, x, *rest, compiled=False):
    check_value(f, x, *rest, compiled=compiled)
    check_gradient(f, x, *rest, compiled=compiled)


def sample(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


class Cases(list):
    """A decorator that collects functions, and a way to run a test on each of them."""

    def __call__(self, function):
        self.append(function)
        return function

    @property
    def each(self):
        return pytest.mark.parametrize("f", self, ids=lambda function: function.__name__)
