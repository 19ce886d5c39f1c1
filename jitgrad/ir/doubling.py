"""Copy IR so that some values each become two, through loops and branches too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad.ir.builder import emit
from jitgrad.ir.control import Loop
from jitgrad.ir.nodes import Node
from jitgrad.ir.poly import axes
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import REGISTRY, Atom, Var, use


@dataclass(frozen=True)
class Second:
    """Stands for the second of the two values that an operand becomes."""

    of: Atom


class Doubler(Rewriter):
    """A subclass says which variables double, and binds both values for each primitive."""

    def doubles(self, var: Var) -> bool:
        raise NotImplementedError

    def second(self, atom: Atom) -> Atom:
        """The second value of an operand for which none was bound."""
        raise NotImplementedError

    def __call__(self, atom: Any) -> Atom:
        if isinstance(atom, Second):
            return self.values.get(atom) or self.second(atom.of)  # type: ignore[call-overload]
        return super().__call__(atom)

    def bind_second(self, var: Var, atom: Atom) -> None:
        self.values[Second(var)] = atom  # type: ignore[index]

    def fresh(self, var: Any) -> Var:
        if not isinstance(var, Second):
            return super().fresh(var)
        first = self(var.of)
        self.bind_second(var.of, new := Var(first.dtype, first.shape))
        return new

    def seconds(self, atoms: Sequence[Atom], deciders: Sequence[Var]) -> list[Any]:
        return [Second(atom) for atom, var in zip(atoms, deciders, strict=False) if self.doubles(var)]

    def loop(self, loop: Loop) -> Sequence[Atom]:
        parts: Any = {name: getattr(loop, name) for name in ("inits", "carries", "nexts", "collected", "ragged")}
        for name, atoms in parts.items():
            extra = self.seconds(atoms, loop.stacks if name in ("collected", "ragged") else loop.carries)
            parts[name] = [*atoms, *(second.of if name == "ragged" else second for second in extra)]
        new = self.copy_loop(replace(loop, **parts)).emit()
        finals, stacks = new.finals[: len(loop.finals)], new.stacks[: len(loop.stacks)]
        for second, final in zip(self.seconds(loop.finals, loop.carries), new.finals[len(finals) :], strict=True):
            self.bind_second(second.of, final)
        for second, stack in zip(self.seconds(loop.stacks, loop.stacks), new.stacks[len(stacks) :], strict=True):
            shape = stacks[loop.stacks.index(second.of)].shape  # A ragged one has a length of its own.
            self.bind_second(second.of, emit(REGISTRY["index"], stack, *axes(len(shape)), shape=shape))
        return [use(var) for var in (*finals, *stacks, *new.totals[: len(loop.totals)], new.trips) if var]

    def branch(self, node: Node) -> Sequence[Atom]:
        arms = (replace(a, results=(*a.results, *self.seconds(a.results, node.outputs))) for a in node.blocks)
        results = super().branch(replace(node, blocks=tuple(arms)))
        for second, atom in zip(self.seconds(node.outputs, node.outputs), results[len(node.outputs) :], strict=False):
            self.bind_second(second.of, atom)
        return results[: len(node.outputs)]
