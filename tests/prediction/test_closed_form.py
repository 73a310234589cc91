"""`predict` on a last layer takes the closed form where that holds, and equals the exact route."""

import gc
import weakref

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.prediction.closed_form import predictor
from subnetlap.prediction.exact import ExactPredictor
from subnetlap.structures.last_layer import kron
from tests.helpers.peak import peak_of
from tests.helpers.problems.serving import (
    ByHand,
    Net,
    Poisson,
    Segmenter,
    exact_route,
    fitted,
    head,
    log_softmax,
)
from tests.helpers.second_device.backend import NO_FLOAT64, OTHER

FIELDS = (
    *("mean", "variance", "covariance", "novelty", "probs", "entropy", "mutual_information"),
    *("total_variance", "epistemic_variance", "noise_variance", "target_mean", "classes"),
)


@pytest.fixture(autouse=True)
def exact_examples(monkeypatch):
    """The size of each group that the exact predictor predicts or measures."""
    torch.manual_seed(0)
    sizes = {"predict": [], "measure": []}

    def counted(name):
        method = getattr(ExactPredictor, name)

        def run(self, groups, *args, **kwargs):
            groups = list(groups)
            sizes[name] += map(len, groups)
            return method(self, groups, *args, **kwargs)

        return run

    for name in sizes:
        monkeypatch.setattr(ExactPredictor, name, counted(name))
    return sizes


@pytest.fixture
def compare(exact_examples):
    """Compares both routes, and returns how many examples the closed form left to the exact one."""

    def run(laplace, x, **options):
        with exact_route():
            wanted = laplace.predict(x, **options)
        exact_examples["predict"].clear()
        found = laplace.predict(x, **options)
        for name in FIELDS:
            assert hasattr(found, name) == hasattr(wanted, name)
            if hasattr(wanted, name):
                pair = getattr(found, name), getattr(wanted, name)
                torch.testing.assert_close(*pair, rtol=1e-6, atol=1e-7, equal_nan=True)
        return sum(exact_examples["predict"])

    return run


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_each_structure(structure, calibrated, compare):
    model = Net().double()
    options = {"structure": structure, "prior_precision": {"head.weight": 0.5, "head.bias": 3.0}}
    laplace = fitted(model, normal(60, 4), "classification", head(model), calibrated, **options)
    assert compare(laplace, 3 * normal(7, 4)) == 0
    assert compare(laplace, normal(7, 4), link="probit", covariance=False) == 0


CASES = {
    "regression": ("regression", None, (4,), 3),
    "one output": ("regression", lambda z: z[:, 0], (4,), 1),
    "some outputs": ("regression", lambda z: z[:, [2, 0]].tanh(), (4,), 3),
    "sequence": ("regression", None, (3, 4), 2),
    "bernoulli": ("bernoulli", None, (4,), 3),
    "heteroscedastic": ("heteroscedastic", None, (3, 4), 4),
    "tagger": ("classification", None, (5, 4), 3),
    "many classes": ("classification", None, (4,), 80),
    "log-softmax": ("classification", lambda z: log_softmax(z * torch.arange(1, 14)), (4,), 13),
}


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_each_likelihood_and_its_covariance(name, calibrated, compare):
    likelihood, tail, shape, outputs = CASES[name]
    model = Net(outputs, tail).double()
    x = normal(40, *shape)
    laplace = fitted(model, x, likelihood, head(model), calibrated, structure="kron")
    assert compare(laplace, 2 * x[:6]) == 0


def test_pixels_in_several_chunks(compare):
    model, x = Segmenter(3).double(), normal(24, 2, 4, 5)
    laplace = fitted(
        model, x, subnet=head(model), structure="kron", class_dim=1, memory_limit=2**20
    )
    assert compare(laplace, x) == 0


@pytest.mark.parametrize("calibrated", [False, True])
def test_pooled_pixels(calibrated, compare):
    model = nn.Sequential(Segmenter(1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    x = normal(24, 2, 4, 5)
    laplace = fitted(model, x, subnet=head(model[0]), calibrated=calibrated, structure="kron")
    assert compare(laplace, x) == 0


def test_the_memory_limit_holds(exact_examples):
    model, x = Segmenter(3), torch.randn(200, 2, 8, 8)
    options = {"structure": "kron", "class_dim": 1, "memory_limit": 2**23}
    laplace = fitted(model, x[:12], subnet=head(model), calibrated=True, **options)
    _, peak = peak_of(lambda: laplace.predict(x, covariance=False))
    assert peak < 2**23 and exact_examples["predict"] == []


@pytest.mark.parametrize("structure, kept_gains", [("full", 0), ("kron", 0), ("kron", 2**21)])
def test_calibrate_and_evaluate(structure, kept_gains, exact_examples, monkeypatch):
    monkeypatch.setattr(kron, "_KEPT_GAINS", kept_gains)
    model, x, y = Net().double(), normal(100, 4), torch.randint(3, (100,))
    laplace = sl.fit(
        model, (normal(50, 4), y[:50]), "classification", head(model), structure=structure
    )
    found = laplace.calibrate([(x, y)])
    report = found.evaluate([(-x, y)])
    assert exact_examples == {"predict": [], "measure": []}
    with exact_route():
        wanted = laplace.calibrate([(x, y)])
        assert str(report) == str(wanted.evaluate([(-x, y)]))
    assert exact_examples == {"predict": [100], "measure": [100]}
    torch.testing.assert_close(found.predict(x).probs, wanted.predict(x).probs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("name", ["log-softmax", "many classes"])
def test_the_likeliest_classes(name, calibrated, compare):
    likelihood, tail, shape, outputs = CASES[name]
    model, x = Net(outputs, tail).double(), normal(40, *shape)
    laplace = fitted(model, x, likelihood, head(model), calibrated, structure="kron")
    assert compare(laplace, 2 * x[:3], top_k=2) == 0


def test_each_example_takes_one_pass_whatever_its_length(exact_examples):
    model = Net()
    laplace = fitted(model, torch.randn(8, 9, 4), subnet=head(model), structure="kron")
    laplace.predict(torch.randn(2, 9, 4))
    lengths = []
    model.body.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    laplace.predict([(torch.randn(1, length, 4),) for length in (9, 5, 6, 7)])
    assert [length for length in lengths if length != 9] == [5, 6, 7]
    assert exact_examples["predict"] == []


def test_the_set_up_lasts_as_long_as_the_posterior(exact_examples):
    model, x = Net(), torch.randn(20, 4)
    laplace = fitted(model, x, subnet=head(model), structure="kron")
    assert torch.equal(laplace.predict(x[:1]).probs, laplace.predict(x[:1]).probs)
    assert exact_examples["predict"] == []
    (reader,) = [weakref.ref(each.reader) for each in predictor._FOUND[laplace._state].values()]
    del laplace
    gc.collect()
    assert reader() is None


class Halved(torch.autograd.Function):
    """Has another derivative than its forward pass shows."""

    @staticmethod
    def forward(context, z):
        return z.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


NOT_LAST = {
    "centred": lambda: Net(tail=lambda z: z - z.mean(1, keepdim=True)),
    "own derivative": lambda: Net(tail=Halved.apply),
    "branching": Branching,
}


@pytest.mark.parametrize("name", NOT_LAST)
def test_a_layer_that_only_looks_last(name, compare):
    model, x = NOT_LAST[name]().double(), normal(20, 4)
    assert compare(fitted(model, x, subnet=head(model)), x) == 20


class StraightThrough(torch.autograd.Function):
    """Has the derivative that its forward pass shows only where z is positive."""

    @staticmethod
    def forward(context, z):
        return z.relu()

    @staticmethod
    def backward(context, gradient):
        return gradient


def test_a_custom_derivative_that_the_first_example_does_not_show(compare):
    model, x = Net(1).double(), normal(20, 4)
    model.head.bias.data -= model(x).mean().item()
    x = x[model(x)[:, 0].argsort(descending=True)]
    model.tail = StraightThrough.apply
    assert compare(fitted(model, x, "regression", head(model)), x) == 20


class BiasIfShort(Net):
    def forward(self, x):
        bias = self.head.bias if x.shape[1] < 5 else None
        return nn.functional.linear(self.body(x).tanh(), self.head.weight, bias)


def test_an_input_that_skips_the_bias(compare):
    model = BiasIfShort().double()
    laplace = fitted(model, normal(8, 2, 4), "regression", head(model))
    assert compare(laplace, normal(4, 2, 4)) == 0
    assert compare(laplace, normal(4, 6, 4)) == 4


@pytest.mark.parametrize("build", [Net, ByHand])
def test_calibrating_with_a_few_shifted_examples(build, exact_examples):
    model, x, y = build(), torch.randn(450, 4), torch.randint(3, (450,))
    laplace = sl.fit(model, [(x[:50], y[:50])], "classification", head(model), structure="kron")
    calibrated = laplace.calibrate([(x[50:], y[50:])], shifted=[(3 * x[:20], y[:20])])
    assert exact_examples["measure"] == []
    assert calibrated.to_module(backward=False).exportable


def test_what_the_closed_form_cannot_give(compare):
    model, x = Net().double(), normal(20, 4)
    laplace = fitted(model, x, subnet=head(model))
    for options in {"joint": True}, {"differentiable": True}:
        assert compare(laplace, x, **options) == 20
    assert compare(laplace.update([(x, torch.zeros(20).long())], move_mean=True), x) == 20
    assert compare(fitted(model, x, Poisson(), head(model)), x) == 20


def test_an_input_for_which_the_layer_is_not_last(compare):
    model = Net(tail=lambda z: z if len(z) < 5 else z.cumsum(1)).double()
    laplace = fitted(model, normal(8, 2, 4), "regression", head(model))
    assert compare(laplace, normal(4, 2, 4)) == 0
    assert compare(laplace, normal(6, 2, 4)) == 6


class MixesLargeBatches(nn.Sequential):
    def forward(self, x):
        return super().forward(x - x.mean(0) if len(x) > 100 else x)


def test_a_model_that_mixes_examples_is_refused(tmp_path):
    model, x = MixesLargeBatches(nn.Linear(4, 3)), torch.randn(400, 4) + 1
    fitted(model, x[:40], structure="kron").save(tmp_path / "file")
    with pytest.raises(sl.UnsupportedModelError, match="example"):
        sl.load(tmp_path / "file", model).predict(x)


@pytest.mark.second_device
def test_on_another_device(exact_examples):
    model, x = Net(), torch.randn(400, 4)
    laplace = fitted(model, x, subnet=head(model), calibrated=True, structure="kron")
    wanted = laplace.predict(x)
    for device in OTHER, NO_FLOAT64:
        model.to(device)
        with torch.inference_mode():
            found = laplace.to(device).predict(x)
        for name in "probs", "covariance", "novelty":
            pair = getattr(found, name).cpu(), getattr(wanted, name)
            torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-3)
        model.cpu()
    assert exact_examples["predict"] == []
