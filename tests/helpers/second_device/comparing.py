"""The same computation on the CPU and on the other devices."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from subnetlap.calibration.search import Search
from tests.helpers.second_device.backend import NO_FLOAT64, OTHER

_SETTINGS = [(OTHER, torch.float64, 1e-7), (NO_FLOAT64, torch.float32, 2e-3)]


def use_real_device(device):
    """From now on, compare with this device in both precisions, and not with the simulated ones."""
    _SETTINGS[:] = [(torch.device(device), dtype, tolerance) for _, dtype, tolerance in _SETTINGS]


def moved(problem, device, dtype=torch.float64, data_too=False):
    """A float64 `Problem` with its model on the device. Its data stays on the host, as is usual."""
    x, y = (t.to(dtype) if t.is_floating_point() else t for t in (problem.x, problem.y))
    x, y = (x.to(device), y.to(device)) if data_too else (x, y)
    return replace(problem, model=copy.deepcopy(problem.model).to(dtype).to(device), x=x, y=y)


def assert_same_on_devices(compute, problem, data_too=False):
    """`compute(problem)` gives tensors, in float64 on one device and in float32 on the other.

    The default device is "meta" meanwhile, so a tensor made without naming its device meets none.
    """
    problems = [moved(problem, device, dtype, data_too) for device, dtype, _ in _SETTINGS]
    with torch.device("meta"):
        wanted, *found = (compute(each) for each in [problem, *problems])
    for results, (device, _, tolerance) in zip(found, _SETTINGS, strict=True):
        assert_close(results, wanted, tolerance, device)


@contextmanager
def few_priors():
    """Calibration tries its narrowest priors alone, as each operation is slow on these devices."""
    prepare = Search.__init__

    def with_fewer(search, *arguments):
        prepare(search, *arguments)
        search.ridge_count = min(search.ridge_count, 8)

    with mock.patch.object(Search, "__init__", with_fewer):
        yield


def assert_close(found, wanted, tolerance, note=""):
    """For sequences of tensors on any devices, each relative to its largest value."""
    for number, (first, second) in enumerate(zip(found, wanted, strict=True)):
        first, second = (torch.as_tensor(t).detach().cpu().double() for t in (first, second))
        bound = tolerance * float(second.abs().max())
        assert bound > 0, f"result {number} is all zeros, which shows nothing"
        where = f"{note} result {number}: {{}}".format
        torch.testing.assert_close(first, second, rtol=0, atol=bound, msg=where)
