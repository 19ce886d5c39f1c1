"""Every Python block in the manual runs, and the listings of stages are what `lower` prints.

Run this file as a script to rewrite the listings.
"""

import linecache
import re
from pathlib import Path

import pytest

import jitgrad

ROOT = Path(__file__).parents[1]
WITH_LISTINGS = [ROOT / "docs/architecture.md", ROOT / "docs/inspection.md"]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def run_blocks(page):
    source = "\n".join(python_blocks(page))
    assert source
    name, namespace = f"<{page.name}>", {"__name__": "manual"}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    return namespace


def with_current_listings(page):
    stages = run_blocks(page)["stages"]

    def listing(found):
        text = stages.explain() if found[1] == "explain" else getattr(stages, found[1])
        return f"```text {found[1]}\n{str(text).rstrip()}\n```"

    return re.sub(r"```text (\w+)\n.*?```", listing, page.read_text(encoding="utf-8"), flags=re.S)


def test_the_readme_example_agrees_with_plain_numpy():
    names = run_blocks(ROOT / "README.md")
    np, plain = names["np"], names["misfit"].__wrapped__
    above, at, below = (plain(np.full(98, 0.2 + h), np.hanning(100), np.zeros(100), 500) for h in (1e-6, 0, -1e-6))
    assert names["value"] == pytest.approx(at, rel=1e-12)
    assert names["gradient"].sum() == pytest.approx((above - below) / 2e-6, rel=1e-6)


def test_the_api_examples():
    assert run_blocks(ROOT / "docs/api.md")["aux"]["residual"].tolist() == [1.0, 1.0]


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*.md")), ids=lambda page: page.name)
def test_every_block_runs_and_every_link_leads_somewhere(page):
    if blocks := python_blocks(page):
        assert page in WITH_LISTINGS or all("assert " in block or "check_grads(" in block for block in blocks)
        run_blocks(page)
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        assert (found := page.parent / (target or page.name)).exists()
        headings = re.findall(r"^#+ (.*)", found.read_text(encoding="utf-8"), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in jitgrad.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", WITH_LISTINGS, ids=lambda page: page.name)
def test_the_listings_are_current(page):
    assert page.read_text(encoding="utf-8") == with_current_listings(page)


if __name__ == "__main__":
    for page in WITH_LISTINGS:
        page.write_text(with_current_listings(page), encoding="utf-8")
