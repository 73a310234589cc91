"""What a novelty score is. A new one is a subclass in a file of its own, listed in registry.py."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

import torch
from torch import Tensor

from ..posterior.state import FitState
from ..support.buffers import Constants
from ..support.saved import Saved
from .features import NoveltyFeatures

OTHER_AXES = (
    "These outputs have other axes than those of the calibration data, so their novelty cannot be "
    "compared; calibrate on data of this form."
)
_LEAST_DEVIATION = 1e-3  # of a logarithm; below it lies rounding


class Score(Constants, ABC):
    """One measurement that is higher for a less familiar input. Its units do not matter.

    A score needs a `name` and `forward`. One with state also has `learn`, and takes
    that state as float64 tensors by keyword, which are then its attributes, and are saved, moved
    and exported with it.
    """

    name: ClassVar[str]  # files hold it, so it must never change its meaning
    reads_variances: ClassVar[bool] = True  # `log_spreads`, which may take backward passes

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        self.keep(**tensors)

    @classmethod
    def applies(cls, features: NoveltyFeatures) -> bool:
        """Whether features of these shapes hold what the score reads."""
        return True

    @classmethod
    def weight(cls, features: NoveltyFeatures) -> float:
        """Its weight in a new calibration, once standardised. At 0 only older files have it."""
        return 1.0

    @abstractmethod
    def forward(self, features: NoveltyFeatures) -> Tensor:
        """The score of each row, (n,), where NaN counts as usual.

        It is traced, so it may not branch on a tensor's values, or take `len` of one.
        """

    @classmethod
    def learn(cls, features: NoveltyFeatures, state: FitState) -> Self:
        """Make the score from the calibration data, and what the fit kept of the training data."""
        return cls()

    def held_out(self, features: NoveltyFeatures, examples: Tensor) -> Tensor:
        """Score the features that `learn` saw as if they were new. `examples` (n,) own the rows."""
        return self.forward(features)

    @classmethod
    def file_prefix(cls) -> str:
        """What the names of its tensors begin with in a file."""
        return f"novelty.{cls.name}."

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        """Make the score from its tensors. A KeyError says that they do not fit each other."""
        return cls(**saved.tensors)


def moments_of(values: Tensor) -> Tensor:
    """The means and deviations (2, d) of the columns of (n, d), without any NaN among them."""
    mean = values.nanmean(dim=0).nan_to_num()
    deviation = (values - mean).square().nanmean(dim=0).nan_to_num().sqrt()
    return torch.stack([mean, deviation + _LEAST_DEVIATION])


def standardised(values: Tensor, moments: Tensor) -> Tensor:
    """Values (n, d) in deviations from their `moments_of`. NaN, as of a layer not reached, is 0."""
    mean, deviation = moments.unbind()
    return (torch.where(values.isnan(), mean, values) - mean) / deviation
