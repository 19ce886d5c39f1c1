"""Cut a loop into tiles and its body into stages, so that each stage runs over a whole tile before the next."""

from collections.abc import Sequence
from functools import partial

from jitgrad.ir.control import Loop, repeat
from jitgrad.ir.nodes import Node
from jitgrad.ir.poly import Poly, axes, smaller
from jitgrad.ir.values import Atom, called, in_order, use, variables_in
from jitgrad.ops.arithmetic import named
from jitgrad.ops.buffers import ALLOCATE, LOAD, allocate, load, store
from jitgrad.ops.products import GEMM
from jitgrad.optimize.accesses import written_by
from jitgrad.optimize.relocate import Relocator
from jitgrad.optimize.storage import Place


def emit_tiled(loop: Loop, stages: Sequence[Sequence[Node]], tile: Poly, carrying: int = 0) -> Sequence[Atom]:
    """Values pass between the stages in buffers of a tile's length. The carries belong to the stage `carrying`."""
    allocations = {node.outputs[0]: node for node in loop.nodes if node.op is ALLOCATE}
    groups = [[node for node in stage if node.op is not ALLOCATE] for stage in stages]
    needs = [{var for node in group for var in node.free} for group in groups]
    needs[carrying] |= variables_in(loop.nexts)
    origin = {out: s for s, group in enumerate(groups) for node in group for out in node.outputs}
    origin |= dict.fromkeys(loop.carries, carrying)
    # What was loaded from an array that the loop leaves alone is loaded again, not passed on.
    written = written_by(loop.node()).union(allocations)
    again = {
        n.outputs[0]: n for n in loop.nodes if n.op is LOAD and n.free.isdisjoint(origin) and n.inputs[0] not in written
    }
    crossing = in_order(v for v, s in origin.items() if v not in again and any(v in need for need in needs[s + 1 :]))
    passed = {var: allocate((tile,), var.dtype, var.name) for var in crossing}
    is_product = [bool(group) and group[0].op is GEMM and "along" in group[0].attrs for group in groups]
    # A buffer gets a row for each iteration if two stages use it, or a product, which takes all the rows at once.
    widened = {
        buffer: allocate((tile, *buffer.shape), buffer.dtype, buffer.name)
        for buffer in allocations
        if sum(2 if is_product[s] else 1 for s, need in enumerate(needs) if buffer in need) > 1
    }

    def relocator(start: Poly, i: Poly) -> Relocator:
        copy = Relocator({old: Place(new, (i, *axes(len(old.shape)))) for old, new in widened.items()})
        copy.bind([loop.index], [start + i])
        return copy

    def run_stage(s: int, start: Poly, i: Poly, *state: Atom) -> Sequence[Atom]:
        copy = relocator(start, i)
        copy.bind(loop.carries, state)
        copy.nodes(node for buffer, node in allocations.items() if buffer in needs[s] and buffer not in widened)
        for var in in_order(v for v in needs[s] if origin.get(v, s) < s):
            if var in again:
                copy.nodes([again[var]])
            else:
                copy.bind([var], [load(passed[var], [i])])
        copy.nodes(groups[s])
        for var in crossing:
            if origin[var] == s:
                store(passed[var], [i], copy(use(var)))
        return copy.all(loop.nexts) if s == carrying else ()

    def run_tile(number: Poly, *carries: Atom) -> Sequence[Atom]:
        start = number * tile
        length = called("tile_length", named(smaller(tile, loop.head - start)))
        for s, group in enumerate(groups):
            if is_product[s]:
                GEMM.over_rows(group[0], length, lambda i, buffer, at: relocator(start, i).place(buffer, at))
            elif group or s == carrying:
                results = repeat(length, partial(run_stage, s, start), carries if s == carrying else ())
                carries = results if s == carrying else carries
        return carries

    return repeat((loop.head + tile - 1) // tile, run_tile, loop.inits, name="tile")
