"""The decorators, their options, and the structure of what they return."""

import collections
import dataclasses
import functools
import inspect
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from checks import assert_same, sample
from scipy import optimize

import jitgrad

X, Y = sample(3), sample(3, seed=1)


def energy(x, y, scale=2.0):
    """A cubic."""
    return scale * np.sum(x * x * y)


def energy_and_parts(x, y):
    return energy(x, y), {"squares": x * x, "count": len(x), "label": "cubic", "nothing": None}


@jitgrad.grad
def cube_slope(x):
    return x**3


class Layer(NamedTuple):
    weights: np.ndarray
    bias: float


@dataclasses.dataclass(frozen=True)
class Model:
    layer: Layer
    gains: list


def test_decorators_without_options():
    assert_same(jitgrad.jit(energy)(X, Y), energy(X, Y))
    assert_same(jitgrad.grad(energy)(X, Y), 4 * X * Y)
    assert_same(jitgrad.value_and_grad(energy)(X, Y), (energy(X, Y), 4 * X * Y))


def test_decorators_with_options():
    assert_same(jitgrad.jit()(energy)(X, Y), energy(X, Y))
    assert_same(jitgrad.grad(argnums=1)(energy)(X, Y), 2 * X * X)
    assert_same(jitgrad.value_and_grad(argnums=1)(energy)(X, Y), (energy(X, Y), 2 * X * X))


@pytest.mark.parametrize("argnums", [-2, (1,), (1, 0), [0, 2], (0, 0)], ids=str)
def test_argnums(argnums):
    slopes = 4 * X * Y, 2 * X * X, np.sum(X * X * Y)
    gradient = jitgrad.grad(energy, argnums)(X, Y, 2.0)
    assert isinstance(gradient, np.ndarray if isinstance(argnums, int) else tuple)
    assert_same(gradient, slopes[argnums] if isinstance(argnums, int) else [slopes[k] for k in argnums])


def test_has_aux():
    value, aux = energy_and_parts(X, Y)
    np.testing.assert_equal(jitgrad.grad(energy_and_parts, has_aux=True)(X, Y)[1], aux)
    (got, got_aux), gradient = jitgrad.value_and_grad(energy_and_parts, has_aux=True)(X, Y)
    np.testing.assert_equal(got_aux, aux)
    assert_same((got, gradient), (value, 4 * X * Y))


def test_aux_that_is_an_argument_is_not_the_gradient():
    gradient, (same, written) = jitgrad.grad(lambda x: (np.sum(x), (x, x[::-1])), has_aux=True)(X)
    assert_same((gradient, same, written), (np.ones(3), X, X[::-1]))


def test_keywords_and_defaults():
    g = jitgrad.grad(energy)
    assert_same(g(X, Y), 4 * X * Y)
    assert_same(g(X, Y, scale=3.0), 6 * X * Y)
    assert_same(g(X, scale=5.0, y=Y), 10 * X * Y)
    assert_same(g(y=X, x=Y), 4 * X * Y)
    assert_same(g(x=X, y=Y), 4 * X * Y)


def test_keywords_named_like_our_own():
    f = jitgrad.jit(lambda self, function, args, kwargs: self - 2 * function + args * kwargs)
    assert f(self=1.0, function=2.0, args=3.0, kwargs=4.0) == 9.0


def test_gradient_has_the_structure_of_its_argument():
    def loss(tree):
        model, extra = tree["model"], tree["extra"]
        return np.sum(model.layer.weights**2) * model.gains[1][0] + model.layer.bias * extra["a"]

    extra = collections.OrderedDict(b=np.float32(1), a=3.0, missing=None)
    gradient = jitgrad.grad(loss)({"model": Model(Layer(X, 0.5), [Y, (2.0,), []]), "extra": extra})
    model = gradient["model"]
    assert (type(model), type(model.layer), type(gradient["extra"])) == (Model, Layer, collections.OrderedDict)
    assert [type(gain) for gain in model.gains] == [np.ndarray, tuple, list]
    assert_same((model.layer, model.gains), (4 * X, 3.0, np.zeros(3), np.sum(X * X)))
    assert list(gradient["extra"].items()) == [("b", 0.0), ("a", 0.5), ("missing", None)]
    assert type(gradient["extra"]["b"]) is np.float32


def test_jit_returns_containers():
    model = jitgrad.jit(lambda x: Model(Layer(x + 1, 2.0), [x.sum(), len(x), x[0] > 9]))(X)
    assert (type(model), type(model.layer)) == (Model, Layer)
    assert_same((model.layer, model.gains), (X + 1, 2.0, X.sum(), 3, False))


def test_one_array_twice_in_a_tree_has_two_gradients():
    assert_same(jitgrad.grad(lambda pair: np.sum(pair[0] * pair[1] ** 2))([X, X]), [X * X, 2 * X * X])


def test_one_dataclass_as_two_arguments_has_two_gradients():
    model = Model(Layer(X, 0.5), [])
    first, second = jitgrad.grad(lambda a, b: a.layer.bias * b.layer.bias**2, argnums=(0, 1))(model, model)
    assert (first.layer.bias, second.layer.bias) == (0.25, 0.5)


def test_dataclass_argument_that_is_also_a_closure_variable():
    model = Model(Layer(X, 0.5), [])
    assert jitgrad.grad(lambda a: a.layer.bias * model.layer.bias**2)(model).layer.bias == 0.25


def test_scalar_results_keep_their_kind():
    def f(x, k):
        return x[0], float(x[0]), k + 1, k > 0, x[0] > 0, np.sum(x > 0), np.asarray(x[0]), 1.5, None

    assert list(map(type, jitgrad.jit(f)(X, 20))) == list(map(type, f(X, 20)))


def test_gradient_of_a_constant_is_zero():
    assert_same(jitgrad.value_and_grad(lambda x: 2.5)(X), (2.5, np.zeros(3)))


def test_stop_gradient():
    assert_same(jitgrad.grad(lambda x: np.sum(x * jitgrad.stop_gradient({"x": x})["x"]))(X), X)


class Well:
    def __init__(self, depth):
        self.depth = depth

    def __call__(self, x):
        return self.depth * x * x

    @jitgrad.jit
    def height(self, x):
        return self(x)

    @jitgrad.grad(argnums=1)
    def force(self, x):
        return -self.height(x)


def test_methods():
    for depth in (2.0, 5.0):
        assert (Well(depth).height(3.0), Well(depth).force(3.0)) == (9 * depth, -6 * depth)
    assert Well.force.cache_info().traces == 1


def test_other_callables():
    well = Well(2.0)
    assert jitgrad.grad(well)(3.0) == jitgrad.grad(well.__call__)(3.0) == jitgrad.grad(well.height)(3.0) == 12.0
    assert_same(jitgrad.grad(functools.partial(energy, y=Y))(X), 4 * X * Y)
    assert_same(jitgrad.grad(np.sin)(0.5), np.cos(0.5))


def test_repeated_gradients():
    derivatives = [lambda x: np.sin(2 * x)]
    for _ in range(3):
        derivatives.append(jitgrad.grad(derivatives[-1]))
    assert_same([f(0.3) for f in derivatives[2:]], [-4 * np.sin(0.6), -8 * np.cos(0.6)])


def test_second_derivative_through_control_flow():
    def power(x):
        result = 1.0
        while result < 100:
            result = result * x if x > 0 else 1000.0
        return result

    assert_same(jitgrad.grad(jitgrad.grad(power))(2.0), 7 * 6 * 2.0**5)


def test_inner_gradient_does_not_confuse_the_variables():
    assert jitgrad.grad(lambda x: x * jitgrad.grad(lambda y: x + y)(x))(2.0) == 1.0
    assert jitgrad.grad(lambda x: x * jitgrad.grad(lambda y: x * y)(2.0))(3.0) == 6.0


def test_gradient_through_steps_of_gradient_descent():
    slope = jitgrad.grad(energy)

    def descend(rate, x, y):
        for _ in range(20):
            x = x - rate * slope(x, y)
        return np.sum(x)

    assert_same(jitgrad.grad(descend)(0.01, X, Y), np.sum(-80 * Y * (1 - 0.04 * Y) ** 19 * X))


def test_gradient_in_a_trace_takes_views():
    slope = jitgrad.grad(lambda part: np.sum(part**3))

    def f(x):
        return sum(np.sum(slope(x[:i])) for i in range(len(x)))

    assert_same(jitgrad.grad(f)(x := sample(10)), 6 * x * np.arange(10)[::-1])


def test_gradient_in_a_trace_leaves_its_arguments_alone():
    def squared(x, scratch):
        scratch[:] = x
        x *= scratch
        return np.sum(x)

    def f(x):
        scratch = np.zeros(3)
        return jitgrad.grad(squared)(x, scratch), x, scratch

    assert_same(jitgrad.jit(f)(X), (2 * X, X, np.zeros(3)))


def test_metadata():
    g = jitgrad.grad(energy)
    assert (g.__name__, g.__doc__, g.__wrapped__) == ("energy", "A cubic.", energy)
    assert inspect.signature(g) == inspect.signature(energy)


def test_decorated_function_pickles():
    assert pickle.loads(pickle.dumps(cube_slope))(2.0) == 12.0


def test_lower_shows_every_stage_and_runs_nothing():
    g = jitgrad.grad(lambda x: np.sum(np.sin(x)))
    lowered = g.lower(sample(100))
    assert "sin(" in str(lowered.forward_ir) and "cos(" not in str(lowered.forward_ir)
    assert "cos(" in str(lowered.backward_ir)
    assert "for " in str(lowered.optimized_ir)
    compile(lowered.source, "<source>", "exec")
    assert "define " in lowered.llvm and ".globl" in lowered.asm
    assert g.cache_info() == (0, 0, 0)


def test_scipy_minimises_with_our_gradient():
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    found = optimize.minimize(jitgrad.value_and_grad(rosenbrock), np.zeros(12), jac=True, tol=1e-10)
    np.testing.assert_allclose(found.x, 1, atol=1e-8)
