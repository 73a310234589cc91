"""Priors by module name, under wrappers, as a vector of all weights, and as a state dict."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.posterior import Problem, mlp, normal, seeded, shuffled


@pytest.mark.parametrize(
    "wrap, key", [(False, "0"), (True, "0"), (True, "0.*"), (True, "module.0")]
)
def test_patterns_match_as_named_does(wrap, key):
    model = nn.DataParallel(mlp(), device_ids=None) if wrap else mlp()
    prior, data = {key: 5.0, "*": 1.0, "2.bias": 7.0}, [(normal(6, 4), normal(6, 3))]
    laplace = sl.fit(model, data, "regression", sl.Subnet.whole(model), prior_precision=prior)
    assert laplace.prior_precision.tolist() == [5] * 30 + [1] * 18 + [7] * 3
    assert laplace.replace(prior_precision={"2": 3, "0": 2}).prior_precision[[0, 50]].tolist() == [
        2,
        3,
    ]


@pytest.mark.parametrize("form", ["vector", "state dict"])
def test_a_mean_for_all_the_weights_is_indexed_by_the_subnet(form):
    def make(seed):
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
        model.register_buffer("mask", torch.full((2,), -torch.inf))
        return seeded(model, seed=seed)

    model, other = make(0), make(1)
    problem = Problem.of(model, "regression", (4,), shuffled(model, 20))
    vector = nn.utils.parameters_to_vector(other.parameters())
    mean = vector if form == "vector" else other.state_dict()
    expected = problem.log_evidence(mean=vector.detach()[problem.indices])
    oracle.assert_matches(problem.fit(prior_mean=mean).log_evidence(), expected)
    oracle.assert_matches(problem.fit().replace(prior_mean=mean).log_evidence(), expected)
    with pytest.raises(sl.SubnetlapError, match=r"shape of 0.weight, \(6, 4\)"):
        problem.fit(prior_mean=other.state_dict() | {"0.weight": torch.zeros(4, 6)})
