"""Test the CUDA back end on a GPU, then time it beside JAX and torch.compile. It needs about eight minutes.

    python bench/gpu.py                            the tests, compute-sanitizer if it is there, and the table
    python bench/gpu.py rosenbrock mlp             only those rows of the table
    NUMBA_ENABLE_CUDASIM=1 python bench/gpu.py ... a rehearsal without a GPU, at the small size

Every tool gets inputs that are on the GPU already, and is timed until its result is ready.
"""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from measuring import agrees, import_workload
from processes import apart
from timing import seconds_per_call
from tools import leaves, with_jax

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # The checkout need not be installed.
IS_REHEARSAL = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
WORKLOADS = "rosenbrock monte_carlo_barrier heat_2d logistic_regression image_denoising mlp lennard_jones_pairs".split()
TEST_SECONDS, SANITIZER_SECONDS, LAST_START = 150, 45, 390


def mapped(convert, tree):
    if isinstance(tree, dict):
        return {key: mapped(convert, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(mapped(convert, item) for item in tree)
    return convert(tree) if isinstance(tree, np.ndarray) else tree


def with_jitgrad(workload, args):
    import jitgrad

    if IS_REHEARSAL:
        sys.setswitchinterval(1e-5)  # The simulator waits for its threads by spinning.
    else:
        import cupy

        args = mapped(cupy.asarray, args)
    gradient = jitgrad.grad(workload.loss, device="cuda")
    return lambda: gradient(*args), np.asarray if IS_REHEARSAL else cupy.asnumpy


def with_jax_on_gpu(workload, args):
    gradient, convert = with_jax(workload, args[0])
    import jax

    assert IS_REHEARSAL or jax.default_backend() == "gpu", "JAX has no GPU"
    jax.config.update("jax_default_matmul_precision", "highest")  # As the others do not round to TF32 either.
    args = convert(args)
    return lambda: gradient(*args), np.asarray


def with_torch(workload, args):
    import torch

    params, *data = mapped(lambda x: torch.tensor(x, device="cpu" if IS_REHEARSAL else "cuda"), args)
    wanted, loss = [leaf.requires_grad_() for leaf in leaves(params)], torch.compile(workload.torch_loss, dynamic=False)

    def call():
        with wanted[0].device:
            gradients = torch.autograd.grad(loss(params, *data), wanted)
        if not IS_REHEARSAL:
            torch.cuda.synchronize()
        return gradients

    return call, lambda x: x.cpu().numpy()


def with_copy(workload, args):
    """The least time in which the gradient's bytes can be read and written."""
    import cupy

    source = cupy.asarray(np.concatenate(leaves(args[0]), None))
    return lambda: (source.copy(), cupy.cuda.get_current_stream().synchronize())[0], cupy.asnumpy


TOOLS = {"jitgrad": with_jitgrad, "jax": with_jax_on_gpu, "torch.compile": with_torch, "copy": with_copy}


def measure(tool, name, size):
    workload = import_workload(name)
    call, to_host = TOOLS[tool](workload, workload.inputs(size))
    for _ in range(4):
        result = call()
    stride = 97 if size == "huge" else 1  # A sample, since the whole would take long to send back.
    return seconds_per_call(call), np.concatenate([to_host(leaf) for leaf in leaves(result)], None)[::stride]


def row(name, size):
    """The best peer's time over jitgrad's. None if either is missing, or the gradients differ."""
    tools = ["jitgrad", "jax"]
    tools += ["torch.compile"] * (hasattr(import_workload(name), "torch_loss") and size == "huge")
    tools += ["copy"] * (name in ("rosenbrock", "image_denoising") and size == "huge" and not IS_REHEARSAL)
    seconds, gradients, cells = {}, {}, dict.fromkeys(TOOLS, "–")
    for tool in tools:
        try:
            seconds[tool], gradients[tool] = apart(measure, tool, name, "small" if IS_REHEARSAL else size)
            cells[tool] = f"{seconds[tool] * 1e6:.0f}"
        except Exception:  # Time on a card is scarce, so the other cells are still measured.
            traceback.print_exc()
            cells[tool] = "failed"
    peers = [tool for tool in ("jax", "torch.compile") if tool in seconds]
    ratio, verdict = None, "–"
    if peers and "jitgrad" in seconds:
        if agrees(gradients["jitgrad"], gradients[peers[0]]):
            ratio = min(seconds[tool] for tool in peers) / seconds["jitgrad"]
        verdict = f"{ratio:.2f}" if ratio else "wrong"
    print(f"| {name} ({size}) |", " | ".join(cells.values()), f"| {verdict} |", flush=True)
    return ratio


def passes(command, seconds):
    environment = os.environ | {"JITGRAD_TEST_GPU": "1" * (not IS_REHEARSAL), "PYTHONPATH": str(ROOT)}
    environment.pop("NUMBA_ENABLE_CUDASIM", None)
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        for stop, patience in ((signal.SIGINT, seconds), (signal.SIGKILL, 10)):  # The first lets pytest report.
            try:
                return process.wait(patience) == 0
            except subprocess.TimeoutExpired:
                print(f"{command[0]} had not ended after {patience} s", flush=True)
                os.killpg(process.pid, stop)
    return False


def run_tests():
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/test_cuda.py"]
    is_clean = passes([*pytest, "--numprocesses=logical", "--maxprocesses=8", "--dist=worksteal"], TEST_SECONDS)
    if IS_REHEARSAL or not shutil.which("compute-sanitizer"):
        print("compute-sanitizer was not run")
        return is_clean
    # CuPy asks a card for every attribute, also those that it lacks.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    return (
        passes([*sanitizer, *pytest, "-k", "test_program and (stencil or sums or tapes)"], SANITIZER_SECONDS)
        and is_clean
    )


def main():
    start, names = time.monotonic(), sys.argv[1:]
    is_clean = bool(names) or run_tests()
    print("\n| workload |", " | ".join(f"{tool} (µs)" for tool in TOOLS), "| best peer / jitgrad |\n|---|" + "--:|" * 5)
    small, ratios = row("rosenbrock", "small"), []
    for name in names or WORKLOADS:
        if time.monotonic() - start < LAST_START:
            ratios.append(row(name, "huge"))
        else:
            print(f"| {name} | no time was left | | | | |")
    if None in (small, *ratios):
        sys.exit("a gradient is missing, or differs from a peer's")
    print(f"| geometric mean of {len(ratios)} huge | | | | | {statistics.geometric_mean(ratios):.2f} |")
    sys.exit(0 if is_clean else "the tests failed")


if __name__ == "__main__":
    main()
