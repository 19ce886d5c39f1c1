"""Write docs/supported.md from the table of cases in tests/cases: `python docs/generate_supported.py`."""

from __future__ import annotations

import importlib
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import scipy.sparse

from jitgrad.library.sparse import MEMBERS, STRUCTURES
from jitgrad.tracing.table import ATTRIBUTES, FUNCTIONS, implementation_of

# A function is listed under the first of these that has it.
MODULES = (
    "numpy numpy.linalg numpy.fft numpy.random numpy.lib.stride_tricks numpy.lib.scimath numpy.polynomial.polynomial "
    "numpy.polynomial.chebyshev numpy.polynomial.legendre numpy.polynomial.laguerre numpy.polynomial.hermite "
    "numpy.polynomial.hermite_e scipy.linalg scipy.ndimage scipy.signal scipy.sparse.linalg "
    "scipy.fft scipy.special scipy.stats scipy.spatial.distance scipy.integrate math cmath builtins copy "
    "functools itertools operator numba jitgrad jitgrad.nn jitgrad.image"
).split()

HEAD = """\
# Supported functions

<!-- Written by docs/generate_supported.py. Edit that file, then run it. -->

These work inside a compiled function, however they were imported. Any other library call, or an option that is not
implemented, raises `TraceError` with your line and a way round.

## Limits

| Topic | Limit |
|---|---|
| Known while compiling | Axes, modes, flags, the number of parts of a split, and the digits to which NumPy's arrays and scalars are rounded. If one comes from an integer argument, each new value compiles again. |
| Lengths that depend on data | Those of `x[mask]`, `nonzero`, `unique`, `bincount` and `repeat` with an array of counts are checked at run time. They are not broadcast when they happen to be 1. |
| Views and copies | As in NumPy. Where NumPy's choice depends on strides, as for `reshape` of a transposed array, writing to one of the two arrays and then reading the other is refused. |
| Sorting | NumPy's own routines, so ties are in NumPy's order. The order within the parts of `partition` is unspecified, as in NumPy, and differs from NumPy's. |
| FFT | `scipy.fft` has no `plan`, and its cosine and sine transforms take real arrays only. A single one-dimensional transform runs on one thread. |
| Complex numbers | Refused by sorting, `max`, `min`, `argmax`, `argmin`, histograms, `scipy.special`, `scipy.stats`, distances, `qr`, `lu_factor`, generalised `eigh`, and for the vectors of `svd`. Apart from `eigh` and the determinants, linear algebra works on a real matrix of twice the order. |
| `det` | First and second derivatives hold at any matrix. Higher ones can be NaN if the condition number exceeds about 10⁸. |
| `pad` | The modes are `constant`, `edge`, `wrap`, `reflect`, `symmetric`, `linear_ramp`, `maximum`, `minimum`, `mean` and `median`, without `stat_length` or odd reflection. |
| `quantile`, `percentile` | The methods are `linear`, `lower`, `higher`, `nearest` and `midpoint`, without weights. |
| `einsum` | Three or more operands are always multiplied in the order that opt_einsum finds for the first call's shapes. |
| Others | `histogram` needs a number of bins or their edges, `insert` takes one position and `unique` has no `axis`. |
| `vectorize` | It becomes a loop, and has no `signature` or `cache`. A function whose result type depends on the path needs `otypes`. |
| SciPy | `lu_factor` takes one square matrix, and `polygamma` one order. `multivariate_normal` and `dirichlet` have `logpdf` and `pdf`, and no `allow_singular=True`. |
| Filters | `scipy.ndimage` takes real floats, and has no `output`, `origin` or `order`. |
| `np.emath` | Its results are complex whenever an element could be negative, as with any dtype that depends on the path. |
| Run while compiling | Some functions that only make a table or a number, such as `np.tril_indices`, `np.hanning`, `np.finfo` and `math.factorial`, are not listed but work when their arguments are known while compiling. |
"""  # noqa: E501

SPARSE = """\
A matrix from outside is read anew at each call, as an argument, a global or an attribute. An index that is out of
bounds raises `IndexError`. Inside, a COO, CSR or CSC matrix can be made from `(data, (rows, columns))`, from a shape
or from another sparse matrix, and derivatives flow through `data`. A matrix that is made inside cannot be returned or
assigned to, and has no `data`. It may keep zeros and repeated entries that SciPy would merge, which shows only when
the other factor is not finite.

| Operation | Operands |
|---|---|
| `@`, and `*` for the `_matrix` classes | A vector, a dense matrix or a sparse one, on either side |
| `+`, `-` | Two sparse matrices. The dtype is the promoted one, which SciPy does not always give for two DIA matrices |
| `*`, `/`, unary `-` | A number |
| `A[rows, columns]` | Two slices, a slice and a vector of indices or a mask, or `np.ix_` |

`spsolve` takes a dense right-hand side. It calls SciPy, which factorises the matrix again for each derivative.

Attributes and methods:
"""


def paragraph(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(set(names), key=lambda n: (n.lower(), n))), 120)


def page() -> str:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    things, attributes = importlib.import_module("cases").mentioned()
    unlisted = {
        id(thing): thing
        for thing in things
        if implementation_of(thing) or str(getattr(thing, "__module__", "")).startswith("jitgrad")
    }
    # `np.mgrid` and its like are subscripted, not called.
    subscripted = {id(thing) for thing in things if getattr(type(thing), "__getitem__", None) in FUNCTIONS}

    sections = [HEAD.rstrip(), "## Array methods and attributes", paragraph(ATTRIBUTES.keys() & attributes)]
    for module in MODULES:
        members = dict(vars(importlib.import_module(module)))
        members = {name: members.get(name) for name in members.get("__all__", members) if name[0] != "_"}
        names = [name for name, member in members.items() if id(member) in unlisted]
        owners = {id(members[name]) for name in names}
        methods = {f.__name__ for f in unlisted.values() if id(getattr(f, "__self__", None)) in owners}
        unlisted = {key: thing for key, thing in unlisted.items() if key not in owners}
        if names := names + [f"{name}[...]" for name, member in members.items() if id(member) in subscripted]:
            sections += [f"## {module}", paragraph(names)]
        if methods:
            sections.append(f"Methods of the {'ufuncs' if module == 'numpy' else 'above'}:\n{paragraph(methods)}")
    kinds = (f"{layout}_{api}" for layout in STRUCTURES for api in ("array", "matrix"))
    makers = (name for name, member in vars(scipy.sparse).items() if id(member) in unlisted)
    sections += ["## scipy.sparse", paragraph([*kinds, *makers])]
    sections += [f"{SPARSE}{paragraph(attributes & {*MEMBERS, 'data'})}"]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("supported.md").write_text(page())
