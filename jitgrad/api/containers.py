"""Nested containers of plain values: tuples, lists, dicts, named tuples and dataclasses."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jitgrad.tracing.state import current
from jitgrad.tracing.trees import make_object, own_object

_LEAF = object()
_COMMON_LEAVES = {np.ndarray, float, type}


def _rebuilt(tree: Any, changed: Callable[[Any, Any], Any]) -> Any:
    """The container with `changed(key, item)` for each item, or `_LEAF` if it is not one."""
    if isinstance(tree, dict):
        return type(tree)([(key, changed(key, item)) for key, item in tree.items()])
    if isinstance(tree, (list, tuple)):
        items = [changed(k, item) for k, item in enumerate(tree)]
        return items if isinstance(tree, list) else tuple.__new__(type(tree), items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        state = {field.name: changed(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)}
        return (own_object if current.active else make_object)(type(tree), state)
    return _LEAF


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    rebuilt = _LEAF if type(tree) in _COMMON_LEAVES else _rebuilt(tree, lambda _, item: map_leaves(change, item))
    return change(tree) if rebuilt is _LEAF else rebuilt


def map_with_paths(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """`change` also gets the way to each leaf, such as `['w'][0]`."""
    step = "{}[{!r}]" if isinstance(tree, dict | list | tuple) else "{}.{}"
    rebuilt = _rebuilt(tree, lambda key, item: map_with_paths(change, item, step.format(path, key)))
    return change(path, tree) if rebuilt is _LEAF else rebuilt


def by_path(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_with_paths(found.__setitem__, tree)
    return found


def leaves(tree: Any) -> Iterable[Any]:
    return by_path(tree).values()
