"""Sparse Jacobians and Hessians. One kernel finds the pattern, and another the entries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jitgrad.api.gradient import Gradient
from jitgrad.api.singular_points import (
    FAILURE_CAUSES,
    Differentiated,
    emit_with_limit,
    is_taking_limits,
    mark_nonfinite,
    needs_limit,
    prepare_block,
    register_failure,
)
from jitgrad.api.staging import History, Selection, Staged, Transform
from jitgrad.autodiff.batching import TILE, batch
from jitgrad.autodiff.dependence import record_dependence
from jitgrad.autodiff.forward import push_forward
from jitgrad.autodiff.reverse import pull_back_at
from jitgrad.autodiff.singular.markers import has_markers, remove_markers
from jitgrad.errors import TraceError
from jitgrad.ir import blocks
from jitgrad.ir.builder import region
from jitgrad.ir.dataflow import prune
from jitgrad.ir.interface import Interface, Port
from jitgrad.ir.nodes import Block, Program
from jitgrad.ir.poly import INT, ONE, ZERO, Poly, axes, look_up
from jitgrad.ir.values import Atom, Var, is_complex, use, variables_in
from jitgrad.ops.arithmetic import cast, equal
from jitgrad.ops.indexing import empty, end_to_end, index, numbered, starts, tabulate, update
from jitgrad.ops.rules import without_rules
from jitgrad.optimize.simplify import simplify
from jitgrad.tracing.arrays import atom_of, promoted
from jitgrad.tracing.calls import call
from jitgrad.tracing.results import Results
from jitgrad.tracing.state import differentiated
from jitgrad.tracing.structure import flatten
from jitgrad.tracing.trace import location_of, trace
from jitgrad.tracing.values import Array

_SWEEP_PARTS = ("count", "colours", "lanes", "places", "entries")  # What a kernel is given of a `patterns.Sweep`.


@dataclass(frozen=True)
class Sparse(Transform):
    argnums: int | tuple[int, ...]
    is_hessian: bool

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        raise TraceError("a sparse matrix cannot be made inside compiled code.", "Use jvp, hvp or a dense derivative.")

    def stage(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: History) -> Staged:
        wrt: list[Var] = []

        def run(args: tuple[Any, ...], kwargs: dict[str, Any], results: Results) -> str:
            wrt.extend(Selection.of(self.function, self.argnums, args, kwargs).inputs().values())
            function = self.entered().function
            with differentiated(1):
                if self.is_hessian:
                    function = Gradient(function, self.argnums, has_aux=False, keeps_value=False, is_inner=True).inline
                outputs, _ = flatten(call(function, *args, **kwargs))
            dtype = promoted(*outputs, 0.0)
            results.atoms.append(end_to_end([atom_of(output, dtype) for output in outputs]))
            if any(map(is_complex, (*wrt, *results.atoms))):
                raise TypeError("a sparse derivative needs real arguments and results; pass the two parts separately")
            for cause in FAILURE_CAUSES if is_taking_limits() else ():
                register_failure(cause, location_of(self.function))
            return results.reserve(Array.new(results.atoms[0]))

        traced = trace(self.function, run, args, kwargs, history, writes=False)
        body, inputs = traced.program.body, traced.outside.inputs
        if traced.library:
            raise TraceError(
                "a sparse derivative cannot take arrays on a GPU.", 'Pass NumPy arrays, with device="cuda".'
            )
        if not variables_in(body.results[0].shape) <= set(body.params):
            raise TraceError("the size of the result depends on data.", "Give it a fixed size, or use sparse=False.")
        numbers = [next(k for k, known in enumerate(inputs) if known.var is var) for var in wrt]
        flipped = tuple(inputs[k].is_flipped for k in numbers)
        return _Graph(traced, tuple(traced.program.extent_count + k for k in numbers), flipped, self.is_hessian)


@dataclass(frozen=True)
class _Graph(Staged):
    """Gives the number of columns, then what `record_dependence` does."""

    wrt: tuple[int, ...]
    flipped: tuple[bool, ...]
    is_symmetric: bool

    @property
    def interface(self) -> Interface:
        return replace(self.trace.interface, result_kinds=("numpy", "numpy", "array", "array", "array"))

    def columns(self, body: Block) -> tuple[dict[Var, Atom], Poly]:
        """The column of each element of the differentiated parameters, and how many there are."""
        params = [body.params[k] for k in self.wrt]
        offsets = starts(params)
        found = {
            x: _reversed(numbered(x.shape[::-1], start)) if flip else numbered(x.shape, start)
            for x, start, flip in zip(params, offsets, self.flipped, strict=False)
        }
        return found, offsets[-1]

    def differentiated(self) -> Program:
        program = simplify(self.trace.program)
        inputs = [program.body.params[k] for k in self.wrt]
        body = remove_markers(prepare_block(program.body, inputs, 1, 1).block)

        def derivative(*tangents: Atom) -> Sequence[Atom]:
            given = dict(zip(inputs, tangents, strict=True))
            return push_forward(body, list(map(use, body.params)), list(map(given.get, body.params)))[1]

        linear = prune(without_rules(blocks.build(inputs, derivative)))
        with region(isolated=True) as inside:
            columns, count = self.columns(body)
            vertices = {tangent: columns[x] + ONE for x, tangent in zip(inputs, linear.params, strict=True)}
            results = [count, *record_dependence(linear, inputs, vertices, count + 1)]
        return replace(program, body=prune(inside.finish(body.params, results)))

    def has_markers(self) -> bool:
        body = simplify(self.trace.program).body
        return has_markers(prepare_block(body, [body.params[k] for k in self.wrt], 1, 1).block.nodes)

    def kernel(self, compile_it: Callable[[Staged], Any]) -> Any:
        return _SparseKernel(self, compile_it)


def _reversed(x: Atom) -> Atom:
    return index(x, axes(len(x.shape))[::-1], x.shape[::-1])


@dataclass(frozen=True)
class _Entries(_Graph):
    """Takes, after the function's inputs, the number of entries and each sweep's parts. Gives the entries."""

    sweeps: tuple[tuple[bool, int | None], ...]  # Whether each is forward, and its number of lanes if that is small.
    index_dtype: np.dtype

    def added(self) -> tuple[list[Var], list[Port]]:
        """The extents and inputs after the function's own. Those of a sweep are in the order of `_SWEEP_PARTS`."""
        extents, ports = [], [Port(Var(INT, name="entries"), "python")]
        for _ in self.sweeps:
            coloured, picked, placed = (Var(INT, name="n") for _ in range(3))
            extents += [coloured, picked, placed]
            ports.append(Port(Var(INT, name="count"), "python"))
            for name, length in zip(_SWEEP_PARTS[1:], (coloured, picked, picked, placed), strict=True):
                ports.append(Port(Var(self.index_dtype, (use(length),), name), "array"))
        return extents, ports

    @property
    def interface(self) -> Interface:
        (extents, ports), old = self.added(), self.trace.interface
        return replace(old, extents=(*old.extents, *extents), inputs=(*old.inputs, *ports))

    def differentiated(self) -> Program:
        program, (extents, ports) = simplify(self.trace.program), self.added()
        inputs = [program.body.params[k] for k in self.wrt]
        marked = prepare_block(program.body, inputs, 1, 1)
        with region(isolated=True) as inside:
            data = self.emit_entries(marked.block, ports)
        derivative = inside.finish(inputs, [data])
        with region(isolated=True) as inside:
            if needs_limit(marked):
                failures = dict(zip(FAILURE_CAUSES, self.trace.failures[-len(FAILURE_CAUSES) :], strict=True))
                (data,) = emit_with_limit(
                    marked,
                    inputs,
                    lambda _, at: Differentiated((), blocks.call(derivative, at)),
                    lambda cause, _: failures[cause],
                ).derivatives
            else:
                inside.nodes += derivative.nodes
                mark_nonfinite(marked, [] if self.trace.has_effects else [data])
        body = program.body
        first = program.extent_count
        params = [*body.params[:first], *extents, *body.params[first:], *(port.var for port in ports)]
        return replace(program, body=prune(inside.finish(params, [data])))

    def emit_entries(self, body: Block, ports: Sequence[Port]) -> Atom:
        size, *parts = (use(port.var) for port in ports)
        data = empty((size,), body.results[0].dtype)
        for is_forward, lanes in self.sweeps:
            count, colours, *picks = (parts.pop(0) for _ in _SWEEP_PARTS)
            stack = self.measured(body, is_forward, colours, count if lanes is None else Poly.of(lanes))
            lane, place, entry = (look_up(cast(pick, INT), axes(1)) for pick in picks)
            found = cast(index(stack, (lane, place)[-len(stack.shape) :], picks[0].shape), data.dtype)
            data = found if len(self.sweeps) == 1 else update(data, found, [entry])
        return data

    def measured(self, body: Block, is_forward: bool, colours: Atom, count: Poly) -> Atom:
        arguments, (columns, _) = list(map(use, body.params)), self.columns(body)

        def seed(lane: Poly, numbers: Atom, like: Atom) -> Atom:
            own = index(colours, [look_up(numbers, axes(len(like.shape))) if like.shape else numbers], like.shape)
            return cast(equal(cast(own, INT), lane), like.dtype)

        def forward(lane: Poly) -> Sequence[Atom]:
            return push_forward(
                body, arguments, [seed(lane, columns[x], x) if x in columns else None for x in body.params]
            )[1]

        def reverse(lane: Poly) -> Sequence[Atom]:
            (y,) = body.results
            wanted = [x in columns for x in body.params]
            gradients = pull_back_at(body, arguments, wanted, [seed(lane, numbered(y.shape), y)])[1]
            parts = (
                _reversed(gradients[k]) if flip else gradients[k]
                for k, flip in zip(self.wrt, self.flipped, strict=True)
            )
            return [end_to_end([cast(part, y.dtype) for part in parts])]

        one = without_rules(blocks.build([ZERO], forward if is_forward else reverse))
        return batch(one, [tabulate(axes(1)[0], (count,))], count, effects_per_lane=False)[0]


class _Plan(NamedTuple):
    shapes: list[Any]
    witnesses: list[Any]
    pattern: Any
    kernel: Any
    parts: list[Any]


class _SparseKernel:
    """Finds the pattern again whenever a shape changes, or an input that the pattern was worked out from."""

    def __init__(self, graph: _Graph, compile_it: Callable[[Staged], Any]) -> None:
        self.graph, self.compile_it, self.record = graph, compile_it, compile_it(graph)
        program = graph.differentiated()
        used = replace(program.body, params=()).free
        self.watched = [k for k, param in enumerate(program.body.params[program.extent_count :]) if param in used]
        self.plan: _Plan | None = None

    def __call__(self, *inputs: Any) -> Any:
        plan, shapes = self.plan, [getattr(value, "shape", ()) for value in inputs]
        if (
            plan is None
            or plan.shapes != shapes
            or not all(map(_same, plan.witnesses, (inputs[k] for k in self.watched), strict=False))
        ):
            if type(recorded := self.record(*inputs)) is not tuple:
                return recorded
            plan = self.plan = _Plan(shapes, [np.array(inputs[k]) for k in self.watched], *self.planned(recorded))
        if type(results := plan.kernel(*inputs, *plan.parts)) is not tuple:
            return results
        pattern = plan.pattern
        return (type(pattern)((results[0], pattern.indices.copy(), pattern.indptr.copy()), shape=pattern.shape),)

    def planned(self, recorded: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        from jitgrad.api import patterns  # Imports scipy.sparse, which is slow.

        graph = self.graph
        has_effects = any(node.is_ordered for node in graph.trace.program.body.nodes)
        pattern, sweeps = patterns.sweeps_for(patterns.pattern_of(*recorded), graph.is_symmetric, has_effects)
        kinds = tuple((sweep.is_forward, sweep.count if sweep.count <= TILE else None) for sweep in sweeps)
        entries = _Entries(graph.trace, graph.wrt, graph.flipped, graph.is_symmetric, kinds, pattern.indices.dtype)
        parts = [getattr(sweep, name) for sweep in sweeps for name in _SWEEP_PARTS]
        return pattern, self.compile_it(entries), [pattern.nnz, *parts]


def _same(kept: np.ndarray, given: Any) -> bool:
    is_numeric = isinstance(given, np.ndarray | np.generic | int | float | complex)
    return is_numeric and np.array_equal(kept, given, equal_nan=kept.dtype.kind in "fc")
