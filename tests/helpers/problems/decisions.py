"""Small networks with data whose true distribution is known, and is not what they claim."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

import subnetlap as sl
from subnetlap.decisions.held_back import HeldBackScores
from subnetlap.likelihoods.public import folded
from subnetlap.model.layout import OutputLayout


def network(outputs, gain=1.0):
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))
        model[2].weight *= gain
    return model


def labels_from(probs, rng):
    return torch.multinomial(probs.flatten(0, -2), 1, generator=rng).view(probs.shape[:-1])


def backed_by(*groups, likelihood=None, axis=-1):
    """Held-back groups (fields, folded targets) -> a function from fields to a `Prediction`."""

    def completed(fields):
        if "probs" not in fields:
            return fields
        probs = fields["probs"]
        return {"mean": probs.log(), "novelty": torch.zeros(len(probs))} | fields

    scores = HeldBackScores(folded(likelihood or sl.likelihoods.Categorical()))
    for fields, y in groups:
        first = next(iter(fields.values()))
        layout = OutputLayout(tuple(first.shape[1:]), None if likelihood else axis % first.ndim)
        scores.add(completed(fields), y, layout)
        if "probs" in fields:
            scores.add_margins([(layout.fold(completed(fields)["mean"]), y)])
    guarantees = scores.finish()
    return lambda **fields: sl.Prediction(completed(fields), guarantees)


def classes(x, f, rng):
    """Three times less sure than the network, and in one region guesswork that it cannot see."""
    probs = (f / 3).softmax(dim=-1)
    return labels_from(torch.where(x[..., :1] > 2, 1.0, probs), rng)


def tags(x, f, rng):
    """Sequences of random lengths."""
    lengths = torch.randint(1, x.shape[1] + 1, (len(x), 1), generator=rng)
    return classes(x, f, rng).masked_fill(torch.arange(x.shape[1]) >= lengths, -100)


def yes_or_no(x, f, rng):
    return torch.bernoulli((f / 3).sigmoid(), generator=rng)


def wild(x, f, rng):
    """One output with heavy tails, and one with skewed noise of another size."""
    uniform = torch.rand(len(x), 2, generator=rng).clamp(1e-6, 1 - 1e-6)
    student = (2 * uniform[:, 0] - 1) / (2 * uniform[:, 0] * (1 - uniform[:, 0])).sqrt()
    return f[:, :2] + torch.stack([0.1 * student, -2 * uniform[:, 1].log()], dim=1)


@dataclass
class Task:
    likelihood: object
    model: nn.Module
    label: object
    shape: tuple = (3,)

    def draw(self, examples, seed):
        rng = torch.Generator().manual_seed(seed)
        x = torch.randn(examples, *self.shape, generator=rng)
        with torch.no_grad():
            return x, self.label(x, self.model(x), rng)

    def fit(self, **options):
        return sl.fit(self.model, [self.draw(200, 1000)], self.likelihood, **options)

    @cached_property
    def fitted(self):
        return self.fit(subnet=sl.select.Trainable())

    @cached_property
    def calibrated(self):
        return self.fitted.calibrate([self.draw(300, 1001)])


TASKS = {
    "classes": Task("classification", network(4, gain=40), classes),
    "tags": Task("classification", network(4, gain=40), tags, (5, 3)),
    "labels": Task("bernoulli", network(3, gain=30), yes_or_no),
    "binary": Task("bernoulli", network(1, gain=30), yes_or_no),
    "regression": Task("regression", network(2), wild),
    "heteroscedastic": Task("heteroscedastic", network(4), wild),
}
