"""Compile generated source to an object file: Numba types and lowers it, and LLVM optimises it as one module."""

import contextlib
import inspect
import math
import re
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba

from jitgrad.backends.cpu import (
    blas,
    intrinsics,
    lanes,
    layout,
    native,
    register_tiles,
    routines,
    scalar_functions,
    source,
    support,
)
from jitgrad.backends.cpu.machine import LLVM_LOCK, ObjectCode, target_machine
from jitgrad.backends.cpu.numba_bridge import Buffer, external, global_compiler_lock, lower_function, run_default_passes
from jitgrad.fork_safety import block_fork
from jitgrad.ir.interface import Interface
from jitgrad.ir.nodes import Program
from jitgrad.ir.values import Var

_C_FUNCTIONS = {
    "malloc": 1, "calloc": 2, "free": 1, "memcpy": 3, "madvise": 3, "sched_yield": 0, "Py_IncRef": 1, "Py_DecRef": 1,
    "PyErr_NoMemory": 0, "PyTuple_New": 1, "PyTuple_SetItem": 3, "PyBytes_FromStringAndSize": 2,
    "PyLong_AsLongLong": 1, "PyLong_AsLongLongAndOverflow": 2, "PyEval_SaveThread": 0, "PyEval_RestoreThread": 1,
    "PyThread_allocate_lock": 0, "PyThread_acquire_lock": 2, "PyThread_release_lock": 1,
    "PyThread_start_new_thread": 2, "PyArray_NewFromDescr": 8, "PyArray_Scalar": 3,
    "PyGILState_Ensure": 0, "PyGILState_Release": 1, "PyObject_CallObject": 2, "PyTuple_GetItem": 2,
    "PyList_GetItem": 2, "PyCapsule_GetName": 1, "PyCapsule_GetPointer": 2,
    "PyErr_CheckSignals": 0, "PyThread_get_thread_ident": 0, "PyTime_MonotonicRaw": 1,
    "PyErr_GetRaisedException": 0, "PyErr_SetRaisedException": 1, "PyErr_Occurred": 0,
    "PyGILState_GetThisThreadState": 0, "PyInterpreterState_Get": 0, "_PyEval_AddPendingCall": 4,
}  # fmt: skip
_PARTS = {"support": support, "blas": blas, "native": native}
_SUPPORT = dict(pair for module in _PARTS.values() for pair in inspect.getmembers(module, inspect.isfunction))
_ARITIES = _C_FUNCTIONS | {name: function.__code__.co_argcount for name, function in _SUPPORT.items()}
_DTYPES = ["float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
# With this and `nonlazybind`, calls go through the table of addresses. LLVM's loader reserves no room in that table
# for calls by way of a stub, and ends the process if it runs out.
_LIBRARY_CALLS_BY_TABLE = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'

NAMESPACE: dict[str, Any] = {
    "__name__": __name__,
    **{name: getattr(layout, name) for name in ("NO_MATCH", "OUT_OF_MEMORY", "OVERLAP")},
    "inf": math.inf,
    "nan": math.nan,
    "bool": numba.boolean,
    **{name: getattr(numba, name) for name in _DTYPES},
    **{name: external(f"jitgrad_{name}", [numba.int64] * arity) for name, arity in _ARITIES.items()},
    **intrinsics.FUNCTIONS,
    **lanes.FUNCTIONS,
    **register_tiles.FUNCTIONS,
    **routines.FUNCTIONS,
    **scalar_functions.FUNCTIONS,
}


def generate(program: Program, interface: Interface) -> source.Source:
    return source.generate(program, interface, list(NAMESPACE))


def _optimized_module(generated: source.Source, context: llvm.ContextRef) -> llvm.ModuleRef:
    def numba_type(var: Var) -> Any:
        element = numba.from_dtype(var.dtype)
        return Buffer(element, generated.alias_classes[var]) if var.is_buffer else element

    namespace = dict(NAMESPACE)
    exec(compile(generated.text, "<jitgrad kernel>", "exec"), namespace)
    functions = [(namespace[f.name], list(map(numba_type, f.params)), f.packed) for f in generated.functions]
    namespace |= {
        f.__name__: external(f"jitgrad_{f.__name__}", params) for f, params, packed in functions if not packed
    }
    # What has been cut out of the kernel must not be inlined into it again.
    return _link(functions, context, exported=["entry"], speed=3, apart=[f.name for f in generated.functions[:-2]])


@contextlib.contextmanager
def _open_compilation() -> Iterator[llvm.ContextRef]:
    """Acquire the compiler locks, and yield a new LLVM context, since a context never frees its metadata."""
    # Numba's lock comes first, since a user's `@njit` function loads our code while it is being compiled.
    with block_fork(), global_compiler_lock, LLVM_LOCK:
        context = llvm.create_context()
        try:
            yield context
        except BaseException:
            context.detach()  # The traceback holds modules, which the cycle collector might finalize after it.
            raise


def llvm_for(generated: source.Source) -> str:
    with _open_compilation() as context:
        return str(_optimized_module(generated, context))


def vector_widths(program: Program, interface: Interface) -> dict[Var, int]:
    """By the index of each loop that LLVM leaves a loop, the most elements that it takes at a time."""
    indices: list[Var] = []
    text = llvm_for(source.generate(program, interface, list(NAMESPACE), indices))
    widths: dict[Var, int] = {}
    metadata = dict(re.findall(r"^(!\d+) = (.*)$", text, re.M))
    for block in text.split("\n\n"):
        if loop := re.search(r"!llvm\.loop (!\d+)", block):
            hints = " ".join(metadata[hint] for hint in re.findall(r"!\d+", metadata[loop[1]]))
            lanes = re.findall(r"<(\d+) x ", block) if "isvectorized" in hints else []
            for index in (indices[int(k)] for k in re.findall(r"jitgrad\.number (\d+)", hints)):
                widths[index] = max(widths.get(index, 1), *map(int, lanes), 1)
    return widths


def assembly_for(generated: source.Source) -> str:
    with _open_compilation() as context:
        return target_machine().emit_assembly(_optimized_module(generated, context))


def compile_kernel(generated: source.Source) -> ObjectCode:
    with _open_compilation() as context:
        return _emit(_optimized_module(generated, context), generated.workspace_words, generated.workspace_copies)


def compile_support(part: str) -> ObjectCode:
    module = _PARTS[part]
    namespace = NAMESPACE | {name: value for name, value in (vars(layout) | vars(module)).items() if name.isupper()}
    own = dict(inspect.getmembers(module, inspect.isfunction))
    functions = [
        (types.FunctionType(f.__code__, namespace), [numba.int64] * _ARITIES[name], False) for name, f in own.items()
    ]
    with _open_compilation() as context:
        return _emit(_link(functions, context, exported=own, speed=1), 0, 0)


def _link(
    functions: Iterable[tuple[Any, Sequence[Any], bool]],
    context: llvm.ContextRef,
    exported: Iterable[str],
    speed: int,
    apart: Iterable[str] = (),
) -> llvm.ModuleRef:
    machine = target_machine()
    module, *others = (
        part
        for function, params, packed in functions
        for part in lower_function(function, params, f"jitgrad_{function.__name__}", packed, context)
    )
    for other in (*others, llvm.parse_assembly(_LIBRARY_CALLS_BY_TABLE, context)):
        module.link_in(other)
    public = {f"jitgrad_{name}" for name in exported}
    for value in (*module.functions, *module.global_variables):
        # See vector_library.py for the variables that must be kept.
        if not value.is_declaration and value.name not in public and not value.name.startswith("keep_"):
            value.linkage = "internal"
    for name in apart:
        module.get_function(f"jitgrad_{name}").add_function_attribute("noinline")
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=speed)
    options.loop_vectorization = options.slp_vectorization = speed > 1
    run_default_passes(module, llvm.create_pass_builder(machine, options))
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            function.add_function_attribute("nonlazybind")
    return module


def _emit(module: llvm.ModuleRef, words: int, copies: int) -> ObjectCode:
    declared = [value.name for value in (*module.functions, *module.global_variables) if value.is_declaration]
    defined = [
        function.name
        for function in module.functions
        if function.linkage == llvm.Linkage.external and not function.is_declaration
    ]
    imports = [name for name in declared if not name.startswith("llvm.")]
    return ObjectCode(target_machine().emit_object(module), imports, defined, words, copies)
