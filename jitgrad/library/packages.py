"""Entries of the table for packages that are slow to import. They are made once the user's code has imported one."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from jitgrad.tracing.table import DEFERRED, FUNCTIONS

Registration = Callable[[Any], None]
_waiting: dict[str, list[Registration]] = defaultdict(list)


def _run_waiting(package: str) -> None:
    module = importlib.import_module(package)
    for register in _waiting.pop(package):
        register(module)


def on_import(package: str) -> Callable[[Registration], Registration]:
    """The decorated function is called with the package, before any function of that is looked up."""

    def defer(register: Registration) -> Registration:
        _waiting[package].append(register)
        DEFERRED[package] = partial(_run_waiting, package)
        return register

    return defer


def implements_in[F: Callable[..., Any]](package: str) -> Callable[[F], F]:
    """As `implements`, for the package's function of the same name, if the installed version has it."""

    def defer(implementation: F) -> F:
        @on_import(package)
        def register(module: Any) -> None:
            if hasattr(module, implementation.__name__):
                FUNCTIONS[getattr(module, implementation.__name__)] = implementation

        return implementation

    return defer
