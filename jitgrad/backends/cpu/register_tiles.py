"""Products of small blocks in vector registers, for CPUs with AVX2.

There, OpenBLAS copies both operands on each call, which is slow for a block that fits the cache.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from jitgrad.backends.cpu.lanes import declared, splat
from jitgrad.backends.cpu.numba_bridge import WORD, Call, cgutils, primitive
from jitgrad.backends.cpu.vector_math import call_llvm, suffix

VECTOR_BYTES = 32
HEIGHTS = (6, 4, 2, 1)  # Of tiles. Six rows of two vectors, and their operands, fill the 16 registers.
_INT32 = ir.IntType(32)


class _Memory:
    """Reads and writes vectors of one dtype, by address."""

    def __init__(self, call: Call) -> None:
        self.b, self.element = call.builder, call.context.get_data_type(call.types[0].dtype)
        self.size = call.context.get_abi_sizeof(self.element)
        self.lanes = VECTOR_BYTES // self.size
        self.vector = ir.VectorType(self.element, self.lanes)

    def at(self, address: ir.Value, *steps: tuple[Any, Any]) -> ir.Value:
        for pair in steps:
            address = self.b.add(address, self.b.mul(*(WORD(x) if isinstance(x, int) else x for x in pair)))
        return address

    def shuffle(self, x: ir.Value, y: ir.Value, picks: Sequence[int]) -> ir.Value:
        return self.b.shuffle_vector(x, y, ir.VectorType(_INT32, len(picks))(list(picks)))

    def first_lanes(self, count: ir.Value) -> ir.Value:
        numbers = ir.VectorType(_INT32, self.lanes)(list(range(self.lanes)))
        return self.b.icmp_signed("<", numbers, splat(self.b, self.b.trunc(count, _INT32), self.lanes))

    def broadcast(self, address: ir.Value) -> ir.Value:
        return splat(self.b, self.b.load(self.b.inttoptr(address, self.element.as_pointer())), self.lanes)

    def masked(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        return self.b.call(declared(self.b, f"masked.{name}.{suffix(self.vector)}.p0", result, operands), operands)

    def load(self, address: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        pointer = self.b.inttoptr(address, self.vector.as_pointer())
        if mask is None:
            return self.b.load(pointer, align=self.size)
        return self.masked("load", self.vector, pointer, _INT32(self.size), mask, self.vector(None))

    def store(self, address: ir.Value, value: ir.Value, mask: ir.Value | None = None) -> None:
        pointer = self.b.inttoptr(address, self.vector.as_pointer())
        if mask is None:
            self.b.store(value, pointer, align=self.size)
        else:
            self.masked("store", ir.VoidType(), value, pointer, _INT32(self.size), mask)


def _cover(b: ir.IRBuilder, extent: ir.Value, sizes: Sequence[int], emit: Callable[[ir.Value, int], None]) -> ir.Value:
    """As many pieces of each size in turn as fit. Gives where they end."""
    start = WORD(0)
    for size in sizes:
        count = b.udiv(b.sub(extent, start), WORD(size))
        with cgutils.for_range(b, count) as loop:
            emit(b.add(start, b.mul(loop.index, WORD(size))), size)
        start = b.add(start, b.mul(count, WORD(size)))
    return start


def _multiply(call: Call, _: ir.Value, *operands: ir.Value) -> None:
    """C = A @ B, or C += A @ B. Strides are in bytes, and the rows of B and C are contiguous."""
    a, a_down, a_across, right, right_down, c, c_down, m, n, k, adds = operands
    b, memory = call.builder, _Memory(call)

    def tile(i: ir.Value, height: int, j: ir.Value, masks: Sequence[ir.Value | None]) -> None:
        sums = {
            place: cgutils.alloca_once(b, memory.vector)
            for place in itertools.product(range(height), range(len(masks)))
        }
        for total in sums.values():
            b.store(memory.vector(None), total)
        with cgutils.for_range(b, k) as loop:
            row = memory.at(right, (loop.index, right_down), (j, memory.size))
            factors = [memory.load(memory.at(row, (v, VECTOR_BYTES)), mask) for v, mask in enumerate(masks)]
            for r in range(height):
                factor = memory.broadcast(memory.at(a, (i, a_down), (loop.index, a_across), (r, a_down)))
                for v, other in enumerate(factors):
                    b.store(call_llvm(b, "fmuladd", factor, other, b.load(sums[r, v])), sums[r, v])
        corner = memory.at(c, (i, c_down), (j, memory.size))
        places = {(r, v): memory.at(corner, (r, c_down), (v, VECTOR_BYTES)) for r, v in sums}
        with b.if_then(b.icmp_signed("!=", adds, WORD(0))):
            for (r, v), total in sums.items():
                b.store(b.fadd(b.load(total), memory.load(places[r, v], masks[v])), total)
        for (r, v), total in sums.items():
            memory.store(places[r, v], b.load(total), masks[v])

    def rows(i: ir.Value, height: int) -> None:
        end = _cover(b, n, [2 * memory.lanes], lambda j, _: tile(i, height, j, [None, None]))
        rest = b.sub(n, end)
        for whole in (0, 1):
            extra = b.sub(rest, WORD(whole * memory.lanes))
            with b.if_then(b.icmp_unsigned("<", b.sub(extra, WORD(1)), WORD(memory.lanes - 1))):
                tile(i, height, end, [*[None] * whole, memory.first_lanes(extra)])
        with b.if_then(b.icmp_signed("==", rest, WORD(memory.lanes))):  # A masked store would be slower.
            tile(i, height, end, [None])

    _cover(b, m, HEIGHTS, rows)


def _transpose(call: Call, _: ir.Value, *operands: ir.Value) -> ir.Value:
    """Copy the part of a matrix that whole squares of vectors cover, transposed. Gives the side of a square."""
    source, source_down, target, target_down, m, n = operands
    b, memory = call.builder, _Memory(call)
    side = memory.lanes

    def square(i: ir.Value, j: ir.Value) -> None:
        corner = memory.at(source, (i, source_down), (j, memory.size))
        rows = [memory.load(memory.at(corner, (r, source_down))) for r in range(side)]
        for bit in (1 << level for level in range(side.bit_length() - 1)):  # Swap that bit of the row and the lane.
            rows = [
                memory.shuffle(
                    rows[r & ~bit],
                    rows[r | bit],
                    [(lane & ~bit | r & bit) + side * bool(lane & bit) for lane in range(side)],
                )
                for r in range(side)
            ]
        for r, row in enumerate(rows):
            memory.store(memory.at(target, (j, target_down), (r, target_down), (i, memory.size)), row)

    _cover(b, m, [side], lambda i, _: _cover(b, n, [side], lambda j, _: square(i, j)))
    return WORD(side)


FUNCTIONS = {
    "multiply_in_registers": primitive(lambda *_: types.none, _multiply),
    "transpose_squares": primitive(lambda *_: types.int64, _transpose),
}
