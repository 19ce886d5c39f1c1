"""Python integers never wrap, and NumPy's wrap as in NumPy. The reference is the uncompiled function."""

import math
import random
import sys

import numpy as np
import pytest
from checks import Cases, check_value, defined, interpreted, sample
from random_programs import create_integer_arguments, create_integer_source
from test_random_programs import SEEDS

import jitgrad


def compute_factorial(n):
    product = 1
    for k in range(2, n + 1):
        product *= k
    return product


float_uses = Cases()


@float_uses
def sum_exponential_series(x, n):
    total, factorial, k = 1.0, 1, 1
    while k < n:
        factorial *= k
        total += x**k / factorial
        k += 1
    return total


@float_uses
def scale_by_powers(x, n):
    return x / 10**n + x * (1 << n) + sum((-1) ** k * x / 3**k for k in range(n))


@float_uses
def multiply_lengths(x, n):
    n *= 100_000
    return x * (n * (n**2 - 1) // 6) / math.sqrt(n**5)


@float_uses
def compute_fibonacci_ratio(x, n):
    previous, latest = 0, 1
    for _ in range(5 * n):
        previous, latest = latest, previous + latest
    return x * latest / previous


@float_uses
def sum_binomial_terms(x, n):
    coefficient, total = 1, 0.0
    for k in range(2 * n + 1):
        total += coefficient * x**k
        coefficient = coefficient * (2 * n - k) // (k + 1)
    return total


@float_uses
def divide_factorials(x, n):
    m = n // 2 + 4
    return x * (compute_factorial(m) // (compute_factorial(2) * compute_factorial(m - 2)))


@float_uses
def cancel_large_terms(x, n):
    return x * ((n**15 + 7) - n**15) + x * abs(-(n**20)) / 10**30


@float_uses.each
@pytest.mark.parametrize("is_compiled", [False, True])
def test_integers_that_end_in_float_arithmetic_have_their_value(f, is_compiled):
    transformed = jitgrad.value_and_grad(f)
    for n in (12, 50):
        value, derivative = transformed(0.7, n) if is_compiled else interpreted(transformed, 0.7, n)
        assert value == pytest.approx(f(0.7, n), rel=1e-13)
        assert derivative == pytest.approx((f(0.7 + 1e-6, n) - f(0.7 - 1e-6, n)) / 2e-6, rel=1e-7)


modular_programs = Cases()


@modular_programs
def step_linear_congruential_generator(state):
    for _ in range(50):
        state = (state * 1_000_003_777_777 + 12345) % (2**61 - 1)
    return state


@modular_programs
def hash_with_masks(state):
    for k in range(50):
        state = ((state ^ k) * 1099511628211) & 0xFFFFFFFFFFF
        state = (state * 6364136223846793005 + 1) % 2**48
    return state


@modular_programs
def step_splitmix64(state):
    for _ in range(50):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & (2**64 - 1)
    return (state ^ (state >> 31)) >> 11


@modular_programs.each
def test_modular_arithmetic_is_exact(f):
    compiled = jitgrad.jit(f)
    assert [compiled(seed) for seed in (99, 2**43 + 17)] == [f(seed) for seed in (99, 2**43 + 17)]


@pytest.mark.parametrize(
    ("f", "argument"),
    [
        (lambda n: compute_factorial(n), 21),
        (lambda n: 1.0 / compute_factorial(n), 171),
        (lambda n: (n**40 + 1) - n**40 + 0.0, 99),
        (lambda n: n + 1, sys.maxsize),
        (lambda n: -n, -(2**63)),
        (lambda n: n // -1, -(2**63)),
        (lambda n: np.ones(9)[n << 64], 20),
        (lambda n: np.ones(9, np.int8) + n, 300),
        (lambda keys: (3 ** int(keys[0]) + 1) % 7, np.full(9, 40)),
        (lambda keys: int(keys[0]), np.full(9, 2**63, np.uint64)),
        (lambda keys: int(3 ** int(keys[0])), np.full(9, 39)),
        (lambda keys: np.int64(3 ** int(keys[0])), np.full(9, 39)),
        (lambda n: np.uint64(1 << n), 64),
        (lambda n: np.uint64(-(1 << n)), 63),
        (lambda keys: keys.tolist()[0], np.full(9, 2**63, np.uint64)),
        (lambda keys: int(keys[0]) * int(keys[1]) > 0, np.full(9, 2**32)),
    ],
)
def test_a_value_that_cannot_be_represented_raises_with_the_line(f, argument):
    with pytest.raises(OverflowError, match=r"test_integers.py:\d+"):
        interpreted(jitgrad.jit(f), argument)


@pytest.mark.parametrize(
    ("f", "argument"),
    [
        (lambda n: np.uint64(1 << n), 63),
        (lambda n: np.uint64((1 << n) - 1), 64),
        (lambda n: (1 << n) - 1, 63),
        (lambda n: n**5 - (n**5 - 3), 10**5),
        (lambda keys: int(keys[0]) & 0xFF, np.full(9, 2**63 + 5, np.uint64)),
        (lambda keys: int(keys[0]) % 1000, np.full(9, 2**63 + 5, np.uint64)),
        (lambda n: np.clip(np.arange(250, 256, dtype=np.uint8), -n, n), 300),
        (lambda keys: sum(k for k in range(keys[0] % 10, 10)), np.full(9, 2**62 + 1)),
        (lambda times: sum(1 for _ in range(times[0], times[-1], 1000)), 17 * 10**17 + 700 * np.arange(9)),
    ],
)
def test_values_at_the_limits_of_a_dtype_are_exact(f, argument):
    np.testing.assert_array_equal(interpreted(jitgrad.jit(f), argument), f(argument), strict=True)


@pytest.mark.parametrize("f", [lambda a, b: a // b, lambda a, b: a % b, lambda a, b: divmod(a**40, b)[0] * 1.0])
def test_division_by_zero_raises(f):
    for call in (lambda a: f(a, 0), lambda a: f(a, int(np.zeros(9)[a % 9]))):
        with pytest.raises(ZeroDivisionError, match=r"test_integers.py:\d+"):
            interpreted(jitgrad.jit(call), 17)


def test_a_negative_shift_raises():
    with pytest.raises(ValueError, match="negative shift count"):
        interpreted(jitgrad.jit(lambda k: 5 >> k), -20)


def test_a_larger_argument_gets_a_new_trace():
    compiled = jitgrad.jit(lambda n: n * n * n / 2)
    assert [compiled(n) for n in (100, 1000, 10**7, -(10**7))] == [5e5, 5e8, 5e20, -5e20]
    assert compiled.cache_info().traces == 2


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_numpy_integers_wrap(device):
    def wrap_in_every_way(keys, scale):
        key, shifted = keys[0], keys * 2**20 * 2**20
        scalars = key * 2**40 // 2**40, keys[1] + 1 > keys[1], abs(keys[1] + 1), max(keys[1] + 1, keys[1])
        return *scalars, scale * 2**30 * 2**30 // 4, int(key * 2**20) // 2**20, shifted // 2**20, keys + 1 > keys

    keys = np.array([123456789012345, 2**63 - 1] * 9)
    check_value(wrap_in_every_way, keys, np.int64(24), compiled=device == "cpu")


def search_and_count(x, grid, limit):
    count, total, best = 0, 0.0, 0
    for i in range(len(x)):
        low, high = 0, len(grid) - 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if grid[middle] <= x[i] else (low, middle)
            count += 1
        if x[i] > x[best]:
            best = i
        total += grid[low + 1] * (i * len(grid) + low) * (-1) ** i
    for step in range(limit - 1):
        count += 2 * (step % 3)
    return total / (count + best + 1)


def sum_sparse_rows(values, starts):
    total = 0.0
    for row in range(len(starts) - 1):
        for k in range(starts[row], starts[row + 1] - 1):
            total += values[k + 1] * (2 * k + 1)
    return total


@pytest.mark.parametrize(
    ("f", "args", "check_count"),
    [
        (search_and_count, (sample(20), np.linspace(-1, 1, 30), 40), 0),
        (sum_sparse_rows, (sample(40), np.arange(0, 40, 3)), 1),
    ],
)
def test_indices_and_counters_need_no_overflow_checks(f, args, check_count):
    assert str(jitgrad.jit(f).lower(*args).forward_ir).count("OverflowError") == check_count
    check_value(f, *args)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_integer_programs(seed):
    compared_count, rng = 0, random.Random(seed)
    for index in range(12):
        print(source := create_integer_source(rng))
        f, args = defined(source)["program"], create_integer_arguments(rng)
        transformed = jitgrad.jit(f)
        try:
            expected = f(*args)
        except ArithmeticError:
            with pytest.raises(ArithmeticError):
                interpreted(transformed, *args)
            continue
        try:
            actual = transformed(*args) if index == 0 and seed % 3 == 0 else interpreted(transformed, *args)
        except OverflowError:
            continue
        compared_count += 1
        assert actual == (pytest.approx(expected, rel=1e-11) if isinstance(expected, float) else expected)
    assert compared_count >= 2
