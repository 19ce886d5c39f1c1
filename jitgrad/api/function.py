"""What a transformation returns. It stands in for the user's function: as a method, in a pickle, and for Numba."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from jitgrad.tracing.state import current
from jitgrad.tracing.table import implements

if TYPE_CHECKING:
    from jitgrad.api.compiled import Compiled
    from jitgrad.api.lowered import Lowered


class CacheInfo(NamedTuple):
    traces: int
    compiles: int
    disk_hits: int


class Function[**Params = ..., Result = Any]:
    """A transformed function. It compiles on its first call."""

    # With the dispatcher in a slot, a call reaches it without running any other Python.
    __slots__ = ("__call__", "_jitgrad", "__dict__", "__weakref__")
    __call__: Callable[Params, Result]
    __wrapped__: Callable[..., Any]
    __name__: str

    def __init__(self, compiled: Compiled) -> None:
        self._jitgrad, self.__call__ = compiled, compiled.dispatcher.function
        compiled.function_reference = weakref.ref(self)
        self.__name__ = self.__qualname__ = type(compiled.transform.function).__name__
        functools.update_wrapper(self, compiled.transform.function, updated=())

    def __del__(self) -> None:
        if hasattr(self, "_jitgrad") and not sys.is_finalizing():  # Unpickling may fail before the slot is set.
            self._jitgrad.free_workspaces()

    def lower(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Lowered:
        """The stages that a call with these arguments goes through. Nothing is run."""
        return self._jitgrad.lower(args, kwargs)

    def cache_info(self) -> CacheInfo:
        """How often it has been traced, compiled, and found on disk."""
        return CacheInfo(*(self._jitgrad.events[name] for name in CacheInfo._fields))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jitgrad {self._jitgrad.transform.name} of {self.__qualname__}>"

    @property
    def _numba_type_(self) -> Any:
        from jitgrad.api.numba_calls import FunctionType  # Only Numba asks, so it has been imported already.

        return FunctionType(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        from jitgrad.api.pickling import reduced

        return reduced(self)

    def __copy__(self) -> Function[Params, Result]:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        from jitgrad.api.pickling import deep_copy

        return deep_copy(self, memo)


@implements(Function.__call__)
def _inline(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Guarded by what it does, so that making `grad(f)` afresh for each call needs no new trace."""
    outside, transform = current.outside, function._jitgrad.transform
    current.transforms.append(transform)
    if id(function) in outside.sources:
        source = f"{outside.source_of(function)}._jitgrad"
        outside.guard(f"{source}.options == {outside.refer(transform.options)}")
        transform = transform.around(outside.read(transform.function, f"{source}.transform.function", "function"))
    return transform.inline(*args, **kwargs)
