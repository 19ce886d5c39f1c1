"""What all transformations share: how they are traced at the top level, and how they pick and check values."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import numpy as np

import jitgrad.library  # noqa: F401  Fills the table that tracing looks functions up in.
from jitgrad.autodiff.singular.markers import has_markers
from jitgrad.ir.blocks import bound
from jitgrad.ir.interface import Interface
from jitgrad.ir.nodes import LEAST_EXTENT, Block, Program
from jitgrad.ir.poly import axes
from jitgrad.ir.printer import print_program
from jitgrad.ir.values import FLOAT, Atom, Var, constant, in_order, is_complex, is_inexact, use
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import index
from jitgrad.ops.rules import without_rules
from jitgrad.optimize.simplify import simplify
from jitgrad.tracing import arrays, foreign, trees
from jitgrad.tracing.arrays import atom_of, dtype_of, extents_of
from jitgrad.tracing.bodies import Body, trace_body
from jitgrad.tracing.calls import call
from jitgrad.tracing.results import Results, write_return_value
from jitgrad.tracing.source import signature_of
from jitgrad.tracing.state import current
from jitgrad.tracing.structure import Structure, flatten, is_numeric
from jitgrad.tracing.trace import Trace, trace
from jitgrad.tracing.values import Array, Traced

History = dict[Any, set[Any]]


@dataclass(frozen=True)
class Staged:
    """A trace, and in a subclass, how it is still to be differentiated. A cache hit skips that."""

    trace: Trace

    @property
    def interface(self) -> Interface:
        return self.trace.interface

    @property
    def description(self) -> str:
        """Determines the kernel."""
        program, options = self.trace.program, [getattr(self, option.name) for option in fields(self)[1:]]
        header = f"{type(self).__name__} {options} {program.extent_count}"
        return f"{header}\n{self.interface}\n{print_program(program, canonical=True)}"

    def differentiated(self) -> Program:
        return simplify(self.trace.program)

    def has_markers(self) -> bool:
        """Return whether the kernel may find a singular point."""
        return has_markers(self.trace.program.body.nodes)

    def kernel(self, compile_it: Callable[[Staged], Any]) -> Any:
        """What the dispatcher calls with the trace's inputs."""
        return compile_it(self)


@dataclass(frozen=True)
class Transform:
    """A function and its options. `inline` applies the transformation within a trace."""

    function: Any
    memory_limit: int | None = field(default=None, kw_only=True)
    device: str | None = field(default=None, kw_only=True)
    is_inner: bool = field(default=False, kw_only=True)  # It is the first derivative within a Hessian.
    writes: ClassVar[bool] = False  # To the caller's arrays.

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        return call(self.function, *args, **kwargs)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def options(self) -> tuple[Any, ...]:
        return type(self), *(getattr(self, option.name) for option in fields(self)[1:])

    def around(self, function: Any) -> Any:
        return replace(self, function=function)

    def entered(self) -> Any:
        """For a trace that has just read its arguments."""
        outside = current.outside
        outside.first_shared = len(outside.inputs)
        current.transforms.append(self)
        if inspect.isfunction(self.function):
            return self
        # A method, a partial, an object or a transformation of one, whose state must be read afresh.
        return self.around(outside.read(self.function, outside.refer(self.function), "self"))

    def stage(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: History) -> Staged:
        def run(args: tuple[Any, ...], kwargs: dict[str, Any], results: Results) -> str:
            return write_return_value(self.entered().inline(*args, **kwargs), results, alias_arguments=self.writes)

        return Staged(trace(self.function, run, args, kwargs, history, self.writes))


class Jit(Transform):
    writes = True


def tidied(block: Block) -> Block:
    """Simplified, in the knowledge of which extents cannot be 0."""
    ranges = current.extents.ranges
    extents = [
        v for v in in_order(block.free) if v in current.extents.examples and ranges.get(v) == (LEAST_EXTENT, None)
    ]
    program = simplify(Program("f", replace(block, params=(*extents, *block.params)), len(extents)))
    return bound(program.body, list(map(use, extents)))


def finished(block: Block) -> Block:
    """Without custom rules, if nothing is going to use them."""
    return block if current.order or current.is_open_ended else without_rules(block)


@dataclass(frozen=True)
class Selection:
    """The arguments of a call that `argnums` picks for differentiation."""

    given: dict[Any, Any]  # By position or keyword.
    keys: list[Any]
    is_single: bool

    @staticmethod
    def of(function: Any, argnums: int | tuple[int, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Selection:
        keys: list[int | str] = []
        for number in argnums if isinstance(argnums, tuple) else (argnums,):
            if number < 0 and _parameter_name(function, len(args)) in kwargs:
                raise TypeError(f"argnums={argnums} counts from the end, so the arguments must be passed by position")
            if -len(args) <= number < len(args):
                keys.append(number % len(args))
            elif number >= 0 and (name := _parameter_name(function, number, or_keyword=True)) in kwargs:
                keys.append(name)
            else:
                raise TypeError(f"argnums={argnums} needs argument {number}, which was not passed")
        given = dict(enumerate(args)) | kwargs
        for key in keys:
            flatten_differentiable(given[key], key if isinstance(key, str) else _parameter_name(function, key))
        return Selection(given, keys, not isinstance(argnums, tuple))

    def flat(self, keep_runs: bool = True) -> tuple[list[Any], Structure]:
        return flatten({key: self.given[key] for key in self.keys}, keep_runs)

    def inputs(self) -> dict[int, Var]:
        """At the top of a trace, the input for each leaf, by the leaf's identity. They are not to become constants."""
        chosen, found = [self.given[key] for key in self.keys], {}
        for leaf in self.flat()[0]:
            if not isinstance(leaf, Traced):
                raise TypeError(f"cannot differentiate with respect to a {type(leaf).__name__}; pass float(...) of it")
            found[id(leaf)] = leaf.cell.read() if isinstance(leaf, Array) else leaf.atom
        current.outside.differentiated.update(found.values())
        current.outside.differentiated_objects.update(map(id, trees.objects_in(chosen)))
        return found

    def call(self, function: Any, changed: dict[Any, Any]) -> Any:
        given = self.given | changed
        named = {key: value for key, value in given.items() if isinstance(key, str)}
        return call(function, *(given[k] for k in range(len(given) - len(named))), **named)

    def arranged(self, by_key: dict[Any, Any]) -> Any:
        return by_key[self.keys[0]] if self.is_single else tuple(by_key[key] for key in self.keys)


def _parameter_name(function: Any, position: int, or_keyword: bool = False) -> str:
    try:
        parameters = signature_of(function).parameters.values()
    except TypeError, ValueError:  # It is written in C.
        return f"args[{position}]"
    names = [p.name for p in parameters if or_keyword or p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[position] if position < len(names) else f"args[{position}]"


def flatten_differentiable(tree: Any, name: str = "primals") -> tuple[list[Any], Structure]:
    leaves, structure = flatten(tree)
    for path, leaf in structure.labelled(iter(leaves)):
        differentiable(leaf, name, path)
    return leaves, structure


def differentiable(leaf: Any, name: str = "argument", path: str = "") -> Any:
    if leaf is not None and not (is_numeric(leaf) and dtype_of(leaf).kind in "fc"):
        apart = ", or move it to an argument that is not differentiated" * bool(path)
        raise TypeError(f"cannot differentiate with respect to {not_floats(leaf, name + path)}{apart}")
    return leaf


def not_floats(leaf: Any, label: str) -> str:
    """What a value that can have no gradient is, and what to pass instead."""
    if is_numeric(leaf) or isinstance(leaf, np.ndarray):
        return f"a value of type {dtype_of(leaf)} (`{label}`); pass floats, as in 3.0 or x.astype(float)"
    if foreign.is_foreign_array(leaf) or foreign.is_array_like(leaf):
        return f"{foreign.describe(leaf)} (`{label}`); convert it to a NumPy array with {foreign.conversion(leaf)}"
    has_fields = hasattr(leaf, "__dict__") and not callable(leaf)
    advice = "hold its numbers in a dataclass, a named tuple or a dict" if has_fields else "leave it out"
    return f"a value of type {type(leaf).__name__} (`{label}`); {advice}"


def split_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise TypeError("with has_aux=True, the function must return a pair (value, aux)")
    return tuple(returned) if has_aux else (returned, None)


def trace_for_derivative(
    function: Callable[..., Any], leaves: Sequence[Any], name: str, has_aux: bool, keep_runs: bool = True
) -> tuple[Body, int]:
    """The body, which gives (value, aux), and how many of its results belong to the value."""
    body = trace_body(lambda *given: split_aux(function(*given), has_aux), leaves, name, 1, keep_runs=keep_runs)
    return replace(body, block=tidied(body.block)), body.structure.children[0].size


def direction(value: Any, like: Atom, what: str) -> Atom:
    """A tangent or cotangent that the user gives for `like`. None is zero."""
    dtype = like.dtype if is_inexact(like) else FLOAT
    if value is None:
        return stretched(constant(0, dtype), like.shape)
    if dtype_of(value).kind == "c" and not is_complex(like):
        raise TypeError(f"{what} is complex, but the value that it goes with is real")
    shape, complaint = extents_of(value), f"{what} has shape {{}}, but the value that it goes with has shape {{}}"
    if len(shape) != len(like.shape):
        raise arrays.fail(*arrays.mismatch(complaint, shape, like.shape))
    arrays.require_same(shape, like.shape, complaint)
    return index(atom_of(value, dtype), axes(len(shape)), like.shape)
