"""numpy.random, which test_random.py compares with NumPy's stream."""

import numpy as np

from jitgrad.library.random import METHODS

_OTHERS = "seed ranf sample default_rng Generator RandomState SeedSequence MT19937 PCG64 PCG64DXSM Philox SFC64"
CHECKED_ELSEWHERE = [
    getattr(owner, name)
    for owner in (np.random, np.random.Generator, np.random.RandomState)
    for name in (*METHODS, *_OTHERS.split())
    if hasattr(owner, name)
]
