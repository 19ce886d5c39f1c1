"""Whole-array operations that a GPU leaves to its libraries.

They are written for modules with the interfaces of NumPy and SciPy, which CuPy shares.
"""

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jitgrad.ir.builder import emit_all
from jitgrad.ir.interpreter import Box
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.values import REGISTRY, Atom, Var
from jitgrad.ops.buffers import Statement
from jitgrad.ops.fourier import fourier_transform


class Modules(NamedTuple):
    numpy: Any
    scipy: str
    raising: Callable[[], AbstractContextManager[Any]]  # Within it, a failed factorisation is a LinAlgError.

    def of_scipy(self, name: str) -> Any:
        return importlib.import_module(f"{self.scipy}.{name}")


HOST_MODULES = Modules(np, "scipy", nullcontext)


class SimulatedArray(np.ndarray):
    """In place of CuPy's array, when the GPU is simulated."""


def _each(*stacks: Any) -> Iterator[list[Any]]:
    return ([stack[at] for stack in stacks] for at in np.ndindex(stacks[0].shape[:-2]))


def _turned(x: Any, is_wanted: bool = True) -> Any:
    return x.swapaxes(-1, -2) if is_wanted else x


def _matmul(on: Modules, a: Any, b: Any, out: Any, *, turned: tuple[bool, bool]) -> None:
    on.numpy.matmul(*map(_turned, (a, b), turned, strict=False), out=out)


def _sort(on: Modules, x: Any, *rest: Any, stable: bool) -> None:
    rest[-1][...] = on.numpy.sort(x, kind="stable")


def _argsort(on: Modules, x: Any, *rest: Any, stable: bool) -> None:
    rest[-1][...] = on.numpy.argsort(x, kind="stable")


def _transform(on: Modules, x: Any, length: int, scale: float, out: Any, **options: Any) -> None:
    if options["kind"] == "c2r":  # NumPy ignores these imaginary parts, but cuFFT requires them to be zero.
        x = x.copy()
        on.numpy.moveaxis(x[..., 1], options["axis"], 0)[:: int(length if length % 2 else length // 2)] = 0
    out[...] = fourier_transform(on.numpy, on.of_scipy("fft"), x, int(length), scale, **options)


def _cholesky(on: Modules, a: Any, factor: Any) -> None:
    try:
        with on.raising():
            factor[...] = on.numpy.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        factor[...] = 0


def _triangular_solve(on: Modules, m: Any, b: Any, x: Any, *, lower: bool, unit: bool, transposed: bool) -> None:
    solve = on.of_scipy("linalg").solve_triangular
    for matrix, right, out in _each(m, b, x):
        try:
            out[...] = solve(matrix, right, int(transposed), lower, unit, check_finite=False)
        except np.linalg.LinAlgError:  # Only SciPy looks for a zero on the diagonal.
            out[...] = np.nan


def _cholesky_change(on: Modules, m: Any, b: Any, out: Any, *, transposed: bool) -> None:
    xp = on.numpy
    m, b, inverse, identity = xp.tril(m), xp.tril(b), xp.empty_like(m), xp.eye(m.shape[-1], dtype=m.dtype)
    _triangular_solve(on, m, xp.zeros_like(m) + identity, inverse, lower=True, unit=False, transposed=False)
    half = xp.tril(xp.ones_like(identity)) - identity / 2
    if transposed:
        part = half * (_turned(m) @ b)
        out[...] = half * (_turned(inverse) @ (part + _turned(part)) @ inverse)
    else:
        out[...] = m @ (half * (inverse @ (b + _turned(xp.tril(b, -1))) @ _turned(inverse)))


def _lu(on: Modules, a: Any, factors: Any, pivots: Any) -> None:
    for matrix, out, swaps in _each(a, factors, pivots):
        with warnings.catch_warnings(action="ignore"):  # Of a singular matrix, which the program looks for itself.
            found, order = on.of_scipy("linalg").lu_factor(matrix, check_finite=False)
        out[...], swaps[...] = found.T, order + 1


def _lu_solve(on: Modules, m: Any, b: Any, pivots: Any, x: Any, *, transposed: bool) -> None:
    for factors, right, swaps, out in _each(m, b, pivots, x):
        out[...] = on.of_scipy("linalg").lu_solve((factors.T, swaps - 1), right, int(transposed), check_finite=False)


def _decompose(on: Modules, compute: Callable[[], Any], status: Any, values: Any, *vectors: Any) -> None:
    try:
        with on.raising():
            values[...], *found = compute()
    except np.linalg.LinAlgError:
        status[...] = 1
    else:
        status[...] = 0
        for out, part in zip(vectors, found, strict=True):
            out[...] = _turned(part)


def _eigh(on: Modules, a: Any, *results: Any, lower: bool, routine: str) -> None:
    _decompose(on, lambda: on.numpy.linalg.eigh(a, "UL"[lower]), *results)


def _svd(on: Modules, a: Any, _: int, *results: Any, full: bool) -> None:
    def compute() -> Any:
        u, values, vh = on.numpy.linalg.svd(a + (a - a), full_matrices=full)  # An inf could make it loop for ever.
        return values, u, vh

    _decompose(on, compute, *results)


def _qr(on: Modules, a: Any, q: Any, r: Any) -> None:
    q[...], r[...] = map(_turned, on.numpy.linalg.qr(a))


_ROUTINES = _matmul, _sort, _argsort, _transform, _cholesky, _triangular_solve, _cholesky_change, _lu, _lu_solve
# By the name of the primitive. Each takes its operands, and then arrays for its results.
ROUTINES: dict[str, Callable[..., None]] = {f.__name__[1:]: f for f in (*_ROUTINES, _eigh, _svd, _qr)}


def run_routine(on: Modules, name: str, options: dict[str, Any], operands: Sequence[Any], results: int) -> None:
    if all(getattr(x, "size", 1) for x in operands[:-results]):
        return ROUTINES[name](on, *operands, **options)
    for out in operands[-results:]:
        out[...] = 0


class _Library(Primitive):
    """The primitive `routine`, with `options` as its attributes, to be done by a library."""

    def options(self, attrs: Attrs) -> dict[str, Any]:
        return dict(attrs["options"])

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return REGISTRY[attrs["routine"]].outputs(inputs, self.options(attrs))

    def evaluate(self, node: Node, machine: Any) -> Any:
        op = REGISTRY[node.attrs["routine"]]
        return op.evaluate(replace(node, op=op, attrs=self.options(node.attrs)), machine)

    def lower(self, node: Node, memory: Any) -> None:
        inputs, options = node.inputs, self.options(node.attrs)
        if node.attrs["routine"] == "matmul":
            inputs, options["turned"] = zip(*map(memory.unturned, inputs), strict=True)

        def operand(x: Atom) -> Atom:
            if not x.shape:
                return memory.read(x)
            return x if x.is_buffer else memory.dense(x)

        operands = list(map(operand, inputs))
        targets = [memory.new_dense(out) for out in node.outputs]
        attrs = {"routine": node.attrs["routine"], "options": options, "results": len(targets)}
        emit_all(LIBRARY_CALL, [*operands, *(target.buffer for target in targets)], attrs)
        for out, target in zip(node.outputs, targets, strict=True):
            memory.define(out, target)


class _LibraryCall(Statement):
    """In a lowered program. The last operands are buffers for the `results`."""

    def buffers(self, node: Node) -> tuple[Sequence[Var], Sequence[Var]]:
        return [atom for atom in node.inputs if atom.shape], node.inputs[-node.attrs["results"] :]

    def evaluate(self, node: Node, machine: Any) -> Any:
        operands = [value.data if isinstance(value, Box) else value for value in map(machine, node.inputs)]
        run_routine(HOST_MODULES, node.attrs["routine"], node.attrs["options"], operands, node.attrs["results"])
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        routine, options, results = (node.attrs[key] for key in ("routine", "options", "results"))
        return f"call.library({routine!r}, {options!r}, {emitter.shaped(node.inputs)}, {results})"


LIBRARY, LIBRARY_CALL = _Library("library"), _LibraryCall("library_call")
