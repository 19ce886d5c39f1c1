"""The call of a BLAS or LAPACK routine in a lowered program, and the matrices that it works on."""

import ctypes
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.interpreter import Box
from jitgrad.ir.nodes import Node
from jitgrad.ir.poly import INT, ONE, ZERO, Poly, at, axes, flat_position, larger
from jitgrad.ir.values import Atom, Var, constant
from jitgrad.ops.arithmetic import cast
from jitgrad.ops.buffers import Statement, allocate, load


def _read_scipy_config() -> dict[str, Any]:
    """`scipy.__config__.CONFIG`. The module is run on its own, because importing `scipy` slows down every start."""
    module = sys.modules.get("scipy.__config__")
    if module is None:
        package = importlib.util.find_spec("scipy")
        spec = PathFinder.find_spec("__config__", package.submodule_search_locations) if package else None
        if spec is None or spec.loader is None:
            return importlib.import_module("scipy.__config__").CONFIG
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.CONFIG


@functools.cache
def get_lapack_integer_bits() -> int:
    """The integer width of SciPy's `cython_blas` and `cython_lapack`. Machine code depends on it."""
    return 64 if _read_scipy_config()["Build Dependencies"]["blas"].get("cython blas ilp64") else 32


C_INT = np.dtype(f"int{get_lapack_integer_bits()}")


def routine_address(name: str) -> int:
    blas, lapack = (importlib.import_module(f"scipy.linalg.cython_{part}").__pyx_capi__ for part in ("blas", "lapack"))
    return capsule_address(blas.get(name) or lapack[name])


def capsule_address(capsule: Any) -> int:
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule))


class _Lapack(Statement):
    """Calls `routine` with the letters of `flags`, then the operands, all by reference.

    A buffer is followed by an offset into it. `written` has the positions of the buffers that change.
    """

    uses_blas = True

    def buffers(self, node: Node) -> tuple[Sequence[Var], Sequence[Var]]:
        read = [atom for atom in node.inputs if getattr(atom, "is_buffer", False)]
        return read, [node.inputs[k] for k in node.attrs["written"]]

    def evaluate(self, node: Node, machine: Any) -> Any:
        arguments = [np.array(letter, "S1") for letter in node.attrs["flags"]]
        values = map(machine, node.inputs)
        for value in values:
            if isinstance(value, Box):
                arguments.append(value.data.reshape(-1)[next(values) :])
            else:
                arguments.append(np.array(value, C_INT if value.dtype == INT else value.dtype))
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))
        signature(routine_address(node.attrs["routine"]))(*(argument.ctypes.data for argument in arguments))
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        return f"lapack({node.attrs['routine']!r}, {node.attrs['flags']!r}, {emitter.listed(node.inputs)})"


LAPACK = _Lapack("lapack")


class Pointer(NamedTuple):
    buffer: Var
    offset: Poly = ZERO


def pointer_to(place: Any) -> Pointer:
    """The first element of an array that is dense in its buffer."""
    first = at(place.coordinates, [ZERO] * len(place.coordinates))
    return Pointer(place.buffer, flat_position(first, place.buffer.shape))


def scratch(size: Poly | int, dtype: np.dtype) -> Pointer:
    return Pointer(allocate((larger(Poly.of(size), ONE),), dtype, "scratch"))


@dataclass(frozen=True, eq=False)
class Matrix:
    """Part of a buffer. `place` is a `Place` of rank 2 whose rows or columns are dense."""

    place: Any
    rows: Poly
    columns: Poly

    @property
    def dtype(self) -> np.dtype:
        return self.place.buffer.dtype

    @property
    def T(self) -> Matrix:
        return Matrix(self.place.through(axes(2)[::-1]), self.columns, self.rows)

    def block(self, top: Poly, left: Poly, rows: Poly, columns: Poly) -> Matrix:
        i, j = axes(2)
        return Matrix(self.place.through((top + i, left + j)), rows, columns)

    @property
    def pointer(self) -> Pointer:
        return Pointer(*self.place.matrix(())[:2])

    @property
    def leading_dimension(self) -> Poly:
        return larger(self.place.matrix(())[2], ONE)

    @property
    def is_column_major(self) -> bool:
        """If it is not, LAPACK sees the transpose."""
        return self.place.matrix(())[3]

    def __getitem__(self, position: tuple[Poly, Poly]) -> Atom:
        return self.place.load(position)

    def __setitem__(self, position: tuple[Poly, Poly], value: Atom) -> None:
        self.place.store(position, value)


def call(routine: str, flags: str, *arguments: Any, unchanged: Sequence[Matrix] = (), is_complex: bool = False) -> None:
    """`routine` lacks its type letter. A `Matrix` stands for its address and its leading dimension.

    If `is_complex`, the buffers hold pairs of real numbers.
    """
    first: Any = next(argument for argument in arguments if isinstance(argument, Pointer if is_complex else Matrix))
    dtype = first.buffer.dtype if is_complex else first.dtype
    operands: list[Atom] = []
    written = []
    for argument in arguments:
        if isinstance(argument, Matrix | Pointer) and argument not in unchanged:
            written.append(len(operands))
        if isinstance(argument, Matrix):
            operands += [*argument.pointer, argument.leading_dimension]
        elif isinstance(argument, Pointer):
            operands += argument
        else:
            operands.append(constant(argument, dtype) if isinstance(argument, float) else Poly.of(argument))
    letter = ("cz" if is_complex else "sd")[dtype.itemsize == 8]
    emit(LAPACK, *operands, routine=letter + routine, flags=flags, written=tuple(written))


def with_workspace(dtype: np.dtype, run: Callable[[Pointer, Poly], None]) -> None:
    """`run(work, size)` calls a routine: first to ask how much workspace it would like, then for real."""
    answer = scratch(1, dtype)
    run(answer, Poly.of(-1))
    # Some headroom, since float32 may have rounded the answer down.
    size = cast(load(answer.buffer, [ZERO]) * 1.001, INT) + 1
    run(scratch(size, dtype), size)
