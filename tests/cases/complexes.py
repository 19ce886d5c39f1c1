"""What is particular to complex numbers. test_library.py also runs every other case on them."""

import cmath

import numpy as np

CASES = [
    lambda v, w: [f(v + 1j * w) for f in (np.angle, np.iscomplex, np.isreal)],
    lambda v: np.real_if_close(v),
    lambda m, r, v, w: np.interp(3 * m.real, r.real, v + 1j * w),
    lambda v, w: (np.linspace(v, 1j * w, 4), np.nan_to_num(v + 1j / (w.real > 0), posinf=2), np.sinc(v + 0.1j)),
    lambda m: (np.count_nonzero(1j * m), np.add.reduce(1j * m), np.multiply.accumulate(1j * m, 1)),
    lambda a, v: (np.linalg.solve(a.real, v + 1j), np.linalg.solve(a + 1j, v.real), np.linalg.lstsq(a.real, 1j * v)),
    lambda c: [f(complex(c, 2 * c)) for f in (cmath.sqrt, cmath.exp, cmath.log, cmath.log10, cmath.phase, cmath.polar)],
    lambda c: [f(c + 0.3j) for f in (cmath.sin, cmath.cos, cmath.tan, cmath.sinh, cmath.cosh, cmath.tanh)],
    lambda c: [f(c + 0.3j) for f in (cmath.asin, cmath.acos, cmath.atan, cmath.asinh, cmath.acosh, cmath.atanh)],
    lambda c: (cmath.isnan(c), cmath.isinf(c), cmath.isfinite(c), cmath.rect(2, c), cmath.log(c, 1j)),
]
