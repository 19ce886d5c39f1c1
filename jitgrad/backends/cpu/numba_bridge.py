"""Everything that depends on Numba's internals: a pointer type, a short pipeline to LLVM IR, and its arrays."""

import copy
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import bytecode, cgutils, compiler, cpu, funcdesc, lowering, typed_passes, typing, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.datamodel import models, register_default
from numba.core.targetconfig import ConfigStack
from numba.core.typing.builtins import NumberClassAttribute
from numba.core.typing.templates import AbstractTemplate, builtin_registry, infer_global
from numba.extending import lower_builtin

WORD = ir.IntType(64)


class Buffer(types.CPointer):
    """A bare pointer. LLVM is told that pointers of different alias classes never overlap."""

    def __init__(self, dtype: Any, alias_class: int) -> None:
        super().__init__(dtype)
        self.alias_class, self.name = alias_class, f"{dtype}*{alias_class}"

    @property
    def key(self) -> Any:
        return self.dtype, self.alias_class


register_default(Buffer)(models.PointerModel)


class Lanes(types.Type):
    """An LLVM vector."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"{dtype}x{width}")

    @property
    def key(self) -> Any:
        return self.dtype, self.width


@register_default(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), kind.width))


def tag(access: ir.Instruction, module: ir.Module, buffer: Buffer) -> None:
    kind = module.add_metadata([f"buffer {buffer.alias_class}", module.add_metadata(["jitgrad"]), WORD(0)])
    access.set_metadata("tbaa", module.add_metadata([kind, kind, WORD(0)]))
    if buffer.alias_class % 2 == 0:  # A loop's hint says nothing about small local arrays.
        access.set_metadata("llvm.access.group", module.add_metadata(["jitgrad.group"]))


def hint_loop(builder: ir.IRBuilder, *hints: Sequence[Any]) -> None:
    """Attach LLVM loop metadata to the branch that will end the current block."""
    vars(builder.block).setdefault("loop_hints", []).extend(builder.module.add_metadata(list(hint)) for hint in hints)


def _as_text(module: ir.Module) -> str:
    for block in (block for function in module.functions for block in function.blocks):
        if hasattr(block, "loop_hints"):
            label = f"jitgrad.loop {len(module.metadata)}"
            block.terminator.set_metadata("llvm.loop", module.add_metadata([label, *block.loop_hints]))
    # llvmlite cannot make the distinct and self-referring nodes that these have to be.
    text = str(module).replace('!{ !"jitgrad.group" }', "distinct !{}")
    return re.sub(r'(!\d+) = !{ !"jitgrad.loop \d+"', r"\1 = distinct !{ \1", text)


@lower_builtin(operator.getitem, Buffer, types.Integer)
def _load(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
    data = builder.load(builder.gep(args[0], [args[1]], inbounds=True))
    tag(data, builder.module, signature.args[0])
    return context.data_model_manager[signature.return_type].from_data(builder, data)


@lower_builtin(operator.setitem, Buffer, types.Integer, types.Any)
def _store(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> None:
    buffer = signature.args[0]
    value = context.cast(builder, args[2], signature.args[2], buffer.dtype)
    data = context.data_model_manager[buffer.dtype].as_data(builder, value)
    tag(builder.store(data, builder.gep(args[0], [args[1]], inbounds=True)), builder.module, buffer)


@dataclass(frozen=True)
class Call:
    """A call of an intrinsic, as it is being lowered."""

    context: Any
    builder: ir.IRBuilder
    types: Sequence[Any]
    result: Any
    values: Sequence[ir.Value]

    def cast(self, k: int, target: Any) -> ir.Value:
        return self.context.cast(self.builder, self.values[k], self.types[k], target)

    def leave(self, status: int) -> None:
        """Return from the function that makes the call."""
        self.context.call_conv.return_value(self.builder, WORD(status))

    def on_scalars(self, function: Any, element: Any, operands: Sequence[ir.Value]) -> ir.Value:
        """Numba's own version of an operator, on operands of one type."""
        return _operate(self.context, self.builder, function, [(value, element) for value in operands], element)


def _declare(function: Any, result_type: Callable[..., Any], generate: Callable[..., Any], *patterns: Any) -> None:
    """`result_type` gives None for arguments that are not its business."""

    class Template(AbstractTemplate):
        key, prefer_literal = staticmethod(function), True

        def generic(self, args: Sequence[Any], keywords: Any) -> Any:
            return (result := result_type(*args)) and typing.signature(types.unliteral(result), *args)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> Any:
        value = generate(Call(context, builder, signature.args, signature.return_type, args), *args)
        return context.get_dummy_value() if value is None else value

    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)
    infer_global(function, types.Function(Template))


def primitive(result_type: Callable[..., Any], generate: Callable[..., Any]) -> Any:
    """A function for Numba source that becomes `generate(call, *values)` in place, with any number of arguments."""

    def token() -> None:
        raise NotImplementedError("this runs only in compiled code")

    _declare(token, result_type, generate, [types.VarArg(types.Any)])
    return token


def overload_for_lanes(function: Any, result_type: Callable[..., Any], generate: Callable[..., Any]) -> None:
    """The same for an operator, where an operand is a vector."""

    def if_lanes(*operands: Any) -> Any:
        return result_type(*operands) if any(isinstance(kind, Lanes) for kind in operands) else None

    scalars = (types.Number, types.Boolean, types.BooleanLiteral)
    pairs = [*((Lanes, kind) for kind in (Lanes, *scalars)), *((kind, Lanes) for kind in scalars)]
    _declare(function, if_lanes, generate, [Lanes], *pairs)


def word_function(module: ir.Module, name: str, arity: int) -> ir.Function:
    return cgutils.get_or_insert_function(module, ir.FunctionType(WORD, [WORD] * arity), name)


def call_symbol(builder: ir.IRBuilder, name: str, *words: ir.Value) -> ir.Value:
    """Call a function of the support library, or one that the loader finds under this name."""
    return builder.call(word_function(builder.module, f"jitgrad_{name}", len(words)), words)


_external_params: dict[str, list[Any]] = {}


def external(symbol: str, params: Sequence[Any]) -> Any:
    """A C function that returns a word. Buffers are passed as addresses.

    Numba never forgets a function, so each `symbol` is registered once, and takes its most recent `params`.
    """
    _external_params[symbol] = [types.int64 if isinstance(param, Buffer) else param for param in params]
    return _register_external(symbol)


@functools.cache
def _register_external(symbol: str) -> Any:
    def generate(call: Call, *values: ir.Value) -> ir.Value:
        operands = [
            call.builder.ptrtoint(values[k], WORD) if isinstance(call.types[k], Buffer) else call.cast(k, kind)
            for k, kind in enumerate(_external_params[symbol])
        ]
        signature = ir.FunctionType(WORD, [operand.type for operand in operands])
        return call.builder.call(cgutils.get_or_insert_function(call.builder.module, signature, symbol), operands)

    return primitive(lambda *_: types.int64, generate)


class _Typing(typing.BaseContext):
    """Knows only Python's built-ins, and resolves each kind of call once."""

    def __init__(self) -> None:
        self.resolved: dict[Any, Any] = {}
        # Any other attribute would load all the rest of Numba.
        self.builtins = copy.copy(builtin_registry)
        self.builtins.attributes = [NumberClassAttribute]
        super().__init__()

    def _load_builtins(self) -> None:
        self.install_registry(self.builtins)

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if (key := (function, *args)) not in self.resolved:
            self.resolved[key] = super().resolve_function_type(function, args, keywords)
        return self.resolved[key]


class _Target(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        """Generated source needs little of Numba, and importing the rest takes long."""
        from numba.cpython import builtins, iterators, mathimpl, numbers, rangeobj, tupleobj  # noqa: F401

        self.install_registry(mathimpl.registry)  # For the floor division of floats.

    def post_lowering(self, module: ir.Module, library: Any) -> None:
        """Numba's run-time library is not linked in."""


class _Lower(lowering.Lower):
    def lower_binop(self, result: Any, expression: Any, function: Any) -> ir.Value:
        """Without the search for versions that take a constant."""
        operands = [(self.loadvar(var.name), self.typeof(var.name)) for var in (expression.lhs, expression.rhs)]
        return _operate(self.context, self.builder, function, operands, result)


def _operate(context: Any, builder: ir.IRBuilder, function: Any, operands: Sequence[Any], result: Any) -> ir.Value:
    kind = context.typing_context.resolve_value_type(function)
    signature = context.typing_context.resolve_function_type(kind, [types.unliteral(t) for _, t in operands], {})
    pairs = zip(operands, signature.args, strict=True)
    arguments = [context.cast(builder, value, given, wanted) for (value, given), wanted in pairs]
    value = context.get_function(kind, signature)(builder, arguments)
    if "nsw" in getattr(value, "flags", ()):  # Numba lets LLVM assume that signed integers do not wrap.
        value.flags.remove("nsw")
    return context.cast(builder, value, signature.return_type, result)


@functools.cache
def _target() -> _Target:
    return _Target(_Typing())


class _Frontend(compiler.CompilerBase):
    """Generated source needs none of Numba's rewrites, so it goes straight to type inference."""

    def typed_state(self, function: Any) -> Any:
        self.state.func_id = bytecode.FunctionIdentity.from_function(function)
        self.state.bc = bytecode.ByteCode(self.state.func_id)
        passes = PassManager("jitgrad")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            typed_passes.NopythonTypeInference,
        ):
            passes.add_pass(step)
        passes.finalize()
        passes.run(self.state)
        return self.state


def lower_function(
    function: Any, params: Sequence[Any], symbol: str, packed: bool, llvm_context: llvm.ContextRef
) -> Iterator[llvm.ModuleRef]:
    """Unoptimised modules that define `symbol` as a C function which returns a word."""
    flags = compiler.Flags()
    flags.error_model, flags.nrt = "numpy", False
    with global_compiler_lock, ConfigStack().enter(flags):
        target = _target()
        library = target.codegen().create_library(symbol)
        library.add_ir_module = lambda module: None  # We optimise the whole kernel at once instead.
        state = _Frontend(target.typing_context, target, library, tuple(params), types.int64, flags, {}).typed_state(
            function
        )
        context = state.targetctx
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            state.func_ir, state.typemap, state.return_type, state.calltypes, context.mangler, False, False, ()
        )
        with context.push_code_library(library):
            lower = _Lower(context, library, description, state.func_ir, state.metadata)
            lower.lower()
        lower.function.linkage = "internal"
        lower.function.attributes.add("alwaysinline")
        _export(context, lower.function, params, symbol, packed)
        linked = [str(other._get_module_for_linking()) for other in dict.fromkeys(library._linking_libraries)]
        return iter([llvm.parse_assembly(text, llvm_context) for text in (_as_text(lower.module), *linked)])


def run_default_passes(module: llvm.ModuleRef, passes: llvm.PassBuilder) -> None:
    """Optimize `module` in place, and free the pass manager, which llvmlite's own finalizer leaks."""
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    llvm.newpassmanagers.NewPassManager._dispose(manager)
    manager.detach()


def _export(context: Any, function: ir.Function, params: Sequence[Any], symbol: str, packed: bool) -> None:
    kinds = [WORD if isinstance(param, Buffer) else context.get_value_type(param) for param in params]
    exported = cgutils.get_or_insert_function(
        function.module, ir.FunctionType(WORD, [WORD] * 3 if packed else kinds), symbol
    )
    builder, values = ir.IRBuilder(exported.append_basic_block()), list(exported.args)
    if packed:
        frame = values.pop(0)
        for k, param in enumerate(params[2:]):
            pointer = builder.inttoptr(builder.add(frame, WORD(8 * k)), context.get_data_type(param).as_pointer())
            values.append(context.unpack_value(builder, param, pointer))
    else:
        values = [
            builder.inttoptr(v, context.get_value_type(p)) if isinstance(p, Buffer) else v
            for v, p in zip(values, params, strict=True)
        ]
    # Generated code reports failure by its result, and never raises.
    _, result = context.call_conv.call_function(builder, function, types.int64, params, values)
    builder.ret(result)


def method_signature(result: Any, receiver: Any, params: Sequence[Any], named: inspect.Signature) -> Any:
    """The lowering gets the receiver first, and then the arguments in the order of `named`."""
    return typing.signature(result, *params, recvr=receiver).replace(pysig=named)


def owning_array(context: Any, builder: ir.IRBuilder, kind: Any, block: ir.Value, shape: Sequence[ir.Value]) -> Any:
    """A C-contiguous array of Numba's that takes over a block from `malloc`."""
    pointer = cgutils.voidptr_t
    table = builder.bitcast(context.nrt.get_nrt_api(builder), pointer.as_pointer())
    manage_memory = builder.load(builder.gep(table, [WORD(2)]))  # See nrt_external.h.
    free = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), [pointer]), "free")
    manage_memory = builder.bitcast(manage_memory, ir.FunctionType(pointer, [WORD, free.type]).as_pointer())
    array = context.make_array(kind)(context, builder)
    size = WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [*itertools.accumulate(shape[:0:-1], builder.mul, initial=size)][::-1]
    data = builder.inttoptr(block, array.data.type)
    context.populate_array(
        array,
        data=data,
        shape=shape,
        strides=strides,
        itemsize=size,
        meminfo=builder.call(manage_memory, [block, free]),
    )
    return array._getvalue()
