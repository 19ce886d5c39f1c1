"""Shapes and views."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jitgrad.errors import TraceError
from jitgrad.ir.poly import AXES, ONE, ZERO, Poly, Shape, axes, flat_position, size_of, unravel
from jitgrad.library.creation import shape_of
from jitgrad.tracing import arrays, sequences
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import ATTRIBUTES, FUNCTIONS, implements
from jitgrad.tracing.values import Array, Derivation, Scalar, concrete, integer


def axis_number(axis: Any, rank: int) -> int:
    return normalize_axis_index(operator.index(axis), rank)


def axis_numbers(axis: Any, rank: int) -> tuple[int, ...]:
    """Any `axis` argument as a tuple; None means all."""
    if axis is None:
        return tuple(range(rank))
    return normalize_axis_tuple(axis.as_range() if isinstance(axis, sequences.Range) else concrete(axis), rank)


def on_axis(a: Any, axis: Any) -> tuple[Array, int]:
    """The array and axis for a function that works along one axis, or on the flattened array if that is None."""
    if axis is None:
        return ravel(a), 0
    return asarray(a), axis_number(axis, ndim(a))


def listed(value: Any) -> list[Any]:
    """The items of an argument that is one value or a sequence of them."""
    return sequences.items_of(value) if isinstance(value, list | tuple) or ndim(value) else [value]


@implements(np.shape)
def shape(a: Any) -> tuple[Any, ...]:
    return tuple(map(integer, arrays.extents_of(a)))


@implements(np.ndim)
def ndim(a: Any) -> int:
    return len(arrays.extents_of(a))


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    extents = arrays.extents_of(a)
    return integer(size_of(extents[k] for k in axis_numbers(axis, len(extents))))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    if isinstance(a, Scalar):
        return a
    a = asarray(a)
    rank = len(a.extents)
    order = tuple(reversed(range(rank))) if axes is None else axis_numbers(axes, rank)
    if len(order) != rank:
        raise ValueError("axes don't match array")
    return a.view(tuple(a.extents[k] for k in order), tuple(Poly.of(AXES[order.index(k)]) for k in range(rank)))


@implements(method="transpose")
def transpose_method(a: Any, *axes: Any) -> Any:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    source, destination = axis_numbers(source, ndim(a)), axis_numbers(destination, ndim(a))
    order = [axis for axis in range(ndim(a)) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


@implements(np.swapaxes, method="swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    order = list(range(ndim(a)))
    first, second = axis_number(axis1, len(order)), axis_number(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    return swapaxes(x, -1, -2)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    axis, start = axis_number(axis, ndim(a)), start + ndim(a) * (operator.index(start) < 0)
    return moveaxis(a, axis, start - (axis < start))


ATTRIBUTES.update(shape=shape, ndim=ndim, size=size, T=transpose, mT=matrix_transpose)


def _new_shape(wanted: Any, old: Shape) -> Shape:
    parts = listed(wanted)
    unknown = [k for k, part in enumerate(parts) if poly_of(part) == -1]
    if len(unknown) > 1:
        raise ValueError("can only specify one unknown dimension")
    new = list(shape_of([1 if k in unknown else part for k, part in enumerate(parts)]))
    if unknown:
        rest, given = list(map(current.extents.canonical, old)), []
        for extent in new:  # Cancel equal extents, which polynomial division would not.
            if extent in rest:
                rest.remove(extent)
            else:
                given.append(extent)
        new[unknown[0]] = size_of(rest) // size_of(given)
    complaint = f"cannot reshape array of size {{}} into shape ({', '.join(['{}'] * len(new))})"
    arrays.require_equal(size_of(old), size_of(new), ValueError, complaint, size_of(old), *map(poly_of, parts))
    return tuple(new)


def _regrouped(old: Shape, new: Shape) -> Shape:
    """Where each position of `new` lies in `old`. Axes that the two share at either end stay plain."""
    sources, targets = ([k for k, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    position, coordinates = axes(len(new)), [ZERO] * len(old)
    for end in (0, -1):
        while sources and targets and current.extents.canonical(old[sources[end]] - new[targets[end]]) == 0:
            coordinates[sources.pop(end)] = position[targets.pop(end)]
    flat = flat_position((position[k] for k in targets), tuple(new[k] for k in targets))
    for k, coordinate in zip(sources, unravel(flat, tuple(old[k] for k in sources)), strict=True):
        coordinates[k] = coordinate
    return tuple(coordinates)


def _is_contiguous(a: Array) -> bool:
    """Whether NumPy's array is surely one run of memory in C order."""
    stored = a.cell.state["value"].shape
    start = flat_position(a.coordinates, stored) - flat_position(axes(len(a.extents)), a.extents)
    fixed = {axis: ZERO for axis, extent in zip(AXES, a.extents, strict=False) if extent == 1}
    return a.cell.row_major and current.extents.canonical(start.substitute(fixed)).leaves.isdisjoint(AXES)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Array:
    a = asarray(a)
    if order == "F":
        return transpose(reshape(transpose(a), listed(shape)[::-1]))
    if order != "C":
        raise TraceError(f"order={order!r} depends on memory layout.", 'Use order="C" or order="F".')
    new = _new_shape(shape, a.extents)
    view = a.view(new, _regrouped(a.extents, new))
    return view if _is_contiguous(a) or len(a.extents) < 2 else view_or_copy(view, Derivation(a, np.reshape))


def view_or_copy(view: Array, derivation: Derivation | None = None) -> Array:
    """NumPy's choice depends on strides that are not tracked, so neither may be relied on."""
    return Array.new(view.atom, row_major=False).mark_possible_view(view, derivation)


@implements(method="reshape")
def reshape_method(a: Any, *shape: Any, order: str = "C") -> Array:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order)


@implements(np.ravel, method="ravel")
def ravel(a: Any, order: Any = "C") -> Array:
    a = asarray(a)
    flat = reshape(a, -1, order)
    is_settled = flat.cell is not a.cell or _is_contiguous(transpose(a) if order == "F" else a)
    return flat if is_settled else view_or_copy(flat, Derivation(a, lambda source, _: np.ravel(source, order)))


def flat_view(a: Array) -> Array:
    """The elements in C order. It is a view whatever the layout, which `ravel` is not."""
    length = (size_of(a.extents),)
    return a.view(length, _regrouped(a.extents, length))


@implements(method="flatten")
def flatten(a: Any, order: str = "C") -> Array:
    return Array.new(reshape(a, -1, order).atom)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Array:
    rank = ndim(a) + (len(axis) if isinstance(axis, list | tuple) else 1)
    added = axis_numbers(axis, rank)
    return asarray(a)[(*(None if k in added else slice(None) for k in range(rank)), ...)]


@implements(np.squeeze, method="squeeze")
def squeeze(a: Any, axis: Any = None) -> Array:
    a = asarray(a)
    dropped = axis_numbers(axis, len(a.extents))
    if axis is None:
        dropped = tuple(k for k in dropped if concrete(integer(a.extents[k]) == 1))
    for k in dropped:
        arrays.require_equal(a.extents[k], ONE, ValueError, "cannot squeeze out an axis whose size is not one")
    return a[(*(0 if k in dropped else slice(None) for k in range(len(a.extents))), ...)]


def at_least(rank: int, a: Any) -> Array:
    a = asarray(a)
    if len(a.extents) >= rank:
        return a
    return at_least(2, a)[..., None] if rank == 3 else at_least(rank, arrays.with_leading_axis(a))


def _each_at_least(rank: int) -> Callable[..., Any]:
    return lambda *arys: at_least(rank, *arys) if len(arys) == 1 else tuple(at_least(rank, a) for a in arys)


FUNCTIONS.update({getattr(np, f"atleast_{rank}d"): _each_at_least(rank) for rank in (1, 2, 3)})


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Array:
    if ndim(array) > len(target := shape_of(shape)):
        raise ValueError("the array has more dimensions than the shape it is broadcast to")
    return arrays.broadcast(asarray(array), target).view(target, axes(len(target)), writeable=False)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    common = arrays.broadcast_shapes(*map(arrays.extents_of, args))
    return tuple(arrays.broadcast(asarray(a), common) for a in args)


@implements(np.broadcast_shapes)
def broadcast_shapes(*args: Any) -> tuple[Any, ...]:
    return tuple(map(integer, arrays.broadcast_shapes(*map(shape_of, args))))


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """The key that applies `part` to one axis."""
    return (*[slice(None)] * axis, part)


def window(a: Array, axis: int, start: Poly, length: Poly) -> Array:
    """A slice of one axis that is known to be within bounds."""
    coordinates = tuple(c + start if k == axis else c for k, c in enumerate(axes(len(a.extents))))
    return a.view((*a.extents[:axis], length, *a.extents[axis + 1 :]), coordinates)
