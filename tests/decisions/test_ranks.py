"""The guarantees alone, from made-up predictions, where many draws cost little."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import subnetlap as sl
from subnetlap.decisions import held_back as module
from subnetlap.decisions.held_back import HeldBackScores, held_back
from subnetlap.likelihoods.public import folded
from subnetlap.model.layout import OutputLayout
from tests.helpers.problems.decisions import backed_by, labels_from

QUICK = settings(max_examples=25, deadline=None, derandomize=True)


def real(y):
    fields = {"target_mean": torch.zeros_like(y), "total_variance": torch.ones_like(y)}
    fields["novelty"] = torch.zeros(len(y))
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
    with pytest.raises(sl.SubnetlapError, match="45 calibration examples"):
        prediction.accepted(0.05)


def test_memory_is_bounded_by_a_fair_sample(monkeypatch):
    monkeypatch.setattr(module, "MOST_EXAMPLES", 400)
    scores, layout = HeldBackScores(folded(sl.likelihoods.Gaussian())), OutputLayout((1100,), None)
    for some in torch.linspace(0, 1, 2000).split(100):  # sorted, by example and by position
        scores.add(*real(some[:, None] + torch.linspace(0, 1, 1100)), layout)
        assert scores._sample._held_rows <= 800
    table = scores.finish().tables["misfit"]
    assert table.shape == (400, 64)
    assert float(table.median()) == pytest.approx(1, abs=0.06)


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


def test_each_of_many_real_outputs_has_its_own_width():
    rng = torch.Generator().manual_seed(0)
    deviations = torch.linspace(0.1, 3, 96)  # of which the prediction knows nothing
    found = reach([deviations * torch.randn(400, 96, generator=rng)], 0.9, 96)
    assert (found / (1.645 * deviations) - 1).abs().max() < 0.2


def rare_class_task(examples, positions, rng):
    """Class 2 has 4% of the labels, and the probabilities seldom favour it."""
    labels = labels_from(torch.tensor([0.56, 0.4, 0.04]).expand(examples, positions, 3), rng)
    noise = torch.randn(examples, positions, 3, generator=rng)
    noise += torch.randn(examples, 1, 3, generator=rng)  # which an example's positions share
    logits = 2 * torch.nn.functional.one_hot(labels, 3) + noise - torch.tensor([0, 0, 2])
    lengths = torch.randint(1, positions + 1, (examples, 1), generator=rng)
    return logits.softmax(dim=2), labels.masked_fill(torch.arange(positions) >= lengths, -1)


def class_coverage(sets, labels):
    """Of each class, with the same weight for every example that holds it."""
    classes = range(sets.shape[2])
    hits = [(sets[..., c] & (labels == c)).sum(dim=1) / (labels == c).sum(dim=1) for c in classes]
    return torch.stack(hits).nanmean(dim=1)


@pytest.mark.parametrize(("examples", "positions"), [(1000, 1), (200, 12), (40, 150)])
def test_over_many_draws_sets_by_class_cover_every_class(examples, positions):
    rng = torch.Generator().manual_seed(0)
    found = []
    for _ in range(40):
        probs, labels = rare_class_task(examples, positions, rng)
        predict = backed_by(({"probs": probs}, labels))
        probs, labels = rare_class_task(2 * examples, positions, rng)
        sets = [predict(probs=probs).prediction_set(0.9, by_class) for by_class in (False, True)]
        found.append(torch.stack([class_coverage(each, labels) for each in sets]))
    usual, by_class = torch.stack(found).mean(dim=0)
    assert usual[2] < 0.7
    assert 0.89 < by_class.min() < by_class.max() < 0.94


def test_a_class_with_too_few_examples_is_named_and_always_held():
    labels = torch.tensor([0] * 50 + [1] * 9 + [2] * 8)[:, None]
    probs = torch.tensor([0.7, 0.2, 0.06, 0.04]).repeat(67, 1)
    predict = backed_by(({"probs": probs}, labels))
    others = torch.tensor([[1.0, 0, 0, 0], [0.2, 0.8, 0, 0]])
    with pytest.warns(sl.SubnetlapWarning, match="takes 9 .* but class 2 has 8, class 3 has 0. So"):
        sets = predict(probs=others).prediction_set(0.9, by_class=True)
    assert sets.int().tolist() == [[1, 0, 1, 1], [0, 1, 1, 1]]


def test_no_class_of_an_example_is_lost_among_its_many_positions():
    labels = torch.cat([torch.zeros(900), torch.arange(1, 101)]).long().repeat(9, 1)
    probs = torch.full((9, 1000, 101), 1 / 101)
    prediction = backed_by(({"probs": probs}, labels))(probs=torch.eye(101)[None])
    assert torch.equal(prediction.prediction_set(0.9, by_class=True)[0], torch.eye(101) == 1)


def test_yes_or_no_outputs_by_class_and_never_empty():
    rng = torch.Generator().manual_seed(0)
    probs = (torch.randn(4000, 3, generator=rng) + torch.tensor([1, 0, -3.5])).sigmoid()
    y = torch.bernoulli(probs, generator=rng)
    folded_y = torch.stack([y, 1 - y], dim=2).double()
    predict = backed_by(({"probs": probs}, folded_y), likelihood=sl.likelihoods.Bernoulli())
    prediction = predict(probs=probs)
    usual, by_class = (prediction.prediction_set(0.8, by_class) for by_class in (False, True))
    assert usual[y[:, 2] == 1, 2].float().mean() < 0.1
    assert ((by_class * y).sum(dim=0) / y.sum(dim=0) - 0.805).abs().max() < 0.01
    likeliest = probs == probs.amax(dim=1, keepdim=True)
    assert not usual.any(dim=1).all()
    assert torch.equal(prediction.prediction_set(0.8, allow_empty=False), usual | likeliest)
