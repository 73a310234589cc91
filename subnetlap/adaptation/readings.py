"""What one pass shows of a classifier's inputs, and what a link makes of that."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.links.adjustment import Adjustment
from ..likelihoods.links.classes import ClassLink, biased
from ..model.layout import OutputLayout
from ..novelty.features import NoveltyFeatures
from ..support.devices import CPU, to_float64


@dataclass(frozen=True, eq=False)
class Readings:
    """n examples with one position each, in float64 on the CPU."""

    link: ClassLink
    layout: OutputLayout
    f: Tensor  # (n, 1, width)
    spread: Tensor  # (n, 1, 1, 1)
    novelty: Tensor  # (n, 1, 1)
    traits: Tensor  # (n, K)

    @classmethod
    def of(cls, link: ClassLink, layout: OutputLayout, columns: Mapping[str, Tensor]) -> "Readings":
        """Take the tensors from `columns`, which may be on any device."""
        tensors = {name: to_float64(column.to(CPU)) for name, column in columns.items()}
        return cls(link, layout, **tensors)

    def __len__(self) -> int:
        return len(self.f)

    def guesses(self) -> np.ndarray:
        """The plain network's likeliest classes, (n,)."""
        return self.link.as_logits(self.f)[:, 0].argmax(dim=1).numpy()

    def probs(self, by: Adjustment) -> np.ndarray:
        """The probabilities under the link with these numbers, (n, C)."""
        f = self.f if by.bias is None else biased(self.f, by.bias, self.layout)
        return self.link.tempered(f, self.spread, self.novelty, by)[:, 0].exp().numpy()

    def typical_heat(self, by: Adjustment) -> float:
        """What that link divides a typical example's logits by."""
        return float(self.link.heat(self.spread, by.alarm(self.novelty), by).median())


def traits_of(features: NoveltyFeatures) -> Tensor:
    """(n, K): the activations' distances or else the variances, and the logits' deviation."""
    if features.distances is not None:
        return torch.cat([features.distances, features.outputs], dim=1)
    return torch.cat([features.log_spreads, features.layers.flatten(1), features.outputs], dim=1)


def at_guesses(probs: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Each row's probability of its guess, (n,)."""
    return np.take_along_axis(probs, guesses[:, None], axis=1)[:, 0]
