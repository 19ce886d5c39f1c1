"""Objects and functions of other libraries either work, or are refused with advice that works."""

import re
import warnings

import numba
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from checks import assert_same, check_both, check_value, defined, interpreted, sample
from numba.experimental import jitclass

import jitgrad
from jitgrad import TraceError

X = sample(5)


def returning(expression, **names):
    return defined(f"def f(x, data=None):\n    return {expression}", jitgrad=jitgrad, **names)["f"]


def refusal(transformed, *args, kind=TraceError):
    with pytest.raises(kind) as caught:
        transformed.lower(*args).backward_ir  # noqa: B018
    return caught.value


@jitclass([("rate", numba.float64), ("weights", numba.float64[:])])
class Model:
    def __init__(self, rate, weights):
        self.rate, self.weights = rate, weights

    @property
    def twice(self):
        return 2 * self.rate

    @staticmethod
    def square(x):
        return x * x

    def __getitem__(self, k):
        return self.weights[k]

    def loss(self, x):
        return np.sum(self.square(x) * self.weights) * self.twice + self[0] * x[0]


def test_jitclass_instance_is_read_at_each_call():
    model = Model(0.5, sample(5, seed=1))
    f = returning("model.loss(x) + model.rate", model=model)
    check_both(f, X)
    compiled = jitgrad.jit(f)
    for rate in (1.0, 2.0):
        model.rate, model.weights = rate, X * rate
        assert_same(compiled(X), f(X))
    assert compiled.cache_info().traces == 1
    assert_same(interpreted(jitgrad.jit(returning("data.loss(x)")), X, model), model.loss(X))


def test_jitclass_instance_cannot_be_made_or_assigned_to():
    assert "Make it outside" in refusal(jitgrad.jit(returning("Model(1.0, x).rate", Model=Model)), X).remedy
    assert "cannot assign" in refusal(jitgrad.jit(returning("setattr(data, 'rate', x[0])")), X, Model(1.0, X)).cause


@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
@pytest.mark.parametrize(
    "use", ["x * data", "data * x", "data[0]", "data.sum()", "np.sin(data)", "x == data", "len(data)", "[*data]"]
)
def test_array_of_another_library(library, use):
    data, f = pytest.importorskip(library).asarray(X.astype(np.float32)), returning(use)
    error = refusal(jitgrad.jit(f), X, data)
    assert "`data` is a" in error.cause and use in str(error)
    assert (".numpy()" if library == "torch" else "np.asarray") in error.remedy
    assert "(`x`); convert it" in str(refusal(jitgrad.grad(f), data, kind=TypeError))
    assert "not a NumPy array" in refusal(jitgrad.vmap(np.sin), data).cause


@pytest.mark.parametrize(
    "use", ["int(data)", "float(data)", "np.zeros(data)", "x[:data]", "x[data]", "sum(range(data))"]
)
def test_tensor_is_not_taken_for_a_constant(use):
    assert "`data` is a torch" in refusal(jitgrad.jit(returning(use)), X, pytest.importorskip("torch").tensor(2)).cause


class Wrapper:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def test_array_like_of_the_users_is_an_object_until_it_is_used_as_an_array():
    check_value(returning("x * data.values"), X, Wrapper(X))
    for use in ("x * data", "x != data", "np.float64(2) * data", "np.dot(x, data)"):
        assert "np.asarray" in refusal(jitgrad.jit(returning(use)), X, Wrapper(X)).remedy


def leaky(x, slope):
    return x if x > 0 else slope * x


def test_vectorize_with_signatures():
    ufunc = numba.vectorize(["f4(f4, f4)", "f8(f8, f8)"])(leaky)
    check_both(returning("np.sum(ufunc(x, x[:, None]) ** 2) + ufunc(x[0], 0.5)", ufunc=ufunc), X)
    f = returning("ufunc(x, 2), ufunc(x[:0], x[0]), ufunc(x, x, out=np.zeros(5))", ufunc=ufunc)
    for dtype in (np.float32, np.int8, np.int64):
        check_value(f, (X * 9).astype(dtype))
    assert "ufunc" in str(refusal(jitgrad.jit(f), X + 1j, kind=TypeError))


def test_vectorize_without_signatures():
    f = returning("ufunc(x, x), ufunc(x, 0.5)", ufunc=numba.vectorize(leaky))
    for x in (np.array([-100, 3], np.int8), X):
        assert_same(interpreted(jitgrad.jit(f), x), f(x))


def test_vectorized_function_is_guarded():
    f = returning("ufunc(x)", ufunc=numba.vectorize(["f8(f8)"])(lambda x: 9 * x))
    compiled = jitgrad.jit(f)
    assert_same(compiled(X), 9 * X)
    f.__globals__["ufunc"] = numba.vectorize(["i8(f8)"])(f.__globals__["ufunc"].__wrapped__)
    assert_same(compiled(X), f(X))
    f.__globals__["ufunc"].__wrapped__.__code__ = (lambda x: 20 * x).__code__
    assert_same(compiled(X), (20 * X).astype(int))


class Typed:
    cast, kind, mapped = numba.float32, np.float32, np.vectorize(lambda x: 2 * x)


def test_class_attributes_that_are_not_methods_are_not_bound():
    check_value(returning("data.cast(x[0]), data.kind(x[0]), data.mapped(x), np.zeros(2, data.kind)"), X, Typed())


@numba.guvectorize("(n)->(n)")
def doubled(x, out):
    out[:] = 2 * x


@pytest.mark.parametrize(
    "call", ["doubled(x, x)", "quad(np.sin, 0, x[0])", "brentq(np.sin, x[0], 1)", "solve_ivp(np.add, (0, 1), x)"]
)
def test_outside_code_needs_a_primitive_only_under_differentiation(call):
    f = returning(call, doubled=doubled, brentq=scipy.optimize.brentq, **vars(scipy.integrate) | {"__name__": "m"})
    plain, differentiated = (refusal(transform(f), X) for transform in (jitgrad.jit, jitgrad.grad))
    assert call.partition("(")[0] in plain.cause and call in str(plain)
    assert "callback" in plain.remedy and "Primitive" not in plain.remedy and "Primitive" in differentiated.remedy


@pytest.mark.parametrize(("call", "advice"), [("next(v for v in x)", "make a list"), ("set([1])", "np.unique")])
def test_builtins_have_advice_of_their_own(call, advice):
    assert advice in refusal(jitgrad.grad(returning(call)), X).remedy


def test_advice_for_a_warning_works():
    remedy = refusal(jitgrad.jit(returning("warnings.warn('careful')", warnings=warnings)), X).remedy
    advised = re.search(r"jitgrad.callback\(.*\)", remedy)[0]
    with pytest.warns(UserWarning, match="careful"):
        jitgrad.jit(returning(advised, warnings=warnings, message="careful"))(X)


class OnGpu:
    __cuda_ndarray__ = True


@pytest.mark.parametrize(
    "use",
    [
        lambda x: jitgrad.GradientTape().watch({"w": x}),
        lambda x: jitgrad.check_grads(np.multiply, (X, x)),
        lambda x: jitgrad.check_grads(lambda _: x, (X,)),
    ],
)
def test_eager_code_refuses_an_array_on_a_gpu(use):
    with pytest.raises(TypeError, match="an array on a GPU .*copy_to_host"):
        use(OnGpu())
