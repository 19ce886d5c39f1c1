"""From a graph of dependence to a sparsity pattern, and from that to the few directions that measure it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jitgrad.api.compiled import Compiled
from jitgrad.api.staging import Jit
from jitgrad.errors import JitgradError

MOST_STEPS = 2**29


def _compiled(function: Callable[..., Any]) -> Any:
    function.is_traced = True  # type: ignore[attr-defined]
    return Compiled(Jit(function)).dispatch


@_compiled
def _search(starts: Any, neighbours: Any, span: Any, budget: int) -> tuple[Any, Any, Any]:
    """What each vertex from span[0] to span[1] reaches of those from span[2] to span[3], and the budget left."""
    seen, pending = np.full(len(starts), -1), np.empty(len(starts), np.int64)
    counts, found = np.zeros(span[1] - span[0], np.int64), []
    for source in range(span[0], span[1]):
        pending[0], waiting = source, 1
        while waiting > 0 and budget > 0:
            waiting, budget = waiting - 1, budget - 1
            vertex = pending[waiting]
            if span[2] <= vertex < span[3]:
                counts[source - span[0]] += 1
                found.append(vertex - span[2])
            for edge in range(starts[vertex], starts[vertex + 1]):
                if seen[neighbours[edge]] != source:
                    seen[neighbours[edge]], pending[waiting] = source, neighbours[edge]
                    waiting += 1
    return counts, np.array(found, np.int64), budget


@_compiled
def _greedy(row_starts: Any, columns: Any, column_starts: Any, rows: Any, colours: Any, first: Any) -> None:
    """Give each uncoloured column the least colour from first[0] on that no column in a row with it has."""
    taken = np.full(len(colours) + 2, -1)
    for column in range(len(colours)):
        if colours[column] < 0:
            for k in range(column_starts[column], column_starts[column + 1]):
                for other in range(row_starts[rows[k]], row_starts[rows[k] + 1]):
                    taken[colours[columns[other]]] = column
            colour = first[0]
            while taken[colour] == column:
                colour += 1
            colours[column] = colour


def _wide(*arrays: np.ndarray) -> list[np.ndarray]:
    return [np.asarray(array, np.int64) for array in arrays]


def pattern_of(columns: int, count: int, later: np.ndarray, earlier: np.ndarray, results: np.ndarray) -> csr_array:
    """Vertices 1 to `columns` are the input's elements. A search from either end may take far longer than the other."""
    rows, size = len(results), count + len(results)
    later, earlier = np.concatenate([later, np.arange(count, size)]), np.concatenate([earlier, results])
    edges = later[earlier > 0], earlier[earlier > 0]
    graph = csr_array((np.ones(len(edges[0]), bool), edges), shape=(size, size))
    sides = [(graph, [count, size, 1, 1 + columns]), (graph.T.tocsr(), [1, 1 + columns, count, size])]
    budget = 4 * size + 1024
    while budget <= 4 * MOST_STEPS:
        for side, span in sides:
            counts, found, left = _search(*_wide(side.indptr, side.indices), np.array(span), budget)
            if left > 0:
                starts = np.concatenate([[0], counts.cumsum()])
                matrix = csr_array((np.ones(len(found), bool), found, starts), shape=(len(counts), span[3] - span[2]))
                return _canonical(matrix if side is graph else matrix.T.tocsr())
        budget *= 4
    raise JitgradError(f"this {rows} x {columns} derivative is not sparse, as far as can be told for every input")


def _canonical(pattern: csr_array) -> csr_array:
    pattern.sum_duplicates()
    kind = np.int32 if max(pattern.nnz, *pattern.shape) < 2**31 else np.int64
    return csr_array((pattern.data, pattern.indices.astype(kind), pattern.indptr.astype(kind)), shape=pattern.shape)


@dataclass(frozen=True)
class Sweep:
    """Derivatives along the sums of the unit vectors of each colour, and where they hold the wanted entries."""

    is_forward: bool
    colours: np.ndarray  # Of each column, or in reverse mode of each row. -1 is none.
    lanes: np.ndarray
    places: np.ndarray
    entries: np.ndarray  # Of the pattern's; not used if there is just one sweep.

    @functools.cached_property
    def count(self) -> int:
        return int(self.colours.max(initial=0)) + 1


def _colours(pattern: csr_array, alone: np.ndarray | None = None) -> np.ndarray:
    """The columns in `alone` share their colours with no others."""
    alone = np.zeros(0, int) if alone is None else alone
    colours, flipped = np.full(pattern.shape[1], -1), pattern.T.tocsr()
    colours[alone] = np.arange(len(alone))
    _greedy(*_wide(pattern.indptr, pattern.indices, flipped.indptr, flipped.indices), colours, np.array([len(alone)]))
    return colours


def _dense_rows(pattern: csr_array, price: int) -> tuple[np.ndarray, int]:
    """The rows that are better had by other means, at `price` lanes each; and the least cost with that."""
    lengths = np.diff(pattern.indptr)
    order = np.argsort(-lengths, kind="stable")
    costs = np.append(lengths[order], 0) + (price + 1) * np.arange(len(order) + 1)
    return order[: costs.argmin()], int(costs.min())


def sweeps_for(pattern: csr_array, is_symmetric: bool, has_effects: bool) -> tuple[csr_array, list[Sweep]]:
    """A reverse lane costs about two forward ones. In a symmetric matrix a dense row is read from its column."""
    pattern = _canonical(pattern + pattern.T) if is_symmetric else pattern
    rows, columns = (part.astype(pattern.indices.dtype) for part in pattern.tocoo().coords)
    dense, cost = _dense_rows(pattern, 1 if is_symmetric else 2)
    if has_effects and not is_symmetric:  # A second sweep would repeat them.
        dense, cost = dense[:0], np.diff(pattern.indptr).max(initial=0)
    is_dense = np.isin(np.arange(pattern.shape[0]), dense)
    in_dense, none = is_dense[rows], np.zeros(0, rows.dtype)

    def sweep(
        is_forward: bool, colours: np.ndarray, keys: np.ndarray, places: np.ndarray, entries: Any = none
    ) -> Sweep:
        colours = colours.astype(rows.dtype)
        return Sweep(is_forward, colours, colours[keys], places, entries.astype(rows.dtype))

    if not is_symmetric and 2 * np.bincount(columns).max(initial=0) < cost:
        return pattern, [sweep(False, _colours(pattern.T.tocsr()), rows, columns)]
    rest = csr_array((pattern.data[~in_dense], (rows[~in_dense], columns[~in_dense])), shape=pattern.shape)
    if is_symmetric or not len(dense):
        keys, places = np.where(in_dense, rows, columns), np.where(in_dense, columns, rows)
        return pattern, [sweep(True, _colours(rest, dense), keys, places)]
    return pattern, [
        sweep(True, _colours(rest), columns[~in_dense], rows[~in_dense], np.flatnonzero(~in_dense)),
        sweep(
            False,
            np.where(is_dense, is_dense.cumsum() - 1, -1),
            rows[in_dense],
            columns[in_dense],
            np.flatnonzero(in_dense),
        ),
    ]
