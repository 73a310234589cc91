"""The ways to average a softmax over Gaussian logits."""

import math

import torch
from torch import Tensor

from ...model.layout import ABSENT
from ...support.pieces import in_pieces

_BLOCK_ELEMENTS = 2**19  # of sampled logits at once on a CPU, to stay in the cache


def mean_softmax(logits: Tensor, root: Tensor, points: Tensor) -> Tensor:
    """`average_softmax` with no logarithm and no entropy, which is quicker and can be traced."""

    def of_rows(centre: Tensor, factor: Tensor) -> Tensor:
        return (factor @ points + centre).softmax(dim=1).mean(dim=2)

    copies = 16 if logits.is_cpu else 2  # a CPU's pieces are to stay in the cache
    row_elements = copies * logits.shape[1] * points.shape[1]
    return in_pieces(of_rows, row_elements, _centres(logits, points), root.to(points.dtype))


def _centres(logits: Tensor, points: Tensor) -> Tensor:
    """(n, C, 1) in the points' dtype, shifted first so that a narrow dtype keeps their gaps."""
    return (logits - logits.amax(dim=1, keepdim=True)).to(points.dtype).unsqueeze(2)


def average_softmax(
    logits: Tensor, root: Tensor, points: Tensor, entropy: bool = True
) -> tuple[Tensor, Tensor]:
    """log E softmax (n, C) and E entropy (n,) over logits + root · points, in the points' dtype.

    `logits` is (n, C), `root` (n, C, D) and `points` (D, count).
    """
    logits = _centres(logits, points)
    width = logits.shape[1]
    count = points.shape[1]
    budget = _BLOCK_ELEMENTS * (1 if logits.is_cpu else 32)
    step = max(1, budget // (width * count))
    log_probs = []
    entropies = []
    for centre, factor in zip(logits.split(step), root.to(points.dtype).split(step), strict=True):
        totals = []
        entropy_sum = centre.new_zeros(len(centre))
        for block in points.split(max(1, 8 * budget // width), dim=1):
            log_p = (factor @ block).add_(centre).log_softmax(dim=1).clamp(min=-1e30)
            # Scaled by its largest draw, even a hopeless class keeps a finite log-probability.
            peak = log_p.detach().amax(dim=2, keepdim=True)
            scaled = (log_p - peak).exp_()
            totals.append(scaled.sum(dim=2).log() + peak.squeeze(2))
            if entropy:
                by_class = (scaled * log_p).sum(dim=2) * peak[..., 0].exp()
                entropy_sum = entropy_sum - by_class.sum(dim=1)
        log_probs.append(torch.stack(totals).logsumexp(dim=0).log_softmax(dim=1))
        entropies.append(entropy_sum / count)
    return torch.cat(log_probs), torch.cat(entropies)


def probit(logits: Tensor, variances: Tensor) -> Tensor:
    """Log-probabilities by MacKay's approximation, logit by logit. It sees the common shift."""
    return (logits * (1 + math.pi / 8 * variances).rsqrt()).log_softmax(dim=1)


def bridge(logits: Tensor, covariance: Tensor) -> Tensor:
    """Log-probabilities from the Dirichlet of the Laplace bridge (Hobbhahn et al., 2022).

    It reads every logit's size, so classes that are `ABSENT` are left out of each sum.
    """
    absent = logits == ABSENT
    classes = (~absent).sum(dim=1, keepdim=True).to(logits.dtype)
    logits = logits.masked_fill(absent, 0)
    covariance = covariance.masked_fill(absent.unsqueeze(1) | absent.unsqueeze(2), 0)
    shared = covariance.sum(dim=2)
    # The bridge assumes logits that sum to zero, so condition on that.
    gain = shared / shared.sum(dim=1, keepdim=True).clamp(min=1e-300)
    centred = logits - gain * logits.sum(dim=1, keepdim=True)
    variances = (covariance.diagonal(dim1=1, dim2=2) - gain * shared).clamp(min=1e-300)
    log_total = (-centred).masked_fill(absent, ABSENT).logsumexp(dim=1, keepdim=True)
    log_odds = centred + log_total - 2 * classes.log()
    log_alpha = log_odds.logaddexp((1 - 2 / classes).clamp(min=0).log())
    return (log_alpha - variances.log()).masked_fill(absent, ABSENT).log_softmax(dim=1)


def entropy_of(log_probs: Tensor) -> Tensor:
    """The entropy over the last axis, in nats."""
    return -(log_probs.exp() * log_probs.clamp(min=-1e30)).sum(dim=-1)
