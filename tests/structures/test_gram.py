"""`gram` is the same posterior as `full`."""

import functools

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Problem,
    assert_relative,
    batches,
    conv_net,
    mlp,
    normal,
    seeded,
    shuffled,
    targets,
)

SUBNETS = {
    "shuffled": lambda model: shuffled(model, 45),
    "factored": lambda model: torch.arange(20, 83),  # whole Linear weights keep factored rows
    "factored and shuffled": shuffled,
    "fewer weights than rows": lambda model: shuffled(model, 7),
}
PRIORS = {"scalar": lambda size: 0.3, "per weight": lambda size: normal(size, seed=5).exp()}


@functools.cache
def problem_for(likelihood, subnet, device):
    model = conv_net()
    return Problem.of(model, likelihood, (1, 4, 4), SUBNETS[subnet](model), device)


def assert_same(gram, full, x):
    assert (gram.structure, full.structure) == ("gram", "full")
    actual, expected = (each.predict(x, joint=True) for each in (gram, full))
    names = ["covariance", "variance", "joint_covariance", "entropy", "mutual_information"]
    for name in [*names, "probs" if hasattr(expected, "probs") else "total_variance"]:
        assert_matches(getattr(actual, name), getattr(expected, name), 1e-7)
    assert_matches(gram.precision(), full.precision(), 1e-7)
    assert_matches(gram.log_evidence(), full.log_evidence(), 1e-7)
    assert_matches(gram.sample(5, seed=1), full.sample(5, seed=1), 1e-7)


@pytest.mark.covering(2)
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("subnet", SUBNETS)
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_predictions_evidence_and_samples(likelihood, subnet, prior, device):
    problem = problem_for(likelihood, subnet, device)
    prior = PRIORS[prior](len(problem.indices))
    gram, full = (problem.fit(each, prior_precision=prior) for each in ("gram", "full"))
    assert_same(gram, full, problem.x_new)
    assert_matches(gram.predict(problem.x_new).covariance, problem.covariance(prior=prior))


@pytest.mark.parametrize("options", [{"curvature": "ef"}, {"curvature": "mc"}, {"clip": 0.8}])
def test_other_curvatures(options, device):
    problem = problem_for("classification", "factored", device)
    assert_same(problem.fit("gram", **options), problem.fit("full", **options), problem.x_new)


@pytest.mark.parametrize("batch_size, memory_limit", [(1, 2**30), (10, 2**30), (11, 20_000)])
def test_blocks_between_batches(batch_size, memory_limit, device):
    problem = problem_for("classification", "factored and shuffled", device)
    gram = problem.fit("gram", batch_size, memory_limit=memory_limit)
    assert_same(gram, problem.fit("full"), problem.x_new)


def test_batches_of_several_shapes(device):
    # Flat inputs give factored rows, and sequences give dense ones with more directions.
    model = mlp(outputs=2).to(device)
    inputs = [normal(3, 4), normal(2, 3, 4, seed=1), normal(1, 5, 4, seed=2), normal(2, 4, seed=3)]
    data = [(x, normal(*x.shape[:-1], 2)) for x in inputs]
    gram, full = (
        sl.fit(model, data, "regression", shuffled(model), structure=structure)
        for structure in ("gram", "full")
    )
    assert_same(gram, full, normal(3, 4, seed=4))
    x = normal(2, 3, 4, seed=5)
    assert_matches(*(each.predict(x, joint=True).joint_covariance for each in (gram, full)), 1e-7)


@pytest.mark.covering(3)
@pytest.mark.filterwarnings("ignore:.*at the edge")
@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("subnet", ["shuffled", "factored", "fewer weights than rows"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_tuning(likelihood, subnet, validate, device):
    problem = problem_for(likelihood, subnet, device)
    data = None
    if validate:
        # Targets from other weights, so that some uncertainty in the weights is called for.
        x, other = normal(60, 1, 4, 4, seed=6), conv_net()
        flat = nn.utils.parameters_to_vector(other.parameters()).detach()
        flat[problem.indices] += 0.4 * normal(len(problem.indices), seed=7)
        nn.utils.vector_to_parameters(flat, other.parameters())
        data = batches(x, targets(other(x), likelihood, seed=8), 25)
    gram, full = (problem.fit(structure).tune(data) for structure in ("gram", "full"))
    assert len(problem.indices) < 10 or 1e-3 < full.prior_precision < 1e3
    assert_relative(gram.prior_precision, full.prior_precision, 1e-7)
    assert_relative(gram.noise_std, full.noise_std, 1e-7)
    assert_same(gram, full, problem.x_new)


def test_a_wide_last_layer(device):
    # Many classes and features, where `full` takes its closed forms for a Linear weight.
    model = seeded(nn.Linear(40, 24), scale=0.2)
    problem = Problem.of(model, "classification", (40,), range(984), device, examples=6, new=2)
    gram, full = problem.fit("gram"), problem.fit("full")
    for laplace in gram, full:
        assert_matches(laplace.predict(problem.x_new).covariance, problem.covariance())


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize(
    "subnet, cheaper", [("shuffled", "gram"), ("fewer weights than rows", "full")]
)
def test_auto_takes_the_cheaper(subnet, cheaper, sized, device):
    problem = problem_for("classification", subnet, device)
    data = batches(problem.x, problem.y, 2)
    laplace = sl.fit(
        problem.model, data if sized else iter(data), "classification", problem.indices
    )
    assert laplace.structure == cheaper
    assert_matches(laplace.precision(), problem.precision())
