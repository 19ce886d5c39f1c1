"""Check and time jvp, hvp, jacobian, hessian and per-example gradients beside JAX's, and print a Markdown table.

    python bench/derivatives.py                    everything
    python bench/derivatives.py hessian jvp/garch  the rows whose names start so

`jvp` and `hvp` run on every workload, and the others on those in problems.py. JAX gets `jax.jit`,
converted inputs, and the faster of `jacfwd` and `jacrev`. Each tool runs in a process of its own.
"""

import statistics
import sys
from collections import defaultdict

import numpy as np
from compare import SIZES, WORKLOADS, Measurement, agrees, apart, leaves
from problems import HESSIANS, JACOBIANS, PER_EXAMPLE, workload
from timing import seconds_per_call

PROBLEMS = {
    "jvp": {name: workload(name) for name in WORKLOADS},
    "hvp": {name: workload(name) for name in WORKLOADS},
    "jacobian": JACOBIANS,
    "hessian": HESSIANS,
    "per-example": PER_EXAMPLE,
}


def with_jitgrad(kind, f, args):
    import jitgrad

    variants = {
        "jvp": lambda: jitgrad.jit(lambda x, v, *data: jitgrad.jvp(lambda x: f(x, *data), (x,), (v,))),
        "hvp": lambda: jitgrad.hvp(f),
        "jacobian": lambda: jitgrad.jacobian(f),
        "hessian": lambda: jitgrad.hessian(f),
        "per-example": lambda: jitgrad.vmap(jitgrad.grad(f), (None, *[0] * (len(args) - 1))),
    }
    derivative = variants[kind]()
    return [lambda: derivative(*args)]


def with_jax(kind, f, args):
    import jax

    jax.config.update("jax_enable_x64", True)
    modes = [jax.jacfwd, *[jax.jacrev] * (kind == "jacobian" and np.size(f(*args)) <= 4 * np.size(args[0]))]
    variants = {
        "jvp": [lambda x, v, *data: jax.jvp(lambda x: f(x, *data), (x,), (v,))],
        "hvp": [lambda x, v, *data: jax.jvp(lambda x: jax.grad(f)(x, *data), (x,), (v,))[1]],
        "jacobian": [mode(f) for mode in modes],
        "hessian": [jax.hessian(f)],
        "per-example": [jax.vmap(jax.grad(f), (None, *[0] * (len(args) - 1)))],
    }
    args = jax.device_put(args)
    return [lambda g=g: jax.block_until_ready(g(*args)) for g in map(jax.jit, variants[kind])]


def wavy(tree):
    if isinstance(tree, dict | tuple | list):
        return {k: wavy(v) for k, v in tree.items()} if isinstance(tree, dict) else type(tree)(map(wavy, tree))
    return np.asarray(np.cos(7 * tree))


def measure(is_peer, kind, name):
    *functions, arguments = PROBLEMS[kind][name]
    found = {}
    for size in SIZES:
        first, *data = arguments(size == "large")
        args = (first, *[wavy(first)] * (kind in ("jvp", "hvp")), *data)
        calls = (with_jax if is_peer else with_jitgrad)(kind, functions[is_peer], args)
        first_call = seconds_per_call(calls[0], once=True)
        values = [np.concatenate([np.ravel(leaf) for leaf in leaves(call())]) for call in calls]
        found[size] = Measurement(first_call, min(map(seconds_per_call, calls)), values[0])
    return found


def main():
    columns = [f"{size}: {what}" for size in SIZES for what in ("jitgrad (µs)", "JAX (µs)", "ratio")]
    print("| derivative |", " | ".join(columns), "| first call (s) |\n|---|" + "--:|" * 7)
    ratios, wrong = defaultdict(lambda: defaultdict(list)), []
    for kind, name in ((kind, name) for kind, problems in PROBLEMS.items() for name in problems):
        if not f"{kind}/{name}".startswith(tuple(sys.argv[1:]) or ""):
            continue
        peer, ours, cells = apart(measure, True, kind, name), apart(measure, False, kind, name), []
        for size in SIZES:
            ratios[kind][size].append(peer[size].steady / ours[size].steady)
            cells += [
                f"{ours[size].steady * 1e6:.1f}",
                f"{peer[size].steady * 1e6:.1f}",
                f"{ratios[kind][size][-1]:.2f}",
            ]
            wrong += [] if agrees(ours[size].gradient, peer[size].gradient) else [f"{kind}/{name} ({size})"]
        print(f"| {kind}/{name} |", " | ".join(cells), f"| {ours['large'].first_call:.1f} |", flush=True)
    for kind, found in ratios.items():
        print(f"| {kind}, geometric mean |", *(f"| | {statistics.geometric_mean(found[s]):.2f} |" for s in SIZES), "|")
    if wrong:
        sys.exit(f"wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
