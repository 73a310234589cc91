"""Models that detach their weights, choose an adapter by request, or are quantised."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subnetlap as sl
from tests.helpers.checks import refused
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.labelled import normal
from tests.helpers.side_effects import net
from tests.helpers.zoo import seeded

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")

X = normal(12, 4)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.detach().round(decimals=1)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


def with_weight(make):
    return net(lambda self, x: self.b(F.linear(x, make(self.a.weight), self.a.bias).tanh()))


DETACHED = {
    "detach": lambda w: w / w.norm(dim=1, keepdim=True).detach(),
    "data": lambda w: w / w.data.norm(),
    "no_grad": lambda w: w / torch.no_grad()(torch.norm)(w),
}
FOLLOWED = {
    "a norm": lambda w: w / w.norm(),
    "a mask": lambda w: w * (w.detach().abs() > 0.1),
    "a record": lambda w: [w.detach().norm(), w][1],
    "a function of its own": Rounded.apply,
}


@pytest.mark.parametrize("way", DETACHED)
def test_a_detached_function_of_a_selected_weight_warns(way):
    model = with_weight(DETACHED[way])
    with pytest.warns(sl.SubnetlapWarning, match=r"function of a\.weight, as DoRA"):
        sl.jacobian(model, sl.Subnet.whole(model), X)
    sl.jacobian(model, range(16, 30), X)


@pytest.mark.parametrize("way", FOLLOWED)
def test_one_whose_derivative_is_followed_does_not(way):
    model = with_weight(FOLLOWED[way])
    sl.jacobian(model, sl.Subnet.whole(model), X)


class Int8Weight(nn.Parameter):
    """As bitsandbytes' weights, which hold their scales until the layer's first call."""


class Linear8bit(nn.Module):
    """As bitsandbytes' layer: features with an outlier in any example are not rounded."""

    def __init__(self, threshold):
        super().__init__()
        self.weight = Int8Weight((40 * normal(4, 4)).to(torch.int8), requires_grad=False)
        self.weight.scales = normal(4) / 40
        self.state = type("State", (), {})()
        self.state.threshold = threshold

    def forward(self, x):
        if self.weight.scales is not None:
            self.state.scales, self.weight.scales = self.weight.scales, None
        if self.state.threshold:
            x = torch.where((x.abs() > self.state.threshold).any(0), x, x.round())
        return x @ self.weight.double() * self.state.scales


def test_an_8_bit_base_that_has_never_been_called():
    with seeded(0):
        model = nn.Sequential(Linear8bit(0), nn.Tanh(), nn.Linear(4, 1, bias=False).double())
    laplace = sl.fit(model, [(X, X[:, :1])], "regression", sl.select.LastLayer())
    served = laplace.to_module()(X)
    assert model[0].weight.scales is not None and not hasattr(model[0].state, "scales")
    features = model[:2](X)
    assert_matches(laplace.precision(), features.T @ features + torch.eye(4))
    assert_matches(served["mean"], model(X))
    assert_matches(served["variance"], laplace.predict(X).variance)


def test_8_bit_weights_with_an_outlier_threshold_are_refused_by_name():
    model = nn.Sequential(Linear8bit(1.0), nn.Linear(4, 1).double())
    with refused("'0' has 8-bit quantisation", "llm_int8_threshold=0"):
        sl.fit(model, [(X, X[:, :1])], "regression", sl.select.LastLayer())


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_dynamic_quantisation_is_refused_by_name():
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    model = torch.ao.quantization.quantize_dynamic(model, {"0"})
    with refused("'0' has dynamic quantisation", "float model"):
        sl.fit(model, [(X.float(), X[:, :1].float())], "regression")
