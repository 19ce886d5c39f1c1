"""Exceptions, and the place in the user's code that they point to."""

import linecache
from typing import NamedTuple


class Location(NamedTuple):
    """A line of the user's code, or with another `stage`, the derivative of that line."""

    file: str
    line: int
    function: str
    stage: str = "forward"  # Or "backward", or "tangent".

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        place = f"{self.file}:{self.line}, in {self.function}"
        return f"{place}:  {text}" if text else place


class JitgradError(Exception):
    """Base class of the errors that are particular to jitgrad."""


class TraceError(JitgradError):
    """The function does something that cannot be compiled."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy
        self.location: Location | None = None

    def __str__(self) -> str:
        place = f"  {self.location}" if self.location else ""
        return "\n".join(part for part in (self.cause, place, self.remedy) if part)


class ConvergenceError(JitgradError, RuntimeError):
    """The iteration of `fixed_point`, or of its derivative, has not converged."""


def too_large(finding: str) -> TraceError:
    return TraceError(
        f"the function is too large to compile: {finding}.",
        "A loop is unrolled if it runs over a Python list or tuple, or if it changes a variable's shape. "
        "Loop over a range or an array, and keep the state in arrays of a fixed shape.",
    )


def derivative_of(location: Location | None, stage: str) -> Location | None:
    return location and location._replace(stage=stage)


def locate(error: BaseException, location: Location | None) -> BaseException:
    """Make an error name the user's line, unless it already names one."""
    if location is None or getattr(error, "location", None) is not None:
        return error
    error.location = location  # type: ignore[attr-defined]
    if isinstance(error, TraceError):
        return error
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n  {location}",)
    else:
        error.add_note(f"  {location}")
    return error
