"""LLVM's target for this machine, and loading object code into the process. Needs no Numba."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from jitgrad.backends.cpu import foreign, layout
from jitgrad.errors import JitgradError
from jitgrad.ir.values import PYTHON_TYPES
from jitgrad.ops.lapack import routine_address
from jitgrad.processor import cpu

LLVM_LOCK = threading.RLock()
LOADED_SUPPORT: set[str] = set()


class ObjectCode(NamedTuple):
    data: bytes
    imports: list[str]
    exports: list[str]
    workspace_words: int
    workspace_copies: int


def target_machine() -> llvm.TargetMachine:
    triple, name, features = cpu()
    # With the small code model, constants are addressed relative to the code, which costs no register. Only the
    # loader for ELF can then reach a distant symbol: those for Mach-O and COFF abort the process.
    relocation, code_model = ("pic", "small") if "linux" in triple else ("default", "jitdefault")
    return llvm.Target.from_triple(triple).create_target_machine(name, features, 3, relocation, code_model, jit=True)


def _c_api(name: str, result: Any, *params: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


def _keep_forever(thing: Any) -> Any:
    """For what worker threads may still be using while the interpreter shuts down."""
    _c_api("Py_IncRef", None, ctypes.py_object)(thing)
    return thing


def thread_count() -> int:
    """Return the size of the thread pool: `NUMBA_NUM_THREADS`, up to what CPU affinity and the CPU quota allow."""
    import loky  # Takes 30 ms to import, which a kernel without parallel loops avoids.

    cpu_count = loky.cpu_count()
    return min(max(int(os.environ.get("NUMBA_NUM_THREADS") or cpu_count), 1), cpu_count, layout.CHUNK_LIMIT)


@functools.cache
def _pool() -> np.ndarray:
    pool = _keep_forever(np.zeros(layout.POOL_WORDS, np.int64))

    def forget_threads() -> None:
        pool[layout.THREADS + 1 :] = 0
        pool.view(np.uint64)[layout.MAIN_THREAD] = threading.main_thread().ident

    forget_threads()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=forget_threads)  # A child starts its own when it needs them.
    return pool


@functools.cache
def get_call_state() -> np.ndarray:
    return _keep_forever(np.zeros(layout.CALL_STATE_WORDS, np.int64))


def _address_of(name: str) -> int:
    kind, _, rest = name.partition("_")
    if kind in ("dtype", "numpy", "python"):
        element = np.dtype(rest)
        return id({"dtype": element, "numpy": element.type, "python": PYTHON_TYPES[element.kind]}[kind])
    if kind == "special":
        return foreign.special_function(rest)
    if name in foreign.NUMPY_API:
        return foreign.numpy_function(name)
    if kind in foreign.SORTS:
        return foreign.numpy_sort(kind, rest)
    if name.startswith("_ZGV"):
        return foreign.vector_function(name)
    if name == "fourier_transform":
        return foreign.fourier_transform()
    if kind == "random":
        return foreign.random_function(name)
    if kind == "lapack":
        return routine_address(rest)
    if name in ("ndarray", "pool"):
        return id(np.ndarray) if name == "ndarray" else _pool().ctypes.data
    if name == "call_state":
        return get_call_state().ctypes.data
    if name == "sched_yield" and sys.platform == "win32":
        name = "SwitchToThread"
    return llvm.address_of_symbol(name) or 0


def load(code: ObjectCode) -> llvm.ExecutionEngine:
    with LLVM_LOCK:
        empty = llvm.parse_assembly("")
        empty.triple = cpu()[0]
        engine = llvm.create_mcjit_compiler(empty, target_machine(), use_lmm=True)  # Code and data together.
        for name in code.imports:
            if not llvm.address_of_symbol(name):
                # LLVM would end the process over a missing symbol.
                if not (address := _address_of(name.removeprefix("jitgrad_"))):
                    raise JitgradError(f"compiled code needs `{name}`, which this process does not have")
                llvm.add_symbol(name, address)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code.data))
        engine.finalize_object()
        return engine


def load_support(part: str, code: ObjectCode) -> None:
    with LLVM_LOCK:
        if part not in LOADED_SUPPORT:
            engine = _keep_forever(load(code))
            for name in code.exports:
                llvm.add_symbol(name, engine.get_function_address(name))
            LOADED_SUPPORT.add(part)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@functools.cache
def get_workspace_returner() -> Callable[[np.ndarray, int], int]:
    """Return the support library's `return_workspace`, which must be loaded."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)
    return signature(llvm.address_of_symbol("jitgrad_return_workspace"))


class Loaded:
    """Owns a kernel's code and `environment`, and lives as long as its entry function does."""

    def __init__(self, code: ObjectCode, environment: Any) -> None:
        if code.workspace_copies > 1 and not _pool()[layout.THREADS]:
            _pool()[layout.THREADS] = thread_count()
        self.engine, self.environment = load(code), environment
        self.entry = self.engine.get_function_address("jitgrad_entry")
        fast_call = 0x80
        self.definition = _MethodDefinition(b"kernel", self.entry, fast_call, None)

    def free_workspace(self) -> None:
        self.environment.free_workspace()

    def as_builtin(self) -> Callable[..., Any]:
        """A function that Python calls with no overhead of ours in between."""
        create = _c_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
        return create(ctypes.addressof(self.definition), self.environment.words, self)
