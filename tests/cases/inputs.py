"""The arguments of the cases, chosen by the names of their parameters."""

import inspect

import numpy as np

SMALL, LARGE, EMPTY = (4, 3), (11, 10), (0, 3)  # Extents up to 8 are constants, and larger ones are symbols.


def inputs(case, extents, dtype=np.float64, strided=False):
    (n, k), rng = extents, np.random.default_rng(0)

    def converted(values):
        if np.dtype(dtype).kind == "c":
            values = values + 0.5j * rng.standard_normal(values.shape)
        return np.asarray(np.copysign(np.ceil(abs(3 * values)), values) if dtype is np.int32 else values, dtype)

    def draw(*shape):
        return converted(rng.standard_normal(shape))

    def with_gaps(values, *gaps):
        values = values.astype(np.result_type(dtype, np.float32))
        for place, value in gaps:
            values[place] = value
        return values

    def dominant(*stack):
        """Not symmetric, but well conditioned, and positive definite whichever triangle is read."""
        return draw(*stack, n, n) + np.diag(3 * n + 6 * np.arange(n)).astype(dtype) * (3 if dtype is np.int32 else 1)

    known = {
        **{"v": draw(n), "w": draw(n), "u": draw(k), "z": draw()},
        **{"m": draw(n, k), "q": draw(k, n), "s": draw(n, n), "t": draw(2, n, k)},
        "p": abs(draw(n)),
        "r": (abs(draw(n)).cumsum() - 2).astype(dtype),  # Rising.
        "g": with_gaps(draw(n), (np.s_[::5], np.nan), (np.s_[1:2], np.inf), (np.s_[6:7], -np.inf)),
        "h": with_gaps(draw(n, k), (np.s_[:, 1], np.nan), (np.s_[::3, 2], np.nan)),
        "i": rng.integers(0, max(n, 1), (k + 2) * bool(n)),  # With repeats.
        "b": np.arange(n) % 3 != 1,
        **{"c": 0.63, "n": n, "j": max(n - 2, 0)},
        **{"a": dominant(), "e": dominant(2)},
        **{"o": converted(rng.uniform(0.1, 0.9, (n, k))), "f": converted(rng.uniform(0.1, 0.9, k))},  # Fractions.
    }

    def sparse(kind):
        """A parameter such as `csr_array` gets that class, with the shape of `m`."""
        import scipy.sparse

        return getattr(scipy.sparse, kind)(draw(n, k) * (rng.random((n, k)) < 0.4))

    chosen = [known[name] if name in known else sparse(name) for name in inspect.signature(case).parameters]
    return [np.repeat(x.T, 2, 0)[::2].T if strided and isinstance(x, np.ndarray) and x.ndim else x for x in chosen]
