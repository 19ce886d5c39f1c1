"""Forward mode, Jacobians, Hessians and vmap, against closed forms, differences, loops and each other."""

import collections
import dataclasses

import numpy as np
import pytest
import scipy.linalg
from checks import Cases, assert_same, interpreted, leaves, run, sample

import jitgrad
from jitgrad import grad, hessian, hvp, jacfwd, jacobian, jacrev, jit, jvp, vjp, vmap

programs = Cases()
MATRIX = sample(40, 11, seed=5)


@programs
def elementwise(x):
    return np.sin(x[1:]) * np.exp(x[:-1]) / (2 + x.max())


@programs
def products(x):
    hidden = np.tanh(MATRIX @ x)
    return (hidden @ MATRIX)[:3] + (np.outer(x, x) @ x)[:3] + x[:9].reshape(3, 3) @ x[:3]


@programs
def recurrence(x):
    out, level = np.zeros(len(x)), 0.1
    for k in range(len(x)):
        level = np.tanh(level * x[k] + x[k - 1])
        out[k] += level
    return out


@programs
def branches_that_write(x):
    out = np.zeros((len(x), 2))
    for k in range(len(x)):
        if x[k] > 0:
            out[k] = x[k] ** 2, x[k - 1]
        elif x[k] < -0.5:
            out[k - 1, 0] *= x[k]
    return out


@programs
def relaxation(x):
    u, sweeps = x.copy(), 0
    while np.abs(u).max() > 0.3 and sweeps < 50:
        for k in range(1, len(u)):
            u[k] = 0.4 * np.sin(u[k]) + 0.4 * u[k - 1] * u[k]
        u[0] *= 0.6
        sweeps += 1
    return u


@programs
def triangle_and_gather(x):
    totals = [np.cos(x[: k + 1] * x[k]).prod() for k in range(len(x))]
    chosen = x[x > 0]
    return np.array(totals)[np.argsort(x)] * (chosen**3).sum()


@programs
def factorisation(x):
    a = np.outer(x, x) + np.eye(len(x))
    return scipy.linalg.solve_triangular(np.linalg.cholesky(a), x, lower=True) * np.linalg.slogdet(a)[1]


@programs
def through_complex(x):
    z = 1 + 0j
    for value in x:
        z = z * np.exp(1j * value) + value
    return np.abs(z * x + 1j)


def jacobian_by_differences(f, x, step=1e-6):
    return np.stack([(f(x + step * unit) - f(x - step * unit)) / (2 * step) for unit in np.eye(len(x))], -1)


@programs.each
def test_jacobians_in_both_modes(f):
    x = sample(11)
    forward = interpreted(jacfwd(f), x)
    np.testing.assert_allclose(forward, jacobian_by_differences(f, x), atol=1e-7)
    assert_same(interpreted(jacrev(f), x), forward)


@programs.each
def test_second_derivatives_agree_in_every_order(f):
    x, v = sample(11), sample(11, seed=1)

    def loss(x):
        return np.sin(f(x)).sum()

    expected = jacobian_by_differences(lambda x: interpreted(jit(lambda x: jvp(loss, (x,), (v,))[1]), x), x)
    product = interpreted(hvp(loss), x, v)
    np.testing.assert_allclose(product, expected, atol=1e-6)
    assert_same(interpreted(grad(lambda x: grad(loss)(x) @ v), x), product)
    assert_same(interpreted(grad(lambda x: jvp(loss, (x,), (v,))[1]), x), product)
    assert_same(interpreted(hessian(loss), x) @ v, product)


@programs.each
def test_vmap_is_a_loop(f):
    xs = sample(18, 11)

    def loss(x):
        return np.sin(f(x)).sum()

    assert_same(interpreted(vmap(f), xs), np.stack([f(x) for x in xs]))
    gradients = interpreted(vmap(grad(loss)), xs)
    assert_same(gradients[-2:], np.stack([interpreted(grad(loss), x) for x in xs[-2:]]))
    assert_same(interpreted(grad(lambda xs: vmap(loss)(xs).sum()), xs), gradients)


@pytest.mark.parametrize("f", [products, recurrence, relaxation])
def test_compiled(f):
    x, v = sample(11), sample(11, seed=1)
    full = jacobian(f)(x)
    np.testing.assert_allclose(full, jacobian_by_differences(f, x), atol=1e-7)
    assert_same(jvp(f, (x,), (v,)), (f(x), full @ v))
    value, pullback = vjp(f, x)
    assert_same((value, pullback(value)), (f(x), (value @ full,)))
    assert_same(vmap(f)(xs := sample(37, 11)), np.stack([f(x) for x in xs]))


def test_nested_derivatives_do_not_confuse_their_perturbations():
    def outer(x):
        return x * jvp(lambda y: x + y, (x,), (1.0,))[1] + x * grad(lambda y: x * y)(x)

    assert jvp(outer, (3.0,), (1.0,)) == (12, 7)
    assert grad(outer)(3.0) == 7
    assert_same(jacfwd(jacrev(jacfwd(grad(np.sin))))(0.3), np.sin(0.3))


def test_zero_tangent_masks_infinite_derivative_and_zero_derivative_takes_the_limit():
    x = np.array([0.0, 4.0])
    for mode in (jacfwd, jacrev):
        np.testing.assert_array_equal(mode(np.sqrt)(x), [[np.inf, 0], [0, 0.25]])
    assert_same(jvp(lambda x: np.cbrt(x**3), (x,), (np.ones(2),))[1], np.ones(2))
    assert jvp(lambda t: np.exp(np.array([0, -np.inf]) / t).sum(), (2.0,), (1.0,)) == (1, 0)
    assert jvp(lambda x: np.sqrt(np.where(x > 1, x, 0.0)), (x,), (np.ones(2),))[1].tolist() == [0, 0.25]


@dataclasses.dataclass
class Line:
    slope: np.ndarray
    offset: float


def test_containers_argnums_and_aux():
    def f(line, scale, label):
        return {"y": line.slope * scale + line.offset, "n": len(label)}, (label, line.offset * 2)

    line = Line(sample(3), 2.0)
    for mode in (jacfwd, jacrev):
        found, aux = mode(f, argnums=(0, 1), has_aux=True)(line, 3.0, "ab")
        by_line, by_scale = found["y"]
        assert_same((by_line.slope, by_line.offset, by_scale), (3 * np.eye(3), np.ones(3), line.slope))
        assert aux == ("ab", 4) and found["n"][1] == 0
    second = hessian(lambda p: p["a"] ** 2 * p["b"].sum())({"a": 2.0, "b": np.ones(2)})
    assert_same(leaves(second), [4.0, np.full(2, 4.0), np.full(2, 4.0), np.zeros((2, 2))])


def test_a_list_of_residuals_and_a_result_of_unknown_length():
    x = sample(40)
    assert_same(np.array(jacobian(lambda x: [x[k] * x[0] for k in range(1, len(x))])(x))[:, 0], x[1:])
    assert_same(jacrev(lambda x: x[x > 0] ** 2)(x), np.diag(2 * x)[x > 0])


def test_jacobian_picks_the_cheaper_mode():
    wide, tall = jacobian(lambda x: np.sin(x).reshape(2, -1).sum(1)), jacobian(lambda p: np.sin(p[0] * MATRIX + p[1]))
    assert wide(x := sample(400_000)).shape == (2, len(x))  # Forward mode would need a terabyte.
    assert_same(tall(np.array([1.0, 0.0]))[..., 1], np.cos(MATRIX))


def test_complex_directions():
    z, v = sample(4) + 1j * sample(4, seed=1), sample(4, seed=2) + 1j
    assert_same(jvp(np.log1p, (z,), (v,))[1], v / (1 + z))
    assert_same(vjp(np.log1p, z)[1](v), (v / (1 + z.conj()),))
    assert_same(jacobian(np.exp, holomorphic=True)(z), np.diag(np.exp(z)))
    with pytest.raises(TypeError, match="holomorphic"):
        jacobian(np.exp)(z)


def test_a_pullback_keeps_its_own_values():
    weights, x = sample(20), sample(20, seed=1)
    expected = np.cos(x * weights) * weights
    _, pullback = vjp(lambda x: np.sin(x * weights), x)
    weights[:], x[:] = 7, 7
    assert_same(pullback(np.ones(20)), (expected,))
    assert_same(jit(lambda back, c: back(2 * c))(pullback, np.ones(20)), (2 * expected,))
    with pytest.raises(ValueError, match=r"shape \(19,\)"):
        pullback(np.ones(19))


def test_vjp_inside_a_traced_function():
    def f(x):
        value, pullback = vjp(recurrence, x)
        return vmap(pullback)(np.eye(len(value)))[0]

    assert_same(interpreted(jit(f), x := sample(11)), interpreted(jacfwd(recurrence), x))


def test_fresh_lambdas_share_a_trace():
    for scale in (1.0, 2.0, 3.0):
        f = grad(lambda x, c=scale: c * x**3)
        assert jvp(f, (2.0,), (1.0,)) == (12 * scale, 12 * scale)
    assert jitgrad.api.compiled.get_compiled_entry(jvp, f).cache_info().traces == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap_axes(compiled):
    def f(a, pair, scale):
        return {"sum": a * scale + pair[0] * pair[1], "shared": pair[1]}

    a, b, c = sample(3, 20), sample(20, 3, seed=1), sample(3, seed=2)
    found = run(vmap(f, (-1, (0, None), None), {"sum": 1, "shared": None}), a, (b, c), 2.0, compiled=compiled)
    assert_same(found, {"sum": a * 2 + (b * c).T, "shared": c})
    assert_same(run(vmap(vmap(np.dot, (None, 0)), (0, None)), b, b, compiled=compiled), b @ b.T)
    assert_same(run(vmap(lambda k: c[k] * k), [2, 0, -1], compiled=compiled), c[[2, 0, -1]] * [2, 0, -1])
    assert_same(run(vmap(recurrence), np.zeros((0, 5)), compiled=compiled), np.zeros((0, 5)))


def test_vmap_of_a_matrix_vector_product_is_one_matrix_product():
    for f in (lambda a, x: a @ x, lambda a, x: x @ a.T):
        mapped = vmap(f, (None, 0))
        assert mapped.lower(MATRIX, xs := sample(30, 11)).source.count("gemm(") == 1
        assert_same(mapped(MATRIX, xs), xs @ MATRIX.T)


def test_vmap_goes_through_a_range():
    rows, pick = MATRIX[:3], vmap(lambda row, k: row[k])
    assert_same(pick(rows, range(3)), np.diag(rows))
    assert_same(pick(rows, range(1, 4)), np.diag(rows, 1))
    assert_same(vmap(lambda row, at: row[at["k"]])(rows, {"k": range(2, -1, -1)}), np.diag(rows[:, 2::-1]))
    assert_same(vmap(lambda row, k: row[k], in_axes=(0, None))(rows, range(3)), rows[:, :3])


def test_vmap_leaves_a_shared_sequence_in_a_container_as_it_is():
    f = vmap(lambda at: at["x"] * at["span"].stop, in_axes=({"x": 0, "span": None},))
    assert_same(f({"x": np.arange(3.0), "span": range(5)}), 5 * np.arange(3.0))


@pytest.mark.parametrize("kind", [collections.deque, iter])
def test_vmap_refuses_a_sequence_that_it_cannot_go_through(kind):
    with pytest.raises(jitgrad.TraceError, match="as an array"):
        vmap(lambda x, others: x)(np.ones(3), kind([1.0, 2.0, 3.0]))


def test_vmap_keeps_effects_and_errors_per_example(capsys):
    @vmap
    def f(x):
        print("at", x)
        assert x < 5
        print("next")
        return x

    f(np.array([1.0, 2.0]))
    assert capsys.readouterr().out == "at 1.0\nnext\nat 2.0\nnext\n"
    with pytest.raises(AssertionError):
        f(np.array([1.0, 7.0]))
    with pytest.raises(IndexError):
        vmap(lambda k: MATRIX[k])(np.arange(41))


def test_a_jacobian_prints_once(capsys):
    def f(x):
        for k in range(2):
            x = np.sin(x)
            print(k)
        return x

    for mode in (jacfwd, jacrev):
        mode(f)(sample(40))
        assert capsys.readouterr().out == "0\n1\n"


def test_writes_stay_inside_or_are_refused():
    def doubled(x, y):
        x *= 2
        return x * y

    x = sample(5)
    assert_same(jvp(doubled, (x, x + 1), (x, x))[0], 2 * x * (x + 1))
    assert_same(x, sample(5))
    rows = sample(5, 3)
    assert_same((vmap(doubled, (1, None))(rows, x), rows), (2 * sample(5, 3).T * x, 2 * sample(5, 3)))
    for call in (lambda: jacobian(doubled)(x, x), lambda: vmap(doubled, (None, 0))(x, sample(3, 5))):
        with pytest.raises(jitgrad.TraceError):
            call()


def test_mismatches_are_named():
    x = sample(3)
    for kind, message, call in [
        (ValueError, "a tangent has shape", lambda: jvp(np.sin, (x,), (x[:2],))),
        (TypeError, "structure", lambda: jvp(np.add, (x, x), (x,))),
        (TypeError, "type int64", lambda: jvp(np.sin, (1,), (1,))),
        (ValueError, "sizes 3 and 2", lambda: vmap(np.add)(x, x[:2])),
        (jitgrad.TraceError, "shape of a result", lambda: vmap(lambda row: row[row > 0])(MATRIX)),
    ]:
        with pytest.raises(kind, match=message):
            call()
