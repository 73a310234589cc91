"""Class probabilities, entropy and mutual information, against Monte Carlo and quadrature."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.special import entr
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Problem,
    assert_relative,
    conv_problem,
    every_structure,
    mlp,
    normal,
    seeded,
)

LINKS = ["sobol", "mc", "probit", "bridge", "sampled", "network"]


def summary(logits):
    """Probabilities, entropy and mutual information from draws (n, batch, classes)."""
    draws = logits.softmax(dim=2)
    probs = draws.mean(dim=0)
    entropy = entr(probs).sum(dim=1)
    return probs, entropy, entropy - entr(draws).sum(dim=2).mean(dim=0)


def gaussian_draws(f, covariance, count):
    values, vectors = torch.linalg.eigh(covariance)
    root = vectors * values.clamp(min=0).sqrt()[:, None]
    return f + torch.einsum("bij,nj->nbi", root, normal(count, f.shape[1], seed=9))


@functools.cache
def monte_carlo(problem, prior):
    return summary(gaussian_draws(problem.new[1], problem.covariance(prior=prior), 200_000))


def assert_summary(prediction, expected, tolerance):
    for name, value in zip(["probs", "entropy", "mutual_information"], expected, strict=True):
        assert_matches(getattr(prediction, name), value, tolerance)


@pytest.mark.parametrize("prior", [0.05, 3.0])
@pytest.mark.parametrize("link, samples", [("sobol", None), ("mc", 50_000), ("sampled", 20_000)])
def test_matches_monte_carlo(link, samples, prior, device):
    problem = conv_problem("classification", device)
    prediction = problem.fit(prior_precision=prior).predict(problem.x_new, link, samples=samples)
    assert_summary(prediction, monte_carlo(problem, prior), 0.015)


def test_the_network_link_averages_the_real_network_over_the_samples(device):
    problem = conv_problem.__wrapped__("classification", device)
    laplace, model = problem.fit(), problem.model
    prediction = laplace.predict(problem.x_new, "network", samples=20, seed=3)
    flat, outputs = nn.utils.parameters_to_vector(model.parameters()).detach(), []
    for theta in laplace.sample(20, seed=3):
        flat[problem.indices] = theta
        nn.utils.vector_to_parameters(flat, model.parameters())
        outputs.append(model(problem.x_new.to(device)).detach())
    outputs = torch.stack(outputs)
    assert_summary(prediction, summary(outputs), 1e-9)
    assert_matches(prediction.mean, outputs.mean(dim=0))
    assert_matches(prediction.variance, outputs.var(dim=0, correction=0))


@pytest.mark.parametrize("link, samples", [("sobol", None), ("mc", 50_000), ("sampled", 20_000)])
def test_bernoulli_matches_quadrature(link, samples, device):
    problem = conv_problem("bernoulli", device)
    points, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(150))
    weights = weights / weights.sum()
    deviations = problem.covariance().diagonal(dim1=1, dim2=2).sqrt()
    p = (problem.new[1][..., None] + deviations[..., None] * points).sigmoid()
    probs = p @ weights
    entropy = entr(probs) + entr(1 - probs)
    information = entropy - (entr(p) + entr(1 - p)) @ weights
    prediction = problem.fit().predict(problem.x_new, link, samples=samples)
    tolerance = 5e-4 if link == "sobol" else 0.01
    assert_matches(prediction.probs, probs, tolerance)
    assert_matches(prediction.entropy, entropy, tolerance)
    # A difference of two entropies is smaller than they are, and has their error.
    assert_matches(prediction.mutual_information, information, 4 * tolerance)


def test_bernoulli_has_a_probit_and_no_bridge(device):
    problem = conv_problem("bernoulli", device)
    laplace, variance = problem.fit(), problem.covariance().diagonal(dim1=1, dim2=2)
    expected = (problem.new[1] / (1 + torch.pi / 8 * variance).sqrt()).sigmoid()
    assert_matches(laplace.predict(problem.x_new, "probit").probs, expected)
    with pytest.raises(sl.SubnetlapError, match="softmax"):
        laplace.predict(problem.x_new, "bridge")


@pytest.mark.parametrize("link", ["probit", "bridge"])
def test_classic_links_match_laplace_torch(link):
    from laplace import Laplace

    problem = conv_problem.__wrapped__("classification")
    probs = problem.fit().predict(problem.x_new, link).probs
    theirs = Laplace(
        problem.model, "classification", "subnetwork", "full", subnetwork_indices=problem.indices
    )
    theirs.fit(DataLoader(TensorDataset(problem.x, problem.y), batch_size=4))
    assert_matches(probs, theirs(problem.x_new, link_approx=link))


class Shifted(nn.Module):
    """Weight 0 moves all logits together."""

    def __init__(self):
        super().__init__()
        self.shift, self.body = nn.Parameter(torch.tensor([0.4]).double()), mlp()

    def forward(self, x):
        return self.body(x) + 30 * self.shift


def test_the_default_ignores_a_common_shift_that_the_probit_sees(device):
    laplaces = [
        Problem.of(Shifted(), "classification", (4,), range(first, 52), device).fit()
        for first in (0, 1)
    ]
    x = normal(5, 4)
    shifted, plain = (each.predict(x) for each in laplaces)
    assert (shifted.variance > 50 * plain.variance).all()
    assert_summary(shifted, (plain.probs, plain.entropy, plain.mutual_information), 1e-6)
    shifted, plain = (each.predict(x, "probit") for each in laplaces)
    assert (shifted.probs - plain.probs).abs().max() > 0.1


@pytest.mark.parametrize("link", ["sobol", "mc", "sampled"])
def test_a_subnet_that_moves_one_logit(link, device):
    problem = Problem.of(mlp(), "classification", (4,), range(30, 36), device)
    assert not problem.covariance()[:, 1:].any()
    prediction = problem.fit().predict(problem.x_new, link, samples=20_000)
    assert_summary(prediction, monte_carlo(problem, 1.0), 0.015)


@pytest.mark.covering(2)
@every_structure
@pytest.mark.parametrize("link", LINKS)
def test_a_nan_row_leaves_the_others_alone(link, structure, device):
    problem = conv_problem("classification", device)
    laplace, x = problem.fit(structure), problem.x_new.clone()
    x[0] = torch.nan
    dirty, clean = (laplace.predict(each, link, samples=8) for each in (x, x[1:]))
    assert dirty.probs[0].isnan().all()
    for name in "probs", "variance", "mutual_information":
        assert_matches(getattr(dirty, name)[1:], getattr(clean, name), 1e-7)


@pytest.fixture(scope="module")
def many_classes(device):
    """A diagonal posterior over a 1,000-class layer, whose logits are then independent."""
    model = seeded(nn.Linear(3, 1000, bias=False), scale=1.5).to(device)
    x, x_new = normal(4, 3), normal(2, 3, seed=1)
    laplace = sl.fit(
        model,
        [(x, torch.arange(4))],
        "classification",
        range(3000),
        structure="diag",
        curvature="mc",
        prior_precision=3.0,
    )
    f = model(x_new.to(device)).detach().cpu()
    variance = x_new.square() @ (1 / laplace.precision().diagonal().cpu()).view(1000, 3).T
    probs = summary(f + variance.sqrt() * normal(5000, 1, 1000))[0]
    return laplace, x_new, f, variance, probs


@pytest.mark.parametrize("link, samples", [("sobol", None), ("sampled", 1000)])
def test_a_thousand_classes(many_classes, link, samples):
    laplace, x, _, variance, probs = many_classes
    prediction = laplace.predict(x, link, samples=samples, covariance=False)
    assert_matches(prediction.variance, variance, 1e-9 if link == "sobol" else 0.25)
    assert (probs * (probs / prediction.probs.cpu()).log()).sum(dim=1).max() < 0.005


def with_the_rest_as_one(draws, classes):
    """Draws (n, batch, C) -> (n, batch, k + 1)."""
    classes = classes.expand(len(draws), -1, -1)
    rest = draws.scatter(2, classes, -torch.inf).logsumexp(dim=2, keepdim=True)
    return torch.cat([draws.gather(2, classes), rest], dim=2)


def test_top_ten_of_a_thousand_classes(many_classes):
    laplace, x, f, variance, _ = many_classes
    prediction, classes = laplace.predict(x, top_k=10, samples=2**12), f.topk(10).indices
    assert torch.equal(prediction.classes.cpu(), classes)
    assert_matches(prediction.variance, variance.gather(1, classes))
    noise = variance.sqrt() * normal(2000, 1, 1000)
    draws = with_the_rest_as_one(torch.cat([f + noise, f - noise]), classes)
    probs, entropy, information = summary(draws)
    assert_relative(prediction.probs, probs[:, :10], 0.06)
    assert_relative(prediction.entropy, entropy, 0.02)
    assert_relative(prediction.mutual_information, information, 0.1)
    assert_relative(laplace.predict(x, top_k=10).probs, probs[:, :10], 0.1)


def test_few_draws_for_top_k_leave_the_fixed_points_alone(device):
    """With little variance the draws have little to correct, so two are enough."""
    problem = Problem.of(mlp(outputs=90), "classification", (4,), range(20), device, new=2)
    laplace = problem.fit(curvature="mc", prior_precision=300.0)
    top, whole = laplace.predict(problem.x_new, samples=2, top_k=3), laplace.predict(problem.x_new)
    assert_relative(top.probs, whole.probs.gather(1, top.classes), 0.01)
    many = laplace.predict(problem.x_new, samples=512, top_k=3)
    as_one = [each.probs[:, 0] / each.probs[:, 1] for each in (top, many)]
    assert_relative(*as_one, 1e-3)


@pytest.mark.parametrize("engine", ["auto", "layerwise"])
def test_top_k_of_many_classes_that_move_together(engine, device):
    """Few weights, so the other classes' share depends on the same draws as the top ones."""
    problem = Problem.of(mlp(outputs=90), "classification", (4,), range(20), device, new=2)
    laplace = problem.fit(engine=engine, curvature="mc", temperature=30.0)
    top, whole = (laplace.predict(problem.x_new, samples=2**12, top_k=k) for k in (3, None))
    assert (whole.mutual_information > 0.2).all()
    assert_relative(top.probs, whole.probs.gather(1, top.classes), 0.05)


@pytest.mark.covering(2)
@every_structure
@pytest.mark.parametrize("k", [1, 2, 4, 5])
def test_top_k_treats_the_other_classes_as_one(k, structure, device):
    problem = Problem.of(mlp(outputs=5), "classification", (4,), range(10, 65), device, new=3)
    laplace, f, covariance = problem.fit(structure), problem.new[1], problem.covariance(structure)
    prediction, classes = laplace.predict(problem.x_new, top_k=k), f.topk(k).indices
    draws = with_the_rest_as_one(gaussian_draws(f, covariance, 40_000), classes)
    _, entropy, information = summary(draws)
    assert torch.equal(prediction.classes.cpu(), classes)
    assert_matches(prediction.mean, f.gather(1, classes))
    for row, own in enumerate(classes):
        assert_matches(prediction.covariance[row], covariance[row][own][:, own])
    assert_matches(prediction.probs, laplace.predict(problem.x_new).probs.cpu().gather(1, classes))
    assert_matches(prediction.entropy, entropy, 0.015)
    assert_matches(prediction.mutual_information, information, 0.03)


@pytest.mark.parametrize(
    "likelihood, options, message",
    [
        ("classification", {"top_k": 4}, "top_k=4"),
        ("classification", {"top_k": 0}, "top_k"),
        ("regression", {"top_k": 1}, "classification"),
        ("classification", {"top_k": 1, "joint": True}, "only one"),
        ("classification", {"link": "sampled", "joint": True}, "only one"),
        ("classification", {"link": "logit"}, "sobol"),
    ],
)
def test_bad_options(likelihood, options, message, device):
    problem = conv_problem(likelihood, device)
    with pytest.raises(sl.SubnetlapError, match=message):
        problem.fit("diag").predict(problem.x_new, **options)
