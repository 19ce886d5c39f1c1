"""Generator functions take turns with their consumers, as they do in Python."""

import itertools

import numpy as np
import pytest
from checks import Cases, check_both, check_value, sample

import jitgrad

programs = Cases()


def states(u):
    while True:
        u[1:] = np.sin(u[1:] + u[:-1])
        yield u


def positive(values):
    for value in values:
        if value > 0.9:
            return
        if value > 0:
            yield value


def both_ways(values):
    yield from positive(values)
    yield 0.5
    yield from -values[:3]


class Window:
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        for k in range(len(self.values) - 2):
            yield self.values[k : k + 3]


@programs
def endless_with_break(x):
    total = 0.0
    for k, u in enumerate(states(x.copy())):
        u *= 0.9  # The generator sees this.
        total += u.sum()
        if k > 20 or total < -9:
            break
    return total


@programs
def zipped_and_sliced(x):
    u, total = x.copy(), 0.0
    for weight, state in zip(x, states(u), strict=False):
        total += weight * state[-1]
    for state, weight in zip(states(u), x[:4], strict=False):
        total += weight * state[2]
    return total + sum(state[3] for state in itertools.islice(states(u), 2, 12, 3)) + u.sum()


@programs
def reduced(x):
    kept = np.array(list(both_ways(x)))
    found = any(map(lambda u: u[1] < 0.6, states(x.copy())))  # noqa: C417
    return sum(both_ways(x)) + max(both_ways(x)) * min(positive(x**2), key=abs) + (kept**3).sum() + found


@programs
def early_return_from_the_consumer(x):
    for window in Window(x):
        for value in positive(window):
            if value > 0.7:
                return value * window.sum()
    else:
        return x.sum()


@programs
def unpacked(x):
    def moments():
        yield x.mean()
        yield x.var()

    mean, variance = moments()
    return mean * variance


@programs.each
def test_value_and_gradient(f):
    for seed in (0, 1):
        check_both(f, sample(12, seed=seed) * 0.85, compiled=f is zipped_and_sliced)


def test_draws_interleave():
    def f(seed):
        rng = np.random.default_rng(seed)

        def noise():
            while True:
                yield rng.normal()

        return np.array([a * rng.random() for a in itertools.islice(noise(), 20)])

    check_value(f, 3, compiled=True)


def test_other_uses_are_refused():
    def twice(x):
        values = positive(x)
        return sum(values) + sum(values)

    def receives(x):
        def echo():
            yield (yield x)

        return list(echo())

    for f in (
        twice,
        receives,
        lambda x: next(positive(x)),
        lambda x: list(zip(positive(x), positive(x), strict=False)),
    ):
        with pytest.raises(jitgrad.TraceError):
            jitgrad.jit(f)(sample(12))
