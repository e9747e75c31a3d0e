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
        pytest.skip("keeps no history")
    return entry


@pytest.fixture
def fixed_step_entry(entry):
    """The entries with no line search."""
    if entry.searches:
        pytest.skip("its search fixes the step: see test_line_search.py")
    return entry


@pytest.fixture
def secant_entry(entry):
    """The entries that store their pairs as measured."""
    if not entry.secant:
        pytest.skip("keeps no pairs, or damps them")
    return entry


@pytest.fixture
def sharded_entry(entry):
    """The entries whose state is sharded."""
    if entry.buffer is None:
        pytest.skip("its dense matrix is replicated")
    return entry


@pytest.fixture
def scalar_entry(fixed_step_entry):
    """The entries with a scalar initial matrix and no line search."""
    if fixed_step_entry.gathers:
        pytest.skip("Kronecker factors gather each leaf")
    return fixed_step_entry
