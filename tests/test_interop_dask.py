"""Sums over partitions, on a cluster of two processes on the loopback interface."""

import gc
import os
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from checks import assert_same, defined
from distributed import Client, LocalCluster, wait
from scipy import optimize

import jitgrad
from jitgrad.interop.dask import summed_value_and_grad

X = np.random.default_rng(0).normal(size=(120, 3))
Y = np.sin(X).sum(axis=1)
W = np.array([0.5, -1.0, 2.0])

# As in a notebook, the workers can neither import these nor read their source.
NOTEBOOK = defined("""
    import dataclasses

    def squares(w, x, y, ridge=0.0):
        y -= x @ w
        return np.sum(y**2) + ridge * len(x) * np.sum(w**2)

    @dataclasses.dataclass
    class Model:
        weights: dict
        bias: float

        def hinge(self, row):
            score = row @ self.weights["w"] + self.bias
            return score if score > 0 else 0.0

    def hinges(model, x):
        return sum(model.hinge(row) for row in x)
""")
squares = NOTEBOOK["squares"]


def by_hand(w, x=X, y=Y):
    return np.sum((x @ w - y) ** 2), 2 * x.T @ (x @ w - y)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
        yield client


def with_unknown_rows(array):
    return da.from_array(array, 40).map_blocks(np.copy, chunks=((np.nan,) * 3, *array.shape[1:]))


DATA = {
    "dask arrays": lambda _: (da.from_array(X, (50, 2)), da.from_array(Y, 7)),
    "a dask array and a local one": lambda _: (X, da.from_array(Y, 50)),
    "local arrays": lambda _: (X, Y),
    "unknown numbers of rows": lambda _: (with_unknown_rows(X), with_unknown_rows(Y)),
    "an empty partition": lambda _: (da.from_array(X, ((60, 0, 60), 3)), Y),
    "futures": lambda client: (client.scatter(np.split(X, 3)), client.scatter(np.split(Y, 3))),
    "delayed objects": lambda _: ([dask.delayed(np.copy)(part) for part in np.split(X, 3)], np.split(Y, 3)),
}


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_each_kind_of_data(client, data):
    total = summed_value_and_grad(squares, *data(client))
    for w in (W, -W):
        assert_same(total(w), by_hand(w))


def test_minimize_finds_the_ridge_solution(client):
    total = summed_value_and_grad(squares, da.from_array(X, (30, 3)), Y, client=client)
    found = optimize.minimize(total, np.zeros(3), args=(0.1,), jac=True, tol=1e-8)
    np.testing.assert_allclose(found.x, np.linalg.solve(X.T @ X + 12 * np.eye(3), X.T @ Y), rtol=1e-8)
    assert total(found.x, ridge=0.1)[0] == found.fun


def test_nested_parameters_with_a_method_that_branches(client):
    model = NOTEBOOK["Model"]({"w": W, "unused": np.ones(2, "f4")}, 0.25)
    total = summed_value_and_grad(NOTEBOOK["hinges"], X)
    total(total(total(model)[1])[1])
    assert len(total.sent) == 1
    value, gradient = total(model)
    active = X[X @ W + 0.25 > 0]
    assert type(gradient) is type(model)
    assert_same(
        (value, gradient.weights, gradient.bias),
        (np.sum(active @ W + 0.25), {"w": active.sum(axis=0), "unused": np.zeros(2, "f4")}, float(len(active))),
    )


def test_large_parameters(client):
    w = np.linspace(0, 1, 100_000)
    total = summed_value_and_grad(defined("f = lambda w, scale: scale * (w @ w)")["f"], [1.0, 2.0])
    assert_same(total(w), (3 * (w @ w), 6 * w))


def test_terms_are_added_in_the_order_of_the_partitions(client):
    terms = [1e16, 1.0, -1e16, 3.0, 1e16, 1.0, -1e16, 0.5]
    total = summed_value_and_grad(defined("f = lambda w, term: w * term")["f"], terms)
    assert {total(1.0) for _ in range(5)} == {(np.cumsum(terms)[-1],) * 2}


STATE = defined(
    """
    def traces_and_bytes_received(dask_worker):
        functions = {f._jitgrad: f for f in gc.get_objects() if type(f) is jitgrad.Function}.values()
        received = sum(entry["total"] for entry in dask_worker.transfer_incoming_log)
        return sum(function.cache_info().traces for function in functions), received
    """,
    gc=gc,
    jitgrad=jitgrad,
)["traces_and_bytes_received"]


def test_later_calls_neither_trace_nor_move_data(client):
    x = da.random.default_rng(0).normal(size=(800_000, 3), chunks=(200_000, 3))
    total = summed_value_and_grad(defined("f = lambda w, x: np.sum((x @ w) ** 2)")["f"], x)
    wait(total.partitions)
    start = np.array([*client.run(STATE).values()])
    for _ in range(10):
        total(W)
    warm = np.array([*client.run(STATE).values()])
    for k in range(20):
        total(W + k)
    end = np.array([*client.run(STATE).values()])
    assert max(end[:, 0] - start[:, 0]) == 1
    assert sum(end[:, 1] - warm[:, 1]) < x.nbytes  # Dask may move one partition to an idle worker.


def test_an_error_on_a_worker_reaches_the_caller(client):
    total = summed_value_and_grad(squares, X, Y)
    with pytest.raises(ValueError, match="shape|dimension|mismatch"):
        total(np.zeros(4))
    with pytest.raises(TypeError, match="cannot differentiate with respect to a value of type int64"):
        total(np.arange(3))
    assert_same(total(W), by_hand(W))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((X, Y[1:]), ValueError, r"same number of rows, but have \[120, 119\]"),
        (([X, X], [Y]), ValueError, r"one number of partitions.*\[2, 1\]"),
        (([],), ValueError, "at least 1"),
        ((), ValueError, "at least 1"),
        ((X, 0.1), TypeError, "cannot split a float"),
    ],
)
def test_data_that_do_not_fit_together(client, data, error, message):
    with pytest.raises(error, match=message):
        summed_value_and_grad(squares, *data)


def fatal_once(fuse):
    """A loss that ends the first worker to run it after the file has been made."""
    source = """
        def end_process():
            try:
                fuse.unlink()
            except FileNotFoundError:
                return
            os._exit(1)

        def loss(w, x, y):
            jitgrad.callback(end_process, None)
            return squares(w, x, y)
    """
    return defined(source, fuse=fuse, os=os, jitgrad=jitgrad, squares=squares)["loss"]


def test_partitions_that_are_lost_in_a_call_are_computed_again(client, tmp_path):
    total = summed_value_and_grad(fatal_once(tmp_path / "fuse"), da.from_array(X, (20, 3)), Y)
    assert_same(total(W), by_hand(W))
    workers = set(client.nthreads())
    (tmp_path / "fuse").touch()
    for w in (2 * W, 3 * W):
        assert_same(total(w), by_hand(w))
    assert workers - set(client.nthreads())


def test_a_scattered_partition_that_is_lost_in_a_call_is_an_error(client):
    source = """
        def loss(w, x):
            if len(x) == 7:
                jitgrad.callback(os._exit, None, 1)
            return np.sum(x @ w)
    """
    total = summed_value_and_grad(defined(source, os=os, jitgrad=jitgrad)["loss"], [X, client.scatter(X[:7])])
    for _ in range(2):
        with pytest.raises(jitgrad.JitgradError, match="lost with its worker"):
            total(W)


def test_dask_is_imported_only_on_request_and_its_absence_is_explained():
    script = (
        "import sys, jitgrad; assert not {'dask', 'distributed'} & set(sys.modules); "
        "sys.modules['dask'] = None; import jitgrad.interop.dask"
    )
    assert (
        'pip install ".[dask]"' in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
