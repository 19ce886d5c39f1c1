"""Jacobians and Hessians, as one directional derivative run for a batch of unit vectors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad.api.singular_points import Differentiated, differentiate_safely
from jitgrad.api.staging import Selection, Transform, finished, split_aux, trace_for_derivative
from jitgrad.autodiff.batching import batch
from jitgrad.autodiff.forward import push_forward
from jitgrad.autodiff.reverse import pull_back_at
from jitgrad.errors import TraceError
from jitgrad.ir.blocks import build
from jitgrad.ir.nodes import Block, walk
from jitgrad.ir.poly import ZERO, Poly, Shape, axes, flat_position
from jitgrad.ir.values import FLOAT, Atom, is_complex, is_inexact, variables_in
from jitgrad.ops.arithmetic import cast, equal
from jitgrad.ops.indexing import index, numbered, starts, tabulate
from jitgrad.tracing.arrays import Rows, atom_of
from jitgrad.tracing.calls import call
from jitgrad.tracing.state import current
from jitgrad.tracing.structure import Structure
from jitgrad.tracing.values import result


@dataclass(frozen=True)
class Jacobian(Transform):
    argnums: int | tuple[int, ...]
    has_aux: bool
    holomorphic: bool
    mode: str  # "forward", "reverse" or "cheaper".
    is_hessian: bool = False  # The function returns a Jacobian, and its auxiliary result starts with the value.

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        selection = Selection.of(self.function, self.argnums, args, kwargs)
        leaves, structure = selection.flat(keep_runs=False)
        arguments = list(map(atom_of, leaves))
        if any(map(is_complex, arguments)) and not self.holomorphic:
            raise TypeError("a Jacobian in complex arguments needs holomorphic=True; or pass the two parts separately")
        is_plain = selection.is_single and structure.children[0].kind == "number"
        body, count = trace_for_derivative(
            lambda *given: selection.call(self.function, structure.build(given)),
            leaves,
            "jacobian",
            self.has_aux,
            is_plain,
        )
        compute_blocks = by_columns if self.is_forward(body.block, count) else by_rows

        def differentiate(block: Block, at: Sequence[Atom]) -> Differentiated:
            blocks, results = compute_blocks(replace(block, results=block.results[:count] + block.results), at, count)
            values, extras = results[:count], results[count:]
            if self.is_hessian:
                values = extras[: body.structure.children[1].children[0].size]
            return Differentiated(values, [entry for row in blocks for entry in row], extras)

        _, entries, extras = differentiate_safely(body.block, arguments, differentiate, count, self.is_inner)
        blocks = [entries[k * len(arguments) : (k + 1) * len(arguments)] for k in range(count)]
        outputs, _ = body.structure.children
        rows = (selection.arranged(structure.build(map(result, row))) for row in blocks)
        jacobian = _without_row_types(outputs).build(rows)
        return (jacobian, body.rebuilt([*body.block.results[:count], *extras])[1]) if self.has_aux else jacobian

    def is_forward(self, block: Block, count: int) -> bool:
        outputs = block.results[:count]
        extents = variables_in(extent for output in outputs for extent in output.shape)
        if any(map(is_complex, (*block.params, *outputs))) or not extents.isdisjoint(block.defined):
            return True  # Reverse mode cannot tell how many passes it needs before the function has run.
        if self.mode != "cheaper":
            return self.mode == "forward"
        if any("backward" in node.attrs and "forward" not in node.attrs for node in walk(block.nodes)):
            return False
        # A reverse pass costs about twice as much as a forward one.
        return current.extents.is_negative(2 * starts(outputs)[-1] - starts(block.params)[-1] - 1) is not True


def _without_row_types(structure: Structure) -> Structure:
    keys = (False, None) if structure.kind is Rows else structure.keys
    return Structure(structure.kind, keys, list(map(_without_row_types, structure.children)))


@dataclass(frozen=True)
class Hessian(Transform):
    argnums: int | tuple[int, ...]
    has_aux: bool
    holomorphic: bool

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        keys = Selection.of(self.function, self.argnums, args, kwargs).keys
        if any(isinstance(key, str) for key in keys):
            raise TraceError("hessian needs the differentiated arguments by position.", "Leave out their keywords.")

        def return_value_twice(*given: Any, **named: Any) -> tuple[Any, Any]:
            value, aux = split_aux(call(self.function, *given, **named), self.has_aux)
            return value, (value, aux)

        inner = Jacobian(return_value_twice, self.argnums, True, self.holomorphic, "reverse", is_inner=True)
        outer = Jacobian(inner.inline, self.argnums, True, self.holomorphic, "forward", is_hessian=True)
        hessian, (_, aux) = outer.inline(*args, **kwargs)
        return (hessian, aux) if self.has_aux else hessian


def _unit(lane: Poly, start: Poly, like: Atom) -> Atom:
    return cast(equal(numbered(like.shape, start), lane), like.dtype)


def _for_each_unit(one: Any, total: Poly) -> Sequence[Atom]:
    if total == 1:
        return [*one(ZERO)]
    return batch(finished(build([ZERO], one)), [tabulate(axes(1)[0], (total,))], total, effects_per_lane=False)


def _block(stack: Atom, start: Poly, own: Shape, rank: int, own_first: bool) -> Atom:
    """Of a stack with a row per unit vector, the rows for one array, whose shape is `own`. Each row has `rank` axes."""
    other = stack.shape[len(stack.shape) - rank :]
    shape = (*own, *other) if own_first else (*other, *own)
    every = axes(len(shape))
    mine, theirs = (every[: len(own)], every[len(own) :]) if own_first else (every[rank:], every[:rank])
    lane = [start + flat_position(mine, own)] * (len(stack.shape) - rank)  # Equal rows are not stacked.
    return index(stack if is_inexact(stack) else cast(stack, FLOAT), (*lane, *theirs), shape)


def by_columns(block: Block, arguments: Sequence[Atom], count: int) -> tuple[list[list[Atom]], Sequence[Atom]]:
    """For each of the first `count` results, its derivative in each argument; and the other results."""
    offsets = starts(arguments)

    def column(lane: Poly) -> list[Atom]:
        results, changes = push_forward(
            block, arguments, list(map(functools.partial(_unit, lane), offsets, arguments, strict=False))
        )
        return [*changes[:count], *results[count:]]

    stacks = _for_each_unit(column, offsets[-1])
    rows = [
        [_block(stack, start, x.shape, len(output.shape), False) for start, x in zip(offsets, arguments, strict=False)]
        for stack, output in zip(stacks[:count], block.results, strict=False)
    ]
    return rows, stacks[count:]


def by_rows(block: Block, arguments: Sequence[Atom], count: int) -> tuple[list[list[Atom]], Sequence[Atom]]:
    outputs = block.results[:count]
    offsets = starts(outputs)

    def row(lane: Poly) -> list[Atom]:
        seeds = [
            functools.partial(_unit, lane, start) if is_inexact(y) else None
            for start, y in zip(offsets, outputs, strict=False)
        ]
        results, gradients = pull_back_at(
            block, arguments, [True] * len(arguments), [*seeds, *[None] * len(block.results[count:])]
        )
        return [*gradients, *results[count:]]

    stacks = _for_each_unit(row, offsets[-1])
    rows = [
        [_block(stack, start, output.shape, len(x.shape), True) for stack, x in zip(stacks, arguments, strict=False)]
        for start, output in zip(offsets, outputs, strict=False)
    ]
    return rows, stacks[len(arguments) :]
