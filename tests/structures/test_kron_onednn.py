"""Wide eigenbases through oneDNN, whichever processor runs the tests."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.cpu import products
from tests.helpers.checks import count_calls
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import normal, seeded

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(products, "onednn_is_quicker", lambda: True)
    return count_calls(monkeypatch, products, "onednn_linear")


def test_a_float32_posterior_matches_the_float64_one_with_its_gradients(calls):
    wide = nn.Linear(256, 512)
    model = seeded(nn.Sequential(nn.Linear(2, 256), nn.Tanh(), wide, nn.Linear(512, 3)), 0.05)
    x, y, results = normal(70, 2), torch.arange(70) % 3, []
    for dtype in torch.float64, torch.float32:
        laplace = sl.fit(model.to(dtype), (x.to(dtype), y), "classification", structure="kron")
        fitting, query = len(calls), x.to(dtype, copy=True).requires_grad_()
        variance = laplace.predict(x.to(dtype)).variance
        assert (0 < fitting < len(calls)) == (dtype == torch.float32)
        laplace.predict(query, differentiable=True).variance.sum().backward()
        results.append((variance, query.grad))
    for wanted, found in zip(*results, strict=True):
        assert_matches(found, wanted, 1e-3)
