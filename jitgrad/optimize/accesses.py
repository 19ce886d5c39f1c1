"""What a piece of a lowered program reads and writes, and what that allows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jitgrad.ir.bounds import Prover, Range
from jitgrad.ir.control import CHECK, FOR
from jitgrad.ir.nodes import Node, walk
from jitgrad.ir.poly import AXES, ZERO, Poly, Shape
from jitgrad.ir.values import Var, variables_in
from jitgrad.ops.buffers import ALLOCATE, LOAD, STORE
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.routines import Routine


class Access(NamedTuple):
    coordinates: Shape | None  # None if it may touch any element.
    writes: bool
    combine: Elementwise | None = None


Accesses = dict[Var, list[Access]]
ITERATION = Poly.of(AXES[-1])


def accesses(node: Node) -> Accesses:
    """By buffer, for the buffers that exist before the node."""
    if node.op is LOAD:
        return {node.inputs[0]: [Access(node.inputs[1:], False)]}
    if node.op is STORE:
        return {node.inputs[0]: [Access(node.inputs[2:], True, node.attrs.get("combine"))]}
    if isinstance(node.op, Routine):
        found: Accesses = {}
        for k, (buffer, coordinates) in enumerate(parts := node.op.parts(node)):
            writes = k == len(parts) - 1
            found.setdefault(buffer, []).append(Access(coordinates, writes, node.op.combine(node) if writes else None))
        return found
    if hasattr(node.op, "buffers"):
        reads, writes = node.op.buffers(node)
        return {b: [Access(None, False)] for b in reads} | {b: [Access(None, True)] for b in writes}
    if node.blocks and "accesses" not in vars(node):  # Cached on the node, so that it is freed with the node.
        if node.op is FOR:
            node.blocks[0].params[0].index_range = ZERO, node.inputs[0] - 1
        found = accesses_of(inner for block in node.blocks for inner in block.nodes)
        for atom in (*node.inputs, *(result for block in node.blocks for result in block.results)):
            if getattr(atom, "is_buffer", False):  # Handed on, to be used under another name.
                found.setdefault(atom, []).extend([Access(None, False), Access(None, True)])
        vars(node)["accesses"] = {buffer: uses for buffer, uses in found.items() if buffer in node.free}
    return vars(node)["accesses"] if node.blocks else {}


def accesses_of(nodes: Iterable[Node]) -> Accesses:
    found: Accesses = defaultdict(list)
    for node in nodes:
        for buffer, uses in accesses(node).items():
            found[buffer] += uses
    return dict(found)


def written_by(node: Node) -> set[Var]:
    return {buffer for buffer, uses in accesses(node).items() if any(use.writes for use in uses)}


def only_combine(uses: Sequence[Access]) -> bool:
    """Whether the accesses commute, since all fold values in by one operation."""
    return uses[0].combine is not None and all(use.combine is uses[0].combine for use in uses)


def owned_axes(uses: Sequence[Access], indices: Iterable[Var], varying: set[Var]) -> list[int]:
    """The axes along which each iteration keeps to a position of its own, the same in every access."""
    if any(use.coordinates is None for use in uses):
        return []
    renamed, found = dict.fromkeys(indices, ITERATION), []
    for axis, column in enumerate(zip(*(use.coordinates or () for use in uses), strict=True)):
        first, *others = {coordinate.substitute(renamed) for coordinate in column}
        slope = first.slope(AXES[-1])
        if (
            not others
            and slope is not None
            and slope.constant
            and varying.isdisjoint(first.leaves)
            and first.leaves.isdisjoint(AXES[:-1])
        ):
            found.append(axis)
    return found


def are_apart(uses: Sequence[Access], indices: Sequence[Var], varying: set[Var]) -> bool:
    """Whether each iteration keeps to a position of its own along some axis, or to a block of positions."""
    if any(use.coordinates is None for use in uses):
        return False
    renamed, inner = dict.fromkeys(indices, ITERATION), dict.fromkeys(varying.difference(indices), ZERO)
    for column in zip(*(use.coordinates or () for use in uses), strict=True):
        places = {coordinate.substitute(renamed) for coordinate in column}
        start, *others = {place.substitute(inner) for place in places}
        if others or not start.leaves.isdisjoint(AXES[:-1]) or (size := start.slope(AXES[-1])) in (None, 0):
            continue
        claims = (claim for place in places for claim in (place - start, start + size - 1 - place))
        if places == {start} and size.constant or all(map(_is_nonnegative, claims)):
            return True
    return False


def _is_nonnegative(p: Poly) -> bool:
    """Return whether `p >= 0` follows from the ranges of the indices of the loops that `accesses` has visited."""
    ranges: dict[Var, Range] = {}
    pending = variables_in([p])
    while pending:
        if bounds := (var := pending.pop()).index_range:
            ranges[var] = bounds
            pending |= variables_in(bounds) - ranges.keys()
    return Prover(ranges).nonnegative(p) is not None


def halo_width(uses: Sequence[Access], index: Var, varying: set[Var]) -> int:
    """How many iterations apart two may be and still touch one element, or 0 if there is no such bound."""
    for column in zip(*(use.coordinates or () for use in uses), strict=False):
        offsets = [(coordinate - column[0]).constant for coordinate in column]
        is_steady = column[0].slope(index) in (1, -1) and varying.intersection(column[0].leaves) == {index}
        if is_steady and None not in offsets:
            return max([0, *filter(None, offsets)]) - min([0, *filter(None, offsets)])
    return 0


def defined_in(node: Node) -> set[Var]:
    return {var for inner in walk([node]) for block in inner.blocks for var in block.defined}


def shared_accumulators(node: Node, rows: Sequence[Node] = ()) -> Accesses | None:
    """If the iterations of a loop may run in any order, the buffers that they all fold values into.

    With `rows`, it is a matter of the iterations of those loops within it, each through all of its steps.
    """
    if node.op is not FOR or node.is_ordered or len(node.inputs) > 1:
        return None
    varying, shared, indices = defined_in(node), {}, [row.blocks[0].params[0] for row in rows or [node]]
    for buffer, uses in (accesses(node) if node in rows or not rows else accesses_of(rows)).items():
        if any(use.writes for use in uses) and not are_apart(uses, indices, varying):
            if not only_combine(uses) or buffer in varying:
                return None
            shared[buffer] = uses
    return shared


def can_be_tiled(loop: Node) -> bool:
    """Whether each buffer of the body's own has a steady size, and could be part of a larger one."""
    nodes, varying = loop.blocks[0].nodes, defined_in(loop)
    if any(n.attrs.get("growable") or n.free & varying for n in nodes if n.op is ALLOCATE):
        return False
    if any(u.coordinates is None for n in nodes for b, uses in accesses(n).items() if b in varying for u in uses):
        return False
    return not any(out.is_buffer and n.op is not ALLOCATE for n in nodes for out in n.outputs)


def can_fail(node: Node) -> bool:
    """Whether it does anything that can be seen other than through buffers."""
    return node.is_ordered or any(
        inner.op.has_effect and not (inner.op is STORE or isinstance(inner.op, Routine) or hasattr(inner.op, "buffers"))
        for inner in walk([node])
    )


def must_fail_in_turn(node: Node) -> bool:
    """Whether the order of a loop's iterations could change which of the user's own errors is raised."""
    failures = {inner.attrs["failure"] for inner in walk([node]) if inner.op is CHECK}
    return any(failure.is_raised and (failure.dtypes or len(failures) > 1) for failure in failures)


def are_distinct(a: Shape, b: Shape) -> bool:
    return any((x - y).constant for x, y in zip(a, b, strict=True))


def accesses_through(node: Node, aliases: dict[Var, list[Var]]) -> Accesses:
    """Reading what a loop has handed on may read any of the buffers that it was given."""
    uses = dict(accesses(node))
    for buffer in accesses(node):
        for other in aliases.get(buffer, ()):
            uses[other] = [*uses.get(other, ()), Access(None, False)]
    return uses


def dependencies(nodes: Sequence[Node], aliases: dict[Var, list[Var]]) -> list[set[int]]:
    """For each node, earlier ones that it must follow."""
    writer: dict[object, int] = {}
    readers: dict[object, list[int]] = defaultdict(list)
    found = []
    for k, node in enumerate(nodes):
        before = {writer[var] for var in node.free if var in writer}
        touched: dict[object, bool] = {
            b: any(u.writes for u in uses) for b, uses in accesses_through(node, aliases).items()
        }
        # Nothing that touches memory may go ahead of a check, but a check may go ahead of it.
        if node.blocks or node.op.touches_memory or node.has_effect:
            touched["failure"] = can_fail(node)
            if touched["failure"] and not node.is_ordered:
                readers["failure"].clear()
        for thing, writes in touched.items():
            before.update([writer[thing]] if thing in writer else [], readers.pop(thing, ()) if writes else ())
            if writes:
                writer[thing] = k
            else:
                readers[thing].append(k)
        writer.update(dict.fromkeys(node.outputs, k))
        found.append(before)
    return found
