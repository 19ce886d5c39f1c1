"""Matrix products, and the BLAS call that large ones become."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.control import nest, repeat
from jitgrad.ir.cost import is_small
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import AXES, INT, ONE, ZERO, Poly, Shape, at, axes, flat_position, size_of
from jitgrad.ir.values import Atom, Var, constant, use, variables_in
from jitgrad.ops.arithmetic import add
from jitgrad.ops.complex import conjugate
from jitgrad.ops.indexing import index
from jitgrad.ops.routines import Routine

# Up to this many multiplications, unrolled loops beat the cost of a BLAS call.
INLINE_PRODUCT = 512
FEW_ROWS = 24


def transposed(x: Atom) -> Atom:
    *batch, i, j = axes(len(x.shape))
    return index(x, (*batch, j, i), (*x.shape[:-2], x.shape[-1], x.shape[-2]))


class _Matmul(Primitive):
    """The product of two stacks of matrices with the same leading axes."""

    is_linear = True  # In each operand.
    takes_complex = True

    def __call__(self, a: Atom, b: Atom) -> Atom:
        return emit(self, a, b)

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, (*inputs[0].shape[:-1], inputs[1].shape[-1])),)

    def type_error(self, node: Node) -> str | None:
        a, b = node.inputs
        return None if (a.dtype, *a.shape[:-2], a.shape[-1]) == (b.dtype, *b.shape[:-1]) else "the operands do not fit"

    def evaluate(self, node: Node, machine: Any) -> Any:
        return machine(node.inputs[0]) @ machine(node.inputs[1])

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        (a, b), (da, db) = node.inputs, tangents
        return self(da, b) + self(a, db) if da and db else self(da or a, db or b)

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        a, b = node.inputs
        if adjoints.wants(a):
            adjoints.add(a, self(cotangent, transposed(conjugate(b))))
        if adjoints.wants(b):
            adjoints.add(b, self(transposed(conjugate(a)), cotangent))

    def lower(self, node: Node, memory: Any) -> None:
        (a, b), (out,) = node.inputs, node.outputs
        *batch, m, n = out.shape
        k = a.shape[-1]
        if is_for_blas(a, b):
            _multiply_into(target := memory.new(out), a, b, memory, adds=False)
        else:
            target = memory.new(out)

            def step(position: Shape) -> None:
                *outer, i, inner, j = position
                target.store(
                    (*outer, i, j), memory.read(a, (*outer, i, inner)) * memory.read(b, (*outer, inner, j)), add
                )

            memory.nest(out.shape, lambda position: target.store(position, constant(0, out.dtype)))
            memory.nest((*batch, m, k, n), step)
        memory.define(out, target)

    def work(self, node: Node) -> Atom:
        return size_of(node.outputs[0].shape) * node.inputs[0].shape[-1]

    def samples(self) -> Iterable[tuple[Any, ...]]:
        draw = np.random.default_rng(0).standard_normal
        yield self, draw((2, 3)), draw((3, 4))
        yield self, draw((2, 6)).view(complex), draw((3, 8)).view(complex)
        yield lambda a, b: self(transposed(a), b), draw((2, 11, 9)), draw((2, 11, 10))
        yield lambda a, b: self(a, transposed(b)), draw((9, 11), np.float32), draw((10, 11), np.float32)


class _AddProduct(Primitive):
    """add_product(x, a, b, *coordinates) is add_at(x, a @ b, *coordinates). It is made just before lowering."""

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, inputs[0].shape, inputs[0].name),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        x, a, b, *coordinates = node.inputs
        result = np.array(machine(x))
        np.add.at(result, machine.grid(coordinates, (*a.shape[:-1], b.shape[-1])), machine(a) @ machine(b))
        return result

    def lower(self, node: Node, memory: Any) -> None:
        x, a, b, *coordinates = node.inputs
        whole, product = memory.take(x), Var(x.dtype, (*a.shape[:-1], b.shape[-1]))
        is_affine = not any(var.shape for var in variables_in(coordinates))
        if is_affine and (target := whole.through(memory.shape(coordinates))).suits_blas(memory.shape(product.shape)):
            _multiply_into(target, a, b, memory, adds=True)
        else:
            _multiply_into(terms := memory.new(product), a, b, memory, adds=False)
            memory.nest(
                product.shape, lambda at: whole.store([memory.read(c, at) for c in coordinates], terms.load(at), add)
            )
        memory.define(node.outputs[0], whole)

    def work(self, node: Node) -> Atom:
        return size_of(node.inputs[1].shape) * node.inputs[2].shape[-1]


def is_for_blas(a: Atom, b: Atom) -> bool:
    extents = (*a.shape[-2:], b.shape[-1])
    return a.dtype.kind == "f" and not is_small(extents, INLINE_PRODUCT) and ONE not in extents


def _multiply_into(target: Any, a: Var, b: Var, memory: Any, adds: bool) -> None:
    """A loop over the rows that the left operand has in memory, if it has enough of them."""
    *batch, m, k, n = memory.shape((*a.shape, b.shape[-1]))
    places, (i, j) = [memory.matrices(a), memory.matrices(b), target], axes(2)

    def multiply(outer: Shape) -> None:
        left, right, out = (place.through((*outer, i, j)) for place in places)
        extents = [m, n, k]
        if out.matrix(())[3]:
            extents, (left, right, out) = [n, m, k], (place.through((j, i)) for place in (right, left, out))
        along = 2 * left.matrix(())[3]
        if is_small((extents[along],), FEW_ROWS) or (along and right.matrix(())[3]):
            return GEMM(extents, left, right, out, adds=adds)
        if along and not adds:
            nest(extents[:2], lambda at: out.store(at, constant(0, a.dtype)))
        count, extents[along] = extents[along], ONE

        def one_row(row: Poly) -> None:
            parts = (left.through((row, j)), right, out.through((row, j)))
            parts = (left.through((i, row)), right.through((row, j)), out) if along else parts
            GEMM(extents, *parts, adds=adds or bool(along), along=along)

        repeat(count, one_row)

    nest(batch, multiply)


def row_products(loop: Node) -> list[Node]:
    """The products of which this loop's iterations each do one row."""
    return [node for block in loop.blocks for node in block.nodes if node.op is GEMM and "along" in node.attrs]


def blas_layout(buffer: Var, coordinates: Shape) -> tuple[Poly, Poly, bool] | None:
    """The offset, leading dimension and transposition of the matrix at `coordinates`, if it has such strides."""
    address = flat_position(coordinates, buffer.shape)
    down, across = (address.slope(axis) for axis in AXES[:2])
    if down is None or across is None or ONE not in (down, across):
        return None
    # Both strides are 1 in a buffer that is one column wide.
    flipped = across != 1 or (down == 1 and coordinates[-1] == axes(1)[0])
    return at([address], (ZERO, ZERO))[0], across if flipped else down, flipped


class _Gemm(Routine):
    """gemm(m, n, k, then for each of A, B and C: a buffer and its coordinates) sets C = A @ B, or `adds` it to C.

    With `along`, that one of m, n and k is 1, and the loop around it runs along that axis.
    """

    def combine(self, node: Node) -> Any:
        return add if node.attrs["adds"] else None

    def over_rows(self, node: Node, count: Poly, locate: Callable[[Poly, Var, Shape], Any]) -> None:
        """Emit `count` iterations as one product. `locate` gives a part's place in a given iteration."""
        extents, (i, j), along = list(node.inputs[:3]), axes(2), node.attrs["along"]
        extents[along], row = count, Var(INT)
        places = (locate(use(row), *part) for part in self.parts(node))
        parts = [
            replace(place, coordinates=tuple(c.substitute({row: axis}) for c in place.coordinates))
            for place, axis in zip(places, (j, i, ZERO) if along else (i, ZERO, i), strict=True)
        ]
        self(extents, *parts, adds=node.attrs["adds"])

    def evaluate(self, node: Node, machine: Any) -> Any:
        m, n, k = node.inputs[:3]
        (a, in_a), (b, in_b), (c, in_c) = (
            (machine(buffer).data, machine.grid(coordinates, shape))
            for (buffer, coordinates), shape in zip(self.parts(node), ((m, k), (k, n), (m, n)), strict=True)
        )
        c[in_c] = a[in_a] @ b[in_b] + (c[in_c] if node.attrs["adds"] else 0)
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        matrices = [(buffer, *(blas_layout(buffer, place) or ())) for buffer, place in self.parts(node)]
        return emitter.gemm(node.inputs[:3], matrices, node.attrs["adds"])

    def work(self, node: Node) -> Atom:
        return size_of(node.inputs[:3]) // 4


matmul, ADD_PRODUCT, GEMM = _Matmul("matmul"), _AddProduct("add_product"), _Gemm("gemm")
