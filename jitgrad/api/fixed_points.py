"""Iterate to a fixed point, and differentiate the equation that it satisfies instead of the iterations."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitgrad.api.compiled import call_compiled
from jitgrad.api.staging import direction, tidied
from jitgrad.autodiff.forward import push_forward
from jitgrad.autodiff.reverse import pull_back_later
from jitgrad.errors import ConvergenceError, TraceError
from jitgrad.ir import blocks
from jitgrad.ir.builder import cursor
from jitgrad.ir.control import repeat_while
from jitgrad.ir.dataflow import slice_of
from jitgrad.ir.nodes import Block
from jitgrad.ir.poly import ZERO, Poly
from jitgrad.ir.values import FALSE, FLOAT, TRUE, Atom, constant, is_complex, is_inexact
from jitgrad.ops.arithmetic import absolute, cast, equal, less, less_equal, maximum, minimum, select
from jitgrad.ops.complex import imag, real
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import numbered, starts
from jitgrad.ops.reductions import reduce_max
from jitgrad.ops.rules import Ruled
from jitgrad.ops.transcendental import sin
from jitgrad.tracing.arrays import atom_of, poly_of, promoted
from jitgrad.tracing.bodies import trace_body
from jitgrad.tracing.calls import call
from jitgrad.tracing.state import current, require
from jitgrad.tracing.structure import flatten, like
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import result

PATIENCE = 20  # Steps without progress, after which what still moves is taken to be rounding.


def fixed_point(f: Callable[..., Any], x0: Any, *params: Any, tol: float | None = None, max_iter: int = 10_000) -> Any:
    """Repeat `x = f(x, *params)` from `x0` until no element moves by more than `tol` times its size.

    Derivatives are those of the solution, found by a second iteration in constant memory. `tol` is
    2e-12 by default, or 6e-6 in single precision. An element that only jitters or tends to zero is
    measured against the largest one. If either iteration has not converged after `max_iter` steps,
    it raises `ConvergenceError`.
    """
    return call_compiled(fixed_point, f, x0, *params, tol=tol, max_iter=max_iter)


@implements(fixed_point)
def _fixed_point(f: Any, x0: Any, *params: Any, tol: Any = None, max_iter: Any = 10_000) -> Any:
    leaves, structure = flatten(x0)

    def step(*given: Any) -> list[Any]:
        return list(structure.match(call(f, structure.build(given), *params), "the result of f"))

    # The iterate has the dtype that `f` gives.
    first = trace_body(step, [like(x, atom_of(x, promoted(x, 0.0)), True) for x in leaves], "fixed_point")
    dtypes = [promoted(x, y, 0.0) for x, y in zip(leaves, first.leaves, strict=True)]
    start = list(map(atom_of, leaves, dtypes, strict=False))

    def typed_step(*given: Any) -> list[Any]:
        return [result(direction(y, x, "the result of f")) for x, y in zip(start, step(*given), strict=True)]

    body = trace_body(
        typed_step, list(map(like, leaves, start, strict=False)), "fixed_point", derivatives=min(current.order, 1)
    )
    if body.writes_shared:
        raise TraceError("the function given to fixed_point writes to an array other than x.", "Write to a copy.")
    precision = max(float(np.finfo(dtype).eps) for dtype in dtypes) ** 0.75
    solver = _Solver(atom_of(precision if tol is None else tol, FLOAT), poly_of(max_iter))
    return structure.build(map(like, leaves, solver.solve(tidied(body.block), start, current.order), strict=False))


@dataclass(frozen=True)
class _Solver:
    tolerance: Atom
    limit: Poly
    name: str = "fixed_point"

    def solve(self, step: Block, start: Sequence[Atom], order: int) -> Sequence[Atom]:
        """The solution, with rules for `order` derivatives in `start` and in what the step uses from around it."""
        inputs = list(filter(is_inexact, blocks.captured_by(step)))
        solution = self.solve(step, start, order - 1) if order else self.iterate(step, start)
        ruled = Ruled("fixed_point", solution, [*inputs, *start])
        pure = replace(slice_of(step.nodes, step.results), params=(*inputs, *step.params))
        rules = _Rules(replace(self, name="the derivative of fixed_point"), pure, inputs, solution, order - 1)
        for which, rule, given in (
            ("forward", rules.tangents, ruled.arguments),
            ("backward", rules.cotangents, solution),
        ):
            with contextlib.suppress(TraceError):  # The step may have a derivative in one mode alone.
                ruled = ruled.with_rule(which, blocks.build(given, rule)) if order else ruled
        return ruled.emit() if order or current.is_open_ended else solution

    def iterate(self, step: Block, start: Sequence[Atom]) -> Sequence[Atom]:
        tolerance, first_size = self.tolerance, _largest(map(_size, start))

        def advance(count: Poly, least: Atom, since: Poly, *carries: Atom) -> tuple[Atom, Sequence[Atom]]:
            new = blocks.call(step, carries[:-3])
            moves, sizes = [_size(a - b) for a, b in zip(new, carries, strict=False)], list(map(_size, new))
            change, scale = _largest(moves), tolerance * (_largest(sizes) + tolerance * first_size)
            excess = _largest(move - tolerance * size for move, size in zip(moves, sizes, strict=True))
            since = select(less(excess, least), 0, since + 1)
            is_finite, is_last = less(change, np.inf), less_equal(self.limit, count + 1)
            is_close = is_finite & less_equal(change, scale)
            done = is_close & (less_equal(excess, tolerance * scale) | less(PATIENCE, since))
            return is_finite & ~done & ~is_last, [minimum(least, excess), since, *new, count + 1, change, is_close]

        inits = [constant(np.inf, FLOAT), ZERO, *start, ZERO, first_size, TRUE]
        _, _, *solution, steps, last_change, converged = repeat_while(TRUE, advance, inits)
        complaint = f"{self.name} has not converged: step {{}} still changed an element by {{:.3g}}"
        require(converged, ConvergenceError, complaint, steps, last_change)
        return solution


@dataclass(frozen=True)
class _Rules:
    """`step` takes the `inputs` p, and then x."""

    solver: _Solver
    step: Block
    inputs: Sequence[Atom]
    solution: Sequence[Atom]
    order: int

    def along(self, dp: Sequence[Atom | None], dx: Sequence[Atom | None]) -> Sequence[Atom]:
        tangents = [*(dp or [None] * len(self.inputs)), *(dx or [None] * len(self.solution))]
        return push_forward(self.step, [*self.inputs, *self.solution], tangents)[1]

    def tangents(self, *given: Atom) -> Sequence[Atom]:
        """dx = (df/dx) dx + (df/dp) dp"""
        dp, start = given[: len(self.inputs)], given[len(self.inputs) :]
        return self.solve_linear(lambda *dx: self.along((), dx), self.along(dp, ()), start)

    def cotangents(self, *given: Atom) -> Sequence[Atom]:
        """w = w (df/dx) + given, and then w (df/dp). What `f` leaves as it is passes its share to the start."""
        _, backward = pull_back_later(self.step, [*self.inputs, *self.solution], [True] * len(given))
        untouched = self.untouched()

        def pull(*w: Atom) -> Sequence[Atom]:
            return blocks.call(backward, [select(mask, 0, x) for mask, x in zip(untouched, w, strict=True)])

        weights = self.solve_linear(lambda *w: pull(*w)[len(self.inputs) :], given, given)
        shares = (stretched(select(mask, w, 0), w.shape) for mask, w in zip(untouched, weights, strict=True))
        return [*pull(*weights)[: len(self.inputs)], *shares]

    def untouched(self) -> list[Atom]:
        """Where `f` hands an element on unchanged, as at a boundary: an arbitrary tangent comes out as it went in."""
        offsets = starts(self.solution)
        probes = [
            cast(sin(cast(numbered(x.shape, k + 1), FLOAT)), x.dtype)
            for k, x in zip(offsets, self.solution, strict=False)
        ]
        try:
            return list(
                map(equal, blocks.call(blocks.build((), lambda: self.along((), probes)), ()), probes, strict=False)
            )
        except TraceError:
            return [FALSE] * len(probes)

    def solve_linear(self, apply: Callable[..., Sequence[Atom]], offsets: Sequence[Atom], start: Sequence[Atom]) -> Any:
        step = blocks.build(offsets, lambda *x: [a + b for a, b in zip(apply(*x), offsets, strict=True)])
        steady, varying = blocks.split(step.nodes, step.params)
        cursor.region.nodes += steady
        return self.solver.solve(replace(step, nodes=tuple(varying)), start, self.order)


def _size(x: Atom) -> Atom:
    return cast(maximum(absolute(real(x)), absolute(imag(x))) if is_complex(x) else absolute(x), FLOAT)


def _largest(atoms: Iterable[Atom]) -> Atom:
    return functools.reduce(maximum, map(reduce_max, atoms), constant(0, FLOAT))
