"""What a notebook shows for `lower(...)`, and the dataflow graph."""

import linecache
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import graphviz
import numpy as np
import pytest
from checks import defined

import jitgrad
from jitgrad.views import graph, page

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")
SVG, XLINK = "{http://www.w3.org/2000/svg}", "{http://www.w3.org/1999/xlink}"
STAGES = ["forward_ir", "backward_ir", "optimized_ir", "source"]


def decay(rate, signal):
    level = 0.0
    for sample in signal:
        if sample > 0:
            level = np.tanh(rate * level + sample)
        else:
            level = level - sample
    while level > 0.5:
        level = level * rate
    return level**2


@pytest.fixture
def lowered():
    return jitgrad.grad(decay).lower(0.5, np.ones(100))


class Page(HTMLParser):
    """`panes` has each listing's rows, as [text, classes]."""

    def __init__(self, markup):
        super().__init__()
        self.open, self.tags, self.panes, self.text, self.style = [], set(), {}, "", ""
        self.feed(markup)
        assert not self.open

    def handle_starttag(self, tag, attrs):
        classes = set((dict(attrs).get("class") or "").split())
        if self.open and "jg-rows" in self.open[-1][1]:
            self.rows.append(["", classes])
        self.open.append((tag, classes))
        self.tags.add(tag)

    def handle_endtag(self, tag):
        assert self.open.pop()[0] == tag

    def handle_data(self, data):
        self.text += data
        if self.open[-1][0] == "style":
            self.style += data
        elif self.open[-1][0] == "summary":
            self.rows = self.panes[data] = []
        elif any("jg-rows" in classes for _, classes in self.open):
            self.rows[-1][0] += data

    def listing(self, pane):
        return "\n".join(text for text, _ in self.panes[pane])

    def lit_by(self, words, pane):
        (hovered,) = next(classes for text, classes in self.panes["your code"] if words in text)
        assert f":has(.{hovered}:hover) .{hovered} " in self.style
        return "\n".join(text for text, classes in self.panes[pane] if hovered in classes)


class Drawing:
    """What `dot` makes of a graph. Nodes go by the first line of their label."""

    def __init__(self, digraph):
        groups = list(ElementTree.fromstring(digraph.pipe(format="svg")).iter(f"{SVG}g"))
        kinds = {kind: [g for g in groups if g.get("class") == kind] for kind in ("node", "edge", "cluster")}
        self.clusters = [g.findtext(f".//{SVG}text") for g in kinds["cluster"]]
        self.labels = {g[0].text: [text.text for text in g.iter(f"{SVG}text")] for g in kinds["node"]}
        self.nodes = {self.labels[g[0].text][0]: g for g in kinds["node"]}
        self.edges = {tuple(self.labels[end][0] for end in g[0].text.split("->")) for g in kinds["edge"]}

    def fill(self, node):
        return self.nodes[node].find(".//*[@fill]").get("fill")

    def tooltip(self, node):
        return self.nodes[node].find(f".//{SVG}a").get(f"{XLINK}title").replace("\xa0", " ")


def test_the_page_has_each_stage_as_it_prints(lowered):
    shown = Page(markup := lowered._repr_html_())
    assert list(shown.panes) == ["your code", *STAGES, "graph of backward_ir"]
    assert shown.listing("your code").startswith("def decay(rate, signal):\n    level = 0.0\n")
    again = jitgrad.grad(decay).lower(0.5, np.ones(100))
    assert [shown.listing(stage) for stage in STAGES] == [str(getattr(again, stage)).rstrip() for stage in STAGES]
    assert '<span class="jg-keyword">while</span>' in markup and '<span class="jg-type">f64</span>' in markup


def test_styles_stay_within_the_view(lowered):
    shown = Page(lowered._repr_html_())
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"\([^()]*\)", "", shown.style))
    assert selectors and all(part.strip().startswith(".jitgrad-stages") for s in selectors for part in s.split(","))
    assert "script" not in shown.tags


def test_a_line_lights_up_what_comes_from_it(lowered):
    shown = Page(lowered._repr_html_())
    for stage in STAGES:
        assert "tanh(" in shown.lit_by("np.tanh", stage) and "tanh(" not in shown.lit_by("level * rate", stage)
    backward = [text for text, classes in shown.panes["backward_ir"] if "jg-backward" in classes]
    assert backward == [line for line in str(lowered.backward_ir).splitlines() if "# backward of" in line] != []


def test_equal_line_numbers_in_two_cells_are_told_apart():
    helper = jitgrad.custom_jvp(defined("def helper(x):\n  return np.sin(x)")["helper"])
    helper.defjvp(defined("def rule(x, dx):\n  return np.sin(x[0]), np.cos(x[0]) * dx[0]")["rule"])
    f = defined("def f(x):\n  return np.exp(helper(x))", helper=helper)["f"]
    shown = Page(jitgrad.grad(f).lower(1.0)._repr_html_())
    for stage in STAGES[:3]:
        assert "exp(" in shown.lit_by("np.exp", stage) and "sin(" not in shown.lit_by("np.exp", stage)
    assert "cos(" in shown.lit_by("np.cos", "backward_ir")


def test_a_helper_s_line_is_told_apart_in_the_source():
    helper = defined("def helper(x):\n  return np.sin(x)")["helper"]
    f = defined("def f(x):\n  return np.exp(x), helper(x)", helper=helper)["f"]
    shown = Page(jitgrad.jit(f).lower(1.0)._repr_html_())
    assert "sin(" in shown.lit_by("np.sin", "source") and "exp(" not in shown.lit_by("np.sin", "source")


@needs_dot
def test_the_graph_shows_dataflow_loops_branches_and_passes(lowered):
    forward = Drawing(lowered.graph("forward_ir"))
    assert {("signal: f64[signal_len]", "sample: f64"), ("i: i64", "sample: f64")} <= forward.edges
    assert sorted(title.split()[0] for title in forward.clusters if title) == ["else", "for", "if", "while"]
    assert forward.tooltip("sample: f64").endswith("in decay:  for sample in signal:")
    both = Drawing(lowered.graph())
    assert (both.fill("i: i64"), both.fill("i_back: i64")) == (graph.FILLS["forward"], graph.FILLS["backward"])


@needs_dot
@pytest.mark.parametrize("stage", STAGES[:3])
def test_the_graph_has_the_listing_s_names(lowered, stage):
    operations = [label for label in Drawing(lowered.graph(stage)).labels.values() if len(label) == 2]
    listing = str(getattr(lowered, stage))
    assert len(operations) > 5 and all(f"{a} = {b}" in listing or f"{a} {b}" in listing for a, b in operations)


@needs_dot
def test_a_store_points_at_its_buffer():
    edges = Drawing(jitgrad.jit(lambda x: np.sin(x)).lower(np.ones(100)).graph("optimized_ir")).edges
    assert any(tail.startswith("store(") and ": &f64[" in head for tail, head in edges)


def test_only_programs_can_be_drawn(lowered):
    with pytest.raises(ValueError, match="forward_ir"):
        lowered.graph("source")


AWKWARD = r"""</div><script>alert("x")</script> &amp; ' \N \l \\ \" é 中 --> ]]>"""


@pytest.fixture
def awkward(monkeypatch):
    source, file = f"def größe(λ):\n    return np.sin(λ) * len({AWKWARD!r})  # \x07 {AWKWARD}\\\n", f"/{AWKWARD}\udcff"
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(keepends=True), file))
    exec(compile(source, file, "exec"), names := {"np": np})
    f = defined("def f(x): return inner(x)", inner=names["größe"])["f"]
    return jitgrad.grad(f).lower(1.0), source.replace("\x07", r"\x07").splitlines()[1]


def test_the_user_s_text_stays_text_in_the_page(awkward):
    lowered, line = awkward
    shown = Page(lowered._repr_html_().encode().decode())
    plain = Page(page.plain_page(AWKWARD, ImportError(AWKWARD)))
    assert line in shown.listing("your code") and plain.text == 2 * AWKWARD
    assert "script" not in shown.tags | plain.tags


@needs_dot
def test_the_user_s_text_stays_text_in_the_graph(awkward):
    lowered, line = awkward
    drawing = Drawing(lowered.graph())
    assert f"/{AWKWARD}\\udcff:2, in größe:  {line.strip()}" in map(drawing.tooltip, drawing.nodes)
    labels = graphviz.Digraph()
    labels.node("only", graph._label(*(words := AWKWARD.split())))
    assert Drawing(labels).labels["only"] == words


def test_a_function_without_source_is_shown():
    shown = Page(jitgrad.grad(eval("lambda x: x * x")).lower(1.0)._repr_html_())
    assert "is not available" in shown.listing("your code") and "multiply" in shown.listing("forward_ir")


def test_a_stage_that_fails_leaves_the_earlier_ones(lowered):
    def refuse():
        raise jitgrad.TraceError("no <way> round")

    shown = Page(page.page([], {"first": lambda: lowered.forward_ir, "second": refuse, "third": str}, ""))
    assert list(shown.panes) == ["your code", "first", "second"] and "no <way> round" in shown.text


def test_a_large_program_is_cut_short_and_not_drawn(monkeypatch):
    large = jitgrad.grad(defined("def f(x):\n" + "  x = np.sin(x)\n" * 150 + "  return x")["f"]).lower(1.0)
    with pytest.raises(jitgrad.JitgradError, match="more than 800 nodes and edges"):
        large.graph()
    monkeypatch.setattr(page, "ROW_LIMIT", 100)
    shown = Page(large._repr_html_())
    assert len(shown.panes["forward_ir"]) == 100 and "52 more lines" in shown.text and "more than 800" in shown.text


@needs_dot
def test_a_slow_layout_is_given_up(lowered, monkeypatch):
    monkeypatch.setattr(page, "LAYOUT_SECONDS", 1e-6)
    assert "timed out" in Page(lowered._repr_html_()).text


def test_without_dot(lowered, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    shown = Page(lowered._repr_html_())
    assert "program `dot`" in shown.text and shown.panes["source"]
    with pytest.raises(RuntimeError, match="'dot'.*PATH"):
        lowered.graph().pipe(format="svg")


@pytest.mark.parametrize("package", ["pygments", "graphviz"])
def test_without_the_extra(lowered, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        monkeypatch.delitem(sys.modules, name)
    text = Page(lowered._repr_html_()).text
    assert str(lowered) in text and "`notebook` extra" in text


def test_graph_names_the_extra(lowered, monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match="`notebook` extra"):
        lowered.graph()


@pytest.mark.parametrize("is_typed", [True, False], ids=["prompt", "command"])
def test_source_that_is_in_no_file(is_typed):
    closure = "    def loss(x):\n        return scale * np.tanh(x)"
    script = f"""import numpy as np, jitgrad
def make(scale):
{closure}
    return loss

print(jitgrad.grad(make(2.0)).lower(0.5)._repr_html_(), end="")
"""
    command = [sys.executable, "-X", "utf8", *(["-i"] if is_typed else ["-c", script])]
    shown = Page(subprocess.check_output(command, input=script, encoding="utf-8", timeout=120))
    assert shown.listing("your code") == "def loss(x):\n    return scale * np.tanh(x)"
    assert "tanh(x)" in shown.lit_by("np.tanh", "backward_ir")


def test_in_an_ipython_shell(tmp_path, monkeypatch):
    script = r"""
import sys, jitgrad
assert not {"graphviz", "pygments", "jitgrad.views"} & set(sys.modules)
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("import numpy as np, jitgrad").raise_error()
shell.run_cell("%precision 3\n@jitgrad.grad\ndef loss(x):\n    return np.sum(np.tanh(x))", True, True).raise_error()
shell.run_cell("stages = loss.lower(np.ones(50))").raise_error()
formats, _ = shell.display_formatter.format(shell.user_ns["stages"])
print(formats["text/html"], end="")
"""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shown = Page(subprocess.check_output([sys.executable, "-X", "utf8", "-c", script], encoding="utf-8", timeout=120))
    assert shown.listing("your code") == "@jitgrad.grad\ndef loss(x):\n    return np.sum(np.tanh(x))"
    assert "tanh(x)" in shown.lit_by("np.tanh", "backward_ir")
