"""Nested containers of traced values: tuples, lists, dicts, named tuples and dataclasses."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from jitgrad.tracing.arrays import Rows
from jitgrad.tracing.capture import is_library
from jitgrad.tracing.joins import usable
from jitgrad.tracing.objects import UNSET_SLOT
from jitgrad.tracing.state import current


def make_object(kind: type, state: dict[str, Any]) -> Any:
    instance: Any = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    for name, value in state.items():
        object.__setattr__(instance, name, value)
    return instance


def own_object(kind: type, state: dict[str, Any]) -> Any:
    """An instance that the traced code may change. Its attributes are in a dict, even if its class has slots."""
    instance = make_object(_without_slots(kind), state)
    current.journal.adopt(vars(instance))
    return instance


@functools.cache
def _without_slots(kind: type) -> type:
    slots = [name for name, member in inspect.getmembers_static(kind) if isinstance(member, types.MemberDescriptorType)]
    if kind.__dictoffset__ and set(slots) <= {"__dict__"}:
        return kind
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__class__": kind}
    return type(kind.__name__, (kind,), dict.fromkeys(slots, UNSET_SLOT) | names)


def dict_like(kind: type, entries: Any) -> Any:
    """A defaultdict is rebuilt without its factory."""
    rebuilt = kind()
    rebuilt.update(entries)
    return rebuilt


def state_of(value: Any) -> dict[str, Any] | None:
    if current.outside.is_own_object(value):
        return vars(value)
    return (
        current.outside.fields(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type) and not is_library(type(value))
        else None
    )


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    tree = usable(tree)
    if isinstance(tree, Rows):
        return Rows(change(tree.array), tree.weak, (), tree.row_type)
    if isinstance(tree, dict):
        return current.journal.adopt(
            dict_like(type(tree), ((key, map_leaves(change, item)) for key, item in tree.items()))
        )
    if isinstance(tree, list | tuple):
        items = [map_leaves(change, item) for item in tree]
        return current.journal.adopt(items if isinstance(tree, list) else tuple.__new__(type(tree), items))
    if (state := state_of(tree)) is not None:
        return own_object(type(tree), map_leaves(change, state))
    return change(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def objects_in(tree: Any) -> Iterator[Any]:
    if (state := state_of(tree)) is not None:
        yield tree
    parts = state or tree
    for part in parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list | tuple) else ():
        yield from objects_in(part)


def as_source(tree: Any, leaf: Callable[[Any], str]) -> str:
    """An expression that rebuilds the tree in the dispatcher, given one for each leaf."""
    refer, tree = current.outside.refer, usable(tree)
    if isinstance(tree, Rows):
        rows = leaf(tree.array) + ".tolist()" * tree.weak
        return f"*map({refer(tree.row_type)}, {rows})" if tree.row_type else f"*{rows}"
    if isinstance(tree, dict):
        entries = ", ".join(f"{refer(key)}: {as_source(item, leaf)}" for key, item in tree.items())
        return f"{{{entries}}}" if type(tree) is dict else f"{refer(dict_like)}({refer(type(tree))}, {{{entries}}})"
    if isinstance(tree, list | tuple):
        items = "".join(f"{as_source(item, leaf)}, " for item in tree)
        if type(tree) in (list, tuple):
            return f"[{items}]" if isinstance(tree, list) else f"({items})"
        return f"tuple.__new__({refer(type(tree))}, ({items}))"
    if id(tree) not in current.outside.sources and state_of(tree) is not None:
        return f"{refer(make_object)}({refer(tree.__class__)}, {as_source(state_of(tree), leaf)})"
    return leaf(tree)
