"""Wide Linear layers with many classes, for which fit and predict use a closed form."""

import pytest
import torch
from torch import nn

from tests.helpers import oracle
from tests.helpers.problems.labelled import normal, problem

FEATURES, CLASSES = 33, 26
HEAD = 3 * FEATURES + FEATURES  # the first index of the head's weight
BIAS = HEAD + FEATURES * CLASSES

SUBNETS = {
    "weight": lambda: torch.arange(HEAD, BIAS),
    "weight and bias": lambda: torch.arange(HEAD, BIAS + CLASSES),
    "with earlier weights": lambda: torch.cat(
        [torch.arange(1, HEAD, 7), torch.arange(HEAD, BIAS + 3)]
    ),
    "reversed": lambda: torch.arange(HEAD - 5, BIAS + 3).flip(0),
}


def wide(device, likelihood="classification", **options):
    def make():
        return nn.Sequential(nn.Linear(3, FEATURES), nn.Tanh(), nn.Linear(FEATURES, CLASSES))

    return problem(make, (3,), likelihood, device, examples=3, **options)


def assert_exact(p, laplace, prior=1.0, tolerance=1e-9):
    precision = p.precision() + (prior - 1) * p.eye
    rows = p.jacobian[0].flatten(0, 1)
    joint = (rows @ torch.linalg.solve(precision, rows.T)).view(*p.jacobian[1].shape * 2)
    prediction = laplace.predict(p.x, joint=True)
    oracle.assert_matches(laplace.precision(), precision, tolerance)
    oracle.assert_matches(prediction.joint_covariance, joint, tolerance)
    oracle.assert_matches(prediction.covariance, torch.einsum("bibj->bij", joint), tolerance)


@pytest.mark.parametrize("subnet", SUBNETS)
def test_the_closed_form_matches_the_oracle(device, subnet):
    p = wide(device)
    p.indices = SUBNETS[subnet]()
    prior = normal(len(p.indices)).exp()
    assert_exact(p, p.fit(structure="full", prior_precision=prior), prior)


def test_factored_rows_in_data_space(device):
    p = wide(device)
    p.indices = SUBNETS["with earlier weights"]()
    assert_exact(p, p.fit(structure="gram", prior_precision=0.5), 0.5)


def test_regression_in_float32(device):
    p = wide(device, "regression", dtype=torch.float32)
    p.indices = SUBNETS["weight and bias"]()
    assert_exact(p, p.fit(structure="full"), tolerance=1e-4)


def test_two_wide_layers_in_pieces(device):
    def make():
        return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))

    p = problem(make, (32,), "classification", device, examples=3)
    assert_exact(p, p.fit(structure="full"))
    oracle.assert_matches(p.fit(structure="full", memory_limit=120_000).precision(), p.precision())
