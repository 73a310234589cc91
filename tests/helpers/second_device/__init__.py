"""Devices other than the CPU, for a machine that has none.

Their tensors are plain ones with real values, kept in the host's memory, so autograd and torch.func
work on them. They refuse to meet tensors of another device, and they count what would cost time on
a GPU. Registering them changes torch for the rest of the process, so a test asks for them with
`@pytest.mark.second_device` and then runs in a process of their own. `pytest --device second` puts
the other tests' models on one.

An exception that Python code raises inside a backward pass aborts the process, as torch then calls
the device's guard, which is Python too. A checkpoint in the layer-wise engine's trial raises one.
"""

from tests.helpers.second_device.backend import FIRST, NO_FLOAT64, OTHER, install
from tests.helpers.second_device.meter import Meter, capacity, reporting_free, unordered_sums

__all__ = [
    "FIRST",
    "NO_FLOAT64",
    "OTHER",
    "Meter",
    "capacity",
    "install",
    "reporting_free",
    "unordered_sums",
]
