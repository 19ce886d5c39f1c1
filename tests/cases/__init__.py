"""The table of supported functions. test_library.py checks it, and docs/supported.md is written from it.

Every module here is part of it, and may define these lists:

CASES: functions that call what is supported. A parameter's name says which input it gets: see inputs.py.
REFUSED: functions that plain Python runs, but that jitgrad must refuse.
CHECKED_ELSEWHERE: supported functions that have effects, so that comparing two calls says nothing.
"""

import contextlib
import dis
import importlib
import inspect
import pkgutil
import types

MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
CASES, REFUSED, CHECKED_ELSEWHERE = (
    [item for module in MODULES for item in getattr(module, name, ())]
    for name in ("CASES", "REFUSED", "CHECKED_ELSEWHERE")
)


def label(case):
    """Its module and line, and for a case that was made for some function, that function's name."""
    made_for = (getattr(x, "__name__", getattr(x, "name", x)) for x in inspect.getclosurevars(case).nonlocals.values())
    place = f"{case.__module__.rpartition('.')[2]}{case.__code__.co_firstlineno}"
    return "-".join([place, *(name for name in made_for if isinstance(name, str))])


def _codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def mentioned():
    """Whatever the cases and their helpers name, by identity or equality, and the attributes that they read."""
    things, attributes, waiting = set(CHECKED_ELSEWHERE), set(), list(CASES)
    while waiting:
        function, thing = waiting.pop(), None
        scope = function.__builtins__ | function.__globals__ | inspect.getclosurevars(function).nonlocals
        for step in (step for code in _codes(function.__code__) for step in dis.get_instructions(code)):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes.add(step.argval)
                thing = getattr(thing, step.argval, None)
            elif step.opname != "EXTENDED_ARG":
                thing = scope.get(step.argval) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None
            with contextlib.suppress(TypeError):  # Not hashable.
                is_helper = isinstance(thing, types.FunctionType) and thing.__module__.startswith(f"{__name__}.")
                waiting += [thing] * (is_helper and thing not in things)
                things.add(thing)
    return things, attributes
