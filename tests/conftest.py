import gc
import itertools
import os

import hypothesis
import jax
import pytest

from optax_lbfgs._tree import kernel

# Compiling takes most of the time, and machine code need not be fast here.
_FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):  # The older emitters compile three times faster.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and starve a worker.
jax.config.update("jax_num_cpu_devices", 8)

# Users have one CPU device, and so get whole kernels. Here a trace shows each mesh.
kernel.is_available = lambda: jax.default_backend() == "cpu"

gc.set_threshold(100_000)
_TESTS_RUN = itertools.count(1)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="also run the cases that CI leaves out"
    )


def pytest_runtest_setup(item):
    for marker in item.iter_markers("thorough"):
        cases = item.callspec.id.split("-") if hasattr(item, "callspec") else ()
        is_left_out = not marker.args or any(case in marker.args for case in cases)
        if is_left_out and not item.config.getoption("thorough"):
            pytest.skip("left out to keep CI short: --thorough runs it")
    if item.get_closest_marker("usual_emitters") and "emitters=false" in os.environ["XLA_FLAGS"]:
        pytest.skip("test_emitters.py runs it in a process with XLA's usual emitters")


@pytest.fixture(autouse=True)
def _free_old_programs():
    """Each compiled program holds memory maps, of which Linux allows a process 65,530."""
    if next(_TESTS_RUN) % 120 == 0:
        jax.clear_caches()
        gc.collect()
