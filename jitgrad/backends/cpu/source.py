"""Source for the CPU: the kernel, and a function for each parallel loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jitgrad.backends.cpu import entries, layout
from jitgrad.backends.cpu.interrupts import steps_in_iteration
from jitgrad.backends.emitter import Emitter
from jitgrad.errors import Location
from jitgrad.ir.control import CHECK, Loop, is_loop
from jitgrad.ir.dataflow import region_flows
from jitgrad.ir.interface import Interface
from jitgrad.ir.nodes import Block, Node, Program, walk
from jitgrad.ir.poly import INT, Poly, size_of
from jitgrad.ir.printer import Names
from jitgrad.ir.values import Atom, Var, in_order, variables_in
from jitgrad.ops.buffers import ALLOCATE, GROW, is_on_stack
from jitgrad.ops.random import routine_for

WORD, FUEL = Var(INT), Var(INT, name="fuel", is_buffer=True)
# A function with more loops and branches than this hands them out to others, or its compile time grows as their square.
MOST_REGIONS = 150


@dataclass(frozen=True)
class Function:
    """A `packed` function is called as (address of its other arguments, chunk, workspace)."""

    name: str
    params: Sequence[Var]
    packed: bool = False


@dataclass
class Source:
    text: str = ""
    functions: list[Function] = field(default_factory=list)
    alias_classes: dict[Var, int] = field(default_factory=dict)  # Buffers of different classes never overlap.
    workspace_words: int = 0
    workspace_copies: int = 1
    lines: dict[int, Location | None] = field(default_factory=dict)  # The user's line, by allocation ID.


def _alias_classes(body: Block) -> dict[Var, int]:
    """The classes of small local arrays are odd."""
    buffers = [var for var in body.params if var.is_buffer]
    for node in walk(body.nodes):
        buffers += [
            var for var in (*node.outputs, *(p for block in node.blocks for p in block.params)) if var.is_buffer
        ]
    classes = {buffer: number for number, buffer in enumerate(buffers)}
    for node in walk(body.nodes):
        for var, sources in region_flows(node) if node.blocks else ():
            if var.is_buffer:
                merged = {classes[buffer] for buffer in (var, *sources)}
                classes = {b: min(merged) if number in merged else number for b, number in classes.items()}
    stacked = {classes[node.outputs[0]] for node in walk(body.nodes) if node.op is ALLOCATE and is_on_stack(node)}
    return {buffer: 2 * number + (number in stacked) for buffer, number in classes.items()}


class _KernelEmitter(Emitter):
    uses_chunks = in_chunk = is_crowded = False

    def __init__(self, program: Program, reserved: Sequence[str], numbered: list[Var] | None) -> None:
        body, self.numbered = program.body, numbered
        self.written = [body.params[k] for k in program.write_backs]
        super().__init__(
            program, [*reserved, "WORKSPACE_SIZE", "chunk", "work", "results", "kernel", "status", "range"]
        )
        self.names(FUEL)
        self.function_names = Names()  # No variable's name starts with an underscore.
        self.source = Source(alias_classes=_alias_classes(body) | {FUEL: 1})
        self.slots: dict[Var | int, int] = {}  # By buffer, or by the number of a shared storage.
        self.heap_arguments: dict[Var, str] = {}
        self.draws = any(node.op.name == "fill_random" for node in walk(body.nodes))
        known = {param for param in body.params if not param.is_buffer}
        # NumPy allocates the results whose shapes are known on entry; the rest are copied out afterwards.
        self.outputs = [r for r in body.results if getattr(r, "is_buffer", False) and variables_in(r.shape) <= known]

    def allocate(self, node: Node) -> str:
        (buffer,) = node.outputs
        kind = f"{buffer.dtype.name}, {self.source.alias_classes[buffer]}"
        if buffer in self.outputs:
            return ""
        if is_on_stack(node):
            return f"stack({kind}, {size_of(buffer.shape).constant})"
        new_slot = layout.HEADER_WORDS + layout.SLOT_WORDS * len(self.slots)
        slot = self.slots.setdefault(storage := node.attrs.get("storage", buffer), new_slot)
        allocation_id = len(self.source.lines) + 1
        self.source.lines[allocation_id] = node.location
        self.heap_arguments[buffer] = f"work, {slot}, {allocation_id}"
        if storage is not buffer:  # LLVM must not reorder accesses to buffers that share memory.
            self.write("memory_barrier()")
        return f"heap({kind}, {self.heap_arguments[buffer]}, {self.as_tuple(buffer.shape)})"

    def grow(self, buffer: Var, rows: Atom) -> str:
        name = self.names(buffer)
        return f"{name} = grow({name}, {self.heap_arguments[buffer]}, {self.as_tuple((rows, *buffer.shape[1:]))})"

    def tape_budget(self) -> str:
        return f"peek(peek(work, {layout.OWNER}), {layout.BUDGET})"

    def threads(self) -> str:
        """The arguments with which a routine can share out its work. A size of 0 says that it must not."""
        self.uses_chunks = True
        return f"work, {'0' if self.in_chunk else 'WORKSPACE_SIZE'}"

    def gemm(self, extents: Sequence[Atom], matrices: Sequence[tuple[Var, Atom, Atom, bool]], adds: bool) -> str:
        operands = self.listed([*extents, *(atom for matrix in matrices for atom in matrix[:3])])
        self.uses_chunks = True
        return f"gemm(work, WORKSPACE_SIZE, {matrices[0][3]}, {matrices[1][3]}, {adds}, {operands})"

    def fail(self, code: int, values: Sequence[Atom]) -> str:
        return f"return fail(work, {code}, {self.as_tuple(values[: layout.FAILURE_END - 1])})"

    def fill_random(self, kind: str, lease: Atom, bounds: Sequence[Poly], buffer: Var) -> str:
        held, routine, operands = self.expression(lease), routine_for(kind, buffer.dtype), [size_of(buffer.shape)]
        if bounds:
            operands = [bounds[0], bounds[1] - bounds[0], *operands, Poly.of(int(kind == "masked"))]
        self.write(f"if peek(work, {layout.LEASE}) != {held}:")
        self.write(f"    if switch_lease(work, {held}) == 0: return {layout.PYTHON_ERROR}")
        return f"fill_random('{routine}', peek(work, {layout.LEASED_BITS}), {self.listed([*operands, buffer])})"

    def end_lease(self) -> None:
        if self.draws:
            self.write("switch_lease(work, 0)")

    def call_host(self, function: Atom, operands: Sequence[Atom], targets: Sequence[Var]) -> str:
        self.end_lease()
        words = [str(len(operands)), str(len(targets))]
        for x in operands:
            words += [f"symbol('dtype_{x.dtype.name}')", str(len(x.shape)), self.listed([x, *x.shape])]
        words += [self.listed([x, size_of(x.shape) * x.dtype.itemsize]) for x in targets]
        return (
            f"if call_host({self.expression(function)}, spill(({', '.join(words)}))) == 0: return {layout.PYTHON_ERROR}"
        )

    def start_iteration(self, loop: Loop) -> None:
        if (steps := steps_in_iteration(loop)) != 0:
            self.write(f"spend(work, fuel, {self.expression(steps)})")

    def end_iteration(self, loop: Loop) -> None:
        if self.numbered is not None:
            self.numbered.append(loop.index)
            self.write(f"numbered_loop({len(self.numbered) - 1})")
        super().end_iteration(loop)

    def name_for(self, node: Node | Loop) -> str:
        """For a function that is cut out of the kernel."""
        place = node.location
        return self.function_names.new(f"_{place.stage}_line_{place.line}" if place else "_part")

    def parallel_loop(self, loop: Loop, body: Block) -> None:
        captured, name = _captured(body.free), self.name_for(loop)
        self.uses_chunks = self.in_chunk = True
        self.names.given[loop.index] = "chunk"
        with self.function(name, ["chunk", "work", *map(self.names, captured)]):
            self.body(body.nodes)
            self.write("return 0")
        self.source.functions.append(Function(name, [WORD, WORD, *captured], packed=True))
        self.in_chunk = False
        arguments = f"'{name}', {self.expression(loop.head)}, work, WORKSPACE_SIZE, {self.as_tuple(captured)}"
        self.call(f"in_chunks({arguments})", loop)

    def takes_text(self, node: Node) -> bool:
        return not node.blocks if self.is_crowded else super().takes_text(node)

    def region(self, node: Node) -> None:
        if not self.is_crowded or not _can_stand_alone(node):
            return super().region(node)
        captured, name = [FUEL, *_captured(node.free)], self.name_for(node)
        with self.function(name, params := ["work", *map(self.names, captured)]):
            self.is_crowded = False
            super().region(node)
            self.is_crowded = True
            self.write("return 0")
        self.source.functions.append(Function(name, [WORD, *captured]))
        self.call(f"{name}({', '.join(params)})", node)

    def call(self, text: str, node: Node | Loop) -> None:
        self.write(f"status = {text}{self.comment(node)}")
        self.write("if status != 0: return status")

    def body(self, nodes: Sequence[Node], is_kernel: bool = False) -> None:
        inner = list(walk(nodes))
        outer, self.is_crowded = self.is_crowded, sum(bool(node.blocks) for node in inner) > MOST_REGIONS
        if self.is_crowded or any(steps_in_iteration(Loop.of(node)) != 0 for node in inner if is_loop(node)):
            self.write("fuel = full_tank()")
        quiet = next((k for k, node in enumerate(nodes) if is_kernel and _acts(node, self.written)), len(nodes))
        self.statements(nodes[:quiet])
        if nodes[quiet:]:
            self.write(f"poke(work, {layout.ACTED}, 1)")
            self.statements(nodes[quiet:])
        self.is_crowded = outer

    def kernel(self, body: Block) -> None:
        params = [*body.params, *self.outputs]
        with self.function("kernel", ["work", "results", *map(self.names, params)]):
            self.body(body.nodes, is_kernel=True)
            for word, part in enumerate(part for x in body.results for part in entries.reported(x, self.outputs)):
                self.write(f"poke(results, {word}, {self.expression(part)})")
            self.write("return 0")
        self.source.functions.append(Function("kernel", [WORD, WORD, *params]))


def _acts(node: Node, params: Sequence[Var]) -> bool:
    """Whether the caller could tell that it has run, for a program that writes to these parameters."""
    return node.is_ordered or (node.has_effect and node.op is not CHECK and not node.free.isdisjoint(params))


def _captured(free: frozenset[Var]) -> list[Var]:
    return in_order(free | variables_in(extent for var in free for extent in var.shape[1:]))


def _can_stand_alone(node: Node) -> bool:
    """Whether it gives no values, takes no vectors, and moves no buffer that it is given."""
    inner = list(walk([node]))
    if node.outputs or node.attrs.get("schedule") == "parallel" or sum(bool(n.blocks) for n in inner) > MOST_REGIONS:
        return False
    is_plain = all(var.is_buffer or not var.shape for var in node.free)
    return is_plain and not any(n.op is GROW and n.inputs[0] in node.free for n in inner)


def generate(
    program: Program, interface: Interface, reserved: Sequence[str], numbered: list[Var] | None = None
) -> Source:
    """If `numbered` is given, it gets the index of each loop, and LLVM's form of the loop has its position there."""
    emitter = _KernelEmitter(program, [*reserved, *entries.RESERVED_NAMES], numbered)
    emitter.kernel(program.body)
    source = emitter.source
    source.functions.append(Function("entry", [WORD] * entries.write_entry(emitter, program, interface)))
    source.workspace_words = -(-(layout.HEADER_WORDS + layout.SLOT_WORDS * len(emitter.slots)) // 8) * 8
    source.workspace_copies = 1 + layout.CHUNK_LIMIT * emitter.uses_chunks
    source.text = "\n\n\n".join([f"WORKSPACE_SIZE = {source.workspace_words}", *emitter.definitions]) + "\n"
    return source
