"""`scipy.special`."""

import functools
import importlib
import math
from typing import Any

import numpy as np

from jitgrad.errors import TraceError
from jitgrad.ir.poly import ONE
from jitgrad.ir.values import FLOAT, Atom
from jitgrad.library import ufuncs
from jitgrad.library.creation import as_real, asarray_
from jitgrad.library.packages import implements_in, on_import
from jitgrad.library.reductions import max_, reduce, sum_
from jitgrad.library.ufunc_kernels import Kernel
from jitgrad.library.ufuncs import detach, map_elements
from jitgrad.ops import arithmetic as op, special, transcendental as fn
from jitgrad.ops.encoded_tanh import compute_expit
from jitgrad.ops.reductions import reduce_max
from jitgrad.ops.special import SPECIAL, rel_entr
from jitgrad.tracing.arrays import as_operand, asarray, broadcast, broadcast_shapes, extents_of, promoted
from jitgrad.tracing.table import FUNCTIONS
from jitgrad.tracing.values import Array, concrete

MAX_POLYGAMMA_ORDER = 100  # Not far beyond, the coefficients of its formulas overflow.


def on_floats(kernel: Kernel, *operands: Any) -> Any:
    """Apply a function of IR operands elementwise, in the operands' common float type."""
    operands = tuple(map(as_operand, operands))
    return map_elements(kernel, operands, [promoted(*operands, 0.0)] * len(operands))


def _peak(x: Any, axis: Any, keepdims: bool = True) -> Any:
    """The maximum, as a constant: shifting by it changes no result, so its slope would only cancel."""
    return reduce(reduce_max, on_floats(op.stop_gradient, x), axis, None, None, keepdims)


def _finite_or_zero(x: Any) -> Any:
    return ufuncs.select(abs(x) < math.inf, x, 0)


def _weighted_exp(gap: Any, weight: Any) -> Any:
    """A term with no weight adds nothing, even if it is not finite."""
    dropped = op.equal(weight, 0) & ~op.less(fn.exp(gap), math.inf)
    return op.mul0(weight, fn.exp(op.select(dropped, op.stop_gradient(gap), gap)))


@implements_in("scipy.special")
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    operands = [as_operand(x) for x in (a, b) if x is not None]
    shape = broadcast_shapes(*map(extents_of, operands), (ONE,))
    a, *weights = (broadcast(asarray_(x, promoted(*operands, 0.0)), shape) for x in operands)
    counted = ufuncs.select(weights[0] != 0, a, -math.inf) if weights else a
    gaps = a - _finite_or_zero(_peak(counted, axis))
    terms = on_floats(_weighted_exp, gaps, *weights) if weights else on_floats(fn.exp, gaps)
    # A row of -inf sums to 1 here and is shifted by -inf, so that its slopes are 0 and not 0 / 0.
    vanishes = _peak(a, axis, keepdims) == -math.inf
    total = sum_(terms, axis, keepdims=keepdims)
    shift = ufuncs.select(vanishes, -math.inf, _finite_or_zero(_peak(counted, axis, keepdims)))
    logarithm = on_floats(fn.log, (abs(total) if return_sign else total) + vanishes) + shift
    return (logarithm, on_floats(op.sign, total)) if return_sign else logarithm


@implements_in("scipy.special")
def softmax(x: Any, axis: Any = None) -> Any:
    x = asarray(x)
    terms = FUNCTIONS[np.exp](x - _constant_max(x, axis))
    return terms / sum_(terms, axis, keepdims=True)


@implements_in("scipy.special")
def log_softmax(x: Any, axis: Any = None) -> Any:
    x = asarray(x)
    gaps = x - _finite_or_zero(_constant_max(x, axis))
    return gaps - FUNCTIONS[np.log](sum_(FUNCTIONS[np.exp](gaps), axis, keepdims=True))


def _constant_max(x: Array, axis: Any) -> Any:
    return max_(detach(x), axis, keepdims=True)


@implements_in("scipy.special")
def factorial(n: Any, exact: bool = False) -> Any:
    if exact:
        return _while_tracing("factorial", n, exact=True)
    return map_elements(lambda n: op.select(op.less(n, 0), 0, fn.gamma(n + 1)), [as_real(n)], [FLOAT])


@implements_in("scipy.special")
def comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    if exact or repetition:
        return _while_tracing("comb", N, k, exact=exact, repetition=repetition)
    N, k = asarray(N), asarray(k)
    return ufuncs.select((k <= N) & (k >= 0), ufuncs.apply(_scipy().binom, (N, k)), 0)


def _while_tracing(name: str, *operands: Any, **options: bool) -> Any:
    """For the options that work on Python's big integers, which compiled code does not have."""
    value = getattr(_scipy(), name)(*concrete(operands), **options)
    return asarray(value) if isinstance(value, np.ndarray) else value


@implements_in("scipy.special")
def polygamma(n: Any, x: Any) -> Array:
    if extents_of(n) or not 0 <= (order := concrete(n)) == int(order) <= MAX_POLYGAMMA_ORDER:
        cause = f"polygamma is supported for one whole order from 0 to {MAX_POLYGAMMA_ORDER}."
        raise TraceError(cause, "Call it once for each order.")
    kernel = functools.partial(special.polygamma, order=int(order)) if order else fn.digamma
    return asarray(map_elements(kernel, [as_real(x)], [FLOAT]))


@implements_in("scipy.special")
def softplus(x: Any, **options: Any) -> Any:
    return FUNCTIONS[np.logaddexp](0, x, **options)


def ndtr(x: Atom) -> Atom:
    return 0.5 * fn.erfc(x * -math.sqrt(0.5))


def log_expit(x: Atom) -> Atom:
    return -fn.logaddexp(0, -x)


def _kl_div(x: Atom, y: Atom) -> Atom:
    # Outside the domain, the relative entropy is inf, which an infinite operand would turn into NaN.
    entropy = rel_entr(x, y)
    return op.select(op.less_equal(y, 0) & op.equal(entropy, math.inf), math.inf, entropy - x + y)


COMPOSED: dict[str, Kernel] = {
    **{name: getattr(fn, name) for name in ("erf", "erfc", "gamma", "digamma", "log1p", "expm1")},
    "gammaln": lambda x: op.select(op.equal(x, -math.inf), -math.inf, fn.lgamma(x)),
    "loggamma": lambda x: op.select(op.less(x, 0), math.nan, fn.lgamma(x)),
    "expit": compute_expit,
    "ndtr": ndtr,
    "log_expit": log_expit,
    "kl_div": _kl_div,
}


def _scipy() -> Any:
    return importlib.import_module("scipy.special")


@on_import("scipy.special")
def _register(package: Any) -> None:
    for name, kernel in (SPECIAL | COMPOSED).items():
        # With SciPy's array API support switched on, these are wrappers, and calls of them are refused.
        if isinstance(ufunc := getattr(package, name), np.ufunc):
            ufuncs.define(ufunc, kernel)
