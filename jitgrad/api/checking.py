"""Check derivatives against central differences.

Each argument's elements are dealt into a few groups, and each group is moved along a random direction of its own, so
that one wrong element is not lost in a sum over all of them. A group that fails is halved until one element is left.
"""

import copy
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitgrad.api.containers import by_path, map_with_paths
from jitgrad.api.differences import RESOLVED, Differences, Slope, ladder
from jitgrad.api.products import jvp, vjp
from jitgrad.api.public import jit
from jitgrad.api.staging import not_floats
from jitgrad.errors import TraceError
from jitgrad.tracing import trees
from jitgrad.tracing.calls import call
from jitgrad.tracing.foreign import is_foreign_array
from jitgrad.tracing.state import current
from jitgrad.tracing.structure import flatten
from jitgrad.tracing.values import NUMBERS

MODES = {"fwd": "forward", "rev": "reverse"}
GROUPS = 16
Values = dict[str, Any]


class _Options(NamedTuple):
    modes: Sequence[str]
    atol: float | None
    rtol: float | None
    eps: float | None


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raise AssertionError unless the derivatives of `f(*args)` up to `order` agree with central differences.

    Every real or complex number in `args` is varied, and the rest is held fixed. A mode for which `f` lacks a rule is
    skipped, unless all are. By default the steps and tolerances follow the dtypes and sizes of the values; `eps` is
    a fixed absolute step instead. The directions are random, but the same on each run.
    """
    if not isinstance(args, tuple | list):
        raise TypeError("check_grads takes the function's arguments as a tuple")
    if operator.index(order) < 1 or not modes or not set(modes) <= MODES.keys():
        raise ValueError("order must be at least 1, and modes a sequence of 'fwd' and 'rev'")
    with np.errstate(all="ignore"):
        _check(_Subject.of(f, args), order, _Options(modes, atol, rtol, eps))


def _apply(function: Any, *args: Any) -> Any:
    return call(function, *args) if current.active else function(*args)


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, (np.ndarray, *NUMBERS))


def _is_inexact(leaf: Any) -> bool:
    return _is_number(leaf) and np.asarray(leaf).dtype.kind in "fc"


def _on_host(tree: Any, name: str) -> Values:
    """The leaves by name. Differences are taken with NumPy, so another library's array would be passed over."""
    found = {name + path: leaf for path, leaf in by_path(tree).items()}
    for label, leaf in found.items():
        if is_foreign_array(leaf):
            raise TypeError(f"check_grads cannot take {not_floats(leaf, label)}")
    return found


def _fresh(values: Values) -> Values:
    """With copies of what a call may change: arrays, and random generators."""
    changes = (np.ndarray, np.random.Generator, np.random.RandomState)
    return {name: copy.deepcopy(x) if isinstance(x, changes) else x for name, x in values.items()}


@dataclass(frozen=True)
class _Subject:
    """`function(moving, fixed)` gives its inexact results by name, whether it is run or traced."""

    function: Callable[[Values, Values], Values]
    moving: Values
    fixed: Values
    modes: tuple[str, ...] = ()  # Those that led from the user's function to this one, last first.

    @staticmethod
    def of(f: Any, args: Sequence[Any]) -> _Subject:
        given = _on_host(args, "args")
        moving = {name: leaf for name, leaf in given.items() if _is_inexact(leaf)}
        fixed = {name: leaf for name, leaf in given.items() if name not in moving} | {"f": f}

        def results(moving: Values, fixed: Values) -> Any:
            known = moving | fixed
            rebuilt = map_with_paths(lambda name, _: known[name], args, "args")
            return _apply(fixed["f"], *(trees.map_leaves(lambda x: x, rebuilt) if current.active else rebuilt))

        found = _on_host(results(_fresh(moving), _fresh(fixed)), "result")
        first = {name: x for name, x in found.items() if _is_number(x)}
        if not any(map(np.size, moving.values())) or not any(map(_is_inexact, first.values())):
            raise TypeError("there is nothing to check: the arguments and the result must hold floats")

        def function(moving: Values, fixed: Values) -> Values:
            found = results(moving, fixed)
            numbers = flatten(found, False)[0] if current.active else filter(_is_number, by_path(found).values())
            return {name: x for name, x in zip(first, numbers, strict=True) if _is_inexact(first[name])}

        return _Subject(function, moving, fixed)

    def __call__(self, moving: Values, **fixed: Any) -> Values:
        return self.function(_fresh(moving), _fresh(self.fixed) | fixed)

    def derivative(self, mode: str, direction: Values) -> _Subject:
        """Its product with the Jacobian, for a direction among the arguments or, in reverse mode, the results."""
        key = f"direction{len(self.modes)}"

        def product(moving: Values, fixed: Values) -> Values:
            def inner(moving: Values) -> Values:
                return _apply(self.function, moving, fixed)

            if mode == "fwd":
                return call(jvp, inner, (moving,), (fixed[key],))[1]
            return call(call(vjp, inner, moving)[1], fixed[key])[0]

        return _Subject(jit(product), self.moving, self.fixed | {key: direction}, (mode, *self.modes))

    def along(self, direction: Values) -> Values:
        """The value of a derivative for another direction."""
        return self(self.moving, **{f"direction{len(self.modes) - 1}": direction})


def _random_like(x: Any, rng: np.random.Generator) -> np.ndarray:
    """No element is near 0, so that each one counts."""
    parts = rng.choice([-1.0, 1.0], (2, *np.shape(x))) * rng.uniform(0.5, 1, (2, *np.shape(x)))
    return np.asarray(parts[0] + 1j * parts[1] if np.iscomplexobj(x) else parts[0], np.asarray(x).dtype)


def _flat(values: Values) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, values.values())])


def _precision(*values: Any) -> float:
    return max(float(np.finfo(np.result_type(x, 0.0)).eps) for x in values)


def _widened(x: Any) -> Any:
    return x.astype(np.result_type(x, np.float64)) if isinstance(x, np.ndarray | np.generic) else x


def _typical(x: Any) -> float:
    sizes = np.abs(np.ravel(x))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 1.0


def _element(name: str, like: Any, position: int) -> str:
    return f"{name}{list(map(int, np.unravel_index(position, np.shape(like)))) or ''}"


def _check(subject: _Subject, order: int, options: _Options) -> None:
    probe = _Probe(subject, options)
    missing = []
    for mode in options.modes:
        try:
            derivative = subject.derivative(mode, probe.direction if mode == "fwd" else probe.weights)
            _Comparison(probe, derivative).check()
            if order > 1:
                _check(derivative, order - 1, options)
        except TraceError as error:
            if not re.search("has no (derivative|forward rule|reverse rule)", error.cause):
                raise
            missing.append(error)
    if len(missing) == len(options.modes):
        raise missing[-1]


class _Group(NamedTuple):
    """A range of the flattened elements of one argument."""

    name: str
    start: int
    stop: int


class _Probe:
    """The differences of one function, which both modes are compared with."""

    def __init__(self, subject: _Subject, options: _Options) -> None:
        self.subject, self.options = subject, options
        rng, self.results = np.random.default_rng(len(subject.modes)), subject(subject.moving)
        self.precision = _precision(*subject.moving.values(), *self.results.values())
        self.weights = {name: _random_like(y, rng) for name, y in self.results.items()}
        self.direction = {name: _random_like(x, rng) for name, x in subject.moving.items()}
        for name, x in subject.moving.items() if options.eps is None else ():
            self.direction[name] *= np.maximum(np.nan_to_num(np.abs(x), posinf=0), 0.1 * _typical(x))

        # Differences in single precision are too rough to show a small mistake.
        self.centre = {name: _widened(x) for name, x in subject.moving.items()}
        try:
            middle = subject(self.centre)
        except TypeError, ValueError:  # The function insists on its dtypes.
            self.centre, middle = subject.moving, self.results
        self.resolution = _precision(*self.centre.values(), *middle.values())
        self.noise = 4 * self.resolution * np.nan_to_num(np.abs(_flat(middle)), posinf=0)
        self.first_step = options.eps or self.resolution ** (1 / 3)
        self.known: dict[_Group, Differences] = {}

    def groups(self) -> Iterator[_Group]:
        for name, x in self.subject.moving.items():
            edges = np.unique(np.linspace(0, np.size(x), GROUPS + 1).astype(int)).tolist()
            yield from (_Group(name, start, stop) for start, stop in itertools.pairwise(edges))

    def direction_of(self, group: _Group) -> Values:
        direction = {name: np.zeros_like(whole) for name, whole in self.direction.items()}
        direction[group.name].flat[group.start : group.stop] = self.direction[group.name].flat[group.start : group.stop]
        return direction

    def differences(self, group: _Group) -> Differences:
        x, direction = self.centre[group.name], _widened(self.direction_of(group)[group.name])

        def along(step: float) -> np.ndarray:
            moved = np.asarray(x + step * direction, np.asarray(x).dtype)
            try:
                return _flat(
                    self.subject(self.centre | {group.name: moved if isinstance(x, np.ndarray) else type(x)(moved)})
                )
            except ArithmeticError, AssertionError, LookupError, ValueError:  # The step left the function's domain.
                return np.full(self.noise.shape, np.nan)

        return self.known.setdefault(group, Differences(along, self.noise))

    def steps(self, group: _Group) -> list[float]:
        if eps := self.options.eps:
            return [2 * eps, eps, eps / 2]
        return ladder(self.first_step, self.resolution, _typical(self.centre[group.name]))


class _Verdict(NamedTuple):
    """For the worst element of the result. It has failed if `excess`, its error over its tolerance, is above 1."""

    excess: float
    group: _Group
    position: int
    computed: Any
    expected: Any


class _Comparison:
    """One mode. Forward mode gives the change in every result, and reverse mode that in their weighted sum."""

    def __init__(self, probe: _Probe, derivative: _Subject) -> None:
        self.probe, self.derivative, self.is_forward = probe, derivative, derivative.modes[0] == "fwd"
        self.gradient = {} if self.is_forward else derivative(derivative.moving)
        self.first = {group: self.computed(group) for group in probe.groups()}
        is_single, options = probe.precision > 1e-10, probe.options
        self.rtol = (3e-4 if is_single else 1e-6) if options.rtol is None else options.rtol
        # A slope that is small through cancellation has the rounding error of the large ones.
        largest = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in self.first.values())
        self.atol = (1e-5 if is_single else 1e-12) * largest if options.atol is None else options.atol

    def computed(self, group: _Group) -> np.ndarray:
        if self.is_forward:
            return _flat(self.derivative.along(self.probe.direction_of(group)))
        pair = (
            _widened(np.ravel(x[group.name])[group.start : group.stop]) for x in (self.gradient, self.probe.direction)
        )
        return np.atleast_1d(np.vdot(*pair).real)

    def comparable(self, slope: Slope) -> Slope:
        if self.is_forward:
            return slope
        weights = _flat(self.probe.weights)
        return Slope(*np.atleast_1d(np.vdot(weights, slope.value).real, np.linalg.norm(weights * slope.error)))

    def verdict(self, group: _Group) -> _Verdict:
        computed = self.first[group] if group in self.first else self.computed(group)
        differences = self.probe.differences(group)

        def excess(expected: np.ndarray, error: Any) -> np.ndarray:
            gap = np.abs(computed - expected)
            ratio = np.where(gap == 0, 0, gap / (self.atol + self.rtol * np.abs(expected) + error))
            return np.where(np.isnan(ratio), np.inf, ratio)

        expected, rounding = self.comparable(differences.at(self.probe.first_step))
        is_resolved = (rounding <= RESOLVED * np.abs(expected)) | ((computed == 0) & (expected == 0))
        excesses = np.where(is_resolved, excess(expected, rounding), np.inf)
        if excesses.max(initial=0) > 1:
            steps = self.probe.steps(group)
            expected, error = self.comparable(differences.best(steps))
            excesses = np.minimum(excesses, excess(expected, error))
            # Beside a kink only the smallest steps are right, so close agreement with any one will do.
            for value, rounding in (self.comparable(differences.at(step)) for step in steps):
                excesses = np.where(
                    rounding <= RESOLVED * np.abs(expected), np.minimum(excesses, excess(value, 0)), excesses
                )
        if not excesses.size:
            return _Verdict(0, group, 0, 0, 0)
        worst = int(excesses.argmax())
        return _Verdict(excesses[worst], group, worst, computed[worst], expected[worst])

    def check(self) -> None:
        worst = max(map(self.verdict, self.first), key=lambda verdict: verdict.excess)
        if worst.excess <= 1:
            return
        while worst.group.stop - worst.group.start > 1:
            name, start, stop = worst.group
            halves = (_Group(name, start, middle := (start + stop) // 2), _Group(name, middle, stop))
            worst = max(map(self.verdict, halves), key=lambda verdict: verdict.excess)
        raise AssertionError(self.complaint(worst))

    def complaint(self, worst: _Verdict) -> str:
        probe, modes, (name, position, _) = self.probe, self.derivative.modes, worst.group
        argument, unit = _element(name, probe.centre[name], position), probe.direction[name].flat[position]
        results = [(key, y, k) for key, y in probe.results.items() for k in range(np.size(y))]
        if self.is_forward or len(results) == 1:
            result, weight = _element(*results[worst.position]), 1 if self.is_forward else _flat(probe.weights)[0]
            result = f"the gradient for {result}" if result.startswith("args") else result
        else:
            result, weight = "a weighted sum of the results", 1
        divisor = unit * weight if np.isrealobj(unit * weight) else abs(unit * weight)
        return (
            f"{' over '.join(MODES[mode] for mode in modes)} mode ({', '.join(modes)}), order {len(modes)}: "
            f"the worst element is {argument}. The slope of {result} in it is {worst.computed / divisor:.8g}, "
            f"but central differences give {worst.expected / divisor:.8g}."
        )
