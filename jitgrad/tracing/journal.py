"""Record changes to variables, lists, dicts and arrays, so that an arm or a trial pass can be undone."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.tracing.state import NeedsUnrolling

OUTSIDE = -1  # The birth time of what existed before the trace.


@dataclass
class Edge:
    """One way into a join: what each container that is older than `start` holds at its end."""

    start: int
    before: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    after: dict[int, Any] = field(default_factory=dict)

    def state(self, container: Any) -> Any:
        return self.after.get(id(container), container)

    def touched(self) -> list[Any]:
        return [container for container, _ in self.before.values()]


class Journal:
    """A container is a list or a dict. Scopes, objects and array cells keep their state in dicts."""

    def __init__(self) -> None:
        self.clock = itertools.count()
        self.births: dict[int, tuple[int, Any]] = {}
        self.frozen: dict[int, TraceError] = {}
        self.entangled: set[Any] = set()  # The cells that have rivals.
        self.open: list[Edge] = []

    def adopt(self, value: Any, time: int | None = None) -> Any:
        """Note that the containers in a value are new, unless they are known already."""
        if isinstance(value, list | dict):
            if id(value) in self.births:
                return value
            self.births[id(value)] = (next(self.clock) if time is None else time, value)
        if isinstance(value, list | dict | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self.adopt(item, time)
        return value

    def is_older(self, container: Any, edge: Edge) -> bool:
        return self.births.get(id(container), (OUTSIDE,))[0] < edge.start

    @staticmethod
    def is_unchanged(container: Any, state: Any) -> bool:
        if isinstance(container, list):
            return len(container) == len(state) and all(a is b for a, b in zip(container, state, strict=True))
        return container.keys() == state.keys() and all(container[key] is state[key] for key in state)

    def freeze_outside(self, container: Any) -> None:
        self.births[id(container)] = (OUTSIDE, container)
        self.frozen[id(container)] = TraceError(
            "cannot change a list, dict or object that was made outside the function.",
            "Change a copy, and return what the caller needs.",
        )

    def freeze_joined(self, container: Any) -> None:
        self.frozen[id(container)] = self.frozen.get(id(container)) or NeedsUnrolling(
            "cannot change this list, dict or object, since which one it is depends on the path taken.",
            "Change a copy, or assign to its items instead of rebinding the name.",
        )

    def touch(self, container: Any) -> None:
        """Call before changing a container."""
        if id(container) not in self.births:
            self.freeze_outside(container)
        if refusal := self.frozen.get(id(container)):
            raise type(refusal)(refusal.cause, refusal.remedy)
        if self.open and id(container) not in self.open[-1].before and self.is_older(container, self.open[-1]):
            self.open[-1].before[id(container)] = (container, container.copy())

    def assign(self, container: Any, state: Any) -> None:
        self.touch(container)
        _overwrite(container, state)

    @contextmanager
    def trial(self) -> Iterator[Edge]:
        """Run something, then put back what it changed."""
        edge = Edge(next(self.clock))
        self.open.append(edge)
        try:
            yield edge
        finally:
            self.open.pop()
            for key, (container, state) in edge.before.items():
                edge.after[key] = container.copy()
                _overwrite(container, state)


def _overwrite(container: Any, state: Any) -> None:
    state = state.copy()
    container.clear()
    container.extend(state) if isinstance(container, list) else container.update(state)
