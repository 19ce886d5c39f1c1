"""Make SciPy look like an ILP64 build, whose Cython BLAS and LAPACK take 64-bit integers. Install before jitgrad.

Each routine is replaced by a wrapper that narrows its integers, calls the real routine, and widens what that wrote.
"""

import ctypes
import functools

import numpy as np
import scipy
from scipy.linalg import cython_blas, cython_lapack

# By routine: the length of each integer array that it writes, given the values of the arguments, by argument index.
OUTPUT_LENGTHS = {
    "gemm": lambda values: {},
    "trsm": lambda values: {},
    "trmm": lambda values: {},
    "trsv": lambda values: {},
    "potrf": lambda values: {4: 1},
    "getrf": lambda values: {4: values[1], 5: 1},
    "gbtrf": lambda values: {6: values[1], 7: 1},
    "gbtrs": lambda values: {10: 1},
    "geqrf": lambda values: {7: 1},
    "orgqr": lambda values: {8: 1},
    "gesdd": lambda values: {12: 8 * min(values[1], values[2]), 13: 1},
    "syevd": lambda values: {8: values[9], 10: 1},
    "heevd": lambda values: {10: values[11], 12: 1},
    "syevr": lambda values: {11: 1, 15: 2 * values[3], 18: values[19], 20: 1},
    "heevr": lambda values: {11: 1, 15: 2 * values[3], 20: values[21], 22: 1},
}
GBTRS_PIVOTS = 7  # The index of the only integer array that a routine reads.

called_routines = set()
_callbacks = []


def _get_c_function(name, result_type, *parameter_types):
    return ctypes.PYFUNCTYPE(result_type, *parameter_types)((name, ctypes.pythonapi))


def _view_integers(address, length):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_int64)), (int(length),))


def _forward_call(routine, function, integer_indices, *addresses):
    called_routines.add(routine)
    values = {index: _view_integers(addresses[index], 1)[0] for index in integer_indices}
    output_lengths = OUTPUT_LENGTHS[routine](values)
    lengths = dict.fromkeys(integer_indices, 1) | output_lengths
    if routine == "gbtrs":
        lengths[GBTRS_PIVOTS] = values[1]
    wide = {index: _view_integers(addresses[index], length) for index, length in lengths.items()}
    narrow = {index: array.astype(np.int32) for index, array in wide.items()}
    for index in wide.keys() - output_lengths.keys():
        assert np.array_equal(wide[index], narrow[index]), f"argument {index} of {routine} is not a 64-bit integer"
    function(*(narrow[index].ctypes.data if index in narrow else address for index, address in enumerate(addresses)))
    for index in output_lengths:
        wide[index][:] = narrow[index]


def _wrap_capsule(routine, capsule):
    name = _get_c_function("PyCapsule_GetName", ctypes.c_void_p, ctypes.py_object)(capsule)
    address = _get_c_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(capsule, name)
    parameters = ctypes.string_at(name).decode().partition("(")[2].rstrip(")").split(", ")
    integer_indices = [index for index, parameter in enumerate(parameters) if parameter.endswith("int *")]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(parameters))
    _callbacks.append(signature(functools.partial(_forward_call, routine, signature(address), integer_indices)))
    return _get_c_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)(_callbacks[-1], name, None)


def install_mock():
    scipy.__config__.CONFIG["Build Dependencies"]["blas"]["cython blas ilp64"] = True
    for capsules in (cython_blas.__pyx_capi__, cython_lapack.__pyx_capi__):
        for name, capsule in capsules.items():
            if name[1:] in OUTPUT_LENGTHS:
                capsules[name] = _wrap_capsule(name[1:], capsule)
