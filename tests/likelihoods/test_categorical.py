"""Classification against autograd's Hessian of torch's own cross-entropy."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.likelihoods import Categorical
from tests.helpers import oracle
from tests.helpers.likelihood_oracle import assert_all_curvatures, assert_posterior
from tests.helpers.problems.labelled import dense, normal, problem

WEIGHT = torch.tensor([0.5, 3.0, 0.0], dtype=torch.float64)


def cross_entropy(y, axis=1, **options):
    return lambda f: F.cross_entropy(f.movedim(axis, 1), y.cpu(), reduction="sum", **options)


def labels(*shape):
    return torch.randint(3, shape, generator=torch.Generator().manual_seed(0))


def pixels(device, height, width):
    def make():
        return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 3, 1))

    p = problem(make, (1, height, width), "classification", device, examples=3, size=15)
    p.y = labels(3, height, width)
    return p


def sequences(device, steps):
    return problem(lambda: dense().model, (steps, 5), "classification", device, examples=4, size=20)


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_plain_labels(device, classes):
    p = dense(device=device, outputs=classes)
    assert_all_curvatures(p, cross_entropy(p.y))


@pytest.mark.parametrize("ignore_index", [-100, 255, 0])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_class_weights_and_ignored_labels(device, weight, ignore_index):
    p = dense(device=device)
    p.y[[0, 4]] = ignore_index
    nll = cross_entropy(p.y, weight=weight, ignore_index=ignore_index)
    assert_all_curvatures(p, nll, likelihood=Categorical(weight, ignore_index))


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_soft_labels(device, weight):
    p = dense(device=device)
    p.y = normal(9, 3).softmax(dim=1)
    assert_all_curvatures(p, cross_entropy(p.y, weight=weight), likelihood=Categorical(weight))


@pytest.mark.parametrize("structure", ["full", "gram"])
def test_a_temperature_divides_the_log_likelihood(device, structure):
    p = dense(device=device)
    for laplace in (
        p.fit(structure=structure, temperature=2.5),
        p.fit(structure=structure).replace(temperature=2.5),
    ):
        assert_posterior(p, laplace, lambda f: cross_entropy(p.y)(f) / 2.5)


@pytest.mark.parametrize("size", [(2, 4), (3, 2), (1, 1), (1, 4)], ids=str)
def test_a_class_for_each_pixel(device, size):
    p = pixels(device, *size)
    p.y[0, 0, 0] = -100
    nll = cross_entropy(p.y, weight=WEIGHT)
    # With a height of 3, the labels (N, 3, 2) fit the axes 1 and 2 alike.
    class_dim = 1 if size[0] == 3 else None
    assert_all_curvatures(p, nll, likelihood=Categorical(WEIGHT), class_dim=class_dim)


def test_one_hot_pixels(device):
    p = pixels(device, 2, 4)
    nll = cross_entropy(p.y)
    p.y = F.one_hot(p.y, 3).movedim(-1, 1)
    assert_posterior(p, p.fit(), nll)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_class_for_each_step(device, steps):
    p = sequences(device, steps)
    p.y[1, -1] = -100
    assert_all_curvatures(p, cross_entropy(p.y, axis=2))


def test_where_two_axes_fit_class_dim_decides(device):
    p = sequences(device, 3)
    with pytest.raises(sl.SubnetlapError, match="class_dim"):
        p.fit()
    for class_dim in 1, 2, -1, -2:
        laplace = p.fit(class_dim=class_dim)
        assert_posterior(p, laplace, cross_entropy(p.y, axis=class_dim))
        oracle.assert_matches(laplace.predict(p.x).probs.sum(dim=class_dim), torch.ones(4, 3))
    for class_dim in 0, 3, -3:
        with pytest.raises(sl.SubnetlapError, match="class_dim"):
            p.fit(class_dim=class_dim)


def test_sequences_of_several_lengths_keep_the_class_axis(device):
    long, square = sequences(device, 4), sequences(device, 3)
    square.indices = long.indices
    laplace = long.fit([*long.batches(), *square.batches()])
    oracle.assert_matches(laplace.precision(), long.precision() + square.precision() - long.eye)


def test_each_pixel_has_its_own_covariance_and_probabilities(device):
    p = pixels(device, 2, 4)
    laplace = p.fit()
    prediction = laplace.predict(p.x)
    J, f = (each.movedim(1, 3).flatten(0, 2) for each in p.jacobian)
    covariance = oracle.output_covariance(J, laplace.precision())
    oracle.assert_matches(prediction.covariance, covariance.view(3, 2, 4, 3, 3))
    weights = normal(20000, 15) @ torch.linalg.cholesky(laplace.precision().cpu().inverse()).T
    probs = (f + torch.einsum("pcs,ns->npc", J, weights)).softmax(dim=2).mean(dim=0)
    oracle.assert_matches(prediction.probs, probs.view(3, 2, 4, 3).movedim(3, 1), 0.01)


def test_bad_class_weights_and_soft_labels_are_refused():
    p = dense()
    with pytest.raises(sl.SubnetlapError, match="2 entries for 3 classes"):
        p.fit(likelihood=Categorical([1, 2]))
    with pytest.raises(sl.SubnetlapError, match="negative"):
        Categorical([1, -2, 1])
    with pytest.raises(sl.SubnetlapError, match='sum to 1.*"bernoulli"'):
        p.fit([(p.x, torch.ones(9, 3))])


def test_a_file_names_its_likelihood_as_a_user_would_write_it(tmp_path):
    model = nn.Linear(2, 2).double()
    data = [(normal(4, 2), torch.tensor([0, 1, 0, 1]))]
    sl.fit(model, data, Categorical(weight=[1, 2])).save(tmp_path / "file")
    with pytest.raises(sl.SubnetlapError, match=r"as Categorical\(weight=\(1.0, 2.0\), ignore"):
        sl.load(tmp_path / "file", model, likelihood="regression")
