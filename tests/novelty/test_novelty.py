"""Novelty's ingredients against float64 formulas, and what must not change it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.novelty import combined as novelty
from tests.helpers.problems.calibration import STRUCTURES, Problem, assert_same


def input_scores(train, new):
    """For inputs (examples, positions, n), with a 1 appended for the bias."""
    train, new = (F.pad(each, (0, 1), value=1.0) for each in (train, new))
    factor = torch.einsum("eti,etj->ij", train, train) / train[..., 0].numel()
    unit = factor.diagonal().mean()
    inverse = torch.linalg.inv(factor / unit + 1e-4 * torch.eye(len(factor)))
    whitened, length = torch.einsum("eti,ij,etj->e", new, inverse, new), new.square().sum((1, 2))
    return torch.stack([whitened / length, length / new.shape[1] / factor.trace()], dim=1).log()


def test_each_layers_scores_where_the_fit_kept_no_activations(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 3)).double()
    x, new, y = torch.rand(50, 2, 5, 5).double(), torch.randn(4, 2, 5, 5).double(), torch.arange(50)
    laplace = sl.fit(model, [(x, y % 3)], "classification", structure="kron", clip=1e9)
    conv = input_scores(F.unfold(x, 3).mT, F.unfold(new, 3).mT)
    head = input_scores(model[:3](x)[:, None], model[:3](new)[:, None])
    assert torch.allclose(laplace.predict(new).novelty, head[:, 0], atol=1e-4)

    calibrated, seen, score = laplace.calibrate([(x, y % 3)]), [], novelty.Novelty.__call__
    monkeypatch.setattr(novelty.Novelty, "__call__", lambda *a: seen.append(a[1]) or score(*a))
    calibrated.predict(new)
    assert torch.allclose(seen[-1].layers.flatten(1), torch.cat([conv, head], dim=1), atol=1e-4)


@pytest.mark.parametrize("kind", ["classification", "positions", "regression"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_before_calibration_it_is_the_share_of_the_prior(kind, structure):
    problem = Problem(kind)
    subnet = sl.select.Named("0.*")  # with no head, whose inputs would be scored instead
    laplace = problem.fit(structure, subnet=subnet, prior_precision=3.0)
    x = problem.inputs(5, off_plane=0.3)
    rows = sl.jacobian(problem.model, laplace.subnet, x)[0]
    rows = rows if kind == "regression" else rows - rows.mean(dim=-2, keepdim=True)
    left = (rows @ torch.linalg.inv(laplace.precision()) * rows).sum(dim=(-1, -2))
    expected = (3 * left / rows.square().sum(dim=(-1, -2))).log()
    for covariance in None, False:
        assert torch.allclose(laplace.predict(x, covariance=covariance).novelty, expected)


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_it_is_standardised_on_new_data_too(structure):
    problem = Problem("classification")
    laplace = problem.fit(structure, 300).calibrate([problem.draw(600)])
    values = laplace.predict(problem.inputs(1000)).novelty
    assert (float(values.mean()), float(values.std())) == pytest.approx((0, 1), abs=0.2)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(9, 5), nn.Linear(5, 6), nn.Linear(6, 3)

    def forward(self, tokens):
        mask = (tokens > 0).unsqueeze(2)
        return self.head((self.inner(self.table(tokens)).tanh() * mask).sum(1) / mask.sum(1))


def test_padding_changes_nothing():
    torch.manual_seed(0)
    model, x, y = Tokens().double(), torch.randint(1, 9, (60, 5)), torch.randint(3, (60,))
    x[::2, 3:] = 0
    laplace, padded = sl.fit(model, [(x, y)], "classification", structure="kron"), F.pad(x, (0, 4))
    mixed = [(x[:25], y[:25]), (padded[25:], y[25:])]
    expected = laplace.calibrate([(x, y)]).predict(x)
    assert_same(laplace.calibrate(mixed).predict(padded), expected, 1e-4)


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_extreme_inputs(structure):
    problem = Problem("classification")
    laplace = problem.fit(structure).calibrate([problem.draw(60)])
    x = problem.inputs(3) * torch.tensor([0, 1e12, torch.nan]).unsqueeze(1)
    prediction = laplace.predict(x)
    assert prediction.novelty.isfinite().tolist() == [True, True, False]
    assert torch.equal(prediction.probs[:2].argmax(dim=1), prediction.mean[:2].argmax(dim=1))
    assert prediction.probs[2].isnan().all()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.head = nn.ModuleList(nn.Linear(6, 5) for _ in range(2)), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(torch.stack([self.experts[int(row[0] > 0)](row) for row in x]).tanh())


def test_a_layer_that_an_example_does_not_reach_is_no_sign():
    torch.manual_seed(0)
    model, x, y = Experts().double(), torch.randn(40, 6).double(), torch.randint(3, (40,))
    laplace = sl.fit(model, [(x, y)], "classification", structure="kron").calibrate([(x, y)])
    together, alone = laplace.predict(x[:6]).novelty, laplace.predict(x[2:3]).novelty
    assert together.abs().max() < 4
    assert torch.allclose(together[2:3], alone)
