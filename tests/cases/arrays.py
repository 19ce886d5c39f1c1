"""NumPy's functions, and the methods of its arrays."""

import math
import operator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def changed(change, a, *args, **options):
    """A copy of `a` after a function has written to it."""
    a = a.copy()
    change(a, *args, **options)
    return a


@np.vectorize
def ramp(x, knee=0.2):
    return x * knee if x < knee else np.sqrt(x)


def halvings(x):
    count = 0
    while abs(x) > 0.3:
        x, count = x / 2, count + 1
    return x, count


CREATION = [
    lambda v, n: (
        np.fromiter((2 * k for k in range(n)), int, count=n),
        np.fromiter(v, v.dtype, 2),
        np.eye(n, order="F"),
    ),
    lambda v, p: (
        np.linspace(v, 2, 3, axis=1),
        np.logspace(0, v, 2, axis=-1),
        np.geomspace(p, 9, 3, dtype=float, axis=1),
    ),
    lambda m, g: (np.asfortranarray(m), np.asarray_chkfinite(m)),
    lambda g: np.asarray_chkfinite(g),
    lambda m, u: (np.resize(m, (2, 7)), np.resize(u, 25)),
    lambda n, c: (np.zeros(n), np.ones((n, 2), int), np.full((2, n), c), np.empty((n, 3)).shape),
    lambda m, c: (np.zeros_like(m), np.ones_like(m, bool), np.full_like(m, c), np.empty_like(m).shape),
    lambda v: (np.full((2, len(v)), v), np.zeros_like(v, shape=(2, 3))),
    lambda v, c: (np.array([v, 2 * v]), np.array([[c, 1], [2, c]]), np.array(v, ndmin=3), np.array(c)),
    lambda m: (np.asarray(m), np.asanyarray(m, float), np.copy(m), m.copy(), np.array(m, order="F")),
    lambda m: np.ascontiguousarray(m.T),
    lambda m: (m.astype(int), m.astype(bool), np.astype(m, float), m.astype(m.dtype, copy=False)),
    lambda i: (np.int8(i), np.int16(i), np.int32(i), np.int64(i), np.float32(i), np.float64(i), np.bool_(i)),
    lambda i: (np.complex64(i), np.complex128(i)),
    lambda i: (np.uint8(i), np.uint16(i), np.uint32(i), np.uint64(i), np.float64("inf")),
    lambda v: np.fromiter((2 * x for x in v), float),
    lambda n: (np.arange(n), np.arange(2, n, 3), np.arange(n, 0, -2), np.arange(n, dtype=np.float32)),
    lambda c: (np.arange(c, 3.1, 0.25), np.arange(c, 5, 0.5, dtype=int)),
    lambda c, n: (np.linspace(c, 2, n), np.linspace(0, c, n + 1, endpoint=False, retstep=True)),
    lambda v, w: (np.linspace(v, w, 3), np.linspace(0, 9, 5, dtype=int), np.linspace(v, w, 1, retstep=True)[0]),
    lambda c, n: (np.logspace(c, 2, n), np.logspace(0, c, 3, base=2), np.geomspace(c, 9, n), np.geomspace(-1, -c, 3)),
    lambda n: (np.eye(n), np.eye(n, 3, -1, int), np.identity(n), np.tri(n), np.tri(2, n, 1, bool)),
    lambda m, c: (changed(lambda a: a.fill(c), m), changed(np.fill_diagonal, m, c)),
    lambda s, v: changed(np.fill_diagonal, s, v),
    lambda m, u: (changed(np.copyto, m, u), changed(np.copyto, m, u, where=m > 0)),
    lambda v, u: (np.meshgrid(v, u), np.meshgrid(v, u, [1, 2], indexing="ij"), np.meshgrid(v, u, sparse=True)),
    lambda n: (np.mgrid[:n, 1:4], np.mgrid[0:1:5j, :n:2], np.mgrid[:n], np.ogrid[:n, -1:1:3j]),
    lambda v, c: (np.r_[0, v, c], np.r_[:3, v], np.c_[v, 2 * v]),
    lambda m, v: (np.r_[m, m], np.c_[m, v]),
    lambda s, i, b: s[np.ix_(i, b)],
    lambda n: (np.indices((n, 2)), np.indices((2, n), float, sparse=True), np.diag_indices(n)),
    lambda s: (s[np.diag_indices_from(s)], s[np.tril_indices_from(s)], s[np.triu_indices_from(s, 1)]),
    lambda n, c: np.fromfunction(lambda i, j: i * c + j, (n, 3)),
]

SHAPES = [
    lambda t: (np.shape(t), np.ndim(t), np.size(t), np.size(t, -1), t.shape, t.ndim, t.size, t.itemsize, t.nbytes),
    lambda t: (t.T, t.mT, np.transpose(t, (1, 0, 2)), t.transpose(2, 0, 1), np.matrix_transpose(t)),
    lambda t: (np.moveaxis(t, 0, -1), np.moveaxis(t, (0, 1), (2, 0)), np.swapaxes(t, 0, 2), t.swapaxes(1, -1)),
    lambda t: (t.transpose(np.argsort((2, 0, 1))), t.reshape(np.prod(t.shape[:2]), t.shape[2])),
    lambda t: (np.rollaxis(t, 2), np.rollaxis(t, 0, 3), np.rollaxis(t, 0, -1)),
    lambda t: (t.reshape(2, -1), np.reshape(t, (t.shape[2], 2, t.shape[1])), t.reshape((-1, 2), order="F")),
    lambda m: (m.ravel(), np.ravel(m, "F"), m.flatten(), m.T.flatten()),
    lambda m: m.reshape(7, -1),
    lambda v, z: (np.expand_dims(v, (0, -1)), np.squeeze(v[None, :, None]), v[None].squeeze(0), z.squeeze()),
    lambda z, v, m: (np.atleast_1d(z), np.atleast_2d(z, v), np.atleast_3d(z, v, m)),
    lambda m, u: (np.broadcast_to(u, m.shape), np.broadcast_arrays(m, u), np.broadcast_shapes(m.shape, (2, 1, 1))),
    lambda m, c: (m.real, m.imag, np.real(m), np.imag(m), m.conj(), m.conjugate(), np.real(c), np.imag(c)),
    lambda v, z, c: [np.isscalar(x) for x in (v, z, c, z + 1, [c])] + [np.iscomplexobj(v), np.isrealobj(c)],
    lambda v, c: np.ones(2, np.result_type(v, c)),
    lambda v, z: (v.tolist(), z.tolist(), z.item(), np.array(v.tolist())),
    lambda m: (m.tolist(), m.item(3), m.item(1, 2), m[:1, :1].item()),
    lambda m: (m.flat[1::3], m.T.flat[2], np.sum(m.flat), changed(lambda a: operator.setitem(a.flat, 4, 0), m)),
    lambda s, v: changed(lambda a: operator.setitem(a.flat, slice(None, None, len(v) + 1), v), s),
]

JOINING = [
    lambda m: (np.concatenate([m, m], 1, np.zeros_like(np.tile(m, 2))), np.stack([m], out=np.zeros_like(m[None]))),
    lambda v: np.concatenate([v[:1]], out=np.zeros_like(v)),
    lambda i: (np.vstack([i, i], dtype=float), np.hstack([i, 1], dtype=np.float32)),
    lambda v, u, i: (np.concatenate([v, u, [1, 2]]), np.concatenate((v, i)), np.concatenate([i, i], dtype=float)),
    lambda m, q: (np.concatenate([m, q.T], -1), np.concatenate([m, q], None), np.concatenate(m)),
    lambda m: (np.stack([m, 2 * m], 1), np.stack([row * 2 for row in m], -1)),
    lambda m, v, u: (np.vstack([m, u]), np.hstack([v, 1, u]), np.hstack([m, m]), np.column_stack([v, m])),
    lambda m, v: (np.dstack([m, m]), np.dstack([v, v]), np.vstack([2 * row for row in m])),
    lambda m, q: np.vstack([m, q]),
    lambda s, v, c: (np.block([[s, v[:, None]], [v, c]]), np.block([v, c]), np.block([[[c]], [[1]]])),
    lambda m, u, c: (np.append(u, c), np.append(m, u), np.append(m, [u], 0)),
    lambda m, v, c: (np.insert(v, 0, c), np.insert(v, -1, [1, c]), np.insert(m, 2, v, 1), np.insert(v, len(v), 0)),
    lambda v: np.insert(v, len(v) + 1, 0),
    lambda m, i, j: (np.delete(m, j, 0), np.delete(m, -1), np.delete(m, i, 0), np.delete(m, slice(0, None, 2), 1)),
    lambda t: (np.split(t, 2), np.split(t, [1, 3, 99], 1), np.array_split(t, 3, 1), np.array_split(t, 4, -1)),
    lambda t: (np.hsplit(t, [2]), np.vsplit(t, 2), np.dsplit(t, [1]), np.unstack(t)),
    lambda v: np.split(v, 2),
]

REARRANGING = [
    lambda v, j: (np.roll(v, 1), np.roll(v, -2), np.roll(v, 0), np.roll(v, 25), np.roll(v, j), np.roll(v, -j)),
    lambda m: (np.roll(m, 1), np.roll(m, -1, 0), np.roll(m, (1, -2), (0, 1)), np.roll(m, 1, (0, 1))),
    lambda v, i: [np.roll(v, k) for k in i],
    lambda t: (np.flip(t), np.flip(t, (0, 2)), np.flipud(t), np.fliplr(t)),
    lambda t: [np.rot90(t, k, (1, 2)) for k in (0, 1, 2, -1)],
    lambda m, v, z: (np.tile(v, 2), np.tile(v, (2, 1)), np.tile(m, 2), np.tile(m, (2, 1, 2)), np.tile(z, 3)),
    lambda m, v, j: (np.repeat(m, 2), m.repeat(2, 0), np.repeat(m, 0, 1), np.repeat(v, j), np.repeat(1.5, j)),
    lambda u, i: np.repeat(u, i[: len(u)]),
    lambda c: np.repeat(c, -1),
    lambda m, v: (np.kron(m[:2], m[:, :2]), np.kron(np.eye(2), v), np.kron(v, 2.0)),
    lambda t, v, j: (np.tril(t), np.triu(t, 1), np.tril(v, -1), np.triu(t[0], -j), np.tril(t > 0)),
    lambda m, v: (np.diag(v), np.diag(v, -1), np.diag(m), np.diag(m, 2), np.diag(m, -20), np.diagflat(m[:1], 1)),
    lambda t: (np.diagonal(t), t.diagonal(1, 2, 1), np.trace(t), t.trace(-1, 1, 2)),
    lambda m, v: (sliding_window_view(v, 3), sliding_window_view(m, (2, 3)), sliding_window_view(m, 2, axis=0)),
    lambda m, c: (np.pad(m, 1), np.pad(m, ((0, 2), (1, 0)), constant_values=c), np.pad(m, {1: (1, 2)})),
    lambda m: np.pad(m, (1, 2), constant_values=((1, 2), (3, 4))),
    lambda m: [np.pad(m, (1, 2), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
    lambda v: [np.pad(v, (25, 30), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
    lambda v, j: [np.pad(v, j, mode) for mode in ("constant", "wrap", "reflect")] + [np.pad(v[:1], 2, "reflect")],
    lambda m: [np.pad(m, 2, mode) for mode in ("maximum", "minimum", "mean")],
    lambda v: (np.pad(v, 2, "linear_ramp", end_values=(4, -4)), np.pad(v, 1, "median")),
    lambda v: np.pad(v, -1),
]

SELECTION = [
    lambda m, i, b: (np.unravel_index(i, m.shape, "F"), np.ravel_multi_index((i, i % 3), m.shape, order="F")),
    lambda m, b: m.compress(b, 0),
    lambda m, u: (changed(np.putmask, m, m > 0, u), changed(np.putmask, m, m < 0, 2), changed(np.putmask, m, m, [])),
    lambda m, u: (changed(np.place, m, m > 0, u[:2]), changed(lambda a: np.place(a.T, m > 0, [1, 2, 3]), m)),
    lambda m, u: changed(np.place, m, u > 0, 1),
    lambda m, u: (ramp(m * 1.0), ramp(m * 1.0, knee=abs(u) + 0.1), ramp(0.7)),
    lambda m, c: (np.vectorize(halvings, "di")(m), np.vectorize(math.erf, otypes=[float])(c * m)),
    lambda v, u: np.vectorize(np.polyval, otypes=[float], excluded=[0])(np.float64(u), v),
    lambda m, i: (np.take(m, i), m.take(i, 0), m.take(1, 1), np.take(m, [[0, -1]], 1), np.take(m, [])),
    lambda v, i: (np.take(v, 3 * i - 4, mode="wrap"), np.take(v, 3 * i - 4, mode="clip"), v.take(-1)),
    lambda i: (np.take(np.arange(300), np.uint8(i), mode="wrap"), np.clip(np.uint8(i), -5, 300)),
    lambda v: np.take(v, [0, 99]),
    lambda m: (np.take_along_axis(m, m.argmax(1, keepdims=True), 1), np.take_along_axis(m, np.array([[1], [0]]), 0)),
    lambda m, v: changed(np.put_along_axis, m, m.argmin(1, keepdims=True), v[:, None], 1),
    lambda m, u, i: (changed(np.put, m, i, u), changed(lambda a: a.put(-1, 7), m)),
    lambda m: (np.nonzero(m > 0), (m > 0).nonzero(), np.where(m > 0), np.flatnonzero(m > 0), np.argwhere(m > 0)),
    lambda m, b: (np.compress(b, m, 0), np.extract(m > 0, m)),
    lambda m, u, c: (np.where(m > 0, m, u), np.where(u > 0, c, 0), np.where(c > 0, 1, 2)),
    lambda v, c: (np.select([v > 1, v > 0], [v, c], -v), np.select([v < 0], [1])),
    lambda u, i: (np.choose(i[: len(u)] % 3, [u, 2 * u, u * u]), i.choose([1.5, 2.5], mode="clip")),
    lambda v: np.piecewise(v, [v < -1, v > 0.5], [lambda x: x * x, 3, np.negative]),
    lambda m, i: (np.unravel_index(i, m.shape), np.ravel_multi_index((i, i % 3), m.shape)),
    lambda m: m[np.unravel_index(m.argmax(), m.shape)],
    lambda m: (np.apply_along_axis(np.cumsum, 0, m), np.apply_along_axis(lambda row: row @ row, 1, m)),
    lambda m: (sum(m[at] * at[1] for at in np.ndindex(m.shape)), sum(x * at[0] for at, x in np.ndenumerate(m))),
    lambda m, i: (changed(np.add.at, m, i, m[i] ** 2), changed(np.subtract.at, m, (i, i % 3), 1)),
    lambda m, v, i: (changed(np.add.at, m.T, (slice(None), i), v[i]), changed(np.add.at, v, v > 0, 2)),
    lambda v, w, i: (changed(np.maximum.at, v, i, w[i]), changed(np.multiply.at, v, i, 2)),
    lambda v, i: (changed(np.negative.at, v, i), changed(np.add.at, v, 1, 2)),
    lambda v: changed(np.add.at, v, [99], 1),
]

REDUCTIONS = [
    lambda m: (np.var(m, 0, correction=1), np.std(m, 1, mean=m.mean(1, keepdims=True))),
    lambda h, b: (np.nanmean(h, 0, where=b[:, None]), np.nanstd(h, where=b[:, None], correction=1)),
    lambda m, v: (np.cumulative_sum(m, axis=1, include_initial=True), np.cumulative_prod(v, include_initial=True)),
    lambda m: np.cumulative_sum(m),
    lambda i: (np.gcd.reduce(6 * i), np.lcm.accumulate(i + 1), np.gcd.outer(i, -i)),
    lambda t, z: (t.sum(), np.sum(t, (0, 2)), t.sum(-1, keepdims=True), np.sum(t > 0), t.sum(()), np.sum(z)),
    lambda m: (m.sum(0, float), m.sum(1, initial=2, where=m > 0), np.sum(m, 0, out=np.empty(m.shape[1], m.dtype))),
    lambda m: (m.prod(), np.prod(m, 0), m.prod(1, keepdims=True, initial=2, where=m > 0), np.prod(m.shape)),
    lambda t: (t.max(), np.max(t, 1), np.amax(t, (0, 2), keepdims=True), t.min(), np.min(t, -1), np.amin(t, 0)),
    lambda m: (m.max(1, initial=0), m.min(0, initial=9, where=m > 0)),
    lambda t: (t.argmax(), np.argmax(t, 1), t.argmin(-1, keepdims=True), np.argmin(t, keepdims=True)),
    lambda h: (h.max(0), h.min(), h.argmax(1), h.argmin(), h.sum(0), np.median(h, 0), np.quantile(h, 0.3, 1)),
    lambda m: ((m > 0).any(), np.any(m > 1, 0), (m > -1).all(1, keepdims=True), np.all(m), np.all(m > 0, where=m > 1)),
    lambda m: (np.count_nonzero(m > 0), np.count_nonzero(m, 1), np.ptp(m), np.ptp(m, 0)),
    lambda t: (t.mean(), np.mean(t, (0, 1)), t.mean(-1, float, keepdims=True), np.mean(t, 1, where=t > -1)),
    lambda m: (m.var(), np.var(m, 0, ddof=1), m.std(1, keepdims=True), np.std(m, ddof=1, where=m > 0)),
    lambda m, z: (m.cumsum(), np.cumsum(m, 1), np.cumsum(m > 0, 0), m.cumprod(0), np.cumprod(m, -1), np.cumsum(z)),
    lambda m: (np.add.reduce(m), np.multiply.reduce(m, 1), np.maximum.reduce(m, None, keepdims=True, initial=0)),
    lambda m: (np.logical_and.reduce([m > 0, m < 1]), np.logical_or.reduce(m > 1, 1), np.logical_xor.reduce(m > 0)),
    lambda m: (np.subtract.reduce(m, 1), np.logaddexp.reduce(m, None), np.hypot.reduce(m), np.fmax.reduce(m)),
    lambda i: (np.bitwise_and.reduce(i + 8), np.bitwise_or.reduce(i), np.bitwise_xor.accumulate(i)),
    lambda m: (np.add.accumulate(m), np.maximum.accumulate(m, 1), np.logaddexp.accumulate(m[0])),
    lambda m, i: (np.add.reduceat(m, i), np.maximum.reduceat(m, [0, 2], 1)),
    lambda v, u: (np.subtract.outer(v, u), np.multiply.outer([[1], [2]], u), np.less.outer(v, u)),
    lambda h: (np.nansum(h), np.nanprod(h, 0), np.nancumsum(h, 1), np.nancumprod(h, 0), np.nansum(h, 1, keepdims=True)),
    lambda h: (np.nanmean(h), np.nanmean(h, 0), np.nanvar(h, 1, ddof=1), np.nanstd(h, 0), np.nanstd(h)),
    lambda h: (np.nanmax(h), np.nanmin(h, 0), np.nanmax(h, 1), np.nanargmax(h), np.nanargmin(h, 1)),
    lambda h: np.nanargmax(h, 0),
    lambda h: (np.nanmedian(h, 0), np.nanquantile(h, 0.3), np.nanpercentile(h.T[:, :2], 60, 0)),
    lambda v: (np.median(v[v > 0]), np.median(v[v > 99]), np.nanquantile(np.append(v, np.nan), [0.1, 0.6])),
]

STATISTICS = [
    lambda v, w: (np.histogram2d(v, w), np.histogram2d(v, w, (2, [-1, 0, 2]), weights=v)),
    lambda v, w: (np.histogram2d(v, w, 3, [(-9, 9), (-8, 8)], True), np.histogram2d(v, w, np.arange(-2.0, 3))),
    lambda m: np.histogramdd(m[:, :3], (2, 3, 2)),
    lambda m, p: (np.average(m), np.average(m, 0, p), np.average(m, None, m * m, True), np.average(m, 1, None, True)),
    lambda v: np.average(v, weights=0 * v),
    lambda m, v, w: (np.cov(m), np.cov(m, rowvar=False, bias=True), np.cov(v), np.cov(v, w, ddof=0)),
    lambda q, p, b: (np.cov(q, aweights=p), np.cov(q, fweights=b + 1), np.cov(q, fweights=b * 2, aweights=p)),
    lambda m, v, w: (np.corrcoef(m, rowvar=False), np.corrcoef(v, w)),
    lambda v: (np.sort(v), np.argsort(v, kind="stable"), v.argsort(stable=True), changed(lambda a: a.sort(), v)),
    lambda v, b: np.lexsort((v, b)),
    lambda m: (np.sort(m), np.sort(m, 0), np.argsort(m, 0, "stable")),
    lambda m: (np.sort(m, None), np.argsort(m[0] > 0, kind="stable")),
    lambda g: (np.sort(g), np.argsort(g, kind="stable"), np.sort(g[g > 0]), np.unique(g)),
    lambda v: (np.partition(v, 2)[2], v[np.argpartition(v, -2)[-2]], v[v.argpartition(1)[1]]),
    lambda r, m, c: (np.searchsorted(r, m), r.searchsorted(r, "right"), np.searchsorted(r, c), np.searchsorted(r, r)),
    lambda v, g: np.searchsorted(v, g, sorter=np.argsort(v)),
    lambda r, v: (np.digitize(v, r), np.digitize(r, r, right=True), np.digitize(v, r[::-1])),
    lambda i, n: (np.isin(np.arange(n), i), np.isin(i, [1, 2], invert=True)),
    lambda i: np.unique(i, return_index=True, return_inverse=True, return_counts=True),
    lambda m, v: (np.median(v), np.median(m, 1), np.median(m, 0, keepdims=True)),
    lambda v, c: (np.quantile(v, c), np.quantile(v, [0, 0.25, 1]), np.percentile(v, 35)),
    lambda m: (np.quantile(m, [0.2, 0.9], 0), np.percentile(m, [45], 1, keepdims=True)),
    lambda v: [np.quantile(v, 0.37, method=method) for method in ("lower", "higher", "nearest", "midpoint")],
    lambda u: np.quantile(u, 1.5),
    lambda i, c: (np.bincount(i), np.bincount(i, minlength=30), np.bincount([1, 1], [c, 2 * c])),
    lambda i: np.bincount(i - 20),
    lambda m: (np.histogram(m), np.histogram(m, 3, (-1, 1.5), density=True), np.histogram_bin_edges(m, 4)),
    lambda v: np.histogram(v[v > 99], 2),
    lambda v, w: np.histogram(v, [-1, 0, 0.5, 2], weights=w),
]

NUMERICS = [
    *[lambda t, u, v: (np.matvec(t, u), np.vecmat(v, t))] * hasattr(np, "matvec"),
    lambda v, u: (np.polyadd(v, u), np.polysub(u[:2], v), np.polyint(v, 2)),
    lambda r, m, p: (np.polyfit(r, m, 2), np.polyfit(r, m[:, 0], 1, w=p + 1)),
    lambda m, q, u, v: (m @ q, m @ u, v @ m, np.matmul(u, u), np.dot(m, q), m.dot(u), np.dot(2, v)),
    lambda t, q, u: (t @ q[:, :2], q[:2] @ t, t @ u, np.dot(q[:2], t), (t[0] > 0) @ (q[:, :2] > 0)),
    lambda m: m @ m,
    lambda m, v, u: (np.outer(v, u), np.inner(m, u), np.inner(u, u), np.inner(m[:2], m), np.inner(2, u)),
    lambda m, q, u: (np.vdot(m, q), np.vecdot(m, u), np.vecdot(m, m, axis=0)),
    lambda t, m, u: (np.tensordot(t, m), np.tensordot(t, m[:, :2], (1, 0)), np.tensordot(u, u, 0)),
    lambda t, q: np.tensordot(t, q, ([2, 1], [0, 1])),
    lambda s: (np.einsum("ii", s), np.einsum("ii->i", s), np.einsum("ji", s), np.einsum("ij->j", s)),
    lambda s, v: changed(lambda a: np.copyto(np.einsum("ii->i", a), v), s),
    lambda m, q, u: (np.einsum("ij,jk", m[:2], q), np.einsum("ij,j", m, u), np.einsum("ij,ji->i", m, q)),
    lambda t, u: (np.einsum("...ij,...kj", t, t[:, :2]), np.einsum("...j,j->j...", t, u), np.einsum("i,j", u, u)),
    lambda t, m: (np.einsum("bij,cij->cb", t, t), np.einsum("bij,ik->kbj", t, m[:, :2])),
    lambda v, m, q: np.einsum("i,ij,jk,k", v, m, q, v, optimize=True),
    lambda m, u: (np.einsum(m, [0, 1], u, [1], [0]), np.einsum("ij,ij->i", m, u[None]), np.einsum(",i", 2, u)),
    lambda m: np.einsum("ij,jk", m, m),
    lambda m: np.einsum("ij->k", m),
    lambda m: (np.cross(m[:, :3], m[::-1, -3:]), np.cross(m[:3], [1, 2, 3], axis=0)),
    lambda v, w: (np.cross(v[:2], w[:2]), np.cross(v[:2], w[:3]), np.cross(v[:3], w[:2])),
    lambda m, v: (np.diff(v), np.diff(m, 2, 0), np.diff(v > 0), np.diff(m, prepend=0, append=m[:, :1])),
    lambda m: (np.ediff1d(m), np.ediff1d(m, 1, [2, 3])),
    lambda m: (np.unwrap(4 * m), np.unwrap(m, axis=0, period=1.3)),
    lambda m, c: (np.gradient(m), np.gradient(m, c, 2, edge_order=2), np.gradient(m, c, axis=1)),
    lambda m, v, r: (np.gradient(v, r - r[0]), np.gradient(m, r, axis=0, edge_order=2)),
    lambda m, r, c: (np.trapezoid(m), np.trapezoid(m, r, axis=0), np.trapezoid(m, dx=c), np.trapezoid(m, m**2)),
    lambda m, r, v, c: (np.interp(m, r, v), np.interp(c, r, v), np.interp(3 * m, r, v, c, -c)),
    lambda r, v: (np.interp(3 * v, r, v, period=7.1), np.interp([0, 0.5, 1, 1.5, 2], [0, 1, 2], [-np.inf, 1, 2])),
    lambda g: np.interp(g, [0, 1, 1, 2], [3, 4, 6, 5]),
    lambda v, u: [np.convolve(np.resize(v, 1100), np.resize(u, 130), mode)[::37] for mode in ("full", "same", "valid")],
    lambda v, u: [np.convolve(a, b, mode) for a, b in ((v, u), (u[:2], v)) for mode in ("full", "same", "valid")],
    lambda v, u: [np.correlate(a, b, mode) for a, b in ((v, u[:2]), (u[:2], v)) for mode in ("full", "same", "valid")],
    lambda v, w: np.convolve(v[v > 0], w[:3], "valid"),
    lambda v, m, c: (np.polyval(v, m[0]), np.polyval([1, c, 3], m), np.polyval(v, c), np.polyder(v, 2)),
    lambda v, u, c: (np.polynomial.polynomial.polyval(u, v + v[0]), np.polynomial.polynomial.polyval(c, [1, 2])),
    lambda v: (np.vander(v, 3), np.vander(v, increasing=True)),
]

ELEMENTWISE = [
    lambda m: (np.negative(m.T, order="C").ravel(), np.add(m, 1, order="F")),
    lambda m, g: (np.frexp(m), np.frexp(g), np.i0(m)),
    lambda v, w: (np.clip(v, -1, 1), v.clip(None, w), np.clip(v, min=0), np.round(v), v.round(1), np.around(v, -1)),
    lambda v: (np.sinc(v), np.sinc(v / 200), np.sinc(0 * v), np.fix(v), np.modf(v), np.divmod(v, 0.7)),
    lambda v, i: (np.ldexp(v[i], i - 3), np.ldexp(1e-300, 1030) / 1e10, np.ldexp(0.0, 9999)),
    lambda g: (np.nan_to_num(g, posinf=2, neginf=-2), np.nan_to_num(g, nan=1) > 9, np.isposinf(g), np.isneginf(g)),
    lambda g: (np.isclose(g, g + 1e-9), np.isclose(g, g[::-1], 0.5, 0.5), np.isclose(g, g, equal_nan=True)),
    lambda v, u: (np.allclose(v, v + 1e-12), np.allclose(v, 0), np.array_equal(v, v), np.array_equal(v, u)),
    lambda v, w: (np.add(v, w, out=np.zeros(v.shape), where=v > 0), np.multiply(v, 2, dtype=float)),
    lambda v, w: (v + w, v - 1, 2 * v, v / w, v // w, v % w, v**2, abs(v) ** w, -v, +v, v < w, v >= 0, v == w, v != 1),
    lambda i, b: (i & 3, i | 4, i ^ 1, i << 2, i >> 1, ~i, ~b, b & ~b, i**i, -i // 3, -i % 3),
]

CASES = CREATION + SHAPES + JOINING + REARRANGING + SELECTION + REDUCTIONS + STATISTICS + NUMERICS
CASES += ELEMENTWISE

REFUSED = [
    lambda v: np.pad(v, 1, "reflect", reflect_type="odd"),
    lambda v: np.pad(v, 1, "mean", stat_length=2),
    lambda v: np.quantile(v, 0.5, method="hazen"),
    lambda v: np.histogram(v, "auto"),
    lambda v: np.insert(v, [0, 1], 0),
    lambda v: np.r_["0,2", v, v],
    lambda v: np.add(v, 1, where=v > 0),
    lambda v: np.hypot.reduce(v, initial=1),
    lambda m: np.unique(m, axis=0),
    lambda m: m.ravel("K"),
    lambda m: m.strides,
    lambda m: np.vectorize(np.sum, signature="(n)->()")(m),
    lambda v: sliding_window_view(v, 2, writeable=True),
]
