"""Complex arithmetic against NumPy, and its gradients against differences along both parts."""

import cmath

import numpy as np
import pytest
from checks import Cases, assert_same, check_both, check_right_or_refused, check_value, interpreted, sample

import jitgrad

programs = Cases()


def points(*shape, seed=0):
    return sample(*shape, seed=seed) + 1j * sample(*shape, seed=seed + 1)


@programs
def transfer_matrices(z):
    m = np.eye(2, dtype=complex)
    for k in range(len(z)):
        c, s = np.cos(z[k]), np.sin(z[k])
        m = m @ np.array([[c, 1j * s / 1.5], [1.5j * s, c]])
    return abs(m[1, 0] / m[0, 0]) ** 2


@programs
def escape_time(z):
    total = 0.0
    for c in z:
        w, steps = 0j, 0
        while abs(w) < 2 and steps < 5:
            w = w * w + c if w.real > 0 else w.conjugate() + c
            steps += 1
        total += cmath.phase(w) + complex(w.imag, steps).real
    return total


@programs
def writes_and_gathers(z):
    field = np.zeros(len(z), np.complex128)
    field[1:] = z[:-1] * np.exp(1j * z.real[1:])
    field[[0, 2]] += z[[3, 3]].conj()
    field.imag = field.imag * 2
    kept = [w / (1 + w) for w in field if w.real > 0]
    return np.angle(field + 3).sum() + np.abs(np.array(kept)).sum() + np.sign(z).real.sum()


@programs.each
@pytest.mark.parametrize("compiled", [False, True])
def test_programs(f, compiled):
    check_both(f, points(11), compiled=compiled)


def test_the_gradient_is_conjugated():
    z = points(5)
    assert_same(jitgrad.grad(lambda z: np.log1p(z).real.sum())(z), 1 / (1 + z.conj()))
    assert_same(jitgrad.grad(lambda z: abs(z) ** 2)(3 + 4j), np.complex128(6 + 8j))


def test_scalars_arguments_and_promotion():
    def f(z, w, x, n):
        z *= w
        return z.sum(), w * x, x * 1j, w**n, np.float32(2) * w, z[z.real > 0], abs(w), z[0] * x[0]

    for z, w in ((points(3, 4), 1 - 2j), (points(12).astype(np.complex64)[::2], np.complex64(2j))):
        check_value(f, z, w, sample(3).astype(np.float32), -20, compiled=True)


@pytest.mark.parametrize("name", "sqrt log log1p arcsin arccos arctan arcsinh arccosh arctanh exp tanh".split())
def test_the_sign_of_zero_picks_the_side_of_a_cut(name):
    values = [-3.0, -0.5, -0.0, 0.0, 0.5, 3.0]
    z, function = np.array([complex(x, y) for x in values for y in values]), getattr(np, name)
    check_value(lambda z, x: [function(w) for w in (z, -1 * z, z + 0, x + 0j, 1j * x * 1j)], z, z.real)


def test_division_does_not_overflow_and_zero_gives_inf():
    check_value(lambda a, b: (a / b).real, np.array([1e300 + 1e300j, 1 + 1j, 1j]), np.array([1e300j, 0, np.inf]))


def test_a_part_is_a_view():
    def through_part(z):
        z.real[0] = 5.0
        return z

    def through_whole(z):
        x = z.real
        z[0] = 5.0
        return x

    for f in (through_part, through_whole):
        check_right_or_refused(f, points(3))


def test_what_has_no_complex_meaning_is_refused():
    with pytest.raises(jitgrad.TraceError, match="cannot take complex numbers"):
        interpreted(jitgrad.jit(lambda z: z.max()), points(3))
    with pytest.raises(TypeError, match="real result"):
        jitgrad.grad(lambda z: z.sum())(points(3))


def test_the_parts_of_a_python_bool_are_ints():
    def f(x):
        flag = float(x[0]) > 0
        return (
            np.real(True) * (x > 0),
            flag.real * (x > 0),
            flag.imag * (x > 0),
            flag.conjugate() * (x > 0),
            np.real(x > 0),
        )

    check_value(f, np.ones(3))
