"""Pickle a transformed function: by name if another process can import it, and otherwise by value."""

import copy
import functools
import io
import pickle
import sys
import types
from typing import Any

import cloudpickle

from jitgrad.api.compiled import Compiled
from jitgrad.api.function import Function
from jitgrad.tracing.source import carry_definition

_FROM_THE_WRAPPED = ("__wrapped__", "__annotate__", "__type_params__")


def _can_be_imported(function: Function) -> bool:
    module = function.__module__
    if module in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return False
    path = function.__qualname__.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(module)) is function


def _holds_state(function: Function) -> bool:
    """Whether it is made from a method, a partial or another object, whose state others may share."""
    inner = function._jitgrad.transform.function
    return _holds_state(inner) if isinstance(inner, Function) else not isinstance(inner, types.FunctionType)


def _in_two_steps(function: Function) -> tuple[Any, ...]:
    """Its parts may refer back to it."""
    return _blank, (), (function._jitgrad.transform, _own_attributes(function)), None, None, _fill


def _own_attributes(function: Function) -> dict[str, Any]:
    return {name: value for name, value in vars(function).items() if name not in _FROM_THE_WRAPPED}


def _blank() -> Function:
    return Function.__new__(Function)


def _fill(function: Function, state: tuple[Any, dict[str, Any]]) -> None:
    transform, attributes = state
    Function.__init__(function, Compiled(transform))
    vars(function).update(attributes)


class _Pickler(cloudpickle.Pickler):
    """A function that goes by value takes its definition along, since the receiver may have no file with it."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Function) and not _can_be_imported(thing):
            return _in_two_steps(thing)
        if isinstance(thing, types.FunctionType) and super().reducer_override(thing) is not NotImplemented:
            carry_definition(thing)
        return super().reducer_override(thing)


def reduced(function: Function) -> str | tuple[Any, ...]:
    if _can_be_imported(function):
        return function.__qualname__
    _Pickler(file := io.BytesIO()).dump(function)
    # Only the caller's pickler can keep an object shared. Ours has still given its methods their definitions.
    return _in_two_steps(function) if _holds_state(function) else (pickle.loads, (file.getvalue(),))


def deep_copy(function: Function, memo: dict[int, Any]) -> Function:
    """As in Python, a function is its own copy, and a method is bound to the copy of its object."""
    if not _holds_state(function):
        return function
    twin = memo[id(function)] = _blank()
    _fill(twin, (copy.deepcopy(function._jitgrad.transform, memo), _own_attributes(function)))
    return twin
