"""Trace a call into a block of its own, for a transformation to work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.builder import region
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block
from jitgrad.ir.poly import Shape
from jitgrad.ir.values import Atom, Var, use
from jitgrad.tracing.arrays import atom_of, dtype_of, extents_of
from jitgrad.tracing.state import current, differentiated
from jitgrad.tracing.structure import Structure, flatten, like
from jitgrad.tracing.values import Array, Cell, CellState, is_weak, scalar


@dataclass(frozen=True)
class Body:
    """The block's results are the `leaves` of what the function returned. Of those, only the types may be used."""

    block: Block
    leaves: Sequence[Any]
    structure: Structure
    writes: bool  # To its arguments, or to other arrays from outside. These writes have been undone.
    writes_shared: bool  # To an array other than through a stand-in.

    def rebuilt(self, atoms: Sequence[Atom], keep_weak: bool = False) -> Any:
        pairs = zip(self.leaves, atoms, strict=True)
        return self.structure.build(like(leaf, atom, keep_weak and is_weak(leaf)) for leaf, atom in pairs)


def trace_body(
    function: Callable[..., Any],
    leaves: Sequence[Any],
    name: str,
    derivatives: int = 0,
    shapes: Sequence[Shape] | None = None,
    keep_runs: bool = True,
) -> Body:
    """Call `function(*stand-ins for the leaves)`. The block will be differentiated `derivatives` more times."""
    given = list(map(extents_of, leaves)) if shapes is None else shapes
    params = [Var(dtype_of(leaf), shape, _name_of(leaf)) for leaf, shape in zip(leaves, given, strict=True)]
    stand_ins = [
        Array.new(use(param), getattr(leaf, "is_row_major", True))
        if param.shape or (isinstance(leaf, Array) and shapes is None)
        else scalar(use(param), is_weak(leaf))
        for leaf, param in zip(leaves, params, strict=True)
    ]
    # A stand-in is the same memory as its leaf, which the function may be able to reach by another name.
    shared = [(new.cell, old.cell) for new, old in zip(stand_ins, leaves, strict=True) if isinstance(new, Array)]
    for cell, original in shared:
        cell.rival(original, *original.rivals)
    try:
        with region(isolated=True) as inside, current.journal.trial() as edge, differentiated(derivatives):
            results, structure = flatten(function(*stand_ins), keep_runs)
            block = prune(inside.finish(params, list(map(atom_of, results))))
    finally:
        for cell, _ in shared:
            _forget(cell)
    touched = edge.touched()
    if any(not isinstance(container, CellState) for container in touched):
        raise TraceError(f"a function under {name} changes a variable or container outside it.", "Return the value.")
    inputs, originals = current.outside.inputs, {original for _, original in shared}
    for known in inputs:
        if known.cell and any(known.cell.state is state for state in touched):
            known.written_beside += [other for other in inputs if other.var in block.free or other.cell in originals]
    current.bodies.append(block)
    changed = {id(state) for state in touched if edge.state(state)["value"] != state["value"]}
    return Body(block, results, structure, bool(touched), bool(changed - {id(cell.state) for cell, _ in shared}))


def _name_of(leaf: Any) -> str:
    return getattr(leaf.cell.state["value"] if isinstance(leaf, Array) else getattr(leaf, "atom", None), "name", "")


def _forget(cell: Cell) -> None:
    for rival in cell.rivals:
        rival.rivals.discard(cell)
