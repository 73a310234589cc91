"""Binary and multi-label outputs against autograd's Hessian of torch's own loss."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.likelihoods import Bernoulli
from tests.helpers import oracle
from tests.helpers.likelihood_oracle import assert_all_curvatures
from tests.helpers.problems.labelled import dense, normal, problem


def binary_cross_entropy(y, pos_weight=None):
    y = y.cpu().double()
    options = {"weight": (y != -100).double(), "pos_weight": pos_weight, "reduction": "sum"}
    return lambda f: F.binary_cross_entropy_with_logits(f, y.clamp(min=0), **options)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool])
def test_hard_labels(device, outputs, dtype):
    p = dense("bernoulli", device, outputs=outputs)
    p.y = p.y.to(dtype)
    assert_all_curvatures(p, binary_cross_entropy(p.y))


@pytest.mark.parametrize("pos_weight", [[2.5], [0.5, 4.0, 1.0]], ids=str)
def test_pos_weight_with_soft_and_ignored_labels(device, pos_weight):
    p = dense("bernoulli", device)
    p.y = normal(9, 3).sigmoid()
    p.y[2, 1] = -100
    nll = binary_cross_entropy(p.y, torch.tensor(pos_weight, dtype=torch.float64))
    assert_all_curvatures(p, nll, likelihood=Bernoulli(pos_weight))


def test_a_mask_for_each_image(device):
    p = problem(lambda: nn.Conv2d(2, 1, 2), (2, 3, 4), "bernoulli", device, examples=3)
    nll = binary_cross_entropy(p.y)
    p.y = p.y.squeeze(1)
    assert_all_curvatures(p, nll)


def test_probabilities_match_quadrature(device):
    p = dense("bernoulli", device)
    prediction = p.fit().predict(p.x)
    nodes, masses = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(40))
    logits = prediction.mean.cpu()[..., None] + prediction.variance.cpu().sqrt()[..., None] * nodes
    oracle.assert_matches(prediction.probs, logits.sigmoid() @ masses / masses.sum(), 1e-3)


def test_a_pos_weight_of_the_wrong_length_is_refused():
    with pytest.raises(sl.SubnetlapError, match="pos_weight has 2 entries"):
        dense("bernoulli").fit(likelihood=Bernoulli([1, 2]))
