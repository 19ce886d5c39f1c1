"""Mark the solver loops that stop before their derivatives have converged.

That happens if a loop starts near its solution, or if a Krylov method finds the exact solution in a small subspace.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jitgrad.autodiff.singular.analysis import ValueAnalysis
from jitgrad.autodiff.singular.markers import (
    MAX_THRESHOLD,
    CountingRewriter,
    count_true,
    mark_count,
    test_tiny_threshold,
)
from jitgrad.ir.builder import region
from jitgrad.ir.control import IF, WHILE, Loop
from jitgrad.ir.dataflow import reachable, region_flows, tests_of
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.ir.poly import size_of
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import BOOL, FLOAT, TRUE, Atom, Var, constant, use, variables_in
from jitgrad.ops import arithmetic as op, transcendental
from jitgrad.ops.reductions import reduce_sum

_CONVERGED_WEIGHT = 2.0**-10  # In a loop's own count, to which each residual near the tolerance adds 1.


class ConvergenceTest(NamedTuple):
    residual: Atom
    tolerance: Atom
    loop: Node
    is_in_body: bool


def find_convergence_tests(analysis: ValueAnalysis) -> dict[Node, ConvergenceTest | None]:
    """Return the comparisons that end a `while` loop. Those that do not test a residual map to None."""
    sources: dict[Var, set[Var]] = defaultdict(set)
    for node in analysis.nodes:
        if node.op is IF or not node.blocks:
            for var, operands in region_flows(node) if node.blocks else ((out, node.inputs) for out in node.outputs):
                sources[var] = {v for v in variables_in([*operands, *node.inputs[:1]]) if v.dtype == BOOL}
    tests: dict[Node, ConvergenceTest | None] = {}
    for loop in (node for node in analysis.nodes if node.op is WHILE):
        body = set(walk(loop.blocks[0].nodes))
        conditions = list(filter(None, map(analysis.get_definition, reachable(variables_in(tests_of(loop)), sources))))
        for test in conditions:
            if test.op in (op.less, op.less_equal) and analysis.is_relevant(test):
                pair = analysis.split_threshold(test)
                is_residual = pair and _may_be_residual(analysis, pair[0])
                tests[test] = ConvergenceTest(*pair, loop, test in body) if pair and is_residual else None
        if any(map(tests.get, conditions)):  # Beside a tolerance, as in `np.allclose`, equality is no special case.
            tests |= {test: None for test in conditions if test.op in (op.equal, op.not_equal)}
    return tests


def _may_be_residual(analysis: ValueAnalysis, atom: Atom) -> bool:
    """Return whether `atom` may measure convergence, unlike a clock or a position that a loop advances."""
    node = analysis.get_definition(atom)
    return analysis.is_magnitude(atom) or (node is not None and node.op not in (op.add, op.select, IF))


def _get_krylov_dimension(analysis: ValueAnalysis, loop: Node) -> Atom | None:
    """Return the size of the vectors of `loop`, if it divides by an inner product to get a step length."""
    divisions = (node for node in walk(loop.blocks[0].nodes) if node.op is op.divide and not node.result.shape)
    divisors = filter(None, (analysis.get_definition(node.inputs[1]) for node in divisions))
    vectors = [carry for carry in Loop.of(loop).carries if carry.shape and analysis.is_varied(carry)]
    has_inner_product = any(node.op is reduce_sum and analysis.is_varied(node.result) for node in divisors)
    return size_of(vectors[0].shape) if vectors and has_inner_product else None


class _SolverMarker(CountingRewriter):
    """Within a Krylov loop, `total` records whether the residual came near the tolerance before it passed it."""

    def __init__(self, tests: dict[Node, ConvergenceTest], dimensions: dict[Node, Atom]) -> None:
        super().__init__()
        self.tests, self.dimensions = tests, dimensions
        self.counted_loop: Node | None = None

    def adds_to_total(self, node: Node) -> bool:
        tests = (self.tests.get(inner) for inner in walk([node] * bool(self.counted_loop)))
        return any(test and test.loop is self.counted_loop for test in tests)

    def node(self, node: Node) -> Sequence[Atom]:
        if node in self.dimensions:
            return self.mark_abrupt_convergence(node)
        if test := self.tests.get(node):
            residual, tolerance = self.all(test[:2])
            is_near = test_tiny_threshold(
                tolerance, residual, op.minimum(transcendental.sqrt(tolerance), MAX_THRESHOLD)
            )
            is_first = op.equal(self(use(test.loop.blocks[0].params[0])), 0) if test.is_in_body else TRUE
            # One element that is far from converged keeps the loop running for all of them.
            mark_count(count_true(op.equal(count_true(~is_near, residual), 0) & is_first, residual))
        return super().node(node)

    def count_node(self, node: Node) -> Sequence[Atom]:
        residual, tolerance = self.all(self.tests[node][:2])
        converged = count_true(test_tiny_threshold(tolerance, residual, tolerance), residual)
        near = count_true(test_tiny_threshold(tolerance, residual, transcendental.sqrt(tolerance)), residual)
        self.total = self.total + (near - converged + _CONVERGED_WEIGHT * converged)
        return Rewriter.node(self, node)

    def mark_abrupt_convergence(self, node: Node) -> Sequence[Atom]:
        outer = self.total, self.counted_loop
        self.total, self.counted_loop = constant(0, FLOAT), node
        outputs = self.count_in_loop(Loop.of(node))
        is_abrupt = op.less(0, self.total) & op.less(self.total, 1)
        self.total, self.counted_loop = outer
        # The count falls as the subspace grows, and is 0 for the whole space, where the derivative is exact.
        missing_dimensions = op.cast(self(self.dimensions[node]) - outputs[-1], FLOAT)
        mark_count(op.select(is_abrupt, op.maximum(missing_dimensions, 0), 0))
        return outputs


def mark_early_convergence(block: Block, analysis: ValueAnalysis) -> Block:
    """Return `block` with markers for its solver loops, or `block` itself if it has none."""
    tests = {node: test for node, test in find_convergence_tests(analysis).items() if test}
    if not tests:
        return block
    loops = {test.loop for test in tests.values() if test.is_in_body}
    dimensions = {loop: size for loop in loops if (size := _get_krylov_dimension(analysis, loop)) is not None}
    with region(isolated=True) as inside:
        results = _SolverMarker(tests, dimensions).inline(block)
    return replace(block, nodes=tuple(inside.nodes), results=results)
