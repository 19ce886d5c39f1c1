"""A transformed function as Numba sees it in a user's `@njit` code: its type, and the lowering of a call."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, lower_builtin, models, register_model, unbox

from jitgrad.api.function import Function
from jitgrad.api.sites import Kind, Signature, Site, offsets_of, result_kinds
from jitgrad.backends.cpu import layout, parallel_errors  # noqa: F401  Importing it wraps Numba's parallel launches.
from jitgrad.backends.cpu.numba_bridge import WORD, cgutils, method_signature, owning_array, word_function


class FunctionType(types.Callable, types.Opaque):
    """With `keywords`, it is the function in one call."""

    def __init__(self, function: Function, keywords: tuple[str, ...] = ()) -> None:
        self.function, self.keywords = function, keywords
        super().__init__(f"jitgrad function {function.__name__}")

    @property
    def key(self) -> Any:
        return self.function, self.keywords

    def get_call_type(self, context: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        named = dict(keywords)
        given = [types.unliteral(kind) for kind in (*args, *named.values())]
        try:
            result = _numba_type(result_kinds(self.function, Signature(tuple(map(_kinds, given)), tuple(named))))
        except Exception as error:  # Numba tries again with wider types only after an error of its own.
            raise numba.TypingError(f"cannot call {self.function!r} here. {type(error).__name__}: {error}") from error
        names = [*(f"_{k}" for k in range(len(args))), *named]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        return method_signature(result, FunctionType(self.function, tuple(named)), given, inspect.Signature(parameters))

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return FunctionType


register_model(FunctionType)(models.OpaqueModel)
unbox(FunctionType)(lambda kind, value, unboxer: NativeValue(unboxer.context.get_dummy_value()))


def _kinds(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple.__new__(getattr(kind, "instance_class", tuple), map(_kinds, kind))
    if isinstance(kind, types.Number | types.Boolean):
        return Kind(np.dtype(kind.name))
    if isinstance(kind, types.Array) and kind.aligned and isinstance(kind.dtype, types.Number | types.Boolean):
        return Kind(np.dtype(kind.dtype.name), kind.ndim, kind.layout == "C", kind.mutable)
    if kind != types.none:
        raise TypeError(f"an argument is a {kind}; pass arrays, numbers, None, and tuples of them")
    return None


def _numba_type(kinds: Any) -> Any:
    if isinstance(kinds, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, kinds)), type(kinds))
    if kinds is None:
        return types.none
    element = numba.from_dtype(kinds.dtype)
    return element if kinds.rank is None else types.Array(element, kinds.rank, "C")


class _Words:
    """Values on the stack, laid out as a site takes and gives them."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kinds: Any) -> None:
        *starts, end = offsets_of(kinds)
        self.context, self.builder, self.starts = context, builder, iter(starts)
        self.words = cgutils.alloca_once(builder, WORD, size=max(end, 1))
        self.address = builder.ptrtoint(self.words, WORD)

    def pointer(self, word: int, kind: ir.Type = WORD) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(self.words, [WORD(word)]), kind.as_pointer())

    def put(self, kind: Any, value: ir.Value) -> Iterator[tuple[Any, ir.Value]]:
        """Gives the copies that it has had to make."""
        context, builder = self.context, self.builder
        if isinstance(kind, types.BaseTuple):
            for pair in zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True):
                yield from self.put(*pair)
        elif isinstance(kind, types.Array):
            if kind.layout != "C":
                dense = kind.copy(layout="C", readonly=False)
                kind, value = dense, context.compile_internal(builder, _copied, dense(kind), [value])
                yield kind, value
            start, array = next(self.starts), context.make_array(kind)(context, builder, value)
            builder.store(array.data, self.pointer(start, array.data.type))
            builder.store(array.shape, self.pointer(start + layout.VALUE_SHAPE, array.shape.type))
        elif kind != types.none:
            start = next(self.starts)
            for word in range(layout.VALUE_SHAPE):  # A constant is compared by whole words.
                builder.store(WORD(0), self.pointer(start + word))
            context.pack_value(builder, kind, value, self.pointer(start, context.get_data_type(kind)))

    def take(self, kind: Any) -> ir.Value:
        context, builder = self.context, self.builder
        if isinstance(kind, types.BaseTuple):
            return context.make_tuple(builder, kind, list(map(self.take, kind)))
        if kind == types.none:
            return context.get_dummy_value()
        start = next(self.starts)
        if not isinstance(kind, types.Array):
            return context.unpack_value(builder, kind, self.pointer(start, context.get_data_type(kind)))
        shape = [builder.load(self.pointer(start + layout.VALUE_SHAPE + axis)) for axis in range(kind.ndim)]
        return owning_array(context, builder, kind, builder.load(self.pointer(start)), shape)


def _copied(array: np.ndarray) -> np.ndarray:
    return array.copy()


@lower_builtin(FunctionType, FunctionType, types.VarArg(types.Any))
def _lower_call(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    callee, *given = signature.args
    kinds, promised = tuple(map(_kinds, given)), _kinds(signature.return_type)
    site = Site(callee.function, Signature(kinds, callee.keywords), promised)
    arguments, results = _Words(context, builder, kinds), _Words(context, builder, promised)
    copies = [copy for pair in zip(given, values[1:], strict=True) for copy in arguments.put(*pair)]
    # Numba declines to cache code that holds such an address, so a caller on disk cannot be stale.
    address = builder.ptrtoint(context.add_dynamic_addr(builder, site.chain.words.ctypes.data, callee.name), WORD)
    function = word_function(builder.module, "jitgrad_call_site", 4)
    is_checked = builder.ptrtoint(cgutils.alloca_once(builder, WORD), WORD)  # Zeroed on entry to the caller.
    status = builder.call(function, [address, arguments.address, results.address, is_checked])
    for kind, copy in copies:
        context.nrt.decref(builder, kind, copy)
    with builder.if_then(builder.icmp_signed("!=", status, WORD(0)), likely=False):
        context.call_conv.return_exc(builder)
    return results.take(signature.return_type)
