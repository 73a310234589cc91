"""Precision, output covariance and evidence against the oracle, laplace-torch and closed forms."""

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import batches, conv_problem, every_structure, normal


@every_structure
@pytest.mark.parametrize("likelihood", ["classification", "regression", "bernoulli"])
def test_matches_the_oracle(likelihood, structure, device):
    problem = conv_problem(likelihood, device)
    noise = 0.4 if likelihood == "regression" else 1.0
    with state.unchanged(problem.model):
        laplace = problem.fit(structure, prior_precision=0.7, noise_std=noise, temperature=1.5)
        prediction = laplace.predict(problem.x_new, joint=True)
    settings = structure, 0.7, noise, 1.5
    assert (laplace.structure, laplace.examples) == (structure, len(problem.x))
    assert_matches(laplace.precision(), problem.precision(*settings))
    assert_matches(laplace.log_evidence(), problem.log_evidence(*settings))
    assert_matches(prediction.mean, problem.new[1])
    assert_matches(prediction.covariance, problem.covariance(*settings))
    assert_matches(prediction.variance, problem.covariance(*settings).diagonal(dim1=1, dim2=2))
    assert_matches(prediction.joint_covariance, problem.joint(*settings))


@pytest.mark.parametrize("structure", ["full", "diag"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_matches_laplace_torch(likelihood, structure):
    from laplace import Laplace

    problem = conv_problem.__wrapped__(likelihood)  # laplace-torch leaves marks on a model
    noise = 0.5 if likelihood == "regression" else 1.0
    ours = problem.fit(structure, prior_precision=0.75, noise_std=noise)
    theirs = Laplace(
        problem.model,
        likelihood,
        subset_of_weights="subnetwork",
        hessian_structure=structure,
        subnetwork_indices=problem.indices,
        prior_precision=0.75,
        sigma_noise=noise,
    )
    theirs.fit(DataLoader(TensorDataset(problem.x, problem.y), batch_size=4))
    precision = theirs.posterior_precision
    assert_matches(ours.precision(), precision.diag() if structure == "diag" else precision)
    assert_matches(ours.log_evidence(), theirs.log_marginal_likelihood())
    covariance = theirs.functional_variance(theirs.backend.jacobians(problem.x_new)[0])
    assert_matches(ours.predict(problem.x_new).covariance, covariance)


@pytest.mark.parametrize("structure", ["full", "gram", "auto"])
@pytest.mark.parametrize("examples", [3, 20])
def test_is_bayesian_linear_regression_at_the_mode(structure, examples, device):
    x, y, x_new = normal(examples, 6), normal(examples, seed=1), normal(4, 6, seed=2)
    prior, mean, noise = normal(6, seed=3).exp(), normal(6, seed=4), 0.3
    covariance = torch.linalg.inv(x.T @ x / noise**2 + prior.diag())
    mode = covariance @ (x.T @ y / noise**2 + prior * mean)
    model = nn.Linear(6, 1, bias=False).double()
    model.weight.data = mode[None].clone()
    options = {"prior_precision": prior, "prior_mean": mean, "noise_std": noise}
    laplace = sl.fit(
        model.to(device), batches(x, y, 7), "regression", range(6), structure=structure, **options
    )
    marginal = MultivariateNormal(
        x @ mean, (x / prior) @ x.T + noise**2 * torch.eye(examples).to(x)
    )
    assert_matches(laplace.log_evidence(), marginal.log_prob(y))
    prediction = laplace.predict(x_new, joint=True)
    assert_matches(prediction.joint_covariance.view(4, 4), x_new @ covariance @ x_new.T)
    assert_matches(prediction.total_variance[:, 0], (x_new @ covariance * x_new).sum(1) + noise**2)


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "auto"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_update_gives_the_fit_on_all_data_and_keeps_the_old_posterior(
    likelihood, structure, device
):
    problem = conv_problem(likelihood, device)
    first, *rest = batches(problem.x, problem.y, 4)
    old = sl.fit(problem.model, [first], likelihood, problem.indices, structure=structure)
    before = old.precision(), old.predict(problem.x_new).covariance
    new = old.update(rest)
    assert_matches(new.precision(), problem.precision(structure))
    assert_matches(new.log_evidence(), problem.log_evidence(structure))
    assert_matches(new.predict(problem.x_new).covariance, problem.covariance(structure))
    assert (old.examples, new.examples) == (4, 11)
    assert torch.equal(old.precision(), before[0])
    assert_matches(old.predict(problem.x_new).covariance, before[1])
