"""Reading and writing the elements that indices or conditions select."""

import functools
import operator
from typing import Any

import numpy as np

from jitgrad.ir.poly import axes, look_up, size_of
from jitgrad.ir.values import BOOL
from jitgrad.library import ufuncs
from jitgrad.library.checks import require_all
from jitgrad.library.creation import arange, asarray_, shape_of, zeros
from jitgrad.library.joining import stack
from jitgrad.library.shapes import along, at_least, flat_view, listed, ndim, on_axis, ravel
from jitgrad.tracing import arrays, flow, subscripts
from jitgrad.tracing.arrays import as_operand, asarray, atom_of
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, integer, result


def picked(vector: Array, indices: Any) -> Any:
    """`vector[indices]` for int64 indices that are known to be within bounds."""
    atom = atom_of(indices)
    place = look_up(atom, axes(len(atom.shape))) if atom.shape else atom
    return result(vector.view(atom.shape, (place,)).atom)


def _indices(indices: Any, length: Any, mode: str) -> Any:
    indices = asarray(indices)
    if indices.dtype.kind not in "fc" or 0 in indices.extents:
        indices = asarray_(indices, int)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError("mode must be one of 'clip', 'raise' or 'wrap'")
    return indices[()] if mode == "raise" else indices % length if mode == "wrap" else indices.clip(0, length - 1)


@implements(np.take, method="take")
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a, axis = on_axis(a, axis)
    return ufuncs.deliver(result(atom_of(a[along(axis, _indices(indices, a.shape[axis], mode))])), out)


@implements(np.put, method="put")
def put(a: Array, ind: Any, v: Any, mode: str = "raise") -> None:
    places, values = ravel(_indices(ind, a.size, mode)), ravel(v)

    def write() -> None:
        flat_view(a)[places] = values[arange(places.size) % values.size]

    flow.branch(values.size > 0, write, lambda: None)


def _mask_for(a: Array, mask: Any) -> Array:
    if not isinstance(a, Array):
        raise TypeError("the first argument must be an array")
    mask = ravel(asarray_(mask, BOOL))
    arrays.require_equal(mask.extents[0], size_of(a.extents), ValueError, "mask and data must be the same size")
    return mask


def _put_cyclically(a: Array, mask: Array, values: Any, turns: Array) -> None:
    if isinstance(values, Array) and not np.can_cast(values.dtype, a.dtype):
        raise TypeError(f"cannot cast array data from {values.dtype} to {a.dtype} according to the rule 'safe'")
    values, flat = ravel(asarray_(values, a.dtype)), flat_view(a)

    def write() -> None:
        flat[...] = ufuncs.select(mask, picked(values, turns % values.size), flat)

    flow.branch(values.size > 0, write, lambda: None)


@implements(np.putmask)
def putmask(a: Array, /, mask: Any, values: Any) -> None:
    _put_cyclically(a, _mask_for(a, mask), values, arange(a.size))


@implements(np.place)
def place(arr: Array, mask: Any, vals: Any) -> None:
    mask = _mask_for(arr, mask)
    require_all(~mask | (asarray(vals).size > 0), ValueError, "Cannot insert from an empty array!")
    _put_cyclically(arr, mask, vals, mask.cumsum() - 1)


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Array:
    values, resized = ravel(a), zeros(new_shape, asarray(a).dtype)
    _put_cyclically(resized, asarray(True), values, arange(resized.size))
    return resized


def _key_along(a: Array, indices: Any, axis: int) -> tuple[Any, ...]:
    if ndim(indices) != a.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if asarray(indices).dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    return tuple(
        indices if k == axis else arange(length)[(..., *[None] * (a.ndim - 1 - k))] for k, length in enumerate(a.shape)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Array:
    arr, axis = on_axis(arr, axis)
    return arr[_key_along(arr, indices, axis)]


@implements(np.put_along_axis)
def put_along_axis(arr: Array, indices: Any, values: Any, axis: Any) -> None:
    arr, axis = (flat_view(arr), 0) if axis is None else on_axis(arr, axis)
    arr[_key_along(arr, indices, axis)] = values


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Array, ...]:
    if not ndim(a):
        raise ValueError("Calling nonzero on 0d arrays is not allowed")
    return subscripts.nonzero(asarray(a))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Array:
    return nonzero(ravel(a))[0]


@implements(np.argwhere)
def argwhere(a: Any) -> Array:
    return stack(nonzero(at_least(1, a)), 1)[:, : ndim(a)]


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Array:
    if ndim(condition) != 1:
        raise ValueError("condition must be a 1-d array")
    return take(a, flatnonzero(condition), axis, out)


@implements(method="compress")
def compress_method(a: Any, condition: Any, axis: Any = None, out: Any = None) -> Array:
    return compress(condition, a, axis, out)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Array:
    return take(arr, flatnonzero(condition))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    conditions, choices = list(map(asarray, items_of(condlist))), list(map(as_operand, items_of(choicelist)))
    if not conditions or len(conditions) != len(choices):
        raise ValueError("select needs as many choices as conditions, and at least one")
    if any(condition.dtype != BOOL for condition in conditions):
        raise TypeError("the conditions of select must be boolean arrays")
    chosen = asarray_(default, arrays.promoted(*choices, as_operand(default)))
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        chosen = ufuncs.select(condition, choice, chosen)
    return asarray(chosen)


@implements(np.choose, method="choose")
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    options = items_of(choices)
    which = _indices(a, len(options), mode)
    require_all((which >= 0) & (which < len(options)), ValueError, "invalid entry in choice array")
    return select([which == k for k in range(len(options))], options, options[0])[()]


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Array:
    x, pieces = asarray(x), items_of(funclist)
    conditions = [asarray_(c, BOOL) for c in (items_of(condlist) if ndim(condlist) > x.ndim else [condlist])]
    if len(pieces) == len(conditions) + 1:
        conditions.append(asarray(ufuncs.apply(np.invert, [functools.reduce(operator.or_, conditions)])))
    if len(pieces) != len(conditions):
        raise ValueError("piecewise needs one function for each condition, or one more")
    values = zeros(x.shape, x.dtype)
    for condition, piece in zip(conditions, pieces, strict=True):
        mask = ravel(condition)
        flat_view(values)[mask] = current.outside.call(piece, ravel(x)[mask], *args, **kw) if callable(piece) else piece
    return values


def _is_fortran(order: str) -> bool:
    if order not in ("C", "F"):
        raise ValueError("only 'C' or 'F' order is permitted")
    return order == "F"


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Any, ...]:
    if _is_fortran(order):
        return unravel_index(indices, listed(shape)[::-1])[::-1]
    extents, flat = shape_of(shape), asarray(indices)
    if flat.dtype.kind not in "iu":
        raise TypeError("only int indices permitted")
    flat = flat.astype(int)
    inside = (flat >= 0) & (flat < integer(size_of(extents)))
    require_all(inside, ValueError, "an index is out of bounds for the shape")
    return tuple(flat // integer(size_of(extents[k + 1 :])) % integer(extent) for k, extent in enumerate(extents))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Any:
    if _is_fortran(order):
        return ravel_multi_index(items_of(multi_index)[::-1], listed(dims)[::-1], mode)
    flat: Any = np.int64(0)
    for given, length in zip(items_of(multi_index), listed(dims), strict=True):
        place = _indices(given, length, mode)
        require_all((place >= 0) & (place < length), ValueError, "invalid entry in coordinates")
        flat = flat * length + place
    return flat
