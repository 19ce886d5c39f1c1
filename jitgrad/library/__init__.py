"""NumPy, SciPy, `math` and Python's built-ins, written in primitives. Importing this fills the table."""

from jitgrad.library import (  # noqa: F401
    builtins,
    creation,
    linalg,
    linalg_decompositions,
    linalg_scipy,
    maths,
    operators,
    products,
    reductions,
    shapes,
    ufuncs,
)
