"""Blocks as functions: build one, call it, split it, or make it independent of its surroundings."""

from collections.abc import Callable, Iterable, Sequence

from jitgrad.ir.builder import region
from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block, Node, Program
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, fresh_like, in_order, scalars_first, use, variables_in


def build(like: Iterable[Atom], body: Callable[..., Sequence[Atom]]) -> Block:
    """The block that `body` emits, given parameters with the types of `like`."""
    params = list(map(fresh_like, like))
    with region(isolated=True) as inside:
        return prune(inside.finish(params, body(*map(use, params))))


def call(block: Block, arguments: Iterable[Atom]) -> tuple[Atom, ...]:
    return Rewriter().inline(block, arguments)


def bound(block: Block, arguments: Sequence[Atom]) -> Block:
    """The block with these values in place of its first parameters."""
    with region(isolated=True) as inside:
        copy = Rewriter(dict(zip(block.params, arguments, strict=False)))
        params = list(map(copy.fresh, block.params[len(arguments) :]))
        copy.nodes(block.nodes)
    return inside.finish(params, copy.all(block.results))


def captured_by(*blocks: Block) -> list[Var]:
    """What the blocks use from around them. Extents come before the arrays that have them."""
    free = {var for block in blocks for var in block.free}
    free |= variables_in(extent for var in free for extent in var.shape)
    return scalars_first(in_order(free))


def close(block: Block, captured: Sequence[Var]) -> Program:
    """A program whose first parameters stand for the captured variables."""
    return Rewriter().program(Program("f", Block((*captured, *block.params), block.nodes, block.results)))


def split(nodes: Iterable[Node], variables: Iterable[Var]) -> tuple[list[Node], list[Node]]:
    """The nodes that can run before the variables are known, and the others."""
    late, before, after = set(variables), [], []
    for node in nodes:
        if late.isdisjoint(node.free):
            before.append(node)
        else:
            after.append(node)
            late.update(node.outputs)
    return before, after
