"""Arithmetic, comparison, selection, rounding and conversion."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgrad.ir.builder import emit
from jitgrad.ir.control import decided
from jitgrad.ir.nodes import Node, defined_by
from jitgrad.ir.poly import Poly, larger, smaller
from jitgrad.ir.values import BOOL, FALSE, REGISTRY, TRUE, Atom, constant, is_complex, real_dtype, value_of, variable_of
from jitgrad.ops.elementwise import Elementwise, Rule, as_operands, is_value, uniform_value

PAIR = ((-2, 2), (-2, 2))
NONZERO_PAIR = ((-9, 9), (1, 4))
# Arithmetic on larger polynomials is left to run time: expanding them takes long, and int64 may wrap round.
MAX_TERMS, MAX_COEFFICIENT = 24, 2**31


def _are_modest(polys: Sequence[Poly]) -> bool:
    """A term counts once for each of its factors."""
    terms = [(monomial, c) for p in polys for monomial, c in p.terms.items()]
    size = sum(max(len(monomial), 1) for monomial, _ in terms)
    return size <= MAX_TERMS and all(abs(c) <= MAX_COEFFICIENT for _, c in terms)


def _on_polys(combine: Rule, otherwise: Rule | None = None) -> Rule:
    def simplify(*operands: Atom) -> Atom | None:
        if all(isinstance(x, Poly) for x in operands):
            return combine(*operands) if _are_modest(operands) else None
        return otherwise(*operands) if otherwise else None

    return simplify


def _simplify_add(x: Atom, y: Atom) -> Atom | None:
    for a, b in ((x, y), (y, x)):
        if is_value(b, 0):
            return a
        if negated := defined_by(b, negative):
            return a - negated.inputs[0]
    return None


def _simplify_multiply(x: Atom, y: Atom) -> Atom | None:
    for a, b in ((x, y), (y, x)):
        if is_value(b, 1):
            return a
        if is_value(b, -1) and not is_complex(b):  # That would change the sign of a zero part.
            return -a
    return _square_of_length(x) if x is y else None


def _simplify_mul0(x: Atom, y: Atom) -> Atom | None:
    if is_value(x, 0):
        return x
    change, slope = value_of(x), value_of(y)
    return x * y if change is not None or (slope is not None and np.isfinite(slope)) else None


def _undo(name: str) -> Rule:
    return lambda x: x.node.inputs[0] if getattr(x, "node", None) and x.node.op.name == name else None


def _logical(absorbing: Atom) -> Rule:
    def simplify(x: Atom, y: Atom) -> Atom | None:
        for a, b in ((x, y), (y, x)):
            if b in (TRUE, FALSE):
                return b if b == absorbing else a
        return x if x == y else None

    return simplify


def _constant(number: float) -> Rule:
    return lambda *_: number


def _binary(name: str, code: str | Rule, partials: Sequence[Rule | None] = (), **options: Any) -> Elementwise:
    defaults: dict[str, Any] = {"domain": PAIR, "kinds": "fi"}
    return Elementwise(name, getattr(np, name), code, partials, **(defaults | options))


ONE, MINUS_ONE = _constant(1), _constant(-1)
add = _binary("add", "{0} + {1}", [ONE, ONE], simplify=_on_polys(operator.add, _simplify_add))
subtract = _binary(
    "subtract",
    "{0} - {1}",
    [ONE, MINUS_ONE],
    simplify=_on_polys(operator.sub, lambda x, y: x if uniform_value(y) == constant(0, y.dtype) else None),
)
multiply = _binary(
    "multiply",
    "{0} * {1}",
    [lambda x, y, out: y, lambda x, y, out: x],
    simplify=_on_polys(operator.mul, _simplify_multiply),
)


class _Divide(Elementwise):
    def detect_saturation(self, node: Node, k: int) -> Atom | None:
        return equal(1 / node.inputs[1], 0) if k == 1 else None


divide = _Divide(
    "divide",
    np.divide,
    "{0} / {1}",
    [lambda x, y, out: 1 / y, lambda x, y, out: (-(1 / y), out)],
    domain=NONZERO_PAIR,
    kinds="f",
    cost=4,
    simplify=lambda x, y: x if is_value(y, 1) else None,
)
negative = Elementwise(
    "negative", np.negative, "-{0}", [MINUS_ONE], kinds="fi", simplify=_on_polys(operator.neg, _undo("negative"))
)
floor_divide = _binary(
    "floor_divide", "{0} // {1}", domain=NONZERO_PAIR, cost=8, vectorises=False, simplify=_on_polys(operator.floordiv)
)
remainder = _binary(
    "remainder",
    "{0} % {1}",
    [ONE, lambda x, y, out: -floor_divide(x, y)],
    domain=NONZERO_PAIR,
    cost=8,
    vectorises=False,
    simplify=_on_polys(operator.mod),
)


def exact_add(x: Atom, y: Atom) -> Atom:
    """`add` drops the addition of a zero, which would leave -0.0 as it is."""
    return x - -y if is_value(y, 0) else y - -x if is_value(x, 0) else x + y


class _GuardedProduct(Elementwise):
    """mul0(a, b) is a * b, but zero wherever a is, even if b is not finite."""

    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        return self(change, node.inputs[1]) if k == 0 else self(node.inputs[0], change)

    def discards(self, k: int) -> bool:
        return k == 1


mul0 = _GuardedProduct(
    "mul0",
    lambda a, b: np.where(a == 0, a, a * b),
    "mul0({0}, {1})",
    multiply.partials,
    domain=PAIR,
    simplify=_simplify_mul0,
)
# The same for a recurrence, where the next step should not have to wait for the test.
mul0_by_branch = _GuardedProduct(
    "mul0_by_branch", mul0.reference, "mul0_by_branch({0}, {1})", mul0.partials, domain=PAIR
)


def _comparison(name: str, symbol: str) -> Elementwise:
    def on_polys(x: Poly, y: Poly) -> Atom | None:
        gap = (x - y).constant
        return None if gap is None else constant(getattr(np, name)(gap, 0), BOOL)

    return _binary(name, f"{{0}} {symbol} {{1}}", predicate=True, simplify=_on_polys(on_polys))


less, less_equal = _comparison("less", "<"), _comparison("less_equal", "<=")
equal, not_equal = _comparison("equal", "=="), _comparison("not_equal", "!=")


def is_finite(x: Atom) -> Atom:
    """Return whether each element of the real `x` is neither infinite nor NaN."""
    return less(absolute(x), float("inf"))


def is_nan(x: Atom) -> Atom:
    return not_equal(x, x)


class _InRange(Elementwise):
    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield self, np.array([-1, 0, 2, 3, 0]), np.array([3, 3, 3, 3, 0])


in_range = _InRange(
    "in_range",
    lambda position, extent: (position >= 0) & (position < extent),
    "in_range({0}, {1})",
    predicate=True,
)

_bitwise = partial(_binary, domain=((0, 99), (0, 9)), kinds="ib")
bitwise_and = _bitwise("bitwise_and", "{0} & {1}", simplify=_logical(FALSE))
bitwise_or = _bitwise("bitwise_or", "{0} | {1}", simplify=_logical(TRUE))
bitwise_xor = _bitwise("bitwise_xor", "{0} ^ {1}")
# The library keeps the shift within the width of the type.
left_shift = _bitwise("left_shift", "{0} << {1}", kinds="i")
right_shift = _bitwise("right_shift", "{0} >> {1}", kinds="i")
invert = Elementwise("invert", np.invert, "~{0}", domain=[(0, 9)], kinds="ib", simplify=_undo("invert"))


def _simplify_select(condition: Atom, x: Atom, y: Atom) -> Atom | None:
    condition = decided(condition)
    if condition in (TRUE, FALSE) or x == y:
        return y if condition == FALSE else x
    if x.dtype == BOOL:
        x, y = TRUE if x == condition else x, FALSE if y == condition else y
        return (condition & x) | (~condition & y)
    return None


class _Select(Elementwise):
    def __call__(self, *operands: Any, **attrs: Any) -> Atom:
        return emit(self, operands[0], *as_operands(operands[1:]))

    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        return self(node.inputs[0], *((change, 0) if k == 1 else (0, change)))

    def samples(self) -> Iterable[tuple[Any, ...]]:
        yield self, np.array([True, False, True]), np.array([1.0, 2.0, 3.0]), np.array([4.0, 5.0, 6.0])


select = _Select("select", np.where, "select({0}, {1}, {2})", [None, ONE, ONE], selects=True, simplify=_simplify_select)


class _Convert(Elementwise):
    def scaled(self, node: Node, k: int, change: Atom, guarded: bool) -> Atom:
        source, target = node.inputs[0].dtype, node.outputs[0].dtype
        return cast(change, target if change.dtype == source else source)

    def source(self, node: Node, emitter: Any) -> str:
        dtype, value = node.outputs[0].dtype.name, emitter.expression(node.inputs[0])
        return f"lanes_as({dtype}, {value})" if node.outputs[0].shape else f"{dtype}({value})"

    def samples(self) -> Iterable[tuple[Any, ...]]:
        for source, target in (("f4", "f8"), ("f8", "i4"), ("i8", "f4"), ("?", "f8"), ("f8", "?"), ("i8", "u1")):
            yield partial(cast, dtype=np.dtype(target)), np.array([0, 1.5, -2.25, 300]).astype(source)


def _simplify_convert(x: Atom, dtype: np.dtype) -> Atom | None:
    if x.dtype == dtype or dtype == BOOL:
        return x if x.dtype == dtype else not_equal(x, 0)
    if is_complex(x) == (dtype.kind == "c"):
        return None
    return cast(REGISTRY["real"](x), dtype) if is_complex(x) else REGISTRY["complex"](cast(x, real_dtype(dtype)), 0)


convert = _Convert(
    "convert",
    lambda x, dtype: np.asarray(x if dtype.kind in "cb" else np.real(x)).astype(dtype),
    "",
    [ONE],
    simplify=_simplify_convert,
)


def cast(x: Atom, dtype: np.dtype) -> Atom:
    return convert(x, dtype=dtype)


def indicator(condition: Atom, like: Atom) -> Atom:
    return cast(condition, like.dtype)


def _extreme(name: str, beats: Callable[[Atom, Atom], Atom], on_polys: Rule) -> Elementwise:
    def code(x: Atom, y: Atom) -> Atom:
        return select(beats(x, y) | is_nan(x) if x.dtype.kind == "f" else beats(x, y), x, y)

    def share(x: Atom, y: Atom) -> Atom:
        return select(equal(x, y), 0.5, indicator(~beats(y, x), x))

    partials = [lambda x, y, out: share(x, y), lambda x, y, out: share(y, x)]
    return _binary(name, code, partials, selects=True, simplify=_on_polys(on_polys))


maximum = _extreme("maximum", lambda x, y: less(y, x), larger)
minimum = _extreme("minimum", less, smaller)

# Falling through to x keeps NaN.
sign = Elementwise("sign", np.sign, lambda x: select(less(0, x), 1, select(less(x, 0), -1, x)), kinds="fi")
absolute = Elementwise("absolute", np.absolute, "absolute({0})", [lambda x, out: sign(x)], kinds="fi", selects=True)
copysign: Elementwise = _binary(
    "copysign", "copysign({0}, {1})", [lambda x, y, out: sign(x) * copysign(1, y), None], kinds="f"
)
floor, ceil, trunc, rint = (Elementwise(f, getattr(np, f), f + "({0})") for f in ("floor", "ceil", "trunc", "rint"))
# An integer that is computed once and stays a variable, instead of being spelled out wherever it is used.
named = Elementwise(
    "named", lambda x: x, "{0}", kinds="i", simplify=lambda x: None if x.shape or not variable_of(x) else x
)
# An int64 that the simplifier must not look inside, because its computation may have wrapped.
opaque = Elementwise("opaque", lambda x: x, "{0}", kinds="i", cost=0, simplify=lambda x: _keep_if_opaque(x))


def _keep_if_opaque(x: Atom) -> Atom | None:
    return x if defined_by(variable_of(x), opaque) else None


stop_gradient = Elementwise("stop_gradient", lambda x: x, lambda x: x, domain=[(1, 1)], kinds="i")


def _repeated_squaring(x: Atom, exponent: int) -> Atom:
    if exponent < 0:
        return _repeated_squaring(1 / x, -exponent)
    if exponent < 2:
        return x if exponent else constant(1, x.dtype)
    half = _repeated_squaring(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _square_of_length(x: Atom) -> Atom | None:
    """A length has a kink at zero, but its square is smooth there, and needs no root."""
    if x.dtype.kind != "f" or not getattr(x, "node", None):
        return None
    name, sides = x.node.op.name, x.node.inputs
    if name in ("absolute", "hypot"):
        return sum((side * side for side in sides[1:]), sides[0] * sides[0])
    if name in ("multiply", "divide"):
        scale = multiply if name == "multiply" else divide
        for length, factor in (sides, sides[::-1]) if scale is multiply else (sides,):
            if inner := defined_by(length, absolute):
                return (side := scale(inner.inputs[0], factor)) * side
            if inner := defined_by(length, REGISTRY["norm_root"]):
                # The factor's own square could overflow.
                return scale(scale(inner.inputs[0], factor), factor)
    return sides[0] if name == "norm_root" else None


def _simplify_integer_power(x: Atom, exponent: int) -> Atom | None:
    if exponent > 0 and exponent % 2 == 0 and (square := _square_of_length(x)) is not None:
        return integer_power(square, exponent=exponent // 2)
    return _repeated_squaring(x, exponent) if exponent in (0, 1) else None


def _differentiate_integer_power(x: Atom, out: Atom, exponent: int) -> Any:
    return (exponent * (1 / x), out) if exponent < 0 else exponent * integer_power(x, exponent=exponent - 1)


class _IntegerPower(Elementwise):
    def detect_saturation(self, node: Node, k: int) -> Atom | None:
        return equal(node.result, 0) if node.attrs["exponent"] < 0 else None

    def samples(self) -> Iterable[tuple[Any, ...]]:
        return [(partial(self, exponent=exponent), np.array([-1.5, 0.7, 2.0])) for exponent in (-3, 2, 5)]


integer_power: Elementwise = _IntegerPower(
    "integer_power",
    lambda x, exponent: np.power(x, exponent),
    _repeated_squaring,
    [_differentiate_integer_power],
    cost=2,
    simplify=_simplify_integer_power,
)
