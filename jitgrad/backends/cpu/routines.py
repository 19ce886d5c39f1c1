"""The intrinsics through which generated source calls BLAS, LAPACK, DUCC's transforms, and NumPy's sorts and draws."""

import functools
from collections.abc import Sequence

from llvmlite import ir
from numba import types

from jitgrad.backends.cpu import layout
from jitgrad.backends.cpu.numba_bridge import WORD, Call, call_symbol, cgutils, primitive, word_function
from jitgrad.backends.cpu.vector_math import call_llvm
from jitgrad.ops.lapack import get_lapack_integer_bits

POINTS_PER_CHUNK = 8192
LANE_GROUP = 8  # DUCC vectorises across lanes, so chunks hold whole groups of them.

# The constants of rocket-fft's `rf_execute`. It takes arrays in the form of Numba's struct.
_KINDS = ("c2c", "r2c", "c2r", "dct", "dst")
_FORWARD, _LENGTHS_FROM_OUTPUT, _EXPLICIT_SCALE, _INT64 = 1, 4, 3, 4
_REAL, _COMPLEX = {4: 9, 8: 10}, {4: 11, 8: 12}


def _on_stack(b: ir.IRBuilder, words: Sequence[ir.Value | int]) -> ir.Value:
    packed = cgutils.pack_array(b, [WORD(word) if isinstance(word, int) else word for word in words])
    return b.ptrtoint(cgutils.alloca_once_value(b, packed), WORD)


def _stop_if_out_of_memory(call: Call, work: ir.Value, status: ir.Value) -> None:
    """The operands have been checked, so there is no other way to fail."""
    b = call.builder
    with b.if_then(b.icmp_signed("!=", status, status.type(0)), likely=False):
        b.store(WORD(-1), b.gep(b.inttoptr(work, WORD.as_pointer()), [WORD(layout.FAILURE_VALUES)]))
        call.leave(layout.OUT_OF_MEMORY)


def _gemm(call: Call, work: ir.Value, words: ir.Value, *arguments: ir.Value) -> None:
    """Whether A and B are flipped and C is added to; m, n and k; each matrix's buffer, offset and leading dimension."""
    flags, operands = arguments[:3], arguments[3:]
    b, extents, element = call.builder, operands[:3], operands[3].type.pointee
    leading = [call_llvm(b, "smax", size, WORD(1)) for size in operands[5::3]]
    with b.if_then(b.icmp_unsigned(">=", functools.reduce(b.or_, (*extents, *leading)), WORD(2**31)), likely=False):
        call.leave(layout.TOO_LARGE_FOR_BLAS)
    routine = word_function(b.module, f"jitgrad_lapack_{'d' if isinstance(element, ir.DoubleType) else 's'}gemm", 13)
    starts = [b.gep(buffer, [offset]) for buffer, offset in zip(operands[3::3], operands[4::3], strict=True)]
    pointers = [routine, *(cgutils.alloca_once_value(b, element(value)) for value in (1, 0)), *starts]
    item_size = WORD(call.context.get_abi_sizeof(element))
    addresses, switches = [b.ptrtoint(p, WORD) for p in pointers], [b.zext(flag, WORD) for flag in flags]
    product = [*addresses, *leading, *extents, *switches, item_size, 0]  # From `layout.ROUTINE` to `layout.PARTS`.
    call_symbol(b, "multiply_matrices", _on_stack(b, product), work, words)


def _lapack(call: Call, routine: ir.Value, flags: ir.Value, *operands: ir.Value) -> None:
    """lapack("dtrsm", "LUNN", *operands) passes everything by reference. A buffer is followed by an offset."""
    b = call.builder
    pointers = [cgutils.alloca_once_value(b, ir.IntType(8)(ord(letter))) for letter in call.types[1].literal_value]
    too_large, remaining = cgutils.false_bit, iter(operands)
    for value in remaining:
        if isinstance(value.type, ir.PointerType):
            pointers.append(b.gep(value, [next(remaining)]))
        elif value.type == WORD and get_lapack_integer_bits() == 32:
            too_large = b.or_(too_large, b.icmp_signed(">=", value, WORD(2**31)))
            pointers.append(cgutils.alloca_once_value(b, b.trunc(value, ir.IntType(32))))
        else:
            pointers.append(cgutils.alloca_once_value(b, value))
    with b.if_then(too_large, likely=False):
        call.leave(layout.TOO_LARGE_FOR_BLAS)
    call_symbol(b, f"lapack_{call.types[0].literal_value}", *(b.ptrtoint(pointer, WORD) for pointer in pointers))


def _chunk_transformer(module: ir.Module, rank: int) -> ir.Function:
    """A job for the thread pool, which transforms one range of the first axis.

    Its frame has the options, the number of chunks, and for each array: item size, address, shape, strides.
    """
    function = word_function(module, f"jitgrad_transform_chunk_{rank}", 3)
    if function.blocks:
        return function
    function.linkage = "internal"
    b, (frame, chunk, _), size = ir.IRBuilder(function.append_basic_block()), function.args, 2 + 2 * rank
    loaded = b.load(b.inttoptr(frame, ir.ArrayType(WORD, 2 + 2 * size).as_pointer()))
    options, chunks, *views = cgutils.unpack_tuple(b, loaded, 2 + 2 * size)
    structs = []
    for item_size, data, count, *rest in (views[:size], views[size:]):
        has_groups = b.icmp_signed(">=", count, b.mul(chunks, WORD(LANE_GROUP)))
        mask, following = b.select(has_groups, WORD(-LANE_GROUP), WORD(-1)), b.add(chunk, WORD(1))
        start, stop = (b.and_(b.udiv(b.mul(count, k), chunks), mask) for k in (chunk, following))
        shape = [b.sub(b.select(b.icmp_signed("==", following, chunks), count, stop), start), *rest[: rank - 1]]
        strides = rest[rank - 1 :]
        data = b.add(data, b.mul(start, strides[0]))
        structs.append(_on_stack(b, [0, 0, _product(b, shape), item_size, data, *shape, *strides]))
    no_lengths, last_axis = _on_stack(b, [-1, 0, 0, 0]), _on_stack(b, [1, _on_stack(b, [rank - 1]), 8, _INT64])
    b.ret(call_symbol(b, "fourier_transform", options, *structs, WORD(rank), no_lengths, last_axis))
    return function


def _product(b: ir.IRBuilder, extents: Sequence[ir.Value]) -> ir.Value:
    return b.mul(extents[0], _product(b, extents[1:])) if extents else WORD(1)


def _fourier(call: Call, work: ir.Value, words: ir.Value, _: ir.Value, variant: ir.Value, *operands: ir.Value) -> None:
    """fourier(work, words, kind, variant, scale, source, target). A part is (buffer, offset, *shape, *strides)."""
    b, kind, (scale, *parts) = call.builder, call.types[2].literal_value, operands
    rank, views, codes = len(call.types[5]) // 2 - 1, [], []
    for part, is_complex in zip(parts, (kind in ("c2c", "c2r"), kind in ("c2c", "r2c")), strict=True):
        buffer, offset, *rest = cgutils.unpack_tuple(b, part, 2 + 2 * rank)
        size, shape = call.context.get_abi_sizeof(buffer.type.pointee), rest[:rank]
        strides = [b.mul(stride, WORD(size)) for stride in rest[rank:]]
        views += [size << is_complex, b.ptrtoint(b.gep(buffer, [offset]), WORD), *shape, *strides]
        codes.append((_COMPLEX if is_complex else _REAL)[size])
    is_forward = b.icmp_signed("<", variant, WORD(0)) if "2" in kind else cgutils.true_bit
    flags = b.select(is_forward, WORD(_FORWARD | _LENGTHS_FROM_OUTPUT), WORD(_LENGTHS_FROM_OUTPUT))
    orthogonal, one_thread = 1, (1, 1)
    options = [_KINDS.index(kind), flags, *codes, _EXPLICIT_SCALE, b.bitcast(scale, WORD), variant, orthogonal]
    points = _product(b, shape)
    most = call_llvm(b, "smin", shape[0], b.udiv(points, WORD(POINTS_PER_CHUNK))) if rank > 1 else WORD(1)
    chunks = call_symbol(b, "chunk_count", b.select(b.icmp_signed("==", words, WORD(0)), WORD(1), most), most)
    frame, job = (
        _on_stack(b, [_on_stack(b, [*options, *one_thread]), chunks, *views]),
        _chunk_transformer(b.module, rank),
    )
    with b.if_then(b.icmp_signed("!=", points, WORD(0))):
        with b.if_else(b.icmp_signed("==", chunks, WORD(1))) as (alone, shared):
            with alone:
                _stop_if_out_of_memory(call, work, b.call(job, [frame, WORD(0), work]))
            with shared:
                status = call_symbol(b, "run_chunks", b.ptrtoint(job, WORD), frame, chunks, work, words, WORD(0))
                _stop_if_out_of_memory(call, work, status)


def _sort(call: Call, work: ir.Value, _: ir.Value, count: ir.Value, *operands: ir.Value) -> None:
    """sort_run(work, "argsort_float64", count, keys, offset, order, offset), or the same without the order."""
    b = call.builder
    starts = (b.gep(buffer, [offset]) for buffer, offset in zip(operands[::2], operands[1::2], strict=True))
    status = call_symbol(b, call.types[1].literal_value, *(b.ptrtoint(start, WORD) for start in starts), count, WORD(0))
    _stop_if_out_of_memory(call, work, b.trunc(status, ir.IntType(32)))


def _fill_random(call: Call, _: ir.Value, *operands: ir.Value) -> None:
    """fill_random("random_standard_normal_fill", bit generator, *integers, buffer)"""
    words = [call.cast(k, types.int64) for k in range(1, len(operands))]
    call_symbol(call.builder, call.types[0].literal_value, *words, call.builder.ptrtoint(operands[-1], WORD))


FUNCTIONS = {
    "gemm": primitive(lambda *_: types.none, _gemm),
    "lapack": primitive(lambda *_: types.none, _lapack),
    "fourier": primitive(lambda *_: types.none, _fourier),
    "sort_run": primitive(lambda *_: types.none, _sort),
    "fill_random": primitive(lambda *_: types.none, _fill_random),
}
