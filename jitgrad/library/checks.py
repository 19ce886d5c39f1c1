"""Checks of arguments. What cannot be settled while tracing is checked at run time."""

from typing import Any

from jitgrad.errors import TraceError
from jitgrad.ir.poly import Poly
from jitgrad.ir.values import BOOL
from jitgrad.ops import arithmetic
from jitgrad.ops.reductions import reduce_min
from jitgrad.tracing.arrays import atom_of
from jitgrad.tracing.state import current, require


def require_nonnegative(value: Poly, complaint: str, kind: type[Exception] = ValueError) -> None:
    negative = current.extents.is_negative(value)
    if negative:
        raise kind(complaint)
    if negative is None:
        require(arithmetic.less_equal(0, value), kind, complaint)


def require_all(condition: Any, kind: type[Exception], message: str) -> None:
    """Raise at run time unless the condition holds at every element."""
    require(reduce_min(atom_of(condition, BOOL)), kind, message)


def refuse_option(given: Any, option: str, remedy: str = "Leave it out.") -> None:
    if given:
        raise TraceError(f"{option} is not supported here.", remedy)
