import gc
import inspect
import multiprocessing
import os

# The models are tiny, and threads that wait for a busy core slow them down many times over. NumPy
# reads this when it is imported, and the tests' own processes inherit it.
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")

import pytest
import torch

from tests.helpers import second_device
from tests.helpers.covering import left_out
from tests.helpers.global_flags import BACKENDS, global_flags
from tests.helpers.second_device.worker import Worker

pytest.register_assert_rewrite("tests.helpers.checks", "tests.helpers.kron_checks")

WORKER = Worker()
# These, and all tests on the second device, are left to `make test-slow`.
SLOW = (
    "tests/devices/",
    "tests/experiments/",
    "tests/fitting/test_peaks.py",
    "tests/pinned/",
    "tests/serving/test_decisions.py",
    "tests/serving/test_export.py",
)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="device for the models under test, e.g. cuda")
    parser.addoption("--crossings", type=int, default=12, help="cases in tests/test_crossings.py")
    parser.addoption(
        "--all-cases", action="store_true", help="also those that `covering` leaves out"
    )


def pytest_configure(config):
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # importing the model libraries makes millions of objects
    config.addinivalue_line("markers", "second_device: runs in a process that has a second device")
    config.addinivalue_line("markers", "slow: runs other processes, exporters or whole programs")
    config.addinivalue_line("markers", "covering(times): each value of a parameter runs so often")
    if "forkserver" in multiprocessing.get_all_start_methods():
        # Importing takes longer than the work of the tests' own processes, so they share it.
        multiprocessing.set_forkserver_preload(
            ["pytest", "scipy.stats", "subnetlap", "torch._dynamo"]
        )
    config.add_cleanup(WORKER.close)
    if config.getoption("--device").startswith("second"):
        second_device.install()


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW) or item.get_closest_marker("second_device"):
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    names_cases = any("[" in argument for argument in config.args)
    if not config.getoption("--all-cases") and not names_cases:
        unwanted = set(left_out(items))
        config.hook.pytest_deselected(items=list(unwanted))
        items[:] = [item for item in items if item not in unwanted]


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup():
    torch.default_generator.manual_seed(0)  # so that no test depends on which ran before it


def pytest_pyfunc_call(pyfuncitem):
    installed = pyfuncitem.config.getoption("--device").startswith("second")
    if installed or pyfuncitem.get_closest_marker("second_device") is None:
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    WORKER.run(pyfuncitem.function, {name: pyfuncitem.funcargs[name] for name in names})
    return True


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def tf32():
    before = global_flags()[0]
    for backend in BACKENDS:
        backend.fp32_precision = "tf32"
    yield
    for backend, precision in zip(BACKENDS, before, strict=True):
        backend.fp32_precision = precision
