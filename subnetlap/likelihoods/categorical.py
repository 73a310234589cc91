"""One of C classes, at one position or at many."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..cpu import few_classes
from ..data.batches import Batch
from ..errors import SubnetlapError
from ..model.layout import OutputLayout
from ..support.devices import CPU, send
from ..support.torch_internals import NORMALISING_NODES, SIGMOID_NODE
from .axes import axis_of_logits, squeezed, sums_to_one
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
from .links.classes import SoftmaxLink

SHIFTED_LABELS = "shift_labels"  # Hugging Face's input, with the token after each position


@dataclass(frozen=True)
class CategoricalLikelihood(FoldedLikelihood):
    """A softmax over the outputs at each position, with a `weight` on each class."""

    weight: tuple[float, ...] | None = None
    ignore_index: int = IGNORED

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", weight_tuple("weight", self.weight))

    @property
    def labels(self) -> Labels:
        return ClassLabels(self.weight, self.ignore_index)

    @property
    def link(self) -> Link:
        return SoftmaxLink(self.log_prob)

    def log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        log_p = few_classes.log_softmax(f)
        if y.is_floating_point():
            return (log_p * y * self._class_weights(f)).sum(dim=(1, 2))
        chosen = log_p.gather(2, y.clamp(min=0).unsqueeze(2)).squeeze(2)
        return (chosen * self._position_weights(f, y)).sum(dim=1)

    def hessian_root(self, f: Tensor, y: Tensor) -> Tensor:
        # Stick-breaking: vector j sets class j against the classes after it. In logarithms it is
        # exact at any logit gap, where diag(p) − ppᵀ goes indefinite.
        log_p = f.log_softmax(dim=2)
        log_tail = log_p.flip(2).logcumsumexp(dim=2).flip(2)
        root = (log_p.unsqueeze(2) - log_tail[..., 1:, None]).clamp_(max=0).exp_().triu_(1).neg_()
        root.diagonal(dim1=2, dim2=3).fill_(1)
        variances = (log_p[..., :-1] + log_tail[..., 1:] - log_tail[..., :-1]).exp()
        weighted = variances * self._position_weights(f, y).unsqueeze(2)
        return root.mul_(weighted.sqrt().unsqueeze(3))

    def sample(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        gumbel = send(torch.from_numpy(rng.gumbel(size=tuple(f.shape))), f.device)
        return (f + gumbel).argmax(dim=2).reshape(len(f), *layout.position_shape)

    def layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        return OutputLayout(shape, axis_of_logits(shape, targets, class_dim))

    def check_outputs(self, f: Tensor, last_operation: str) -> None:
        if last_operation.startswith(SIGMOID_NODE):
            raise SubnetlapError(
                "The model's outputs are already probabilities; remove the final sigmoid so that "
                'it returns logits, and use "bernoulli" if several labels can hold at once.'
            )
        # A few logits may sum to one by chance, so small batches need the graph's word as well.
        certain = f.shape[0] * f.shape[1] >= 4 or last_operation.startswith(NORMALISING_NODES)
        if certain and bool(((f >= 0).all(dim=2) & sums_to_one(f, 2)).all()):
            raise SubnetlapError(
                "The model's outputs are already probabilities (they sum to 1); "
                "remove the final softmax so that it returns logits."
            )

    def rank(self, width: int) -> int:
        return width - 1

    def sketch(self, f: Tensor, y: Tensor, signs: Tensor) -> Tensor:
        # The root diag(√p) − p√pᵀ, applied without a C × C matrix.
        p = f.softmax(dim=2).unsqueeze(2)
        scaled = p.sqrt() * signs
        vectors = scaled - p * scaled.sum(dim=3, keepdim=True)
        return vectors * self._position_weights(f, y).sqrt()[..., None, None]

    def unweighted(self, y: Tensor) -> tuple[Self, Tensor]:
        return replace(self, weight=None), y

    def _class_weights(self, f: Tensor) -> Tensor:
        weights = np.ones(f.shape[2]) if self.weight is None else np.array(self.weight)
        return send(torch.from_numpy(weights), f.device)

    def _position_weights(self, f: Tensor, y: Tensor) -> Tensor:
        """(batch, positions), zero where the label is ignored."""
        weights = self._class_weights(f)
        return y @ weights if y.is_floating_point() else weights[y] * (y >= 0)


@dataclass(frozen=True)
class ClassLabels(Labels):
    """Folds to labels (batch, positions) with −1 for ignored ones, or to shares of C classes."""

    weight: tuple[float, ...] | None
    ignore_index: int

    def fold(self, batch: Batch, layout: OutputLayout) -> Tensor:
        targets = targets_of(batch)
        if not self.are_shifted:
            _refuse_other_shifted_labels(batch, targets)
        classes = layout.width
        absent = layout.absent(batch)
        absent = None if absent is None else layout.fold(absent).to(targets.device)
        if self.weight is not None and len(self.weight) != classes:
            raise SubnetlapError(f"weight has {len(self.weight)} entries for {classes} classes.")
        if squeezed(targets.shape[1:]) == squeezed(layout.shape):
            shares = super().fold(batch, layout)
            good = (shares >= 0) & sums_to_one(shares, 2).unsqueeze(2)
            rule = 'one-hot or soft labels sum to 1; for several labels at once use "bernoulli"'
            refuse_bad_target(good, shares, batch, rule)
            if absent is not None:
                refuse_bad_target(~absent | (shares == 0), shares, batch, "its class is padding")
            return shares
        targets = aligned(targets, layout.position_shape).reshape(len(targets), -1)
        labels = targets.long()
        ignored = labels == self.ignore_index
        good = ignored | ((labels >= 0) & (labels < classes))
        if targets.is_floating_point():
            good &= labels == targets
        rule = f"the model has {classes} classes, so labels are whole numbers in 0..{classes - 1}"
        refuse_bad_target(good, targets, batch, rule)
        if absent is not None:  # as for an answer that was cut off with the end of its text
            ignored |= absent.gather(2, labels.masked_fill(ignored, 0).unsqueeze(2)).squeeze(2)
        return labels.masked_fill(ignored, -1)

    def counted(self, y: Tensor, layout: OutputLayout) -> Tensor:
        return y.sum(dim=2) > 0 if y.is_floating_point() else y >= 0

    def placeholders(self, batch: Batch, layout: OutputLayout) -> Tensor | None:
        if self.weight is not None:
            return None
        label = int(self.ignore_index == 0)
        labels = torch.full((len(batch), *layout.position_shape), label, device=CPU)
        absent = layout.absent(batch)
        if absent is not None:
            is_allowed = ~layout.fold(absent) & (
                torch.arange(layout.width, device=CPU) != self.ignore_index
            )
            labels = is_allowed.byte().argmax(dim=2).view_as(labels)
        return ignored_at_padding(labels, batch, layout, self.ignore_index)


def _refuse_other_shifted_labels(batch: Batch, targets: Tensor) -> None:
    shifted = batch.arguments()[1].get(SHIFTED_LABELS)
    if isinstance(shifted, Tensor) and not torch.equal(shifted.to(targets.device), targets):
        raise SubnetlapError(
            f"The batch has {SHIFTED_LABELS}, which the model's own loss takes in place of its "
            'labels. Use the likelihood "next_token", which does so too.'
        )
