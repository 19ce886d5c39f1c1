"""GradientTape runs real Python, and gives the gradient that `grad` would or a clear error."""

import copy
import dataclasses
import logging
import math
import pickle

import numpy as np
import pytest
import scipy.special
from checks import Cases, assert_same, defined, differences, sample

import jitgrad
from jitgrad import GradientTape, TraceError
from jitgrad.ops import transcendental

X, MATRIX = sample(6), sample(6, 6, seed=1) + 4 * np.eye(6)
programs = Cases()


def value(watched):
    return np.array(jitgrad.stop_gradient(watched))


def watching(x=X):
    tape = GradientTape()
    return tape, tape.watch(x)


@programs
def arithmetic(x):
    return np.sum((2 - x) ** 2 / (3 + abs(x)) - MATRIX @ x * np.float64(2) + 2**x + [1, 2, 3, 4, 5, 6] * -x % 7)


@programs
def methods_and_attributes(x):
    m = x.reshape(2, -1)
    return (m.T @ m).trace() + m.mean(axis=0).dot(x[::2]) * x.size + x.astype(float).cumsum().max() + m.real.std()


@programs
def library(x):
    parts = np.split(x, np.array([2, 3]))
    joined = np.concatenate([parts[2], np.ones(2), np.stack([x[0] * x[1]])])
    solved = np.linalg.solve(MATRIX + np.outer(x, x), joined)
    return np.einsum("i,i", np.sort(solved), scipy.special.erf(x)) + np.add.reduce(np.where(x > 0, x, 0) ** 3)


@programs
def views_and_writes(x):
    tail, square = x[1:], x.reshape(2, 3).T
    tail *= x[:-1]
    square[0] = np.sin(square[2])
    x[[0, 0, 3]] += 1
    x[x < 0] *= 3
    np.multiply(x, x, out=x)
    np.add.at(x, [1, 1], x[2])
    return tail.sum() * square[0, 1] + x[x > 0.1].prod()


@programs
def filled(x):
    out = np.zeros_like(x, shape=(2, 6))
    for k, item in enumerate(x):
        out[k % 2, k] = item**2
    return np.tanh(out).sum()


@programs
def any_python(x):
    def terms():
        yield from sorted(x)[1:]

    total, seen = 0, {}
    try:
        x[10]
    except IndexError:
        while total < 3:
            total += max(x) ** 2 + round(x[0]) ** 2 + math.floor(x[1]) ** 2
    seen["sum"] = sum(k * term for k, term in enumerate(terms()))
    return total * seen["sum"] + divmod(x[0], 0.25)[1] + x[np.argmax(x)].item() * x.tolist()[2] + copy.deepcopy(x)[3]


@programs
def plain_accumulators(x):
    total, state = np.zeros(6), {"sum": np.ones(6)}
    for k in range(3):
        total += x**k
        state["sum"] *= total
    return state["sum"].sum()


@programs
def plain_arrays_are_snapshots(x):
    weights, places = np.ones(6), np.array([0, 1])
    y = (x * weights)[places] * x[2]
    weights[:], places[:] = 7, 5
    return y.sum() + (x * weights).sum()


@programs
def complex_numbers(x):
    return abs(np.exp(1j * x).sum() * (x[0] + 2j)) ** 2


@programs
def discarded_values(x):
    with np.errstate(invalid="ignore"):
        return np.where(x > 0, np.sqrt(x), 0).sum()


@programs.each
def test_values_and_gradients(f):
    before = X.copy()
    with GradientTape() as tape:
        x = tape.watch(X)
        y = f(x)
    assert_same(value(y), f(written := X.copy()))
    assert_same((value(x), X), (written, before))
    for _ in range(2):
        np.testing.assert_allclose(tape.gradient(y, x), differences(f, X), rtol=1e-6, atol=1e-7)


@dataclasses.dataclass
class Layer:
    w: np.ndarray
    b: float


def test_containers_keep_their_structure_and_dtypes():
    tape, p = watching({"layer": Layer(MATRIX.T.astype(np.float32), 2.0), "rest": [np.array(3.0), None, 1 + 2j, X]})
    scale, _, z, _ = p["rest"]
    hidden = p["layer"].w * p["layer"].b
    assert hidden.dtype == np.float32
    found = tape.gradient(hidden[0].sum() * scale + abs(z) ** 2, p)
    assert_same(found["layer"].w, np.float32(6) * (np.arange(6)[:, None] == np.zeros(6)))
    assert found["layer"].b == pytest.approx(3 * MATRIX[:, 0].sum(), rel=1e-6)
    assert found["rest"][1] is None and type(found["rest"][0]) is np.ndarray
    assert_same(found["rest"][2:], [2 + 4j, np.zeros(6)])


def test_several_targets_and_their_weights():
    tape, x = watching()
    targets = {"a": x**2, "b": x.sum()}
    assert_same(tape.gradient(targets, x), 2 * X + 1)
    assert_same(tape.gradient(targets, x, {"b": 3, "a": X}), 2 * X * X + 3)
    assert_same(tape.gradient([x, x], [x, x], [None, X]), [1 + X] * 2)
    assert_same(tape.gradient(x[:2], x, [2.0, 3.0]), np.array([2.0, 3, 0, 0, 0, 0]))
    with pytest.raises(ValueError, match=r"has shape \(2,\), but its target has shape \(6,\)"):
        tape.gradient(x, x, np.ones(2))
    with pytest.raises(ValueError, match="structure"):
        tape.gradient(targets, x, [X, 1.0])


def test_intermediate_values_as_sources():
    tape, x = watching()
    a, b, same, head = x * 2, x * 2, x * 1, x[:2]
    filled = np.zeros_like(x)
    filled[1:] = a[1:]
    loss = (a**2).sum() + 3 * b.sum() + 5 * same.sum() + (filled**2).sum() + (first := x[0]) * 7
    filled += 1
    of_filled = np.r_[0, 4 * X[1:]]
    of_x = 8 * X + 11 + 2 * of_filled + 7 * np.eye(6)[0]
    expected = [4 * X + of_filled, np.full(6, 3.0), np.full(6, 5.0), of_filled, 7.0, of_x[:2], of_x, 1.0]
    assert_same(tape.gradient(loss, [a, b, same, filled, first, head, x, loss]), expected)


def test_a_constant_target_gives_zeros():
    tape, x = watching()
    assert_same(tape.gradient(2.0, x), np.zeros(6))


def test_mistakes_are_named():
    tape, x = watching()
    with pytest.raises(TypeError, match=r"x = tape.watch\(x\)"):
        tape.gradient(x.sum(), X)
    with pytest.raises(TypeError, match="pass floats"):
        tape.watch(np.arange(3))
    with pytest.raises(TraceError, match="two gradient tapes"):
        x + watching()[1]
    with pytest.raises(TraceError, match="another gradient tape"):
        tape.gradient(x, watching()[1])
    with pytest.raises(TraceError, match="within a compiled function"):
        jitgrad.jit(lambda x: GradientTape().watch(1.0) * x)(X)
    with pytest.raises(IndexError):
        x[np.ones(5, bool)]
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 1


def test_an_error_leaves_the_tape_usable():
    @jitgrad.jit
    def spoil(x):
        x *= 2
        raise KeyError("no")

    tape, x = watching()
    with pytest.raises(KeyError):
        spoil(x)
    with pytest.raises(IndexError, match="test_tape.py"):
        x[np.array([0, 9])] = 0
    assert_same(tape.gradient((x * x * 2).sum(), x), 4 * X)


def item_assignment(x):
    plain = np.zeros(2)
    plain[0] = x[0]
    return plain


def shared_accumulator(x):
    total = alias = np.zeros(6)
    total += x
    return alias


def accumulator_with_a_view(x):
    total = np.zeros(6)
    view = total[:]
    total += x
    return view


def accumulating_view(x):
    total = np.zeros(7)
    total[1:] += x
    return total


def given_output(x):
    out = np.zeros(6)
    np.add(out, x, out=out)
    return out


@pytest.mark.parametrize(
    "leak",
    [
        lambda x: float(x[0]),
        lambda x: complex(x[0]).real,
        lambda x: math.exp(x[0]),
        lambda x: np.asarray(x),
        lambda x: np.array([x[0], x[1]]),
        lambda x: np.float64(x[0]),
        lambda x: np.sum([x[0], x[1]]),
        lambda x: scipy.special.logsumexp(x),
        lambda x: scipy.special.airy(x)[0],
        lambda x: x.flat[2],
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: MATRIX.dot(x),
        item_assignment,
        shared_accumulator,
        accumulator_with_a_view,
        accumulating_view,
        given_output,
    ],
)
def test_an_escape_gives_the_real_value_and_then_an_error(leak):
    tape, (x, other) = watching((X, 2.0))
    earlier = x.sum()
    assert_same(leaked := leak(x), leak(X))
    loss = (x * other).sum() * np.sum(leaked)
    with pytest.raises(TraceError, match="left the tape") as caught:
        tape.gradient(loss, x)
    assert caught.value.location.file == __file__ or "pickle" in leak.__code__.co_names
    assert_same(tape.gradient(loss, other), X.sum() * np.sum(leaked))
    assert_same(tape.gradient(earlier, x), np.ones(6))


def test_an_escape_is_seen_when_it_leaves_no_trace_in_the_target():
    tape, x = watching(np.ones(2))
    one = float(x[0])
    for target in (one, x * one):
        with pytest.raises(TraceError, match="left the tape"):
            tape.gradient(target, x)
    tape, x = watching(np.ones(2))
    x *= float(x[0])
    with pytest.raises(TraceError, match="left the tape"):
        tape.gradient(x, x)


def test_looking_is_harmless(capsys, caplog):
    tape, x = watching()
    print(x, f"{x[0]:.3f}", "%.3f" % x[0], [x[1]], np.array2string(x))  # noqa: UP031
    assert capsys.readouterr().out == f"{X} {X[0]:.3f} {X[0]:.3f} [watched({X[1]!r})] {X}\n"
    logging.warning("%.3f", x[0])
    assert caplog.messages == [f"{X[0]:.3f}"]
    assert_same([x > 0, X == x, np.isfinite(x), x.argmax()], [X > 0, X == X, X == X, X.argmax()])
    assert x[0] and np.allclose(x, X) and int(x[0]) == 0 and X[2] in x and (len(x), x.ndim) == (6, 1)
    assert isinstance(x, np.ndarray) and isinstance(x[0], float) and np.isscalar(x[0])
    loss = (x * math.exp(jitgrad.stop_gradient(x[0]))).sum()
    assert float(loss) == pytest.approx(X.sum() * math.exp(X[0]))
    assert_same(tape.gradient(loss, x), np.full(6, math.exp(X[0])))


def recurrence(x, steps):
    out = np.zeros(len(x))
    for k in range(steps):
        out[k] = math.tanh(out[k - 1] + x[k]) if x[k] > 0 else x[k] ** 2
    return {"total": scipy.special.logsumexp(out), "kept": [v for v in out if v > 0.1], "large": x[x > 0]}


def test_compiled_functions_are_traced_onto_the_tape():
    def f(x, wrap):
        found = wrap(recurrence)(x, steps=6)
        inner = wrap(lambda scale: scale * (x**3).sum())(2.0)
        entropy = jitgrad.nn.sparse_softmax_cross_entropy(x.reshape(2, 3), np.array([0, 2])).sum()
        return found["total"] * found["kept"][-1] + inner + entropy + (found["large"] * np.arange(3)).sum()

    tape, x = watching()
    expected = differences(lambda x: f(x, lambda g: g), X)
    np.testing.assert_allclose(tape.gradient(f(x, jitgrad.jit), x), expected, rtol=1e-6)


def test_a_compiled_function_still_serves_plain_arrays_and_writes_to_its_arguments():
    @jitgrad.jit
    def square(x, count):
        x *= x
        count += 1
        return x[1:]

    (tape, x), count = watching(), np.zeros(1)
    square(X.copy(), count)
    square(x, count)[0] = 0
    assert_same(square(X.copy(), count), X[1:] ** 2)
    assert_same((tape.gradient(x, x), count), (2 * X * (np.arange(6) != 1), np.array([3.0])))


def test_a_compiled_method_reads_watched_attributes():
    class Model:
        def loss(self, data):
            return ((self.w * data) ** 2).sum()

    model = Model()
    tape, model.w = watching()
    assert_same(tape.gradient(jitgrad.jit(model.loss)(X), model.w), 2 * X**3)


def test_a_gradient_function_can_be_differentiated():
    tape, x = watching()
    assert_same(tape.gradient(jitgrad.grad(lambda x: np.sin(x).sum())(x), x), -np.sin(X))


def test_custom_rules_and_marks_hold():
    @jitgrad.custom_vjp
    def clipped(x):
        return x * 1

    clipped.defvjp(lambda x: (x * 1, None), lambda _, cotangent: (np.clip(cotangent, -0.5, 0.5),))
    cube_root = jitgrad.Primitive("cube_root", np.cbrt)
    cube_root.defjvps(lambda tangent, out, x: tangent / (3 * out**2))
    tape, x = watching()
    assert_same(tape.gradient(clipped(x) @ X, x), np.clip(X, -0.5, 0.5))
    assert_same(tape.gradient(cube_root(x), x), 1 / (3 * np.cbrt(X) ** 2))
    assert_same(tape.gradient(x * jitgrad.not_differentiable(np.sin)(x), x), np.sin(X))
    assert_same(tape.gradient(x * jitgrad.not_differentiable(lambda: np.sin(x))(), x), np.sin(X))
    assert_same(tape.gradient(jitgrad.checkpoint(np.sin)(x), x), np.cos(X))
    assert_same(tape.gradient(jitgrad.jit(jitgrad.checkpoint(lambda x: np.sin(x)))(x), x), np.cos(X))


def test_other_transformations_are_traced_onto_the_tape():
    tape, x = watching()
    assert_same(tape.gradient(jitgrad.jvp(np.sin, (x,), (X,))[1], x), -np.sin(X) * X)
    assert_same(tape.gradient(jitgrad.vjp(np.sin, x)[1](X), x), -np.sin(X) * X)
    assert_same(tape.gradient(jitgrad.vmap(lambda v: v * v)(x), x), 2 * X)
    assert_same(tape.gradient(jitgrad.trace(np.sin, X)(x), x), np.cos(X))
    assert_same(tape.gradient(jitgrad.fixed_point(lambda y, x: y / 2 + x, X, x, tol=1e-14), x), np.full(6, 2.0))


def test_effects_happen_once(capsys):
    calls, rng = [], np.random.default_rng(0)

    def noisy(x, rng):
        level = rng.normal() * x[0]
        for k in range(len(x)):
            level = np.tanh(level * x[k] + rng.normal()) * jitgrad.callback(lambda: calls.append(0) or 2.0, 0.0)
            print(k)
        return level

    tape, x = watching(sample(12))
    y = jitgrad.jit(noisy)(x, rng)
    gradients = [tape.gradient(y, x) for _ in range(2)]
    assert (len(calls), capsys.readouterr().out.split()) == (12, list(map(str, range(12))))
    assert rng.normal() == np.random.default_rng(0).normal(size=14)[-1]
    expected = differences(lambda x: noisy(x, np.random.default_rng(0)), sample(12))
    np.testing.assert_allclose(gradients, [expected] * 2, atol=1e-8)


def test_a_callback_has_no_derivative():
    tape, x = watching()
    with pytest.raises(TraceError, match="has no derivative"):
        tape.gradient(jitgrad.callback(np.cbrt, x, x), x)


def test_a_value_can_escape_within_a_callback():
    def first():
        return float(x[0])

    tape, x = watching()
    with pytest.raises(TraceError, match="left the tape"):
        tape.gradient(jitgrad.jit(lambda y: y * jitgrad.callback(first, 0.0))(x), x)


def test_forward_values_are_reused(monkeypatch):
    tape, x = watching()
    y = np.exp(np.exp(x)).sum()
    monkeypatch.setattr(transcendental.exp, "evaluate", None)
    assert_same(tape.gradient(y, x), np.exp(np.exp(X) + X))


def test_nested_tapes_give_second_derivatives():
    def f(x):
        level = np.tanh(x).sum()
        for k in range(len(x)):
            level = np.sin(level * x[k])
        return level

    for function in (f, jitgrad.jit(f)):
        with GradientTape() as outer:
            x = outer.watch(X)
            with GradientTape() as inner:
                y = inner.watch(x)
                total = function(y) * x[0]
            slope = inner.gradient(total, y)
        assert_same(value(slope), jitgrad.grad(f)(X) * X[0])
        expected = differences(lambda x, g=jitgrad.grad(f): ((g(x) * x[0]) ** 2).sum(), X)  # noqa: B008
        np.testing.assert_allclose(outer.gradient(slope**2, x), expected, rtol=1e-5, atol=1e-12)


def test_a_plain_gradient_is_not_a_target():
    tape, x = watching()
    with pytest.raises(TraceError, match="second derivative"):
        tape.gradient(tape.gradient((x**3).sum(), x).sum(), x)


@pytest.mark.parametrize("target", ["total", "held[0]", "TOTAL"])
@pytest.mark.parametrize("term", ["x", "(x if len(x) else 0)"])
def test_a_plain_array_moves_onto_the_tape_only_if_it_has_no_other_name(target, term):
    f = defined(f"""
        def f(x, is_shared):
            global TOTAL
            held = [None]
            {target} = np.zeros(6)
            other = {target} if is_shared else np.zeros(6)
            {target} += {term}
            return np.sum({target} + other)
    """)["f"]

    def gradient(is_shared):
        with jitgrad.GradientTape() as tape:
            x = tape.watch(sample(6))
            value = f(x, is_shared)
        return tape.gradient(value, x)

    assert_same(gradient(False), np.ones(6))
    with pytest.raises(jitgrad.TraceError, match="a write into a plain array"):
        gradient(True)
