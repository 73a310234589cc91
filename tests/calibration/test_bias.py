"""A bias for each class, and the warning that asks for one."""

import math

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.problems import labelled
from tests.helpers.second_device.comparing import assert_same_on_devices
from tests.helpers.zoo.case import Net

OFFSETS = {"classification": [-1.0, 0.0, 2.0], "bernoulli": [math.log(20), 0.0, 2.0]}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Overrating:
    """A model whose logits are the true ones plus offsets, as class weights make them."""

    def __init__(self, name, offsets=None, tokens=()):
        self.name = name
        self.tokens = tokens
        self.offsets = torch.tensor(OFFSETS[name] if offsets is None else offsets)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, len(self.offsets)))
        self.model.requires_grad_(False)[2].weight *= 5

    def truth(self, x):
        logits = self.model(x) - self.offsets
        return logits.sigmoid() if self.name == "bernoulli" else logits.softmax(dim=-1)

    def data(self, count):
        x = torch.randn(count, *self.tokens, 4)
        if self.name == "bernoulli":
            return [(x, self.truth(x).bernoulli())]
        return [(x, torch.distributions.Categorical(self.truth(x)).sample())]

    def fit(self, subnet=None):
        return sl.fit(self.model, self.data(100), self.name, subnet)


@pytest.mark.parametrize("name", OFFSETS)
@pytest.mark.parametrize(("tokens", "count"), [((), 1200), ((6,), 200)], ids=["flat", "tagger"])
def test_it_restores_the_true_probabilities_and_is_asked_for(name, tokens, count):
    problem = Overrating(name, tokens=tokens)
    laplace = problem.fit(sl.select.LastLayer())
    validation = problem.data(count)
    with pytest.warns(sl.SubnetlapWarning, match="mean probability.*bias=True"):
        without = laplace.calibrate(validation)
    x = torch.randn(100, *tokens, 4)
    prediction = laplace.calibrate(validation, bias=True).predict(x)
    assert (prediction.probs - problem.truth(x)).abs().mean() < 0.04
    assert (without.predict(x).probs - problem.truth(x)).abs().mean() > 0.15
    torch.testing.assert_close(prediction.mean, problem.model(x))


def test_sampled_targets_warn_that_they_lack_it():
    problem = Overrating("classification")
    laplace = problem.fit(sl.select.LastLayer()).calibrate(problem.data(60), bias=True)
    with pytest.warns(sl.SubnetlapWarning, match="without the bias"):
        laplace.sample_targets(torch.randn(2, 4), 1)


def test_many_classes_with_few_examples_are_not_moved_by_chance():
    problem = Overrating("classification", offsets=[0.0] * 40)
    laplace = problem.fit(sl.select.LastLayer())
    validation = problem.data(120)
    x = torch.randn(50, 4)
    plain, biased = (laplace.calibrate(validation, bias=b).predict(x).probs for b in (False, True))
    assert (plain * (plain / biased).log()).sum(dim=1).mean() < 0.02


@pytest.mark.parametrize("subnet", [None, sl.select.LastLayer(), sl.select.Named("0")], ids=str)
def test_every_route_has_it(subnet, tmp_path):
    problem = Overrating("classification", offsets=[3.0] + [0.0] * 11)
    laplace = problem.fit(subnet).calibrate(problem.data(300), bias=True)
    ((x, y),) = test = problem.data(30)
    whole = laplace.predict(x)
    assert (whole.probs.argmax(dim=1) != whole.mean.argmax(dim=1)).any()

    laplace.save(tmp_path / "file")
    loaded = sl.load(tmp_path / "file", problem.model)
    torch.testing.assert_close(loaded.predict(x).probs, whole.probs)
    torch.testing.assert_close(loaded.to_module()(x)["probs"], whole.probs)
    served = loaded.to_module(backward=False)(x)["probs"]
    assert (served - whole.probs)[:, 0].mean().abs() < 0.02
    nll = laplace.evaluate(test).scores["nll"]["laplace"].value
    assert nll == pytest.approx(sl.metrics.nll(whole.probs, y), rel=1e-4)

    top = laplace.predict(x, top_k=2)
    torch.testing.assert_close(top.classes, whole.probs.topk(2).indices)
    for field in "probs", "mean", "variance":
        wanted = getattr(whole, field).gather(1, top.classes)
        torch.testing.assert_close(getattr(top, field), wanted)


def test_it_is_exported_and_in_the_state_dict():
    problem = Overrating("bernoulli")
    laplace = problem.fit(sl.select.LastLayer())
    first, second = (laplace.calibrate(problem.data(90), bias=True) for _ in range(2))
    module = first.to_module()
    module.load_state_dict(second.to_module().state_dict())
    x = torch.randn(5, 4)
    exported = torch.export.export(module, (x,)).module()
    torch.testing.assert_close(exported(x)["probs"], second.predict(x).probs)


def test_abstention_counts_the_errors_of_the_biased_answer():
    """The network's own margins are largest where it overrates a class, and is wrong."""
    problem = Overrating("classification", offsets=[8.0, 0.0, 0.0])
    laplace = problem.fit(sl.select.LastLayer()).calibrate(problem.data(1500), bias=True)
    ((x, y),) = problem.data(1000)
    prediction = laplace.predict(x)
    accepted = prediction.accepted(0.25)
    assert accepted.double().mean() > 0.3
    assert (prediction.probs.argmax(dim=1) != y)[accepted].double().mean() < 0.25


def test_of_several_heads_those_with_classes_take_it():
    problem = Overrating("classification")
    model = Net(lambda self, x: {"a": self.net(x), "b": self.net(x)[:, 0]}, net=problem.model)

    def data(count):
        ((x, y),) = problem.data(count)
        return [(x, {"a": y, "b": model(x)["b"] + torch.randn(count)})]

    laplace = sl.fit(model, data(60), {"a": "classification", "b": "regression"})
    x = torch.randn(50, 4)
    probs = laplace.calibrate(data(600), bias=True).predict(x)["a"].probs
    assert (probs - problem.truth(x)).abs().mean() < 0.05


@pytest.mark.second_device
def test_it_is_the_same_on_other_devices():
    def compute(p):
        held_out = [(-p.x, p.y * (p.y < 2))]  # where the last class is rarer
        return [p.fit(structure="diag").calibrate(held_out, bias=True).predict(p.x).probs]

    assert_same_on_devices(compute, labelled.dense(examples=30))


def test_refusals():
    x = torch.randn(30, 4)
    laplace = sl.fit(nn.Linear(4, 1), [(x, x[:, :1])], "regression")
    with pytest.raises(sl.SubnetlapError, match="bias=True is for"):
        laplace.calibrate([(-x, x[:, :1])], bias=True)
    with pytest.raises(sl.SubnetlapError, match="True or False"):
        laplace.calibrate([(-x, x[:, :1])], bias=torch.zeros(3))
