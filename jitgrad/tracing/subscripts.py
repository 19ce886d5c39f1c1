"""NumPy's indexing rules, as index maps with bounds that are proved, guarded or checked."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.ir.control import repeat
from jitgrad.ir.nodes import defined_by
from jitgrad.ir.poly import AXES, INT, ONE, ZERO, Poly, at, axes, look_up, size_of, unravel, wrap
from jitgrad.ir.values import BOOL, Atom
from jitgrad.ops.arithmetic import cast, in_range, less, less_equal, minimum, select
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import TABULATE, empty, index, tabulate, update
from jitgrad.ops.reductions import reduce_max, reduce_min
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, atom_of, poly_of
from jitgrad.tracing.integer_bounds import Bounds
from jitgrad.tracing.state import current, require
from jitgrad.tracing.values import NUMBERS, Array, Traced, result

OUT_OF_BOUNDS = "index {{}} is out of bounds for axis {} with size {{}}"


def checked(position: Poly, extent: Poly, axis: int = 0) -> Poly:
    """A scalar index, wrapped if it may be negative and checked if it may be out of bounds."""
    extents, complaint = current.extents, (IndexError, OUT_OF_BOUNDS.format(axis), position, extent)
    negative = extents.is_negative(position)
    place = wrap(position, extent) if negative is None else position + extent * negative
    fits_below = negative is False or extents.nonnegative(position + extent)
    fits_above = negative is True or extents.nonnegative(extent - 1 - position)
    if not (fits_below and fits_above):
        if extents.example(position) is not None and extents.example(extent) is not None:
            raise arrays.fail(*complaint)
        require(in_range(place, extent), *complaint)
        current.bounds.record(position, Bounds(*[current.bounds.infer(extent).above] * 2))
    return place


def _signed(indices: Atom) -> Atom:
    """As int64, with a huge unsigned index still huge rather than negative."""
    return cast(minimum(indices, 2**63 - 1) if indices.dtype == np.uint64 else indices, INT)


def _as_position(index: Any) -> Poly:
    return poly_of(result(_signed(atom_of(index))))


def _checked_array(indices: Array, extent: Poly, axis: int) -> Poly:
    """The same for an integer array, as a polynomial of the position in it."""
    if indices.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    atom, extents = _signed(indices.atom), current.extents
    table = defined_by(atom, TABULATE)
    position = table.inputs[0] if table else look_up(atom, axes(len(atom.shape)))
    if table:
        extents.ranges.update((a, (ZERO, n - 1)) for a, n in zip(AXES, atom.shape, strict=False))
        if extents.nonnegative(position) and extents.nonnegative(extent - 1 - position):
            return position
    least, most = reduce_min(atom), reduce_max(atom)
    require(less_equal(-extent, least), IndexError, OUT_OF_BOUNDS.format(axis), least, extent)
    require(less(most, extent), IndexError, OUT_OF_BOUNDS.format(axis), most, extent)
    return wrap(position, extent)


def range_length(start: Poly, stop: Poly, step: int) -> Poly:
    """The length of a range, or something negative if it is empty."""
    return (stop - start + step - 1) // step if step > 0 else range_length(stop, start, -step)


def _slice(part: slice, extent: Poly) -> tuple[Poly, int, Poly]:
    """The start, step and length."""
    extents = current.extents
    step = 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (ZERO, extent) if step > 0 else (-ONE, extent - 1)

    def clamp(bound: Any, default: Poly) -> Poly:
        if bound is None:
            return default
        position = poly_of(bound)
        negative = extents.is_negative(position)
        if negative is None:
            return extents.smaller(extents.larger(wrap(position, extent), low), high)
        return extents.larger(position + extent, low) if negative else extents.smaller(position, high)

    start, stop = clamp(part.start, low if step > 0 else high), clamp(part.stop, high if step > 0 else low)
    return start, step, extents.larger(range_length(start, stop, step))


def nonzero(mask: Array) -> tuple[Array, ...]:
    flags = cast(mask.atom, BOOL)

    # Every position is written, and only a hit moves on, so there is no branch to predict.
    def visit(position: Poly, count: Poly, hits: Atom) -> tuple[Atom, ...]:
        found = cast(index(flags, unravel(position, flags.shape), ()), INT)
        return count + found, update(hits, position, (count,))

    count, hits = repeat(size_of(flags.shape), visit, (ZERO, empty((size_of(flags.shape),), INT)))
    flat = index(hits, axes(1), (count,))
    current.extents.ranges.update(dict.fromkeys(count.leaves, (ZERO, None)))
    return tuple(Array.new(tabulate(c, flat.shape)) for c in unravel(look_up(flat, axes(1)), flags.shape))


def _is_mask(part: Any) -> bool:
    return isinstance(part, Array) and part.dtype == BOOL


def _parts(x: Array, key: Any) -> list[Any]:
    """One entry per axis, besides those for new axes and an ellipsis that stands for no axes."""
    parts: list[Any] = [
        p if p is None or p is ... or isinstance(p, (slice, Traced, *NUMBERS)) else _index_array(p)
        for p in (key if isinstance(key, tuple) else (key,))
    ]
    used = sum(len(p.extents) if _is_mask(p) else p is not None and p is not ... for p in parts)
    ellipses = [k for k, p in enumerate(parts) if p is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(x.extents):
        raise IndexError(f"too many indices for array: array is {len(x.extents)}-dimensional, but {used} were indexed")
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap:gap] = [slice(None)] * (len(x.extents) - used)
    return parts


def _index_array(part: Any) -> Array:
    if isinstance(part, str):
        raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")
    return asarray(np.zeros(0, INT) if isinstance(part, list | tuple) and not part else part)


def _require_mask_fits(mask: Array, extents: Sequence[Poly]) -> None:
    for given, extent in zip(mask.extents, extents, strict=False):
        complaint = "boolean index did not match indexed array: the axis has size {} but the index has size {}"
        arrays.require_equal(given, extent, IndexError, complaint, extent, given)


def select_view(x: Array, key: Any) -> tuple[Array, bool]:
    """What `x[key]` refers to, and whether index arrays took part."""
    shape: list[Poly] = []
    places: list[Any] = []  # Per axis of x: (start, step, output axis), a scalar, or (polynomial, index shape).
    picked: list[int] = []  # Which parts were integers or index arrays.
    first_pick = 0
    for number, part in enumerate(_parts(x, key)):
        axis = len(places)
        if part is None:
            shape.append(ONE)
        elif isinstance(part, slice):
            start, step, length = _slice(part, x.extents[axis])
            places.append((start, step, len(shape)))
            shape.append(length)
        elif part is not ...:
            first_pick = first_pick if picked else len(shape)
            picked.append(number)
            if _is_mask(part) and part.extents:
                _require_mask_fits(part, x.extents[axis:])
                places += [
                    (found.atom.node.inputs[0] if defined_by(found.atom, TABULATE) else ZERO, found.extents)
                    for found in nonzero(part)
                ]
            elif isinstance(part, Array) and part.extents:
                places.append((_checked_array(part, x.extents[axis], axis), part.extents))
            elif arrays.dtype_of(part).kind in "iu":
                places.append(checked(_as_position(part), x.extents[axis], axis))
            else:
                raise IndexError(
                    "only integers, slices, ellipsis, None and integer or boolean arrays are valid indices"
                )

    gathers = [place[1] for place in places if isinstance(place, tuple) and len(place) == 2]
    common = arrays.broadcast_shapes(*gathers)
    # The axes of the index arrays stay in place only if these all stand together.
    split = first_pick if not picked or picked[-1] - picked[0] == len(picked) - 1 else 0
    shape[split:split] = common
    position = axes(len(shape))

    def coordinate(place: Any) -> Poly:
        if isinstance(place, Poly):
            return place
        if len(place) == 3:
            start, step, axis = place
            return start + step * position[axis + len(common) * (axis >= split)]
        end = split + len(common)
        own = zip(place[1], position[end - len(place[1]) : end], strict=True)
        return at([place[0]], (ZERO if arrays.is_one(extent) else p for extent, p in own))[0]

    return x.view(tuple(shape), tuple(map(coordinate, places))), bool(gathers)


def get_item(x: Traced, key: Any) -> Any:
    view, gathered = select_view(asarray(x), key)
    has_ellipsis = any(part is ... for part in (key if isinstance(key, tuple) else (key,)))
    if gathered or not (view.extents or has_ellipsis):
        leading_gather = not isinstance(key, tuple) and asarray(x).is_row_major
        return result(view.atom, leading_gather)
    return view


def assigned(value: Any, target: Array) -> Atom:
    return (
        stretched(atom_of(value, target.dtype, target.extents), target.extents)
        if target.extents
        else _item(value, target)
    )


def _item(value: Any, target: Array) -> Atom:
    value = arrays.as_operand(value)
    return atom_of(arrays.broadcast(value, ()) if isinstance(value, Array) else value, target.dtype)


def set_item(x: Traced, key: Any, value: Any) -> None:
    if not isinstance(x, Array):
        raise TypeError("a scalar does not support item assignment")
    if _is_mask(key) and len(key.extents) == len(x.extents) and not arrays.extents_of(value):
        _require_mask_fits(key, x.extents)
        x.write(select(index(key.atom, axes(len(x.extents)), x.extents), atom_of(value, x.dtype), x.atom))
        return
    view, gathered = select_view(x, key)
    # An axis that some coordinate follows cannot lead to the same element twice.
    followed = {
        axis
        for c in view.coordinates
        for axis in c.leaves & set(AXES)
        if len(c.leaves & set(AXES)) == 1 and (slope := c.slope(axis)) and slope.constant
    }
    view.write(assigned(value, view), unique=not gathered or len(followed) == len(view.extents))
