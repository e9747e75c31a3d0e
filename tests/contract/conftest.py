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
