"""The metrics take a prediction's targets as its fit did."""

import pandas as pd
import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.checks import refused
from tests.helpers.problems.posterior import normal, seeded

X, INDEX = normal(12, 4), range(40, 28, -1)
CLASS_METRICS = sl.metrics.nll, sl.metrics.brier, sl.metrics.calibration_error


@pytest.mark.parametrize("ignored", [-1, 0, 255])
def test_the_likelihoods_ignore_index_is_left_out(ignored):
    labels = torch.tensor([1, 2, ignored] * 4)
    likelihood = sl.likelihoods.Categorical(ignore_index=ignored)
    laplace = sl.fit(seeded(nn.Linear(4, 3)), (X, labels), likelihood)
    prediction, kept = laplace.predict(X), labels != ignored
    for metric in CLASS_METRICS:
        wanted = metric(prediction.probs[kept], labels[kept])
        assert metric(prediction, labels) == pytest.approx(wanted)
        assert metric(prediction.to("cpu"), pd.Series(labels.numpy(), INDEX)) == pytest.approx(
            wanted
        )


@pytest.mark.parametrize("likelihood", ["regression", "bernoulli"])
def test_a_frame_of_targets_goes_by_its_columns_names(likelihood):
    y = (normal(12, 2, seed=1) > 0).double()
    frame = pd.DataFrame(y.numpy(), INDEX, ["u", "v"]).astype({"u": bool, "v": "Int64"})
    prediction = sl.fit(seeded(nn.Linear(4, 2)), (X, frame), likelihood).predict(X)
    for metric in CLASS_METRICS if likelihood == "bernoulli" else [sl.metrics.interval_coverage]:
        assert metric(prediction, frame[["v", "u"]]) == metric(prediction, y)
    assert sl.metrics.nll(prediction, frame[["v", "u"]]) == sl.metrics.nll(prediction, y)
    with refused(r"lacks \['u'\]"):
        sl.metrics.nll(prediction, frame.rename(columns={"u": "w"}))


def test_scores_may_be_a_series_with_any_index():
    assert (
        sl.metrics.ood_auroc(pd.Series([1.0, 3.0], [7, 5]), pd.Series([2.0, 4.0], ["a", "b"]))
        == 0.75
    )
