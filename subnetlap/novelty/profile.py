"""The scores that compare an input's profile with those of the calibration data.

A *profile* is a vector of features in which a departure from the usual counts in any direction.
"""

from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..posterior.state import FitState
from ..support.saved import Saved
from .base import OTHER_AXES, Score, moments_of, standardised
from .features import NoveltyFeatures

_FOLDS = 5
_SHRINKAGE = 0.01  # of the profiles' covariance, towards a multiple of the identity
_PSEUDO_EXAMPLES = 2  # at the overall mean, in each class's mean


class _ProfileDistance(Score):
    """The log of the squared Mahalanobis distance from the predicted class's mean profile."""

    profile_moments: Tensor  # (2, d)
    classes: Tensor  # (c,), sorted: those that were predicted for calibration examples
    class_means: Tensor  # (c, d), of standardised profiles
    whitener: Tensor  # (d, d)

    @staticmethod
    @abstractmethod
    def _profile(features: NoveltyFeatures) -> Tensor:
        """(n, d)."""

    def forward(self, features: NoveltyFeatures) -> Tensor:
        profile = self._profile(features)
        if profile.shape[1] != self.profile_moments.shape[1]:
            raise SubnetlapError(OTHER_AXES)
        if torch.compiler.is_compiling():  # ONNX has no search
            places = (self.classes < features.classes.unsqueeze(1)).long().sum(dim=1)
        else:
            places = torch.searchsorted(self.classes, features.classes)
        places = places.clamp(max=self.classes.shape[0] - 1)
        is_known = self.classes[places] == features.classes
        means = self.class_means[places] * is_known.unsqueeze(1)
        residuals = standardised(profile, self.profile_moments) - means
        # The 1 keeps a short profile that lies right on its mean from seeming extreme.
        return (residuals @ self.whitener).square().sum(dim=1).log1p()

    @classmethod
    def learn(cls, features: NoveltyFeatures, state: FitState) -> Self:
        return cls._of(features)

    def held_out(self, features: NoveltyFeatures, examples: Tensor) -> Tensor:
        # A profile is closer to a mean that it helped to make, so distances are taken across folds.
        folds = examples.unique(return_inverse=True)[1] % _FOLDS
        distances = features.log_spreads.new_empty(len(folds))
        for fold in folds.unique():
            in_fold = folds == fold
            distances[in_fold] = self._of(features.rows(~in_fold))(features.rows(in_fold))
        return distances

    @classmethod
    def file_prefix(cls) -> str:
        return "novelty."

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        count, width = saved.tensors["class_means"].shape
        if not count:
            raise KeyError("class_means")
        return cls(
            profile_moments=saved.shaped("profile_moments", 2, width),
            classes=saved.shaped("classes", count),
            class_means=saved.tensors["class_means"],
            whitener=saved.shaped("whitener", width, width),
        )

    @classmethod
    def _of(cls, features: NoveltyFeatures) -> Self:
        profile = cls._profile(features)
        moments = moments_of(profile)
        profile = standardised(profile, moments)
        classes, index, counts = features.classes.unique(return_inverse=True, return_counts=True)
        sums = profile.new_zeros(len(classes), profile.shape[1]).index_add_(0, index, profile)
        means = sums / (counts.unsqueeze(1) + _PSEUDO_EXAMPLES)
        residuals = profile - means[index]
        covariance = residuals.T @ residuals / len(residuals)
        covariance.diagonal().add_(_SHRINKAGE * covariance.diagonal().mean().clamp(min=0.1))
        whitener = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
        return cls(profile_moments=moments, classes=classes, class_means=means, whitener=whitener)


class LayerProfile(_ProfileDistance):
    """The distance of the direction and length of every layer's input, beside the outputs."""

    name = "layer_profile"

    @classmethod
    def applies(cls, features: NoveltyFeatures) -> bool:
        return features.has_layers

    @staticmethod
    def _profile(features: NoveltyFeatures) -> Tensor:
        return torch.cat([features.layers.flatten(1), features.outputs], dim=1)


class VarianceProfile(_ProfileDistance):
    """The distance of the variances, beside the outputs, where no layer's inputs are known."""

    name = "variance_profile"

    @classmethod
    def applies(cls, features: NoveltyFeatures) -> bool:
        return not features.has_layers

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        return 0.5

    @staticmethod
    def _profile(features: NoveltyFeatures) -> Tensor:
        return torch.cat([features.log_spreads, features.outputs], dim=1)
