"""Bad input gets NumPy's error or a refusal, names the user's line, and leaves the function usable."""

import copy
import dataclasses
import types

import numpy as np
import pytest
import scipy.special
from checks import assert_same, defined, interpreted, sample

import jitgrad
from jitgrad.ir.control import MAX_REPORTED_VALUES

X = sample(10)


def raised_at(line, kind, function, *args):
    """Call something that must fail, and check that the error quotes this line of source."""
    with pytest.raises(kind) as caught:
        function(*args)
    text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert line in text
    return text


def function_with(statement):
    return defined(f"def f(x, k):\n    y = x * 2\n    {statement}\n    return np.sum(y)")["f"]


@pytest.mark.parametrize(
    "statement",
    [
        "x[k]", "x[-k]", "y[k] = 0.0", "x[0, 0]", "x[1.0]", "x[x]", "x[np.array([0, k])]", "x[np.ones(3, bool)]",
        "x[:0][0]", "x[int(x[0] * 0) + k]", "y[[0, -k]] += 1.0", "[1.0, 2.0][k]", "x.shape[1]", "{'a': 1}['b']",
        "x + x[1:]", "y[:3] = x", "y += np.ones((2, 10))", "x @ x[1:]", "x.reshape(3, -1)", "x.sum(axis=1)",
        "x[x > 0] + x", "np.zeros(-k)", "np.max(x[:0])", "np.max(x[x > 9])", "np.concatenate([x, x[None]])",
        "a, b = x", "bool(x)", "x[::0]", "y[0] = x", "np.array([x, x[1:]])", "max(x[x > 9])",
        "np.broadcast_to(x, (2, 10))[0] = 1.0", "int(x[0] * np.nan)",
        "missing", "x.missing", "x()", "len(x[0])", "range(x[0])", "x + None", "x & x", "float(x)", "x[0][0]",
        "x[0] > 9 or x[k]",
        "x[1.5:]", "z = np.arange(3); z += 0.5", "np.zeros(x[0])", "del y", "assert k < 0", "raise KeyError(k)",
    ],
)  # fmt: skip
def test_error_is_numpys_even_if_the_value_is_unused(statement):
    f = function_with(statement)
    with pytest.raises(Exception) as expected, np.errstate(all="ignore"):  # noqa: B017
        f(X, 11)
    kind = next(kind for kind in type(expected.value).__mro__ if kind.__module__ == "builtins")
    raised_at(
        ">:4, in f" if statement == "del y" else f">:3, in f:  {statement}", kind, interpreted, jitgrad.grad(f), X, 11
    )


@pytest.mark.parametrize(
    "statement",
    [
        "open('data')",
        "class Local: pass",
        "with open('data'): pass",
        "y.shape = (2, 5)",
        "np.save('data', x)",
    ],
)
def test_unsupported_construct_gives_cause_and_remedy(statement):
    with pytest.raises(jitgrad.TraceError, match="<cell") as caught:
        jitgrad.grad(function_with(statement))(X, 11)
    assert caught.value.cause and caught.value.remedy and isinstance(caught.value, jitgrad.JitgradError)


def test_index_from_data_is_checked_on_every_call():
    def f(x, picks):
        total = 0.0
        for k in picks:
            total += x[k]
        return total

    g = jitgrad.grad(f)
    for bad in (10, -11, 2**62, -(2**63)):
        assert_same(g(X, np.array([0, -10])), 2 * np.eye(10)[0])
        assert f"index {bad} is out of bounds" in raised_at("total += x[k]", IndexError, g, X, np.array([0, bad]))
    assert g.cache_info().traces == 1


def test_shapes_are_checked_after_a_good_call():
    def f(x, y):
        return np.sum(x * y)

    g = jitgrad.grad(f)
    for _ in range(2):
        assert_same(g(X, X), X)
        assert "(10,) (12,)" in raised_at("np.sum(x * y)", ValueError, g, X, sample(12))


def test_loop_that_runs_off_the_end():
    def f(x, n):
        total = 0.0
        for i in range(n):
            total += x[i] * x[i + 1]
        return total

    compiled = jitgrad.jit(f)
    assert_same(compiled(X, 9), f(X, 9))
    raised_at("x[i + 1]", IndexError, compiled, X, 10)
    assert_same(compiled(sample(11), 10), f(sample(11), 10))


def test_error_in_an_arm_waits_until_the_arm_is_taken():
    def f(x):
        if x[0] > 0:
            return x[20]
        return x[1]

    compiled = jitgrad.jit(f)
    assert compiled(-X) == -X[1]
    raised_at("return x[20]", IndexError, compiled, X)
    assert compiled(sample(30)) == sample(30)[20]


class Diverged(RuntimeError):
    pass


def test_own_exception_carries_run_time_values():
    def step(value, i):
        if value > 0.8:
            raise Diverged(f"step {i} reached {value:.2f}")
        return value * value

    def f(x):
        return sum(step(value, i) for i, value in enumerate(x))

    g = jitgrad.grad(f)
    assert raised_at("in step:  raise Diverged", Diverged, g, X).startswith("step 5 reached 0.83")
    assert_same(g(X / 2), X)


def test_own_exception_carries_all_of_its_values_or_is_refused():
    def raising(count):
        return function_with(f"if y[0] < np.inf: raise ValueError({', '.join(f'x[{k}]' for k in range(count))})")

    x = sample(MAX_REPORTED_VALUES + 1)
    with pytest.raises(ValueError) as caught:
        jitgrad.jit(raising(len(x) - 1))(x, 1)
    assert caught.value.args == tuple(x[:-1])
    assert "`print` them" in raised_at("raise ValueError(", jitgrad.TraceError, jitgrad.jit(raising(len(x))), x, 1)


def test_first_failure_is_the_one_raised():
    def f(x):
        for i in range(len(x)):
            if x[i] > 0.8:
                raise OverflowError(i)
            assert x[i] > -0.95, "too low"

    raised_at("too low", AssertionError, jitgrad.jit(f), X)


def test_writes_before_an_error_are_kept():
    def f(x):
        for i in range(len(x)):
            if x[i] > 0.8:
                raise ValueError("too high")
            x[i] = 0.0

    x = X.copy()
    raised_at("too high", ValueError, jitgrad.jit(f), x)
    assert_same(x, np.r_[np.zeros(5), X[5:]])


def test_variable_that_one_path_leaves_unbound():
    def f(x):
        if x > 0:
            y = x * x
        return y

    g = jitgrad.grad(f)
    raised_at("return y", UnboundLocalError, g, -1.0)
    assert g(3.0) == 6.0


def test_endless_recursion_is_refused():
    def f(x):
        return x if x < 1 else f(x / 2)

    raised_at("f(x / 2)", jitgrad.TraceError, jitgrad.jit(f), 10.0)


def test_a_program_that_is_too_long_is_refused(monkeypatch):
    def f(x):
        for step in [np.sin] * 100:
            x = step(x)
        return x

    monkeypatch.setattr("jitgrad.tracing.state.MAX_STEPS", 50)
    assert "50 statements" in raised_at("x = step(x)", jitgrad.TraceError, jitgrad.jit(f), 1.0)


def test_allocation_that_is_too_large():
    def f(x, n):
        table = np.zeros((n, n))
        table[int(x), 1] = x
        return np.sum(table @ table)

    compiled = jitgrad.jit(f)
    for n in (2**24, 2**31, 2**32):
        with pytest.raises((MemoryError, ValueError)):
            compiled(1.0, n)
    assert compiled(1.0, 20) == 1.0


@pytest.mark.parametrize(
    "f, message",
    [
        (lambda x: x, r"shape \(10,\)"),
        (lambda x: x[:1], r"shape \(1,\)"),
        (lambda x: (x[0], x[1]), "has_aux"),
        (lambda x: None, "NoneType"),
        (lambda x: np.sum(x > 0), "int64"),
    ],
)
def test_grad_needs_a_real_scalar(f, message):
    with pytest.raises(TypeError, match=f"(?s){message}.*test_errors.py"):
        jitgrad.grad(f)(X)


@pytest.mark.parametrize("argument", [3, 30, True, np.arange(3), np.int32(1), [1.0, 2], [1] * 50, "text"], ids=type)
def test_only_floats_can_be_differentiated(argument):
    g = jitgrad.grad(lambda x: np.sum(x) * 1.0)
    with pytest.raises(TypeError, match="cannot differentiate"):
        g(argument)
    assert g(3.0) == 1.0


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda f: jitgrad.grad(f, argnums=1)(1.0), "argnums"),
        (lambda f: jitgrad.grad(f, argnums=-2)(1.0), "argnums"),
        (lambda f: jitgrad.grad(f, argnums=0.5), "integer"),
        (lambda f: jitgrad.grad(f, has_aux=True)(1.0), "pair"),
        (lambda f: jitgrad.grad(f)(1.0, 2.0), "too many"),
        (lambda f: jitgrad.jit(f)(), "missing"),
        (lambda f: jitgrad.jit(f)(1.0, other=2.0), "other"),
        (lambda f: jitgrad.grad(1), "expected a function"),
    ],
)
def test_misuse_is_a_type_error(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse(lambda x: x)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: scipy.special.exprel(p),
        lambda p: scipy.special.boxcox(2.0, p),
        lambda p: np.linalg.norm(np.array([1.0, 2, 3]), ord=p),
        lambda p: np.kaiser(9, p).sum(),
    ],
)
@pytest.mark.parametrize(
    "derivative",
    [
        jitgrad.grad,
        lambda f: lambda p: jitgrad.value_and_grad(lambda params: f(params["p"]))({"p": p}),
        lambda f: jitgrad.jit(jitgrad.grad(f)),
        lambda f: lambda p: jitgrad.jit(lambda: jitgrad.grad(f)(2.5))(),
        lambda f: lambda p: jitgrad.jvp(f, (p,), (1.0,)),
        lambda f: lambda p: jitgrad.vjp(f, p),
        jitgrad.jacobian,
        jitgrad.hessian,
        lambda f: jitgrad.jacobian(f, sparse=True),
        lambda f: jitgrad.hessian(f, sparse=True),
        lambda f: lambda p: jitgrad.gradients(jitgrad.trace(f, p), 0, 0),
        lambda f: lambda p: jitgrad.grad(jitgrad.trace(f, p))(p),
    ],
)
def test_a_number_that_is_needed_while_compiling_has_no_derivative(f, derivative):
    with pytest.raises(jitgrad.TraceError) as caught:
        derivative(f)(2.5)
    assert type(caught.value) is jitgrad.TraceError


def test_such_a_number_does_not_stand_in_the_way_of_other_derivatives():
    def f(x, p):
        return x * scipy.special.exprel(p)

    assert jitgrad.grad(f)(2.0, 1.0) == jitgrad.gradients(jitgrad.trace(f, 2.0, 1.0), 0, 0)(2.0, 1.0) == np.e - 1


def test_too_many_operations_are_refused_while_tracing():
    def f(x):
        for step in [np.sin] * 10**5:
            x = step(x) * x + 1
        return x

    assert "20,000 operations" in raised_at("step", jitgrad.TraceError, jitgrad.grad(f), 1.0)


def test_a_derivative_that_is_too_large_is_refused_before_it_is_compiled(monkeypatch):
    def f(x):
        y = x + 1
        for step in [np.sin] * 20:
            y = step(y) / np.sum(y)
        return y[0]

    monkeypatch.setattr("jitgrad.optimize.pipeline.MAX_NODES", 200)
    assert "200 operations" in raised_at("y = step(y)", jitgrad.TraceError, jitgrad.grad(f), np.ones(20))


@dataclasses.dataclass
class Settings:
    rate: float
    name: str


@pytest.mark.parametrize("transform", [jitgrad.grad, jitgrad.jacfwd, jitgrad.hessian])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": 1.0, "n": 2}, "int64 (`p['n']`); pass floats"),
        ([X, Settings(1.0, "a")], "str (`p[1].name`); leave it out, or move it"),
        (types.SimpleNamespace(a=1.0), "(`p`); hold its numbers in a dataclass"),
    ],
)
def test_leaf_that_has_no_gradient_is_named(transform, given, message):
    raised_at(message, TypeError, transform(lambda p: 1.0), given)


def test_primal_that_has_no_gradient_is_named():
    raised_at("`primals[1]['n']`", TypeError, jitgrad.vjp, lambda x, p: x, X, {"n": 2})


RULES = """
@jitgrad.custom_vjp
def unruled(x):
    return np.sin(x)

@jitgrad.custom_jvp(nondiff_argnums=(1,))
def forward(x, scale):
    return x * scale

@jitgrad.custom_vjp(nondiff_argnums=(1,))
def reverse(x, scale):
    return x * scale

forward.defjvp(lambda scale, primals, tangents: (primals[0] * scale, 2 * scale * tangents[0]))
reverse.defvjp(lambda x, scale: (x * scale, None), lambda scale, _, cotangent: (2 * scale * cotangent,))
opaque = jitgrad.Primitive("opaque", np.sin)
"""


@pytest.mark.parametrize("name", ["forward", "reverse"])
def test_rule_decorators_take_options_first(name):
    f = defined(RULES, jitgrad=jitgrad)[name]
    assert copy.deepcopy(f)(2.0, 3.0) == 6.0
    assert interpreted(jitgrad.grad(f), 1.0, 3.0) == 6.0
    raised_at("by keyword", TypeError, type(f), (1,))


@pytest.mark.parametrize("transform", [jitgrad.grad, jitgrad.jacfwd, jitgrad.hessian])
@pytest.mark.parametrize(("name", "count"), [("unruled", 1), ("opaque", 1), ("forward", 2), ("reverse", 2)])
def test_refusal_of_a_rule_has_a_line(transform, name, count):
    call = f"{name}({'x, ' * count})"
    names = defined(f"{RULES}\ndef f(x):\n    return {call}", jitgrad=jitgrad)
    raised_at(call, jitgrad.TraceError, transform(names["f"]), 1.0)
    line = "test_errors.py" if name == "opaque" else f"in {name}"
    raised_at(line, jitgrad.TraceError, transform(names[name], count - 1), *[1.0] * count)


@pytest.mark.parametrize("start", ["np.zeros(0)", "[]"])
def test_array_that_grows_in_a_long_loop(start):
    f = defined(f"def f(x):\n    o = {start}\n    for v in x:\n        o = np.append(o, v)\n    return o")["f"]
    raised_at("append them to a list", jitgrad.TraceError, jitgrad.jit(f), sample(5000))


def test_edges_at_which_numpy_does_not_raise():
    def f(x, n):
        return np.cumsum(x), np.cumsum(x + 0j * x), np.tri(n), np.tri(2, n), np.round(x, 400), np.round(x, -400)

    x = np.array([-0.0, -0.0, 1.0])
    with np.errstate(all="ignore"):
        found, expected = jitgrad.jit(f)(x, -20), f(x, -20)
    assert_same(found, expected)
    assert np.signbit(found[0]).tolist() == [True, True, False]


def test_argnums_from_the_end_and_subclasses_of_float():
    gradient = jitgrad.grad(lambda a, b: 2 * a + 3 * b, argnums=-2)
    assert gradient(1.0, 1.0) == 2
    for args, kwargs in [((1.0,), {"b": 1.0}), ((), {"a": 1.0, "b": 1.0})]:
        with pytest.raises(TypeError, match="passed by position"):
            gradient(*args, **kwargs)
    with pytest.raises(TypeError, match="a Metres; pass float"):
        gradient(type("Metres", (float,), {})(1.0), 1.0)


def test_a_number_that_has_not_been_computed_is_not_shown_as_nan():
    def f(x, scale):
        raise ValueError(f"{x[0]:.2f} and {scale}")

    assert raised_at("raise ValueError", ValueError, jitgrad.jit(f), np.ones(3), 2.5).startswith("<float64> and 2.5")
