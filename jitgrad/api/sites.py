"""Calls from compiled code: each place that makes one has a site, which binds kernels to it as they are needed.

A site runs Python only to trace, to raise an error, and to re-evaluate its guards (see `bindings.py`).
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitgrad.api.bindings import BindingChain, Specialization
from jitgrad.api.compiled import Compiled, Failed
from jitgrad.api.function import Function
from jitgrad.api.gradient import Gradient
from jitgrad.api.products import HessianProduct
from jitgrad.api.staging import History, Staged, Transform
from jitgrad.backends.cpu import layout
from jitgrad.backends.cpu.entries import value_offsets
from jitgrad.errors import TraceError, locate
from jitgrad.fork_safety import block_fork
from jitgrad.ir.interface import Binding, Interface
from jitgrad.ir.poly import INT, ZERO
from jitgrad.ir.values import PYTHON_TYPES, Var, use, variable_of
from jitgrad.ops.indexing import empty
from jitgrad.runtime import kernels
from jitgrad.runtime.dispatch import create_unstable_read_error
from jitgrad.tracing.arrays import Rows, atom_of, dtype_of, extents_of, supported
from jitgrad.tracing.calls import call
from jitgrad.tracing.capture import LONG_LIST, Input
from jitgrad.tracing.results import Results, require_unshared
from jitgrad.tracing.state import current
from jitgrad.tracing.structure import is_numeric
from jitgrad.tracing.trace import Trace, location_of, trace
from jitgrad.tracing.values import Array, Scalar, scalar

_sites: list[Site] = []  # Numba never unloads code, so sites are never freed.
_FROM_PYTHON = "Call it from Python instead."


@dataclass(frozen=True)
class Kind:
    """The type of an array, or of a number if it has no rank. Values have kinds in tuples, as they have items."""

    dtype: np.dtype
    rank: int | None = None
    is_contiguous: bool = True
    is_writeable: bool = True

    @property
    def is_python_number(self) -> bool:
        return self.rank is None and self.dtype == PYTHON_TYPES[self.dtype.kind]


def items_in(tree: Any) -> list[Any]:
    """Of nested tuples, without None."""
    return (
        [item for part in tree for item in items_in(part)] if isinstance(tree, tuple) else [tree] * (tree is not None)
    )


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple.__new__(type(tree), [mapped(change, part) for part in tree])
    return None if tree is None else change(tree)


def offsets_of(kinds: Any) -> list[int]:
    return value_offsets(kind.rank or 0 for kind in items_in(kinds))


class Signature(NamedTuple):
    """The last of the arguments are passed by keyword."""

    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]

    def with_values(self, value_for: Callable[[Kind], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values, count = mapped(value_for, self.arguments), len(self.arguments) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))


def _kind_of_result(value: Any) -> Kind:
    if not is_numeric(value):
        raise TraceError(
            f"compiled code cannot be given a {type(value).__name__}.", "Return arrays, numbers or tuples."
        )
    return Kind(dtype_of(value), len(extents_of(value)) or None)


class _Constant:
    """Stands in for a function that returns a scalar, and has its signature."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> float:
        return 0.0


def result_kinds(function: Function, signature: Signature) -> Any:
    """Numba needs these before there are any values, so they come from a trace in which no length is known."""
    transform = function._jitgrad.transform
    is_constant = isinstance(transform, HessianProduct) or (isinstance(transform, Gradient) and not transform.has_aux)
    if is_constant:
        # These have the types of their arguments, whatever the function.
        transform = transform.around(_Constant(transform.function))
    found = []

    def run(new_length: Callable[[], Var], *_: Any) -> str:
        def unknown(kind: Kind) -> Any:
            if kind.rank is None:
                return scalar(use(Var(supported(kind.dtype))), kind.is_python_number)
            lengths = [new_length() for _ in range(kind.rank)]
            current.extents.ranges.update(dict.fromkeys(lengths, (ZERO, None)))
            return Array.new(empty(tuple(map(use, lengths)), supported(kind.dtype)))

        args, kwargs = signature.with_values(unknown)
        found.append(
            mapped(_kind_of_result, (transform if is_constant else transform.entered()).inline(*args, **kwargs))
        )
        return ""

    try:
        trace(function, partial(run, partial(Var, INT)), (), {}, {}, writes=True)
    except TraceError:  # A loop may need to know that two lengths are equal.
        length = Var(INT)
        trace(function, partial(run, lambda: length), (), {}, {}, writes=True)
    return found[-1]


@dataclass(frozen=True)
class _StagedBinding(Staged):
    binding: Binding

    @property
    def interface(self) -> Interface:
        return replace(self.trace.interface, binding=self.binding)


@dataclass(frozen=True)
class _Bound(Transform):
    """A call with results of the kinds that Numba has been promised."""

    signature: Signature
    promised: Any

    def stage(self, args: tuple[Any, ...], kwargs: dict[str, Any], history: History) -> Staged:
        given: list[Input | None] = []  # For each number or array among the arguments. None if it is a constant.

        def run(args: tuple[Any, ...], kwargs: dict[str, Any], results: Results) -> str:
            leaves = items_in((*args, *kwargs.values()))
            if any(isinstance(leaf, Rows) for leaf in leaves):
                raise TraceError(
                    f"compiled code cannot pass a tuple of more than {LONG_LIST} numbers.", "Pass an array."
                )
            given.extend(map(_input_for, leaves))
            returned = call(self.entered().function, *args, **kwargs)
            if _ranks(mapped(_kind_of_result, returned)) != _ranks(self.promised):
                raise TraceError("the ranks of the results depend on more than the arguments' types.", _FROM_PYTHON)
            arrays = [value for value in items_in(returned) if isinstance(value, Array)]
            arguments = (known.array.cell for known in current.outside.inputs if known.original)
            require_unshared(arrays, arguments, "a function that is called from Numba's compiled code")
            for value, kind in zip(items_in(returned), items_in(self.promised), strict=True):
                if not np.can_cast(dtype_of(value), kind.dtype):
                    raise TraceError(
                        "the dtypes of the results depend on more than the arguments' types.", _FROM_PYTHON
                    )
                results.atoms.append(atom_of(value, kind.dtype))
                results.kinds.append("array")
            return ""

        traced = trace(self.function, run, args, kwargs, history, writes=True)
        self.require_support(traced, given)
        return _StagedBinding(traced, self.binding(traced, given))

    def require_support(self, traced: Trace, given: Sequence[Input | None]) -> None:
        pairs = zip(given, items_in(self.signature.arguments), strict=True)
        copied = {known for known, kind in pairs if not kind.is_contiguous}
        touched = {known for pair in traced.outside.apart for known in pair}
        touched |= {traced.outside.inputs[k - traced.program.extent_count] for k in traced.program.write_backs}
        if traced.device == "cuda":
            cause, remedy = "run on a GPU", _FROM_PYTHON
        elif traced.outside.has_boxes:
            cause, remedy = "make a random generator", "Make it outside, or pass in the draws."
        elif traced.afterwards or copied & touched:
            cause, remedy = "write to an array while one that it uses is not C-contiguous", "Pass copies."
        else:
            return
        error = TraceError(f"a function that is called from Numba's compiled code cannot {cause}.", remedy)
        raise locate(error, location_of(self.function))

    def binding(self, traced: Trace, given: Sequence[Input | None]) -> Binding:
        inputs, starts = traced.outside.inputs, offsets_of(self.signature.arguments)
        places = {known: ("arguments", start) for known, start in zip(given, starts, strict=False)}
        frozen = [known for known in inputs if known not in places]
        *own, end = value_offsets((len(known.var.shape) for known in frozen), layout.BINDING_WORDS)
        places |= {known: ("binding", start) for known, start in zip(frozen, own, strict=True)}
        fixed = (start for known, start in zip(given, starts, strict=False) if not known or known.is_specialised)
        pinned = [word for start in fixed for word in range(start, start + layout.VALUE_SHAPE)]
        return Binding(
            tuple(places[known] for known in inputs),
            tuple((word, end + k) for k, word in enumerate(pinned)),
            tuple((inputs.index(first), inputs.index(second)) for first, second in traced.outside.apart),
        )


def _ranks(kinds: Any) -> Any:
    return mapped(lambda kind: kind.rank or 0, kinds)


def _input_for(value: Any) -> Input | None:
    var = variable_of(value.atom) if isinstance(value, Scalar) else None
    return next((known for known in current.outside.inputs if known.array is value or known.var is var), None)


def _memory_at(address: int, dtype: Any, shape: Sequence[int]) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address) if size else b"")


class Site:
    def __init__(self, function: Function, signature: Signature, promised: Any) -> None:
        self.signature, self.lock = signature, threading.RLock()
        self.compiled = Compiled(_Bound(function, signature, promised))
        self.compiled.events = function._jitgrad.events
        self.chain = BindingChain(self.add_binding)
        _sites.append(self)
        with block_fork():
            kernels.load_support("native")

    def arguments_at(self, address: int) -> tuple[np.ndarray, tuple[Any, ...], dict[str, Any]]:
        """The words, and copies of the values, since a traceback may outlive the caller's memory."""
        *starts, end = offsets_of(self.signature.arguments)
        words, remaining = _memory_at(int(address), np.int64, [end]).copy(), iter(starts)

        def value_for(kind: Kind) -> Any:
            own = words[next(remaining) :]
            if kind.rank is None:
                number = own.view(kind.dtype)[0]
                return number.item() if kind.is_python_number else number
            array = _memory_at(int(own[0]), kind.dtype, own[layout.VALUE_SHAPE :][: kind.rank].tolist())
            # The trace must not rely on a layout that only the caller's copy has.
            array = array.copy() if kind.is_contiguous else np.stack([array, array], -1)[..., 0]
            array.flags.writeable = kind.is_writeable
            return array

        return words, *self.signature.with_values(value_for)

    def add_binding(self, arguments: int, newest: int) -> tuple[()]:
        with block_fork(), self.lock:
            if newest == self.chain.words[layout.NEXT_BINDING]:  # Or else another thread may have made what is needed.
                words, args, kwargs = self.arguments_at(arguments)
                staged, kernel, failed = self.compiled.compile(args, kwargs)
                assert isinstance(staged, _StagedBinding)
                pairs = zip(staged.trace.outside.inputs, staged.binding.places, strict=True)
                captured = [known for known, (table, _) in pairs if table == "binding"]
                pinned = [int(words[word]) for word, _ in staged.binding.pinned]
                handler = partial(self.after_failure, failed)
                specialization = Specialization.create(staged.trace, kernel, handler, captured, pinned)
                if specialization.read_words() is None:
                    raise locate(create_unstable_read_error(), location_of(self.compiled.transform.function))
                self.chain.add(specialization)
        return ()

    def after_failure(self, failed: Failed, arguments: int, work: int) -> tuple[()]:
        if not work:
            raise MemoryError
        report = _memory_at(int(work), np.int64, [layout.HEADER_WORDS]).copy()
        if report[layout.STATUS] == layout.OVERLAP:
            error = TraceError(
                "an array is written to, and shares memory with another.", "Pass a copy for one of them."
            )
            raise locate(error, location_of(self.compiled.transform.function))
        fallback = failed.fallback_after(report.tobytes(), *self.arguments_at(arguments)[1:])
        with block_fork(), self.lock:
            self.compiled = fallback
            self.chain.clear()
        return ()
