"""Where an array lies in its allocation, as integers that can be carried through branches and loops."""

from collections.abc import Sequence
from typing import NamedTuple

from jitgrad.ir.poly import AXES, ZERO, Poly, at, axes, flat_position
from jitgrad.ir.values import use
from jitgrad.tracing.values import Array, Cell

UNSHARED = 0
_ITERATION_MULTIPLIER = 0x1E3779B97F4A7C15  # Odd, so that the allocations of different iterations get different IDs.


class Layout(NamedTuple):
    """`offset` and `strides` count elements. `allocation` is an ID, or `UNSHARED` if the array has no strides."""

    allocation: Poly
    offset: Poly
    strides: tuple[Poly, ...]

    def flatten(self) -> list[Poly]:
        return [self.allocation, self.offset, *self.strides]

    @staticmethod
    def unflatten(parts: Sequence[Poly]) -> Layout:
        return Layout(parts[0], parts[1], tuple(parts[2:]))


def get_unshared_layout(rank: int) -> Layout:
    return Layout(Poly.of(UNSHARED), ZERO, (ZERO,) * rank)


def get_dense_layout(cell: Cell) -> Layout:
    """Return the layout of `cell` as an allocation of its own."""
    shape, allocation = cell.state["value"].shape, Poly.of(cell.serial)
    for depth, index in enumerate(cell.loop_indices, 1):
        allocation += (use(index) + 1) * pow(_ITERATION_MULTIPLIER, depth, 2**62)
    address = flat_position(axes(len(shape)), shape)
    return Layout(allocation, ZERO, tuple(address.slope(axis) or ZERO for axis in AXES[: len(shape)]))


def get_cell_layout(cell: Cell) -> Layout:
    return cell.layout or get_dense_layout(cell)


def get_view_layout(view: Array, base: Layout) -> Layout | None:
    """Return the layout of `view`, given the layout `base` of its cell, or None if it has no constant strides."""
    address = sum((c * stride for c, stride in zip(view.coordinates, base.strides, strict=True)), base.offset)
    strides = [address.slope(axis) for axis in AXES[: len(view.extents)]]
    if any(stride is None or not stride.leaves.isdisjoint(AXES) for stride in strides):
        return None
    return Layout(base.allocation, at([address], [ZERO] * len(strides))[0], tuple(filter(None, strides)))
