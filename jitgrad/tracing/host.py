"""Have plain Python run something at this point of every call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from jitgrad.errors import Location, locate
from jitgrad.ir.builder import cursor, emit_all
from jitgrad.ir.poly import Poly, Shape
from jitgrad.ir.values import Atom, is_complex, real_dtype
from jitgrad.ops.complex import from_interleaved, interleaved
from jitgrad.ops.host import HOST
from jitgrad.tracing.capture import Reference
from jitgrad.tracing.state import current
from jitgrad.tracing.text import Hole, Text
from jitgrad.tracing.values import Array

Type = tuple[np.dtype, Shape]


@dataclass(frozen=True)
class _Site:
    label: str
    action: Text
    results: Sequence[Type]
    location: Location | None

    def __call__(self, objects: Sequence[Any], *operands: Any) -> tuple[np.ndarray, ...]:
        given, known = iter(operands), iter(objects)
        values = [next(known) if isinstance(h, Reference) else _as_traced(h, next(given)) for h in self.action.holes]
        try:
            returned = self.action.fill(*values)
            return tuple(
                self.checked(returned[k], dtype, given, len(shape)) for k, (dtype, shape) in enumerate(self.results)
            )
        except Exception as error:
            raise locate(error, self.location) from error.__cause__

    def checked(self, value: Any, dtype: np.dtype, extents: Any, rank: int) -> np.ndarray:
        value, shape = np.asarray(value), tuple(islice(extents, rank + (dtype.kind == "c")))[:rank]
        if value.shape != shape:
            raise ValueError(
                f"`{self.label}` gave shape {value.shape}, where {tuple(map(int, shape))} was declared by `like`"
            )
        if value.dtype != dtype and not np.can_cast(value.dtype, dtype, "same_kind"):
            raise TypeError(f"`{self.label}` gave dtype {value.dtype}, where {dtype} was declared by `like`")
        value = np.asarray(value, dtype, "C")
        return value[..., None].view(real_dtype(dtype)) if dtype.kind == "c" else value


class HostFunction:
    """What a kernel calls: a site, with the outside objects of one call."""

    def __init__(self, site: _Site, objects: Sequence[Any]) -> None:
        self.site, self.objects = site, objects

    def __call__(self, *operands: Any) -> tuple[np.ndarray, ...]:
        return self.site(self.objects, *operands)


def _as_traced(hole: Any, value: Any) -> Any:
    """An operand as the kind of object that it was in the user's code."""
    value = value.view(hole.dtype)[..., 0] if is_complex(hole) else value
    return np.asarray(value) if isinstance(hole, Array) else value.item() if hole.weak else value[()]


def _operand(hole: Any) -> Atom:
    return interleaved(hole.atom) if is_complex(hole) else hole.atom


def call_host(label: str, action: Text, results: Sequence[Type] = (), **attrs: Any) -> list[Atom]:
    """If there are `results`, the action gives a sequence of values of those types."""
    outside, site = current.outside, _Site(label, action, results, cursor.location)
    references = [hole for hole in action.holes if isinstance(hole, Reference)]
    sources = "".join(f"{reference.source}, " for reference in references)
    function = outside.address(
        Reference(
            f"{outside.refer(HostFunction)}({outside.refer(site)}, ({sources}))",
            HostFunction(site, [reference.example for reference in references]),
        )
    )
    traced: list[Hole] = [hole for hole in action.holes if not isinstance(hole, Reference)]
    shapes = [(*shape, *[Poly.of(2)] * (dtype.kind == "c")) for dtype, shape in results]
    types = tuple((real_dtype(dtype), len(shape)) for (dtype, _), shape in zip(results, shapes, strict=True))
    operands = [function, *map(_operand, traced), *(extent for shape in shapes for extent in shape)]
    outputs = emit_all(HOST, operands, {"label": label, "results": types, **attrs})
    return [from_interleaved(x) if dtype.kind == "c" else x for x, (dtype, _) in zip(outputs, results, strict=True)]
