"""Merge Python integers where control flow joins, keeping their bounds, or their wide parts if they may overflow."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jitgrad.ir.builder import Region, region
from jitgrad.ir.poly import ZERO, Poly
from jitgrad.ir.values import Atom, variable_of
from jitgrad.tracing.integer_bounds import Bounds, LoopCounters, get_envelope
from jitgrad.tracing.state import current
from jitgrad.tracing.values import scalar
from jitgrad.tracing.wide_integers import WideInteger, WideParts, get_int64, is_wide, split_integer

_PART_SUFFIXES = ("", "_fits", "_as_float", "_is_modular")


class _Slots(Protocol):
    regions: Sequence[Region]
    signature: list[Any]

    def slot(self, name: str, on_edge: Callable[[int], Atom]) -> Callable[[], Atom]: ...


class IntegerJoin:
    """The integers of one join. `counters` is None for a branch."""

    def __init__(self, counters: LoopCounters | None) -> None:
        self.counters = counters
        self.is_after_loop = False
        self.total_bounds: list[tuple[Poly, Poly]] = []  # The start and the growth of each counter.

    def merge(self, join: _Slots, name: str, values: Sequence[Any]) -> Callable[[], Any]:
        """Add slots to `join` for the two `values`, and return a function that builds the merged value."""
        get_bounds = None if any(map(is_wide, values)) else self._plan_bounds(join, values)
        if get_bounds is None:
            parts = [
                join.slot(name + suffix, lambda side, k=k: split_integer(values[side])[k])  # type: ignore[misc]
                for k, suffix in enumerate(_PART_SUFFIXES)
            ]
            return lambda: WideInteger(WideParts(*(get_part() for get_part in parts)))
        get_atom = join.slot(name, lambda side: get_int64(values[side]))

        def build_integer() -> Any:
            if (var := variable_of(get_atom())) and (bounds := get_bounds()):
                current.bounds.defined[var] = bounds
            return scalar(get_atom(), weak=True)

        return build_integer

    def _plan_bounds(self, join: _Slots, values: Sequence[Any]) -> Callable[[], Bounds | None] | None:
        """Return a function for the bounds of the merged value, or None if a loop may make it overflow."""
        edge_bounds = []
        for value, inside in zip(values, join.regions, strict=True):
            with region(resume=inside):
                edge_bounds.append(current.bounds.infer(get_int64(value)))
        first, second = edge_bounds
        if self.counters is None:
            return lambda: first.unite(second)
        total_bound = self.counters.compute_total_bound(first.magnitude, second.magnitude)
        is_nonnegative = first.below == 0 and second.below == 0
        join.signature.append(total_bound and is_nonnegative)
        if total_bound is not None:
            self.total_bounds.append(total_bound)
            return lambda: Bounds(ZERO if is_nonnegative else self._get_magnitude(), self._get_magnitude())
        is_multiplied = second.magnitude.slope(self.counters.magnitude) not in (0, 1)
        return None if is_multiplied else lambda: None

    def _get_magnitude(self) -> Poly:
        assert self.counters
        if not self.is_after_loop:
            return Poly.of(self.counters.magnitude)
        starts, growths = zip(*self.total_bounds, strict=True)
        return get_envelope(starts) + get_envelope(growths)
