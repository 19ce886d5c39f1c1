"""A function's stages side by side, as HTML without scripts.

Every style rule is scoped to the view. Colours are mixed with the colour of the surrounding text, so they follow
the notebook's theme, which need not be the browser's.
"""

import re
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType

from jitgrad.errors import JitgradError
from jitgrad.extras import require
from jitgrad.ir.nodes import Program
from jitgrad.views import listings
from jitgrad.views.graph import FILLS, dataflow
from jitgrad.views.listings import Place, Row
from jitgrad.views.text import as_markup

ROW_LIMIT = 1000  # For each listing, since a notebook keeps its outputs.
LAYOUT_SECONDS = 5
_ROOT = ".jitgrad-stages"
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # Or a notebook would typeset what stands between two dollar signs.
_FAINT = "color-mix(in srgb, currentColor 62%, transparent)"
_BORDER = "1px solid #80808050"
_HUES = {"keyword": "#b040ff", "number": "#00a080", "string": "#30a020", "call": "#1878ff", "type": "#e06000"}
_LIT = "background: #ffc00048; stroke-width: 4; --jg-outline: #f0a800"
_STYLE = {
    "": "display: flex; flex-wrap: wrap; gap: 8px; width: 100%; font: 13px/1.4 sans-serif; text-align: left",
    "details": f"flex: 1 1 34em; min-width: 0; margin: 0; border: {_BORDER}; border-radius: 4px",
    "details:not([open])": "flex: 0 0 auto; align-self: start",
    "details.jg-wide[open]": "flex-basis: auto",
    "summary": "display: list-item; padding: 3px 8px; background: #80808020; font-weight: bold; cursor: pointer",
    "details > p": "margin: 0; padding: 4px 8px; white-space: pre-wrap",
    ".jg-scroll": "max-height: 25em; overflow: auto; scrollbar-width: thin; scrollbar-color: #80808080 transparent",
    ".jg-wide .jg-scroll": "max-height: 60em; text-align: center",
    ".jg-scroll > pre": "margin: 0; padding: 4px 0; border: 0; background: none; color: inherit; overflow: visible",
    "pre.jg-rows": "width: max-content; min-width: 100%; font: 12px/1.4 monospace",
    ".jg-rows > div": "min-height: 1.4em; padding: 0 6px; border-left: 3px solid transparent; white-space: pre",
    ".jg-rows > [data-line]::before": f"content: attr(data-line); margin-right: 2ch; color: {_FAINT}",
    ".jg-rows > .jg-backward": "border-color: #f09030",
    ".jg-rows > .jg-tangent": "border-color: #50b040",
    ".jg-comment": f"color: {_FAINT}",
    ".jg-key": "margin-right: 4px; padding: 1px 6px; border-radius: 3px; color: black",
    ".jg-scroll > svg": "max-width: none; zoom: 0.85",
    "svg .node :is(path, polygon)": "stroke: var(--jg-outline, grey)",
    "svg .cluster text": "fill: currentColor",
    **{f".jg-{kind}": f"color: color-mix(in srgb, {hue} 65%, currentColor)" for kind, hue in _HUES.items()},
}


def page(functions: Iterable[CodeType], stages: Mapping[str, Callable[[], Program | str]], drawn: str) -> str:
    """The traced functions' source, a listing for each stage, and the graph of the stage `drawn`."""
    classes: dict[Place, str] = defaultdict(lambda: f"jg-at{len(classes)}")  # Shared by all that comes from a place.
    panes = [_pane("your code", _listing(listings.of_functions(functions), classes))]
    rows: list[Row] = []
    picture = ""
    for name, make in stages.items():
        try:
            stage = make()
        except JitgradError as error:  # The earlier stages help to find the cause.
            panes.append(_pane(name, _note(error)))
            break
        rows = listings.of_source(stage, rows) if isinstance(stage, str) else listings.of_program(stage)
        panes.append(_pane(name, _listing(rows, classes)))
        if name == drawn and isinstance(stage, Program):
            picture = _pane(f"graph of {name}", _picture(stage, classes), "jg-wide")
    rules = [f"{_ROOT} {selector} {{{rule}}}" for selector, rule in _STYLE.items()]
    rules += [f"{_ROOT}:has(.{name}:hover) .{name} {{{_LIT}}}" for name in classes.values()]
    return f'<style>{" ".join(rules)}</style><div class="{_ROOT[1:]} {_NO_MATH}">{"".join(panes)}{picture}</div>'


def plain_page(text: str, reason: Exception) -> str:
    return f"<pre>{as_markup(text)}</pre>{_note(reason)}"


def _note(message: object) -> str:
    return f"<p>{as_markup(str(message))}</p>"


def _pane(title: str, content: str, kind: str = "") -> str:
    return f'<details class="{kind}" open><summary>{as_markup(title)}</summary>{content}</details>'


def _picture(program: Program, classes: Mapping[Place, str]) -> str:
    try:
        source = dataflow(program, classes).source
        svg = subprocess.check_output(["dot", "-Tsvg"], input=source, encoding="utf-8", timeout=LAYOUT_SECONDS)
    except JitgradError as error:
        return _note(error)
    except FileNotFoundError:
        return _note("The graph needs Graphviz's program `dot`, which is not on the PATH.")
    except subprocess.SubprocessError as error:
        return _note(f"The graph could not be laid out. {error}")
    keys = [f'<span class="jg-key" style="background: {c}">{stage}</span>' for stage, c in FILLS.items() if c in svg]
    return f'<p>{"".join(keys)}</p><div class="jg-scroll">{svg[svg.index("<svg") :]}</div>'


def _listing(rows: Sequence[Row], classes: Mapping[Place, str]) -> str:
    shown, parts = rows[:ROW_LIMIT], []
    width = max((len(row.margin) for row in shown), default=0)
    for row, markup in zip(shown, _highlighted([row.text for row in shown]), strict=False):
        names = [classes[place] for place in row.places] + [f"jg-{row.stage}"] * bool(row.stage)
        margin = f' data-line="{row.margin:>{width}}"' if width else ""
        parts.append(f'<div class="{" ".join(names)}"{margin}>{markup}</div>')
    rest = _note(f"{len(rows) - ROW_LIMIT:,} more lines: print this stage to see them.") * (len(rows) > ROW_LIMIT)
    return f'<div class="jg-scroll"><pre class="jg-rows">{"".join(parts)}</pre></div>{rest}'


def _highlighted(lines: Sequence[str]) -> list[str]:
    lexer = require("pygments.lexers.python", extra="notebook").PythonLexer()
    source, marked = "\n".join(lines) + "\n", [""]
    # In the IR, `IndexError#1` starts no comment.
    for start, token, lexed in lexer.get_tokens_unprocessed(re.sub(r"(?<=\w)#(?=\d+\))", "_", source)):
        text = source[start : (end := start + len(lexed))]
        kind = _kind(tuple(token), text, source.startswith("(", end))
        for k, part in enumerate(as_markup(text).split("\n")):
            marked += [""] * (k > 0)
            marked[-1] += f'<span class="jg-{kind}">{part}</span>' if kind and part else part
    return marked


def _kind(token: Sequence[str], text: str, is_called: bool) -> str:
    """For Python's tokens, and the few words that the IR adds. A token's type is a path, such as Literal, String."""
    if "Name" in token and is_called:
        return "call"
    if "Keyword" in token or "Word" in token or text in ("carrying", "counting", "parallel", "simd"):
        return "keyword"
    if "Name" in token and (text == "bool" or text[0] in "cfiu" and text[1:] in ("8", "16", "32", "64", "128")):
        return "type"
    return next((kind.lower() for kind in ("Comment", "String", "Number") if kind in token), "")
