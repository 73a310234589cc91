"""The warning before a long call, on a clock that only the model's passes move."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from subnetlap.support import forecast
from tests.helpers.zoo import seeded

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")


class Clock:
    def __init__(self):
        self.seconds = 0.0
        self.per_example = 0.0  # of a forward pass
        self.per_backward = 0.0

    def __call__(self):
        return self.seconds

    def forward(self, module, inputs, outputs):
        self.seconds += self.per_example * len(outputs)
        if outputs.requires_grad:
            outputs.register_hook(self.backward)

    def backward(self, cotangent):
        self.seconds += self.per_backward


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(forecast, "monotonic", clock)
    monkeypatch.setattr("subnetlap.data.grouping._GROUP_EXAMPLES", 10)
    return clock


def problem(clock, classes=3, examples=600):
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, classes))
        x = torch.randn(examples, 4)
        y = torch.randint(classes, (examples,))
    model[1].register_forward_hook(lambda *arguments: clock.forward(*arguments))
    return model, x, y


def first_warning(call):
    with pytest.raises(sl.SubnetlapWarning) as caught:
        call()
    return str(caught.value)


def minutes_in(message):
    return int(re.search(r"about (\d+) minutes", message)[1])


CALLS = {
    "update": lambda laplace, x, y: laplace.update([(x, y)]),
    "tune": lambda laplace, x, y: laplace.tune([(x, y)]),
    "calibrate": lambda laplace, x, y: laplace.calibrate([(x, y)]),
    "evaluate": lambda laplace, x, y: laplace.evaluate([(x, y)]),
    "predict": lambda laplace, x, y: laplace.predict(x),
    "sample_outputs": lambda laplace, x, y: laplace.sample_outputs(x, 4),
    "sample_targets": lambda laplace, x, y: laplace.sample_targets(x, 4),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_long_call_warns_in_its_first_seconds(name, clock):
    model, x, y = problem(clock)
    laplace = sl.fit(model, [(x[:20], y[:20])], "classification")
    clock.per_example = 0.2
    message = first_warning(lambda: CALLS[name](laplace, x, y))
    assert re.match(rf"{name} will take about .* for 600 examples\. To make it cheaper", message)
    assert clock.seconds < 30


@pytest.mark.parametrize("form", ["pair", "loader", "list of mappings"])
def test_the_forecast_is_given_once_and_is_about_right(form, clock):
    model, x, y = problem(clock, examples=300)
    data = {
        "pair": (x, y),
        "loader": DataLoader(TensorDataset(x, y), batch_size=7, drop_last=True),
        "list of mappings": [{"input": x[:150], "labels": y[:150]}] * 2,
    }[form]
    clock.per_example = 1.0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sl.fit(model, data, "classification")
    (warning,) = caught
    assert warning.filename == __file__
    assert minutes_in(str(warning.message)) == pytest.approx(clock.seconds / 60, rel=0.35)


def test_a_call_under_a_minute_is_quiet_though_its_set_up_is_slow(clock):
    model, x, y = problem(clock, examples=300)
    clock.per_example = 0.05
    laplace = sl.fit(model, [(x, y)], "classification")
    laplace.predict(x)
    assert clock.seconds > 30


def test_one_example_that_takes_minutes_warns_from_its_first_backward_passes(clock, monkeypatch):
    monkeypatch.setattr("subnetlap.jacobians.planning.sizes._MOST_AT_ONCE", 1)
    model, x, y = problem(clock, classes=300)
    laplace = sl.fit(model, [(x[:20], y[:20])], "classification", structure="kron")
    clock.per_backward = 1.0
    message = first_warning(lambda: laplace.predict(x[:1]))
    assert minutes_in(message) == 5
    assert clock.seconds < 10
    assert "LastLayer()" in message and "pass top_k" in message

    clock.per_backward = 30.0
    assert "top_k" not in first_warning(lambda: laplace.predict(x[:1], top_k=200))


def test_data_of_unknown_length_gets_its_rate(clock):
    model, x, y = problem(clock)
    laplace = sl.fit(model, [(x[:20], y[:20])], "classification")
    clock.per_example = 0.3
    laplace.predict(iter(x[:20].split(5)))
    clock.seconds = 0.0
    message = first_warning(lambda: laplace.predict(iter(x.split(5))))
    assert "about 5 minutes for every 1,000 examples" in message
    assert clock.seconds < 20


def test_heads_multiply_the_forecast(clock):
    model, x, y = problem(clock, classes=12, examples=60)
    output = [lambda result, at=at: result[:, at] for at in range(12)]
    laplace = sl.fit(model, [(x, (y.float(),) * 12)], ("regression",) * 12, output=output)
    clock.per_example = 0.2
    assert "for 12 heads" in first_warning(lambda: laplace.predict(x))
    assert clock.seconds < 15


def test_a_long_factorisation_is_announced_before_it_begins(clock, monkeypatch):
    model, x, y = problem(clock)
    laplace = sl.fit(model, [(x[:20], y[:20])], "classification", structure="full")
    monkeypatch.setattr(forecast, "_FELT_WORK", 0)
    monkeypatch.setattr(forecast, "_seconds_per_multiply_add", lambda device: 600 / (4 * 43**3))
    message = first_warning(laplace.tune)
    assert "10 minutes or more, for the eigenvectors of a matrix of order 43" in message
    assert 'structure="kron"' in message or "LastLayer" in message
