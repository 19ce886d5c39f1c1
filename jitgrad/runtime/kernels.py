"""Find the machine code for a program: in this process, on disk, or by compiling it."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.backends.cpu import layout, machine
from jitgrad.errors import JitgradError
from jitgrad.ir.control import Failure
from jitgrad.ir.interface import Interface
from jitgrad.ir.nodes import Program
from jitgrad.runtime import cache
from jitgrad.runtime.workspaces import Environment, MemoryLimit


def builder() -> Any:
    from jitgrad.backends.cpu import build  # Imports Numba, which a cache hit can do without.

    return build


def _cached(
    name: str, description: str, compile_it: Callable[[], machine.ObjectCode]
) -> tuple[machine.ObjectCode, bool]:
    def packed() -> bytes:
        code = compile_it()
        return json.dumps(code[1:]).encode() + b"\n" + code.data

    entry, hit = cache.read_or_make(description, packed, name)
    header, _, data = entry.partition(b"\n")
    return machine.ObjectCode(data, *json.loads(header)), hit


def load_support(*extra_parts: str) -> None:
    for part in ("support", *extra_parts):
        if part not in machine.LOADED_SUPPORT:
            machine.load_support(part, _cached(f"({part})", part, functools.partial(_compile_support, part))[0])


def _compile_support(part: str) -> machine.ObjectCode:
    return builder().compile_support(part)


def kernel_for(
    description: str,
    lowered: Callable[[], Program],
    interface: Interface,
    limit: MemoryLimit,
    events: Counter[str],
    name: str,
) -> machine.Loaded:
    """`description` determines the kernel. `lowered` is called only if it has to be compiled."""
    code, hit = _cached(name, description, lambda: builder().compile_kernel(builder().generate(lowered(), interface)))
    events["disk_hits" if hit else "compiles"] += 1
    load_support(*["blas"] * ("jitgrad_multiply_matrices" in code.imports))
    with machine.LLVM_LOCK:
        return machine.Loaded(code, Environment(code, limit))


class Shortage(NamedTuple):
    """An allocation that failed. Its size is negative if it is too large to count."""

    size: int
    slot: int
    limit: int


def get_status(report: bytes) -> int:
    return int(np.frombuffer(report, np.int64)[layout.STATUS])


def has_acted(report: bytes) -> bool:
    """Return whether the failed call has had effects, so that it cannot be repeated."""
    return bool(np.frombuffer(report, np.int64)[layout.ACTED])


def shortage_in(report: bytes) -> Shortage | None:
    words = np.frombuffer(report, np.int64).tolist()
    size, slot = words[layout.FAILURE_VALUES :][:2]
    shortage = Shortage(size, slot, words[layout.APPLIED_LIMIT])
    return shortage if words[layout.STATUS] == layout.OUT_OF_MEMORY else None


def error_from(report: bytes, failures: Sequence[Failure]) -> BaseException:
    """The exception for the header of a failed workspace."""
    status, *words = np.frombuffer(report, np.int64)
    if status == layout.TOO_LARGE_FOR_BLAS:
        return JitgradError("a matrix product has an extent of 2**31 or more, which BLAS cannot take; split it up")
    failure = failures[int(status) - 1]
    values = (np.frombuffer(word, dtype)[0].item() for word, dtype in zip(words, failure.dtypes, strict=False))
    return failure.error(*values)
