"""`Laplace.calibrate` and its rivals. All see the same clean validation data, and nothing else."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import subnetlap as sl
from experiments.quality import one_pass
from experiments.quality.shift_tasks import Task
from experiments.shared import command, models, peer_methods
from experiments.shared.datasets import Batches, Examples, labels
from experiments.shared.temperature import (
    best_temperature,
    highest_floor,
    hottest_temperature,
    tempered,
)

PLAIN = "Plain network"
SCALED = "Temperature scaling"
HOTTEST = "Hottest temperature"
ONE_PASS = "One-pass rival"
OURS = "subnetlap"
NO_VARIANCE = "subnetlap, no variance"
ALL_LAYERS = "subnetlap, all layers"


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
    observer = one_pass.Observer(task.model, task.train)
    return {
        **_by_temperature(task, lambda data: observer(data).logits[None]),
        **_by_last_layer(task, observer, quick),
        "Neighbour score alone": _by_novelty(task, observer, profile_weight=0.0),
        ONE_PASS: _by_novelty(task, observer, profile_weight=0.5),
        **_ours(task),
    }


def _by_temperature(task: Task, logits: Callable[[Batches], Tensor]) -> dict[str, Method]:
    """`logits` gives the network's, as (1, examples, classes)."""
    y = labels(task.validation)

    def ensemble_logits(data: Batches) -> Tensor:
        return torch.stack([models.outputs(member, data) for member in task.ensemble])

    def scaled(source: Callable[[Batches], Tensor], search: Callable[..., float]) -> Method:
        temperature = search(source(task.validation), y)
        return lambda data: by_entropy(tempered(source(data), temperature))

    floor = highest_floor(logits(task.validation), y)
    with_floor = best_temperature(logits(task.validation), y, floor)
    rivals = {
        PLAIN: lambda data: by_entropy(tempered(logits(data), 1)),
        SCALED: scaled(logits, best_temperature),
        HOTTEST: scaled(logits, hottest_temperature),
        "Temperature and floor": lambda data: by_entropy(tempered(logits(data), with_floor, floor)),
    }
    if task.ensemble:
        rivals[f"Ensemble of {len(task.ensemble)}"] = scaled(ensemble_logits, best_temperature)
    return rivals


def _by_last_layer(task: Task, observer: one_pass.Observer, quick: bool) -> dict[str, Method]:
    train = Examples(observer.train_features, labels(task.train))
    validation = Examples(observer(task.validation).features, labels(task.validation))
    # Its default is over the last layer alone, so it loses nothing by seeing only that.
    peer = peer_methods.fit(nn.Sequential(nn.Flatten(), task.last_layer), train)
    peer_methods.tune(peer, validation, steps=2 if quick else 7)
    distance = _mahalanobis(train)
    return {
        "laplace-torch default": lambda data: by_entropy(
            peer_methods.predict(peer, observer(data).features)
        ),
        "Mahalanobis": lambda data: Answer(probs=None, novelty=distance(observer(data).features)),
    }


def _by_novelty(task: Task, observer: one_pass.Observer, profile_weight: float) -> Method:
    validation = task.validation
    novelty = one_pass.Novelty(observer, validation, profile_weight)
    link = one_pass.Link(observer(validation).logits, novelty(validation), labels(validation))

    def answer(data: Batches) -> Answer:
        scores = novelty(data)
        return Answer(link(observer(data).logits, scores), scores)

    return answer


def _mahalanobis(train: Examples) -> Callable[[Tensor], Tensor]:
    """Fit the distance to the nearest class's mean, under one covariance (Lee et al., 2018)."""
    x = train.x.double()
    classes, index = train.y.unique(return_inverse=True)
    means = torch.stack([x[index == number].mean(dim=0) for number in range(len(classes))])
    values, vectors = torch.linalg.eigh((x - means[index]).T.cov())
    whitener = vectors / (values + 1e-3 * values.mean()).sqrt()
    return lambda new: torch.cdist(new.double() @ whitener, means @ whitener).amin(dim=1)


def _ours(task: Task) -> dict[str, Method]:
    """The default, and the same with less and more in the posterior."""
    # The output's bias has the same variance for every input, which the scale then undoes.
    names = {weight: name for name, weight in task.model.named_parameters()}
    bias = sl.select.Named(names[task.last_layer.bias])
    ours = {
        OURS: _predicting(_calibrated(task)),
        NO_VARIANCE: _predicting(_calibrated(task, subnet=bias)),
    }
    if task.is_tiny:
        deep = _calibrated(task, structure="kron")
        ours[ALL_LAYERS] = _predicting(deep)
        ours[f"{ALL_LAYERS}, backward=False"] = _serving(deep.to_module(backward=False))
    return ours


def _calibrated(task: Task, **options: object) -> sl.Laplace:
    laplace, fitting = command.timed(
        sl.fit, task.model, task.train, "classification", progress=False, **options
    )
    laplace, calibrating = command.timed(laplace.calibrate, task.validation)
    command.note(f"{laplace}\n  fit {fitting:.1f} s, calibrate {calibrating:.1f} s")
    return laplace


def _predicting(laplace: sl.Laplace) -> Method:
    def answer(data: Batches) -> Answer:
        prediction = laplace.predict(x for x, _ in data)
        return Answer(prediction.probs, prediction.novelty)

    return answer


def _serving(module: nn.Module) -> Method:
    @torch.no_grad()
    def answer(data: Batches) -> Answer:
        results = [module(x) for x, _ in data]
        probs = torch.cat([result["probs"] for result in results])
        return Answer(probs, torch.cat([result["novelty"] for result in results]))

    return answer
