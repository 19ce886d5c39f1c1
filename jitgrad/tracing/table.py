"""What each supported function and array attribute does to traced values. `library` fills it in."""

import sys
from collections.abc import Callable
from typing import Any

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
ATTRIBUTES: dict[str, Callable[[Any], Any]] = {}
# For packages that are slow to import: run once a function of the package turns up.
DEFERRED: dict[str, Callable[[], None]] = {}


def implements[F: Callable[..., Any]](*functions: Any, method: str = "") -> Callable[[F], F]:
    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        for name in method.split():
            ATTRIBUTES[name] = lambda x: implementation.__get__(x)
        return implementation

    return register


def implementation_of(function: Any) -> Callable[..., Any] | None:
    for package in [name for name in DEFERRED if name in sys.modules]:
        DEFERRED.pop(package)()
    try:
        return FUNCTIONS.get(function)
    except TypeError:  # Not hashable.
        return None
