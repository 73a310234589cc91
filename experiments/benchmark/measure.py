"""The benchmark's options, and the time and peak memory of one contender."""

import ctypes
import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from experiments.benchmark.processes import isolated

T = TypeVar("T")
REPEATS = 3
# Long runs are steady enough that the last repeat is not worth its time.
ENOUGH_SECONDS = 5


@dataclass(frozen=True)
class Options:
    """What the command line asked for."""

    device: str = "cpu"
    quick: bool = False
    ours_only: bool = False
    all_settings: bool = False
    in_process: bool = False
    out: Path = Path("results")
    baseline: Path | None = None
    deadline: float | None = None  # by `time.monotonic`; a contender's process is ended then

    @property
    def exhaustive(self) -> bool:
        """Whether to search all settings. The short lists were found on a CPU."""
        return self.all_settings or self.device != "cpu"

    def size(self, full: T, quick: T) -> T:
        """Choose between the value of a real run and that of a quick one."""
        return quick if self.quick else full

    def run(self, contender: Callable[..., T], *args: object, timeout: float | None = None) -> T:
        """Return `contender(*args, self)`, from a fresh process unless `in_process` is set."""
        call = partial(contender, *args, self)
        if self.in_process:
            return call()
        if self.deadline is not None:
            left = max(round(self.deadline - time.monotonic()), 0)
            timeout = min(left, timeout or left)
        return isolated(call, timeout)


@dataclass
class Measurement:
    """One contender's result. `values` holds what it computed, for comparing with the others."""

    seconds: float
    examples: int
    peak_mb: float
    setting: str = ""
    values: dict[str, Tensor] = field(default_factory=dict)

    @property
    def ms(self) -> float:
        """Milliseconds per example."""
        return 1000 * self.seconds / self.examples


def fastest(trials: Iterable[Measurement]) -> Measurement:
    """Return the trial with the least time per example."""
    return min(trials, key=lambda trial: trial.ms)


class Meter:
    """Measures against the memory in use at its creation: make it once model and data are loaded.

    The peak includes warm-up runs, since memory that the allocator keeps from them would otherwise
    hide what the timed runs need. On the CPU it needs Linux, and is NaN elsewhere.
    """

    def __init__(self, options: Options) -> None:
        self._device = torch.device(options.device)
        self._options = options
        self.reset_peak()
        self._loaded = self._peak_bytes()

    def now(self) -> float:
        """Read the clock, once the device has finished its work."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def once(self, run: Callable[[], T]) -> tuple[float, T]:
        """Return the seconds that one call takes, and its result."""
        start = self.now()
        result = run()
        return self.now() - start, result

    def repeats(self) -> Iterator[int]:
        """Count the timed runs, by the same rule for every contender."""
        start = self.now()
        for index in range(self._options.size(REPEATS, 1)):
            if index >= 2 and self.now() - start > ENOUGH_SECONDS:
                return
            yield index

    def best(self, run: Callable[[], object]) -> float:
        """Return the seconds that the fastest of a few calls takes."""
        return min(self.once(run)[0] for _ in self.repeats())

    def reset_peak(self) -> None:
        """Hand freed memory back, and start the peak anew from what is in use."""
        if not self._options.in_process:  # Slow in a large process, whose peak says little anyway.
            gc.collect()
            with suppress(OSError, AttributeError):
                ctypes.CDLL(None).malloc_trim(0)
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def peak_mb(self) -> float:
        """Return the peak since the last reset, above the loaded process, in 10⁶ bytes."""
        return max(self._peak_bytes() - self._loaded, 0) / 1e6

    def _peak_bytes(self) -> float:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        status = Path("/proc/self/status")
        if not status.exists():
            return math.nan
        fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
        # Library code is paged in on first use, and is not working memory.
        return 1024 * (int(fields["VmHWM"].split()[0]) - int(fields["RssFile"].split()[0]))
