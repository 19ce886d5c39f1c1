"""First and second derivatives of the elementwise functions over the whole float range, against mpmath.

Wherever the value is finite and the derivative is representable, the error must be within a fixed number of
rounding errors of the result and of the operands.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest
from checks import interpreted
from reference_derivatives import compute_derivative, compute_sensitivity
from scipy import special

import jitgrad
from jitgrad.ir.control import Loop
from jitgrad.ir.interpreter import interpret
from jitgrad.optimize.pipeline import optimize

POINT_COUNT = 6  # For each kind of sample in `draw_operand`.
MAX_ROUNDING_ERRORS = 16
# In float64, these rules amplify the errors of SciPy's values, to at most 1e-12.
# In float32 they meet the usual limit, since they are evaluated in float64.
AMPLIFYING_NAMES = "erfcx dawsn erfcinv ndtri beta y0 y1 i0e i1e k0e k1e jv iv ive kve".split()
MAX_AMPLIFIED_ROUNDING_ERRORS = 4096
OVERFLOW_MARGIN = 1024  # A derivative this close to the largest float may overflow in a term, such as log(x) / x.


class Domain(NamedTuple):
    """An open interval. Samples also approach its finite ends and the `landmarks`, where rules change or cancel."""

    low: float = -math.inf
    high: float = math.inf
    landmarks: tuple[float, ...] = ()


class Case(NamedTuple):
    """`reference` is `function` in mpmath, or if `is_derivative` its first derivative, which is quicker to evaluate."""

    function: Callable
    reference: Callable
    domains: tuple[Domain, ...] = (Domain(),)
    is_derivative: bool = False


REAL, POSITIVE, UNIT, PROBABILITY = Domain(), Domain(0), Domain(-1, 1, (0.5,)), Domain(0, 1, (0.5,))
# Beyond this, a rounding error in the operand is a large part of a period.
PERIODIC = Domain(-1e6, 1e6)


def define_by_derivative(function, derivative, domain=REAL):
    return Case(function, derivative, (domain,), is_derivative=True)


def compute_expit(x):
    return 1 / (1 + mp.exp(-x))


def compute_erfcx(x):
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 100 else mp.exp(x * x) * mp.erfc(x)


def compute_gaussian(x):
    return mp.exp(-x * x) if abs(x) < 100 else mp.mpf(0)  # Far below the float range, and slow to evaluate.


def compute_logaddexp(x, y):
    return max(x, y) + mp.log1p(mp.exp(-abs(x - y)))


def invert_erfc(p):
    """By Newton's method, which doubles the number of correct bits in each step."""
    x = mp.mpf(special.erfcinv(float(p)))
    for _ in range(math.ceil(math.log2(mp.mp.prec / 40))):
        x += (mp.erfc(x) - p) * mp.exp(x * x) * mp.sqrt(mp.pi) / 2
    return x


def compute_k0(x):
    """By the ascending series where that is quicker than mpmath's limit in the order."""
    if x > mp.mp.prec / 2:
        return mp.besselk(0, x)
    with mp.extraprec(int(3 * x) + 20):
        term, weight, total = mp.mpf(1), -mp.log(x / 2) - mp.euler, mp.mpf(0)
        for k in itertools.count(1):
            total += term * weight
            term, weight = term * (x / (2 * k)) ** 2, weight + mp.mpf(1) / k
            if term < mp.eps:
                return total


def compute_k1(x):
    """By the Wronskian."""
    return (1 / x - mp.besseli(1, x) * compute_k0(x)) / mp.besseli(0, x)


def compute_y1(x):
    """By the Wronskian."""
    return (mp.j1(x) * mp.bessely(0, x) - 2 / (mp.pi * x)) / mp.j0(x)


def compute_betaln(a, b):
    """Where one operand dominates, by the asymptotic series, which needs no extra precision."""
    small, large = sorted((a, b))
    if mp.mag(large) - max(2 * mp.mag(small), 0) > mp.mp.prec / 2:
        return mp.loggamma(small) - small * mp.log(large) + small * (1 - small) / (2 * large)
    with mp.extraprec(max(mp.mag(large), 0) - max(mp.mag(small), 0) + 20):
        return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


CASES = {
    "divide": Case(np.divide, lambda x, y: x / y, (REAL, REAL)),
    "cube": Case(lambda x: x**3, lambda x: x**3),
    "inverse_square": Case(lambda x: x**-2, lambda x: x**-2),
    # For an exponent near 0, x ** (y - 2) overflows well before the second derivative does.
    "power": Case(np.power, mp.power, (POSITIVE, Domain(1e-3, 50))),
    "negative_power": Case(lambda x, y: x**-y, lambda x, y: x**-y, (POSITIVE, Domain(1e-3, 50))),
    "sqrt": Case(np.sqrt, mp.sqrt, (POSITIVE,)),
    "cbrt": Case(np.cbrt, mp.cbrt, (POSITIVE,)),
    "exp": Case(np.exp, mp.exp, (Domain(-2000, 2000),)),
    "exp2": Case(np.exp2, lambda x: 2**x, (Domain(-2000, 2000),)),
    "expm1": Case(np.expm1, mp.expm1, (Domain(-2000, 2000),)),
    "log": Case(np.log, mp.log, (POSITIVE,)),
    "log2": Case(np.log2, lambda x: mp.log(x, 2), (POSITIVE,)),
    "log10": Case(np.log10, mp.log10, (POSITIVE,)),
    "log1p": Case(np.log1p, mp.log1p, (Domain(-1),)),
    "sin": Case(np.sin, mp.sin, (PERIODIC,)),
    "cos": Case(np.cos, mp.cos, (PERIODIC,)),
    "tan": Case(np.tan, mp.tan, (PERIODIC,)),
    "sinc": Case(np.sinc, mp.sincpi, (Domain(-1e6, 1e6, (0.01, 1 / math.pi)),)),
    "arcsin": Case(np.arcsin, mp.asin, (UNIT,)),
    "arccos": Case(np.arccos, mp.acos, (UNIT,)),
    "arctan": Case(np.arctan, mp.atan),
    "arctan2": Case(np.arctan2, mp.atan2, (REAL, REAL)),
    "hypot": Case(np.hypot, mp.hypot, (REAL, REAL)),
    "sinh": Case(np.sinh, mp.sinh),
    "cosh": Case(np.cosh, mp.cosh),
    "tanh": Case(np.tanh, mp.tanh),
    "arcsinh": Case(np.arcsinh, mp.asinh),
    "arccosh": Case(np.arccosh, mp.acosh, (Domain(1),)),
    "arctanh": Case(np.arctanh, mp.atanh, (UNIT,)),
    "logaddexp": Case(np.logaddexp, compute_logaddexp, (Domain(-2000, 2000),) * 2),
    "angle": Case(lambda x, y: np.angle(x + 1j * y), lambda x, y: mp.atan2(y, x), (REAL, REAL)),
    "complex_sign": Case(lambda x, y: np.sign(x + 1j * y).real, lambda x, y: x / mp.hypot(x, y), (REAL, REAL)),
    "expit": Case(special.expit, compute_expit),
    "log_expit": Case(special.log_expit, lambda x: -mp.log1p(mp.exp(-x))),
    "logit": Case(special.logit, lambda p: mp.log(p / (1 - p)), (PROBABILITY,)),
    "entr": Case(special.entr, lambda x: -x * mp.log(x), (POSITIVE,)),
    "xlogy": Case(special.xlogy, lambda x, y: x * mp.log(y), (REAL, POSITIVE)),
    "xlog1py": Case(special.xlog1py, lambda x, y: x * mp.log1p(y), (REAL, Domain(-1))),
    "rel_entr": Case(special.rel_entr, lambda x, y: x * mp.log(x / y), (POSITIVE, POSITIVE)),
    "kl_div": Case(special.kl_div, lambda x, y: x * mp.log(x / y) - x + y, (POSITIVE, POSITIVE)),
    "erf": define_by_derivative(special.erf, lambda x: 2 * compute_gaussian(x) / mp.sqrt(mp.pi)),
    "erfc": define_by_derivative(special.erfc, lambda x: -2 * compute_gaussian(x) / mp.sqrt(mp.pi)),
    "ndtr": define_by_derivative(special.ndtr, lambda x: compute_gaussian(x / mp.sqrt(2)) / mp.sqrt(2 * mp.pi)),
    "erfcx": Case(special.erfcx, compute_erfcx, (Domain(-30, math.inf, (8,)),)),
    "dawsn": Case(special.dawsn, lambda x: x * mp.hyp1f1(1, 1.5, -x * x), (Domain(landmarks=(8,)),)),
    "log_ndtr": define_by_derivative(
        special.log_ndtr, lambda x: mp.sqrt(2 / mp.pi) / compute_erfcx(-x / mp.sqrt(2)), Domain(high=100)
    ),
    "erfinv": Case(special.erfinv, mp.erfinv, (UNIT,)),
    "erfcinv": Case(special.erfcinv, invert_erfc, (Domain(0, 1),)),
    "ndtri": Case(special.ndtri, lambda p: -mp.sqrt(2) * invert_erfc(2 * p), (PROBABILITY,)),
    "expi": define_by_derivative(special.expi, lambda x: mp.exp(x) / x, REAL),
    "exp1": define_by_derivative(special.exp1, lambda x: -mp.exp(-x) / x, POSITIVE),
    "gamma": define_by_derivative(special.gamma, lambda x: mp.gamma(x) * mp.digamma(x), Domain(-170.5, 200)),
    "gammaln": define_by_derivative(special.gammaln, mp.digamma, Domain(-100.5)),
    "digamma": Case(special.digamma, mp.digamma, (Domain(-100.5),)),
    # Smaller operands take the reference thousands of bits.
    "betaln": Case(special.betaln, compute_betaln, (Domain(1e-40),) * 2),
    "beta": Case(special.beta, mp.beta, (Domain(0.1, 80),) * 2),
    "binom": Case(
        lambda n: special.binom(n, 3), lambda n: n * (n - 1) * (n - 2) / 6, (Domain(-0.5, math.inf, (1, 2)),)
    ),
    "binom_in_k": Case(
        lambda k: special.binom(3, k),
        lambda k: 6 * mp.sincpi(k) / ((1 - k) * (2 - k) * (3 - k)),
        (Domain(-0.9, 50, (4, 5)),),
    ),
    "gammainc": define_by_derivative(
        lambda x: special.gammainc(2.5, x), lambda x: x**1.5 * mp.exp(-x) / mp.gamma(2.5), POSITIVE
    ),
    "betainc": define_by_derivative(
        lambda x: special.betainc(2.5, 3, x), lambda x: x**1.5 * (1 - x) ** 2 / mp.beta(2.5, 3), PROBABILITY
    ),
    "stdtr": define_by_derivative(
        lambda x: special.stdtr(3, x), lambda x: 2 / (mp.pi * mp.sqrt(3) * (1 + x * x / 3) ** 2)
    ),
    "j0": Case(special.j0, mp.j0, (PERIODIC,)),
    "j1": Case(special.j1, mp.j1, (Domain(-1e6, 1e6, (1,)),)),
    "y0": Case(special.y0, lambda x: mp.bessely(0, x), (Domain(0, 1e6),)),
    "y1": Case(special.y1, compute_y1, (Domain(0, 1e6),)),
    "i0": Case(special.i0, lambda x: mp.besseli(0, x)),
    "i1": Case(special.i1, lambda x: mp.besseli(1, x), (Domain(landmarks=(1,)),)),
    "i0e": Case(special.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), (Domain(landmarks=(30,)),)),
    "i1e": Case(special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), (Domain(landmarks=(30.5,)),)),
    "k0": Case(special.k0, compute_k0, (POSITIVE,)),
    "k1": Case(special.k1, compute_k1, (POSITIVE,)),
    "k0e": Case(special.k0e, lambda x: compute_k0(x) * mp.exp(x), (POSITIVE,)),
    "k1e": Case(special.k1e, lambda x: compute_k1(x) * mp.exp(x), (POSITIVE,)),
    # Near 0, SciPy flushes these to zero well before they underflow.
    "jv": Case(lambda x: special.jv(2.5, x), lambda x: mp.besselj(2.5, x), (Domain(1e-70, 1e6),)),
    "yv": Case(lambda x: special.yv(2.5, x), lambda x: mp.bessely(2.5, x), (Domain(0, 1e6),)),
    "iv": Case(lambda x: special.iv(2.5, x), lambda x: mp.besseli(2.5, x), (Domain(1e-70),)),
    "kv": Case(lambda x: special.kv(2.5, x), lambda x: mp.besselk(2.5, x), (POSITIVE,)),
    "ive": Case(lambda x: special.ive(2.5, x), lambda x: mp.besseli(2.5, x) * mp.exp(-x), (Domain(1e-70, 1e9),)),
    "kve": Case(lambda x: special.kve(2.5, x), lambda x: mp.besselk(2.5, x) * mp.exp(x), (Domain(0, 1e9),)),
}


def define_complex_case(name, limit):
    """`limit` bounds both parts of the operand."""

    def evaluate_reference(z):
        with mp.extraprec(3 * max(-mp.mag(z), 0)):  # mpmath's complex formulas cancel near 0.
            return CASES[name].reference(z)

    return Case(CASES[name].function, evaluate_reference, (Domain(-limit, limit),))


COMPLEX_CASES = {
    **{name: define_complex_case(name, 2000) for name in "exp expm1 sin cos tan sinc sinh cosh tanh".split()},
    **{
        name: define_complex_case(name, math.inf)
        for name in "inverse_square sqrt log log1p arcsin arccos arctan arcsinh arccosh arctanh".split()
    },
}


def draw_operand(domain, dtype, rng):
    """Samples at all magnitudes, at moderate ones, in the tails of exponentials, and near the landmarks."""
    info = np.finfo(dtype)
    log_tiny, log_max = math.log(info.tiny), math.log(min(float(info.max), max(-domain.low, domain.high)))

    def draw_stratified(low, high):
        return low + (high - low) * (np.arange(POINT_COUNT) + rng.random(POINT_COUNT)) / POINT_COUNT

    logarithms = [draw_stratified(log_tiny, 0), draw_stratified(0, log_max), draw_stratified(-18, 0)]
    logarithms += [draw_stratified(-2, 4), draw_stratified(2, math.log(-log_tiny)), [log_tiny + 1, log_max - 1]]
    magnitudes = np.exp(np.concatenate(logarithms))
    negated = (rng.random(len(magnitudes)) < 0.5) & (-magnitudes > domain.low) | (magnitudes >= domain.high)
    samples = [np.where(negated, -magnitudes, magnitudes)]
    for landmark in (*domain.landmarks, *(end for end in domain[:2] if abs(end) == 1)):
        samples += [landmark * (1 + offset) for offset in np.array([[-1], [1]]) * [4 * info.eps, 1e-3]]
    x = np.concatenate(samples).astype(dtype)
    return x[(domain.low < x) & (x < domain.high)]


def draw_points(case, dtype, rng):
    """One array for each operand. Two operands are drawn both independently and at similar magnitudes."""
    if np.dtype(dtype).kind == "c":
        x, y = draw_points(case._replace(domains=case.domains * 2), np.finfo(dtype).dtype, rng)
        return [(x + 1j * y).astype(dtype)]
    x, *others = (draw_operand(domain, dtype, rng) for domain in case.domains)
    if not others:
        return [x]
    y = rng.choice(others[0], len(x))
    similar = (x * rng.uniform(0.2, 2, len(x))).astype(dtype)
    is_similar = (np.arange(len(x)) % 2 == 0) & (case.domains[1].low < similar) & (similar < case.domains[1].high)
    return [x, np.where(is_similar, similar, y)]


def differentiate_forward(function, index):
    def compute_partial(*operands):
        def vary_operand(x):
            return function(*operands[:index], x, *operands[index + 1 :])

        return jitgrad.jvp(vary_operand, (operands[index],), (np.ones_like(operands[index]),))[1]

    return compute_partial


def differentiate_reverse(function, index):
    def compute_partial(*operands):
        value, pullback = jitgrad.vjp(function, *operands)
        return np.conj(pullback(np.ones_like(value))[index])

    return compute_partial


MODES = {"forward": differentiate_forward, "reverse": differentiate_reverse}
# The inner mode comes first.
MODE_SEQUENCES = [("forward",), ("reverse",), ("forward", "forward"), ("reverse", "forward"), ("reverse", "reverse")]


def build_derivatives(function, operand_count):
    """Each first and second derivative in each of MODE_SEQUENCES, by (modes, operand indices)."""
    derivatives = {}
    for modes in MODE_SEQUENCES:
        for indices in itertools.combinations_with_replacement(range(operand_count), len(modes)):
            derivative = function
            for mode, index in zip(modes, indices, strict=True):
                derivative = MODES[mode](derivative, index)
            derivatives[modes, indices] = derivative
    return derivatives


def measure_errors(case, dtype, compiled=False, seed=0):
    """Yield (error, description) for each derivative at each point. The unit is one rounding error."""
    info = np.finfo(dtype)
    tiny, largest, eps = float(info.tiny), float(info.max), float(info.eps)
    with np.errstate(all="ignore"):
        operands = draw_points(case, dtype, np.random.default_rng(seed))
        is_finite = np.isfinite(case.function(*operands))
    operands = [x[is_finite] for x in operands]
    derivatives = build_derivatives(case.function, len(operands))
    functions = list(derivatives.values())
    evaluate_all = jitgrad.jit(lambda *operands: [function(*operands) for function in functions])
    results = evaluate_all(*operands) if compiled else interpreted(evaluate_all, *operands, lowers=False)

    @functools.cache
    def evaluate_reference(compute, point, indices):
        return compute(case.reference, point, indices[case.is_derivative :], tiny)

    for (modes, indices), result in zip(derivatives, results, strict=True):
        assert result.dtype == dtype
        for actual, point in zip(result.tolist(), zip(*(x.tolist() for x in operands), strict=True), strict=True):
            expected = evaluate_reference(compute_derivative, point, indices)
            if any(
                abs(evaluate_reference(compute_derivative, point, i)) > largest / OVERFLOW_MARGIN
                for i in (indices[:1], indices)
            ):
                continue
            # A subnormal result need not be accurate.
            difference = max(abs(actual - expected) - tiny, 0) if np.isfinite(actual) else mp.inf
            scale = max(abs(expected), tiny)
            if difference > MAX_ROUNDING_ERRORS * eps * scale:
                scale += evaluate_reference(compute_sensitivity, point, indices)
            description = f"{modes} in operands {indices} at {point}: {actual}, expected {mp.nstr(expected, 17)}"
            yield float(difference / (eps * scale)), description


def check_case(name, case, dtype, compiled=False):
    is_amplifying = name in AMPLIFYING_NAMES and dtype == np.float64
    errors = list(measure_errors(case, dtype, compiled))
    assert len(errors) > 50
    error, description = max(errors)
    assert error <= (MAX_AMPLIFIED_ROUNDING_ERRORS if is_amplifying else MAX_ROUNDING_ERRORS), description


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", CASES)
def test_real_function(name, dtype):
    check_case(name, CASES[name], dtype)


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
@pytest.mark.parametrize("name", COMPLEX_CASES)
def test_complex_function(name, dtype):
    check_case(name, COMPLEX_CASES[name], dtype)


@pytest.mark.parametrize(
    ("name", "dtype"), [("tanh", np.float64), ("tanh", np.float32), ("expit", np.float64), ("angle", np.float32)]
)
def test_compiled_function(name, dtype):
    check_case(name, CASES[name], dtype, compiled=True)


@pytest.mark.parametrize("name", "sqrt log arcsin arccos arctan arcsinh arccosh arctanh".split())
def test_derivative_on_a_branch_cut_is_that_of_the_side_of_the_value(name):
    function = getattr(np, name)
    parts = [(x, zero) for x in (-3.0, -0.7, 0.3, 3.0) for zero in (0.0, -0.0)]
    z = np.array([complex(*pair[::order]) for pair in parts for order in (1, -1)])
    beside = z + np.copysign(1e-10, z.real) + 1j * np.copysign(1e-10, z.imag)
    derivative = jitgrad.jit(differentiate_forward(function, 0))
    expected = [complex(compute_derivative(CASES[name].reference, (point,), (0,), 1e-300)) for point in beside]
    np.testing.assert_allclose(interpreted(derivative, z), expected, rtol=1e-8)


# Each is constant to within the float range once the exponential has overflowed.
SATURATING_FUNCTIONS = {
    "logistic": lambda x, a: 1 / (1 + np.exp(x)),
    "fermi": lambda x, a: 1 / (np.exp((x - a) / (0.5 * a)) + 1),
    "scaled": lambda x, a: a / (a * a + 3 * a * np.exp(x)),
    "negative_power": lambda x, a: (1 + a * np.exp(x)) ** -2,
    "fractional_power": lambda x, a: (1 + np.exp(x)) ** -a,
    "bose": lambda x, a: x / np.expm1(a * x),
    "soliton": lambda x, a: a / np.cosh(x) ** 2,
    "gompertz": lambda x, a: np.exp(-a * np.exp(x)),
    "gudermannian": lambda x, a: np.arctan(a * np.sinh(x)),
    "tanh": lambda x, a: np.tanh(a * np.exp(x)) + special.expit(np.exp(x)) + special.erf(np.exp(x)),
    "summed": lambda x, a: x / (a + np.sum(np.exp(x))),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", SATURATING_FUNCTIONS)
def test_derivatives_are_zero_where_a_function_saturates(name, dtype):
    functions = list(build_derivatives(SATURATING_FUNCTIONS[name], 2).values())
    evaluate_all = jitgrad.jit(lambda *operands: [function(*operands) for function in functions])
    results = interpreted(evaluate_all, np.array([1000, 2000], dtype), np.array([1.5, 2], dtype), lowers=False)
    np.testing.assert_array_equal(results, 0)


def test_saturation_in_a_compiled_loop():
    def sum_occupations(parameters, energies):
        total = 0.0
        for energy in energies:
            total += 1 / (np.exp((energy - parameters[0]) / parameters[1]) + 1)
        return total

    gradient = jitgrad.grad(sum_occupations)(np.array([1.0, 0.125]), np.tile([-500.0, 1.0, 500.0], 20))
    np.testing.assert_array_equal(gradient, [40, 0])


def test_softmax_has_no_saturation_guard():
    def compute_weighted_softmax(x):
        terms = np.exp(x - x.max(axis=1, keepdims=True))
        return np.sum(x * terms / terms.sum(axis=1, keepdims=True))

    listing = str(jitgrad.grad(compute_weighted_softmax).lower(np.ones((20, 20))).backward_ir)
    assert listing.count("select") == 1  # The derivative of the maximum.


def test_overflow_that_does_not_saturate_is_not_hidden():
    assert np.isnan(interpreted(jitgrad.grad(lambda x: np.log(1 + np.exp(x))), 1000.0))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: np.log(1 / x), np.float32(1e-25), -1e25),
        (lambda x: np.log(3 / x), np.float32(1e25), -1e-25),
        (lambda x: np.log(3 / x), np.float64(1e-200), -1e200),
        (lambda x: np.log(x**-1), np.float32(1e-25), -1e25),
        (lambda x: np.sqrt(4 / x), np.float32(1e-22), -1e33),
        (lambda x: np.log(1 / (1 + np.exp(x))), np.float32(80), -1),
        (lambda x: 1e30 * np.arctan(x), np.float32(1e25), 1e-20),
        (special.expi, np.float64(712), float(mp.exp(712) / 712)),
    ],
)
def test_composition_whose_intermediate_derivative_is_out_of_range(function, x, expected, mode):
    derivative = interpreted(jitgrad.jit(MODES[mode](function, 0)), np.array([x, x]))
    np.testing.assert_allclose(derivative, expected, rtol=8 * np.finfo(x.dtype).eps)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_rules_keep_their_accuracy_after_lowering(device):
    def sum_terms(x):
        return np.tanh(x[0]) + special.expit(x[1]) + special.betaln(x[2], 2.5) + np.arctan2(x[3], x[4])

    x = np.array([-30, 50, 1e18, 3e-200, 4e-200])
    expected = [4 * math.exp(-60), math.exp(-50), -2.5e-18, 1.6e199, -1.2e199]
    lowered = jitgrad.grad(sum_terms).lower(x)
    (gradient,) = interpret(optimize(lowered.backward_ir, device), lowered.staged.trace.example)
    np.testing.assert_allclose(gradient, expected, rtol=1e-14)


def test_recurrence_tapes_one_value_for_each_activation():
    def run_recurrence(weight, signal):
        state = 0.0
        for sample in signal:
            state = special.expit(weight * state) * np.tanh(weight * sample + state)
        return state

    program = jitgrad.grad(run_recurrence).lower(0.5, np.ones(100)).backward_ir
    forward, backward = (Loop.of(node) for node in program.body.nodes if node.blocks)
    assert len(forward.stacks) == 3  # With the state.
    assert all(node.op.name != "encode_tanh" for node in backward.nodes)
