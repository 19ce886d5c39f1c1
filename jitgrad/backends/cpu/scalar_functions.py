"""The scalar functions that generated source calls, as Numba intrinsics."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from jitgrad.backends.cpu import vector_math
from jitgrad.backends.cpu.lanes import converted, element_of, extreme, lane_by_lane, widened
from jitgrad.backends.cpu.numba_bridge import primitive
from jitgrad.backends.cpu.vector_library import call_vector_version, declare_pure, offer_vector_versions
from jitgrad.backends.cpu.vector_math import call_llvm
from jitgrad.ops.special import SPECIAL
from jitgrad.ops.transcendental import IN_LIBM

FUNCTIONS: dict[str, Any] = {}
_FROM_LLVM = "sqrt floor ceil trunc rint copysign"


def _define(name: str, build: Callable[..., ir.Value], untouched: int = 0, result: Any = None) -> None:
    """`build(builder, Numba type, *operands)`. All but the first `untouched` get that type, or are vectors of it."""

    def common(*operands: Any) -> Any:
        return widened(max(map(element_of, operands[untouched:]), key=lambda k: getattr(k, "bitwidth", 0)), operands)

    def generate(call: Any, *operands: ir.Value) -> ir.Value:
        kind = types.unliteral(common(*call.types))
        rest = (converted(call, k, kind) for k in range(untouched, len(operands)))
        return build(call.builder, element_of(kind), *operands[:untouched], *rest)

    FUNCTIONS[name] = primitive(lambda *operands: widened(result, operands) if result else common(*operands), generate)


def _pure_call(builder: ir.IRBuilder, symbol: str, *operands: ir.Value) -> ir.Value:
    signature = ir.FunctionType(operands[0].type, [operand.type for operand in operands])
    if symbol not in builder.module.globals:
        offer_vector_versions(declare_pure(builder.module, signature, symbol))
    return builder.call(builder.module.globals[symbol], operands)


def _from_libm(name: str) -> Callable[..., ir.Value]:
    def build(builder: ir.IRBuilder, kind: Any, *operands: ir.Value) -> ir.Value:
        symbol = name + "f" * (kind.bitwidth == 32)
        return call_vector_version(builder, symbol, operands) or lane_by_lane(
            builder, partial(_pure_call, builder, symbol), *operands
        )

    return build


def _from_scipy(name: str) -> Callable[..., ir.Value]:
    def build(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
        doubles = [builder.fpext(operand, ir.DoubleType()) for operand in operands]
        skip_dispatch = ir.IntType(32)(0)
        value = _pure_call(builder, f"jitgrad_special_{name}", *doubles, skip_dispatch)
        return builder.fptrunc(value, operands[0].type)

    return lambda builder, kind, *operands: lane_by_lane(builder, partial(build, builder), *operands)


def _absolute(builder: ir.IRBuilder, kind: Any, x: ir.Value) -> ir.Value:
    if isinstance(kind, types.Float):
        return call_llvm(builder, "fabs", x)
    return call_llvm(builder, "smax", x, builder.sub(x.type(0), x))


def _mul0(builder: ir.IRBuilder, kind: Any, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("==", x, x.type(0)), x.type(0), builder.fmul(x, y))


def _mul0_by_branch(builder: ir.IRBuilder, kind: Any, x: ir.Value, y: ir.Value) -> ir.Value:
    if isinstance(x.type, ir.VectorType):
        return _mul0(builder, kind, x, y)
    product, before = builder.fmul(x, y), builder.block
    with builder.if_then(builder.fcmp_unordered("uno", product, product), likely=False):
        # An empty instruction that touches no memory of ours, without which LLVM would make this a select.
        barrier = builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        set.add(barrier.attributes, "nounwind memory(inaccessiblemem: readwrite)")
        mended, rare = builder.select(builder.fcmp_ordered("==", x, x.type(0)), x, product), builder.block
    result = builder.phi(x.type)
    result.add_incoming(product, before)
    result.add_incoming(mended, rare)
    return result


def _add_unordered(builder: ir.IRBuilder, kind: Any, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.fadd(x, y, flags=["reassoc"]) if isinstance(kind, types.Float) else builder.add(x, y)


def _wrap(builder: ir.IRBuilder, kind: Any, index: ir.Value, extent: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", index, index.type(0)), builder.add(index, extent), index)


for _name, _symbol in IN_LIBM.items():
    _define(_name, _from_libm(_symbol))
# Some of those are replaced by an instruction, or by a polynomial that is inlined.
for _name in _FROM_LLVM.split():
    _define(_name, lambda builder, kind, *operands, name=_name: call_llvm(builder, name, *operands))
for _name in vector_math.FUNCTIONS:
    _define(_name, lambda builder, kind, *xs, name=_name: vector_math.call(builder, name, *xs))
for _name in ("max", "min", "maximum", "minimum"):
    _define(_name, lambda builder, kind, x, y, side=_name[:3]: call_llvm(builder, extreme(kind, side), x, y))
for _name in (name for name, function in SPECIAL.items() if function.calls_scipy):
    _define(_name, _from_scipy(_name))
_define("digamma", _from_scipy("psi"))
_define("wrap", _wrap)
_define("select", lambda builder, kind, condition, x, y: builder.select(condition, x, y), untouched=1)
_define("mul0", _mul0)
_define("mul0_by_branch", _mul0_by_branch)
_define("absolute", _absolute)
_define("add_unordered", _add_unordered)
_define("in_range", lambda b, kind, position, extent: b.icmp_unsigned("<", position, extent), result=types.boolean)
