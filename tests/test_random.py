"""Random draws follow NumPy's stream: the same values, and the same state afterwards."""

import copy
import subprocess
import sys
import threading
import types

import numpy as np
import pytest
from checks import Cases, assert_same, check_gradient, defined, leaves, sample
from numpy.random import standard_normal

import jitgrad
from jitgrad.ir.interpreter import interpret
from jitgrad.library.random import METHODS

# `x` has 12 positive elements, and `s` is a positive float.
SHARED = """
beta(s, x); chisquare(x, (2, 12)); f(s, 3); noncentral_chisquare(df=s, nonc=x); noncentral_f(2, 3, s, size=len(x))
pareto(x); power(s, ()); standard_cauchy(); standard_t(x[:, None], x.shape * 2); triangular(0, x, 9); vonmises(s, 2.0)
wald(x, s); weibull([1, 2]); binomial(10, x / 9); geometric(0.2); hypergeometric(5, 6, 3, x.shape); logseries(0.5, 3)
negative_binomial(s, 0.5); poisson(); poisson(x); zipf(1 + x); random(); random((2, 0)); random(x.shape)
standard_normal(); standard_normal(()); standard_normal([len(x), 3]); standard_exponential(5); standard_gamma(x)
standard_gamma(s); normal(); normal(x, s); normal(x[:, None], x); normal(scale=x.astype(np.float32), size=(2, 12))
normal(1, 2, ()); normal(np.array(s)); laplace(x, s); logistic(s, x); gumbel(size=4); exponential(x); exponential()
rayleigh(s, 3); lognormal(x, s); lognormal(); gamma(s, x); gamma(x); gamma(2, 3); uniform(); uniform(-x, s)
uniform(0, 5, 3); choice(7); choice(len(x), 3); choice(x); choice(x, (2, 3)); choice(x, 5, replace=False)
choice(x, p=x / x.sum()); choice(12, p=x / x.sum()); choice([1, 5], 4); choice(x, ()); choice(x[:0], 0)
permutation(len(x)); permutation(x); permutation(x.reshape(4, 3)); permutation([1, 2, 3]); shuffle(x); shuffle(x[::2])
shuffle(x.reshape(4, 3)); shuffle(np.zeros((5, 0))); dirichlet(x); dirichlet([1, 2], (3, 2)); multinomial(9, x / 99)
multinomial(3, [0.5, 0.5], 4); multivariate_normal(x[:2], [[2, s / 9], [s / 9, 1]])
multivariate_normal(x, np.diag(x), (2, 3), "raise")
"""
MODERN = """
integers(5); integers(-3, len(x), 7); integers(2, 2, endpoint=True); integers(5, dtype=int); integers(0, [3, 9])
integers(9, size=5, dtype=np.uint8); integers(2, dtype=bool); integers(-2**63, 2**63 - 1, 3, endpoint=True)
integers(0, 2**63, 2); integers(3, size=()); integers(0, size=0); random(3, np.float32); random(dtype="f4")
random(out=x); standard_normal(5, dtype=np.float32); standard_exponential(3, method="inv"); standard_gamma(s, out=x)
standard_exponential(3, np.float32); standard_gamma(s, 3, np.float32); choice(x.reshape(3, 4), 2, axis=1)
choice(x.reshape(3, 4)); choice(x, 9, False, shuffle=False); permutation(x.reshape(3, 4), axis=-1)
shuffle(x.reshape(3, 4), 1); permuted(x.reshape(3, 4)); permuted(x.reshape(3, 4), axis=1); permuted(x, out=x)
multinomial([[3], [4]], x.reshape(3, 4) / 99); multivariate_hypergeometric([4, 5, 6], 7, 2)
multivariate_normal(x, np.diag(x) + s, 3, method="cholesky"); multivariate_normal(x, np.diag(x), method="eigh")
"""
LEGACY = """
rand(); rand(2, len(x)); randn(); randn(3); random_sample(2); randint(5); randint(-3, len(x), (2, 3)); tomaxint(2)
randint(7, dtype=np.int32); randint([1, 2], 9); uniform(s, 0); seed(len(x)); random_integers(1, 6, 3)
"""


def calls_in(table):
    return [call.strip() for call in table.strip().replace("\n", ";").split(";")]


KINDS = {
    np.random.default_rng: calls_in(SHARED + MODERN.lstrip()),
    np.random.RandomState: calls_in(SHARED + LEGACY.lstrip()),
}
X = sample(12) + 1.5


def state_of(rng):
    return rng.get_state(legacy=False) if isinstance(rng, np.random.RandomState) else rng.bit_generator.state


def check_stream(f, make, *args):
    """Two compiled calls against two plain ones."""
    theirs, ours, compiled = (make(5), *copy.deepcopy(args)), (make(5), *copy.deepcopy(args)), jitgrad.jit(f)
    for _ in range(2):
        expected, actual = f(*theirs), compiled(*ours)
        assert_same(actual, expected)
        assert list(map(type, leaves(actual))) == list(map(type, leaves(expected)))
        assert_same(ours[1:], theirs[1:])
        np.testing.assert_equal(state_of(ours[0]), state_of(theirs[0]))
    assert compiled.cache_info().traces == 1


def making(calls):
    return defined(f"def f(rng, x, s): return [{', '.join(f'rng.{call}' for call in calls)}]")["f"]


def test_the_tables_have_every_method():
    assert set(METHODS) <= {call.partition("(")[0] for call in calls_in(SHARED + MODERN + LEGACY)}
    for kind in (np.random.Generator, np.random.RandomState):
        missing = {name for name in vars(kind) if name[0] != "_"} - set(METHODS)
        assert missing <= {"bit_generator", "bytes", "spawn", "seed", "get_state", "set_state"}


@pytest.mark.filterwarnings("ignore:This function is deprecated")
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("make", KINDS)
def test_every_draw_follows_the_stream(make, part):
    check_stream(making(KINDS[make][part::4]), make, X, 1.25)


@pytest.mark.parametrize("make", KINDS)
def test_the_interpreter_and_a_numpy_without_the_c_interface_agree(make, monkeypatch):
    f = making(["normal(x)", "random()", "exponential(s, 3)", "choice(x, 5)", "choice(9)"])
    lowered = jitgrad.jit(f).lower(rng := make(5), X, 1.25)
    plain = make(5)
    for program in (lowered.forward_ir, lowered.optimized_ir):
        assert_same(interpret(program, lowered.staged.trace.example), f(plain, X, 1.25))
    np.testing.assert_equal(state_of(rng), state_of(plain))
    monkeypatch.setattr("jitgrad.library.generators.random_function", lambda name: 0)
    check_stream(f, make, X, 1.25)


programs = Cases()


@programs
def metropolis(rng, x):
    for _ in range(300):
        k = rng.choice(len(x))
        step = rng.normal(0, 0.5)
        if step * x[k] < 0 or rng.random() < np.exp(-step * x[k]):
            x[k] += step
        elif rng.standard_t(3) > 1:
            break
    return x.sum()


@programs
def rejection(rng, x):
    kept, count = [], 0
    while count < 20:
        if (value := rng.uniform(-1, 1)) ** 2 < x[0] / 9:
            kept.append(value)
            count += 1
    return np.array(kept), rng.random(rng.poisson(4) + 1)


@programs
def unused_and_repeated_draws(rng, x):
    rng.random(len(x))
    for _ in range(len(x)):
        rng.random()
    return rng.random() - rng.random(), [rng.normal() for _ in x]


@programs
def independent_iterations_keep_their_order(rng, x):
    a, b = np.empty((200, 500)), np.empty(200)
    for k in range(200):
        a[k] = np.sin(rng.random(500))
    for k in range(200):
        b[k] = rng.random()
    return a, b


@programs
def generators_made_inside(rng, x):
    total = np.random.default_rng(np.random.SeedSequence([1, len(x)])).normal(size=len(x))
    for k in range(len(x)):
        own, old = np.random.default_rng(rng.choice(1000)), np.random.RandomState(k)
        total[k] += own.random() + old.randn() + rng.random() + own.beta(1, 2) + old.rand() + own.normal()
    philox = np.random.Generator(np.random.Philox(key=7))
    return total, np.random.default_rng(philox).random(), isinstance(philox, np.random.Generator)


@programs
def shuffled_list(rng, x):
    order = list(range(len(x)))
    rng.shuffle(order)
    return order, x[order[0]]


@pytest.mark.parametrize("make", KINDS)
@programs.each
def test_programs(f, make):
    check_stream(f, make, X)


def handed_on(rng, x):
    earlier = np.random.default_rng(99)
    for k in range(len(x)):
        later = np.random.default_rng(k)
        x[k] = earlier.random() - later.random()
        earlier = later
    return earlier.random()


def collected(rng, x):
    return [own.random() for own in [np.random.default_rng(k) for k in range(len(x))]]


def chosen(rng, x):
    own = np.random.default_rng(1) if x[0] > rng.random() * 3 else rng
    return own.random(), own.beta(1, 2)


def made_on_demand(rng, x):
    own = None
    for k in range(len(x)):
        if own is None:
            own = np.random.default_rng(k)
        x[k] = own.random()
    return x


@pytest.mark.parametrize("f", [handed_on, collected, chosen, made_on_demand])
def test_which_generator_is_meant_is_right_or_refused(f):
    try:
        check_stream(f, np.random.default_rng, X)
    except jitgrad.TraceError as error:
        assert error.location.file == __file__


def test_globals_attributes_and_the_shared_state():
    model = types.SimpleNamespace(rng=None)

    def f(seed):
        first = np.random.rand(), standard_normal(2), np.random.ranf(), np.random.randint(9)
        np.random.seed(seed)
        return first, np.random.randn(3), model.rng.normal(), np.random.default_rng(seed).random()

    outcomes = []
    for function in (f, compiled := jitgrad.jit(f)):
        np.random.seed(0)
        for seed in (100, 200, 300):
            model.rng = np.random.default_rng(seed + 1)
            outcomes.append((function(seed), np.random.randn(), model.rng.random()))
    assert_same(outcomes[3:], outcomes[:3])
    assert compiled.cache_info().traces == 1


def test_an_unseeded_generator_is_fresh_on_each_call():
    f = jitgrad.jit(lambda: np.random.default_rng().random())
    assert f() != f()


@pytest.mark.parametrize("make", KINDS)
def test_the_backward_pass_draws_nothing(make):
    def f(w, rng):
        total = level = 0.0
        for k in range(len(w)):
            total += np.sin(rng.normal(w[k], 2.0, 3)).sum()
        for k in range(len(w)):
            level = np.tanh(level + w[k] * (rng.laplace() if rng.random() < 0.5 else 1.0))
        return total + level

    gradient = jitgrad.grad(f)(X, ours := make(3))
    f(X, theirs := make(3))
    np.testing.assert_equal(state_of(ours), state_of(theirs))
    assert_same(gradient, jitgrad.grad(lambda w: f(w, make(3)))(X))
    check_gradient(lambda w: f(w, make(3)), X)


def loss_of(call):
    return defined(f"def f(x): return np.sin(np.random.default_rng(1).{call}).sum()")["f"]


@pytest.mark.parametrize(
    "call",
    calls_in("""
        normal(x, x[0]); uniform(-x[1], x); exponential(x); lognormal(x[0], x / 9); gamma(2.0, x); laplace(x, x)
        logistic(x[2], x[3]); gumbel(x, 2 * x); rayleigh(x[0], 5); multivariate_normal(x, np.eye(12), 2); choice(x, 20)
        multivariate_normal(x, np.diag(x) + x[0], method="cholesky"); permutation(x)[:5]; permuted(x)[:5]
    """),
)
def test_location_and_scale_have_derivatives(call):
    check_gradient(loss_of(call), X)


@pytest.mark.parametrize(
    "call",
    calls_in("""
        gamma(x); beta(x, 1); vonmises(x, 1); dirichlet(x); multivariate_normal(x, np.diag(x)); poisson(x) * x
        binomial(5, x / 9); choice(x, p=x / x.sum()); multinomial(3, x / 99)
    """),
)
def test_other_parameters_have_none(call):
    with pytest.raises(
        jitgrad.TraceError, match=f"`random.{'.*' if 'gamma' in call else call[:4]}.*` has no derivative"
    ):
        jitgrad.grad(loss_of(call))(X)


def test_stop_gradient_lets_a_discrete_draw_through():
    f = jitgrad.grad(lambda x: (np.random.default_rng(1).poisson(jitgrad.stop_gradient(x)) * x).sum())
    assert_same(f(X), np.random.default_rng(1).poisson(X) * 1.0)


@pytest.mark.parametrize(
    "call",
    calls_in("""
        normal(0, -s); normal(0, -0.0 * x); lognormal(0, -x); gamma(-s); uniform(s, 0); uniform(0, s * np.inf)
        normal(x, size=3); normal(x[None], size=12); random(-len(x)); integers(int(s) - 1); integers(5, int(s))
        beta(-s, 1); choice(x[:0]); choice(x, 20, False); choice(x, p=x); random(dtype=int); normal(1j)
    """),
)
def test_bad_parameters_raise_numpys_errors_and_draw_nothing(call):
    f, rng = making([call]), np.random.default_rng(0)
    with pytest.raises((ValueError, TypeError, OverflowError)) as expected:
        f(rng, X, 1.25)
    with pytest.raises(expected.type):
        jitgrad.jit(f)(rng, X, 1.25)
    assert rng.random() == np.random.default_rng(0).random()


def test_reading_the_state_is_refused():
    with pytest.raises(jitgrad.TraceError, match="state of a random generator"):
        jitgrad.jit(lambda rng: (rng.random(), rng.bit_generator.state))(np.random.default_rng(0))


def in_threads(*jobs):
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


def test_threads_that_share_generators_lose_no_draw():
    @jitgrad.jit
    def fill(out, first, second):
        for k in range(out.shape[1]):
            out[0, k] = first.random()
            if k % 1000 == 0:
                out[1, k] = second.random()

    a, b, outs = np.random.default_rng(0), np.random.default_rng(1), np.zeros((3, 2, 300_000))
    fill(outs[0].copy(), copy.deepcopy(a), copy.deepcopy(b))
    in_threads(lambda: fill(outs[0], a, b), lambda: fill(outs[1], b, a), lambda: a.random(out=outs[2, 0]))
    drawn = np.sort(np.concatenate([outs[0, 0], outs[1, 1, ::1000], outs[2, 0]]))
    np.testing.assert_array_equal(drawn, np.sort(np.random.default_rng(0).random(len(drawn))))


def test_the_lock_is_free_during_a_callback_and_after_an_error():
    rng = np.random.default_rng(0)

    def draw_elsewhere():
        in_threads(rng.random)

    @jitgrad.jit
    def f(x):
        rng.random()
        jitgrad.callback(draw_elsewhere, None)
        return x[int(rng.random() + 50)]

    with pytest.raises(IndexError):
        f(X)
    draw_elsewhere()
    assert rng.random() == np.random.default_rng(0).random(5)[-1]


def test_importing_jitgrad_leaves_numpy_random_alone():
    subprocess.run([sys.executable, "-c", "import sys, jitgrad; assert 'numpy.random' not in sys.modules"], check=True)
