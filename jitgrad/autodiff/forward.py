"""Forward mode: carry a tangent beside each value that needs one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jitgrad.autodiff.activity import active_variables
from jitgrad.autodiff.reverse import pull_back_at
from jitgrad.autodiff.rules import apply_forward_rule, rule_tangents
from jitgrad.errors import derivative_of
from jitgrad.ir.builder import located
from jitgrad.ir.doubling import Doubler, Second
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.values import Atom, Var, called, constant, derivative_name, variable_of
from jitgrad.ops.arithmetic import mul0, select
from jitgrad.ops.elementwise import Elementwise, stretched
from jitgrad.ops.indexing import zeros_like
from jitgrad.ops.overflow import may_overflow
from jitgrad.ops.rules import WITH_RULE, without_rules
from jitgrad.ops.transcendental import exp


def push_forward(
    block: Block, arguments: Sequence[Atom], tangents: Sequence[Atom | None]
) -> tuple[Sequence[Atom], Sequence[Atom]]:
    """Emit `block` on the arguments. Returns its results and their tangents."""
    block = without_rules(block, only_checkpoints=True)
    given = {param: tangent for param, tangent in zip(block.params, tangents, strict=True) if tangent is not None}
    sweep = _Tangents(active_variables(block.nodes, given, block.results))
    for param, tangent in given.items():
        sweep.bind_second(param, tangent)
    return sweep.inline(block, arguments), sweep.all(map(Second, block.results))


class _Derivative(NamedTuple):
    """The product of the derivatives along a run of functions, as `rate * scale`.

    `scale` has the magnitude of the latest exponential or quotient. Later factors multiply it first, since they often
    cancel that magnitude, as in `log(1 / x)`, where the product alone would overflow.
    """

    rate: Atom
    scale: Atom

    def compute_product(self) -> Atom:
        return self.rate * self.scale


class _Tangents(Doubler):
    def __init__(self, active: set[Var]) -> None:
        super().__init__()
        self.active = active
        self.chains: dict[Var, tuple[Atom, _Derivative]] = {}  # A tangent, as an earlier one and a factor.

    def doubles(self, var: Var) -> bool:
        return var in self.active

    def second(self, atom: Atom) -> Atom:
        return zeros_like(self(atom))

    def bind_second(self, var: Var, atom: Atom) -> None:
        super().bind_second(var, called(derivative_name(var), atom))

    def node(self, node: Node) -> Sequence[Atom]:
        results = super().node(node)
        if node.blocks or self.active.isdisjoint(node.outputs):
            return results
        outputs: Any = tuple(variable_of(result) or result for result in results)
        copy = replace(node, inputs=self.all(node.inputs), outputs=outputs, attrs=self.attrs(node))
        tangents = [self(Second(x)) if isinstance(x, Var) and x in self.active else None for x in node.inputs]
        with located(derivative_of(node.location, "tangent")):
            if node.op is WITH_RULE:
                changes = rule_tangents(copy, tangents, pull_back_at)
            elif isinstance(node.op, Elementwise) and node.op.is_smooth:
                changes = [self.chain(node, copy, tangents)]
            else:
                changes = apply_forward_rule(copy, tangents)
        for output, change in zip(node.outputs, changes, strict=True):
            if change is not None:
                self.bind_second(output, change)
        return results

    def chain(self, node: Node, copy: Node, tangents: Sequence[Atom | None]) -> Atom:
        """Multiply the derivatives along a run of functions first, and the tangent in last.

        A zero tangent then beats an infinite derivative, but a zero derivative does not: `cbrt(x ** 3)` gives NaN
        at 0 rather than a wrong 0. The derivatives are also shared by all the directions of a Jacobian.
        """
        op: Any = node.op
        derivatives: dict[Atom, _Derivative] = {}
        for k, (operand, tangent, partial) in enumerate(zip(node.inputs, tangents, op.partials, strict=False)):
            if tangent is not None and partial:
                one = constant(1, tangent.dtype)
                origin, derivative = self.chains.get(operand, (tangent, _Derivative(one, one)))
                if (op is exp or may_overflow(operand)) and (is_saturated := op.detect_saturation(copy, k)) is not None:
                    origin = select(is_saturated, 0, origin)
                factor, *new_scale = op.compute_partial_factors(copy, k)
                derivative = _Derivative(derivative.rate, derivative.scale * factor)
                if new_scale:
                    derivative = _Derivative(derivative.compute_product(), *new_scale)
                if origin in derivatives:
                    derivative = _Derivative(one, derivatives[origin].compute_product() + derivative.compute_product())
                derivatives[origin] = derivative
        if len(derivatives) == 1:
            (self.chains[node.outputs[0]],) = derivatives.items()
        first, *others = (mul0(origin, derivative.compute_product()) for origin, derivative in derivatives.items())
        return stretched(sum(others, first), copy.outputs[0].shape)
