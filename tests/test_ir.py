"""Polynomials and proofs against plain integers, and the verifier against broken programs."""

import itertools
import operator
import random

import numpy as np
import pytest

from jitgrad.ir.bounds import Prover
from jitgrad.ir.builder import region
from jitgrad.ir.control import Loop
from jitgrad.ir.nodes import Block, Node, Program
from jitgrad.ir.poly import INT, ZERO, Poly, axes, flat_position, larger, smaller, unravel
from jitgrad.ir.values import FLOAT, Var, use
from jitgrad.ir.verifier import InvalidProgram, verify
from jitgrad.ops.arithmetic import add, cast

N, I, J = (Var(INT, name=name) for name in "nij")  # noqa: E741
RANGES = {N: (Poly.of(2), None), I: (ZERO, use(N) - 1), J: (use(I), use(N) + 2)}
POINTS = [{N: n, I: i, J: j} for n in range(2, 8) for i in range(n) for j in range(i, n + 3)]
OPERATIONS = [(op, op) for op in (operator.add, operator.sub, operator.mul)] + [(smaller, min), (larger, max)]


def random_expression(rng, depth):
    """A polynomial, and a function that computes it with plain integers."""
    if depth == 0:
        leaf = rng.choice([N, I, J, rng.randint(-3, 5)])
        return Poly.of(leaf), lambda point: point.get(leaf, leaf)
    a, first = random_expression(rng, depth - 1)
    if rng.random() < 0.3:
        op, divisor = rng.choice([operator.floordiv, operator.mod]), rng.choice([2, 3, -2, N])
        return op(a, Poly.of(divisor)), lambda point: op(first(point), point.get(divisor, divisor))
    (symbolic, plain), (b, second) = rng.choice(OPERATIONS), random_expression(rng, rng.randrange(depth))
    return symbolic(a, b), lambda point: plain(first(point), second(point))


def test_normal_forms_keep_their_value_and_proofs_are_true():
    rng, proved = random.Random(0), 0
    for _ in range(400):
        p, plain = random_expression(rng, 3)
        values = [plain(point) for point in POINTS]
        assert [p.evaluate(point) for point in POINTS] == values
        if Prover(RANGES).nonnegative(p) is not None:
            proved += 1
            assert min(values) >= 0, p
    assert proved > 50


def test_unravel_inverts_flat_position():
    shape = (Poly.of(2), use(N), Poly.of(3))
    assert flat_position(unravel(axes(1)[0], shape), shape) == axes(1)[0]
    for k, position in enumerate(itertools.product(range(2), range(4), range(3))):
        assert tuple(c.evaluate({N: 4}) for c in unravel(Poly.of(k), shape)) == position


def undefined_operand(x):
    return x + Var(FLOAT)


def mixed_dtypes(x):
    return add(x, cast(x, np.dtype(np.float32)))


def value_escapes_its_loop(x):
    with region() as body:
        inner = x * x
    Loop(Poly.of(3), (), Var(INT), (), body.nodes, ()).emit()
    return inner


def carry_changes_type(x):
    carry = Var(FLOAT)
    with region() as body:
        narrower = cast(carry, np.dtype(np.float32))
    return Loop(Poly.of(3), [x], Var(INT), [carry], body.nodes, [narrower]).emit().finals[0]


@pytest.mark.parametrize("build", [undefined_operand, mixed_dtypes, value_escapes_its_loop, carry_changes_type])
def test_the_verifier_rejects(build):
    x = Var(FLOAT)
    with region(isolated=True) as inside:
        program = Program("broken", inside.finish([x], [build(x)]))
    with pytest.raises(InvalidProgram):
        verify(program)


def test_the_verifier_rejects_a_second_definition():
    x = Var(FLOAT)
    with pytest.raises(InvalidProgram, match="twice"):
        verify(Program("broken", Block((x,), (Node(add, (x, x), (x,)),), (x,))))
