"""Banded systems.

A band has a row for each column j of its matrix: element (i, j) is at [j, i - j + above], where `above` and
`below` count the diagonals on either side of the main one. The places that no element has hold zeros.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from jitgrad.ir.control import nest
from jitgrad.ir.nodes import Attrs, Node
from jitgrad.ir.poly import ONE, ZERO, Poly, Shape, axes, larger, smaller
from jitgrad.ir.values import Atom, Var
from jitgrad.ops.arithmetic import less, less_equal, select
from jitgrad.ops.buffers import allocate, load, store
from jitgrad.ops.indexing import add_at, index, tabulate, update, zeros_like
from jitgrad.ops.lapack import C_INT, Matrix, Pointer, call, pointer_to, scratch
from jitgrad.ops.linalg import scipy_routine
from jitgrad.ops.linalg_stacks import PerMatrix, Solve, in_place, sample_matrices
from jitgrad.ops.reductions import reduce_sum


def _within_matrix(band: Atom, above: int) -> Atom:
    *_, j, d = axes(len(band.shape))
    i = tabulate(j + d - above, band.shape)
    return select(less_equal(0, i) & less(i, band.shape[-2]), band, 0)


class _BandLu(PerMatrix):
    """The factors and pivots of a band whose first `below` diagonals are spare, for the fill.

    As with the dense factors, their tangent is by definition that of the band.
    """

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return Var(inputs[0].dtype, inputs[0].shape, "factors"), Var(C_INT, inputs[0].shape[:-1], "pivots")

    def reference(self, band: Any, *, below: int, above: int) -> Sequence[Any]:
        factors, pivots, _ = scipy_routine("gbtrf", band)(band.T, below, above)
        return factors.T, pivots + 1

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return tangents[0], None

    def lower(self, node: Node, memory: Any) -> None:
        factors, pivots = node.outputs

        def factor(at: Shape, band: Matrix, order: Any) -> None:
            swaps, info, widths = pointer_to(order), scratch(1, C_INT), (node.attrs["below"], node.attrs["above"])
            # `info` reports only a zero pivot, which stays in the band.
            call("gbtrf", "", band.rows, band.rows, *widths, band, swaps, info)

        in_place(memory, factors, partial(memory.read, node.inputs[0]), [pivots], factor)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield partial(_solve_sample, above=1, transposed=False), sample_matrices(2, 5, 4) + 3, sample_matrices(2, 5, 2)


class _BandSolve(Solve):
    """band_solve(factors, b, pivots)"""

    def reference(self, m: Any, b: Any, pivots: Any, *, below: int, above: int, transposed: bool) -> Sequence[Any]:
        return [scipy_routine("gbtrs", m)(m.T, below, above, b, pivots - 1, trans=transposed)[0] if b.size else b]

    @staticmethod
    def layout(x: Atom, attrs: Attrs) -> tuple[Shape, Shape, Shape]:
        """The shape (..., j, diagonal, column) of all products, and where in x their row i and row j are."""
        *batch, j, d, column = axes(len(x.shape) + 1)
        n, spare = x.shape[-2], attrs["below"] + attrs["above"]
        i = smaller(larger(j + d - spare, ZERO), n - 1)
        shape = (*x.shape[:-1], Poly.of(spare + attrs["below"] + 1), x.shape[-1])
        return shape, (*batch, i, column), (*batch, j, column)

    def apply(self, change: Atom, x: Atom, attrs: Attrs) -> Atom:
        shape, *rows = self.layout(x, attrs)
        written, read = rows[::-1] if attrs["transposed"] else rows
        return add_at(zeros_like(x), index(change, axes(len(x.shape)), shape) * index(x, read, shape), written)

    def outer(self, left: Atom, right: Atom, attrs: Attrs) -> Atom:
        shape, row_i, row_j = self.layout(left, attrs)
        return reduce_sum(index(left, row_i, shape) * index(right, row_j, shape), [len(shape) - 1])

    def solve_in_place(self, m: Matrix, x: Matrix, *helpers: Any, **attrs: Any) -> None:
        n, count = x.rows, x.columns
        swaps, columns, info = scratch(n, C_INT), allocate((count, n), x.dtype), scratch(1, C_INT)
        nest((n,), lambda at: store(swaps.buffer, at, helpers[0](*at)))
        nest((count, n), lambda at: store(columns, at, x[at[1], at[0]]))
        arguments = n, attrs["below"], attrs["above"], count, m, swaps, Pointer(columns), larger(n, ONE), info
        call("gbtrs", "NT"[attrs["transposed"]], *arguments, unchanged=[m])
        nest((count, n), lambda at: x.place.store(at[::-1], load(columns, at)))

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield partial(_solve_sample, above=0, transposed=True), sample_matrices(5, 2) + 3, sample_matrices(5, 1)


BAND_LU, BAND_SOLVE = _BandLu("band_lu"), _BandSolve("band_solve")


def factor_band(band: Atom, below: int, above: int) -> tuple[Atom, Atom]:
    """The factors, with the diagonal of U at `below + above`, and the pivots. Ignores the band's unused places."""
    *position, d = axes(len(band.shape))
    room = zeros_like(Var(band.dtype, (*band.shape[:-1], band.shape[-1] + below)))
    return BAND_LU(update(room, _within_matrix(band, above), (*position, d + below)), below=below, above=above)


def _solve_sample(band: Atom, b: Atom, above: int, transposed: bool) -> Atom:
    below = band.shape[-1].constant - 1 - above
    factors, pivots = factor_band(band, below, above)
    return BAND_SOLVE(factors, b, pivots, below=below, above=above, transposed=transposed)
