"""The networks of the shift experiment, each with its data.

The method was settled on other seeds, other shifts, and the test examples that are skipped here.
"""

import argparse
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from experiments.shared import datasets, hub, models, training
from experiments.shared.corruptions import CORRUPTIONS, MILD_SHIFTS, rotated
from experiments.shared.datasets import Batches, DataError, Examples, Splits

ANGLES = (15, 30, 45, 60, 90, 180)
SMALL = {  # with the epochs that each trains for
    "conv": (models.wide_conv, 30),
    "MLP": (models.relu_mlp, 30),
    "ResNet-8": (models.resnet8, 10),
}
FEWER_CLASSES = "conv, 8 classes"  # It never sees the last two: bags and ankle boots.
NETWORKS = (*SMALL, FEWER_CLASSES, "ResNet-20", "DistilBERT")
_KNOWN_CLASSES = 8


@dataclass(frozen=True)
class Task:
    """A trained classifier with its data: clean, shifted in several ways, and of another kind."""

    model: nn.Module
    train: Batches
    validation: Batches
    clean: Batches
    shifted: dict[str, Batches]
    far: Batches  # of another kind altogether
    new_classes: Batches | None = None  # of the same kind, but of no class that it knows
    ensemble: Sequence[nn.Module] = ()
    is_tiny: bool = False  # so that a posterior over all its layers is soon tried too

    @property
    def last_layer(self) -> nn.Linear:
        """The model's last Linear."""
        return [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]


def tasks(name: str, options: argparse.Namespace, ensemble: int) -> Iterator[Task]:
    """Yield the named network's task for each seed. Only the small ones have several."""
    if name in SMALL:
        yield from _fashion(name, options, ensemble)
    elif name == FEWER_CLASSES:
        yield _fewer_classes(options)
    elif name == "ResNet-20":
        yield _cifar(options.cifar, options.quick)
    else:
        yield _text(options.sentences, options.quick)


def _fashion(name: str, options: argparse.Namespace, ensemble: int) -> Iterator[Task]:
    """The ensemble's first members are the runs' own networks. It goes with the first run."""
    data = _fashion_splits(options)
    seeds = 1 if options.quick else options.seeds
    members = [
        _trained(name, data.train, options.seed + number, options)
        for number in range(max(ensemble, seeds))
    ]
    for model in members[:seeds]:
        task = _images(model, data, datasets.framed_digits(), count=10 if options.quick else 500)
        others = members[:ensemble] if model is members[0] else ()
        yield replace(task, ensemble=others, is_tiny=name != "ResNet-8")


def _fewer_classes(options: argparse.Namespace) -> Task:
    whole = _fashion_splits(options)
    data = Splits(*(part.rows(part.y < _KNOWN_CLASSES) for part in whole))
    model = _trained("conv", data.train, options.seed, options)
    task = _images(model, data, datasets.framed_digits(), count=10 if options.quick else 500)
    new_classes = whole.test.rows(whole.test.y >= _KNOWN_CLASSES)
    return replace(task, new_classes=new_classes.batches(), is_tiny=True)


def _fashion_splits(options: argparse.Namespace) -> Splits:
    if options.quick:
        return datasets.fashion_splits(options.data, train=60, held_out=30)
    return datasets.fashion_splits(options.data, train=10_000, held_out=2000)


def _trained(name: str, data: Examples, seed: int, options: argparse.Namespace) -> nn.Module:
    build, epochs = SMALL[name]
    model, _ = training.classifier(build, data, 1 if options.quick else epochs, seed, options.out)
    return model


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
    new_classes = datasets.images_by_class(folder / "other_classes.tar.gz")
    task = _images(model, data, digits, count=2 if quick else 250)
    return replace(task, new_classes=new_classes.rows(slice(4 if quick else 500)).batches())


def _images(model: nn.Module, data: Splits, far: Tensor, count: int) -> Task:
    """Each shift takes the next `count` test images, going round."""
    turns = {f"{angle}°": partial(rotated, degrees=angle) for angle in ANGLES}
    shifted = {}
    for number, (name, shift) in enumerate((turns | CORRUPTIONS | MILD_SHIFTS).items()):
        x, y = data.test.rows((torch.arange(count) + number * count) % len(data.test.y))
        shifted[name] = Examples(shift(x), y).batches()
    far_examples = Examples(far[:count], torch.zeros(count, dtype=torch.long))
    return Task(model, *(part.batches() for part in data), shifted, far_examples.batches())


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
        far=batches("TREC.test.all", 150, 200),
    )
