"""Run on the IR interpreter instead of compiling, and find where a NaN comes from."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from jitgrad.errors import JitgradError, Location, locate
from jitgrad.ir.interface import Interface
from jitgrad.ir.interpreter import Machine, interpret
from jitgrad.ir.nodes import Node, Program
from jitgrad.ir.values import is_inexact, real_dtype
from jitgrad.ops.elementwise import Elementwise
from jitgrad.runtime.dispatch import DETOURS

IS_JIT_DISABLED = os.environ.get("JITGRAD_DISABLE_JIT", "0") not in ("", "0")
DETOURS += ["JITGRAD_DISABLE_JIT"] * IS_JIT_DISABLED
TAG_BITS = 22  # All that a float32 has beside the bit which makes a NaN quiet.
_looking: ContextVar[bool] = ContextVar("looking", default=False)
is_looking_for_nans = _looking.get


@contextmanager
def debug_nans() -> Iterator[None]:
    """Within it, a call whose result has a NaN raises `FloatingPointError`, naming the line and the pass that made it.

    Calls run on the IR interpreter, so scalar loops are slow. A NaN that is discarded, as by `np.where`, is no error.
    """
    token = _looking.set(True)
    DETOURS.append(token)
    try:
        yield
    finally:
        DETOURS.remove(token)
        _looking.reset(token)


def _bits(value: Any) -> tuple[np.ndarray, np.ndarray, int]:
    """A view of an array as integers, which of them are NaNs, and how far up in those the tag is."""
    reals = value.reshape(-1).view(real_dtype(value.dtype))
    return reals.view(f"u{reals.itemsize}"), np.isnan(reals), np.finfo(reals.dtype).nmant - 1 - TAG_BITS


def _tags(value: Any) -> set[int]:
    if np.asarray(value).dtype.kind not in "fc":
        return set()
    bits, is_nan, shift = _bits(np.array(value, order="C"))
    return {*np.unique(bits[is_nan] >> shift & 2**TAG_BITS - 1).tolist()}


class _NanTracker(Machine):
    """Each new NaN is tagged in its spare bits with where it was made. Arithmetic and indexing hand those on."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[Any, tuple[int, str, Location | None]] = {}

    def tag_for(self, origin: Any, what: str, location: Location | None) -> int:
        return self.origins.setdefault(origin, (len(self.origins) + 1, what, location))[0]

    def tagged(self, value: Any, tag: int, keeps_tags: bool) -> Any:
        bits, is_nan, shift = _bits(copy := np.array(value, order="C"))
        field = (2**TAG_BITS - 1) << shift
        chosen = is_nan & (bits & field == 0) if keeps_tags else is_nan
        bits[chosen] ^= bits[chosen] & field ^ tag << shift
        return copy[()]

    def evaluate(self, node: Node) -> Sequence[Any]:
        results = super().evaluate(node)
        return results if node.blocks else [self.tracked(node, x) if 0 in _tags(x) else x for x in results]

    def tracked(self, node: Node, result: Any) -> Any:
        """Some of NumPy's functions give a plain NaN for a tagged one."""
        operands = [self(x) for x in node.inputs if is_inexact(x)]
        inherited = set().union(*map(_tags, operands)) - {0}
        if isinstance(node.op, Elementwise) and np.any(np.isnan(result) & (sum(map(np.isnan, operands)) == 0)):
            inherited.clear()
        tag = min(inherited) if inherited else self.tag_for(node, node.op.name, node.location)
        return self.tagged(result, tag, keeps_tags=True)

    def report(self, results: Sequence[Any]) -> None:
        if not (found := set().union(*map(_tags, results))):
            return
        what, location = next(((w, at) for tag, w, at in self.origins.values() if tag in found), ("a constant", None))
        cause = f"the {location.stage} pass makes a NaN, in `{what}`" if location else f"a NaN comes from {what}"
        raise locate(FloatingPointError(cause), location)


def _tracking_nans(program: Program, arguments: Sequence[Any]) -> list[Any]:
    tracker = _NanTracker()
    arguments = [
        tracker.tagged(x, tracker.tag_for(param, f"the input `{param.name}`", None), keeps_tags=False)
        if _tags(x)
        else x
        for param, x in zip(program.body.params, arguments, strict=True)
    ]
    tracker.report(results := interpret(program, arguments, tracker))
    return results


def interpreter_for(program: Program, interface: Interface) -> Callable[..., Any]:
    """What a kernel does, with its way of taking inputs and giving results."""
    if any(port.kind == "device" for port in interface.inputs):
        raise JitgradError("the interpreter cannot take arrays on a GPU; pass NumPy arrays while debugging")

    def kernel(*inputs: Any) -> tuple[Any, ...] | bytes:
        if interface.mismatch(inputs):
            return b""
        run = _tracking_nans if is_looking_for_nans() else interpret
        results = [np.array(result, order="C") for result in run(program, interface.arguments(inputs))]
        for k, contents in zip(program.write_backs, results[len(interface.result_kinds) :], strict=True):
            inputs[k - program.extent_count][...] = contents
        return tuple(x if kind == "array" else x[()] for x, kind in zip(results, interface.result_kinds, strict=False))

    return kernel
