"""Selectors that rank the weights by their values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import SubnetlapError
from ..model.fingerprint import bare_name
from ..subnet import Subnet, weight_count
from ..support.devices import to_float64, widen
from ..support.lock import locked
from .base import SelectionTask, Selector, SizedSelector
from .ranking import above, apportion, check_size, largest, on_host, to_count

_SLAB = 2**22  # weights that are scored at once

# From a tensor's name and values to its scores, a slab at a time.
_Score = Callable[[str, Tensor], Iterator[np.ndarray]]


@dataclass(frozen=True)
class LargestMagnitude(Selector):
    """The `n` weights of largest magnitude, or all with a magnitude of at least `threshold`.

    >>> len(sl.select.LargestMagnitude(0.2)(nn.Linear(4, 3)))
    3
    """

    n: int | float | None = None
    threshold: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.n is None) == (self.threshold is None):
            raise SubnetlapError("LargestMagnitude takes either n or threshold=, and not both.")
        if self.n is not None:
            check_size(self.n)

    @locked()
    def _select(self, task: SelectionTask) -> Subnet:
        model = task.model
        if self.threshold is None:
            assert self.n is not None
            return _globally(model, self.n, _magnitudes)
        scores = partial(_all_scores, model, _magnitudes)
        indices = above(scores, self.threshold, ties=weight_count(model))
        if not len(indices):
            top = max(float(piece.max(initial=0)) for piece in scores())
            raise SubnetlapError(
                f"No weight reaches threshold={self.threshold}; the largest magnitude is {top:.4g}."
            )
        return Subnet.from_indices(model, indices)


@dataclass(frozen=True)
class LayerWise(SizedSelector):
    """`n` weights in all: the largest magnitudes of each tensor, in proportion to its size.

    >>> len(sl.select.LayerWise(0.2)(nn.Linear(4, 3)))
    3
    """

    @locked()
    def _select(self, task: SelectionTask) -> Subnet:
        return _per_tensor(task.model, self.n, _magnitudes)


@dataclass(frozen=True, eq=False)
class LargestUpdate(SizedSelector):
    """The `n` weights that moved most from `reference`, a model or a state dict.

    With `layerwise`, each tensor gives a share in proportion to its size.

    >>> before, after = nn.Linear(4, 3), nn.Linear(4, 3)
    >>> len(sl.select.LargestUpdate(5, before)(after))
    5
    """

    reference: nn.Module | Mapping[str, Tensor] = field(repr=False)
    layerwise: bool = field(default=False, kw_only=True)

    @locked()
    def _select(self, task: SelectionTask) -> Subnet:
        state = self.reference
        if isinstance(state, nn.Module):
            state = state.state_dict()
        if not isinstance(state, Mapping):
            raise SubnetlapError(
                f"reference must be a model or a state dict, not {type(state).__name__}."
            )
        bare = {bare_name(name): tensor for name, tensor in state.items()}

        def movement(name: str, weight: Tensor) -> Iterator[np.ndarray]:
            before = state.get(name, bare.get(bare_name(name)))
            if before is None or before.shape != weight.shape:
                has = "no such tensor" if before is None else f"shape {tuple(before.shape)}"
                raise SubnetlapError(
                    f"{name} has shape {tuple(weight.shape)}, but the reference has {has}; "
                    "give a reference of the same architecture."
                )
            for now, then in zip(_slabs(weight), _slabs(before), strict=True):
                if then.dtype == torch.float64:  # which the weight's device may lack
                    now = to_float64(now)
                yield on_host((now - then.to(now.device)).abs(), name)

        take_largest = _per_tensor if self.layerwise else _globally
        return take_largest(task.model, self.n, movement)


def _slabs(tensor: Tensor) -> Iterator[Tensor]:
    return map(widen, tensor.detach().reshape(-1).split(_SLAB))


def _magnitudes(name: str, weight: Tensor) -> Iterator[np.ndarray]:
    return (on_host(slab.abs(), name) for slab in _slabs(weight))


def _all_scores(model: nn.Module, score: _Score) -> Iterator[np.ndarray]:
    return (piece for name, weight in model.named_parameters() for piece in score(name, weight))


def _globally(model: nn.Module, n: int | float, score: _Score) -> Subnet:
    count = to_count(n, weight_count(model))
    return Subnet.from_indices(model, largest(partial(_all_scores, model, score), count))


def _per_tensor(model: nn.Module, n: int | float, score: _Score) -> Subnet:
    count = to_count(n, weight_count(model))
    named = list(model.named_parameters())
    shares = apportion(count, [weight.numel() for _, weight in named])
    indices = []
    offset = 0
    for (name, weight), share in zip(named, shares, strict=True):
        if share:
            indices.append(largest(partial(score, name, weight), share) + offset)
        else:
            next(score(name, weight), None)  # a tensor without a share must still be valid
        offset += weight.numel()
    return Subnet.from_indices(model, np.concatenate(indices))
