"""Trace one call into a program, and describe how later calls reach it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.errors import Location, TraceError, locate
from jitgrad.ir.builder import region
from jitgrad.ir.control import Failure
from jitgrad.ir.dataflow import prune
from jitgrad.ir.interface import Interface, Port
from jitgrad.ir.nodes import Block, Program
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import use
from jitgrad.tracing.calls import call
from jitgrad.tracing.capture import Input, is_library
from jitgrad.tracing.device_arrays import copy_back, may_overlap
from jitgrad.tracing.extents import Extents
from jitgrad.tracing.flow import Raised
from jitgrad.tracing.integer_bounds import IntegerBounds
from jitgrad.tracing.journal import Journal
from jitgrad.tracing.objects import Outside
from jitgrad.tracing.results import NeedsLayouts, Results
from jitgrad.tracing.state import NeedsUnrolling, current, tracing


@dataclass(frozen=True)
class Trace:
    program: Program
    interface: Interface
    failures: Sequence[Failure]
    outside: Outside
    afterwards: Sequence[str]  # Statements that follow the kernel's call.
    returned: str  # The expression for the function's result.
    bodies: Sequence[Block]  # What transformations within it were applied to, innermost first.
    is_differentiated: bool
    memory_limit: int | None
    device: str

    @property
    def library(self) -> str:
        """Whose arrays the results are, if they stay on a GPU."""
        return next((known.library for known in self.outside.inputs if known.library), "")

    @property
    def has_effects(self) -> bool:
        """Whether the caller could tell that a call has run, so that it cannot be repeated."""
        return bool(self.program.write_backs) or any(node.is_ordered for node in self.program.body.nodes)

    @property
    def example(self) -> list[Any]:
        """The program's arguments in the traced call."""
        return self.interface.arguments([known.example for known in self.outside.inputs])


# Runs the function on traced (args, kwargs), adds to the results, and gives the source of its value.
Runner = Callable[[tuple[Any, ...], dict[str, Any], Results], str]


def _code_of(function: Any) -> Any:
    return getattr(inspect.unwrap(function, stop=inspect.isfunction), "__code__", None)


def location_of(function: Any) -> Location | None:
    code = _code_of(function)
    return code and Location(code.co_filename, code.co_firstlineno, code.co_name)


def trace(
    function: Any,
    run: Runner,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: dict[Any, set[Any]],
    writes: bool,
) -> Trace:
    """If `writes`, the program changes its arguments as the function does."""
    attempt = functools.partial(_trace_once, function, run, args, kwargs, history, writes)
    with contextlib.suppress(NeedsLayouts):
        return attempt(tracks_layouts=False)
    return attempt(tracks_layouts=True)


def _trace_once(
    function: Any,
    run: Runner,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: dict[Any, set[Any]],
    writes: bool,
    tracks_layouts: bool,
) -> Trace:
    outside, extents, results = Outside(history, call, writes), Extents(), Results()
    code = _code_of(function)
    names = code.co_varnames[: code.co_argcount] if code else ()
    bounds = IntegerBounds(extents)
    with tracing(outside=outside, extents=extents, bounds=bounds, journal=Journal()), region(isolated=True) as body:
        current.tracks_layouts = tracks_layouts
        try:
            returned = run(*outside.arguments(args, kwargs, names), results)
            changed = [known for known in outside.inputs if _is_written(known)]
            for known in outside.inputs:
                if known in changed:
                    _guard_write(known, outside.inputs, writes)
                elif known.written_beside:
                    _guard_write(known, known.written_beside, False)
            stored = changed if writes else []
            finals = [known.cell.read() for known in stored if known.cell]
        except Raised as raised:
            raise _as_error(raised) from None
        except NeedsUnrolling as error:  # No loop has been able to lift it.
            refusal = locate(TraceError(error.cause, error.remedy), error.location or location_of(function))
            raise refusal.with_traceback(error.__traceback__) from error.__cause__
        except Exception as error:
            raise locate(
                error, location_of(args[0] if args and is_library(function) else function)
            ) from error.__cause__
        failures, bodies, is_differentiated = current.failures, current.bodies, current.is_differentiated
        memory_limit = min(filter(None, (t.memory_limit for t in current.transforms)), default=None)
        device = _device({t.device for t in current.transforms}, outside.inputs)

    inputs = [known.var for known in outside.inputs]
    symbols = [var for var in extents.examples if var not in inputs]
    ports = tuple(Port(known.var, "device" if known.library else known.kind) for known in outside.inputs)
    with region(isolated=True) as clean:
        copy = Rewriter()
        params = [copy.fresh(var) for var in extents.examples]
        copy.values.update({var: copy(equal) for var, equal in extents.equal_to.items()})
        fresh = dict(zip(extents.examples, params, strict=True))
        params = [fresh.get(var) or copy.fresh(var) for var in (*symbols, *inputs)]
        outputs = copy.inline(prune(body.finish((), [*results.atoms, *finals])))
    write_backs = tuple(len(symbols) + inputs.index(known.var) for known in stored)
    name = getattr(function, "__name__", "f")
    return Trace(
        Program(name if name.isidentifier() else "f", prune(clean.finish(params, outputs)), len(symbols), write_backs),
        Interface(tuple(symbols), ports, (*extents.guards, *bounds.create_guards()), tuple(results.kinds)),
        failures,
        outside,
        [_copying_back(known, outside) for known in stored if known.original != known.source],
        returned,
        bodies,
        is_differentiated,
        memory_limit,
        device,
    )


def _copying_back(known: Input, outside: Outside) -> str:
    if known.library:
        return f"{outside.refer(copy_back)}({known.original}, {known.source})"
    return f"{known.original}[...] = {known.source}"


def _device(asked: set[str | None], inputs: Sequence[Input]) -> str:
    on_gpu = next((known for known in inputs if known.library), None)
    if "cpu" in asked and (on_gpu or "cuda" in asked):
        cause = f"`{on_gpu.var.name}` is on a GPU" if on_gpu else 'a function in this call has device="cuda"'
        raise TraceError(f'{cause}, but device="cpu" was asked for.', "Leave out `device`, or do the parts separately.")
    return "cuda" if on_gpu or "cuda" in asked else "cpu"


def _is_written(known: Input) -> bool:
    return known.cell is not None and (known.cell.state["spoiled"] or known.cell.state["value"] != use(known.var))


def _as_error(raised: Raised) -> BaseException:
    values = [current.outside.example(atom) for atom in raised.atoms]
    return locate(raised.make(*values), raised.location)


def _guard_write(known: Input, others: Sequence[Input], writes: bool) -> None:
    outside = current.outside
    if writes:
        if not known.original:
            raise TraceError(f"cannot write to the list `{known.var.name}`.", "Pass an array.")
        if not known.library:
            outside.guard(f"{known.original}.flags.writeable")
    if known.original and known.original != known.source:
        if not _has_distinct_elements(known.given):
            raise TraceError(f"`{known.var.name}` is written to, and its elements overlap.", "Pass a copy.")
        outside.guard(f"{outside.refer(_has_distinct_elements)}({known.original})")
    overlap = may_overlap if known.library else np.shares_memory  # The exact test would run on the GPU.
    for other in others:
        if other is not known and other.original and known.original and bool(other.library) == bool(known.library):
            if overlap(known.given, other.given):
                raise TraceError(
                    f"`{known.var.name}` is written to, and shares memory with `{other.var.name}`.",
                    "Pass a copy for one of them.",
                )
            outside.apart.append((known, other))
            first, second = sorted((known.original, other.original))
            outside.guard(f"not {outside.refer(overlap)}({first}, {second})")


def _has_distinct_elements(array: np.ndarray) -> bool:
    span = array.itemsize
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if extent > 1 and stride < span:
            return array.size == 0
        span += stride * (extent - 1)
    return True
