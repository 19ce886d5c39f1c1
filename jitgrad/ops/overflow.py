"""Static test for values that may overflow at moderate arguments, such as `1 + exp(x)`.

Derivative rules use it to guard against `0 * inf` only where that is likely, so other code pays nothing.
"""

from jitgrad.ir.values import Atom

EXPONENTIAL_PRIMITIVES = frozenset("exp exp2 expm1 sinh cosh power gamma".split())
# An infinite operand gives an infinite result. Linear primitives, such as sums and indexing, also propagate it.
PROPAGATING_PRIMITIVES = frozenset(
    "add subtract negative multiply mul0 divide integer_power sqrt absolute maximum minimum select convert".split()
)
MAX_VISITED_NODES = 32


def _is_shifted_by_maximum(exponent: Atom) -> bool:
    """Whether `exponent` is `x - max(...)`, the usual way to prevent an overflow, as in softmax."""
    node = getattr(exponent, "node", None)
    if node is None or node.op.name != "subtract":
        return False
    node = getattr(node.inputs[1], "node", None)
    while node is not None and node.op.name in ("index", "stop_gradient"):
        node = getattr(node.inputs[0], "node", None)
    return node is not None and node.op.name == "max"


def may_overflow(atom: Atom) -> bool:
    """Whether `atom` is computed from an exponential by operations that propagate an infinity."""
    pending = [atom]
    for visited_count, operand in enumerate(pending):
        if visited_count == MAX_VISITED_NODES:
            break
        if (node := getattr(operand, "node", None)) is None:
            continue
        if node.op.name in EXPONENTIAL_PRIMITIVES and not _is_shifted_by_maximum(node.inputs[0]):
            return True
        if node.op.is_linear or node.op.name in PROPAGATING_PRIMITIVES:
            sources = node.inputs[:1] if node.op.name == "divide" else node.inputs
            pending += [x for x in sources if getattr(x, "node", None) and x.dtype.kind in "fc" and x not in pending]
    return False
