"""Every Python example in the README and the docs. Those of one page share a namespace."""

import doctest
import re

import jax
import optax
import pytest

import optax_lbfgs
from tests.support import ROOT, python

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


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
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("name", optax_lbfgs.__all__)
def test_each_docstring_has_an_example_that_runs(name):
    public = optax_lbfgs.parts.scale_by_parts if name == "parts" else getattr(optax_lbfgs, name)
    names = {"jax": jax, "jnp": jax.numpy, "optax": optax, "optax_lbfgs": optax_lbfgs}
    test = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, 0)
    assert test.examples
    assert doctest.DocTestRunner().run(test).failed == 0
