"""Runs the Python examples of the README and of docs/. Those of one page share their variables.

A block that needs a file or a device which the reader brings is fenced as ```py instead.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, variables = page.read_text(), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        # Padded, so that a traceback gives the line in the page.
        padding = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(padding + example[1], str(page), "exec"), variables)
    assert len(variables) > 2, "the examples defined nothing"
