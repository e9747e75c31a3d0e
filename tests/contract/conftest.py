import pytest

from tests.contract.table import TABLE


@pytest.fixture(params=TABLE, ids=lambda entry: entry.name, scope="module")
def entry(request):
    return request.param


@pytest.fixture
def loss_entry(entry):
    """The entries that take `value_fn`."""
    if not entry.needs_loss:
        pytest.skip("takes no value_fn")
    return entry


@pytest.fixture
def history_entry(entry):
    """The entries that keep a history."""
    if entry.size_name is None:
        pytest.skip("keeps a dense matrix, not a history")
    return entry


@pytest.fixture
def fixed_step_entry(entry):
    """The entries with no line search."""
    if entry.searches:
        pytest.skip("its search fixes the step: see test_line_search.py")
    return entry
