"""Which of two inputs is preferred, by the model's rewards (Bradley and Terry)."""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..model.calling import ModelCall
from ..model.layout import OutputLayout
from ..model.pairs import PairLabelling
from ..support.devices import to_float64
from .base import FoldedLikelihood, View
from .categorical import CategoricalLikelihood, ClassLabels
from .labels import Labels, aligned, refuse_bad_target, targets_of


@dataclass(frozen=True)
class PreferenceLikelihood(CategoricalLikelihood):
    """A softmax over a pair's two rewards."""

    format_version = 2
    is_symmetric = True

    @property
    def labels(self) -> Labels:
        return _Preferred(self.weight, self.ignore_index)

    def layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        return OutputLayout(shape, 1)

    def check_outputs(self, f: Tensor, last_operation: str) -> None:
        """Any number is a reward."""

    def views(self) -> list[View]:
        return [View(self, 1), View(Reward(), None)]


@dataclass(frozen=True)
class Reward(FoldedLikelihood):
    """One input's reward, which is never observed: it has a mean, a variance and a novelty."""

    @property
    def labels(self) -> Labels:
        return _Unobserved()

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        return f.new_zeros(len(f))

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(f).unsqueeze(2)

    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> NoReturn:
        raise SubnetlapError(
            "One input has no preference to draw. sample_outputs draws its reward, and "
            "compare(first, second).probs gives the chance of each label."
        )


class _Preferred(ClassLabels):
    """One label for each pair. A label between 0 and 1 is the second one's share."""

    def configure(self, call: ModelCall) -> ModelCall:
        return replace(call, output=replace(call.output, pairs=True), labelling=PairLabelling())

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        labels = aligned(targets_of(batch), (1,))
        second = to_float64(labels)
        counted = second != self.ignore_index
        rule = "it is 0 where the first of a pair is preferred, 1 for the second, or in between"
        refuse_bad_target(~counted | ((second >= 0) & (second <= 1)), labels, batch, rule)
        if not labels.is_floating_point():
            return second.long().masked_fill(~counted, -1)
        return (torch.cat([1 - second, second], dim=1) * counted).unsqueeze(1)


class _Unobserved(Labels):
    """A single input carries its pair's label, which nothing reads."""

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        return to_float64(targets_of(batch)).view(-1, 1, 1)
