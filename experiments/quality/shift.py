"""`Laplace.calibrate` beside its rivals on six networks: clean, shifted and unfamiliar inputs.

The four small networks need --data. ResNet-20 also needs --cifar, and DistilBERT --sentences.
"""

import argparse
import operator
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

import subnetlap as sl
from experiments.quality.shift_methods import HOTTEST, ONE_PASS, OURS, SCALED, Method, methods
from experiments.quality.shift_tasks import ANGLES, FEWER_CLASSES, NETWORKS, SMALL, Task, tasks
from experiments.shared import command
from experiments.shared.corruptions import CORRUPTIONS, MILD_SHIFTS
from experiments.shared.datasets import labels
from experiments.shared.tables import table

ACCURACY = "Accuracy"
CLEAN = "Clean NLL"
SHIFTED = "Shifted NLL"
WORST = "Worst shift's NLL / temperature scaling's"
CALIBRATION = "Shifted calibration error"
NEW_CLASSES = "AUROC on new classes"
FAR = "AUROC on far data"
TURNS = [f"{angle}°" for angle in ANGLES]
# Not every network has the last, so the others keep their colours.
PLOTTED = (OURS, SCALED, HOTTEST, ONE_PASS, "laplace-torch default", "Ensemble of 5")
_CIFAR = "holds images.tar.gz, other_classes.tar.gz and cifar10_resnet20.pt"

Scores = dict[str, float]  # by name; a shift's name has its NLL
Runs = dict[str, list[Scores]]  # by method, each seed's
Results = dict[str, Runs]  # by network


def score(method: Method, task: Task) -> Scores:
    """Return the scores that this method and task allow."""
    clean = method(task.clean)
    scores = {}
    for name, data in (FAR, task.far), (NEW_CLASSES, task.new_classes):
        if data is not None:
            scores[name] = sl.metrics.ood_auroc(clean.novelty, method(data).novelty)
    if clean.probs is None:
        return scores
    shifted = {name: (method(data).probs, labels(data)) for name, data in task.shifted.items()}
    nlls = {name: sl.metrics.nll(*pair) for name, pair in shifted.items()}
    scores[SHIFTED] = statistics.fmean(nlls.values())
    errors = [sl.metrics.calibration_error(*pair) for pair in shifted.values()]
    scores[CALIBRATION] = statistics.fmean(errors)
    y = labels(task.clean)
    scores[ACCURACY] = float((clean.probs.argmax(dim=1) == y).double().mean())
    scores[CLEAN] = sl.metrics.nll(clean.probs, y)
    return scores | nlls


def score_network(network: str, options: argparse.Namespace) -> Runs:
    """Score every method on each of the network's seeds."""
    runs = defaultdict(list)
    for task in tasks(network, options, options.ensemble):
        prepared = methods(task, options.quick)
        by_method = {name: score(method, task) for name, method in prepared.items()}
        scaled = by_method[SCALED]
        for name, scores in by_method.items():
            if SHIFTED in scores:
                scores[WORST] = max(scores[shift] / scaled[shift] for shift in task.shifted)
            runs[name].append(scores)
    return runs


def tables(results: Results) -> str:
    """Format each score's mean by method and network, and then ours against two rivals."""
    names = dict.fromkeys(method for runs in results.values() for method in runs)
    blocks = []
    for key in ACCURACY, CLEAN, SHIFTED, WORST, CALIBRATION, FAR, NEW_CLASSES:
        cells = {name: [_by_seed(runs, name, key) for runs in results.values()] for name in names}
        blocks.append(_table_of_means(key, results, cells))
    return "\n\n".join([*blocks, _shift_by_shift(results), _seed_by_seed(results)])


def _shift_by_shift(results: Results) -> str:
    ratios = {
        shift: [_against(runs, SCALED, shift, operator.truediv) for runs in results.values()]
        for shift in [*TURNS, *CORRUPTIONS, *MILD_SHIFTS]
    }
    return _table_of_means("Our NLL / temperature scaling's", results, ratios)


def _seed_by_seed(results: Results) -> str:
    excesses = ["Clean NLL less temperature scaling's"]
    ratios = ["Shifted NLL / the one-pass rival's"]
    worst = [WORST]
    for runs in results.values():
        excesses.append(_listed(_against(runs, SCALED, CLEAN, operator.sub)))
        ratios.append(_listed(_against(runs, ONE_PASS, SHIFTED, operator.truediv)))
        worst.append(_listed(_by_seed(runs, OURS, WORST)))
    return table(["Ours, seed by seed", *results], [excesses, ratios, worst])


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.3f}" for value in values)


def _by_seed(runs: Runs, method: str, key: str) -> list[float]:
    return [scores[key] for scores in runs.get(method, ()) if key in scores]


def _against(runs: Runs, rival: str, key: str, compare: Callable[..., float]) -> list[float]:
    return list(map(compare, _by_seed(runs, OURS, key), _by_seed(runs, rival, key)))


def _table_of_means(title: str, results: Results, cells: dict[str, list[list[float]]]) -> str:
    """`cells` has the seeds' values by row and network. A row with none is left out."""
    rows = [[name, *map(_mean, row)] for name, row in cells.items() if any(row)]
    return table([title, *results], rows)


def _mean(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f}" if values else ""


def draw(results: Results) -> Figure:
    """Plot each method's NLL against the angle, for the networks that see images."""
    turned = {name: runs for name, runs in results.items() if TURNS[0] in runs[OURS][0]}
    figure, axes = command.panels(1, max(1, len(turned)), (14, 3.6), sharey=True)
    for ax, (name, runs) in zip(axes, turned.items(), strict=False):
        curves = {
            method: [[scores[key] for key in (CLEAN, *TURNS)] for scores in runs[method]]
            for method in PLOTTED
            if method in runs
        }
        sl.plot.metric_against_shift((0, *ANGLES), curves, shift="rotation in degrees", ax=ax)
        ax.set_title(name)
        ax.get_legend().remove()
    command.legend_below(figure, columns=6)
    return figure


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Score ours and its rivals, an ensemble of five among them."""
    results = {}
    for network in options.networks:
        results[network] = score_network(network, options)
        command.note(tables({network: results[network]}))
    return tables(results), draw(results)


def parse(description: str | None, arguments: Sequence[str] | None) -> argparse.Namespace:
    """Read the options of an experiment on these networks."""
    parser = command.parser(description, command.FASHION)
    folder = {"type": Path, "metavar": "FOLDER"}
    parser.add_argument("--cifar", **folder, help=_CIFAR)
    parser.add_argument("--sentences", **folder, help=command.SENTENCES)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, help="all that have their data")
    parser.add_argument("--seeds", type=int, default=3, help="of each small network")
    parser.add_argument("--ensemble", type=int, default=5, help="how many members it has")
    options = parser.parse_args(arguments)
    available = [*SMALL, FEWER_CLASSES]
    if options.cifar:
        available.append("ResNet-20")
    if options.sentences:
        available.append("DistilBERT")
    options.networks = options.networks or available
    missing = set(options.networks) - set(available)
    if missing:
        parser.error(f"ResNet-20 needs --cifar and DistilBERT --sentences; none for {missing}.")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    command.run("shift", experiment, parse(__doc__, arguments))


if __name__ == "__main__":
    main()
