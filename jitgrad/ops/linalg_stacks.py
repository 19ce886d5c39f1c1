"""What the linear-algebra primitives share. All of them work on stacks of matrices with the same leading axes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit, emit_all
from jitgrad.ir.control import nest
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import ZERO, Poly, Shape, axes, size_of
from jitgrad.ir.values import Atom, Var, fresh_like
from jitgrad.ops.arithmetic import equal, indicator, less_equal, select
from jitgrad.ops.indexing import index, tabulate
from jitgrad.ops.lapack import Matrix
from jitgrad.ops.products import matmul, transposed


def diagonal_number(shape: Shape) -> Atom:
    """Zero on the main diagonal, and positive above it."""
    *_, i, j = axes(len(shape))
    return tabulate(j - i, shape)


def on_diagonal(shape: Shape) -> Atom:
    return equal(diagonal_number(shape), 0)


def identity_like(x: Atom) -> Atom:
    return indicator(on_diagonal(x.shape), x)


def triangle(x: Atom, lower: bool = True, strict: bool = False) -> Atom:
    number = diagonal_number(x.shape)
    return select(less_equal(number, -strict) if lower else less_equal(int(strict), number), x, 0)


def from_lower(x: Atom) -> Atom:
    """The symmetric matrix with this lower triangle."""
    return select(less_equal(diagonal_number(x.shape), 0), x, transposed(x))


def diagonal(x: Atom) -> Atom:
    position = axes(len(x.shape) - 1)
    return index(x, (*position, position[-1]), x.shape[:-1])


def corner(x: Atom, rows: Poly, columns: Poly) -> Atom:
    return index(x, axes(len(x.shape)), (*x.shape[:-2], rows, columns))


def per_row(vectors: Atom, shape: Shape) -> Atom:
    return index(vectors, axes(len(shape))[:-1], shape)


def per_column(vectors: Atom, shape: Shape) -> Atom:
    *batch, _, j = axes(len(shape))
    return index(vectors, (*batch, j), shape)


def per_matrix(numbers: Atom, shape: Shape) -> Atom:
    return index(numbers, axes(len(numbers.shape)), shape)


def times_transposed(a: Atom, b: Atom) -> Atom:
    """a @ b.T. Of two columns it is elementwise, so that it fuses."""
    if a.shape[-1] != 1:
        return matmul(a, transposed(b))
    *batch, i, j = axes(len(a.shape))
    shape = (*a.shape[:-1], b.shape[-2])
    return index(a, (*batch, i, ZERO), shape) * index(b, (*batch, j, ZERO), shape)


def sample_matrices(*shape: int, dtype: Any = np.float64, seed: int = 0) -> np.ndarray:
    """Not symmetric, but well conditioned, and positive definite if either triangle is mirrored."""
    noise = np.random.default_rng(seed).uniform(-1, 1, shape)
    return (noise + np.eye(shape[-2], shape[-1]) * (2 + 2 * np.sqrt(shape[-1]) + np.arange(shape[-1]))).astype(dtype)


class PerMatrix(Primitive):
    """An operation on each matrix of a stack. A subclass gives `reference`, in NumPy, for one of them."""

    def __call__(self, *operands: Atom, **attrs: Any) -> Any:
        results = emit_all(self, operands, attrs)
        return results if len(results) > 1 else results[0]

    def reference(self, *operands: Any, **attrs: Any) -> Sequence[Any]:
        raise NotImplementedError

    def evaluate(self, node: Node, machine: Any) -> Any:
        operands = [machine(atom) for atom in node.inputs]
        results = [np.zeros(machine.shape(out.shape), out.dtype) for out in node.outputs]
        for at in np.ndindex(operands[0].shape[:-2]) if operands[0].size else ():
            parts = self.reference(*(x[at] if x.ndim else x for x in operands), **node.attrs)
            for result, part in zip(results, parts, strict=True):
                result[at] = part
        return tuple(result[()] for result in results) if len(results) > 1 else results[0]

    def work(self, node: Node) -> Atom:
        return size_of(node.outputs[0].shape) * (node.inputs[0].shape[-1] + 4)


def read_lower(memory: Any, x: Var, position: Shape) -> Atom:
    return select(less_equal(position[-1], position[-2]), memory.read(x, position), 0)


def read_transposed(memory: Any, x: Var, position: Shape) -> Atom:
    return memory.read(x, (*position[:-2], position[-1], position[-2]))


def in_place(
    memory: Any,
    work: Var,
    element: Callable[[Shape], Atom],
    results: Sequence[Var],
    body: Callable[..., None],
    operands: Sequence[Var] = (),
) -> None:
    """Set the matrices `work` to `element(position)`, and emit `body(batch position, *parts)` for each.

    The parts are of `work`, the other `results` and the `operands`: each a `Matrix`, or the place of a
    vector or a number.
    """
    batch, made = work.shape[:-2], {out: memory.new(out) for out in (work, *results)}
    memory.nest(work.shape, lambda position: made[work].store(position, element(position)))
    places = made | {operand: memory.matrices(operand) for operand in operands}

    def part(var: Var, at: Shape) -> Any:
        shape = memory.shape(var.shape[len(batch) :])
        place = places[var].through((*at, *axes(len(shape))))
        return Matrix(place, *shape) if len(shape) == 2 else place

    nest(memory.shape(batch), lambda at: body(at, *(part(var, at) for var in places)))
    for out, place in made.items():
        memory.define(out, place)


class Solve(PerMatrix):
    """solve(m, b, *helpers) is the x with M x = b, or M.T x = b if `transposed`. M is a linear map given by m.

    A subclass says how a tangent of m acts, in `apply`, and gives the transpose of that, in `outer`.
    """

    is_linear = True  # In b. `transpose` covers m too.
    reads_lower_triangle = False  # Of b.

    def apply(self, change: Atom, x: Atom, attrs: Attrs) -> Atom:
        return matmul(transposed(change) if attrs["transposed"] else change, x)

    def outer(self, left: Atom, right: Atom, attrs: Attrs) -> Atom:
        """The gradient in m of the inner product of `left` with M `right`."""
        return times_transposed(left, right)

    def solve_in_place(self, m: Matrix, x: Matrix, *helpers: Callable[[Poly], Atom], **attrs: Any) -> None:
        raise NotImplementedError

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (fresh_like(inputs[1]),)

    def type_error(self, node: Node) -> str | None:
        m, b = node.inputs[:2]
        return None if (m.dtype, m.shape[:-1]) == (b.dtype, b.shape[:-1]) else "the operands do not fit"

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        (m, _, *helpers), (dm, db, *_) = node.inputs, tangents
        if dm:
            moved = self.apply(dm, node.result, node.attrs)
            db = db - moved if db else -moved
        return self(m, db, *helpers, **node.attrs)

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        (m, b, *helpers), flipped = node.inputs, node.attrs["transposed"]
        share = self(m, cotangent, *helpers, **node.attrs | {"transposed": not flipped})
        adjoints.add(b, share, discards=self.reads_lower_triangle)
        if adjoints.wants(m):
            pair = (node.result, -share) if flipped else (-share, node.result)
            adjoints.add(m, self.outer(*pair, node.attrs), discards=True)

    def lower(self, node: Node, memory: Any) -> None:
        (m, b, *helpers), (out,) = node.inputs, node.outputs
        read = partial(read_lower, memory, b) if self.reads_lower_triangle else partial(memory.read, b)

        def solve(at: Shape, x: Matrix, matrix: Matrix) -> None:
            readers = (lambda i, helper=helper: memory.read(helper, (*at, i)) for helper in helpers)
            self.solve_in_place(matrix, x, *readers, **node.attrs)

        in_place(memory, out, read, (), solve, [m])


class WithOwnRule(Primitive):
    """op(value, a, *helpers) is `value`, a function of `a` that is differentiated by `rule`, not as computed.

    `rule(tangent of a, result, a, *helpers)` gives the tangent.
    """

    takes_complex = True

    def __init__(self, name: str, rule: Callable[..., Atom], samples: Callable[[], Iterable[tuple[Any, ...]]]) -> None:
        super().__init__(name)
        self.rule, self.cases = rule, samples

    def __call__(self, value: Atom, *operands: Atom) -> Atom:
        return emit(self, value, *operands)

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (fresh_like(inputs[0]),)

    def evaluate(self, node: Node, machine: Any) -> Any:
        return machine(node.inputs[0])

    def differentiable_inputs(self, node: Node) -> Iterable[Atom]:
        return node.inputs[1:2]

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return self.rule(tangents[1], node.result, *node.inputs[1:]) if tangents[1] else None

    def element(self, node: Node, read: Callable[..., Atom], position: Sequence[Atom]) -> Atom:
        return read(node.inputs[0], position)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        return self.cases()
