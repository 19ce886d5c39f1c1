"""Check many random programs against plain NumPy and finite differences, and count the refusals.

    python tests/sweep.py 1000 21000               on the interpreter; one in 20 also after the passes
    python tests/sweep.py 1000 3000 --compiled     one in 3 with threads and lanes forced, one in 6 over two shapes

One in 11 mixes dtypes, and one in 13 is also checked in forward mode. Each seed that disagrees is printed.
The last line has the totals.
"""

import argparse
import collections
import copy
import gc
import os
import tempfile
import warnings

import numpy as np
import pytest
from checks import defined, interpreted, leaves
from random_programs import arguments_for, mixing_arguments_for, mixing_source_for, source_for
from test_random_programs import SHAPES, compare, compare_dtypes, force_large_passes

import jitgrad
from jitgrad.tracing import capture

CHAOTIC = 1e3  # Beyond this, rounding alone spoils the finite differences.


def amplification(f, args):
    """How many times larger a tiny change of the arguments comes out in plain NumPy."""
    step, rng = 1e-12, np.random.default_rng(0)
    nudged = [x + step * rng.standard_normal(x.shape) for x in args[:3]]
    before, after = (np.concatenate(leaves(f(*copy.deepcopy((*xs, *args[3:])))), None) for xs in (args[:3], nudged))
    return np.abs(after - before).max() / step


def outcome(seed, is_compiled, patch):
    def call(transformed, *args):
        return transformed(*args) if is_compiled else interpreted(transformed, *args, scale=100, lowers=seed % 20 == 0)

    shapes = [SHAPES[seed % len(SHAPES)]]
    if is_compiled and seed % 3 == 0:
        force_large_passes(patch)
        shapes = [(7, 3)]
    elif is_compiled and seed % 6 == 1:
        shapes = [(9, 3), (11, 3)]
    elif not is_compiled and seed % 2:
        patch.setattr(capture, "SMALL_EXTENT", 1)
    is_mixed = seed % 11 == 0
    f, compared = defined((mixing_source_for if is_mixed else source_for)(seed))["program"], False
    # The gradient's call gives the values too, so `jit` adds only the writes to the arguments.
    jit = jitgrad.jit(f) if seed % 5 == 0 else None
    gradient = jitgrad.value_and_grad(f, argnums=(0, 1, 2), has_aux=True)
    for shape in shapes:
        try:
            if is_mixed:
                compared |= compare_dtypes(f, mixing_arguments_for(seed, shape[0] or 12), call)
            else:
                compared |= compare(f, arguments_for(seed, *shape), call, jit, gradient, forward=seed % 13 == 0)
        except jitgrad.TraceError:
            return "refused"
        except (Exception, pytest.fail.Exception) as error:
            is_chaotic = type(error) is AssertionError and not is_mixed
            is_chaotic = is_chaotic and amplification(f, arguments_for(seed, *shape)) > CHAOTIC
            verdict = "ill-conditioned" if is_chaotic else "disagreed"
            print(seed, verdict, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
            return verdict
    return "agreed" if compared else "not compared"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", type=int, nargs=2)
    parser.add_argument("--compiled", action="store_true")
    options, totals = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore", RuntimeWarning)  # Plain NumPy overflows in some.
    gc.freeze()
    for seed in range(*options.seeds):
        with pytest.MonkeyPatch.context() as patch:
            totals[outcome(seed, options.compiled, patch)] += 1
        if totals.total() % 100 == 0 or seed + 1 == options.seeds[1]:
            print(f"up to {seed}:", dict(totals), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["JITGRAD_CACHE_DIR"]:
        main()
