"""`numpy.fft` and `scipy.fft`. A transform over several axes takes them one at a time.

SciPy's `overwrite_x` and `workers` only permit things, so there is nothing to do for them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import Poly, axes, wrap
from jitgrad.ir.values import FLOAT, Atom, constant
from jitgrad.library.checks import require_all, require_nonnegative
from jitgrad.library.creation import positions
from jitgrad.library.packages import on_import
from jitgrad.library.shapes import axis_number, listed
from jitgrad.library.ufuncs import deliver
from jitgrad.ops import fourier, indexing
from jitgrad.ops.arithmetic import cast, equal, select
from jitgrad.ops.complex import from_interleaved, interleaved
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.transcendental import sqrt
from jitgrad.tracing.arrays import asarray, atom_of, dtype_of, poly_of, require_same
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.values import Array, concrete, integer

# Each name's kind of transform, and the sign of its exponent. A positive sign makes it the inverse.
_FOURIER = {
    "fft": ("c2c", -1), "ifft": ("c2c", 1), "rfft": ("r2c", -1), "irfft": ("c2r", 1),
    "hfft": ("c2r", -1), "ihfft": ("r2c", 1),
}  # fmt: skip
# The end points that orthogonalising multiplies by the root of 2 beforehand, and those that it divides afterwards.
_WEIGHTED_ENDS: dict[tuple[str, int], tuple[tuple[int, ...], tuple[int, ...]]] = {
    ("dct", 1): ((0, -1), (0, -1)), ("dct", 2): ((), (0,)), ("dct", 3): ((0,), ()),
    ("dst", 2): ((), (-1,)), ("dst", 3): ((-1,), ()),
}  # fmt: skip
Step = tuple[int, Poly]  # An axis, and the length of the transform along it.


def _steps(a: Array, lengths: Any, over: Any, is_halved: bool, allows_repeats: bool) -> list[Step]:
    """The meaning of `s` and `axes`. If `is_halved`, the last of those axes has half a spectrum."""
    count = a.ndim if lengths is None else len(lengths := listed(lengths))
    over = [axis_number(axis, a.ndim) for axis in (range(-count, 0) if over is None else listed(over))]
    if not allows_repeats and len(set(over)) < len(over):
        raise ValueError("all axes must be unique")
    if lengths is not None and len(lengths) != len(over):
        raise ValueError("the shape and the axes have different lengths")
    steps = []
    for k, (axis, given) in enumerate(zip(over, lengths or [None] * len(over), strict=True)):
        whole = a.extents[axis]
        length = (2 * whole - 2 if is_halved and k == len(over) - 1 else whole) if given is None else poly_of(given)
        steps.append((axis, whole if given is not None and current.extents.is_zero(length + 1) else length))
        require_nonnegative(steps[-1][1] - 1, "invalid number of FFT data points")
    return steps


def _one(n: Any) -> list[Any] | None:
    """`n` as an `s`, in which -1 would have a meaning."""
    if n is not None:
        require_nonnegative(poly_of(n) - 1, "invalid number of FFT data points")
    return None if n is None else [n]


def _resized(x: Atom, axis: int, length: Poly) -> Atom:
    """Cut short, or padded with zeros."""
    position, (before, (old, *after)) = axes(len(x.shape)), (x.shape[:axis], x.shape[axis:])
    if current.extents.nonnegative(old - length):
        return indexing.index(x, position, (*before, length, *after))
    kept = indexing.index(x, position, (*before, current.extents.smaller(old, length), *after))
    return indexing.update(stretched(constant(0, x.dtype), (*before, length, *after)), kept, position)


def _scale(norm: Any, is_inverse: bool, period: Poly) -> Atom:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'Invalid norm value {norm!r}; should be "backward", "ortho" or "forward".')
    if norm == "ortho":
        return 1 / sqrt(cast(period, FLOAT))
    return 1 / cast(period, FLOAT) if is_inverse != (norm == "forward") else constant(1, FLOAT)


def _real_dtype(a: Array) -> np.dtype:
    return np.finfo(a.dtype).dtype if a.dtype.kind in "fc" else FLOAT


def _fourier(name: str, a: Any, lengths: Any, over: Any, norm: Any, allows_repeats: bool) -> Array:
    a, (kind, sign) = asarray(a), _FOURIER[name]
    steps = _steps(a, lengths, over, kind == "c2r", allows_repeats)
    if kind == "c2c" and not steps:
        return a
    if not steps:
        raise ValueError("at least 1 axis must be transformed")
    if kind == "r2c" and a.dtype.kind == "c":
        raise TypeError(f"{name} needs a real array")
    x = atom_of(a, _real_dtype(a)) if kind == "r2c" else interleaved(atom_of(a, np.result_type(_real_dtype(a), 1j)))
    plan = [*(("c2c", *step) for step in steps[:-1]), (kind, *steps[-1])]
    for part, axis, length in plan if kind == "c2r" else reversed(plan):
        x = _resized(x, axis, length // 2 + 1 if part == "c2r" else length)
        x = fourier.transform(x, length, _scale(norm, sign > 0, length), part, sign, axis)
    return Array.new(x if kind == "c2r" else from_interleaved(x), a.is_row_major)


def _numpy_forms(name: str) -> dict[str, Callable[..., Any]]:
    def over_axes(a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: Any = None) -> Any:
        transformed = _fourier(name, a, s, axes, norm, allows_repeats=True)
        if isinstance(out, Array):
            require_same(out.extents, transformed.extents, "the output array has shape {}, not {}")
        return deliver(transformed, out)

    def along_axis(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
        return over_axes(a, _one(n), [axis], norm, out)

    return _forms(name, along_axis, over_axes)


def _scipy_forms(name: str) -> dict[str, Callable[..., Any]]:
    def over_axes(
        x: Any, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: Any = False, workers: Any = None
    ) -> Array:
        return _fourier(name, x, s, axes, norm, allows_repeats=False)

    def along_axis(x: Any, n: Any = None, axis: Any = -1, *rest: Any, **options: Any) -> Array:
        return over_axes(x, _one(n), [axis], *rest, **options)

    return _forms(name, along_axis, over_axes)


def _forms(name: str, along_axis: Callable[..., Any], over_axes: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    def over_plane(*args: Any, **options: Any) -> Any:
        return over_axes(*args, **(options if len(args) > 2 else {"axes": (-2, -1)} | options))

    return {name: along_axis, f"{name}2": over_plane, f"{name}n": over_axes}


def _unweighted(x: Atom, axis: int, ends: tuple[int, ...], factor: float) -> Atom:
    position = indexing.tabulate(axes(len(x.shape))[axis], x.shape)
    for end in ends:
        x = select(equal(position, x.shape[axis] - 1 if end else 0), x * factor, x)
    return x


def _trigonometric_forms(name: str) -> dict[str, Callable[..., Any]]:
    kind, is_inverse = name[-3:], name.startswith("i")

    def over_axes(
        x: Any, type: Any = 2, s: Any = None, axes: Any = None, norm: Any = None, overwrite_x: Any = False,
        workers: Any = None, orthogonalize: Any = None,
    ) -> Array:  # fmt: skip
        a, variant = asarray(x), concrete(type)
        if variant not in (1, 2, 3, 4):
            raise ValueError(f"invalid {kind.upper()} type")
        if a.dtype.kind == "c":
            raise TraceError(f"{name} of a complex array is not supported.", "Transform .real and .imag separately.")
        variant = fourier.inverse_variant(kind, variant) if is_inverse else variant
        is_orthogonal = norm == "ortho" if orthogonalize is None else bool(orthogonalize)
        before, after = ((), ()) if is_orthogonal else _WEIGHTED_ENDS.get((kind, variant), ((), ()))
        steps, y = _steps(a, s, axes, is_halved=False, allows_repeats=False), atom_of(a, _real_dtype(a))
        for axis, length in steps:
            period = 2 * (length + (variant == 1) * (1 if kind == "dst" else -1))
            require_nonnegative(period - 1, "a cosine transform of type 1 needs at least 2 points")
            y = _unweighted(_resized(y, axis, length), axis, before, math.sqrt(0.5))
            y = fourier.transform(y, length, _scale(norm, is_inverse, period), kind, variant, axis)
            y = _unweighted(y, axis, after, math.sqrt(2))
        return Array.new(y, a.is_row_major) if steps else a

    def along_axis(x: Any, type: Any = 2, n: Any = None, axis: Any = -1, *rest: Any, **options: Any) -> Array:
        return over_axes(x, type, _one(n), [axis], *rest, **options)

    return {name: along_axis, f"{name}n": over_axes}


def _shift(is_inverse: bool, x: Any, axes: Any = None) -> Array:
    """A gather, which unlike the copies of `np.roll` fuses with what comes next."""
    x = asarray(x)
    for axis in range(x.ndim) if axes is None else listed(axes):
        x = _rotated(x, axis_number(axis, x.ndim), is_inverse)
    return Array.new(x.atom, x.is_row_major)


def _rotated(x: Array, axis: int, is_inverse: bool) -> Array:
    position, length = list(axes(x.ndim)), x.extents[axis]
    position[axis] = wrap(position[axis] - (length - length // 2 if is_inverse else length // 2), length)
    return x.view(x.extents, tuple(position))


def _frequencies(n: Any, d: Any, count: Callable[[Poly], Poly]) -> tuple[Array, Any]:
    """The numbers of the frequencies from 0 up, and their spacing."""
    if dtype_of(n).kind not in "iu":
        raise ValueError("n should be an integer")
    require_nonnegative(poly_of(n), "negative dimensions are not allowed")
    require_all(n != 0, ZeroDivisionError, "float division by zero")
    return positions((count(poly_of(n)),), 0), 1.0 / (n * d)


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0) -> Array:
    numbers, spacing = _frequencies(n, d, Poly.of)
    return (numbers - integer(poly_of(n)) * (2 * numbers >= n)) * spacing


@implements(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0) -> Array:
    numbers, spacing = _frequencies(n, d, lambda length: length // 2 + 1)
    return numbers * spacing


_SHIFTS = {"fftshift": partial(_shift, False), "ifftshift": partial(_shift, True)}


def _register(module: Any, *tables: dict[str, Any]) -> None:
    for table in tables:
        FUNCTIONS.update({getattr(module, name): table[name] for name in table if hasattr(module, name)})


@on_import("scipy.fft")
def _register_scipy(module: Any) -> None:
    helpers = {
        "fftfreq": fftfreq,
        "rfftfreq": rfftfreq,
        "next_fast_len": lambda target, real=False: module.next_fast_len(*concrete((target, real))),
    }
    trigonometric = map(_trigonometric_forms, ("dct", "idct", "dst", "idst"))
    _register(module, *map(_scipy_forms, _FOURIER), *trigonometric, _SHIFTS, helpers)


_register(np.fft, *map(_numpy_forms, _FOURIER), _SHIFTS)
