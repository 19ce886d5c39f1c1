import numpy as np
import pytest

import jitgrad


def arguments(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    everywhere = np.exp(rng.uniform(np.log(float(info.smallest_subnormal)), np.log(float(info.max)), 50_000))
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, np.log(info.max), np.log(info.tiny)]
    near = [rng.uniform(0, top, 50_000) for top in (2, 40, 800)]
    positive = np.concatenate(
        [everywhere, edges, *near, 1 + np.geomspace(1e-16, 1, 999), 1 - np.geomspace(1e-16, 1, 999)]
    )
    return np.concatenate([positive, -positive]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh"])
def test_within_2_ulp_of_the_exact_value_over_the_whole_range(name, dtype):
    function, x = getattr(np, name), arguments(dtype)
    actual = jitgrad.jit(function)(x)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.longdouble)).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], 2)
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(expected[finite]))


SPECIAL_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -3, 0.5, -0.5, 1e-310, 1e-40, 1e22, 3e38, 1e300, np.pi]
OTHERS = (
    "exp2 log2 log10 sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh hypot arctan2 power".split()
)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_other_functions_in_vectorised_loops(dtype):
    functions = [(getattr(np, name), getattr(np, name).nin) for name in OTHERS]

    def f(x, y):
        return [function(*(x, y)[:count]) for function, count in functions]

    rng, info = np.random.default_rng(0), np.finfo(dtype)
    wide = rng.choice([-1, 1], (2, 3000)) * 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp, (2, 3000))
    parts = [np.reshape(np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES), (2, -1)), wide, wide[0] * [[1], [0.7]]]
    with np.errstate(all="ignore"):
        x, y = np.hstack([*parts, rng.uniform(-3, 3, (2, 3000)), rng.uniform(-1100, 1100, (2, 3000))]).astype(dtype)
        expected = [exact.astype(dtype) for exact in f(x.astype(np.longdouble), y.astype(np.longdouble))]
    for name, got, wanted in zip(OTHERS, jitgrad.jit(f)(x, y), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=4 * info.eps, atol=info.smallest_subnormal, err_msg=name)
        np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]), err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_answers_are_exact(dtype):
    def f(k, twos, tens):
        return np.exp2(k), np.log2(twos), np.log10(tens), np.hypot(3 * k, 4 * k), np.abs(k) ** (0 * k + 3)

    limit = np.finfo(dtype).maxexp - 1
    k, digits = np.arange(-limit, limit + 1.0), np.arange(-(limit * 3 // 10), limit * 3 // 10 + 1)
    twos, tens = np.ldexp(1.0, k.astype(int)), np.array([float(f"1e{n}") for n in digits])
    results = jitgrad.jit(f)(*(x.astype(dtype) for x in (k, twos, tens)))
    np.testing.assert_equal(results, (twos, k, digits, 5 * abs(k), abs(k * k * k)))
