"""The values that a gradient tape hands out. They act as NumPy arrays and numbers do, and record what is done."""

from __future__ import annotations

import dis
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from jitgrad.api.containers import leaves, map_leaves
from jitgrad.tracing.calls import call
from jitgrad.tracing.recorded import Recorded
from jitgrad.tracing.table import ATTRIBUTES, FUNCTIONS, implementation_of
from jitgrad.tracing.values import Array, Scalar

if TYPE_CHECKING:
    from jitgrad.api.recording import Recording


def _instruction(frame: FrameType) -> bytes:
    return frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]


def _instructions_for(*statements: str) -> set[bytes]:
    steps = (step for text in statements for step in dis.Bytecode(text) if step.opname == "BINARY_OP")
    return {bytes([step.opcode, step.arg or 0]) for step in steps}


_FORMATTING = _instructions_for("a % b", "a %= b")
_AUGMENTING = _instructions_for(*(f"a {sign}= b" for sign in "+ - * / ** // % @".split()))


class _ReferenceCounter:
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> int:
        return sys.getrefcount(inputs[0])


def _references_to_unshared_array() -> Any:
    """How many `__array_ufunc__` sees during `array += value`, if the array has just the one name."""
    held: list[Any] = [np.zeros(1)]
    held[0] += _ReferenceCounter()
    return held[0]


_UNSHARED = _references_to_unshared_array()


@functools.lru_cache(maxsize=256)
def _may_borrow_target(code: CodeType, offset: int) -> bool:
    """For the `+=` at this offset. Python often loads a local variable without counting the reference."""
    steps = list(dis.get_instructions(code))
    k = next(k for k, step in enumerate(steps) if step.offset == offset)
    following = next(step for step in steps[k + 1 :] if step.opname != "EXTENDED_ARG")
    starts = [step.positions and (step.positions.lineno, step.positions.col_offset) for step in steps]
    loads = [step.opname for step, start in zip(steps[:k], starts, strict=False) if start == starts[k]]
    return following.opname.startswith("STORE_FAST") and (not loads or any("BORROW" in name for name in loads))


class Watched(Recorded):
    """`_born` is the step of the recording that made it."""

    __slots__ = ("_recording", "_traced", "_born")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, recording: Recording, traced: Array | Scalar) -> None:
        self._recording, self._traced, self._born = recording, traced, recording.clock

    def _record(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._recording.record(function, args, kwargs)

    def _value(self) -> Any:
        return self._recording.value_of(self._traced)

    def _escaped(self, way: str) -> Any:
        self._recording.note_escape(self._traced, way)
        return self._value()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it would without a tape."""
        return FUNCTIONS[type](self._traced)

    @property
    def dtype(self) -> np.dtype:
        return self._traced.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._recording.machine.shape(self._traced.extents)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._record(operator.getitem, self, _without_masks(key, self.shape))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._record(operator.setitem, self, _without_masks(key, self.shape), value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a watched value has no attribute {name!r}")
        if name in ATTRIBUTES and name != "flat":
            if callable(getattr(np.ndarray, name, None)):
                return functools.partial(self._record, _call_method, self, name)
            return self._record(getattr, self, name)
        if callable(getattr(self._value(), name)):
            return functools.partial(_off_the_tape, f"`.{name}()`", _call_plain_method, self, name)
        return getattr(self._value() if name in ("flags", "strides", "device") else self._escaped(f"`.{name}`"), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        references, frame = sys.getrefcount(inputs[0]), sys._getframe(1)
        is_augmenting = _instruction(frame) in _AUGMENTING and _is_own_output(inputs[0], kwargs)
        if is_augmenting and references + _may_borrow_target(frame.f_code, frame.f_lasti) <= _UNSHARED:
            # Nothing else can see the array in `total += watched`, so its name may as well move onto the tape.
            inputs = (self._record(np.copy, inputs[0]), *inputs[1:])
            kwargs = {"out": inputs[:1]}
        return self.__array_function__(ufunc if method == "__call__" else getattr(ufunc, method), (), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if implementation_of(function):
            return self._record(function, *args, **kwargs)
        return _off_the_tape(f"`{function.__name__}`, which jitgrad does not support", function, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a watched value cannot become a plain array without a copy")
        array = np.array(self._escaped("a conversion to a plain array"), dtype)
        array.flags.writeable = bool(copy)  # Or else a write meant for this value would be lost.
        return array

    def __float__(self) -> float:
        is_formatting = _instruction(sys._getframe(1)) in _FORMATTING  # As in "%g" % loss.
        return float(self._value() if is_formatting else self._escaped("a conversion to a Python float"))

    def __complex__(self) -> complex:
        return complex(self._escaped("a conversion to a Python complex"))

    def __reduce__(self) -> Any:
        return operator.getitem, ([self._escaped("pickling")], 0)

    def __copy__(self) -> Any:
        return self._record(np.copy, self) if isinstance(self._traced, Array) else self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._value()) if digits is None else self._record(round, self, digits)

    def __divmod__(self, other: Any) -> Any:
        return self._record(divmod, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return self._record(divmod, other, self)

    def __repr__(self) -> str:
        return f"watched({self._value()!r})"


def _recording(function: Any, reflected: bool = False) -> Callable[..., Any]:
    def operate(self: Watched, *others: Any) -> Any:
        if not all(other is None or isinstance(other, _OPERANDS) for other in others):
            return NotImplemented
        return self._record(function, *((*others, self) if reflected else (self, *others)))

    return operate


def _reading(function: Any) -> Callable[..., Any]:
    return lambda *operands: function(*map_leaves(plain, operands))


_OPERANDS = (Watched, np.ndarray, np.generic, int, float, complex, list, tuple, range)
for _name in "add sub mul truediv floordiv mod pow matmul".split():
    setattr(Watched, f"__{_name}__", _recording(getattr(operator, _name)))
    setattr(Watched, f"__r{_name}__", _recording(getattr(operator, _name), reflected=True))
    setattr(Watched, f"__i{_name}__", _recording(getattr(operator, f"i{_name}")))
for _name in ("neg", "pos", "abs"):
    setattr(Watched, f"__{_name}__", _recording(getattr(operator, _name)))
# What these give is text, or is constant between jumps, so no derivative is lost.
for _name in "lt le gt ge eq ne contains".split():
    setattr(Watched, f"__{_name}__", _reading(getattr(operator, _name)))
for _function in (bool, int, str, format, math.floor, math.ceil, math.trunc):
    setattr(Watched, f"__{_function.__name__}__", _reading(_function))


def plain(value: Any) -> Any:
    """The contents of a watched value, with no note that they have escaped."""
    return value._value() if isinstance(value, Watched) else value


def _call_method(traced: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return call(getattr(traced, name), *args, **kwargs)


def _call_plain_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _is_own_output(array: Any, options: dict[str, Any]) -> bool:
    is_whole = type(array) is np.ndarray and array.flags.owndata and array.flags.writeable
    return is_whole and array.dtype.kind in "fc" and options.keys() == {"out"} and options["out"][0] is array


def _off_the_tape(way: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run it in plain NumPy. Its arguments escape, unless it gives only text, truth values or integers."""
    given, named = map_leaves(plain, (args, kwargs))
    returned = function(*given, **named)
    if not all(
        isinstance(x, str | int) or getattr(x, "dtype", np.dtype(float)).kind in "biu" for x in leaves(returned)
    ):
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, Watched):
                leaf._escaped(way)
    return returned


def _without_masks(key: Any, shape: tuple[int, ...]) -> Any:
    """The key with index arrays for its masks, which NumPy finds much faster than the interpreter can."""
    parts = key if isinstance(key, tuple) else (key,)
    is_mask = [isinstance(part, np.ndarray) and part.dtype == bool and part.ndim > 0 for part in parts]
    if not any(is_mask):
        return key
    np.broadcast_to(False, shape)[key]  # For NumPy's error if a mask does not fit.
    return tuple(p for part, mask in zip(parts, is_mask, strict=True) for p in (part.nonzero() if mask else [part]))
