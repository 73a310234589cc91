"""A calibration's novelty: the weighted sum of its standardised scores."""

from collections.abc import Iterable, Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, SubnetlapError
from ..posterior.state import FitState
from ..support.buffers import Constants
from ..support.saved import Saved
from .base import OTHER_AXES, Score, moments_of, standardised
from .features import NoveltyFeatures
from .registry import SCORES, UNNAMED_SCORES

_NAMES = "novelty_scores"  # in a file's header


class Novelty(Constants):
    """Turns features into one number a row, with mean 0 and deviation 1 on the calibration data."""

    score_moments: Tensor  # (2, scores)
    weights: Tensor  # (scores,)

    def __init__(self, scores: Sequence[Score], moments: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.scores = nn.ModuleDict({score.name: score for score in scores})
        self.keep(score_moments=moments, weights=weights)

    @classmethod
    def fit(
        cls, features: NoveltyFeatures, examples: Tensor, state: FitState
    ) -> tuple[Self, Tensor]:
        """Learn every score that applies. Also returns the rows' novelty, as if they were new.

        `examples` (n,) numbers the example that each row belongs to.
        """
        features = _as_learnt(features, state)
        kinds = [k for k in SCORES.values() if _can_read(k, features) and k.weight(features)]
        scores = [kind.learn(features, state) for kind in kinds]
        values = torch.stack([score.held_out(features, examples) for score in scores], dim=1)
        moments = moments_of(values)
        weights = values.new_tensor([kind.weight(features) for kind in kinds])
        total = standardised(values, moments) @ weights
        deviation = total.std().clamp(min=0.1)
        return cls(scores, moments, weights / deviation), total / deviation

    def held_out(self, features: NoveltyFeatures, examples: Tensor, state: FitState) -> Tensor:
        """The novelty (n,) of the rows that `fit` saw, as if they were new."""
        features = _as_learnt(features, state)
        scores = cast(Iterable[Score], self.scores.values())
        values = torch.stack([score.held_out(features, examples) for score in scores], dim=1)
        return standardised(values, self.score_moments) @ self.weights

    @property
    def reads_variances(self) -> bool:
        """Whether any score needs the outputs' variance under the weak and the reference prior."""
        return any(SCORES[name].reads_variances for name in self.scores)

    def forward(self, features: NoveltyFeatures) -> Tensor:
        """The novelty of each row, (n,). It is NaN where the outputs' variance is."""
        values = []
        for name, score in self.scores.items():
            if not _can_read(SCORES[name], features):
                raise SubnetlapError(OTHER_AXES)
            values.append(score(features))
        novelty = standardised(torch.stack(values, dim=1), self.score_moments) @ self.weights
        weak, reference = features.log_spreads.unbind(dim=1)
        return novelty.masked_fill((weak - reference).isnan(), torch.nan)

    def saved(self) -> Saved:
        """The scores' names for a header, and all tensors.

        `novelty.score_moments` (2, k) and `novelty.weights` (k,) have each score's mean, deviation
        and weight. A file without the key `novelty_scores` has one of `UNNAMED_SCORES`. With any
        other list the weights are `novelty.named_weights`, so that a reader which ignores the key
        refuses the file. A score's own tensors are its buffers, under its `file_prefix`.
        """
        names = list(self.scores)
        tensors = {"novelty.score_moments": self.score_moments, _weights_key(names): self.weights}
        for name, score in self.scores.items():
            prefix = SCORES[name].file_prefix()
            tensors |= {prefix + key: tensor for key, tensor in score.named_buffers()}
        return Saved({_NAMES: names}, tensors)

    @classmethod
    def restore(cls, saved: Saved, device: torch.device) -> Self:
        """Make again what gave `saved`. A KeyError says that its parts do not fit each other."""
        names = saved.header.get(_NAMES) or UNNAMED_SCORES[saved.tensors["novelty.weights"].numel()]
        for name in names:
            if name not in SCORES:
                raise CheckpointError(
                    f"The file's calibration has the novelty score {name!r}, which this version "
                    "of subnetlap lacks. Upgrade subnetlap, or fit and calibrate again."
                )
        if len(set(names)) < len(names):
            raise KeyError(_NAMES)
        scores = [SCORES[name].restore(saved.under(SCORES[name].file_prefix())) for name in names]
        moments = saved.shaped("novelty.score_moments", 2, len(names))
        novelty = cls(scores, moments, saved.shaped(_weights_key(names), len(names)))
        if not all(tensor.isfinite().all() for tensor in novelty.buffers()):
            raise KeyError("novelty")
        return novelty.to(device)


def _as_learnt(features: NoveltyFeatures, state: FitState) -> NoveltyFeatures:
    """Where the classes may be swapped, none has a usual profile of its own."""
    if not state.likelihood.is_symmetric:
        return features
    return features._replace(classes=torch.zeros_like(features.classes))


def _can_read(kind: type[Score], features: NoveltyFeatures) -> bool:
    return kind.applies(features) and (features.has_variances or not kind.reads_variances)


def _weights_key(names: list[str]) -> str:
    """A release that reads no names must fail on other scores, and not take them for its own."""
    return "novelty.weights" if names in UNNAMED_SCORES.values() else "novelty.named_weights"
