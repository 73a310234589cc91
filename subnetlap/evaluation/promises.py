"""How the conformal sets and intervals fared, weighted as their promise is: each example alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import statistics
from .scorers import Columns
from .statistics import Statistic

_FEWEST_OF_A_CLASS = 5  # examples; the coverage of fewer is noise


class Kept(NamedTuple):
    """How well the promise was kept."""

    metrics: dict[str, Statistic]
    worst_class: int | None = None


def with_weights(scores: Columns, examples: Tensor) -> Columns:
    """Add to a scorer's conformal `scores` each position's share of its example.

    This needs whole examples, so it comes before any sampling. `promised` is the share among the
    positions that a promise speaks of.
    """
    is_promised = ~scores["coverage"].isnan()
    promised = torch.zeros_like(scores["coverage"])
    promised[is_promised] = _shares(examples[is_promised])
    return scores | {"weight": _shares(examples), "promised": promised}


def summarise(scores: Columns, examples: Tensor) -> Kept:
    """Compute a report's conformal metrics from a sample of what `with_weights` gave."""
    weights = scores["weight"]
    coverage = scores["coverage"].nan_to_num()
    metrics = {
        "conformal_coverage": statistics.weighted_mean(coverage, scores["promised"], examples),
        "conformal_size": statistics.weighted_mean(scores["size"], weights, examples),
    }
    if "empty" in scores:
        metrics["conformal_empty"] = statistics.weighted_mean(scores["empty"], weights, examples)
    if "class" not in scores:
        return Kept(metrics)
    promised = scores["promised"] > 0
    worst = _worst_class(scores["class"][promised], coverage[promised], examples[promised])
    if worst is None:
        return Kept(metrics)
    label, metrics["conformal_worst_class"] = worst
    return Kept(metrics, label)


def _worst_class(
    classes: Tensor, coverage: Tensor, examples: Tensor
) -> tuple[int, Statistic] | None:
    """Every example that holds a class counts alike in that class's coverage."""
    if not len(classes):
        return None
    weights = _shares(classes * (examples.max() + 1) + examples)
    counts = classes.bincount(weights).round()
    if counts.max() < _FEWEST_OF_A_CLASS:
        return None
    means = classes.bincount(weights * coverage) / counts
    worst = int(means.masked_fill(counts < _FEWEST_OF_A_CLASS, torch.inf).argmin())
    return worst, statistics.weighted_mean(coverage, weights * (classes == worst), examples)


def _shares(owners: Tensor) -> Tensor:
    """One over the number of entries with the same owner."""
    _, index, counts = owners.unique(return_inverse=True, return_counts=True)
    return counts.double().reciprocal()[index]
