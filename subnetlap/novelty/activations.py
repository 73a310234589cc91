"""The scores that read an input's distances from the training data's activations.

For classes, the neighbours weigh most: a shift that they see is likely to do harm, while the
layers also see many that the network copes with. docs/results.md says how the weights were chosen.
"""

import torch
from torch import Tensor

from .base import Score
from .features import NoveltyFeatures
from .profile import ProfileDistance, Profiles


class _OfDistances(Score):
    """A score that reads distances and no variance, and so takes one forward pass."""

    reads_variances = False

    @classmethod
    def applies(cls, features: NoveltyFeatures) -> bool:
        return features.distances is not None


class Neighbours(_OfDistances):
    """How far the last layer's input is from any in training. It sees new classes."""

    name = "neighbours"

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        return 2.0 if features.has_classes else 1.5

    def forward(self, features: NoveltyFeatures) -> Tensor:
        assert features.distances is not None
        return features.for_each_row(features.distances[:, -1])


class LayerDistances(_OfDistances):
    """How far the layers' inputs are from the training data's, on average. It sees corruptions.

    A layer counts by the square of its depth, as what the network has undone by then does no harm.
    """

    name = "layer_distances"

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        return 2 / 3 if features.has_classes else 0.25

    def forward(self, features: NoveltyFeatures) -> Tensor:
        assert features.distances is not None
        by_layer = features.distances[:, :-1]
        weights = torch.ones_like(by_layer).cumsum(dim=1).square()
        return features.for_each_row((by_layer * weights).sum(dim=1) / weights.sum(dim=1))


class ActivationProfile(_OfDistances, ProfileDistance):
    """How unusual the layers' distances are together, beside the outputs.

    Blur and low contrast lower some of those distances, so both directions count.
    """

    name = "activation_profile"

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        return 1 / 3 if features.has_classes else 0.5

    def profiles(self, features: NoveltyFeatures) -> Profiles:
        assert features.distances is not None
        distances = features.distances[:, :-1]
        if features.owners is None:
            return Profiles(torch.cat([distances, features.outputs], dim=1), features.classes)
        # Positions that share their distances have no one class, or one spread of the logits.
        blank = distances.new_zeros(distances.shape[0], features.outputs.shape[1])
        classes = features.classes.new_zeros(distances.shape[0])
        return Profiles(torch.cat([distances, blank], dim=1), classes, features.owners)

    @classmethod
    def file_prefix(cls) -> str:
        return f"novelty.{cls.name}."
