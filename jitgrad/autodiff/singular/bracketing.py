"""Differentiate a root that a loop finds by bisection.

The parameters of such a loop occur only in comparisons, so the chain rule gives 0. Newton steps on the compared
residual, which leave the value unchanged, give the root the derivatives of the implicit function theorem.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitgrad.autodiff.activity import find_varied_variables
from jitgrad.autodiff.forward import push_forward
from jitgrad.errors import TraceError, locate
from jitgrad.ir.builder import region
from jitgrad.ir.control import IF, Loop, is_loop
from jitgrad.ir.dataflow import dependents, prune, slice_of
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import BOOL, Atom, Const, Var, constant, use
from jitgrad.ops import arithmetic as op
from jitgrad.ops.elementwise import Elementwise, is_value, stretched

_WORKAROUND = (
    "Finish with a Newton step from `jitgrad.stop_gradient(x)`, use jitgrad.fixed_point, "
    "or apply jitgrad.stop_gradient to the result if it is meant to be a constant."
)


class _Choice(NamedTuple):
    """A value that a carry may take next. `conditions` choose it, the outermost first, and `nodes` compute them."""

    value: Atom
    conditions: tuple[Atom, ...] = ()
    nodes: tuple[Node, ...] = ()


class _Bisection(NamedTuple):
    residual: Block  # A function of the midpoint.
    bracket: tuple[int, int]  # The indices of the two carries.
    roots: list[int]  # The indices of the carries that end at the root.


class _LoopAnalysis:
    def __init__(self, node: Node, varied: set[Var]) -> None:
        self.loop, self.varied = Loop.of(node), varied
        self.definitions = {output: inner for inner in walk(self.loop.nodes) for output in inner.outputs}
        self.local = {self.loop.index, *self.loop.carries, *self.definitions}
        floats = [k for k, carry in enumerate(self.loop.carries) if carry.dtype.kind == "f"]
        self.choices = {
            k: list(self.find_choices(_Choice(self.loop.nexts[k], (), tuple(self.loop.nodes)))) for k in floats
        }

    def find_choices(self, choice: _Choice) -> Iterator[_Choice]:
        node = self.definitions.get(choice.value)
        if node is None or node.op not in (IF, op.select) or len(choice.conditions) > 8:
            yield choice
            return
        conditions = (*choice.conditions, node.inputs[0])
        for side in (0, 1):
            if node.op is IF:
                arm = node.blocks[side]
                value, nodes = arm.results[node.outputs.index(choice.value)], (*choice.nodes, *arm.nodes)
            else:
                value, nodes = node.inputs[1 + side], choice.nodes
            yield from self.find_choices(_Choice(value, conditions, nodes))

    def find_interpolated_carries(self, atom: Atom, is_factor: bool = False) -> set[Var] | None:
        """Return the carries that `atom` interpolates, or None if it depends on anything else than constant factors."""
        if atom in self.loop.carries:
            return {atom}
        if isinstance(atom, Const) or atom not in self.local:
            return set() if is_factor and atom not in self.varied else None
        node = self.definitions.get(atom)
        if (
            node is None
            or not isinstance(node.op, Elementwise)
            or node.op.name not in ("add", "subtract", "multiply", "divide", "sqrt")
        ):
            return None
        operands = [self.find_interpolated_carries(x, node.op in (op.multiply, op.divide)) for x in node.inputs]
        return None if None in operands else set().union(*operands)  # type: ignore[arg-type]

    def find_bracket(self) -> list[int]:
        """Return the carries that varied comparisons move between interpolations of each other."""
        sources = {k: [self.find_interpolated_carries(c.value) for c in choices] for k, choices in self.choices.items()}
        closed = {k for k, found in sources.items() if None not in found}
        while outside := {
            k for k in closed if any(not (s or set()) <= {self.loop.carries[j] for j in closed} for s in sources[k])
        }:
            closed -= outside
        steered = dependents(self.loop.nodes, self.varied - self.local)
        is_steered = any(x in steered for k in closed for c in self.choices[k] for x in c.conditions)
        is_interpolated = any(len(source or ()) > 1 for k in closed for source in sources[k])
        ends = [
            k
            for k in sorted(closed)
            if {self.loop.carries[k]} in sources[k] and any(s != {self.loop.carries[k]} for s in sources[k])
        ]
        return ends if is_steered and is_interpolated and len(ends) > 1 else []

    def find_residual(self, atom: Atom, dependent: set[Var]) -> tuple[Atom, Atom] | None:
        """Return the two values whose difference changes sign where the condition or factor `atom` changes."""
        node = self.definitions.get(atom)
        operands = [x for x in node.inputs if x in dependent] if node and not node.blocks else []
        if node and node.op in (op.less, op.less_equal) and not any(is_value(x, 0) for x in node.inputs):
            return node.inputs[0], node.inputs[1]
        is_sign_test = atom.dtype == BOOL or (node is not None and node.op in (op.sign, op.copysign, op.multiply))
        if is_sign_test and len(operands) == 1:
            return self.find_residual(operands[0], dependent)
        return None if atom.dtype == BOOL else (atom, constant(0, atom.dtype))

    def find_bisection(self, ends: Sequence[int]) -> _Bisection | None:
        moves = [[c for c in self.choices[k] if c.value not in self.loop.carries] for k in ends]
        midpoints = {choice.value for choices in moves for choice in choices}
        if len(ends) != 2 or len(midpoints) != 1:
            return None
        (midpoint,), dependent = midpoints, dependents(self.loop.nodes, midpoints)
        for choice in (choice for choices in moves for choice in choices if choice.conditions):
            if (sides := self.find_residual(choice.conditions[-1], dependent)) is None:
                continue
            computation = slice_of([node for node in choice.nodes if midpoint not in node.outputs], sides)
            if computation.free & self.local == {midpoint} and not any(node.is_ordered for node in computation.nodes):
                with region(isolated=True) as inside:
                    copy = Rewriter()
                    parameter = copy.fresh(midpoint)
                    left, right = copy.inline(computation)
                    residual = inside.finish([parameter], [left - right])
                if residual.results[0].shape == midpoint.shape:
                    roots = [k for k, choices in self.choices.items() if any(c.value is midpoint for c in choices)]
                    return _Bisection(residual, (ends[0], ends[1]), roots)
        return None


def _attach_derivative(root: Atom, width: Atom, residual: Block, step_count: int) -> Atom:
    """Return `root` with the derivatives of the zero of `residual`, if that lies within the bracket's `width`."""
    start = point = op.stop_gradient(root)
    ones, is_root = stretched(constant(1, root.dtype), root.shape), None
    for _ in range(step_count):  # Each step doubles the order up to which the derivatives are right.
        (value,), (derivative,) = push_forward(residual, [point], [ones])
        step = op.cast(value / derivative, root.dtype)
        if is_root is None:
            is_root = op.less_equal(op.absolute(step), 4 * op.absolute(width) + 1e-6 * op.absolute(start))
        point = point - step
    return op.select(is_root, start + (point - op.stop_gradient(point)), root)


class _RootRewriter(Rewriter):
    def __init__(self, bisections: dict[Node, _Bisection], step_count: int) -> None:
        super().__init__()
        self.bisections, self.step_count = bisections, step_count

    def node(self, node: Node) -> Sequence[Atom]:
        outputs = list(super().node(node))
        if bisection := self.bisections.get(node):
            with region(isolated=True) as inside:
                copy = Rewriter(self.values)
                parameter = copy.fresh(bisection.residual.params[0])
                residual = inside.finish([parameter], copy.inline(bisection.residual, [use(parameter)]))
            width = outputs[bisection.bracket[0]] - outputs[bisection.bracket[1]]
            for k in bisection.roots:
                outputs[k] = _attach_derivative(outputs[k], width, residual, self.step_count)
        return outputs


def differentiate_roots_implicitly(block: Block, inputs: Sequence[Var], result_count: int, order: int) -> Block:
    """Return `block` with derivatives up to `order` for its bisection loops. Raise for other bracketing searches."""
    loops = [node for node in walk(block.nodes) if is_loop(node) and len(node.inputs) > 2]
    varied, bisections = find_varied_variables(block.nodes, inputs) if loops else set(), {}
    for node in loops:
        if ends := (analysis := _LoopAnalysis(node, varied)).find_bracket():
            if bisection := analysis.find_bisection(ends):
                bisections[node] = bisection
            elif _reaches_results(replace(block, results=block.results[:result_count]), node, ends):
                cause = "this loop narrows a bracket by comparisons, so the derivative of its result would be lost."
                raise locate(TraceError(cause, _WORKAROUND), node.location)
    if not bisections:
        return block
    rewriter = _RootRewriter(bisections, order.bit_length())
    with region(isolated=True) as inside:
        rewriter.nodes(block.nodes)
        return prune(replace(block, nodes=tuple(inside.nodes), results=rewriter.all(block.results)))


def _reaches_results(block: Block, node: Node, ends: Sequence[int]) -> bool:
    """Return whether a result of `block` would have a derivative in the carries `ends` of the loop `node`."""
    return not find_varied_variables(block.nodes, [node.blocks[0].params[1 + k] for k in ends]).isdisjoint(
        block.results
    )
