"""Fourier, cosine and sine transforms along one axis. A complex array has a last axis for its real and imaginary parts.

    c2c       n complex to n complex
    r2c       n real to the first n // 2 + 1 complex
    c2r       the first n // 2 + 1 complex of a Hermitian sequence to n real
    dct, dst  n real to n real, with the ends weighted so that the matrix is a multiple of an orthogonal one

The `variant` is the sign of the exponent, or the type of the cosine or sine transform.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.control import repeat
from jitgrad.ir.cost import is_small, nominal_size
from jitgrad.ir.nodes import Attrs, Node, Primitive
from jitgrad.ir.poly import AXES, ZERO, Poly, Shape, at, axes, flat_position, size_of
from jitgrad.ir.values import FLOAT, Atom, Var, complex_dtype, constant
from jitgrad.ops.arithmetic import equal, select
from jitgrad.ops.indexing import tabulate
from jitgrad.ops.routines import Routine

PAIR = (Poly.of(2),)
WORK_PER_POINT = 10
FUSED_SIZE = 1024  # A slice that is any smaller does not pay for a call of its own.


def inverse_variant(kind: str, variant: int) -> int:
    return {2: 3, 3: 2}.get(variant, variant) if kind in ("dct", "dst") else -variant


def _shapes(kind: str, before: Shape, length: Poly, after: Shape) -> tuple[Shape, Shape]:
    """Of the operand and of the result."""
    real, half = (*before, length, *after), (*before, length // 2 + 1, *after, *PAIR)
    return {"c2c": (real + PAIR,) * 2, "r2c": (real, half), "c2r": (half, real)}.get(kind, (real, real))


def _other_extents(x: Atom, kind: str, axis: int) -> tuple[Shape, Shape]:
    return x.shape[:axis], x.shape[axis + 1 : -1 if kind.startswith("c") else None]


def fourier_transform(xp: Any, fft: Any, x: Any, length: int, scale: float, axis: int, kind: str, variant: int) -> Any:
    """By modules with the interfaces of NumPy and `scipy.fft`."""
    if kind in ("dct", "dst"):
        return getattr(fft, kind)(x, variant, axis=axis, orthogonalize=True) * float(scale)
    x = xp.array(x, order="C").view(complex_dtype(x.dtype))[..., 0] if kind != "r2c" else x
    name = {"c2c": ("fft", "ifft"), "r2c": ("rfft", "ihfft"), "c2r": ("hfft", "irfft")}[kind][variant > 0]
    y = getattr(fft, name)(x, length, axis, "forward" if variant > 0 else "backward") * float(scale)
    return y if kind == "c2r" else xp.stack([y.real, y.imag], -1)


def _reference(*operands: Any, **attrs: Any) -> np.ndarray:
    import scipy.fft  # Slow to import, and only the interpreter needs it.

    return fourier_transform(np, scipy.fft, *operands, **attrs)


class _Transform(Primitive):
    """transform(x, length, scale). The length is at least 1, and the scale is a float64 without a derivative."""

    is_linear = True

    def __call__(self, x: Atom, length: Poly, scale: Atom, kind: str, variant: int, axis: int) -> Atom:
        return emit(self, x, length, scale, kind=kind, variant=variant, axis=axis)

    def shapes(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Shape, Shape]:
        before, after = _other_extents(inputs[0], attrs["kind"], attrs["axis"])
        return _shapes(attrs["kind"], before, inputs[1], after)

    def outputs(self, inputs: Sequence[Atom], attrs: Attrs) -> tuple[Var, ...]:
        return (Var(inputs[0].dtype, self.shapes(inputs, attrs)[1]),)

    def type_error(self, node: Node) -> str | None:
        return None if node.inputs[0].shape == self.shapes(node.inputs, node.attrs)[0] else "the length does not fit"

    def evaluate(self, node: Node, machine: Any) -> Any:
        return _reference(*map(machine, node.inputs), **node.attrs)

    def differentiable_inputs(self, node: Node) -> Iterable[Atom]:
        return node.inputs[:1]

    def jvp(self, node: Node, tangents: Sequence[Atom | None]) -> Any:
        return self(tangents[0], *node.inputs[1:], **node.attrs)

    def transpose(self, node: Node, cotangent: Any, adjoints: Any) -> None:
        x, length, scale = node.inputs
        kind, axis = node.attrs["kind"], node.attrs["axis"]
        back = partial(
            self, length=length, scale=scale, variant=inverse_variant(kind, node.attrs["variant"]), axis=axis
        )

        def has_no_mirror_image(shape: Shape) -> Atom:
            k = tabulate(Poly.of(AXES[axis]), shape)
            return equal(k, 0) | equal(2 * k, length)

        # In half a spectrum, most frequencies stand for two.
        if kind == "r2c":
            share = back(select(has_no_mirror_image(cotangent.shape), cotangent, 0.5 * cotangent), kind="c2r")
        elif kind == "c2r":
            share = back(cotangent, kind="r2c")
            share = select(has_no_mirror_image(x.shape), share, 2 * share)
        else:
            share = back(cotangent, kind=kind)
        adjoints.add(x, share, discards=kind == "c2r")

    def lower(self, node: Node, memory: Any) -> None:
        (x, length, scale), (out,), kind, axis = node.inputs, node.outputs, node.attrs["kind"], node.attrs["axis"]
        held = memory.arrays[x]
        if kind not in ("r2c", "c2r") and (not held.is_stored or memory.is_free_to_overwrite(x)):
            source = target = memory.take(x)
        else:
            source, target = (held if held.is_stored else memory.copied(held)).place, memory.new(out)
        before, after = map(memory.shape, _other_extents(x, kind, axis))
        length, scale = memory.read(length), memory.read(scale)
        extents = (*before, length, *after)
        # Threads share out the first, so short ones go last.
        lanes = sorted(
            (k for k, n in enumerate(extents) if k != axis and n != 1), key=lambda k: is_small((extents[k],))
        )

        def call(fixed: dict[int, Poly]) -> None:
            order = [*(k for k in lanes if k not in fixed), axis]
            moving = dict(zip(order, axes(len(order)), strict=True))
            position = (*((moving | fixed).get(k, ZERO) for k in range(len(extents))), Poly.of(AXES[len(order)]))
            scalars = (scale, *(extents[k] for k in order))
            CALL(scalars, source.through(position), target.through(position), kind=kind, variant=node.attrs["variant"])

        # A loop over a stack of images fuses with its neighbours, so that each image stays in the cache.
        if axis and len(lanes) > 1 and 0 in lanes and nominal_size(extents[1:]) >= FUSED_SIZE:
            repeat(extents[0], lambda index: call({0: index}))
        else:
            call({})
        memory.define(out, target)

    def work(self, node: Node) -> Atom:
        return WORK_PER_POINT * size_of(node.outputs[0].shape)

    def samples(self) -> Iterable[tuple[Any, ...]]:
        draw = np.random.default_rng(0).standard_normal
        cases = [("c2c", -1, 5), ("c2c", 1, 4), ("r2c", -1, 6), ("r2c", 1, 5), ("c2r", 1, 6), ("c2r", -1, 5)]
        cases += [(kind, variant, 5) for kind in ("dct", "dst") for variant in (1, 2, 3, 4)]
        for k, (kind, variant, n) in enumerate(cases):
            others = (Poly.of(2), Poly.of(3))
            shape = [extent.offset for extent in _shapes(kind, others[: k % 3], Poly.of(n), others[k % 3 :])[0]]
            options: Attrs = {"kind": kind, "variant": variant, "axis": k % 3}
            yield partial(self, length=Poly.of(n), scale=constant(0.5, FLOAT), **options), draw(shape)
        yield lambda x: self(x, x.shape[1], constant(1, FLOAT), "c2c", -1, 1), draw((2, 32, 32, 2), np.float32)


class _Call(Routine):
    """fourier(scale, *extents, source, target) transforms along the last of the extents. The parts may be the same."""

    def shapes(self, node: Node) -> tuple[Shape, Shape]:
        _, *lanes, length = self.scalars(node)
        return _shapes(node.attrs["kind"], tuple(lanes), length, ())

    def evaluate(self, node: Node, machine: Any) -> Any:
        scale, *lanes, length = map(machine, self.scalars(node))
        (source, read), (target, written) = (
            (machine(buffer).data, machine.grid(coordinates, shape))
            for (buffer, coordinates), shape in zip(self.parts(node), self.shapes(node), strict=True)
        )
        target[written] = _reference(source[read], length, scale, len(lanes), **node.attrs)
        return ()

    def source(self, node: Node, emitter: Any) -> str:
        scale, *extents = self.scalars(node)
        rank, views = len(extents), []
        for (buffer, coordinates), shape in zip(self.parts(node), self.shapes(node), strict=True):
            address = flat_position(coordinates, buffer.shape)
            start, strides = at([address], [ZERO] * len(shape))[0], map(address.slope, AXES[:rank])
            views.append(emitter.as_tuple([buffer, start, *shape[:rank], *strides]))
        options = f"{node.attrs['kind']!r}, {node.attrs['variant']}, {emitter.expression(scale)}"
        return f"fourier({emitter.threads()}, {options}, {', '.join(views)})"

    def work(self, node: Node) -> Atom:
        return WORK_PER_POINT * size_of(self.scalars(node)[1:])


transform, CALL = _Transform("transform"), _Call("fourier")
