"""A report's figure, and the drawing that it shares with `sl.plot`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from ..support.extras import import_extra
from .statistics import Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LineStyle = dict[str, Any]  # matplotlib's options for a line

_STYLES: dict[str, LineStyle] = {
    "laplace": {"color": "C0", "linestyle": "-", "zorder": 3},
    "temperature": {"color": "C1", "linestyle": "--", "zorder": 4},
    "plain": {"color": "0.45", "linestyle": ":", "zorder": 5},
}


class Curves(NamedTuple):
    """What a report keeps for its figure. A user's own likelihood has only the novelty."""

    novelty: Mapping[str, Tensor]  # (examples,), by data set
    reliability: Mapping[str, Curve] = {}  # by method
    risk: Mapping[str, tuple[np.ndarray, np.ndarray]] = {}
    axis_labels: tuple[str, ...] = ()  # of the reliability's two values, and of the loss


def draw_reliability(ax: "Axes", curve: Curve, style: LineStyle) -> None:
    """Add a reliability curve, with markers as large as their weights, and the diagonal once."""
    if not any(line.get_gid() == "calibrated" for line in ax.lines):
        ax.plot([0, 1], [0, 1], "--", color="0.6", linewidth=1, gid="calibrated")
    x, y, weights = (values.numpy() for values in curve)
    (line,) = ax.plot(x, y, **style)
    ax.scatter(x, y, 8 + 300 * weights, color=line.get_color(), alpha=0.7, zorder=3)
    ax.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))


def draw(curves: Curves, names: Mapping[str, str]) -> "Figure":
    """Draw a report's panels side by side. `names` are those of the methods in the legends."""
    pyplot = import_extra("matplotlib.pyplot", "A report's plot")
    panels = 3 if curves.reliability else 1
    figure = pyplot.figure(figsize=(4 * panels, 3.6), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    if curves.reliability:
        for method, curve in curves.reliability.items():
            style = _STYLES[method] | {"label": names[method]}
            draw_reliability(axes[0], curve, style)
            axes[1].plot(*curves.risk[method], **style)
        claimed, happened, loss = curves.axis_labels
        axes[0].set(title="Reliability", xlabel=claimed, ylabel=happened)
        axes[1].set(title="Risk against coverage", xlabel="share kept, surest first", ylabel=loss)
        axes[1].set_ylim(0, 1.05 * axes[1].get_ylim()[1])
    _draw_histograms(axes[-1], curves.novelty)
    for ax in axes:
        ax.legend()
    return figure


def _draw_histograms(ax: "Axes", novelty: Mapping[str, Tensor]) -> None:
    # The outer bins take the few extremes, which would squeeze all the others into one.
    ends = np.array([np.quantile(values.numpy(), [0.005, 0.995]) for values in novelty.values()])
    bins = np.histogram_bin_edges(ends, 40).tolist()
    for (name, values), colour in zip(novelty.items(), ("C0", "C3"), strict=False):
        shares = np.full(len(values), 1 / len(values))
        clipped = values.numpy().clip(ends.min(), ends.max())
        ax.hist(clipped, bins, weights=shares, color=colour, alpha=0.6, label=name)
    ax.set(title="Novelty", xlabel="Laplace's novelty", ylabel="share of examples")
    ax.margins(y=0.25)  # room for the legend
