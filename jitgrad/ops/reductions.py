"""Sums and extremes over some axes of an array."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import Shape, axes, size_of
from jitgrad.ir.values import Atom, Var, constant
from jitgrad.ops import arithmetic
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.indexing import index


def kept(items: Sequence[Any], over: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in over)


def spread(reduced: Atom, over: Sequence[int], shape: Shape) -> Atom:
    """Broadcast the result of a reduction back over the axes that it removed."""
    return index(reduced, kept(axes(len(shape)), over), shape)


def identity_of(combine: Primitive, dtype: np.dtype) -> Atom:
    if combine is arithmetic.add:
        return constant(0, dtype)
    if dtype.kind in "iu":
        ends: tuple[Any, Any] = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        ends = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    return constant(ends[combine is arithmetic.minimum], dtype)


class Reduction(Primitive):
    def __init__(self, name: str, combine: Elementwise) -> None:
        super().__init__(name)
        self.combine = combine

    def __call__(self, x: Atom, over: Iterable[int] | None = None) -> Atom:
        return emit(self, x, over=tuple(range(len(x.shape)) if over is None else sorted(over)))

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, kept(inputs[0].shape, attrs["over"])),)

    def fold(self, inputs: Sequence[Atom], attrs: Attrs) -> Atom | None:
        return None if attrs["over"] else inputs[0]

    def evaluate(self, node: Node, machine: Any) -> Any:
        x = machine(node.inputs[0])
        reduce = self.combine.reference.reduce  # type: ignore[attr-defined]
        return reduce(x, node.attrs["over"], x.dtype, initial=machine(identity_of(self.combine, x.dtype)))

    def lower(self, node: Node, memory: Any) -> None:
        (x,), (out,), over = node.inputs, node.outputs, node.attrs["over"]
        target = memory.new(out)
        memory.nest(out.shape, lambda position: target.store(position, identity_of(self.combine, x.dtype)))
        memory.nest(
            x.shape, lambda position: target.store(kept(position, over), memory.read(x, position), self.combine)
        )
        memory.define(out, target)

    def source(self, node: Node, emitter: Any) -> str:
        return f"fold_lanes('{self.name}', {emitter.expression(node.inputs[0])})"

    def work(self, node: Node) -> Atom:
        return size_of(node.inputs[0].shape)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        x = np.random.default_rng(0).standard_normal((3, 4, 10))
        return [(lambda x, over=over: self(x, over), x) for over in ([0, 2], [1], None)]


class _Sum(Reduction):
    is_linear = takes_complex = True

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return self(tangents[0], node.attrs["over"])

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        adjoints.add(node.inputs[0], spread(cotangent, node.attrs["over"], node.inputs[0].shape))


class _Extreme(Reduction):
    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        (x,), over = node.inputs, node.attrs["over"]
        # Not node.result: if x is recomputed, it may round differently from the stored extreme.
        wins = arithmetic.equal(x, spread(self(x, over), over, x.shape)) | arithmetic.is_nan(x)
        share = 1 / reduce_sum(arithmetic.indicator(wins, x), over)
        return reduce_sum(arithmetic.select(wins, tangents[0], 0), over) * share


reduce_sum = _Sum("sum", arithmetic.add)
reduce_max, reduce_min = _Extreme("max", arithmetic.maximum), _Extreme("min", arithmetic.minimum)
FOLDS = {reduction.combine: reduction for reduction in (reduce_sum, reduce_max, reduce_min)}
