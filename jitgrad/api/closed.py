"""Programs that outlive the trace that made them, and can be called from another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitgrad.api.staging import direction
from jitgrad.ir.blocks import captured_by, close
from jitgrad.ir.control import SINGULAR_POINT, Failure
from jitgrad.ir.nodes import Attrs, Block, Node, Program
from jitgrad.ir.poly import INT, axes
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, use
from jitgrad.ops.indexing import index
from jitgrad.tracing import arrays
from jitgrad.tracing.arrays import atom_of, poly_of
from jitgrad.tracing.capture import Reference
from jitgrad.tracing.state import current
from jitgrad.tracing.structure import is_numeric
from jitgrad.tracing.values import result


class Importer(Rewriter):
    """Copies IR from another trace. Its failures get codes in this one."""

    def attrs(self, node: Node) -> Attrs:
        return {name: self.imported(value) for name, value in super().attrs(node).items()}

    @staticmethod
    def imported(value: Any) -> Any:
        if isinstance(value, Failure) and value.code != SINGULAR_POINT:
            current.failures.append(replace(value, code=len(current.failures) + 1))
            return current.failures[-1]
        return Importer().program(value) if isinstance(value, Program) else value

    def give(self, param: Var, value: Any) -> None:
        """Bind a parameter whose extents are bound already. An object stands for its address."""
        outside = current.outside
        if isinstance(value, Reference) or not is_numeric(value):
            self.bind([param], [outside.address(value if isinstance(value, Reference) else outside.reference(value))])
        elif param.dtype == INT and not param.shape:
            self.bind([param], [poly_of(value)])
        else:
            shape = self.all(param.shape)
            arrays.require_same(arrays.extents_of(value), shape, "got shape {}, but the program was traced for {}")
            self.bind([param], [index(atom_of(value, param.dtype), axes(len(shape)), shape)])


@dataclass(frozen=True)
class Closed:
    """A block, with parameters in front for what it used from around it."""

    program: Program

    @staticmethod
    def of(block: Block) -> tuple[Closed, tuple[Any, ...]]:
        """Also the values for those parameters, as a function could return them."""
        captured = captured_by(block)
        objects = {k.var: Reference(k.source, k.example) for k in current.outside.inputs if k.kind == "object"}
        return Closed(close(block, captured)), tuple(objects.get(var) or result(use(var)) for var in captured)

    def call(self, captured: Sequence[Any], directions: Sequence[Any], what: str) -> Sequence[Atom]:
        copy, body = Importer(), self.program.body
        for param, value in zip(body.params, captured, strict=False):
            copy.give(param, value)
        for param, value in zip(body.params[len(captured) :], directions, strict=True):
            copy.bind([param], [direction(value, Var(param.dtype, copy.all(param.shape)), what)])
        copy.nodes(body.nodes)
        return copy.all(body.results)
