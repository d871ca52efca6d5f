"""The manual's links lead somewhere, and the messages that it quotes are real. test_docs.py runs it."""

import re
from collections import Counter

import pytest

from support.build import ROOT
from support.manual import FENCE, SPAN

pytestmark = pytest.mark.quick

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def links(page):
    """The targets of a page's relative links and images."""
    prose = SPAN.sub("", FENCE.sub("", page.read_text()))
    return [target for target in re.findall(r"\]\(([^)]*)\)", prose) if not re.match(r"\w+:", target)]


def anchors(page):
    """Its headings, as GitHub names them. A repeated one gets a number."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{number}" if number else name for name in counts for number in range(counts[name])}


def broken_links(page):
    def resolves(target):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        return file.exists() and (not anchor or anchor in anchors(file))

    return [target for target in links(page) if not resolves(target)]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_is_caught(tmp_path):
    (tmp_path / "a.md").write_text("# Perfetto's `format`\n\n```sh\n# comment\n```\n")
    (tmp_path / "b.md").write_text(
        "# B\n[1](a.md#perfettos-format) [2](#b) [3](https://example.com) `[4](code)`\n"
        "[`5`](c.md) [on two\nlines](a.md#comment) ![7](d.png) [8](#a)\n"
    )
    assert broken_links(tmp_path / "b.md") == ["c.md", "a.md#comment", "d.png", "#a"]


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES} - set(links(README)) == set()


@pytest.fixture(scope="module")
def source():
    """The product's code, without its tests and comments, and with each string on one line."""
    texts = []
    for path in ROOT.glob("src/**/*.rs"):
        if not {"tests", "tests.rs", "simulation"} & set(path.relative_to(ROOT).parts):
            code = path.read_text().split("#[cfg(test)]\nmod tests {")[0]
            texts.append(re.sub(r"(?m)^ *//.*|\\\n *", "", code))
    for path in ROOT.glob("python/**/*.py"):
        texts.append(re.sub(r'(?m)^ *#.*|"\n *f?"', "", path.read_text()))
    return "\n".join(texts)


def is_in(source, message):
    """Each `<word>` in the message stands for a field of a format string."""
    return re.search(r"\{[^{}\n]*\}".join(map(re.escape, re.split(r"<\w+>", message))), source)


def test_every_common_error_is_in_the_source(source):
    rows = re.findall(r"(?m)^\| (?!Message )(.*?) \|", (ROOT / "docs/errors.md").read_text())
    assert rows
    assert [row for row in rows if not is_in(source, row.strip("`"))] == []


def test_a_misquoted_error_is_caught(source):
    assert is_in(source, "the job lost <node>: <cause>")
    assert not is_in(source, "the job lost <node>; <cause>")
    assert not is_in(source, "the job <verb> <node>: <cause>")
