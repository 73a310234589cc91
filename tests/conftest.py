import gc
import inspect

import pytest
import torch

from tests.helpers import second_device
from tests.helpers.global_flags import BACKENDS, global_flags
from tests.helpers.second_device.worker import Worker

pytest.register_assert_rewrite("tests.helpers.checks", "tests.helpers.kron_checks")

WORKER = Worker()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="device for the models under test, e.g. cuda")
    parser.addoption("--crossings", type=int, default=12, help="cases in tests/test_crossings.py")


def pytest_configure(config):
    # The models are tiny, and threads that wait for a busy core slow them down many times over.
    torch.set_num_threads(1)
    gc.set_threshold(50_000)  # importing the model libraries makes millions of objects
    config.addinivalue_line("markers", "second_device: runs in a process that has a second device")
    config.add_cleanup(WORKER.close)
    if config.getoption("--device").startswith("second"):
        second_device.install()


def pytest_collection_finish():
    gc.freeze()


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
