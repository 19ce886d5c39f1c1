"""Transformed functions in other processes, also where those cannot read the source."""

import copy
import functools
import multiprocessing
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
from checks import assert_same, sample

import jitgrad


def huber(x):
    total = 0.0
    for value in x:
        total += value**2 / 2 if abs(value) < 0.5 else abs(value) / 2 - 0.125
    return total


def scaled_huber(scale, x):
    return scale * huber(x)


@jitgrad.grad
def decorated(x):
    return huber(x)


class Model:
    scale = 3.0

    @jitgrad.grad(argnums=1)
    def slope(self, x):
        return self.scale * huber(x)


def test_a_decorated_function_goes_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_copy_is_the_function_itself():
    gradient = jitgrad.grad(huber)
    assert copy.copy(gradient) is gradient and copy.deepcopy([gradient])[0] is gradient


def test_options_methods_and_nesting_survive():
    x, scale = sample(12), 3.0
    for function in (
        jitgrad.grad(lambda x: scale * huber(x), memory_limit=10**6),
        Model().slope,
        jitgrad.jit(jitgrad.grad(functools.partial(scaled_huber, 3.0))),
    ):
        loaded = pickle.loads(pickle.dumps(function))
        assert loaded.__name__ == function.__name__ and loaded._jitgrad.options == function._jitgrad.options
        assert_same(loaded(x), 3 * np.clip(x, -0.5, 0.5))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_multiprocessing(method):
    rows = sample(3, 12)
    with multiprocessing.get_context(method).Pool(1) as pool:
        for function in (decorated, jitgrad.grad(huber)):
            assert_same(np.array(pool.map(function, rows)), np.clip(rows, -0.5, 0.5))


def test_joblib():
    rows, gradient = sample(3, 12), jitgrad.grad(lambda x: huber(x))
    assert_same(np.array(joblib.Parallel(2)(map(joblib.delayed(gradient), rows))), np.clip(rows, -0.5, 0.5))


SCRIPT = """
import pickle, sys
import jitgrad

PASSWORD = "not for sharing"
LIMIT = 0.5

def clipped(value):
    if value > LIMIT:
        return LIMIT
    return value

@jitgrad.jit
def power(x, times):
    return x if times == 1 else x * power(x, times - 1)

@jitgrad.grad
def slope(x):
    "The slope."
    return power(clipped(x), 3)

sys.stdout.buffer.write(pickle.dumps(slope))
"""


def test_a_script_sends_the_source_of_its_functions_and_no_other(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    sent = subprocess.run([sys.executable, script], capture_output=True, check=True).stdout
    script.unlink()
    assert b"not for sharing" not in sent
    slope = pickle.loads(pickle.dumps(pickle.loads(sent)))
    assert (slope(0.25), slope(0.75), slope.__doc__) == (3 * 0.25**2, 0.0, "The slope.")


class Spring:
    def __init__(self):
        self.stiffness, self.force = 2.0, jitgrad.grad(self.energy)

    def energy(self, x):
        return self.stiffness * x


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_the_transformation_of_a_method_follows_its_object(copied):
    twin = copied(spring := Spring())
    twin.stiffness = 5.0
    assert (spring.force(1.0), twin.force(1.0), copied(twin.force)(1.0)) == (2.0, 5.0, 5.0)
