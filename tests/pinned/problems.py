"""Tiny models and their data, from numpy's generator so that torch's version plays no part.

No model is trained. Its targets are drawn from its own outputs, which makes it about as good as a
trained one, and leaves its weights with the same bits on every machine.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

import subnetlap as sl

VOCABULARY = 600
OVERCONFIDENCE = 1.5
HEADS = {"label": "classification", "size": "regression"}


class Poisson:
    """A likelihood that is not built in: the outputs are the log-rates of counts."""

    def log_prob(self, outputs, targets):
        return targets * outputs - outputs.exp() - torch.lgamma(targets + 1)

    def hessian_root(self, outputs, targets):
        return torch.diag_embed((outputs / 2).exp())


class Tokens(nn.Module):
    """Logits at each position, from its token and the mean of the real tokens up to it."""

    def __init__(self, tokens, classes):
        super().__init__()
        self.embed = nn.Embedding(tokens, 4)
        self.mix = nn.Linear(4, 4)
        self.head = nn.Linear(4, classes)

    def forward(self, input_ids, attention_mask=None):
        if attention_mask is None:
            attention_mask = torch.ones_like(input_ids)
        mask = attention_mask[..., None]
        embedded = self.embed(input_ids) * mask
        context = embedded.cumsum(dim=1) / mask.cumsum(dim=1).clamp(min=1)
        return self.head(self.mix(embedded + context).tanh())


class TwoHeads(nn.Module):
    """A class and a real value from one body, each with a last layer of its own."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6)
        self.label = nn.Linear(6, 3)
        self.size = nn.Linear(6, 2)

    def forward(self, x):
        features = self.body(x).tanh()
        return {"label": self.label(features), "size": self.size(features)}


@dataclass
class Problem:
    """A model, four labelled sets, 40 new inputs and some unfamiliar ones."""

    model: nn.Module
    likelihood: Any
    train: list
    validation: list
    test: list
    shifted: list
    new: Any
    unfamiliar: Any

    @property
    def few(self):
        """Three of the new inputs."""
        return rows(self.new, 3)

    def fit(self, structure="auto", subnet=None, **options):
        """A posterior on the training data, over all weights unless a subnet is given."""
        if subnet is None:
            subnet = sl.Subnet.whole(self.model)
        options.setdefault("prior_precision", 2.0)
        return sl.fit(
            self.model, self.train, self.likelihood, subnet, structure=structure, **options
        )


def rows(inputs, count):
    """The first rows of a tensor, or of each tensor in a dict."""
    if isinstance(inputs, dict):
        return {name: value[:count] for name, value in inputs.items()}
    return inputs[:count]


def normal(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape))


def seeded(model, rng, gain=1.5):
    """The model in float64 and eval mode, with all its weights drawn anew."""
    model = model.double().eval()
    for weight in model.parameters():
        scale = gain / np.sqrt(weight[0].numel()) if weight.ndim > 1 else 0.3
        weight.data = normal(rng, *weight.shape) * scale
    return model


def draw_targets(kind, outputs, rng):
    """Targets from the outputs' likelihood, a little noisier than the outputs claim."""
    if isinstance(kind, dict):
        return {name: draw_targets(each, outputs[name], rng) for name, each in kind.items()}
    outputs = outputs.detach().double()
    if kind == "classification":
        gumbel = torch.from_numpy(rng.gumbel(size=outputs.shape))
        return (outputs / OVERCONFIDENCE + gumbel).argmax(dim=-1)
    if kind == "bernoulli":
        logistic = torch.from_numpy(rng.logistic(size=outputs.shape))
        return (outputs / OVERCONFIDENCE > logistic).double()
    if kind == "regression":
        deviations = torch.tensor([0.3, 0.6], dtype=torch.float64)
        return outputs + deviations * normal(rng, *outputs.shape)
    if kind == "heteroscedastic":
        mean, log_variance = outputs.chunk(2, dim=1)
        return mean + (log_variance / 2).exp() * normal(rng, *mean.shape)
    return torch.from_numpy(rng.poisson(outputs.exp().numpy())).double()


def problem_for(model, kind, shape, rng, held_out=240, dtype=torch.float64):
    """A problem on inputs of one shape, whose last axis has a falling spread."""
    model = model.to(dtype)
    spread = torch.from_numpy(np.linspace(1.25, 0.25, shape[-1]))

    def inputs(count, shift=0.0):
        return (normal(rng, count, *shape) * (spread + shift) + shift).to(dtype)

    def labelled(count, shift=0.0):
        x = inputs(count, shift)
        seen = x + shift * normal(rng, *x.shape).to(dtype)
        return [(x, draw_targets(kind, model(seen), rng))]

    return Problem(
        model=model,
        likelihood=Poisson() if kind == "poisson" else kind,
        train=labelled(60),
        validation=labelled(held_out),
        test=labelled(held_out),
        shifted=labelled(90, shift=1.0),
        new=torch.cat([inputs(2), inputs(2, shift=1.5), inputs(36)]),
        unfamiliar=inputs(30, shift=1.0),
    )


def mlp(kind="classification", outputs=None, width=6, features=4, **options):
    """Three Linear layers."""
    rng = np.random.default_rng(1)
    if outputs is None:
        outputs = {"classification": 3, "heteroscedastic": 4}.get(kind, 2)
    layers = [nn.Linear(features, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(width, outputs))
    gain = 2.0 if kind in ("classification", "bernoulli") else 1.0
    return problem_for(seeded(model, rng, gain), kind, (features,), rng, **options)


def wide():
    """Inputs so many that novelty sketches and projects them, and a default of the last layer."""
    rng = np.random.default_rng(7)
    model = nn.Sequential(nn.Linear(1030, 6), nn.Tanh(), nn.Linear(6, 3))
    return problem_for(seeded(model, rng, 2.0), "classification", (1030,), rng)


def conv():
    """Two convolutions with a norm layer between, and a Linear classifier."""
    rng = np.random.default_rng(2)
    first = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh()]
    second = [nn.Conv2d(2, 3, 2, stride=2), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*first, *second, nn.Linear(12, 3))
    return problem_for(seeded(model, rng, 2.5), "classification", (1, 6, 6), rng, held_out=150)


def heads(**options):
    rng = np.random.default_rng(3)
    return problem_for(seeded(TwoHeads(), rng), HEADS, (4,), rng, **options)


def preference():
    """A reward model, and pairs labelled 1 where the second is preferred."""
    rng = np.random.default_rng(4)
    model = seeded(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), rng, 2.5)

    def pairs(count):
        first, second = normal(rng, 2, count, 4)
        rewards = torch.cat([model(first), model(second)], dim=1)
        return [((first, second), draw_targets("classification", rewards, rng))]

    sets = [pairs(count) for count in (60, 240, 120, 60)]
    return Problem(model, "preference", *sets, normal(rng, 40, 4), None)


def padded(rng, input_ids):
    """A batch of those tokens, padded on the right to random lengths."""
    count, length = input_ids.shape
    lengths = torch.from_numpy(rng.integers(3, length + 1, size=(count, 1)))
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": input_ids * mask, "attention_mask": mask}


def tagger():
    """A class for each token, with the label -100 at the padding and at the first position."""
    rng = np.random.default_rng(5)
    model = seeded(Tokens(12, 3), rng, 2.0)

    def inputs(count, low=1, high=9):
        return padded(rng, torch.from_numpy(rng.integers(low, high, size=(count, 5))))

    def labelled(count):
        batch = inputs(count)
        labels = draw_targets("classification", model(**batch), rng)
        labels[batch["attention_mask"] == 0] = -100
        labels[:, 0] = -100
        return [{**batch, "labels": labels}]

    sets = [labelled(count) for count in (30, 120, 60, 30)]
    return Problem(model, "classification", *sets, inputs(40), inputs(20, low=9, high=12))


def language():
    """A causal model with too large a vocabulary for exact variances, and text drawn from it."""
    rng = np.random.default_rng(6)
    model = seeded(Tokens(VOCABULARY, VOCABULARY), rng, 4.0)

    def noise(count, length):
        return torch.from_numpy(rng.integers(VOCABULARY, size=(count, length)))

    def text(count):
        tokens = noise(count, 1)
        for _ in range(5):
            following = draw_targets("classification", model(tokens)[:, -1:], rng)
            tokens = torch.cat([tokens, following], dim=1)
        return padded(rng, tokens)

    sets = [[text(count)] for count in (20, 60, 30, 10)]
    return Problem(model, "next_token", *sets, text(3), padded(rng, noise(10, 6)))
