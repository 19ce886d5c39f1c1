"""Append nodes to the block under construction, folding and sharing them on the way."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jitgrad.errors import Location, TraceError
from jitgrad.ir.nodes import Block, Node, Primitive
from jitgrad.ir.values import Atom, Var, is_complex, use


class Region:
    """A block being built. `known` maps an operation, or a condition, to its value here."""

    def __init__(self, parent: Region | None) -> None:
        self.parent = parent
        self.nodes: list[Node] = []
        self.known: dict[Any, Any] = {}

    @property
    def size(self) -> int:
        """The nodes so far, with those in the blocks round it."""
        return sum(node.size for node in self.nodes) + (self.parent.size if self.parent else 0)

    def recall(self, key: Any) -> Any:
        region: Region | None = self
        while region is not None:
            if (found := region.known.get(key)) is not None:
                return found
            region = region.parent
        return None

    def finish(self, params: Iterable[Var], results: Iterable[Atom]) -> Block:
        return Block(tuple(params), tuple(self.nodes), tuple(results))


class _Cursor(threading.local):
    region: Region
    location: Location | None = None


cursor = _Cursor()


@contextmanager
def region(isolated: bool = False, resume: Region | None = None) -> Iterator[Region]:
    """Build a nested block, an `isolated` one that sees nothing outside, or add to an earlier one."""
    outer = getattr(cursor, "region", None)
    cursor.region = resume or Region(None if isolated else outer)
    try:
        yield cursor.region
    finally:
        cursor.region = outer  # type: ignore[assignment]


@contextmanager
def located(location: Location | None) -> Iterator[None]:
    outer, cursor.location = cursor.location, location
    try:
        yield
    finally:
        cursor.location = outer


def append(node: Node) -> tuple[Atom, ...]:
    """Add a finished node as it is."""
    cursor.region.nodes.append(node)
    return tuple(map(use, node.outputs))


def emit_all(op: Primitive, inputs: Sequence[Atom], attrs: dict[str, Any]) -> tuple[Atom, ...]:
    if not op.takes_complex and any(map(is_complex, inputs)):
        raise TraceError(f"`{op.name}` cannot take complex numbers.", "Apply it to `.real`, `.imag` or `abs()`.")
    if (folded := op.fold(inputs, attrs)) is not None:
        return folded if isinstance(folded, tuple) else (folded,)
    key = None if op.touches_memory else (op, *inputs, *attrs.items())
    if key and (earlier := cursor.region.recall(key)) is not None:
        return earlier
    node = Node(op, tuple(inputs), op.outputs(inputs, attrs), attrs, (), cursor.location)
    for output in node.outputs:
        output.node = node
    results = append(node)
    if key:
        cursor.region.known[key] = results
    return results


def emit(op: Primitive, *inputs: Atom, **attrs: Any) -> Atom:
    """Apply a primitive that has at most one result."""
    results = emit_all(op, inputs, attrs)
    return results[0] if results else None
