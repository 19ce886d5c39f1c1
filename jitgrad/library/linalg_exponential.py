"""`scipy.linalg.expm`."""

import math
from typing import Any

import numpy as np

from jitgrad.ir.control import repeat
from jitgrad.ir.poly import INT, Poly
from jitgrad.ir.values import FLOAT, Atom
from jitgrad.library.linalg import result_dtype, rounded, squares
from jitgrad.library.packages import implements_in
from jitgrad.ops import linalg
from jitgrad.ops.arithmetic import absolute, cast, ceil, less, maximum, select
from jitgrad.ops.linalg_complex import embedded, extracted
from jitgrad.ops.linalg_stacks import identity_like, per_matrix
from jitgrad.ops.products import matmul
from jitgrad.ops.reductions import reduce_max, reduce_sum
from jitgrad.ops.transcendental import exp2, log2
from jitgrad.tracing.values import Array

# The Padé approximant of degree 13, and the norm up to which it is exact in float64 (Al-Mohy and Higham, 2009).
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_PADE_REACH = 4.25


def _halvings(a4: Atom, a6: Atom) -> Atom:
    """How often to halve each matrix. Norms of powers avoid halving a non-normal one far too often."""
    rank = len(a4.shape)
    fourth, sixth = (log2(reduce_max(reduce_sum(absolute(x), [rank - 2]), [rank - 2])) for x in (a4, a6))
    count = ceil(maximum(fourth / 4, sixth / 6) - math.log2(_PADE_REACH))
    return select(less(0, count) & less(count, np.inf), count, 0)


@implements_in("scipy.linalg")
def expm(A: Any) -> Array:
    """Scaling and squaring."""
    given = squares(A)
    a = embedded(given)
    a2 = matmul(a, a)
    a4 = matmul(a2, a2)
    a6 = matmul(a4, a2)
    halvings = _halvings(a4, a6)
    a, a2, a4, a6 = (x * per_matrix(exp2(-k * halvings), a.shape) for k, x in ((1, a), (2, a2), (4, a4), (6, a6)))

    def in_even_powers(c: list[float]) -> Atom:
        high = matmul(a6, c[4] * a2 + c[5] * a4 + c[6] * a6)
        return high + c[3] * a6 + c[2] * a4 + c[1] * a2 + c[0] * identity_like(a)

    even, odd = in_even_powers(_PADE[::2]), matmul(a, in_even_powers(_PADE[1::2]))

    def squared(done: Poly, x: Atom) -> list[Atom]:
        return [select(per_matrix(less(cast(done, FLOAT), halvings), x.shape), matmul(x, x), x)]

    count = cast(maximum(reduce_max(halvings), 0), INT)
    (power,) = repeat(count, squared, [linalg.solve(even - odd, even + odd)])
    return rounded(extracted(power, given), result_dtype(A))
