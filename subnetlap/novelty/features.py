"""What a pass shows of an input, with one row for each number in `Prediction.novelty`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout

_TINY = 1e-300


class NoveltyFeatures(NamedTuple):
    """All that a score may read of n examples or positions. Real values are in float64."""

    log_spreads: Tensor  # (n, 2): of the outputs' variance, under the weak and the reference prior
    layers: Tensor  # (n, L, 2), as `InputScores.of_layers`; L is 0 without input factors
    outputs: Tensor  # (n, m): what the link reads from the outputs themselves
    classes: Tensor  # (n,): the predicted ones, or zeros

    @classmethod
    def of(
        cls,
        likelihood: FoldedLikelihood,
        layout: OutputLayout,
        f: Tensor,
        spreads: Tensor,
        layers: Tensor | None,
    ) -> "NoveltyFeatures":
        """Gather the features of folded outputs f.

        `spreads` (2, batch, positions, g, g) are under the weak and the reference prior.
        """
        log_spreads = _log_traces(spreads, layout)
        classes, outputs = likelihood.link.output_features(f)
        if is_flat(layout) and layout.positions > 1:
            classes = torch.zeros_like(classes[:, 0])  # no one class stands for the example
        if layers is None or not layers.shape[1]:
            layers = log_spreads.new_zeros(log_spreads.shape[0], 0, 2)
        return cls(log_spreads, layers, _per_novelty(outputs, layout), classes.flatten())

    @property
    def has_layers(self) -> bool:
        """Whether any layer's inputs were compared with those of the training data."""
        return self.layers.shape[1] > 0

    def rows(self, which: Tensor) -> "NoveltyFeatures":
        """The rows that an index or a mask picks."""
        return NoveltyFeatures(*(values[which] for values in self))


def is_flat(layout: OutputLayout) -> bool:
    """Whether an example has one novelty, and not one at each position."""
    return len(layout.shape) <= 1


def as_field(novelty: Tensor, layout: OutputLayout) -> Tensor:
    """Give one novelty for each row, (n,), the shape of `Prediction.novelty`."""
    return novelty if is_flat(layout) else novelty.view(-1, *layout.position_shape)


def share_of_prior(spread: Tensor, prior_spread: Tensor, layout: OutputLayout) -> Tensor:
    """The novelty before calibration, (n,): the log of the share of the prior's variance left."""
    log_spreads = _log_traces(torch.stack([spread, prior_spread]), layout)
    return log_spreads[:, 0] - log_spreads[:, 1]


def _log_traces(spreads: Tensor, layout: OutputLayout) -> Tensor:
    """(R, batch, positions, g, g) -> (n, R)."""
    traces = spreads.diagonal(dim1=3, dim2=4).sum(dim=3).movedim(0, 2)
    return _per_novelty(traces, layout).clamp(min=_TINY).log()


def _per_novelty(values: Tensor, layout: OutputLayout) -> Tensor:
    """(batch, positions, m) -> (n, m)."""
    return values.mean(dim=1) if is_flat(layout) else values.flatten(0, 1)
