"""The scores that compare layers' inputs with their input factors from training."""

from torch import Tensor

from .base import Score
from .features import NoveltyFeatures


class LastLayerInputs(Score):
    """How unusual the direction of the input to the posterior's final layer is."""

    name = "last_layer_inputs"
    reads_variances = False

    @classmethod
    def applies(cls, features: NoveltyFeatures) -> bool:
        return features.has_layers

    def forward(self, features: NoveltyFeatures) -> Tensor:
        return features.layers[:, -1, 0]


class AllLayerInputs(LastLayerInputs):
    """How unusual the directions of the layers' inputs are, on average."""

    name = "all_layer_inputs"

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        return 1 / 3

    def forward(self, features: NoveltyFeatures) -> Tensor:
        return features.layers[..., 0].nanmean(dim=1)
