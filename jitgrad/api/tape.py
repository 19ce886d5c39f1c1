"""Gradients of code that runs eagerly, with real values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.api.containers import by_path, map_leaves, map_with_paths
from jitgrad.api.recording import Recording, Step, user_location
from jitgrad.api.staging import not_floats
from jitgrad.api.watched import Watched, plain
from jitgrad.autodiff.activity import active_variables
from jitgrad.autodiff.reverse import pull_back
from jitgrad.errors import TraceError, locate
from jitgrad.ir.builder import cursor, region
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block
from jitgrad.ir.values import Atom, Var, constant
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import index
from jitgrad.tracing.arrays import as_operand, atom_of, dtype_of, extents_of
from jitgrad.tracing.values import NUMBERS, Array, Cell, Scalar, is_weak

_WAY_ROUND = (
    "Use NumPy's functions: np.stack for a list, np.zeros_like(watched) for an array to fill, `a @ b` for a.dot(b). "
    "Or move that code into a jitgrad.jit function. If the value is meant as a constant, apply jitgrad.stop_gradient."
)


class GradientTape:
    """Records what is done with watched values, while any Python runs.

        with jitgrad.GradientTape() as tape:
            x = tape.watch(x)
            loss = np.sum(np.sin(x) ** 2)
        slope = tape.gradient(loss, x)

    The `with` is optional. The operations are interpreted, not compiled, so this is for debugging and for code that
    `grad` cannot trace. A tape keeps every value for as long as it or one of its values is alive.
    """

    def __init__(self) -> None:
        self._recording = Recording()
        self._inputs: set[Cell] = set()
        self._is_inner = self._has_given_gradient = False

    def __enter__(self) -> GradientTape:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def watch(self, x: Any) -> Any:
        """A copy of `x`, which may be nested, to compute with in its place.

        If a new tape watches a value of another, then that one records this one's gradients too.
        """
        for path, leaf in by_path(x).items():
            if isinstance(leaf, Watched):
                if not self._recording.clock and leaf._recording is not self._recording:
                    self._recording, self._is_inner = leaf._recording, True
            elif leaf is not None and not (isinstance(leaf, (np.ndarray, *NUMBERS)) and dtype_of(leaf).kind in "fc"):
                raise TypeError(f"cannot watch {not_floats(leaf, f'x{path}')}")
        return map_leaves(lambda leaf: leaf if leaf is None else self._watch_leaf(leaf), x)

    def _watch_leaf(self, leaf: Any) -> Watched:
        with self._recording.step() as step:
            given = step.read(leaf, "x", "x")
            if not isinstance(given, Array):
                return step.handle(Scalar(atom_of(given), is_weak(given)))
            own = Array.new(given.atom)
            self._inputs.add(own.cell)
            return step.handle(own)

    def gradient(self, targets: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of `targets`, with the structure of `sources`, as plain arrays and numbers.

        `output_gradients` has the structure of `targets` and weights them; None stands for ones. A source is what
        `watch` returned, as it was then, or any value computed from one, as it was when the last target was
        computed. A view stands for the memory that it shows.
        """
        weights = _weights_for(targets, output_gradients)
        ends = {path: target for path, target in by_path(targets).items() if target is not None}
        clock = max(map(self._time_of, ends.values()), default=0)
        probes = {path: self._probe(x, clock) for path, x in by_path(sources).items() if x is not None}
        self._refuse_escapes(list(probes.values()), clock)
        ends = {path: target for path, target in ends.items() if isinstance(target, Watched)}

        with self._recording.step(keeps=self._is_inner, replays=True) as step:
            results = [step.read(target, f"targets{path}", "target").atom for path, target in ends.items()]
            seeds = [_seed(step, weights[path], path, result) for path, result in zip(ends, results, strict=True)]
            block = Block((), (*self._recording.region.nodes, *step.region.nodes), tuple(results))
            with region() as inside:
                gradients = pull_back(block, list(probes.values()), seeds)[1]
            cursor.region.nodes += prune(inside.finish((), gradients)).nodes
            found = dict(zip(probes, gradients, strict=True))
            self._has_given_gradient |= bool(ends)
            return map_with_paths(lambda path, x: x if x is None else step.handle(_like(x, found[path])), sources)

    def _time_of(self, target: Any) -> int:
        """The step that computed it, or for a plain value the latest that it could be."""
        if isinstance(target, Watched):
            return max(self._own(target)._born, self._recording.versions_of(target)[-1].clock)
        if not isinstance(target, (np.ndarray, *NUMBERS)):
            raise TypeError(f"a target must be an array or a number, not a {type(target).__name__}")
        if self._has_given_gradient:
            cause = "a target is a plain value, which may come from an earlier gradient; those are not recorded."
            remedy = "For a second derivative, take the first on an inner tape that watches a value of this one."
            raise locate(TraceError(cause, remedy), user_location())
        return self._recording.clock + 1

    def _own(self, value: Watched) -> Watched:
        if value._recording is not self._recording:
            cause = "a target or source belongs to another gradient tape."
            raise locate(TraceError(cause, "Ask the tape that watched it."), user_location())
        return value

    def _probe(self, source: Any, clock: int) -> Var:
        if not isinstance(source, Watched):
            kind = type(source).__name__
            raise TypeError(f"a source is a plain {kind}; write `x = tape.watch(x)`, and compute with what it returns")
        versions, traced = self._recording.versions_of(self._own(source)), source._traced
        if isinstance(traced, Array) and not traced.writeable:
            cause = "a source is a read-only view, whose elements may share memory."
            raise locate(TraceError(cause, "Compute with a .copy() of it."), user_location())
        if isinstance(traced, Array) and traced.cell in self._inputs:
            return versions[0].probe
        return next((version for version in reversed(versions) if version.clock <= clock), versions[0]).probe

    def _refuse_escapes(self, probes: Sequence[Var], clock: int) -> None:
        early = [escape for escape in self._recording.escapes if escape.clock < clock]
        active = active_variables(self._recording.region.nodes, probes, [e.atom for e in early]) if early else ()
        for escape in early:
            if escape.atom in active:
                cause = (
                    "a value that depends on a source left the tape before a target was computed, "
                    f"through {escape.way}. The gradient may be missing a part."
                )
                raise locate(TraceError(cause, _WAY_ROUND), escape.location)


def _weights_for(targets: Any, given: Any) -> dict[str, Any]:
    paths = by_path(targets)
    if given is None:
        return dict.fromkeys(paths)
    weights = {"": given} if "" in paths else by_path(given)
    if weights.keys() != paths.keys():
        raise ValueError("output_gradients must have the structure of targets")
    return weights


def _seed(step: Step, weight: Any, path: str, target: Atom) -> Atom:
    if weight is None:
        return stretched(constant(1, target.dtype), target.shape)
    shown = np.shape(map_leaves(plain, weight))
    weight = as_operand(step.read(weight, f"output_gradients{path}", "weight"))
    if extents_of(weight) != target.shape:
        wanted = step.recording.machine.shape(target.shape)
        raise ValueError(f"output_gradients{path} has shape {shown}, but its target has shape {wanted}")
    if not np.can_cast(dtype_of(weight), target.dtype, "same_kind"):
        raise TypeError(f"output_gradients{path} has dtype {dtype_of(weight)}, but its target has {target.dtype}")
    return atom_of(weight, target.dtype)


def _like(source: Watched, gradient: Atom) -> Array | Scalar:
    traced = source._traced
    if isinstance(traced, Array):
        return Array.new(index(gradient, traced.coordinates, traced.extents))
    return Scalar(gradient, weak=False)
