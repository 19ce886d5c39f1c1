"""Memory, threads and loop hints for generated source, as Numba intrinsics. An address is a 64-bit integer."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from jitgrad.backends.cpu import layout
from jitgrad.backends.cpu.numba_bridge import (
    WORD,
    Buffer,
    Call,
    call_symbol,
    cgutils,
    hint_loop,
    primitive,
    word_function,
)
from jitgrad.backends.cpu.vector_math import call_llvm

FUNCTIONS: dict[str, Any] = {}
PREFETCH_BYTES = 2048
_INT32 = ir.IntType(32)


def _intrinsic(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`result` is a Numba type, or a function that gives it from the types of the arguments."""

    def define(generate: Callable[..., Any]) -> Callable[..., Any]:
        result_type = (lambda *_: result) if isinstance(result, types.Type) else result
        FUNCTIONS[generate.__name__] = primitive(result_type, generate)
        return generate

    return define


def _pointer(call: Call, address: ir.Value, word: ir.Value | int = 0, kind: ir.Type = WORD) -> ir.Value:
    offset = call.builder.mul(WORD(word) if isinstance(word, int) else word, WORD(8))
    return call.builder.inttoptr(call.builder.add(address, offset), kind.as_pointer())


def _new_buffer(dtype: Any, alias_class: Any, *_: Any) -> Buffer:
    return Buffer(dtype.dtype, alias_class.literal_value)


@_intrinsic(types.int64)
def peek(call: Call, address: ir.Value, word: ir.Value) -> ir.Value:
    return call.builder.load(_pointer(call, address, word))


@_intrinsic(lambda dtype, _: dtype.dtype)
def peek_as(call: Call, dtype: ir.Value, address: ir.Value) -> ir.Value:
    pointer = _pointer(call, address, 0, call.context.get_data_type(call.result))
    return call.context.unpack_value(call.builder, call.result, pointer)


@_intrinsic(types.int64)
def type_of(call: Call, thing: ir.Value) -> ir.Value:
    return peek(call, thing, layout.OBJECT_TYPE)


@_intrinsic(types.int64)
def data_of(call: Call, array: ir.Value) -> ir.Value:
    return peek(call, array, layout.ARRAY_DATA)


@_intrinsic(types.int64)
def extent_of(call: Call, array: ir.Value, axis: ir.Value) -> ir.Value:
    return peek(call, peek(call, array, layout.ARRAY_SHAPE), axis)


def _write(call: Call, address: ir.Value, word: ir.Value | int, kind: Any, value: ir.Value) -> None:
    call.context.pack_value(call.builder, kind, value, _pointer(call, address, word, call.context.get_data_type(kind)))


@_intrinsic(types.none)
def poke(call: Call, address: ir.Value, word: ir.Value, value: ir.Value) -> None:
    _write(call, address, word, call.types[2], value)


@_intrinsic(types.int64)
def address(call: Call, buffer: ir.Value) -> ir.Value:
    return call.builder.ptrtoint(buffer, WORD)


@_intrinsic(types.int64)
def spill(call: Call, values: ir.Value) -> ir.Value:
    """The address of a tuple's items, a word each, on the stack."""
    return _spill(call, call.types[0], values)


def _spill(call: Call, kinds: Sequence[Any], values: ir.Value) -> ir.Value:
    start = call.builder.ptrtoint(cgutils.alloca_once(call.builder, WORD, size=max(len(kinds), 1)), WORD)
    for k, kind in enumerate(kinds):
        _write(call, start, k, kind, call.builder.extract_value(values, k))
    return start


@_intrinsic(types.int64)
def symbol(call: Call, name: ir.Value) -> ir.Value:
    """The address that the loader has registered under this name."""
    module, full_name = call.builder.module, f"jitgrad_{call.types[0].literal_value}"
    # A function, since LLVM would take the size of a variable's type to be the size of the object.
    return call.builder.ptrtoint(word_function(module, full_name, 0), WORD)


@_intrinsic(types.int64)
def function_address(call: Call, name: ir.Value, arity: ir.Value) -> ir.Value:
    return call.builder.ptrtoint(
        word_function(call.builder.module, f"jitgrad_{call.types[0].literal_value}", call.types[1].literal_value), WORD
    )


@_intrinsic(types.int64)
def call_address(call: Call, function: ir.Value, *words: ir.Value) -> ir.Value:
    return call.builder.call(
        call.builder.inttoptr(function, ir.FunctionType(WORD, [WORD] * len(words)).as_pointer()), words
    )


@_intrinsic(_new_buffer)
def stack(call: Call, dtype: ir.Value, alias_class: ir.Value, size: ir.Value) -> ir.Value:
    element = call.context.get_data_type(call.result.dtype)
    return cgutils.alloca_once(call.builder, element, size=max(call.types[2].literal_value, 1))


def _reserve(
    call: Call, work: ir.Value, slot: ir.Value, allocation_id: ir.Value, shape: ir.Value, keep: bool
) -> ir.Value:
    """The slot's memory, enlarged if need be. Leaves the calling function if there is none to be had."""
    b, element = call.builder, call.context.get_data_type(call.result.dtype)
    size, overflows = WORD(call.context.get_abi_sizeof(element)), cgutils.false_bit
    for extent in cgutils.unpack_tuple(b, shape):
        size, overflow = cgutils.unpack_tuple(b, b.smul_with_overflow(size, call_llvm(b, "smax", extent, WORD(0))), 2)
        overflows = b.or_(overflows, overflow)
    size, start = b.select(overflows, WORD(-1), size), b.add(work, b.mul(slot, WORD(8)))
    with b.if_then(b.icmp_unsigned(">=", size, b.load(_pointer(call, start, layout.SLOT_CAPACITY))), likely=False):
        data = call_symbol(b, "resize", work, start, size, WORD(int(keep)))
        with b.if_then(b.icmp_signed("==", data, WORD(0)), likely=False):
            b.store(size, _pointer(call, work, layout.FAILURE_VALUES))
            b.store(allocation_id, _pointer(call, work, layout.FAILURE_VALUES + 1))
            call.leave(layout.OUT_OF_MEMORY)
    return b.load(_pointer(call, start, layout.SLOT_DATA, element.as_pointer()))


@_intrinsic(_new_buffer)
def heap(call: Call, dtype: ir.Value, alias_class: ir.Value, *request: ir.Value) -> ir.Value:
    work, slot, allocation_id, shape = request
    return _reserve(call, work, slot, allocation_id, shape, keep=False)


@_intrinsic(lambda buffer, *_: buffer)
def grow(call: Call, buffer: ir.Value, *request: ir.Value) -> ir.Value:
    work, slot, allocation_id, shape = request
    return _reserve(call, work, slot, allocation_id, shape, keep=True)


@_intrinsic(types.none)
def memory_barrier(call: Call) -> None:
    """Keep LLVM from moving loads and stores across this point. It emits no instruction."""
    call.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@_intrinsic(types.int64)
def fail(call: Call, work: ir.Value, code: ir.Value, values: ir.Value) -> ir.Value:
    for k, kind in enumerate(call.types[2]):
        _write(call, work, layout.FAILURE_VALUES + k, kind, call.builder.extract_value(values, k))
    return code


@_intrinsic(types.int64)
def in_chunks(
    call: Call, name: ir.Value, chunks: ir.Value, work: ir.Value, words: ir.Value, values: ir.Value
) -> ir.Value:
    function = word_function(call.builder.module, f"jitgrad_{call.types[0].literal_value}", 3)
    frame = _spill(call, call.types[4], values)
    return call_symbol(
        call.builder, "run_chunks", call.builder.ptrtoint(function, WORD), frame, chunks, work, words, WORD(1)
    )


@_intrinsic(types.none)
def spend(call: Call, work: ir.Value, fuel: ir.Value, steps: ir.Value) -> None:
    """Count some steps. After enough of them, leave the calling function if the user has pressed Ctrl-C."""
    b = call.builder
    b.store(left := b.sub(b.load(fuel), steps), fuel)
    with b.if_then(b.icmp_signed("<", left, WORD(0)), likely=False):
        b.store(WORD(layout.FUEL), fuel)
        answer = call_symbol(b, "is_interrupted", work)
        set.add(answer.attributes, "cold nounwind memory(inaccessiblemem: readwrite)")  # It touches no buffer.
        with b.if_then(b.icmp_signed("!=", answer, WORD(0)), likely=False):
            call.leave(layout.PYTHON_ERROR)


@_intrinsic(Buffer(types.int64, 1))
def full_tank(call: Call) -> ir.Value:
    return cgutils.alloca_once_value(call.builder, WORD(layout.FUEL))


@_intrinsic(types.int64)
def atomic_load(call: Call, address: ir.Value, word: ir.Value) -> ir.Value:
    return call.builder.load_atomic(_pointer(call, address, word), "acquire", 8)


@_intrinsic(types.int64)
def atomic_add(call: Call, address: ir.Value, word: ir.Value, value: ir.Value) -> ir.Value:
    return call.builder.atomic_rmw("add", _pointer(call, address, word), value, "seq_cst")


@_intrinsic(types.int64)
def atomic_swap(call: Call, address: ir.Value, word: ir.Value, value: ir.Value) -> ir.Value:
    return call.builder.atomic_rmw("xchg", _pointer(call, address, word), value, "acq_rel")


@_intrinsic(types.boolean)
def compare_exchange(call: Call, address: ir.Value, word: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return call.builder.extract_value(call.builder.cmpxchg(_pointer(call, address, word), old, new, "seq_cst"), 1)


@_intrinsic(types.none)
def simd_loop(call: Call) -> None:
    """Ends the body of a loop whose iterations do not depend on each other through memory."""
    group = call.builder.module.add_metadata(["jitgrad.group"])
    hint_loop(call.builder, ("llvm.loop.parallel_accesses", group), ("llvm.loop.unroll.runtime.disable",))


@_intrinsic(types.none)
def scalar_loop(call: Call) -> None:
    """Ends the body of a loop that is too short to be worth vectorising or unrolling."""
    hint_loop(call.builder, ("llvm.loop.isvectorized", _INT32(1)), ("llvm.loop.unroll.disable",))


@_intrinsic(types.none)
def numbered_loop(call: Call, number: ir.Value) -> None:
    """Ends the body of a loop that is to be found again after LLVM has optimised it."""
    hint_loop(call.builder, (f"jitgrad.number {call.types[0].literal_value}",))


@_intrinsic(types.none)
def prefetch(call: Call, buffer: ir.Value, offset: ir.Value, length: ir.Value) -> None:
    b, pointer = call.builder, ir.IntType(8).as_pointer()
    start = b.ptrtoint(b.gep(buffer, [offset]), WORD)
    size = b.mul(length, WORD(call.context.get_abi_sizeof(buffer.type.pointee)))
    request = cgutils.get_or_insert_function(
        b.module, ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32]), "llvm.prefetch.p0"
    )
    with cgutils.for_range_slice(b, WORD(0), call_llvm(b, "smin", size, WORD(PREFETCH_BYTES)), WORD(64)) as (step, _):
        b.call(request, [b.inttoptr(b.add(start, step), pointer), _INT32(0), _INT32(2), _INT32(1)])
        scalar_loop(call)


@_intrinsic(types.none)
def pause(call: Call) -> None:
    instruction = "pause" if call.builder.module.triple.startswith("x86") else "yield"
    call.builder.asm(ir.FunctionType(ir.VoidType(), []), instruction, "", [], side_effect=True)
