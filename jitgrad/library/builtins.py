"""Python's built-ins on single values: conversions, types, attributes, copies and `print`."""

import copy
import functools
import operator
import types
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.library.complexes import set_part
from jitgrad.library.maths import number, to_integer
from jitgrad.library.operators import negate, weakened
from jitgrad.library.sparse import Sparse
from jitgrad.library.ufuncs import python_type
from jitgrad.ops import arithmetic
from jitgrad.tracing import sequences, trees
from jitgrad.tracing.arrays import asarray, has_runs, refuse_array_like
from jitgrad.tracing.host import call_host
from jitgrad.tracing.joins import usable
from jitgrad.tracing.sequences import Range
from jitgrad.tracing.state import current
from jitgrad.tracing.statements import NO_EFFECT
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.text import Text, deferred, formatted
from jitgrad.tracing.values import NUMBERS, Array, Scalar, Traced, scalar

_MISSING = object()


FUNCTIONS.update({slice: slice, callable: callable})
FUNCTIONS.update({function: functools.partial(formatted, function) for function in (str, repr, format)})


@implements(bool)
def bool_(value: Any = False) -> Any:
    return weakened(value) if isinstance(value, Scalar) and value.dtype == bool else negate(negate(value))


@implements(float)
def float_(value: Any = 0.0) -> Any:
    return float(value) if isinstance(value, str) else scalar(number(value), weak=True)


@implements(int)
def int_(value: Any = 0) -> Any:
    refuse_array_like(value)
    return to_integer(arithmetic.trunc)(value) if isinstance(value, Traced) else int(value)


@implements(divmod)
def divmod_(a: Any, b: Any) -> tuple[Any, Any]:
    return FUNCTIONS[operator.floordiv](a, b), FUNCTIONS[operator.mod](a, b)


@implements(type)
def type_(value: Any) -> type:
    if isinstance(value, Scalar):
        return python_type(value) if value.weak else value.dtype.type
    return np.ndarray if isinstance(value, Array) else range if isinstance(value, Range) else value.__class__


@implements(isinstance)
def isinstance_(value: Any, kinds: Any) -> bool:
    if isinstance(value, Sparse) and "scipy.sparse" in repr(kinds):
        raise TraceError("the class of a sparse matrix made in compiled code is not known.", "Use issparse.")
    return issubclass(type_(value), kinds)


@implements(getattr)
def getattr_(owner: Any, name: str, default: Any = _MISSING) -> Any:
    if default is not _MISSING and not hasattr_(owner, name):
        return default
    if isinstance(owner, Traced):
        return getattr(owner, name) if name == "dtype" else Traced.__getattr__(owner, name)
    if isinstance(owner, np.generic) and name not in ("dtype", "real", "imag"):
        return getattr_(asarray(owner), name)
    return usable(current.outside.attribute(owner, name))


@implements(hasattr)
def hasattr_(owner: Any, name: str) -> bool:
    found, outside = hasattr(type_(owner) if isinstance(owner, Traced) else owner, name), current.outside
    if id(owner) in outside.sources or isinstance(owner, type | types.ModuleType):
        outside.guard(f"hasattr({outside.source_of(owner)}, {outside.refer(name)}) is {found}")
    return found


@implements(setattr)
def setattr_(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Array) and name in ("real", "imag"):
        return set_part(owner, name, value)
    if isinstance(owner, Traced) or isinstance(getattr(type(owner), name, None), property):
        raise TraceError(f"cannot assign to the attribute `{name}`.", "Bind the new value to a variable instead.")
    current.journal.touch(vars(owner))
    setattr(owner, name, value)


@implements(functools.partial)
def partial(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return functools.partial(current.outside.call, function, *args, **kwargs)


@implements(copy.copy)
def shallow_copy(value: Any) -> Any:
    if isinstance(value, list | dict | tuple):
        return sequences.items_of(value) if has_runs(value) else copy.copy(value)
    if (state := trees.state_of(value)) is not None:
        return trees.own_object(value.__class__, dict(state))
    if value is None or isinstance(value, (Traced, *NUMBERS, str, Text, Range)):
        return deep_copy(value)
    raise TraceError(f"cannot copy a {type_(value).__name__}.", "Copy the arrays in it, or copy it in the caller.")


@implements(copy.deepcopy)
def deep_copy(value: Any) -> Any:
    return trees.map_leaves(lambda leaf: Array.new(leaf.atom) if isinstance(leaf, Array) else leaf, value)


@implements(print)
def print_(*values: Any, **options: Any) -> None:
    call_host("print", deferred(lambda shown, named: print(*shown, **named), values, options))


@implements(np.errstate)
def errstate(**settings: str) -> Any:
    if "raise" in settings.values():
        raise TraceError("compiled code does not raise floating-point errors.", "Test the result with np.isfinite.")
    return NO_EFFECT
