"""The links of the likelihoods whose targets are classes."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from scipy.linalg import helmert
from torch import Tensor

from ...cpu import few_classes
from ...errors import SubnetlapError
from ...model.layout import OutputLayout
from ...support.devices import send
from .absent import among_present, likeliest_and_variance
from .adjustment import FOR_CLASSES, Adjustment
from .base import Fields, Link
from .quadrature import Quadrature, logit_root
from .softmax import average_softmax, bridge, entropy_of, mean_softmax, probit

_VARIANCE_FLOOR = 0.01  # of the logits' variance, as a feature for novelty
_MOST_HEAT = 1e3  # above it, rounding could tie the likeliest class with another
_SAFE_LEAD = 100  # of the largest logit; the heat may grow with any larger one
_MOST_UNIFORM = 0.9
_MASKED_GAP = 1e8  # a logit this far below the largest was masked, and its class stays impossible
_HUGE_LEAD = 1e5  # from which on a gap may be a huge input's doing
_INFINITE_GAP = 1e30
_CONTRASTED_CLASSES = 10


class ClassLink(Link, ABC):
    """For outputs that stand for the logits of a softmax over C classes, along their last axis."""

    allowance = FOR_CLASSES

    @abstractmethod
    def as_logits(self, values: Tensor) -> Tensor:
        """Outputs, or their variances, (..., width) -> (..., C)."""

    @abstractmethod
    def _as_outputs(self, log_probs: Tensor) -> Tensor:
        """(..., C) -> outputs (..., width) that give these probabilities."""

    @abstractmethod
    def _logit_root(self, covariance: Tensor, quadrature: Quadrature) -> Tensor:
        """(n, width, width) -> A (n, C, D), a root of the logits' covariance up to a shift."""

    def predict(
        self, f: Tensor, covariance: Tensor, layout: OutputLayout, quadrature: Quadrature
    ) -> Fields:
        if quadrature.kept_points is not None:  # a served module, which reports no entropy
            probs = mean_softmax(*self._gaussian(f, covariance, quadrature))
            return {"probs": layout.unfold(probs[:, : layout.width].reshape(f.shape))}
        log_probs, information = self._average(f, covariance, quadrature, entropy=True)
        return _class_fields(log_probs, information, layout)

    def draw_statistics(self, f: Tensor, changes: Tensor, mirror: bool) -> Fields:
        outputs = f + changes
        if mirror:  # a mirrored draw is free, and cancels the first-order error
            outputs = torch.cat([outputs, f - changes])
        log_probs = self.as_logits(outputs).log_softmax(dim=3)
        return {"probs": log_probs.exp(), "entropy": entropy_of(log_probs)}

    def from_moments(
        self, f: Tensor, variances: Tensor, statistics: Fields, layout: OutputLayout
    ) -> Fields:
        log_probs = statistics["probs"].clamp(min=1e-300).log()
        information = (entropy_of(log_probs) - statistics["entropy"]).clamp(min=0)
        return _class_fields(log_probs, information, layout)

    def without_variance(self, f: Tensor, layout: OutputLayout) -> Fields:
        return {"logits": self.as_logits(f)}

    def log_predictive(
        self, f: Tensor, covariance: Tensor, y: Tensor, quadrature: Quadrature
    ) -> Tensor:
        result_shape = covariance.shape[:-3]
        if covariance.ndim == 5:
            f = torch.cat([f] * len(covariance))
            y = torch.cat([y] * len(covariance))
        log_probs, _ = self._average(f, covariance, quadrature, entropy=False)
        return self.log_prob(self._as_outputs(log_probs.double()), y).view(result_shape)

    def calibrated(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        if by.bias is not None:
            f = biased(f, by.bias, layout)
        log_probs = self.tempered(f, spread, novelty, by)
        certain = few_classes.log_softmax(by.scale * self.as_logits(f))
        information = (entropy_of(log_probs) - entropy_of(certain)).clamp(min=0)
        return _class_fields(log_probs, information, layout)

    def served(
        self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment, layout: OutputLayout
    ) -> Fields:
        if by.bias is not None:
            f = biased(f, by.bias, layout)
        log_probs = self.tempered(f, spread, novelty, by)
        return {"probs": layout.unfold(log_probs[..., : layout.width].exp())}

    def calibrated_log_prob(
        self,
        f: Tensor,
        spread: Tensor,
        novelty: Tensor,
        by: Adjustment,
        y: Tensor,
        quadrature: Quadrature,
    ) -> Tensor:
        return self.log_prob(self._as_outputs(self.tempered(f, spread, novelty, by)), y).sum()

    def tempered(self, f: Tensor, spread: Tensor, novelty: Tensor, by: Adjustment) -> Tensor:
        """The calibrated log-probabilities (batch, positions, C), in the network's own order."""
        logits = self.as_logits(f)
        alarm = by.alarm(novelty)
        heat = self.heat(spread, alarm, by)
        largest, second = few_classes.two_largest(logits.detach())
        lead = largest - second
        heat = heat.minimum(_MOST_HEAT * (lead / _SAFE_LEAD).clamp(min=1))
        log_probs = self._log_softmax(logits * (by.scale / heat))
        if not by.strength:
            return log_probs
        # No temperature bounds the loss of a logit that is far off. A uniform share does.
        uniform = (alarm / 4).clamp(1e-300, _MOST_UNIFORM)
        possible = logits > largest - _masked_gap(lead)
        shares = (uniform / self._count(possible).clamp(min=1)).log()
        return (log_probs + (-uniform).log1p()).logaddexp(shares.where(possible, -1e30))

    def heat(self, spread: Tensor, alarm: Tensor, by: Adjustment) -> Tensor:
        """What the variance and novelty's `alarm` divide the logits by, (batch, positions, 1)."""
        return (1 + math.pi / 8 * by.scale**2 * spread[..., 0].clamp(min=0)).sqrt() * (1 + alarm)

    def shares(self, f: Tensor, y: Tensor) -> Tensor:
        """Folded targets as each class's share, (batch, positions, C); zeros where ignored."""
        if y.is_floating_point():
            return y
        return (y.unsqueeze(2) == torch.arange(f.shape[2], device=y.device)).to(f.dtype)

    def smoothed_labels(self, f: Tensor, y: Tensor, scale: float, share: float) -> Tensor:
        y = self.shares(f, y)
        predicted = (scale * self.as_logits(f)).softmax(dim=2)
        return y.lerp(predicted * y.sum(dim=2, keepdim=True), share)

    def output_features(self, f: Tensor) -> tuple[Tensor, Tensor]:
        likeliest, variance = likeliest_and_variance(self.as_logits(f))
        return likeliest, (variance + _VARIANCE_FLOOR).log() / 2

    def _log_softmax(self, logits: Tensor) -> Tensor:
        """This and `_count` differ where a logit stands for several classes."""
        return few_classes.log_softmax(logits)

    def _count(self, among: Tensor) -> Tensor:
        return among.sum(dim=2, keepdim=True)

    def _gaussian(
        self, f: Tensor, covariance: Tensor, quadrature: Quadrature
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits (n, C) at all positions, their root (n, C, D), and points (D, count)."""
        root = self._logit_root(covariance.flatten(0, -3), quadrature)
        return self.as_logits(f.flatten(0, 1)), root, quadrature.points(root.shape[2], f.device)

    def _average(
        self, f: Tensor, covariance: Tensor, quadrature: Quadrature, entropy: bool
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities (batch, positions, C) and mutual information (batch, positions)."""
        logits, root, points = self._gaussian(f, covariance, quadrature)
        covariance = covariance.flatten(0, -3)
        log_probs, expected_entropy = average_softmax(logits, root, points, entropy)
        information = (entropy_of(log_probs) - expected_entropy).clamp(min=0)
        if quadrature.name == "probit":
            log_probs = probit(logits, self.as_logits(covariance.diagonal(dim1=1, dim2=2)))
        elif quadrature.name == "bridge":
            log_probs = bridge(logits, covariance)
        return log_probs.unflatten(0, f.shape[:2]), information.unflatten(0, f.shape[:2])


@dataclass(frozen=True, eq=False)
class SoftmaxLink(ClassLink):
    """For outputs that are the logits themselves."""

    is_softmax = True

    # At each of several positions. One covariance of more classes takes over 134 MB.
    most_exact_classes: int = 4096

    def needs_draws(self, layout: OutputLayout) -> bool:
        return len(layout.shape) == 2 and layout.width > self.most_exact_classes

    def contrast_count(self, width: int) -> int:
        return min(width, _CONTRASTED_CLASSES) - 1

    def contrasts(self, f: Tensor) -> Tensor:
        """Their variances add up to the mean variance of a gap between two likely classes."""
        count = self.contrast_count(f.shape[2]) + 1
        contrasts = send(torch.from_numpy(helmert(count) * math.sqrt(2 / (count - 1))), f.device)
        if count == f.shape[2]:
            return among_present(contrasts, f)
        logits, classes = f.topk(count, dim=2)
        contrasts = among_present(contrasts, logits)
        classes = classes.unsqueeze(2).expand_as(contrasts)
        return f.new_zeros(*classes.shape[:3], f.shape[2]).scatter_(3, classes, contrasts)

    def as_logits(self, values: Tensor) -> Tensor:
        return values

    def _as_outputs(self, log_probs: Tensor) -> Tensor:
        return log_probs

    def _logit_root(self, covariance: Tensor, quadrature: Quadrature) -> Tensor:
        return logit_root(covariance, quadrature.may_wait)


class SigmoidLink(ClassLink):
    """For one output at each position, which is the logit of yes against no."""

    def as_logits(self, values: Tensor) -> Tensor:
        return torch.cat([values, torch.zeros_like(values)], dim=-1)

    def _as_outputs(self, log_probs: Tensor) -> Tensor:
        return log_probs[..., :1] - log_probs[..., 1:]

    def _logit_root(self, covariance: Tensor, quadrature: Quadrature) -> Tensor:
        if quadrature.name == "bridge":
            raise SubnetlapError('link="bridge" needs a softmax; use the default link.')
        least = 1e-30 if torch.compiler.is_compiling() else 1e-300  # ONNX may round it to float32
        return self.as_logits(covariance[:, 0].clamp(min=least).sqrt()).unsqueeze(2)


def biased(f: Tensor, bias: Tensor, layout: OutputLayout) -> Tensor:
    """Folded outputs plus a bias for each class; or for sigmoids, for the last axis or for all."""
    count = bias.shape[0]
    size = layout.width if layout.axis else (1, *layout.shape)[-1]
    if count not in (1, size):
        raise SubnetlapError(
            f"calibrate fitted a bias for {count} classes, but these outputs have {size}; "
            "calibrate on data of this form, or without bias=True."
        )
    return (f.reshape(f.shape[0], -1, count) + bias.to(f.device)).reshape_as(f)


def _masked_gap(lead: Tensor) -> Tensor:
    """How far below the largest logit a masked one lies, given the `lead` over the runner-up.

    A huge input parts all the logits. A mask leaves two close, or else is a power of ten.
    """
    decades = lead.clamp(min=1).log() / math.log(10)
    may_be_masked = (lead < _HUGE_LEAD) | ((decades - decades.round()).abs() < 1e-5)
    return torch.full_like(lead, _INFINITE_GAP).masked_fill(may_be_masked, _MASKED_GAP)


def _class_fields(log_probs: Tensor, information: Tensor, layout: OutputLayout) -> Fields:
    shape = (log_probs.shape[0], *layout.position_shape)
    return {
        "probs": layout.unfold(log_probs[..., : layout.width].exp()),
        "entropy": entropy_of(log_probs).reshape(shape),
        "mutual_information": information.reshape(shape),
    }
