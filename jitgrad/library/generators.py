"""Random generators in traced code, and the two ways to draw from them: a host call, or NumPy's C interface."""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.backends.cpu.foreign import random_function
from jitgrad.errors import TraceError, locate
from jitgrad.ir.builder import cursor, emit
from jitgrad.ir.poly import Poly, Shape
from jitgrad.ir.values import Atom
from jitgrad.ops.host import HOST
from jitgrad.ops.random import DRAW, lease_on, routine_for
from jitgrad.tracing.arrays import atom_of, dtype_of
from jitgrad.tracing.capture import Reference
from jitgrad.tracing.host import call_host
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.text import Text, deferred
from jitgrad.tracing.values import NUMBERS, Scalar


class Made:
    """A generator, bit generator or seed sequence that the traced code makes. Each call has its own, in `box`."""

    def __init__(self, kind: type, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        def fill(box: list[Any], args: Any, kwargs: Any) -> None:
            made = make(*args, **kwargs)
            box[:] = lease_on(made) if hasattr(made, "_bit_generator") else [made]

        self.kind, self.box = kind, current.outside.new_box()
        call_host(f"random.{make.__name__}", deferred(fill, self.box, args, kwargs))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def at_run_time(self) -> Text:
        return deferred(lambda box: box[-1], self.box)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        if (member := inspect.getattr_static(self.kind, name)) not in FUNCTIONS:
            raise TraceError(f"`{self.kind.__name__}.{name}` is not supported.", "Use it outside the function.")
        return types.MethodType(member, self)


def is_legacy(rng: Any) -> bool:
    return isinstance(rng, np.random.RandomState)


def on_host(rng: Any, name: str, dtype: np.dtype, shape: Shape, /, *args: Any, **kwargs: Any) -> Atom:
    """`rng.name(*args, **kwargs)` in plain NumPy, which gives that dtype and shape."""
    # Not the object's own method: a subclass's has been traced into, and may have called this one.
    method = getattr(np.random.RandomState if is_legacy(rng) else np.random.Generator, name)
    label, is_discrete = f"random.{name}", dtype.kind != "f"
    numbers = args[:-1] if args and isinstance(args[-1], tuple) and not args[-1] else args  # Without a size of ().
    if shape or kwargs or not all(isinstance(x, (Scalar, *NUMBERS)) and dtype_of(x).kind in "if" for x in numbers):
        action = deferred(lambda rng, args, kwargs: [method(rng, *args, **kwargs)], rng, args, kwargs)
        return call_host(label, action, [(dtype, shape)], is_discrete=is_discrete)[0]

    # One number from numbers is the case of hot loops, where the general call's unpacking would dominate.
    location = cursor.location

    def draw(lease: list[Any], *numbers: Any) -> tuple[np.ndarray]:
        try:
            return (np.array(method(lease[-1], *numbers), dtype),)
        except Exception as error:
            raise locate(error, location) from None

    outside, lease = current.outside, _lease(rng)
    source = f"{outside.refer(partial)}({outside.refer(draw)}, {lease.source})"
    function = outside.address(Reference(source, partial(draw, lease.example)))
    return emit(HOST, function, *map(atom_of, numbers), label=label, results=((dtype, 0),), is_discrete=is_discrete)


def _lease(rng: Any) -> Reference:
    if isinstance(rng, Made):
        return rng.box
    return Reference(f"{current.outside.refer(lease_on)}({current.outside.source_of(rng)})", lease_on(rng))


def directly(rng: Any, kind: str, dtype: np.dtype, shape: Shape, *bounds: Poly) -> Atom | None:
    """See `ops.random`. None if this build of NumPy does not export the routine."""
    if not random_function(routine_for(kind, dtype)):
        return None
    # One address per generator, so that the kernel sees that it already has the lock.
    outside, lease = current.outside, _lease(rng)
    if (key := f"id({lease.source})") not in outside.values:
        outside.values[key] = outside.address(lease)
    return emit(DRAW, outside.values[key], *bounds, kind=kind, dtype=dtype, shape=shape)
