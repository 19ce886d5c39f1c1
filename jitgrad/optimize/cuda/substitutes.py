"""Replace what the CPU calls in BLAS, LAPACK and SciPy by what a GPU has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.ir.builder import emit_all
from jitgrad.ir.cost import is_small
from jitgrad.ir.nodes import Node, Program
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import FLOAT, Atom, constant
from jitgrad.ops.arithmetic import absolute, cast, copysign, equal, less, maximum, minimum, rint, select
from jitgrad.ops.libraries import LIBRARY, ROUTINES
from jitgrad.ops.linalg_decompositions import Decomposition
from jitgrad.ops.linalg_kernels import INLINE_ORDER
from jitgrad.ops.linalg_stacks import PerMatrix
from jitgrad.ops.products import is_for_blas, matmul
from jitgrad.ops.special import erfcx
from jitgrad.ops.special_series import BERNOULLI
from jitgrad.ops.transcendental import erfc, expm1, lgamma, log, log1p, sin


def _is_for_library(node: Node) -> bool:
    if node.op is matmul:
        return is_for_blas(*node.inputs)
    if isinstance(node.op, PerMatrix) and not isinstance(node.op, Decomposition):
        return not is_small(node.inputs[0].shape[-1:], INLINE_ORDER)
    return node.attrs.get("kind") not in ("dct", "dst")


class _Delegator(Rewriter):
    def node(self, node: Node) -> Sequence[Atom]:
        if node.op.name not in ROUTINES or not _is_for_library(node):
            return super().node(node)
        return emit_all(LIBRARY, self.all(node.inputs), {"routine": node.op.name, "options": (*node.attrs.items(),)})


def use_libraries(program: Program) -> Program:
    return _Delegator().program(program)


def _digamma(x: Atom) -> Atom:
    """Ten steps of the recurrence, then the asymptotic series. Below zero, by reflection."""
    z, offset = select(less(x, 0), 1 - x, x), x - rint(x)
    r = 1 / (z + 10)
    series: Any = 0
    for k in range(len(BERNOULLI), 0, -1):
        series = (BERNOULLI[k - 1] / (2 * k) + series) * (r * r)
    total = log(z + 10) - 0.5 * r - series
    for k in range(9, 0, -1):
        total = total - 1 / (z + k)
    poles = select(equal(offset, 0), math.nan, sin(math.pi * (0.5 - absolute(offset))) / sin(math.pi * offset))
    return total - 1 / z - select(less(x, 0), math.pi * poles, 0)


def _log_ndtr(x: Atom) -> Atom:
    t = x * math.sqrt(0.5)
    return select(less(x, -1), log(0.5 * erfcx(-t)) - t * t, log1p(-0.5 * erfc(t)))


def _betaln(x: Atom, y: Atom) -> Atom:
    """If one is far larger, its two terms would cancel, so their difference comes from a series."""
    a, b = maximum.expanded(x, y), minimum.expanded(x, y)
    step = b * (1 - b) / a
    series = step * (0.5 + ((1 - 2 * b) - step) / (12 * a)) - b * log(a)
    return lgamma(b) + select(less(1e5, a) & less(1e5 * absolute(b), a), series, lgamma(a) - lgamma(a + b))


def _decode_tanh(encoded: Atom) -> Atom:
    magnitude = minimum.expanded(absolute(encoded), constant(2.0**60, encoded.dtype))
    return copysign(magnitude / (magnitude + 1), encoded)


# These are evaluated in float64.
FORMULAS: dict[str, Callable[..., Atom]] = {"digamma": _digamma, "log_ndtr": _log_ndtr, "betaln": _betaln}
SAME_DTYPE_FORMULAS: dict[str, Callable[..., Atom]] = {
    "encode_tanh": lambda x: copysign(0.5 * expm1(2 * absolute(x)), x),
    "decode_tanh": _decode_tanh,
}


class _Expander(Rewriter):
    def node(self, node: Node) -> Sequence[Atom]:
        if node.op.name in SAME_DTYPE_FORMULAS:
            return [SAME_DTYPE_FORMULAS[node.op.name](*self.all(node.inputs))]
        if node.op.name not in FORMULAS:
            return super().node(node)
        return [cast(FORMULAS[node.op.name](*(cast(x, FLOAT) for x in self.all(node.inputs))), node.result.dtype)]


def expand_special_functions(program: Program) -> Program:
    return _Expander().program(program)
