"""For jitgrad's own functions, which work on plain NumPy arrays and on traced values alike."""

from collections.abc import Callable
from typing import Any

from jitgrad.library.ufuncs import detach
from jitgrad.tracing.arrays import atom_of
from jitgrad.tracing.state import current, require
from jitgrad.tracing.table import implementation_of, implements


def call(function: Callable[..., Any], *args: Any) -> Any:
    return ((current.active and implementation_of(function)) or function)(*args)


def detach_if_traced(x: Any) -> Any:
    return detach(x) if current.active else x


def require_true(condition: Any, message: str) -> None:
    if current.active:
        require(atom_of(condition), ValueError, message)
    elif not condition:
        raise ValueError(message)


def identity(x: Any, /, *others: Any) -> Any:
    """One value itself, or several as a tuple. Nothing is copied, and an output that is not used costs nothing."""
    return (x, *others) if others else x


implements(identity)(identity)
