"""Trace a function that has no source, by running it on traced values.

Its globals, closure and arguments are replaced by stand-ins, so that every call and attribute still
goes through the tracer. Loops unroll, and a branch on data is refused.
"""

import dis
import operator
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from jitgrad.errors import Location, TraceError, locate
from jitgrad.ir.builder import located
from jitgrad.tracing import flow, sequences
from jitgrad.tracing.arrays import has_runs
from jitgrad.tracing.scopes import FunctionScope
from jitgrad.tracing.source import signature_of
from jitgrad.tracing.state import NeedsUnrolling, current
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.text import Text
from jitgrad.tracing.values import NUMBERS, Traced, concrete

_UNSEEN_EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "PUSH_EXC_INFO"}
_LAZY = (all, any, enumerate, filter, iter, map, next, reversed, zip)  # These run as they are, one item at a time.
_REMEDY = "Its source is missing or has changed since it was imported; define it in a file or a notebook cell."


class _StandIn:
    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "_target", target)

    def __getattr__(self, name: str) -> Any:
        return _wrap(FUNCTIONS[getattr](self._target, name))

    def __setattr__(self, name: str, value: Any) -> None:
        FUNCTIONS[setattr](self._target, name, _unwrap(value))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _wrap(current.outside.call(self._target, *_unwrap(args), **_unwrap(kwargs)))

    def __bool__(self) -> bool:
        return bool(flow.truth(self._target))

    def __hash__(self) -> int:
        return hash(concrete(self._target))

    def __len__(self) -> int:
        return concrete(sequences.length(self._target))

    def __iter__(self) -> Any:
        return map(_wrap, sequences.items_of(self._target))


def _forwarding(function: Any, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: _wrap(FUNCTIONS[function](*_unwrap(operands[::-1] if reflected else operands)))


for _name in "add sub mul truediv pow matmul or neg eq ne lt le gt ge getitem setitem contains".split():
    setattr(_StandIn, f"__{_name}__", _forwarding(getattr(operator, f"__{_name}__")))
for _name in "add sub mul truediv pow matmul".split():
    setattr(_StandIn, f"__r{_name}__", _forwarding(getattr(operator, _name), reflected=True))


def _stand_in(target: Any) -> _StandIn:
    """One per object, so that `is` works."""
    outside = current.outside
    if id(target) not in outside.stand_ins:
        for other in outside.stand_ins.values():
            outside.are_identical(target, other._target)
        outside.stand_ins[id(target)] = _StandIn(target)
    return outside.stand_ins[id(target)]


def _wrap(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return _map(_wrap, type(value)(sequences.items_of(value)) if has_runs(value) else value)
    plain = value is None or any(value is lazy for lazy in _LAZY) or isinstance(value, (Traced, str, slice, *NUMBERS))
    if plain or (isinstance(value, type) and issubclass(value, BaseException)):
        return value
    return value.make(*["?"] * len(value.atoms)) if isinstance(value, Text) else _stand_in(value)


def _unwrap(value: Any) -> Any:
    if isinstance(value, Iterator):
        value = list(value)
    if isinstance(value, types.FunctionType) and isinstance(value.__globals__, _Globals):
        return _wrapping(value)
    if isinstance(value, list | tuple | dict):
        return _map(_unwrap, value)
    return value._target if isinstance(value, _StandIn) else value


def _wrapping(function: Any) -> Any:
    return lambda *args, **kwargs: _unwrap(function(*_wrap(args), **_wrap(kwargs)))


def _map(change: Callable[[Any], Any], container: Any) -> Any:
    old = list(container.values() if isinstance(container, dict) else container)
    new = list(map(change, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return container
    if isinstance(container, dict):
        return dict(zip(container, new, strict=True))
    return new if isinstance(container, list) else tuple.__new__(type(container), new)


class _Globals(dict[str, Any]):
    def __init__(self, scope: FunctionScope) -> None:
        self.scope = scope

    def __missing__(self, name: str) -> Any:
        return _wrap(self.scope.load(name))


def _effects(code: types.CodeType, outer: tuple[str, ...]) -> bool:
    steps = list(dis.get_instructions(code))
    if any(s.opname in _UNSEEN_EFFECTS or (s.opname == "STORE_DEREF" and s.argval in outer) for s in steps):
        return True
    return any(_effects(s.argval, outer) for s in steps if isinstance(s.argval, types.CodeType))


def run(function: Any, default: Callable[[str], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    code, scope, journal = function.__code__, FunctionScope(function), current.journal
    start = Location(code.co_filename, code.co_firstlineno, code.co_name)
    if _effects(code, code.co_freevars):
        raise locate(
            TraceError(f"`{code.co_name}` imports, catches exceptions or assigns outside itself.", _REMEDY), start
        )
    cells = tuple(types.CellType(_wrap(scope.load(name))) for name in code.co_freevars)
    signature = signature_of(function, follow_wrapped=False)
    given = signature.bind(*args, **kwargs)
    for name, parameter in signature.parameters.items():
        if name not in given.arguments and parameter.default is not parameter.empty:
            given.arguments[name] = default(name)
    older = [(c, c.copy()) for _, c in journal.births.values() if type(c) in (list, dict)]
    try:
        with located(start):
            value = _wrapping(types.FunctionType(code, _Globals(scope), None, None, cells))(*given.args, **given.kwargs)
    except Exception as error:
        if isinstance(error, NeedsUnrolling):
            error.remedy = _REMEDY
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
        raise locate(error, start._replace(line=lines[-1]) if lines else start) from None
    for container, before in (*older, *current.outside.containers):
        if not journal.is_unchanged(container, before):
            raise locate(TraceError(f"`{code.co_name}` changes a list or dict that it did not make.", _REMEDY), start)
    return value
