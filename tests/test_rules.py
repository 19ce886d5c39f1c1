"""Custom rules, checkpoints, fixed points and programs, against closed forms."""

import dataclasses

import numpy as np
import pytest
import scipy.special
from checks import assert_same, interpreted, sample

import jitgrad
from jitgrad import TraceError, custom_jvp, custom_vjp, grad, hessian, jacfwd, jacrev, jit, jvp, vjp, vmap


# Each rule is deliberately twice the true derivative, so that a test can tell which was used.
@custom_jvp
def forward_sine(x, scale=1.0):
    return scale * np.sin(x)


@forward_sine.defjvp
def _(primals, tangents):
    (x, scale), (dx, dscale) = primals, tangents
    return forward_sine(x, scale), 2 * scale * np.cos(x) * dx + np.sin(x) * dscale


@custom_vjp
def reverse_sine(x, scale=1.0):
    return scale * np.sin(x)


reverse_sine.defvjp(
    lambda x, scale: (reverse_sine(x, scale), (x, scale)),
    lambda saved, g: (2 * saved[1] * np.cos(saved[0]) * g, np.sum(np.sin(saved[0]) * g)),
)
partial_sine = custom_jvp(lambda x, scale=1.0: scale * np.sin(x))
partial_sine.defjvps(lambda dx, out, x, scale: 2 * scale * np.cos(x) * dx, lambda ds, out, x, scale: np.sin(x) * ds)


@pytest.mark.parametrize("sine", [forward_sine, reverse_sine, partial_sine])
def test_a_rule_is_used_by_every_transformation(sine):
    x = sample(12)
    assert_same(sine(x), np.sin(x))
    assert_same(interpreted(jit(sine), x), np.sin(x))
    for mode in (jacfwd, jacrev):
        assert_same(interpreted(mode(sine), x), np.diag(2 * np.cos(x)))
    assert_same(interpreted(grad(lambda s: sine(x, scale=s).sum()), 3.0), np.sin(x).sum())
    assert_same(interpreted(vmap(grad(sine)), x), 2 * np.cos(x))
    assert_same(interpreted(grad(lambda x: vmap(sine)(x).sum()), x), 2 * np.cos(x))
    second = 8 * np.cos(x) ** 2 - 4 * np.sin(x) ** 2
    assert_same(interpreted(hessian(lambda x: (sine(x) ** 2).sum()), x), np.diag(second))
    assert_same(interpreted(grad(grad(lambda x: sine(x) ** 2)), x[0]), second[0])


@pytest.mark.parametrize("sine", [forward_sine, reverse_sine])
def test_a_rule_in_a_loop_and_a_branch(sine):
    def f(x):
        for k in range(20):
            x = sine(x) if k % 3 else x + 1
        return x

    x, slope = 0.3, 1.0
    for k in range(20):
        x, slope = (np.sin(x), 2 * np.cos(x) * slope) if k % 3 else (x + 1, slope)
    assert_same((grad(f)(0.3), jvp(f, (0.3,), (1.0,))[1]), (slope, slope))


def test_a_rule_with_a_loop_and_fixed_arguments():
    @jitgrad.jit
    def slope(x):
        power = custom_jvp(lambda n, x: x**n, nondiff_argnums=(0,))

        @power.defjvp
        def _(n, primals, tangents):
            value, change = 1.0, 0.0
            for _ in range(n):
                value, change = value * primals[0], change * primals[0] + value * tangents[0]
            return value, 10 * change

        return grad(lambda x: power(12, x))(x)

    assert_same(slope(1.1), 120 * 1.1**11)


def test_none_is_no_gradient_and_clipping_has_no_forward_mode():
    clip = custom_vjp(lambda limit, x: x)
    clip.defvjp(lambda limit, x: (x, limit), lambda limit, g: (None, np.clip(g, -limit, limit)))
    assert grad(lambda limit, x: 5 * clip(limit, x), (0, 1))(2.0, 1.0) == (0, 2)
    with pytest.raises(TraceError, match="no forward rule"):
        jvp(clip, (2.0, 1.0), (0.0, 1.0))


def test_a_changed_rule_is_seen_but_a_program_keeps_its_own():
    f = custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    slope, program = grad(f), jitgrad.trace(f, 1.0)
    assert slope(1.0) == 2
    f.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))
    assert (slope(1.0), jitgrad.gradients(program, 0, 0)(1.0), grad(program)(1.0)) == (3, 2, 2)


def test_faulty_rules_are_errors():
    def with_rule(bwd):
        f = custom_vjp(np.sum)
        f.defvjp(lambda x: (x.sum(), x), bwd)
        return grad(f)

    def captures(w):
        f = custom_jvp(lambda x: x * w)
        f.defjvp(lambda primals, tangents: (primals[0] * w, tangents[0] * w))
        return f(w)

    @custom_jvp
    def ruleless(x):
        return x.sum()

    def with_tangent(rule):
        f = custom_jvp(np.sin)
        f.defjvp(lambda primals, tangents: (np.sin(*primals), rule(*primals, *tangents)))
        return grad(f)

    short = custom_jvp(lambda x: x)
    short.defjvp(lambda primals, tangents: (primals[0], tangents[0][1:]))
    for kind, message, g, x in [
        (ValueError, r"`sum` gives has shape \(\)", with_rule(lambda x, g: (g,)), sample(3)),
        (ValueError, r"has shape \(19,\)", with_rule(lambda x, g: (x[1:],)), sample(20)),
        (TypeError, "tuple of 1", with_rule(lambda x, g: x), sample(3)),
        (ValueError, r"has shape \(2,\)", jacfwd(short), sample(3)),
        (TraceError, "`ruleless` has no derivative rule", grad(ruleless), sample(3)),
        (TraceError, "`ruleless` has no derivative rule", jacfwd(ruleless), sample(3)),
        (TraceError, "ignores the tangents", with_tangent(lambda x, dx: np.cos(x)), 1.0),
        (TraceError, "not linear", with_tangent(lambda x, dx: abs(dx)), 1.0),
        (TraceError, "not linear", with_tangent(lambda x, dx: dx if dx > 0 else 0.0), 1.0),
        (TraceError, "rule gives no derivative", grad(captures), 1.0),
    ]:
        with pytest.raises(kind, match=message):
            g(x)


def test_a_primitive_runs_outside_code():
    calls = []
    airy = jitgrad.Primitive("airy", lambda x: calls.append(1) or scipy.special.airy(x)[:2], like=lambda x: (x, x))
    with pytest.raises(TraceError, match="`airy` has no derivative"):
        grad(lambda x: airy(x)[0])(0.5)

    @airy.defjvp
    def _(primals, tangents):
        value, slope = airy(*primals)
        return (value, slope), (slope * tangents[0], primals[0] * value * tangents[0])

    x = sample(10)
    value, slope = scipy.special.airy(x)[:2]
    assert_same(grad(lambda x: airy(x)[0].sum())(x), slope)
    assert_same(hessian(lambda x: airy(x)[0].sum())(x), np.diag(x * value))
    assert len(calls) == 2


def test_a_pullback_keeps_the_outside_code_of_its_rule():
    f = custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (g * jitgrad.callback(scipy.special.dawsn, x, x),))
    pullbacks = [vjp(f, x)[1] for x in (0.5, 1.5)]
    assert_same([back(2.0)[0] for back in pullbacks], list(2 * scipy.special.dawsn([0.5, 1.5])))


def test_not_differentiable():
    size = jitgrad.not_differentiable(lambda x: jitgrad.callback(np.linalg.norm, 0.0, x))
    assert_same(grad(lambda x: x.sum() * size(x))(x := sample(4)), np.full(4, np.linalg.norm(x)))


def test_checkpoint_changes_the_tape_but_not_the_gradient():
    def steps(u, rate):
        for _ in range(30):
            u[1:] = np.sin(u[1:]) + rate * u[:-1] ** 2
        return u.sum()

    def simulation(wrap):
        def f(u, rate):
            total = 0.0
            for _ in range(20):
                total += wrap(steps)(u, rate)
            return total + u[3]

        return f

    u, (plain, lean) = sample(9), (simulation(wrap) for wrap in (lambda f: f, jitgrad.checkpoint))
    assert_same(grad(lean, (0, 1))(u, 0.1), grad(plain, (0, 1))(u, 0.1))
    assert_same(jitgrad.hvp(lean)(u, u, 0.1), jitgrad.hvp(plain)(u, u, 0.1))
    assert_same(jvp(lean, (u, 0.1), (u, 1.0)), jvp(plain, (u, 0.1), (u, 1.0)))
    first_loop = next(node for node in grad(lean).lower(u, 0.1).backward_ir.body.nodes if node.blocks)
    assert max(len(tape.shape) for tape in first_loop.outputs) == 2  # A state per outer step.


def test_checkpoint_does_not_repeat_effects(capsys):
    @jitgrad.checkpoint
    def noisy(x, rng):
        print("once")
        return np.sin(x * rng.normal())

    noise = np.random.default_rng(0).normal()
    assert_same(grad(noisy)(0.5, np.random.default_rng(0)), noise * np.cos(0.5 * noise))
    assert capsys.readouterr().out == "once\n"


def test_fixed_point_to_third_order():
    def root(a):
        return jitgrad.fixed_point(lambda x: 0.5 * (x + a / x), 1)

    assert_same((root(2.0), grad(root)(2.0), jacfwd(root)(2.0)), (2**0.5, 0.5 * 2**-0.5, 0.5 * 2**-0.5))
    assert_same(interpreted(hessian(root), 2.0), -0.25 * 2**-1.5)
    assert_same(interpreted(grad(grad(grad(root))), 2.0), 0.375 * 2**-2.5)
    assert_same(vmap(grad(root))(np.array([1.0, 4.0])), np.array([0.5, 0.25]))


def test_fixed_point_of_a_linear_system_keeps_no_tape():
    def solution(a, b):
        return jitgrad.fixed_point(lambda x, a, b: {"u": a @ x["u"] + b}, {"u": np.zeros_like(b)}, a, b)["u"]

    a, b = sample(12, 12) / 6, sample(12, seed=1)
    inverse = np.linalg.inv(np.eye(12) - a)
    g = grad(lambda a, b: solution(a, b).sum(), (0, 1))
    for found, expected in zip(g(a, b), (np.outer(inverse.sum(0), inverse @ b), inverse.sum(0)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)
    np.testing.assert_allclose(jacfwd(solution, 1)(a, b), inverse, atol=1e-10)
    assert "grow" not in g.lower(a, b).source


def test_fixed_point_converges_in_its_small_elements_too():
    def solution(a):
        return jitgrad.fixed_point(lambda z: np.array([0.1, 0.95]) * z + np.array([1e9, 1e-6]) * a, np.zeros(2))

    for found in (solution(1.0), jacfwd(solution)(1.0), jacrev(solution)(1.0)):
        np.testing.assert_allclose(found, [1e9 / 0.9, 2e-5], rtol=1e-8)


def test_fixed_point_with_a_boundary_that_is_left_alone():
    def sweep(u, load):
        for i in range(1, len(u) - 1):
            u[i] = (u[i - 1] + u[i + 1] + load) / 2
        return u

    def solution(p):
        return jitgrad.fixed_point(sweep, p[0] * np.eye(6)[-1], p[1])

    i = np.arange(6)
    for mode in (jacfwd, jacrev):
        np.testing.assert_allclose(mode(solution)(np.ones(2)).T, [i / 5, i * (5 - i) / 2], atol=1e-10)


def test_a_marked_function_gives_a_copy_everywhere():
    same = custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (g,))
    for marked in (same, jitgrad.not_differentiable(lambda x: x[:2])):

        def f(x, marked=marked):
            marked(x)[0] = 5
            return x.sum()

        assert f(np.ones(3)) == jit(f)(np.ones(3)) == jitgrad.value_and_grad(f)(np.ones(3))[0] == 3


def test_no_convergence_is_an_error():
    for step in (lambda x, a: a - x, lambda x, a: a * x * x):
        with pytest.raises(jitgrad.ConvergenceError, match="not converged"):
            jitgrad.fixed_point(step, 2.0, 3.0)
    with pytest.raises(jitgrad.ConvergenceError, match="derivative of fixed_point"):
        grad(lambda a: jitgrad.fixed_point(lambda x: 2 * x - a, a))(1.0)  # It starts on a point that repels.
    assert abs(jitgrad.fixed_point(lambda x: 0.9 * x, 1.0)) < 1e-20


def test_gradients_of_a_program():
    scale = np.array([2.0])

    def f(x, y, power):
        return np.sin(x) * y["w"] * scale[0], (x**power).sum()

    x, y = sample(20), {"w": 3.0}
    program = jitgrad.trace(f, x, y, 3)
    expected, scale[0] = f(x, y, 3), 100.0
    assert_same(program(x, y, 3), expected)
    assert "sin" in str(program) and (program.inputs, program.outputs) == (range(3), range(2))
    both, longer = jitgrad.gradients(program, [0, 1], [0, 1]), sample(30)
    assert_same(both(longer, y, 3), (6 * np.cos(longer) + 3 * longer**2, {"w": 2 * np.sin(longer).sum()}))
    weighted = jitgrad.gradients(program, [0, 1], 0, [x, 10.0])
    assert_same(weighted.compile()(x, y, 3), 6 * x * np.cos(x) + 30 * x**2)
    assert_same(jitgrad.gradients(both, 0, 0)(x, y, 3), 6 * x - 6 * np.sin(x))
    with pytest.raises(dataclasses.FrozenInstanceError):
        program._ir = None


def test_a_program_refuses_what_it_was_not_traced_for():
    program = jitgrad.trace(lambda x, k, mode: x[20, 0] * x.T[k], sample(2, 30).T, 1, "plain")
    assert_same(program(x := sample(25, 2), 1, "plain"), x[20, 0] * x.T[1])
    for args in ((x[:15], 1, "plain"), (sample(25, 3), 1, "plain"), (x, 0, "plain"), (x, 1, "other")):
        with pytest.raises(ValueError, match="traced for"):
            program(*args)
    with pytest.raises(TypeError, match="float64"):
        program(x.astype(np.float32), 1, "plain")


def test_a_program_keeps_its_errors():
    program = jitgrad.trace(lambda x, where: x[where], sample(10), np.array([1, 2]))
    with pytest.raises(IndexError, match="index 11"):
        jit(lambda x, k: x[k[0]] + program(x, k))(sample(10), np.array([1, 11]))
