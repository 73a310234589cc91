"""Regression against autograd's Hessians and against Bayesian linear regression."""

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.likelihood_oracle import (
    assert_all_curvatures,
    assert_empirical_fisher,
    assert_posterior,
    curvature,
)
from tests.helpers.problems.labelled import dense, normal, problem

PER_OUTPUT = torch.tensor([0.3, 1.0, 2.0], dtype=torch.float64)


def gaussian(y, noise_std):
    return lambda f: -Normal(f, noise_std).log_prob(y.cpu()).sum()


def predicted(f, axis):
    mean, log_variance = f.chunk(2, dim=axis)
    return Normal(mean, (log_variance / 2).exp())


@pytest.mark.parametrize("noise_std", [1.0, 0.4, PER_OUTPUT], ids=["unit", "scalar", "per output"])
def test_a_fixed_noise(device, noise_std):
    p = dense("regression", device)
    assert_all_curvatures(p, gaussian(p.y, noise_std), noise_std=noise_std)
    laplace = p.fit(noise_std=noise_std)
    prediction = laplace.predict(p.x)
    oracle.assert_matches(laplace.noise_std, noise_std)
    oracle.assert_matches(prediction.total_variance, prediction.variance.cpu() + noise_std**2)


@pytest.mark.parametrize("noise_std", [0.4, PER_OUTPUT], ids=["scalar", "per output"])
def test_the_noise_can_be_scaled_after_the_fit(device, noise_std):
    p = dense("regression", device)
    nll = gaussian(p.y, 3 * noise_std)
    assert_posterior(p, p.fit(noise_std=noise_std).replace(noise_std=3 * noise_std), nll)
    empirical = p.fit(noise_std=noise_std, curvature="ef").replace(noise_std=3 * noise_std)
    assert_empirical_fisher(p, empirical, nll)


def test_other_proportions_of_noise_need_another_fit():
    with pytest.raises(sl.SubnetlapError, match="fit again"):
        dense("regression").fit().replace(noise_std=PER_OUTPUT)


def test_a_temperature_with_a_noise(device):
    p = dense("regression", device)
    laplace = p.fit(noise_std=0.4, temperature=3)
    assert_posterior(p, laplace, lambda f: gaussian(p.y, 0.4)(f) / 3)


def test_images_with_a_noise_for_each_channel(device):
    p = problem(lambda: nn.Conv2d(1, 3, 2), (1, 3, 4), "regression", device, examples=3)
    noise_std = PER_OUTPUT[:, None, None]
    assert_all_curvatures(p, gaussian(p.y, noise_std), noise_std=noise_std)


@pytest.mark.parametrize("structure", ["full", "gram"])
@pytest.mark.parametrize("examples", [3, 12])
def test_a_linear_model_at_its_mode_is_bayesian_linear_regression(device, structure, examples):
    x, y, new = normal(examples, 5), normal(examples, seed=2), normal(4, 5, seed=3)
    prior, centre, noise = normal(5, seed=4).exp(), normal(5, seed=5), 0.7
    covariance = (x.T @ x / noise**2 + prior.diag()).inverse()
    model = nn.Linear(5, 1, bias=False, device=device).double()
    model.weight.data[0] = covariance @ (x.T @ y / noise**2 + prior * centre)
    options = {"prior_precision": prior, "prior_mean": centre, "noise_std": noise}
    laplace = sl.fit(model, [(x, y)], "regression", range(5), structure=structure, **options)

    noises = noise**2 * torch.eye(examples, dtype=torch.float64)
    marginal = MultivariateNormal(x @ centre, (x / prior) @ x.T + noises)
    oracle.assert_matches(laplace.log_evidence(), marginal.log_prob(y))
    joint = laplace.predict(new, joint=True).joint_covariance
    oracle.assert_matches(joint.view(4, 4), new @ covariance @ new.T)


@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda: dense(outputs=2).model, (5,), 1),
        (lambda: dense(outputs=4).model, (5,), 1),
        (lambda: dense(outputs=4).model, (3, 5), 2),
        (lambda: nn.Conv2d(3, 2, 2), (3, 4, 4), 1),
    ],
    ids=["one target", "two targets", "sequence", "image"],
)
def test_a_predicted_noise_uses_the_fisher(device, make, shape, axis):
    p = problem(make, shape, "heteroscedastic", device, examples=5, size=20)
    p.y = p.y.chunk(2, dim=axis)[0]
    fitted = predicted(p.jacobian[1], axis)
    fisher = curvature(p, lambda f: kl_divergence(fitted, predicted(f, axis)).sum())
    assert_all_curvatures(p, lambda f: -predicted(f, axis).log_prob(p.y.cpu()).sum(), fisher)

    prediction = p.fit().predict(p.x)
    spread, log_noise_spread = prediction.variance.cpu().chunk(2, dim=axis)
    noise = fitted.variance * (log_noise_spread / 2).exp()  # the mean of a log-normal
    oracle.assert_matches(prediction.target_mean, fitted.mean)
    oracle.assert_matches(prediction.total_variance, spread + noise)


def test_a_predicted_noise_needs_an_even_number_of_outputs():
    with pytest.raises(sl.SubnetlapError, match="log-variances.*3 outputs"):
        dense("heteroscedastic").fit()
