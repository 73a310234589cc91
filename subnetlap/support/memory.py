"""How much memory is left, and refusing work that would not fit."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from ..errors import TooLargeError, check_count
from .devices import CPU, float64_device, is_out_of_memory


class _DefaultLimit(int):
    """A limit that the user did not choose, and that chunks on a GPU need not keep to."""


DEFAULT_MEMORY_LIMIT: int = _DefaultLimit(2**30)
_LEAST_FOR_CHUNKS = 2**26


class _Cgroup(NamedTuple):
    """Where one version of Linux's control groups states a memory limit and its use."""

    limit: str
    used: str
    reclaimable: tuple[str, ...]  # entries of memory.stat; shared memory is not among them


_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CACHES_V1 = ("total_active_file", "total_inactive_file")
_CACHES_V2 = ("active_file", "inactive_file", "slab_reclaimable")
_CGROUPS = {  # by the controller, as /proc/self/cgroup names it
    "memory": _Cgroup("memory.limit_in_bytes", "memory.usage_in_bytes", _CACHES_V1),
    "": _Cgroup("memory.max", "memory.current", _CACHES_V2),
}


def check_limit(limit: int) -> int:
    """Check a user's `memory_limit`. The default stays known as the default."""
    return limit if isinstance(limit, _DefaultLimit) else check_count("memory_limit", limit)


def limit_for_chunks(limit: int, devices: Iterable[torch.device]) -> int:
    """The user's limit, or by default on GPUs up to half of what is free on the fullest one.

    On the host, the default gives way to a `ulimit`. It is a power of two, so that a little more or
    less room seldom changes chunks and rounding.
    """
    if not isinstance(limit, _DefaultLimit):
        return limit
    cards = set()
    for device in devices:  # lazily, as on a CPU the first weight settles it
        if not (device in cards or _has_own_memory(device)):
            return min([limit, *map(_half_of, _room_under_ulimits())])
        cards.add(device)
    return _half_of(min(map(available_bytes, cards)))


def available_bytes(device: torch.device) -> int:
    """How much can still be allocated for work on a device, counting what caches would give up."""
    if _has_own_memory(device):
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached
    rooms = psutil.virtual_memory().available, *_room_in_cgroups(), *_room_under_ulimits()
    return max(0, min(rooms))


def require_memory(needed: int, device: torch.device, what: str, cure: str) -> None:
    """Refuse to allocate `needed` bytes if they are not free. `what` and `cure` word the error."""
    if needed <= 2**24:  # not worth the time that asking takes
        return
    available = available_bytes(device)
    if needed > available:
        raise TooLargeError(
            f"{what} needs {needed:,} bytes ({needed / 1e9:,.1f} GB) of memory, but only "
            f"{available / 1e9:,.1f} GB are free on {device}. {cure}"
        )


@contextmanager
def refusing_exhaustion(call: str) -> Iterator[None]:
    """Name the cure where the host refuses memory that nothing had counted, such as a model's."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error) or "DefaultCPUAllocator" not in str(error):
            raise
        raise TooLargeError(
            f"{call} ran out of memory, with {available_bytes(CPU) / 1e9:,.1f} GB free on the "
            "host. Pass shorter or fewer examples, or a lower memory_limit."
        ) from error


def _half_of(room: int) -> int:
    return 2 ** (max(room // 2, _LEAST_FOR_CHUNKS).bit_length() - 1)


def _has_own_memory(device: torch.device) -> bool:
    """A device without float64 leaves its sums to the host, whose memory then bounds the work."""
    if device.type in ("cpu", "meta") or float64_device(device) != device:
        return False
    return hasattr(torch.get_device_module(device), "mem_get_info")


def _room_under_ulimits() -> Iterator[int]:
    """The room under `ulimit -v` and `ulimit -d`, which count what is mapped, used or not."""
    if sys.platform != "linux":  # other systems do not enforce them
        return
    import resource

    for kind, usage in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - getattr(psutil.Process().memory_info(), usage)


def _room_in_cgroups() -> Iterator[int]:
    """The room under each limit that holds for this process: a job's may be on any ancestor."""
    try:
        lines = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in _CGROUPS.keys() & controllers.split(","):
            for folder in (group, *group.parents):  # in a container only the root may exist
                with suppress(OSError, ValueError):  # no such group, or its limit is "max"
                    yield _room_in(_CGROUP_ROOT / controller / folder, _CGROUPS[controller])


def _room_in(folder: Path, kind: _Cgroup) -> int:
    left = int((folder / kind.limit).read_text()) - int((folder / kind.used).read_text())
    sizes = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return left + sum(int(sizes.get(name, 0)) for name in kind.reclaimable)
