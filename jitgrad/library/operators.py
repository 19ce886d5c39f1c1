"""Python's operators, on traced values and on everything else that a traced function may hold."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.ir.poly import INT
from jitgrad.ir.values import BOOL, FLOAT, PYTHON_TYPES, Atom
from jitgrad.library import integers, ufuncs
from jitgrad.ops.arithmetic import cast, invert, less_equal
from jitgrad.ops.reductions import reduce_max
from jitgrad.tracing import flow, sequences
from jitgrad.tracing.arrays import atom_of, dtype_of, has_runs, refuse_array_like
from jitgrad.tracing.integer_bounds import INT64_MAX
from jitgrad.tracing.state import current, require
from jitgrad.tracing.table import FUNCTIONS, implements
from jitgrad.tracing.text import Text, formatted
from jitgrad.tracing.values import NUMBERS, Array, Scalar, Traced, concrete, is_weak, scalar
from jitgrad.tracing.wide_integers import (
    TOO_LARGE_FOR_INT64,
    IntegerOrFloat,
    convert_from_uint64,
    hide_wraparound,
    is_python_integer,
)

BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift, "matmul": np.matmul,
}  # fmt: skip
OTHERS = {
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip


def weakened(value: Any) -> Any:
    """A NumPy scalar as the Python number of its kind."""
    if is_weak(value):
        return value
    if isinstance(value, Traced) and value.dtype == np.uint64:
        return convert_from_uint64(atom_of(value))
    return scalar(convert_to_python_type(value), weak=True)


def convert_to_python_type(value: Any) -> Atom:
    """Return the operand for the NumPy scalar or array `value`, in the dtype of its kind of Python number."""
    atom = atom_of(value)
    if atom.dtype == np.uint64:
        require(less_equal(reduce_max(atom), INT64_MAX), OverflowError, TOO_LARGE_FOR_INT64)
    return hide_wraparound(cast(atom, np.dtype(PYTHON_TYPES[atom.dtype.kind])))


def _on_python_numbers(name: str, ufunc: np.ufunc, operands: list[Any]) -> Any:
    if name in ("lt", "le", "gt", "ge") and any(dtype_of(x).kind == "c" for x in operands):
        raise TypeError("Python's complex numbers have no order")
    if name in ("and", "or", "xor") and all(dtype_of(x) == BOOL for x in operands):
        return weakened(ufuncs.apply(ufunc, operands))
    operands = [scalar(atom_of(x, INT), True) if dtype_of(x) == BOOL else x for x in operands]
    if name in integers.OPERATORS and all(map(is_python_integer, operands)):
        if name != "pow" or integers.is_nonnegative(operands[1]):
            return integers.OPERATORS[name](*operands)
        power = ufuncs.apply(ufunc, [scalar(atom_of(operands[0], FLOAT), True), operands[1]])
        return IntegerOrFloat(power.atom, weak=True) if isinstance(power, Scalar) else weakened(power)
    value = weakened(ufuncs.apply(ufunc, operands))
    inexact = [x for x in operands if isinstance(x, IntegerOrFloat)]
    if not inexact or not all(isinstance(x, IntegerOrFloat) or is_python_integer(x) for x in operands):
        return value
    if name in ("mod", "floordiv"):
        for operand in inexact:
            operand.require_exact()
    return IntegerOrFloat(value.atom, weak=True) if name in integers.OPERATORS and isinstance(value, Scalar) else value


def _operator(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    native = getattr(operator, f"__{name}__")

    def operate(*operands: Any) -> Any:
        if all(isinstance(x, NUMBERS) for x in operands):
            try:
                with np.errstate(all="ignore"):
                    value = native(*operands)
                    if not isinstance(value, complex) or any(map(np.iscomplexobj, operands)):
                        return value
            except ArithmeticError:
                pass  # Float arithmetic gives inf or NaN here. Integer arithmetic raises the error again.
        elif not _is_numeric(name, operands):
            return _on_objects(name, native, operands)
        if all(map(is_weak, operands)):
            return _on_python_numbers(name, ufunc, list(operands))
        return FUNCTIONS[ufunc](*operands)

    return operate


def _is_numeric(name: str, operands: tuple[Any, ...]) -> bool:
    if not all(isinstance(x, (Traced, *NUMBERS, list, tuple, sequences.Range)) for x in operands):
        return False
    if all(isinstance(x, (Traced, *NUMBERS)) for x in operands):
        return True
    repeats = name == "mul" and any(isinstance(x, Scalar | np.integer) and x.dtype.kind in "iu" for x in operands)
    return not repeats and any(isinstance(x, Traced | np.generic) and not is_weak(x) for x in operands)


def _on_objects(name: str, native: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    outside = current.outside
    for owner, others, prefix in ((operands[0], operands[1:], ""), (operands[-1], operands[:-1], "r")):
        if not isinstance(owner, Traced) and (method := outside.special_method(owner, f"__{prefix}{name}__")):
            return method(*others)
    if any(isinstance(x, str | Text) for x in operands) and name in ("add", "mod"):
        return formatted(native, *operands)
    if any(isinstance(x, Traced | np.generic) for x in operands):
        for operand in operands:
            refuse_array_like(operand)
    if name in ("eq", "ne"):
        if all(isinstance(x, list | tuple) for x in operands):
            return _sequences_equal(*operands) if name == "eq" else negate(_sequences_equal(*operands))
        if any(isinstance(x, Traced) for x in operands):
            return name == "ne"
    if name == "mul" and any(isinstance(x, list | tuple) for x in operands):
        items, times = operands if isinstance(operands[0], list | tuple) else operands[::-1]
        return current.journal.adopt(items * operator.index(concrete(times)))
    if any(isinstance(x, Traced) for x in operands):
        kinds = " and ".join(repr("float" if isinstance(x, Scalar) else type(x).__name__) for x in operands)
        raise TypeError(f"unsupported operand types for `{name}`: {kinds}")
    return current.journal.adopt(native(*operands))


def _sequences_equal(a: Any, b: Any) -> Any:
    if isinstance(a, list) != isinstance(b, list):
        return False
    a, b = sequences.items_of(a), sequences.items_of(b)
    same: Any = len(a) == len(b)
    for x, y in zip(a, b, strict=False):
        same = FUNCTIONS[operator.and_](same, flow.truth(FUNCTIONS[operator.eq](x, y)))
    return same


def _in_place(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    def operate(target: Any, value: Any) -> Any:
        if isinstance(target, Array):
            return FUNCTIONS[ufunc](target, value, out=target)
        for cell in target.boxes if isinstance(target, Scalar) else ():
            cell.set("spoiled", True)
        if isinstance(target, list) and name == "add" and not isinstance(value, Array):
            current.outside.call(target.extend, value)
            return target
        if isinstance(target, list | dict) and name in ("mul", "or"):
            current.journal.assign(target, FUNCTIONS[getattr(operator, f"__{name}__")](target, value))
            return target
        if not isinstance(target, Traced) and (method := current.outside.special_method(target, f"__i{name}__")):
            return method(value)
        return FUNCTIONS[getattr(operator, f"__{name}__")](target, value)

    return operate


for _name, _ufunc in (BINARY | OTHERS).items():
    FUNCTIONS[getattr(operator, f"__{_name}__")] = _operator(_name, _ufunc)
for _name, _ufunc in BINARY.items():
    FUNCTIONS[getattr(operator, f"__i{_name}__")] = _in_place(_name, _ufunc)
FUNCTIONS[abs] = FUNCTIONS[operator.abs]
FUNCTIONS[pow] = FUNCTIONS[operator.pow]


@implements(operator.not_)
def negate(value: Any) -> Any:
    value = flow.truth(value)
    return scalar(invert(value.atom), weak=True) if isinstance(value, Scalar) else not value


@implements(operator.contains)
def contains(container: Any, item: Any) -> Any:
    if isinstance(container, Array):
        return weakened((container == item).any())
    if isinstance(container, dict | str | frozenset):
        return concrete(item) in container
    if isinstance(container, sequences.Range):
        return concrete(item) in container.as_range()
    if isinstance(container, list | tuple) and has_runs(container):
        return contains(FUNCTIONS[np.asarray](container), item)
    found: Any = False
    for other in sequences.items_of(container):
        found = FUNCTIONS[operator.or_](found, flow.truth(FUNCTIONS[operator.eq](other, item)))
    return found
