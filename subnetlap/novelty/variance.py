"""The score that the outputs' variance gives."""

from torch import Tensor

from .base import Score
from .features import NoveltyFeatures


class VarianceRatio(Score):
    """How much more variance a weak prior gives: much, along weights that no data pinned down."""

    name = "variance_ratio"

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        if features.has_classes and features.distances is not None and features.owners is None:
            return 0.0  # each row's own distances tell more, from one forward pass
        return 2 / 3 if features.has_layers else 1.0

    def forward(self, features: NoveltyFeatures) -> Tensor:
        return features.log_spreads[:, 0] - features.log_spreads[:, 1]
