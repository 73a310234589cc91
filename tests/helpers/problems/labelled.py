"""A small labelled problem, with the oracle's answers for it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.zoo import randomise_norms, seeded


@dataclass
class Problem:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    likelihood: object
    indices: torch.Tensor

    def batches(self, size=4):
        return list(zip(self.x.split(size), self.y.split(size), strict=True))

    def fit(self, data=None, **options):
        data = self.batches() if data is None else data
        options = {"likelihood": self.likelihood, "subnet": self.indices} | options
        return sl.fit(self.model, data, **options)

    @cached_property
    def jacobian(self):
        """(J, f) on the training inputs."""
        return oracle.jacobian(self.model, self.x, self.indices)

    @property
    def theta(self):
        return oracle.weights(self.model, self.indices)

    @property
    def eye(self):
        return torch.eye(len(self.indices), dtype=torch.float64)

    def precision(self, rows=slice(None)):
        """Under a unit prior, from the examples `rows`."""
        J, f = self.jacobian
        return oracle.ggn(J[rows], f[rows], self.likelihood) + self.eye

    def assert_fitted(self, laplace, tolerance=1e-9):
        """The precision, evidence and count are those of all examples under a unit prior."""
        evidence = oracle.log_evidence(*self.jacobian, self.y, self.theta, self.likelihood)
        oracle.assert_matches(laplace.precision(), self.precision(), tolerance)
        oracle.assert_matches(laplace.log_evidence(), evidence, tolerance)
        assert laplace.examples == len(self.x)

    def assert_predicted(self, prediction, precision=None, tolerance=1e-9):
        """`prediction` is for the training inputs."""
        J, f = self.jacobian
        covariance = oracle.output_covariance(
            J, self.precision() if precision is None else precision
        )
        variance = covariance.diagonal(dim1=1, dim2=2).reshape(f.shape)
        oracle.assert_matches(prediction.mean, f, tolerance)
        oracle.assert_matches(prediction.variance, variance, tolerance)


def problem(make, shape, likelihood, device="cpu", *, examples=9, size=None, dtype=torch.float64):
    """`make()` on normal inputs (examples, *shape), with `size` shuffled weights, or all."""
    with seeded(0):
        model, x = make().to(dtype), torch.randn(examples, *shape, dtype=dtype)
        randomise_norms(model)
        total = sum(weight.numel() for weight in model.parameters())
        indices = torch.arange(total) if size is None else torch.randperm(total)[:size]
        with torch.no_grad():
            f = model.eval()(x)
        if likelihood == "classification":
            y = torch.randint(f.shape[-1], f.shape[:-1])
        elif likelihood == "bernoulli":
            y = torch.randint(2, f.shape).to(dtype)
        else:
            y = torch.randn_like(f)
    return Problem(model.to(device), x.to(device), y.to(device), likelihood, indices)


def dense(likelihood="classification", device="cpu", *, outputs=3, size=20, **options):
    """Two Linear layers on 5 features: 57 weights for 3 outputs."""

    def make():
        return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, outputs))

    return problem(make, (5,), likelihood, device, size=size, **options)


def convolutional(likelihood="classification", device="cpu", *, size=30, **options):
    """A convolution, BatchNorm, dropout and a head on 4 × 4 images: 51 weights."""

    def make():
        layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(8, 3))

    return problem(make, (1, 4, 4), likelihood, device, size=size, **options)


def normal(*shape, seed=1):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
