"""`np.vectorize`, as a rolled loop."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ZERO, size_of, unravel
from jitgrad.library.checks import require_nonnegative
from jitgrad.library.creation import empty
from jitgrad.library.loops import for_each
from jitgrad.library.operators import weakened
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray, poly_of
from jitgrad.tracing.state import current, require
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import concrete, integer, result


def _create_dtype_error() -> TraceError:
    cause = "the result type of a vectorized function depends on the path, and NumPy takes it from the first element."
    return TraceError(cause, "Pass `otypes=[float]` or the like, or return one type on every path: 0.0 instead of 0.")


def _infer_dtypes(compute_first_values: Callable[[], tuple[Any, ...]]) -> list[np.dtype]:
    """A traced value has the promoted dtype of all paths. That is NumPy's if no narrower kind can hold the value."""
    earlier_kinds, current.promoted_kinds = current.promoted_kinds, set()
    try:
        values, kinds = compute_first_values(), current.promoted_kinds
    finally:
        current.promoted_kinds = earlier_kinds | current.promoted_kinds
    for value in values:
        kind, x = arrays.dtype_of(value).kind, asarray(value)
        if kind == "c" and kinds:
            require(arrays.atom_of(x.imag != 0), TraceError, _create_dtype_error)
        elif kind == "f" and not kinds.isdisjoint("iu"):
            require(arrays.atom_of(x % 1 != 0), TraceError, _create_dtype_error)
        elif kind != "b" and "b" in kinds:
            require(arrays.atom_of(x * (x - 1) != 0), TraceError, _create_dtype_error)
    return list(map(arrays.dtype_of, values))


def _mapped(function: Any, otypes: Any, excluded: Any, /, *args: Any, **kwargs: Any) -> Any:
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    operands = {key: asarray(value) for key, value in given.items() if key not in excluded}
    if not operands:
        return current.outside.call(function, *args, **kwargs)
    extents = arrays.broadcast_shapes(*(x.extents for x in operands.values()))
    operands = {key: arrays.broadcast(x, extents) for key, x in operands.items()}

    def values_at(place: Any, convert: Any) -> tuple[Any, ...]:
        current_items = given | {key: convert(result(x.view((), place).atom)) for key, x in operands.items()}
        positional = [current_items.pop(k) for k in range(len(args))]
        values = current.outside.call(function, *positional, **current_items)
        values = values if isinstance(values, tuple) else (values,)
        if any(map(arrays.extents_of, values)):
            raise ValueError("a vectorized function must return scalars")
        return values

    if otypes is None:
        # As in NumPy, an extra call on NumPy scalars settles the types, and the others get Python numbers.
        require_nonnegative(size_of(extents) - 1, "cannot call `vectorize` on size 0 inputs unless `otypes` is set")
        otypes = _infer_dtypes(lambda: values_at((ZERO,) * len(extents), lambda item: item))
    outputs = [empty(tuple(map(integer, extents)), dtype) for dtype in otypes]

    def step(k: Any) -> None:
        place = unravel(poly_of(k), extents)
        for output, value in zip(outputs, values_at(place, weakened), strict=True):
            output.view((), place)[...] = value

    for_each(integer(size_of(extents)), step)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@implements(np.vectorize)
def vectorize(
    pyfunc: Any, otypes: Any = None, doc: Any = None, excluded: Any = None, cache: bool = False, signature: Any = None
) -> Any:
    if signature is not None or cache:
        raise TraceError("np.vectorize is not supported with `signature` or `cache`.", "Write a loop instead.")
    return functools.partial(_mapped, pyfunc, otypes, frozenset(concrete(list(excluded or ()))))


@implements(np.vectorize.__call__)
def _call_made_outside(made: Any, /, *args: Any, **kwargs: Any) -> Any:
    outside = current.outside
    outside.guard(f"{outside.source_of(made)}.excluded == {outside.refer(set(made.excluded))}")
    options = {name: outside.attribute(made, name) for name in ("pyfunc", "otypes", "cache", "signature")}
    return vectorize(**options, excluded=made.excluded)(*args, **kwargs)
