"""Numba's simulator in place of a GPU. A few Python threads run each kernel; bad indices and races are errors."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.simulator import api

from jitgrad.backends.cuda.scalars import run_in_python
from jitgrad.backends.cuda.source import Source
from jitgrad.ops.buffers import garbage
from jitgrad.ops.libraries import HOST_MODULES, SimulatedArray

_ATOMICS = threading.Lock()


@dataclass(frozen=True)
class _Pointer:
    data: np.ndarray
    visits: dict[Any, dict[threading.Thread, str]]  # In this launch: for each element, how each thread has used it.
    start: int = 0

    def visit(self, offset: int, use: str) -> int:
        assert offset >= 0, "a kernel goes before the start of a buffer"
        uses = self.visits.setdefault((self.data.ctypes.data, self.start + offset), {})
        thread = threading.current_thread()
        uses[thread] = use if uses.get(thread, use) == use else "write"
        assert len(uses) == 1 or {*uses.values()} in ({"read"}, {"atomic"}), "threads race for an element"
        return self.start + offset

    def __getitem__(self, offset: int) -> Any:
        return self.data[self.visit(offset, "read")]

    def __setitem__(self, offset: int, value: Any) -> None:
        self.data[self.visit(offset, "write")] = value


def _atomic(combine: np.ufunc, buffer: _Pointer, offset: int, value: Any) -> None:
    with _ATOMICS:
        combine.at(buffer.data, buffer.visit(offset, "atomic"), value)


def _fail(status: _Pointer, code: int, values: Sequence[Any]) -> None:
    with _ATOMICS:
        if status.data[0] == 0:
            status.data[0] = code
            for k, value in enumerate(values, start=1):
                status.data[k : k + 1].view(value.dtype)[0] = value


class _Cuda:
    """`cuda` as kernels see it. Numba's own `shared.array` can give two threads of a block an array each."""

    def __init__(self) -> None:
        self.of_blocks: dict[Any, np.ndarray] = {}  # In this launch. A kernel has at most one of each dtype.
        self.local = SimpleNamespace(array=self._local_array)
        self.shared = SimpleNamespace(array=self._shared_array)

    def _local_array(self, count: int, dtype: Any) -> np.ndarray:
        return garbage((count,), np.dtype(dtype))

    def _shared_array(self, count: int, dtype: Any) -> np.ndarray:
        with _ATOMICS:
            return self.of_blocks.setdefault((cuda.blockIdx.x, dtype), self._local_array(count, dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(cuda, name)


_CUDA = _Cuda()
_INTRINSICS = {
    "cuda": _CUDA,
    "fail": _fail,
    "shifted": lambda buffer, offset: replace(buffer, start=offset),
    **{f"atomic_{combine.__name__}": partial(_atomic, combine) for combine in (np.add, np.maximum, np.minimum)},
}


@api.jit
def _run_thread(kernel: Callable[..., None], arguments: Sequence[Any]) -> None:
    """While it runs, the simulator replaces this module's `cuda`."""
    with np.errstate(all="ignore"):
        kernel(*arguments)


def _launch(kernel: Callable[..., None], blocks: Any, block: Any, arguments: Sequence[Any]) -> None:
    visits: dict[Any, Any] = {}
    pointers = [_Pointer(np.asarray(x), visits) if isinstance(x, np.ndarray) else x for x in arguments]
    _CUDA.of_blocks.clear()
    _run_thread[blocks, block](kernel, pointers)


class Simulator:
    modules, array_type, architecture = HOST_MODULES, SimulatedArray, (0, 0)
    block_size = most_blocks = 2
    _lock = threading.RLock()  # It runs one kernel at a time.

    def selected(self) -> AbstractContextManager[Any]:
        return self._lock

    def holds(self, array: Any) -> bool:
        return True

    def empty(self, dtype: Any, count: int) -> Any:
        return garbage((count,), np.dtype(dtype)).view(SimulatedArray)

    def upload_to(self, buffer: Any, array: np.ndarray) -> None:
        np.copyto(buffer, array, casting="no")

    def download(self, array: Any) -> np.ndarray:
        return np.array(array)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def unowned(self, buffer: Any) -> Any:
        memory = (ctypes.c_char * buffer.nbytes).from_address(buffer.ctypes.data)
        return np.frombuffer(memory, buffer.dtype).view(SimulatedArray)

    def synchronize(self) -> None:
        """Each launch has ended before the next statement."""

    def compile(self, source: Source) -> dict[str, tuple[str, bytes]]:
        return {name: (name, b"") for name in source.kernels}

    def load(self, text: str, compiled: dict[str, tuple[str, bytes]]) -> dict[str, Callable[..., None]]:
        namespace = run_in_python(text, _INTRINSICS)
        return {name: partial(_launch, namespace[name]) for name in compiled}

    def graph(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        def replay() -> None:
            for launch in launches:
                launch()

        return replay
