"""Bring in what the function reads from outside: arrays, numbers and containers.

Each read is recorded as Python source that the dispatcher runs on every call. Arrays and floats
become inputs of the kernel; everything else is guarded. The source refers to the user's objects and
keys only through `objects`, so none of their text becomes code.
"""

import copy
import dataclasses
import enum
import functools
import itertools
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.nodes import LEAST_EXTENT
from jitgrad.ir.poly import INT, Poly, axes
from jitgrad.ir.values import Atom, Var, use
from jitgrad.tracing.arrays import Rows, supported
from jitgrad.tracing.device_arrays import library_of, view_of
from jitgrad.tracing.foreign import jitclass_of
from jitgrad.tracing.journal import OUTSIDE
from jitgrad.tracing.recorded import Diverted, Recorded
from jitgrad.tracing.state import NeedsUnrolling, current
from jitgrad.tracing.table import FUNCTIONS, implementation_of
from jitgrad.tracing.values import Array, Cell, Scalar, Traced, is_weak

SMALL_EXTENT = 8  # Extents and integers up to this are constants until they are seen to vary.
# A call with an array this large repays more compiling, so it has constants of its own, and larger ones.
LARGE_ARRAY, MEDIUM_EXTENT = 1000, 32
LONG_LIST = 32  # A longer list of numbers is passed as one array.
LIBRARIES = {
    "builtins",
    "cmath",
    "functools",
    "itertools",
    "jitgrad",
    "math",
    "numba",
    "numpy",
    "operator",
    "_operator",
    "scipy",
}
_BUILT_IN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)
_WITH_CONTENTS = (list, tuple, dict, str, int, float, complex, np.ndarray, np.generic)
IMMUTABLE = (np.generic, str, bytes, range, slice, np.dtype, frozenset)


@dataclass(eq=False)
class Input:
    source: str  # The dispatcher's variable that is handed to the kernel.
    var: Var
    kind: str
    example: Any
    array: Any = None
    original: str = ""  # The variable with the user's own array, which `source` may be a copy of.
    given: Any = None  # That array in the example call.
    is_specialised: bool = False
    # If a transformation has undone a write to it, the inputs that the writer could see.
    written_beside: list[Input] = dataclasses.field(default_factory=list)
    library: str = ""  # For an array on a GPU. `original` and `given` are then a view of it.
    user_source: str = ""  # For an array on a GPU, the variable with the user's own object.

    @property
    def is_flipped(self) -> bool:
        """Whether the user's array is in Fortran order, so that the kernel gets its transpose."""
        return self.original.endswith(".T")

    @property
    def is_copied(self) -> bool:
        """Whether the kernel reads a copy of the user's array."""
        return bool(self.original) and self.example.size > 0 and not np.may_share_memory(self.example, self.given)

    @property
    def cell(self) -> Cell | None:
        return None if self.array is None else self.array.cell


@dataclass(frozen=True, eq=False)
class Reference:
    """An object that the dispatcher gets with `source`, and that was `example` in the traced call."""

    source: str
    example: Any


def package_of(thing: Any) -> str:
    module = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return str(module).partition(".")[0]


def is_library(thing: Any) -> bool:
    if isinstance(thing, types.FunctionType) and hasattr(thing, "__wrapped__"):  # It may have borrowed its module.
        if str(thing.__globals__.get("__name__")).partition(".")[0] not in LIBRARIES:
            return False
    return isinstance(thing, np.ufunc) or package_of(thing) in LIBRARIES


def table_layout(items: Sequence[Any]) -> tuple[type, Any] | None:
    """For a long list of numbers of one type, or of equal rows of them: that type, and the rows' type."""
    kinds, row_type = {*map(type, items)}, None
    if kinds in ({list}, {tuple}) and len({*map(len, items)}) == 1:
        (row_type,), items = kinds, [*itertools.chain.from_iterable(items)]
        kinds = {*map(type, items)}
    is_table = len(items) > LONG_LIST and kinds in ({int}, {float}, {complex}, {np.float64})
    return (kinds.pop(), row_type) if is_table else None


def is_fixed(value: Any) -> bool:
    """Whether knowing the object's identity is all that a trace needs."""
    if isinstance(value, types.ModuleType | type | enum.Enum | bool | np.bool_ | None) or type(value) is object:
        return True
    if callable(value) and implementation_of(value):
        return True
    if jitclass_of(value):
        return False
    if callable(value) and type(value).__call__ in FUNCTIONS:
        return False  # It may have taken on the name and module of a library function that it wraps.
    # An instance such as a Polynomial is callable too, but has state and no name.
    return callable(value) and is_library(value) and (hasattr(value, "__name__") or hasattr(value, "name"))


def _has_large_array(value: Any, depth: int = 4) -> bool:
    if isinstance(value, list | tuple | dict) and depth:
        items = itertools.islice(value.values() if isinstance(value, dict) else value, LONG_LIST)
        return any(_has_large_array(item, depth - 1) for item in items)
    return type(value) is np.ndarray and value.size >= LARGE_ARRAY


class Reader:
    def __init__(self, history: dict[Any, set[Any]], call: Callable[..., Any], writes: bool) -> None:
        self.history, self.call = history, call  # The history has the small integers met by earlier traces.
        self.steps: list[tuple[str, str]] = []  # (variable, expression), or ("", condition).
        self.writes = writes  # Whether the caller's arrays are changed, or only copies of them.
        self.arity, self.is_large, self.has_boxes = 0, False, False
        # Inputs before this one may be differentiated, so none of them can stand for another array.
        self.first_shared = sys.maxsize
        self.differentiated: set[Var] = set()  # Inputs whose derivatives are taken after the trace has ended.
        self.differentiated_objects: set[int] = set()  # The dataclasses that hold some of those.
        self.objects: dict[str, Any] = {}
        self.inputs: list[Input] = []
        self.values: dict[str, Any] = {}
        self.sources: dict[int, tuple[str, Any]] = {}  # For objects whose attributes are read lazily.
        self.originals: dict[int, Any] = {}
        self.copies: dict[int, tuple[Reference, Any]] = {}  # The user's own containers and partials, by their copies.
        self.stand_ins: dict[int, Any] = {}  # For functions that have no source.
        self.labels: dict[str, str] = {}
        self.apart: list[tuple[Input, Input]] = []  # Those that are guarded against overlap.
        self.containers: list[tuple[Any, Any]] = []

    def refer(self, thing: Any) -> str:
        name = next((name for name, known in self.objects.items() if known is thing), f"c{len(self.objects)}")
        self.objects[name] = thing
        return name

    def guard(self, condition: str) -> None:
        if ("", condition) not in self.steps:
            self.steps.append(("", condition))

    def let(self, expression: str) -> str:
        self.steps.append((f"t{len(self.steps)}", expression))
        return self.steps[-1][0]

    def read(self, value: Any, expression: str, label: str) -> Any:
        """The traced form of `value`, which the dispatcher can get again with `expression`."""
        if expression not in self.values:
            self.values[expression] = self._convert(value, self.let(expression), label)
        return self.values[expression]

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]) -> tuple[Any, Any]:
        """The traced arguments. The dispatcher unpacks the positional ones into a0, a1 and so on."""
        self.arity, self.is_large = len(args), _has_large_array((args, kwargs))
        self.guard(f"[*kwargs] == {self.refer(list(kwargs))}" if kwargs else "not kwargs")
        labels = [*names, *(f"arg{k}" for k in range(len(names), len(args)))]
        positional = tuple(self._convert(value, f"a{k}", labels[k]) for k, value in enumerate(args))
        return positional, {name: self.item(kwargs, "kwargs", name, name) for name in kwargs}

    def item(self, container: Any, source: str, key: Any, label: str) -> Any:
        return self.read(container[key], f"{source}[{key if type(key) is int else self.refer(key)}]", label)

    def _convert(self, value: Any, source: str, label: str) -> Any:
        kind, self.labels[source] = type(value), label
        if isinstance(value, Recorded):
            raise Diverted(value)
        if kind in (np.ndarray, np.memmap):
            return self._array(value, source, label)
        if library := library_of(value):
            return self._device_array(value, source, label, library)
        if kind in (int, float, complex) or isinstance(value, np.number):
            return self._number(value, source, label)
        if isinstance(value, list | tuple | dict) and (
            kind.__module__ in ("builtins", "collections") or hasattr(kind, "_fields")
        ):
            return self._copy_of(value, source, self._container(value, source, label))
        if isinstance(value, np.ndarray | Traced):
            raise TraceError(f"`{label}` is a {kind.__name__}, which is not supported.", "Pass a plain NumPy array.")
        if isinstance(value, list | tuple | dict | set):
            raise TraceError(
                f"`{label}` is a {kind.__name__}, which is not supported.", "Pass a plain list, tuple or dict."
            )
        if isinstance(value, IMMUTABLE) or (isinstance(value, int | float | complex) and not is_fixed(value)):
            self.guard(f"type({source}) is {self.refer(kind)} and {source} == {self.refer(value)}")
        elif kind is types.MethodType:
            parts = (self.read(getattr(value, part), f"{source}.{part}", label) for part in ("__func__", "__self__"))
            return types.MethodType(*parts)
        elif kind is functools.partial:
            self.guard(f"type({source}) is {self.refer(kind)}")
            function, args, keywords = (
                self.read(getattr(value, p), f"{source}.{p}", label) for p in ("func", "args", "keywords")
            )
            return self._copy_of(value, source, functools.partial(self.call, function, *args, **keywords))
        elif kind in _BUILT_IN_METHODS and isinstance(value.__self__, _WITH_CONTENTS):
            self.guard(f"type({source}) is {self.refer(kind)} and {source}.__name__ == {self.refer(value.__name__)}")
            return FUNCTIONS[getattr](self.read(value.__self__, f"{source}.__self__", label), value.__name__)
        elif is_fixed(value):
            self.guard(f"{source} is {self.refer(value)}")
        elif id(value) in self.sources and dataclasses.is_dataclass(value):
            # One occurrence may be differentiated and the other not, so each has its own inputs.
            twin = copy.copy(value)
            self.originals[id(twin)] = value
            return self._convert(twin, source, label)
        elif id(value) in self.sources:
            self.guard(f"{source} is {self.sources[id(value)][0]}")
        else:
            self.guard(f"type({source}) is {self.refer(kind)}")
            self.sources[id(value)] = source, value
        return value

    def _copy_of(self, value: Any, source: str, copied: Any) -> Any:
        self.copies[id(copied)] = Reference(source, value), copied
        return copied

    def _varies(self, key: Any, value: int, limit: int) -> bool:
        seen = self.history.setdefault((key, self.is_large), set())
        seen.add(value)
        return len(seen) > 1 or abs(value) > limit

    def _number(self, value: Any, source: str, label: str) -> Any:
        dtype = supported(type(value))
        if (
            type(value) is int
            and not -(2**63) <= value < 2**63
            or (dtype == INT and not self._varies(label, int(value), SMALL_EXTENT))
        ):
            self.guard(f"type({source}) is {self.refer(type(value))} and {source} == {int(value)}")
            return value
        var = current.extents.symbol(_name(label), int(value)) if dtype == INT else Var(dtype, (), _name(label))
        weak = is_weak(value)
        self.inputs.append(Input(source, var, "python" if weak else "numpy", value))
        return Scalar(use(var), weak)

    def _variable_for(self, stored: Any, dtype: np.dtype, label: str) -> Var:
        self.is_large |= stored.size >= LARGE_ARRAY
        limit = max(SMALL_EXTENT, MEDIUM_EXTENT * self.is_large)
        shape = tuple(
            Poly.of(
                current.extents.symbol(_extent_name(label, axis, stored.ndim), extent, LEAST_EXTENT)
                if extent >= LEAST_EXTENT and self._varies((label, axis), extent, limit)
                else extent
            )
            for axis, extent in enumerate(stored.shape)
        )
        return Var(dtype, shape, _name(label))

    def _device_array(self, value: Any, source: str, label: str, library: str) -> Array:
        self.guard(f"type({source}) is {self.refer(type(value))}")
        user_source, view, original = source, view_of(value), self.let(f"{self.refer(view_of)}({source})")
        source = original if view.flags.c_contiguous else self.let(f"{original}.copy()")
        var = self._variable_for(view, supported(view.dtype), label)
        array = Array(Cell(use(var), source == original, OUTSIDE), var.shape, axes(view.ndim))
        self.inputs.append(
            Input(source, var, "array", view, array, original, view, library=library, user_source=user_source)
        )
        return array

    def _array(self, value: np.ndarray, source: str, label: str) -> Array:
        dtype, original = supported(value.dtype), source
        for earlier in self.inputs[self.first_shared :]:
            if earlier.given is value and (name := earlier.original.removesuffix(".T")):
                self.guard(f"{source} is {name}")
                return earlier.array
        flipped = value.flags.f_contiguous and not value.flags.c_contiguous
        is_plain = type(value) is np.ndarray and value.dtype.isnative and value.flags.aligned
        if flipped or not is_plain or not value.flags.c_contiguous:
            self.guard(f"type({source}) is {self.refer(type(value))} and {source}.dtype == {self.refer(value.dtype)}")
            passed = f"{source}.T" if flipped else source
            source = self.let(
                f"{self.refer(np.asarray)}({passed}, {self.refer(dtype)}, 'C')"
                if is_plain
                else f"{self.refer(np.array)}({passed}, {self.refer(dtype)}, order='C')"
            )
        stored = np.require(value.T if flipped else value, dtype, ["C", "A", "E"])
        var = self._variable_for(stored, dtype, label)
        cell, shape = Cell(use(var), source == original, OUTSIDE), var.shape
        if self.writes and not value.flags.writeable:
            cell.read_only_while = f"not {original}.flags.writeable"
        order = slice(None, None, -1 if flipped else 1)
        array = Array(cell, shape[order], axes(len(shape))[order])
        self.inputs.append(Input(source, var, "array", stored, array, original + ".T" * flipped, value))
        return array

    def _container(self, value: Any, source: str, label: str) -> Any:
        kind = type(value)
        self.guard(f"type({source}) is {self.refer(kind)}")
        if isinstance(value, dict):
            if hasattr(kind, "__missing__"):
                raise TraceError(f"`{label}` is a {kind.__name__}, which is not supported.", "Pass dict(...) of it.")
            self.guard(f"[*{source}] == {self.refer(list(value))}" if value else f"not {source}")
            if any(type(key) is not str for key in value):  # 1 equals 1.0.
                self.guard(f"[*map(type, {source})] == {self.refer([*map(type, value)])}")
            for k, key in enumerate(value):
                if not is_library(type(key)) and not isinstance(key, tuple):  # Its attributes may be read.
                    self.read(key, f"[*{source}][{k}]", f"{label}.key")
            copied = kind((key, self.item(value, source, key, f"{label}[{key!r}]")) for key in value)
        elif kind in (list, tuple) and (layout := table_layout(value)):
            self.guard(f"{self.refer(table_layout)}({source}) == {self.refer(layout)}")
            rows = self.read(
                np.array(value, layout[0]), f"{self.refer(np.array)}({source}, {self.refer(layout[0])})", label
            )
            self.inputs[-1].original = ""
            copied = kind([Rows(rows, layout[0] is not np.float64, (), layout[1])])
        else:
            self.guard(f"len({source}) == {len(value)}")
            items = [self.item(value, source, k, f"{label}[{k}]") for k in range(len(value))]
            copied = items if kind is list else tuple.__new__(kind, items)
        if not isinstance(copied, tuple):
            current.journal.freeze_outside(copied)
            self.containers.append((copied, copied.copy()))
        return copied

    def constant_array(self, data: np.ndarray) -> Var:
        var = Var(data.dtype, tuple(map(Poly.of, data.shape)), "table")
        self.inputs.append(Input(self.refer(data), var, "array", data))
        return var

    def reference(self, thing: Any) -> Reference:
        return Reference(self.source_of(thing), self.originals.get(id(thing), thing))

    def address(self, reference: Reference) -> Atom:
        """An input that is the address of the object, which lives as long as the call."""
        self.inputs.append(Input(self.let(reference.source), Var(INT, name="host"), "object", reference.example))
        return use(self.inputs[-1].var)

    def new_box(self) -> Reference:
        """A list of one item that each call has to itself, for an object that the function makes at run time."""
        self.has_boxes = True
        return Reference(self.let("[None]"), [None])

    def specialise(self, atom: Atom, is_for_message: bool = False) -> Any:
        """The value of a scalar input, which from now on is guarded."""
        known = next((known for known in self.inputs if known.var is atom and known.kind != "array"), None)
        if known is None:
            return None
        if atom in self.differentiated and not is_for_message:
            raise NeedsUnrolling(
                f"this needs the value of `{atom.name}` while compiling, so it has no derivative in it.",
                "Write it with the functions in docs/supported.md, or give it a rule with jitgrad.Primitive.",
            )
        self.guard(f"repr({known.source}) == {self.refer(repr(known.example))}")  # Unlike ==, right for NaN and -0.0.
        known.is_specialised = True
        return known.example

    def example(self, atom: Atom) -> Any:
        """The value of a scalar in the example call, for a message; or "?" if only running would tell."""
        known = current.extents.example(atom) if isinstance(atom, Poly) else self.specialise(atom, is_for_message=True)
        return "?" if known is None else known

    def source_of(self, thing: Any) -> str:
        return self.sources[id(thing)][0] if id(thing) in self.sources else self.refer(thing)

    def label_of(self, thing: Any) -> str:
        return self.labels[self.sources[id(thing)][0]] if id(thing) in self.sources else ""


def _extent_name(label: str, axis: int, rank: int) -> str:
    return f"{_name(label)}_" + {1: ["len"], 2: ["rows", "cols"]}.get(rank, [f"dim{axis}"] * rank)[axis]


def _name(label: str) -> str:
    return "_".join("".join(c if c.isalnum() else " " for c in label).split())
