"""Imports point down the list in docs/architecture.md."""

import re

from tests.support import ROOT


def test_no_module_imports_from_above():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    order = re.findall(r"^\| `(_\w+)(?:\.py)?` \|", page, re.MULTILINE)
    for path in (ROOT / "optax_lbfgs").rglob("*.py"):
        own = path.relative_to(ROOT / "optax_lbfgs").parts[0].removesuffix(".py")
        if own not in ("__init__", "parts"):
            used = re.findall(r"from optax_lbfgs(?:\.| import )(_\w+)", path.read_text("utf-8"))
            assert all(order.index(name) >= order.index(own) for name in [own, *used]), path
