"""What the devices are asked to do, and two ways in which a real one misbehaves."""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

_PACKAGE = str(Path(__file__).parents[3] / "subnetlap")

_meters = []
_memory = SimpleNamespace(used=0, most=None, reported=2**32)
_noise = []


class Meter:
    """Counts inside its block. `waits` are keyed by the package's line that caused them."""

    def __init__(self):
        self.kernels, self.waits = Counter(), Counter()
        self.without_cudnn = Counter()  # the kernels that were launched while it was switched off
        self.peak_bytes = self.refused_allocations = 0

    def __enter__(self):
        self._used_before = _memory.used
        _meters.append(self)
        return self

    def __exit__(self, *error):
        _meters.remove(self)


@contextmanager
def capacity(free_bytes, error):
    """Inside the block, an allocation beyond `free_bytes` more raises `error()`."""
    _memory.most, _memory.error = _memory.used + free_bytes, error
    try:
        yield
    finally:
        _memory.most = None


@contextmanager
def unordered_sums():
    """Inside the block, `index_add` sums in a new order each time, as atomic additions do."""
    _noise.append(torch.Generator().manual_seed(0))
    try:
        yield
    finally:
        _noise.pop()


@contextmanager
def reporting_free(size):
    """Inside the block, the devices say that this many bytes are free."""
    before, _memory.reported = _memory.reported, size
    try:
        yield
    finally:
        _memory.reported = before


def free_bytes():
    return _memory.reported


def order_of_terms(count):
    if not _noise:
        return None
    return torch.randperm(count, generator=_noise[-1], device="cpu")


def launch(name):
    for meter in _meters:
        meter.kernels[name] += 1
        if not torch.backends.cudnn.enabled:
            meter.without_cudnn[name] += 1


def wait(name):
    for meter in _meters:
        meter.waits[f"{_line_in_package()} {name}"] += 1


def allocate(storage):
    size = storage.nbytes()
    if _memory.most is not None and _memory.used + size > _memory.most:
        for meter in _meters:
            meter.refused_allocations += 1
        raise _memory.error()
    _memory.used += size
    weakref.finalize(storage, _release, size)
    for meter in _meters:
        meter.peak_bytes = max(meter.peak_bytes, _memory.used - meter._used_before)


def _release(size):
    _memory.used -= size


def _line_in_package():
    frame = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if path.startswith(_PACKAGE) and not path.endswith("devices.py"):
            return f"{path[len(_PACKAGE) + 1 :]}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"
