"""The order of the passes."""

from collections import Counter
from collections.abc import Callable

from jitgrad.errors import locate, too_large
from jitgrad.ir.nodes import Program, walk
from jitgrad.ops.rules import drop_rules
from jitgrad.optimize.buffer_sharing import assign_storage, merge_buffers
from jitgrad.optimize.bufferize import bufferize
from jitgrad.optimize.cuda.gathers import gather_neighbours
from jitgrad.optimize.cuda.launches import form_launches
from jitgrad.optimize.cuda.nests import distribute
from jitgrad.optimize.cuda.substitutes import expand_special_functions, use_libraries
from jitgrad.optimize.fission import split_stages
from jitgrad.optimize.forwarding import find_accumulations, forward_stores
from jitgrad.optimize.fuse import fuse
from jitgrad.optimize.hints import add_hints
from jitgrad.optimize.loops import flatten_branches, hoist_allocations, run_forwards, unroll
from jitgrad.optimize.outer_loops import choose_lanes, vectorize
from jitgrad.optimize.parallel import parallelize
from jitgrad.optimize.prefetch import add_prefetches
from jitgrad.optimize.products import accumulate_products, tile_products
from jitgrad.optimize.quotients import cancel_quotients, nest_quotients
from jitgrad.optimize.ranges import split_ranges
from jitgrad.optimize.real_parts import split_complex
from jitgrad.optimize.recurrences import carry_neighbours, shorten_recurrences
from jitgrad.optimize.simplify import simplify
from jitgrad.optimize.sums import block_sums, expose_sums, gather_stencils, promote_accumulators

MAX_NODES = 30_000
Pass = Callable[[Program], Program]
_TO_LOOPS: tuple[Pass, ...] = (
    bufferize,
    cancel_quotients,
    simplify,
    expose_sums,
    simplify,
    forward_stores,
    run_forwards,
    fuse,
    unroll,
    forward_stores,
    flatten_branches,
)
PASSES: tuple[Pass, ...] = (
    drop_rules,
    split_complex,
    simplify,
    accumulate_products,
    *_TO_LOOPS,
    nest_quotients,
    split_ranges,
    run_forwards,
    find_accumulations,
    simplify,
    choose_lanes,
    parallelize,
    tile_products,
    split_stages,
    vectorize,
    promote_accumulators,
    gather_stencils,
    block_sums,
    carry_neighbours,
    forward_stores,
    simplify,
    merge_buffers,
    hoist_allocations,
    shorten_recurrences,
    add_hints,
    add_prefetches,
    assign_storage,
)
CUDA_PASSES: tuple[Pass, ...] = (
    drop_rules,
    split_complex,
    simplify,
    use_libraries,
    *_TO_LOOPS,
    expand_special_functions,
    find_accumulations,
    simplify,
    distribute,
    gather_neighbours,
    forward_stores,
    fuse,
    forward_stores,
    distribute,
    form_launches,
    merge_buffers,
    hoist_allocations,
)


def _within_limit(program: Program) -> Program:
    if sum(node.size for node in program.body.nodes) > MAX_NODES:
        lines = Counter(node.location._replace(stage="forward") for node in walk(program.body.nodes) if node.location)
        error = too_large(f"it comes to more than {MAX_NODES:,} operations, the most of them from this line")
        raise locate(error, max(lines, key=lines.__getitem__, default=None))
    return program


def optimize(program: Program, device: str) -> Program:
    for step in CUDA_PASSES if device == "cuda" else PASSES:
        program = step(_within_limit(program))
    return program
