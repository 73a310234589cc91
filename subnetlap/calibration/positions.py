"""What the search reads: positions with a target, cut down so that one NLL takes milliseconds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ..evaluation.ranked import RankedClasses, binned
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.categorical import CategoricalLikelihood
from ..novelty.features import NoveltyFeatures
from ..support.devices import CPU

_MOST_OUTPUTS = 2**16
_MOST_POSITIONS = 2**13
_MOST_AVERAGED = 2**10  # positions, for a link that scores each at hundreds of points
_MOST_UNBINNED = 48  # classes
_ABSENT_LOGIT = -1e30


@dataclass(frozen=True, eq=False)
class Positions:
    """Positions with a target, each as an example of its own."""

    likelihood: FoldedLikelihood
    f: Tensor  # (n, 1, width)
    y: Tensor
    spreads: Tensor  # (n, 1, ridges, g, g), at a curvature scale of 1
    feature_rows: Tensor  # (n,): where each one's novelty features are among the `Observations`
    novelty: Tensor | None = None  # (n, 1, 1), once it is learnt

    @classmethod
    def joined(cls, pieces: Sequence["Positions"]) -> "Positions":
        """Join pieces of one form, and drop any class weights, as a prediction is scored."""
        tensors = {
            name: torch.cat([piece.tensors[name] for piece in pieces]) for name in pieces[0].tensors
        }
        likelihood, tensors["y"] = pieces[0].likelihood.unweighted(tensors["y"])
        return cls(likelihood, **tensors)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that has a row for each position, by the name of its field."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def smoothed(self, scale: float, share: float) -> "Positions":
        """Replace a `share` of each label by what the network says at this `scale`."""
        return replace(self, y=self.likelihood.link.smoothed_labels(self.f, self.y, scale, share))


class Observations(NamedTuple):
    """All that novelty and the link are tuned on, for one data set."""

    positions: list[Positions]
    features: NoveltyFeatures  # for each number in `Prediction.novelty` that has a target
    examples: Tensor  # the number of the example that each row of those belongs to

    def with_novelty(self, novelty: Tensor) -> list[Positions]:
        """Give the positions, each with the novelty of its row of the features."""
        return [
            replace(part, novelty=novelty.to(part.f.device)[part.feature_rows].view(-1, 1, 1))
            for part in self.positions
        ]


def for_search(parts: Sequence[Positions]) -> list[Positions]:
    """Stand in for these positions by a bounded number on the host, with few outputs each."""
    likelihood = parts[0].likelihood
    if likelihood.user_class is None:  # a user's formula may hold tensors on the model's device
        parts = [_on_host(part) for part in parts]
    if type(likelihood) is CategoricalLikelihood:
        parts = [_with_few_classes(parts)]

    count = sum(len(part.f) for part in parts)
    outputs = sum(part.f.numel() for part in parts)
    share = min(_MOST_POSITIONS / count, _MOST_OUTPUTS / outputs)
    if likelihood.link.allowance.lowest_onset is None:
        share = min(share, _MOST_AVERAGED / count)
    return [_stratified(part, share) for part in parts]


def _on_host(part: Positions) -> Positions:
    moved = {name: tensor.to(CPU) for name, tensor in part.tensors.items()}
    return Positions(part.likelihood, **moved)


def _with_few_classes(parts: Sequence[Positions]) -> Positions:
    """One part for softmaxes of any widths, in which many classes are binned by their ranks."""
    classes = max(part.f.shape[2] for part in parts)
    whole = Positions.joined([_with_classes(part, classes) for part in parts])
    if classes <= _MOST_UNBINNED:
        return whole
    # A temperature's NLL is linear in the target's logit, so a soft label needs only their mean.
    at_target = (whole.f * whole.y).sum(dim=2) / whole.y.sum(dim=2)
    f, y = binned(at_target, whole.f[:, 0], classes)
    return replace(whole, likelihood=RankedClasses(classes=classes), f=f, y=y)


def _with_classes(part: Positions, classes: int) -> Positions:
    """With impossible classes added up to that many, and each class's share as the target."""
    width = part.f.shape[2]
    shares = part.y if part.y.is_floating_point() else one_hot(part.y, width).to(part.f.dtype)
    if width == classes:
        return replace(part, y=shares)
    missing = (0, classes - width)
    return replace(part, f=pad(part.f, missing, value=_ABSENT_LOGIT), y=pad(shares, missing))


def _stratified(part: Positions, share: float) -> Positions:
    """A `share` of the positions, evenly spread by their loss, which keeps the share of errors."""
    if share >= 1:
        return part
    order = part.likelihood.log_prob(part.f, part.y).argsort(stable=True)
    count = math.ceil(share * len(order))
    middles = (2 * torch.arange(count, device=order.device) + 1) * len(order) // (2 * count)
    kept = {name: tensor[order[middles]] for name, tensor in part.tensors.items()}
    return Positions(part.likelihood, **kept)
