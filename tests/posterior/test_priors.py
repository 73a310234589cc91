"""Every form of prior, `replace`, and samples of the weights."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import state
from tests.helpers.operations import recorded
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import Problem, conv_problem, every_structure, normal, seeded


def assert_posterior(laplace, problem, structure, mean=0.0, **settings):
    assert_matches(laplace.precision(), problem.precision(structure, **settings))
    assert_matches(laplace.log_evidence(), problem.log_evidence(structure, mean=mean, **settings))
    covariance = laplace.predict(problem.x_new).covariance
    assert_matches(covariance, problem.covariance(structure, **settings))


def by_tensor(problem, value_of):
    named = problem.model.named_parameters()
    values = [value_of(name) for name, weight in named for _ in range(weight.numel())]
    return torch.tensor(values, dtype=torch.float64)[problem.indices]


@every_structure
def test_a_prior_per_tensor(structure, device):
    problem = conv_problem("classification", device)
    laplace = problem.fit(
        structure,
        prior_precision={"*.bias": 0.1, "*": 2.0, "3.weight": 30.0},
        prior_mean={"0.*": 0.5, "*": 0.0},
    )
    prior = by_tensor(problem, lambda n: 30.0 if n == "3.weight" else 0.1 if "bias" in n else 2.0)
    mean = by_tensor(problem, lambda name: 0.5 * name.startswith("0."))
    assert_matches(laplace.prior_precision, prior)
    assert_posterior(laplace, problem, structure, mean, prior=prior)


@every_structure
def test_a_prior_per_weight_follows_the_order_of_the_indices(structure, device):
    problem = conv_problem("regression", device)
    prior, mean = (3 * normal(40, seed=4)).exp(), normal(40, seed=5)
    laplace = problem.fit(structure, prior_precision=prior.numpy(), prior_mean=mean.tolist())
    assert_posterior(laplace, problem, structure, mean, prior=prior)


def test_scale_prior_multiplies_by_the_subnets_share(device):
    problem = conv_problem("classification", device)
    prior = 5.0 * 40 / sum(weight.numel() for weight in problem.model.parameters())
    laplace = problem.fit(prior_precision=5.0, scale_prior=True)
    assert laplace.prior_precision == pytest.approx(prior)
    assert_posterior(laplace, problem, "full", prior=prior)


def test_a_prior_is_copied_on_the_way_in_and_out(device):
    problem, prior = conv_problem("classification", device), torch.linspace(1, 2, 40).double()
    given = prior.clone()
    laplace = problem.fit(prior_precision=given)
    given.mul_(10)
    laplace.prior_precision.mul_(10)
    laplace.precision().zero_()
    assert_posterior(laplace, problem, "full", prior=prior)


@every_structure
def test_replace_keeps_nothing_stale_and_leaves_the_old_posterior(structure, device):
    problem = conv_problem("regression", device)
    old = problem.fit(structure).tune()
    kept = {"prior": old.prior_precision, "noise": old.noise_std}
    assert_posterior(old, problem, structure, **kept)
    prior = normal(40, seed=4).exp()
    new = old.replace(prior_precision=prior, prior_mean=0.2, noise_std=0.7, temperature=3.0)
    assert_posterior(new, problem, structure, 0.2, prior=prior, noise=0.7, temperature=3.0)
    newer = new.replace(noise_std=0.1)
    assert_posterior(newer, problem, structure, 0.2, prior=prior, noise=0.1, temperature=3.0)
    assert_posterior(old, problem, structure, **kept)


def test_replacing_the_noise_of_an_empirical_fisher(device):
    problem = conv_problem("regression", device)
    J, f = problem.train
    gradients = torch.einsum("nc,ncs->ns", (f - problem.y) / 0.5**2, J)
    laplace = problem.fit(curvature="ef").replace(noise_std=0.5)
    assert_matches(laplace.precision(), gradients.T @ gradients + torch.eye(40))


@pytest.mark.parametrize("name", ["prior_precision", "noise_std", "temperature"])
@pytest.mark.parametrize("value", [0.0, -1.0, float("nan"), [1.0, 2.0]])
def test_replace_names_a_bad_argument(name, value, device):
    laplace = conv_problem("regression", device).fit("diag")
    with pytest.raises(sl.SubnetlapError, match=name):
        laplace.replace(**{name: value})


@every_structure
def test_samples_have_the_posteriors_mean_and_covariance(structure, device):
    problem, prior = conv_problem("regression", device), normal(40, seed=4).exp()
    laplace = problem.fit(structure, prior_precision=prior, noise_std=0.2)
    root = torch.linalg.cholesky(problem.precision(structure, prior, 0.2))
    white = (laplace.sample(20_000, seed=0).cpu() - problem.theta) @ root
    assert white.mean(dim=0).abs().max() < 0.035  # five standard errors
    assert_matches(white.T @ white / len(white), torch.eye(40), 0.05)


def test_samples_of_a_large_full_posterior(device):
    # Past 2,048 weights they come from the Cholesky factor.
    model = seeded(nn.Linear(2100, 1, bias=False), scale=0.02)
    problem = Problem.of(model, "regression", (2100,), range(2100), device, examples=4)
    laplace = problem.fit(prior_precision=4.0, noise_std=0.5)
    draws, operations = recorded(laplace.sample, 300, seed=0)
    assert operations.named("linalg_cholesky_ex") and not operations.named("_linalg_eigh")
    offsets = draws.cpu() - problem.theta
    assert offsets.square().mean() == pytest.approx(1 / 4.0, rel=0.02)
    assert (offsets @ problem.x.T).square().mean() == pytest.approx(0.5**2, rel=0.2)


def test_seeds(device):
    problem = conv_problem("classification", device)
    laplace = problem.fit()
    with state.unchanged(problem.model):
        assert torch.equal(laplace.sample(3, seed=1), laplace.sample(3, seed=1))
        assert not torch.equal(laplace.sample(3, seed=1), laplace.sample(3, seed=2))
        assert not torch.equal(laplace.sample(3), laplace.sample(3))
        draws = [laplace.sample(3, seed=torch.Generator().manual_seed(4)) for _ in range(2)]
    assert torch.equal(*draws)
