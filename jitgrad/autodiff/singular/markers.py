"""Markers count the values that lie on a singular point at run time.

A marker is a `check` with a special failure, so every transformation carries it along. `count_markers` replaces the
markers of a block by a running sum, which keeps loops free to be fused and vectorized.
"""

from collections.abc import Sequence
from dataclasses import replace

from jitgrad.errors import JitgradError, Location
from jitgrad.ir.blocks import split
from jitgrad.ir.builder import append, cursor, located, region
from jitgrad.ir.control import SINGULAR_POINT, Failure, Loop, arm, branch_node, check, is_loop, is_marker
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.rewrite import Rewriter, map_blocks
from jitgrad.ir.values import FALSE, FLOAT, Atom, Var, constant, is_complex, real_dtype
from jitgrad.ops import arithmetic
from jitgrad.ops.arithmetic import absolute, cast, less, less_equal, select
from jitgrad.ops.complex import imag, real
from jitgrad.ops.reductions import reduce_sum

MAX_THRESHOLD = 1e-4  # A solver's tolerance, or the width of a branch that stands for the point 0, is at most this.
CORRECTION_WEIGHT = 2.0**60  # Marks a derivative that was replaced by its limit, which has no derivative itself.
WEAK_MARKER_WEIGHT = 2.0**-32  # Such markers never add up to a singular point, but still tell samples apart.


class SingularPointFound(JitgradError):
    """The fast kernel has met a singular point. The dispatcher catches this, and calls the kernel that takes limits."""


def mark_count(count: Atom) -> None:
    failure = Failure(SINGULAR_POINT, "SingularPoint", (FLOAT,), SingularPointFound, cursor.location)
    check(~is_singular(count), failure, count)


def is_singular(count: Atom) -> Atom:
    return less(0.5, count)


def count_true(condition: Atom, like: Atom) -> Atom:
    """Return the number of true elements of `condition` as a float64. The sum has the dtype of `like`, to vectorize."""
    return cast(reduce_sum(cast(condition, real_dtype(like.dtype))), FLOAT)


def test_tiny_threshold(threshold: Atom, value: Atom, margin: Atom) -> Atom:
    """Return whether `threshold` is tiny and the magnitude of `value` is at most `margin`."""
    is_tiny = less(0, threshold) & less_equal(threshold, MAX_THRESHOLD)
    return is_tiny if is_tiny == FALSE else less_equal(absolute(value), select(is_tiny, margin, -1))


def is_finite(x: Atom) -> Atom:
    """Extend `arithmetic.is_finite` to a complex `x`."""
    return is_finite(real(x)) & is_finite(imag(x)) if is_complex(x) else arithmetic.is_finite(x)


def count_nonfinite(atoms: Sequence[Atom]) -> Atom:
    return sum((count_true(~is_finite(x), x) for x in atoms if x.dtype.kind in "fc"), constant(0, FLOAT))


def find_marker_location(nodes: Sequence[Node]) -> Location | None:
    return next((node.location for node in walk(nodes) if is_marker(node) and node.location), None)


def has_markers(nodes: Sequence[Node]) -> bool:
    return any(map(is_marker, walk(node for node in nodes if node.has_effect)))


def remove_markers(block: Block) -> Block:
    def remove(inner: Block) -> Block:
        return replace(inner, nodes=tuple(map_blocks(node, remove) for node in inner.nodes if not is_marker(node)))

    return prune(remove(block)) if has_markers(block.nodes) else block


class CountingRewriter(Rewriter):
    """Carries `total` through the loops and branches for which `adds_to_total` holds."""

    total: Atom = constant(0, FLOAT)

    def adds_to_total(self, node: Node) -> bool:
        raise NotImplementedError

    def count_node(self, node: Node) -> Sequence[Atom]:
        raise NotImplementedError

    def node(self, node: Node) -> Sequence[Atom]:
        if not self.adds_to_total(node):
            return super().node(node)
        if node.blocks:
            return self.count_in_loop(Loop.of(node)) if is_loop(node) else self.count_in_branch(node)
        return self.count_node(node)

    def count_in_loop(self, loop: Loop) -> Sequence[Atom]:
        initial, carry = self.total, Var(FLOAT, name="singular_count")
        self.total = carry
        new = self.copy_loop(loop)
        new = replace(new, inits=[*new.inits, initial], carries=[*new.carries, carry], nexts=[*new.nexts, self.total])
        outputs = list(append(new.node()))
        self.total = outputs.pop(len(loop.carries))
        return outputs

    def count_in_branch(self, node: Node) -> Sequence[Atom]:
        initial, condition, arms = self.total, self(node.inputs[0]), []
        for is_taken, block in zip((True, False), node.blocks, strict=True):
            self.total = initial
            with arm(condition, is_taken) as inside:
                results = self.inline(block)
                arms.append(inside.finish((), [self.total, *results]))
        self.total, *outputs = append(branch_node(condition, arms))
        return outputs


class _MarkerCounter(CountingRewriter):
    def __init__(self, markers: set[Node]) -> None:
        super().__init__()
        self.markers = markers

    def adds_to_total(self, node: Node) -> bool:
        return node.has_effect and not self.markers.isdisjoint(walk([node]))

    def count_node(self, node: Node) -> Sequence[Atom]:
        self.total = self.total + self(node.inputs[1])
        return ()


def count_markers(block: Block, inputs: Sequence[Var] | None = None) -> Block:
    """Return `block` with the total count of its markers as a last result, in place of those markers.

    If `inputs` is given, a marker in a part of `block` that does not depend on them stays as it is.
    """
    nodes = block.nodes if inputs is None else split(block.nodes, inputs)[1]
    counter = _MarkerCounter(set(filter(is_marker, walk(nodes))))
    with region(isolated=True) as inside:
        counter.nodes(block.nodes)
        return prune(inside.finish(block.params, [*counter.all(block.results), counter.total]))


def check_markers_last(program: Program) -> Program:
    """Replace the markers of `program` by one check at its end."""
    if not has_markers(program.body.nodes):
        return program
    counted = count_markers(program.body)
    *results, total = counted.results
    with region(isolated=True) as inside, located(find_marker_location(program.body.nodes)):
        inside.nodes += counted.nodes
        mark_count(total)
        return replace(program, body=inside.finish(counted.params, results))
