"""The chain of bindings that a call site in Numba's compiled code tries, kept current with the captured state.

A binding pairs a kernel with the values that its trace reads from globals, closures and attributes. Those can change
only while Python code runs, which a pending call of the interpreter records by advancing an epoch. The first call
of a site in a new epoch re-evaluates the guards and publishes a new chain if anything has changed.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.backends.cpu import layout, machine
from jitgrad.fork_safety import block_fork
from jitgrad.ir.interface import Port
from jitgrad.runtime.dispatch import compile_captured_reads
from jitgrad.tracing.capture import Input
from jitgrad.tracing.trace import Trace


@dataclass(eq=False)
class Specialization:
    """One trace of a site. `captured` lists its inputs that are not arguments of the call."""

    kernel: machine.Loaded
    failure_handler: Callable[..., Any]
    captured: Sequence[Input]
    pinned_words: Sequence[int]
    read_captured: Callable[[], Sequence[Any] | None]
    values: Sequence[Any]

    @functools.cached_property
    def copy_flags(self) -> list[bool]:
        return [known.is_copied for known in self.captured]

    @staticmethod
    def create(
        traced: Trace,
        kernel: machine.Loaded,
        failure_handler: Callable[..., Any],
        captured: Sequence[Input],
        pinned_words: Sequence[int],
    ) -> Specialization:
        outside = traced.outside
        read = compile_captured_reads(outside.steps, outside.objects, [known.source for known in captured])
        return Specialization(kernel, failure_handler, captured, pinned_words, read, [None] * len(captured))

    def read_words(self) -> tuple[list[int], Sequence[Any]] | None:
        """Return the words of a binding and the objects that they point to, or None if a guard fails."""
        if (values := self.read_captured()) is None:
            return None
        words, used = [0, id(self.failure_handler), self.kernel.entry, id(self.kernel.environment.words)], []
        for known, is_copied, value, previous in zip(self.captured, self.copy_flags, values, self.values, strict=True):
            if not Port(known.var, known.kind).takes(value):
                return None
            if is_copied and previous is not None and _are_identical(value, previous):
                value = previous  # The published chain stays valid.
            words += _encode_value(known, value)
            used.append(value)
        self.values = used
        return [*words, *self.pinned_words], used


def _are_identical(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def _encode_value(known: Input, value: Any) -> list[int]:
    if known.kind == "array":
        return [value.ctypes.data, 0, *value.shape]
    words = np.zeros(layout.VALUE_SHAPE, np.int64)
    words.view(known.var.dtype)[0] = id(value) if known.kind == "object" else value
    return words.tolist()


class BindingChain:
    """Owns the words of a site. `miss_handler` is called when no binding matches the arguments."""

    def __init__(self, miss_handler: Callable[..., Any]) -> None:
        self.specializations: list[Specialization] = []
        self.published: list[list[int]] = []
        self.references: list[Any] = []  # The last item keeps the published chain alive, and the others older chains.
        self.lock = threading.RLock()
        self.handlers = miss_handler, self.handle_new_epoch
        self.words = np.zeros(layout.SITE_WORDS, np.int64)
        self.words[[layout.HANDLER, layout.EPOCH_HANDLER]] = list(map(id, self.handlers))
        self.words[layout.VALID_EPOCH] = -1

    def add(self, specialization: Specialization) -> None:
        self.specializations.append(specialization)
        # Compiled code can write to the original of a copied array, without starting a new epoch.
        self.words[layout.READS_COPIES] |= any(specialization.copy_flags)
        self.refresh()

    def clear(self) -> None:
        self.specializations = []
        self.refresh()

    def refresh(self) -> None:
        """Publish a binding for each specialization whose guards hold."""
        if [binding[0] for binding in self._read_bindings()] != self.published:
            with block_fork(), self.lock:
                self._publish(self._read_bindings())

    def _read_bindings(self) -> list[tuple[list[int], Sequence[Any], Specialization]]:
        return [(*read, each) for each in self.specializations if (read := each.read_words()) is not None]

    def _publish(self, bindings: Sequence[tuple[list[int], Sequence[Any], Specialization]]) -> None:
        records, head = [np.array(binding[0], np.int64) for binding in bindings], 0
        for record in records:
            record[layout.NEXT_BINDING], head = head, record.ctypes.data
        self.references.append((records, bindings))
        self.words[layout.NEXT_BINDING], self.published = head, [binding[0] for binding in bindings]

    def handle_new_epoch(self, previous_epoch: np.int64, _: np.int64) -> tuple[()]:
        """Refresh this chain, and those that were valid until running this handler ended `previous_epoch`."""
        global _valid_chains
        still_valid = [chain for chain in _valid_chains if chain.words[layout.VALID_EPOCH] == previous_epoch]
        _valid_chains = chains = list(dict.fromkeys([*still_valid, self]))
        epoch = machine.get_call_state()[layout.EPOCH]
        for chain in chains:
            chain.refresh()
            chain.words[layout.VALID_EPOCH] = epoch
        if len(self.references) > 1:
            self._free_old_chains()
        return ()

    def _free_old_chains(self) -> None:
        with block_fork(), self.lock:
            if not self.words[layout.ACTIVE_CALLS]:
                del self.references[:-1]


_valid_chains: list[BindingChain] = []
