"""The cotangents gathered so far in one block. Zeros, broadcasting and discarding are handled here."""

from collections.abc import Sequence
from typing import NamedTuple

from jitgrad.ir.nodes import defined_by
from jitgrad.ir.poly import Poly
from jitgrad.ir.values import Atom, Var, called, derivative_name
from jitgrad.ops.arithmetic import select
from jitgrad.ops.elementwise import is_value, stretched
from jitgrad.ops.indexing import add_at, covers, index, inverse, zeros_like
from jitgrad.ops.reductions import reduce_sum


class Cotangent(NamedTuple):
    """`sparse` says that it may hold the zeros of discarded values, which must beat an infinite slope."""

    value: Atom
    sparse: bool


def _is_masked(cotangent: Atom) -> bool:
    """Whether a rule has set `cotangent` to zero under a condition, as it does where a function saturates."""
    node = defined_by(cotangent, select)
    return node is not None and is_value(node.inputs[1], 0)


class Adjoints:
    def __init__(self, active: set[Var]) -> None:
        self.active = active
        self.totals: dict[Var, Cotangent] = {}
        self.sparse = False  # Of the cotangent being passed back through the current node.

    def wants(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.active

    def take(self, var: Var) -> Cotangent:
        total = self.totals.pop(var, None) or Cotangent(zeros_like(var), True)
        called(derivative_name(var), total.value)
        return total

    def add(self, target: Atom, value: Atom, discards: bool = False) -> None:
        if self.wants(target):
            discards = discards or _is_masked(value)
            value = stretched(value, target.shape) if target.shape else reduce_sum(value)
            self.merge(target, Cotangent(value, self.sparse or discards))

    def merge(self, target: Atom, new: Cotangent) -> None:
        if self.wants(target):
            old = self.totals.get(target)
            self.totals[target] = Cotangent(old.value + new.value, old.sparse and new.sparse) if old else new

    def add_at(self, target: Atom, value: Atom, coordinates: Sequence[Poly]) -> None:
        if not target.shape:
            self.add(target, value)
        elif self.wants(target) and (back := inverse(coordinates, value.shape, target.shape)) is not None:
            self.add(target, index(value, back, target.shape))
        elif self.wants(target):
            old = self.take(target)
            partial = self.sparse or not covers(coordinates, value.shape, target.shape)
            self.totals[target] = Cotangent(add_at(old.value, value, coordinates), old.sparse and partial)
