"""Generators. The consumer is traced at each `yield`, so that the two take turns as they do in Python."""

import operator
from collections.abc import Callable
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS

Consumer = Callable[[Any], Any]  # Takes an item, and says whether to go on.


class Stream:
    def __init__(self, run: Callable[[Consumer], Any]) -> None:
        self.run, self.is_spent = run, False

    def each(self, consume: Consumer) -> None:
        if self.is_spent:
            raise TraceError("this generator has been used before.", "Make a list of it, or make it afresh.")
        self.is_spent = True
        self.run(consume)

    def counted(self, consume: Callable[[Any, Any], Any]) -> None:
        """`consume` also gets the number of earlier items."""
        count = current.journal.adopt([0])

        def step(item: Any) -> Any:
            position = count[0]
            current.journal.assign(count, [FUNCTIONS[operator.add](position, 1)])
            return consume(position, item)

        self.each(step)

    def as_list(self) -> list[Any]:
        items = current.journal.adopt([])

        def add(item: Any) -> bool:
            current.journal.touch(items)
            items.append(item)
            return True

        self.each(add)
        return items

    def __iter__(self) -> Any:
        raise TraceError("a generator cannot be used here.", "Loop over it with `for`, or make a list of it.")
