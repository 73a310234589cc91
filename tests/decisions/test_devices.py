"""Decisions and reports on other devices, against the CPU's."""

import pytest
import torch

from tests.helpers.problems.labelled import dense
from tests.helpers.second_device.comparing import assert_same_on_devices, few_priors


@pytest.mark.second_device
def test_decisions_and_reports():
    @few_priors()
    def compute(p):
        fitted = p.fit()
        laplace = fitted.calibrate(p.batches())
        prediction = laplace.predict(p.x)
        decisions = prediction.prediction_set(0.8), prediction.accepted(0.99)
        decisions = *decisions, prediction.novelty_p_value
        served = laplace.to_module(0.6, 0.99, by_class=True, allow_empty=False)(
            p.x.to(prediction.mean.device)
        )
        decisions = *decisions, *list(served.values())[-3:]
        assert {each.device for each in decisions} == {prediction.mean.device}
        reports = [each.evaluate(p.batches(), unfamiliar=3 * p.x) for each in (fitted, laplace)]
        nll = [list(each.scores["nll"].values()) for each in reports]
        return *decisions, torch.tensor(nll, device="cpu")

    assert_same_on_devices(compute, dense("classification", examples=40))
