"""`ravel` and its inverse, in plain Python and in compiled code."""

import dataclasses
import gc
import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np
import pytest
from checks import assert_same

import jitgrad


class Layer(NamedTuple):
    weights: Any
    bias: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Model:
    layers: Any
    scale: Any
    name: Any = "model"


def model():
    return Model([Layer(np.arange(6.0).reshape(2, 3), np.float32(6)), Layer(np.array(7.0), None)], {"z": 8.0, "a": 9})


TREES = {
    "nested": (model(), np.arange(10.0)),
    "array": (np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.arange(6.0)),
    "number": (0.1, np.array([0.1])),
    "single precision": ([np.ones(2, "f4"), np.float32(3)], np.array([1, 1, 3], "f4")),
    "a float beside float32": ((np.ones(1, "f4"), 0.1), np.array([1, 0.1])),
    "complex": ({"z": np.array([1 + 2j]), "x": np.array([3.0]), "w": 4j}, np.array([1 + 2j, 3, 4j])),
    "discrete": ((np.array([True, False]), np.array([-3], "i4"), 2.5, True), np.array([1, 0, -3, 2.5, 1])),
    "an empty array": ((np.zeros((0, 3)), 1.0), np.array([1.0])),
    "no numbers": ({"a": (), "b": [None]}, np.zeros(0)),
    "a long list": ([float(k) for k in range(40)], np.arange(40.0)),
}
each_tree = pytest.mark.parametrize(("tree", "flat"), TREES.values(), ids=TREES)


def spelt(tree):
    """NumPy's repr has the type, dtype, shape and values of each leaf."""
    with np.printoptions(floatmode="unique"):
        return repr(tree)


@each_tree
def test_there_and_back(tree, flat):
    vector, unravel = jitgrad.ravel(tree)
    assert_same(vector, flat)
    assert spelt(unravel(flat)) == spelt(tree)
    assert spelt(pickle.loads(pickle.dumps(unravel))(flat)) == spelt(tree)


@each_tree
def test_there_and_back_in_compiled_code(tree, flat):
    @jitgrad.jit
    def both_ways(tree, flat, made_outside):
        vector, made_inside = jitgrad.ravel(tree)
        return vector, made_inside(flat), made_outside(flat)

    vector, *rebuilt = both_ways(tree, flat, jitgrad.ravel(tree)[1])
    assert_same(vector, flat)
    assert spelt(rebuilt) == spelt([tree, tree])


def test_nothing_shares_memory():
    weights = np.ones(3)
    flat, unravel = jitgrad.ravel(weights)
    assert not np.shares_memory(flat, weights)
    assert not np.shares_memory(unravel(flat), flat)


def loss(model):
    first, second = model.layers
    first.weights[0] *= 2
    return np.sum(first.weights**2) * model.scale["z"] + first.bias * second.weights * model.scale["a"]


def test_the_gradient_through_unravel():
    flat, unravel = jitgrad.ravel(model())
    expected = np.array([0, 64, 128, 48, 64, 80, 63, 54, 70, 0.0])
    assert_same(jitgrad.grad(lambda v: loss(unravel(v)))(flat), expected)
    assert_same(flat, np.arange(10.0))


def test_a_tape_sees_through_unravel():
    flat, unravel = jitgrad.ravel({"x": np.array([1.0, 2.0]), "scale": 3.0})
    with jitgrad.GradientTape() as tape:
        watched = tape.watch(flat)
        params = unravel(watched)
        total = params["scale"] * np.sum(params["x"])
    assert_same(tape.gradient(total, watched), np.array([3.0, 3.0, 3.0]))


def test_the_gradient_through_ravel_serves_any_length():
    gradient = jitgrad.grad(lambda tree: np.sum(jitgrad.ravel(tree)[0] ** 2))
    for length in (20, 30):
        tree = {"w": np.arange(length * 2.0).reshape(length, 2), "b": 3.0}
        assert_same(gradient(tree), {"w": 2 * tree["w"], "b": 6.0})
    assert gradient.cache_info().traces == 1


def test_another_unravel_is_traced_only_if_it_differs():
    gradient = jitgrad.grad(lambda v, unravel: np.sum(unravel(v)["a"]))
    one, two = np.zeros(1), np.zeros(2)
    for tree, expected, traces in [
        ({"a": one, "b": two}, [1, 0, 0], 1),
        ({"a": one + 1, "b": two}, [1, 0, 0], 1),
        ({"b": one, "a": two}, [0, 1, 1], 2),
        ({"a": two, "b": one}, [1, 1, 0], 3),
    ]:
        assert gradient(*jitgrad.ravel(tree)).tolist() == expected
        assert gradient.cache_info().traces == traces


@pytest.mark.parametrize("shape", [(19,), (21,), (20, 1), ()])
def test_a_vector_of_another_shape_is_refused(shape):
    _, unravel = jitgrad.ravel([np.zeros(12), np.zeros(8)])
    compiled = jitgrad.jit(lambda v: unravel(v)[0])
    compiled(np.zeros(20))
    for function in (unravel, compiled):
        with pytest.raises(
            ValueError, match=rf"a vector of length 20, but got an array of shape \({shape[0] if shape else ''}"
        ):
            function(np.zeros(shape))


@pytest.mark.parametrize(
    ("leaf", "name"), [({1.0}, "a set"), (np.array(["a"]), "an array of <U1"), (np.ma.ones(2), "a MaskedArray")]
)
def test_other_leaves_are_refused(leaf, name):
    with pytest.raises(TypeError, match=f"cannot ravel {name}"):
        jitgrad.ravel([1.0, leaf])


def test_an_unravel_made_in_compiled_code_stays_there():
    with pytest.raises(jitgrad.TraceError, match="cannot return a Unravel"):
        jitgrad.jit(lambda tree: jitgrad.ravel(tree))([np.ones(20)])


def test_arrays_are_freed_without_waiting_for_the_collector():
    flat, unravel = jitgrad.ravel({"w": np.ones(3)})
    gc.disable()
    try:
        tree = unravel(flat)
        jitgrad.ravel(tree)
        array = weakref.ref(tree.pop("w"))
        assert array() is None
    finally:
        gc.enable()
