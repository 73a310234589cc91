"""`Laplace.adapt` on 400 unlabelled inputs, where the inputs, the class shares or both change.

The four small networks need --data. ResNet-20 also needs --cifar, and DistilBERT --sentences.
Every NLL is of other examples than those that were adapted to.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import subnetlap as sl
from experiments.quality import shift, shift_tasks
from experiments.quality.shift_tasks import ANGLES, Task
from experiments.shared import command, datasets, models
from experiments.shared.corruptions import CORRUPTIONS, MILD_SHIFTS, rotated
from experiments.shared.datasets import Batches, Examples, labels
from experiments.shared.tables import table
from experiments.shared.temperature import best_temperature, tempered

INPUTS = 400
CONCENTRATIONS = (0.1, 0.3, 1.0)  # of the Dirichlet distributions that new shares are drawn from

ADAPTED = 'NLL / the best temperature\'s: `"same"`'
UNADAPTED = "NLL / the best temperature's: unadapted"
CLEAN = 'NLL / unadapted, with no shift: `"same"`'
ERROR = 'Error of the accuracy: `"same"`'
BY_CONFIDENCE = "Error of the accuracy: our mean confidence"
BY_THRESHOLD = "Error of the accuracy: average thresholded confidence"
SHARES = "NLL / unadapted, where the shares change: unknown"
TRUE_SHARES = "NLL / unadapted, where the shares change: Bayes' rule with the true ones"
SHARES_ERROR = "Error of the accuracy, where the shares change: unknown"
BOTH = "NLL / unadapted, where both change: unknown"
BOTH_ERROR = "Error of the accuracy, where both change: unknown"

Scores = dict[str, list[float]]  # by name, each case's
_ACCURACIES = "true accuracy", "estimated accuracy"  # which are plotted


class Case(NamedTuple):
    """Labelled data of one kind in two parts, and the unadapted predictions for each."""

    seen: Batches  # whose inputs may be adapted to
    scored: Batches
    of_seen: sl.Prediction
    of_scored: sl.Prediction

    @classmethod
    def of(cls, laplace: sl.Laplace, data: Batches, draws: np.random.Generator) -> "Case":
        """Split the data at random. The first part has half, or up to `INPUTS` if that is more."""
        order = draws.permutation(len(labels(data)))
        count = max(min(INPUTS, len(order) * 2 // 3), len(order) // 2)
        parts = [_rows(data, rows) for rows in (order[:count], order[count:])]
        return cls(*parts, *(laplace.predict(_inputs(part)) for part in parts))

    def accuracy(self, shares: Tensor | None = None) -> float:
        """The plain network's on both parts, if the classes had these `shares`."""
        y = labels([*self.seen, *self.scored])
        guesses = torch.cat([self.of_seen.mean, self.of_scored.mean]).argmax(dim=1)
        return float(_weights(y, shares) @ (guesses == y).double())

    def nll(self, probs: Tensor, shares: Tensor | None = None) -> float:
        """That of probabilities for the scored part, if the classes had these `shares`."""
        y = labels(self.scored)
        return -float(_weights(y, shares) @ probs[torch.arange(len(y)), y].double().log())


def score_network(network: str, options: argparse.Namespace) -> Scores:
    """Adapt the network's default posterior in every case."""
    task = next(shift_tasks.tasks(network, options, ensemble=0))
    laplace = sl.fit(task.model, task.train, "classification", progress=False)
    copies = 3 if options.quick else 1  # a toy run has fewer labels than `adapt` takes
    laplace = laplace.calibrate(copies * task.validation)
    by_threshold = _thresholded_confidence(task)
    draws = np.random.default_rng(options.seed)
    scores: Scores = defaultdict(list)

    images = _test_images(network, task, options)
    clean = Case.of(laplace, task.clean if images is None else images.batches(), draws)
    adapted = laplace.adapt(_sample(clean.seen, draws), "same")
    probs = adapted.predict(_inputs(clean.scored)).probs
    scores[CLEAN].append(clean.nll(probs) / clean.nll(clean.of_scored.probs))
    repeats = 1 if options.quick or network in ("ResNet-20", "DistilBERT") else 3
    for concentration in CONCENTRATIONS * repeats:
        shares, ratio, error = _with_new_shares(laplace, clean, concentration, draws)
        scores[SHARES].append(ratio)
        scores[SHARES_ERROR].append(error)
        scores[TRUE_SHARES].append(_by_bayes_rule(clean, shares, labels(task.validation)))

    for number, data in enumerate(_shifted(task, images, options.quick)):
        case = Case.of(laplace, data, draws)
        for name, value in _with_same_shares(laplace, case, by_threshold, draws).items():
            scores[name].append(value)
        concentration = CONCENTRATIONS[(number + 1) % len(CONCENTRATIONS)]
        _, ratio, error = _with_new_shares(laplace, case, concentration, draws)
        scores[BOTH].append(ratio)
        scores[BOTH_ERROR].append(error)
    return scores


def _with_same_shares(
    laplace: sl.Laplace, case: Case, by_threshold: partial[float], draws: np.random.Generator
) -> dict[str, float]:
    adapted = laplace.adapt(_sample(case.seen, draws), "same")
    logits = case.of_scored.mean[None]
    best = case.nll(tempered(logits, best_temperature(logits, labels(case.scored))))
    accuracy = case.accuracy()
    return {
        ADAPTED: case.nll(adapted.predict(_inputs(case.scored)).probs) / best,
        UNADAPTED: case.nll(case.of_scored.probs) / best,
        ERROR: abs(adapted.shift.accuracy - accuracy),
        BY_CONFIDENCE: abs(float(case.of_seen.probs.amax(dim=1).mean()) - accuracy),
        BY_THRESHOLD: abs(by_threshold(case.of_seen.mean) - accuracy),
        **dict(zip(_ACCURACIES, (accuracy, adapted.shift.accuracy), strict=True)),
    }


def _with_new_shares(
    laplace: sl.Laplace, case: Case, concentration: float, draws: np.random.Generator
) -> tuple[Tensor, float, float]:
    """Draw shares, and keep them secret. Gives them, the NLL's ratio, and the accuracy's error."""
    classes = case.of_seen.probs.shape[1]
    shares = torch.from_numpy(draws.dirichlet([concentration] * classes)).clamp(min=1e-12)
    y = labels(case.seen)
    rows = draws.choice(len(y), INPUTS, p=_weights(y, shares).numpy())
    adapted = laplace.adapt(_inputs(_rows(case.seen, rows)))
    nll = case.nll(adapted.predict(_inputs(case.scored)).probs, shares)
    error = abs(adapted.shift.accuracy - case.accuracy(shares))
    return shares, nll / case.nll(case.of_scored.probs, shares), error


def _by_bayes_rule(case: Case, shares: Tensor, validation_labels: Tensor) -> float:
    probs = case.of_scored.probs
    counts = validation_labels.bincount(minlength=len(shares))
    ratios = (shares / counts).where(counts > 0, 1e-12)  # a network may have outputs to spare
    corrected = torch.nn.functional.normalize(probs * ratios, p=1, eps=0)
    return case.nll(corrected, shares) / case.nll(probs, shares)


def _thresholded_confidence(task: Task) -> partial[float]:
    """Estimate the accuracy from logits, after temperature scaling (Garg et al., 2022)."""

    def share_above(logits: Tensor, threshold: Tensor) -> float:
        return float((tempered(logits[None], temperature).amax(dim=1) > threshold).double().mean())

    logits = models.outputs(task.model, task.validation)[None]
    y = labels(task.validation)
    temperature = best_temperature(logits, y)
    confidences, guesses = tempered(logits, temperature).max(dim=1)
    return partial(share_above, threshold=confidences.quantile((guesses != y).double().mean()))


def _test_images(network: str, task: Task, options: argparse.Namespace) -> Examples | None:
    if network == "DistilBERT":
        return None
    if network == "ResNet-20" and not options.quick:  # its task has too few for two parts
        _, test = datasets.cifar10(options.cifar / "images.tar.gz")
        return test.rows(slice(-2 * INPUTS, None))
    return Examples(*map(torch.cat, zip(*task.clean, strict=True)))


def _shifted(task: Task, images: Examples | None, quick: bool) -> Iterator[Batches]:
    """The shift experiment's shifts. Each takes the next test images, going round."""
    if images is None:
        yield from task.shifted.values()
        return
    turns = [partial(rotated, degrees=angle) for angle in ANGLES]
    shifts = [*turns, *CORRUPTIONS.values(), *MILD_SHIFTS.values()]
    count = min(2 * INPUTS, len(images.y))
    for number, change in enumerate(shifts[:1] if quick else shifts):
        x, y = images.rows((torch.arange(count) + number * count) % len(images.y))
        yield Examples(change(x), y).batches()


def _sample(data: Batches, draws: np.random.Generator) -> list[object]:
    """`INPUTS` of the inputs. They repeat only if there are too few."""
    return _inputs(_rows(data, np.resize(draws.permutation(len(labels(data))), INPUTS)))


def _rows(data: Batches, rows: np.ndarray) -> Batches:
    """The examples with these numbers, each in its own batch, as texts are padded by batch."""
    picked = []
    start = 0
    for x, y in data:
        own = torch.from_numpy(rows[(start <= rows) & (rows < start + len(y))] - start)
        start += len(y)
        if len(own):
            inputs = {key: x[key][own] for key in x} if isinstance(x, Mapping) else x[own]
            picked.append((inputs, y[own]))
    return picked


def _inputs(data: Batches) -> list[object]:
    return [x for x, _ in data]


def _weights(y: Tensor, shares: Tensor | None) -> Tensor:
    """Weights (n,) that sum to 1, and give the labels these shares."""
    weights = torch.ones(len(y), dtype=torch.float64)
    if shares is not None:
        weights = shares[y] / y.bincount()[y]
    return weights / weights.sum()


def tables(results: dict[str, Scores]) -> str:
    """Format each score's mean over the cases, with the worst in brackets."""
    names = ADAPTED, UNADAPTED, CLEAN, ERROR, BY_CONFIDENCE, BY_THRESHOLD
    names += SHARES, TRUE_SHARES, BOTH, SHARES_ERROR, BOTH_ERROR
    rows = [[name, *(_summary(scores[name]) for scores in results.values())] for name in names]
    return table(["Mean (worst)", *results], rows)


def _summary(values: list[float]) -> str:
    mean = f"{statistics.fmean(values):.3f}"
    return f"{mean} ({max(values):.2f})" if len(values) > 1 else mean


def draw(results: dict[str, Scores]) -> Figure:
    """Plot the estimated accuracy against the true one, for each shift with the same shares."""
    figure, (ax,) = command.panels(1, 1, (5, 5))
    ax.axline((0, 0), slope=1, color="grey", linewidth=1)
    for network, scores in results.items():
        ax.plot(*(scores[name] for name in _ACCURACIES), "o", label=network)
    ax.set(xlabel=_ACCURACIES[0], ylabel=_ACCURACIES[1])
    ax.legend()
    return figure


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Score one seed of each network."""
    options.seeds = 1
    results = {}
    for network in options.networks:
        results[network] = score_network(network, options)
        command.note(tables({network: results[network]}))
    return tables(results), draw(results)


def main(arguments: Sequence[str] | None = None) -> None:
    command.run("adapt", experiment, shift.parse(__doc__, arguments))


if __name__ == "__main__":
    main()
