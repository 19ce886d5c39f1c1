"""What sparse derivatives cost in gradients, and a long loop in bounded memory in forward runs."""

import numpy as np
import psutil
from compare import apart
from timing import seconds_per_call
from workloads import bundle_adjustment

import jitgrad


def rosenbrock(x):
    total = 0.0
    for i in range(len(x) - 1):
        total += 100 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2
    return total


def reprojection_errors(params, camera_index, point_index, observed):
    return bundle_adjustment.project(params[0][camera_index], params[1][point_index]) - observed


def burgers(u, steps):
    for _ in range(steps):
        u[1:-1] = u[1:-1] + 0.2 * (u[2:] - 2 * u[1:-1] + u[:-2]) - 0.1 * u[1:-1] * (u[2:] - u[:-2])
    return np.sum(u**2)


def sparse(name, derivative, loss, args):
    first, gradient = seconds_per_call(lambda: derivative(*args), once=True), jitgrad.grad(loss)
    gradient(*args)
    ours, unit = (seconds_per_call(lambda g=g: g(*args)) for g in (derivative, gradient))
    print(f"{name}: {ours * 1e3:.2f} ms, or {ours / unit:.1f} gradients; first call {first:.1f} s")


def sparse_hessian():
    x = np.random.default_rng(0).random(200_000)
    sparse("Sparse Hessian of a Rosenbrock loop", jitgrad.hessian(rosenbrock, sparse=True), rosenbrock, (x,))


def sparse_jacobian():
    derivative, args = jitgrad.jacobian(reprojection_errors, sparse=True), bundle_adjustment.inputs("large")
    sparse("Sparse Jacobian of bundle adjustment", derivative, bundle_adjustment.loss, args)


def long_stencil():
    u, steps = np.sin(np.linspace(0, 200, 100_000)), 10_000
    forward, gradient = jitgrad.jit(burgers), jitgrad.grad(burgers, memory_limit=300 * 2**20)
    forward(u.copy(), steps), gradient(u, steps)
    ours, unit = (seconds_per_call(lambda g=g: g(u.copy(), steps)) for g in (gradient, forward))
    size = psutil.Process().memory_info().rss / 2**20
    print(f"Stencil within 300 MB: {ours:.2f} s, or {ours / unit:.1f} forward runs; the process takes {size:.0f} MB")


if __name__ == "__main__":
    for job in (sparse_hessian, sparse_jacobian, long_stencil):
        apart(job)
