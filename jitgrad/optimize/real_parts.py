"""Replace each complex value by its real and imaginary parts, so that no later stage meets a complex dtype.

Separate parts vectorise as any real arithmetic does. Arguments and results are interleaved.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jitgrad.ir.builder import emit, region
from jitgrad.ir.doubling import Doubler, Second
from jitgrad.ir.nodes import Node, Program, walk
from jitgrad.ir.poly import Poly
from jitgrad.ir.values import Atom, Const, Var, is_complex, real_dtype
from jitgrad.ops.complex import deinterleave, interleave
from jitgrad.ops.complex_formulas import FORMULAS, Pair
from jitgrad.ops.elementwise import stretched
from jitgrad.ops.products import matmul


def split_complex(program: Program) -> Program:
    body = program.body
    atoms = (*body.params, *body.results, *(a for node in walk(body.nodes) for a in (*node.inputs, *node.outputs)))
    if not any(map(is_complex, atoms)):
        return program
    parts = _Parts()
    with region(isolated=True) as inside:
        params = parts.fresh_params(body.params, parts.parameter)
        parts.nodes(body.nodes)
        results = [
            interleave(parts(r), parts(Second(r)), parts.all(r.shape)) if is_complex(r) else parts(r)
            for r in body.results
        ]
    paired = tuple(k for k, result in enumerate(body.results) if is_complex(result))
    return replace(program, body=inside.finish(params, results), paired=paired)


class _Parts(Doubler):
    def doubles(self, var: Var) -> bool:
        return is_complex(var)

    def second(self, atom: Atom) -> Atom:
        return Const(atom.value.imag)

    def __call__(self, atom: Any) -> Atom:
        return Const(atom.value.real) if isinstance(atom, Const) and is_complex(atom) else super().__call__(atom)

    def fresh(self, var: Any) -> Var:
        new = super().fresh(var)
        new.dtype = real_dtype(new.dtype)
        return new

    def parameter(self, var: Var) -> Var:
        if not is_complex(var):
            return self.fresh(var)
        both = Var(real_dtype(var.dtype), (*self.all(var.shape), Poly.of(2)), var.name)
        self.values[var], imaginary = deinterleave(both)
        self.bind_second(var, imaginary)
        return both

    def node(self, node: Node) -> Sequence[Atom]:
        if node.blocks or not any(map(is_complex, (*node.inputs, *node.outputs))):
            return super().node(node)
        (out,) = node.outputs
        operands = [Pair(self(x), self(Second(x))) if is_complex(x) else self(x) for x in node.inputs]
        if node.op.name in FORMULAS:
            value = FORMULAS[node.op.name](*operands, **node.attrs)
        elif node.op is matmul:
            a, b = operands
            value = Pair(matmul(a.x, b.x) - matmul(a.y, b.y), matmul(a.x, b.y) + matmul(a.y, b.x))
        else:  # It moves or adds up values, so each part goes its own way.
            attrs = self.attrs(node) | ({"dtype": real_dtype(out.dtype)} if "dtype" in node.attrs else {})
            value = Pair(*(emit(node.op, *(getattr(x, p, x) for x in operands), **attrs) for p in ("x", "y")))
        shape = self.all(out.shape)
        if isinstance(value, Pair):
            self.bind_second(out, stretched(value.y, shape))
        return [stretched(value.x if isinstance(value, Pair) else value, shape)]
