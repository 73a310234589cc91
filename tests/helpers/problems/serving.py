"""Tiny models whose last layers are hard in different ways, and data for them."""

from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

import subnetlap as sl
from subnetlap.prediction.closed_form.predictor import ClosedFormPredictor

FIELDS = ("mean", "variance", "probs", "total_variance", "novelty", "novelty_p_value")


class Net(nn.Module):
    """A body and a head, with `tail` after it. It takes flat inputs or sequences."""

    def __init__(self, outputs=3, tail=None, bias=True):
        super().__init__()
        self.body, self.head, self.tail = nn.Linear(4, 6), nn.Linear(6, outputs, bias=bias), tail

    def forward(self, x):
        z = self.head(self.body(x).tanh())
        return z if self.tail is None else self.tail(z)


class Pooled(nn.Module):
    """A classifier of padded tokens. `mask_name` is what its second input is called."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(20, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)

    def forward(self, tokens, attention_mask):
        real = attention_mask.unsqueeze(2)
        return self.head((self.mix(self.table(tokens)).tanh() * real).sum(1) / real.sum(1))


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6)
        self.head = nn.ParameterDict({"w": torch.randn(6, 3), "b": torch.randn(3)})

    def forward(self, x):
        return self.body(x).tanh() @ self.head["w"] + self.head["b"]


class Segmenter(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.body, self.head = (
            nn.Conv2d(2, 3, 3, padding=1),
            nn.Conv2d(3, 3, kernel, padding="same"),
        )

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Poisson:
    def log_prob(self, outputs, targets):
        return targets * outputs - outputs.exp() - torch.lgamma(targets + 1)


def log_softmax(z):
    return F.log_softmax(z, dim=1)


def padded(examples, length=5):
    lengths = torch.randint(1, length + 1, (examples, 1))
    return torch.randint(20, (examples, length)), (torch.arange(length) < lengths).long()


def targets(likelihood, outputs, axis=-1):
    if likelihood == "classification":
        return torch.distributions.Categorical(logits=outputs.movedim(axis, -1)).sample()
    if likelihood == "bernoulli":
        return outputs.sigmoid().bernoulli()
    if likelihood == "heteroscedastic":
        outputs = outputs.chunk(2, dim=-1)[0]
    return (
        outputs + 0.3 * torch.randn_like(outputs) if isinstance(likelihood, str) else outputs.exp()
    )


def fitted(model, x, likelihood="classification", subnet=None, calibrated=False, **options):
    """On the first half of `x`, a tensor or a tuple of them; calibrated on the second."""
    args = x if isinstance(x, tuple) else (x,)
    with torch.no_grad():
        y = targets(likelihood, model(*args), options.get("class_dim", -1))
    train, validation = (
        [(tuple(each[half] for each in args), y[half])]
        for half in (slice(len(y) // 2), slice(len(y) // 2, None))
    )
    laplace = sl.fit(model, train, likelihood, subnet, **options)
    return laplace.calibrate(validation) if calibrated else laplace


def exact_route():
    """A context in which every call takes backward passes, even for a last layer."""
    return patch.object(ClosedFormPredictor, "suits", return_value=False)


def head(model, step=1):
    """Every `step`-th of the head's weights."""
    own = [torch.full((p.numel(),), n.startswith("head")) for n, p in model.named_parameters()]
    return torch.cat(own).nonzero()[::step, 0]


def assert_same(found, wanted, tolerance=1e-4):
    if isinstance(wanted, sl.Prediction):
        wanted = {name: getattr(wanted, name) for name in FIELDS if hasattr(wanted, name)}
    assert set(found) == set(wanted)
    for name, values in wanted.items():
        floor = 1.0 if name == "novelty" else float(values.detach().abs().max()) / 10
        torch.testing.assert_close(
            found[name],
            values,
            rtol=tolerance,
            atol=tolerance * floor,
            msg=f"{name}: {{}}".format,
        )
