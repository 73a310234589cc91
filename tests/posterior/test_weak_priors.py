"""Priors so weak that rounding in the curvature rivals them, against an SVD of the rows."""

import math

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.posterior import (
    assert_relative,
    every_structure,
    normal,
    seeded,
    shuffled,
)

PRIOR = 1e-6


class Exact:
    """The posterior for `rows` (n, S), by sums of positive terms alone."""

    def __init__(self, rows, structure):
        rows, size = rows.double(), rows.shape[1]
        if structure == "diag":
            self.values, self.basis = rows.square().sum(dim=0), torch.eye(size).double()
        else:
            _, singular, self.basis = torch.linalg.svd(rows)
            self.values = nn.functional.pad(singular.square(), (0, size - len(singular)))

    def joint(self, J):
        root = J.double() @ self.basis.T / (self.values + PRIOR).sqrt()
        return root @ root.T

    def log_det_ratio(self):
        return (self.values / PRIOR).log1p().sum()


def linear_case(structure, dtype, device, rows="few"):
    x = (1000 * normal(80 if rows == "many" else 8, 50)).to(dtype)
    x = torch.cat([x, x[:3]]) if rows == "repeated" else x
    model = seeded(nn.Linear(50, 1, bias=False), scale=1e-3).to(device, dtype)
    y = model(x.to(device)).detach().cpu()
    laplace = sl.fit(
        model, [(x, y)], "regression", range(50), structure=structure, prior_precision=PRIOR
    )
    return laplace, model, x, Exact(x, structure)


@every_structure
@pytest.mark.parametrize("rows", ["few", "repeated", "many"])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.float64, 1e-9)])
def test_large_inputs(structure, rows, dtype, tolerance, device):
    laplace, model, x, exact = linear_case(structure, dtype, device, rows)
    # At a training input the variance is 13 orders of magnitude below the prior's.
    for inputs in x[:8], torch.cat([x[:2], (1000 * normal(3, 50, seed=1)).to(dtype)]):
        expected, prediction = exact.joint(inputs), laplace.predict(inputs, joint=True)
        assert_relative(prediction.variance[:, 0], expected.diagonal(), tolerance)
        joint = prediction.joint_covariance.view(expected.shape).cpu()
        assert_relative(joint.diagonal(), expected.diagonal(), tolerance)
        deviations = expected.diagonal().sqrt()
        scale = deviations * deviations[:, None]
        oracle.assert_matches(joint / scale, expected / scale, max(tolerance, 1e-7))
    penalty = PRIOR * oracle.weights(model, range(50)).square().sum() + exact.log_det_ratio()
    evidence = -(len(x) * math.log(2 * math.pi) + penalty) / 2
    oracle.assert_matches(laplace.log_evidence(), evidence, tolerance)


@every_structure
@pytest.mark.parametrize("rows", ["few", "repeated", "many"])
def test_samples_respect_the_directions_that_the_data_pins_down(structure, rows, device):
    laplace, model, x, exact = linear_case(structure, torch.float64, device, rows)
    inputs = torch.cat([x[:4], 1000 * normal(2, 50, seed=1)])
    offsets = laplace.sample(4000, seed=0).cpu() - oracle.weights(model, range(50))
    variances = (offsets @ inputs.T).square().mean(dim=0)
    assert_relative(variances, exact.joint(inputs).diagonal(), 0.1)


@every_structure
def test_a_logit_gap_of_110(structure, device):
    model = seeded(nn.Linear(4, 3)).float().to(device)
    model.bias.data[0] += 110
    x, y, indices = normal(8, 4).float(), torch.arange(8) % 3, shuffled(model)
    laplace = sl.fit(
        model, [(x, y)], "classification", indices, structure=structure, prior_precision=PRIOR
    )
    J, f = oracle.jacobian(model, x, indices)
    prediction = laplace.predict(x)
    oracle.assert_matches(prediction.covariance, J @ J.mT / PRIOR, 1e-4)  # the data says nothing
    theta = oracle.weights(model, indices)
    evidence = oracle.log_evidence(J, f, y, theta, "classification", PRIOR)
    oracle.assert_matches(laplace.log_evidence(), evidence, 1e-4)
    oracle.assert_matches(prediction.probs.sum(dim=1), torch.ones(8), 1e-5)
    assert prediction.mutual_information.isfinite().all()


@pytest.mark.parametrize("structure", ["full", "gram"])
def test_probabilities_where_only_the_common_shift_is_unconstrained(structure, device):
    # The data pins down differences of logits, under a common variance 13 orders larger.
    model = seeded(nn.Linear(25, 2, bias=False), scale=2e-4).float().to(device)
    x, y = (1000 * normal(8, 25)).float(), torch.arange(8) % 2
    laplace = sl.fit(
        model, [(x, y)], "classification", range(50), structure=structure, prior_precision=PRIOR
    )
    J, f = oracle.jacobian(model, x, range(50))
    differences, gaps = J[:, 0] - J[:, 1], f[:, 0] - f[:, 1]
    rows = differences * (gaps.sigmoid() * (-gaps).sigmoid()).sqrt()[:, None]
    deviations = Exact(rows, structure).joint(differences).diagonal().sqrt()
    points = torch.special.ndtri((torch.arange(4000).double() + 0.5) / 4000)
    expected = (gaps[:, None] + deviations[:, None] * points).sigmoid().mean(dim=1)
    oracle.assert_matches(laplace.predict(x).probs[:, 0], expected, 5e-3)
