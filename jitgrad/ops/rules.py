"""Values whose derivative is given by a rule instead of by the code that computed them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad.ir.blocks import bound, captured_by, close
from jitgrad.ir.builder import emit_all
from jitgrad.ir.nodes import Attrs, Block, Node, Primitive, Program, walk
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, fresh_like, use
from jitgrad.ops.elementwise import Elementwise


@dataclass(frozen=True)
class Ruled:
    """The parts of a `with_rule` node. Each program takes `captured`, and then what is said beside it."""

    name: str
    values: Sequence[Atom]  # Passed through.
    arguments: Sequence[Atom]  # What the rule gives derivatives for.
    hidden: Sequence[Atom] = ()  # The values depend on these too, but the rule does not say how.
    captured: Sequence[Atom] = ()
    forward: Program | None = None  # From the arguments' tangents to the values'.
    backward: Program | None = None  # From the values' cotangents to the arguments'.
    again: Program | None = None  # Computes the values anew. Here `captured` is `arguments`.

    @staticmethod
    def of(node: Node) -> Ruled:
        rest, attrs = list(node.inputs), dict(node.attrs)
        groups = [[rest.pop(0) for _ in range(count)] for count in attrs.pop("counts")]
        return Ruled(attrs.pop("name"), *groups, **attrs)  # type: ignore[arg-type]

    def with_rule(self, which: str, block: Block) -> Ruled:
        """`block` may use values from around it, which are captured."""
        rules = {name: bound(p.body, self.captured) for name in ("forward", "backward") if (p := getattr(self, name))}
        rules[which] = block
        captured = captured_by(*rules.values())
        programs: Any = {name: close(rule, captured) for name, rule in rules.items()}
        return replace(self, captured=list(map(use, captured)), **programs)

    def emit(self) -> Sequence[Atom]:
        groups = (self.values, self.arguments, self.hidden, self.captured)
        programs = {name: program for name in ("forward", "backward", "again") if (program := getattr(self, name))}
        attrs = {"name": self.name, "counts": tuple(map(len, groups)), **programs}
        return emit_all(WITH_RULE, [atom for group in groups for atom in group], attrs) if self.values else ()


class _WithRule(Primitive):
    takes_complex = True

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return tuple(map(fresh_like, inputs[: attrs["counts"][0]]))

    def evaluate(self, node: Node, machine: Any) -> Any:
        values = tuple(map(machine, Ruled.of(node).values))
        return values[0] if len(values) == 1 else values

    def differentiable_inputs(self, node: Node) -> Iterable[Atom]:
        ruled = Ruled.of(node)
        return [*ruled.arguments, *ruled.hidden]

    def work(self, node: Node) -> Atom:
        return 0


WITH_RULE = _WithRule("with_rule")
# Keeps work that is repeated on purpose from being shared with its first run.
barrier = Elementwise("barrier", lambda x: x, lambda x: x, [lambda x, out: 1], cost=0)


class _Unwrapper(Rewriter):
    def __init__(self, only_checkpoints: bool) -> None:
        super().__init__()
        self.only_checkpoints = only_checkpoints

    def node(self, node: Node) -> Sequence[Atom]:
        if node.op is WITH_RULE and ("again" in node.attrs or not self.only_checkpoints):
            return self.all(Ruled.of(node).values)
        return super().node(node)


def without_rules(block: Block, only_checkpoints: bool = False) -> Block:
    if not any(node.op is WITH_RULE for node in walk(block.nodes)):
        return block
    return _Unwrapper(only_checkpoints).program(Program("f", block)).body


def drop_rules(program: Program) -> Program:
    return replace(program, body=without_rules(program.body))
