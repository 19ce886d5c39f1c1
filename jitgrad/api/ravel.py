"""Nested parameters as the one vector that an optimiser wants, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.api import containers
from jitgrad.ir.values import PYTHON_TYPES
from jitgrad.tracing import trees
from jitgrad.tracing.calls import call
from jitgrad.tracing.recorded import Recorded
from jitgrad.tracing.state import current
from jitgrad.tracing.structure import is_numeric
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, is_weak

# A leaf's shape, its dtype, and whether it is an "array", a "numpy" scalar or a "python" number.
Layout = tuple[tuple[tuple[int, ...], np.dtype, str], ...]
MapLeaves = Callable[[Callable[[Any], Any], Any], Any]


class _Hole:
    """The class itself marks the place of a number or an array in a skeleton."""


class Unravel:
    """Rebuilds a tree from a vector. The leaves are copies, with the shapes and dtypes that they had."""

    def __init__(self, skeleton: Any, layout: Layout) -> None:
        self.skeleton, self.layout = skeleton, layout

    def __call__(self, flat: Any) -> Any:
        if isinstance(flat, Recorded):
            return flat._record(self, flat)
        return _filled(containers.map_leaves, self.skeleton, _pieces(flat, self.layout))


@implements(Unravel.__call__)
def _unravel(self: Unravel, flat: Any) -> Any:
    outside = current.outside
    if id(self) in outside.sources:  # By value, so that the result of another `ravel` needs no new trace.
        outside.guard(f"{outside.source_of(self)}.layout == {outside.refer(self.layout)}")
    return _filled(trees.map_leaves, outside.attribute(self, "skeleton"), call(_pieces, flat, self.layout))


def ravel(tree: Any) -> tuple[np.ndarray, Unravel]:
    """`(flat, unravel)`: a new vector of all the numbers in `tree`, and the function that rebuilds a tree from one.

    The vector has the promoted dtype of the leaves. None and strings are not in it, and come back as they were.
    """
    leaves, skeleton = _emptied(containers.map_leaves, tree)
    flat, layout = _joined(leaves)
    return flat, Unravel(skeleton, layout)


@implements(ravel)
def _ravel(tree: Any) -> Any:
    leaves, skeleton = _emptied(trees.map_leaves, tree)
    flat, layout = call(_joined, leaves)
    return flat, Unravel(skeleton, layout)


def _emptied(map_leaves: MapLeaves, tree: Any) -> tuple[list[tuple[Any, str]], Any]:
    leaves: list[tuple[Any, str]] = []

    def take(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, str):
            return leaf
        if isinstance(leaf, Array) or (type(leaf) in (np.ndarray, np.memmap) and leaf.dtype.kind in PYTHON_TYPES):
            leaves.append((leaf, "array"))
        elif is_numeric(leaf):
            leaves.append((leaf, "python" if is_weak(leaf) else "numpy"))
        else:
            kind = f"an array of {leaf.dtype}" if type(leaf) is np.ndarray else f"a {type(leaf).__name__}"
            raise TypeError(
                f"cannot ravel {kind}; pass numbers and NumPy arrays, in tuples, lists, dicts or dataclasses"
            )
        return _Hole

    return leaves, map_leaves(take, tree)


def _filled(map_leaves: MapLeaves, skeleton: Any, pieces: Sequence[Any]) -> Any:
    remaining = iter(pieces)
    return map_leaves(lambda leaf: next(remaining) if leaf is _Hole else leaf, skeleton)


def _joined(leaves: Sequence[tuple[Any, str]]) -> tuple[np.ndarray, Layout]:
    arrays = [np.asarray(leaf) for leaf, _ in leaves]
    layout = tuple([(array.shape, array.dtype, kind) for array, (_, kind) in zip(arrays, leaves, strict=True)])
    return np.concatenate([array.ravel() for array in arrays]) if arrays else np.zeros(0), layout


def _pieces(flat: Any, layout: Layout) -> list[Any]:
    flat, size = np.asarray(flat), sum([math.prod(shape) for shape, _, _ in layout])
    if flat.shape != (size,):
        raise ValueError(f"unravel needs a vector of length {size}, but got an array of shape {flat.shape}")
    pieces, start = [], 0
    for shape, dtype, kind in layout:
        stop = start + math.prod(shape)
        source = flat.real if flat.dtype.kind == "c" and dtype.kind != "c" else flat
        piece = source[start:stop].reshape(shape).astype(dtype)
        pieces.append(piece if kind == "array" else piece.item() if kind == "python" else piece[()])
        start = stop
    return pieces


# Compiled code traces into these, as it does into the user's own functions.
vars(_joined)["is_traced"] = vars(_pieces)["is_traced"] = True
