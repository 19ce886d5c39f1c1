"""Time the part of a gradient that no implementation can avoid, for the large workloads where that is most of it."""

import numba
import numpy as np
from measuring import import_workload
from processes import apart
from timing import seconds_per_call


def products(shapes, dtype):
    """Each product of the forward pass, by NumPy's BLAS, and the one or two that its derivative needs."""
    calls = []
    for batch, m, k, n, needs_left in shapes:
        a, b, c = (np.ones((*batch, *shape), dtype) for shape in ((m, k), (k, n), (m, n)))
        calls += [(a, b, c.copy()), (a.mT, c, b.copy()), *[(c, b.mT, a.copy())] * needs_left]
    return lambda: [np.matmul(*call) for call in calls]


def mlp(workload, args):
    layers = [(784, 512), (512, 256), (256, 10)]
    return products([((), 1024, *layer, k > 0) for k, layer in enumerate(layers)], np.float32)


def attention(workload, args):
    return products([*[((), 1024, 128, 128, True)] * 4, ((32,), 128, 32, 128, True), ((32,), 128, 128, 32, True)], "f4")


def rosenbrock(workload, args):
    """Read the argument and write the result, on every core."""
    out = np.empty_like(args[0])

    @numba.njit(parallel=True)
    def double(x, out):
        for i in numba.prange(len(x)):
            out[i] = 2 * x[i]

    return lambda: double(args[0], out)


def crank_nicolson(workload, args):
    """Each step waits for a division. The backward pass has the same chain, so this is two forward runs."""
    forward = numba.njit(workload.loss)
    return lambda: (forward(*args), forward(*args))


def measure(floor, is_ours):
    import jitgrad

    workload = import_workload(floor.__name__)
    args, gradient = workload.inputs("large"), jitgrad.grad(workload.loss)
    call = (lambda: gradient(*args)) if is_ours else floor(workload, args)
    call()
    return seconds_per_call(call)


if __name__ == "__main__":
    print("| workload | floor (ms) | jitgrad (ms) | ratio |\n|---|--:|--:|--:|")
    for floor in (attention, crank_nicolson, mlp, rosenbrock):
        least, ours = (apart(measure, floor, is_ours) for is_ours in (False, True))
        print(f"| {floor.__name__} | {least * 1e3:.2f} | {ours * 1e3:.2f} | {ours / least:.2f} |")
