"""Keep values in variables instead of memory: forward stores to loads, and drop stores that nothing reads."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jitgrad.ir.dataflow import prune
from jitgrad.ir.nodes import Block, Node, Program, defined_by, walk
from jitgrad.ir.poly import Shape
from jitgrad.ir.rewrite import Rewriter, map_blocks
from jitgrad.ir.values import Atom, Var, variables_in
from jitgrad.ops.arithmetic import add
from jitgrad.ops.buffers import ALLOCATE, GROW, LOAD, STORE, load, store
from jitgrad.optimize.accesses import accesses, are_distinct, can_fail, written_by


def forward_stores(program: Program) -> Program:
    body = _Forwarder().program(program).body
    while True:  # Dropping a store may leave another buffer unread.
        cleaner = prune(_without_dead_stores(body, _unread_buffers(body)))
        if _size(cleaner) == _size(body):
            return replace(program, body=body)
        body = cleaner


def _size(block: Block) -> int:
    return sum(node.size for node in block.nodes)


class _Forwarder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.contents: dict[Var, dict[Shape, Atom]] = {}

    def nodes(self, nodes: Iterable[Node]) -> None:
        outer = self.contents
        self.contents = {buffer: dict(known) for buffer, known in outer.items()}
        super().nodes(nodes)
        self.contents = outer

    def node(self, node: Node) -> Sequence[Atom]:
        if node.op not in (LOAD, STORE):
            for buffer in written_by(node):
                self.contents.pop(self(buffer), None)
            return super().node(node)
        buffer, place = self(node.inputs[0]), self.all(node.inputs[2:] if node.op is STORE else node.inputs[1:])
        known = self.contents.setdefault(buffer, {})
        if node.op is LOAD:
            if place not in known:
                known[place] = load(buffer, place)
            return [known[place]]
        value, combine, old = self(node.inputs[1]), node.attrs.get("combine"), known.get(place)
        if combine and old is not None:
            value, combine = combine.expanded(old, value), None
        if combine or value != old:
            self.contents[buffer] = {p: v for p, v in known.items() if are_distinct(p, place)}
            store(buffer, place, value, combine)
            if not combine:
                self.contents[buffer][place] = value
        return ()


def _unread_buffers(body: Block) -> set[Var]:
    allocated: set[Var] = set()
    read = variables_in(body.results)
    for node in walk(body.nodes):
        allocated.update(node.outputs if node.op is ALLOCATE else ())
        read |= variables_in(node.inputs[1:] if node.op in (STORE, GROW) else node.inputs)
        read.update(*(variables_in(block.results) for block in node.blocks))
    return allocated - read


def _without_dead_stores(block: Block, unread: set[Var]) -> Block:
    """Also drops a store that a later one in the same block overwrites before anything could see it."""
    kept: list[Node] = []
    overwritten: dict[Var, set[Shape]] = {}
    for node in reversed(block.nodes):
        if node.op in (STORE, GROW) and node.inputs[0] in unread:
            continue
        if node.op is STORE and node.inputs[2:] in overwritten.get(node.inputs[0], ()):
            continue
        if node.op is STORE and "combine" not in node.attrs:
            overwritten.setdefault(node.inputs[0], set()).add(node.inputs[2:])
        elif node.op is LOAD:
            later = overwritten.get(node.inputs[0], ())
            overwritten[node.inputs[0]] = {place for place in later if are_distinct(place, node.inputs[1:])}
        elif node.touches_memory or node.has_effect:
            overwritten = {} if can_fail(node) else {b: p for b, p in overwritten.items() if b not in accesses(node)}
        kept.append(map_blocks(node, lambda inner: _without_dead_stores(inner, unread)))
    return replace(block, nodes=tuple(reversed(kept)))


def find_accumulations(program: Program) -> Program:
    """Turn `a[i] = a[i] + v` into a combining store, which commutes with others of its kind."""
    return replace(program, body=prune(_with_accumulations(program.body)))


def _with_accumulations(block: Block) -> Block:
    loaded: dict[Var, dict[Atom, Shape]] = {}
    nodes = []
    for node in block.nodes:
        if node.op is LOAD:
            loaded.setdefault(node.inputs[0], {})[node.result] = node.inputs[1:]
        elif node.op is STORE:
            buffer, value, place = node.inputs[0], node.inputs[1], node.inputs[2:]
            current, total = loaded.get(buffer, {}), defined_by(value, add)
            for old, change in (total.inputs, total.inputs[::-1]) if total and "combine" not in node.attrs else ():
                if current.get(old) == place:
                    node = replace(node, inputs=(buffer, change, *place), attrs={"combine": add})
            loaded[buffer] = {atom: p for atom, p in current.items() if are_distinct(p, place)}
        else:
            loaded = {buffer: known for buffer, known in loaded.items() if buffer not in accesses(node)}
        nodes.append(map_blocks(node, _with_accumulations))
    return replace(block, nodes=tuple(nodes))
