"""What arrays say about themselves, and their conversion to Python values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jitgrad.library.creation import array
from jitgrad.library.operators import convert_to_python_type, weakened
from jitgrad.library.shapes import flat_view, reshape
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import Rows, asarray, python_type
from jitgrad.tracing.sequences import items_of
from jitgrad.tracing.table import ATTRIBUTES, FUNCTIONS, implements
from jitgrad.tracing.values import Array, Scalar, Traced, is_weak


@implements(method="item")
def item(a: Any, *position: Any) -> Any:
    if not position:
        return weakened(reshape(a, ()))
    key = position[0] if len(position) == 1 else position
    return weakened(asarray(a)[key] if isinstance(key, tuple) else flat_view(asarray(a))[key])


@implements(method="tolist")
def tolist(a: Any) -> Any:
    if not arrays.extents_of(a):
        return weakened(a)
    if a.ndim == 1 and a.extents[0].constant is None:
        return [Rows(Array.new(convert_to_python_type(a)), weak=True)]
    return list(map(tolist, items_of(a)))


@implements(np.isscalar)
def isscalar(element: Any) -> bool:
    return isinstance(element, Scalar) or np.isscalar(element)


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    def plain_example(value: Traced) -> Any:
        return python_type(value)() if is_weak(value) else value.dtype.type()

    return np.result_type(*(plain_example(x) if isinstance(x, Traced) else x for x in arrays_and_dtypes))


class Flat:
    """`a.flat`. Unlike a view, it gives copies when it is sliced."""

    def __init__(self, a: Any) -> None:
        self.view = flat_view(asarray(a))

    def __getitem__(self, key: Any) -> Any:
        found = self.view[key]
        return array(found) if isinstance(found, Array) else found

    def __setitem__(self, key: Any, value: Any) -> None:
        if arrays.extents_of(value):
            self.view.put(FUNCTIONS[np.arange](self.view.size)[key], value)
        else:
            self.view[key] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.view)

    def as_array(self) -> Array:
        return self.view.ravel()


FUNCTIONS.update({method: method for method in (Flat.__getitem__, Flat.__setitem__)})
ATTRIBUTES.update(flat=Flat, itemsize=lambda a: a.dtype.itemsize, nbytes=lambda a: a.size * a.dtype.itemsize)
