"""One of C classes, at one position or at many."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.linalg import helmert
from torch import Tensor

from ..data.batches import Batch
from ..errors import SubnetlapError
from ..model.layout import OutputLayout
from ..support.devices import CPU, send, to_float64
from ..support.torch_internals import NORMALISING_NODES, SIGMOID_NODE
from ..types import Numbers
from .axes import axis_of_logits, squeezed, sums_to_one
from .discrete import Discrete
from .links import Quadrature, logit_root
from .targets import IGNORED, aligned, refuse_bad_target, targets_of, weight_tuple

_PROBED_CLASSES = 10
_EXACT_CLASSES = 4096  # at each of several positions; one covariance of more takes over 134 MB


@dataclass(frozen=True)
class Categorical(Discrete):
    """Softmax over logits or log-probabilities; what `"classification"` stands for.

    Targets are labels, or one-hot or soft rows. `weight` (C,) multiplies the log-likelihood of each
    class, and labels equal to `ignore_index` add nothing.

    >>> x, y = torch.randn(20, 4), torch.randint(3, (20,))
    >>> likelihood = sl.likelihoods.Categorical(weight=[1.0, 1.0, 5.0])
    >>> sl.fit(nn.Linear(4, 3), [(x, y)], likelihood, 10).predict(x).probs.shape
    torch.Size([20, 3])
    """

    _is_softmax = True

    weight: Numbers | None = None
    ignore_index: int = IGNORED

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", weight_tuple("weight", self.weight))

    def _layout(
        self, shape: tuple[int, ...], targets: Tensor | None, class_dim: int | None
    ) -> OutputLayout:
        return OutputLayout(shape, axis_of_logits(shape, targets, class_dim))

    def _is_estimated(self, layout: OutputLayout) -> bool:
        return len(layout.shape) == 2 and layout.width > _EXACT_CLASSES

    def _targets(self, batch: Batch, layout: OutputLayout) -> Tensor:
        """Labels (batch, positions) with −1 for ignored ones, or (batch, positions, C) shares."""
        targets, classes = targets_of(batch), layout.width
        if self.weight is not None and (count := np.size(self.weight)) != classes:
            raise SubnetlapError(f"weight has {count} entries for {classes} classes.")
        if squeezed(targets.shape[1:]) == squeezed(layout.shape):
            shares = layout.fold(aligned(to_float64(targets), layout.shape))
            good = (shares >= 0) & sums_to_one(shares, 2).unsqueeze(2)
            rule = 'one-hot or soft labels sum to 1; for several labels at once use "bernoulli"'
            refuse_bad_target(good, shares, batch, rule)
            return shares
        targets = aligned(targets, layout.position_shape).reshape(len(targets), -1)
        labels = targets.long()
        ignored = labels == self.ignore_index
        good = (labels == (targets if targets.is_floating_point() else labels)) & (
            ignored | ((labels >= 0) & (labels < classes))
        )
        rule = f"the model has {classes} classes, so labels are whole numbers in 0..{classes - 1}"
        refuse_bad_target(good, targets, batch, rule)
        return labels.masked_fill(ignored, -1)

    def _any_targets(
        self, batch: Batch, layout: OutputLayout, real: Tensor | None
    ) -> Tensor | None:
        if self.weight is not None:
            return None
        label = int(self.ignore_index == 0)
        labels = torch.full((len(batch), *layout.position_shape), label, device=CPU)
        return labels if real is None else labels.masked_fill(~real, self.ignore_index)

    def _check_outputs(self, f: Tensor, last_operation: str) -> None:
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

    def _class_weights(self, like: Tensor) -> Tensor:
        weights = np.ones(like.shape[2]) if self.weight is None else np.array(self.weight)
        return send(torch.from_numpy(weights), like.device)

    def _position_weights(self, f: Tensor, y: Tensor) -> Tensor:
        """(batch, positions)."""
        weights = self._class_weights(f)
        return y @ weights if y.is_floating_point() else weights[y] * (y >= 0)

    def _log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        log_p = f.log_softmax(dim=2)
        if y.is_floating_point():
            return (log_p * y * self._class_weights(f)).sum(dim=(1, 2))
        chosen = log_p.gather(2, y.clamp(min=0).unsqueeze(2)).squeeze(2)
        return (chosen * self._position_weights(f, y)).sum(dim=1)

    def _rank(self, width: int) -> int:
        return width - 1

    def _root(self, f: Tensor, y: Tensor) -> Tensor:
        # Stick-breaking: vector j sets class j against the classes after it. In logarithms it is
        # exact at any logit gap, where diag(p) − ppᵀ goes indefinite.
        log_p = f.log_softmax(dim=2)
        log_tail = log_p.flip(2).logcumsumexp(dim=2).flip(2)
        root = (log_p.unsqueeze(2) - log_tail[..., 1:, None]).clamp_(max=0).exp_().triu_(1).neg_()
        root.diagonal(dim1=2, dim2=3).fill_(1)
        variances = (log_p[..., :-1] + log_tail[..., 1:] - log_tail[..., :-1]).exp()
        return root.mul_(
            (variances * self._position_weights(f, y).unsqueeze(2)).sqrt().unsqueeze(3)
        )

    def _sketch(self, f: Tensor, y: Tensor, signs: Tensor) -> Tensor:
        # The root diag(√p) − p√pᵀ, applied without a C × C matrix.
        p = f.softmax(dim=2).unsqueeze(2)
        spread = p.sqrt() * signs
        vectors = spread - p * spread.sum(dim=3, keepdim=True)
        return vectors * self._position_weights(f, y).sqrt()[..., None, None]

    def _draw(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        gumbel = send(torch.from_numpy(rng.gumbel(size=tuple(f.shape))), f.device)
        return (f + gumbel).argmax(dim=2).reshape(len(f), *layout.position_shape)

    def _as_logits(self, values: Tensor) -> Tensor:
        return values

    def _as_outputs(self, log_probs: Tensor) -> Tensor:
        return log_probs

    def _shares(self, f: Tensor, y: Tensor) -> Tensor:
        if y.is_floating_point():
            return y
        return (y.unsqueeze(2) == torch.arange(f.shape[2], device=y.device)).to(f.dtype)

    def _unweighted(self, y: Tensor) -> tuple[Self, Tensor]:
        return replace(self, weight=None), y

    def _has_target(self, y: Tensor, layout: OutputLayout) -> Tensor:
        return y.sum(dim=2) > 0 if y.is_floating_point() else y >= 0

    def _probe_count(self, width: int) -> int:
        return min(width, _PROBED_CLASSES) - 1

    def _probes(self, f: Tensor) -> Tensor:
        """Their variances add up to the mean variance of a gap between two likely classes."""
        count = self._probe_count(f.shape[2]) + 1
        contrasts = send(torch.from_numpy(helmert(count) * math.sqrt(2 / (count - 1))), f.device)
        contrasts = contrasts.expand(*f.shape[:2], -1, -1)
        if count == f.shape[2]:
            return contrasts
        classes = f.topk(count, dim=2).indices.unsqueeze(2).expand_as(contrasts)
        return f.new_zeros(*classes.shape[:3], f.shape[2]).scatter_(3, classes, contrasts)

    def _logit_root(self, covariance: Tensor, link: Quadrature) -> Tensor:
        return logit_root(covariance, link.may_wait)
