"""Time one gradient through each interface, small and large, and a cold and a warm start. Prints Markdown tables.

The function is Rosenbrock's. An overhead is the time less that of the direct call, `grad(f)(x)`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numba
import numpy as np
import torch
from distributed import Client, LocalCluster
from scipy import optimize
from timing import seconds_per_call
from workloads.rosenbrock import loss, torch_loss

import jitgrad
from jitgrad.interop.dask import summed_value_and_grad
from jitgrad.interop.torch import to_torch

SIZES = (10, 1_000_000)
DIRECT = "`grad(f)(x)`"
START = "import jitgrad, workloads.rosenbrock as w; jitgrad.grad(w.loss)(*w.inputs('small'))"


class Model:
    def __init__(self):
        self.weight = 2.0

    @jitgrad.grad(argnums=1)
    def gradient(self, x):
        return self.weight * loss(x)


def nested_loss(params):
    return params["scale"] * loss(params["x"])


def timed(call):
    call()
    return seconds_per_call(call)


def python_times(x):
    gradient, by_keyword, by_stride = (jitgrad.grad(loss) for _ in range(3))
    both, nested, model = jitgrad.value_and_grad(loss), jitgrad.grad(nested_loss), Model()
    strided, params = np.repeat(x, 2)[::2], {"x": x, "scale": 2.0}
    flat, unravel = jitgrad.ravel(params)
    unravelling = jitgrad.grad(lambda v: nested_loss(unravel(v)))
    yield DIRECT, timed(lambda: gradient(x))
    yield "`value_and_grad(f)(x)`", timed(lambda: both(x))
    yield "`grad(f)(x=x)`", timed(lambda: by_keyword(x=x))
    yield "`grad(f)(x[::2])`", timed(lambda: by_stride(strided))
    yield "a dict of an array and a float", timed(lambda: nested(params))
    yield "a method that reads an attribute", timed(lambda: model.gradient(x))
    yield "that dict as a vector, with `unravel` inside `grad`", timed(lambda: unravelling(flat))
    yield "the same, with `unravel` and `ravel` around `grad`", timed(lambda: jitgrad.ravel(nested(unravel(flat))))


def numba_times(x):
    copy, gradient, calls = numba.njit(lambda x: x.copy()), jitgrad.grad(loss), 1 + 10_000 // len(x)

    @numba.njit
    def repeat(x):
        return [gradient(x)[0] for _ in range(calls)][-1]

    yield "`grad(f)(x)` within `@numba.njit`", timed(lambda: repeat(x)) / calls
    yield "for scale, `numba.njit(lambda x: x.copy())(x)`", timed(lambda: copy(x))


def scipy_times(x):
    both = jitgrad.value_and_grad(loss)

    def minimize():
        return optimize.minimize(both, x, jac=True, method="L-BFGS-B", options={"maxiter": 20})

    yield "an evaluation in `minimize`, with L-BFGS-B's own work", timed(minimize) / minimize().nfev


def torch_times(x):
    tensor, wrapped = torch.tensor(x, requires_grad=True), to_torch(loss)
    yield "`to_torch(f)`, forward and backward", timed(lambda: torch.autograd.grad(wrapped(tensor), tensor))
    yield "for scale, the same in eager PyTorch", timed(lambda: torch.autograd.grad(torch_loss(tensor), tensor))


def dask_times(x):
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster):
        total = summed_value_and_grad(lambda x, weight: weight * loss(x), [2.0])
        yield "Dask, with one partition in another process", timed(lambda: total(x))


INTERFACES = (python_times, numba_times, scipy_times, torch_times, dask_times)


def spelt(seconds):
    unit, name = next(pair for pair in ((1e-3, "ms"), (1e-6, "µs"), (0, "ns")) if abs(seconds) >= pair[0])
    return f"{seconds / (unit or 1e-9):.3g} {name}"


def print_calls():
    inputs = [np.linspace(-1, 1, size) for size in SIZES]
    columns = [dict(row for times in INTERFACES for row in times(x)) for x in inputs]
    print("| call |", *(f"{size:,} variables | overhead |" for size in SIZES))
    print("|---|" + "--:|--:|" * len(SIZES))
    for name in columns[0]:
        has_overhead = name != DIRECT and not name.startswith("for scale")
        cells = (f"{spelt(times[name])} | {spelt(times[name] - times[DIRECT]) * has_overhead} |" for times in columns)
        print(f"| {name} |", *cells)


def seconds_added_by(statement):
    script = f"import numba, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(7))


def print_starts():
    print("| start | time |\n|---|--:|")
    for statement in ("import jitgrad", "from jitgrad import grad"):
        print(f"| `{statement}`, after `import numba` | {spelt(seconds_added_by(statement))} |")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            start, environment = time.perf_counter(), os.environ | {"JITGRAD_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", START], cwd=Path(__file__).parent, env=environment, check=True)
            print(f"| a new process to its first gradient, with {state} cache | {time.perf_counter() - start:.2f} s |")


if __name__ == "__main__":
    print_calls()
    print()
    print_starts()
