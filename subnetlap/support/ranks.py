"""Several processes fitting one posterior: agreeing, failing together, and merging their sums."""

import pickle
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from threading import Event
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from ..errors import SubnetlapError
from .devices import CPU

T = TypeVar("T")

_REPORT_SECONDS = 1.0


class Ranks:
    """A process group, or for None this process alone. Every rank must make the same calls."""

    def __init__(self, group: "dist.ProcessGroup | None", model: object) -> None:
        self.group = group
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise SubnetlapError(
                "group must be a process group that this process is in, such as "
                f"torch.distributed.group.WORLD after init_process_group; got {group!r}."
            )
        self.rank = 0 if group is None else dist.get_rank(group)
        weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
        self.device = next((weight.device for weight in weights), CPU)

    def gather(self, value: T) -> list[T]:
        """Send a picklable value to all ranks, and return every rank's, in order."""
        if self.group is None:
            return [value]
        try:
            sent: bytes | str = pickle.dumps(value)
        except Exception as error:  # inside the collective, it would leave the others waiting
            sent = f"{type(error).__name__}: {error}"
        values: list[Any] = [None] * dist.get_world_size(self.group)
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, sent, group=self.group)
        for rank, got in enumerate(values):
            if isinstance(got, str):
                raise SubnetlapError(f"Rank {rank} could not send a value to the others: {got}")
        # Each pickle is dropped as soon as it is read, since they may be large.
        return [pickle.loads(values.pop(0)) for _ in range(len(values))]

    def together(self, step: Callable[[], T]) -> T:
        """Run a local step. If it fails anywhere it fails everywhere, so that nobody waits."""
        try:
            result = step()
        except BaseException as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise SubnetlapError(f"Rank {rank} failed with {message}")
        return result

    def from_leader(self, step: Callable[[], T], leader: int = 0) -> T:
        """One rank runs a step that makes no collective call, and all get its result.

        It reports as it works, or the others' wait would run into the group's timeout.
        """
        if self.group is None:
            return step()

        def follow() -> None:
            while self.gather(None)[leader]:
                pass

        role: Callable[[], Any] = partial(self._lead, step) if self.rank == leader else follow
        result = self.together(role)
        return self.gather(result)[leader]

    def _lead(self, step: Callable[[], T]) -> T:
        done = Event()

        def report() -> None:
            while not done.wait(_REPORT_SECONDS):
                self.gather(True)
            self.gather(False)

        with ThreadPoolExecutor(1) as pool:
            reports = pool.submit(report)
            try:
                return step()
            finally:
                done.set()
                reports.result()

    def require_same(self, what: str, cure: str, value: object) -> None:
        """Refuse on every rank if two have different values. Those that pass None are not asked."""
        values = {rank: got for rank, got in enumerate(self.gather(value)) if got is not None}
        first = min(values, default=0)
        for rank, got in values.items():
            if rank != first and got != values[first]:
                raise SubnetlapError(f"Ranks {first} and {rank} have different {what}; {cure}.")

    def real_examples(self, data: object) -> int | None:
        """How many of this rank's examples come before a DistributedSampler's padding."""
        if self.group is None:
            return None
        holders = getattr(data, "batch_sampler", None), data, getattr(data, "sampler", None)
        for sampler in (getattr(holder, "sampler", None) for holder in holders):
            if isinstance(sampler, DistributedSampler) and isinstance(sampler.dataset, Sized):
                return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
        return None

    def sum_in_place(self, tensor: torch.Tensor) -> None:
        """Replace a tensor by its sum over the ranks. There must be a process group."""
        dist.all_reduce(tensor, group=self.group)
