"""Find the operations of a function at which the chain rule can fail, and put a marker after each.

At first order, one kink is harmless: its convention lies between the one-sided derivatives, which are equal if the
function is differentiable. So are several kinks of one value whose conventions are all the mean of the two sides.
That leaves ReLU, L1 penalties and upwind schemes without markers.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jitgrad.autodiff.singular.analysis import ARITHMETIC, LENGTHS, ValueAnalysis
from jitgrad.autodiff.singular.markers import WEAK_MARKER_WEIGHT, count_true, mark_count, test_tiny_threshold
from jitgrad.autodiff.singular.solvers import find_convergence_tests, mark_early_convergence
from jitgrad.errors import Location
from jitgrad.ir.builder import located, region
from jitgrad.ir.control import Failure, check
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.poly import ONE, ZERO, axes, larger
from jitgrad.ir.rewrite import map_blocks
from jitgrad.ir.values import BOOL, Atom, Var, value_of
from jitgrad.ops import arithmetic as op, transcendental
from jitgrad.ops.indexing import index
from jitgrad.ops.overflow import may_overflow
from jitgrad.ops.reductions import reduce_max, reduce_min, reduce_sum, spread
from jitgrad.ops.sorting import argsort, sort

CORE_FRACTION = 1e-2  # Of such a branch's width. Further out, the threshold may be a cutoff in small units.
_ORDERINGS, _EQUALITIES = (op.less, op.less_equal), (op.equal, op.not_equal)
_EXTREMES, _REDUCED_EXTREMES = (op.maximum, op.minimum), (reduce_max, reduce_min)
# The operand's magnitude at which the derivative is infinite, by the primitive's name.
_SINGULAR_MAGNITUDES = {"sqrt": 0, "cbrt": 0, "power": 0, "arcsin": 1, "arccos": 1, "arccosh": 1}
_VANISHING_FUNCTIONS = {"expm1", "log1p", "sin", "tan", "sinh", "tanh", "arcsin", "arctan", "arcsinh", "arctanh", "erf"}
# The index of the output with the eigenvalues or singular values. The vectors follow it.
_SPECTRA = {"eigh": 1, "hermitian_eigh": 1, "svd": 1}
_SINGULAR_MATRIX_RULES = ("qr", "cofactors", "derivative_guard", *_SPECTRA)
Test = Callable[[], Atom]  # Emits the elementwise condition for being on the singular point, or a count.


class Marked(NamedTuple):
    """`nonfinite_location` is that of an operation whose derivative may be non-finite where the function's is not."""

    block: Block
    nonfinite_location: Location | None


class _Tie(NamedTuple):
    """A kink or jump. Ties with the same `key` are of one value; those with the same `convention` agree at the tie."""

    node: Node
    key: Hashable
    convention: Hashable
    test: Test


def _has_infinite_operand(node: Node) -> bool:
    return any(np.isinf(value_of(x) or 0) for x in node.inputs)


def _find_ties(analysis: ValueAnalysis, node: Node) -> Iterator[_Tie]:
    x = node.inputs[0]
    if node.op in (op.absolute, op.sign, op.copysign) and x.dtype.kind == "f":
        convention = "mean" if node.op is op.absolute else "jump"
        x = node.inputs[-1]
        yield _Tie(node, analysis.get_tie_key(x), convention, partial(op.equal, x, 0))
    elif node.op in (*_EXTREMES, *_ORDERINGS) and x.dtype.kind == "f" and not _has_infinite_operand(node):
        # `a < b` and `b <= a` put the tie on the same side.
        sides = node.inputs if node.op is op.less else node.inputs[::-1]
        convention = "mean" if node.op in _EXTREMES else sides  # type: ignore[assignment]
        yield _Tie(node, analysis.get_tie_key(*node.inputs), convention, partial(_test_finite_equal, *node.inputs))
    elif node.op in _REDUCED_EXTREMES:
        yield _Tie(node, (analysis.strip_scaling(x),), "mean", partial(_test_tied_extreme, node))
    elif node.op in (sort, argsort) and x.dtype.kind == "f":
        yield _Tie(node, (analysis.strip_scaling(x),), "order", lambda: _test_gaps(sort(x), 0))


def _find_special_cases(analysis: ValueAnalysis, node: Node, is_sampled: bool) -> Iterator[Test]:
    a, b = node.inputs
    if node.op in _EQUALITIES:
        reductions = [analysis.get_definition(analysis.strip_scaling(side)) for side in (a, b)]
        is_mask = any(reduction and reduction.op in _REDUCED_EXTREMES for reduction in reductions)
        if a != b and not is_mask and not _has_infinite_operand(node):
            yield partial(_test_finite_equal, a, b)
    elif a.dtype.kind == "f" and (pair := analysis.split_threshold(node)):
        value, threshold = pair
        if analysis.is_magnitude(value) or (node.op in _ORDERINGS and value_of(threshold) is not None):
            yield lambda: test_tiny_threshold(threshold, value, CORE_FRACTION * threshold)
            if is_sampled:
                yield lambda: _count_within_branch(threshold, value)


def _find_singular_derivatives(analysis: ValueAnalysis, node: Node, is_higher_order: bool) -> Iterator[Test]:
    """Yield the tests for a derivative that is infinite, or is set to 0 by convention."""
    x = node.inputs[0]
    if (
        node.op.name in _SINGULAR_MAGNITUDES
        and x.dtype.kind == "f"
        and analysis.is_varied(x)
        and not analysis.is_positive(x)
    ):
        if is_higher_order or not (node.op is transcendental.sqrt and analysis.is_sum_of_squares(x)):
            yield lambda: op.equal(op.absolute(x), _SINGULAR_MAGNITUDES[node.op.name])
    elif is_higher_order and node.op in LENGTHS and not (node.op is op.absolute and x.dtype.kind == "f"):
        if not analysis.is_positive(x):
            yield lambda: op.equal(node.result, 0)


def _find_degeneracies(analysis: ValueAnalysis, node: Node, is_higher_order: bool) -> Iterator[Test]:
    if node.op.name == "qr":
        r, (*batch, position) = node.outputs[1], axes(len(node.outputs[1].shape) - 1)
        yield lambda: _test_negligible(index(r, (*batch, position, position), r.shape[:-1]))
    elif node.op.name in _SPECTRA:
        values, *vectors = node.outputs[_SPECTRA[node.op.name] :]
        if is_higher_order or not analysis.active.isdisjoint(vectors):
            yield lambda: _test_gaps(values, _get_relative_gap(values))
            if node.op.name == "svd":
                yield partial(_test_negligible, values)


def _find_divided_differences(analysis: ValueAnalysis, node: Node, is_higher_order: bool) -> Iterator[Test]:
    """Yield the test for `(f(a) - f(b)) / (a - b)` and the like, whose derivative cancels where `a` is nearly `b`."""
    difference = analysis.get_definition(analysis.strip_scaling(node.inputs[1]))
    if difference and difference.op is op.subtract and difference.result.dtype.kind == "f":
        operands = list(filter(analysis.is_varied, difference.inputs))
        if operands and all(operand in analysis.find_operands(node.inputs[0]) for operand in operands):
            gap = _get_relative_gap(difference.result) ** (0.5 if is_higher_order else 1)
            yield lambda: op.less(op.absolute(difference.result), gap * op.absolute(operands[0]))


def _find_removable_quotients(analysis: ValueAnalysis, node: Node) -> Iterator[Test]:
    """Yield the test for `expm1(x) / x`, `x / sin(x)` and the like, whose derivative cancels where `x` is nearly 0."""
    for side, other in (node.inputs, node.inputs[::-1]):
        for term in analysis.find_terms(side):
            if term.op.name in _VANISHING_FUNCTIONS and term.result.dtype.kind == "f":
                (x,) = term.inputs
                operands = set(analysis.find_operands(x, ARITHMETIC))
                is_shared = not operands.isdisjoint(analysis.find_operands(other, ARITHMETIC))
                if is_shared and operands.isdisjoint(analysis.thresholded):  # Otherwise a branch handles that range.
                    yield partial(_test_near_zero, x)


def _test_near_zero(x: Atom) -> Atom:
    return op.less(op.absolute(x), _get_relative_gap(x))


def _test_subnormal(node: Node, create_failure: Callable[[Location | None], Failure] | None) -> Atom:
    """Test for an operand of `log` whose reciprocal overflows. No limit helps, so the sampled block raises."""
    (x,) = node.inputs
    count = count_true(op.less(0, x) & op.less(x, 1 / float(np.finfo(x.dtype).max)), x)
    if create_failure:
        check(op.equal(count, 0), create_failure(node.location))
    return count


def _test_finite_equal(a: Atom, b: Atom) -> Atom:
    is_constant = any(value_of(side) is not None for side in (a, b))
    return op.equal(a, b) if is_constant else op.equal(a - b, 0)


def _test_tied_extreme(node: Node) -> Atom:
    (x,), over = node.inputs, node.attrs["over"]
    return op.less(1, reduce_sum(op.indicator(op.equal(x, spread(node.result, over, x.shape)), x), over))


def _get_relative_gap(values: Atom) -> float:
    """Return the gap below which rounding makes a divided difference lose half of its digits."""
    return float(np.sqrt(np.finfo(values.dtype).eps))


def _get_largest_magnitude(values: Atom, shape: Sequence[Atom]) -> Atom:
    last = [len(values.shape) - 1]
    return spread(reduce_max(op.absolute(values), last), last, tuple(shape))


def _test_gaps(ordered: Atom, relative_gap: float) -> Atom:
    *batch, position = axes(len(ordered.shape))
    shape = (*ordered.shape[:-1], larger(ordered.shape[-1] - ONE, ZERO))
    gaps = op.absolute(index(ordered, (*batch, position + 1), shape) - index(ordered, (*batch, position), shape))
    return op.less_equal(gaps, relative_gap * _get_largest_magnitude(ordered, shape) if relative_gap else 0)


def _test_negligible(values: Atom) -> Atom:
    return op.less_equal(op.absolute(values), _get_relative_gap(values) * _get_largest_magnitude(values, values.shape))


def _count_within_branch(threshold: Atom, value: Atom) -> Atom:
    return WEAK_MARKER_WEIGHT * count_true(test_tiny_threshold(threshold, value, threshold), value)


def _is_mirrored(analysis: ValueAnalysis, node: Node) -> bool:
    """Return whether `node` compares one `abs`, as `max(0, 1 - abs(x))` does. Its two ties take opposite sides."""
    terms = [term for x in node.inputs for term in analysis.find_terms(x)] if node.op in _ORDERINGS else []
    return sum(term.op is op.absolute for term in terms) == 1


def _select_hidden_ties(analysis: ValueAnalysis, ties: Iterable[_Tie]) -> Iterator[_Tie]:
    """Yield those of `ties` that meet two different conventions."""
    groups: dict[Hashable, list[_Tie]] = defaultdict(list)
    for tie in ties:
        groups[tie.key].append(tie)
    for group in groups.values():
        is_mixed = len({tie.convention for tie in group}) > 1
        yield from (tie for tie in group if is_mixed or _is_mirrored(analysis, tie.node))


def mark_singular_points(
    block: Block,
    inputs: Sequence[Var],
    result_count: int,
    is_higher_order: bool,
    create_range_failure: Callable[[Location | None], Failure] | None,
    marks_infinities: bool,
) -> Marked:
    """Return `block` with markers, for differentiating its first `result_count` results with respect to `inputs`.

    An infinite derivative gets a marker only at higher order or if `marks_infinities`. Otherwise the caller can test
    the result, which costs nothing where that derivative is discarded. `create_range_failure` is given if the block
    will be sampled. The markers then also tell which samples lie within a special-case branch.
    """
    analysis = ValueAnalysis(block, inputs, result_count)
    if (with_solvers := mark_early_convergence(block, analysis)) is not block:
        block, analysis = with_solvers, ValueAnalysis(with_solvers, inputs, result_count)
    relevant, loop_tests = list(filter(analysis.is_relevant, analysis.nodes)), find_convergence_tests(analysis)
    tests: dict[Node, list[Test]] = defaultdict(list)
    ties = [tie for node in relevant for tie in _find_ties(analysis, node)]
    for tie in ties if is_higher_order else _select_hidden_ties(analysis, ties):
        tests[tie.node].append(tie.test)
    nonfinite = []
    for node in relevant:
        if node.op in (*_ORDERINGS, *_EQUALITIES, op.maximum) and node not in loop_tests:
            tests[node] += _find_special_cases(analysis, node, create_range_failure is not None)
        elif node.op is op.divide:
            tests[node] += _find_divided_differences(analysis, node, is_higher_order)
            tests[node] += _find_removable_quotients(analysis, node)
        elif node.op is transcendental.log and node.result.dtype.kind == "f" and may_overflow(node.inputs[0]):
            tests[node].append(partial(_test_subnormal, node, create_range_failure))
        tests[node] += _find_degeneracies(analysis, node, is_higher_order)
        infinities = list(_find_singular_derivatives(analysis, node, is_higher_order))
        tests[node] += infinities * (is_higher_order or marks_infinities)
        if infinities or node.op.name in _SINGULAR_MATRIX_RULES:
            nonfinite.append(node)
    if any(node.op is op.select for node in relevant):  # A discarded NaN would spread through a product's transpose.
        nonfinite += [node for node in relevant if node.op.name == "matmul"]
    # The gradient of a sum of squares is 0 where the sum is, so the root's infinite derivative could only give NaN.
    roots = {
        n
        for n in relevant
        if n.op is transcendental.sqrt and n.result.dtype.kind == "f" and analysis.is_sum_of_squares(n.inputs[0])
    }

    def mark_block(inner: Block) -> Block:
        nodes: list[Node] = []
        for node in inner.nodes:
            nodes.append(replace(node, op=transcendental.norm_root) if node in roots else map_blocks(node, mark_block))
            with region(isolated=True) as inside, located(node.location):
                for test in tests.get(node, ()):
                    found = test()
                    mark_count(count_true(found, node.inputs[0]) if found.dtype == BOOL else found)
            nodes += inside.nodes
        return replace(inner, nodes=tuple(nodes))

    marked = mark_block(block) if roots or any(tests.values()) else block
    return Marked(marked, nonfinite[0].location if nonfinite else None)
