"""The primitives. Importing this package registers all of them."""

from jitgrad.ops import (  # noqa: F401
    arithmetic,
    buffers,
    complex,
    complex_formulas,
    fourier,
    host,
    indexing,
    linalg_banded,
    linalg_determinants,
    linalg_hermitian,
    linalg_pseudo_inverse,
    products,
    random,
    reductions,
    rules,
    sorting,
    special,
    transcendental,
)
