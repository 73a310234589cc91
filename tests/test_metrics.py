import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score
from torch import nn

import subnetlap as sl
from subnetlap import metrics

CLASS_METRICS = [metrics.nll, metrics.brier, metrics.calibration_error]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def predicted(likelihood, model, x, y, **options):
    laplace = sl.fit(model, [(x, y)], likelihood, sl.Subnet.whole(model))
    return laplace.predict(x, **options)


def binned_gap(confidence, correct, bins=15):
    which = np.minimum((confidence * bins).astype(int), bins - 1)
    return sum(abs((confidence - correct)[which == b].sum()) for b in range(bins)) / len(which)


def test_class_metrics_match_their_definitions():
    probs, y = (3 * torch.randn(300, 4)).double().softmax(dim=1), torch.randint(4, (300,))
    confidence, guess = probs.max(dim=1)
    expected = [
        log_loss(y, probs),
        float((probs - F.one_hot(y)).square().sum(dim=1).mean()),
        binned_gap(confidence.numpy(), (guess == y).numpy()),
    ]
    for targets in (y, y[:, None], y.tolist(), F.one_hot(y)):
        found = [metric(probs.numpy(), targets) for metric in CLASS_METRICS]
        assert found == pytest.approx(expected, abs=1e-6)
        assert all(type(value) is float for value in found)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("metric", CLASS_METRICS)
def test_positions_are_pooled_and_ignored_labels_left_out(metric, axis):
    probs, y = torch.randn(20, 4, 4).softmax(dim=axis), torch.randint(4, (20, 4))
    y[::3, 1:] = -100
    rows = probs.movedim(axis, -1)[y >= 0]
    assert metric(probs, y) == pytest.approx(metric(rows, y[y >= 0]))


def test_soft_labels_give_the_cross_entropy():
    logits, shares = torch.randn(9, 3), torch.randn(9, 3).softmax(dim=1)
    assert metrics.nll(logits.softmax(1), shares) == pytest.approx(F.cross_entropy(logits, shares))


def test_bernoulli_predictions_score_each_output():
    x, y = torch.randn(50, 3), torch.randint(2, (50, 2)).float()
    y[0, 0] = -100
    prediction = predicted("bernoulli", nn.Linear(3, 2), x, y)
    p, hit = prediction.probs[y >= 0].double().numpy(), y[y >= 0].numpy()
    gap = binned_gap(np.maximum(p, 1 - p), (p > 0.5) == hit)
    for given in (prediction, prediction.probs):
        found = [metric(given, y) for metric in CLASS_METRICS]
        assert found == pytest.approx([log_loss(hit, p), brier_score_loss(hit, p), gap], abs=1e-6)


def test_probabilities_at_the_ends_are_neither_squashed_nor_infinite():
    probs, y = torch.tensor([[1 + 1e-7, 0], [0.95, 0.05]]), [1, 0]
    assert metrics.calibration_error(probs, y) == pytest.approx(0.475)
    assert 40 < metrics.nll(probs, y) < 50
    assert 15 < metrics.nll(torch.ones(1), [0]) < 18


def test_top_k_predictions_have_a_calibration_error_but_no_nll():
    x, y, model = torch.randn(60, 3), torch.randint(5, (60,)), nn.Linear(3, 5)
    top = predicted("classification", model, x, y, top_k=2)
    gap = binned_gap(top.probs[:, 0].numpy(), (top.classes[:, 0] == y).numpy())
    assert metrics.calibration_error(top, y) == pytest.approx(gap, abs=1e-6)
    with pytest.raises(sl.SubnetlapError, match="top_k"):
        metrics.nll(top, y)


@pytest.mark.parametrize(("likelihood", "outputs"), [("regression", 1), ("heteroscedastic", 2)])
def test_gaussian_nll_and_coverage(likelihood, outputs):
    x, y = torch.randn(80, 3), 2 * torch.randn(80)
    prediction = predicted(likelihood, nn.Linear(3, outputs), x, y)
    normal = stats.norm(prediction.mean[:, 0], prediction.total_variance[:, 0].sqrt())
    assert metrics.nll(prediction, y) == pytest.approx(-normal.logpdf(y).mean(), rel=1e-5)
    inside = abs(normal.cdf(y) - 0.5) <= 0.4
    assert metrics.interval_coverage(prediction, y, 0.8) == pytest.approx(inside.mean())
    with pytest.raises(sl.SubnetlapError, match="broadcast"):
        metrics.nll(prediction, y[:1])
    with pytest.raises(sl.SubnetlapError, match="classification"):
        metrics.brier(prediction, y)


@pytest.mark.parametrize("offset", [0, 100, -1000])
def test_auroc_keeps_ties_and_ignores_the_scale(offset):
    inside, outside = torch.randint(9, (70,)) + offset, torch.randint(3, 12, (40,)) + offset
    expected = roc_auc_score([0] * 70 + [1] * 40, torch.cat([inside, outside]))
    assert metrics.ood_auroc(inside, outside) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("probs", "targets", "message"),
    [
        ([[0.5, 0.5]] * 3, [0], "broadcast"),
        ([0.1, 0.2, 0.3], [[0, 1, 1]], "broadcast"),
        ([[2.0, -1.0]], [0], "logits"),
        ([[0.2, 0.3]], [0], "sum to 1"),
        ([[0.5, 0.5]], [2], "Label 2"),
        ([[0.5, 0.5]], [0.5], "Label 0.5"),
        ([[0.5, 0.5]], [-100], "nothing to score"),
        ([[float("nan"), 0.5]], [0], "NaN"),
        ([0.5], [2], "0..1"),
        ([], [], "empty"),
        (None, [0], "tensor or array"),
    ],
)
def test_bad_input_is_refused(probs, targets, message):
    for metric in CLASS_METRICS:
        with pytest.raises(sl.SubnetlapError, match=message):
            metric(probs, targets)


def test_scores_and_intervals_of_the_wrong_kind_are_refused():
    with pytest.raises(sl.SubnetlapError, match="one score for each example"):
        metrics.ood_auroc(torch.rand(4, 3), torch.rand(4))
    with pytest.raises(sl.SubnetlapError, match="regression"):
        metrics.interval_coverage(torch.rand(4), torch.rand(4))
