"""Rolled loops for library functions, whose state is kept in arrays."""

from collections.abc import Callable
from typing import Any

from jitgrad.ir.poly import Poly
from jitgrad.tracing import flow
from jitgrad.tracing.arrays import poly_of
from jitgrad.tracing.values import integer

MAX_UNROLLED = 32  # A loop with a constant count up to this is written out, so that its steps fuse.


def for_each(count: Any, step: Callable[[Any], None]) -> None:
    """`for k in range(count): step(k)`"""

    def body(k: Poly) -> bool:
        step(integer(k))
        return True

    flow.loop(poly_of(count), True, body, flow.Live())
