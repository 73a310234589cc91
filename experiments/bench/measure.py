"""Time and peak memory of one contender, in a process of its own."""

import ctypes
import gc
import math
import multiprocessing
import pickle
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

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
    out: Path = Path("results")

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full


@dataclass
class Measurement:
    """One contender's result. `values` holds what it computed, for comparing with the others."""

    seconds: float
    examples: int
    peak_mb: float
    setting: str = ""
    values: dict[str, Any] = field(default_factory=dict)

    @property
    def ms(self) -> float:
        """Milliseconds per example."""
        return 1000 * self.seconds / self.examples


class ContenderError(RuntimeError):
    """A contender raised, was killed, or ran out of time."""


class Meter:
    """Measures against the memory in use at its creation: make it once model and data are loaded.

    The peak includes warm-up runs, since memory that the allocator keeps from them would otherwise
    hide what the timed runs need. On the CPU it needs Linux, and is NaN elsewhere.
    """

    def __init__(self, options: Options) -> None:
        self._device = torch.device(options.device)
        self._repeats = options.size(REPEATS, 1)
        self.reset_peak()
        self._loaded = self._peak_bytes()

    def now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def once(self, run: Callable[[], T]) -> tuple[float, T]:
        """Seconds that one call takes, and its result."""
        start = self.now()
        result = run()
        return self.now() - start, result

    def repeats(self) -> Iterator[int]:
        """Counts the timed runs, by the same rule for every contender."""
        start = self.now()
        for index in range(self._repeats):
            if index >= 2 and self.now() - start > ENOUGH_SECONDS:
                return
            yield index

    def best(self, run: Callable[[], object]) -> float:
        """Seconds that the fastest of a few calls takes."""
        return min(self.once(run)[0] for _ in self.repeats())

    def reset_peak(self) -> None:
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            return
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def peak_mb(self) -> float:
        """Peak since the last reset, above the loaded process, in units of 10⁶ bytes."""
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


def preload(modules: Iterable[str]) -> None:
    """Import these once, in the idle process from which every contender is forked."""
    multiprocessing.get_context("forkserver").set_forkserver_preload(list(modules))


def isolated(function: Callable[..., T], *args: object, timeout: float | None = None) -> T:
    """Return `function(*args)`, computed in a fresh process."""
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise ContenderError(f"no result within {timeout} s")
        succeeded, result = pickle.loads(receiver.recv_bytes())
        process.join(timeout=10)
    except EOFError:
        raise ContenderError("the process died, probably for lack of memory") from None
    finally:
        process.kill()
        process.join()
        receiver.close()
    if not succeeded:
        raise ContenderError(result)
    return result


def _answer(sender: Connection, function: Callable[..., object], args: tuple[object, ...]) -> None:
    # TF32 would make the contenders' results differ, and their work unequal.
    torch.backends.cudnn.allow_tf32 = False
    # The peers warn about their own internals, once per process.
    warnings.filterwarnings("ignore", "Full backward hook is firing|There is a performance drop")
    try:
        answer = True, function(*args)
    except Exception:
        answer = False, traceback.format_exc()
    # Plain pickle copies tensors; multiprocessing's would share memory with a process that ends.
    sender.send_bytes(pickle.dumps(answer))
