"""Complex matrices as real ones of twice the order, in which x + iy is the block [[x, -y], [y, x]].

Sums, products, inverses and conjugate transposes carry over, and so does whatever is made of them. Each
singular value appears twice.
"""

from collections.abc import Iterator

from jitgrad.ir.poly import axes
from jitgrad.ir.values import Atom, constant, is_complex, real_dtype
from jitgrad.ops.arithmetic import cast, less, select
from jitgrad.ops.complex import conjugate, from_parts, imag, real
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.indexing import empty, index, update
from jitgrad.ops.linalg_stacks import diagonal_number, on_diagonal
from jitgrad.ops.products import transposed


def _blocks(z: Atom) -> Iterator[tuple[int, int, Atom]]:
    x, y = (stretched(part(z), z.shape) for part in (real, imag))
    yield from ((0, 0, x), (1, 0, y), (0, 1, -y), (1, 1, x))


def embedded(z: Atom) -> Atom:
    """A real matrix is left as it is."""
    if not is_complex(z):
        return z
    *batch, i, j = axes(len(z.shape))
    whole = empty((*z.shape[:-2], 2 * z.shape[-2], 2 * z.shape[-1]), real_dtype(z.dtype))
    for p, q, part in _blocks(z):
        whole = update(whole, part, (*batch, 2 * i + p, 2 * j + q))
    return whole


def embedded_band(z: Atom) -> Atom:
    """The same for the storage of `solve_banded`. With k diagonals on one side, there come to be 2 k + 1."""
    *batch, i, j = axes(len(z.shape))
    whole = stretched(constant(0, real_dtype(z.dtype)), (*z.shape[:-2], 2 * z.shape[-2] + 1, 2 * z.shape[-1]))
    for p, q, part in _blocks(z):
        whole = update(whole, part, (*batch, 2 * i + 1 + p - q, 2 * j + q))
    return whole


def _every_other(x: Atom, axis: int, start: int = 0) -> Atom:
    position, shape = list(axes(len(x.shape))), list(x.shape)
    position[axis], shape[axis] = 2 * position[axis] + start, shape[axis] // 2
    return index(x, position, tuple(shape))


def as_real_rows(columns: Atom) -> Atom:
    """Complex columns, in the form that an embedded matrix acts on."""
    return _every_other(embedded(columns), -1)


def from_real_rows(columns: Atom) -> Atom:
    return from_parts(_every_other(columns, -2), _every_other(columns, -2, 1))


def extracted(result: Atom, given: Atom) -> Atom:
    """The matrix that `result` stands for, which was computed from `embedded(given)`."""
    return from_real_rows(_every_other(result, -1)) if is_complex(given) else result


def unpaired(values: Atom, given: Atom) -> Atom:
    """The same for singular values."""
    return _every_other(values, -1) if is_complex(given) else values


def hermitian(a: Atom, lower: bool) -> Atom:
    """The matrix that one triangle stands for. As in LAPACK, the imaginary part of the diagonal is ignored."""
    number = diagonal_number(a.shape)
    mirrored = select(less(number if lower else -number, 0), a, conjugate(transposed(a)))
    return select(on_diagonal(a.shape), cast(real(a), a.dtype), mirrored) if is_complex(a) else mirrored
