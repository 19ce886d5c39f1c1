"""Say in words what the compiler has made of a function: its loops, its tapes and its guards."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from jitgrad.errors import Location
from jitgrad.ir.control import FOR, Loop, is_loop
from jitgrad.ir.interface import Guard
from jitgrad.ir.nodes import LEAST_EXTENT, Node, Program, defined_by, walk
from jitgrad.ir.poly import INT, Poly, size_of
from jitgrad.ir.printer import origin
from jitgrad.ir.values import Var, variable_of
from jitgrad.ops.arithmetic import named
from jitgrad.ops.buffers import ALLOCATE, CHUNK_COUNT, TAPE, TAPE_BUDGET, is_on_stack
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.lanes import LaneAccess
from jitgrad.ops.lapack import LAPACK
from jitgrad.ops.libraries import LIBRARY_CALL
from jitgrad.ops.products import GEMM
from jitgrad.ops.routines import Routine
from jitgrad.tracing.trace import Trace


class Report(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(numbers: Iterable[int]) -> str:
    """With runs shortened, as in 3, 5-7."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _is_over_chunks(loop: Node) -> bool:
    return any(defined_by(leaf, CHUNK_COUNT) for leaf in loop.inputs[0].leaves)


def _own_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """Those in branches too, but not those in loops."""
    for node in nodes:
        yield node
        for block in () if is_loop(node) else node.blocks:
            yield from _own_nodes(block.nodes)


@dataclass(frozen=True)
class _Explainer:
    program: Program
    example: dict[Var, Any]  # The integers that follow from the traced call's.
    widths: dict[Var, int]  # By a loop's index, how many elements LLVM's form of it takes at a time.
    is_on_gpu: bool

    def value(self, p: Poly) -> int | None:
        return max(int(p.evaluate(self.example)), 0) if p.leaves <= self.example.keys() else None

    def place(self, node: Node) -> str:
        return origin(node.location, self.program.name) if node.location else "no line"

    def loops(self, nodes: Sequence[Node]) -> Iterator[str]:
        for node in _own_nodes(nodes):
            if node.op is FOR and node.attrs.get("schedule") != "parallel" and _is_over_chunks(node):
                yield f"{self.place(node)}: combines the threads' results"
            elif is_loop(node):
                facts = [self.extent(Loop.of(node)), *self.fusion(node), *self.vectors(Loop.of(node))]
                yield f"{self.place(node)}: {'; '.join(facts)}"
                yield from (f"  {line}" for line in self.loops(node.blocks[0].nodes))
            elif node.op is GEMM:
                yield f"{self.place(node)}: a matrix product, by BLAS"
            elif isinstance(node.op, Routine) or node.op in (LAPACK, LIBRARY_CALL):
                yield f"{self.place(node)}: a call of {node.attrs.get('routine', node.op.name)}"

    def extent(self, loop: Loop) -> str:
        if loop.trips:
            return "a while loop"
        if loop.schedule != "parallel":
            count = self.value(loop.head)
            return "a loop" if count is None else f"a loop of {count:,}"
        if self.is_on_gpu:
            return "a kernel of one thread" if loop.head == 1 else "a kernel on a grid of threads"
        counting = defined_by(variable_of(loop.head), CHUNK_COUNT)
        most = self.value(counting.inputs[0]) if counting else None
        if most is None:
            return "threaded when there is enough work"
        return "threaded" if most > 1 else "threaded for larger inputs, but not for these"

    def fusion(self, node: Node) -> list[str]:
        operations = [n for n in _own_nodes(node.blocks[0].nodes) if isinstance(n.op, Elementwise)]
        places = [n.location for n in operations if n.op is not named and n.location]
        groups: dict[Location, set[int]] = defaultdict(set)
        for place in places:
            groups[place._replace(line=0)].add(place.line)
        texts = (
            origin(group, self.program.name).replace("line 0", f"line{'s' * (len(lines) > 1)} {_listed(lines)}")
            for group, lines in sorted(groups.items(), key=lambda pair: pair[0].stage != "forward")
        )
        return [f"fuses {len(places)} operations of {' and '.join(texts)}"] * (len(places) > 1)

    def vectors(self, loop: Loop) -> list[str]:
        lanes = [n.attrs["shape"][0] for n in _own_nodes(loop.nodes) if isinstance(n.op, LaneAccess)]
        if lanes:
            return [f"vectorised, {lanes[0]} lanes"]
        if self.is_on_gpu or any(map(is_loop, walk(loop.nodes))):
            return []
        if loop.index not in self.widths:
            return ["unrolled, or made a block copy"]
        return [f"vectorised, {self.widths[loop.index]} lanes" if self.widths[loop.index] > 1 else "not vectorised"]

    def size(self, allocation: Node) -> int | None:
        """In bytes. For a tape that grows, those of one step."""
        (buffer,) = allocation.outputs
        count = self.value(size_of(buffer.shape[bool(allocation.attrs.get("growable")) :]))
        return count and count * buffer.dtype.itemsize

    def total(self, allocations: Sequence[Node]) -> str:
        by_storage = defaultdict(list)
        for node in allocations:
            by_storage[node.attrs.get("storage", node)].append(None if node.attrs.get("growable") else self.size(node))
        sizes = [None if None in group else max(filter(None, group), default=0) for group in by_storage.values()]
        if None not in sizes:
            return _counted(sum(filter(None, sizes)), "byte")
        return f"{_counted(sum(filter(None, sizes)), 'byte')} and more" if any(sizes) else "as long as the data make it"

    def tape(self, node: Node) -> str:
        (buffer,), size = node.outputs, self.size(node)
        name = buffer.name.removesuffix(TAPE).rstrip("_")
        what = re.sub(r"^line_(\d+)$", r"a value of line \1", name or "a value")
        shape = ", ".join(f"{self.value(extent) or '?'}" for extent in buffer.shape)
        each = " for each row" * bool(node.attrs.get("growable"))
        amount = "" if size is None else f", {_counted(size, 'byte')}{each}"
        return f"{self.place(node)}: {f'`{name}`' if what == name else what}, {buffer.dtype}[{shape}]{amount}"

    def memory(self) -> Iterator[str]:
        nodes = list(walk(self.program.body.nodes))
        used = {var for node in nodes for var in node.free}
        allocations = [n for n in nodes if n.op is ALLOCATE and n.outputs[0] not in self.program.body.results]
        allocations = [n for n in allocations if n.outputs[0] in used]  # Not those that only reserve memory.
        tapes = [n for n in allocations if n.outputs[0].name.endswith(TAPE)]
        yield f"Tape: {self.total(tapes) if tapes else 'none'}"
        if any(node.op is TAPE_BUDGET for node in nodes):
            yield "  Loops are reversed in segments, to keep within memory_limit."
        yield from (f"  {self.tape(node)}" for node in tapes)
        yield f"Other working memory: {self.total([n for n in allocations if n not in tapes and not is_on_stack(n)])}"


def _integers(traced: Trace, program: Program) -> dict[Var, Any]:
    """Sizes are those of one thread that does all the work, in the first of any tiles."""
    interface = traced.interface
    given = interface.symbols([known.example for known in traced.outside.inputs])
    pairs = zip(program.body.params, [*interface.extents, *(port.var for port in interface.inputs)], strict=True)
    found = {param: int(given[var]) for param, var in pairs if param.dtype == INT and not param.is_buffer}
    for node in walk(program.body.nodes):
        if node.op is CHUNK_COUNT:
            found[node.outputs[0]] = 1
        elif node.op is FOR and node.blocks[0].params[0].name in ("chunk", "turn", "tile", "block"):
            found[node.blocks[0].params[0]] = 0
        elif node.op is named and isinstance(node.inputs[0], Poly) and node.inputs[0].leaves <= found.keys():
            found[node.outputs[0]] = int(node.inputs[0].evaluate(found))
    return found


def _shown(thing: Any) -> str:
    return getattr(thing, "__name__", None) or ("globals()" if type(thing) is dict else reprlib.repr(thing))


def _guards(traced: Trace) -> Iterator[str]:
    outside, interface = traced.outside, traced.interface
    for known in (known for known in outside.inputs if known.kind != "object" and known.source not in outside.objects):
        shape = ", ".join(":" if extent.constant is None else str(extent) for extent in known.var.shape)
        kind = f"{known.var.dtype}[{shape}]" if known.kind == "array" else type(known.example).__name__
        yield f"{outside.labels.get(known.source, known.var.name)} has the type {kind}"
    implied = {Guard(Poly.of(extent) - LEAST_EXTENT, ">=") for extent in interface.extents}
    yield from [f"each length marked : is at least {LEAST_EXTENT}"] * bool(implied)
    yield from (guard.format(interface.spelt) for guard in interface.guards if guard not in implied)
    words = {name: _shown(thing) for name, thing in outside.objects.items()} | outside.labels
    for name, expression in outside.steps:
        expression = re.sub(r"(?<!\)) is c\d+$", " is the same object", expression)
        text = re.sub(r"(?<![\w.])[act]\d+\b", lambda found: words.get(found[0], found[0]), expression)
        if name:
            words.setdefault(name, text)
        else:
            yield "no keywords are passed" if text == "not kwargs" else text


def explain(traced: Trace, program: Program, widths: dict[Var, int]) -> Report:
    """`program` is the optimised one."""
    explainer = _Explainer(program, _integers(traced, program), widths, traced.device == "cuda")
    loops = [f"  {line}" for line in explainer.loops(program.body.nodes)]
    guards = [f"  {line}" for line in _guards(traced)]
    lines = ["Loops:" if loops else "Loops: none", *loops, *explainer.memory(), "Guards, all checked in each call:"]
    return Report("\n".join([*lines, *guards]))
