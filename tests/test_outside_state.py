"""Nothing is frozen: whatever a function reads from outside is read again at each call."""

import collections
import contextlib
import dataclasses
import enum
import functools
import math
import random
import time
import types

import numba
import numpy as np
import pytest
import scipy.special
from checks import assert_same, defined, sample

import jitgrad

X = sample(3)


def follows(f, *changes, args=(X,)):
    """The compiled function agrees with the plain one at first, and after each change."""
    compiled = jitgrad.jit(f)
    for change in (lambda: None, *changes):
        change()
        assert_same(compiled(*args), f(*args))
    return compiled.cache_info().traces


def setting(target, key, *values):
    store = target.__setitem__ if hasattr(target, "__setitem__") else functools.partial(setattr, target)
    return [functools.partial(store, key, value) for value in values]


def test_floats_and_arrays_change_without_a_new_trace():
    names = defined("GAIN, TABLE = 2.0, np.ones(3)\ndef f(x): return GAIN * TABLE * x")
    edits = setting(names, "GAIN", 3.0, np.nan, 0.5) + setting(names["TABLE"], 1, 7.0) + setting(names, "TABLE", X)
    assert follows(names["f"], *edits) == 1


def test_global_changes_type():
    names = defined("GAIN = 2.0\ndef f(x): return GAIN * x")
    values = 1, 2, True, np.float32(3), np.ones((2, 1)), [1, 2, 3], 2.0
    follows(names["f"], *setting(names, "GAIN", *values), args=(X.astype(np.float32),))


def test_flags_and_strings_choose_the_branch():
    names = defined(
        "MODE = 'a'\ndef f(x): return x if MODE is None else -x if MODE == 'a' else x * 2 if MODE else x * 3"
    )
    follows(names["f"], *setting(names, "MODE", "b", "", None, True, False, "a"))


def test_integer_that_is_needed_while_tracing():
    names = defined("AXIS = 0\ndef f(m): return m.sum(axis=AXIS)")
    follows(names["f"], *setting(names, "AXIS", 1, -1, 0, None), args=(sample(2, 2),))


def test_global_comes_to_shadow_a_builtin():
    names = defined("def f(x): return abs(x)")
    follows(names["f"], *setting(names, "abs", np.negative), lambda: names.pop("abs"))


def test_deleted_global_is_a_name_error():
    names = defined("GAIN = 2.0\ndef f(x): return GAIN * x")
    f = jitgrad.jit(names["f"])
    f(X)
    del names["GAIN"]
    with pytest.raises(NameError, match="GAIN"):
        f(X)


def test_closure_cell():
    gain = 2.0

    def raise_gain():
        nonlocal gain
        gain += 1

    assert follows(lambda x: gain * x, raise_gain) == 1


def test_helper_is_replaced():
    def scaling(gain):
        return lambda x: gain * x

    names = defined("def f(x): return helper(x)", helper=scaling(2.0))
    others = scaling(3.0), np.negative, numba.njit(lambda x: x + 1), jitgrad.jit(scaling(4.0)), jitgrad.jit(np.abs)
    follows(names["f"], *setting(names, "helper", *others, functools.partial(np.multiply, 5.0)))


def test_helpers_that_share_code_but_not_globals():
    first, second = (defined("def helper(x): return GAIN * x", GAIN=gain) for gain in (2.0, 3.0))
    twin = types.FunctionType(first["helper"].__code__, second)
    follows(lambda x, helper: helper(x), *setting(first, "GAIN", 4.0), args=(X, first["helper"]))
    f = jitgrad.jit(lambda x, helper: helper(x))
    assert_same([f(X, first["helper"]), f(X, twin)], [4 * X, 3 * X])


def test_code_and_defaults_are_replaced_in_place():
    def f(x, gain=2.0, *, shift=0.0):
        return gain * x + shift

    def reloaded(x, gain=2.0, *, shift=0.0):
        return gain * x - shift

    changes = setting(f, "__defaults__", (3.0,)) + setting(f.__kwdefaults__, "shift", 1.0)
    follows(f, *changes, *setting(f, "__code__", reloaded.__code__))


def test_global_of_a_numba_helper():
    names = defined("GAIN = 2.0\n@njit\ndef helper(x): return GAIN * x", njit=numba.njit)
    f = jitgrad.jit(lambda x: names["helper"](x))
    f(X)
    names["GAIN"] = 3.0
    assert_same(f(X), 3 * X)


@pytest.mark.parametrize(
    "settings",
    [types.ModuleType("settings"), types.SimpleNamespace(), type("Settings", (), {}), type("Settings", (), {})()],
    ids=["module", "namespace", "class", "instance"],
)
def test_attribute(settings):
    settings.gain = 2.0
    follows(lambda x: settings.gain * x, *setting(settings, "gain", 3.0, X))


@pytest.mark.parametrize(
    "settings", [types.ModuleType("settings"), type("Settings", (), {}), type("Settings", (), {})()], ids=type
)
def test_attribute_that_comes_and_goes(settings):
    follows(
        lambda x: getattr(settings, "gain", 2.0) * x, *setting(settings, "gain", 3.0), lambda: delattr(settings, "gain")
    )


def test_methods_properties_and_class_attributes():
    class Scaler:
        gain = 2.0

        @property
        def twice(self):
            return 2 * self.gain

        def apply(self, x):
            return self.twice * x

    scaler = Scaler()
    changes = setting(Scaler, "gain", 3.0) + setting(scaler, "gain", 4.0) + setting(Scaler, "twice", 1.5)
    follows(lambda x: scaler.apply(x), *changes, *setting(Scaler, "apply", lambda self, x: -x))


def test_bound_method_sees_its_object():
    class Scaler:
        def apply(self, x):
            return self.gain * x

    scaler = Scaler()
    scaler.gain = 2.0
    assert follows(scaler.apply, *setting(scaler, "gain", 3.0)) == 1


def test_class_of_an_object_made_inside():
    @dataclasses.dataclass
    class Scaler:
        shift: float = 1.0
        gain = 2.0

    follows(lambda x: Scaler().gain * x + Scaler().shift, *setting(Scaler, "gain", 3.0))


def test_containers_are_edited():
    settings = {"gains": [1.0, 2.0], "shift": 0.5}
    changes = [
        *setting(settings["gains"], 0, 3.0),
        lambda: settings["gains"].append(4.0),
        lambda: settings.pop("shift"),
    ]
    follows(lambda x: sum(settings["gains"]) * x + settings.get("shift", 0.0), *changes)


def test_long_list_is_edited():
    data = [0.5] * 100
    follows(lambda x: sum(data) * x, *setting(data, 40, 2.0), lambda: data.append(1.0))


def test_index_array_is_edited():
    picks = np.array([0, 1])
    follows(lambda x: x[picks], *setting(picks, 0, 2, -2))


@pytest.mark.parametrize(
    "make, read, edit",
    [
        (lambda: {1, 2}, lambda s: 3 in s, lambda s: s.add(3)),
        (lambda: {1, 2}, lambda s: len(s), lambda s: s.add(3)),
        (lambda: set(), lambda s: 1 if s else 2, lambda s: s.add(3)),
        (lambda: collections.deque([1.0]), lambda s: s[-1], lambda s: s.append(3.0)),
        (lambda: collections.UserDict(a=1.0), lambda s: s["a"], lambda s: s.update(a=3.0)),
        (lambda: collections.Counter(a=1), lambda s: s["b"], lambda s: s.update("b")),
        (lambda: type("Settings", (dict,), {})(a=1.0), lambda s: s.get("a"), lambda s: s.update(a=3.0)),
        (lambda: type("Gains", (list,), {})([1.0]), lambda s: s[0], lambda s: s.insert(0, 3.0)),
        (lambda: bytearray(b"a"), lambda s: s[0], lambda s: s.insert(0, 3)),
        (lambda: types.SimpleNamespace(a=1), lambda s: s == types.SimpleNamespace(a=1), lambda s: setattr(s, "a", 2)),
        (lambda: types.SimpleNamespace(a=1.0), lambda s: s.__dict__["a"], lambda s: setattr(s, "a", 2.0)),
        (lambda: np.poly1d([1.0, 2.0]), lambda s: s(2.0), lambda s: s.__setitem__(0, 5.0)),
        (lambda: np.polynomial.Polynomial([1.0, 2.0]), lambda s: s(2.0), lambda s: s.coef.fill(5.0)),
        (lambda: np.polynomial.Polynomial([1.0, 2.0]), lambda s: s.coef[0], lambda s: s.coef.fill(5.0)),
        (lambda: np.polynomial.Polynomial([1.0, 2.0]), lambda s: s.roots()[0], lambda s: s.coef.fill(5.0)),
    ],
)
def test_other_mutable_object_is_followed_or_refused(make, read, edit):
    state = make()
    with contextlib.suppress(jitgrad.TraceError):
        follows(lambda x: read(state) * x, lambda: edit(state))


def test_objects_compared_by_identity():
    first, second = object(), object()
    f = jitgrad.jit(lambda a, b: 1.0 if a is b else 2.0)
    assert [f(first, second), f(first, first), f(second, first)] == [2.0, 1.0, 2.0]


def test_objects_as_keys():
    first, second = object(), object()
    gains = {first: 1.0, second: 2.0}
    f = jitgrad.jit(lambda key: gains[key])
    with contextlib.suppress(jitgrad.TraceError):
        assert [f(first), f(second)] == [1.0, 2.0]


def test_jit_writes_to_a_global_array_and_grad_does_not():
    calls = np.zeros(1)

    def f(x):
        calls[0] += 1
        return calls[0] * x

    assert [jitgrad.jit(f)(2.0), jitgrad.grad(f)(2.0), calls[0]] == [2.0, 2.0, 1.0]


def test_argument_that_is_also_a_global_is_differentiated_once():
    assert_same(jitgrad.grad(lambda x: np.sum(x * X))(X), X)


@pytest.mark.parametrize(
    "statement",
    ["global COUNT; COUNT += 1", "LOG.append(x)", "CACHE['x'] = x", "STATE.x = x", "LOG[:] = [1]", "f.x = 1"],
)
def test_change_to_outside_python_state_is_refused(statement):
    names = defined(f"def f(x):\n  {statement}\n  return x", COUNT=0, LOG=[], CACHE={}, STATE=types.SimpleNamespace())
    with pytest.raises(jitgrad.TraceError):
        jitgrad.jit(names["f"])(1.0)
    assert (names["COUNT"], names["LOG"], names["CACHE"], vars(names["STATE"])) == (0, [], {}, {})


@pytest.mark.parametrize(
    "draw",
    [random.random, time.perf_counter_ns, np.random.rand, np.random.default_rng(0).random, iter(range(9)).__next__],
)
def test_impure_call_happens_on_each_call_or_is_refused(draw):
    f = jitgrad.jit(lambda: draw())
    with contextlib.suppress(jitgrad.TraceError):
        assert f() != f()


def test_state_under_two_transformations_is_read_afresh():
    class Model:
        scale = 2.0

        def loss(self, x):
            return self.scale * np.sin(x)

    model, weights, x = Model(), np.ones(2), np.zeros(3)
    by_method = jitgrad.vmap(jitgrad.grad(model.loss))
    by_partial = jitgrad.jit(jitgrad.grad(functools.partial(lambda w, x: w[0] * np.sin(x), weights)))
    assert (by_method(x)[0], by_partial(0.0)) == (2, 1)
    model.scale = weights[0] = 5.0
    assert (by_method(x)[0], by_partial(0.0)) == (5, 5)


def test_bound_methods_of_containers_and_arrays():
    settings, matrix = {"k": 2.0}, np.eye(3)
    get, dot = settings.get, matrix.dot
    follows(lambda x: dot(x) * get("k"), *setting(settings, "k", 7.0), *setting(matrix, 0, 4.0))
    scaled = jitgrad.jit(lambda x, item: x * item(0))
    assert [scaled(1.0, [k].__getitem__) for k in (2.0, 7.0)] == [2.0, 7.0]


@pytest.mark.parametrize(
    "make", [lambda: {"s": 1.0}, lambda: [1.0], lambda: tuple([1.0]), lambda: functools.partial(abs)]
)
def test_is_compares_the_users_own_containers(make):
    default = make()
    signed = jitgrad.jit(lambda x, options=default: x if options is default else -x)
    assert [signed(1.0), signed(1.0, default), signed(1.0, make()), signed(1.0, default)] == [1, 1, -1, 1]


def test_attributes_of_keys_and_members():
    class Spring:
        def __init__(self):
            self.rest = 1.0

    class Phase(enum.Enum):
        SOLID = 20

    Phase.SOLID.density = np.ones(3)
    stiffness, fixed = {(spring := Spring()): 2.0}, frozenset([member := Spring()])

    def f(x):
        total = sum([k * (x - key.rest) for key, k in stiffness.items()]) + sum([item.rest for item in fixed])
        return total * Phase.SOLID.density * Phase.SOLID.value

    follows(f, *setting(spring, "rest", 2.0), *setting(member, "rest", 5.0), *setting(Phase.SOLID, "density", X))


def test_keys_that_are_equal_but_of_other_types():
    first_key = jitgrad.jit(lambda table: [key for key in table][0])
    assert [type(first_key({key: 0.0})) for key in (1, 1.0, True)] == [int, float, bool]


def test_a_function_that_has_borrowed_a_librarys_name():
    names = defined(
        "@functools.wraps(math.exp)\ndef fake(x): return GAIN * x", functools=functools, math=math, GAIN=3.0
    )
    fake = names["fake"]
    follows(lambda x: x * fake(1.0), *setting(names, "GAIN", 7.0))


def test_a_named_tuple_with_a_constructor_of_its_own_is_refused():
    class Scaled(collections.namedtuple("Scaled", "x")):
        def __new__(cls, x):
            return super().__new__(cls, X[0] * x)

    with pytest.raises(jitgrad.TraceError, match="cannot make a `Scaled`"):
        jitgrad.jit(lambda x: Scaled(x).x)(1.0)


def test_a_name_or_attribute_that_was_missing_and_private_attributes():
    class Model:
        def __init__(self):
            self.__gain = 2.0

        def __call__(self, x):
            return x * self.__gain if x > 0 else self.late

    names = defined("def f(x): return x if x > 0 else LATE")
    for compiled, target, name in [
        (jitgrad.jit(model := Model()), model, "late"),
        (jitgrad.jit(names["f"]), names, "LATE"),
    ]:
        assert compiled(1.0) == compiled.__wrapped__(1.0)
        setting(target, name, 5.0)[0]()
        assert compiled(-1.0) == 5.0


def test_a_number_that_is_needed_while_compiling_may_be_nan_or_minus_zero():
    root = jitgrad.jit(lambda x: scipy.special.cbrt(x))
    assert [repr(float(root(x))) for x in (0.0, -0.0, math.nan, math.nan)] == ["0.0", "-0.0", "nan", "nan"]


def test_a_long_list_of_huge_integers_does_not_become_floats():
    with pytest.raises(OverflowError):
        jitgrad.jit(lambda items: items[0])([2**63 + 1, -1] * 20)


@dataclasses.dataclass
class Net:
    weights: np.ndarray

    def __post_init__(self):
        self.layers, self.shape = [self.weights], self.weights.shape


@pytest.mark.parametrize(
    "derivative",
    [jitgrad.grad, functools.partial(jitgrad.jacobian, sparse=True), lambda f: functools.partial(jitgrad.trace, f)],
)
def test_what_a_differentiated_dataclass_has_derived_from_its_fields_is_refused(derivative):
    with pytest.raises(jitgrad.TraceError, match="layers` is not a field"):
        derivative(lambda nets: np.sum(nets[0].layers[0] ** 2))([Net(X)])


def test_such_a_dataclass_may_have_integers_or_not_be_differentiated():
    assert_same(jitgrad.grad(lambda net: net.shape[0] * np.sum(net.weights))(Net(X)).weights, np.full(3, 3.0))
    assert_same(jitgrad.grad(lambda x, net: x @ net.layers[0])(X + 1, Net(X)), X)
