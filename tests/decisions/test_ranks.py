"""The guarantees alone, from made-up predictions, where many draws cost little."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import subnetlap as sl
from subnetlap.decisions import held_back as module
from subnetlap.decisions.abstention import lowest_safe_log_odds
from subnetlap.decisions.held_back import HeldBackScores, held_back
from subnetlap.likelihoods.public import folded
from subnetlap.model.layout import OutputLayout
from tests.helpers.problems.decisions import labels_from

QUICK = settings(max_examples=25, deadline=None, derandomize=True)


def backed_by(*groups, likelihood=None, axis=-1):
    """Groups (fields, folded targets) -> a function from fields to a `Prediction`."""
    scores = HeldBackScores(folded(likelihood or sl.likelihoods.Categorical()))
    for fields, y in groups:
        first = next(iter(fields.values()))
        place = axis % first.ndim if "probs" in fields else None
        scores.add(fields, y, OutputLayout(tuple(first.shape[1:]), place))
    guarantees = scores.finish()
    return lambda **fields: sl.Prediction(fields, guarantees)


def real(y):
    fields = {"target_mean": torch.zeros_like(y), "total_variance": torch.ones_like(y)}
    return fields, torch.stack([y, torch.ones_like(y)], dim=2).double()


def reach(groups, level, outputs):
    predict = backed_by(*map(real, groups), likelihood=sl.likelihoods.Gaussian())
    return predict(**real(torch.zeros(1, outputs))[0]).interval(level, conformal=True)[1][0]


@QUICK
@given(st.integers(0, 100), st.integers(0, 50))
def test_one_of_each_three_is_held_back_however_the_data_is_cut(start, count):
    whole = held_back(0, 150)
    assert whole.view(-1, 3).sum(dim=1).tolist() == [1] * 50
    assert whole.view(-1, 3).sum(dim=0).min() > 8  # so labels with a period of three are split too
    assert torch.equal(held_back(start, count), whole[start : start + count])


@QUICK
@given(st.integers(2, 40), st.sampled_from([0.5, 0.6, 0.8, 0.9, 0.95]), st.integers(0, 99))
def test_each_of_some_examples_is_covered_by_the_others_just_often_enough(count, level, seed):
    """Exchangeability makes this share the chance of coverage, so no sampling error enters."""
    y = torch.randn(count + 1, 1, generator=torch.Generator().manual_seed(seed))
    others = [torch.cat([y[:left], y[left + 1 :]]) for left in range(count + 1)]
    if count / (count + 1) < level:
        with pytest.raises(sl.SubnetlapError, match="needs at least"):
            reach(others[:1], level, 1)
        return
    covered = sum(
        bool(y[left].abs() <= reach([each], level, 1)) for left, each in enumerate(others)
    )
    assert level - 1e-9 <= covered / (count + 1) < level + 1 / (count + 1)


def test_repeated_positions_are_no_new_evidence():
    y = torch.arange(1.0, 20)[:, None]
    by_length = [y[row : row + 1].expand(1, 1 + 9 * row) for row in range(19)]
    assert float(reach(by_length, 0.9, 1)) == pytest.approx(18, rel=1e-3)
    with pytest.raises(sl.SubnetlapError, match="297 calibration examples"):
        reach(by_length, 0.99, 1)
    probs = torch.tensor([0.99, 0.01]).expand(20, 100, 2)
    prediction = backed_by(({"probs": probs}, torch.zeros(20, 100).long()))(probs=probs)
    assert prediction.accepted(0.2).all()
    with pytest.raises(sl.SubnetlapError, match="165 calibration examples"):
        prediction.accepted(0.05)


def test_memory_is_bounded_by_a_fair_sample(monkeypatch):
    monkeypatch.setattr(module, "MOST_EXAMPLES", 400)
    scores, layout = HeldBackScores(folded(sl.likelihoods.Gaussian())), OutputLayout((100,), None)
    for some in torch.linspace(0, 1, 3000).split(100):  # sorted, by example and by position
        scores.add(*real(some[:, None] + torch.linspace(0, 1, 100)), layout)
        assert scores._sample._held_rows <= 800
    table = scores.finish().tables["misfit"]
    assert table.shape == (400, 64)
    assert float(table.median()) == pytest.approx(1, abs=0.06)


TRUE_ERRORS = {
    "calibrated": lambda odds: 1 / (1 + np.exp(odds)),
    "overconfident": lambda odds: 1 / (1 + np.exp(odds / 2)),
    "underconfident": lambda odds: 1 / (1 + np.exp(3 * odds)),
    "wrong where surest": lambda odds: np.where(odds > 7.8, 0.5, 1 / (1 + np.exp(odds))),
    "just too often wrong": lambda odds: 0.101 + 0 * odds,
}


@pytest.mark.parametrize("case", TRUE_ERRORS)
def test_abstention_keeps_its_risk_and_accepts_most_of_what_it_could(case):
    rng, population = np.random.default_rng(0), np.linspace(8, 0, 4000) ** 2 / 8
    chances = TRUE_ERRORS[case](population)
    risks = np.concatenate([[0], chances.cumsum() / np.arange(1, 4001)])
    counts = []
    for _ in range(300):
        drawn = rng.integers(4000, size=1000)
        wrong = rng.random(1000) < chances[drawn]
        counts.append((population > lowest_safe_log_odds(population[drawn], wrong, 0.1, 0.9)).sum())
    assert np.mean(risks[counts] > 0.1) <= 0.1
    least = 0.6 if case == "overconfident" else 0.85  # few are safe there, so evidence is scarce
    assert np.mean(counts) >= least * np.flatnonzero(risks <= 0.1).max()


def test_probabilities_that_round_to_one_are_still_ranked():
    logits = torch.stack([torch.linspace(20, 60, 99), torch.zeros(99)], dim=1)
    probs = logits.softmax(dim=1)
    assert (probs[:, 0] == 1).all()
    prediction = backed_by(({"probs": probs}, torch.zeros(99, 1).long()))(probs=probs)
    assert prediction.prediction_set(0.9).sum(dim=0).tolist() == [90, 0]


def test_nearly_uniform_probabilities_are_still_ranked():
    probs = (torch.linspace(-1e-4, 1e-4, 99)[:, None] * torch.tensor([1, 0, 0])).softmax(dim=1)
    prediction = backed_by(({"probs": probs}, torch.zeros(99, 1).long()))(probs=probs)
    assert int(prediction.prediction_set(0.8)[:, 0].sum()) in (80, 81)


def test_duplicates_stay_ties_after_rounding():
    probs, novelty = torch.tensor([[0.9, 0.1]]).repeat(99, 1), torch.ones(99)
    predict = backed_by(({"probs": probs, "novelty": novelty}, torch.zeros(99, 1).long()))
    prediction = predict(probs=probs + torch.tensor([-1e-6, 1e-6]), novelty=novelty + 1e-6)
    assert prediction.prediction_set(0.9).sum(dim=0).tolist() == [99, 0]
    assert prediction.accepted(0.1).all()
    assert (prediction.novelty_p_value == 1).all()


def test_soft_labels_and_a_class_axis_in_the_middle():
    rng = torch.Generator().manual_seed(0)
    shares = (2 * torch.randn(3000, 6, 4, generator=rng)).softmax(dim=2)
    probs = shares.square().softmax(dim=2).mT
    for y in shares.double(), labels_from(shares, rng):
        prediction = backed_by(({"probs": probs}, y), axis=1)(probs=probs)
        covered = (prediction.prediction_set(0.9).mT * shares).sum(dim=2).mean()
        assert covered == pytest.approx(0.9, abs=0.01)
        accepted = prediction.accepted(0.2)
        assert 0.3 < accepted.float().mean() < 0.9
        assert shares.amax(dim=2)[accepted].mean() > 0.8
