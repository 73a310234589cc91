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
from ..types import Numbers
from .discrete import Discrete
from .links import Quadrature
from .targets import IGNORED, aligned, refuse_bad_target, targets_of, weight_tuple


@dataclass(frozen=True)
class Bernoulli(Discrete):
    """A sigmoid of each logit; what `"bernoulli"` stands for.

    Targets lie in [0, 1] and are shaped like the outputs. `pos_weight`, one number or one for each
    entry of the last axis, multiplies the log-likelihood of positives. Targets equal to
    `ignore_index` add nothing.

    >>> x, y = torch.randn(20, 4), torch.randint(2, (20, 3))
    >>> likelihood = sl.likelihoods.Bernoulli(pos_weight=2.0)
    >>> sl.fit(nn.Linear(4, 3), [(x, y)], likelihood, 10).predict(x).probs.shape
    torch.Size([20, 3])
    """

    pos_weight: Numbers | None = None
    ignore_index: int = IGNORED

    def __post_init__(self) -> None:
        object.__setattr__(self, "pos_weight", weight_tuple("pos_weight", self.pos_weight))

    def _targets(self, batch: Batch, layout: OutputLayout) -> Tensor:
        """(batch, positions, 2): the weights of log p(yes) and of log p(no)."""
        targets = to_float64(aligned(targets_of(batch), layout.shape))
        observed = targets != self.ignore_index
        good = ~observed | ((targets >= 0) & (targets <= 1))
        refuse_bad_target(good, targets, batch, '"bernoulli" has 2 classes, so targets lie in 0..1')
        yes, no = targets * observed, (1 - targets) * observed
        if (weights := weight_tuple("pos_weight", self.pos_weight)) is not None:
            if len(weights) not in (1, *layout.shape[-1:]):
                raise SubnetlapError(
                    f"pos_weight has {len(weights)} entries for outputs of shape "
                    f"{layout.shape}; give one, or one for each entry of the last axis."
                )
            yes = yes * yes.new_tensor(weights)
        return torch.cat([layout.fold(yes), layout.fold(no)], dim=2)

    def _any_targets(
        self, batch: Batch, layout: OutputLayout, real: Tensor | None
    ) -> Tensor | None:
        if self.pos_weight is not None:
            return None
        targets = torch.full((len(batch), *layout.shape), 0.5, device=CPU)
        return targets if real is None else targets.masked_fill(~real, self.ignore_index)

    def _observed(self, y: Tensor) -> Tensor:
        no = y[..., 1:]
        return torch.cat([(1 - no) * (y.sum(dim=2, keepdim=True) > 0), no], dim=2)

    def _check_outputs(self, f: Tensor, last_operation: str) -> None:
        if last_operation.startswith((SIGMOID_NODE, SOFTMAX_NODE)):
            raise SubnetlapError(
                "The model's outputs are already probabilities; "
                "remove the final sigmoid or softmax so that it returns logits."
            )

    def _log_prob(self, f: Tensor, y: Tensor) -> Tensor:
        return (y * logsigmoid(torch.cat([f, -f], dim=2))).sum(dim=(1, 2))

    def _root(self, f: Tensor, y: Tensor) -> Tensor:
        deviation = ((logsigmoid(f) + logsigmoid(-f)) / 2).exp()
        return (deviation * y.sum(dim=2, keepdim=True).sqrt()).unsqueeze(3)

    def _draw(self, f: Tensor, layout: OutputLayout, rng: np.random.Generator) -> Tensor:
        uniform = send(torch.from_numpy(rng.random(tuple(f.shape))), f.device)
        return layout.unfold((uniform < f.sigmoid()).long())

    def _as_logits(self, values: Tensor) -> Tensor:
        """The classes are (yes, no)."""
        return torch.cat([values, torch.zeros_like(values)], dim=-1)

    def _as_outputs(self, log_probs: Tensor) -> Tensor:
        return log_probs[..., :1] - log_probs[..., 1:]

    def _shares(self, f: Tensor, y: Tensor) -> Tensor:
        return y

    def _unweighted(self, y: Tensor) -> tuple[Self, Tensor]:
        return self, self._observed(y)

    def _has_target(self, y: Tensor, layout: OutputLayout) -> Tensor:
        return y.sum(dim=2) > 0

    def _logit_root(self, covariance: Tensor, link: Quadrature) -> Tensor:
        if link.name == "bridge":
            raise SubnetlapError('link="bridge" needs a softmax; use the default link.')
        return self._as_logits(covariance[:, 0].clamp(min=1e-300).sqrt()).unsqueeze(2)
