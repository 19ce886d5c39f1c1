"""How a call that involves a gradient tape's values gets onto that tape, instead of being compiled or run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

from jitgrad.tracing.state import current


class Recorded:
    """A value on a tape."""

    __slots__ = ()

    def _record(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Trace the call onto this value's tape, and run it."""
        raise NotImplementedError


class Diverted(Exception):
    """Raised when a trace that is not the tape's own reads such a value."""

    def __init__(self, value: Recorded) -> None:
        super().__init__("a value that a GradientTape watches cannot be used here; pass np.array(value)")
        self.value = value


def find_recorded(tree: Any) -> Recorded | None:
    if isinstance(tree, Recorded):
        return tree
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return next((found for item in items if (found := find_recorded(item)) is not None), None)


def recordable[F: Callable[..., Any]](function: F) -> F:
    """For a public function whose plain version would lose a derivative, or ignore a rule."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        found = None if current.active else find_recorded((args, kwargs))
        return function(*args, **kwargs) if found is None else found._record(entry, *args, **kwargs)

    return cast(F, entry)
