"""Divide a program between the host and the GPU.

Afterwards, all work on memory is within launches. A nest of independent loops is one launch, and a run of
other nodes is a launch of one thread. The host runs the loops and branches round launches. A scalar that
comes from memory stays on the GPU, in a cell, unless the host needs it; a `load` on the host waits for it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from jitgrad.ir import cost
from jitgrad.ir.builder import append, cursor, located, region
from jitgrad.ir.control import CHECK, FOR, IF, Loop, branch, branch_node, is_loop, repeat
from jitgrad.ir.dataflow import dependents, prune
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.poly import INT, ONE, Poly
from jitgrad.ir.rewrite import Rewriter
from jitgrad.ir.values import Atom, Var, in_order, use, variables_in
from jitgrad.ops.arithmetic import less
from jitgrad.ops.buffers import ALLOCATE, GROW, LOAD, STORE, allocate, load, store
from jitgrad.optimize.cuda.nests import Nest, is_host_call, is_independent, is_wide
from jitgrad.optimize.cuda.threads import launch
from jitgrad.optimize.relocate import Relocator
from jitgrad.optimize.storage import Place
from jitgrad.optimize.sums import with_local_accumulators

MANY_THREADS = 256  # With fewer iterations than this, the threads are better spent on the loops within each.


def _hands_on_buffers(node: Node, is_wanted: Callable[[Var], bool]) -> bool:
    return bool(node.blocks) and any(var.is_buffer and is_wanted(var) for var in node.outputs)


def _wide_work(nodes: Iterable[Node], within: Node) -> float:
    total = 0.0
    for node in nodes:
        inner = sum(_wide_work(block.nodes, within) for block in node.blocks)
        total += (
            cost.nominal_work([node])
            if is_wide(node, within)
            else inner * (cost.nominal_trips(node) if is_loop(node) else 1)
        )
    return total


class _Host(Rewriter):
    """`values` has what the host knows. `pending` are nodes of the old program that one thread is to run."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        nodes = program.body.nodes
        self.from_memory = dependents(nodes, (node.outputs[0] for node in walk(nodes) if node.op is LOAD))
        self.cells: dict[Var, Var] = {}
        self.pending: list[Node] = []
        self.is_wanted: Callable[[Var], bool] = set().__contains__  # By the current node, or later in its block.

    def is_known(self, var: Var) -> bool:
        return var in self.values

    def start_thread(self, free: Iterable[Var], places: dict[Var, Place]) -> Rewriter:
        copy = Relocator(places, self.values)
        for var in in_order(var for var in free if var in self.cells and not self.is_known(var)):
            copy.bind([var], [load(self.cells[var], ())])
        return copy

    def flush(self) -> None:
        nodes, self.pending = tuple(self.pending), []
        made = {v: allocate((), v.dtype, v.name) for node in nodes for v in node.outputs if self.is_wanted(v)}

        def run(_: Poly) -> None:
            with region(isolated=True) as inside:
                copy = self.start_thread(Block((), nodes, ()).free, {})
                copy.nodes(nodes)
                for var, cell in made.items():
                    store(cell, (), copy(use(var)))
            cursor.region.nodes += with_local_accumulators(inside.nodes)

        if nodes:
            with located(nodes[0].location):
                repeat(ONE, run, schedule="parallel")
        self.cells |= made

    def fetch(self, variables: Iterable[Var]) -> None:
        for var in in_order(var for var in variables if not self.is_known(var)):
            self.flush()
            self.bind([var], [load(self.cells[var], ())])

    def assign(self, cells: Iterable[Var], atoms: Iterable[Atom]) -> None:
        self.pending += [Node(STORE, pair, (), {}, (), cursor.location) for pair in zip(cells, atoms, strict=True)]

    def run(self, block: Block) -> None:
        last_use = {var: k for k, node in enumerate(block.nodes) for var in node.free}
        last_use |= dict.fromkeys(variables_in(block.results), len(block.nodes))

        def is_used_from(k: int, var: Var) -> bool:
            return last_use.get(var, -1) >= k

        for k, node in enumerate(block.nodes):
            self.is_wanted = partial(is_used_from, k)
            with located(node.location):
                self.place(node)
        self.is_wanted = partial(is_used_from, len(block.nodes))

    def place(self, node: Node) -> None:
        inner = list(walk(child for block in node.blocks for child in block.nodes))
        if is_wide(node) or (node.op is FOR and is_independent(node) and any(map(is_loop, inner))):
            self.independent_loop(node)
        elif any(is_host_call(child) or is_wide(child) for child in inner) or _hands_on_buffers(node, self.is_wanted):
            self.host_branch(node) if node.op is IF else self.host_loop(node)
        elif is_host_call(node) or node.op in (ALLOCATE, GROW) or self.is_bookkeeping(node):
            self.fetch(node.free)
            if node.has_effect:
                self.flush()
            self.nodes([node])
        else:
            self.pending.append(node)

    def is_bookkeeping(self, node: Node) -> bool:
        is_short = not any(map(is_loop, walk([node]))) or all(out.dtype == INT for out in node.outputs)
        is_short &= node.op is CHECK or not node.touches_memory
        return is_short and all(map(self.is_known, node.free))

    def independent_loop(self, node: Node) -> None:
        whole = Nest.of(node)
        self.fetch(variables_in(whole.extents))
        self.flush()

        def by_threads() -> tuple[()]:
            launch(whole, self, partial(self.start_thread, node.free))
            return ()

        if len(whole.extents) > 1 or 2 * _wide_work(whole.body.nodes, node) <= cost.nominal_work(whole.body.nodes):
            by_threads()
        else:
            known = dict(self.values)
            branch(less(self(node.inputs[0]), MANY_THREADS), partial(self.host_loop, node), by_threads)
            self.values = known

    def cells_for(self, variables: Sequence[Var]) -> dict[int, Var]:
        """By position. Integers stay on the host, since they tend to be extents and positions."""
        staying = (
            (k, var)
            for k, var in enumerate(variables)
            if var in self.from_memory and var.dtype != INT and not var.is_buffer
        )
        return {k: allocate((), var.dtype, var.name) for k, var in staying}

    def hand_on(self, atoms: Sequence[Atom], cells: dict[int, Var]) -> tuple[Atom, ...]:
        """Store some values in their cells, and give the others."""
        others = _without(atoms, cells)
        self.fetch(variables_in(others))
        self.assign(cells.values(), (atoms[k] for k in cells))
        self.flush()
        return self.all(others)

    def host_loop(self, node: Node) -> tuple[()]:
        loop = Loop.of(node)
        cells = self.cells_for(loop.carries)
        self.fetch(variables_in([loop.head]))
        head, inits, known = self(loop.head), self.hand_on(loop.inits, cells), dict(self.values)
        self.cells |= {variables[k]: cell for k, cell in cells.items() for variables in (loop.carries, loop.finals)}
        index, carries = self.fresh(loop.index), [self.fresh(carry) for carry in _without(loop.carries, cells)]
        with region() as inside:
            self.run(node.blocks[0])
            results = self.hand_on(node.blocks[0].results, cells)
        again = results[-1] if loop.trips else None
        self.values = known
        new = Loop(head, inits, index, carries, inside.nodes, results[: len(carries)], again=again)
        self.bind(_without(node.outputs, cells), append(new.node()))
        return ()

    def host_branch(self, node: Node) -> None:
        self.fetch(variables_in(node.inputs))
        self.flush()
        cells, known, arms = self.cells_for(node.outputs), self.values, []
        for block in node.blocks:
            self.values = dict(known)
            with region() as inside:
                self.run(block)
                arms.append(inside.finish((), self.hand_on(block.results, cells)))
        self.values = known
        self.cells |= {node.outputs[k]: cell for k, cell in cells.items()}
        self.bind(_without(node.outputs, cells), append(branch_node(self(node.inputs[0]), arms)))


def _without(atoms: Sequence[Atom], positions: Iterable[int]) -> list[Atom]:
    return [atom for k, atom in enumerate(atoms) if k not in positions]


def form_launches(program: Program) -> Program:
    """Each result becomes a buffer."""
    host, body = _Host(program), program.body
    with region(isolated=True) as inside:
        params = host.fresh_params(body.params)
        host.run(body)
        cells = {k: allocate((), r.dtype, "result") for k, r in enumerate(body.results) if not r.shape}
        buffers = iter(host.hand_on(body.results, cells))
        results = [cells.get(k) or next(buffers) for k in range(len(body.results))]
    return replace(program, body=prune(inside.finish(params, results)))
