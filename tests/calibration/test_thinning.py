"""Large images are calibrated on a sample of their pixels."""

import pytest
import torch

import subnetlap as sl
from subnetlap.calibration import thinning
from tests.helpers.problems.serving import Segmenter, head, targets


@pytest.mark.parametrize("likelihood", ["classification", "bernoulli"])
def test_images_that_would_not_fit_keep_the_promise(likelihood, monkeypatch):
    monkeypatch.setattr(thinning, "_SIDE", 4)
    model, x = Segmenter(1), 3 * torch.randn(44, 2, 20, 24)
    model.head.weight.data *= 6
    y = targets(likelihood, model(x).detach(), axis=1)
    options = {"structure": "kron", "memory_limit": 2**22}
    laplace = sl.fit(model, x[:4], likelihood, head(model), **options)
    prediction = laplace.calibrate([(x[:40], y[:40])]).predict(x[40:], covariance=False)
    sets = prediction.prediction_set(0.8)
    if likelihood == "classification":
        covered = sets.gather(1, y[40:].unsqueeze(1))
    else:
        covered = sets[y[40:] == 1]
    assert 0.65 < covered.float().mean() < 0.97


def test_every_class_keeps_a_pixel_and_ignored_ones_go_first():
    labels = torch.zeros(20_000, dtype=torch.long)
    labels[:10_000] = -1
    labels[-1] = 7
    kept = thinning._pixels(0, labels, labels >= 0)
    assert len(kept.unique()) == 4096 and labels[kept].unique().tolist() == [0, 7]
