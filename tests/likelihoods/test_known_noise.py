"""A known noise for each example."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.heads import curvature, every_structure, everything, quiet, with_prior
from tests.helpers.problems.posterior import mlp, normal
from tests.helpers.zoo.case import Net

pytestmark = quiet

MODEL, X, Y, NOISE = mlp(outputs=2), normal(7, 4), normal(7, 2, seed=1), normal(7, 2, seed=2).exp()
EACH = "per_example"


def fit(data, noise_std, **options):
    return sl.fit(MODEL, data, "regression", everything(MODEL), noise_std=noise_std, **options)


def wanted(noise, structure="full"):
    scaled = Net(lambda net, x, noise: net.model(x) / noise, model=MODEL)
    return with_prior(curvature(scaled, (X, noise), "regression", structure))


@every_structure
def test_it_weights_the_curvature(structure, tmp_path):
    fit([(X[:3], Y[:3], NOISE[:3])], EACH, structure=structure).save(tmp_path / "posterior")
    laplace = sl.load(tmp_path / "posterior", MODEL).update([(X[3:], Y[3:], NOISE[3:])])
    assert_matches(laplace.precision(), precision := wanted(NOISE, structure))
    theta = oracle.weights(MODEL, everything(MODEL))
    fits = torch.distributions.Normal(MODEL(X), NOISE).log_prob(Y).sum()
    assert_matches(laplace.log_evidence(), fits - (theta @ theta + precision.logdet()) / 2)
    typical = NOISE[:3].square().mean()
    assert_matches(laplace.predict([(X, Y, NOISE)]).noise_variance, typical.expand(7, 2))
    for tuned in laplace.tune(), laplace.tune(separately=True):
        prior = torch.as_tensor(tuned.prior_precision, dtype=torch.float64).expand(len(theta))
        noise = NOISE * tuned.noise_std / typical.sqrt()
        assert_matches(tuned.precision(), wanted(noise, structure) + (prior - 1).diag())


ONE = NOISE[:, 0]


@pytest.mark.parametrize(
    ("data", "noise_std"),
    [
        (DataLoader(TensorDataset(X, Y, ONE), 3, shuffle=True), EACH),
        (TensorDataset(X, Y, ONE), EACH),
        ([(X, (Y, ONE[:, None]))], EACH),
        ([{"input": X, "labels": Y, "noise_std": ONE}], EACH),
        (DataLoader(TensorDataset(X, Y), 3), ONE.numpy()),
        (iter([(X[:2], Y[:2]), (X[2:], Y[2:])]), ONE[:, None].expand(7, 2)),
    ],
)
def test_its_forms(data, noise_std):
    assert_matches(fit(data, noise_std).precision(), wanted(ONE[:, None]))


@pytest.mark.parametrize(
    ("data", "noise_std", "words"),
    [
        (DataLoader(TensorDataset(X, Y), 3, shuffle=True), ONE, "changes their order"),
        (iter([(X, Y)]), ONE[:5], "number of examples, more"),
        (iter([(X[:5], Y[:5])]), ONE, "number of examples, 5"),
        ([(X, Y)], EACH, "Batch 0 has no noise"),
        ([(X, Y, 0 * ONE)], EACH, "positive and finite, unlike in batch 0, row 0"),
        ([(X, Y, X.abs())], EACH, "one value for each example"),
        ([(X, Y, ONE)], 1.0, "per_example"),
        ([(X, Y)], "known", "per_example"),
    ],
)
def test_mistakes(data, noise_std, words):
    with pytest.raises(sl.SubnetlapError, match=words):
        fit(data, noise_std)
