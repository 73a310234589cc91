"""`Laplace.calibrate` beside its rivals on five networks: clean, shifted and unfamiliar inputs.

The three small networks need --data. ResNet-20 also needs --cifar, and DistilBERT --sentences.
"""

import argparse
import operator
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure

import subnetlap as sl
from experiments.quality.shift_methods import HOTTEST, OURS, SCALED, Method, methods
from experiments.quality.shift_tasks import ANGLES, NETWORKS, SMALL, Task, tasks
from experiments.shared import command
from experiments.shared.corruptions import CORRUPTIONS
from experiments.shared.datasets import labels
from experiments.shared.tables import table

ACCURACY = "Accuracy"
CLEAN = "Clean NLL"
SHIFTED = "Shifted NLL"
CALIBRATION = "Shifted calibration error"
AUROC = "AUROC on other data"
TURNS = [f"{angle}°" for angle in ANGLES]
# Each is scored by the mean NLL of its shifts.
GROUPS = {"rotations": TURNS, "corruptions": list(CORRUPTIONS)}

Runs = dict[str, list[dict[str, float]]]  # by method, each seed's scores by name
Results = dict[str, Runs]  # by network


def score(method: Method, task: Task) -> dict[str, float]:
    """Return the scores that this method and task allow, by name."""
    clean = method(task.clean)
    scores = {AUROC: sl.metrics.ood_auroc(clean.novelty, method(task.unfamiliar).novelty)}
    if clean.probs is None:
        return scores
    shifted = {name: (method(data).probs, labels(data)) for name, data in task.shifted.items()}
    nlls = {name: sl.metrics.nll(*pair) for name, pair in shifted.items()}
    for name, kinds in {SHIFTED: list(nlls), **GROUPS}.items():
        if nlls.keys() >= set(kinds):
            scores[name] = statistics.fmean(nlls[kind] for kind in kinds)
    errors = [sl.metrics.calibration_error(*pair) for pair in shifted.values()]
    scores[CALIBRATION] = statistics.fmean(errors)
    y = labels(task.clean)
    scores[ACCURACY] = float((clean.probs.argmax(dim=1) == y).double().mean())
    scores[CLEAN] = sl.metrics.nll(clean.probs, y)
    return scores | nlls


def score_all(
    methods_for: Callable[[Task], dict[str, Method]], options: argparse.Namespace, ensemble: int
) -> Results:
    """Score the methods on every network and seed that the options ask for."""
    results = {}
    for network in options.networks:
        runs = results[network] = defaultdict(list)
        for task in tasks(network, options, ensemble):
            for name, method in methods_for(task).items():
                runs[name].append(score(method, task))
        command.note(score_tables({network: runs}, [CLEAN, SHIFTED, AUROC]))
    return results


def score_tables(results: Results, keys: Iterable[str]) -> str:
    """Format a table for each named score, with its mean by method and network."""
    names = dict.fromkeys(method for runs in results.values() for method in runs)
    blocks = []
    for key in keys:
        cells = {name: [_by_seed(runs, name, key) for runs in results.values()] for name in names}
        blocks.append(_table_of_means(key, results, cells))
    return "\n\n".join(blocks)


def _comparisons(results: Results) -> str:
    """Format ours against the temperatures: shift by shift, and seed by seed."""
    ratios = {
        kind: [_against(runs, HOTTEST, kind, operator.truediv) for runs in results.values()]
        for kind in [SHIFTED, *GROUPS, *TURNS, *CORRUPTIONS]
    }
    by_shift = _table_of_means("Ours / the hottest temperature's", results, ratios)
    excess_row = ["Clean NLL − temperature scaling's"]
    ratio_row = ["Shifted NLL / hottest's"]
    for runs, by_seed in zip(results.values(), ratios[SHIFTED], strict=True):
        excesses = _against(runs, SCALED, CLEAN, operator.sub)
        excess_row.append(" ".join(f"{excess:+.3f}" for excess in excesses))
        ratio_row.append(" ".join(f"{ratio:.3f}" for ratio in by_seed))
    return by_shift + "\n\n" + table(["Seed by seed", *results], [excess_row, ratio_row])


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
    figure, axes = command.panels(1, max(1, len(turned)), (12, 3.6), sharey=True)
    for ax, (name, runs) in zip(axes, turned.items(), strict=False):
        curves = {
            method: [[scores[key] for key in (CLEAN, *TURNS)] for scores in runs[method]]
            for method in [OURS, *runs]
            if CLEAN in runs[method][0]
        }
        sl.plot.metric_against_shift((0, *ANGLES), curves, shift="rotation in degrees", ax=ax)
        ax.set_title(name)
        ax.get_legend().remove()
    command.legend_below(figure, columns=6)
    return figure


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Score ours and its rivals, an ensemble of five among them."""
    results = score_all(lambda task: methods(task, options.quick), options, ensemble=5)
    scores = score_tables(results, [ACCURACY, CLEAN, SHIFTED, CALIBRATION, AUROC])
    return f"{scores}\n\n{_comparisons(results)}", draw(results)


def parse(description: str | None, arguments: Sequence[str] | None) -> argparse.Namespace:
    """Read the options of an experiment on these networks."""
    parser = command.parser(description, command.FASHION)
    folder = {"type": Path, "metavar": "FOLDER"}
    parser.add_argument("--cifar", **folder, help="holds images.tar.gz and cifar10_resnet20.pt")
    parser.add_argument("--sentences", **folder, help=command.SENTENCES)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, help="all that have their data")
    parser.add_argument("--seeds", type=int, default=3, help="of each small network")
    options = parser.parse_args(arguments)
    available = list(SMALL)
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
