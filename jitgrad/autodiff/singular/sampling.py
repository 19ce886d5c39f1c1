"""Rewrite a derivative so that it can be evaluated at a singular point, and repeatedly at points around it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitgrad.autodiff.singular.markers import is_finite
from jitgrad.ir.builder import emit_all, region
from jitgrad.ir.control import CHECK, Failure, Loop, is_marker
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, is_inexact
from jitgrad.ops.arithmetic import divide, equal, indicator, not_equal, select
from jitgrad.ops.products import matmul


def _is_derivative(node: Node) -> bool:
    return node.location is not None and node.location.stage != "forward"


class _ProductGuard(Rewriter):
    """In the matrix products of a derivative, a zero times a non-finite element is zero, as `mul0` has it."""

    def node(self, node: Node) -> Sequence[Atom]:
        if node.op is not matmul or not _is_derivative(node) or not is_inexact(node.result):
            return super().node(node)
        a, b = self.all(node.inputs)
        taints = matmul(indicator(~is_finite(a), a), indicator(not_equal(b, 0), b))
        taints += matmul(indicator(not_equal(a, 0), a), indicator(~is_finite(b), b))
        finite_product = matmul(select(is_finite(a), a, 0), select(is_finite(b), b, 0))
        return [select(equal(taints, 0), finite_product, matmul(a, b))]

    def rewrite(self, block: Block) -> Block:
        with region(isolated=True) as inside:
            self.nodes(block.nodes)
            return prune(inside.finish(block.params, self.all(block.results)))


class _Sampler(_ProductGuard):
    def __init__(self, replace_failure: Callable[[Failure], Failure]) -> None:
        super().__init__()
        self.replace_failure, self.while_depth = replace_failure, 0

    def loop(self, loop: Loop) -> Sequence[Atom]:
        self.while_depth += loop.again is not None
        outputs = super().loop(loop)
        self.while_depth -= loop.again is not None
        return outputs

    def node(self, node: Node) -> Sequence[Atom]:
        if is_marker(node) or (node.op.is_ordered and not node.outputs):
            return ()
        if node.op is CHECK:
            failure = node.attrs["failure"]
            # Input validation may reject the points around a valid one. Only a `while` loop needs it to terminate.
            if (failure.is_raised or failure.kind == "LinAlgError") and not self.while_depth:
                return ()
            return emit_all(CHECK, self.all(node.inputs), {"failure": self.replace_failure(failure)})
        if node.op is divide and _is_derivative(node):
            # A divisor that is zero at a generic point is zero identically, and then so is the change that it scales.
            a, b = self.all(node.inputs)
            return [select(equal(b, 0), 0, a / b)]
        return super().node(node)


def guard_products(derivative: Block) -> Block:
    """Return `derivative` with matrix products in which discarded values contribute exactly zero."""
    return _ProductGuard().rewrite(derivative)


def create_sampler(derivative: Block, result_count: int, replace_failure: Callable[[Failure], Failure]) -> Block:
    """Return a block that computes the last `result_count` results of `derivative` at a perturbed point.

    It prints nothing and validates no input. The checks that it needs fail with `replace_failure(original)`.
    """
    return _Sampler(replace_failure).rewrite(replace(derivative, results=derivative.results[-result_count:]))
