"""Where other packages keep the native routines that kernels call. Needs no Numba."""

import ctypes
import functools
import importlib
import importlib.util
import re
from importlib.machinery import PathFinder

import numpy as np

from jitgrad.errors import JitgradError
from jitgrad.ops.lapack import capsule_address

# Positions in NumPy's table of C functions, and in its `PyArray_ArrFuncs`. Both are fixed for all of NumPy 2.
NUMPY_API = {"PyArray_Scalar": 60, "PyArray_NewFromDescr": 94, "_PyDataType_GetArrFuncs": 365}
SORTS = {"sort": 33, "stablesort": 35, "argsort": 36, "stableargsort": 38}
ROCKET_FFT_ABI = 1


def _word(address: int, position: int) -> int:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_void_p))[position] or 0


def numpy_function(name: str) -> int:
    return _word(capsule_address(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API), NUMPY_API[name])


def numpy_sort(name: str, dtype: str) -> int:
    functions_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(numpy_function("_PyDataType_GetArrFuncs"))
    return _word(functions_of(np.dtype(dtype)), SORTS[name])


def special_function(name: str) -> int:
    """SciPy's variant on doubles. Fused variants are numbered irregularly, so go by the C signature."""
    for key, capsule in importlib.import_module("scipy.special.cython_special").__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse[_\d]+)?{name}", key) and re.search(r'"double \((double, )+int ', repr(capsule)):
            return capsule_address(capsule)
    return 0


@functools.cache
def fourier_transform() -> int:
    """rocket-fft's C interface to DUCC. Only its library is loaded, since the package imports Numba."""
    package = importlib.util.find_spec("rocket_fft")
    folders = list(package.submodule_search_locations or ()) if package else []
    generic, avx2 = (PathFinder.find_spec(name, folders) for name in ("_rocket_fft_numba", "_rocket_fft_numba_avx2"))
    library = ctypes.CDLL(generic.origin) if generic else None
    if library is None or not hasattr(library, "rf_abi_version") or library.rf_abi_version() != ROCKET_FFT_ABI:
        raise JitgradError("Fourier transforms need rocket-fft 0.4: pip install 'rocket-fft>=0.4.1,<0.5'")
    if avx2 and library.rf_cpu_supports_avx2():
        library = ctypes.CDLL(avx2.origin)
    return ctypes.cast(library.rf_execute, ctypes.c_void_p).value or 0


@functools.cache
def random_function(name: str) -> int:
    """From the C interface of numpy.random, or 0 if this build of NumPy does not export it."""
    try:
        library = ctypes.CDLL(importlib.import_module("numpy.random._generator").__file__)
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except OSError, AttributeError:
        return 0


@functools.cache
def vector_function(symbol: str) -> int:
    """From glibc's vector math library, or 0 if it is not to be had."""
    try:
        return ctypes.cast(ctypes.CDLL("libmvec.so.1")[symbol], ctypes.c_void_p).value or 0
    except OSError, AttributeError:
        return 0
