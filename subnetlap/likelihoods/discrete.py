"""The predictive of the likelihoods whose targets are classes."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from ..model.layout import OutputLayout
from . import links
from .adjustment import FOR_CLASSES, Adjustment
from .base import Fields, FoldedLikelihood
from .links import Quadrature

OUTLINE_FLOOR = 0.01  # of the logits' variance, in a profile
MOST_HEAT = 1e3  # above it, rounding could tie the likeliest class with another
MOST_UNIFORM = 0.9
MASKED_GAP = 1e8  # a logit this far below the largest was masked, and its class stays impossible


class Discrete(FoldedLikelihood):
    """Its outputs stand for the logits of a softmax over C classes, along their last axis."""

    _allowance = FOR_CLASSES

    @abstractmethod
    def _as_logits(self, values: Tensor) -> Tensor:
        """Outputs, or their variances, (..., width) -> (..., C)."""

    @abstractmethod
    def _as_outputs(self, log_probs: Tensor) -> Tensor:
        """(..., C) -> outputs (..., width) that give these probabilities."""

    @abstractmethod
    def _logit_root(self, covariance: Tensor, link: Quadrature) -> Tensor:
        """(n, width, width) -> A (n, C, D), a root of the logits' covariance up to a shift."""

    @abstractmethod
    def _shares(self, f: Tensor, y: Tensor) -> Tensor:
        """(batch, positions, C): each class's part of the target, without `_class_weights`."""

    def _plain(self, f: Tensor, layout: OutputLayout) -> Fields:
        return {"logits": self._as_logits(f)}

    def _predict(
        self, f: Tensor, covariance: Tensor, layout: OutputLayout, link: Quadrature
    ) -> Fields:
        return self._fields(*self._classify(f, covariance, link), layout)

    def _log_predictive(self, f: Tensor, covariance: Tensor, y: Tensor, link: Quadrature) -> Tensor:
        log_probs = self._classify(f, covariance, link, entropy=False)[0].double()
        return self._log_prob(self._as_outputs(log_probs), y)

    def _log_predictives(
        self, f: Tensor, covariances: Tensor, y: Tensor, link: Quadrature
    ) -> Tensor:
        f, y = (torch.cat([each] * len(covariances)) for each in (f, y))
        return self._log_predictive(f, covariances.flatten(0, 1), y, link).view(
            len(covariances), -1
        )

    def _draw_statistics(self, f: Tensor, changes: Tensor, mirror: bool) -> Fields:
        # A mirrored draw is free, and cancels the first-order error.
        outputs = torch.cat([f + changes, f - changes]) if mirror else f + changes
        log_probs = self._as_logits(outputs).log_softmax(dim=3)
        return {"probs": log_probs.exp(), "entropy": links.entropy_of(log_probs)}

    def _predict_from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        log_probs = statistics["probs"].clamp(min=1e-300).log()
        information = (links.entropy_of(log_probs) - statistics["entropy"]).clamp(min=0)
        return self._fields(log_probs, information, layout)

    def _outline(self, f: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._as_logits(f)
        return logits.argmax(dim=2), (logits.var(dim=2, keepdim=True) + OUTLINE_FLOOR).log() / 2

    def _steadied(self, f: Tensor, y: Tensor, scale: float, share: float) -> Tensor:
        shares, own = self._shares(f, y), (scale * self._as_logits(f)).softmax(dim=2)
        return shares.lerp(own * shares.sum(dim=2, keepdim=True), share)

    def _adjusted(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        log_probs = self._tempered(f, spread, novelty, by)
        certain = (by.scale * self._as_logits(f)).log_softmax(dim=2)
        information = (links.entropy_of(log_probs) - links.entropy_of(certain)).clamp(min=0)
        return self._fields(log_probs, information, layout)

    def _adjusted_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        link: Quadrature,
    ) -> Tensor:
        return self._log_prob(self._as_outputs(self._tempered(f, spread, novelty, by)), y).sum()

    def _tempered(self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment) -> Tensor:
        """Log-probabilities (batch, positions, C), with the classes in the network's order."""
        logits, alarm = self._as_logits(f), by.alarm(novelty)
        heat = (1 + math.pi / 8 * by.scale**2 * spread[..., 0].clamp(min=0)).sqrt() * (1 + alarm)
        log_probs = self._log_softmax(logits * (by.scale / heat.clamp(max=MOST_HEAT)))
        if not by.strength:
            return log_probs
        # No temperature bounds the loss of a logit that is far off. A uniform share does.
        uniform = (alarm / 4).clamp(1e-300, MOST_UNIFORM)
        possible = logits > logits.amax(dim=2, keepdim=True) - MASKED_GAP
        shares = (uniform / self._count(possible).clamp(min=1)).log()
        return (log_probs + (-uniform).log1p()).logaddexp(shares.where(possible, -1e30))

    def _log_softmax(self, logits: Tensor) -> Tensor:
        """This and `_count` differ where a logit stands for several classes."""
        return logits.log_softmax(dim=2)

    def _count(self, among: Tensor) -> Tensor:
        return among.sum(dim=2, keepdim=True)

    def _classify(
        self, f: Tensor, covariance: Tensor, link: Quadrature, entropy: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities (batch, positions, C) and mutual information (batch, positions)."""
        logits, covariance = self._as_logits(f.flatten(0, 1)), covariance.flatten(0, 1)
        root = self._logit_root(covariance, link)
        points = link.points(root.shape[2], f.device)
        log_probs, expected = links.average_softmax(logits, root, points, entropy)
        information = (links.entropy_of(log_probs) - expected).clamp(min=0)
        if link.name == "probit":
            log_probs = links.probit(logits, self._as_logits(covariance.diagonal(dim1=1, dim2=2)))
        elif link.name == "bridge":
            log_probs = links.bridge(logits, covariance)
        return log_probs.unflatten(0, f.shape[:2]), information.unflatten(0, f.shape[:2])

    def _fields(self, log_probs: Tensor, information: Tensor, layout: OutputLayout) -> Fields:
        shape = (len(log_probs), *layout.position_shape)
        return {
            "probs": layout.unfold(log_probs[..., : layout.width].exp()),
            "entropy": links.entropy_of(log_probs).reshape(shape),
            "mutual_information": information.reshape(shape),
        }
