"""Labels, validation data and reference probabilities for the tests of tuning."""

import functools

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

from tests.helpers.problems.posterior import Poisson, targets


def labels(f, name, seed):
    if name == "poisson":
        return torch.poisson(f.detach().exp(), generator=torch.Generator().manual_seed(seed))
    return targets(f, name, seed)


def log_prob(name, f, y, noise=1.0):
    """log p(y | f) for f (..., examples, 2), shaped (..., examples, independent targets)."""
    if name == "classification":
        return (f.log_softmax(dim=-1) * nn.functional.one_hot(y, 2)).sum(dim=-1, keepdim=True)
    if name == "bernoulli":
        return nn.functional.logsigmoid((2 * y - 1) * f)
    if name == "poisson":
        return Poisson().log_prob(f, y).sum(dim=-1, keepdim=True)
    if name == "heteroscedastic":
        return Normal(f[..., :1], (f[..., 1:] / 2).exp()).log_prob(y)
    return Normal(f, noise).log_prob(y)


@functools.cache
def quadrature():
    points, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(20))
    weights = torch.outer(weights, weights).flatten()
    return torch.cartesian_prod(points, points), (weights / weights.sum()).log()


class Counted:
    def __init__(self, data):
        self.data, self.passes = data, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.data)
