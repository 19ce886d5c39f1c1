"""Limit the workspace that a CPU kernel retains between calls, and free it when it is no longer used.

A workspace of more than `layout.LARGE_WORKSPACE_BYTES` is large. It is freed when its function is dropped, when it
has been idle for `IDLE_SECONDS`, when another kernel needs the memory, and after every `RETAINED_CALL_COUNT` calls
(see `backends/cpu/support.py`), so that it shrinks to the size that current calls need.
"""

import threading
import time
import weakref
from dataclasses import dataclass

import numpy as np

from jitgrad.backends.cpu import layout, machine
from jitgrad.runtime import devices

IDLE_SECONDS = 5.0


@dataclass(frozen=True)
class MemoryLimit:
    """The maximum size of a workspace: `requested_bytes`, or if that is None, the available memory over `divisor`.

    One checkpointed loop may use the limit divided by `budget_divisor` for its states and tape.
    """

    requested_bytes: int | None
    device: str
    divisor: int = 1
    budget_divisor: int = 1

    def measure_bytes(self, allocated_bytes: int = 0) -> int:
        """Return the current limit for a workspace that already occupies `allocated_bytes`."""
        if self.requested_bytes is not None:
            return self.requested_bytes
        return (devices.available_memory(self.device) + allocated_bytes) // self.divisor


class Environment:
    """The state of one loaded kernel that persists between calls: its limit and its idle workspace."""

    def __init__(self, code: machine.ObjectCode, limit: MemoryLimit) -> None:
        self.limit, self.words = limit, np.zeros(layout.ENVIRONMENT_WORDS, np.int64)
        self.words[layout.WORKSPACE_WORDS] = code.workspace_words
        self.words[layout.WORKSPACE_COPIES] = code.workspace_copies
        self.words[layout.MEMORY_LIMIT] = limit.measure_bytes()
        self.words[layout.BUDGET_DIVISOR] = limit.budget_divisor
        self.words[layout.GROWTH_HANDLER] = id(_handle_growth)
        self._return_workspace = machine.get_workspace_returner()
        self._address = self.words.ctypes.data
        _by_address[self._address] = self

    def free_workspace(self) -> None:
        """Free the idle workspace. One that a running call uses is unaffected."""
        if self.words[layout.IDLE_WORKSPACE]:
            large_environments.pop(self._address, None)
            self._return_workspace(self.words, 0)

    def __del__(self) -> None:
        if hasattr(self, "_return_workspace"):
            self._return_workspace(self.words, 0)


_by_address: weakref.WeakValueDictionary[int, Environment] = weakref.WeakValueDictionary()
large_environments: weakref.WeakValueDictionary[int, Environment] = weakref.WeakValueDictionary()
_reaper = threading.Thread()


def _handle_growth(address: np.int64, allocated_bytes: np.int64, required_bytes: np.int64) -> tuple[()]:
    """Update the limit of the environment at `address`. A running kernel calls this before its workspace grows."""
    global _reaper
    environment = _by_address[int(address)]
    limit = environment.limit.measure_bytes(int(allocated_bytes))
    if 4 * int(required_bytes) > limit and environment.limit.requested_bytes is None:
        for other in large_environments.copy().values():
            other.free_workspace()
        limit = environment.limit.measure_bytes(int(allocated_bytes))
    environment.words[layout.MEMORY_LIMIT] = limit
    if required_bytes > layout.LARGE_WORKSPACE_BYTES:
        large_environments[int(address)] = environment
        if not _reaper.is_alive():
            _reaper = threading.Thread(target=_reap_idle_workspaces, name="jitgrad-workspaces", daemon=True)
            _reaper.start()
    return ()


def _reap_idle_workspaces() -> None:
    while large_environments:
        time.sleep(IDLE_SECONDS)
        _free_idle_workspaces()


def _free_idle_workspaces() -> None:
    """Free each large workspace that no call has used since the previous check."""
    for environment in large_environments.copy().values():
        if environment.words[layout.IDLE_WORKSPACE] and not environment.words[layout.IS_RECENTLY_USED]:
            environment.free_workspace()
        environment.words[layout.IS_RECENTLY_USED] = 0
