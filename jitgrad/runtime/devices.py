"""Find the GPU, or say what is missing."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import TYPE_CHECKING, Any

from jitgrad.errors import JitgradError
from jitgrad.extras import advice
from jitgrad.runtime.system_memory import measure_available_bytes

if TYPE_CHECKING:
    from jitgrad.backends.cuda.source import Source

OLDEST_ARCHITECTURE = (7, 5)


def is_simulated() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            package = module.replace("_", "-")
            raise JitgradError(f'device="cuda" needs {package}, which is not installed. {advice("cuda")}')


@functools.cache
def device() -> Any:
    """The card that is CuPy's current one at the first call."""
    if is_simulated():
        from jitgrad.backends.cuda.simulator import Simulator

        return Simulator()
    require("cupy", "numba_cuda")
    from jitgrad.backends.cuda.gpu import Gpu

    try:
        return Gpu()
    except RuntimeError as error:
        raise JitgradError(
            f'device="cuda" found no GPU that it can use: {error}. It needs an NVIDIA card with a driver for CUDA 13. '
            "To try a program without one, set NUMBA_ENABLE_CUDASIM=1."
        ) from error


def available_memory(name: str) -> int:
    if name == "cuda" and not is_simulated():
        return device().available_memory()
    return measure_available_bytes()


def ptx_of(source: Source) -> str:
    """For the card in use or, without one, for the oldest that CUDA supports."""
    if is_simulated():
        raise JitgradError("Numba cannot make PTX while it is simulating a GPU; unset NUMBA_ENABLE_CUDASIM")
    require("numba_cuda")
    from jitgrad.backends.cuda import build

    try:
        architecture = device().architecture
    except JitgradError:
        architecture = OLDEST_ARCHITECTURE
    return "\n".join(build.ptx_by_kernel(source, architecture).values())
