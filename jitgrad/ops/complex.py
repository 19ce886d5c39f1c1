"""Making complex numbers and taking them apart. These are linear over the reals, but not holomorphic."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.ir.nodes import Attrs, Node, defined_by
from jitgrad.ir.poly import ONE, ZERO, Poly, axes
from jitgrad.ir.values import Atom, complex_dtype, is_complex, real_dtype
from jitgrad.ops import arithmetic
from jitgrad.ops.elementwise import Elementwise, stretched
from jitgrad.ops.indexing import empty, index, update


class _FromParts(Elementwise):
    def result_dtype(self, inputs: Sequence[Atom], attrs: Attrs) -> np.dtype:
        return complex_dtype(inputs[0].dtype)

    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        return self(0, change) if k else self(change, 0)

    def pulled(self, node: Node, k: int, cotangent: Atom, guarded: bool) -> Atom:
        return (real, imag)[k](cotangent)


class _Part(Elementwise):
    def result_dtype(self, inputs: Sequence[Atom], attrs: Attrs) -> np.dtype:
        return real_dtype(inputs[0].dtype)

    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        return self(change)

    def pulled(self, node: Node, k: int, cotangent: Atom, guarded: bool) -> Atom:
        return from_parts(cotangent, 0) if self is real else from_parts(0, cotangent)


class _Conjugate(Elementwise):
    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        return self(change)

    def pulled(self, node: Node, k: int, cotangent: Atom, guarded: bool) -> Atom:
        return self(cotangent)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield self, np.array([1 + 2j, -3j])


def _joined(x: Any, y: Any) -> Any:
    z = np.empty(np.broadcast(x, y).shape, complex_dtype(x.dtype))
    z.real, z.imag = x, y
    return z


def _part(name: str, k: int) -> Elementwise:
    def simplify(z: Atom) -> Atom | None:
        return made.inputs[k] if (made := defined_by(z, from_parts)) else None

    return _Part(name, getattr(np, name), "", [arithmetic.ONE], kinds="c", simplify=simplify)


def _simplify_conjugate(z: Atom) -> Atom | None:
    if not is_complex(z):
        return z
    return twice.inputs[0] if (twice := defined_by(z, conjugate)) else None


from_parts = _FromParts("complex", _joined, "", [arithmetic.ONE] * 2, domain=arithmetic.PAIR)
real, imag = _part("real", 0), _part("imag", 1)
conjugate: Elementwise = _Conjugate(
    "conjugate", np.conjugate, "", [arithmetic.ONE], kinds="c", simplify=_simplify_conjugate
)


def interleaved(z: Atom) -> Atom:
    """A real array with a last axis that holds the two parts, as they lie in memory."""
    return interleave(real(z), imag(z), z.shape)


def interleave(x: Atom, y: Atom, shape: tuple[Poly, ...]) -> Atom:
    both = empty((*shape, Poly.of(2)), x.dtype)
    for side, part in ((ZERO, x), (ONE, y)):
        both = update(both, stretched(part, shape), (*axes(len(shape)), side))
    return both


def deinterleave(both: Atom) -> list[Atom]:
    shape = both.shape[:-1]
    return [index(both, (*axes(len(shape)), side), shape) for side in (ZERO, ONE)]


def from_interleaved(both: Atom) -> Atom:
    return from_parts(*deinterleave(both))
