"""Objects of other libraries that look like something traceable: arrays that are not NumPy's, and jitclasses."""

import sys
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.tracing.device_arrays import library_of


def is_array_like(value: Any) -> bool:
    return hasattr(type(value), "__array__") and not isinstance(value, np.ndarray | np.generic)


def is_foreign_array(value: Any) -> bool:
    """Whether it is an installed package's array. Unlike the user's own classes, those cannot be traced into."""
    if library_of(value):
        return True
    if not is_array_like(value):
        return False
    module = next((kind.__module__ for kind in type(value).__mro__ if "__array__" in vars(kind)), "")
    file = str(getattr(sys.modules.get(module), "__file__", ""))
    return not module.startswith(("numpy.", "jitgrad.")) and module != "numpy" and "-packages" in file


def describe(array: Any) -> str:
    kind = type(array)
    return "an array on a GPU" if library_of(array) else f"a {kind.__module__.partition('.')[0]} {kind.__name__}"


def conversion(array: Any) -> str:
    """How the user gets a NumPy array from it."""
    if hasattr(type(array), "detach"):
        return "`.detach().cpu().numpy()`"
    return {"numba": "`.copy_to_host()`", "cupy": "`.get()`"}.get(library_of(array), "np.asarray")


def not_numpy(array: Any, label: str) -> TraceError:
    return TraceError(
        f"{f'`{label}`' if label else 'this'} is {describe(array)}, not a NumPy array.",
        f"Convert it with {conversion(array)} beforehand, outside the compiled function.",
    )


def jitclass_of(instance: Any) -> Any:
    """Numba's description of its class, if that is a jitclass. The class itself has only compiled wrappers."""
    described = getattr(type(instance), "_numba_type_", None)
    return described if hasattr(described, "jit_methods") else None
