"""Time compiled library calls against plain NumPy and SciPy, and print a Markdown table, worst first.

    python bench/library.py                  every family
    python bench/library.py sorting fft      some families
    python bench/library.py --match cumsum   the calls with that text in them

A ratio is the plain call's time over jitgrad's, so more is better. Each call stands alone, which leaves
nothing to fuse: this is the least that compiling gains. A parameter's name says which input it gets.
"""

import argparse
import inspect
import statistics
import timeit

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.spatial.distance
import scipy.special
import scipy.stats
from numpy.lib.stride_tricks import sliding_window_view

import jitgrad

SIDES = {"small": 5, "large": 500}


def inputs(side):
    rng, n = np.random.default_rng(0), side * side
    m = rng.standard_normal((side, side))
    return {
        "v": rng.standard_normal(n),
        "w": rng.standard_normal(n),
        "p": rng.uniform(0.05, 0.95, n),
        "i": rng.integers(0, n, n),
        "z": rng.standard_normal(n) + 1j * rng.standard_normal(n),
        "m": m,
        "u": rng.standard_normal(side),
        "grid": np.linspace(-3, 3, side),
        "spd": m @ m.T / side + np.eye(side),
        "points": rng.standard_normal((side, 3)),
        "vectors": rng.standard_normal((n, 3)),
        "stack": rng.standard_normal((20 * side, 3, 3)) + 4 * np.eye(3),
    }


def added_at(v, i):
    totals = np.zeros_like(v)
    np.add.at(totals, i, v)
    return totals


FAMILIES = {
    "ufuncs": [
        lambda v, w: v * w + v,
        lambda v: np.exp(v),
        lambda p: np.log(p),
        lambda v: np.sin(v),
        lambda v: np.tanh(v),
        lambda p, v: p**v,
        lambda v, w: np.arctan2(v, w),
        lambda v, w: np.where(v > 0, v, w),
        lambda v: np.clip(v, -1, 1),
        lambda v: np.nan_to_num(v),
        lambda v: np.sinc(v),
        lambda z: np.abs(z),
        lambda z: np.exp(z),
        lambda u: np.subtract.outer(u, u),
        lambda v: np.maximum.accumulate(v),
        lambda v, i: added_at(v, i),
    ],
    "reductions": [
        lambda v: v.sum(),
        lambda m: m.sum(axis=0),
        lambda m: m.max(axis=1),
        lambda m: m.prod(axis=1),
        lambda v: v.std(),
        lambda v, p: np.average(v, weights=p),
        lambda m: np.cov(m),
        lambda v: np.nanmean(v),
        lambda v: v.argmax(),
        lambda m: m.argmin(axis=0),
        lambda v: np.any(v > 9),
        lambda v: v.cumsum(),
        lambda m: m.cumprod(axis=0),
        lambda i: np.bincount(i),
        lambda v: np.histogram(v, 50),
    ],
    "sorting": [
        lambda v: np.sort(v),
        lambda m: np.sort(m, axis=0),
        lambda v: np.argsort(v),
        lambda v: np.argsort(v, stable=True),
        lambda v: np.partition(v, len(v) // 3),
        lambda v: np.argpartition(v, 3),
        lambda v: np.median(v),
        lambda m: np.quantile(m, [0.1, 0.9], axis=1),
        lambda v: np.unique(v),
        lambda v, i: np.lexsort((v, i)),
        lambda grid, v: np.searchsorted(grid, v),
    ],
    "indexing": [
        lambda v, i: v[i],
        lambda v: v[v > 0],
        lambda m: np.nonzero(m > 0),
        lambda m, i: m[:, i[: len(m)] % len(m)],
        lambda v, i: np.take_along_axis(v, i, 0),
    ],
    "shapes": [
        lambda v: np.linspace(0, 1, len(v)),
        lambda u: np.meshgrid(u, u),
        lambda v, w: np.concatenate([v, w]),
        lambda v, w: np.stack([v, w], axis=1),
        lambda m: np.block([[m, m], [m, m]]),
        lambda m: np.pad(m, 2, mode="reflect"),
        lambda u: np.tile(u, len(u)),
        lambda v: np.repeat(v, 3),
        lambda m: np.roll(m, 1, axis=1),
        lambda m: m.T.copy(),
        lambda m: np.tril(m),
        lambda v: sliding_window_view(v, 5).mean(axis=1),
    ],
    "numerics": [
        lambda v: np.diff(v),
        lambda m: np.gradient(m),
        lambda v: np.trapezoid(v),
        lambda v, grid, u: np.interp(v, grid, u),
        lambda v, u: np.convolve(v, u, "same"),
        lambda u, v: np.polyval(u[:5], v),
        lambda vectors: np.cross(vectors, vectors[::-1]),
        lambda m: np.kron(m, m[:2, :2]),
        lambda m, u: np.einsum("ij,i,j->", m, u, u),
        lambda m, u: m @ u,
        lambda m, spd: m @ spd.T,
        lambda stack: stack @ stack,
    ],
    "linalg": [
        lambda spd, u: np.linalg.solve(spd, u),
        lambda stack: np.linalg.inv(stack),
        lambda spd: np.linalg.slogdet(spd),
        lambda spd: np.linalg.cholesky(spd),
        lambda spd, m: scipy.linalg.solve_triangular(spd, m),
        lambda spd: np.linalg.eigh(spd),
        lambda m: np.linalg.svd(m, compute_uv=False),
        lambda m: np.linalg.qr(m),
        lambda vectors, v: np.linalg.lstsq(vectors, v)[0],
        lambda v: np.linalg.norm(v),
        lambda spd: scipy.linalg.expm(spd),
    ],
    "fft": [
        lambda z: np.fft.fft(z),
        lambda m: np.fft.rfft(m),
        lambda m: np.fft.fft2(m),
        lambda v: scipy.fft.irfft(scipy.fft.rfft(v)),
        lambda m: scipy.fft.dctn(m),
        lambda m: np.fft.fftshift(m),
    ],
    "scipy": [
        lambda m: scipy.special.logsumexp(m, axis=1),
        lambda m: scipy.special.softmax(m, axis=1),
        lambda v: scipy.special.expit(v),
        lambda p: scipy.special.gammaln(p),
        lambda v: scipy.special.erf(v),
        lambda v: scipy.special.j0(v),
        lambda v, w, p: scipy.stats.norm.logpdf(v, w, p),
        lambda p: scipy.stats.gamma.logpdf(p, 2.5),
        lambda points: scipy.spatial.distance.cdist(points, points),
        lambda points: scipy.spatial.distance.pdist(points),
    ],
}


def text_of(call):
    return inspect.getsource(call).partition(": ")[2].strip().removesuffix(",")


def least_seconds(call):
    """The best of five batches of about 4 ms. There are too many calls to time each for longer."""
    count = max(int(0.004 / min(timeit.repeat(call, number=1, repeat=2))), 1)
    return min(timeit.repeat(call, number=count, repeat=5)) / count


def measure(call, given):
    """The times of the plain call and of the compiled one."""
    args = [given[name] for name in inspect.signature(call).parameters]
    return [least_seconds(lambda f=f: f(*args)) for f in (call, jitgrad.jit(call))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--match", default="")
    options = parser.parse_args()
    sizes = [inputs(side) for side in SIDES.values()]
    calls = [call for family in options.families for call in FAMILIES[family] if options.match in text_of(call)]
    times = {text_of(call): [measure(call, given) for given in sizes] for call in calls}
    ratios = {text: [plain / ours for plain, ours in pairs] for text, pairs in times.items()}

    columns = [f"{size}: {what}" for size in SIDES for what in ("jitgrad (µs)", "ratio")]
    print("| call |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for text in sorted(times, key=lambda text: min(ratios[text])):
        print(f"| `{text}` |", *(f"{ours * 1e6:.1f} | {plain / ours:.2f} |" for plain, ours in times[text]))
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    print(f"| geometric mean of {len(times)} |", *(f"| {mean:.2f} |" for mean in means))


if __name__ == "__main__":
    main()
