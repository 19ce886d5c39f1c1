"""The specialisations of a transformed function."""

import contextlib
import functools
import numbers
import types
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad.api import debugging
from jitgrad.api.function import Function
from jitgrad.api.lowered import Lowered
from jitgrad.api.memory import Attempt
from jitgrad.api.retraces import Retraces
from jitgrad.api.singular_points import create_repetition_error
from jitgrad.api.staging import History, Jit, Staged, Transform
from jitgrad.errors import locate
from jitgrad.ir.control import SINGULAR_POINT, Failure
from jitgrad.ir.nodes import Program
from jitgrad.runtime import kernels
from jitgrad.runtime.dispatch import Dispatcher, Route
from jitgrad.runtime.progress import progress
from jitgrad.runtime.workspaces import MemoryLimit, large_environments
from jitgrad.tracing.recorded import Diverted
from jitgrad.tracing.trace import location_of

_FIRST_ATTEMPT = Attempt()


class Compiled:
    def __init__(
        self,
        transform: Transform,
        attempt: Attempt = _FIRST_ATTEMPT,
        events: Counter[str] | None = None,
        is_interpreted: bool = False,
    ) -> None:
        self.transform, self.options, self.attempt = transform, transform.options, attempt
        self.later_attempts: dict[Attempt, Compiled] = {}
        self.history: History = {}
        self.events: Counter[str] = Counter() if events is None else events
        self.kernels: dict[Any, Any] = {}
        self.is_interpreted, self.retraces = is_interpreted, Retraces()
        self.dispatcher = Dispatcher(self.specialise, self.detour)
        self.function_reference: Callable[[], Function | None] = lambda: None

    @property
    def dispatch(self) -> Function:
        """The callable. It is referenced weakly, so that dropping it frees the workspaces without a collection."""
        return self.function_reference() or Function(self)

    def free_workspaces(self) -> None:
        for kernel in list(self.kernels.values()):
            kernel.free_workspace()
        for compiled in list(self.later_attempts.values()):
            compiled.free_workspaces()

    def get_attempt(self, attempt: Attempt) -> Compiled:
        if attempt != self.attempt and attempt not in self.later_attempts:
            self.later_attempts.setdefault(attempt, Compiled(self.transform, attempt, self.events))
        return self.later_attempts.get(attempt, self)

    @property
    def fallback(self) -> Compiled:
        """The attempt that needs less memory."""
        return self.get_attempt(replace(self.attempt, number=self.attempt.number + 1))

    @property
    def with_limits(self) -> Compiled:
        return self.get_attempt(replace(self.attempt, takes_limits=True))

    @functools.cached_property
    def interpreted(self) -> Compiled:
        return Compiled(self.transform, Attempt(takes_limits=True), is_interpreted=True)

    def detour(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if debugging.is_looking_for_nans():
            return self.interpreted.dispatcher.search(args, kwargs)
        if not debugging.IS_JIT_DISABLED:  # Another thread is looking for NaNs.
            return self.dispatcher.search(args, kwargs)
        if isinstance(self.transform, Jit):
            return self.transform.function(*args, **kwargs)
        return self.interpreted.dispatcher.search(args, kwargs)

    def stage(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: History) -> tuple[Staged, Attempt]:
        with self.attempt.apply():
            staged = self.transform.stage(args, kwargs, history)
        if not self.attempt.takes_limits and staged.trace.has_effects and staged.has_markers():
            return self.with_limits.stage(args, kwargs, history)  # The call could not be repeated.
        is_passed_on = self.attempt.is_too_risky(staged.trace)
        return self.fallback.stage(args, kwargs, history) if is_passed_on else (staged, self.attempt)

    def compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Staged, Any, Failed]:
        """A new trace, its kernel, and what to do if that fails."""
        staged, attempt = self.stage(args, kwargs, self.history)
        traced, limit = staged.trace, attempt.create_limit(staged.trace)
        self.events["traces"] += 1
        self.retraces.note(self.transform.function, traced, args, kwargs)
        kernel = staged.kernel(functools.partial(self.kernel_for, attempt=attempt, limit=limit))
        return staged, kernel, Failed(self.get_attempt(attempt), traced.failures, limit, attempt.following(traced))

    def specialise(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            staged, kernel, failed = self.compile(args, kwargs)
        except Diverted as diverted:
            return functools.partial(diverted.value._record, self.dispatch)
        traced, outside = staged.trace, staged.trace.outside
        inputs = [known.source for known in outside.inputs]
        results = len(traced.interface.result_kinds)
        route = Route(
            outside.arity, outside.steps, outside.objects, inputs, results, traced.afterwards, traced.returned
        )
        return self.dispatcher.add(route, kernel, failed)

    def kernel_for(self, staged: Staged, attempt: Attempt, limit: MemoryLimit) -> Any:
        traced = staged.trace
        if self.is_interpreted:
            return debugging.interpreter_for(Lowered(staged, attempt).backward_ir, staged.interface)
        description = f"{attempt} {staged.description}"
        if (key := (description, traced.memory_limit, traced.device, traced.library)) not in self.kernels:
            name = traced.program.name
            find: Any = kernels.kernel_for
            if traced.device == "cuda":
                from jitgrad.runtime import gpu_kernels

                find = functools.partial(gpu_kernels.kernel_for, library=traced.library)
            with progress(name, "differentiating") as phase:
                optimized = functools.partial(_optimized, Lowered(staged, attempt), phase)
                self.kernels[key] = find(description, optimized, staged.interface, limit, self.events, name)
        kernel = self.kernels[key]
        return kernel.as_builtin() if traced.device == "cpu" and not staged.interface.binding else kernel

    def lower(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Lowered:
        staged, attempt = self.stage(args, kwargs, {key: set(seen) for key, seen in self.history.items()})
        return Lowered(staged, attempt, not isinstance(self.transform, Jit))


def _optimized(stages: Lowered, phase: Callable[[str], None]) -> Program:
    _ = stages.backward_ir
    phase("optimising")
    program = stages.optimized_ir
    phase("generating machine code")
    return program


@dataclass(frozen=True)
class Failed:
    """What happens when a kernel reports a failure: its error is raised, or the call is repeated by a later attempt."""

    compiled: Compiled
    failures: Sequence[Failure]
    limit: MemoryLimit
    following: Attempt | None

    def __call__(self, report: bytes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.fallback_after(report, args, kwargs).dispatcher.function(*args, **kwargs)

    def fallback_after(self, report: bytes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
        is_repeatable = not kernels.has_acted(report)
        if kernels.get_status(report) == SINGULAR_POINT:
            if not is_repeatable:  # The marker came from a custom rule, which `stage` cannot see.
                raise create_repetition_error(location_of(self.compiled.transform.function))
            return self.compiled.with_limits
        if (shortage := kernels.shortage_in(report)) is None:
            raise kernels.error_from(report, self.failures)
        limit_bytes = self.limit.measure_bytes()
        if is_repeatable and 0 < 2 * shortage.limit < limit_bytes:  # A pool thread applied an old limit.
            return self.compiled
        if self.following and is_repeatable:
            return self.compiled.fallback
        size = f"{shortage.size:,} bytes" if shortage.size >= 0 else "so much"
        error = MemoryError(f"cannot allocate {size} for an array or a tape within a memory_limit of {limit_bytes:,}")
        raise locate(error, self.compiled.lower(args, kwargs).generated.lines.get(shortage.slot))


def decorate(
    function: Any, transform: Callable[[Any], Transform], memory_limit: float | None, device: str | None
) -> Any:
    """Without a function, a decorator, so that options can be given first."""
    if function is None:
        return functools.partial(decorate, transform=transform, memory_limit=memory_limit, device=device)
    if not callable(function):
        raise TypeError(f"expected a function, got a {type(function).__name__}; options are passed by keyword")
    if memory_limit is not None and not (isinstance(memory_limit, numbers.Real) and memory_limit >= 1):
        raise ValueError(f"memory_limit is a number of bytes, and cannot be {memory_limit!r}")
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'device is "cpu" or "cuda", and cannot be {device!r}')
    limit = None if memory_limit is None else int(min(memory_limit, 2**62))
    return Compiled(replace(transform(function), memory_limit=limit, device=device)).dispatch


class _WorkspaceLease:
    """Frees the workspaces of `compiled` when it is dropped."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled

    def __del__(self) -> None:
        self.compiled.free_workspaces()


_leases: weakref.WeakKeyDictionary[Any, dict[Compiled, _WorkspaceLease]] = weakref.WeakKeyDictionary()


def call_compiled(entry: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return `entry(function, *args, **kwargs)`, compiled. A large workspace is freed when `function` is dropped."""
    dispatch = get_compiled_entry(entry, function)
    result = dispatch(function, *args, **kwargs)
    if large_environments:
        with contextlib.suppress(TypeError):  # The idle timeout covers a callable that has no weak references.
            leases = _leases.setdefault(getattr(function, "__self__", function), {})
            if dispatch._jitgrad not in leases:
                leases[dispatch._jitgrad] = _WorkspaceLease(dispatch._jitgrad)
    return result


def get_compiled_entry(entry: Callable[..., Any], function: Any) -> Any:
    """`entry`, which takes a function, compiled. Functions with the same code share the traces."""
    while isinstance(function, types.FunctionType | Function) and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    kind: Any = getattr(function, "__code__", None) or type(function)
    return _compiled_for(entry, kind)


@functools.lru_cache(maxsize=256)
def _compiled_for(entry: Callable[..., Any], kind: Any) -> Any:
    return Compiled(Transform(entry)).dispatch
