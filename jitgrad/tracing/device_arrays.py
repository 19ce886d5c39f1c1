"""Arrays that are on a GPU already. They go in and come out as views, by way of CuPy's arrays."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ops.libraries import SimulatedArray


def library_of(value: Any) -> str:
    """Whose arrays the results of a call with this argument are. Empty if it is not on a GPU."""
    kind = type(value)
    if getattr(kind, "__cuda_ndarray__", False):
        return "numba"
    if not hasattr(kind, "__cuda_array_interface__"):
        return ""
    if hasattr(kind, "is_cuda"):
        return "torch" if value.is_cuda else ""
    return "cupy" if hasattr(value, "__cuda_array_interface__") else ""  # JAX's class has it on the CPU too.


def view_of(value: Any) -> Any:
    """Work on CuPy's current stream is ordered after what the array's own library has queued."""
    if not hasattr(type(value), "__cuda_array_interface__"):
        return np.asarray(value).view(SimulatedArray)
    if hasattr(value, "is_cuda") and (value.is_conj() or value.is_neg()):  # Its memory has other values than it shows.
        raise TraceError("a tensor is lazily conjugated or negated.", "Pass `.resolve_conj().resolve_neg()` of it.")
    import cupy

    # PyTorch says nothing of its stream in the array interface.
    return cupy.from_dlpack(value.detach()) if hasattr(value, "is_cuda") else cupy.asarray(value)


def _bounds(view: Any) -> tuple[int, int]:
    start = view.ctypes.data if type(view) is SimulatedArray else view.data.ptr
    spans = [stride * (extent - 1) for stride, extent in zip(view.strides, view.shape, strict=True)]
    return start + sum(min(span, 0) for span in spans), start + sum(max(span, 0) for span in spans) + view.itemsize


def may_overlap(first: Any, second: Any) -> bool:
    """CuPy's own test takes two views of another library's array for separate allocations."""
    starts, ends = zip(_bounds(first), _bounds(second), strict=True)
    return bool(first.size and second.size) and max(starts) < min(ends)


def copy_back(view: Any, contents: Any) -> None:
    view[...] = contents
    if type(view) is not SimulatedArray:
        import cupy

        cupy.cuda.get_current_stream().synchronize()  # The caller may be using another.


def handed_back(array: Any, library: str) -> Any:
    if library == "torch":
        import torch

        return torch.from_dlpack(array)
    if library == "numba":
        from numba import cuda

        return cuda.to_device(np.asarray(array)) if type(array) is SimulatedArray else cuda.as_cuda_array(array)
    return array
