"""Make each transformation right at singular points.

The first kernel of a function only counts the singular points that it meets. If there are any, the call is repeated
with a second trace, made within `taking_limits`, in which each derivative is compared with its limit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

from jitgrad.autodiff.singular.bracketing import differentiate_roots_implicitly
from jitgrad.autodiff.singular.limits import Sample, emit_limit
from jitgrad.autodiff.singular.markers import (
    CORRECTION_WEIGHT,
    count_markers,
    count_nonfinite,
    find_marker_location,
    has_markers,
    is_singular,
    mark_count,
)
from jitgrad.autodiff.singular.sampling import create_sampler, guard_products
from jitgrad.autodiff.singular.sites import Marked, mark_singular_points
from jitgrad.errors import Location, TraceError, derivative_of, locate
from jitgrad.ir.blocks import build, call, split
from jitgrad.ir.builder import cursor, located, region
from jitgrad.ir.control import Failure, branch, check
from jitgrad.ir.nodes import Block, walk
from jitgrad.ir.values import Atom, Var, is_inexact, variables_in
from jitgrad.tracing.state import current

_WORKAROUND = (
    "Write it without the kink or special case (np.logaddexp, np.sinc, a Taylor series), give it a rule with "
    "jitgrad.custom_jvp, differentiate a solver with jitgrad.fixed_point, or move the point slightly."
)
_UNVERIFIED = "the chain rule fails at this point, and the derivative's limit could not be computed accurately."
_INVALID_NEIGHBOR = "the chain rule may fail at this point, and the function raises an error at the points around it."
_NOT_REPEATABLE = (
    "the chain rule may fail at this point, and the derivative cannot be evaluated at the points around it, "
    "because the function draws random numbers, calls back into Python or has a result of data-dependent size."
)
FAILURE_CAUSES = (_UNVERIFIED, _INVALID_NEIGHBOR, _NOT_REPEATABLE)
_takes_limits = ContextVar("takes_limits", default=False)


class Differentiated(NamedTuple):
    """`values` are the differentiated function's, which must be continuous for a limit to replace `derivatives`."""

    values: Sequence[Atom]
    derivatives: Sequence[Atom]
    others: Sequence[Atom] = ()


Differentiate = Callable[[Block, Sequence[Atom]], Differentiated]  # Takes a block and its arguments.
CreateFailure = Callable[[str, Location | None], Failure]


@contextmanager
def taking_limits(is_enabled: bool = True) -> Iterator[None]:
    token = _takes_limits.set(is_enabled)
    try:
        yield
    finally:
        _takes_limits.reset(token)


def is_taking_limits() -> bool:
    return _takes_limits.get()


def register_failure(cause: str, location: Location | None, workaround: str = _WORKAROUND) -> Failure:
    """Return a failure of the current trace that raises a `TraceError` with `cause`."""
    failure = Failure(len(current.failures) + 1, "TraceError", (), lambda *_: TraceError(cause, workaround), location)
    current.failures.append(failure)
    return failure


def create_repetition_error(location: Location | None) -> BaseException:
    return locate(TraceError(_NOT_REPEATABLE, _WORKAROUND), location)


def _create_range_failure(location: Location | None) -> Failure:
    cause = "the operand of this logarithm has underflowed so far that its derivative overflows."
    return register_failure(cause, location, "Compute with logarithms throughout, as scipy.special.logsumexp does.")


def prepare_block(
    block: Block, inputs: Sequence[Var], result_count: int, order: int, marks_infinities: bool = False
) -> Marked:
    """Return `block`, ready for its first `result_count` results to be differentiated `order` times in `inputs`."""
    block = differentiate_roots_implicitly(block, inputs, result_count, order)
    create_range_failure = _create_range_failure if is_taking_limits() and current.active else None
    return mark_singular_points(block, inputs, result_count, order > 1, create_range_failure, marks_infinities)


def mark_nonfinite(marked: Marked, derivatives: Sequence[Atom]) -> None:
    if marked.nonfinite_location:
        with located(marked.nonfinite_location):
            mark_count(count_nonfinite(derivatives))


def get_current_order() -> int:
    """Return the order of a derivative that is taken now, counting the enclosing transformations."""
    return max(current.order + 1, 2 * current.is_open_ended)


def needs_limit(marked: Marked) -> bool:
    return is_taking_limits() and (marked.nonfinite_location is not None or has_markers(marked.block.nodes))


def differentiate_safely(
    block: Block, arguments: Sequence[Atom], differentiate: Differentiate, result_count: int, is_inner: bool = False
) -> Differentiated:
    """Emit `differentiate(block, arguments)`, which differentiates the first `result_count` results of `block`.

    If `is_inner`, the enclosing derivative takes the limit.
    """
    marked = prepare_block(block, block.params, result_count, get_current_order())
    if not is_inner and needs_limit(marked):
        return emit_with_limit(marked, arguments, differentiate)
    results = differentiate(marked.block, arguments)
    if not is_inner:
        mark_nonfinite(marked, results.derivatives)
    return results


def emit_with_limit(
    marked: Marked,
    arguments: Sequence[Atom],
    differentiate: Differentiate,
    create_failure: CreateFailure = register_failure,
) -> Differentiated:
    """Emit `differentiate(marked.block, arguments)`, with its derivatives replaced by their limit where they differ."""
    location = find_marker_location(marked.block.nodes) or marked.nonfinite_location
    counts: list[int] = []

    def emit_derivative(*params: Atom) -> Sequence[Atom]:
        values, derivatives, others = differentiate(marked.block, params)
        sampled_values = list(filter(is_inexact, values))
        counts.extend(map(len, (values, others, sampled_values, derivatives)))
        return [*values, *others, *sampled_values, *derivatives]

    derivative = build(arguments, emit_derivative)
    derivative = _hoist_effects(count_markers(derivative, derivative.params))
    outputs = iter(call(guard_products(derivative), arguments))
    values, others, sampled_values, derivatives = [[next(outputs) for _ in range(count)] for count in counts]
    center = Sample(sampled_values, derivatives, next(outputs))
    if derivatives and arguments:
        with located(derivative_of(location, "backward")):
            derivatives = _correct_derivatives(
                derivative, arguments, center, lambda cause: create_failure(cause, location)
            )
    with located(location):
        mark_count(center.marker_count)  # For an enclosing transformation.
    return Differentiated(values, derivatives, others)


def _correct_derivatives(
    derivative: Block, arguments: Sequence[Atom], center: Sample, create_failure: Callable[[str], Failure]
) -> list[Atom]:
    def replace_failure(failure: Failure) -> Failure:
        return replace(create_failure(_INVALID_NEIGHBOR), dtypes=failure.dtypes)

    sampler = create_sampler(derivative, len(center.values) + len(center.derivatives) + 1, replace_failure)
    extents = variables_in(extent for result in sampler.results for extent in result.shape)
    if any(node.op.is_ordered for node in walk(sampler.nodes)) or not extents.isdisjoint(sampler.defined):
        check(~is_singular(center.marker_count), create_failure(_NOT_REPEATABLE))
        return list(center.derivatives)

    def take_limit() -> Sequence[Atom]:
        is_verified, correction_count, corrected = emit_limit(sampler, arguments, center)
        check(is_verified, create_failure(_UNVERIFIED))
        mark_count(CORRECTION_WEIGHT * correction_count)
        return corrected

    is_suspect = is_singular(center.marker_count + count_nonfinite(center.derivatives))
    return list(branch(is_suspect, take_limit, lambda: center.derivatives))


def reject_markers(block: Block) -> Block:
    """Return `block` with a check that raises at a singular point, for a derivative whose limit cannot be taken."""
    counted = count_markers(block)
    with region(isolated=True) as inside:
        inside.nodes += counted.nodes
        check(~is_singular(counted.results[-1]), register_failure(_NOT_REPEATABLE, find_marker_location(block.nodes)))
        return inside.finish(counted.params, counted.results[:-1])


def _hoist_effects(block: Block) -> Block:
    """If no draw or callback of `block` depends on its parameters, emit those now, so that all samples share them."""
    independent, dependent = split(block.nodes, block.params)
    if any(node.is_ordered for node in dependent) or not any(node.is_ordered for node in independent):
        return block
    cursor.region.nodes += independent
    return replace(block, nodes=tuple(dependent))
