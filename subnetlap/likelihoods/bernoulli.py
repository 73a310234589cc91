"""Yes or no for each output: binary and multi-label classification."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..model.layout import OutputLayout
from ..support.devices import CPU, send, to_float64
from ..support.torch_internals import SIGMOID_NODE, SOFTMAX_NODE
from .base import FoldedLikelihood
from .labels import (
    IGNORED,
    Labels,
    aligned,
    ignored_at_padding,
    refuse_bad_target,
    targets_of,
    weight_tuple,
)
from .links.base import Link
from .links.classes import SigmoidLink


@dataclass(frozen=True)
class BernoulliLikelihood(FoldedLikelihood):
    """A sigmoid of each output, with a `pos_weight` on the positives."""

    pos_weight: tuple[float, ...] | None = None
    ignore_index: int = IGNORED

    def __post_init__(self) -> None:
        object.__setattr__(self, "pos_weight", weight_tuple("pos_weight", self.pos_weight))

    @property
    def labels(self) -> Labels:
        return _YesOrNo(self.pos_weight, self.ignore_index)

    @property
    def link(self) -> Link:
        return SigmoidLink(self.log_prob)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        return (y * logsigmoid(torch.cat([f, -f], dim=2))).sum(dim=(1, 2))

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        deviation = ((logsigmoid(f) + logsigmoid(-f)) / 2).exp()
        return (deviation * y.sum(dim=2, keepdim=True).sqrt()).unsqueeze(3)

    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        uniform = send(torch.from_numpy(rng.random(tuple(f.shape))), f.device)
        return layout.unfold((uniform < f.sigmoid()).long())

    def check_outputs(self, f: Tensor, last_operation: str) -> None:
        if last_operation.startswith((SIGMOID_NODE, SOFTMAX_NODE)):
            raise SubnetlapError(
                "The model's outputs are already probabilities; "
                "remove the final sigmoid or softmax so that it returns logits."
            )

    def unweighted(self, y: Tensor) -> tuple[Self, Tensor]:
        return self, self.labels.observed(y)


@dataclass(frozen=True)
class _YesOrNo(Labels):
    """Folds to (batch, positions, 2): the weights of log p(yes) and of log p(no)."""

    pos_weight: tuple[float, ...] | None
    ignore_index: int

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        targets = to_float64(aligned(targets_of(batch), layout.shape))
        counted = targets != self.ignore_index
        good = ~counted | ((targets >= 0) & (targets <= 1))
        refuse_bad_target(good, targets, batch, '"bernoulli" has 2 classes, so targets lie in 0..1')
        yes = targets * counted
        no = (1 - targets) * counted
        if self.pos_weight is not None:
            if len(self.pos_weight) not in (1, *layout.shape[-1:]):
                raise SubnetlapError(
                    f"pos_weight has {len(self.pos_weight)} entries for outputs of shape "
                    f"{layout.shape}; give one, or one for each entry of the last axis."
                )
            yes = yes * yes.new_tensor(self.pos_weight)
        return torch.cat([layout.fold(yes), layout.fold(no)], dim=2)

    def observed(self, y: Tensor) -> Tensor:
        no = y[..., 1:]
        return torch.cat([(1 - no) * (y.sum(dim=2, keepdim=True) > 0), no], dim=2)

    def counted(self, y: Tensor, layout: OutputLayout) -> Tensor:
        return y.sum(dim=2) > 0

    def placeholders(self, batch: Batch, layout: OutputLayout) -> Tensor | None:
        if self.pos_weight is not None:
            return None
        targets = torch.full((len(batch), *layout.shape), 0.5, device=CPU)
        return ignored_at_padding(targets, batch, layout, self.ignore_index)
