"""The matrices of `scipy.linalg` that are built from vectors or from blocks."""

from typing import Any

import numpy as np

from jitgrad.ir.poly import axes
from jitgrad.library.checks import refuse_option
from jitgrad.library.creation import array, empty, zeros
from jitgrad.library.joining import concatenate
from jitgrad.library.packages import implements_in
from jitgrad.library.shapes import at_least
from jitgrad.tracing.values import Array


def _vector(values: Any) -> Array:
    vector = at_least(1, values)
    refuse_option(vector.ndim > 1, "a stack of vectors", "Loop over it, or call .ravel().")
    return vector


@implements_in("scipy.linalg")
def hankel(c: Any, r: Any = None) -> Array:
    c = _vector(c)
    r = zeros(c.shape, c.dtype) if r is None else _vector(r)
    line, shape, (i, j) = concatenate([c, r[1:]]), (*c.extents, *r.extents), axes(2)
    return empty((c.size, r.size), line.dtype) if 0 in shape else array(line.view(shape, (i + j,)), order="C")


@implements_in("scipy.linalg")
def toeplitz(c: Any, r: Any = None) -> Array:
    c = _vector(c)
    return array(hankel(c[::-1], c.conj() if r is None else r)[::-1], order="C")


@implements_in("scipy.linalg")
def circulant(c: Any) -> Array:
    c = _vector(c)
    return toeplitz(c, concatenate([c[:1], c[:0:-1]]))


@implements_in("scipy.linalg")
def block_diag(*arrs: Any) -> Array:
    blocks = [at_least(2, block) for block in arrs or ([],)]
    refuse_option(any(block.ndim > 2 for block in blocks), "a stack of matrices", "Loop over it.")
    shape = [sum(block.shape[axis] for block in blocks) for axis in (0, 1)]
    whole, top, left = zeros(shape, np.result_type(*(block.dtype for block in blocks))), 0, 0
    for block in blocks:
        whole[top : top + block.shape[0], left : left + block.shape[1]] = block
        top, left = top + block.shape[0], left + block.shape[1]
    return whole
