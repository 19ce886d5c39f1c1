"""`grad` and `value_and_grad`. At the top level they differentiate after tracing, which a cache hit then skips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad.api.singular_points import (
    Differentiated,
    differentiate_safely,
    is_taking_limits,
    mark_nonfinite,
    prepare_block,
)
from jitgrad.api.staging import (
    History,
    Selection,
    Staged,
    Transform,
    split_aux,
    trace_for_derivative,
)
from jitgrad.autodiff.reverse import pull_back, pull_back_at
from jitgrad.autodiff.singular.markers import has_markers
from jitgrad.ir.builder import region
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block, Program
from jitgrad.ir.values import FLOAT, Atom, Var, constant, is_inexact
from jitgrad.tracing import trees
from jitgrad.tracing.arrays import atom_of, dtype_of
from jitgrad.tracing.calls import call
from jitgrad.tracing.results import Results, write_return_value
from jitgrad.tracing.state import current, differentiated
from jitgrad.tracing.structure import is_numeric, like
from jitgrad.tracing.trace import trace
from jitgrad.tracing.values import Array, is_weak, scalar


@dataclass(frozen=True)
class Gradient(Transform):
    argnums: int | tuple[int, ...]
    has_aux: bool
    keeps_value: bool

    @property
    def name(self) -> str:
        return "value_and_grad" if self.keeps_value else "grad"

    def split(self, returned: Any) -> tuple[Atom, Any]:
        value, aux = split_aux(returned, self.has_aux)
        if isinstance(value, Array) and value.extents:
            shape = tuple(current.outside.example(extent) for extent in value.extents)
            raise TypeError(f"grad needs a scalar result, but it has shape {shape}; sum it, or use jitgrad.jacobian")
        if not is_numeric(value):
            hint = "; pass has_aux=True to return more" * isinstance(value, tuple)
            raise TypeError(f"grad needs a scalar result, but the function returned a {type(value).__name__}{hint}")
        if dtype_of(value).kind == "c":
            raise TypeError("grad needs a real result, but it is complex; return its .real, or abs(...) ** 2")
        if dtype_of(value).kind != "f" and not is_weak(value):
            raise TypeError(f"grad needs a floating-point result, but its dtype is {dtype_of(value)}")
        return atom_of(value, None if is_inexact(atom_of(value)) else FLOAT), aux

    def assemble(self, value: Any, aux: Any, gradient: Any) -> Any:
        if self.keeps_value:
            return (value, aux) if self.has_aux else value, gradient
        return (gradient, aux) if self.has_aux else gradient

    def stage(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: History) -> Staged:
        if is_taking_limits():  # The limit needs failures, which only a trace can register.
            return super().stage(args, kwargs, history)
        wrt: list[Var] = []

        def run(args: tuple[Any, ...], kwargs: dict[str, Any], results: Results) -> str:
            selection = Selection.of(self.function, self.argnums, args, kwargs)
            # Copies, whose dataclasses count as the trace's own and are rebuilt round the gradients.
            targets = [trees.map_leaves(lambda leaf: leaf, selection.given[key]) for key in selection.keys]
            params = selection.inputs()
            with differentiated(1):
                value, aux = self.split(call(self.entered().function, *args, **kwargs))
            results.atoms.append(value)
            value_source = results.reserve(0.0) if self.keeps_value else ""

            def gradient_source(leaf: Any) -> str:
                if leaf is None:
                    return "None"
                wrt.append(params[id(leaf)])
                flipped = isinstance(leaf, Array) and any(
                    k.cell is leaf.cell and k.is_flipped for k in current.outside.inputs
                )
                return results.reserve(leaf) + ".T" * flipped

            parts = _Source(value_source), _Source(write_return_value(aux, results))
            sources: Sequence[Any] = [_Source(trees.as_source(target, gradient_source)) for target in targets]
            return repr(self.assemble(*parts, sources[0] if selection.is_single else tuple(sources)))

        traced = trace(self.function, run, args, kwargs, history, writes=False)
        params = [*traced.interface.extents, *(port.var for port in traced.interface.inputs)]
        return _StagedGradient(traced, tuple(map(params.index, wrt)), self.keeps_value)

    def inline(self, /, *args: Any, **kwargs: Any) -> Any:
        selection = Selection.of(self.function, self.argnums, args, kwargs)
        leaves, structure = selection.flat()

        def run(*given: Any) -> tuple[Any, Any]:
            value, aux = self.split(selection.call(self.function, structure.build(given)))
            return scalar(value), aux

        body, _ = trace_for_derivative(run, leaves, "grad", has_aux=True)
        arguments = list(map(atom_of, leaves))
        values, gradients, others = differentiate_safely(body.block, arguments, _pull_back_unit, 1, self.is_inner)
        value, aux = body.rebuilt([*values, *others], keep_weak=True)
        return self.assemble(
            value, aux, selection.arranged(structure.build(map(like, leaves, gradients, strict=False)))
        )


@dataclass(frozen=True)
class _StagedGradient(Staged):
    wrt: tuple[int, ...]  # The parameters with respect to which the first result is differentiated.
    keeps_value: bool

    def has_markers(self) -> bool:
        body = super().differentiated().body
        return has_markers(prepare_block(body, [body.params[k] for k in self.wrt], 1, 1).block.nodes)

    def differentiated(self) -> Program:
        program = super().differentiated()
        body, inputs = program.body, [program.body.params[k] for k in self.wrt]
        marked = prepare_block(body, inputs, 1, 1)
        with region(isolated=True) as inside:
            results, gradients = pull_back(marked.block, inputs, _unit_seed(body))
            if not self.trace.has_effects:  # Or else the call could not be repeated.
                mark_nonfinite(marked, gradients)
        return replace(program, body=prune(inside.finish(body.params, [*results[not self.keeps_value :], *gradients])))


def _pull_back_unit(block: Block, arguments: Sequence[Atom]) -> Differentiated:
    results, gradients = pull_back_at(block, arguments, [True] * len(arguments), _unit_seed(block))
    return Differentiated(results[:1], gradients, results[1:])


def _unit_seed(block: Block) -> list[Atom | None]:
    return [constant(1, block.results[0].dtype), *[None] * (len(block.results) - 1)]


class _Source(str):
    """Source text that stands for itself in the repr of a tuple."""

    def __repr__(self) -> str:
        return str.__str__(self)
