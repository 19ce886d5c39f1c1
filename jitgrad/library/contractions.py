"""`np.einsum` and the products that are cases of it, as matrix products or sums of elementwise products."""

import string
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgrad.ir.poly import Poly, axes, size_of
from jitgrad.library import ufuncs
from jitgrad.library.creation import array
from jitgrad.library.joining import stack
from jitgrad.library.products import matmul
from jitgrad.library.reductions import sum_
from jitgrad.library.shapes import axis_numbers, moveaxis, ravel, reshape
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import asarray
from jitgrad.tracing.state import current
from jitgrad.tracing.table import implements
from jitgrad.tracing.values import Array, concrete, integer, result

Labels = tuple[Hashable, ...]
# Stands for an extent that depends on data, when the order of contraction is chosen.
TYPICAL_EXTENT = 100


class Term(NamedTuple):
    """An array with a distinct label for each axis."""

    array: Array
    labels: Labels

    def arranged(self, labels: Sequence[Hashable]) -> Array:
        """A view with the axes in this order, and one of length 1 for each label that the term lacks."""
        extents, position = dict(zip(self.labels, self.array.extents, strict=True)), axes(len(labels))
        shape = tuple(extents.get(label, Poly.of(1)) for label in labels)
        return self.array.view(shape, tuple(position[labels.index(label)] for label in self.labels))

    def summed(self, wanted: Iterable[Hashable]) -> Term:
        """Sum over the labels that are not wanted."""
        over = tuple(k for k, label in enumerate(self.labels) if label not in wanted)
        if not over:
            return self
        labels = tuple(label for label in self.labels if label in wanted)
        return Term(asarray(sum_(self.array, over, self.array.dtype)), labels)


def _multiplied(a: Term, b: Term, wanted: set[Hashable]) -> Term:
    a, b = a.summed(wanted | {*b.labels}), b.summed(wanted | {*a.labels})
    batch, inner = ([x for x in a.labels if x in b.labels and (x in wanted) is kept] for kept in (True, False))
    rows, columns = ([x for x in one.labels if x not in other.labels] for one, other in ((a, b), (b, a)))
    if not (inner and rows and columns):
        # The larger term's axes keep their order, so that it is read in the order it is stored.
        first, second = sorted((a, b), key=lambda term: -len(term.labels))
        labels = tuple(dict.fromkeys(first.labels + second.labels))
        return Term(asarray(a.arranged(labels) * b.arranged(labels)), labels).summed(wanted)
    extents = dict(zip(a.labels + b.labels, a.array.shape + b.array.shape, strict=True))

    def matrices(term: Term, *groups: list[Hashable]) -> Array:
        sizes = [integer(size_of(arrays.poly_of(extents[label]) for label in group)) for group in groups]
        return reshape(array(term.arranged(sum(groups, batch)), order="C"), [*map(extents.get, batch), *sizes])

    labels = (*batch, *rows, *columns)
    product = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return Term(reshape(product, [extents[label] for label in labels]), labels)


def _order(terms: Sequence[Term], output: Labels) -> list[tuple[int, ...]]:
    """Which terms to multiply at each step, judged by the extents of the example call."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    import opt_einsum

    sizes = {
        label: current.extents.example(extent) or TYPICAL_EXTENT
        for term in terms
        for label, extent in zip(term.labels, term.array.extents, strict=True)
    }
    # Numbers, because the search iterates over sets, and the order of a set of strings varies between runs.
    number = {label: k for k, label in enumerate(sizes)}
    *inputs, kept = (frozenset(map(number.get, labels)) for labels in (*(term.labels for term in terms), output))
    return opt_einsum.paths.auto(inputs, kept, dict(enumerate(sizes.values())))


def contract(operands: Sequence[Array], inputs: Sequence[Labels], output: Labels) -> Array:
    """Multiply the operands, matching axes by label, and sum over the labels that `output` lacks."""
    extents: dict[Hashable, Poly] = {}
    for operand, labels in zip(operands, inputs, strict=True):
        for label, extent in zip(labels, operand.extents, strict=True):
            (extents[label],) = arrays.broadcast_shapes((extents.get(label, extent),), (extent,))
    terms = []
    for operand, labels in zip(operands, inputs, strict=True):
        distinct = tuple(dict.fromkeys(labels))
        own = dict(zip(labels, operand.extents, strict=True))
        arrays.require_same(operand.extents, tuple(own[x] for x in labels), "shape {} does not collapse to {}")
        full = operand if len(operands) == 1 else arrays.broadcast(operand, tuple(extents[x] for x in labels))
        position = dict(zip(distinct, axes(len(distinct)), strict=True))
        terms.append(Term(full.view(tuple(extents[x] for x in distinct), tuple(position[x] for x in labels)), distinct))
    for step in _order(terms, output):
        product, *factors = (terms.pop(k) for k in sorted(step, reverse=True))
        while factors:
            factor = factors.pop()
            product = _multiplied(factor, product, {*output}.union(*(term.labels for term in terms + factors)))
        terms.append(product)
    return terms[0].summed(output).arranged(output)


def _labels(subscripts: str, spread: int) -> Labels:
    """An ellipsis stands for `spread` axes, which are numbered from the right so that they broadcast."""
    before, ellipsis, after = subscripts.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"invalid subscripts {subscripts!r} in einstein sum")
    return (*before, *(range(-spread, 0) if ellipsis else ()), *after)


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(parts := left.split(",")) != len(ranks):
        raise ValueError("the number of operands does not match the einstein sum's subscripts")
    spreads = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    if any(spread < 0 or (spread and "..." not in part) for part, spread in zip(parts, spreads, strict=True)):
        raise ValueError("the einstein sum's subscripts do not match an operand's number of dimensions")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    if len(set(output := _labels(right, max(spreads)))) < len(output) or not set(right) <= {*left, "."}:
        raise ValueError("each output subscript of an einstein sum must appear once, and also in an input")
    if max(spreads) and "..." not in right:
        raise ValueError("the output of this einstein sum needs an ellipsis")
    return list(map(_labels, parts, spreads, strict=False)), output


def _spelled(sublist: Any) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if label is ... else letters[label] for label in concrete(sublist))


@implements(np.einsum)
def einsum(*operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    """The order of contraction is always optimised: it changes the result by rounding alone."""
    if isinstance(operands[0], str):
        subscripts, *values = operands
    else:
        subscripts, values = ",".join(map(_spelled, operands[1::2])), list(operands[:-1:2])
        subscripts += f"->{_spelled(operands[-1])}" if len(operands) % 2 else ""
    values = list(map(asarray, values))
    common = np.result_type(*(value.dtype for value in values))
    if dtype is not None and not np.can_cast(common, dtype):
        raise TypeError(f"einsum cannot cast its operands from {common} to {np.dtype(dtype)} safely")
    values = [array(value, common if dtype is None else dtype, copy=None) for value in values]
    total = contract(values, *_parse(subscripts, [value.ndim for value in values]))
    return ufuncs.deliver(total if total.cell is values[0].cell and total.ndim else result(total.atom, False), out)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b, axes = asarray(a), asarray(b), concrete(axes)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = axis_numbers(left, a.ndim), axis_numbers(right, b.ndim)
    if len(left) != len(right):
        raise ValueError("shape-mismatch for sum")
    summed = tuple(a.extents[k] for k in left), tuple(b.extents[k] for k in right)
    arrays.require_same(*summed, "shape-mismatch for sum: {} and {}")
    first = tuple(range(a.ndim))
    second = tuple(left[right.index(k)] if k in right else a.ndim + k for k in range(b.ndim))
    output = tuple(label for label in first + second if label not in left)
    dtype = np.result_type(a.dtype, b.dtype)
    return Array.new(contract([array(a, dtype), array(b, dtype)], [first, second], output).atom)


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = asarray(a), asarray(b)
    return result(tensordot(a, b, (-1, -1)).atom) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return inner(ravel(a).conj(), ravel(b))


@implements(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    vectors = [moveaxis(asarray(a), axisa, 0), moveaxis(asarray(b), axisb, 0)]
    # Which lengths are allowed depends on NumPy's version.
    np.cross(np.zeros(len(vectors[0])), np.zeros(len(vectors[1])))
    u, v = map(list, vectors)

    def component(j: int, k: int) -> Any:
        ahead, behind = (u[p] * v[q] if p < len(u) and q < len(v) else None for p, q in ((j, k), (k, j)))
        return ahead if behind is None else -behind if ahead is None else ahead - behind

    if len(u) == len(v) == 2:
        return asarray(component(0, 1))
    return moveaxis(stack([component(1, 2), component(2, 0), component(0, 1)], -1), -1, axisc)


@implements(np.linalg.cross)
def cross_in_space(x1: Any, x2: Any, /, *, axis: Any = -1) -> Array:
    if any(asarray(x).extents[axis] != 3 for x in (x1, x2)):
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return cross(x1, x2, axis=axis)
