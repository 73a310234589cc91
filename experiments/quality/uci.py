"""Test log-likelihood and RMSE on five UCI regression sets, with standard and gap splits.

A sixth set is made up. It is smooth and additive, so that its gaps are novel but harmless.
"""

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

import subnetlap as sl
from experiments.shared import command, datasets, training
from experiments.shared.datasets import DataError, Examples, Splits
from experiments.shared.tables import mean_and_error, standard_error, table

HIDDEN = 50
VALIDATION_SHARE = 0.15
SUBNET_SHARE = 0.5
PLAIN = "Plain network"
CALIBRATED = "Calibrated"
ADDITIVE = "additive"
ADDITIVE_ROWS = 1500
ADDITIVE_SPLITS = 10  # of the standard kind

# MC dropout with one hidden layer of 50, from github.com/yaringal/DropoutUncertaintyExps; and the
# best of six methods with tuned residual networks on the gap splits, from
# github.com/cambridge-mlg/DUN.
PUBLISHED_COLUMNS = {"standard": "Published MC dropout", "gap": "Best published"}
PUBLISHED = {
    "wine": {"standard": -0.93, "gap": -0.97},
    "kin8nm": {"standard": 1.14, "gap": 1.22},
    "energy": {"standard": -1.21, "gap": -5.42},
    "concrete": {"standard": -2.93, "gap": -3.46},
    "yacht": {"standard": -1.25, "gap": -2.11},
}
SETS = [*PUBLISHED, ADDITIVE]

Scores = dict[str, list[float]]  # by method, one for each split


class Problem(NamedTuple):
    """One split, standardised by its training part. `unit` is the target's deviation there."""

    data: Splits
    unit: float


class Rows(NamedTuple):
    """The numbers of one split's rows."""

    known: torch.Tensor
    test: torch.Tensor


def problems(root: Path, name: str, kind: str, seed: int) -> Iterator[Problem]:
    """Yield each split of the named set. `kind` is "standard" or "gap"."""
    (x, y), splits = additive(kind, seed) if name == ADDITIVE else read_set(root, name, kind)
    for number, (known, test) in enumerate(splits):
        order = torch.randperm(len(known), generator=torch.Generator().manual_seed(seed + number))
        held = math.ceil(VALIDATION_SHARE * len(known))
        validation = known[order[:held]]
        train = known[order[held:]]
        scaled = Examples(standardised(x, train), standardised(y, train))
        yield Problem(Splits(*map(scaled.rows, (train, validation, test))), float(y[train].std()))


def read_set(root: Path, name: str, kind: str) -> tuple[Examples, list[Rows]]:
    """Read a UCI set and its splits of this kind."""
    home = root / "standard" / name / "data"
    folder = root / kind / name / "data"
    values = datasets.read_table(home / "data.txt")
    count, columns = values.shape
    x = values[:, datasets.read_indices(home / "index_features.txt", columns)]
    y = values[:, datasets.read_indices(home / "index_target.txt", columns)]
    splits = []
    for number in range(max(1, len(list(folder.glob("index_train_*.txt"))))):
        known = datasets.read_indices(folder / f"index_train_{number}.txt", count)
        test = datasets.read_indices(folder / f"index_test_{number}.txt", count)
        if torch.isin(test, known).any():
            raise DataError(f"{folder}: split {number} has rows in both its training and test set.")
        splits.append(Rows(known, test))
    return Examples(x, y), splits


def additive(kind: str, seed: int) -> tuple[Examples, list[Rows]]:
    """Draw a sum of smooth functions of one input each, and split it as the UCI sets are."""
    draws = torch.Generator().manual_seed(seed)
    x = 4 * torch.rand(ADDITIVE_ROWS, 4, generator=draws) - 2
    y = x[:, 0].sin() + x[:, 1] / 2 + (x[:, 2] / 1.5).tanh() + 0.15 * x[:, 3].square()
    y += 0.2 * torch.randn(ADDITIVE_ROWS, generator=draws)
    if kind == "gap":
        thirds = [column.argsort().chunk(3) for column in x.T]
        splits = [Rows(torch.cat([low, high]), middle) for low, middle, high in thirds]
    else:
        orders = [torch.randperm(ADDITIVE_ROWS, generator=draws) for _ in range(ADDITIVE_SPLITS)]
        splits = [Rows(*order.tensor_split([9 * ADDITIVE_ROWS // 10])) for order in orders]
    return Examples(x, y[:, None]), splits


def standardised(values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Scale all values so that these rows have zero mean and unit deviation."""
    deviation = values[rows].std(dim=0)
    return ((values - values[rows].mean(dim=0)) / deviation.where(deviation > 0, 1)).float()


@torch.no_grad()
def mean_square(model: nn.Module, data: Examples) -> float:
    """Return the model's mean squared error."""
    return float((model(data.x) - data.y).square().mean())


def log_likelihoods(model: nn.Module, problem: Problem, seed: int) -> dict[str, float]:
    """Score each method on the test set, in the target's own units. No noise is tuned on it."""
    train, validation, test = problem.data
    noise = mean_square(model, validation)
    nlls = {PLAIN: (mean_square(model, test) / noise + math.log(2 * math.pi * noise)) / 2}
    with command.expected_warnings():
        fit = partial(sl.fit, model, train.batches(), "regression", noise_std=noise**0.5)
        whole = fit()
        half = fit(sl.select.Greedy(SUBNET_SHARE, seed=seed))
        posteriors = {
            CALIBRATED: whole.calibrate(validation.batches()),
            "Tuned": whole.tune(validation.batches()),
            "By evidence": whole.tune(),
            "Greedy, tuned": half.tune(validation.batches()),
        }
    for name, laplace in posteriors.items():
        nlls[name] = sl.metrics.nll(laplace.predict(test.x), test.y)
    return {name: -nll - math.log(problem.unit) for name, nll in nlls.items()}


def evaluate(name: str, kind: str, options: argparse.Namespace) -> tuple[Scores, list[float]]:
    """Return each method's log-likelihoods, and the RMSEs, which all methods share."""
    splits = list(problems(options.data, name, kind, options.seed))
    data = [split.data.train for split in splits]
    steps = 20 if options.quick else 6000
    models = training.regressors(data[0].x.shape[1], HIDDEN, data, steps, options.seed, options.out)
    scores = defaultdict(list)
    errors = []
    for model, split in zip(models, splits, strict=True):
        errors.append(split.unit * mean_square(model, split.data.test) ** 0.5)
        for method, value in log_likelihoods(model, split, options.seed).items():
            scores[method].append(value)
    return scores, errors


def gains(scores: Scores, method: str) -> list[float]:
    """Return the method's gain over the plain network on each split."""
    return [ours - plain for ours, plain in zip(scores[method], scores[PLAIN], strict=True)]


def draw_gains(ax: Axes, scores: Scores) -> None:
    """Draw a bar for each method's mean gain over the plain network."""
    for place, method in enumerate(list(scores)[1:]):
        values = gains(scores, method)
        ax.bar(place, statistics.fmean(values), yerr=standard_error(values), label=method)
    ax.axhline(0, color="black", linewidth=0.8)


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Make a table and a row of panels for each kind of split."""
    default_sets = ["yacht"] if options.quick else SETS
    names = options.sets or default_sets
    figure, axes = command.panels(2, len(names), (12, 5))
    places = iter(axes)
    tables = []
    for kind, published in PUBLISHED_COLUMNS.items():
        rows = []
        for name in names:
            command.note(f"{name}, {kind}")
            scores, errors = evaluate(name, kind, options)
            means = [mean_and_error(values, digits=2) for values in scores.values()]
            worst = f"{min(gains(scores, CALIBRATED)):+.2f}"
            quoted = f"{PUBLISHED[name][kind]:.2f}" if name in PUBLISHED else ""
            rows.append([name, *means, worst, f"{statistics.fmean(errors):.3f}", quoted])
            ax = next(places)
            draw_gains(ax, scores)
            ax.set(title=f"{name}, {kind}", xticks=[])
        header = ["Set", *scores, "Calibrated less plain, worst split", "RMSE", published]
        tables += [f"Test log-likelihood, {kind} splits", table(header, rows)]
    figure.supylabel("test log-likelihood above the plain network's")
    command.legend_below(figure, columns=4)
    return "\n\n".join(tables), figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__, "holds standard/ and gap/, as DUN's UCI_for_sharing does")
    parser.add_argument("--sets", nargs="+", choices=SETS)
    command.run("uci", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
