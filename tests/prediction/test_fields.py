"""What a prediction holds: regression fields, outputs of any shape, and loaders."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Poisson,
    Problem,
    conv_problem,
    every_structure,
    mlp,
    normal,
    seeded,
    shuffled,
)


@pytest.mark.parametrize("noise", [0.4, [0.2, 0.5, 2.0]])
def test_regression_fields_and_intervals(noise, device):
    problem = conv_problem("regression", device)
    prediction = problem.fit(noise_std=noise).predict(problem.x_new)
    noise, (J, f) = torch.tensor(noise, dtype=torch.float64).expand(3), problem.new
    rows = (problem.train[0] / noise[:, None]).flatten(0, 1)
    variance = oracle.output_covariance(J, rows.T @ rows + torch.eye(40)).diagonal(dim1=1, dim2=2)
    target, aleatoric = Normal(f, (variance + noise**2).sqrt()), Normal(f, noise)
    assert_matches(prediction.target_mean, f)
    assert_matches(prediction.epistemic_variance, variance)
    assert_matches(prediction.noise_variance, aleatoric.variance)
    assert_matches(prediction.total_variance, target.variance)
    assert_matches(prediction.entropy, target.entropy())
    assert_matches(prediction.mutual_information, target.entropy() - aleatoric.entropy())
    for with_noise, law in (True, target), (False, Normal(f, variance.sqrt())):
        lower, upper = prediction.interval(0.9, noise=with_noise)
        assert_matches(law.cdf(lower.cpu()), torch.full_like(f, 0.05))
        assert_matches(law.cdf(upper.cpu()), torch.full_like(f, 0.95))
    with pytest.raises(sl.SubnetlapError, match="level"):
        prediction.interval(95)


def test_heteroscedastic_fields(device):
    problem = Problem.of(mlp(outputs=2), "heteroscedastic", (4,), range(44), device)
    J, f = problem.train
    rows = torch.cat([J[:, 0] * (-f[:, 1:] / 2).exp(), J[:, 1] * 0.5**0.5])
    covariance = oracle.output_covariance(problem.new[0], rows.T @ rows + torch.eye(44))
    prediction, f = problem.fit().predict(problem.x_new), problem.new[1]
    noise = torch.distributions.LogNormal(f[:, 1:], covariance[:, 1, 1:].sqrt()).mean
    assert_matches(prediction.covariance, covariance)
    assert_matches(prediction.target_mean, f[:, :1])
    assert_matches(prediction.total_variance, covariance[:, 0, :1] + noise)


def test_a_users_likelihood_gives_the_outputs_moments(device):
    problem = Problem.of(mlp(), "bernoulli", (4,), range(51), device)
    problem.likelihood = Poisson()
    rows = (problem.train[0] * (problem.train[1] / 2).exp()[..., None]).flatten(0, 1)
    prediction = problem.fit().predict(problem.x_new)
    expected = oracle.output_covariance(problem.new[0], rows.T @ rows + torch.eye(51))
    assert_matches(prediction.covariance, expected)
    with pytest.raises(AttributeError, match="own likelihood"):
        _ = prediction.entropy


def test_a_missing_field_says_how_to_get_it(device):
    problem = conv_problem("classification", device)
    prediction = problem.fit().predict(problem.x_new, covariance=False)
    cures = {"covariance": "covariance=True", "joint_covariance": "joint=True", "classes": "top_k"}
    for name, cure in cures.items():
        with pytest.raises(AttributeError, match=cure):
            getattr(prediction, name)
    with pytest.raises(AttributeError, match="Gaussian"):
        prediction.interval()


@every_structure
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (3, 1, 2)])
def test_regression_outputs_of_any_shape(shape, structure, device):
    reshape = nn.Unflatten(1, shape) if shape else nn.Flatten(0)
    model = nn.Sequential(mlp(outputs=torch.Size(shape).numel()), reshape)
    problem = Problem.of(model, "regression", (4,), shuffled(model, 30), device, examples=4, new=3)
    prediction, f = problem.fit(structure).predict(problem.x_new, joint=True), problem.new[1]
    variance = problem.covariance(structure).diagonal(dim1=1, dim2=2).reshape(f.shape)
    assert_matches(prediction.variance, variance)
    assert_matches(prediction.total_variance, variance + 1)
    assert_matches(prediction.joint_covariance, problem.joint(structure))
    assert hasattr(prediction, "covariance") == (len(shape) <= 1)


def segmentation(device, structure, **options):
    """A fit on logits (batch, 3, 2, 4), new inputs, and the oracle's (J, f, Ω) for them."""
    model = seeded(nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Conv2d(2, 3, 1))).to(device)
    x, x_new, indices = normal(2, 1, 3, 5), normal(2, 1, 3, 5, seed=1), shuffled(model, 15)
    J, f = oracle.jacobian(model, x, indices)
    G = oracle.ggn(J.movedim(1, 3), f.movedim(1, 3), "classification")
    precision = (G.diagonal().diag() if structure == "diag" else G) + torch.eye(15)
    data = [(x, f.argmax(dim=1))]
    laplace = sl.fit(model, data, "classification", indices, structure=structure, **options)
    return laplace, x_new, *oracle.jacobian(model, x_new, indices), precision


@every_structure
@pytest.mark.parametrize("memory_limit", [2**30, 8000])
def test_classes_at_each_pixel(structure, memory_limit, device):
    laplace, x, J, f, precision = segmentation(device, structure, memory_limit=memory_limit)
    prediction = laplace.predict(x, joint=True)
    per_pixel = oracle.output_covariance(J.movedim(1, 3).flatten(0, 2), precision)
    per_pixel = per_pixel.view(2, 2, 4, 3, 3)
    assert_matches(prediction.covariance, per_pixel)
    assert_matches(prediction.variance, per_pixel.diagonal(dim1=3, dim2=4).movedim(3, 1))
    joint = oracle.output_covariance(J[None], precision).view(*f.shape, *f.shape)
    assert_matches(prediction.joint_covariance, joint)
    offsets = normal(5000, 15) @ torch.linalg.cholesky(precision.inverse()).T
    offsets = torch.cat([offsets, -offsets])
    probs = (f[..., None] + J @ offsets.T).softmax(dim=1).mean(dim=4)
    assert_matches(prediction.probs, probs, 0.015)
    assert_matches(prediction.entropy, torch.special.entr(probs).sum(dim=1), 0.015)


def test_top_k_and_sampled_links_at_each_pixel(device):
    laplace, x, _, f, _ = segmentation(device, "full")
    exact, top = laplace.predict(x), laplace.predict(x, top_k=2)
    assert torch.equal(top.classes.cpu(), f.topk(2, dim=1).indices)
    assert_matches(top.variance, exact.variance.gather(1, top.classes))
    assert_matches(top.probs, exact.probs.gather(1, top.classes), 0.015)
    sampled = laplace.predict(x, "sampled", samples=20_000)
    assert_matches(sampled.probs, exact.probs, 0.015)
    assert_matches(sampled.mutual_information, exact.mutual_information, 0.015)
    assert_matches(sampled.covariance, exact.covariance, 0.08)


@pytest.mark.parametrize("link", ["sobol", "mc", "sampled", "network"])
def test_a_loader_gives_the_same_as_one_tensor(link, device):
    problem = conv_problem("classification", device)
    x, laplace = problem.x, problem.fit("gram")
    small = problem.fit("gram", memory_limit=10_000)
    expected = laplace.predict(x, link, samples=8)
    for source, data in [
        (laplace, DataLoader(TensorDataset(x, problem.y), batch_size=5)),
        (laplace, DataLoader(x, batch_size=1)),
        (laplace, (piece.numpy() for piece in x.split(3))),
        (small, x),
    ]:
        prediction = source.predict(data, link, samples=8)
        for name in "mean", "covariance", "probs", "mutual_information":
            assert_matches(getattr(prediction, name), getattr(expected, name), 1e-6)


@every_structure
def test_the_joint_covariance_spans_batches(structure, device):
    problem = conv_problem("regression", device)
    laplace = problem.fit(structure, memory_limit=10_000)
    prediction = laplace.predict(DataLoader(problem.x_new, batch_size=2), joint=True)
    assert_matches(prediction.joint_covariance, problem.joint(structure))


def test_batches_that_cannot_be_joined_are_refused(device):
    laplace = Problem.of(mlp(), "regression", (2, 4), range(20), device).fit()
    with pytest.raises(sl.SubnetlapError, match="different numbers of axes"):
        laplace.predict(iter([normal(2, 2, 4), normal(2, 3, 1, 4)]))
    with pytest.raises(sl.SubnetlapError, match="empty"):
        laplace.predict(iter([]))


def test_a_large_covariance_is_dropped_unless_asked_for(device):
    model = seeded(nn.Linear(2, 3000)).to(device)
    laplace = sl.fit(model, [(normal(2, 2), normal(2, 3000))], "regression", [0, 1, 6000])
    prediction = laplace.predict(normal(4, 2))  # 288 MB of covariance
    assert prediction.variance.shape == (4, 3000)
    assert not hasattr(prediction, "covariance")
