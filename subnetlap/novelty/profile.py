"""The scores that compare an input's profile with those of the calibration data.

A *profile* is a vector of features in which a departure from the usual counts in any direction.
"""

from abc import abstractmethod
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..posterior.state import FitState
from ..support.devices import CPU, send
from ..support.saved import Saved
from .base import OTHER_AXES, Score, moments_of, standardised
from .features import NoveltyFeatures

_FOLDS = 5
_SHRINKAGE = 0.01  # of the profiles' covariance, towards a multiple of the identity
_PSEUDO_EXAMPLES = 2  # at the overall mean, in each class's mean


class Profiles(NamedTuple):
    """Some inputs' profiles, with their predicted classes."""

    values: Tensor  # (m, d)
    classes: Tensor  # (m,)
    owners: Tensor | None = None  # (n,): each row's profile, if several share one

    def at(self, index: Tensor) -> "Profiles":
        """The profiles at these places."""
        return Profiles(self.values[index], self.classes[index])


class ProfileDistance(Score):
    """The log of the squared Mahalanobis distance from the predicted class's mean profile."""

    profile_moments: Tensor  # (2, d)
    classes: Tensor  # (c,), sorted: those that were predicted for calibration examples
    class_means: Tensor  # (c, d), of standardised profiles
    whitener: Tensor  # (d, d)

    @abstractmethod
    def profiles(self, features: NoveltyFeatures) -> Profiles:
        """The profiles of the features' rows."""

    def forward(self, features: NoveltyFeatures) -> Tensor:
        profiles = self.profiles(features)
        distances = self._distances(profiles)
        return distances if profiles.owners is None else distances[profiles.owners]

    @classmethod
    def learn(cls, features: NoveltyFeatures, state: FitState) -> Self:
        return cls(**_usual(cls().profiles(features)))

    def held_out(self, features: NoveltyFeatures, examples: Tensor) -> Tensor:
        # A profile is closer to a mean that it helped to make, so distances are taken across folds.
        profiles = self.profiles(features)
        if profiles.owners is not None:
            examples = torch.empty_like(profiles.classes).index_put((profiles.owners,), examples)
        folds = examples.to(CPU).unique(return_inverse=True)[1] % _FOLDS
        distances = profiles.values.new_empty(len(folds))
        for fold in folds.unique():
            inside = send((folds == fold).nonzero()[:, 0], distances.device)
            outside = send((folds != fold).nonzero()[:, 0], distances.device)
            without_fold = type(self)(**_usual(profiles.at(outside)))
            distances[inside] = without_fold._distances(profiles.at(inside))
        return distances if profiles.owners is None else distances[profiles.owners]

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

    def _distances(self, profiles: Profiles) -> Tensor:
        if profiles.values.shape[1] != self.profile_moments.shape[1]:
            raise SubnetlapError(OTHER_AXES)
        if torch.compiler.is_compiling():  # ONNX has no search
            places = (self.classes < profiles.classes.unsqueeze(1)).long().sum(dim=1)
        else:
            places = torch.searchsorted(self.classes, profiles.classes)
        places = places.clamp(max=self.classes.shape[0] - 1)
        is_known = self.classes[places] == profiles.classes
        means = self.class_means[places] * is_known.unsqueeze(1)
        residuals = standardised(profiles.values, self.profile_moments) - means
        # The 1 keeps a short profile that lies right on its mean from seeming extreme.
        return (residuals @ self.whitener).square().sum(dim=1).log1p()


def _usual(profiles: Profiles) -> dict[str, Tensor]:
    """The tensors of a `ProfileDistance` for which these profiles are the usual ones."""
    moments = moments_of(profiles.values)
    values = standardised(profiles.values, moments)
    classes, index, counts = profiles.classes.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(classes), values.shape[1]).index_add_(0, index, values)
    means = sums / (counts.unsqueeze(1) + _PSEUDO_EXAMPLES)
    residuals = values - means[index]
    covariance = residuals.T @ residuals / len(residuals)
    covariance.diagonal().add_(_SHRINKAGE * covariance.diagonal().mean().clamp(min=0.1))
    whitener = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
    return {
        "profile_moments": moments,
        "classes": classes,
        "class_means": means,
        "whitener": whitener,
    }


class LayerProfile(ProfileDistance):
    """The distance of the direction and length of every layer's input, beside the outputs."""

    name = "layer_profile"
    reads_variances = False

    @classmethod
    def applies(cls, features: NoveltyFeatures) -> bool:
        return features.has_layers

    def profiles(self, features: NoveltyFeatures) -> Profiles:
        values = torch.cat([features.layers.flatten(1), features.outputs], dim=1)
        return Profiles(values, features.classes)


class VarianceProfile(ProfileDistance):
    """The distance of the variances, beside the outputs, where no layer's inputs are known."""

    name = "variance_profile"

    @classmethod
    def applies(cls, features: NoveltyFeatures) -> bool:
        return not features.has_layers

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        return 0.5 if features.distances is None else 0.0

    def profiles(self, features: NoveltyFeatures) -> Profiles:
        values = torch.cat([features.log_spreads, features.outputs], dim=1)
        return Profiles(values, features.classes)
