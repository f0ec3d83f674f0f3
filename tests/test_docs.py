"""Runs the examples of the README and of docs/, and checks their links, names and paths.

The examples of one page share their variables. A block that needs a file or a device which the
reader brings is fenced as ```py instead of ```python.
"""

import re
from functools import reduce
from pathlib import Path

import pytest

import mgrt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
CODE = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return CODE.sub("", page.read_text())


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def missing(names):
    """Those of the dotted names that do not exist. Each starts with one of the pages' variables."""
    graph = mgrt.Graph()
    var = graph.input("x", (2,), mgrt.float32)
    roots = {"mgrt": mgrt, "env": mgrt.env, "node": mgrt.CompNode("cpu")}
    roots |= {"graph": graph, "var": var, "exe": graph.compile([-var])}
    absent = []
    for name in names:
        root, *attributes = name.split(".")
        try:
            reduce(getattr, attributes, roots[root])
        except (AttributeError, KeyError):
            absent.append(name)
    return absent


@for_each([page for page in PAGES if EXAMPLE.search(page.read_text())])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, variables = page.read_text(), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        # Padded, so that a traceback gives the line in the page.
        padding = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(padding + example[1], str(page), "exec"), variables)
    assert len(variables) > 2, "the examples defined nothing"


@for_each(PAGES)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@for_each(PAGES)
def test_the_names_exist(page):
    assert not missing(re.findall(r"`((?:mgrt|env|node|graph|var|exe)(?:\.\w+)+)", prose(page)))


def test_every_name_for_another_runtimes_exists():
    ours = re.findall(r"^\|.*?\|(.*?)\|", prose(ROOT / "docs/lineage.md"), re.MULTILINE)
    names = re.findall("`(.*?)`", "".join(ours))
    assert len(names) > 60 and not missing(names)


def test_the_source_files_exist():
    folders = ("bench", "examples", "mgrt", "tests", "tools")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|pyx|pxd|h|sh))`", prose(page)):
            assert any(path.endswith(f"/{name}") for path in files), f"{name} in {page.name}"
