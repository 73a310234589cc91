"""A prediction's length, and the predictions of some of its examples."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import subnetlap as sl

COUNT = 7
MASK = [True, False, False, True, True, False, False]
INDICES = {
    "a number": (2, [2]),
    "a negative number": (-1, [6]),
    "NumPy's number": (np.int64(3), [3]),
    "torch's number": (torch.tensor(3), [3]),
    "a slice": (slice(1, 6, 2), [1, 3, 5]),
    "a reversed slice": (slice(2, None, -1), [2, 1, 0]),
    "a list with repeats": ([5, 0, 5], [5, 0, 5]),
    "a tensor": (torch.tensor([4, -2]), [4, 5]),
    "a mask": (torch.tensor(MASK), [0, 3, 4]),
    "a mask of bytes": (torch.tensor(MASK).byte(), [0, 3, 4]),
    "a list as a mask": (MASK, [0, 3, 4]),
    "a column as a mask": (pd.Series(MASK), [0, 3, 4]),
}


def calibrated(likelihood, *shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    x = torch.randn(400, *shape, 4, dtype=torch.float64)
    f = model(x).detach()
    y = f + torch.randn_like(f) / 10 if likelihood == "regression" else f.argmax(dim=-1)
    laplace = sl.fit(model, (x[:100], y[:100]), likelihood).calibrate((x[100:], y[100:]))
    return laplace, 1.5 * torch.randn(COUNT, *shape, 4, dtype=torch.float64)


@pytest.fixture(scope="module", params=[(), (5,)], ids=["flat", "tokens"])
def classifier(request):
    return calibrated("classification", *request.param)


@pytest.fixture(scope="module")
def joint():
    laplace, x = calibrated("regression")
    return laplace, x, laplace.predict(x, joint=True)


@pytest.mark.parametrize("kind", INDICES)
def test_an_index_gives_the_prediction_of_those_inputs(classifier, kind):
    laplace, x = classifier
    index, rows = INDICES[kind]
    whole = laplace.predict(x)
    picked = whole[index]
    expected = laplace.predict(x[rows])
    assert (len(whole), len(picked)) == (COUNT, len(rows))
    for name in "mean", "covariance", "probs", "entropy", "novelty", "novelty_p_value":
        assert_close(getattr(picked, name), getattr(expected, name))
    assert torch.equal(picked.prediction_set(0.9), expected.prediction_set(0.9))
    assert torch.equal(picked.accepted(0.1), expected.accepted(0.1))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(-COUNT, COUNT - 1), min_size=1, max_size=9))
def test_a_joint_covariance_is_cut_on_both_sides(joint, rows):
    laplace, x, whole = joint
    expected = laplace.predict(x[rows], joint=True)
    assert_close(whole[rows].joint_covariance, expected.joint_covariance)
    assert_close(whole[rows].interval(0.9, conformal=True), expected.interval(0.9, conformal=True))


def test_iterating_gives_each_example(classifier):
    laplace, x = classifier
    whole = laplace.predict(x)
    assert torch.equal(torch.cat([each.probs for each in whole]), whole.probs)


@pytest.mark.parametrize("index", [[], slice(0), torch.zeros(COUNT, dtype=torch.bool)])
def test_no_examples_may_be_picked(classifier, index):
    laplace, x = classifier
    whole = laplace.predict(x)
    assert len(whole[index]) == 0
    assert whole[index].prediction_set(0.9).shape == whole.probs[:0].shape
    assert whole[index].accepted(0.1).shape == whole.entropy[:0].shape
    assert whole[index].novelty_p_value.shape == whole.novelty[:0].shape


def test_numpy_and_pandas_hold_a_prediction_as_one_object(joint):
    whole = joint[2]
    pair = [whole, whole[:2]]
    for held in np.array(pair), np.array(pair, dtype=object), pd.Series(pair):
        assert held.shape == (2,)
        assert held[0] is whole
    with pytest.raises(sl.SubnetlapError, match="tensor"):
        sl.metrics.ood_auroc(whole, whole)


def test_the_metrics_take_a_part(classifier):
    laplace, x = classifier
    whole = laplace.predict(x)
    y = whole.mean.argmin(dim=-1)
    expected = -whole.probs.gather(-1, y.unsqueeze(-1))[2:5].log().mean()
    assert float(sl.metrics.nll(whole[2:5], y[2:5])) == pytest.approx(float(expected))


@pytest.mark.parametrize("index", [COUNT, [0, -COUNT - 1], MASK[:3]])
def test_an_index_beyond_the_examples(joint, index):
    with pytest.raises(IndexError):
        joint[2][index]


@pytest.mark.parametrize("index", ["mean", (0, 1), (slice(None), 0), 0.5, True, None, [[0, 1]]])
def test_an_index_of_another_kind_names_the_cure(joint, index):
    with pytest.raises(TypeError, match="by example alone.*attribute"):
        joint[2][index]
