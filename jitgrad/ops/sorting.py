"""Sorting and partitioning along the last axis, by NumPy's own routines and in its order, with NaN last."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.control import branch, nest, repeat
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import INT, ZERO, Poly, Shape, at, axes, flat_position, larger, look_up, size_of, smaller
from jitgrad.ir.values import BOOL, Atom, Var
from jitgrad.ops.arithmetic import cast, equal, is_nan, less, less_equal, named, select
from jitgrad.ops.indexing import index
from jitgrad.ops.routines import Routine

WORK_PER_KEY = 30
SAMPLE, MARGIN = 128, 8  # A pivot comes from a sorted sample, this far beyond the wanted ranks.
NARROWED_FROM, MAX_NARROWINGS = 1024, 16


def precedes(x: Atom, y: Atom) -> Atom:
    if x.dtype == BOOL:
        return ~x & y
    return less(x, y) | (is_nan(y) & equal(x, x)) if x.dtype.kind == "f" else less(x, y)


def permuted(x: Atom, order: Atom) -> Atom:
    position = axes(len(x.shape))
    return index(x, (*position[:-1], look_up(order, position)), x.shape)


class _SortRun(Routine):
    """sort_run(count, keys) sorts them. sort_run(count, keys, order) sorts `order`, which has positions in `keys`."""

    def evaluate(self, node: Node, machine: Any) -> Any:
        starts = [(machine(buffer).data, at(coordinates, [ZERO])) for buffer, coordinates in self.parts(node)]
        keys, *orders = (data[tuple(map(machine, start[:-1]))][machine(start[-1]) :] for data, start in starts)
        count, stable = machine(node.inputs[0]), node.attrs["stable"]
        for order in orders:
            order[:count] = order[np.argsort(keys[order[:count]], stable=stable)]
        if not orders:
            keys[:count].sort(stable=stable)
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        parts = self.parts(node)
        name = f"{'stable' * node.attrs['stable']}{'arg' * (len(parts) - 1)}sort_{parts[0][0].dtype.name}"
        starts = [atom for b, place in parts for atom in (b, flat_position(at(place, [ZERO]), b.shape))]
        return f"sort_run(work, {name!r}, {emitter.listed([node.inputs[0], *starts])})"

    def work(self, node: Node) -> Atom:
        return WORK_PER_KEY * node.inputs[0]


def _narrowed(vectors: Sequence[Any], sample: Any, length: Poly, first: Poly, last: Poly) -> tuple[Poly, Poly]:
    """Partition a vector until little remains round the ranks `first` to `last`, and give that range.

    The keys come first; any other vector moves with them. A split that gains nothing, as among equal keys, is the last.
    """
    keys, last = vectors[0], larger(first, last)  # They cross if no rank is wanted.

    def split(start: Poly, stop: Poly) -> list[Atom]:
        count = named(stop - start)
        repeat(Poly.of(SAMPLE), lambda k: sample.store([k], keys.load([start + k * count // SAMPLE])))
        SORT_RUN([Poly.of(SAMPLE)], sample, stable=False)
        above, below = (last - start) * SAMPLE // count + MARGIN, (first - start) * SAMPLE // count - MARGIN
        rank = select(less(first + last, start + stop), smaller(above, Poly.of(SAMPLE - 1)), larger(below, ZERO))
        pivot = sample.load([rank])

        # Swapping every element, whichever side it belongs to, leaves no branch to predict.
        def place(k: Poly, middle: Poly) -> list[Poly]:
            is_low = less(keys.load([start + k]), pivot)
            for vector in vectors:
                new, old = vector.load([start + k]), vector.load([middle])
                vector.store([start + k], old)
                vector.store([middle], new)
            return [middle + cast(is_low, INT)]

        (middle,) = repeat(count, place, [start])
        is_before, is_after = less_equal(middle, first), less(last, middle)
        # Nothing is less than NaN, so such a pivot gains nothing either.
        gains = less(start, middle) & (is_before | is_after)
        return [select(is_before, middle, start), select(is_after, middle, stop), gains]

    def narrow(_: Poly, start: Poly, stop: Poly, going: Atom) -> list[Atom]:
        is_worthwhile = going & less(2 * (last - first) + NARROWED_FROM, stop - start)
        return branch(is_worthwhile, partial(split, start, stop), lambda: [start, stop, going])

    def run() -> Sequence[Atom]:
        return repeat(Poly.of(MAX_NARROWINGS), narrow, [ZERO, length, less(ZERO, length)])[:2]

    return branch(less(NARROWED_FROM, length), run, lambda: [ZERO, length])


class _Ordering(Primitive):
    """op(x) orders each vector. op(x, first, last) need get only those ranks right, and the rest on the proper side."""

    def __call__(self, x: Atom, *ranks: Poly, stable: bool = False) -> Atom:
        return emit(self, x, *ranks, stable=stable)

    def sort_vectors(self, node: Node, memory: Any, keys: Any, order: Any = None) -> None:
        *batch, length = memory.shape(node.inputs[0].shape)
        ranks = memory.shape(node.inputs[1:])

        def scratch(size: Poly, dtype: np.dtype) -> Any:
            return memory.new(Var(dtype, (size,), "scratch"))

        def sort_vector(outer: Shape) -> None:
            vectors = [place.through((*outer, *axes(1))) for place in (keys, order) if place]
            if order:
                repeat(length, lambda i: vectors[1].store([i], i))
            if not ranks:
                return SORT_RUN([length], *vectors, **node.attrs)
            start, stop = _narrowed(vectors, scratch(Poly.of(SAMPLE), keys.buffer.dtype), length, *ranks)
            rest, count = [vector.through([start + axes(1)[0]]) for vector in vectors], named(stop - start)
            if not order:
                return SORT_RUN([count], *rest, stable=False)
            local, moved = scratch(length, INT), scratch(length, INT)
            repeat(count, lambda i: local.store([i], i))
            SORT_RUN([count], rest[0], local, stable=False)
            repeat(count, lambda i: moved.store([i], rest[1].load([local.load([i])])))
            repeat(count, lambda i: rest[1].store([i], moved.load([i])))

        nest(batch, sort_vector)

    def work(self, node: Node) -> Atom:
        return WORK_PER_KEY * size_of(node.inputs[0].shape)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        rng = np.random.default_rng(0)
        yield self, rng.standard_normal((3, 7))
        yield partial(self, stable=True), rng.integers(0, 4, (2, 2, 20), np.int16)
        yield lambda x: self(x, Poly.of(1), Poly.of(2)), rng.standard_normal(6)


class _Sort(_Ordering):
    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, inputs[0].shape),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        return np.sort(machine(node.inputs[0]), **node.attrs)

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return permuted(tangents[0], argsort(*node.inputs, **node.attrs))

    def lower(self, node: Node, memory: Any) -> None:
        keys = memory.take(node.inputs[0])
        self.sort_vectors(node, memory, keys)
        memory.define(node.outputs[0], keys)


class _Argsort(_Ordering):
    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(INT, inputs[0].shape, "order"),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        return np.argsort(machine(node.inputs[0]), **node.attrs)

    def lower(self, node: Node, memory: Any) -> None:
        (x, *ranks), (out,) = node.inputs, node.outputs
        held = memory.arrays[x]
        keys, order = held.place if held.is_stored and not ranks else memory.take(x), memory.new(out)
        self.sort_vectors(node, memory, keys, order)
        memory.define(out, order)


sort, argsort, SORT_RUN = _Sort("sort"), _Argsort("argsort"), _SortRun("sort_run")
