"""Through `calibrate`, over repeated draws: each promise is kept, with little to spare."""

import math

import pytest
import torch

import subnetlap as sl
from tests.helpers.problems.decisions import TASKS

EXAMPLES, HELD_BACK = 1500, 500


def over_draws(task, x, draws):
    return [task.fitted.calibrate([task.draw(EXAMPLES, seed)]).predict(x) for seed in range(draws)]


def assert_near(shares, level, tested):
    """Within three standard errors, of the draws of both the calibration and the test data."""
    error = math.sqrt(level * (1 - level) * (1 / (len(shares) * HELD_BACK) + 1 / tested))
    assert (torch.stack(shares).double().mean(dim=0) - level).abs().max() < 3 * error + 0.002


def test_an_overconfident_classifier():
    task = TASKS["classes"]
    x, y = task.draw(3000, 2000)
    predictions = over_draws(task, x, 8)
    plain = predictions[0].mean.softmax(dim=1)
    wrong = plain.argmax(dim=1) != y
    assert wrong[plain.amax(dim=1) > 0.9].float().mean() > 0.12  # on its own it breaks the promise
    for level in 0.8, 0.95:
        sets = [each.prediction_set(level) for each in predictions]
        assert_near([each.gather(1, y[:, None]).float().mean() for each in sets], level, len(x))
    assert torch.stack(sets).sum(dim=2).float().mean() < 2.5
    accepted = [each.accepted(0.15) for each in predictions]
    assert sum(wrong[each].float().mean() > 0.15 for each in accepted) <= 2
    surest_first = wrong[plain.amax(dim=1).argsort(descending=True)].cumsum(dim=0)
    possible = int((surest_first <= 0.15 * torch.arange(1, len(x) + 1)).nonzero().max())
    assert torch.stack(accepted).sum(dim=1).float().mean() > 0.75 * possible
    for label in range(4):
        sets = [each.prediction_set(0.8, by_class=True)[y == label, label] for each in predictions]
        assert 0.76 < torch.stack(sets).float().mean() < 0.9
    for level in 0.05, 0.5:
        alarms = [(each.novelty_p_value <= level).float().mean() for each in predictions]
        assert_near(alarms, level, len(x))
    far = task.calibrated.predict(30 * x[:100])
    assert (far.novelty_p_value <= 0.05).float().mean() > 0.9


def test_a_set_need_not_be_empty():
    prediction = TASKS["classes"].calibrated.predict(TASKS["classes"].draw(200, 5)[0])
    sets = prediction.prediction_set(0.5)
    likeliest = torch.nn.functional.one_hot(prediction.probs.argmax(dim=1), 4).bool()
    assert not sets.any(dim=1).all()
    assert torch.equal(prediction.prediction_set(0.5, allow_empty=False), sets | likeliest)


def test_abstention_uses_every_label_and_distrusts_a_sure_answer_far_from_the_data():
    task, x = TASKS["classes"], TASKS["classes"].draw(45, 5)[0]
    y = task.model(x).argmax(dim=1)
    laplace = task.fitted.calibrate([(x, y)])
    assert laplace.predict(x).accepted(0.05).float().mean() > 0.8  # 0.95 ** 45 is just under 0.1
    assert laplace.predict(100 * x).accepted(0.05).float().mean() < 0.2
    y[0] = (y[0] + 1) % 4
    with pytest.warns(sl.SubnetlapWarning, match="labelled examples would do"):
        assert not task.fitted.calibrate([(x, y)]).predict(x).accepted(0.05).any()


@pytest.mark.parametrize(("name", "draws"), [("regression", 6), ("heteroscedastic", 2)])
def test_noise_that_is_not_gaussian(name, draws):
    task = TASKS[name]
    x, y = task.draw(3000, 2000)
    predictions = over_draws(task, x, draws)

    def coverage(prediction, level, conformal):
        low, high = prediction.interval(level, conformal=conformal)
        return ((low <= y) & (y <= high)).float().mean(dim=0)

    assert (coverage(predictions[0], 0.5, False) - 0.5).abs().max() > 0.1
    for level in 0.5, 0.95:
        assert_near([coverage(each, level, True) for each in predictions], level, len(x))
    alarms = [(each.novelty_p_value <= 0.1).float().mean() for each in predictions]
    assert_near(alarms, 0.1, len(x))


def test_sequences_with_ignored_labels():
    task = TASKS["tags"]
    x, y = task.draw(1500, 2000)
    prediction = task.fitted.calibrate([task.draw(3000, 0)]).predict(x)
    weights = (y >= 0) / (y >= 0).sum(dim=1, keepdim=True) / len(y)
    inside = prediction.prediction_set(0.9).gather(2, y.clamp(min=0)[..., None])[..., 0]
    assert (weights * inside).sum() == pytest.approx(0.9, abs=0.025)
    assert (weights * (prediction.novelty_p_value <= 0.2)).sum() == pytest.approx(0.2, abs=0.035)
    weights *= prediction.accepted(0.15)
    assert weights.sum() > 0.5
    assert (weights * (prediction.mean.argmax(dim=2) != y)).sum() < 0.15 * weights.sum()


@pytest.mark.parametrize("name", ["labels", "binary"])
def test_yes_or_no_outputs(name):
    task = TASKS[name]
    x, y = task.draw(3000, 2000)
    weighted = sl.likelihoods.Bernoulli(pos_weight=3.0)  # which the promises must not see
    laplace = sl.fit(task.model, [task.draw(200, 1)], weighted, sl.select.Trainable())
    prediction = laplace.calibrate([task.draw(4500, 0)]).predict(x)
    inside, accepted = prediction.prediction_set(0.9), prediction.accepted(0.15)
    assert ((inside * y).sum(dim=1) / y.sum(dim=1)).nanmean() == pytest.approx(0.9, abs=0.03)
    assert inside[y == 0].float().mean() < 0.6
    assert accepted.shape == ((3000, 3) if name == "labels" else (3000,))
    assert accepted.float().mean() > 0.3
    assert ((prediction.mean > 0) != y)[accepted].float().mean() < 0.15


def test_nothing_is_tuned_on_the_examples_that_back_a_promise():
    from subnetlap.decisions.held_back import held_back

    task = TASKS["classes"]
    x, y = task.draw(300, 1001)
    back = held_back(0, 300)
    other = task.fitted.calibrate([(x.where(~back[:, None], 3 * x), y.where(~back, 0))]).predict(x)
    usual = task.calibrated.predict(x)
    torch.testing.assert_close(other.probs, usual.probs)
    torch.testing.assert_close(other.novelty, usual.novelty)
    assert other.prediction_set(0.9).sum() > 1.5 * usual.prediction_set(0.9).sum()


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
@pytest.mark.parametrize("name", ["classes", "regression"])
def test_predict_repeats_the_scores_that_calibrate_kept(name, structure):
    from subnetlap.decisions.held_back import held_back

    task = TASKS[name]
    x, y = task.draw(297, 3)
    laplace = task.fit(subnet=sl.select.Trainable(), structure=structure).calibrate([(x, y)])
    x, y = x[held_back(0, 297)], y[held_back(0, 297)]
    prediction = laplace.predict(x)
    if name == "classes":
        inside = prediction.prediction_set(0.9).gather(1, y[:, None])
    else:
        low, high = prediction.interval(0.9, conformal=True)
        inside = (low <= y) & (y <= high)
    assert set(inside.sum(dim=0).tolist()) == {90}  # 0.9 · (99 + 1)
    ranks = (100 * prediction.novelty_p_value).round().sort().values
    assert set((ranks - torch.arange(2, 101)).tolist()) <= {0, 1}  # 1 within rounding of a tie
