"""NaN among real targets adds nothing, and NaN inputs pass if the model handles them."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.problems.labelled import dense, normal
from tests.helpers.zoo.case import Net


def with_gaps(values, share=0.3):
    draws = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    return values.masked_fill(draws < share, math.nan)


def tasks(examples=9, likelihood="regression", outputs=3):
    p = dense(likelihood, outputs=outputs, examples=examples, size=None)
    p.y = with_gaps(p.y[:, :3])
    p.y[4] = math.nan
    return p


@pytest.mark.parametrize("structure", ["full", "gram"])
def test_a_fit_and_an_update_count_the_known_targets_alone(structure):
    p = tasks()
    J, f = p.jacobian
    known = ~p.y.isnan()
    rows, outputs, targets = J[known][:, None], f[known][:, None], p.y[known][:, None]
    first = p.fit((p.x[:4], p.y[:4]), structure=structure, noise_std=2.0)
    laplace = first.update((p.x[4:], p.y[4:]))
    oracle.assert_matches(laplace.precision(), oracle.ggn(rows, outputs, "regression", 2) + p.eye)
    evidence = oracle.log_evidence(rows, outputs, targets, p.theta, "regression", noise_std=2.0)
    oracle.assert_matches(laplace.log_evidence(), evidence)


def test_a_moved_mean_follows_the_known_targets_alone():
    p = tasks()
    J, f = p.jacobian
    known = ~p.y[4:].isnan()
    moved = p.fit((p.x[:4], p.y[:4])).update((p.x[4:], p.y[4:]), move_mean=True)
    step = torch.linalg.solve(moved.precision(), J[4:][known].T @ (p.y - f)[4:][known])
    oracle.assert_matches(moved.predict(p.x).mean, f + J @ step)


def test_a_missing_target_takes_its_log_variance_with_it():
    p = tasks(likelihood="heteroscedastic", outputs=6)
    J, f = p.jacobian
    known = ~p.y.isnan()
    of_means = J[:, :3][known] * (-f[:, 3:][known, None] / 2).exp()
    rows = torch.cat([of_means, J[:, 3:][known] / 2**0.5])
    oracle.assert_matches(p.fit().precision(), rows.T @ rows + p.eye)


def test_heads_may_each_lack_targets():
    p = tasks()
    model = Net(lambda m, x: m.net(x).unbind(dim=1), net=p.model)
    heads = sl.fit(model, [(p.x, p.y.unbind(dim=1))], ("regression",) * 3, p.indices)
    oracle.assert_matches(heads.precision(), p.fit().precision())
    oracle.assert_matches(heads.log_evidence(), p.fit().log_evidence())


@pytest.mark.filterwarnings("ignore:The best prior")
@pytest.mark.parametrize("on_data", [False, True])
def test_each_noise_is_tuned_on_its_own_number_of_targets(on_data, tmp_path):
    p = dense("regression", examples=600, size=4)
    noise = torch.tensor([0.1, 1.0, 3.0])
    p.y = p.model(p.x).detach() + noise * normal(600, 3)
    p.y[:, 1] = with_gaps(p.y[:, 1], share=0.8)
    p.fit((p.x, p.y)).save(tmp_path / "tasks.safetensors")
    laplace = sl.load(tmp_path / "tasks.safetensors", p.model)
    tuned = laplace.tune((p.x, p.y) if on_data else None, separately=True, bounds=(1e3, 1e12))
    residuals = (p.y - p.model(p.x).detach()).square().nanmean(dim=0).sqrt()
    assert torch.allclose(tuned.noise_std, residuals, rtol=0.03)


@pytest.mark.parametrize(("likelihood", "outputs"), [("regression", 3), ("heteroscedastic", 6)])
def test_calibration_and_scores_leave_missing_targets_out(likelihood, outputs):
    p = dense(likelihood, outputs=outputs, examples=900, size=5)
    p.y = with_gaps(p.model(p.x).detach()[:, :3] + normal(900, 3), share=0.5)
    train, validation, (x, y) = zip(p.x.chunk(3), p.y.chunk(3), strict=True)
    laplace = p.fit(train).calibrate(validation)
    prediction = laplace.predict(x)
    known = ~y.isnan()
    predictive = Normal(prediction.target_mean[known], prediction.total_variance[known].sqrt())
    nll = -float(predictive.log_prob(y[known]).mean())
    assert sl.metrics.nll(prediction, y) == pytest.approx(nll)
    assert laplace.evaluate((x, y)).scores["nll"]["laplace"].value == pytest.approx(nll)
    assert float(prediction.total_variance.median()) == pytest.approx(1, rel=0.35)
    assert sl.metrics.interval_coverage(prediction, y, 0.8) == pytest.approx(0.8, abs=0.08)
    low, high = prediction.interval(0.8, conformal=True)
    assert float(((low <= y) & (y <= high))[known].double().mean()) == pytest.approx(0.8, abs=0.1)


def test_nan_that_can_only_be_a_fault_is_refused():
    p = tasks()
    nothing = p.x, p.y * math.nan
    for call in p.fit, p.fit().update, p.fit().tune:
        with refused("Every target is NaN"):
            call(nothing)
    with refused("Every target is NaN"):
        sl.metrics.nll(p.fit().predict(p.x), nothing[1])
    with refused("nan", "batch 0, row 0", "missing target only"):
        p.fit(nothing, likelihood="classification")


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_a_model_that_fills_its_gaps_gives_the_numbers_of_filled_inputs(structure):
    p = dense(examples=60, size=None)
    x = with_gaps(p.x)
    x[:, 0] = math.nan  # so that no example is without one
    filling = Net(lambda m, x: m.net(x.nan_to_num()), net=nn.Sequential(*p.model))

    def answer(model, x):
        laplace = sl.fit(model, (x[:30], p.y[:30]), "classification", structure=structure)
        return laplace.calibrate((x[30:], p.y[30:])).predict(x)

    found, expected = answer(filling, x), answer(p.model, x.nan_to_num())
    oracle.assert_matches(found.probs, expected.probs, 1e-6)
    oracle.assert_matches(found.novelty, expected.novelty, 1e-6)
