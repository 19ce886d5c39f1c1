"""Each ufunc of NumPy and of `scipy.special`, on operands that are broadcast together."""

import numpy as np
from scipy import special

from jitgrad.library.special import COMPOSED
from jitgrad.library.ufuncs import KERNELS
from jitgrad.ops.special import SPECIAL

OF_NUMPY = [ufunc for ufunc in KERNELS if getattr(np, ufunc.__name__, None) is ufunc]


def on_any_numbers(ufunc):
    return lambda m, u: ufunc(*(m, u)[: ufunc.nin])


def on_fractions(name):
    """The parameters in which there is no slope are constants."""
    ufunc, fixed = getattr(special, name), (2.5, 1.5)[: len(getattr(SPECIAL.get(name), "parameters", ()))]
    return lambda o, f: ufunc(*fixed, *(o, f)[: ufunc.nin - len(fixed)])


CASES = [*map(on_any_numbers, OF_NUMPY), *map(on_fractions, sorted(SPECIAL | COMPOSED))]
