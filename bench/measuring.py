"""Take every figure of one workload, as plain data in seconds and bytes.

Each tool has one process, and jitgrad and JAX a second for the warm start. The inputs are made once and
read from files, as making them takes time and memory, and may warm up Numba.
"""

import ast
import importlib
import inspect
import pickle
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from processes import apart
from timing import seconds_per_call
from tools import TOOLS, leaves

SIZES = ("small", "large")
WORKLOADS = sorted(path.stem for path in Path(__file__).with_name("workloads").glob("*.py"))
CHECKED_SEED, COMPILED_SEED = 0, 1  # They differ, so that no value can be baked into the compiled code.


class Measurement(NamedTuple):
    first_call: float
    steady: float
    gradient: np.ndarray


def agrees(gradient, reference):
    tolerance = 1e-3 if reference.dtype == np.float32 else 1e-7
    is_alike = (gradient.shape, gradient.dtype) == (reference.shape, reference.dtype)
    return is_alike and np.linalg.norm(gradient - reference) <= tolerance * np.linalg.norm(reference)


def import_workload(name):
    return importlib.import_module(f"workloads.{name}")


def write_inputs(workload, folder):
    for size in SIZES:
        for seed in (CHECKED_SEED, COMPILED_SEED):
            (folder / f"{size}{seed}").write_bytes(pickle.dumps(workload.inputs(size, seed)))


def read_inputs(folder, size, seed):
    with (folder / f"{size}{seed}").open("rb") as file:
        return pickle.load(file)


def peak_rss():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_rss():
    """Return the present level, or None on a system that cannot forget an earlier peak."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return peak_rss()


def set_up(tool, name, folder):
    # The workload comes first, so that what it imports costs each tool the same.
    workload = import_workload(name)
    return TOOLS[tool](workload, read_inputs(folder, "small", COMPILED_SEED)[0])


def measure_size(gradient, convert, folder, size):
    other = convert(read_inputs(folder, size, COMPILED_SEED))
    level = reset_peak_rss()
    figures = {"first_call": seconds_per_call(lambda: gradient(*other), once=True)}
    if level:
        gradient(*other)  # Buffers that the first call left behind count too.
        peak = peak_rss()
        figures |= {"memory_growth": peak - level, "memory_total": peak}
    args = convert(read_inputs(folder, size, CHECKED_SEED))
    kept = gradient(*args)  # Before the timing, as shapes that depend on the seed make JAX compile again.
    figures["steady"] = seconds_per_call(lambda: gradient(*args))
    gradient(*other)  # A later call must not overwrite an earlier result.
    return figures | {"gradient": np.concatenate([np.ravel(np.asarray(leaf)) for leaf in leaves(kept)])}


def measure_forward(loss, args):
    """The times of serial Numba and of value_and_grad, if the loss has a loop and Numba can compile it."""
    import numba

    import jitgrad

    if not any(isinstance(node, ast.For | ast.While) for node in ast.walk(ast.parse(inspect.getsource(loss)))):
        return {}
    forward, both = numba.njit(loss), jitgrad.value_and_grad(loss)
    try:
        forward(*args)
    except Exception:  # Numba refuses with errors of several unrelated classes.
        return {}
    both(*args)
    return {"njit": seconds_per_call(lambda: forward(*args)), "value_and_grad": seconds_per_call(lambda: both(*args))}


def measure_tool(tool, name, folder):
    gradient, convert = set_up(tool, name, folder)
    found = {size: measure_size(gradient, convert, folder, size) for size in SIZES}
    if tool == "jitgrad":  # Last, so that Numba's work is in no other figure.
        for size in SIZES:
            found[size] |= measure_forward(import_workload(name).loss, read_inputs(folder, size, CHECKED_SEED))
    return found


def time_of_first_gradient(tool, name, folder):
    gradient, convert = set_up(tool, name, folder)
    gradient(*convert(read_inputs(folder, "small", CHECKED_SEED)))
    return time.time()  # The one clock that two processes are sure to share.


def run_tool(tool, name, folder):
    cache = folder / tool
    try:
        found = apart(measure_tool, tool, name, folder, cache=cache)
        if tool in ("jitgrad", "jax"):
            start = time.time()
            found["small"]["warm_start"] = apart(time_of_first_gradient, tool, name, folder, cache=cache) - start
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        return {size: {"fault": "failed", "reason": reason} for size in SIZES}
    return found


def checked(figures, reference):
    if "fault" in figures:
        return figures
    if "fault" in reference:
        return {"fault": "unchecked", "reason": "JAX gave no reference"}
    if not agrees(figures["gradient"], reference["gradient"]):
        return {"fault": "wrong", "reason": "the gradient differs from JAX's"}
    return {key: value for key, value in figures.items() if key != "gradient"}


def measure_workload(name, peers):
    """Figures by tool and size. Where a tool has no right answer, they hold only `fault` and `reason`."""
    workload = import_workload(name)
    peers = [peer for peer in peers if hasattr(workload, "torch_loss") or not peer.startswith("torch")]
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(workload, Path(folder))
        runs = {tool: run_tool(tool, name, Path(folder)) for tool in dict.fromkeys(["jitgrad", "jax", *peers])}
    return {tool: {size: checked(run[size], runs["jax"][size]) for size in SIZES} for tool, run in runs.items()}


def best_peer(tools, size):
    """Its name and its time over jitgrad's; None for what there is no right answer to tell."""
    times = {tool: sizes[size]["steady"] for tool, sizes in tools.items() if "steady" in sizes[size]}
    ours = times.pop("jitgrad", None)
    best = min(times, key=times.get, default=None)
    return best, times[best] / ours if best and ours else None
