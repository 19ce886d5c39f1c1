"""Share out a nest among the threads of a grid.

Each thread strides through the iterations, and neighbouring threads take neighbouring elements. A thread
folds values into variables of its own as long as it can, and only then into what the threads share.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitgrad.ir import cost
from jitgrad.ir.builder import cursor, emit, region
from jitgrad.ir.control import nest, repeat
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.ir.poly import ONE, ZERO, Poly, Shape, axes, larger, size_of, smaller
from jitgrad.ir.rewrite import Rewriter, map_blocks
from jitgrad.ir.values import Var, variables_in
from jitgrad.ops.arithmetic import add, named
from jitgrad.ops.buffers import STORE, allocate, load, store
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.grids import GRID_SIZE, STORE_ATOMIC, STORE_FOR_BLOCK
from jitgrad.ops.reductions import identity_of, kept
from jitgrad.optimize.cuda.nests import Nest
from jitgrad.optimize.relocate import Relocator
from jitgrad.optimize.storage import Place
from jitgrad.optimize.sums import with_local_accumulators

WARP = 32
LEAST_RUN = 8  # Terms that a thread folds before an atomic operation.
OWN_ELEMENTS = 32  # Of an accumulator that each thread has a copy of.
REPLICAS, REPLICATED_ELEMENTS = 1024, 2**19  # At most, so that they stay in the L2 cache.
EVERY_THREAD = Poly.of(2**40)


def _leaves(whole: Nest, accumulator: Var) -> set[Var]:
    return variables_in(c for use in whole.shared[accumulator] for c in use.coordinates or ())


def _owned_axes(whole: Nest, accumulators: Sequence[Var]) -> list[int]:
    """The axes that pick an element of some accumulator, if the other axes only fold values into that element."""
    inside = {var for node in walk(whole.body.nodes) for var in node.outputs}
    inside.update(var for node in walk(whole.body.nodes) for block in node.blocks for var in block.params)
    for buffer in accumulators:
        leaves = _leaves(whole, buffer)
        owned = [axis for axis, index in enumerate(whole.body.params) if index in leaves]
        if inside.isdisjoint(leaves) and len(owned) < len(whole.extents):
            return owned
    return []


def _stride(first: Poly, end: Poly, step: Poly, body: Callable[[Poly], object]) -> None:
    repeat(named(larger((end - first + step - 1) // step, ZERO)), lambda k: (body(named(first + k * step)),)[1:])


def _unravel(flat: Poly, extents: Shape) -> list[Poly]:
    position: list[Poly] = []
    for extent in extents[:0:-1]:
        quotient = named(flat // extent)
        position, flat = [named(flat - quotient * extent), *position], quotient
    return [flat, *position][: len(extents)]


def _with_atomics(block: Block, shared: set[Var]) -> Block:
    def changed(node: Node) -> Node:
        is_shared = node.op is STORE and node.inputs[0] in shared
        return replace(node, op=STORE_ATOMIC) if is_shared else map_blocks(node, lambda b: _with_atomics(b, shared))

    return replace(block, nodes=tuple(map(changed, block.nodes)))


def _own_copy(buffer: Var, combine: Elementwise) -> Var:
    own = allocate(buffer.shape, buffer.dtype, buffer.name)
    nest(buffer.shape, lambda at: store(own, at, identity_of(combine, buffer.dtype)))
    return own


def _fold_in(buffer: Var, own: Var, combine: Elementwise) -> None:
    nest(buffer.shape, lambda at: emit(STORE_FOR_BLOCK, buffer, load(own, at), *at, combine=combine))


def _launch_nest(shape: Shape, body: Callable[[Shape], None]) -> None:
    with region() as inside:
        nest(shape, body)
    launch(Nest.of(inside.nodes[0]), Rewriter(), Relocator)


def _replicas(buffer: Var, combine: Elementwise, iterations: Poly) -> Var:
    """Copies of an accumulator along a last axis, so that neighbouring threads do not wait for one element."""
    most = smaller(emit(GRID_SIZE, iterations), Poly.of(REPLICAS))
    count = smaller(larger(Poly.of(REPLICATED_ELEMENTS) // larger(size_of(buffer.shape), ONE), ONE), most)
    copies = allocate((*buffer.shape, named(count)), buffer.dtype, f"{buffer.name}_parts")
    _launch_nest(copies.shape, lambda at: store(copies, at, identity_of(combine, buffer.dtype)))
    return copies


def _fold_replicas(buffer: Var, copies: Var, combine: Elementwise) -> None:
    _launch_nest(copies.shape, lambda at: store(buffer, at[:-1], load(copies, at), combine))


def launch(whole: Nest, outer: Rewriter, prepare: Callable[[dict[Var, Place]], Rewriter]) -> None:
    """`outer` gives the extents. `prepare` starts a thread, and gives what copies the body."""
    folds = {buffer: uses[0].combine or add for buffer, uses in whole.shared.items()}
    sized = [buffer for buffer in folds if ZERO not in buffer.shape]  # The type of a growable one has no length.
    small = [buffer for buffer in sized if cost.is_small(outer(buffer).shape, OWN_ELEMENTS)]
    crowded = [b for b in sized if b not in small and _leaves(whole, b).isdisjoint(whole.body.params)]
    replicas = {buffer: _replicas(outer(buffer), folds[buffer], outer(size_of(whole.extents))) for buffer in crowded}
    others = [buffer for buffer in folds if buffer not in (*small, *crowded)]
    extents, owned = outer.all(whole.extents), _owned_axes(whole, others)
    folded = kept(range(len(extents)), owned)
    places, terms = (named(size_of(extents[axis] for axis in group)) for group in (owned, folded))
    is_along_rows = len(extents) - 1 in folded
    if owned:
        least = Poly.of(WARP if is_along_rows else 1)
        wanted = larger(emit(GRID_SIZE, EVERY_THREAD) // larger(places, ONE), least)
        slices = named(smaller(wanted, larger(terms // LEAST_RUN, ONE)))
    threads = emit(GRID_SIZE, places * slices if owned else terms)

    def run_slice(copy: Rewriter, place: Poly, first: Poly, step: Poly) -> None:
        fixed = _unravel(place, kept(extents, folded))

        def run_one(term: Poly) -> None:
            position = dict(zip((*owned, *folded), (*fixed, *_unravel(term, kept(extents, owned))), strict=True))
            copy.inline(whole.body, map(position.get, range(len(extents))))

        _stride(first, terms, step, run_one)

    def run_share(copy: Rewriter, share: Poly) -> None:
        pair = _unravel(share, (places, slices)) if is_along_rows else _unravel(share, (slices, places))[::-1]
        run_slice(copy, pair[0], pair[1], slices)

    def run_thread(thread: Poly) -> None:
        copy = prepare({b: Place(r, (*axes(len(b.shape)), named(thread % r.shape[-1]))) for b, r in replicas.items()})
        copies = {buffer: _own_copy(outer(buffer), folds[buffer]) for buffer in small}
        copy.values.update(copies)
        with region() as inside:
            if owned:
                _stride(thread, places * slices, threads, lambda share: run_share(copy, share))
            else:
                run_slice(copy, ZERO, thread, threads)
        body = Block((), tuple(with_local_accumulators(inside.nodes)), ())
        cursor.region.nodes += _with_atomics(body, {*outer.all(others), *replicas.values()}).nodes
        for buffer in small:
            _fold_in(outer(buffer), copies[buffer], folds[buffer])

    repeat(threads, run_thread, schedule="parallel")
    for buffer, copies in replicas.items():
        _fold_replicas(outer(buffer), copies, folds[buffer])
