"""Ways in which a calibration, or its report, could mislead."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import mlp, normal, seeded, targets
from tests.helpers.zoo.case import Net


def labelled(model, likelihood, count, seed):
    x = normal(count, 4, seed=seed)
    return [(x, targets(2 * model(x), likelihood, seed=seed + 1))]


@pytest.mark.parametrize(
    "name, weighted",
    [
        ("classification", sl.likelihoods.Categorical(weight=[0.002, 0.01, 0.03])),
        ("bernoulli", sl.likelihoods.Bernoulli(pos_weight=20)),
    ],
)
def test_weights_on_classes_do_not_bend_the_probabilities(name, weighted):
    model = mlp()
    train, held, ((x, y),) = (labelled(model, name, 400, seed) for seed in (0, 2, 4))
    plain, found = (
        sl.metrics.nll(sl.fit(model, train, each).calibrate(held).predict(x), y)
        for each in (name, weighted)
    )
    assert abs(found - plain) < 0.015


@pytest.mark.parametrize("mask", [[0, 0, -1e9], [0, 0, -9e15], [0, -1e9, -1e9]])
def test_a_masked_class_stays_impossible(mask):
    mask = torch.tensor(mask, dtype=torch.float64)
    model = Net(lambda self, x: self.net(x) + mask, net=mlp())
    train, held = (labelled(model, "classification", 90, seed) for seed in (0, 2))
    probs = sl.fit(model, train, "classification").calibrate(held).predict(30 * normal(9, 4)).probs
    assert probs[:, mask < 0].max() < 1e-30
    assert_matches(probs.sum(dim=1), torch.ones(9))


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("classification", nn.Identity),
        ("classification", nn.LogSoftmax),
        ("bernoulli", nn.Identity),
    ],
)
def test_a_raw_unix_time_makes_it_no_surer_than_a_large_feature(name, last):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), last(dim=1)).double()
    train, held = (labelled(model, name, 150, seed) for seed in (0, 2))
    laplace = sl.fit(model, train, name).calibrate(held)
    large, huge = (laplace.predict(size * torch.eye(4).double()) for size in (1e3, 1.7e9))
    assert (huge.entropy > large.entropy - 0.05).all()
    assert huge.entropy.min() > 0.3


def test_flawless_rows_leave_a_calibrated_model_as_it_is():
    torch.manual_seed(0)
    model = nn.Linear(4, 3).double().requires_grad_(False)
    model.weight *= 100
    x = normal(8000, 4)
    truth = model(x).softmax(dim=1)
    assert 0.98 < truth.amax(dim=1).mean() < 0.995
    laplace = sl.fit(model, [(x[:300], truth[:300])], "classification")
    probs = laplace.calibrate([(x[300:500], truth[300:500].argmax(dim=1))]).predict(x[500:]).probs
    found, best = (-(truth[500:] * p.log()).sum(dim=1).mean() for p in (probs, truth[500:]))
    assert found < 1.25 * best


def test_a_timid_model_is_still_sharpened():
    model = mlp()
    train, held, ((x, y),) = (
        [(x, targets(8 * model(x), "classification", seed=seed + 1))]
        for seed, x in enumerate(normal(3, 400, 4))
    )
    found = sl.metrics.nll(sl.fit(model, train, "classification").calibrate(held).predict(x), y)
    assert found < sl.metrics.nll((8 * model(x).detach()).softmax(dim=1), y) + 0.04


def test_the_data_of_the_fit_is_noticed():
    model = mlp()
    train = labelled(model, "classification", 60, 0)
    with pytest.warns(sl.SubnetlapWarning, match="data of the fit"):
        sl.fit(model, train, "classification").calibrate(train)


def test_the_data_of_the_fit_is_noticed_with_some_examples_unlabelled():
    model = mlp()
    train = labelled(model, "classification", 60, 0)
    train[0][1][::4] = -100
    with pytest.warns(sl.SubnetlapWarning, match="data of the fit"):
        sl.fit(model, train, "classification").calibrate(train)


def test_a_shift_that_needs_no_variance_leaves_some():
    model, sets = mlp(outputs=1), [normal(150, 4, seed=seed) for seed in range(3)]
    train, held, shifted = (
        [(x, targets(model(x), "regression", 9 + i))] for i, x in enumerate(sets)
    )
    prediction = (
        sl.fit(model, train, "regression").calibrate(held, shifted=shifted).predict(sets[2])
    )
    assert (prediction.variance / prediction.noise_variance).mean() > 1e-3


@pytest.mark.parametrize("by_position", [False, True])
def test_padding_is_not_unfamiliar(by_position):
    class Tagger(nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    model = seeded(Tagger(nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 3)))
    tokens = torch.randint(1, 9, (40, 6), generator=torch.Generator().manual_seed(0))

    def padded(width):
        ids = nn.functional.pad(tokens, (0, width - 6))
        inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
        return tuple(inputs.values()) if by_position else inputs

    data = [(padded(6), tokens % 3)]
    report = sl.fit(model, data, "classification").evaluate(data, unfamiliar=padded(30))
    assert all(abs(each[0] - 0.5) < 0.02 for each in report.scores["unfamiliar_auroc"].values())
