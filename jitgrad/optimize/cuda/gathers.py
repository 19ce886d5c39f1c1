"""Turn a stencil's additions to neighbouring elements into one for each element, which needs no atomic operation."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from jitgrad.ir import cost
from jitgrad.ir.builder import append
from jitgrad.ir.control import Loop, branch, nest
from jitgrad.ir.dataflow import slice_of
from jitgrad.ir.nodes import Block, Node, Program
from jitgrad.ir.poly import ZERO, Poly, Shape
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, constant
from jitgrad.ops.arithmetic import add, in_range, less, select
from jitgrad.ops.buffers import STORE, store
from jitgrad.optimize.accesses import accesses, can_fail, defined_in
from jitgrad.optimize.cuda.nests import Nest, is_wide

MAX_WORK = 600  # For one element. Each term is computed afresh by the thread that needs it.
MAX_SPAN = 16
Terms = dict[tuple[int, ...], list[Atom]]  # By their offsets along the axes of the nest.


def _axes_of(place: Shape, indices: Sequence[Var], varying: set[Var]) -> list[int] | None:
    """For each index, the one coordinate that moves with it, and with nothing else."""
    moving = {axis: c.leaves & varying for axis, c in enumerate(place) if c.leaves & varying}
    found = [axis for i in indices for axis in moving if moving[axis] == {i} and place[axis].slope(i) == 1]
    is_each_once = len(moving) == len(indices) and [moving[axis] for axis in found] == [{i} for i in indices]
    return found if is_each_once else None


def _terms(whole: Nest, node: Node, buffer: Var) -> tuple[list[int], dict[Shape, Terms]] | None:
    """The axes that the nest moves along, and what is added near each of some places."""
    stores = [n for n in whole.body.nodes if n.op is STORE and n.inputs[0] is buffer and n.attrs["combine"] is add]
    if buffer.dtype.kind != "f" or len(stores) != len(whole.shared[buffer]):
        return None
    first = stores[0].inputs[2:]
    if (moving := _axes_of(first, whole.body.params, defined_in(node))) is None:
        return None
    found: dict[Shape, Terms] = defaultdict(lambda: defaultdict(list))
    for _, value, *place in (inner.inputs for inner in stores):
        gaps = [(c - start).constant for c, start in zip(place, first, strict=True)]
        if any(gap is None or abs(gap) > MAX_SPAN for gap in gaps):
            return None
        centre = tuple(first[axis] if axis in moving else c for axis, c in enumerate(place))
        found[centre][tuple(gaps[axis] for axis in moving)].append(value)
    written = {b for b, uses in accesses(node).items() if any(use.writes for use in uses)}
    parts = [slice_of(whole.body.nodes, values) for terms in found.values() for values in terms.values()]
    is_pure = all(
        written.isdisjoint(n.free) and not any(v.is_buffer for v in n.outputs) for p in parts for n in p.nodes
    )
    return (moving, found) if is_pure and sum(cost.nominal_work(part.nodes) for part in parts) <= MAX_WORK else None


def _gather(whole: Nest, buffer: Var, moving: Sequence[int], centre: Shape, terms: Terms) -> None:
    lows, highs = ([extreme(column) for column in zip(*terms, strict=True)] for extreme in (min, max))
    indices, extents = whole.body.params, []
    for count, index, axis, low, high in zip(whole.extents, indices, moving, lows, highs, strict=True):
        is_whole = (centre[axis].substitute({index: ZERO}) + low, count + high - low) == (0, buffer.shape[axis])
        extents.append(count + high - low if is_whole else select(less(0, count), count + high - low, 0))

    def term(values: Sequence[Atom], origin: Sequence[Poly]) -> list[Atom]:
        part = replace(slice_of(whole.body.nodes, values), params=indices)
        return [reduce(operator.add, Rewriter().inline(part, origin))]

    def gather_one(position: Shape) -> None:
        total, target = constant(0, buffer.dtype), [p + low for p, low in zip(position, lows, strict=True)]
        for offsets, values in terms.items():
            origin = [p - offset for p, offset in zip(target, offsets, strict=True)]
            exists = reduce(operator.and_, map(in_range, origin, whole.extents, strict=False))
            total += branch(exists, partial(term, values, origin), lambda: [constant(0, buffer.dtype)])[0]
        store(buffer, Rewriter(dict(zip(indices, target, strict=True))).all(centre), total, add)

    nest(extents, gather_one)


class _Gatherer(Rewriter):
    def loop(self, loop: Loop) -> Sequence[Atom]:
        if not is_wide(old := loop.node()):
            return super().loop(loop)
        node = Rewriter(self.values).copy_loop(loop).node()
        whole, gathered = Nest.of(node), set()
        for buffer in () if can_fail(old) else whole.shared:
            if found := _terms(whole, node, buffer):
                gathered.add(buffer)
                for centre, terms in found[1].items():
                    _gather(whole, buffer, found[0], centre, terms)
        if not gathered:
            return append(node)
        rest = tuple(n for n in whole.body.nodes if n.op is not STORE or n.inputs[0] not in gathered)
        nest(whole.extents, partial(Rewriter().inline, Block(whole.body.params, rest, ())))
        return ()


def gather_neighbours(program: Program) -> Program:
    return _Gatherer().program(program)
