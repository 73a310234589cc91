"""A model with two heads, and the oracle's precision in each structure."""

import pytest
import torch
from torch import nn

from tests.helpers import oracle
from tests.helpers.kron_oracle import kronecker_blocks
from tests.helpers.problems.posterior import seeded

every_structure = pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
quiet = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")


class Detector(nn.Module):
    """Three classes and two coordinates, in whatever `pack` makes of them."""

    def __init__(self, pack=lambda label, box: {"label": label, "box": box}):
        super().__init__()
        self.body, self.label, self.box = nn.Linear(4, 5), nn.Linear(5, 3), nn.Linear(5, 2)
        self.pack = pack
        seeded(self)

    def forward(self, x):
        features = self.body(x).tanh()
        return self.pack(self.label(features), self.box(features))


class Wrapped(nn.Module):
    """The wrapper that a user no longer needs, for the oracle."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *args, **kwargs):
        return self.function(self.model(*args, **kwargs))


def everything(model):
    return range(sum(weight.numel() for weight in model.parameters()))


def curvature(model, x, likelihood, structure):
    """Over all weights."""
    if structure == "kron":
        total = torch.zeros(len(everything(model)), len(everything(model)), dtype=torch.float64)
        for indices, block in kronecker_blocks(model, x, likelihood).values():
            total[indices[:, None], indices] = block
        return total
    total = oracle.ggn(*oracle.jacobian(model, x, everything(model)), likelihood)
    return total.diag().diag() if structure == "diag" else total


def with_prior(total):
    return total + torch.eye(len(total), dtype=torch.float64)


def assert_predicted(prediction, model, x, laplace, tolerance=1e-9):
    J, f = oracle.jacobian(model, x, laplace.subnet.indices)
    covariance = oracle.output_covariance(J, laplace.precision())
    oracle.assert_matches(prediction.mean, f, tolerance)
    oracle.assert_matches(prediction.variance, covariance.diagonal(0, 1, 2).view_as(f), tolerance)
