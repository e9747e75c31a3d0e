"""The suite compiles with XLA's older emitters, for speed. A few tests need the usual ones."""

import os

import pytest

from tests.support import python


@pytest.mark.skipif("emitters=false" not in os.environ["XLA_FLAGS"], reason="they are in use")
def test_those_that_need_the_usual_emitters():
    files = "tests/test_line_search.py", "tests/test_minimize.py", "tests/test_bounds.py"
    flags = "--xla_backend_optimization_level=0"
    summary = python("-m", "pytest", "-q", "-m", "usual_emitters", *files, XLA_FLAGS=flags)
    assert " passed" in summary
    assert "skipped" not in summary


def test_default_settings_train_with_xla_s_usual_optimisation():
    names = "stochastic_lbfgs or whitened_lbfgs or [lbfgs]"
    line = "-m", "pytest", "-q", "tests/contract/test_defaults.py", "-k", names
    assert "3 passed" in python(*line, XLA_FLAGS="")
