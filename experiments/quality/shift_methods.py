"""`Laplace.calibrate` and its rivals. All see the same clean validation data, and nothing else."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.quality.shift_tasks import Task
from experiments.shared import command, models, peer_methods
from experiments.shared.datasets import Batches, Examples, labels
from experiments.shared.temperature import best_temperature, hottest_temperature, tempered

PLAIN = "Plain network"
SCALED = "Temperature scaling"
HOTTEST = "Hottest temperature"
OURS = "subnetlap"


class Answer(NamedTuple):
    """What a method says of some inputs. One that only detects novelty has no probabilities."""

    probs: Tensor | None
    novelty: Tensor


Method = Callable[[Batches], Answer]


def by_entropy(probs: Tensor) -> Answer:
    """Answer with the entropy as the novelty, for a method that has nothing better."""
    return Answer(probs, torch.special.entr(probs).sum(dim=1))


def methods(task: Task, quick: bool) -> dict[str, Method]:
    """Prepare every method for this task."""
    known_features: dict[int, Tensor] = {}

    def features(data: Batches) -> Tensor:
        if id(data) not in known_features:
            known_features[id(data)] = _last_layer_inputs(task, data)
        return known_features[id(data)]

    def logits(data: Batches) -> Tensor:
        return task.last_layer(features(data)).detach()[None]

    def ensemble_logits(data: Batches) -> Tensor:
        return torch.stack([models.outputs(member, data) for member in task.ensemble])

    def scaled(source: Callable[[Batches], Tensor], search: Callable[..., float]) -> Method:
        temperature = search(source(task.validation), y)
        return lambda data: by_entropy(tempered(source(data), temperature))

    y = labels(task.validation)
    train = Examples(features(task.train), labels(task.train))
    # Its default is over the last layer alone, so it loses nothing by seeing only that.
    peer = peer_methods.fit(nn.Sequential(nn.Flatten(), task.last_layer), train)
    peer_methods.tune(peer, Examples(features(task.validation), y), steps=2 if quick else 7)
    distance = _mahalanobis(train)
    rivals = {
        PLAIN: lambda data: by_entropy(tempered(logits(data), 1)),
        SCALED: scaled(logits, best_temperature),
        HOTTEST: scaled(logits, hottest_temperature),
        "laplace-torch default": lambda data: by_entropy(
            peer_methods.predict(peer, features(data))
        ),
        "Mahalanobis": lambda data: Answer(probs=None, novelty=distance(features(data))),
    }
    if task.ensemble:
        rivals[f"Ensemble of {len(task.ensemble)}"] = scaled(ensemble_logits, best_temperature)
    return rivals | {OURS: _ours(task)}


def _mahalanobis(train: Examples) -> Callable[[Tensor], Tensor]:
    """Fit the distance to the nearest class's mean, under one covariance (Lee et al., 2018)."""
    x = train.x.double()
    classes, index = train.y.unique(return_inverse=True)
    means = torch.stack([x[index == number].mean(dim=0) for number in range(len(classes))])
    values, vectors = torch.linalg.eigh((x - means[index]).T.cov())
    whitener = vectors / (values + 1e-3 * values.mean()).sqrt()
    return lambda new: torch.cdist(new.double() @ whitener, means @ whitener).amin(dim=1)


def _ours(task: Task) -> Method:
    laplace, fitting = command.timed(
        sl.fit, task.model, task.train, "classification", progress=False
    )
    laplace, calibrating = command.timed(laplace.calibrate, task.validation)
    summary = "\n".join(repr(laplace).splitlines()[:4])
    command.note(f"{summary}\n  fit {fitting:.1f} s, calibrate {calibrating:.1f} s")

    def answer(data: Batches) -> Answer:
        prediction = laplace.predict(x for x, _ in data)
        return Answer(prediction.probs, prediction.novelty)

    return answer


def _last_layer_inputs(task: Task, data: Batches) -> Tensor:
    inputs: list[Tensor] = []
    with task.last_layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        models.outputs(task.model, data)
    return torch.cat(inputs)
