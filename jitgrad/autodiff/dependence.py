"""Record which tangents each tangent is made from, in a way that holds for every value of the differentiated input.

The program that this emits has a vertex number in place of each tangent, 0 for one that is always
zero. It computes only the `known` values: those that do not depend on the input. Where an unknown
value picks an arm, an index or a length, it records all that could happen; an axis of unknown
length shrinks to one vertex.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import compress
from typing import Any

from jitgrad.autodiff.activity import active_variables
from jitgrad.ir.builder import region
from jitgrad.ir.control import IF, WHILE, Loop, branch, is_loop
from jitgrad.ir.dataflow import dependents, running_sum, tests_of
from jitgrad.ir.nodes import Block, Node, walk
from jitgrad.ir.poly import AXES, INT, ONE, ZERO, Poly, Shape, axes, larger, look_up, size_of, smaller
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, fresh_like, use, variables_in
from jitgrad.ops.arithmetic import named, select
from jitgrad.ops.elementwise import Elementwise, stretched
from jitgrad.ops.indexing import ADD_AT, INDEX, UPDATE, end_to_end, index, numbered, update
from jitgrad.ops.products import matmul
from jitgrad.ops.reductions import Reduction


def record_dependence(block: Block, inputs: Sequence[Var], vertices: dict[Var, Atom], first: Poly) -> list[Atom]:
    """Emit the recording for a block that is linear in the tangents that have `vertices`. New ones start at `first`.

    Returns the number of vertices, the edges' two ends, and the vertices of the results laid end to end.
    """
    linear = active_variables(block.nodes, vertices, block.results)
    roots = {*inputs, *vertices, *(out for node in walk(block.nodes) if node.op.is_ordered for out in node.outputs)}
    unknown = dependents(block.nodes, roots)
    guessed = [node for node in walk(block.nodes) if node.blocks and unknown & variables_in(tests_of(node))]
    # A loop that is run on a guess might never end.
    roots.update(v for node in walk(guessed) if node.op is WHILE for v in (*node.outputs, *node.blocks[0].params))
    recorder = _Recorder(linear, dependents(block.nodes, roots), vertices, first)
    recorder.nodes(block.nodes)
    results = end_to_end(list(map(recorder.vertices, block.results)))
    return [recorder.count, *recorder.edges(), results]


class _Recorder(Rewriter):
    def __init__(self, linear: set[Var], unknown: set[Var], vertices: dict[Var, Atom], first: Poly) -> None:
        super().__init__(vertices)
        self.linear, self.unknown, self.count = linear, unknown, first
        self.links: list[tuple[Atom, Atom]] = []
        self.is_guessing = False  # In code that the real program may not run.

    def is_known(self, *atoms: Atom) -> bool:
        return self.unknown.isdisjoint(variables_in(atoms))

    def is_linear(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.linear

    def shape(self, shape: Shape) -> Shape:
        return tuple(self(extent) if self.is_known(extent) else ONE for extent in shape)

    def vertices(self, atom: Atom) -> Atom:
        return self.values[atom] if self.is_linear(atom) else stretched(ZERO, self.shape(atom.shape))

    def new(self, shape: Shape) -> Atom:
        start, self.count = self.count, named(self.count + size_of(shape))
        return numbered(shape, start)

    def link(self, later: Atom, earlier: Atom) -> None:
        shape = later.shape or earlier.shape
        self.links.append((stretched(later, shape), stretched(earlier, shape)))

    def edges(self) -> list[Atom]:
        return [end_to_end([link[side] for link in self.links] or [stretched(ZERO, (ZERO,))]) for side in (0, 1)]

    def joined(self, parts: Sequence[Atom], shape: Shape) -> Atom:
        if len(parts) == 1:
            return stretched(parts[0], shape)
        union = self.new(shape)
        for part in parts:
            self.link(union, part)
        return union

    def merged(self, x: Atom, over: Sequence[int], keep: bool = False) -> Atom:
        """One vertex for all those along some axes. If `keep`, those axes stay, with length 1."""
        rest = [axis for axis in range(len(x.shape)) if axis not in over]
        if not over:
            return x
        union, every = self.new(tuple(x.shape[axis] for axis in rest)), axes(len(x.shape))
        place = [every[axis] for axis in rest]
        self.link(index(union, place, x.shape), x)
        return index(union, place, tuple(n if k in rest else ONE for k, n in enumerate(x.shape))) if keep else union

    def fitted(self, x: Atom, var: Var) -> Atom:
        return self.merged(x, [k for k, n in enumerate(var.shape) if not self.is_known(n) and x.shape[k] != 1], True)

    def __call__(self, atom: Atom) -> Atom:
        if isinstance(atom, Poly) and self.is_guessing:
            return atom.substitute(self.values, lambda array, at: look_up(array, self.inside(at, array.shape)))
        return super().__call__(atom)

    def inside(self, place: Sequence[Poly], shape: Shape) -> Shape:
        """A guess has not passed the program's checks."""
        pairs = zip(place, shape, strict=True)
        return tuple(larger(smaller(c, n - 1), ZERO) if self.is_guessing else c for c, n in pairs)

    def place(self, array: Atom, coordinates: Sequence[Poly], over: Shape) -> tuple[Shape, Shape, bool]:
        """The coordinates in the array's vertices, the shape that they range over, and whether they are exact.

        Each unknown coordinate gets an axis of its own at the end, to take every value.
        """
        blurred = {axis for axis, extent in zip(AXES, over, strict=False) if not self.is_known(extent)}
        shape = list(self.shape(over))

        def any_below(extent: Poly) -> Poly:
            shape.extend(self.shape((extent,)))
            return axes(len(shape))[-1]

        def is_sure(p: Poly) -> bool:
            return self.is_known(p) and blurred.isdisjoint(p.leaves)

        def coordinate(c: Poly, extent: Poly) -> Poly:
            unsure: Any = [factor for factor in c.factors if not is_sure(Poly.of(factor))]
            # An index into a view has been checked against the view's own, shorter axis.
            if is_sure(extent) and all(getattr(f, "kind", "") == "wrap" and is_sure(f.operands[1]) for f in unsure):
                return c.map_factors(lambda f: any_below(f.operands[1]) if f in unsure else self(Poly.of(f)))  # type: ignore[attr-defined]
            return any_below(extent)

        place = list(map(coordinate, coordinates, array.shape, strict=False))
        return self.inside(place, self.shape(array.shape)), tuple(shape), len(shape) == len(over)

    def node(self, node: Node) -> Sequence[Atom]:
        if node.blocks:
            return self.region(node)
        if not self.linear.isdisjoint(node.outputs):
            return self.tangent(node)
        if node.op.is_ordered or not self.is_known(*node.free) or (self.is_guessing and node.op.has_effect):
            return ()
        if self.is_guessing and node.op in (INDEX, UPDATE, ADD_AT):
            given = 1 if node.op is INDEX else 2
            inputs = (
                *self.all(node.inputs[:given]),
                *self.inside(self.all(node.inputs[given:]), self(node.inputs[0]).shape),
            )
            return Rewriter().node(replace(node, inputs=inputs, attrs=self.attrs(node)))
        return super().node(node)

    def tangent(self, node: Node) -> Sequence[Atom]:
        op, inputs, shape = node.op, node.inputs, self.shape(node.outputs[0].shape)
        parts = [self.values[x] for x in op.differentiable_inputs(node) if self.is_linear(x)]
        if op is select and self.is_known(inputs[0]):
            return [stretched(select(self(inputs[0]), *map(self.vertices, inputs[1:])), shape)]
        if isinstance(op, Elementwise):
            return [self.joined(parts, shape)]
        if isinstance(op, Reduction):
            return [self.merged(parts[0], node.attrs["over"])]
        if op is INDEX:
            place, wide, _ = self.place(inputs[0], inputs[1:], node.outputs[0].shape)
            return [self.merged(index(parts[0], place, wide), range(len(shape), len(wide)))]
        if op in (UPDATE, ADD_AT):
            return [self.written(node)]
        if op is matmul:
            *outer, i, j = axes(len(shape))
            sides = [(x, len(shape) - 1 - k, c) for k, (x, c) in enumerate(zip(inputs, (i, j), strict=True))]
            lines = [
                index(self.merged(self.values[x], [k]), (*outer, c), shape) for x, k, c in sides if self.is_linear(x)
            ]
            return [self.joined(lines, shape)]
        everything = self.joined([self.merged(part, range(len(part.shape))) for part in parts], ())
        return [stretched(everything, self.shape(out.shape)) for out in node.outputs]

    def written(self, node: Node) -> Atom:
        array, value, *coordinates = node.inputs
        place, wide, is_exact = self.place(array, coordinates, value.shape)
        old, given = self.vertices(array), index(self.vertices(value), axes(len(value.shape)), wide)
        if node.op is UPDATE and is_exact and not self.is_guessing:
            return update(old, given, place, node.attrs["unique"])
        before = index(old, place, wide)
        new = update(old, self.new(wide), place, unique=False)
        for earlier in (before, given):
            self.link(index(new, place, wide), earlier)
        return new

    def values_for(self, variables: Sequence[Var], atoms: Sequence[Atom]) -> list[Atom]:
        pairs = zip(variables, atoms, strict=False)
        return [self.fitted(self.vertices(x), v) if v in self.linear else self(x) for v, x in pairs if self.is_kept(v)]

    def is_kept(self, var: Var) -> bool:
        return var in self.linear or var not in self.unknown

    @contextmanager
    def guessing(self) -> Iterator[None]:
        before, self.is_guessing = self.is_guessing, True
        yield
        self.is_guessing = before

    def recorded(self, count: Poly, run: Callable[[], Sequence[Atom]]) -> list[Atom]:
        """For a nested block: the count after it, its edges, and what `run` gives."""
        outer, self.links, self.count = self.links, [], count
        results = run()
        found, self.links = [self.count, *self.edges(), *results], outer
        return found

    def region(self, node: Node) -> Sequence[Atom]:
        is_known = self.is_known(*tests_of(node))
        with nullcontext() if is_known else self.guessing():
            if is_loop(node):
                (self.known_loop if is_known else self.unknown_loop)(Loop.of(node))
            else:
                (self.known_branch if is_known else self.unknown_branch)(node)
        return ()

    def known_branch(self, node: Node) -> None:
        def run(arm: Block) -> list[Atom]:
            self.nodes(arm.nodes)
            return self.values_for(node.outputs, arm.results)

        count = self.count
        arms: Any = [lambda arm=arm: self.recorded(count, lambda: run(arm)) for arm in node.blocks]
        self.count, later, earlier, *results = branch(self(node.inputs[0]), *arms)
        self.link(later, earlier)
        self.bind(filter(self.is_kept, node.outputs), results)

    def known_loop(self, loop: Loop) -> None:
        head, inits = self(loop.head), [self.count, *self.values_for(loop.carries, loop.inits)]
        position, carries = self.fresh(loop.index), list(map(fresh_like, inits))
        self.bind(filter(self.is_kept, loop.carries), map(use, carries[1:]))
        is_ragged = dict(zip(loop.stacks, loop.ragged, strict=True))
        stacks = list(filter(self.is_kept, loop.stacks))
        counted = dict(zip(loop.totals, compress(loop.collected, loop.ragged), strict=True))
        totals = {total: Var(INT) for total in counted if self.is_kept(total)}

        def run() -> list[Atom]:
            self.nodes(loop.nodes)
            return self.values_for(loop.carries, loop.nexts)

        with region() as inside:
            count, later, earlier, *nexts = self.recorded(use(carries[0]), run)
            values = dict(zip(loop.stacks, loop.collected, strict=True))
            collected = [(self.vertices if stack in self.linear else self)(values[stack]) for stack in stacks]
            nexts += [use(so_far) + size_of(self.all(counted[total].shape)) for total, so_far in totals.items()]
        again = None if loop.again is None else self(loop.again)
        parts = [later, earlier, *collected], [True, True, *map(is_ragged.get, stacks)]
        inits, carries = [*inits, *[ZERO] * len(totals)], [*carries, *totals.values()]
        new = Loop(head, inits, position, carries, inside.nodes, [count, *nexts], *parts, again).emit()  # type: ignore[arg-type]
        self.count = use(new.finals[0])
        self.link(new.stacks[0], index(new.stacks[1], axes(1), new.stacks[0].shape))
        self.bind([*compress(loop.finals, map(self.is_kept, loop.carries)), *totals], map(use, new.finals[1:]))
        self.bind(filter(None, [loop.trips]), [new.count])
        for old, stack in zip(stacks, new.stacks[2:], strict=True):
            self.bind([old], [index(self.fitted(stack, old), axes(len(old.shape)), self.shape(old.shape))])

    def unknown_loop(self, loop: Loop) -> None:
        """One pass stands for all, with edges that lead back from each carry's start to its end."""
        linear = [k for k, carry in enumerate(loop.carries) if carry in self.linear]
        cyclic = [k for k in linear if running_sum(loop, k) is None]
        for k in linear:
            start = self.vertices(loop.inits[k])
            self.values[loop.carries[k]] = self.new(start.shape) if k in cyclic else start
            if k in cyclic:
                self.link(self.values[loop.carries[k]], start)
        self.nodes(loop.nodes)
        for k in linear:
            if k in cyclic:
                self.link(self.values[loop.carries[k]], self.vertices(loop.nexts[k]))
            self.values[loop.finals[k]] = self.vertices(loop.carries[k] if k in cyclic else loop.nexts[k])
        for stack, value, is_ragged in zip(loop.stacks, loop.collected, loop.ragged, strict=True):
            if stack in self.linear:
                one = self.merged(self.vertices(value), range(len(value.shape) * is_ragged))
                self.values[stack] = index(one, axes(len(one.shape) + 1)[1:], (ONE, *one.shape))

    def unknown_branch(self, node: Node) -> None:
        """Both arms run. An array that each only writes to goes through one and then the other, with no copy."""
        first, second = node.blocks
        outputs = {k: out for k, out in enumerate(node.outputs) if out in self.linear}
        origins = {k: _origin(first, first.results[k]) for k in outputs}
        threaded = {x: k for k, x in origins.items() if self.is_linear(x) and x is _origin(second, second.results[k])}
        self.nodes(first.nodes)
        ends = {k: self.fitted(self.vertices(first.results[k]), out) for k, out in outputs.items()}
        before = {x: self.values[x] for x in threaded}
        self.values.update({x: ends[k] for x, k in threaded.items()})
        self.nodes(second.nodes)
        for k, out in outputs.items():
            end = self.fitted(self.vertices(second.results[k]), out)
            self.values[out] = end if k in threaded.values() else self.joined([ends[k], end], end.shape)
        self.values.update(before)


def _origin(block: Block, atom: Atom) -> Atom:
    """The array from outside the block that becomes this one by writes alone, if there is one."""
    for node in reversed(block.nodes):
        if isinstance(atom, Var) and atom in node.outputs:
            k = node.outputs.index(atom)
            if node.op is IF:
                found = {_origin(arm, arm.results[k]) for arm in node.blocks}
                atom = found.pop() if len(found) == 1 else None
            elif is_loop(node) and k < len(node.inputs) - 1:
                body = node.blocks[0]
                atom = node.inputs[k + 1] if _origin(body, body.results[k]) is body.params[k + 1] else None
            else:
                atom = node.inputs[0] if node.op in (UPDATE, ADD_AT) else None
    return atom
