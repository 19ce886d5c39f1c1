"""exp, log and their relatives as branch-free LLVM IR, so that loops which call them vectorise."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from llvmlite import ir

_LN2 = Decimal(2).ln()


def suffix(kind: ir.Type) -> str:
    """How the names of LLVM's intrinsics spell a type."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def call_llvm(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
    kind = operands[0].type
    signature = ir.FunctionType(kind, [operand.type for operand in operands])
    return builder.call(builder.module.declare_intrinsic(f"llvm.{name}.{suffix(kind)}", (), signature), operands)


class Real:
    """An LLVM float or double, or a vector of them, with operators."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_double = isinstance(getattr(value.type, "element", value.type), ir.DoubleType)
        self.integer = ir.IntType(64 if self.is_double else 32)
        if isinstance(value.type, ir.VectorType):
            self.integer = ir.VectorType(self.integer, value.type.count)
        self.fraction_bits, self.bias = (52, 1023) if self.is_double else (23, 127)
        # For tests of finiteness. LLVM turns a comparison with infinity into slow integer arithmetic.
        self.largest = math.ldexp(2 - 2.0**-self.fraction_bits, self.bias)

    def like(self, other: Any) -> Real:
        if isinstance(other, Real):
            return other
        return Real(self.builder, other if isinstance(other, ir.Value) else self.value.type(other))

    def apply(self, name: str, *others: Any) -> Real:
        return self.like(call_llvm(self.builder, name, self.value, *(self.like(other).value for other in others)))

    def times_plus(self, factor: Any, term: Any) -> Real:
        return self.apply("fmuladd", factor, term)

    def test(self, relation: str, other: Any) -> ir.Value:
        return self.builder.fcmp_ordered(relation, self.value, self.like(other).value)

    def unless(self, condition: ir.Value, other: Any) -> Real:
        return self.like(self.builder.select(condition, self.like(other).value, self.value))

    def clamp(self, low: float, high: float) -> Real:
        """NaN stays NaN."""
        raised = self.unless(self.test("<", low), low)
        return raised.unless(raised.test(">", high), high)

    def bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, self.integer)

    def from_bits(self, bits: ir.Value) -> Real:
        return self.like(self.builder.bitcast(bits, self.value.type))

    def two_to_the(self, exponent: ir.Value) -> Real:
        biased = self.builder.add(exponent, self.integer(self.bias))
        return self.from_bits(self.builder.shl(biased, self.integer(self.fraction_bits)))

    def polynomial(self, coefficients: Sequence[float]) -> Real:
        """Estrin's scheme, which keeps the chain of dependent operations short."""
        terms, power = [self.like(c) for c in coefficients], self
        while len(terms) > 1:
            pairs = [high.times_plus(power, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
            terms, power = pairs + terms[len(pairs) * 2 :], power * power
        return terms[0]

    def in_parts(self, number: Decimal) -> tuple[float, float]:
        """The first is so short that its product with any exponent is exact."""
        scale = 2 ** (self.fraction_bits - 12)
        high = math.floor(number * scale) / scale
        return high, float(number - Decimal(high))

    def __add__(self, other: Any) -> Real:
        return self.like(self.builder.fadd(self.value, self.like(other).value))

    def __sub__(self, other: Any) -> Real:
        return self.like(self.builder.fsub(self.value, self.like(other).value))

    def __mul__(self, other: Any) -> Real:
        return self.like(self.builder.fmul(self.value, self.like(other).value))

    def __truediv__(self, other: Any) -> Real:
        return self.like(self.builder.fdiv(self.value, self.like(other).value))


def _rounded(x: Real, factor: float) -> tuple[ir.Value, Real]:
    """The integer nearest to the product, as an integer and as a float."""
    # Adding this constant rounds to an integer, which then sits in the low bits.
    shifter = x.like(1.5 * 2.0**x.fraction_bits)
    shifted = x.times_plus(factor, shifter)
    return x.builder.sub(shifted.bits(), shifter.bits()), shifted - shifter


def _curvature(r: Real) -> Real:
    """(exp(r) - 1 - r) / r**2, for small r."""
    return r.polynomial([1 / math.factorial(k) for k in range(2, 14 if r.is_double else 8)])


def _small_expm1(r: Real) -> Real:
    return _curvature(r).times_plus(r * r, r)


def _reduce(x: Real) -> tuple[ir.Value, Real, Real]:
    """n, an exact remainder and a small correction, such that x = n * log(2) + remainder + correction."""
    (integer, n), (high, low) = _rounded(x, 1 / math.log(2)), x.in_parts(_LN2)
    return integer, n.times_plus(-high, x), n * -low


def _scaled_expm1(x: Real, halvings: int) -> Real:
    """(exp(x) - 1) / 2**halvings. The exact part is scaled and lessened first, so that only small terms are rounded."""
    n, remainder, correction = _reduce(x)
    r, scale = remainder + correction, x.two_to_the(x.builder.sub(n, x.integer(halvings)))
    rest = _curvature(r).times_plus(r * r, correction)
    return rest.times_plus(scale, remainder.times_plus(scale, scale - 0.5**halvings))


def _rebuilt(n: ir.Value, e: Real) -> Real:
    # Scaling in two steps reaches subnormal results and infinity.
    half = e.builder.lshr(n, e.integer(1))  # AVX2 has no signed shift of 64 bits, and the sign is shifted out again.
    return (e + 1) * e.two_to_the(half) * e.two_to_the(e.builder.sub(n, half))


def exp(x: Real) -> Real:
    n, remainder, correction = _reduce(x.clamp(-746, 710) if x.is_double else x.clamp(-104, 89))
    return _rebuilt(n, _small_expm1(remainder + correction))


def exp2(x: Real) -> Real:
    x = x.clamp(-x.bias - x.fraction_bits - 2, x.bias + 2)
    integer, n = _rounded(x, 1)
    return _rebuilt(integer, _small_expm1((x - n) * math.log(2)))


def expm1(x: Real) -> Real:
    # Halving keeps the scale finite, but would round a subnormal.
    value = _scaled_expm1(x.clamp(-40, 710 if x.is_double else 89), 1) * 2
    return value.unless(x.apply("fabs").test("<", 2.0**-60), x)


def encode_tanh(x: Real) -> Real:
    """copysign(expm1(2 * abs(x)) / 2, x). It is clamped to a finite value whose double overflows."""
    doubled, limit = x.apply("fabs") * 2, 710 if x.is_double else 89
    return _scaled_expm1(doubled.unless(doubled.test(">", limit), limit), 1).apply("copysign", x)


def decode_tanh(encoded: Real) -> Real:
    """tanh(x), given encode_tanh(x)."""
    rise = encoded.apply("fabs")
    t = rise / (rise + 1)
    # A Newton step undoes the rounding of the sum and the quotient. It takes 1 - t for 1 / (rise + 1),
    # which is too rough near 1.
    excess = t.times_plus(rise, t - rise)
    return t.unless(rise.test("<", 8), excess.times_plus(t - 1, t)).apply("copysign", encoded)


def _logarithm(x: Real, combine: Callable[[Real, Real], Real]) -> Real:
    """`combine` takes k and the natural logarithm of x / 2**k."""
    b, places = x.builder, x.integer(x.fraction_bits)
    is_subnormal = x.test("<", 2.0 ** (1 - x.bias))
    bits = x.unless(is_subnormal, x * 2.0**x.fraction_bits).bits()
    # x = 2**k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    one, whole = x.like(1).bits(), x.like(2.0**x.fraction_bits)
    biased = b.lshr(b.add(bits, b.sub(one, x.like(math.sqrt(0.5)).bits())), places)
    f = x.from_bits(b.sub(b.add(bits, one), b.shl(biased, places))) - 1
    # In the low bits of `whole` it is converted for free, which AVX2 cannot otherwise do for 64 bits.
    offset = (whole + x.bias).unless(is_subnormal, whole + x.bias + x.fraction_bits)
    k = x.from_bits(b.or_(biased, whole.bits())) - offset
    # log(1 + f) = 2 atanh(s), rearranged so that the leading term f is exact.
    s, half_square = f / (f + 2), f * f * 0.5
    series = (s * s).polynomial([2 / (2 * j + 3) for j in range(10 if x.is_double else 4)])
    value = combine(k, f - (half_square - s * series.times_plus(s * s, half_square)))
    special = x.unless(x.test("<", 0), math.nan).unless(x.test("==", 0), -math.inf)
    return special.unless(b.and_(x.test(">", 0), x.test("<=", x.largest)), value)


def log(x: Real) -> Real:
    high, low = x.in_parts(_LN2)
    return _logarithm(x, lambda k, rest: k.times_plus(high, k.times_plus(low, rest)))


def log2(x: Real) -> Real:
    return _logarithm(x, lambda k, rest: rest.times_plus(1 / math.log(2), k))


def log10(x: Real) -> Real:
    high, low = x.in_parts(Decimal(2).log10())
    return _logarithm(x, lambda k, rest: k.times_plus(high, rest.times_plus(math.log10(math.e), k * low)))


def log1p(x: Real) -> Real:
    rounded = x + 1
    value = log(rounded)
    # Put back what rounding 1 + x has lost.
    corrected = value + (x - (rounded - 1)) / rounded
    return value.unless(value.apply("fabs").test("<=", x.largest), corrected).unless(rounded.test("==", 1), x)


def hypot(x: Real, y: Real) -> Real:
    x, y = x.apply("fabs"), y.apply("fabs")
    larger, limit, step = x.unless(x.test("<", y), y), 2.0 ** (x.bias * 4 // 10), 2.0 ** (x.bias * 7 // 10)
    # Powers of two that keep the squares in range.
    down, up = (
        x.like(1).unless(larger.test(">", limit), 1 / factor).unless(larger.test("<", 1 / limit), factor)
        for factor in (step, 1 / step)
    )
    a, b = x * down, y * down
    is_infinite = x.builder.or_(x.test("==", math.inf), y.test("==", math.inf))
    return ((a * a + b * b).apply("sqrt") * up).unless(is_infinite, math.inf)


FUNCTIONS: dict[str, Any] = {
    f.__name__: f for f in (exp, exp2, expm1, encode_tanh, decode_tanh, log, log2, log10, log1p, hypot)
}


def call(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
    kind = operands[0].type
    if (symbol := f"jitgrad.{name}.{suffix(kind)}") not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(kind, [kind] * len(operands)), symbol)
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        inner = ir.IRBuilder(function.append_basic_block())
        inner.ret(FUNCTIONS[name](*(Real(inner, argument) for argument in function.args)).value)
    return builder.call(builder.module.globals[symbol], operands)
