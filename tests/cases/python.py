"""Python's built-ins and operators, and its standard library."""

import copy
import functools
import itertools
import math
import operator

import numba
import numpy as np


def without_warnings(v):
    with np.errstate(divide="ignore"):
        return v / (v > 0)


class Record:
    pass


def stored(value):
    setattr(record := Record(), "field", value)  # noqa: B010
    return record.field


MATH = [
    lambda c: [f(c) for f in (math.sqrt, math.cbrt, math.exp, math.exp2, math.expm1, math.fabs, math.degrees)],
    lambda c: [f(c) for f in (math.log, math.log2, math.log10, math.log1p, math.radians)] + [math.log(c, 3)],
    lambda c: [f(c) for f in (math.sin, math.cos, math.tan, math.asin, math.acos, math.atan)],
    lambda c: [f(c) for f in (math.sinh, math.cosh, math.tanh, math.asinh, math.atanh)] + [math.acosh(1 + c)],
    lambda c: [f(c) for f in (math.erf, math.erfc, math.gamma, math.lgamma, math.isnan, math.isinf, math.isfinite)],
    lambda c: [f(-9 * c) for f in (math.floor, math.ceil, math.trunc, math.modf)] + [math.ldexp(c, 3)],
    lambda c, z: [f(c, z) for f in (math.atan2, math.copysign, math.fmod, math.pow, math.hypot, math.isclose)],
    lambda c: (math.isclose(c, c + 1e-12), math.isclose(c, 0, abs_tol=1), math.isclose(c, math.inf)),
    lambda v, w: (math.prod(v), math.prod(v.shape, start=2), math.fsum(v), math.dist(v, w)),
    lambda c: (math.fsum([c, 1e100, c, -1e100]), math.factorial(4) * c),
    lambda c, z: (math.frexp(c), math.ulp(c), math.nextafter(c, z), math.remainder(9 * c, z), math.remainder(-c, 0.4)),
    lambda i, n: [(math.gcd(k, n), math.gcd(-k, 6, n), math.lcm(k, n), math.isqrt(k), math.lcm(4, 6)) for k in i],
    lambda c: math.gcd(c, 2),
]

OPERATORS = [
    lambda v, w: [f(v, w) for f in (operator.add, operator.sub, operator.truediv, operator.floordiv, operator.mod)],
    lambda v, w: [f(v, w) for f in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)],
    lambda v: [f(v) for f in (operator.abs, operator.neg, operator.pos)] + [operator.pow(v, 3), operator.matmul(v, v)],
    lambda i: [f(i, 2) for f in (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)],
    lambda i, c: (operator.invert(i), operator.not_(c), operator.contains(i, 2), operator.getitem(i, slice(2))),
    lambda v, w: [f(+v, w) for f in (operator.iadd, operator.isub, operator.imul, operator.ifloordiv, operator.imod)],
    lambda s: (operator.ipow(+s, 2), operator.imatmul(+s, s), operator.itruediv(s * 1.0, 3)),
    lambda i: [f(+i, 2) for f in (operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift)],
]

PYTHON = [
    lambda v: (sum(v), sum(v, 1.5), min(v), max(v), max(v, key=abs), min(v[0], 0.5 * v[1])),
    lambda v: (max(v[v > 99], default=v.sum()), any(v > 1), all(x > -9 for x in v), len(v), 0 in v),
    lambda c: (abs(-c), pow(c, 2), int(9 * c), float(c), bool(c), round(9 * c), round(c, 1), divmod(c, 0.3), not c),
    lambda v, w: [k * x + y for k, (x, y) in enumerate(zip(v, reversed(w), strict=True), 1)],
    lambda v: (list(map(abs, v)), list(filter(lambda x: x > 0, v)), [v[k] for k in range(1, len(v), 2)]),
    lambda v: (sorted(v), sorted(v, reverse=True), sorted([v[0], v[1], v[2]], key=abs, reverse=True)),
    lambda v, c: (tuple(v[slice(2)]), dict(a=c), dict([("b", v)]), sorted([3, 1, 2]), operator.index(len(v))),
    lambda v, c: (isinstance(v, np.ndarray), isinstance(c, float), type(c) is float, callable(v), stored(v)),
    lambda v: (getattr(v, "ndim", 0), hasattr(v, "shape"), str(1) + repr(2) + format(3) == "123"),
    lambda v: (functools.reduce(operator.mul, v, 1), functools.partial(np.sum, axis=0)(v), without_warnings(v)),
    lambda v: (copy.copy(v), copy.deepcopy([v, {"a": v}])),
    lambda m: sum(m[i, j] * j for i, j in itertools.product(range(m.shape[0]), range(m.shape[1]))),
    lambda v: ([b - a for a, b in itertools.pairwise(v)], list(itertools.chain(v[:2], [1]))),
    lambda v: list(itertools.islice(v, 1, 3)),
    lambda v: [list(f(v[:3], 2)) for f in (itertools.combinations, itertools.permutations)],
    lambda v: (list(itertools.combinations_with_replacement(v[:2], 2)), list(itertools.product(v[:2], [1, 2]))),
    lambda v: sum(k * v[k] for k in numba.prange(len(v))),
    lambda v: (numba.float64(v[0]), numba.float32(2), numba.boolean(v[0]), numba.complex64(2), numba.complex128(2)),
    lambda v: (numba.int8(3), numba.int16(3), numba.int32(v[0] * 9), numba.int64(v[1] * 9)),
    lambda v: (numba.uint8(len(v)), numba.uint16(3), numba.uint32(3), numba.uint64(3)),
]

CASES = MATH + OPERATORS + PYTHON
CHECKED_ELSEWHERE = [print]  # In test_host_calls.py.
