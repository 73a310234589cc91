"""Seeded draws that leave the global generators alone and agree on every device."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from ..errors import check_count
from .devices import send

Seed = int | torch.Generator | None


def resolve_seed(seed: Seed) -> int:
    """Turn a user's seed into an integer: itself, a generator's next, or for None a fresh one."""
    if seed is None:
        return int(np.random.default_rng().integers(2**62))
    if isinstance(seed, torch.Generator):
        return int(torch.randint(2**62, (), generator=seed, device=seed.device))
    return check_count("seed", seed, minimum=0)


@contextmanager
def generators_restored(devices: Collection[torch.device]) -> Iterator[None]:
    """Leave torch's generators for the host and for these devices as they were."""
    with ExitStack() as stack:
        accelerators = [device for device in devices if device.type != "cpu"]
        for kind in {device.type for device in accelerators} or {"cpu"}:  # each forks the host's
            of_kind = [device for device in accelerators if device.type == kind]
            stack.enter_context(torch.random.fork_rng(of_kind, device_type=kind))
        yield


def generator_states(devices: Collection[torch.device]) -> list[bytes]:
    """The states of torch's generators for the host and these devices. Any draw changes one."""
    states = [torch.get_device_module(d).get_rng_state(d) for d in devices if d.type != "cpu"]
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *states)]


def generator(seed: Seed) -> np.random.Generator:
    """A new NumPy generator for a user's seed."""
    return np.random.default_rng(resolve_seed(seed))


def normal(rng: np.random.Generator, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Float64 standard normal draws, made on the host so that every device gets the same."""
    return send(torch.from_numpy(rng.standard_normal(shape)), device)


def signs(seed: int, offset: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Float64 ±1, from `offset` on in one stream, so that no split into chunks changes them."""
    bits = np.random.PCG64(seed)
    bits.advance(offset)
    draws = np.random.Generator(bits).random(shape)
    return send(torch.from_numpy(np.where(draws < 0.5, -1.0, 1.0)), device)
