import sys

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import subnetlap as sl
from subnetlap import plot


@pytest.fixture
def ax():
    return Figure().subplots()


def test_reliability_draws_each_filled_bin_and_one_diagonal(ax):
    probs = [[0.6, 0.4], [0.3, 0.7], [1.0, 0.0], [0.1, 0.9]]
    for label in ("a", "b"):
        assert plot.reliability(probs, [0, 0, 0, 1], bins=4, label=label, ax=ax) is ax
    assert len(ax.lines) == 3
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.65, 0.5], [0.95, 1.0]])


def test_regression_band_sorts_x_and_spans_the_interval(ax):
    torch.manual_seed(0)
    model, x, y = nn.Linear(1, 2), torch.randn(9, 1), torch.randn(9, 2)
    prediction = sl.fit(model, [(x, y)], "regression", sl.Subnet.whole(model)).predict(x)
    assert plot.regression_band(x, prediction, 0.9, data=(x, y), output=1, ax=ax) is ax
    expected = torch.cat([x, prediction.mean[:, 1:]], dim=1)[x[:, 0].argsort()]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected)
    for band, noise in zip(ax.collections, (False, True), strict=False):
        ends = torch.cat(prediction.interval(0.9, noise=noise))[:, 1]
        np.testing.assert_allclose(np.unique(band.get_paths()[0].vertices[:, 1]), ends.unique())
    np.testing.assert_allclose(ax.collections[2].get_offsets()[:, 1], y[:, 1])
    with pytest.raises(sl.SubnetlapError, match="output=0..1"):
        plot.regression_band(x, prediction, ax=ax)
    with pytest.raises(sl.SubnetlapError, match="shape"):
        plot.regression_band(x[:4], prediction, output=0, ax=ax)


def test_metric_against_shift_averages_runs(ax):
    assert plot.metric_against_shift([0, 30], {"a": [1, 2], "b": [[1, 2], [3, 6]]}, ax=ax) is ax
    assert [line.get_ydata().tolist() for line in ax.lines] == [[1, 2], [2, 4]]
    assert np.unique(ax.collections[0].get_paths()[0].vertices[:, 1]) == pytest.approx([1, 2, 3, 6])
    with pytest.raises(sl.SubnetlapError, match="2 values"):
        plot.metric_against_shift([0, 30], {"a": [1, 2, 3]}, ax=ax)


def test_subnet_weights_pools_the_smallest_tensors(ax):
    subnet = sl.Subnet.whole(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)))
    assert plot.subnet_weights(subnet, limit=2, ax=ax) is ax
    assert [bar.get_width() for bar in ax.patches] == [6, 12, 7]
    assert [text.get_text() for text in ax.get_yticklabels()] == ["0.weight", "1.weight", "2 more"]


def test_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.reliability([[0.5, 0.5]], [0])
