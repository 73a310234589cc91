"""Small networks with labels drawn from a known truth, on inputs that lie near a plane."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import subnetlap as sl

STRUCTURES = ("full", "gram", "diag", "kron")
OVERCONFIDENCE, NOISE = 3.0, 0.3


class Student:
    def log_prob(self, outputs, targets):
        return -(outputs - targets).cosh().log()


class PerPosition(nn.Sequential):
    def forward(self, x):
        return super().forward(torch.stack([x, x.flip(1), -x], dim=1))


@dataclass
class Problem:
    kind: str
    width: int = 4
    seed: int = 0

    def __post_init__(self):
        torch.manual_seed(self.seed)
        container = PerPosition if self.kind == "positions" else nn.Sequential
        self.model = container(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, self.width)).double()
        self.plane = torch.randn(2, 6, dtype=torch.float64)
        if self.kind in ("classification", "positions", "bernoulli"):
            self.model[2].weight.data *= 12
        self.likelihood: Any = {"positions": "classification", "own": Student()}.get(
            self.kind, self.kind
        )

    def inputs(self, count, off_plane=0.03):
        x = torch.randn(count, 2, dtype=torch.float64) @ self.plane
        return x + off_plane * torch.randn_like(x)

    @torch.no_grad()
    def draw(self, count):
        f = self.model(x := self.inputs(count))
        if self.kind in ("classification", "positions"):
            return x, torch.distributions.Categorical(logits=f / OVERCONFIDENCE).sample()
        if self.kind == "bernoulli":
            return x, (f / OVERCONFIDENCE).sigmoid().bernoulli()
        if self.kind == "heteroscedastic":
            mean, log_variance = f.chunk(2, dim=1)
            return x, mean + NOISE * (log_variance / 2).exp() * torch.randn_like(mean)
        return x, f + NOISE * torch.randn_like(f)

    def fit(self, structure="kron", count=60, **options):
        data = [self.draw(count)]
        return sl.fit(self.model, data, self.likelihood, structure=structure, **options)


def batches(data, size):
    return list(zip(*(part.split(size) for part in data), strict=True))


def assert_same(first, second, tolerance=1e-6):
    assert first._fields.keys() == second._fields.keys()
    for name, value in first._fields.items():
        torch.testing.assert_close(
            value, second._fields[name], rtol=tolerance, atol=tolerance, msg=name
        )
