"""The user's objects within a trace: their identity, attributes and methods, each read again at every call."""

import dataclasses
import functools
import inspect
import keyword
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.tracing.capture import IMMUTABLE, Reader, is_fixed, is_library, package_of
from jitgrad.tracing.foreign import is_foreign_array, jitclass_of, not_numpy
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implementation_of
from jitgrad.tracing.values import Traced

UNSET_SLOT = object()


@dataclass(frozen=True)
class Super:
    kind: type
    instance: Any


def binds_as_method(member: Any) -> bool:
    kind = type(member)
    return kind is types.FunctionType or (callable(member) and kind.__call__ in FUNCTIONS and hasattr(kind, "__get__"))


def _may_follow_from_fields(owner: Any, name: str, value: Any) -> bool:
    """For an attribute of a dataclass, such as one that `__post_init__` has set."""
    if name in owner.__dataclass_fields__ or name not in getattr(owner, "__dict__", ()) or is_fixed(value):
        return False
    parts = value if type(value) is tuple else [value]
    return not all(isinstance(x, int | str) or getattr(x, "dtype", np.dtype(float)).kind in "biu" for x in parts)


class Outside(Reader):
    """All that a trace knows of the world outside it."""

    def are_identical(self, a: Any, b: Any) -> bool:
        if type(a) is not type(b) or not any(id(x) in self.sources or id(x) in self.copies for x in (a, b)):
            return a is b
        first, second = (self.copies[id(x)][0] if id(x) in self.copies else self.reference(x) for x in (a, b))
        same = first.example is second.example
        self.guard(f"({first.source} is {second.source}) is {same}")
        return same

    def pin(self, thing: Any) -> Any:
        """The object itself, for a use that depends on which one it is."""
        self._refuse_foreign_array(thing)
        original = self.originals.get(id(thing), thing)
        if id(thing) in self.sources:
            self.guard(f"{self.source_of(thing)} is {self.refer(original)}")
        return original

    def is_own_object(self, thing: Any) -> bool:
        """Whether it is an instance that the traced code has made."""
        state = getattr(thing, "__dict__", None)
        return not isinstance(thing, Traced) and id(state) in current.journal.births

    def holds_traced_values(self, thing: Any) -> bool:
        if hasattr(type(thing), "is_closed"):
            return False
        plain = thing is None or isinstance(thing, IMMUTABLE) or id(thing) in self.sources or is_library(thing)
        return not plain or package_of(type(thing)) == "jitgrad"

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, types.ModuleType | type):
            value = getattr(owner, name)
            if is_library(owner) or name.startswith("__"):
                return value
            return self.read(value, f"getattr({self.refer(owner)}, {self.refer(name)})", f"{owner.__name__}.{name}")
        if isinstance(owner, Super):
            return self._inherited(owner, name)
        kind = type(owner)
        self._refuse_foreign_array(owner)
        if is_library(kind) and id(owner) not in self.sources:
            return getattr(owner, name)
        if name == "state" and kind.__module__.startswith("numpy.random"):  # It would be read before any draw.
            raise TraceError("cannot read the state of a random generator.", "Read it outside the function.")
        member = inspect.getattr_static(kind, name, None)
        if jitclass := jitclass_of(owner):
            if name in jitclass.jit_methods:
                return types.MethodType(jitclass.jit_methods[name].py_func, owner)
            if name in jitclass.jit_static_methods:
                return jitclass.jit_static_methods[name].py_func
            if name in jitclass.jit_props:
                return self.call(jitclass.jit_props[name]["get"].py_func, owner)
            member = None  # A field, which is read like any object's.
        if callable(member) and implementation_of(member) and hasattr(type(member), "__get__"):
            return types.MethodType(member, owner)
        if isinstance(member, property):
            getter = self.read(member.fget, f"getattr({self.refer(kind)}, {self.refer(name)}).fget", name)
            return self.call(getter, owner)
        if isinstance(member, functools.cached_property) and self._is_computed_here(owner, name):
            value = self.call(
                self.read(member.func, f"getattr({self.refer(kind)}, {self.refer(name)}).func", name), owner
            )
            if self.is_own_object(owner):
                current.journal.assign(vars(owner), vars(owner) | {name: value})
            return value
        if id(owner) in self.sources:
            return self._read_attribute(owner, name)
        if member is None or name in getattr(owner, "__dict__", ()) or inspect.isdatadescriptor(member):
            is_ours = isinstance(owner, tuple) or self.is_own_object(owner)
            return getattr(owner, name) if is_ours else self._read_attribute(owner, name)
        if isinstance(owner, tuple) and name in ("_replace", "_asdict"):
            return getattr(owner, name)
        if member is UNSET_SLOT:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        is_method = binds_as_method(member) or isinstance(member, staticmethod | classmethod)
        if hasattr(type(member), "__get__") and not is_method:
            if is_library(getattr(member, "__objclass__", None)):  # A method written in C.
                return getattr(owner, name)
            raise TraceError(f"the attribute `{name}` is a {type(member).__name__}.", "Make it a method or a property.")
        value = self.attribute(kind, name)
        return types.MethodType(value, owner) if binds_as_method(member) else value

    def _read_attribute(self, owner: Any, name: str) -> Any:
        source, label = self.source_of(owner), f"{self.label_of(owner) or type(owner).__name__}.{name}"
        try:
            value = getattr(owner, name)
        except AttributeError:  # Under a branch, the error becomes part of the kernel.
            self.guard(f"not hasattr({source}, {self.refer(name)})")
            raise
        if id(owner) in self.differentiated_objects and _may_follow_from_fields(owner, name, value):
            raise TraceError(
                f"`{label}` is not a field, so its dependence on the fields that are differentiated is unknown.",
                "Make it a property, compute it in the function, or pass it as another argument.",
            )
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return self.read(value, f"{source}.{name}" if plain else f"getattr({source}, {self.refer(name)})", label)

    def _refuse_foreign_array(self, owner: Any) -> None:
        if id(owner) in self.sources and is_foreign_array(owner):
            raise not_numpy(owner, self.label_of(owner))

    def _is_computed_here(self, owner: Any, name: str) -> bool:
        """For a cached property. That of a dataclass from outside may depend on fields that are differentiated."""
        if id(owner) in self.sources:
            return dataclasses.is_dataclass(owner) and current.order > 0
        return name not in vars(owner)

    def _inherited(self, owner: Super, name: str) -> Any:
        order = type(owner.instance).__mro__
        base = next((kind for kind in order[order.index(owner.kind) + 1 :] if name in vars(kind)), None)
        if base is object and name == "__init__":
            return functools.partial(type(None))
        if base is None or not binds_as_method(vars(base)[name]):
            raise TraceError(f"`super().{name}` is not a method written in Python.", "Reach it without super().")
        method = self.read(vars(base)[name], f"getattr({self.refer(base)}, {self.refer(name)})", name)
        return types.MethodType(method, owner.instance)

    def special_method(self, owner: Any, name: str) -> Callable[..., Any] | None:
        """A method such as `__len__`, if the user's class defines it."""
        kind = type(owner)
        self._refuse_foreign_array(owner)
        if (jitclass := jitclass_of(owner)) and name in jitclass.jit_methods:
            return functools.partial(self.call, self.attribute(owner, name))
        if isinstance(member := getattr(kind, name, None), types.FunctionType) and member in FUNCTIONS:
            return functools.partial(FUNCTIONS[member], owner)
        if id(owner) in self.sources and member is not None and (is_library(kind) or not binds_as_method(member)):
            if name == "__call__":
                return None  # The caller refuses it as outside code.
            raise TraceError(f"cannot compile this use of a {kind.__name__}.", "Pass NumPy arrays or numbers instead.")
        if is_library(kind) or not binds_as_method(member):
            return None
        method = self.read(member, f"getattr({self.refer(kind)}, {self.refer(name)})", name)
        return functools.partial(self.call, method, owner)

    def iterable(self, value: Any) -> Iterable[Any]:
        method = self.special_method(value, "__iter__")
        if method is None and id(value) in self.sources:
            raise TraceError(f"cannot iterate over a {type(value).__name__}.", "Pass a list or an array instead.")
        return method() if method else value

    def fields(self, value: Any) -> dict[str, Any]:
        return {field.name: self.attribute(value, field.name) for field in dataclasses.fields(value)}
