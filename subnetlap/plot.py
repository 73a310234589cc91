"""Figures. Each function draws on `ax`, or on new axes, and returns them. Needs matplotlib."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from .errors import SubnetlapError, check_count
from .evaluation.figure import draw_reliability
from .evaluation.outcomes import gaussian_mean, top_label
from .evaluation.statistics import reliability_curve
from .prediction.result import Prediction
from .subnet import Subnet
from .support.extras import import_extra
from .support.numbers import as_values
from .types import Array, Numbers, Targets

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["metric_against_shift", "regression_band", "reliability", "subnet_weights"]


def reliability(
    prediction: Prediction | Array,
    targets: Targets,
    bins: int = 15,
    *,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Accuracy against confidence, with each bin's marker as large as its share of the examples.

    Takes what `metrics.calibration_error` takes. Call it again with `ax` to compare methods.

    >>> probs, labels = torch.randn(100, 3).softmax(dim=1), torch.randint(3, (100,))
    >>> ax = sl.plot.reliability(probs, labels, label="plain")
    """
    confidence, correct = top_label(prediction, targets)
    curve = reliability_curve(confidence, correct, bins=check_count("bins", bins))
    ax = _axes(ax)
    draw_reliability(ax, curve, {"label": label})
    ax.set(xlabel="confidence", ylabel="accuracy")
    if label is not None:
        ax.legend(loc="upper left")
    return ax


def regression_band(
    x: Numbers,
    prediction: Prediction,
    level: float = 0.95,
    *,
    data: tuple[Numbers, Numbers] | None = None,
    output: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean along `x` (examples,), with the intervals for the function and for a noisy target.

    `data` is (x, y) to show as points. `output` picks one of a model's several outputs.

    >>> x, y = torch.randn(20, 1), torch.randn(20, 1)
    >>> prediction = sl.fit(nn.Linear(1, 1), [(x, y)], "regression", 2).predict(x)
    >>> ax = sl.plot.regression_band(x, prediction, data=(x, y))
    """
    examples = len(gaussian_mean(prediction))
    curves = [prediction.target_mean, *prediction.interval(level, noise=False)]
    table = as_values("The prediction", torch.stack([*curves, *prediction.interval(level)]))
    table = table.reshape(5, examples, -1)
    outputs = table.shape[2]
    column = check_count("output", output or 0, minimum=0)
    if column >= outputs or (output is None and outputs > 1):
        raise SubnetlapError(f"The prediction has {outputs} outputs; pass output=0..{outputs - 1}.")
    grid, order = _series("x", x, examples).sort()
    mean, *ends = table[:, order, column].numpy()
    if data is not None:
        seen = _series("The data's x", data[0])
        values = as_values("The data's y", data[1])
        if values.numel() == len(seen) * outputs:
            values = values.reshape(len(seen), outputs)[:, column]
        values = _series("The data's y", values, len(seen))
    ax = _axes(ax)
    (line,) = ax.plot(grid.numpy(), mean, label="mean")
    colour = line.get_color()
    for (low, high), alpha, name in (ends[:2], 0.35, "function"), (ends[2:], 0.15, "with noise"):
        label = f"{100 * level:g}%, {name}"
        ax.fill_between(grid.numpy(), low, high, alpha=alpha, label=label, color=colour, lw=0)
    if data is not None:
        ax.scatter(seen.numpy(), values.numpy(), 6, color="black", label="data", zorder=3)
    ax.set(xlabel="x", ylabel="y")
    ax.legend()
    return ax


def metric_against_shift(
    shifts: Numbers,
    results: Mapping[str, Numbers],
    *,
    metric: str = "NLL",
    shift: str = "shift",
    ax: "Axes | None" = None,
) -> "Axes":
    """A line for each method in `results`, whose values are (shifts,) or (runs, shifts).

    Several runs give their mean and its standard error. `metric` and `shift` name the axes.

    >>> ax = sl.plot.metric_against_shift([0, 30, 60], {"plain": [0.4, 2.1, 4.9]}, shift="angle")
    """
    x = _series("shifts", shifts).numpy()
    tables = {name: torch.atleast_2d(as_values(name, values)) for name, values in results.items()}
    for name, runs in tables.items():
        if runs.shape[1:] != (len(x),):
            raise SubnetlapError(
                f"{name} has shape {tuple(runs.shape)}; each run needs {len(x)} values."
            )
    ax = _axes(ax)
    for name, runs in tables.items():
        mean = runs.mean(dim=0).numpy()
        (line,) = ax.plot(x, mean, marker="o", markersize=4, label=name)
        if len(runs) > 1:
            error = runs.std(dim=0).numpy() / len(runs) ** 0.5
            ax.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.2, lw=0)
    ax.set(xlabel=shift, ylabel=metric)
    ax.legend()
    return ax


def subnet_weights(subnet: Subnet, *, limit: int = 25, ax: "Axes | None" = None) -> "Axes":
    """How many weights the subnet has in each tensor, in the model's order.

    Beyond the `limit` tensors with the most, the rest share one bar.

    >>> ax = sl.plot.subnet_weights(sl.select.Random(8)(nn.Linear(4, 3)))
    """
    if not isinstance(subnet, Subnet):
        raise SubnetlapError(f"Pass a Subnet, as in laplace.subnet, not {type(subnet).__name__}.")
    counts = subnet.counts
    largest = set(sorted(counts, key=lambda name: -counts[name])[: check_count("limit", limit)])
    bars = {name: count for name, count in counts.items() if name in largest}
    if len(bars) < len(counts):
        bars[f"{len(counts) - len(bars)} more"] = len(subnet) - sum(bars.values())
    ax = _axes(ax)
    drawn = ax.barh(range(len(bars)), list(bars.values()), tick_label=list(bars))
    ax.bar_label(drawn, [f"{count:,}" for count in bars.values()], padding=2, fontsize="small")
    ax.tick_params(axis="y", labelsize="small")
    ax.set(xlabel="selected weights", xlim=(0, 1.15 * max(bars.values())))
    ax.set_ylim(len(bars) - 0.4, -0.6)
    return ax


def _series(name: str, value: Numbers, length: int | None = None) -> torch.Tensor:
    values = as_values(name, value)
    length = len(values) if length is None else length
    if len(values) != length or values.numel() != length:
        raise SubnetlapError(f"{name} must have shape ({length},), not {tuple(values.shape)}.")
    return values.flatten()


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "subnetlap.plot")
    return pyplot.subplots(layout="constrained")[1]
