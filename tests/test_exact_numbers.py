"""`round` and `math.fsum` give Python's results bit for bit."""

import math
import statistics
import sys
from fractions import Fraction

import numpy as np
import pytest
from checks import check_right_or_refused, check_value, interpreted

import jitgrad
from jitgrad.runtime import devices

MAX_FLOAT = sys.float_info.max


def assert_identical(actual, expected):
    """`repr` distinguishes types and signed zeros, and treats NaN as equal to itself."""
    assert repr(actual) == repr(expected)


def assert_same_outcome(compiled, function, *args):
    try:
        expected = function(*args)
    except (OverflowError, TypeError, ValueError) as error:
        with pytest.raises(type(error), match="test_exact_numbers.py"):
            compiled(*args)
    else:
        assert_identical(compiled(*args), expected)


def round_number(x, digits):
    return round(x, digits)


def round_elements(values, digits):
    rounded = np.empty(len(values))
    for k in range(len(values)):
        rounded[k] = round(float(values[k]), digits[k])
    return rounded


def generate_rounding_cases(count):
    """Values over the whole exponent range with `digits` near their magnitude, decimal ties, and binary ties."""
    rng = np.random.default_rng(0)
    exponents = np.concatenate([rng.integers(-1070, 1020, count), rng.integers(-30, 130, count)])
    values = np.ldexp(rng.uniform(-1, 1, 2 * count), exponents)
    cases = [(x, int(rng.integers(-2, 20)) - math.floor(math.log10(abs(x) or 1))) for x in values.tolist()]
    for limit in (25, 300):
        for digits in rng.integers(-limit + 17, limit + 25, count).tolist():
            tie = float(f"{rng.integers(10 ** rng.integers(17))}.5e{-digits}")
            cases += [(tie, digits), (-math.nextafter(tie, 0), digits)]
    cases += [((2 * int(rng.integers(1000)) + 1) / 2 ** (digits + 1), digits) for digits in list(range(24)) * 4]
    for digits in range(-24, 25):
        cases += [(float(f"{2**bits + step}e{-digits}"), digits) for bits in (52, 53, 56) for step in range(-3, 4)]
    edges = [0.0, -0.0, 5e-324, sys.float_info.min, 2.0**52 + 1, 1e22, 1e23, 1e308, math.inf, -math.inf, math.nan]
    extreme_digits = [-(2**63), -309, -308, -23, -1, 0, 1, 22, 23, 308, 323, 324, 341, 2**63 - 1]
    cases += [(x, digits) for x in edges for digits in extreme_digits]
    return [np.array(column) for column in zip(*cases, strict=True)]


def test_round_with_run_time_digits():
    values, digits = generate_rounding_cases(5000)
    assert_identical(jitgrad.jit(round_elements)(values, digits).tolist(), round_elements(values, digits).tolist())


def test_round_stays_within_its_buffer():
    values, digits = np.array([5e-324, 1.7e308, 1.5e-308, 1e292]), np.array([340, -292, 308, -292])
    actual = interpreted(jitgrad.jit(round_elements), values, digits)
    assert_identical(actual.tolist(), round_elements(values, digits).tolist())


def test_round_with_constant_digits():
    def round_prices(prices):
        return [(round(float(x), 2), round(float(x), -1), round(x, 2), round(float(x), 10**30)) for x in prices]

    prices = [*np.array([2.675, 0.285, 1.005, 0.125, -25.0, -0.004])]
    assert_identical(jitgrad.jit(round_prices)(prices), round_prices(prices))


def test_round_of_a_constant_with_run_time_digits():
    check_value(lambda digits: np.array([round(2.675, k) + round(1250, -k) for k in digits]), np.arange(-1, 5))


@pytest.mark.parametrize("x", [MAX_FLOAT, -MAX_FLOAT, 1j, True, np.True_, np.float32(2.675), np.int8(25), np.ones(2)])
def test_round_follows_the_type_and_reports_overflow(x):
    compiled = jitgrad.jit(round_number)
    for digits in (2, -308 if type(x) is float else -1):
        assert_same_outcome(compiled, round_number, x, digits)


def test_round_of_integers():
    compiled, rng = jitgrad.jit(lambda x, digits: round(int(x[0]), digits[0])), np.random.default_rng(0)
    ties = [sign * odd * 5 * 10**k for sign in (1, -1) for odd in (1, 3) for k in range(18)]
    edges = [0, 2**63 - 1, -(2**63), 5 * 10**18, 5 * 10**18 + 1, -5 * 10**18, -5 * 10**18 - 1]
    for x in [*ties, *edges, *rng.integers(-(2**63), 2**63, 20).tolist()]:
        for digits in range(-21, 2):
            args, expected = (np.array([x]), np.array([digits])), round(x, digits)
            if -(2**63) <= expected < 2**63:
                assert_identical(compiled(*args), expected)
            else:
                with pytest.raises(OverflowError):
                    compiled(*args)


def test_round_of_integers_with_constant_digits():
    def round_integer(x):
        return round(x, 3), round(x, -1), round(x, -10), round(x, -18), round(x, -19), round(x, -30)

    compiled = jitgrad.jit(round_integer)
    for x in (25, -35, 2**60 + 5, -(2**61) - 123):
        assert_identical(compiled(x), round_integer(x))


def test_round_has_derivative_zero_and_can_be_mapped():
    assert jitgrad.grad(lambda x: x * round(x, 2))(2.675) == 2.67
    assert jitgrad.vmap(lambda x: round(float(x), 2))(np.array([2.675, 0.125, 1.0])).tolist() == [2.67, 0.12, 1.0]


def sum_array(terms):
    return math.fsum(terms)


def sum_generator(terms):
    return math.fsum(term for term in terms if term != 7)


def sum_appended_list(terms):
    return math.fsum([term for term in terms if term != 7])


def generate_difficult_sums():
    rng = np.random.default_rng(0)
    for exponent_range in (1, 30, 120, 1000):
        for length in rng.integers(2, 60, 50):
            terms = np.ldexp(rng.uniform(-1, 1, length), rng.integers(-exponent_range, exponent_range, length))
            yield terms
            yield rng.permutation([*terms, *-terms[1:]])
            # Half a unit in the last place, and a smaller term that breaks the tie.
            yield rng.permutation([*terms, *-terms[1:], math.ulp(terms[0]) / 2, rng.choice([-1, 0, 1]) * 5e-324])
    yield np.ldexp(1.0, np.arange(-1074, 1020, 2))


@pytest.mark.parametrize("function", [sum_array, sum_generator, sum_appended_list])
def test_fsum_is_exact(function):
    compiled = jitgrad.jit(function)
    for terms in generate_difficult_sums():
        assert_identical(compiled(terms), float(sum(map(Fraction, terms.tolist()))))


@pytest.mark.parametrize("function", [sum_array, sum_generator])
def test_fsum_of_non_finite_and_overflowing_terms(function):
    compiled, rng = jitgrad.jit(function), np.random.default_rng(0)
    choices = [math.inf, -math.inf, math.nan, MAX_FLOAT, -MAX_FLOAT, 2.0**970, 2.0**969, -(2.0**970), 1.0, -0.0, -0.0]
    for terms in [*rng.choice(choices, (1000, 4)), np.full(4, -0.0), np.empty(0)]:
        assert_same_outcome(compiled, function, terms)


def test_fsum_of_python_collections():
    def sum_collections(big, x):
        terms = [big * big, big, x, -big * big, -big]
        return math.fsum(terms), math.fsum(t for t in terms if t != 0), math.fsum({1: x}.values()), math.fsum(range(5))

    assert_identical(jitgrad.jit(sum_collections)(1e50, 1.0), sum_collections(1e50, 1.0))


@pytest.mark.parametrize("function", [sum_array, sum_generator])
def test_fsum_has_derivative_one_in_each_term(function):
    terms = np.array([1e100, 1e50, 3.0, -1e100, -1e50])
    np.testing.assert_array_equal(jitgrad.grad(function)(terms), np.ones(5))
    np.testing.assert_array_equal(jitgrad.grad(lambda x: function(x) ** 2)(terms), np.full(5, 6.0))
    np.testing.assert_array_equal(interpreted(jitgrad.hessian(lambda x: function(x) ** 2), terms), np.full((5, 5), 2.0))
    np.testing.assert_array_equal(jitgrad.vmap(function)(np.stack([terms, 2 * terms])), [3, 6])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: math.sumprod(x, np.ones(5)),
        lambda x: statistics.fmean(x),
        lambda x: statistics.mean(x),
        lambda x: statistics.pvariance(x),
        lambda x: math.dist(x * 1e200, -x),
        lambda x: math.dist(x * 1e-300, np.zeros(5)),
        lambda x: math.hypot(x[0] * 1e200, x[3] * 1e200),
    ],
)
def test_relatives_of_fsum_are_accurate_or_rejected(function):
    check_right_or_refused(function, np.array([1e100, 1e50, 1.0, -1e100, -1e50]))


def test_round_and_fsum_in_the_cuda_simulator(monkeypatch):
    pytest.importorskip("numba_cuda")
    from jitgrad.backends.cuda import build

    monkeypatch.setattr(devices, "is_simulated", lambda: True)

    def sum_rows(rows):
        sums = np.empty(len(rows))
        for k in range(len(rows)):
            sums[k] = math.fsum(rows[k]) + sum_generator(rows[k])
        return sums

    rows = np.array([[1e100, 1e50, 1.0, -1e100, -1e50], [0.1] * 5])
    rounding_args = np.array([2.675, 0.125, 1.234, 1.25e-30]), np.array([2, 2, 1, 31])
    for function, args in ((sum_rows, (rows,)), (round_elements, rounding_args)):
        compiled = jitgrad.jit(function, device="cuda")
        np.testing.assert_array_equal(compiled(*args), function(*args))
        assert build.ptx_by_kernel(compiled.lower(*args).generated, (9, 0))
