"""What `to_module(backward=False)` loses beside `predict`, on the shift experiment's networks.

The three small networks need --data. ResNet-20 also needs --cifar, and DistilBERT --sentences.
"""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import subnetlap as sl
from experiments.quality import shift
from experiments.quality.shift_methods import OURS, SCALED, Answer, Method, by_entropy
from experiments.quality.shift_tasks import Task
from experiments.shared import command, models
from experiments.shared.datasets import Batches, labels
from experiments.shared.temperature import best_temperature, tempered


def methods(task: Task) -> dict[str, Method]:
    """Prepare the default posterior's two modules, a last layer's, and temperature scaling."""

    def logits(data: Batches) -> Tensor:
        return models.outputs(task.model, data)[None]

    temperature = best_temperature(logits(task.validation), labels(task.validation))
    fit = partial(sl.fit, task.model, task.train, "classification", progress=False)
    default = fit().calibrate(task.validation)
    last_layer = fit(sl.select.LastLayer(), structure="kron").calibrate(task.validation)
    return {
        OURS: partial(_served, default.to_module()),
        "backward=False": partial(_served, default.to_module(backward=False)),
        "Last layer, calibrated": partial(_served, last_layer.to_module()),
        SCALED: lambda data: by_entropy(tempered(logits(data), temperature)),
    }


@torch.no_grad()
def _served(module: nn.Module, data: Batches) -> Answer:
    results = [module(**x) if isinstance(x, Mapping) else module(x) for x, _ in data]
    probs = torch.cat([result["probs"] for result in results])
    return Answer(probs, torch.cat([result["novelty"] for result in results]))


def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
    """Score those methods as the shift experiment scores its own."""
    results = shift.score_all(methods, options, ensemble=0)
    keys = shift.CLEAN, shift.SHIFTED, shift.CALIBRATION, shift.AUROC
    return shift.score_tables(results, keys), shift.draw(results)


def main(arguments: Sequence[str] | None = None) -> None:
    command.run("forward-only", experiment, shift.parse(__doc__, arguments))


if __name__ == "__main__":
    main()
