"""Real `tanh` and `expit` in two steps, so that the value and the derivative share one exponential.

`encode_tanh(x)` is `copysign(expm1(2 * abs(x)) / 2, x)`. It determines both `tanh(x)` and `1 - tanh(x) ** 2` to full
relative precision, which `tanh(x)` alone does not, so it is the only value that a tape needs.

An encoded value represents `tanh(x)`: its tangent and cotangent are those of `tanh(x)`, not of the exponential,
whose derivative would overflow. Only the primitives of this module may take it as an operand.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jitgrad.ir.values import Atom
from jitgrad.ops.arithmetic import absolute, less, select
from jitgrad.ops.elementwise import Elementwise


class _EncodedTanhPrimitive(Elementwise):
    def samples(self) -> Iterable[tuple[Any, ...]]:
        """The rules hold for an encoding followed by a decoding, not for either alone."""
        decode = decode_tanh if self is encode_tanh else self
        return [(lambda x: decode(encode_tanh(x)), x) for _, x in super().samples()]


def _evaluate_tanh(encoded: Any) -> Any:
    clipped = np.clip(np.asarray(encoded, np.longdouble), -(2.0**70), 2.0**70)
    return clipped / (np.abs(clipped) + 1)


def _evaluate_expit(encoded: Any) -> Any:
    tail = 1 / (2 * np.abs(encoded) + 2)
    return np.where(encoded < 0, tail, 1 - tail)


def _evaluate_sech_squared(encoded: Any) -> Any:
    tail = 1 / (2 * np.abs(encoded) + 2)
    return tail * (4 - 4 * tail)


def _compute_tail(encoded: Atom) -> Atom:
    """(1 - abs(tanh(x))) / 2. The denominator overflows where the CPU back end clamps the encoding, which gives 0."""
    return 1 / (2 * absolute(encoded) + 2)


def _expand_expit(encoded: Atom) -> Atom:
    tail = _compute_tail(encoded)
    return select(less(encoded, 0), tail, 1 - tail)


def _expand_sech_squared(encoded: Atom) -> Atom:
    tail = _compute_tail(encoded)
    return tail * (4 - 4 * tail)


encode_tanh: Elementwise = _EncodedTanhPrimitive(
    "encode_tanh",
    lambda x: np.copysign(np.expm1(2 * np.abs(np.asarray(x, np.longdouble))) / 2, x),
    "encode_tanh({0})",
    [lambda x, out: decode_sech_squared(out)],
    cost=12,
    saturates=True,
)
decode_tanh: Elementwise = _EncodedTanhPrimitive(
    "decode_tanh", _evaluate_tanh, "decode_tanh({0})", [lambda encoded, out: 1], cost=6
)
# (1 + tanh(x)) / 2, which is expit(2 * x).
decode_expit = _EncodedTanhPrimitive("decode_expit", _evaluate_expit, _expand_expit, [lambda encoded, out: 0.5], cost=6)
# 1 - tanh(x) ** 2.
decode_sech_squared: Elementwise = _EncodedTanhPrimitive(
    "decode_sech_squared",
    _evaluate_sech_squared,
    _expand_sech_squared,
    [lambda encoded, out: -2 * decode_tanh(encoded)],
    cost=6,
)


def compute_expit(x: Atom) -> Atom:
    return decode_expit(encode_tanh(0.5 * x))
