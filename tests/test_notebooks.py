"""Each notebook, in a kernel of its own. They assert what they show."""

import nbclient
import nbformat
import pytest

from tests.support import ROOT


@pytest.mark.thorough("2_how_pairs_are_picked", "3_pinn", "4_thesis_results", "5_curve_fit")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_and_draws(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(path, 4)
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": path.parent}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
