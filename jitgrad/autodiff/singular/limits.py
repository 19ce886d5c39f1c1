"""Compute a derivative at a singular point as the limit of the derivative at the points around it.

The derivative is sampled on three rays from the point, at steps that shrink geometrically, and each ray is
extrapolated to step 0 by Richardson's method. If the rays disagree, the point is a genuine kink, and the chain rule's
result stands, as it does where the function's value jumps. Otherwise their limit replaces each element that differs
from it by more than its uncertainty.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitgrad.autodiff.singular.markers import CORRECTION_WEIGHT, count_true, is_finite
from jitgrad.ir.blocks import call
from jitgrad.ir.control import repeat, repeat_while
from jitgrad.ir.nodes import Block
from jitgrad.ir.poly import Poly, axes, flat_position
from jitgrad.ir.values import FALSE, FLOAT, TRUE, Atom, constant, is_complex, real_dtype
from jitgrad.ops import arithmetic as op, complex as complex_ops, transcendental
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import empty, end_to_end, index, numbered, starts, update
from jitgrad.ops.reductions import reduce_max, reduce_sum, spread

RAY_COUNT = Poly.of(3)
STEP_RATIO = 3.0
EXTRAPOLATION_ORDER = 3
NEGLIGIBLE_INPUT = 1e-12  # Relative to the largest element. Such an element is perturbed on that one's scale.
ERROR_FLOOR = 1e-2  # Errors are relative to an element's magnitude plus this fraction of the largest magnitude.


class Precision(NamedTuple):
    """Steps are relative to the inputs. From `kink_step` on, they are too small to cross other kinks nearby."""

    first_step: float
    step_count: int
    kink_step: int
    target_error: float
    max_error: float


FLOAT64_PRECISION = Precision(2.0**-6, 16, 7, 1e-8, 1e-4)
FLOAT32_PRECISION = Precision(2.0**-3, 8, 4, 1e-4, 1e-2)


class Sample(NamedTuple):
    """The results of a sampler: the function's values, its derivatives, and the marker count."""

    values: Sequence[Atom]
    derivatives: Sequence[Atom]
    marker_count: Atom


class _Search(NamedTuple):
    """The carries of the loop over the steps. The first four are from the step with the least error."""

    limit: Atom
    uncertainty: Atom
    scale: Atom
    error: Atom
    keeps_exact: Atom
    marker_count: Atom
    floor: Atom
    value_change: Atom
    last_error: Atom


def _split_parts(atoms: Sequence[Atom]) -> list[Atom]:
    parts = ((complex_ops.real(x), complex_ops.imag(x)) if is_complex(x) else (x,) for x in atoms)
    return [op.cast(part, FLOAT) for pair in parts for part in pair]


def _flatten(atoms: Sequence[Atom]) -> Atom:
    """Return the real and imaginary parts of all elements as one float64 vector."""
    return end_to_end(_split_parts(atoms))


def _unflatten(vector: Atom, likes: Sequence[Atom]) -> list[Atom]:
    shaped = [x for x in likes for _ in range(1 + is_complex(x))]
    parts = iter(
        op.cast(index(vector, [start + flat_position(axes(len(x.shape)), x.shape)], x.shape), real_dtype(x.dtype))
        for start, x in zip(starts(shaped), shaped, strict=False)
    )
    return [complex_ops.from_parts(next(parts), next(parts)) if is_complex(x) else next(parts) for x in likes]


def _get_scale(x: Atom) -> Atom:
    size = op.select(is_finite(x), op.absolute(x), 0)
    largest = reduce_max(size)
    typical = op.select(op.less(NEGLIGIBLE_INPUT, largest), largest, 1)
    return op.select(op.less(NEGLIGIBLE_INPUT * typical, size), size, typical)


def _compute_direction(scales: Atom, ray: Poly) -> Atom:
    """Return pseudo-random multiples of `scales`. Ray 1 is the opposite of ray 0."""
    seeds = op.cast(numbered(scales.shape), FLOAT) + 0.37 * op.cast(ray // 2, FLOAT)
    scrambled = 4375.85453 * transcendental.sin(12.9898 * seeds + 1)
    uniform = scrambled - op.floor(scrambled) - 0.5
    return scales * (uniform + op.copysign(0.5, uniform)) * op.cast(1 - 2 * (ray % 2), FLOAT)


def _measure_change(values: Sequence[Atom], references: Sequence[Atom]) -> Atom:
    """Return the largest change of the finite `references` that is more than rounding."""
    if not values:
        return constant(0, FLOAT)
    value, reference = _flatten(values), _flatten(references)
    rounding = 1e3 * max(float(np.finfo(x.dtype).eps) for x in values) * op.absolute(reference)
    change = op.absolute(value - reference)
    return _find_max(op.select(is_finite(reference) & ~op.less_equal(change, rounding), change, 0), FALSE)


def _sample_rays(sampler: Block, arguments: Sequence[Atom], center: Sample, step: Atom) -> Sequence[Atom]:
    """Return the flattened derivative on each ray, and the largest marker count and change in value among them."""
    point, scales = _flatten(arguments), end_to_end([_get_scale(part) for part in _split_parts(arguments)])

    def sample_ray(ray: Poly, samples: Atom, marker_count: Atom, value_change: Atom) -> Sequence[Atom]:
        *results, count = call(sampler, _unflatten(point + step * _compute_direction(scales, ray), arguments))
        values, derivatives = results[: len(center.values)], results[len(center.values) :]
        return (
            update(samples, _flatten(derivatives), (ray, *axes(1))),
            op.maximum(marker_count, count),
            op.maximum(value_change, _measure_change(values, center.values)),
        )

    samples, zero = empty((RAY_COUNT, *_flatten(center.derivatives).shape), FLOAT), constant(0, FLOAT)
    return repeat(RAY_COUNT, sample_ray, [samples, zero, zero], name="ray")


def _extrapolate(samples: Atom, previous: Sequence[Atom], step_index: Poly) -> tuple[list[Atom], Atom]:
    """Return the next row of the Richardson table, and the error estimate of its last entry."""
    row = [samples]
    for order, earlier in enumerate(previous[:-1], 1):
        correction = (row[-1] - earlier) / (STEP_RATIO**order - 1)
        row.append(row[-1] + op.select(op.less_equal(order, step_index), correction, 0))
    is_full_order = op.less_equal(EXTRAPOLATION_ORDER, step_index)
    return row, op.absolute(row[-1] - op.select(is_full_order, row[-2], previous[-1]))


def _find_max(values: Atom, is_ignored: Atom) -> Atom:
    """Return the largest of `values`, counting NaN as infinite unless `is_ignored` holds for that element."""
    return op.maximum(reduce_max(op.select(op.is_nan(values), op.select(is_ignored, 0.0, math.inf), values)), 0)


def _is_all(condition: Atom) -> Atom:
    return op.equal(reduce_sum(op.cast(~condition, FLOAT)), 0)


def _search_limit(sampler: Block, arguments: Sequence[Atom], center: Sample, precision: Precision) -> _Search:
    exact, marker_count, target = _flatten(center.derivatives), center.marker_count, precision.target_error
    is_undefined, unknown = ~is_finite(exact), constant(math.nan, FLOAT)

    def take_step(step_index: Poly, *carries: Atom) -> tuple[Atom, Sequence[Atom]]:
        state, previous = _Search(*carries[: len(_Search._fields)]), carries[len(_Search._fields) :]
        step = precision.first_step * transcendental.power(1 / STEP_RATIO, op.cast(step_index, FLOAT))
        samples, count, value_change = _sample_rays(sampler, arguments, center, step)
        row, errors = _extrapolate(samples, previous, step_index)
        sizes = op.select(is_finite(samples), op.absolute(samples), 0)
        floor = op.maximum(state.floor, ERROR_FLOOR * reduce_max(sizes))
        is_diverging = op.less(1.3 * op.absolute(previous[0]) + floor, sizes)
        ray_error = reduce_max(op.select(is_diverging, op.absolute(row[-1]), errors), [0])
        limit = reduce_sum(row[-1], [0]) / 3
        disagreement = reduce_max(op.absolute(row[-1] - spread(limit, [0], samples.shape)), [0])
        scale = op.absolute(limit) + floor
        is_ignored = is_undefined & ~is_finite(limit)
        error, resolution = (_find_max(x / scale, is_ignored) for x in (ray_error + disagreement, ray_error))

        # More markers than at the last step mean that the step has become too small to leave the special case.
        is_first = op.equal(step_index, 0)
        is_valid = is_first | op.less_equal(count, state.marker_count)
        is_persistent = is_first & op.less_equal(marker_count, count) & _is_all(~is_undefined)
        is_hopeless = (
            is_first
            & _is_all(~is_finite(samples) | spread(~is_undefined, [0], samples.shape))
            & ~_is_all(~is_undefined)
        )
        is_continuous = op.less_equal(value_change, 2 / STEP_RATIO * state.value_change)
        is_resolved = is_valid & op.less_equal(resolution, precision.max_error / 10)
        # A kink keeps the rays apart by the same amount at each step, while rounding errors grow.
        is_steady = op.less(precision.max_error, error) & op.less(op.absolute(error - state.last_error), error / 4)
        is_kink = is_resolved & (is_steady | ~is_continuous) & op.less(precision.max_error, state.error)
        is_between = is_resolved & _is_all(op.less_equal(op.absolute(exact - limit), 2 * disagreement + target * scale))
        is_better = is_valid & is_continuous & op.less(error, state.error)
        following = _Search(
            op.select(is_better, limit, state.limit),
            op.select(is_better, ray_error + disagreement, state.uncertainty),
            op.select(is_better, scale, state.scale),
            op.select(is_better, error, state.error),
            is_persistent
            | is_between
            | op.select(is_better & op.less_equal(error, precision.max_error), FALSE, is_kink | state.keeps_exact),
            op.select(is_valid, count, state.marker_count),
            floor,
            value_change,
            error,
        )
        is_done = ~is_valid | is_persistent | is_hopeless | is_between | op.less_equal(following.error, target)
        is_done = is_done | (~is_better & op.less_equal(state.error, precision.max_error / 100))
        is_done = is_done | (is_kink & op.less_equal(precision.kink_step, step_index))
        return ~is_done & op.less(step_index + 1, precision.step_count), [*following, *row]

    unknowns, tiny = stretched(unknown, exact.shape), constant(np.finfo(FLOAT).tiny, FLOAT)
    initial = _Search(
        unknowns, unknowns, unknowns, constant(math.inf, FLOAT), FALSE, marker_count, tiny, unknown, unknown
    )
    table = [stretched(unknown, (RAY_COUNT, *exact.shape))] * (EXTRAPOLATION_ORDER + 1)
    return _Search(*repeat_while(TRUE, take_step, [*initial, *table])[: len(initial)])


def emit_limit(sampler: Block, arguments: Sequence[Atom], center: Sample) -> tuple[Atom, Atom, list[Atom]]:
    """Return whether the result is verified, how many elements it corrects, and the corrected derivatives of `center`.

    `sampler` maps perturbed arguments to the parts of a `Sample`. The result is unverified if the chain rule
    contradicts the samples, but they do not determine the limit within `Precision.max_error`, or if the samples
    themselves depend on an inner limit. A corrected element has no derivative: an enclosing limit must supply it.
    """
    derivatives = center.derivatives
    is_single = any(real_dtype(x.dtype) != FLOAT for x in (*arguments, *derivatives))
    precision, exact = FLOAT32_PRECISION if is_single else FLOAT64_PRECISION, _flatten(derivatives)
    values, detached = (list(map(op.stop_gradient, atoms)) for atoms in (center.values, derivatives))
    constants = Sample(values, detached, center.marker_count)
    found = _search_limit(sampler, list(map(op.stop_gradient, arguments)), constants, precision)
    found = _Search(*map(op.stop_gradient, found))
    scale, deviation = found.scale, op.absolute(exact - found.limit)
    tolerance = 4 * found.uncertainty + precision.target_error * scale
    is_smooth = ~found.keeps_exact & op.less_equal(found.error, precision.max_error)
    is_known = op.less_equal(found.uncertainty, precision.max_error * scale)
    is_replaced = is_known & ~op.less_equal(deviation, tolerance) & (is_smooth | ~is_finite(exact))
    is_contradicted = is_finite(exact) & op.less(10 * found.uncertainty + precision.max_error * scale, deviation)
    limit = op.select(op.less_equal(op.absolute(found.limit), tolerance), 0, found.limit)
    is_verified = op.less(found.marker_count, CORRECTION_WEIGHT) & (
        found.keeps_exact | _is_all(~is_contradicted | is_replaced)
    )
    corrected = _unflatten(op.select(is_replaced, op.stop_gradient(limit), exact), derivatives)
    return is_verified, count_true(is_replaced, exact), corrected
