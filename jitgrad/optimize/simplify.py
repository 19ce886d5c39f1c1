"""Clean-ups for programs at either level: folding, sharing, hoisting out of loops, and dead code."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

from jitgrad.ir.bounds import Prover, Range
from jitgrad.ir.builder import append, cursor, located
from jitgrad.ir.control import CHECK, Loop, branch_node, check, is_marker
from jitgrad.ir.cost import is_small
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import LEAST_EXTENT, Block, Node, Program, walk
from jitgrad.ir.poly import ZERO, Poly
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import FALSE, Atom, Var, use, variables_in
from jitgrad.ops.arithmetic import select
from jitgrad.ops.elementwise import Elementwise

MAX_ROUNDS = 6


def simplify(program: Program) -> Program:
    for _ in range(MAX_ROUNDS):
        simplifier = _Simplifier()
        program = simplifier.program(replace(program, body=prune(program.body)))
        if not simplifier.again:
            break
    return replace(program, body=prune(program.body))


def _is_safe_anywhere(node: Node) -> bool:
    """Whether the node can run where it did not before: it reads no array that might be too short."""
    if isinstance(node.op, Elementwise):
        return not any(leaf.shape for atom in node.inputs for leaf in getattr(atom, "leaves", ()))
    if node.op.name == "index" and is_small(node.outputs[0].shape):
        extents = zip(node.inputs[1:], node.inputs[0].shape, strict=True)
        return all(
            c.constant is not None and n.constant is not None and 0 <= c.constant < n.constant for c, n in extents
        )
    return False


class _Simplifier(Rewriter):
    again = False  # A change was made that may allow others.

    def program(self, program: Program) -> Program:
        self.extents = program.body.params[: program.extent_count]
        return super().program(program)

    @cached_property
    def ranges(self) -> dict[Var, Range]:
        return {self(extent).sole_factor: (Poly.of(LEAST_EXTENT), None) for extent in map(use, self.extents)}

    def loop(self, loop: Loop) -> Sequence[Atom]:
        if self(loop.head) in (0, FALSE) and not loop.collected:
            return [*self.all(loop.inits), *[ZERO] * bool(loop.trips)]
        varies = [
            following not in (use(carry), init)
            for init, carry, following in zip(loop.inits, loop.carries, loop.nexts, strict=True)
        ]
        fixed = self.all(loop.inits)
        self.bind(loop.carries, fixed)
        parts = {name: list(compress(getattr(loop, name), varies)) for name in ("inits", "carries", "nexts")}
        new = self.copy_loop(replace(loop, **parts))  # type: ignore[arg-type]
        self.again |= any(use(carry) == following for carry, following in zip(new.carries, new.nexts, strict=True))
        outputs = iter(append(self.hoist(new).node()))
        return [*(next(outputs) if changes else init for changes, init in zip(varies, fixed, strict=True)), *outputs]

    def hoist(self, loop: Loop) -> Loop:
        """Move what does not change between iterations ahead of the loop."""
        inside: set[Var] = {loop.index, *loop.carries}
        # An array that the body writes to, or hands on, would have to be copied for each iteration.
        consumed = {node.inputs[0] for node in walk(loop.nodes) if node.op.name in ("update", "add_at")}
        consumed |= {atom for node in walk(loop.nodes) if node.blocks for atom in node.inputs if atom.shape}
        kept, surely_runs = [], loop.again is None and Prover(self.ranges).nonnegative(loop.head - 1) is not None
        for node in loop.nodes:
            surely_runs &= not node.has_effect
            movable = _is_safe_anywhere(node) or (surely_runs and not node.blocks and not node.touches_memory)
            movable &= not (loop.schedule == "parallel" and any(out.shape for out in node.outputs))
            if movable and node.outputs and inside.isdisjoint(node.free) and consumed.isdisjoint(node.outputs):
                append(node)
                self.again |= bool(node.outputs[0].shape)
            else:
                kept.append(node)
                inside.update(node.outputs)
        return replace(loop, nodes=kept)

    def join(self, condition: Atom, arms: Sequence[Block]) -> Sequence[Atom]:
        arms = list(arms)
        for side, test in enumerate((~condition, condition)):
            nodes = arms[side].nodes
            if len(nodes) == 1 and nodes[0].op is CHECK and nodes[0].inputs[0] == FALSE and not is_marker(nodes[0]):
                with located(nodes[0].location):
                    check(test, nodes[0].attrs["failure"], *nodes[0].inputs[1:])
                cursor.region.nodes += arms[1 - side].nodes
                return arms[1 - side].results
        local = arms[0].defined | arms[1].defined
        known: list[Atom | None] = []
        for a, b in zip(arms[0].results, arms[1].results, strict=True):
            is_plain = not a.shape and a.dtype.kind != "i" and local.isdisjoint(variables_in([a, b]))
            known.append(a if a == b else select(condition, a, b) if is_plain else None)
        unknown = [value is None for value in known]
        outputs = iter(
            append(
                branch_node(condition, [replace(arm, results=tuple(compress(arm.results, unknown))) for arm in arms])
            )
        )
        return [next(outputs) if value is None else value for value in known]
