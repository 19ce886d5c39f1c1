"""Apply derivative rules: a primitive's own, and those that users give. A missing one is an error."""

from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.errors import TraceError, locate
from jitgrad.ir.blocks import call
from jitgrad.ir.dataflow import dependents
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.ir.values import Atom, is_inexact
from jitgrad.ops.indexing import zeros_like
from jitgrad.ops.rules import WITH_RULE, Ruled, barrier

# pull_back_at(block, arguments, which of them are wanted, cotangents)
PullBack = Callable[[Block, Sequence[Atom], Sequence[bool], Sequence[Any]], tuple[Sequence[Atom], Sequence[Atom]]]
# The elementwise primitives that are linear in all their floats together.
_LINEAR = {"add", "subtract", "negative", "convert", "real", "imag", "complex", "conjugate", "select", "barrier"}
_BILINEAR = {"multiply", "mul0", "matmul"}


def _refusal(node: Node, cause: str, remedy: str) -> BaseException:
    return locate(TraceError(cause, remedy), node.location)


def apply_forward_rule(node: Node, tangents: Sequence[Atom | None]) -> Sequence[Atom | None]:
    try:
        changes = node.op.jvp(node, tangents)
    except NotImplementedError as error:
        remedy = (
            "Give it a rule with jitgrad.custom_jvp or custom_vjp, or apply jitgrad.stop_gradient to its arguments."
        )
        raise _refusal(node, str(error), remedy) from None
    return changes if len(node.outputs) > 1 else [changes]


def _parts(node: Node, active: Sequence[bool]) -> tuple[Ruled, Sequence[bool]]:
    """Also which of the arguments are active, given that for every operand."""
    ruled = Ruled.of(node)
    start, stop = len(ruled.values), len(ruled.values) + len(ruled.arguments)
    if any(active[stop : stop + len(ruled.hidden)]):
        cause = f"`{ruled.name}` uses a differentiated value for which its rule gives no derivative."
        raise _refusal(node, cause, "Pass that value as an argument that is not in nondiff_argnums.")
    if not (ruled.forward or ruled.backward or ruled.again):
        cause = f"`{ruled.name}` has no derivative rule, or none was traced for a derivative of this order."
        raise _refusal(node, cause, "Give it one with defjvp or defvjp, or differentiate the function, not a Program.")
    return ruled, active[start:stop]


def rule_tangents(node: Node, tangents: Sequence[Atom | None], pull_back_at: PullBack) -> Sequence[Atom]:
    ruled, _ = _parts(node, [tangent is not None for tangent in tangents])
    given = tangents[len(ruled.values) :][: len(ruled.arguments)]
    if ruled.forward:
        full = (
            zeros_like(x) if tangent is None else tangent for x, tangent in zip(ruled.arguments, given, strict=True)
        )
        return call(ruled.forward.body, [*ruled.captured, *full])
    assert ruled.backward
    if not _is_linear(ruled.backward.body, len(ruled.captured)):
        cause = f"`{ruled.name}` has no forward rule, and its reverse rule cannot be turned into one."
        raise _refusal(node, cause, "Use reverse mode, or give it a rule with custom_jvp.")
    return _transposed(ruled, ruled.backward.body, ruled.values, [True] * len(ruled.values), given, pull_back_at)


def rule_cotangents(
    node: Node, active: Sequence[bool], cotangents: Sequence[Atom], pull_back_at: PullBack
) -> Sequence[Atom | None]:
    """One for each of the rule's arguments."""
    ruled, wanted = _parts(node, active)
    if ruled.backward:
        return call(ruled.backward.body, [*ruled.captured, *cotangents])
    if ruled.forward:
        if not _is_linear(ruled.forward.body, len(ruled.captured)):
            cause = f"the forward rule of `{ruled.name}` is not linear in the tangents, so it has no reverse mode."
            raise _refusal(node, cause, "Only add tangents, and multiply them by what comes from the primals.")
        return _transposed(ruled, ruled.forward.body, ruled.arguments, wanted, cotangents, pull_back_at)
    assert ruled.again
    anew = [barrier(x) if x.dtype.kind == "f" else x for x in ruled.arguments]
    return pull_back_at(ruled.again.body, anew, wanted, cotangents)[1]


def _transposed(
    ruled: Ruled,
    rule: Block,
    like: Sequence[Atom],
    wanted: Sequence[bool],
    seeds: Sequence[Any],
    pull_back_at: PullBack,
) -> Sequence[Atom]:
    """The rule is linear in its last parameters, so its transpose is its gradient anywhere."""
    fixed = len(ruled.captured)
    return pull_back_at(rule, [*ruled.captured, *map(zeros_like, like)], [*[False] * fixed, *wanted], seeds)[1][fixed:]


def _is_linear(rule: Block, fixed: int) -> bool:
    """In all the parameters after the first `fixed`."""
    moving = dependents(rule.nodes, rule.params[fixed:])

    def is_linear_step(node: Node) -> bool:
        moves = [atom in moving for atom in node.inputs]
        if not all(map(is_inexact, moving.intersection(node.outputs))):
            return False
        if not any(moves) or node.blocks or not node.outputs:
            return True
        if node.op.name in _BILINEAR:
            return not all(moves)
        if node.op.name == "divide":
            return not moves[1]
        return node.op.name in _LINEAR or node.op.is_linear or node.op is WITH_RULE

    return all(map(is_linear_step, walk(rule.nodes)))
