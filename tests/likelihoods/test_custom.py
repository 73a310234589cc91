"""A user's own likelihood, with and without a root of its Hessian."""

import pytest
import torch
from torch.distributions import Cauchy, MultivariateNormal, Poisson

import subnetlap as sl
from tests.helpers.custom_likelihoods import CorrelatedWithLowRank, Softmax
from tests.helpers.likelihood_oracle import assert_all_curvatures, assert_posterior
from tests.helpers.problems.labelled import dense, normal, problem


class Counts:
    def log_prob(self, outputs, targets):
        return Poisson(outputs.exp()).log_prob(targets)


class CountsWithRoot(Counts):
    def __init__(self, copies=1):
        self.copies = copies

    def hessian_root(self, outputs, targets):
        root = (outputs.flatten(1) / 2).exp().diag_embed().unflatten(2, outputs.shape[1:])
        return torch.cat([root] * self.copies, dim=1) / self.copies**0.5


class Correlated:
    def log_prob(self, outputs, targets):
        factor = normal(3, 3).to(outputs)
        covariance = factor @ factor.T + torch.eye(3).to(outputs)
        return MultivariateNormal(outputs, covariance).log_prob(targets)


class HeavyTails:
    def log_prob(self, outputs, targets):
        return Cauchy(outputs, 0.1).log_prob(targets)


def nll_of(p):
    return lambda f: -p.likelihood.log_prob(f, p.y.cpu()).sum()


@pytest.mark.parametrize("shape", [(5,), (2, 5)], ids=["flat", "sequence"])
@pytest.mark.parametrize(
    "likelihood",
    [Counts(), CountsWithRoot(), CountsWithRoot(copies=2)],
    ids=["autograd", "root", "tall root"],
)
def test_counts(device, likelihood, shape):
    p = problem(lambda: dense().model, shape, likelihood, device, examples=5, size=20)
    p.y = (2 * p.y).abs().round()
    assert_all_curvatures(p, nll_of(p))


@pytest.mark.parametrize("likelihood", [Correlated(), CorrelatedWithLowRank()], ids=["3", "1"])
def test_a_hessian_that_is_not_diagonal(device, likelihood):
    p = dense(likelihood, device)
    assert_all_curvatures(p, nll_of(p))


def test_integer_targets_and_a_singular_hessian(device):
    p = dense(device=device)
    p.assert_fitted(p.fit(likelihood=Softmax()))


def test_flat_targets_are_not_broadcast_against_a_column(device):
    p = dense(Counts(), device, outputs=1)
    p.y = (2 * p.y).abs().round()
    assert_posterior(p, p.fit([(p.x, p.y[:, 0])]), nll_of(p))


def test_a_likelihood_that_is_not_log_concave_is_refused():
    with pytest.raises(sl.SubnetlapError, match="not convex.*hessian_root"):
        dense(HeavyTails()).fit()


def test_results_of_the_wrong_shape_are_refused():
    class Summed(Correlated):
        def log_prob(self, outputs, targets):
            return super().log_prob(outputs, targets).sum()

    class FlatRoot(Correlated):
        def hessian_root(self, outputs, targets):
            return outputs

    with pytest.raises(sl.SubnetlapError, match="log_prob returned shape"):
        dense(Summed()).fit()
    with pytest.raises(sl.SubnetlapError, match="hessian_root returned shape"):
        dense(FlatRoot()).fit()
