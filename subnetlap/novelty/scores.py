"""How unlike the training data an input is, from the posterior's and the layers' view of it."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..errors import SubnetlapError
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout
from ..support.saved import Saved

# Of the standardised scores: the profile's distance, the variances' ratio, and where there are
# input factors, the last layer's score and the mean of all layers'.
_WEIGHTS = {False: (0.5, 1.0), True: (1.0, 2 / 3, 1.0, 1 / 3)}
_FOLDS = 5
_SHRINKAGE = 0.01  # of the profile's covariance, towards a multiple of the identity
_PSEUDO_EXAMPLES = 2  # at the overall mean, in each class's mean
_LEAST_DEVIATION = 1e-3  # of a logarithm; below it lies rounding
TINY = 1e-300
OTHER_AXES = (
    "These outputs have other axes than those of the calibration data, so their novelty cannot be "
    "compared; calibrate on data of this form."
)


class NoveltyFeatures(NamedTuple):
    """What is measured of n examples or positions, in float64."""

    scores: Tensor  # (n, 1 or 3), each higher for a less familiar input
    profile: Tensor  # (n, d), in which any departure from the usual counts
    classes: Tensor  # (n,), within which profiles are compared

    @classmethod
    def of(
        cls,
        likelihood: FoldedLikelihood,
        layout: OutputLayout,
        f: Tensor,
        spreads: Tensor,
        layers: Tensor | None,
    ) -> "NoveltyFeatures":
        """`spreads` (2, batch, positions, g, g) are at the weak and the reference prior.

        `layers` (batch, L, 2) is `Covariance.input_scores`. Only `spreads` needs a backward pass.
        """
        sizes = per_novelty(traces(spreads).movedim(0, 2), layout).clamp(min=TINY).log()
        ratio = sizes[:, :1] - sizes[:, 1:]
        classes, outline = likelihood.link.output_features(f)
        outline = per_novelty(outline, layout)
        classes = classes.flatten() if classes.numel() == ratio.shape[0] else 0 * classes[:, 0]
        if layers is None or not layers.shape[1]:
            return cls(ratio, torch.cat([sizes, outline], dim=1), classes)
        last, mean = layers[:, -1:, 0], layers[..., 0].nanmean(dim=1, keepdim=True)
        profile = torch.cat([layers.flatten(1), outline], dim=1)
        return cls(torch.cat([ratio, last, mean], dim=1), profile, classes)

    def rows(self, which: Tensor) -> "NoveltyFeatures":
        return NoveltyFeatures(*(each[which] for each in self))


@dataclass(frozen=True, eq=False)
class Novelty:
    """Turns features into one score, with mean 0 and deviation 1 on the calibration data."""

    profile_moments: Tensor  # (2, d): means and deviations
    classes: Tensor  # (c,), sorted: those that were predicted for calibration examples
    class_means: Tensor  # (c, d), of standardised profiles
    whitener: Tensor  # (d, d)
    score_moments: Tensor  # (2, scores), the profile's distance first
    weights: Tensor  # (scores,)

    @classmethod
    def fit(cls, signs: NoveltyFeatures, examples: Tensor) -> tuple[Self, Tensor]:
        """Also the signs' own novelty, as if they were new. `examples` (n,) numbers their owners.

        A profile is closer to a mean that it helped to make, so distances are taken across folds.
        """
        folds = examples.unique(return_inverse=True)[1] % _FOLDS
        distances = signs.scores.new_empty(len(folds))
        for fold in folds.unique():
            own = folds == fold
            distances[own] = cls._of_profiles(signs.rows(~own))._distances(signs.rows(own))
        scores = torch.cat([distances.unsqueeze(1), signs.scores], dim=1)
        moments, weights = _moments(scores), scores.new_tensor(_WEIGHTS[scores.shape[1] > 2])
        total = _standardised(scores, moments) @ weights
        deviation = total.std().clamp(min=0.1)
        fitted = replace(
            cls._of_profiles(signs), score_moments=moments, weights=weights / deviation
        )
        return fitted, total / deviation

    def __call__(self, signs: NoveltyFeatures) -> Tensor:
        """(n,)."""
        if signs.profile.shape[1] != self.profile_moments.shape[1]:
            raise SubnetlapError(OTHER_AXES)
        scores = torch.cat([self._distances(signs).unsqueeze(1), signs.scores], dim=1)
        novelty = _standardised(scores, self.score_moments) @ self.weights
        return novelty.masked_fill(signs.scores[:, 0].isnan(), torch.nan)

    def saved(self) -> dict[str, Tensor]:
        return {f"novelty.{each.name}": getattr(self, each.name) for each in fields(self)}

    @classmethod
    def restore(cls, saved: Saved, device: torch.device) -> Self:
        (known, width), scores = saved.tensors["novelty.class_means"].shape, len(_WEIGHTS[True])
        scores = min(scores, saved.tensors["novelty.weights"].numel())
        shapes = (2, width), (known,), (known, width), (width, width), (2, scores), (scores,)
        names = (f"novelty.{each.name}" for each in fields(cls))
        tensors = [saved.shaped(name, *shape) for name, shape in zip(names, shapes, strict=True)]
        if not known or not all(each.isfinite().all() for each in tensors):
            raise KeyError("novelty")
        return cls(*(each.to(device) for each in tensors))

    @classmethod
    def _of_profiles(cls, signs: NoveltyFeatures) -> Self:
        moments = _moments(signs.profile)
        profile = _standardised(signs.profile, moments)
        classes, index, counts = signs.classes.unique(return_inverse=True, return_counts=True)
        sums = profile.new_zeros(len(classes), profile.shape[1]).index_add_(0, index, profile)
        means = sums / (counts.unsqueeze(1) + _PSEUDO_EXAMPLES)
        residuals = profile - means[index]
        covariance = residuals.T @ residuals / len(residuals)
        covariance.diagonal().add_(_SHRINKAGE * covariance.diagonal().mean().clamp(min=0.1))
        whitener = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
        return cls(moments, classes, means, whitener, moments.new_empty(0), moments.new_empty(0))

    def _distances(self, signs: NoveltyFeatures) -> Tensor:
        """The logarithm of the squared Mahalanobis distance from the class's mean profile."""
        place = torch.searchsorted(self.classes, signs.classes).clamp(max=self.classes.shape[0] - 1)
        means = self.class_means[place] * (self.classes[place] == signs.classes).unsqueeze(1)
        residuals = _standardised(signs.profile, self.profile_moments) - means
        # The 1 keeps a short profile that lies right on its mean from seeming extreme.
        return (residuals @ self.whitener).square().sum(dim=1).log1p()


def is_flat(layout: OutputLayout) -> bool:
    """Whether an example has one novelty, and not one at each position."""
    return len(layout.shape) <= 1


def per_novelty(values: Tensor, layout: OutputLayout) -> Tensor:
    """(batch, positions, m) -> (n, m), with a row for each number in `Prediction.novelty`."""
    return values.mean(dim=1) if is_flat(layout) else values.flatten(0, 1)


def as_field(novelty: Tensor, layout: OutputLayout) -> Tensor:
    """(n,) -> `Prediction.novelty`."""
    return novelty if is_flat(layout) else novelty.view(-1, *layout.position_shape)


def traces(blocks: Tensor) -> Tensor:
    return blocks.diagonal(dim1=-2, dim2=-1).sum(dim=-1)


def share_of_prior(spread: Tensor, prior_spread: Tensor, layout: OutputLayout) -> Tensor:
    """(n,): the logarithm of the share of the prior's variance that the data has left."""
    sizes = per_novelty(torch.stack([traces(spread), traces(prior_spread)], dim=2), layout)
    sizes = sizes.clamp(min=TINY).log()
    return sizes[:, 0] - sizes[:, 1]


def _moments(values: Tensor) -> Tensor:
    """NaN stands for a layer that an example did not reach."""
    mean = values.nanmean(dim=0).nan_to_num()
    deviation = (values - mean).square().nanmean(dim=0).nan_to_num().sqrt()
    return torch.stack([mean, deviation + _LEAST_DEVIATION])


def _standardised(values: Tensor, moments: Tensor) -> Tensor:
    return (values.where(~values.isnan(), moments[0]) - moments[0]) / moments[1]
