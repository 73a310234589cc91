"""A bias for each class, which undoes training with class weights or on resampled data."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import SubnetlapError, warn
from ..likelihoods.base import FoldedLikelihood
from ..likelihoods.links.classes import ClassLink
from ..model.layout import OutputLayout
from ..support.devices import CPU, to_float64

_MOST_LOGITS = 2**21  # that the biases are fitted on
_DEVIATIONS = (0.0, 0.1, 0.3, 1.0, 3.0)  # of the biases' prior; the evidence picks one
_COMMON_DEVIATION = 3.0  # of what all biases share, which only a sigmoid feels
_MOST_POSITIONS = 256  # of one example, roughly, that the warning reads
# A warning takes both: so many standard errors, and so large a factor on a class's odds.
_SIGNIFICANT = 4.5
_LARGE = 1.6

Outputs = tuple[Tensor, Tensor]  # folded, with their folded targets


class _Rows(NamedTuple):
    """n positions with a target, on the CPU. A sigmoid has one output and C = 2."""

    logits: Tensor  # (n, C)
    shares: Tensor  # (n, C): the target's
    slots: Tensor  # (n, outputs): where each output's bias is

    def log_probs(self, scale: Tensor, biases: Tensor) -> Tensor:
        """(n, C), for biases that are added after scaling."""
        unbiased = self.logits.shape[1] - self.slots.shape[1]
        return (scale * self.logits + pad(biases[self.slots], (0, unbiased))).log_softmax(dim=1)


def takes_bias(likelihood: FoldedLikelihood) -> bool:
    """Whether the targets are classes that each mean something of their own."""
    return isinstance(likelihood.link, ClassLink) and not likelihood.is_symmetric


def fit_bias(
    likelihood: FoldedLikelihood, outputs: Sequence[Outputs], layouts: Sequence[OutputLayout]
) -> Tensor:
    """The `Adjustment.bias`, on the CPU, for these outputs, each part of which has its layout.

    It is fitted together with a scale. Its prior keeps classes with few examples from chance.
    """
    count = _bias_count(layouts)
    rows = _sampled_rows(likelihood, outputs, count)
    fits = [_most_probable(rows, count, deviation) for deviation in _DEVIATIONS]
    _, bias = max(fits, key=lambda fit: fit[0])
    if layouts[0].axis is None and (bias == bias[0]).all():
        return bias[:1]  # which suits outputs of any shape
    return bias


def warn_of_bias(likelihood: FoldedLikelihood, outputs: Iterable[Outputs], scale: float) -> None:
    """Warn if a class's mean probability at the best `scale` is clearly far from its share."""
    sums = []
    for f, y in outputs:
        step = 1 + 2 * (f.shape[1] // (2 * _MOST_POSITIONS))  # odd, unlike an image's width
        logits, shares = _logits_and_shares(likelihood, f[:, ::step], y[:, ::step])
        probs = (scale * logits).softmax(dim=2) * shares.sum(dim=2, keepdim=True)
        # An example's positions err together, so the examples are what is counted.
        squares = (shares - probs).sum(dim=1).square().sum(dim=0)
        sums.append(torch.stack([probs.sum(dim=(0, 1)), shares.sum(dim=(0, 1)), squares]))
        if sums[-1].shape != sums[0].shape:  # the classes are places in a sequence
            return
    expected, observed, squares = torch.stack(sums).sum(dim=0).to(CPU)
    total = observed.sum()
    errors = (observed - expected).abs() / torch.maximum(squares, expected.clamp(max=1)).sqrt()
    factors = (observed / total).logit() - (expected / total).logit()
    is_off = (errors > _SIGNIFICANT) & (factors.abs() > math.log(_LARGE))
    if not is_off.any():
        return
    is_sigmoid = f.shape[2] < len(expected)
    worst = 0 if is_sigmoid else int(errors.where(is_off, 0).argmax())
    name = "The positive class" if is_sigmoid else f"Class {worst}"
    warn(
        f"{name} has a mean probability of {float(expected[worst] / total):.2g}, but is "
        f"{float(observed[worst] / total):.2g} of the calibration data, as after training with "
        "class weights or on balanced batches. No scale mends that. If the data has the class "
        "shares that you expect in use, call calibrate(data, bias=True)."
    )


def _bias_count(layouts: Sequence[OutputLayout]) -> int:
    """One for each class; or for each label on the last axis, as with `pos_weight`."""
    if layouts[0].axis is None:
        sizes = {layout.shape[-1] if 0 < len(layout.shape) <= 2 else 1 for layout in layouts}
        return sizes.pop() if len(sizes) == 1 else 1
    widths = sorted({layout.width for layout in layouts})
    if len(widths) > 1:
        raise SubnetlapError(
            f"bias=True needs the same classes for every example, but some have {widths[0]} and "
            f"others {widths[-1]}. Leave it out."
        )
    return widths[0]


def _logits_and_shares(likelihood: FoldedLikelihood, f: Tensor, y: Tensor) -> Outputs:
    """Both (batch, positions, C), without class weights. Shares are 0 where there is no target."""
    link = likelihood.link
    assert isinstance(link, ClassLink)
    f = to_float64(f)
    _, y = likelihood.unweighted(y.to(f.device))
    shares = link.shares(f, y)
    has_target = shares.sum(dim=2, keepdim=True) > 0
    return link.as_logits(f).clamp(min=-1e30).where(has_target, 0), shares


def _sampled_rows(likelihood: FoldedLikelihood, outputs: Sequence[Outputs], count: int) -> _Rows:
    share = _MOST_LOGITS / sum(f.numel() for f, _ in outputs)
    draws = np.random.default_rng(0)
    parts = []
    for f, y in outputs:
        logits, shares = _logits_and_shares(likelihood, f.to(CPU), y)
        slots = torch.arange(f.numel(), device=CPU).view(f.shape) % count
        is_kept = torch.from_numpy(draws.random(f.shape[:2]) < share) & (shares.sum(dim=2) > 0)
        parts.append((logits[is_kept], shares[is_kept], slots[is_kept]))
    return _Rows(*map(torch.cat, zip(*parts, strict=True)))


def _most_probable(rows: _Rows, count: int, deviation: float) -> tuple[float, Tensor]:
    """The log evidence for a prior of this deviation, and its biases in the outputs' own units."""
    from scipy.optimize import minimize  # slow to import

    outputs = rows.slots.shape[1]

    def by_slot(values: Tensor) -> Tensor:
        return values.new_zeros(count).index_add(0, rows.slots.flatten(), values.flatten())

    def unpacked(point: np.ndarray) -> tuple[Tensor, Tensor]:
        """A point has a standard normal prior: the log scale, the common bias, and each own one."""
        values = torch.from_numpy(point)
        return values[0].exp(), _COMMON_DEVIATION * values[1] + deviation * values[2:]

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        scale, biases = unpacked(point)
        log_probs = rows.log_probs(scale, biases)
        residuals = log_probs.exp() * rows.shares.sum(dim=1, keepdim=True) - rows.shares
        by_bias = by_slot(residuals[:, :outputs])
        by_shared = [scale * (residuals * rows.logits).sum(), _COMMON_DEVIATION * by_bias.sum()]
        gradient = torch.cat([torch.stack(by_shared), deviation * by_bias]).numpy()
        return -float((rows.shares * log_probs).sum()) + point @ point / 2, gradient + point

    result = minimize(
        loss_and_gradient,
        np.zeros(2 + count),
        method="L-BFGS-B",
        jac=True,
        bounds=[(-7.0, 7.0)] + [(-math.inf, math.inf)] * (1 + count),
        options={"maxiter": 100, "ftol": 1e-8},
    )
    scale, biases = unpacked(result.x)
    probs = rows.log_probs(scale, biases).exp()[:, :outputs]
    occam = (deviation**2 * by_slot(probs * (1 - probs))).log1p().sum() / 2
    return -float(result.fun + occam), biases / scale
