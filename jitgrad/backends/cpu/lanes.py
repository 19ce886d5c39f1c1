"""Vectors in generated source: a Numba type that is an LLVM vector, with operators, loads and stores."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from jitgrad.backends.cpu.numba_bridge import WORD, Call, Lanes, cgutils, overload_for_lanes, primitive, tag
from jitgrad.backends.cpu.vector_math import suffix

_INT32, _BIT = ir.IntType(32), ir.IntType(1)
_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.eq: "==", operator.ne: "!="}
# The builder's methods for floats and for integers. Other operators are applied lane by lane.
_METHODS: dict[Any, tuple[str, str]] = {
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.neg: ("fneg", ""),
    operator.pos: ("", ""),
    operator.and_: ("", "and_"),
    operator.or_: ("", "or_"),
    operator.xor: ("", "xor"),
    operator.invert: ("", "not_"),
    **dict.fromkeys((operator.floordiv, operator.mod, operator.lshift, operator.rshift), ("", "")),
}


def element_of(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, Lanes) else kind


def widened(element: Any, operands: Sequence[Any]) -> Any:
    """A vector type, if any of the operands is one."""
    return next((Lanes(types.unliteral(element), kind.width) for kind in operands if isinstance(kind, Lanes)), element)


def lane_by_lane(builder: ir.IRBuilder, compute: Callable[..., ir.Value], *operands: ir.Value) -> ir.Value:
    if not isinstance(operands[0].type, ir.VectorType):
        return compute(*operands)
    lanes = map(_INT32, range(operands[0].type.count))
    return _joined(builder, [compute(*(builder.extract_element(x, lane) for x in operands)) for lane in lanes])


def _convert(builder: ir.IRBuilder, value: ir.Value, source: Any, target: Any, kind: ir.Type) -> ir.Value:
    from_signed, to_signed = (getattr(element, "signed", False) for element in (source, target))
    grows = getattr(source, "bitwidth", 1) < target.bitwidth
    match source, target:
        case types.Float(), types.Float():
            method = "fpext" if grows else "fptrunc"
        case types.Float(), _:
            method = "fptosi" if to_signed else "fptoui"
        case _, types.Float():
            method = "sitofp" if from_signed else "uitofp"
        case _ if grows:
            method = "sext" if from_signed else "zext"
        case _:
            method = "trunc"
    # A float that is out of an integer's range gives some value, not poison.
    return _frozen(builder, getattr(builder, method)(value, kind))


def _frozen(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    builder._insert(frozen := ir.Instruction(builder.block, value.type, "freeze", [value]))
    return frozen


def converted(call: Call, k: int, target: Any) -> ir.Value:
    """An argument as another type. A scalar goes into every lane of a vector."""
    if not isinstance(target, Lanes):
        return call.cast(k, target)
    b, source, kind = call.builder, call.types[k], call.context.get_value_type(target)
    if isinstance(source, Lanes):
        return call.values[k] if source == target else _convert(b, call.values[k], source.dtype, target.dtype, kind)
    return splat(b, call.cast(k, target.dtype), target.width)


def splat(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, width)(None))


def _joined(builder: ir.IRBuilder, scalars: Sequence[ir.Value]) -> ir.Value:
    vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
    for k, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _INT32(k))
    return vector


def _define_operator(function: Any) -> None:
    def common(*operands: Any) -> Any:
        return next(kind for kind in operands if isinstance(kind, Lanes))

    def result_type(*operands: Any) -> Any:
        return widened(types.boolean, operands) if function in _COMPARISONS else common(*operands)

    def generate(call: Call, *_: ir.Value) -> ir.Value:
        b, kind = call.builder, common(*call.types)
        values = [converted(call, k, kind) for k in range(len(call.values))]
        is_float = isinstance(kind.dtype, types.Float)
        if relation := _COMPARISONS.get(function):
            if is_float:
                compare = b.fcmp_unordered if relation == "!=" else b.fcmp_ordered
            else:
                compare = b.icmp_signed if getattr(kind.dtype, "signed", False) else b.icmp_unsigned
            return compare(relation, *values)
        if function is operator.invert:
            return b.xor(values[0], values[0].type(-1 if kind.dtype != types.boolean else 1))
        if function is operator.neg and not is_float:
            return b.sub(values[0].type(0), values[0])
        if method := _METHODS[function][not is_float]:
            return getattr(b, method)(*values)
        return lane_by_lane(b, lambda *scalars: call.on_scalars(function, kind.dtype, scalars), *values)

    overload_for_lanes(function, result_type, generate)


for _function in (*_METHODS, *_COMPARISONS):
    _define_operator(_function)
overload_for_lanes(
    operator.getitem, lambda vector, _: vector.dtype, lambda call, vector, k: call.builder.extract_element(vector, k)
)


def _fold(call: Call, name: ir.Value, vector: ir.Value) -> ir.Value:
    b, combine, element = call.builder, call.types[0].literal_value, call.types[1].dtype
    if element == types.boolean:
        bits = b.bitcast(vector, ir.IntType(vector.type.count))
        return b.icmp_unsigned(*(("==", bits, bits.type(-1)) if combine == "min" else ("!=", bits, bits.type(0))))
    if combine == "sum" and isinstance(element, types.Float):
        operands = [vector.type.element(-0.0), vector]
        return b.call(
            declared(b, f"vector.reduce.fadd.{suffix(vector.type)}", operands[0].type, operands),
            operands,
            fastmath=["reassoc"],
        )
    name = "add" if combine == "sum" else extreme(element, combine)
    name = f"vector.reduce.{'f' * isinstance(element, types.Float)}{name}.{suffix(vector.type)}"
    return b.call(declared(b, name, vector.type.element, [vector]), [vector])


def declared(builder: ir.IRBuilder, name: str, result: ir.Type, operands: Sequence[ir.Value]) -> ir.Function:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")


def extreme(element: Any, side: str) -> str:
    """LLVM's name for "min" or "max" on this type."""
    sign = "s" if getattr(element, "signed", False) else "u"
    return f"{side}imum" if isinstance(element, types.Float) else f"{sign}{side}"


def part_of(builder: ir.IRBuilder, vector: ir.Value, start: int, count: int, after: ir.Value | None = None) -> ir.Value:
    """Some lanes of the vector, which may be followed by another. Past the end, the last lane is repeated."""
    last = vector.type.count * (1 if after is None else 2) - 1
    picks = ir.VectorType(_INT32, count)([min(k, last) for k in range(start, start + count)])
    return builder.shuffle_vector(vector, vector if after is None else after, picks)


class _Access:
    """The call is (buffer, place, mask, ...). The place is the first lane's offset, that and a stride, or a vector."""

    def __init__(self, call: Call) -> None:
        self.call, self.builder, (self.buffer, self.place) = call, call.builder, call.values[:2]
        self.width = (call.result if isinstance(call.result, Lanes) else call.types[3]).width
        self.stored = ir.VectorType(call.context.get_data_type(call.types[0].dtype), self.width)
        self.size = call.context.get_abi_sizeof(self.stored.element)
        self.mask = converted(call, 2, Lanes(types.boolean, self.width))
        self.is_run, is_strided = (isinstance(call.types[1], kind) for kind in (types.Integer, types.BaseTuple))
        # LLVM can keep a small array in registers only if it sees each element's address.
        self.is_by_element = is_strided and not isinstance(call.types[2], Lanes)

    def pointer(self, lane: int) -> ir.Value:
        b = self.builder
        if isinstance(self.place.type, ir.VectorType):
            return b.gep(self.buffer, [b.extract_element(self.place, _INT32(lane))])
        return b.gep(
            self.buffer, [b.add(b.extract_value(self.place, 0), b.mul(b.extract_value(self.place, 1), WORD(lane)))]
        )

    def address(self) -> ir.Value:
        b, offsets, words = self.builder, self.place, ir.VectorType(WORD, self.width)
        if self.is_run:
            return b.bitcast(b.gep(self.buffer, [offsets]), self.stored.as_pointer())
        if not isinstance(offsets.type, ir.VectorType):
            start, stride = (splat(b, b.extract_value(offsets, k), self.width) for k in (0, 1))
            offsets = b.add(start, b.mul(stride, words(list(range(self.width)))))
        addresses = b.add(splat(b, b.ptrtoint(self.buffer, WORD), self.width), b.mul(offsets, words(self.size)))
        return b.inttoptr(addresses, ir.VectorType(self.buffer.type, self.width))

    def tagged(self, access: ir.Instruction) -> ir.Value:
        tag(access, self.builder.module, self.call.types[0])
        return access

    def masked(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        name = f"masked.{name}.{suffix(self.stored)}.{f'v{self.width}' * (not self.is_run)}p0"
        return self.tagged(self.builder.call(declared(self.builder, name, result, operands), operands))


def _load(call: Call, *_: ir.Value) -> ir.Value:
    b, access = call.builder, _Access(call)
    stored = access.stored
    if access.is_by_element:
        data = _joined(b, [access.tagged(b.load(access.pointer(lane))) for lane in range(access.width)])
    else:
        name = "load" if access.is_run else "gather"
        data = access.masked(name, stored, access.address(), _INT32(access.size), access.mask, stored(None))
    data = _frozen(b, data)  # Lanes that nothing has stored to hold some value, not an undefined one.
    return b.icmp_unsigned("!=", data, stored(None)) if call.result.dtype == types.boolean else data


def _store(call: Call, *values: ir.Value) -> None:
    b, access = call.builder, _Access(call)
    data = b.zext(values[3], access.stored) if values[3].type.element == _BIT else values[3]
    if access.is_by_element:
        for lane in range(access.width):
            access.tagged(b.store(b.extract_element(data, _INT32(lane)), access.pointer(lane)))
    else:
        name = "store" if access.is_run else "scatter"
        access.masked(name, ir.VoidType(), data, access.address(), _INT32(access.size), access.mask)


def _add(call: Call, *values: ir.Value) -> None:
    """One lane after another, since their places may coincide. Idle lanes add to a spare place."""
    b, access = call.builder, _Access(call)
    spare = cgutils.alloca_once_value(b, access.stored.element(0))
    plus = b.fadd if isinstance(call.types[0].dtype, types.Float) else b.add
    for lane in range(access.width):
        address = b.select(b.extract_element(access.mask, _INT32(lane)), access.pointer(lane), spare)
        b.store(plus(b.load(address), b.extract_element(values[3], _INT32(lane))), address)


FUNCTIONS: dict[str, Any] = {
    "lane_numbers": primitive(
        lambda width: Lanes(types.int64, width.literal_value),
        lambda call, _: ir.VectorType(WORD, call.result.width)(list(range(call.result.width))),
    ),
    "in_every_lane": primitive(
        lambda value, width: Lanes(types.unliteral(value), width.literal_value),
        lambda call, *_: converted(call, 0, call.result),
    ),
    "lanes_as": primitive(
        lambda dtype, vector: Lanes(dtype.dtype, vector.width), lambda call, *_: converted(call, 1, call.result)
    ),
    "fold_lanes": primitive(lambda _, vector: vector.dtype, _fold),
    "load_lanes": primitive(lambda buffer, _, __, width: Lanes(buffer.dtype, width.literal_value), _load),
    "store_lanes": primitive(lambda *_: types.none, _store),
    "add_lanes": primitive(lambda *_: types.none, _add),
}
