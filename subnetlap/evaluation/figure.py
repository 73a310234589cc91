"""A report's figure, and the curves that it keeps for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .kinds import Curve, Kind

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STYLES = {"laplace": ("C0", "-", 3), "temperature": ("C1", "--", 4), "plain": ("0.45", ":", 5)}


@dataclass(frozen=True, eq=False)
class Curves:
    reliability: Mapping[str, Curve]  # by method
    risk: Mapping[str, Curve]
    novelty: Mapping[str, Tensor]  # (examples,), by data set


def risk_curve(doubt: Tensor, loss: Tensor) -> Curve:
    """The mean loss of the least doubtful share of the positions. Ties share their losses."""
    _, index, counts = doubt.unique(return_inverse=True, return_counts=True)
    shares = np.linspace(0.05, 1, 96)
    taken, lost = (np.cumsum([0, *each.tolist()]) for each in (counts, index.bincount(loss)))
    risks = np.interp(shares * len(loss), taken, lost) / (shares * len(loss))
    return torch.from_numpy(shares), torch.from_numpy(risks)


def draw(curves: Curves, names: Mapping[str, str], kind: Kind | None) -> "Figure":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("A report's plot needs matplotlib: pip install matplotlib") from error
    panels = 3 if kind else 1
    figure = pyplot.figure(figsize=(4 * panels, 3.6), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    if kind:
        claimed, found, loss = kind.axis_labels
        axes[0].plot([0, 1], [0, 1], color="0.8", linewidth=1)
        _lines(axes[0], curves.reliability, names, marker="o")
        axes[0].set(title="Reliability", xlabel=claimed, ylabel=found)
        _lines(axes[1], curves.risk, names, marker="")
        axes[1].set(title="Risk against coverage", xlabel="share kept, surest first", ylabel=loss)
        axes[1].set_ylim(0, 1.05 * axes[1].get_ylim()[1])
    _histograms(axes[-1], curves.novelty)
    return figure


def _lines(ax: "Axes", curves: Mapping[str, Curve], names: Mapping[str, str], marker: str) -> None:
    for method, (x, y) in curves.items():
        colour, dashes, layer = _STYLES[method]
        ax.plot(
            x.numpy(),
            y.numpy(),
            color=colour,
            linestyle=dashes,
            zorder=layer,
            marker=marker,
            markersize=3,
            label=names[method],
        )
    ax.legend()


def _histograms(ax: "Axes", novelty: Mapping[str, Tensor]) -> None:
    # The outer bins take the few extremes, which would squeeze all the others into one.
    ends = np.array([np.quantile(each.numpy(), [0.005, 0.995]) for each in novelty.values()])
    low, high = ends.min(), ends.max()
    bins = np.histogram_bin_edges([low, high], 40).tolist()
    for (name, values), colour in zip(novelty.items(), ("C0", "C3"), strict=False):
        shares, clipped = np.full(len(values), 1 / len(values)), values.numpy().clip(low, high)
        ax.hist(clipped, bins, weights=shares, color=colour, alpha=0.6, label=name)
    ax.set(title="Novelty", xlabel="Laplace's novelty", ylabel="share of examples")
    ax.margins(y=0.25)  # room for the legend
    ax.legend()
