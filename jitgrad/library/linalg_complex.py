"""Determinants of complex matrices, whose phase the real embedding loses."""

from typing import Any

import numpy as np

from jitgrad.ir.poly import size_of
from jitgrad.ir.values import Atom
from jitgrad.library.creation import empty
from jitgrad.library.loops import for_each
from jitgrad.library.reductions import prod
from jitgrad.library.ufuncs import map_elements, select
from jitgrad.ops.arithmetic import stop_gradient
from jitgrad.ops.complex import from_parts, imag, real
from jitgrad.ops.linalg_complex_determinants import COMPLEX_DETERMINANT, COMPLEX_LOG_DETERMINANT
from jitgrad.ops.transcendental import exp, log
from jitgrad.tracing.arrays import atom_of
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array, integer


def _signed_pivots(a: Atom) -> Array:
    """Gaussian elimination. Their product is the determinant."""
    count, order = integer(size_of(a.shape[:-2])), integer(a.shape[-1])
    stack, pivots = Array.new(stop_gradient(a)).reshape(count, order, order), empty((count, order), a.dtype)

    def eliminate(number: Any, k: Any) -> None:
        m = stack[number]
        best = k + abs(m[k:, k]).argmax()
        row = m[best].copy()
        m[best] = m[k].copy()
        pivots[number, k] = select(best == k, row[k], -row[k])
        m[k + 1 :, k + 1 :] -= (m[k + 1 :, k] / select(row[k] == 0, 1, row[k]))[:, None] * row[k + 1 :]

    for_each(count, lambda number: for_each(order, lambda k: eliminate(number, k)))
    # As in NumPy, a zero pivot outweighs others that are inf or NaN.
    is_singular = FUNCTIONS[np.any](pivots == 0, -1, keepdims=True)
    return select(is_singular, 0, pivots).reshape(tuple(map(integer, a.shape[:-1])))


def det(a: Atom) -> Atom:
    return COMPLEX_DETERMINANT(atom_of(prod(_signed_pivots(a), -1)), a)


def slogdet(a: Atom) -> tuple[Atom, Atom]:
    pivots = _signed_pivots(a)
    logarithm = COMPLEX_LOG_DETERMINANT(atom_of(map_elements(log, [pivots], [None]).sum(-1)), a)
    # The phase is taken from the pivots, where it is exact if they are real. The factor is 1, and carries its slope.
    turn = exp(from_parts(0, imag(logarithm) - stop_gradient(imag(logarithm))))
    return atom_of(prod(FUNCTIONS[np.sign](pivots), -1)) * turn, real(logarithm)
