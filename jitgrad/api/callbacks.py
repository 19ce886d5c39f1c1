"""Outside code within compiled functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.poly import Poly
from jitgrad.tracing import trees
from jitgrad.tracing.arrays import Rows, dtype_of, extents_of, supported
from jitgrad.tracing.host import call_host
from jitgrad.tracing.recorded import recordable
from jitgrad.tracing.table import implements
from jitgrad.tracing.text import deferred
from jitgrad.tracing.values import NUMBERS, Array, Traced, scalar


@recordable
def callback(function: Callable[..., Any], like: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function(*args, **kwargs)` in plain Python, once each time that compiled code gets here.

    `like` has the structure, shapes and dtypes of the result, and its values are ignored; None says
    that there is no result. The function gets copies of arrays, and has no derivative unless a
    `custom_jvp` or `custom_vjp` around it gives one.
    """
    result = function(*args, **kwargs)
    return None if like is None else result


@implements(callback)
def _callback(function: Any, like: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_outside(f"callback {getattr(function, '__name__', '')}".strip(), function, like, args, kwargs)


def call_outside(label: str, function: Any, like: Any, args: Any, kwargs: Any) -> Any:
    templates = [leaf for leaf in trees.leaves(like) if leaf is not None]
    if not all(isinstance(leaf, (Traced, *NUMBERS)) for leaf in templates):
        raise TypeError(
            "callback(function, like, *args): `like` must be an array, a number, a container of them, or None"
        )
    structure = trees.map_leaves(lambda leaf: leaf, like)

    def run(function: Any, args: Any, kwargs: Any) -> list[Any]:
        return _matching_leaves(structure, function(*args, **kwargs), label)

    types: list[tuple[np.dtype, tuple[Poly, ...]]] = [(supported(dtype_of(x)), extents_of(x)) for x in templates]
    atoms = iter(call_host(label, deferred(run, function, args, kwargs), types))
    return trees.map_leaves(
        lambda leaf: leaf if leaf is None else (Array.new if isinstance(leaf, Array) else scalar)(next(atoms)), like
    )


def _matching_leaves(structure: Any, value: Any, label: str) -> list[Any]:
    if dataclasses.is_dataclass(structure):
        pairs = [(getattr(structure, f.name), getattr(value, f.name)) for f in dataclasses.fields(structure)]
    elif isinstance(structure, dict):
        pairs = [(item, value[key]) for key, item in structure.items()]
    elif isinstance(structure, list | tuple) and not any(isinstance(item, Rows) for item in structure):
        if not isinstance(value, list | tuple) or len(value) != len(structure):
            raise ValueError(f"`{label}` gave a {type(value).__name__}, where {len(structure)} values were declared")
        pairs = list(zip(structure, value, strict=True))
    else:
        return [] if structure is None else [value]
    return [leaf for pair in pairs for leaf in _matching_leaves(*pair, label)]
