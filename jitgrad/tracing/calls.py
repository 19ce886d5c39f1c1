"""Decide what calling something means: a library entry, code to trace into, a pure call, or a refusal."""

import collections
import dataclasses
import functools
import inspect
import types
import warnings
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.tracing import sequences, sourceless, trees
from jitgrad.tracing.arrays import Rows, constant_array, has_runs
from jitgrad.tracing.capture import is_library, package_of
from jitgrad.tracing.foreign import jitclass_of
from jitgrad.tracing.joins import usable
from jitgrad.tracing.scopes import FunctionScope
from jitgrad.tracing.source import definition_of, signature_of
from jitgrad.tracing.state import NeedsUnrolling, current
from jitgrad.tracing.statements import Closure
from jitgrad.tracing.streams import Stream
from jitgrad.tracing.table import FUNCTIONS, implementation_of
from jitgrad.tracing.text import deferred, formatted
from jitgrad.tracing.values import NUMBERS, Traced, concrete

_CHANGING_METHODS = {
    "append",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "clear",
    "sort",
    "reverse",
    "move_to_end",
    "update",
    "setdefault",
}
# Library functions that may run while tracing: they depend on their arguments alone, and make new arrays.
_PURE_MODULES = ("math.", "cmath.", "numpy.polynomial.", "numpy.linalg.", "numpy.fft.", "scipy.special.")
_PURE_NUMPY = frozenset(
    "tril_indices triu_indices diag_indices indices ix_ tri logspace geomspace hanning hamming blackman bartlett "
    "kaiser finfo iinfo dtype result_type promote_types issubdtype can_cast broadcast_shapes unravel_index "
    "ravel_multi_index argsort sort unique vander setdiff1d ndindex".split()
)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return current.journal.adopt(_call(function, args, kwargs))


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if implementation := implementation_of(function):
        return _call_library(function, implementation, args, kwargs)
    if isinstance(function, Closure | functools.partial):
        return function(*args, **kwargs)
    if isinstance(function, types.MethodType):
        if isinstance(function.__self__, Traced):
            return _call_library(function, function, args, kwargs)
        if isinstance(function.__self__, tuple) and function.__name__ in ("_replace", "_asdict"):
            return function(*args, **kwargs)
        if not is_library(function.__func__) or implementation_of(function.__func__):
            return call(function.__func__, function.__self__, *args, **kwargs)
    if method := implementation_of(type(function).__call__):
        return method(function, *args, **kwargs)
    if package_of(type(function)) == "numba" and hasattr(function, "py_func"):
        return call(current.outside.attribute(function, "py_func"), *args, **kwargs)
    if isinstance(function, types.FunctionType) and (not is_library(function) or hasattr(function, "is_traced")):
        return _trace_into(function, args, kwargs)
    if isinstance(function, type) and issubclass(function, BaseException):
        return deferred(function, *args)
    if isinstance(function, type) and not is_library(function):
        return _construct(function, args, kwargs)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, NUMBERS):
        return function(*concrete(args), **kwargs)
    if isinstance(owner, list | dict | tuple | str):
        return _call_container_method(function, owner, args, kwargs)
    is_users = not is_library(function) or jitclass_of(function)
    if is_users and (method := current.outside.special_method(function, "__call__")):
        return method(*args, **kwargs)
    if not callable(function):
        raise TypeError(f"{type(function).__name__!r} object is not callable")
    if package_of(function) == "jitgrad":
        return function(*args, **kwargs)
    return _call_foreign(function, args, kwargs)


def _name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    prefix = owner.__name__ if isinstance(owner, np.ufunc) else getattr(function, "__module__", None)
    name = getattr(function, "__name__", type(function).__name__)
    return name if prefix in (None, "builtins") else f"{prefix}.{name}"


def _call_library(function: Any, implementation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return implementation(*args, **kwargs)
    except TypeError as error:
        assert error.__traceback__
        if error.__traceback__.tb_next:
            raise
        detail = str(error).rpartition("() ")[2]  # The arguments did not fit the signature.
        remedy = "Leave out the option, or write the operation with simpler calls."
        raise TraceError(f"this form of `{function.__name__}` is not supported: {detail}.", remedy) from None


def default_of(function: Any, name: str) -> Any:
    outside, code = current.outside, function.__code__
    source = outside.source_of(function)
    if name in (function.__kwdefaults__ or ()):
        return outside.item(function.__kwdefaults__, f"{source}.__kwdefaults__", name, name)
    position = code.co_varnames.index(name) - code.co_argcount
    return outside.item(function.__defaults__, f"{source}.__defaults__", position, name)


def _trace_into(function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outside, code = current.outside, function.__code__
    source = outside.source_of(function)
    outside.guard(f"{source}.__code__ is {outside.refer(code)}")
    if id(function) in outside.sources:
        outside.guard(f"{source}.__globals__ is {outside.refer(function.__globals__)}")
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise TraceError(f"`{function.__name__}` uses `async`, which cannot be compiled.", "Use a plain function.")

    default = functools.partial(default_of, function)
    if definition := definition_of(function):
        return Closure(definition, FunctionScope(function), code.co_filename, default)(*args, **kwargs)
    if code.co_flags & inspect.CO_GENERATOR:
        raise TraceError(
            f"the generator `{function.__name__}` has no source.", "Define it in a file, or return a list."
        )
    return sourceless.run(function, default, args, kwargs)


def _construct(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    makers = [base for base in kind.__mro__ if "__new__" in vars(base) or "__init__" in vars(base)]
    if issubclass(kind, tuple) and "_fields" in vars(makers[0]):
        return kind(*args, **kwargs)
    if kind is types.SimpleNamespace and not args:
        return trees.own_object(kind, kwargs)
    if kind in (collections.OrderedDict, collections.defaultdict):
        factory = args[: kind is collections.defaultdict]
        return kind(*factory, FUNCTIONS[dict](*args[len(factory) :], **kwargs))
    if kind.__new__ is not object.__new__ or package_of(type(kind)) == "numba":
        raise TraceError(f"cannot make a `{kind.__name__}` in compiled code.", "Make it outside, and pass it in.")
    instance = trees.own_object(kind, {})
    if hasattr(kind, "__dataclass_fields__") and kind.__init__.__code__.co_filename.startswith("<"):
        given = signature_of(kind).bind(*args, **kwargs).arguments
        for field in dataclasses.fields(kind):
            if field.name in given:
                vars(instance)[field.name] = given[field.name]
            elif field.default_factory is not dataclasses.MISSING:
                vars(instance)[field.name] = call(field.default_factory)
            elif field.default is not dataclasses.MISSING and type(instance) is not kind:
                vars(instance)[field.name] = field.default
        if finish := current.outside.special_method(instance, "__post_init__"):
            finish()
    elif initialise := current.outside.special_method(instance, "__init__"):
        initialise(*args, **kwargs)
    return instance


def _call_container_method(method: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = method.__name__
    if isinstance(owner, str):
        return formatted(lambda values, named: method(*values, **dict(named)), args, list(kwargs.items()))
    if name in _CHANGING_METHODS:
        sequences.prepare_change(owner, appends=name in ("append", "extend"))
    elif isinstance(owner, list | tuple) and has_runs(owner) and name != "copy":
        owner = sequences.items_of(owner)
        method = getattr(owner, name)
    if name == "extend" and not isinstance(args[0], list | tuple):
        args = (args[0].as_list() if isinstance(args[0], Stream) else sequences.items_of(args[0]),)
    if isinstance(owner, dict) and name in ("get", "pop", "setdefault"):
        args = (concrete(args[0]), *args[1:])
    return usable(method(*args, **kwargs))


def _way_round(function: Any) -> str:
    if function is warnings.warn:
        return "Write jitgrad.callback(warnings.warn, None, message), or warn in the caller."
    if function is set or function is frozenset:
        return "Use a list or a tuple, or np.unique and np.isin on arrays."
    if function is next or function is iter or getattr(function, "__module__", None) == "itertools":
        return "Write a `for` or `while` loop, or make a list and index it."
    otherwise = "pass its result in, or use the functions listed in docs/supported.md."
    if current.order > 0:
        return (
            "Make the call in a function of arrays and numbers, and give that a derivative with jitgrad.Primitive. "
            f"If it needs no derivative, wrap it in jitgrad.callback, {otherwise}"
        )
    return f"Wrap it in jitgrad.callback, {otherwise}"


def _call_foreign(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module, name = str(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    is_pure = isinstance(function, np.ufunc) and len(args) == function.nin
    is_pure = is_pure or f"{module}.".startswith(_PURE_MODULES) or (module == "numpy" and name in _PURE_NUMPY)
    is_pure = is_pure and hasattr(function, "__name__") and not isinstance(function, types.MethodType)
    is_pure = is_pure and is_library(function)
    cause = f"cannot compile a call of `{_name_of(function)}`."
    remedy = _way_round(function)
    if not is_pure or "out" in kwargs:
        raise TraceError(cause, remedy)
    try:
        if any(isinstance(item, Rows) for arg in args if isinstance(arg, list | tuple) for item in arg):
            raise NeedsUnrolling(cause)
        plain, named = concrete(args), {key: concrete(value) for key, value in kwargs.items()}
    except NeedsUnrolling:
        raise NeedsUnrolling(cause, remedy) from None
    return _traced(function(*plain, **named))


def _traced(value: Any) -> Any:
    if type(value) in (tuple, list) or hasattr(value, "_fields"):
        items = list(map(_traced, value))
        return items if isinstance(value, list) else tuple.__new__(type(value), items)
    return constant_array(value) if isinstance(value, np.ndarray) else value
