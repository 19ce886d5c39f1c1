"""What a call may allocate, and what to try next when that is not enough."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitgrad.api.singular_points import taking_limits
from jitgrad.autodiff.segments import segmented
from jitgrad.ir.control import WHILE, is_loop
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.runtime.workspaces import MemoryLimit
from jitgrad.tracing.trace import Trace


class _Step(NamedTuple):
    levels: int  # Of nested loops that are reversed in segments.
    parts: int  # One of this many parts of the limit goes to each such loop.


_STEPS = (_Step(0, 1), _Step(1, 2), _Step(2, 8), _Step(8, 64))


@dataclass(frozen=True)
class Attempt:
    """The first attempt keeps whole tapes. Each later `number` needs less memory and more time.

    One that `takes_limits` is right at singular points, where the others only report that they have met one.
    """

    number: int = 0
    takes_limits: bool = False

    @contextmanager
    def apply(self) -> Iterator[None]:
        with segmented(self.levels), taking_limits(self.takes_limits):
            yield

    @property
    def levels(self) -> int:
        return _STEPS[self.number].levels

    def following(self, traced: Trace) -> Attempt | None:
        has_tapes = traced.is_differentiated and _has(traced.program.body, is_loop)
        return replace(self, number=self.number + 1) if has_tapes and self.number + 1 < len(_STEPS) else None

    def is_too_risky(self, traced: Trace) -> bool:
        """A `while` loop finds that its tape is too long only once effects have happened, which cannot be repeated."""
        is_first = self.number == 0 and self.following(traced) is not None
        return is_first and traced.has_effects and _has(traced.program.body, lambda node: node.op is WHILE)

    def create_limit(self, traced: Trace) -> MemoryLimit:
        """By default, an attempt that a later one can replace may use only half of the available memory."""
        divisor = 2 if self.following(traced) else 1
        return MemoryLimit(traced.memory_limit, traced.device, divisor, _STEPS[self.number].parts)


def _has(block: Block, test: Callable[[Node], bool]) -> bool:
    return any(map(test, walk(block.nodes)))
