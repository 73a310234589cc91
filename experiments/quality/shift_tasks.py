"""The five networks of the shift experiment, each with its data.

The method was settled on other seeds, other shifts, and the test examples that are skipped here.
"""

import argparse
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from experiments.shared import datasets, hub, models, training
from experiments.shared.corruptions import CORRUPTIONS, rotated
from experiments.shared.datasets import Batches, DataError, Examples, Splits

ANGLES = (15, 30, 45, 60, 90, 180)
SMALL = {  # with the epochs that each trains for
    "conv": (models.wide_conv, 30),
    "MLP": (models.relu_mlp, 30),
    "ResNet-8": (models.resnet8, 10),
}
NETWORKS = (*SMALL, "ResNet-20", "DistilBERT")


@dataclass(frozen=True)
class Task:
    """A trained classifier with its data: clean, shifted in several ways, and of another kind."""

    model: nn.Module
    train: Batches
    validation: Batches
    clean: Batches
    shifted: dict[str, Batches]
    unfamiliar: Batches
    ensemble: Sequence[nn.Module] = ()

    @property
    def last_layer(self) -> nn.Linear:
        """The model's last Linear."""
        return [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]


def tasks(name: str, options: argparse.Namespace, ensemble: int) -> Iterator[Task]:
    """Yield the named network's task for each seed. Only the small ones have several."""
    if name in SMALL:
        yield from _fashion(name, options, ensemble)
    elif name == "ResNet-20":
        yield _cifar(options.cifar, options.quick)
    else:
        yield _text(options.sentences, options.quick)


def _fashion(name: str, options: argparse.Namespace, ensemble: int) -> Iterator[Task]:
    """The runs share one ensemble, whose first members are the runs' own networks."""
    build, epochs = SMALL[name]
    counts = (10_000, 2000)
    seeds = options.seeds
    if options.quick:
        epochs = seeds = 1
        counts = (60, 30)
    data = datasets.fashion_splits(options.data, *counts)
    members = [
        training.classifier(build, data.train, epochs, seed, options.out)[0]
        for seed in range(options.seed, options.seed + max(ensemble, seeds))
    ]
    count = 10 if options.quick else 500
    for model in members[:seeds]:
        yield _images(model, data, datasets.framed_digits(), count, members[:ensemble])


class _Normalised(nn.Module):
    """CIFAR-10's usual scaling of each colour."""

    def forward(self, x: Tensor) -> Tensor:
        mean, deviation = x.new_tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]])
        return (x - mean[:, None, None]) / deviation[:, None, None]


def _cifar(folder: Path, quick: bool) -> Task:
    train, test = datasets.cifar10(folder / "images.tar.gz")
    network = models.resnet20()
    try:
        network.load_state_dict(torch.load(folder / "cifar10_resnet20.pt", weights_only=True))
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}. Check the folder in --cifar.") from error
    model = nn.Sequential(OrderedDict(normalise=_Normalised(), network=network)).eval()
    parts = [slice(2000), slice(1000), slice(1600, None)]
    if quick:
        parts = [slice(20), slice(12), slice(12, 16)]
    data = Splits(train.rows(parts[0]), test.rows(parts[1]), test.rows(parts[2]))
    digits = datasets.digits(side=32).x.expand(-1, 3, -1, -1)
    return _images(model, data, digits, 2 if quick else 250)


def _images(
    model: nn.Module, data: Splits, other: Tensor, count: int, ensemble: Sequence[nn.Module] = ()
) -> Task:
    """Each shift takes the next `count` test images, going round."""
    shifts = {f"{angle}°": partial(rotated, degrees=angle) for angle in ANGLES} | CORRUPTIONS
    shifted = {}
    for number, (name, shift) in enumerate(shifts.items()):
        x, y = data.test.rows((torch.arange(count) + number * count) % len(data.test.y))
        shifted[name] = Examples(shift(x), y).batches()
    unfamiliar = Examples(other[:count], torch.zeros(count, dtype=torch.long)).batches()
    return Task(model, *(part.batches() for part in data), shifted, unfamiliar, ensemble)


def _text(folder: Path, quick: bool) -> Task:
    import transformers

    def batches(file: str, start: int, count: int) -> Batches:
        pairs = datasets.sentences(folder / file)[start:][: 16 if quick else count]
        pairs = hub.by_length(tokenise, pairs)
        return hub.text_batches(tokenise, pairs, size=32, truncation=True, max_length=64)

    tokenise = hub.tokeniser(hub.DISTILBERT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(hub.DISTILBERT).eval()
    return Task(
        model,
        train=batches("stsa.binary.train", 0, 600),
        validation=batches("stsa.binary.dev", 0, 600),
        clean=batches("stsa.binary.test", 400, 500),
        shifted={"product reviews": batches("custrev.all", 600, 600)},
        unfamiliar=batches("TREC.test.all", 150, 200),
    )
