"""Each common mistake gets a quick error that names the cause and the cure."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.problems.labelled import convolutional, dense, problem
from tests.helpers.zoo.case import Net

NOT_FINITE = [math.nan, math.inf, -math.inf]


class Unread:
    """Data for mistakes that must be found before any of it is read."""

    def __iter__(self):
        pytest.fail("the data was read")


@pytest.mark.parametrize(
    ("subnet", "words"),
    [
        ([], ["empty", r"0\.\.56"]),
        (torch.zeros(57, dtype=torch.bool), ["empty", r"0\.\.56"]),
        ([4, 9, 4], ["4 is repeated", r"0\.\.56"]),
        ([3, -2], ["-2", r"0\.\.56"]),
        ([3, 57], ["57", r"0\.\.56"]),
        ([1.0, 2.5], ["integer"]),
        ([[1, 2]], ["1-D"]),
        (torch.ones(56, dtype=torch.bool), ["56", "57"]),
        (58, ["58", r"1\.\.57"]),
        (0, ["at least 1"]),
        (sl.select.Random(58), ["58", r"1\.\.57"]),
        (sl.select.LargestMagnitude(58), ["58", r"1\.\.57"]),
        (sl.select.LayerWise(58), ["58", r"1\.\.57"]),
        (sl.select.Named("2.wieght"), [r"2\.wieght", r"2\.weight"]),
    ],
)
def test_a_bad_subnet(subnet, words):
    with refused(*words):
        dense().fit(Unread(), subnet=subnet)


@pytest.mark.parametrize("value", NOT_FINITE)
@pytest.mark.parametrize(("field", "word"), [("x", "input"), ("y", "target")])
def test_training_data_that_is_not_finite(device, field, word, value):
    p = dense("regression", device, outputs=1, size=None)
    laplace = p.fit()
    getattr(p, field)[6, 0] = value
    for call in p.fit, laplace.update, laplace.tune, lambda data: p.fit(data, subnet=5):
        with refused("NaN or infinity", word, "batch 1, row 2"):
            call(p.batches(4))


@pytest.mark.parametrize("memory_limit", [1, 2**30])
@pytest.mark.parametrize("subnet", [range(20), 5], ids=["indices", "size"])
@pytest.mark.parametrize("row", [0, 6])
def test_outputs_that_are_not_finite(memory_limit, subnet, row):
    p = dense("regression")
    model = Net(lambda m, x: m.net(x) / x[:, :1], net=p.model)
    p.x[row, 0] = 0
    with refused("output", "NaN or infinity", f"batch {row // 4}, row {row % 4}"):
        sl.fit(model, p.batches(4), "regression", subnet, memory_limit=memory_limit)


@pytest.mark.parametrize("value", NOT_FINITE)
def test_weights_that_are_not_finite(value):
    p = dense()
    p.model[2].bias.data[1] = value
    with refused(r"2\.bias", "NaN or infinity"):
        p.fit(Unread(), subnet=[0])


def test_a_gradient_that_is_not_finite():
    model = Net(lambda m, x: m.layer(x).abs().sqrt(), layer=nn.Linear(2, 1, bias=False))
    data = [(torch.tensor([[1.0, 2], [3, 1], [0, 0]]), torch.zeros(3))]
    with refused(r"layer\.weight", "NaN or infinite"):
        sl.fit(model, data, "regression", [0, 1])


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_label_outside_the_classes(device, label):
    p = dense(device=device)
    p.y = p.y.to(torch.tensor(label).dtype)
    p.y[5] = label
    with refused(f"Label {label}", "3 classes", "batch 1, row 1"):
        p.fit()


def test_a_bernoulli_target_outside_the_unit_interval():
    p = dense("bernoulli")
    p.y[5, 0] = -1
    with refused("Label -1", r"0\.\.1", "batch 1, row 1"):
        p.fit()


def test_targets_that_would_broadcast():
    p = dense("regression")
    with refused(r"\(9,\)", r"\(9, 3\)"):
        p.fit([(p.x, p.y[:, 0])])
    with refused("9 inputs", r"\(8, 3\)"):
        p.fit([(p.x, p.y[:8])])


@pytest.mark.parametrize("options", [{}, {"engine": "loop"}, {"memory_limit": 1}, {"subnet": 5}])
@pytest.mark.parametrize(
    ("likelihood", "squash"), [("classification", nn.Softmax(dim=1)), ("bernoulli", nn.Sigmoid())]
)
def test_outputs_that_are_already_probabilities(likelihood, squash, options):
    p = dense(likelihood)
    p.model.append(squash)
    with refused("already probabilities", "logits"):
        p.fit(**options)


def test_probabilities_that_are_indexed_afterwards():
    p = dense("bernoulli", outputs=1)
    model = Net(lambda m, x: m.net(x).sigmoid()[:, 0], net=p.model)
    with refused("already probabilities", "logits"):
        sl.fit(model, p.batches(), "bernoulli", p.indices)


@pytest.mark.parametrize("label_shape", [(9,), (9, 1)])
@pytest.mark.parametrize("flat", [False, True])
def test_one_logit_with_classification(flat, label_shape):
    p = dense("bernoulli", outputs=1)
    p.model.append(nn.Flatten(0) if flat else nn.Identity())
    with refused("one logit", '"bernoulli"'):
        p.fit([(p.x, p.y.long().reshape(label_shape))], likelihood="classification")


def test_data_without_examples():
    p = dense()
    laplace, nothing = p.fit(), (p.x[:0], p.y[:0])
    calls = p.fit, laplace.update, laplace.tune, laplace.predict, lambda d: p.fit(d, subnet=5)
    for call in calls:
        for data in [], [nothing], DataLoader(TensorDataset(*nothing)):
            with refused("data is empty"):
                call(data)


@pytest.mark.parametrize("name", ["prior_precision", "noise_std", "temperature"])
@pytest.mark.parametrize("value", [0, -1.0, math.nan, math.inf, "wide", [1.0, 0.0, 1.0]], ids=str)
def test_a_scale_that_is_not_positive(name, value):
    p = dense("regression", size=3)
    with refused(name):
        p.fit(Unread(), **{name: value})
    with refused(name):
        p.fit().replace(**{name: value})


@pytest.mark.parametrize("name", ["prior_precision", "prior_mean", "noise_std"])
@pytest.mark.parametrize("length", [0, 2, 11])
def test_a_prior_or_noise_of_the_wrong_length(name, length):
    p = dense("regression")
    with refused(name):
        p.fit(**{name: torch.ones(length)})


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("likelihood", "clasification", "classification"),
        ("structure", "lowrank", "gram"),
        ("curvature", "hessian", "ggn"),
        ("engine", "fast", "layerwise"),
        ("noise_std", 0.5, "regression"),
        ("mc_samples", 0, "at least 1"),
        ("memory_limit", -1, "at least 1"),
        ("clip", 0, "positive"),
    ],
)
def test_a_bad_option(name, value, hint):
    with refused(name, hint):
        dense().fit(Unread(), **{name: value})


@pytest.mark.parametrize("make", [dense, convolutional])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_inputs_of_another_dtype(device, make, dtypes):
    p = make(device=device, dtype=dtypes[0])
    laplace, x = p.fit(), p.x.to(dtypes[1])
    for call in (
        lambda: p.fit([(x, p.y)]),
        lambda: laplace.predict(x),
        lambda: sl.jacobian(p.model, p.indices, x),
    ):
        with refused("float32", "float64"):
            call()


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(model.parameters(), fused=True).step()


def swap_two_weights(model):
    model[5].weight.data[0, :2] = model[5].weight.data[0, [1, 0]]


EDITS = {
    "through .data": lambda model: model[0].weight.data.mul_(2),
    "one last bit": lambda model: model[5].bias.data.view(torch.int64)[0].add_(1),
    "two signs": lambda model: model[5].bias.data[:2].neg_(),
    "a swap": swap_two_weights,
    "a fused optimiser": fused_step,
    "running statistics": lambda model: model[1].running_mean.add_(1),
    "a new layer": lambda model: model.append(nn.Linear(3, 3).to(model[0].weight)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_model_that_changed_since_the_fit(device, edit):
    p = convolutional(device=device)
    laplace = p.fit()
    before = laplace.sample(2, seed=0)
    EDITS[edit](p.model)
    for call in laplace.predict, laplace.update, laplace.tune:
        with refused("stale", error=sl.StalePosteriorError):
            call(p.batches())
    with refused("stale", error=sl.StalePosteriorError):
        laplace.sample_outputs(p.x, 2)
    oracle.assert_matches(laplace.sample(2, seed=0), before)


def test_restoring_the_weights_revives_the_posterior():
    p = dense()
    laplace = p.fit()
    p.model[0].weight.data.mul_(2)
    with refused("stale"):
        laplace.predict(p.x)
    p.model[0].weight.data.div_(2)
    p.assert_predicted(laplace.predict(p.x))


@pytest.mark.parametrize("subnet", [sl.select.Named("*"), 0.9], ids=["selector", "size"])
@pytest.mark.parametrize("structure", ["full", "auto", "gram"])
def test_a_posterior_too_large_for_memory(structure, subnet):
    class Endless:
        def __len__(self):
            return 10**7

        def __getitem__(self, index):
            pytest.fail("the data was read")

    p = problem(lambda: nn.Linear(1000, 1000), (1000,), "regression", dtype=torch.float32)
    words = r"[\d,]{15,} bytes", "gram", "diag", "smaller subnet"
    with refused(*words, error=sl.TooLargeError):
        p.fit(DataLoader(Endless(), batch_size=8), subnet=subnet, structure=structure)


@pytest.mark.parametrize(
    "call, advice",
    [
        (lambda laplace, data: laplace.predict(data), "Pass top_k"),
        (lambda laplace, data: laplace.tune(data), r"\. Tune on the evidence instead[^_]*$"),
    ],
)
def test_advice_suits_the_call_that_failed(call, advice, monkeypatch):
    data = [(torch.randn(2, 3), torch.tensor([0, 1]))]
    laplace = sl.fit(nn.Linear(3, 700), data, "classification", range(9), curvature="mc")
    monkeypatch.setattr("subnetlap.support.memory.available_bytes", lambda device: 2**20)
    with pytest.raises(sl.TooLargeError, match=advice):
        call(laplace, data)
