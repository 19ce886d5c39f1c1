"""Traced programs as values: `trace` makes one, and `gradients` derives another from it."""

import functools
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.api.closed import Importer
from jitgrad.api.compiled import Compiled
from jitgrad.api.products import vjp
from jitgrad.api.singular_points import taking_limits
from jitgrad.api.staging import Transform
from jitgrad.ir import nodes
from jitgrad.ir.interface import Interface
from jitgrad.ir.poly import INT, Poly
from jitgrad.ir.values import Var, is_inexact, variable_of
from jitgrad.tracing import trace as tracer, trees
from jitgrad.tracing.arrays import asarray, atom_of, dtype_of, extents_of, poly_of, promoted
from jitgrad.tracing.calls import call
from jitgrad.tracing.capture import Input, Reference
from jitgrad.tracing.state import current, differentiated, open_ended, require
from jitgrad.tracing.structure import Structure, flatten, like
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, Scalar, Traced, concrete, integer, is_weak, result

RULE_ORDER = 3  # How many derivatives of custom rules a program holds.


@dataclass(frozen=True)
class _Argument:
    """A number or array among the arguments. The program has no `input` for one that it was specialised on."""

    input: int | None
    is_flipped: bool
    is_fixed: bool
    make_example: Callable[[], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """An immutable, pure function in jitgrad's IR. Printing shows it, and calling compiles it.

    It holds copies of whatever the function read from outside, and the custom rules of that moment.
    """

    _ir: nodes.Program
    _interface: Interface
    _arguments: Sequence[_Argument]
    _frozen: dict[int, Any]  # The other inputs.
    _signature: Structure
    _returned: Structure
    _arrays: Sequence[bool]

    is_closed = True

    @property
    def inputs(self) -> range:
        """The numbers by which `gradients` knows the arguments."""
        return range(len(self._signature.children))

    @property
    def outputs(self) -> range:
        """The numbers by which `gradients` knows the results: the items of a tuple, or else the whole."""
        return range(len(self._returned.children) if self._returned.kind is tuple else 1)

    def __repr__(self) -> str:
        return str(self._ir)

    def __call__(self, /, *args: Any) -> Any:
        return self.compile()(*args)

    def compile(self) -> Any:
        """The function that a call goes through, with `lower` and `cache_info`."""
        return self._compiled

    @functools.cached_property
    def _compiled(self) -> Any:
        return Compiled(Transform(self)).dispatch

    def _inline(self, args: Sequence[Any]) -> Any:
        if concrete(flatten(args)[1].statics()) != self._signature.statics():
            raise ValueError("the program was traced for other values of the arguments that are not numbers")
        values = {k: _thawed(value) for k, value in self._frozen.items()}
        for argument, value in zip(self._arguments, self._signature.match(args, "the arguments"), strict=True):
            if argument.is_fixed:
                if current.order and isinstance(value, Traced) and is_inexact(value):
                    concrete(value)  # Refuses a value that is being differentiated.
                _demand(value == argument.make_example(), f"the value {argument.make_example()} of an argument")
            if argument.input is not None:
                values[argument.input] = asarray(value).T if argument.is_flipped else value
        importer, body = Importer(), self._ir.body
        extents = self._extents(values)
        importer.bind(body.params, (extents[symbol] for symbol in self._interface.extents))
        params = dict(enumerate(body.params[self._ir.extent_count :]))
        for k in sorted(params, key=lambda k: bool(params[k].shape)):
            importer.give(params[k], values[k])
        importer.nodes(body.nodes)
        outputs = zip(self._arrays, importer.all(body.results), strict=True)
        return self._returned.build((Array.new if is_array else result)(atom) for is_array, atom in outputs)

    def _extents(self, values: dict[int, Any]) -> dict[Any, Poly]:
        """The value of each symbol, once it is known that they meet the conditions of the trace."""
        found: dict[Any, Poly] = {}
        for k, (var, kind) in enumerate(self._interface.inputs):
            if kind != "object":
                _check_type(values[k], var)
                found |= {variable_of(old): new for old, new in zip(var.shape, extents_of(values[k]), strict=True)}
                found |= {var: poly_of(values[k])} if var.dtype == INT and kind != "array" else {}
        for guard in self._interface.guards:
            _demand(guard.holds(integer(guard.poly.substitute(found))), "other sizes")
        return found


def _check_type(value: Any, var: Var) -> None:
    dtype = promoted(value, var.dtype.type()) if is_weak(value) else dtype_of(value)
    if (dtype, len(extents_of(value))) != (var.dtype, len(var.shape)):
        raise TypeError(f"the program was traced for a {len(var.shape)}-dimensional `{var.name}` of dtype {var.dtype}")


def _demand(holds: Any, what: str) -> None:
    if not isinstance(holds, Traced) and not holds:
        raise ValueError(f"the program was traced for {what}; trace it again")
    require(atom_of(holds), ValueError, f"the program was traced for {what}; trace it again")


def _thawed(value: Any) -> Any:
    if isinstance(value, Reference):
        return Reference(current.outside.refer(value.example), value.example)
    return Array.new(current.outside.constant_array(value)) if isinstance(value, np.ndarray) else value


@implements(Program.__call__)
def _call(program: Program, /, *args: Any) -> Any:
    return current.outside.pin(program)._inline(args)


def _describe(leaf: Any, inputs: Sequence[Input]) -> _Argument:
    for k, known in enumerate(inputs):
        if isinstance(leaf, Array) and known.cell is leaf.cell:
            flipped = known.is_flipped
            shape = known.example.shape[:: -1 if flipped else 1]
            return _Argument(k, flipped, False, functools.partial(np.zeros, shape, leaf.dtype))
        if isinstance(leaf, Scalar) and known.var is variable_of(leaf.atom):
            return _Argument(k, False, known.is_specialised, functools.partial(lambda value: value, known.example))
    return _Argument(None, False, True, lambda: leaf)


def _record(function: Any, run: Callable[..., Any], args: Sequence[Any], signature: Structure | None = None) -> Program:
    parts: list[Any] = []

    def record(args: tuple[Any, ...], kwargs: dict[str, Any], results: tracer.Results) -> str:
        leaves, structure = flatten(args)
        current.outside.differentiated_objects.update(map(id, trees.objects_in(args)))
        with differentiated(RULE_ORDER), open_ended(), taking_limits():
            outputs, returned = flatten(run(*(signature.build(leaves) if signature else args)))
        results.atoms += map(atom_of, outputs)
        arguments = [_describe(leaf, current.outside.inputs) for leaf in leaves]
        parts.extend([arguments, signature or structure, returned, [isinstance(leaf, Array) for leaf in outputs]])
        return "None"

    traced = tracer.trace(function, record, tuple(args), {}, {}, writes=False)
    given = {argument.input for argument in parts[0]}
    frozen = {k: _frozen(known) for k, known in enumerate(traced.outside.inputs) if k not in given}
    return Program(traced.program, traced.interface, parts[0], frozen, *parts[1:])


def _frozen(known: Input) -> Any:
    return Reference("", known.example) if known.kind == "object" else copy(known.example)


def trace(fun: Callable[..., Any], *args: Any) -> Program:
    """The program of `fun`, for arguments like these. It serves other lengths of axes longer than 8."""
    return _record(fun, lambda *given: call(Transform(fun).entered().function, *given), args)


def gradients(
    program: Program, outputs: int | Sequence[int], inputs: int | Sequence[int], cotangents: Any = None
) -> Program:
    """A program of the same arguments, for the gradient in each of `inputs` of the sum of `outputs` times `cotangents`.

    There is one cotangent for each output, and None stands for ones. A sequence of inputs gives a tuple.
    """
    picked, wanted = ([which] if isinstance(which, int) else list(which) for which in (outputs, inputs))
    for name, given, known in (("outputs", picked, program.outputs), ("inputs", wanted, program.inputs)):
        if not all(-len(known) <= k < len(known) for k in given):
            raise IndexError(f"{name}={given} is out of range for a program with {len(known)} {name}")
    picked, wanted = [program.outputs[k] for k in picked], [program.inputs[k] for k in wanted]
    weights = [cotangents] if isinstance(outputs, int) else [None] * len(picked) if cotangents is None else cotangents
    if len(weights) != len(picked):
        raise ValueError(f"{len(picked)} outputs need as many cotangents, but there are {len(weights)}")

    def run(*args: Any) -> Any:
        def chosen(*varied: Any) -> list[Any]:
            own = dict(zip(distinct, varied, strict=True))
            returned = program._inline([own.get(k, arg) for k, arg in enumerate(args)])
            return [(returned if type(returned) is tuple else (returned,))[k] for k in picked]

        distinct = list(dict.fromkeys(wanted))
        values, pullback = FUNCTIONS[vjp](chosen, *(args[k] for k in distinct))
        given = current.outside.read(list(weights), "cotangents", "cotangent")
        seeds = [_ones_like(value) if weight is None else weight for value, weight in zip(values, given, strict=True)]
        found = dict(zip(distinct, call(pullback, seeds), strict=True))
        return found[wanted[0]] if isinstance(inputs, int) else tuple(found[k] for k in wanted)

    examples = [argument.make_example() for argument in program._arguments]
    return _record(program, run, examples, program._signature)


def _ones_like(tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.build(like(leaf, FUNCTIONS[np.ones_like](leaf).atom) for leaf in leaves)
