"""Every supported function in the table of cases, against the function itself.

Where NumPy raises an error, so must jitgrad, and of the same kind.
"""

import copy
import dataclasses
import importlib
import math
import os
import runpy
import types
from pathlib import Path

import cases
import numpy as np
import pytest
from cases import CASES, REFUSED, label
from cases.inputs import EMPTY, LARGE, SMALL, inputs
from cases.ufuncs import OF_NUMPY
from checks import _names_for, assert_same, interpreted, leaves

import jitgrad
from jitgrad.ir.interpreter import interpret
from jitgrad.ir.verifier import verify
from jitgrad.tracing.table import ATTRIBUTES, DEFERRED, FUNCTIONS, implementation_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore:.*2-dimensional vectors", "ignore:'where' used"
)
ERRORS = (IndexError, ValueError, TypeError, ZeroDivisionError)
STRIDE = 1 if os.environ.get("JITGRAD_COMPILE_ALL_CASES") else 80  # Compiling them all takes minutes.
DOCS = Path(__file__).parents[1] / "docs"


def unoptimised(transformed, *args):
    """The result from the IR with array values, which is much faster to interpret than loops.

    It raises `SingularPointFound` if a library function would need the slow limit at these generic inputs.
    """
    lowered = transformed.lower(*args)
    trace, program = lowered.staged.trace, lowered.backward_ir
    verify(program)
    return eval(trace.returned, _names_for(trace, args, interpret(program, trace.example)))


def compiled(transformed, *args):
    return transformed(*args)


def check(run, function, args):
    """Whether NumPy accepts the arguments."""
    try:
        expected = function(*copy.deepcopy(args))
    except ERRORS as error:
        with pytest.raises(tuple(kind for kind in ERRORS if isinstance(error, kind))):
            run(jitgrad.jit(function), *args)
        return False
    actual = run(jitgrad.jit(function), *args)
    assert_same(actual, expected)
    # Python's numbers and NumPy's promote differently.
    assert [type(leaf).__module__ for leaf in leaves(actual)] == [type(leaf).__module__ for leaf in leaves(expected)]
    return True


def is_double(value):
    return isinstance(value, float | complex | np.ndarray) and np.result_type(value) in (np.float64, np.complex128)


def check_slope(run, function, args):
    """The gradient of a weighted sum of the finite results, along one direction, against differences."""
    rng = np.random.default_rng(1)
    active = tuple(k for k, arg in enumerate(args) if is_double(arg))
    results = function(*args)
    if not active or not any(map(is_double, leaves(results))):
        return

    def weighted(result):
        if isinstance(result, dict):
            return weighted(list(result.values()))
        if isinstance(result, list | tuple):
            total = 0.0
            for item in result:
                total = 0.9 * total + weighted(item)
            return total
        values = np.ravel(result)
        phases = np.arange(values.size)
        weights = np.exp(1j * (phases + 0.4)) if np.iscomplexobj(values) else np.cos(phases)
        return np.sum(np.where(np.isfinite(values), values, 0) * weights).real

    def loss(*args):
        return weighted(function(*args))

    direction = {k: rng.standard_normal(np.shape(args[k])) for k in active}
    direction |= {k: d + 1j * rng.standard_normal(d.shape) for k, d in direction.items() if np.iscomplexobj(args[k])}

    def moved(step):
        return loss(*(copy.copy(x) + step * direction[k] if k in active else x for k, x in enumerate(args)))

    gradients = run(jitgrad.grad(loss, active), *args)
    slope = sum(np.vdot(gradient, direction[k]).real for k, gradient in zip(active, gradients, strict=True))
    np.testing.assert_allclose(slope, (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-6, atol=1e-7)


each_case = pytest.mark.parametrize("case", CASES, ids=label)


@each_case
def test_values_and_dtypes(case):
    for extents, dtype in ((SMALL, np.float64), (LARGE, np.float32), (SMALL, np.int32), (EMPTY, np.float64)):
        check(unoptimised, case, inputs(case, extents, dtype))


@each_case
def test_strided_inputs_and_gradients(case):
    if check(unoptimised, case, inputs(case, LARGE, strided=True)):
        check_slope(unoptimised, case, inputs(case, LARGE))


@each_case
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_complex_inputs_are_right_or_refused(case):
    try:
        check(unoptimised, case, inputs(case, SMALL, np.complex64))
        if check(unoptimised, case, inputs(case, LARGE, np.complex128)):
            check_slope(unoptimised, case, inputs(case, LARGE, np.complex128))
    except jitgrad.TraceError as error:
        assert "complex" in error.cause


@each_case
def test_views_and_copies(case):
    def overwritten_afterwards(*args):
        own = [np.array(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        results = case(*own)
        for arg in own:
            if isinstance(arg, np.ndarray):
                arg[...] = 1
        return results

    try:
        check(unoptimised, overwritten_afterwards, inputs(case, LARGE))
    except jitgrad.TraceError as error:
        assert "may or may not share memory" in str(error)


@pytest.mark.parametrize("case", CASES[::STRIDE], ids=label)
def test_compiled(case):
    if check(compiled, case, inputs(case, LARGE)):
        check_slope(compiled, case, inputs(case, LARGE))


@pytest.mark.parametrize("ufunc", OF_NUMPY, ids=lambda ufunc: ufunc.__name__)
def test_ufunc(ufunc):
    def call(*operands):
        return ufunc(*operands)

    floats = np.array([-np.inf, -2.5, -1, -0.3, 0, 0.5, 1, 3.5, np.inf, np.nan])
    whole = np.array([-7, -1, 0, 1, 2, 70])
    for values in (floats, floats.astype(np.float32), whole, abs(whole).astype(np.uint32), whole > 0):
        operands = [values[:, None], values][: ufunc.nin]
        if values.dtype != bool or "??->?" in ufunc.types or "?->?" in ufunc.types:  # Others give float16.
            check(unoptimised, call, operands)
    smooth = [np.array([0.23, 0.61, 0.87]) + (ufunc is np.arccosh), np.array([0.4, 0.28, 1.3])][: ufunc.nin]
    if check(interpreted, call, smooth):
        check_slope(unoptimised, call, smooth)


@pytest.mark.parametrize("case", REFUSED, ids=label)
def test_refusals_name_the_line_and_a_remedy(case):
    case(*inputs(case, SMALL))
    with pytest.raises(jitgrad.TraceError) as caught:
        jitgrad.jit(case).lower(*inputs(case, SMALL))
    assert caught.value.location.line == case.__code__.co_firstlineno
    assert caught.value.remedy


def test_sorting_every_length_with_one_compilation():
    order = jitgrad.jit(lambda x: (np.argsort(x, kind="stable"), np.searchsorted(np.sort(x), x)))
    for length in [*range(9, 70), 1024, 1025, 100_000]:
        x = np.random.default_rng(length).integers(0, length, length) / 2
        assert_same(order(x), (np.argsort(x, kind="stable"), np.searchsorted(np.sort(x), x)))
    assert order.cache_info().traces == 1


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_neighbours_of_floats_are_exact(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(info.minexp - info.nmant, info.maxexp))
    x = np.concatenate([powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), [info.max, np.inf, np.nan]])
    x = np.concatenate([x, -x]).astype(dtype)

    def f(x):
        return *np.frexp(x), np.spacing(x), *(np.nextafter(x, to) for to in (0, np.inf, -np.inf))

    for got, wanted in zip(jitgrad.jit(f)(x), f(x), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_integer_functions_at_their_limits():
    def f(k):
        return np.gcd.outer(k, k), [math.isqrt(x) for x in k[2:]]

    # Neighbours in Fibonacci's sequence take Euclid's algorithm longest.
    k = np.array([1 - 2**63, -1, 0, 2**63 - 1, 3037000499**2 - 1, 7540113804746346429, 4660046610375530309])
    assert_same(jitgrad.jit(f)(k), f(k))


def test_the_nearest_remainder_breaks_ties_to_even():
    pairs = np.array([[5, 2], [7, 2], [-5, 2], [3, -2], [-0.0, 1], [1, np.inf], [1e308, 1.5e308], [np.nan, 1]])
    check(unoptimised, lambda pairs: [math.remainder(x, y) for x, y in pairs], [pairs])


@dataclasses.dataclass
class Holder:
    value: object


def test_a_shallow_copy_is_of_the_same_kind():
    def f(x):
        held = Holder(x.copy())
        twin = copy.copy(held)
        twin.value += 1
        twin.value = x
        return copy.copy("ab") == "ab", copy.copy(None) is None, type(copy.copy(range(2))) is range, held.value

    check(unoptimised, f, [np.ones(2)])


def test_putting_no_values_changes_nothing():
    check(unoptimised, lambda x: (y := x.copy(), np.put(y, [0], x[x > 1]))[0], [np.ones(2)])


@pytest.mark.parametrize("split", [np.hsplit, np.vsplit, np.dsplit])
@pytest.mark.parametrize("rank", range(4))
def test_splits_need_enough_axes(split, rank):
    check(unoptimised, lambda x: split(x, 2), [np.ones([2] * rank)])


def test_stencils_have_no_modular_indices():
    def neighbours(u):
        return np.roll(u, 1, 0) + np.roll(u, -1, 1) + np.diff(np.pad(u, 1, "wrap"), 2)[1:-1]

    assert "%" not in jitgrad.jit(neighbours).lower(np.ones((20, 30))).source


def test_the_table_has_every_function():
    for package in list(DEFERRED):
        importlib.import_module(package)
    implementation_of(None)  # Any look-up runs the deferred entries of the packages that are imported.
    things, attributes = cases.mentioned()

    def has_case(function):
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if isinstance(owner, np.ufunc) or (isinstance(function, types.FunctionType) and "." in function.__qualname__):
            return name in attributes or name.startswith("__")  # A method, which the cases reach through an object.
        home = getattr(getattr(function, "__objclass__", function), "__module__", "")
        return function in things or str(home).startswith("jitgrad.api")

    assert set(ATTRIBUTES) - attributes == set()
    assert [function for function in FUNCTIONS if not has_case(function)] == []


def test_the_page_of_supported_functions_is_current():
    page = runpy.run_path(str(DOCS / "generate_supported.py"))["page"]()
    assert (DOCS / "supported.md").read_text() == page, "run python docs/generate_supported.py"
