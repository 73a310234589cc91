"""What `adapt` finds and corrects, against Bayes' rule for Gaussian classes."""

import numpy as np
import pandas as pd
import pytest
import torch

import subnetlap as sl
from subnetlap.adaptation.baseline import Baseline
from tests.helpers.problems.gaussian_classes import (
    CENTRES,
    best_model,
    calibrated,
    draw,
    true_probs,
)

SKEWED = [0.75, 0.2, 0.05]
DRIFT = torch.tensor([1.5, 0, 0, 3, 3, 3])  # towards class 0, and far along what no class uses


def nll(laplace, x, y):
    return sl.metrics.nll(laplace.predict(x).probs, y)


def accuracy(x, y):
    return float((best_model()(x).argmax(dim=1) == y).float().mean())


@pytest.mark.parametrize("given", [None, SKEWED])
def test_new_shares_give_bayes_rule(given):
    adapted = calibrated().adapt(draw(800, SKEWED, seed=3)[0], given)
    x, y = draw(3000, SKEWED, seed=4)
    best = sl.metrics.nll(true_probs(x, SKEWED), y)
    assert nll(adapted, x, y) < 1.15 * best < 0.8 * nll(calibrated(), x, y)
    assert adapted.shift.class_shares.tolist() == pytest.approx(SKEWED, abs=0.05)
    assert adapted.shift.accuracy == pytest.approx(accuracy(x, y), abs=0.04)
    assert adapted.shift.p_value < 1e-6
    assert torch.equal(adapted.predict(x[:9]).mean, best_model()(x[:9]))


def test_a_drift_with_the_same_shares_is_corrected():
    adapted = calibrated().adapt(draw(800, seed=3)[0] + DRIFT, "same")
    x, y = draw(3000, seed=4)
    logits = best_model()(x + DRIFT)
    by_scale = [sl.metrics.nll((logits * tenths / 10).softmax(dim=1), y) for tenths in range(1, 11)]
    assert nll(adapted, x + DRIFT, y) < 1.02 * min(by_scale) < nll(calibrated(), x + DRIFT, y)
    guesses = adapted.predict(x + DRIFT).probs.argmax(dim=1)
    assert (guesses == y).float().mean() > accuracy(x + DRIFT, y) + 0.1
    assert adapted.shift.accuracy == pytest.approx(accuracy(x + DRIFT, y), abs=0.12)


def test_a_drift_is_not_taken_for_new_shares():
    x = draw(400, seed=3)[0] + DRIFT
    adapted = calibrated().adapt(x)
    assert torch.equal(adapted.predict(x).probs, calibrated().predict(x).probs)
    assert "Corrected nothing" in str(adapted.shift)


@pytest.mark.parametrize("given", [None, "same"])
def test_no_shift_costs_next_to_nothing(given):
    adapted = calibrated().adapt(draw(400, seed=3)[0], given)
    x, y = draw(3000, seed=4)
    assert nll(adapted, x, y) < 1.015 * nll(calibrated(), x, y)
    assert adapted.shift.p_value > 0.05


def test_shares_that_are_plainly_wrong_get_a_warning():
    with pytest.warns(sl.SubnetlapWarning, match="class_shares=None"):
        calibrated().adapt(draw(400, SKEWED, seed=3)[0], "same")


@pytest.mark.filterwarnings("ignore:Class 0 has a mean probability")
def test_new_shares_get_a_warning_if_the_link_lacks_the_old_ones(recwarn):
    laplace = sl.fit(best_model(), [draw(60, seed=1)], "classification")
    validation, x = [draw(400, SKEWED, seed=2)], draw(100, seed=3)[0]
    laplace.calibrate(validation, bias=True).adapt(x, [1, 1, 1])
    assert not recwarn
    with pytest.warns(sl.SubnetlapWarning, match="bias for new shares"):
        laplace.calibrate(validation).adapt(x, [1, 1, 1])


def test_new_shares_of_too_many_classes_get_a_warning():
    data = [(draw(60)[0], torch.arange(60) % 20)]
    laplace = sl.fit(best_model(torch.eye(20, 6)), data, "classification").calibrate(data)
    with pytest.warns(sl.SubnetlapWarning, match="It takes 100 of each"):
        laplace.adapt(draw(60, seed=3)[0], [1] * 20)


def test_each_adaptation_starts_from_the_calibration():
    x = draw(200, SKEWED, seed=3)[0]
    twice = calibrated().adapt(x + DRIFT, SKEWED).adapt(x)
    assert torch.equal(twice.predict(x).probs, calibrated().adapt(x).predict(x).probs)


def test_the_forms_of_shares_and_of_inputs_agree():
    x, y = draw(120, SKEWED, seed=3)
    expected = calibrated().adapt(x, [0.25, 0.75, 0]).predict(x).probs
    assert expected[:, 2].mean() < 0.02
    counts = pd.Series([1, 1, 1, 0]).value_counts()  # in the order of their size
    batches = zip(x.split(50), y.split(50), strict=True)  # which can be read only once
    for inputs, given in (batches, counts), (x.numpy(), {1: 0.75, 0: 0.25}):
        torch.testing.assert_close(calibrated().adapt(inputs, given).predict(x).probs, expected)


def test_one_logit_has_its_shares_by_label():
    model = best_model(CENTRES[1:2] - CENTRES[:1])
    train, validation = (draw(count, (1, 1), seed=count) for count in (200, 600))
    laplace = sl.fit(model, [(train[0], train[1].float())], "bernoulli")
    laplace = laplace.calibrate([(validation[0], validation[1].float())])
    x, _ = draw(800, (0.9, 0.1), seed=3)
    for given in None, (0.9, 0.1):
        adapted = laplace.adapt(x, given)
        assert adapted.shift.class_shares.tolist() == pytest.approx([0.9, 0.1], abs=0.04)
        errors = adapted.predict(x).probs[:, 0] - true_probs(x, (0.9, 0.1))[:, 1]
        assert errors.abs().mean() < 0.04


def test_standard_errors_are_like_the_spread_between_samples():
    reports = [calibrated().adapt(draw(100, SKEWED, seed=seed)[0]).shift for seed in range(10, 22)]
    spreads = np.std([[r.accuracy, *r.class_shares] for r in reports], axis=0, ddof=1)
    errors = np.mean([[r.accuracy_error, *r.class_shares_error] for r in reports], axis=0)
    assert (errors > 0.6 * spreads).all() and (errors < 2.2 * spreads).all()


@pytest.mark.parametrize("classes", [2, 10, 300])
def test_the_p_value_keeps_its_level_with_little_calibration_data(classes):
    draws = np.random.default_rng(0)
    shares = draws.dirichlet(np.ones(classes))

    def sample(count):
        guesses = draws.choice(classes, count, p=shares)
        return guesses, draws.gumbel(size=(count, 3)) + guesses[:, None] % 2

    p_values = []
    for _ in range(200):
        guesses, traits = sample(60)
        baseline = Baseline(guesses, guesses, np.ones(60), traits, shares)
        p_values.append(baseline.p_value(*sample(400)))
    assert 0.02 < np.mean(np.array(p_values) <= 0.1) < 0.14


def test_the_report_prints_what_was_found_and_done():
    adapted = calibrated().adapt(draw(400, SKEWED, seed=3)[0])
    report = adapted.shift
    text = str(report)
    assert f"{report.accuracy:.3f} ± {report.accuracy_error:.3f}" in text
    assert f"{report.calibration_shares[2]:.3f}  {report.class_shares[2]:.3f} ±" in text
    assert "bias" in text and "adapted to 400 inputs" in repr(adapted)
    assert calibrated().shift is None
