"""Fashion-MNIST under rotation, with digits as out-of-distribution data.

Every method is tuned on the same clean validation images.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import subnetlap as sl
from experiments.shared import command, datasets, models, peer_methods, training
from experiments.shared.corruptions import rotated
from experiments.shared.datasets import Examples, Splits
from experiments.shared.tables import mean_and_error, table
from experiments.shared.temperature import best_temperature, tempered

ANGLES = (0, 15, 30, 45, 60, 90, 180)
PLAIN = "Plain network"
DEFAULT = "Greedy (default)"
PREPARING = "Prepare (s)"
PREDICTING = "Predict (ms an image)"
ENSEMBLE = 5

Predictor = Callable[[Tensor], Tensor]  # images to probabilities


class Method(NamedTuple):
    """A way to predict, and the seconds that it took to prepare beyond training one network."""

    name: str
    predict: Predictor
    seconds: float


@torch.no_grad()
def logits(networks: Sequence[nn.Module], x: Tensor) -> Tensor:
    """Return every network's logits, as (networks, examples, classes)."""
    return torch.stack([torch.cat([net(batch) for batch in x.split(500)]) for net in networks])


def baselines(members: list[tuple[nn.Module, float]], data: Splits) -> Iterator[Method]:
    """Yield the methods with no posterior, from networks and the seconds of their training."""
    networks, seconds = zip(*members, strict=True)
    first = networks[:1]
    yield Method(PLAIN, lambda x: tempered(logits(first, x), 1), 0)
    inputs, y = data.validation
    best, tuning = command.timed(lambda: best_temperature(logits(first, inputs), y))
    yield Method("Temperature scaling", lambda x: tempered(logits(first, x), best), tuning)
    name = f"Ensemble of {len(networks)}"
    yield Method(name, lambda x: tempered(logits(networks, x), 1), sum(seconds[1:]))


def peers(model: nn.Module, data: Splits, size: int, seed: int, quick: bool) -> Iterator[Method]:
    """Yield laplace-torch's default, and its subnetwork of the largest diagonal variances."""

    def prepare(mask: str | None) -> Predictor:
        indices = None
        if mask is not None:
            scores = peer_methods.mask_scores(model, data.train, mask, seed, quick)["scores"]
            indices = peer_methods.top(scores, size)
        laplace = peer_methods.fit(model, data.train, indices)
        peer_methods.tune(laplace, data.validation, steps=2 if quick else 7)
        return partial(peer_methods.predict, laplace)

    yield Method("laplace-torch default", *command.timed(prepare, mask=None))
    yield Method("laplace-torch subnetwork", *command.timed(prepare, mask="diagonal variance"))


def ours(model: nn.Module, data: Splits, size: int, seed: int, quick: bool) -> Iterator[Method]:
    """Yield a tuned posterior for each of our selectors."""
    select = sl.select
    swag = {"snapshots": 2, "steps_between": 2} if quick else {}
    turned = torch.cat([rotated(data.validation.x[:300], angle) for angle in ANGLES])
    selectors = {
        DEFAULT: select.Greedy(size, seed=seed),
        "Greedy aimed at rotations": select.Greedy(size, inputs=turned, seed=seed),
        "LargestGradient": select.LargestGradient(size, seed=seed),
        "LargestMagnitude": select.LargestMagnitude(size),
        "LayerWise": select.LayerWise(size),
        "LargestUpdate": select.LargestUpdate(size, training.seeded(models.wide_conv, seed)),
        "Swag": select.Swag(size, seed=seed, **swag),
        "Random": select.Random(size, seed=seed),
        "LastLayer": select.LastLayer(),
        "LargestVariance": select.LargestVariance(size, seed=seed),
    }

    def prepare(selector: Callable[..., sl.Subnet]) -> sl.Laplace:
        laplace = sl.fit(model, data.train.batches(), "classification", selector)
        return laplace.tune(data.validation.batches())

    for name, selector in selectors.items():
        with command.expected_warnings() as caught:
            laplace, seconds = command.timed(prepare, selector)
        warned = " ".join(str(warning.message) for warning in caught)
        command.note(f"  {name}: {laplace} {warned}")
        yield Method(name, lambda x, laplace=laplace: laplace.predict(x).probs, seconds)


def score(predict: Predictor, test: Examples, unfamiliar: Tensor) -> tuple[list[float], dict]:
    """Return the NLL at each angle, and the table's columns."""
    shifted = [predict(rotated(test.x, angle)) for angle in ANGLES]
    outside, seconds = command.timed(predict, unfamiliar)
    nlls = [sl.metrics.nll(probs, test.y) for probs in shifted]
    entropies = (torch.special.entr(probs).sum(dim=1) for probs in (shifted[0], outside))
    errors = [sl.metrics.calibration_error(probs, test.y) for probs in shifted]
    return nlls, {
        "Accuracy": float((shifted[0].argmax(dim=1) == test.y).double().mean()),
        "Clean NLL": nlls[0],
        "Clean ECE": errors[0],
        "Rotated NLL": statistics.fmean(nlls[1:]),
        "Rotated ECE": statistics.fmean(errors[1:]),
        "Digits AUROC": sl.metrics.ood_auroc(*entropies),
        PREDICTING: 1000 * seconds / len(unfamiliar),
    }


def draw(curves: dict[str, list[list[float]]]) -> Figure:
    """Plot each method's NLL against the angle."""
    figure, axes = command.panels(1, 2, (11, 4.2), sharey=True)
    names = list(curves)
    first = names.index(DEFAULT)
    groups = {"Against other methods": names[:first], "By selector": names[first + 1 :]}
    for ax, (title, group) in zip(axes, groups.items(), strict=True):
        results = {name: curves[name] for name in [DEFAULT, *group]}
        sl.plot.metric_against_shift(ANGLES, results, shift="rotation in degrees", ax=ax)
        ax.set_title(title)
        ax.legend(fontsize="small", loc="lower right", ncols=2)
    return figure


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Train an ensemble for each seed, and score every method on its first network."""
    quick = options.quick
    seeds = 1 if quick else options.seeds
    epochs = 1 if quick else 30
    size = 4 if quick else options.size
    counts = (16, 4) if quick else (10_000, 1000)
    data = datasets.fashion_splits(options.data, *counts)
    test = data.test if options.score_on == "test" else data.validation
    unfamiliar = datasets.framed_digits()[: len(test.y)]
    curves = defaultdict(list)
    columns = defaultdict(list)
    for run in range(options.seed, options.seed + seeds):
        command.note(f"Seed {run}")
        members = [
            training.classifier(models.wide_conv, data.train, epochs, seed, options.out)
            for seed in range(ENSEMBLE * run, ENSEMBLE * (run + 1))
        ]
        arguments = members[0][0], data, size, ENSEMBLE * run, quick
        for methods in baselines(members, data), peers(*arguments), ours(*arguments):
            for name, predict, seconds in methods:
                nlls, scores = score(predict, test, unfamiliar)
                curves[name].append(nlls)
                columns[name].append({**scores, PREPARING: seconds})
    times = [PREPARING, PREDICTING]
    metrics = [key for key in columns[PLAIN][0] if key not in times]
    rows = [
        [name, *(mean_and_error([run[key] for run in runs]) for key in metrics)]
        + [f"{statistics.fmean(run[key] for run in runs):.2f}" for key in times]
        for name, runs in columns.items()
    ]
    return table(["Method", *metrics, *times], rows), draw(curves)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__, command.FASHION)
    parser.add_argument("--score-on", choices=("test", "validation"), default="test")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs, from --seed on")
    parser.add_argument("--size", type=int, default=1000, help="of every subnet")
    command.run("fashion", experiment, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
