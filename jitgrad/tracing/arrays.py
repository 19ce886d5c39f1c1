"""Turn what users pass as array arguments into IR operands: conversion, promotion and broadcasting."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.cost import is_small
from jitgrad.ir.poly import INT, ONE, ZERO, Poly, Shape, axes
from jitgrad.ir.values import PYTHON_TYPES, Atom, constant
from jitgrad.ops.arithmetic import cast, equal
from jitgrad.ops.indexing import empty, index, update
from jitgrad.tracing.foreign import is_array_like, not_numpy
from jitgrad.tracing.state import NeedsUnrolling, current, require
from jitgrad.tracing.values import NUMBERS, Array, Scalar, Traced, is_weak

INLINE_CONSTANT = 16


@dataclass(frozen=True, eq=False)
class Rows:
    """Stands in a list for a run of items whose number is not known while tracing."""

    array: Array
    weak: bool = False  # The items are Python numbers.
    recent: Sequence[Any] = ()  # The list's last few items, where they are known apart from the array.
    row_type: Any = None  # list or tuple, if each item is one of those, with numbers in it.


@dataclass(frozen=True, eq=False)
class Pending:
    """Stands in a list for what earlier iterations of a loop have appended."""

    recent: Sequence[Any]
    owner: list[Any]


def has_runs(items: Iterable[Any]) -> bool:
    return any(isinstance(item, Rows | Pending) for item in items)


def recent_items(items: Sequence[Any]) -> list[Any]:
    """As many items from the end of a list as are known one by one."""
    runs = [k for k, item in enumerate(items) if isinstance(item, Rows | Pending)]
    return [*items[runs[-1]].recent, *items[runs[-1] + 1 :]] if runs else list(items)


def kind_of_items(items: Iterable[Any]) -> tuple[bool, Any]:
    """The `weak` and `row_type` of a run with these items."""
    weak, row_types = True, set()
    for item in items:
        is_row = type(item) in (list, tuple)
        weak &= item.weak if isinstance(item, Rows) else kind_of_items(item)[0] if is_row else is_weak(item)
        row_types.add(item.row_type if isinstance(item, Rows) else type(item) if is_row else None)
    return weak, row_types.pop() if len(row_types) == 1 else None


def supported(dtype: Any) -> np.dtype:
    return _supported(np.dtype(dtype.name if type(dtype).__module__.startswith("numba") else dtype))


@functools.lru_cache(maxsize=64)
def _supported(dtype: np.dtype) -> np.dtype:
    dtype = dtype.newbyteorder("=")
    if dtype.kind not in "biu" and dtype not in (np.float32, np.float64, np.complex64, np.complex128):
        raise TraceError(
            f"the dtype {dtype} is not supported.",
            "Use bool, an integer type, float32, float64, complex64 or complex128.",
        )
    return np.dtype(dtype.name)


def refuse_array_like(value: Any) -> None:
    """For where NumPy or Python would convert it. Its contents would be fixed at those of the traced call."""
    if is_array_like(value) and not isinstance(value, Traced):
        raise not_numpy(value, current.outside.label_of(value))


def asarray(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if isinstance(value, Scalar):
        return Array.new(value.atom)
    if isinstance(value, NUMBERS):
        return Array.new(constant(value, supported(np.asarray(value).dtype)))
    if isinstance(value, list | tuple) and not _is_plain(value):
        return Array.new(stack_items(value))
    if hasattr(value, "as_array"):
        return value.as_array()
    refuse_array_like(value)
    if not isinstance(value, list | tuple | range | np.ndarray):
        raise TraceError(f"cannot use a {type(value).__name__} as an array.", "Convert it with np.asarray beforehand.")
    return constant_array(np.array(value))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, NUMBERS)


def constant_array(data: np.ndarray) -> Array:
    dtype, shape = supported(data.dtype), tuple(map(Poly.of, data.shape))
    if not shape:
        return Array.new(constant(data, dtype))
    if is_small(shape, INLINE_CONSTANT) and data.size:
        atom = empty(shape, dtype)
        for position in np.ndindex(data.shape):
            atom = update(atom, constant(data[position], dtype), map(Poly.of, position))
    else:
        atom = current.outside.constant_array(np.array(data, dtype, order="C"))
    current.constants[atom] = data.copy()
    return Array.new(atom, data.flags.c_contiguous)


def stack_items(items: Sequence[Any]) -> Atom:
    """The items of a list as one array, along a new first axis."""
    if any(isinstance(item, Pending) for item in items):
        raise unfinished_list()
    parts = [item.array if isinstance(item, Rows) else with_leading_axis(asarray(item)) for item in items]
    return concatenate(parts, 0)


def unfinished_list() -> TraceError:
    return NeedsUnrolling(
        "inside a loop that appends to a list, only `items[-1]` to `items[-3]` can be read, "
        "and only if the list had them before the loop.",
        "Allocate an array before the loop and assign its rows.",
    )


def with_leading_axis(x: Array) -> Array:
    return x.view((ONE, *x.extents), axes(len(x.extents) + 1)[1:])


def concatenate(parts: Sequence[Array], axis: int) -> Atom:
    first = parts[0].extents
    if any(len(part.extents) != len(first) for part in parts):
        raise ValueError("all the input arrays must have the same number of dimensions")
    dtype = np.result_type(*(part.dtype for part in parts))
    total = sum((part.extents[axis] for part in parts), ZERO)
    joined, start = empty((*first[:axis], total, *first[axis + 1 :]), dtype), ZERO
    for part in parts:
        shape = (*first[:axis], part.extents[axis], *first[axis + 1 :])
        require_same(part.extents, shape, "arrays of shapes {} and {} cannot be joined")
        place = [c + start if k == axis else c for k, c in enumerate(axes(len(shape)))]
        joined = update(joined, cast(index(part.atom, axes(len(shape)), shape), dtype), place)
        start += part.extents[axis]
    return joined


def as_operand(value: Any) -> Any:
    return value if isinstance(value, (Traced, *NUMBERS)) else asarray(value)


def extents_of(value: Any) -> Shape:
    return getattr(as_operand(value), "extents", ())


def dtype_of(value: Any) -> np.dtype:
    return value.dtype if isinstance(value, Traced) else np.asarray(value).dtype


def promoted(*values: Any) -> np.dtype:
    """The common dtype by NumPy 2's rules, in which Python numbers adapt to the rest."""
    return np.result_type(*(python_type(v)() if is_weak(v) else dtype_of(v) for v in values))


def python_type(value: Any) -> type:
    """Of a traced or plain Python number."""
    return PYTHON_TYPES[value.dtype.kind] if isinstance(value, Scalar) else type(value)


def atom_of(value: Any, dtype: np.dtype | None = None, shape: Shape = ()) -> Atom:
    """The operand for a value, converted to `dtype`. An array is broadcast to `shape`, if given."""
    value = as_operand(value)
    dtype = supported(dtype_of(value) if dtype is None else dtype)
    if isinstance(value, Array) and value.extents and shape:
        value = broadcast(value, shape)
    if isinstance(value, Traced):
        return value.convert(dtype) if isinstance(value, Scalar) else cast(value.atom, dtype)
    return constant(np.array(value, dtype) if type(value) is int else value, dtype)


def poly_of(value: Any) -> Poly:
    if not isinstance(value, Traced):
        refuse_array_like(value)
        return Poly.of(operator.index(value))
    if value.extents or value.dtype.kind not in "iub":
        raise TypeError(f"a {value.dtype} {'array' if value.extents else 'value'} cannot be interpreted as an integer")
    return current.extents.canonical(cast(value.atom, INT))


def is_one(extent: Poly) -> bool:
    return current.extents.example(extent) == 1 and bool(current.extents.is_zero(extent - 1))


def mismatch(template: str, *shapes: Shape) -> tuple[Any, ...]:
    """The arguments that make `require` report these shapes."""
    blanks = (f"({', '.join(['{}'] * len(shape))}{',' * (len(shape) == 1)})" for shape in shapes)
    return ValueError, template.format(*blanks), *(extent for shape in shapes for extent in shape)


def fail(kind: type[Exception], template: str, *values: Poly) -> Exception:
    """An error for something that is wrong in the example call."""
    shown = (current.extents.specialise(value) for value in values)
    return kind(template.format(*("?" if value is None else value for value in shown)))


def require_equal(a: Poly, b: Poly, *complaint: Any) -> None:
    same = current.extents.is_zero(a - b)
    if same is None:
        require(equal(a, b), *complaint)
    elif not same:
        raise fail(*complaint)


def require_same(a: Shape, b: Shape, template: str, shown: tuple[Shape, Shape] | None = None) -> None:
    for pair in zip(a, b, strict=True):
        require_equal(*pair, *mismatch(template, *(shown or (a, b))))


def broadcast_shapes(*shapes: Shape) -> Shape:
    common: Shape = ()
    for shape in shapes:
        complaint = mismatch("operands could not be broadcast together with shapes {} {}", common, shape)
        rank = max(len(common), len(shape))
        merged = []
        for a, b in zip(*((ONE,) * (rank - len(s)) + s for s in (common, shape)), strict=True):
            if a == b or b == 1 or (a != 1 and is_one(b)):
                merged.append(a)
            elif is_one(a):
                merged.append(b)
            else:
                require_equal(a, b, *complaint)
                merged.append(a if current.extents.example(a) is not None else b)
        common = tuple(map(current.extents.canonical, merged))
    return common


def broadcast(x: Array, shape: Shape) -> Array:
    """A view with exactly these extents. Leading axes of length 1 may be dropped, as in assignment."""
    if x.extents == shape:
        return x
    complaint = mismatch("could not broadcast input array from shape {} into shape {}", x.extents, shape)
    surplus = max(len(x.extents) - len(shape), 0)
    targets = [*[(ONE, ZERO)] * surplus, *zip(shape, axes(len(shape)), strict=True)]
    coordinates = []
    for extent, (target, axis) in zip(x.extents, targets[len(targets) - len(x.extents) :], strict=True):
        stretches = extent == 1 or (current.extents.canonical(extent - target) != 0 and is_one(extent))
        if not stretches:
            require_equal(extent, target, *complaint)
        coordinates.append(ZERO if stretches else axis)
    return x.view(shape, tuple(coordinates), writeable=False)


def all_row_major(values: Iterable[Any]) -> bool:
    return all(value.is_row_major for value in values if isinstance(value, Array))
