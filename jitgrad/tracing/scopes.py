"""Where names live: a call's own variables, those of enclosing calls, closure cells, globals, built-ins."""

import builtins
import sys
import types
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.tracing.capture import Reference
from jitgrad.tracing.joins import UNBOUND, Variables, usable
from jitgrad.tracing.state import current


class FunctionScope:
    """What a real Python function can see beyond its own variables."""

    def __init__(self, function: types.FunctionType) -> None:
        self.function = function

    def load(self, name: str) -> Any:
        outside, function = current.outside, self.function
        if (cell := self.captured(name)) is not UNBOUND:
            return outside.read(cell.example, cell.source, name)
        module = outside.refer(function.__globals__)
        if name in function.__globals__:
            return outside.item(function.__globals__, module, sys.intern(name), name)
        outside.guard(f"{outside.refer(sys.intern(name))} not in {module}")
        if not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        return getattr(builtins, name)

    def captured(self, name: str) -> Any:
        """What a nested function would find under this name, unless it is a global one."""
        if name not in (names := self.function.__code__.co_freevars) or not self.function.__closure__:
            return UNBOUND
        cell = f"{current.outside.source_of(self.function)}.__closure__[{names.index(name)}].cell_contents"
        return Reference(cell, self.function.__closure__[names.index(name)].cell_contents)

    def owner(self, name: str) -> Scope:
        raise TraceError(
            f"cannot assign to `{name}`, which belongs to code outside the compiled function.",
            "Return the new value, and assign it in the caller.",
        )


class Scope:
    def __init__(self, parent: Scope | FunctionScope, own_names: frozenset[str]) -> None:
        self.parent, self.own_names = parent, own_names
        self.function: types.FunctionType = parent.function
        self.variables: Variables = current.journal.adopt(Variables())

    def load(self, name: str) -> Any:
        if name not in self.own_names:
            return self.parent.load(name)
        value = self.variables.get(name, UNBOUND)
        if value is UNBOUND:
            raise UnboundLocalError(f"the variable {name!r} has no value yet")
        return usable(value, f"the variable {name!r}")

    def captured(self, name: str) -> Any:
        return self.load(name) if name in self.own_names else self.parent.captured(name)

    def owner(self, name: str) -> Scope:
        return self if name in self.own_names or name.startswith("$") else self.parent.owner(name)

    def store(self, name: str, value: Any) -> None:
        variables = self.owner(name).variables
        current.journal.touch(variables)
        variables[name] = value
