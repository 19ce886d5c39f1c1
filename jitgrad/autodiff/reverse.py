"""Reverse mode: from a block, make a forward block that saves residuals and a backward block.

A backward block is first written as if every forward value were in scope. For a loop or branch,
`residuals` then chooses how to supply the values that it used, and the forward node gains outputs
for the stored ones. Forward variables keep their identity throughout.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from jitgrad.autodiff.activity import active_variables
from jitgrad.autodiff.adjoints import Adjoints, Cotangent
from jitgrad.autodiff.residuals import Residuals, choose_residuals, store_cost
from jitgrad.autodiff.rules import apply_forward_rule, rule_cotangents
from jitgrad.autodiff.segments import in_segments, is_segmented
from jitgrad.autodiff.tapes import slot, with_offsets, with_tapes
from jitgrad.errors import derivative_of
from jitgrad.ir import cost
from jitgrad.ir.blocks import call, split
from jitgrad.ir.builder import append, cursor, located, region
from jitgrad.ir.control import FOR, IF, Loop, arm, branch_node
from jitgrad.ir.dataflow import prune, running_sum
from jitgrad.ir.nodes import Block, Node
from jitgrad.ir.poly import ZERO, axes
from jitgrad.ir.rewrite import Rewriter, without_checks
from jitgrad.ir.values import Atom, Var, derivative_name, fresh_like, in_order, use
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.indexing import empty, index
from jitgrad.ops.rules import WITH_RULE, Ruled


@dataclass(frozen=True)
class Context:
    """The taped regions around a block: what each defines, and how often it runs per run of the last."""

    regions: tuple[tuple[frozenset[Var], float], ...] = ()
    is_taped: bool = False
    segmented: int = 0  # How many of them are reversed in segments.

    def inside(self, node: Node, block: Block) -> Context:
        in_loop = bool(self.regions) or node.op is not IF
        defined = block.defined.difference(block.params[:1]) if in_loop else frozenset()
        trips = 1.0 if node.op is IF else cost.nominal_trips(node)
        return Context((*self.regions, (defined, trips)) if in_loop else (), True, self.segmented)

    def outer_cost(self, var: Var) -> float:
        """The share, per run of the innermost block, of storing a value from further out."""
        runs = 1.0
        for defined, trips in reversed(self.regions):
            if var in defined:
                return 0.5 * store_cost(var) / max(runs, 1.0)  # Halved, since others may need it anyway.
            runs *= trips
        return 0.0


@dataclass(frozen=True)
class _Arm:
    """One side of a branch. `backward` is written as if the values of `forward` were in scope."""

    taken: bool
    forward: Sequence[Node]
    results: Sequence[Atom]
    backward: Block
    outgoing: Sequence[Cotangent]
    residuals: Residuals

    def saving(self, stored: Sequence[Var], other: _Arm) -> Block:
        """The forward block, which also gives what is `stored`. For what the other arm stores, it has placeholders."""
        out_of_scope = {out for node in other.forward for out in node.outputs}
        with region(isolated=True) as filler:
            unused = {var: _placeholder(var, out_of_scope) for var in other.residuals.stored}
        return Block((), (*self.forward, *filler.nodes), (*self.results, *(unused.get(v, use(v)) for v in stored)))

    def restoring(self, condition: Atom, saved: dict[Var, Var]) -> Block:
        """The backward block, which takes the stored values from the forward branch's outputs."""
        copy = Rewriter()
        with arm(condition, self.taken) as inside:
            self.residuals.restore(copy, lambda var: index(use(saved[var]), axes(len(var.shape)), copy.all(var.shape)))
            return inside.finish((), copy.inline(self.backward))


@dataclass
class Sweep:
    """One backward pass over the nodes of a block."""

    adjoints: Adjoints
    context: Context
    augmented: dict[Node, list[Node]] = field(default_factory=dict)
    # Backward loops that repeat a forward loop's work, and could stand in for it.
    twins: list[tuple[Node, Node]] = field(default_factory=list)

    def run(self, nodes: Sequence[Node]) -> list[Node]:
        """Emit the backward nodes, and return the forward ones."""
        for node in reversed(nodes):
            if any(output in self.adjoints.totals for output in node.outputs):
                with located(derivative_of(node.location, "backward")):
                    self.reverse(node)
        return [new for node in nodes for new in self.augmented.get(node, [node])]

    def reverse(self, node: Node) -> None:
        adjoints = self.adjoints
        if node.blocks:
            return self.reverse_branch(node) if node.op is IF else self.reverse_loop(node)
        if node.op is WITH_RULE:
            return self.reverse_rule(node)
        if not isinstance(node.op, Elementwise) and not node.op.is_linear:
            return self.transpose_jvp(node)
        cotangent, adjoints.sparse = adjoints.take(node.outputs[0])
        if not isinstance(node.op, Elementwise):
            return node.op.transpose(node, cotangent, adjoints)
        for k, (operand, partial) in enumerate(zip(node.inputs, node.op.partials, strict=False)):
            if partial and adjoints.wants(operand):
                adjoints.add(operand, node.op.pulled(node, k, cotangent, adjoints.sparse), discards=node.op.discards(k))

    def reverse_rule(self, node: Node) -> None:
        cotangents = [self.adjoints.take(output).value for output in node.outputs]
        shares = rule_cotangents(node, list(map(self.adjoints.wants, node.inputs)), cotangents, pull_back_at)
        for argument, share in zip(Ruled.of(node).arguments, shares, strict=True):
            self.adjoints.merge(argument, Cotangent(share, True))

    def transpose_jvp(self, node: Node) -> None:
        """Write out the node's forward rule, keep its nonlinear part, and run the rest backwards."""
        tangents = [fresh_like(operand) if self.adjoints.wants(operand) else None for operand in node.inputs]
        with region() as rule:
            results = apply_forward_rule(node, tangents)
        fixed, steps = split(rule.nodes, filter(None, tangents))
        cursor.region.nodes += fixed
        linear = {*filter(None, tangents), *(out for step in steps for out in step.outputs)}
        inner = Adjoints(linear)
        inner.totals = {
            t: self.adjoints.totals.pop(x)
            for x, t in zip(node.inputs, tangents, strict=True)
            if t and x in self.adjoints.totals
        }
        for output, result in zip(node.outputs, results, strict=True):
            if output in self.adjoints.totals:
                inner.merge(result, self.adjoints.take(output))
        Sweep(inner, self.context).run(steps)
        for operand, tangent in zip(node.inputs, tangents, strict=True):
            if tangent in inner.totals:
                self.adjoints.merge(operand, inner.take(tangent))

    def reverse_branch(self, node: Node) -> None:
        adjoints, condition = self.adjoints, node.inputs[0]
        incoming = {k: adjoints.take(out) for k, out in enumerate(node.outputs) if out in adjoints.totals}
        outer = in_order(filter(adjoints.wants, node.free))
        before = {var: adjoints.totals.pop(var) for var in outer if var in adjoints.totals}

        def reversed_arm(taken: bool, block: Block) -> _Arm:
            sweep = Sweep(Adjoints(adjoints.active), self.context.inside(node, block))
            with arm(condition, taken) as draft:
                sweep.adjoints.totals.update(before)
                for k, (whole, sparse) in incoming.items():
                    shape = block.results[k].shape  # In this arm's own terms.
                    sweep.adjoints.merge(block.results[k], Cotangent(index(whole, axes(len(shape)), shape), sparse))
                forward = sweep.run(block.nodes)
                outgoing = [sweep.adjoints.take(var) for var in outer]
            backward = prune(draft.finish((), (cotangent.value for cotangent in outgoing)))
            residuals = choose_residuals(forward, (), backward.free, sweep.context.outer_cost)
            return _Arm(taken, forward, block.results, backward, outgoing, residuals)

        first, second = map(reversed_arm, (True, False), node.blocks, strict=False)
        stored = [*first.residuals.stored, *second.residuals.stored]
        saving = branch_node(condition, [first.saving(stored, second), second.saving(stored, first)], node.outputs)
        self.augmented[node] = [saving]
        saved = dict(zip(stored, saving.outputs[len(node.outputs) :], strict=False))
        totals = append(branch_node(condition, [side.restoring(condition, saved) for side in (first, second)]))
        for var, total, *shares in zip(outer, totals, first.outgoing, second.outgoing, strict=False):
            adjoints.totals[var] = Cotangent(total, any(share.sparse for share in shares))

    def reverse_loop(self, node: Node) -> None:
        adjoints, loop, body = self.adjoints, Loop.of(node), node.blocks[0]
        is_sum = [running_sum(loop, k) is not None for k in range(len(loop.carries))]
        # Independent iterations need no tape: each is rerun just before its backward half.
        independent = node.op is FOR and all(is_sum) and not any(loop.ragged)
        independent = independent and not self.context.is_taped and not node.touches_memory
        carried = [k for k, carry in enumerate(loop.carries) if adjoints.wants(carry)]
        # A running sum passes its cotangent to every iteration unchanged.
        constant = {k: adjoints.take(loop.finals[k]) for k in carried if is_sum[k]}
        carried = [k for k in carried if k not in constant]
        outer = in_order(filter(adjoints.wants, body.free))
        owners = [*(loop.finals[k] for k in carried), *outer]
        inits = [adjoints.take(var) for var in owners]
        params = [fresh_like(var, derivative_name(var)) for var in owners]
        loop, offsets = with_offsets(loop, [k for k, stack in enumerate(loop.stacks) if stack in adjoints.totals])

        in_parts = is_segmented(loop, self.context.segmented)
        context = replace(self.context.inside(node, body), segmented=self.context.segmented + in_parts)
        sweep = Sweep(Adjoints(adjoints.active), self.context if independent else context)
        inner = sweep.adjoints
        with region() as draft:
            for var, param in zip([*(loop.nexts[k] for k in carried), *outer], params, strict=True):
                inner.merge(var, Cotangent(param, True))
            for k, cotangent in constant.items():
                inner.merge(loop.nexts[k], cotangent)
            for k, offset in offsets.items():
                whole, value = adjoints.take(loop.stacks[k]), loop.collected[k]
                inner.merge(value, Cotangent(slot(whole.value, use(loop.index), offset, value.shape), whole.sparse))
            loop = replace(loop, nodes=sweep.run(loop.nodes))
            nexts = [inner.take(var).value for var in [*(loop.carries[k] for k in carried), *outer]]

        backward = Loop(loop.count, [init.value for init in inits], loop.index, params, draft.nodes, nexts)
        if independent:
            finals = self.emit_rerunning(node, loop, backward, sweep.twins)
        elif in_parts and is_segmented(loop, self.context.segmented):
            self.augmented[node], finals = in_segments(loop, backward, sweep.context.outer_cost)
        else:
            saving, reversing = with_tapes(loop, backward, sweep.context.outer_cost)
            self.augmented[node], finals = [saving], append(reversing)
        for var, init, final in zip(outer, inits[len(carried) :], finals[len(carried) :], strict=True):
            adjoints.totals[var] = Cotangent(final, init.sparse)
        for k, final in zip(carried, finals, strict=False):
            adjoints.merge(loop.inits[k], Cotangent(final, True))
        for k, cotangent in constant.items():
            adjoints.merge(loop.inits[k], cotangent)

    def emit_rerunning(self, node: Node, loop: Loop, backward: Loop, twins: list[tuple[Node, Node]]) -> Sequence[Atom]:
        nodes = splice(loop.nodes, backward.nodes, twins)
        both = Loop(
            loop.head,
            [*loop.inits, *backward.inits],
            loop.index,
            [*loop.carries, *backward.carries],
            nodes,
            [*loop.nexts, *backward.nexts],
            loop.collected,
            loop.ragged,
            location=loop.location,
        )
        twin = Rewriter().copy_loop(both).node()
        self.twins.append((node, twin))
        return append(twin)[len(loop.carries) : len(both.carries)]


def _placeholder(var: Var, out_of_scope: set[Var]) -> Atom:
    return empty(tuple(n if out_of_scope.isdisjoint(n.leaves) else ZERO for n in var.shape), var.dtype)


def splice(forward: Sequence[Node], backward: Sequence[Node], twins: Sequence[tuple[Node, Node]]) -> list[Node]:
    """Join the two passes, dropping each forward loop whose twin does not need its results."""
    nodes = [*forward, *backward]
    for original, twin in twins:
        start, stop = nodes.index(original), nodes.index(twin)
        between = nodes[start + 1 : stop]
        early, delayed = split(between, original.outputs)
        late = {out for node in (original, *delayed) for out in node.outputs}
        if not late.isdisjoint(twin.free) or any(node.touches_memory for node in between):
            nodes[stop] = without_checks(twin)
        else:
            old, new = Loop.of(original), Loop.of(twin)
            merged = replace(new, finals=[*old.finals, *new.finals[len(old.finals) :]], stacks=old.stacks)
            nodes[start : stop + 1] = [*early, merged.node(), *delayed]
    return nodes


def _sweep(block: Block, inputs: Sequence[Var], seeds: Sequence[Any]) -> tuple[Sweep, list[Node], Block]:
    """The forward nodes, and a block that gives the gradients after them."""
    seeded = [(result, seed) for result, seed in zip(block.results, seeds, strict=True) if seed is not None]
    sweep = Sweep(Adjoints(active_variables(block.nodes, inputs, (result for result, _ in seeded))), Context())
    with region() as backward:
        for result, seed in seeded:
            value = seed(result) if callable(seed) else index(seed, axes(len(result.shape)), result.shape)
            sweep.adjoints.merge(result, Cotangent(value, isinstance(value, Var)))
        forward = sweep.run(block.nodes)
        gradients = {var: sweep.adjoints.take(var).value for var in dict.fromkeys(inputs)}
    return sweep, forward, backward.finish((), (gradients[var] for var in inputs))


def pull_back(block: Block, inputs: Sequence[Var], seeds: Sequence[Any]) -> tuple[Sequence[Atom], ...]:
    """Emit `block` and its backward pass. Returns the block's results, and a gradient per input.

    A seed is the cotangent of a result, a function that makes it from the result, or None.
    """
    sweep, forward, backward = _sweep(block, inputs, seeds)
    copy = Rewriter()
    copy.nodes(splice(forward, backward.nodes, sweep.twins))
    return copy.all(block.results), copy.all(backward.results)


def pull_back_at(
    block: Block, arguments: Sequence[Atom], wanted: Sequence[bool], seeds: Sequence[Any]
) -> tuple[Sequence[Atom], Sequence[Atom]]:
    """The same for a call of the block. An argument that is not wanted gets None."""
    with region(isolated=True) as inside:
        results, gradients = pull_back(block, list(compress(block.params, wanted)), seeds)
    outputs = iter(call(prune(inside.finish(block.params, [*results, *gradients])), arguments))
    return [next(outputs) for _ in results], [next(outputs) if is_wanted else None for is_wanted in wanted]


def pull_back_later(block: Block, arguments: Sequence[Atom], seeded: Sequence[bool]) -> tuple[Sequence[Atom], Block]:
    """Emit only the forward pass. Returns its results, and a block from their cotangents to the gradients."""
    seeds = [fresh_like(result) if is_seeded else None for result, is_seeded in zip(block.results, seeded, strict=True)]
    with region(isolated=True):
        sweep, forward, backward = _sweep(block, block.params, seeds)
    twins = {twin for _, twin in sweep.twins}
    nodes = tuple(without_checks(node) if node in twins else node for node in backward.nodes)
    backward = prune(Block(tuple(filter(None, seeds)), nodes, backward.results))
    plan = choose_residuals(forward, (), backward.free, lambda var: 0.0)
    copy = Rewriter()
    copy.inline(prune(Block(block.params, tuple(forward), (*block.results, *map(use, plan.stored)))), arguments)
    later = Rewriter(copy.values)
    with region(isolated=True) as inside:
        params = list(map(copy.fresh, backward.params))
        plan.restore(later, lambda var: copy(use(var)))
        return copy.all(block.results), inside.finish(params, later.inline(backward, params))
