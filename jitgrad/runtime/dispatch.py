"""Generate the Python that stands between a call and its kernel: guards, unpacking and repacking.

Every call goes to one plain function. Its code is replaced by that of the newest specialisation, which
falls through to the older ones, and finally to tracing.
"""

import re
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.fork_safety import block_fork


@dataclass(frozen=True)
class Route:
    """How to call one kernel. All source is ours; the user's objects are referred to by the names in `objects`."""

    arity: int
    steps: Sequence[tuple[str, str]]  # (variable, expression), or ("", a condition that must hold).
    objects: Mapping[str, Any]
    inputs: Sequence[str]
    result_count: int
    afterwards: Sequence[str]
    returned: str


def _format_step(name: str, text: str) -> str:
    return f"{name} = {text}" if name else f"if not ({text}): raise LookupError"


def compile_captured_reads(
    steps: Sequence[tuple[str, str]], objects: Mapping[str, Any], inputs: Sequence[str]
) -> Callable[[], Sequence[Any] | None]:
    """Return a function that runs the `steps` that use no argument, and returns `inputs` or None if a guard fails."""
    from_arguments, lines = {"kwargs"}, []
    for name, text in steps:
        if any(word in from_arguments or word[0] == "a" for word in re.findall(r"(?<![\w.])([at]\d+|kwargs)\b", text)):
            from_arguments.add(name)
        else:
            lines.append(_format_step(name, text))
    body = "".join(f"        {line}\n" for line in (*lines, f"return [{', '.join(inputs)}]"))
    namespace = dict(objects)
    source = f"def read():\n    try:\n{body}    except Exception:\n        return None"
    exec(compile(source, "<jitgrad guards>", "exec"), namespace)
    return namespace["read"]


def _source(route: Route, is_first: bool) -> str:
    guards = [_format_step(*step) for step in route.steps]
    lines = [
        "if DETOURS: return detour(args, kwargs)" if is_first else "",
        "try:",
        *(f"    {line}" for line in (f"[{', '.join(f'a{k}' for k in range(route.arity))}] = args", *guards)),
        "except Exception:",
        "    pass",
        "else:",
        f"    results = kernel({', '.join(route.inputs)})",
        "    if type(results) is tuple:",
        f"        [{', '.join(f'r{k}' for k in range(route.result_count))}] = results",
        *(f"        {line}" for line in (*route.afterwards, f"return {route.returned}")),
        "    if results:",
        *(f"        {line}" for line in (*route.afterwards, "return on_failure(results, args, kwargs)")),
        "return search(args, kwargs)" if is_first else "return MISS",
    ]
    return "\n    ".join(["def dispatch(*args, **kwargs):", *lines])


MISS = object()
DETOURS: list[object] = []  # While it is not empty, every call goes by way of its dispatcher's `detour`.
Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Dispatcher:
    def __init__(self, specialise: Handler, detour: Handler) -> None:
        self.specialise = specialise
        self.lock = threading.RLock()
        self.routes: list[Callable[..., Any]] = []
        self.namespace: dict[str, Any] = {"MISS": MISS, "DETOURS": DETOURS, "search": self.search, "detour": detour}
        self.function: Any = eval(
            "lambda *args, **kwargs: (detour if DETOURS else search)(args, kwargs)", self.namespace
        )

    def add(self, route: Route, kernel: Callable[..., Any], on_failure: Callable[..., Any]) -> Any:
        # The routes share one namespace, so that that function can take on the code of any of them.
        names = {name: f"{name}_{len(self.routes)}" for name in (*route.objects, "kernel", "on_failure")}
        values = {**route.objects, "kernel": kernel, "on_failure": on_failure}
        self.namespace.update({names[name]: value for name, value in values.items()})

        def compiled(is_first: bool) -> types.CodeType:
            source = re.sub(
                r"(?<![\w.])(c\d+|kernel|on_failure)\b", lambda found: names[found[0]], _source(route, is_first)
            )
            return compile(source, "<jitgrad dispatcher>", "exec").co_consts[0]

        self.routes.append(types.FunctionType(compiled(False), self.namespace))
        self.function.__code__ = compiled(True)
        return self.routes[-1]

    def search(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tried = 0
        while True:
            routes, tried = self.routes[tried:], len(self.routes)
            for route in reversed(routes):
                if (result := route(*args, **kwargs)) is not MISS:
                    return result
            with block_fork(), self.lock:
                if tried == len(self.routes):  # Or else another thread may just have made what we need.
                    route = self.specialise(args, kwargs)
                    break
        if (result := route(*args, **kwargs)) is MISS:
            raise create_unstable_read_error()
        return result


def create_unstable_read_error() -> TraceError:
    return TraceError(
        "something that the function reads is different each time it is read.", "Pass it as an argument instead."
    )
