"""When a call is sure to be so short that it may keep the GIL, whose release would be much of its time."""

import math
from collections.abc import Sequence
from itertools import product

from jitgrad.ir.control import CHECK, FOR, IF
from jitgrad.ir.nodes import Node, Program
from jitgrad.ir.poly import INT, Factor, Opaque, Poly
from jitgrad.ops.arithmetic import named
from jitgrad.ops.buffers import CHUNK_COUNT, PREFETCH, STORE
from jitgrad.ops.lanes import LaneAccess

MOST_STEPS = 200_000
UNKNOWN = 1e30  # Finite, so that zero times it is zero.
Span = tuple[float, float]  # The least and the most that an integer can be.
Bounds = dict[Factor, Span]


def _span(p: Poly, bounds: Bounds) -> Span:
    least = most = 0.0
    for monomial, coefficient in p.terms.items():
        ends = [coefficient * math.prod(choice) for choice in product(*(_of_factor(f, bounds) for f in monomial))]
        least, most = least + min(ends), most + max(ends)
    return max(least, -UNKNOWN), min(most, UNKNOWN)


def _of_factor(factor: Factor, bounds: Bounds) -> Span:
    if not isinstance(factor, Opaque) or factor.array:
        return bounds.get(factor, (-UNKNOWN, UNKNOWN))
    first, second = (_span(operand, bounds) for operand in factor.operands)
    if factor.kind in ("min", "max"):
        pick = min if factor.kind == "min" else max
        return pick(first[0], second[0]), pick(first[1], second[1])
    if factor.kind == "floordiv" and second[0] >= 1:
        ends = [a // b for a, b in product(first, second)]
        return min(ends), max(ends)
    magnitude = max(map(abs, first)) + max(map(abs, second))
    return -magnitude, magnitude


def _steps(nodes: Sequence[Node], bounds: Bounds) -> float:
    """A parallel loop counts as one chunk: the chunks share the work, however many there are."""
    total = 0.0
    for node in nodes:
        if node.op is FOR:
            trips, (body,) = max(_span(node.inputs[0], bounds)[1], 0), node.blocks
            bounds[body.params[0]] = 0, max(trips - 1, 0)
            total += trips * (1 + _steps(body.nodes, bounds))
        elif node.op is IF:
            total += max(_steps(arm.nodes, bounds) for arm in node.blocks)
        elif node.op is CHUNK_COUNT:
            bounds[node.outputs[0]] = 1, 1
        elif node.op is named and isinstance(node.inputs[0], Poly):
            bounds[node.outputs[0]] = _span(node.inputs[0], bounds)
        elif node.blocks or (node.has_effect and node.op not in (STORE, CHECK, PREFETCH)):
            total += 1 if isinstance(node.op, LaneAccess) else UNKNOWN  # A while loop or a library call.
        else:
            total += 1
    return min(total, UNKNOWN)


def brief_up_to(program: Program) -> int | None:
    """A call is brief if all its extents and integers are from 0 to this. None if no call is sure to be."""
    integers = [param for param in program.body.params if param.dtype == INT and not param.is_buffer]
    for limit in (1024, 256, 64, 32):
        if _steps(program.body.nodes, dict.fromkeys(integers, (0, limit))) <= MOST_STEPS:
            return limit
    return None
