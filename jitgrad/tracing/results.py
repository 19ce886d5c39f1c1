"""Turn a traced function's return value into kernel results, and the Python source that rebuilds it from them.

Arrays that share memory in NumPy, with each other or with an argument, are rebuilt as views.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.poly import AXES, INT, ZERO, Poly, axes
from jitgrad.ir.values import PYTHON_TYPES, Atom, Var, use
from jitgrad.tracing import trees
from jitgrad.tracing.arrays import dtype_of
from jitgrad.tracing.capture import Input, Reference
from jitgrad.tracing.layouts import get_cell_layout, get_dense_layout, get_view_layout
from jitgrad.tracing.state import current
from jitgrad.tracing.strided_views import create_view, resolve_aliases
from jitgrad.tracing.values import Array, Cell, Traced, integer, is_weak


class NeedsLayouts(BaseException):
    """Whether results share memory depends on the path taken, so the function must be traced with layouts."""


@dataclass
class Results:
    """What the kernel returns. In the dispatcher's source, result `k` is `r{k}`."""

    atoms: list[Atom] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    known: dict[Any, str] = field(default_factory=dict)

    def reserve(self, like: Any) -> str:
        is_array = isinstance(like, Array)
        is_boxed = not is_array and dtype_of(like).kind == "c"  # The kernel gives it as a 0-d array.
        self.kinds.append("array" if is_array or is_boxed else "numpy")
        return f"r{len(self.kinds) - 1}" + "[()]" * is_boxed

    def add(self, value: Any) -> str:
        if isinstance(value, Reference):
            return value.source
        if not isinstance(value, Traced):
            if current.outside.holds_traced_values(value) and not isinstance(value, bool | int | float | complex):
                raise TraceError(f"cannot return a {type(value).__name__}.", "Return arrays, numbers or containers.")
            return current.outside.source_of(value)
        key = _get_identity(value) if isinstance(value, Array) else object()
        if key not in self.known:
            self.atoms.append(value.atom)
            source = self.reserve(value)
            self.known[key] = f"{PYTHON_TYPES[value.dtype.kind].__name__}({source})" if is_weak(value) else source
        return self.known[key]

    def add_integers(self, polys: Iterable[Poly]) -> str:
        return "".join(f"{p.constant if p.constant is not None else self.add(integer(p))}, " for p in polys)


def _get_identity(array: Array) -> tuple[Any, ...]:
    return array.cell, array.extents, array.coordinates


def _get_whole_array(cell: Cell) -> Array:
    shape = cell.state["value"].shape
    return Array(cell, shape, axes(len(shape)))


def _trace_derivations(array: Array) -> list[Array]:
    """Return `array`, and then each array of which the previous one is a view if the strides allow it."""
    return [array, *(_trace_derivations(array.cell.derivation.source) if array.cell.derivation else ())]


class _ViewBuilder:
    """Writes the source for each returned array. The first use of a shared value assigns it to a variable."""

    def __init__(self, arrays: Sequence[Array], arguments: dict[Cell, Input], results: Results) -> None:
        self.arguments, self.results, self.refer = arguments, results, current.outside.refer
        self.variables: dict[Any, str] = {}
        distinct = {_get_identity(array): array for array in arrays}.values()
        use_counts = Counter(source.cell for array in distinct for source in _trace_derivations(array))
        cells = list(dict.fromkeys([*use_counts, *arguments]))
        pairs = ((a, b) for a in use_counts if a.is_merged for b in cells if a is not b and a.may_be(b))
        self.path_dependent = list(dict.fromkeys(itertools.chain.from_iterable(pairs)))
        if self.path_dependent and not current.tracks_layouts:
            raise NeedsLayouts
        self.shared = {*arguments, *self.path_dependent, *(cell for cell, count in use_counts.items() if count > 1)}

    def write_leaf(self, leaf: Any) -> str:
        if not isinstance(leaf, Array) or self.shared.isdisjoint(source.cell for source in _trace_derivations(leaf)):
            return self.results.add(leaf)
        leaf.cell.read()  # Raises if a write through another name may have changed it.
        return self._assign_once(_get_identity(leaf), lambda: self._write_view(leaf))

    def _assign_once(self, key: Any, write: Any) -> str:
        if key not in self.variables:
            source = write()
            if source.isidentifier():
                return source
            self.variables[key] = f"view{len(self.variables)}"
            return f"({self.variables[key]} := {source})"
        return self.variables[key]

    def _write_view(self, view: Array) -> str:
        argument = self.arguments.get(view.cell)
        if argument and _get_identity(view) == _get_identity(argument.array) and view.writeable:
            return argument.original.removesuffix(".T")
        if _get_identity(view) == _get_identity(_get_whole_array(view.cell)) and view.writeable:
            return self._write_base(view.cell)
        if (layout := get_view_layout(view, get_dense_layout(view.cell))) is None:
            return self.results.add(view)
        base = self._write_base(view.cell)
        offset, shape, strides = map(self.results.add_integers, ([layout.offset], view.extents, layout.strides))
        return f"{self.refer(create_view)}({base}, {offset}({shape}), ({strides}), {view.writeable})"

    def _write_base(self, cell: Cell) -> str:
        if cell not in self.path_dependent or not cell.is_merged:
            return self._write_contents(cell)
        return f"{self._assign_once(resolve_aliases, self._write_resolution)}[{self.path_dependent.index(cell)}]"

    def _write_resolution(self) -> str:
        members = []
        for cell in self.path_dependent:
            layout, contents = get_cell_layout(cell), self._write_contents(cell)
            position, strides = map(self.results.add_integers, (layout[:2], layout.strides))
            members.append(f"({contents}, {not cell.is_merged}, {position}({strides}))")
        return f"{self.refer(resolve_aliases)}({', '.join(members)})"

    def _write_contents(self, cell: Cell) -> str:
        if cell in self.arguments:
            return self.arguments[cell].original
        whole = _get_whole_array(cell)
        if cell.derivation is None or self.shared.isdisjoint(view.cell for view in _trace_derivations(whole)[1:]):
            return self.results.add(whole)
        source, function, depends_on_strides = cell.derivation
        if depends_on_strides and not (
            source.cell.row_major or source.cell.derivation or source.cell in self.arguments
        ):
            return self.results.add(whole)  # The kernel's result is C-ordered, but NumPy's is not known to be.

        def write_call() -> str:
            return f"{self.refer(function)}({self.write_leaf(source)}, ({self.results.add_integers(whole.extents)}))"

        return self._assign_once(cell, write_call)


def _are_disjoint(a: Array, b: Array) -> bool:
    """Return whether two views of one cell provably have no element in common."""
    coordinates = []
    for view in (a, b):
        positions = {axis: Var(INT) for axis in AXES[: len(view.extents)]}
        current.extents.ranges.update((v, (ZERO, n - 1)) for v, n in zip(positions.values(), view.extents, strict=True))
        coordinates.append([c.substitute({axis: use(v) for axis, v in positions.items()}) for c in view.coordinates])
    gaps = [p - q for p, q in zip(*coordinates, strict=True)]
    is_interleaved = any(g.factors and g.offset % math.gcd(*(c for m, c in g.terms.items() if m)) for g in gaps)
    return is_interleaved or any(current.extents.nonnegative(sign * gap - 1) for gap in gaps for sign in (1, -1))


def require_unshared(arrays: Sequence[Array], arguments: Iterable[Cell], context: str) -> None:
    """Raise if one of `arrays` is a view of an argument or overlaps another, where results are always copies."""
    if not set(arguments).isdisjoint(array.cell for array in arrays):
        raise TraceError(f"{context} cannot return a view of an argument or a global.", "Return a copy.")
    if any(a.cell is b.cell and not _are_disjoint(a, b) for a, b in itertools.combinations(arrays, 2)):
        raise TraceError(f"{context} cannot return arrays that share memory.", "Return a copy for one of them.")


def write_return_value(value: Any, results: Results, alias_arguments: bool = False) -> str:
    """Add the leaves of `value` to `results`, and return the source that rebuilds it."""
    leaves: list[Any] = []
    trees.as_source(value, lambda leaf: leaves.append(leaf) or "")  # type: ignore[func-returns-value]
    arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
    inputs = current.outside.inputs
    arguments = {known.array.cell: known for known in inputs if known.original and alias_arguments}
    if not any(known.library for known in inputs):
        return trees.as_source(value, _ViewBuilder(arrays, arguments, results).write_leaf)
    results.known |= {
        _get_identity(known.array): known.user_source or known.original.removesuffix(".T")
        for known in arguments.values()
    }
    distinct = {_get_identity(array): array for array in arrays if _get_identity(array) not in results.known}
    require_unshared(list(distinct.values()), arguments, "a function of arrays on a GPU")
    return trees.as_source(value, results.add)
