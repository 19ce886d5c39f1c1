"""`print` and `callback` happen once per call, in order, and never in the backward pass."""

import dataclasses
import sys

import numpy as np
import pytest
import scipy.special
from checks import assert_same, sample

import jitgrad


@dataclasses.dataclass
class Point:
    x: float
    y: np.ndarray


def chatty(x, label):
    level, seen = 0.0, []
    for k in range(len(x)):
        level = np.tanh(level + x[k] * x[k - 1])
        seen.append(k * 0.5)
        if level > 0:
            print(f"{label} {k}: {level:.3f}", x[:2], [x[k], k], sep="|")
    print({"seen": seen}, Point(x[0] * 1j, x > 0), "%5.2f" % level, range(len(x)), x.astype(np.float32)[0])  # noqa: UP031
    print("done", file=sys.stderr)
    return level


@pytest.mark.parametrize("transform", [jitgrad.jit, jitgrad.grad])
def test_print_writes_what_python_writes(transform, capsys):
    compiled = transform(chatty)
    for x in (sample(12), sample(15, seed=3)):
        chatty(x, "step")
        expected = capsys.readouterr()
        compiled(x, "step")
        assert capsys.readouterr() == expected


def test_a_large_independent_loop_prints_in_order(capsys):
    @jitgrad.grad
    def f(x):
        total = 0.0
        for k in range(len(x)):
            total += np.sin(x[k]).sum()
            print(k)
        return total

    assert_same(f(x := sample(300, 4000)), np.cos(x))
    assert capsys.readouterr().out.split() == list(map(str, range(300)))


def test_a_callback_runs_once_and_gives_containers():
    calls = []

    def outside(x, scale):
        calls.append(x)
        return {"value": scipy.special.airy(x)[0] * scale, "both": (len(x), x[0] * 1j)}

    @jitgrad.grad
    def f(w, x):
        found = jitgrad.callback(outside, {"value": x, "both": (0, 0j)}, x * 2, scale=3.0)
        return (w * found["value"]).sum() * found["both"][0] * found["both"][1].imag

    for count, x in enumerate([sample(20), sample(30), sample(30, seed=1)], 1):
        assert_same(f(x + 1, x), 3 * scipy.special.airy(2 * x)[0] * len(x) * 2 * x[0])
        assert len(calls) == count
    assert_same(calls[0], sample(20) * 2)
    assert f.cache_info().traces == 1


def test_a_function_defined_inside_can_be_called_back():
    log = []

    @jitgrad.jit
    def f(x):
        scale = x.sum()

        def note(value, offset=1):
            log.append(value + offset)

        for value in x:
            jitgrad.callback(note, None, value)
        return jitgrad.callback(lambda v: scipy.special.airy(v * scale)[1], x, x)

    x = sample(12)
    assert_same(f(x), scipy.special.airy(x * x.sum())[1])
    f(x)
    assert_same(log, [*(x + 1)] * 2)
    assert f.cache_info().traces == 1


def test_faults_in_a_callback_name_the_line():
    def picky(x):
        if x[0] > 0:
            raise KeyError("positive")
        return x[1:] if x[1] > 0 else x

    f = jitgrad.jit(lambda x: jitgrad.callback(picky, x, x))
    with pytest.raises(KeyError) as caught:
        f(np.ones(3))
    assert "test_host_calls.py" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match=r"gave shape \(2,\), where \(3,\) was declared"):
        f(np.array([-1.0, 1, 1]))
    assert_same(f(-np.ones(3)), -np.ones(3))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Point(1.0, x)])
def test_a_callback_has_no_derivative(wrap):
    def outside(given):
        return np.sum(getattr(given, "y", given))

    with pytest.raises(jitgrad.TraceError, match="`callback outside` has no derivative"):
        jitgrad.grad(lambda x: jitgrad.callback(outside, 0.0, x))(wrap(sample(3)))


def test_a_callback_may_call_its_caller():
    @jitgrad.jit
    def f(x, depth):
        return np.sin(x).cumsum() + jitgrad.callback(lambda y, d: f(y, d - 1) if d > 20 else y, x, x, depth)

    assert_same(f(x := sample(100), 22), 3 * np.sin(x).cumsum() + x)
