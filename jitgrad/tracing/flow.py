"""Trace a branch or a loop whose course depends on data, given its parts as Python callables."""

import copy
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.builder import Region, append, cursor, located, region
from jitgrad.ir.control import Loop, arm, branch_node, decided
from jitgrad.ir.poly import INT, ZERO, Poly, size_of
from jitgrad.ir.values import BOOL, FALSE, TRUE, Atom, Var, use, value_of
from jitgrad.ops.arithmetic import less, not_equal
from jitgrad.ops.indexing import index
from jitgrad.tracing import arrays, sequences
from jitgrad.tracing.growth import Growth, join_list
from jitgrad.tracing.integer_bounds import LoopCounters
from jitgrad.tracing.joins import Join, Recipe, Variables
from jitgrad.tracing.journal import Edge
from jitgrad.tracing.state import NeedsUnrolling, current, require
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Scalar, Traced, scalar

MAX_PASSES = 10
MAX_UNROLLED_NODES = 10_000
# What plain Python would raise at that point, as opposed to a refusal to compile.
RUN_TIME_ERRORS = (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)


@dataclass(frozen=True)
class Live:
    """The variables of one scope that may still be read. The others need not be merged."""

    variables: Variables | None = None
    names: Container[str] | None = None

    def of(self, container: Any) -> Container[str] | None:
        return next((live.names for live in (self, *current.suspended) if container is live.variables), None)


@contextmanager
def suspended(live: Live) -> Iterator[None]:
    """While a generator runs, its consumer waits at the top of a loop."""
    current.suspended.insert(0, live)
    try:
        yield
    finally:
        del current.suspended[0]


class Raised(Exception):
    """The user's own `raise`. `make` builds the exception from the run-time values of `atoms`."""

    def __init__(self, kind: type[BaseException], make: Callable[..., BaseException], atoms: Sequence[Atom]) -> None:
        self.kind, self.make, self.atoms, self.location = kind, make, atoms, cursor.location


def raise_at_run_time(error: Exception, unless: Atom = FALSE) -> None:
    with located(getattr(error, "location", None) or cursor.location):
        if isinstance(error, Raised):
            require(unless, error.kind, error.make, *error.atoms, is_raised=True)
        else:
            require(unless, type(error), lambda: copy.copy(error), is_raised=True)


def truth(value: Any) -> Any:
    """A bool, or a traced one."""
    if isinstance(value, Traced):
        ambiguous = "the truth value of an array with {} elements is ambiguous; use a.any() or a.all()"
        size = size_of(value.extents)
        arrays.require_equal(size, Poly.of(1), ValueError, ambiguous, size)
        if value.dtype == INT and not value.extents:
            return FUNCTIONS[bool](value != 0)
        item = index(value.atom, [ZERO] * len(value.extents), ())
        return scalar(decided(item if item.dtype == BOOL else not_equal(item, 0)), weak=True)
    if method := current.outside.special_method(value, "__bool__"):
        return truth(method())
    sized = isinstance(value, list | tuple | sequences.Range) or current.outside.special_method(value, "__len__")
    return truth(sequences.length(value)) if sized else bool(value)


def _defined_in(*regions: Region) -> set[Var]:
    return {output for inside in regions for node in inside.nodes for output in node.outputs}


def _touched(*edges: Edge) -> list[Any]:
    return list({id(container): container for edge in edges for container in edge.touched()}.values())


def branch(condition: Any, on_true: Callable[[], Any], on_false: Callable[[], Any], live: Live = Live()) -> Any:  # noqa: B008
    """Run one callable or the other, as `condition` says, and give its value."""
    condition = truth(condition)
    if not isinstance(condition, Scalar):
        return on_true() if condition else on_false()
    journal, test = current.journal, condition.atom
    edges, regions, values, errors = [], [], [], {}
    for side, run in enumerate((on_true, on_false)):
        with arm(test, not side) as inside, journal.trial() as edge:
            try:
                values.append(run())
            except (Raised, *RUN_TIME_ERRORS) as error:
                raise_at_run_time(error)
                errors[side] = error
        edges.append(edge)
        regions.append(inside)

    if errors:
        # Nothing follows an arm that raises, so the other one can go on in the enclosing block.
        failing = min(errors)
        append(
            branch_node(
                test, [(r if side == failing else Region(None)).finish((), ()) for side, r in enumerate(regions)]
            )
        )
        survivor = 1 - failing
        cursor.region.nodes += regions[survivor].nodes
        cursor.region.known.update(regions[survivor].known)
        if survivor in errors:
            raise errors[survivor]
        for container in edges[survivor].touched():
            journal.assign(container, edges[survivor].state(container))
        return values[0]

    join = Join(edges, regions, None, _defined_in(*regions))
    containers = _touched(*edges)
    recipes = [join_list(join, c) if isinstance(c, list) else join.entries(c, live.of(c)) for c in containers]
    value = join.merge("$value", *values)
    arms = [inside.finish((), (pair[side] for pair in join.pairs)) for side, inside in enumerate(regions)]
    join.supply(append(branch_node(test, arms)))
    _apply(containers, recipes)
    return value()


def _apply(containers: Sequence[Any], recipes: Sequence[Recipe]) -> None:
    for container, state in zip(containers, [recipe() for recipe in recipes], strict=True):
        current.journal.assign(container, state)


def roll(span: Poly | None, starts: Any, body: Callable[[Poly], Any], live: Live) -> None:
    """Emit a loop of at most `span` iterations, or if that is None, one that `starts` or not.

    `body(index)` says whether to go on. It is traced again until what it changes has settled.
    """
    journal, extents = current.journal, current.extents
    count = None if span is None else extents.larger(span)
    starts = arrays.atom_of(starts) if count is None else less(0, count)
    containers: list[Any] = []
    counters = LoopCounters(current.bounds, len(enclosing := current.loop_indices))
    head = join = Join((), (), counters, ())
    growths: dict[int, Growth] = {}
    recipes: list[Recipe] = []
    for attempt in range(MAX_PASSES):
        position = counters.position = Var(INT, name="i")
        current.loop_indices = (*enclosing, position)
        extents.ranges[position] = (ZERO, None if span is None else span - 1)
        carries = [Var(init.dtype, init.shape, name) for (init, _), name in zip(head.pairs, head.names, strict=True)]
        outer = cursor.region
        try:
            with region() as inside, journal.trial() as edge:
                head.supply(list(map(use, carries)))
                _apply(containers, recipes)
                again = arrays.atom_of(truth(body(use(position))))
                if count is not None and again != TRUE:
                    again = again & less(use(position) + 1, count)
        except (Raised, *RUN_TIME_ERRORS) as error:
            raise (
                NeedsUnrolling(f"this loop cannot be compiled: {error}") if attempt else FirstIterationFails()
            ) from error
        finally:
            current.loop_indices = enclosing
            for cell in journal.entangled:  # This pass's arrays are gone, as far as older ones can tell.
                if journal.is_older(cell.state, edge):
                    cell.rivals = {rival for rival in cell.rivals if journal.is_older(rival.state, edge)}

        join = Join((Edge(edge.start), edge), (outer, inside), counters, {position, *carries, *_defined_in(inside)})
        containers = [c for c in edge.touched() if not journal.is_unchanged(c, edge.state(c))]
        growths = {
            id(c): Growth(join, c, count) for c in containers if isinstance(c, list) and len(edge.state(c)) != len(c)
        }
        recipes = [
            growths[id(c)].while_running
            if id(c) in growths
            else join_list(join, c)
            if isinstance(c, list)
            else join.entries(c, live.of(c))
            for c in containers
        ]
        if join.conflicts:
            raise join.conflicts[0].error()
        if join.signature == head.signature:
            break
        head = join
    else:
        raise NeedsUnrolling("the types of this loop's variables do not settle.", "Give each one type and shape.")

    is_for = count is not None and value_of(again) is not None and again == TRUE
    collected = [growth.collect(head) for growth in growths.values()]
    inits, nexts = ([pair[side] for pair in join.pairs] for side in (0, 1))
    loop = Loop(
        count if is_for else starts,
        inits,
        position,
        carries,
        inside.nodes,
        nexts,
        collected,
        [join.is_local(rows.shape) for rows in collected],
        None if is_for else again,
    ).emit()
    extents.ranges.update(dict.fromkeys([*loop.totals, loop.trips], (ZERO, None)))
    if join.sources:
        join.skips_first_edge = starts == TRUE or (span is not None and extents.nonnegative(span - 1))
    join.integers.is_after_loop = True
    join.supply(list(map(use, loop.finals)))
    _apply(containers, recipes)
    for growth, stack in zip(growths.values(), loop.stacks, strict=True):
        growth.finish(stack)


class FirstIterationFails(NeedsUnrolling):
    """The body raises whatever the data. Peeling the iteration raises the real error in its place."""

    def __init__(self) -> None:
        super().__init__("the first iteration of this loop always raises an error.")


def loop(span: Poly | None, goes_on: Any, body: Callable[[Poly], Any], live: Live) -> None:
    """Roll a loop if it can be; failing that, roll it after its first iteration; failing that, unroll it."""
    extents, refusal, size = current.extents, None, 0
    for done in range(sequences.MAX_UNROLL + 1):
        left = None if span is None else extents.canonical(span - done)
        if goes_on is False or (left is not None and left.constant is not None and left.constant <= 0):
            return
        if done < 2 and left != 1 and (left is None or goes_on is True):
            try:
                return roll(left, goes_on, lambda k, done=done: body(k + done), live)  # type: ignore[misc]
            except NeedsUnrolling as error:
                refusal = error
        due = goes_on
        if left is not None:
            if done and (extents.example(left) or 0) > sequences.MAX_UNROLL:
                break
            ended = extents.is_negative(left - 1) if not done else None
            if done and (remaining := extents.specialise(left)) is not None:
                ended = remaining <= 0
            if ended:
                return
            due = goes_on if ended is False else None
        if isinstance(refusal, FirstIterationFails) and due is not True:
            starts = goes_on if left is None else scalar(less(0, left), weak=True)
            return branch(starts, lambda done=done: body(Poly.of(done)), lambda: None, live)  # type: ignore[misc]
        if due is None or (span is None and due is not True) or size > MAX_UNROLLED_NODES:
            break
        emitted = len(cursor.region.nodes)
        goes_on = truth(branch(due, lambda done=done: body(Poly.of(done)), lambda: False, live))  # type: ignore[misc]
        size += sum(node.size for node in cursor.region.nodes[emitted:])
    raise refusal or TraceError("this loop cannot be compiled.")
