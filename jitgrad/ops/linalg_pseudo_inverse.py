"""The pseudo-inverse and least squares, from an SVD but with a derivative rule of their own."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jitgrad.ir.poly import Poly
from jitgrad.ir.values import Atom, constant
from jitgrad.ops.arithmetic import indicator, less, not_equal, select
from jitgrad.ops.linalg_decompositions import svd
from jitgrad.ops.linalg_stacks import WithOwnRule, per_column, per_matrix, per_row, sample_matrices
from jitgrad.ops.products import matmul, transposed
from jitgrad.ops.reductions import reduce_max


class TruncatedSvd(NamedTuple):
    """The SVD of `a` without the singular values that are not `kept`.

    `is_rounding` says that those are too small to matter to the derivative.
    """

    a: Atom
    is_rounding: bool
    status: Atom
    s: Atom
    ut: Atom
    v: Atom
    kept: Atom

    @staticmethod
    def of(a: Atom, k: Poly, cutoff: Atom, is_rounding: bool) -> TruncatedSvd:
        """Keep what exceeds `cutoff` times the largest."""
        status, s, ut, v = svd(a, k, full=False)
        kept = less(per_matrix(cutoff * reduce_max(s, [len(s.shape) - 1]), s.shape), s)
        return TruncatedSvd(a, is_rounding, status, s, ut, v, kept)

    def _from_left_basis(self, x: Atom) -> Atom:
        return matmul(self.v * per_column(select(self.kept, 1 / self.s, 0), self.v.shape), x)

    def pseudo_inverse(self) -> Atom:
        truncation = () if self.is_rounding else (self.s, self.ut, self.v, self.kept)
        return PSEUDO_INVERSE(self._from_left_basis(self.ut), self.a, *truncation)

    def solve(self, b: Atom) -> Atom:
        # Multiplying by the pseudo-inverse would leave a residual that grows with the condition number.
        return REFINED(self._from_left_basis(matmul(self.ut, b)), matmul(self.pseudo_inverse(), b))


def _change_when_truncated(change: Atom, s: Atom, ut: Atom, v: Atom, kept: Atom) -> Atom:
    """Add to a change what it gains, in the truncated matrix, from turning kept vectors towards dropped ones."""
    inner = matmul(matmul(ut, change), v)
    shape = inner.shape
    rows, columns, row_is_kept = per_row(s, shape), per_column(s, shape), per_row(kept, shape)
    large, small = select(row_is_kept, rows, columns), select(row_is_kept, columns, rows)
    across = not_equal(indicator(row_is_kept, s), indicator(per_column(kept, shape), s))
    weight = select(across, small / select(across, (large - small) * (large + small), 1), 0)
    extra = weight * (small * inner + large * transposed(inner))
    return change + matmul(matmul(transposed(ut), extra), transposed(v))


def _pseudo_inverse_rule(change: Atom, p: Atom, a: Atom, *truncation: Atom) -> Atom:
    """For a constant rank. Unlike the rule for singular vectors, it holds where singular values are equal."""
    change = _change_when_truncated(change, *truncation) if truncation else change
    moved = matmul(p, change)
    tall = matmul(matmul(p, transposed(p)), transposed(change))
    wide = matmul(transposed(moved), p)
    return tall - matmul(moved + matmul(tall, a), p) + wide - matmul(matmul(p, a), wide)


def _truncated_samples(use: Callable[[TruncatedSvd], Atom]) -> Iterable[tuple[Any, ...]]:
    for cutoff in (1e-15, 0.8):
        yield (
            lambda a, c=cutoff: use(TruncatedSvd.of(a, a.shape[-1], constant(c, a.dtype), c < 0.1)),
            sample_matrices(4, 3),
        )


PSEUDO_INVERSE = WithOwnRule(
    "pseudo_inverse", _pseudo_inverse_rule, lambda: _truncated_samples(TruncatedSvd.pseudo_inverse)
)
# A more accurate value of its operand.
REFINED = WithOwnRule("refined", lambda change, *_: change, lambda: _truncated_samples(lambda t: t.solve(t.a * t.a)))
