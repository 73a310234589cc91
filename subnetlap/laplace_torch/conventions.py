"""laplace-torch's way of counting weights and of calling a model, turned into ours."""

from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..data.reading import make_batch
from ..data.streams import nonempty
from ..errors import SubnetlapError
from ..subnet import Subnet, of_tensors, parts_of
from ..support.devices import CPU

T = TypeVar("T")


def subnet_of(model: nn.Module, trainable: Sequence[Tensor], indices: Tensor | None) -> Subnet:
    """The subnet whose `indices` (S,) count the `trainable` tensors only; None is all of those."""
    counted = {id(weight) for weight in trainable}
    positions = [p for p, weight in enumerate(model.parameters()) if id(weight) in counted]
    if not positions:
        raise SubnetlapError("The model has no trainable weights, and only those are counted.")
    if indices is None:
        return of_tensors(model, positions)
    sizes = torch.tensor([weight.numel() for weight in model.parameters()], device=CPU)
    ends = sizes[positions].cumsum(0)  # of the trainable tensors, as laplace-torch counts
    frozen_before = sizes.cumsum(0)[positions] - ends
    if indices.dtype != torch.int64 or ((indices < 0) | (indices >= ends[-1])).any():
        raise SubnetlapError(
            f"subnetwork_indices must be int64 in 0..{int(ends[-1]) - 1}, as they count the "
            "trainable weights only."
        )
    skipped = frozen_before[torch.searchsorted(ends, indices, right=True)]
    return Subnet.from_indices(model, indices + skipped)


def indices_of(model: nn.Module, subnet: Subnet) -> Tensor:
    """A subnet's indices (S,) among the trainable weights, as laplace-torch counts them."""
    weights = list(model.parameters())
    indices = subnet.indices
    for part in parts_of(subnet):
        if not weights[part.position].requires_grad:
            raise SubnetlapError(
                f"{part.name} is frozen, and laplace-torch counts trainable weights only; "
                "call requires_grad_(True) on it."
            )
        frozen = (weight for weight in weights[: part.position] if not weight.requires_grad)
        indices[part.columns] -= sum(weight.numel() for weight in frozen)
    return indices


def batch_of(x: object, y: Tensor | None = None) -> Batch:
    """Make a batch of `x`: a tuple is the arguments, and all else, a mapping too, the only one."""
    return nonempty(make_batch(x if isinstance(x, tuple) else (x,), y))


@contextmanager
def keeping_class_of(x: object, model: nn.Module) -> Iterator[None]:
    """Give the model its input in the class of `x`, as it may read a tokeniser's `.input_ids`."""
    if not isinstance(x, UserDict):
        yield
        return

    def restore(_: nn.Module, args: tuple[Any, ...]) -> tuple[object]:
        twin = copy(x)
        twin.data = args[0]
        return (twin,)

    with model.register_forward_pre_hook(restore, prepend=True):
        yield


def likelihood_on(device: torch.device, likelihood: T) -> T:
    """A copy of laplace-torch's likelihood with its weights or noise on `device`.

    Left to itself, it would move and cast them in one step.
    """
    twin = copy(likelihood)
    for name, value in vars(likelihood).items():
        if isinstance(value, Tensor):
            vars(twin)[name] = value.to(device)
    return twin
