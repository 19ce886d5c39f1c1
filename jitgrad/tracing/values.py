"""Traced scalars and arrays. A value that is known while tracing stays a plain Python or NumPy number.

Each allocation is a `Cell` that holds its current value; an `Array` is a cell seen through an
index map, so views alias as they do in NumPy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import INT, Poly, Shape, at, axes
from jitgrad.ir.values import PYTHON_TYPES, Atom, value_of
from jitgrad.ops.arithmetic import cast, less_equal
from jitgrad.ops.indexing import index, update
from jitgrad.tracing.state import NeedsUnrolling, current, require
from jitgrad.tracing.table import ATTRIBUTES, FUNCTIONS

NUMBERS = (bool, int, float, complex, np.number, np.bool_)


class CellState(dict[str, Any]):
    """A dict, so that the journal can treat it like any other."""

    name = ""  # The first variable that was assigned the array.


class Derivation(NamedTuple):
    """NumPy makes an array with `function(source, shape)`, which may return a view."""

    source: Array
    function: Callable[[np.ndarray, tuple[int, ...]], np.ndarray]
    depends_on_strides: bool = True


class Cell:
    """`rivals` may or may not be the same memory, depending on the path; writing one spoils the others."""

    is_merged = False  # It is the result of a branch or a loop.
    layout: Any = None  # For a merged cell, if layouts are tracked.
    derivation: Derivation | None = None

    def __init__(self, value: Atom, row_major: bool = True, time: int | None = None) -> None:
        self.state = current.journal.adopt(CellState(value=value, spoiled=False), time)
        self.state.name = getattr(value, "name", "") * (time is not None)
        self.row_major = row_major or len(value.shape) < 2  # Known to be laid out so in NumPy too.
        self.serial, self.loop_indices = next(current.journal.clock) + 1, current.loop_indices
        self.rivals: set[Cell] = set()
        self.read_only_while = ""  # For a read-only argument, the guard that says so.

    def read(self) -> Atom:
        if self.state["spoiled"]:
            raise NeedsUnrolling(
                "an array was written that may or may not share memory with the one read here, "
                "depending on the path taken or on memory layout.",
                "Use .copy() where one array is bound to a second name, or assign into it with `a[:] = b`.",
            )
        return self.state["value"]

    def write(self, value: Atom) -> None:
        if self.read_only_while:
            current.outside.guard(self.read_only_while)
            raise ValueError("assignment destination is read-only")
        self.set("value", value)
        for rival in self.rivals:
            rival.set("spoiled", True)

    def set(self, key: str, value: Any) -> None:
        current.journal.touch(self.state)
        self.state[key] = value

    def may_be(self, other: Cell | None) -> bool:
        # An older cell forgets the rivals that a pass through a loop has made, but they remember it.
        return other is self or other in self.rivals or (other is not None and self in other.rivals)

    def rival(self, *others: Cell) -> None:
        for other in others:
            if other is not self:
                self.rivals.add(other)
                other.rivals.add(self)
                current.journal.entangled.update((self, other))


def _dispatch(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: FUNCTIONS[function](*(operands[::-1] if reflected else operands))


class Traced:
    """Operators and attributes go through the table, so library code can be written as NumPy code."""

    dtype: np.dtype
    extents: Shape
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # So that `np.float64(2) * traced` comes to us.

    def __getattr__(self, name: str) -> Any:
        if name in ATTRIBUTES:
            return ATTRIBUTES[name](self)
        if hasattr(np.ndarray, name) and not name.startswith("__"):
            raise TraceError(f"the array attribute `{name}` is not supported.", "Write it with supported functions.")
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __bool__(self) -> bool:
        return bool(concrete(self))

    def __index__(self) -> int:
        return operator.index(concrete(self))

    def __float__(self) -> float:
        return float(concrete(self))

    def __complex__(self) -> complex:
        return complex(concrete(self))

    def __format__(self, spec: str) -> str:
        return format(concrete(self), spec)

    def __str__(self) -> str:
        return str(concrete(self))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(concrete(self))

    def __len__(self) -> int:
        return concrete(FUNCTIONS[len](self))

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return FUNCTIONS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        FUNCTIONS[operator.setitem](self, key, value)

    if TYPE_CHECKING:  # The operators are attached below.

        def _binary(self, other: Any) -> Any: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __and__ = __or__ = __lt__ = __le__ = __gt__ = __ge__ = _binary


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(Traced, f"__{_name}__", _dispatch(getattr(operator, f"__{_name}__")))
    setattr(Traced, f"__r{_name}__", _dispatch(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Traced, f"__i{_name}__", _dispatch(getattr(operator, f"__i{_name}__")))
for _name in "neg pos abs invert lt le gt ge eq ne".split():
    setattr(Traced, f"__{_name}__", _dispatch(getattr(operator, _name)))


class Scalar(Traced):
    """A Python number if `weak`, otherwise a NumPy scalar."""

    extents = ()

    def __init__(self, atom: Atom, weak: bool, boxes: Iterable[Cell] = ()) -> None:
        self.atom, self.dtype, self.weak = atom, atom.dtype, weak
        self.boxes = set(boxes)  # 0-d arrays that this is on some paths, and that `+=` would then change.

    def convert(self, dtype: np.dtype) -> Atom:
        """Return the operand for this value as a `dtype`. A Python int must fit in it, as NumPy requires."""
        atom = self.atom
        if self.weak and self.dtype == INT and dtype.kind in "iu" and dtype != INT:
            low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(INT).max)
            if not current.bounds.prove_within(current.bounds.infer(atom), low, high):
                message = f"Python integer {{}} out of bounds for {dtype}"
                require(less_equal(low, atom) & less_equal(atom, high), OverflowError, message, atom)
        return cast(atom, dtype)


class Array(Traced):
    def __init__(self, cell: Cell, extents: Shape, coordinates: Shape, writeable: bool = True) -> None:
        self.cell, self.extents, self.coordinates, self.writeable = cell, extents, coordinates, writeable
        self.dtype = cell.state["value"].dtype

    @staticmethod
    def new(atom: Atom, row_major: bool = True) -> Array:
        return Array(Cell(atom, row_major), atom.shape, axes(len(atom.shape)))

    @property
    def atom(self) -> Atom:
        return index(self.cell.read(), self.coordinates, self.extents)

    @property
    def is_row_major(self) -> bool:
        """Whether the axes are surely in C order in memory, so that results made from this are too."""
        moving = [leaf.key for c in self.coordinates for leaf in sorted(c.leaves, key=lambda f: f.key) if leaf.key[0]]
        return len(self.extents) < 2 or (self.cell.row_major and moving == sorted(moving))

    def view(self, extents: Shape, coordinates: Shape, writeable: bool = True) -> Array:
        return Array(self.cell, extents, at(self.coordinates, coordinates), self.writeable and writeable)

    def mark_possible_view(self, source: Array, derivation: Derivation | None) -> Array:
        """Return this new array, marked as one that may be a view of `source` in NumPy."""
        self.cell.rival(source.cell, *source.cell.rivals)
        self.cell.derivation = derivation
        return self

    def write(self, value: Atom, unique: bool = True) -> None:
        """Store a value that already has this array's shape and dtype."""
        if not self.writeable:
            raise ValueError("assignment destination is read-only")
        self.cell.write(update(self.cell.read(), value, self.coordinates, unique))


def scalar(atom: Atom, weak: bool = False) -> Any:
    value = value_of(atom)
    return Scalar(atom, weak) if value is None else value.item() if weak else value


def result(atom: Atom, row_major: bool = True) -> Any:
    """What a NumPy function returns: a new array, or a scalar if there are no axes."""
    return Array.new(atom, row_major) if atom.shape else scalar(atom)


def is_weak(value: Any) -> bool:
    return value.weak if isinstance(value, Scalar) else type(value) in PYTHON_TYPES.values()


def integer(extent: Poly) -> Any:
    return scalar(current.extents.canonical(extent), weak=True)


def concrete(value: Any) -> Any:
    """The plain value, at the price of a guard. Tuples, lists and slices are made plain throughout."""
    if type(value) in (tuple, list):
        return type(value)(map(concrete, value))
    if isinstance(value, slice):
        return slice(*concrete((value.start, value.stop, value.step)))
    if not isinstance(value, Traced):
        return current.outside.pin(value)
    atom = value.atom
    known: Any
    if atom.dtype == INT and not atom.shape:
        known = current.extents.specialise(atom)
    else:
        known = current.constants.get(atom, value_of(atom))
        known = current.outside.specialise(atom) if known is None else known
    if known is None:
        raise NeedsUnrolling(
            "this needs a value that is known while compiling, but the value depends on data or on a loop's index.",
            "Pass it as an integer argument, or keep the data in arrays and index those.",
        )
    known = np.array(known, value.dtype)
    return known if isinstance(value, Array) else known.item() if is_weak(value) else known[()]
