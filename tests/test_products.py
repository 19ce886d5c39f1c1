"""Compiled matrix products at every edge of a tile and a panel. Small whole numbers make NumPy's result exact."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import jitgrad
from jitgrad import processor

SHAPES = [*itertools.product(range(14), (0, 1, 7, 17), range(34)), (531, 300, 75), (40, 1031, 150), (13, 90, 700)]


def corner_products(a, b, out, m, k, n):
    out[0, 1 : m + 1, 1 : n + 1] = a[:m, :k] @ b[:k, :n]
    out[1, 1 : m + 1, 1 : n + 1] += a[:k, :m].T @ b[:k, :n]
    out[2, 1 : m + 1, 1 : n + 1] += a[:m, :k] @ b[:n, :k].T
    out[3, 1 : m + 1, 1 : n + 1] = a[:k, :m].T @ b[:n, :k].T


def test_products_of_every_shape():
    compiled, rng = jitgrad.jit(corner_products), np.random.default_rng(0)
    for dtype, shape in itertools.product((np.float32, np.float64), SHAPES):
        side = max(*shape, 40) + 3
        a, b, *out = rng.integers(-9, 10, (6, side, side)).astype(dtype)
        ours, theirs = np.array(out), np.array(out)
        compiled(a, b, ours, *shape)
        corner_products(a, b, theirs, *shape)
        assert np.array_equal(ours, theirs), (dtype, shape)
    assert compiled.lower(a, b, ours, *shape).source.count("gemm(") == 4


def test_products_as_the_other_kind_of_cpu_does_them(tmp_path):
    script = f"""
from jitgrad import processor
processor.has_only_avx2 = lambda: {not processor.has_only_avx2()}
import test_products
test_products.test_products_of_every_shape()
"""
    environment = os.environ | {"JITGRAD_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment).returncode == 0
