"""A program's dataflow as a Graphviz graph. Variables have the names that they have in the listing.

Extents are left out, since nearly every operation depends on one. A store's arrow points at its buffer.
"""

import itertools
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jitgrad.errors import JitgradError, Location
from jitgrad.extras import require
from jitgrad.ir.control import IF, Loop, is_loop
from jitgrad.ir.nodes import Block, Node, Program
from jitgrad.ir.printer import Printer
from jitgrad.ir.values import Atom, Var, in_order, variables_in
from jitgrad.views.listings import Place
from jitgrad.views.text import as_markup

SIZE_LIMIT = 800  # Nodes and edges together. The time that `dot` takes grows much faster than they do.
LABEL_WIDTH = 44
# Opaque fills under black text, and grey lines, can be read on any background.
FILLS = {"forward": "#cfe3fa", "backward": "#fbd9b5", "tangent": "#d3edc9"}
_NEUTRAL, _GREY = "#e6e6e6", "#808080"
_FONT = {"fontname": "Courier", "fontsize": "10"}
# Without `nslimit`, the long edges from a forward pass to its backward pass take minutes to straighten.
_LAYOUT = {"nodesep": "0.2", "ranksep": "0.25", "nslimit": "2"}


def dataflow(program: Program, classes: Mapping[Place, str] | None = None) -> Any:
    """A `graphviz.Digraph`. In SVG, a node has the class that `classes` gives for its line."""
    return _Drawing(program, classes or {}).graph


def _literal(text: str) -> str:
    """`dot` reads entities, and after a backslash, escapes of its own."""
    return as_markup(text).replace("\\", "\\\\")


def _label(*lines: str) -> str:
    return "\\n".join(_literal(part) for line in lines for part in textwrap.wrap(line, LABEL_WIDTH, max_lines=3))


def _tooltip(location: Location | None) -> str:
    # A tooltip's escapes are read twice.
    return _literal(str(location)).replace("\\", "\\\\") if location else " "


class _Drawing:
    def __init__(self, program: Program, classes: Mapping[Place, str]) -> None:
        self.name, self.classes, body = program.name, classes, program.body
        self.graph = require("graphviz", extra="notebook").Digraph(
            graph_attr=_FONT | _LAYOUT | {"bgcolor": "transparent", "tooltip": " "},
            node_attr=_FONT | {"shape": "box", "color": _GREY, "height": "0.25", "margin": "0.08,0.04"},
            edge_attr={"color": _GREY, "arrowsize": "0.6", "tooltip": " "},
        )
        self.printer, self.numbers = Printer(program.name, canonical=False), itertools.count()
        self.makers: dict[Var, str] = {}
        inputs = body.params[program.extent_count :]
        extents = replace(body, params=inputs).free
        # Names are given in order of first use, so the listing has to come first.
        self.printer.declare(var for var in body.params if var in extents or var in inputs)
        list(self.printer.block(body, "return"))
        for param in inputs:
            self.variable(self.graph, param, None)
        self.block(self.graph, body)
        self.connect(body.results, self.box(self.graph, [f"return {self.printer.atoms(body.results)}"], None))

    def new_name(self) -> str:
        if (number := next(self.numbers)) >= SIZE_LIMIT:
            raise JitgradError(
                f"the graph of `{self.name}` has more than {SIZE_LIMIT:,} nodes and edges, "
                "which is too many to lay out; draw one of its parts"
            )
        return f"n{number}"

    def box(self, graph: Any, lines: Iterable[str], location: Location | None, style: str = "filled,rounded") -> str:
        name, fill = self.new_name(), FILLS[location.stage] if location else _NEUTRAL
        marked = {"class": self.classes.get(location[:2])} if location else {}
        graph.node(name, _label(*lines), tooltip=_tooltip(location), fillcolor=fill, style=style, **marked)
        return name

    def variable(self, graph: Any, var: Var, location: Location | None) -> str:
        self.makers[var] = self.box(graph, [self.printer.declare([var])], location)
        return self.makers[var]

    def sources(self, atoms: Iterable[Atom]) -> list[str]:
        return [*dict.fromkeys(self.makers[var] for var in in_order(variables_in(atoms)) if var in self.makers)]

    def edge(self, tail: str, head: str, **style: str) -> None:
        self.new_name()
        self.graph.edge(tail, head, **style)  # Within a cluster, an edge would pull both of its ends in.

    def connect(self, atoms: Iterable[Atom], head: str, **style: str) -> None:
        for tail in self.sources(atoms):
            self.edge(tail, head, **style)

    def back_edges(self, atoms: Iterable[Atom], target: str) -> None:
        """Reversed for the layout, so that `target` stays above."""
        for source in self.sources(atoms):
            self.edge(target, source, dir="back", style="dashed")

    def cluster(self, graph: Any, title: str, location: Location | None) -> Any:
        look = {"style": "rounded", "color": _GREY, "fontcolor": _GREY, "labeljust": "l"}
        attributes = look | {"label": _label(title), "tooltip": _tooltip(location)}
        return graph.subgraph(name=f"cluster_{self.new_name()}", graph_attr=attributes)

    def block(self, graph: Any, block: Block) -> None:
        for node in block.nodes:
            if node.op is IF:
                self.branch(graph, node)
            elif is_loop(node):
                self.loop(graph, node)
            else:
                self.operation(graph, node)

    def heading(self, node: Node) -> str:
        """The node's first line in the listing, without its results and its comment."""
        line = next(self.printer.node(node)).removeprefix(f"{self.printer.declare(node.outputs)} = ")
        return line.rpartition("  # ")[0] if node.location else line

    def operation(self, graph: Any, node: Node) -> None:
        name = self.box(graph, [self.printer.declare(node.outputs), self.heading(node)], node.location, "filled")
        written = node.inputs[:1] if node.op.name == "store" else ()
        self.connect(node.inputs[len(written) :], name)
        for buffer in self.sources(written):
            self.edge(name, buffer, style="dashed")
        self.makers.update(dict.fromkeys(node.outputs, name))

    def loop(self, graph: Any, node: Node) -> None:
        loop, location = Loop.of(node), node.location
        with self.cluster(graph, self.heading(node).partition(" carrying ")[0].removesuffix(":"), location) as inside:
            for var, start in zip((loop.index, *loop.carries), node.inputs, strict=True):
                self.connect([start], self.variable(inside, var, location))
            self.block(inside, node.blocks[0])
        for var, following in zip((*loop.carries, loop.index), (*loop.nexts, loop.again), strict=True):
            self.back_edges([following], self.makers[var])
        for var, value in zip((*loop.finals, *loop.stacks), (*loop.nexts, *loop.collected), strict=True):
            self.connect([value], self.variable(graph, var, location))
        if loop.trips:
            self.connect([loop.index], self.variable(graph, loop.trips, location))

    def branch(self, graph: Any, node: Node) -> None:
        title = self.heading(node).removesuffix(":")
        with self.cluster(graph, "", node.location) as whole:
            self.connect(node.inputs, choice := self.box(whole, [title], node.location))
            for word, arm in zip((title, "else"), node.blocks, strict=True):
                with self.cluster(whole, word, node.location) as inside:
                    self.block(inside, arm)
            for var, *values in zip(node.outputs, *(arm.results for arm in node.blocks), strict=True):
                self.connect(values, merged := self.variable(whole, var, node.location))
                self.edge(choice, merged, style="dotted")
