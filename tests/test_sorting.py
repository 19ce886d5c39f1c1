"""Sorting and partitioning, which run NumPy's own routines, at sizes that reach every path."""

import numpy as np
import pytest
from checks import assert_same, check_both, check_gradient, check_value, sample

import jitgrad

DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()


def awkward_vectors(n):
    rng = np.random.default_rng(n)
    noise = rng.standard_normal(n)
    yield from (noise, np.sort(noise), -np.sort(noise), np.ones(n), np.round(noise), np.arange(n) % 128 * 1.0)
    for share in (0.01, 0.6, 1):
        yield np.where(rng.random(n) < share, np.nan, noise)
    yield rng.choice([-np.inf, np.inf, 0.0, -0.0, np.nan, -np.nan, 1.0], n)


def orderings(x):
    return np.sort(x), np.sort(x, stable=True), x[np.argsort(x)], np.argsort(x, kind="stable")


def test_each_dtype_reaches_its_own_routines():
    values = np.random.default_rng(0).integers(-100, 100, 300)
    check_value(lambda arrays: [orderings(x) for x in arrays], [values.astype(d) for d in DTYPES], compiled=True)


def test_order_is_numpys_with_nan_infinities_and_ties():
    def f(x):
        return orderings(x), np.argsort(x), np.unique(x), np.unique(x, return_index=True, return_counts=True)

    compiled = jitgrad.jit(f)
    for n in (20, 300, 5000):
        for x in awkward_vectors(n):
            assert_same(compiled(x), f(x))


def test_partitions_put_the_ranks_in_place():
    compiled = jitgrad.jit(lambda x, k: (np.partition(x, k), np.argpartition(x, k)))
    for n in (20, 1025, 30_000):
        for x in awkward_vectors(n):
            ordered = np.sort(x)
            for ranks in ([0, 0], [3, 1], [n // 2, n // 2 + 1], [n // 3, -n // 3], [-5, -5], [-1, -1]):
                values, order = compiled(x, np.array(ranks))
                np.testing.assert_array_equal(values, x[order])
                np.testing.assert_array_equal(np.sort(order), np.arange(n))
                for k in ranks:
                    np.testing.assert_array_equal(values[k], ordered[k])
                    np.testing.assert_array_equal(np.sort(values[:k]), ordered[:k])


def test_gradient_of_a_partition_follows_its_values():
    x, weights = sample(3, 5000), sample(3, 5000, seed=1)
    value, gradient = jitgrad.value_and_grad(lambda x, w: np.sum(w * np.partition(x, 1700)))(x, weights)
    assert_same(np.sum(gradient * x), value)
    assert_same(np.sort(gradient), np.sort(weights))


def test_many_rows_are_shared_between_threads():
    def f(x):
        return np.sort(x), np.argsort(x, 0), np.partition(x, 3)[:, 3], np.argpartition(x, -2)[:, -2]

    x = sample(60, 2000)
    assert "in_chunks" in str(jitgrad.jit(f).lower(x).source)
    check_value(f, x, compiled=True)


def test_arguments_and_values_in_use_are_not_sorted_in_place():
    def f(x):
        y = 2 * x
        return np.sort(x) + np.sort(y) * y + np.partition(y, 2)[2] * y[np.argpartition(y, 2)[2]]

    check_value(f, sample(30), compiled=True)


def test_sorting_in_a_loop():
    def f(x):
        for step in range(len(x)):
            x = np.sort(np.sin(3 * x + step))
        return np.sum(x * np.arange(len(x)))

    check_gradient(f, sample(5), compiled=True)


@pytest.mark.parametrize("shape", [(0,), (1,), (0, 3), (3, 0), (1, 20), (20, 1), (2, 3, 4)])
def test_shapes(shape):
    def f(x):
        return [(np.sort(x, axis), np.argsort(x, axis), np.lexsort((x, x > 0), axis or 0)) for axis in (0, -1, None)]

    check_value(f, sample(*shape))


def test_lexsort_takes_the_last_key_first():
    keys = np.random.default_rng(0).integers(0, 4, (3, 200))
    check_value(lambda k: (np.lexsort(k), np.lexsort((k[0] * 0.5, k[1] > 1))), keys, compiled=True)


def test_gradients_of_order_statistics():
    def f(x):
        return np.sum(np.sort(x, 0)[1] ** 2) + np.median(x) * np.quantile(x, 0.3) + np.unique(x)[2] ** 3

    check_both(f, sample(4, 5))


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x: np.sort(x, kind="bubble"), ValueError),
        (lambda x: np.sort(x, kind="stable", stable=True), ValueError),
        (lambda x: np.partition(x, len(x)), ValueError),
        (lambda x: np.argpartition(x, [0, -len(x) - 1]), ValueError),
        (lambda x: np.partition(x, 1.0), TypeError),
        (lambda x: np.lexsort((x, x[1:])), ValueError),
        (lambda x: np.lexsort(()), TypeError),
    ],
)
def test_errors_are_numpys(f, error):
    for version in (f, jitgrad.jit(f)):
        with pytest.raises(error):
            version(sample(20))


def test_order_statistics_of_long_vectors():
    def f(x, q):
        return np.median(x), np.quantile(x, q), np.percentile(x, [98, 100], method="higher"), np.quantile(x, x[:0])

    compiled = jitgrad.jit(f)
    for n in (1025, 20_000):
        for x, q in zip(awkward_vectors(n), np.linspace(0, 1, 9), strict=False):
            assert_same(compiled(x, q), f(x, q))
