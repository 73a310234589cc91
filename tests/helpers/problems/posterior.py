"""Small seeded problems, each with the oracle's answers beside it."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle

every_structure = pytest.mark.parametrize("structure", ["full", "gram", "diag"])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def seeded(model, scale=0.6, seed=0):
    """`model` in float64, with weights that depend on `seed` alone."""
    model = model.double().eval()
    for number, weight in enumerate(model.parameters()):
        weight.data = scale * normal(*weight.shape, seed=1000 * (seed + 1) + number)
    return model


def mlp(outputs=3, inputs=4, hidden=6):
    return seeded(nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs)))


def conv_net(outputs=3):
    """For (batch, 1, 4, 4). The two Linear weights lie at 20..59 and 65..(64 + 5 · outputs)."""
    body = nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 5), nn.Tanh()
    return seeded(nn.Sequential(*body, nn.Linear(5, outputs)))


def shuffled(model, count=None, seed=0):
    size = sum(weight.numel() for weight in model.parameters())
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))[:count]


def targets(f, likelihood, seed=0, noise=0.3):
    """Targets drawn around the outputs `f`, whose classes are on the last axis."""
    f = f.detach().cpu()
    if likelihood == "classification":
        return (f + 1.5 * normal(*f.shape, seed=seed)).argmax(dim=-1)
    if likelihood == "bernoulli":
        return (f + 1.5 * normal(*f.shape, seed=seed) > 0).to(f.dtype)
    if likelihood == "heteroscedastic":
        mean, log_variance = f.chunk(2, dim=-1)
        return mean + (log_variance / 2).exp() * normal(*mean.shape, seed=seed)
    return f + noise * normal(*f.shape, seed=seed).to(f.dtype)


def batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def assert_relative(actual, expected, tolerance):
    """Entry by entry, for values of very different sizes."""
    actual, expected = (torch.as_tensor(v, dtype=torch.float64).cpu() for v in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)


class Poisson:
    """A likelihood of a user's own, on log-rates."""

    def log_prob(self, outputs, targets):
        return targets * outputs - outputs.exp() - (targets + 1).lgamma()

    def sample(self, outputs, generator):
        return torch.poisson(outputs.exp(), generator=generator)


@dataclass(eq=False)
class Problem:
    model: nn.Module
    likelihood: str
    indices: torch.Tensor
    x: torch.Tensor
    y: torch.Tensor
    x_new: torch.Tensor

    @classmethod
    def of(cls, model, likelihood, shape, indices, device="cpu", examples=11, new=5):
        x, x_new = normal(examples, *shape, seed=1), normal(new, *shape, seed=2)
        y = targets(model(x), likelihood, seed=3)
        return cls(model.to(device), likelihood, torch.as_tensor(indices), x, y, x_new)

    def fit(self, structure="full", batch_size=4, **options):
        data = batches(self.x, self.y, batch_size)
        options = {"structure": structure, "progress": False} | options
        return sl.fit(self.model, data, self.likelihood, self.indices, **options)

    @functools.cached_property
    def train(self):
        """The oracle's (J, f) on the training inputs."""
        return oracle.jacobian(self.model, self.x, self.indices)

    @functools.cached_property
    def new(self):
        return oracle.jacobian(self.model, self.x_new, self.indices)

    @property
    def theta(self):
        return oracle.weights(self.model, self.indices)

    def precision(self, structure="full", prior=1.0, noise=1.0, temperature=1.0):
        G = oracle.ggn(*self.train, self.likelihood, noise) / temperature
        G = G.diagonal().diag() if structure == "diag" else G
        return G + torch.as_tensor(prior, dtype=torch.float64).expand(len(G)).diag()

    def covariance(self, *args, **options):
        return oracle.output_covariance(self.new[0], self.precision(*args, **options))

    def joint(self, *args, **options):
        J, f = self.new
        matrix = oracle.output_covariance(J[None], self.precision(*args, **options))
        return matrix.reshape(*f.shape, *f.shape)

    def log_evidence(self, structure="full", prior=1.0, noise=1.0, temperature=1.0, mean=0.0):
        prior = torch.as_tensor(prior, dtype=torch.float64).expand(len(self.indices))
        fit = oracle.log_likelihood(self.train[1], self.y, self.likelihood, noise) / temperature
        volume = self.precision(structure, prior, noise, temperature).logdet() - prior.log().sum()
        return fit - ((prior * (self.theta - mean) ** 2).sum() + volume) / 2


@functools.cache
def conv_problem(likelihood, device="cpu"):
    """40 shuffled weights from all layers. Tests share the result, so they must not change it."""
    model = conv_net()
    return Problem.of(model, likelihood, (1, 4, 4), shuffled(model, 40), device)
