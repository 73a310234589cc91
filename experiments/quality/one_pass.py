"""The simplest strong rival: novelty from one forward pass, and a link with no variance in it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor, nn
from torch.nn import functional as F

from experiments.shared import models
from experiments.shared.datasets import Batches, Inputs
from experiments.shared.temperature import best_temperature

_SHRINKAGE = 0.01
_NEIGHBOUR = 5
_TOLERANCE = 0.008  # nats
_SMOOTHING = 0.7
_ONSETS = (0, 8)


class Seen(NamedTuple):
    """What one pass shows of n examples."""

    logits: Tensor  # (n, classes)
    features: Tensor  # (n, width): the last layer's inputs
    distances: Tensor  # (n, layers): of each layer's input from the training data's


class Mahalanobis:
    """The log Mahalanobis distance from some rows (n, width)."""

    def __init__(self, rows: Tensor) -> None:
        self.mean = rows.mean(dim=0)
        covariance = rows.T.cov()
        covariance.diagonal().add_(_SHRINKAGE * covariance.diagonal().mean())
        self.root = torch.linalg.cholesky(covariance)

    def __call__(self, rows: Tensor) -> Tensor:
        whitened = torch.linalg.solve_triangular(self.root, (rows - self.mean).T, upper=False)
        return whitened.norm(dim=0).log()


class Observer:
    """Runs each data set through the model once, and compares it with the training data."""

    def __init__(self, model: nn.Module, train: Batches) -> None:
        self.model = model
        by_batch = [self._one_pass(x)[1] for x, _ in train]
        by_layer = [torch.cat(parts) for parts in zip(*by_batch, strict=True)]
        self.train_features = by_layer[-1]
        self._distances = [Mahalanobis(summaries) for summaries in by_layer]
        self._seen: dict[int, Seen] = {}

    def __call__(self, data: Batches) -> Seen:
        if id(data) not in self._seen:
            parts = [self._compared(*self._one_pass(x)) for x, _ in data]
            self._seen[id(data)] = Seen(*map(torch.cat, zip(*parts, strict=True)))
        return self._seen[id(data)]

    def to_neighbour(self, data: Batches) -> Tensor:
        """The log distance (n,) to the fifth nearest training example (Sun et al., 2022)."""
        gaps = torch.cdist(F.normalize(self(data).features), F.normalize(self.train_features))
        return gaps.kthvalue(_NEIGHBOUR, dim=1).values.clamp(min=1e-3).log()

    def _compared(self, logits: Tensor, summaries: list[Tensor]) -> Seen:
        pairs = zip(self._distances, summaries, strict=True)
        distances = torch.stack([distance(summary) for distance, summary in pairs], dim=1)
        return Seen(logits, summaries[-1], distances)

    @torch.no_grad()
    def _one_pass(self, x: Inputs) -> tuple[Tensor, list[Tensor]]:
        """The logits, and a summary of the input of each convolution and Linear layer."""
        summaries = []
        mask = x["attention_mask"] if isinstance(x, Mapping) else None

        def summarise(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            if isinstance(module, nn.Conv2d | nn.Linear):
                summaries.append(_summary(args[0], mask))

        with nn.modules.module.register_module_forward_pre_hook(summarise):
            return models.call(self.model, x), summaries


class Novelty:
    """The neighbour score, plus a share of the distance from the validation data's profiles."""

    def __init__(self, observer: Observer, validation: Batches, profile_weight: float) -> None:
        self._observer = observer
        self._profile = Mahalanobis(observer(validation).distances)
        scores = self._scores(validation)
        self._means = scores.mean(dim=0)
        weights = torch.tensor([profile_weight, 1.0]) / scores.std(dim=0)
        self._weights = weights / (scores @ weights).std()

    def __call__(self, data: Batches) -> Tensor:
        """One number for each example, with mean 0 and deviation 1 on the validation data."""
        return (self._scores(data) - self._means) @ self._weights

    def _scores(self, data: Batches) -> Tensor:
        profile = self._profile(self._observer(data).distances)
        return torch.stack([profile, self._observer.to_neighbour(data)], dim=1)


class Link:
    """Temperature scaling, flattened from the lowest novelty that the tolerance allows."""

    def __init__(self, logits: Tensor, novelty: Tensor, y: Tensor) -> None:
        self._temperature = best_temperature(logits[None], y)
        scaled = (logits.double() / self._temperature).softmax(dim=1)
        targets = F.one_hot(y, logits.shape[1]).double().lerp(scaled, _SMOOTHING)

        def excess(onset: float) -> float:
            losses = targets * (scaled / self._flattened(logits, novelty - onset)).log()
            return float(losses.sum(dim=1).mean()) - _TOLERANCE

        lowest, highest = _ONSETS
        self._onset = lowest if excess(lowest) <= 0 else brentq(excess, lowest, highest)

    def __call__(self, logits: Tensor, novelty: Tensor) -> Tensor:
        """The probabilities (n, classes)."""
        return self._flattened(logits, novelty - self._onset)

    def _flattened(self, logits: Tensor, past_onset: Tensor) -> Tensor:
        alarm = (2 * past_onset.double()).sigmoid()[:, None]
        probs = (logits / (self._temperature * (1 + alarm))).softmax(dim=1)
        return (1 - alarm / 4) * probs + alarm / 4 / logits.shape[1]


def _summary(inputs: Tensor, mask: Tensor | None) -> Tensor:
    """An image's channels by their means and deviations, and a sentence by its mean token."""
    if inputs.ndim == 4:
        means = inputs.mean(dim=(2, 3))
        variances = inputs.square().mean(dim=(2, 3)) - means.square()
        return torch.cat([means, variances.clamp(min=0).sqrt()], dim=1)
    if inputs.ndim == 3:
        return (inputs * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
    return inputs
