"""Warn, once, when a function is traced again and again, and say what keeps changing."""

import contextlib
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from jitgrad.ir.interface import Guard, Interface
from jitgrad.tracing.trace import Trace, location_of

WARN_AT = 16  # Traces.


class _Guards(NamedTuple):
    """Of a trace, without its example arguments."""

    arity: int
    steps: Sequence[tuple[str, str]]
    objects: dict[str, Any]
    labels: dict[str, str]
    inputs: Sequence[str]
    interface: Interface

    def first_to_fail(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if len(args) != self.arity:
            return "the number of arguments has changed"
        names = {**self.objects, "kwargs": kwargs, **{f"a{k}": arg for k, arg in enumerate(args)}}
        for name, expression in self.steps:
            with contextlib.suppress(Exception):  # The dispatcher, too, takes an error for a failed guard.
                names[name] = eval(expression, names)
                if name or names[name]:
                    continue
            label = next(filter(None, map(self.labels.get, re.findall(r"\w+", expression))), None)
            return f"`{label}` has changed" if label else "the keywords or a function's code have changed"
        found = self.interface.mismatch([eval(source, names) for source in self.inputs])
        if isinstance(found, Guard):
            return f"`{found.format(self.interface.spelt)}` no longer holds"
        return f"the dtype, shape or layout of `{found.var.name}` has changed" if found else "an argument has changed"


class Retraces:
    def __init__(self) -> None:
        self.count = 0
        self.last: _Guards | None = None

    def note(self, function: Any, traced: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.count, last, outside = self.count + 1, self.last, traced.outside
        inputs = [known.source for known in outside.inputs]
        self.last = _Guards(outside.arity, outside.steps, outside.objects, outside.labels, inputs, traced.interface)
        if last and self.count == WARN_AT:
            place = location_of(function)
            warnings.warn_explicit(
                f"jitgrad has traced `{traced.program.name}` {WARN_AT} times, which is slow. This time, "
                f"{last.first_to_fail(args, kwargs)}. Keep that fixed, or pass it as a float or within an array.",
                RuntimeWarning,
                *(place[:2] if place else ("<jitgrad>", 0)),
            )
