"""A pytest plugin that keeps the tests which bear on the real device named by `--device`.

Those are the tests that take the fixture `device`, and the comparisons with the CPU's results, for
which the real device takes the place of the simulated ones. A test that needs a library that is
not installed is skipped, and laplace-torch counts as not installed. `make gpu-check` uses this.
"""

import re
import sys

import pytest

_MISSING = re.compile(r"ModuleNotFoundError: (?:No module named '|import of )(\w+)")
_OUR_PACKAGES = ("subnetlap", "experiments", "tests")


def pytest_configure(config):
    from tests.helpers.second_device import comparing

    sys.modules["laplace"] = None
    comparing.use_real_device(config.getoption("--device"))


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _compares(item) or "device" in item.fixturenames]


def _compares(item):
    """Comparisons in other files also count operations, which only the simulated devices do."""
    names = item.function.__code__.co_names
    return item.path.name == "test_devices.py" and "assert_same_on_devices" in names


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    if _compares(pyfuncitem):
        markers = pyfuncitem.own_markers
        markers[:] = [marker for marker in markers if marker.name != "second_device"]
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_lacking((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_lacking((yield))


def _skipped_if_lacking(report):
    missing = _MISSING.search(report.longreprtext)
    if report.failed and missing and missing[1] not in _OUR_PACKAGES:
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"Skipped: needs {missing[1]}")
    return report
