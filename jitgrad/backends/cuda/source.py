"""Source for a GPU: a kernel for each launch, and plain Python for the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jitgrad.backends.cuda import scalars
from jitgrad.backends.emitter import Emitter
from jitgrad.errors import Location, TraceError, locate
from jitgrad.ir.control import CHECK, MAX_REPORTED_VALUES, Loop
from jitgrad.ir.dataflow import region_flows
from jitgrad.ir.interface import Interface
from jitgrad.ir.nodes import Block, Node, Primitive, Program, walk
from jitgrad.ir.poly import INT, Poly, flat_position, size_of
from jitgrad.ir.values import Atom, Var, in_order, variables_in
from jitgrad.ops.buffers import ALLOCATE, is_on_stack
from jitgrad.ops.lapack import LAPACK
from jitgrad.ops.routines import Routine
from jitgrad.ops.special import Special

BLOCK_SIZE = 256
_OWN_NAMES = "call status thread lane half budget cuda start run range len"


class Type(NamedTuple):
    dtype: str
    is_buffer: bool

    @staticmethod
    def of(var: Var) -> Type:
        return Type(var.dtype.name, var.is_buffer)


@dataclass
class Source:
    """`start` and `run` take the program's parameters. `start` gives None if a guard fails, or else the types of
    the results that `run` takes next. `run` gives each result as a buffer and a shape."""

    text: str = ""
    kernels: dict[str, list[Type]] = field(default_factory=dict)
    params: list[Type] = field(default_factory=list)
    write_backs: Sequence[int] = ()
    paired: Sequence[int] = ()
    can_fail: bool = False  # Within a kernel.
    can_outgrow: bool = False
    lines: dict[int, Location | None] = field(default_factory=dict)  # The user's line for each slot.


def _refuse(what: str, node: Node) -> BaseException:
    remedy = 'Compute it outside and pass the result in, or use device="cpu".'
    return locate(TraceError(f"{what} cannot run on a GPU.", remedy), node.location)


def _require_support(body: Block) -> None:
    for node in walk(body.nodes):
        if node.op is LAPACK:
            raise _refuse(f"LAPACK's `{node.attrs['routine']}`, which this line needs,", node)
        if isinstance(node.op, Routine):
            raise _refuse("a cosine or sine transform", node)
        for inner in walk([node]) if node.attrs.get("schedule") == "parallel" else ():
            if isinstance(inner.op, Special) and inner.op.name not in scalars.FROM_LIBDEVICE:
                raise _refuse(f"`scipy.special.{inner.op.name}`, which this line or its derivative needs,", inner)


@dataclass
class _Launch:
    """A kernel that is being written."""

    known: set[Var]  # To the host.
    threads: Poly
    own: set[Var]  # Buffers that each thread has one of. The threads' elements are interleaved.
    added: dict[str, tuple[Type, str]] = field(default_factory=dict)  # More parameters, and the host's values for them.
    shared: dict[str, str] = field(default_factory=dict)  # Arrays of the block, by dtype.


class _CudaEmitter(Emitter):
    def __init__(self, program: Program) -> None:
        body = program.body
        super().__init__(program, [*scalars.NAMES, *_OWN_NAMES.split()])
        self.source = Source(
            params=list(map(Type.of, body.params)), write_backs=program.write_backs, paired=program.paired
        )
        self.launch: _Launch | None = None
        self.slots: dict[Var, int] = {}
        self.rooms: dict[Var, str] = {}
        known = {param for param in body.params if not param.is_buffer}
        self.outputs = [r for r in body.results if variables_in(r.shape) <= known]
        launches = [node for node in walk(body.nodes) if node.attrs.get("schedule") == "parallel"]
        self.source.can_fail = any(map(_can_fail, launches))

    def shaped(self, atoms: Sequence[Atom]) -> str:
        """A list of scalars, and of pairs of a buffer and its shape."""
        pairs = ((self.expression(x), getattr(x, "is_buffer", False) and self.as_tuple(x.shape)) for x in atoms)
        return f"[{', '.join(f'({name}, {shape})' if shape else name for name, shape in pairs)}]"

    def slot(self, node: Node) -> int:
        slot = self.slots[node.outputs[0]] = len(self.slots)
        self.source.lines[slot] = node.location
        return slot

    def parameter(self, stem: str, kind: Type, value: str) -> str:
        assert self.launch
        self.launch.added[name := self.names.new(stem)] = kind, value
        return name

    def allocate(self, node: Node) -> str:
        (buffer,), launch, size = node.outputs, self.launch, size_of(node.outputs[0].shape)
        dtype, is_growable = buffer.dtype.name, node.attrs.get("growable")
        if launch is None:
            if buffer in self.outputs:
                return ""
            slot = self.slot(node)
            extents = f"(call.room({slot}),)" if is_growable else self.as_tuple(buffer.shape)
            return f"call.allocate({slot}, '{dtype}', {extents})"
        if buffer not in launch.own:
            return f"cuda.local.array({max(size.constant or 1, 1)}, {dtype})"
        slot, is_known = self.slot(node), not is_growable and size.leaves <= launch.known
        room = self.expression(size) if is_known else f"call.room({slot})"
        if not is_known:
            self.rooms[buffer] = self.parameter("room", Type("int64", False), room)
            if not is_growable:
                self.write(self.require_room(buffer, size))
        whole = f"call.allocate({slot}, '{dtype}', ({room}, {self.expression(launch.threads)}))"
        return f"shifted({self.parameter('pool', Type.of(buffer), whole)}, thread)"

    def require_room(self, buffer: Var, size: Poly) -> str:
        self.source.can_outgrow = True
        report = f"fail(status, OUTGROWN, {self.as_tuple([size, Poly.of(self.slots[buffer])])})"
        return f"if {self.operand(size)} > {self.rooms[buffer]}: return {report}"

    def grow(self, buffer: Var, rows: Atom) -> str:
        name, size = self.names(buffer), rows * size_of(buffer.shape[1:])
        if self.launch is None:
            return f"{name} = call.grow({self.slots[buffer]}, {self.expression(size)})"
        if buffer in self.launch.known:
            self.rooms[buffer] = self.parameter("room", Type("int64", False), f"len({name})")
        return self.require_room(buffer, size)

    def tape_budget(self) -> str:
        return self.parameter("budget", Type("int64", False), "call.budget") if self.launch else "call.budget"

    def element(self, buffer: Var, coordinates: Sequence[Poly]) -> str:
        offset = flat_position(coordinates, buffer.shape)
        if self.launch is None:
            return f"call.fetch({self.names(buffer)})"
        if buffer in self.launch.own and self.launch.threads != 1:
            return f"{self.names(buffer)}[{self.operand(offset)} * {self.expression(self.launch.threads)}]"
        return super().element(buffer, coordinates)

    def store_atomic(self, buffer: Var, coordinates: Sequence[Poly], value: Atom | str, combine: Primitive) -> str:
        place = self.listed([buffer, flat_position(coordinates, buffer.shape)])
        return f"atomic_{combine.name}({place}, {value if isinstance(value, str) else self.expression(value)})"

    def store_for_block(self, buffer: Var, coordinates: Sequence[Poly], value: Atom, combine: Primitive) -> str:
        assert self.launch
        dtype, function = buffer.dtype.name, "add_unordered" if combine.name == "add" else combine.name
        parts = self.launch.shared[dtype] = self.launch.shared.get(dtype) or self.names.new("parts")
        self.write("lane, half = cuda.threadIdx.x, cuda.blockDim.x // 2")
        self.write(f"{parts}[lane] = {self.expression(value)}")
        with self.indented("while half > 0:"):
            self.write("cuda.syncthreads()")
            self.write(f"if lane < half: {parts}[lane] = {function}({parts}[lane], {parts}[lane + half])")
            self.write("half //= 2")
        self.write("cuda.syncthreads()")
        return f"if lane == 0: {self.store_atomic(buffer, coordinates, f'{parts}[0]', combine)}"

    def fail(self, code: int, values: Sequence[Atom]) -> str:
        report = f"{code}, {self.as_tuple(values[:MAX_REPORTED_VALUES])}"
        return f"return fail(status, {report})" if self.launch else f"call.fail({report})"

    def fill_random(self, kind: str, lease: Atom, bounds: Sequence[Poly], buffer: Var) -> str:
        return f"call.draw({kind!r}, {self.shaped([lease, *bounds, buffer])})"

    def call_host(self, function: Atom, operands: Sequence[Atom], targets: Sequence[Var]) -> str:
        return f"call.python({self.shaped([function, *operands])}, {self.shaped(targets)})"

    def parallel_loop(self, loop: Loop, body: Block) -> None:
        inner, name = list(walk(body.nodes)), self.names.new("kernel")
        free = body.free | variables_in([loop.head])
        captured = in_order(free | variables_in(n for var in free for n in var.shape[1:]))
        handed_on = {x for n in inner if n.blocks for v, xs in region_flows(n) if v.is_buffer for x in (v, *xs)}
        own = {n.outputs[0] for n in inner if n.op is ALLOCATE and not is_on_stack(n)} | handed_on.difference(captured)
        launch = self.launch = _Launch(set(captured), loop.head, own)
        self.names.given[loop.index] = "thread"
        with self.apart(depth=1) as lines:
            self.statements(body.nodes)
        params = {self.names(var): (Type.of(var), self.names(var)) for var in captured} | launch.added
        opening = [f"{parts} = cuda.shared.array({BLOCK_SIZE}, {dtype})" for dtype, parts in launch.shared.items()]
        opening += ["thread = int64(cuda.grid(1))"]
        if self.source.can_fail:  # What follows a failed check may rely on it.
            params["status"] = Type(INT.name, True), "call.status"
            opening += ["if status[0] != 0: return"]
        header = f"def {name}({', '.join(params)}):"
        self.definitions.append("\n".join([header, *(f"    {line}" for line in opening), *lines]))
        self.source.kernels[name] = [kind for kind, _ in params.values()]
        self.launch = None
        arguments = ", ".join([self.expression(loop.head), *(value for _, value in params.values())])
        self.write(f"call.launch('{name}', {arguments}){self.comment(loop)}")

    def host(self, body: Block, interface: Interface) -> None:
        for var, param in zip([*interface.extents, *(port.var for port in interface.inputs)], body.params, strict=True):
            self.names.given[var] = self.names(param)
        params = list(map(self.names, body.params))
        with self.function("run", ["call", *params, *map(self.names, self.outputs)]):
            self.statements(body.nodes)
            self.write(f"return {self.shaped(body.results)}")
        with self.function("start", params):
            for guard in interface.guards:
                self.write(f"if not {guard.format(self.names)}: return None")
            self.write(f"return [{', '.join(f'({x.dtype.name!r}, {self.as_tuple(x.shape)})' for x in self.outputs)}]")


def _can_fail(launch: Node) -> bool:
    inside = {var for node in walk([launch]) for block in node.blocks for var in block.defined}
    return any(
        node.op is CHECK or node.op.name == "grow" or (node.op is ALLOCATE and not inside.isdisjoint(node.free))
        for node in walk([launch])
    )


def generate(program: Program, interface: Interface) -> Source:
    _require_support(program.body)
    emitter = _CudaEmitter(program)
    emitter.host(program.body, interface)
    emitter.source.text = "\n\n\n".join(emitter.definitions) + "\n"
    return emitter.source
