"""Scores for predictions, as floats.

The class metrics take a `Prediction`, or probabilities as a tensor or array:

| Probabilities | Targets |
|---|---|
| (batch, C), or more axes of which one sums to 1 | labels, or one-hot or soft rows |
| any shape, each the chance of a yes (Bernoulli) | values in [0, 1], shaped alike |

Each metric is a mean over all positions (examples, tokens, pixels or outputs), leaving out those
with the class label -100, or with NaN for a real target. A `Prediction` takes its targets as its
fit did: with the likelihood's `ignore_index`, a frame's columns by name, and next tokens unshifted.
For sequences of several lengths, pass a list with each batch's.
"""

import torch
from torch import Tensor

from .errors import SubnetlapError, check_count
from .evaluation import statistics
from .evaluation.outcomes import Outcomes, class_outcomes, gaussian_mean, real_outcomes, top_label
from .prediction.result import Prediction, has_field
from .support.numbers import as_values
from .types import Array, Numbers, Targets

__all__ = ["brier", "calibration_error", "interval_coverage", "nll", "ood_auroc"]


def nll(prediction: Prediction | Array, targets: Targets) -> float:
    """Mean negative log-likelihood in nats, of classes or of a Gaussian prediction's targets.

    A probability that was rounded to zero counts as the least that its dtype could have shown.

    >>> round(sl.metrics.nll(torch.tensor([[0.75, 0.25], [0.25, 0.75]]), [0, 1]), 3)
    0.288
    """
    if isinstance(prediction, Prediction) and not has_field(prediction, "probs"):
        moments = gaussian_mean(prediction), prediction.total_variance
        values, mean, variance = real_outcomes(prediction, targets, *moments)
        return float(statistics.gaussian_nll(values - mean, variance).mean())
    losses = [
        -statistics.at_targets(block.probs.clamp(min=block.floor).log(), block.targets)
        for block in class_outcomes(prediction, targets)
    ]
    return float(torch.cat(losses).mean())


def brier(prediction: Prediction | Array, targets: Targets) -> float:
    """Mean squared error of the probabilities: summed over classes, or (p − y)² for Bernoulli.

    >>> sl.metrics.brier(torch.tensor([[0.75, 0.25], [0.25, 0.75]]), [0, 1])
    0.125
    """
    errors = [_squared_errors(block) for block in class_outcomes(prediction, targets)]
    return float(torch.cat(errors).mean())


def calibration_error(prediction: Prediction | Array, targets: Targets, bins: int = 15) -> float:
    """Expected gap between the likeliest class's probability and its accuracy, in equal bins.

    >>> sl.metrics.calibration_error(torch.tensor([[0.75, 0.25], [0.25, 0.75]]), [0, 1])
    0.25
    """
    confidence, correct = top_label(prediction, targets)
    return statistics.calibration_error(confidence, correct, bins=check_count("bins", bins)).value


def ood_auroc(in_scores: Numbers, out_scores: Numbers) -> float:
    """The chance that an out-of-distribution example scores above an in-distribution one.

    Both are (examples,), of any scale, with more for less familiar: entropy, for instance.

    >>> sl.metrics.ood_auroc([1.0, 3.0], [2.0, 4.0])
    0.75
    """
    inside = _scores("in_scores", in_scores)
    return statistics.detection_auroc(inside, _scores("out_scores", out_scores)).value


def interval_coverage(prediction: Prediction, targets: Targets, level: float = 0.95) -> float:
    """The share of real targets inside `prediction.interval(level)`.

    >>> x, y = torch.randn(20, 1), torch.randn(20, 1)
    >>> prediction = sl.fit(nn.Linear(1, 1), [(x, y)], "regression", 2).predict(x)
    >>> sl.metrics.interval_coverage(prediction, prediction.mean, level=0.9)
    1.0
    """
    gaussian_mean(prediction)
    values, lower, upper = real_outcomes(prediction, targets, *prediction.interval(level))
    return float(((lower <= values) & (values <= upper)).double().mean())


def _squared_errors(outcomes: Outcomes) -> Tensor:
    """Expand the square, so that labels need not become one-hot rows."""
    targets = outcomes.targets
    truth = targets.square().sum(dim=1) if targets.is_floating_point() else 1
    overlap = statistics.at_targets(outcomes.probs, targets)
    squares = (outcomes.probs.square().sum(dim=1) - 2 * overlap + truth).clamp(min=0)
    return squares / 2 if outcomes.is_binary else squares


def _scores(name: str, scores: Numbers) -> Tensor:
    values = as_values(name, scores)
    if values.numel() != len(values):
        raise SubnetlapError(
            f"{name} has shape {tuple(values.shape)}; reduce it to one score for each example."
        )
    return values.flatten()
