"""The functions that kernels call, as intrinsics. Unlike device functions, these compile without a GPU."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, nvvmutils, types
from numba.cuda.datamodel.models import PointerModel
from numba.cuda.extending import intrinsic, lower_builtin, register_model

from jitgrad.backends.cuda.scalars import DTYPES, FROM_LIBDEVICE, OUTGROWN

FUNCTIONS: dict[str, Any] = {
    "cuda": cuda,
    "inf": math.inf,
    "nan": math.nan,
    "OUTGROWN": OUTGROWN,
    **{name: getattr(types, "boolean" if name == "bool" else name) for name in DTYPES},
}


class Pointer(types.CPointer):
    """Unlike Numba's, it can point to booleans."""


register_model(Pointer)(PointerModel)


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _load(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
    return context.unpack_value(builder, signature.return_type, builder.gep(args[0], [args[1]], inbounds=True))


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Any)
def _store(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> None:
    kind, address = signature.args[0].dtype, builder.gep(args[0], [args[1]], inbounds=True)
    context.pack_value(builder, kind, context.cast(builder, args[2], signature.args[2], kind), address)


def _declare(name: str, signature_for: Callable[..., Any], build: Callable[..., Any]) -> None:
    """`build(context, builder, types, *values)` gets the operands as the signature has them."""

    def typed(typing_context: Any, *operands: Any) -> Any:
        wanted = signature_for(*map(types.unliteral, operands))

        def generate(context: Any, builder: ir.IRBuilder, _: Any, packed: Sequence[ir.Value]) -> Any:
            given = zip(cgutils.unpack_tuple(builder, packed[0]), star, wanted.args, strict=True)
            value = build(context, builder, wanted.args, *(context.cast(builder, *each) for each in given))
            return context.get_dummy_value() if value is None else value

        star = types.StarArgTuple.from_types(operands)
        return wanted.return_type(star), generate

    typed.__name__ = name
    FUNCTIONS[name] = intrinsic(typed)


def _define(name: str, build: Callable[..., ir.Value], conditions: int = 0, result: Any = None) -> None:
    """`build(builder, type, *operands)`. After the conditions, all operands get the widest of their types."""

    def signature_for(*operands: Any) -> Any:
        kind = max(operands[conditions:], key=lambda kind: getattr(kind, "bitwidth", 0))
        return (result or kind)(*operands[:conditions], *[kind] * (len(operands) - conditions))

    _declare(name, signature_for, lambda context, builder, kinds, *values: build(builder, kinds[-1], *values))


def _libdevice(name: str, builder: ir.IRBuilder, kind: Any, *operands: ir.Value) -> ir.Value:
    signature = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    symbol = f"__nv_{name}{'f' * (kind.bitwidth == 32)}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), operands)


def _extreme(relation: str, builder: ir.IRBuilder, kind: Any, x: ir.Value, y: ir.Value) -> ir.Value:
    if isinstance(kind, types.Float):
        wins = builder.or_(builder.fcmp_ordered(relation, x, y), builder.fcmp_unordered("uno", x, x))
    else:
        wins = (builder.icmp_signed if getattr(kind, "signed", False) else builder.icmp_unsigned)(relation, x, y)
    return builder.select(wins, x, y)


def _absolute(builder: ir.IRBuilder, kind: Any, x: ir.Value) -> ir.Value:
    if isinstance(kind, types.Float):
        return _libdevice("fabs", builder, kind, x)
    return _extreme(">", builder, kind, x, builder.neg(x))


def _add(builder: ir.IRBuilder, kind: Any, x: ir.Value, y: ir.Value) -> ir.Value:
    return (builder.fadd if isinstance(kind, types.Float) else builder.or_ if kind == types.boolean else builder.add)(
        x, y
    )


def _wrap(builder: ir.IRBuilder, kind: Any, position: ir.Value, extent: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", position, position.type(0)), builder.add(position, extent), position)


for _name, _symbol in FROM_LIBDEVICE.items():
    _define(_name, partial(_libdevice, _symbol))
for _name in ("max", "maximum", "min", "minimum"):
    _define(_name, partial(_extreme, ">" if _name.startswith("max") else "<"))
_define("absolute", _absolute)
_define("add_unordered", _add)
_define("wrap", _wrap)
_define("select", lambda builder, kind, condition, x, y: builder.select(condition, x, y), conditions=1)
_define("mul0", lambda b, kind, x, y: b.select(b.fcmp_ordered("==", x, x.type(0)), x.type(0), b.fmul(x, y)))
_define("in_range", lambda b, kind, position, extent: b.icmp_unsigned("<", position, extent), result=types.boolean)


def _replace_if_better(relation: str, builder: ir.IRBuilder, kind: Any, address: ir.Value, value: ir.Value) -> None:
    bits = ir.IntType(kind.bitwidth)
    address, before = builder.bitcast(address, bits.as_pointer()), builder.block
    first, attempt, done = builder.load(address), *(builder.append_basic_block(name) for name in ("attempt", "done"))
    builder.branch(attempt)
    builder.position_at_end(attempt)
    old = builder.phi(bits)
    new = builder.bitcast(_extreme(relation, builder, kind, builder.bitcast(old, value.type), value), bits)
    with builder.if_then(builder.icmp_unsigned("!=", new, old)):
        seen = nvvmutils.atomic_cmpxchg(builder, builder.module, kind.bitwidth, address, old, new)
        old.add_incoming(seen, builder.block)
        builder.cbranch(builder.icmp_unsigned("==", seen, old), done, attempt)
    old.add_incoming(first, before)
    builder.branch(done)
    builder.position_at_end(done)


def _atomic(name: str, context: Any, builder: ir.IRBuilder, kinds: Any, buffer: Any, offset: Any, value: Any) -> None:
    address, kind = builder.gep(buffer, [offset]), kinds[-1]
    if kind == types.boolean:  # Threads can only agree on the new value.
        with builder.if_then(builder.not_(value) if name == "minimum" else value):
            builder.store(builder.zext(value, address.type.pointee), address)
    elif name != "add":
        _replace_if_better(">" if name == "maximum" else "<", builder, kind, address, value)
    elif isinstance(kind, types.Float):
        builder.call(getattr(nvvmutils, f"declare_atomic_add_{kind}")(builder.module), (address, value))
    else:
        builder.atomic_rmw("add", address, value, "monotonic")


def _fail(context: Any, builder: ir.IRBuilder, kinds: Any, status: ir.Value, code: ir.Value, values: ir.Value) -> None:
    """Only the first thread to fail makes a report."""
    earlier = nvvmutils.atomic_cmpxchg(builder, builder.module, 64, status, code.type(0), code)
    with builder.if_then(builder.icmp_unsigned("==", earlier, code.type(0))):
        for k, kind in enumerate(kinds[-1]):
            data = context.get_value_as_data(builder, kind, builder.extract_value(values, k))
            builder.store(data, builder.bitcast(builder.gep(status, [code.type(k + 1)]), data.type.as_pointer()))


for _name in ("add", "maximum", "minimum"):
    _declare(
        f"atomic_{_name}", lambda buffer, *_: types.none(buffer, types.int64, buffer.dtype), partial(_atomic, _name)
    )
_declare("fail", lambda status, code, values: types.none(status, types.int64, values), _fail)
_declare("shifted", lambda buffer, _: buffer(buffer, types.int64), lambda c, b, kinds, buffer, k: b.gep(buffer, [k]))
