"""Listings as rows of text, each with the lines of the user's code that it comes from."""

import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from jitgrad.errors import Location
from jitgrad.ir.nodes import Node, Program, walk

Place = tuple[str, int]  # A file and a line.
_COMMENT = re.compile(r"  # (?:(\w+) of )?line (\d+)(?: in (\S+))?$")


class Row(NamedTuple):
    text: str
    places: tuple[Place, ...] = ()
    margin: str = ""
    stage: str = ""
    helper: str | None = None  # The function that its comment names.


def _source_lines(code: CodeType) -> tuple[list[str], int]:
    if not code.co_filename.startswith("<"):
        return inspect.getsourcelines(code)
    # `inspect` finds what was typed at a prompt or given with -c only for a function, and one that has a module.
    cells = tuple(CellType() for _ in code.co_freevars)
    return inspect.getsourcelines(FunctionType(code, {"__name__": __name__}, closure=cells))


def of_functions(functions: Iterable[CodeType]) -> list[Row]:
    rows: list[Row] = []
    file = None
    for code in functions:
        rows += [Row("")] * bool(rows)
        if code.co_filename != file and rows:
            rows.append(Row(f"# {code.co_filename!r}"))
        file = code.co_filename
        try:
            lines, first = _source_lines(code)
        except OSError:
            rows.append(Row(f"# The source of {code.co_name!r} is not available."))
            continue
        for number, text in enumerate(textwrap.dedent("".join(lines)).rstrip().split("\n"), first):
            rows.append(Row(text, ((file, number),), str(number)))
    return rows


def _printed_locations(nodes: Iterable[Node]) -> Iterator[Location]:
    for node in walk(nodes):
        if node.location:
            yield node.location
        for value in node.attrs.values():
            if isinstance(value, Program):
                yield from _printed_locations(value.body.nodes)


def of_program(program: Program) -> list[Row]:
    """A comment has no file, and two cells of a notebook share their line numbers, so the nodes are asked."""
    rows, locations = [], _printed_locations(program.body.nodes)
    for text in str(program).split("\n"):
        if (comment := _COMMENT.search(text)) and (location := next(locations, None)):
            rows.append(Row(text, (location[:2],), stage=location.stage, helper=comment[3]))
        else:
            rows.append(Row(text))
    return rows


def of_source(source: str, earlier: Iterable[Row]) -> list[Row]:
    """Generated Python, where a comment holds until the next. It means what the same words mean in `earlier`."""
    places: dict[tuple[int, str | None], dict[Place, None]] = defaultdict(dict)
    for row in earlier:
        for place in row.places:
            places[place[1], row.helper][place] = None
    rows = [Row("")]
    for text in source.rstrip().split("\n"):
        if comment := _COMMENT.search(text):
            rows.append(Row(text, tuple(places[int(comment[2]), comment[3]]), stage=comment[1] or "forward"))
        elif text.startswith(" ") and not text.startswith("    return"):
            rows.append(rows[-1]._replace(text=text))
        else:
            rows.append(Row(text))
    return rows[1:]
