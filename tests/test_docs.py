"""Every Python example in the README and the docs. Those of one page share a namespace."""

import re

import pytest

from tests.support import ROOT, python

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_the_examples_run(page, tmp_path):
    program = "\n".join(EXAMPLE.findall(page.read_text("utf-8")))
    assert "assert " in program
    (tmp_path / "example.py").write_text(program, "utf-8")
    python("example.py", cwd=tmp_path, PYTHONPATH=str(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
