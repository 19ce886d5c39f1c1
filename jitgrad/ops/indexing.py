"""Reading and writing arrays through index maps.

A map gives one polynomial per axis of the indexed array, in terms of the position (@0, @1, ...) in
the result or in the value written. Slices, transposes, broadcasts, reshapes and gathers are all
maps. Coordinates are in bounds: the tracer has checked them.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.nodes import Attrs, Node, Primitive, defined_by
from jitgrad.ir.poly import AXES, INT, ZERO, Poly, Shape, at, axes, flat_position, look_up, size_of, unravel
from jitgrad.ir.values import Atom, Var, constant
from jitgrad.ops.arithmetic import add, equal, select, subtract
from jitgrad.ops.elementwise import is_value, stretched, uniform_value

_MATRIX = np.arange(12.0).reshape(3, 4) / 7
_REPEATS = np.array([2, 0, 2, 1, 2])


def is_identity(coordinates: Sequence[Poly], shape: Shape, indexed: Shape) -> bool:
    if shape != indexed:
        return False
    return all(c == a or (n == 1 and c == 0) for c, a, n in zip(coordinates, axes(len(shape)), shape, strict=True))


def covers(coordinates: Sequence[Poly], shape: Shape, indexed: Shape) -> bool:
    """Whether the map plainly reaches every element."""
    extents = dict(zip(axes(len(shape)), shape, strict=True))
    return all(n == 1 or extents.pop(c, None) == n for c, n in zip(coordinates, indexed, strict=True))


def inverse(coordinates: Sequence[Poly], shape: Shape, indexed: Shape) -> Shape | None:
    """The map back, if this one is a transposition or a reshape."""
    own, theirs = axes(len(shape)), axes(len(indexed))
    if Counter(zip(coordinates, indexed, strict=True)) == Counter(zip(own, shape, strict=True)):
        return tuple(theirs[coordinates.index(axis)] for axis in own)
    if size_of(shape) == size_of(indexed) and flat_position(coordinates, indexed) == flat_position(own, shape):
        return unravel(flat_position(theirs, indexed), shape)
    return None


def _rank_error(node: Node, coordinates: Sequence[Poly]) -> str | None:
    return None if len(coordinates) == len(node.inputs[0].shape) else "needs one coordinate per axis"


class _Source(Primitive):
    """An array made from nothing but a shape."""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(attrs.get("dtype", INT), attrs["shape"]),)

    def work(self, node: Node) -> Atom:
        return 0


class _Empty(_Source):
    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        return None if attrs["shape"] else constant(0, attrs["dtype"])

    def evaluate(self, node: Node, machine: Any) -> Any:
        return np.zeros(machine.shape(node.outputs[0].shape), node.outputs[0].dtype)

    def lower(self, node: Node, memory: Any) -> None:
        memory.define_undefined(node.outputs[0])

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda x: update(empty(x.shape, x.dtype), x, (2 - axes(2)[0], axes(2)[1])), _MATRIX


class _Tabulate(_Source):
    """tabulate(p): the value of a polynomial at every position."""

    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        uniform = inputs[0].leaves.isdisjoint(AXES) and not any(leaf.shape for leaf in inputs[0].leaves)
        return stretched(inputs[0], attrs["shape"]) if uniform else None

    def evaluate(self, node: Node, machine: Any) -> Any:
        return machine.grid(node.inputs, node.outputs[0].shape)[0][()]

    def element(self, node: Node, read: Callable[..., Atom], position: Sequence[Atom]) -> Atom:
        return read(node.inputs[0], position)

    def source(self, node: Node, emitter: Any) -> str:
        shape = node.outputs[0].shape
        return emitter.over_lanes(node.inputs[0], shape[0]) if shape else emitter.expression(node.inputs[0])

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda x: tabulate(3 * axes(2)[0] - axes(2)[1] // 2, x.shape), _MATRIX


class _Index(Primitive):
    """index(x, *coordinates)[position] = x[coordinates(position)]"""

    is_linear = takes_complex = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, attrs["shape"]),)

    def type_error(self, node: Node) -> str | None:
        return _rank_error(node, node.inputs[1:])

    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        x, *coordinates = inputs
        if is_identity(coordinates, attrs["shape"], x.shape):
            return x
        if (scalar := uniform_value(x)) is not x:
            return stretched(scalar, attrs["shape"])
        if table := defined_by(x, TABULATE):
            return tabulate(at(table.inputs, coordinates)[0], attrs["shape"])
        return None

    def evaluate(self, node: Node, machine: Any) -> Any:
        shape = node.outputs[0].shape
        picked = np.asarray(machine(node.inputs[0]))[machine.grid(node.inputs[1:], shape)]
        return np.broadcast_to(picked, machine.shape(shape))[()]

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return index(tangents[0], node.inputs[1:], node.outputs[0].shape)

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        adjoints.add_at(node.inputs[0], cotangent, node.inputs[1:])

    def element(self, node: Node, read: Callable[..., Atom], position: Sequence[Atom]) -> Atom:
        return read(node.inputs[0], [read(coordinate, position) for coordinate in node.inputs[1:]])

    def source(self, node: Node, emitter: Any) -> str:
        x, *lane = node.inputs
        if lane:
            return f"{emitter.operand(x)}[{emitter.listed(lane)}]"
        return f"in_every_lane({emitter.listed([x, *node.outputs[0].shape])})"

    def work(self, node: Node) -> Atom:
        return 0

    def samples(self) -> Iterable[tuple[Any, ...]]:
        i, j = axes(2)
        yield lambda x: index(x, (2 - j, 2 * i + 1), (Poly.of(2), Poly.of(3))), _MATRIX
        yield lambda x, rows: index(x, (look_up(rows, [i]), ZERO), (*rows.shape, Poly.of(2))), _MATRIX, _REPEATS


class _Write(Primitive):
    """The array inputs[0] with inputs[1] written at the coordinates inputs[2:]."""

    is_linear = takes_complex = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, inputs[0].shape, getattr(inputs[0], "name", "")),)

    def type_error(self, node: Node) -> str | None:
        same = node.inputs[0].dtype == node.inputs[1].dtype
        return _rank_error(node, node.inputs[2:]) if same else "the value has another dtype"

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        x, value = (tangents[k] or zeros_like(node.inputs[k]) for k in (0, 1))
        return emit(self, x, value, *node.inputs[2:], **node.attrs)

    def lower(self, node: Node, memory: Any) -> None:
        x, value, *coordinates = node.inputs
        target = memory.take(x)

        def write(position: Shape) -> None:
            place = [memory.read(coordinate, position) for coordinate in coordinates]
            target.store(place, memory.read(value, position), add if self is ADD_AT else None)

        memory.nest(value.shape, write, in_order=not node.attrs.get("unique", True))
        memory.define(node.outputs[0], target)

    def work(self, node: Node) -> Atom:
        return size_of(node.inputs[1].shape)


class _Update(_Write):
    """Unless `unique`, coordinates may repeat, and then the last write wins."""

    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        x, value, *coordinates = inputs
        if is_identity(coordinates, value.shape, x.shape):
            return value

        def is_old_value(atom: Atom) -> bool:
            read = defined_by(atom, INDEX)
            return read is not None and read.inputs == (x, *coordinates) and atom.shape == value.shape

        if is_old_value(value):
            return x
        step = defined_by(value, add) or defined_by(value, subtract)
        if step and attrs["unique"] and is_old_value(step.inputs[0]):
            change = step.inputs[1] if step.op is add else -step.inputs[1]
            return add_at(x, stretched(change, value.shape), coordinates)
        return None

    def evaluate(self, node: Node, machine: Any) -> Any:
        result = np.array(machine(node.inputs[0]))
        result[machine.grid(node.inputs[2:], node.inputs[1].shape)] = machine(node.inputs[1])
        return result[()]

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        x, value, *coordinates = node.inputs
        if adjoints.wants(value):
            share = index(cotangent, coordinates, value.shape)
            if not node.attrs["unique"]:
                order = numbered(value.shape)
                winners = update(empty(x.shape, INT), order, coordinates, unique=False)
                share = select(equal(index(winners, coordinates, value.shape), order), share, 0)
            adjoints.add(value, share, discards=not node.attrs["unique"])
        if adjoints.wants(x):
            adjoints.add(x, update(cotangent, zeros_like(value), coordinates, **node.attrs), discards=True)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        (i,) = axes(1)
        yield lambda x, v: update(x, v, (i, i + 1)), _MATRIX, np.array([5.0, 6.0, 7.0])
        yield lambda x, v, k: update(x, v, (look_up(k, [i]), ZERO), unique=False), _MATRIX, np.arange(5.0), _REPEATS


class _AddAt(_Write):
    """Values at repeated coordinates add up."""

    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        x, value, *coordinates = inputs
        if is_value(value, 0):
            return x
        return x + value if is_identity(coordinates, value.shape, x.shape) else None

    def evaluate(self, node: Node, machine: Any) -> Any:
        result = np.array(machine(node.inputs[0]))
        np.add.at(result, machine.grid(node.inputs[2:], node.inputs[1].shape), machine(node.inputs[1]))
        return result

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        x, value, *coordinates = node.inputs
        if adjoints.wants(value):
            adjoints.add(value, index(cotangent, coordinates, value.shape))
        adjoints.add(x, cotangent)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield lambda x, v, k: add_at(x, v, (look_up(k, axes(1)), ZERO)), _MATRIX, np.arange(5.0), _REPEATS


EMPTY, TABULATE, INDEX = _Empty("empty"), _Tabulate("tabulate"), _Index("index")
UPDATE, ADD_AT = _Update("update"), _AddAt("add_at")


def empty(shape: Shape, dtype: np.dtype) -> Atom:
    return emit(EMPTY, shape=shape, dtype=dtype)


def zeros_like(x: Atom) -> Atom:
    return stretched(constant(0, x.dtype), x.shape)


def tabulate(value: Poly, shape: Shape) -> Atom:
    return emit(TABULATE, value, shape=shape)


def index(x: Atom, coordinates: Iterable[Poly], shape: Shape) -> Atom:
    return emit(INDEX, x, *coordinates, shape=shape)


def update(x: Atom, value: Atom, coordinates: Iterable[Poly], unique: bool = True) -> Atom:
    return emit(UPDATE, x, value, *coordinates, unique=unique)


def add_at(x: Atom, value: Atom, coordinates: Iterable[Poly]) -> Atom:
    return emit(ADD_AT, x, value, *coordinates)


def row(x: Atom, position: Poly) -> Atom:
    return index(x, (position, *axes(len(x.shape) - 1)), x.shape[1:])


def numbered(shape: Shape, start: Poly = ZERO) -> Atom:
    """Consecutive integers, in row-major order."""
    return tabulate(start + flat_position(axes(len(shape)), shape), shape)


def starts(atoms: Sequence[Atom]) -> list[Poly]:
    """Where each array starts when they are laid end to end, and then the total size."""
    return list(itertools.accumulate((size_of(atom.shape) for atom in atoms), initial=ZERO))


def end_to_end(parts: Sequence[Atom]) -> Atom:
    """All the elements, in one array of one axis."""
    *offsets, total = starts(parts)
    if len(parts) == 1:
        return index(parts[0], unravel(axes(1)[0], parts[0].shape), (total,))
    whole = empty((total,), parts[0].dtype)
    for start, part in zip(offsets, parts, strict=True):
        whole = update(whole, part, [start + flat_position(axes(len(part.shape)), part.shape)])
    return whole
