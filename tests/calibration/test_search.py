"""The search reads a bounded stand-in for the data, and finds what all of the data would give."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.calibration.positions import Positions, for_search
from subnetlap.calibration.search import Search
from subnetlap.likelihoods.categorical import CategoricalLikelihood
from subnetlap.likelihoods.links.adjustment import Adjustment
from subnetlap.likelihoods.links.quadrature import Quadrature
from tests.helpers.problems.labelled import dense
from tests.helpers.second_device import FIRST, Meter
from tests.helpers.second_device.comparing import moved
from tests.helpers.zoo import seeded

SCALES = 0.3, 0.5, 0.8


def labelled_logits(count, classes, smoothing):
    """Twice as confident as they should be."""
    logits = 5 * torch.randn(count, classes, dtype=torch.float64)
    labels = torch.multinomial((logits / 2).softmax(dim=1), 1)[:, 0]
    if smoothing:
        labels = (1 - smoothing) * F.one_hot(labels, classes).double() + smoothing / classes
    return logits, labels


def as_positions(logits, labels):
    spreads = logits.new_zeros(len(logits), 1, 1, 1, 1)
    rows = torch.arange(len(logits))
    return Positions(CategoricalLikelihood(), logits[:, None], labels[:, None], spreads, rows)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("count", "widths"), [(30_000, [10]), (2500, [300]), (50, [10_000]), (200, [7, 60, 200])]
)
def test_the_stand_in_is_small_and_has_the_nll_of_all_positions(count, widths, smoothing):
    with seeded(0):
        data = [labelled_logits(count, classes, smoothing) for classes in widths]
    (part,) = for_search([as_positions(*pair) for pair in data])
    assert part.f.numel() < 66_000
    none = part.f.new_zeros(len(part.f), 1, 1)
    for scale in SCALES:
        total = part.likelihood.link.calibrated_log_prob(
            part.f, none[..., None], none, Adjustment(scale), part.y, Quadrature(torch.float64)
        )
        wanted = sum(F.cross_entropy(scale * logits, labels) for logits, labels in data) / len(data)
        assert float(-total / len(part.f)) == pytest.approx(float(wanted), abs=0.01)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_a_few_ridges_give_the_choice_that_all_would(likelihood, monkeypatch):
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
        x = 3 * torch.randn(340, 4, dtype=torch.float64)
        y = 4 * model(x).detach() + torch.randn(340, 3)
    y = y.argmax(dim=1) if likelihood == "classification" else y
    laplace = sl.fit(model, [(x[:40], y[:40])], likelihood, structure="full")
    tried = []
    widest = Search.widest

    def counting(search, tolerance):
        choice = widest(search, tolerance)
        tried.append(len(search._at_ridge))
        return choice

    monkeypatch.setattr(Search, "widest", counting)
    quick = laplace.calibrate([(x[40:], y[40:])], tolerance=0.02)
    monkeypatch.setattr("subnetlap.calibration.search._STRIDE", 1)
    thorough = laplace.calibrate([(x[40:], y[40:])], tolerance=0.02)
    assert quick.prior_precision == thorough.prior_precision
    assert tried[0] <= 19 < max(tried)


@pytest.mark.second_device
def test_the_search_does_not_launch_kernels_on_the_device():
    p = moved(dense(examples=90), FIRST)
    laplace = p.fit(structure="diag")
    with Meter() as meter:
        laplace.calibrate([(p.x, p.y)])
    assert meter.kernels.total() < 2500
    assert meter.waits.total() < 200, meter.waits  # there would be one for each NLL
