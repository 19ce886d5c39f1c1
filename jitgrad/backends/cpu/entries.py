"""The function that stands before a kernel. It checks and unpacks the arguments, and makes room for the results."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.backends.cpu import layout
from jitgrad.backends.cpu.brevity import brief_up_to
from jitgrad.ir.interface import Binding, Interface
from jitgrad.ir.nodes import Program
from jitgrad.ir.poly import INT, size_of
from jitgrad.ir.values import Atom, Var, complex_dtype, variable_of

RESERVED_NAMES = "entry environment binding arguments argument count returned thread".split()


def reported(result: Atom, outputs: Sequence[Var]) -> list[Atom]:
    """What the kernel writes to `results` for one result: a scalar, or a buffer's address and shape."""
    return [] if result in outputs else [result, *result.shape]


def value_offsets(ranks: Iterable[int], start: int = 0) -> list[int]:
    """Where each of the values that compiled code gives or gets has its first word, and where the last one ends."""
    return list(itertools.accumulate((layout.VALUE_SHAPE + rank for rank in ranks), initial=start))


class _Entry:
    refusal: str  # What it returns if a guard fails.

    def __init__(self, emitter: Any, program: Program, interface: Interface) -> None:
        self.emitter, self.program, self.interface = emitter, program, interface
        self.write, self.names, self.outputs = emitter.write, emitter.names, emitter.outputs
        body = program.body
        for var, param in zip([*interface.extents, *(port.var for port in interface.inputs)], body.params, strict=True):
            self.names.given[var] = self.names(param)
        self.params = body.params[len(interface.extents) :]
        self.tests = [guard.format(self.names) for guard in interface.guards]
        self.report_offsets = list(
            itertools.accumulate((len(reported(x, self.outputs)) for x in body.results), initial=0)
        )
        self.call = f"kernel({', '.join(['work', 'results', *map(self.names, [*body.params, *self.outputs])])})"

    def bind(self, param: Var, address: str) -> None:
        self.write(f"{self.names(param)} = {address if param.is_buffer else f'peek_as({param.dtype}, {address})'}")

    def bind_shape(self, var: Var, extents: Iterable[str]) -> None:
        for extent, actual in zip(var.shape, extents, strict=False):
            if symbol := variable_of(extent):
                self.write(f"{self.names(symbol)} = {actual}")
            else:
                self.write(f"if {actual} != {extent.constant}: return {self.refusal}")

    def check_guards(self) -> None:
        if self.tests:
            condition = " & ".join(f"({test})" for test in self.tests)
            self.write(f"if not {condition if len(self.tests) == 1 else f'({condition})'}: return {self.refusal}")
        self.write(f"results = address(stack(int64, 1, {self.report_offsets[-1]}))")

    def type_of_result(self, k: int) -> tuple[np.dtype, int]:
        result, is_paired = self.program.body.results[k], k in self.program.paired
        return complex_dtype(result.dtype) if is_paired else result.dtype, len(result.shape) - is_paired


class _FromPython(_Entry):
    """Returns a tuple of results, or bytes: none if a guard fails, else the header of a failed workspace."""

    refusal = "no_match()"

    def run(self) -> None:
        results = self.program.body.results
        self.write("# Python calls this. It checks the arguments, allocates, and releases the GIL unless it is brief.")
        self.unpack_arguments()
        self.check_guards()
        self.write(f"returned = PyTuple_New({len(results)})")
        for k, result in enumerate(results):
            if result in self.outputs:
                name, shape = self.names(result), self.emitter.as_tuple(result.shape)
                self.write(f"{name} = add_array({self.place_of(k)}, spill({shape}))")
                self.write(f"if {name} == 0: return discard(returned)")
        self.write("work = take_workspace(environment)")
        self.write("if work == 0: return no_workspace(returned)")
        self.write(f"thread = {self.released()}")
        self.write(f"status = {self.call}")
        self.write("if thread != 0: PyEval_RestoreThread(thread)")
        self.emitter.end_lease()
        self.write("if status != 0: return failed(environment, work, status, returned)")
        for k, (result, kind) in enumerate(zip(results, self.interface.result_kinds, strict=True)):
            if result not in self.outputs:
                report = f"results + {8 * self.report_offsets[k]}"
                self.write(f"returned = add_result({self.place_of(k)}, {report}, {int(kind == 'array')})")
        self.write("return_workspace(environment, work)")
        self.write("return returned")

    def released(self) -> str:
        if (limit := brief_up_to(self.program)) is None:
            return "PyEval_SaveThread()"
        integers = [self.names(var) for var in self.program.body.params if var.dtype == INT and not var.is_buffer]
        tests = [f"in_range({name}, {limit + 1})" for name in integers]
        return f"0 if {' & '.join(tests) or True} else PyEval_SaveThread()"

    def place_of(self, k: int) -> str:
        dtype, rank = self.type_of_result(k)
        return f"returned, {k}, symbol('dtype_{dtype}'), {rank}"

    def unpack_arguments(self) -> None:
        for k, ((var, kind), param) in enumerate(zip(self.interface.inputs, self.params, strict=True)):
            self.write(f"{self.names(var) if kind == 'object' else 'argument'} = peek(arguments, {k})")
            if kind == "array":
                wanted = f"symbol('dtype_{var.dtype}'), {len(var.shape)}"
                self.write(f"if is_array(argument, {wanted}) == 0: return no_match()")
                self.bind(param, "data_of(argument)")
                self.bind_shape(var, (f"extent_of(argument, {axis})" for axis in itertools.count()))
            elif kind == "python" and var.dtype == INT:
                self.write("if is_int64(argument) == 0: return no_match()")
                self.write(f"{self.names(var)} = PyLong_AsLongLong(argument)")
            elif kind != "object":
                self.write(f"if type_of(argument) != symbol('{kind}_{var.dtype}'): return no_match()")
                self.bind(param, f"argument + {8 * layout.SCALAR_VALUE}")


class _FromCompiledCode(_Entry):
    """Returns a status. If that is 0, the caller owns the arrays in `returned`. The types need no check."""

    refusal = "NO_MATCH"

    def run(self, binding: Binding) -> None:
        self.unpack_arguments(binding)
        self.check_guards()
        for pair in binding.apart:
            spans = ", ".join(f"{self.word_at(*binding.places[k])}, {self.bytes_in(self.params[k])}" for k in pair)
            self.write(f"if overlap({spans}) != 0: return OVERLAP")
        results = self.program.body.results
        types = list(map(self.type_of_result, range(len(results))))
        starts = value_offsets(rank for _, rank in types)
        places = [
            f"work, returned + {8 * at}, {t.itemsize}, {rank}" for at, (t, rank) in zip(starts, types, strict=False)
        ]
        arrays = [k for k, (_, rank) in enumerate(types) if rank]
        for k, result in enumerate(results):
            if result in self.outputs:
                room = f"new_array({places[k]}, spill({self.emitter.as_tuple(result.shape)}))"
                self.write(f"{self.names(result)} = {room if k in arrays else f'returned + {8 * starts[k]}'}")
            elif k in arrays:
                self.write(f"poke(returned, {starts[k]}, 0)")
        has_room = " & ".join(["True", *(f"({self.names(output)} != 0)" for output in self.outputs)])
        self.write(f"status = {self.call} if {has_room} else int64(OUT_OF_MEMORY)")
        self.emitter.end_lease()
        for k, result in enumerate(results):
            if result not in self.outputs:
                self.write(f"if status == 0: status = copy_result({places[k]}, results + {8 * self.report_offsets[k]})")
        for k in arrays:
            self.write(f"if status != 0: free(peek(returned, {starts[k]}))")
        self.write("return status")

    @staticmethod
    def word_at(table: str, word: int) -> str:
        return f"peek({table}, {word})"

    def bytes_in(self, param: Var) -> str:
        return self.emitter.expression(size_of(param.shape) * param.dtype.itemsize)

    def unpack_arguments(self, binding: Binding) -> None:
        self.tests += [f"peek(arguments, {given}) == peek(binding, {wanted})" for given, wanted in binding.pinned]
        for (var, kind), param, (table, word) in zip(self.interface.inputs, self.params, binding.places, strict=True):
            self.bind(param, self.word_at(table, word) if kind == "array" else f"{table} + {8 * word}")
            self.bind_shape(var, (f"peek({table}, {k})" for k in itertools.count(word + layout.VALUE_SHAPE)))


def write_entry(emitter: Any, program: Program, interface: Interface) -> int:
    """Gives the number of its parameters."""
    if interface.binding:
        with emitter.function("entry", params := ["binding", "arguments", "returned", "work"]):
            _FromCompiledCode(emitter, program, interface).run(interface.binding)
    else:
        with emitter.function("entry", params := ["environment", "arguments", "count"]):
            _FromPython(emitter, program, interface).run()
    return len(params)
