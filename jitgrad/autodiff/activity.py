"""Find the values that lie on a differentiable path from the inputs to the outputs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jitgrad.errors import TraceError, locate
from jitgrad.ir.dataflow import reachable, region_flows
from jitgrad.ir.nodes import Node, walk
from jitgrad.ir.values import Atom, Var, is_inexact


def _find_flows(nodes: Iterable[Node]) -> tuple[dict[Var, list[Var]], dict[Var, list[Var]]]:
    """Return the differentiable sources and the differentiable users of each variable."""
    sources: dict[Var, list[Var]] = defaultdict(list)
    users: dict[Var, list[Var]] = defaultdict(list)
    for node in walk(nodes):
        flows = (
            region_flows(node) if node.blocks else ((out, node.op.differentiable_inputs(node)) for out in node.outputs)
        )
        for target, operands in flows:
            for operand in operands:
                if isinstance(operand, Var) and is_inexact(operand) and is_inexact(target):
                    sources[target].append(operand)
                    users[operand].append(target)
    return sources, users


def find_varied_variables(nodes: Iterable[Node], inputs: Iterable[Var]) -> set[Var]:
    """Return the variables that have a derivative with respect to `inputs`."""
    return reachable(inputs, _find_flows(nodes)[1])


def active_variables(nodes: Sequence[Node], inputs: Iterable[Var], outputs: Iterable[Atom]) -> set[Var]:
    sources, users = _find_flows(nodes)
    varied, discrete = reachable(inputs, users), [node for node in walk(nodes) if node.attrs.get("is_discrete")]
    for node in discrete:
        if not varied.isdisjoint(node.inputs):
            remedy = "Apply jitgrad.stop_gradient to its arguments."
            raise locate(TraceError(f"`{node.attrs['label']}` has no derivative", remedy), node.location)
    return varied & reachable(outputs, sources)
