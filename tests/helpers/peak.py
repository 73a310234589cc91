"""The most memory that a call holds at once, as torch's allocator and NumPy report it."""

import itertools
import tracemalloc

import torch
from torch.profiler import ProfilerActivity, profile


def peak_of(call, with_numpy=False):
    """The call's result, and its peak in bytes above what was held before."""
    if with_numpy:
        tracemalloc.start()
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            # Allocations are still reported, and a record of each operation would take seconds.
            torch.autograd._enable_record_function(False)
            result = call()
        arrays = tracemalloc.get_traced_memory()[1]
    finally:
        torch.autograd._enable_record_function(True)
        tracemalloc.stop()
    events = recording.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return result, arrays + max(itertools.accumulate(size for _, size in changes), default=0)
