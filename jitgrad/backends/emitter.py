"""Write a lowered program as Python source for Numba. Each primitive supplies its own expression."""

import math
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

from jitgrad.ir.control import IF, Loop, is_loop
from jitgrad.ir.nodes import Block, Node, Primitive, Program, walk
from jitgrad.ir.poly import AXES, ZERO, Poly, at, flat_position
from jitgrad.ir.printer import Names, origin
from jitgrad.ir.values import BOOL, Atom, Const, Var, use, variables_in
from jitgrad.ops.buffers import ALLOCATE, LOAD, STORE
from jitgrad.ops.elementwise import Elementwise
from jitgrad.ops.lanes import ADD_LANES

MAX_INLINE_WIDTH = 60
_PRODUCTS, _SUMS = {"*", "/", "//", "%"}, {"+", "-"}
# For each operator, those that need no brackets in its left and in its right operand.
_TIGHTER = {
    **dict.fromkeys(("*", "/"), ({"*", "/"}, set())),
    **dict.fromkeys(_SUMS, (_PRODUCTS | _SUMS, _PRODUCTS)),
    **dict.fromkeys(("<", "<=", "==", "!=", ">=", ">"), (_PRODUCTS | _SUMS, _PRODUCTS | _SUMS)),
}


def _width(text: str) -> int:
    """A number counts as one character, so that sizes do not change the layout."""
    return len(re.sub(r"\d+", "0", text))


def _default_name(node: Node) -> str:
    if node.op is ALLOCATE:
        return "temp" if node.outputs[0].shape else "total"
    return node.inputs[0].name + "_item" * bool(node.inputs[1:]) if node.op is LOAD and node.inputs[0].name else ""


class Emitter:
    """A back end adds `fail`, `parallel_loop`, and what its primitives' `source` asks for, such as `allocate`."""

    def __init__(self, program: Program, reserved: Iterable[str]) -> None:
        body, self.home, self.names = program.body, program.name, Names(reserved)
        self.definitions: list[str] = []
        self.lines: list[str] = []
        self.depth = self.loop_depth = 0
        self.origin = ""  # As the last comment gave it.
        self.spare_indices: dict[str, list[str]] = defaultdict(list)  # The names that finished loops have left.
        self.inlined: dict[Var, str] = {}
        self.uses: Counter[Var] = Counter()
        for node in walk(body.nodes):
            operands = [*node.inputs, *(result for block in node.blocks for result in block.results)]
            self.uses.update(var for atom in operands for var in variables_in([atom]))
        self.uses.update(variables_in(body.results))

    def write(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.write(header)
        self.depth, length = self.depth + 1, len(self.lines)
        yield
        if len(self.lines) == length:
            self.write("pass")
        self.depth -= 1

    @contextmanager
    def apart(self, depth: int = 0) -> Iterator[list[str]]:
        """Write some lines that are not part of the current function."""
        outer = self.lines, self.depth, self.origin
        self.lines, self.depth, self.origin = [], depth, ""
        yield self.lines
        self.lines, self.depth, self.origin = outer

    @contextmanager
    def function(self, name: str, params: Iterable[str]) -> Iterator[None]:
        """The names that are first given within it are free again afterwards."""
        header, spare = f"def {name}({', '.join(params)}):", self.spare_indices
        self.spare_indices = defaultdict(list)
        with self.names.scope(), self.apart() as lines, self.indented(header):
            yield
        self.spare_indices = spare
        self.definitions.append("\n".join(lines))

    def expression(self, atom: Atom) -> str:
        if isinstance(atom, Poly):
            wrapped = Poly({m: (c + 2**63) % 2**64 - 2**63 for m, c in atom.terms.items()})
            return wrapped.format(self.names)
        if not isinstance(atom, Const):
            return self.inlined.get(atom) or self.names(atom)
        value = atom.value.item()
        text = repr(value) if math.isfinite(value) or math.isnan(value) else "-" * (value < 0) + "inf"
        return text if atom.dtype.name in ("float64", "bool") else f"{atom.dtype.name}({text})"

    def operand(self, atom: Atom, tighter: Container[str] = ()) -> str:
        """The expression, in brackets unless it is a name, a call, an element, or only has `tighter` operators."""
        bare = text = self.expression(atom)
        while (shorter := re.sub(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", "", bare)) != bare:
            bare = shorter
        words = bare.split(" ")
        is_tight = all(re.fullmatch(r"[\w.]*", word) for word in words[::2]) and all(w in tighter for w in words[1::2])
        return text if is_tight else f"({text})"

    def listed(self, atoms: Iterable[Atom]) -> str:
        return ", ".join(map(self.expression, atoms))

    def as_tuple(self, atoms: Sequence[Atom]) -> str:
        return f"({self.listed(atoms)}{',' * (len(atoms) == 1)})"

    def scalar_operation(self, template: str, node: Node) -> str:
        is_enclosed = template.endswith(")") or template == "{0}"
        if tighter := _TIGHTER.get(template.removeprefix("{0} ").removesuffix(" {1}")):
            text = template.format(*map(self.operand, node.inputs, tighter, strict=False))
        else:
            text = template.format(*map(self.expression if is_enclosed else self.operand, node.inputs))
        dtype = node.outputs[0].dtype
        is_narrow = dtype.kind in "iu" and dtype.name != "int64"  # Numba widens such scalars to 64 bits.
        return f"{dtype.name}({text})" if is_narrow and not node.outputs[0].shape else text

    def over_lanes(self, p: Poly, width: Poly) -> str:
        """The vector of a polynomial's values at each lane `@0`."""
        return self.expression(p).replace("[@0]", "").replace("@0", f"lane_numbers({width})")

    def lane_access(self, node: Node, coordinates: Sequence[Poly]) -> str:
        (buffer, mask, *rest), (width,) = node.inputs, node.attrs["shape"]
        offset = flat_position(coordinates, buffer.shape)
        start, stride = at([offset], [ZERO])[0], offset.slope(AXES[0])
        if stride is not None and node.op is not ADD_LANES:
            place = self.expression(start) if stride == 1 else self.as_tuple([start, stride])
        else:
            place = (
                f"in_every_lane({self.expression(offset)}, {width})" if stride == 0 else self.over_lanes(offset, width)
            )
        return f"{node.op}({self.names(buffer)}, {place}, {self.listed([mask, width if node.outputs else rest[0]])})"

    def element(self, buffer: Var, coordinates: Sequence[Poly]) -> str:
        return f"{self.names(buffer)}[{self.expression(flat_position(coordinates, buffer.shape))}]"

    def store(self, buffer: Var, coordinates: Sequence[Poly], value: Atom, combine: Primitive | None) -> str:
        target, text = self.element(buffer, coordinates), self.expression(value)
        if combine is None:
            return f"{target} = {text}"
        if combine.name == "add" and coordinates:
            return f"{target} += {text}"
        return f"{target} = {'add_unordered' if combine.name == 'add' else combine.name}({target}, {text})"

    def check(self, condition: Atom, code: int, values: Sequence[Atom]) -> str:
        return f"if not {self.operand(condition)}: {self.fail(code, values)}"

    def fail(self, code: int, values: Sequence[Atom]) -> str:
        raise NotImplementedError

    def parallel_loop(self, loop: Loop, body: Block) -> None:
        raise NotImplementedError

    def assign(self, variables: Sequence[Var], atoms: Sequence[Atom]) -> None:
        pairs = [(var, atom) for var, atom in zip(variables, atoms, strict=False) if use(var) != atom]
        targets = [self.names(var) for var, _ in pairs]
        values = [self.expression(atom) for _, atom in pairs]
        if any(set(targets[:k]) & set(re.findall(r"\w+", value)) for k, value in enumerate(values)):
            self.write(f"{', '.join(targets)} = {', '.join(values)}")
        else:
            for target, value in zip(targets, values, strict=True):
                self.write(f"{target} = {value}")

    def statements(self, nodes: Sequence[Node]) -> None:
        # A value with one use is written into that use, unless a store or a region comes between.
        barriers = [k for k, node in enumerate(nodes) if node.blocks or node.has_effect]
        user = {x: k for k, node in enumerate(nodes) if self.takes_text(node) for x in node.inputs}

        makers: dict[Var, Node] = {}  # Of the values that are inlined.

        def is_used_at_once(out: Var, k: int) -> bool:
            return self.uses[out] == 1 and out in user and bisect(barriers, k) == bisect(barriers, user[out] - 1)

        for k, node in enumerate(nodes):
            if node.blocks:
                self.region(node)
            elif text := node.op.source(node, self):
                out = node.outputs[0] if node.outputs else None
                is_simple = (isinstance(node.op, Elementwise) or node.op is LOAD) and _width(text) <= MAX_INLINE_WIDTH
                if out and is_simple and is_used_at_once(out, k):
                    self.inlined[out], makers[out] = text, node
                    continue
                maker = makers.get(node.inputs[1], node) if node.op is STORE else node
                self.write((f"{self.names(out, _default_name(node))} = {text}" if out else text) + self.comment(maker))

    def takes_text(self, node: Node) -> bool:
        """Whether its operands can be written into it as expressions."""
        return not is_loop(node)

    def region(self, node: Node) -> None:
        if node.op is IF:
            self.branch(node)
        elif (loop := Loop.of(node)).schedule == "parallel":
            self.parallel_loop(loop, node.blocks[0])
        else:
            with self.counting(loop):
                self.loop(loop)

    def comment(self, node: Node | Loop) -> str:
        previous, self.origin = self.origin, origin(node.location, self.home) if node.location else ""
        return f"  # {self.origin}" if self.origin not in ("", previous) else ""

    def branch(self, node: Node) -> None:
        headers = f"if {self.expression(node.inputs[0])}:{self.comment(node)}", "else:"
        for header, arm in zip(headers, node.blocks, strict=True):
            if header != "else:" or arm.nodes or arm.results:
                with self.indented(header):
                    self.statements(arm.nodes)
                    self.assign(node.outputs, arm.results)

    @contextmanager
    def counting(self, loop: Loop) -> Iterator[None]:
        """One `for` after another uses the same name for its index."""
        stem = "ijk"[min(self.loop_depth, 2)] if loop.index.name in ("", *"ijk") else loop.index.name
        spare = self.spare_indices[stem]
        self.names.given[loop.index] = spare.pop() if spare else self.names(Var(loop.index.dtype, name=stem))
        self.loop_depth += 1
        yield
        self.loop_depth -= 1
        if not loop.trips:
            spare.append(self.names(loop.index))

    def end_iteration(self, loop: Loop) -> None:
        if loop.schedule:
            self.write(f"{loop.schedule}_loop()")

    def start_iteration(self, loop: Loop) -> None:
        """A back end may write what comes first in a loop's body."""

    def loop(self, loop: Loop) -> None:
        if loop.trips:
            going = Var(BOOL, name="going")
            carries, nexts = [*loop.carries, going, loop.index], [*loop.nexts, loop.again, use(loop.index) + 1]
            self.assign(carries, [*loop.inits, loop.head, Poly.of(0)])
            header = f"while {self.names(going)}:"
        else:
            carries, nexts = list(loop.carries), list(loop.nexts)
            self.assign(carries, loop.inits)
            header = f"for {self.names(loop.index)} in range({self.expression(loop.head)}):"
        with self.indented(header + self.comment(loop)):
            self.start_iteration(loop)
            self.statements(loop.nodes)
            self.assign(carries, nexts)
            self.end_iteration(loop)
        # The loop's own variables go on to hold its results.
        for final, carry in zip([*loop.finals, loop.trips], [*loop.carries, loop.index], strict=True):
            if final:
                self.names.given[final] = self.names(carry)
