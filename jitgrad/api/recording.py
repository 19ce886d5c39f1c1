"""The IR behind a gradient tape. Each operation is traced onto the end of one block, and interpreted at once.

Extents are constants, and plain arrays that an operation reads are copied.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jitgrad.api.singular_points import taking_limits
from jitgrad.api.watched import Watched
from jitgrad.errors import Location, TraceError, locate
from jitgrad.ir.builder import Region, append, cursor, located, region
from jitgrad.ir.control import is_marker
from jitgrad.ir.interpreter import Machine
from jitgrad.ir.nodes import Attrs, Block, Node, Primitive
from jitgrad.ir.poly import Poly, axes
from jitgrad.ir.values import Atom, Var, fresh_like, is_inexact
from jitgrad.ops.indexing import index
from jitgrad.tracing import flow, sequences, trees
from jitgrad.tracing.arrays import Rows
from jitgrad.tracing.calls import call
from jitgrad.tracing.capture import package_of
from jitgrad.tracing.extents import Extents
from jitgrad.tracing.integer_bounds import IntegerBounds
from jitgrad.tracing.journal import OUTSIDE, Journal
from jitgrad.tracing.objects import Outside
from jitgrad.tracing.state import current, tracing
from jitgrad.tracing.values import Array, Cell, Scalar

RULE_ORDER = 2  # Derivatives of custom rules to trace: enough for one tape within another.
_NOT_THE_USER = ("contextlib", "copy", "jitgrad", "numpy", "scipy")


class _Mark(Primitive):
    """mark(value, probe) is a value that the user holds. The gradient for `probe` is the gradient for that value.

    Nothing folds through a mark. A copy of it is the `recorded` variable again, so that when reverse mode copies
    the forward pass, that all turns out to have been computed already.
    """

    is_linear = takes_complex = touches_memory = True

    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        return attrs["recorded"]

    def evaluate(self, node: Node, machine: Any) -> Any:
        return machine(node.inputs[0])

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        for operand in node.inputs:
            adjoints.add(operand, cotangent)


MARK = _Mark("mark")


class _Replayer(Machine):
    """Logs what prints, callbacks and draws give, since a backward pass may rerun the loops that they are in."""

    def __init__(self) -> None:
        super().__init__()
        self.logs: dict[int, list[Any]] = {}  # By the address that is such a node's first operand.
        self.replayed: Counter[int] | None = None

    def evaluate(self, node: Node) -> Sequence[Any]:
        if is_marker(node):  # A transformed function has taken its own limit.
            return ()
        return self.effect(node) if node.op.is_ordered else super().evaluate(node)

    def effect(self, node: Node) -> Sequence[Any]:
        site = int(self(node.inputs[0]))
        if self.replayed is not None and (log := self.logs.get(site)):
            self.replayed[site] += 1
            return log[(self.replayed[site] - 1) % len(log)]  # An inner tape's gradient has its own copy of the loop.
        results = super().evaluate(node)
        if self.replayed is None:
            self.logs.setdefault(site, []).append(results)
        return results


class Version(NamedTuple):
    clock: int
    probe: Var


class Escape(NamedTuple):
    clock: int
    atom: Atom
    way: str
    location: Location | None


def user_location() -> Location | None:
    frame: Any = sys._getframe()
    # A dispatcher's globals have no name.
    while frame and str(frame.f_globals.get("__name__", "jitgrad")).partition(".")[0] in _NOT_THE_USER:
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


class Recording:
    def __init__(self) -> None:
        self.region, self.machine = Region(None), _Replayer()
        self.clock = 0  # Counts the steps.
        self.versions: dict[Cell | Var, list[Version]] = {}  # Of each array's memory, and each scalar.
        self.escapes: list[Escape] = []
        self.kept_alive: list[Any] = []  # Objects that the IR has the addresses of.

    def value_of(self, traced: Array | Scalar) -> Any:
        if isinstance(traced, Scalar):
            value = np.asarray(self.machine(traced.atom), traced.dtype)[()]
            return value.item() if traced.weak else value
        with np.errstate(all="ignore"):
            value = np.asarray(self.machine(traced.cell.read()))[self.machine.grid(traced.coordinates, traced.extents)]
        return np.broadcast_to(value, self.machine.shape(traced.extents))  # Read-only, as a write would be lost.

    def versions_of(self, watched: Watched) -> list[Version]:
        traced = watched._traced
        return self.versions[traced.cell if isinstance(traced, Array) else traced.atom]

    def note_escape(self, traced: Array | Scalar, way: str) -> None:
        atom = traced.cell.read() if isinstance(traced, Array) else traced.atom
        self.escapes.append(Escape(self.clock, atom, way, user_location()))

    def record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self.step() as step:
            (function, *given), named = step.arguments((function, *args), kwargs, ())
            with current.journal.trial() as edge:  # So that an error leaves the watched arrays as they were.
                try:
                    returned = trees.map_leaves(lambda leaf: leaf, call(function, *given, **named))
                except flow.Raised as raised:
                    flow.raise_at_run_time(raised)
                step.run()
            self.clock += 1  # What a callback has let escape may be in the results.
            for state in edge.touched():
                current.journal.assign(state, edge.state(state))
            step.finish_writes(set(map(id, edge.touched())))
            return step.export(returned)

    @contextmanager
    def step(self, keeps: bool = True, replays: bool = False) -> Iterator[Step]:
        """A trace whose nodes join the recording if it `keeps` them and raises nothing."""
        if current.active:
            cause = "a GradientTape and its values cannot be used this way within a compiled function."
            raise TraceError(cause, "Call jitgrad.grad or jitgrad.vjp there instead.")
        self.clock += 1
        step, location, machine = Step(self, keeps), user_location(), self.machine
        outer, machine.replayed = machine.replayed, Counter() if replays else None
        try:
            extents = Extents()
            with (
                tracing(outside=step, extents=extents, bounds=IntegerBounds(extents), journal=Journal()),
                located(location),
                taking_limits(),
            ):
                current.order, current.is_open_ended = RULE_ORDER, True
                with region(resume=step.region):
                    yield step
                    step.run()
        except Exception as error:
            raise locate(error, location) from error.__cause__
        finally:
            machine.replayed = outer
        if keeps:
            self.region.nodes += step.region.nodes
            self.region.known.update(step.region.known)
        else:
            for var in step.region.finish((), ()).defined:
                del machine.values[var]


class Step(Outside):
    """One operation's view of the world outside it. No dispatcher is made, so its guards are never run."""

    def __init__(self, recording: Recording, keeps: bool) -> None:
        super().__init__({}, call, writes=True)
        self.recording, self.keeps, self.region = recording, keeps, Region(recording.region)
        self.first_shared = self.nodes_run = self.inputs_bound = 0
        self.handles: dict[int, tuple[Any, Any]] = {}  # Traced values by identity, each with what the user holds.
        self.cells: dict[Cell, None] = {}  # Of the watched arrays that it reads.

    def _convert(self, value: Any, source: str, label: str) -> Any:
        if not isinstance(value, Watched):
            return super()._convert(value, source, label)
        if value._recording is not self.recording:
            raise TraceError(
                "values from two gradient tapes are mixed.",
                "To nest tapes, first let the inner one watch a value of the outer one.",
            )
        traced = value._traced
        self.handles[id(traced)] = traced, value
        if isinstance(traced, Array):
            self.cells[traced.cell] = None
            for cell in (traced.cell, *traced.cell.rivals):
                current.journal.adopt(cell.state, OUTSIDE)
                current.journal.entangled.update(cell.rivals)
        return traced

    def _varies(self, key: Any, value: int, limit: int) -> bool:
        return False

    def _number(self, value: Any, source: str, label: str) -> Any:
        return value

    def _array(self, value: np.ndarray, source: str, label: str) -> Array:
        array = super()._array(value, source, label)
        self.handles[id(array)] = array, value
        if value.dtype.kind in "iu" and array.cell.row_major:  # It may be a shape, or the places to split at.
            current.constants.setdefault(array.cell.read(), value.copy())
        return array

    def run(self) -> None:
        """Interpret the nodes that have been added since the last run."""
        machine = self.recording.machine
        for known in self.inputs[self.inputs_bound :]:
            if known.kind == "object":
                self.recording.kept_alive.append(known.example)
            machine.values[known.var] = np.array(id(known.example) if known.kind == "object" else known.example)[()]
        fresh = Block((), tuple(self.region.nodes[self.nodes_run :]), ())
        self.inputs_bound, self.nodes_run = len(self.inputs), len(self.region.nodes)
        current.active = False  # Callbacks are plain Python.
        try:
            with np.errstate(all="ignore"):
                machine.run(fresh, ())
        finally:
            current.active = True

    def constant_shape(self, shape: Sequence[Poly]) -> tuple[Poly, ...]:
        self.run()
        return tuple(map(Poly.of, self.recording.machine.shape(tuple(shape))))

    def mark(self, atom: Atom, owner: Cell | None = None) -> Var:
        atom = index(atom, axes(len(atom.shape)), self.constant_shape(atom.shape))
        probe, marked = fresh_like(atom), fresh_like(atom)
        append(Node(MARK, (atom, probe), (marked,), {"recorded": marked}, (), cursor.location))
        self.recording.versions.setdefault(owner or marked, []).append(Version(self.recording.clock, probe))
        if owner:
            owner.state["value"] = marked
        return marked

    def finish_writes(self, written: set[int]) -> None:
        """`written` has the identities of the states of cells."""
        for cell in self.cells:
            if id(cell.state) in written:
                self.mark(cell.state["value"], cell)
        for known in self.inputs:
            if known.cell and known.original and id(known.cell.state) in written:
                if any(o is not known and o.original and np.shares_memory(o.given, known.given) for o in self.inputs):
                    raise TraceError("an array is written to that shares memory with another.", "Pass a copy.")
                known.given[...] = self.recording.value_of(known.array)
                self.recording.note_escape(known.array, "a write into a plain array")

    def export(self, tree: Any) -> Any:
        """The user's form of a traced result."""
        if isinstance(tree, list | tuple):
            items = [item for part in tree for item in self.items_in(part)]
            return items if isinstance(tree, list) else tuple.__new__(type(tree), items)
        if isinstance(tree, dict):
            return type(tree)((key, self.export(item)) for key, item in tree.items())
        if (state := trees.state_of(tree)) is not None:
            return trees.make_object(type(tree), self.export(state))
        if isinstance(tree, Array | Scalar):
            if id(tree) not in self.handles:
                self.handles[id(tree)] = tree, self.handle(tree)
            return self.handles[id(tree)][1]
        if package_of(type(tree)) == "jitgrad" and not hasattr(tree, "is_closed"):
            raise TraceError(f"cannot return a {type(tree).__name__}.", "Return arrays, numbers or containers.")
        return tree

    def items_in(self, part: Any) -> list[Any]:
        if not isinstance(part, Rows):
            return [self.export(part)]
        array = part.array
        rows = Rows(
            Array(array.cell, self.constant_shape(array.extents), array.coordinates), part.weak, (), part.row_type
        )
        return [self.export(item) for item in sequences.items_of([rows])]

    def handle(self, traced: Array | Scalar) -> Any:
        if not (self.keeps and is_inexact(traced)):
            self.run()
            value = self.recording.value_of(traced)
            return np.array(value) if isinstance(traced, Array) else value
        if isinstance(traced, Scalar):
            return Watched(self.recording, Scalar(self.mark(traced.atom), traced.weak))
        if traced.cell not in self.recording.versions:
            self.mark(traced.cell.read(), traced.cell)
        extents = self.constant_shape(traced.extents)
        return Watched(self.recording, Array(traced.cell, extents, traced.coordinates, traced.writeable))
