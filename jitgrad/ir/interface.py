"""How a program meets Python: what kind of object each argument and result is, and what must hold on entry."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitgrad.ir.poly import Poly
from jitgrad.ir.printer import Names
from jitgrad.ir.values import PYTHON_TYPES, Var, use, variable_of


class Guard(NamedTuple):
    """`poly <relation> 0` must hold on entry."""

    poly: Poly
    relation: str

    def holds(self, value: Any) -> Any:
        """Given the value of the polynomial."""
        return {">=": operator.ge, "==": operator.eq, "!=": operator.ne}[self.relation](value, 0)

    def format(self, name: Callable[[Var], str]) -> str:
        """Python source, with no negative terms."""
        left = Poly({monomial: c for monomial, c in self.poly.terms.items() if c > 0})
        return f"{left.format(name)} {self.relation} {(left - self.poly).format(name)}"


class Port(NamedTuple):
    """`kind` is "array", "device" (an array on a GPU), "python" or "numpy" (a number), or "object" (by its address)."""

    var: Var
    kind: str

    def takes(self, value: Any, array_type: Any = np.ndarray) -> bool:
        var, kind = self
        if kind in ("array", "device"):
            if type(value) is not array_type or (value.dtype, value.ndim) != (var.dtype, len(var.shape)):
                return False
            pairs = zip(var.shape, value.shape, strict=True)
            return value.flags.c_contiguous and all(extent.constant in (None, size) for extent, size in pairs)
        if kind == "python":
            is_too_wide = type(value) is int and not -(2**63) <= value < 2**63
            return type(value) is PYTHON_TYPES[var.dtype.kind] and not is_too_wide
        return kind == "object" or type(value) is var.dtype.type


class Binding(NamedTuple):
    """Where a kernel that is called from compiled code finds its inputs, and what else it must check."""

    places: tuple[tuple[str, int], ...]  # For each input, "arguments" or "binding", and its first word there.
    pinned: tuple[tuple[int, int], ...]  # A word of the arguments, and the word of the binding that it must equal.
    apart: tuple[tuple[int, int], ...]  # Inputs that must not overlap.


@dataclass(frozen=True)
class Interface:
    """The program's parameters are `extents`, read from the arrays' shapes, and then `inputs`."""

    extents: tuple[Var, ...]
    inputs: tuple[Port, ...]
    guards: tuple[Guard, ...]
    result_kinds: tuple[str, ...]
    binding: Binding | None = None  # For a call from compiled code.

    def symbols(self, values: Sequence[Any]) -> dict[Any, Any]:
        """The value of each extent and input."""
        known: dict[Any, Any] = {}
        for (var, kind), value in zip(self.inputs, values, strict=True):
            known |= dict(zip(map(variable_of, var.shape), getattr(value, "shape", ()), strict=False))
            known[var] = id(value) if kind == "object" else value
        return known

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """The arguments of the program, for the interpreter."""
        known = self.symbols(values)
        return [np.asarray(known[var], var.dtype)[()] for var in (*self.extents, *(port.var for port in self.inputs))]

    def mismatch(self, values: Sequence[Any]) -> Port | Guard | None:
        """Why a kernel would turn down these inputs, if it would. Those on a GPU are taken to have the right type."""
        for port, value in zip(self.inputs, values, strict=True):
            if not port.takes(value, type(value) if port.kind == "device" else np.ndarray):
                return port
        known = self.symbols(values)
        return next((guard for guard in self.guards if not guard.holds(guard.poly.evaluate(known))), None)

    def spelt(self, symbol: Var) -> str:
        """An extent or an integer input, as the user would write it."""
        for var, _ in self.inputs:
            if use(symbol) in var.shape:
                return f"{var.name}.shape[{var.shape.index(use(symbol))}]"
        return symbol.name

    def __str__(self) -> str:
        names = Names(anonymous=True)
        lines = [
            f"{names(var)}: {kind} {var.dtype}[{', '.join(extent.format(names) for extent in var.shape)}]"
            for var, kind in self.inputs
        ]
        lines += [guard.format(names) for guard in self.guards]
        return "\n".join([*lines, *map(names, self.extents), *self.result_kinds, str(self.binding)])
