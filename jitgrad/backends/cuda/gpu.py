"""A GPU, by way of CuPy. Everything runs on CuPy's current stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import cupyx
import numpy as np

from jitgrad.backends.cuda.source import BLOCK_SIZE, Source
from jitgrad.ops.libraries import Modules

WAVES = 2  # Blocks for each that the card can hold at once, so that an uneven end matters less.


class Gpu:
    modules = Modules(cupy, "cupyx.scipy", functools.partial(cupyx.errstate, linalg="raise"))
    array_type, block_size = cupy.ndarray, BLOCK_SIZE

    def __init__(self) -> None:
        self.card = cupy.cuda.Device()
        facts = self.card.attributes
        self.architecture = divmod(int(self.card.compute_capability), 10)
        self.most_blocks = WAVES * facts["MultiProcessorCount"] * facts["MaxThreadsPerMultiProcessor"] // BLOCK_SIZE

    def selected(self) -> Any:
        return self.card

    def holds(self, array: Any) -> bool:
        return array.device.id == self.card.id

    def available_memory(self) -> int:
        return self.card.mem_info[0] + cupy.get_default_memory_pool().free_bytes()

    def empty(self, dtype: Any, count: int) -> Any:
        return cupy.empty(count, dtype)

    def upload_to(self, buffer: Any, array: np.ndarray) -> None:
        buffer.set(array)

    def download(self, array: Any) -> np.ndarray:
        return array.get()

    def address(self, array: Any) -> int:
        return array.data.ptr

    def unowned(self, buffer: Any) -> Any:
        memory = cupy.cuda.UnownedMemory(buffer.data.ptr, buffer.nbytes, None, self.card.id)
        return cupy.ndarray(buffer.shape, buffer.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def compile(self, source: Source) -> dict[str, tuple[str, bytes]]:
        from jitgrad.backends.cuda import build  # Imports Numba, which a cache hit can do without.

        listings = build.ptx_by_kernel(source, self.architecture)
        return {name: build.assemble(ptx, self.architecture) for name, ptx in listings.items()}

    def load(self, text: str, compiled: dict[str, tuple[str, bytes]]) -> dict[str, Callable[..., None]]:
        """Each kernel as a function of (blocks,), (threads in a block,) and its arguments."""
        kernels = {}
        for name, (symbol, code) in compiled.items():
            module = cupy.cuda.Module()
            module.load(code)
            kernels[name] = module.get_function(symbol)
        return kernels

    def graph(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        with cupy.cuda.Stream(non_blocking=True) as stream:  # The default stream cannot be captured.
            stream.begin_capture()
            for launch in launches:
                launch()
            return stream.end_capture().launch
