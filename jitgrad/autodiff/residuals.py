"""Decide, for the values that a backward block needs, which to store and which to recompute.

The choice is a minimum cut between the cost of storing a value and the cost of recomputing it from
its operands, which must then be available in turn.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jitgrad.ir import cost
from jitgrad.ir.dataflow import slice_of
from jitgrad.ir.nodes import Node
from jitgrad.ir.rewrite import Rewriter, without_checks
from jitgrad.ir.values import Atom, Var, in_order, use, variables_in

STORE_COST = 8.0  # Of writing one element to a tape and reading it back, in simple operations.
# Rerunning an inner loop keeps its tape short and in cache, and often makes its first run dead.
RERUN_DISCOUNT = 0.1


@dataclass(frozen=True)
class Residuals:
    stored: Sequence[Var]
    recomputed: Sequence[Node]

    def restore(self, copy: Rewriter, fetch: Callable[[Var], Atom]) -> None:
        """Bind the needed values in `copy`, each stored one as soon as its extents are known."""
        missing = {*self.stored, *(out for node in self.recomputed for out in node.outputs)}
        waiting = list(self.stored)
        for node in [None, *self.recomputed]:
            if node:
                copy.nodes([without_checks(node)])
                missing.difference_update(node.outputs)
            for var in sorted(waiting, key=lambda var: len(var.shape)):
                if missing.isdisjoint(variables_in(var.shape)):
                    copy.bind([var], [fetch(var)])
                    missing.discard(var)
                    waiting.remove(var)


def store_cost(var: Var) -> float:
    return STORE_COST * cost.nominal_size(var.shape)


def _recompute_cost(node: Node) -> float:
    operations = 0.1 + cost.nominal_work([node])
    if node.blocks:
        return operations * RERUN_DISCOUNT
    # Replaying a write needs a copy of the array, since the tape's own must stay as it is.
    return operations + (cost.nominal_size(node.outputs[0].shape) if node.op.name in ("update", "add_at") else 0)


def choose_residuals(
    nodes: Sequence[Node], carries: Iterable[Var], needed: Iterable[Var], outer_cost: Callable[[Var], float]
) -> Residuals:
    """`carries` cannot be recomputed. Using a variable from outside `nodes` costs `outer_cost`."""
    definition = {out: node for node in nodes for out in node.outputs}
    local = {*definition, *carries}
    # ("have", v): v is available in the backward block. ("make", v): it is computed there.
    edges: dict[tuple[object, object], float] = {}
    pending = in_order(local.intersection(needed))
    edges.update({("source", ("have", var)): np.inf for var in pending})
    seen: set[Var] = set()
    while pending:
        if (var := pending.pop()) in seen:
            continue
        seen.add(var)
        have, make = ("have", var), ("make", var)
        if var not in local:
            edges[have, "sink"] = outer_cost(var)
            continue
        required = [(have, extent) for extent in in_order(variables_in(var.shape))]
        node = definition.get(var)
        if node is None or node.touches_memory:
            edges[have, "sink"] = store_cost(var)
        else:
            node = slice_of([node], [use(var)]).nodes[0] if node.blocks else node
            edges[have, make], edges[make, "sink"] = store_cost(var), _recompute_cost(node)
            required += [(make, operand) for operand in in_order(node.free)]
        edges.update({(user, ("have", operand)): np.inf for user, operand in required})
        pending += [operand for _, operand in required]

    chosen = _source_side(edges, sum(map(store_cost, local.intersection(needed))))
    stored = [var for var in in_order(local) if ("have", var) in chosen and ("make", var) not in chosen]
    made = {var for var in definition if ("make", var) in chosen}
    recomputed = [
        slice_of([node], [use(out) for out in node.outputs if out in made]).nodes[0]
        for node in nodes
        if not made.isdisjoint(node.outputs)
    ]
    by_products = {out for node in recomputed for out in node.outputs}
    return Residuals([var for var in stored if var not in by_products], recomputed)


def _source_side(edges: dict[tuple[object, object], float], known_cut: float) -> set[object]:
    """The vertices on the source's side of a minimum cut. Some cut costs about `known_cut`."""
    if not edges:
        return set()
    from scipy.sparse import csgraph, csr_array  # Slow to import, and not needed on a cache hit.

    vertices = list(dict.fromkeys(["source", "sink", *(vertex for edge in edges for vertex in edge)]))
    number = {vertex: k for k, vertex in enumerate(vertices)}
    rows, columns = np.array([[number[a], number[b]] for a, b in edges], np.int32).T
    # The solver takes 32-bit integers.
    capacities = np.ceil(np.minimum(np.array(list(edges.values())) * (2**22 / max(known_cut, 1)), 2**29))
    graph = csr_array((capacities.astype(np.int32), (rows, columns)), shape=(len(vertices),) * 2)
    spare = graph - csgraph.maximum_flow(graph, 0, 1).flow
    return {vertices[k] for k in csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False)}
