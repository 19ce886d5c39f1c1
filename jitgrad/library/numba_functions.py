"""What code written for Numba calls: casts such as `numba.float64(x)`, and `@numba.vectorize` functions."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.library.operators import weakened
from jitgrad.library.packages import on_import
from jitgrad.library.ufuncs import UINT, deliver, resolution_types
from jitgrad.library.vectorize import vectorize
from jitgrad.tracing.arrays import as_operand, atom_of, extents_of
from jitgrad.tracing.state import current
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import result

_CASTS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128".split()


def _loop_for(made: Any, operands: list[Any]) -> tuple[np.dtype, ...]:
    """The dtypes of the operands and the result, in the loop that a plain call would run."""
    kinds = resolution_types(operands)
    # Without declared signatures, this makes Numba add a loop if none fits. It computes nothing.
    made(*(kind() if isinstance(kind, type) else np.empty(0, kind) for kind in kinds))
    current.outside.guard(f"{current.outside.refer(made)}.types == {current.outside.refer(made.types)}")
    return made.ufunc.resolve_dtypes((*kinds, None))


def _call_vectorized(made: Any, /, *args: Any, out: Any = None, **options: Any) -> Any:
    if options:
        raise TraceError(f"`{made.__name__}` is not supported with `{min(options)}=`.", "Leave out the option.")
    if not made.nin <= len(args) <= made.nin + 1:
        raise TypeError(f"{made.__name__}() takes {made.nin} arguments")
    outside, operands = current.outside, list(map(as_operand, args[: made.nin]))
    *inputs, output = _loop_for(outside.pin(made), operands)
    source = outside.attribute(made, "__wrapped__")

    def element(*items: Any) -> Any:
        typed = (result(atom_of(item, dtype)) for item, dtype in zip(items, inputs, strict=True))
        # Numba does arithmetic on small integers in 64 bits.
        return outside.call(source, *(weakened(x) if x.dtype.kind in "biu" and x.dtype != UINT else x for x in typed))

    converted = (result(atom_of(x, dtype)) for x, dtype in zip(operands, inputs, strict=True))
    values = vectorize(element, [output])(*converted)
    return deliver(values if extents_of(values) else values[()], args[-1] if len(args) > made.nin else out)


@on_import("numba")
def _register(numba: Any) -> None:
    FUNCTIONS.update({getattr(numba, name): FUNCTIONS[getattr(np, name)] for name in _CASTS})
    FUNCTIONS[numba.boolean] = FUNCTIONS[bool]
    FUNCTIONS[numba.np.ufunc.dufunc.DUFunc.__call__] = _call_vectorized
