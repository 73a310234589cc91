"""A `forward` that reads a parameter's own attributes or class, or has odd annotations."""

import copy
import io
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subnetlap as sl
from tests.helpers.checks import refused
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.labelled import normal
from tests.helpers.zoo import seeded

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")

X = normal(6, 3)


class Scaled(nn.Parameter):
    def __new__(cls, gain, data):
        weight = super().__new__(cls, data)
        weight.gain = gain
        return weight

    def effective(self):
        return self.gain * self


class Tagged(nn.Parameter):
    def effective(self):
        return self.gain * self


class Net(nn.Module):
    """Each way of reading its first weight triples that."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.weight = Scaled(3.0, normal(4, 3) / 3) if way == "constructor" else None
        if self.weight is None:
            self.weight = (Tagged if way in ("method", "class") else nn.Parameter)(normal(4, 3) / 3)
            self.weight.gain = 3.0
        self.register_buffer("table", torch.zeros(2))
        self.table.gain = 3.0
        with seeded(0):
            self.head = nn.Linear(4, 2).double()

    def forward(self, x):
        match self.way:
            case "attribute":
                weight = getattr(self.weight, "gain", 1) * self.weight
            case "buffer":
                weight = getattr(self.table, "gain", 1) * self.weight
            case "class":
                weight = (3 if isinstance(self.weight, Tagged) else 1) * self.weight
            case "assigned":
                self.latest = self.weight
                weight = (3 if isinstance(self.latest, nn.Parameter) else 1) * self.latest
            case _:
                weight = self.weight.effective()
        return self.head(F.linear(x, weight).tanh())


WAYS = ["attribute", "buffer", "class", "assigned", "method", "constructor"]


def own_jacobian(model, x):
    """(J, f) in all weights, from the user's own call of the model itself."""
    f, weights = model(x), list(model.parameters())
    rows = [torch.autograd.grad(value, weights, retain_graph=True) for value in f.flatten()]
    J = torch.stack([torch.cat([each.flatten() for each in row]) for row in rows])
    return J, f.detach()


@pytest.mark.parametrize("engine", ["layerwise", "functional", "forward", "loop"])
@pytest.mark.parametrize("way", WAYS)
def test_every_engine_sees_a_tensors_attributes_and_class(way, engine):
    model = Net(way)
    J, f = own_jacobian(Net(way), X)
    laplace = sl.fit(model, [(X, f)], "regression", sl.Subnet.whole(model), engine=engine)
    assert_matches(laplace.precision(), J.T @ J + torch.eye(22))
    assert vars(model.weight) == {"gain": 3.0}


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("way", ["attribute", "buffer", "class", "constructor"])
def test_a_served_copy_keeps_them(way, last):
    model = Net(way)
    f = model(X).detach()
    laplace = sl.fit(model, [(X, f)], "regression", range(12 * last, 22))
    module, wanted = laplace.to_module(), laplace.predict(X).variance
    assert module.exportable == last
    model.weight.gain = model.table.gain = 5.0
    copies = [] if way == "constructor" else [copy.deepcopy(module)]  # which torch cannot copy
    for each in module, pickled(module), *copies:
        assert_matches(each(X)["mean"], f)
        assert_matches(each(X)["variance"], wanted)


def test_an_exported_program_keeps_the_attributes():
    model = Net("attribute")
    module = sl.fit(model, [(X, X[:, :2])], "regression", range(12, 22)).to_module()
    assert_matches(torch.export.export(module, (X,)).module()(X)["mean"], model(X))


def test_a_changed_attribute_is_another_function():
    model = Net("attribute")
    laplace = sl.fit(model, [(X, X[:, :2])], "regression", range(22))
    model.weight.gain = 2.0
    with pytest.warns(sl.SubnetlapWarning, match="another function"):
        laplace.predict(X)


GAINS = weakref.WeakKeyDictionary()


class Registered(nn.Linear):
    def forward(self, x):
        return GAINS.get(self, 1) * super().forward(x)


def test_a_copy_that_gives_other_outputs_is_refused():
    model = Registered(3, 2).double()
    GAINS[model] = 3
    laplace = sl.fit(model, [(X, X[:, :2])], "regression", range(8))
    with refused("the copy gives other outputs", error=sl.UnsupportedModelError):
        laplace.to_module()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_annotation_that_is_imported_only_for_type_checking():
    class Annotated(nn.Linear):
        def forward(self, x: Unimported) -> Unimported:  # noqa: F821
            return super().forward(x)

    model = Annotated(3, 2).double()
    laplace = sl.fit(model, [({"x": X}, X[:, :2])], "regression", range(8))
    assert_matches(laplace.to_module()(x=X)["mean"], model(X))
