"""What makes `Greedy` affordable on a pretrained model, tried on small ones."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subnetlap as sl
from subnetlap.cpu import pages
from subnetlap.select import Greedy, LargestGradient, Named, Trainable, scoring, squares
from subnetlap.select.sampled_rows import RowSampler
from tests.helpers import oracle
from tests.helpers.checks import count_calls, refused
from tests.helpers.problems.selection import batches, brute_force, curvature_and_rows, problem
from tests.helpers.zoo import seeded


class Text(nn.Module):
    """A lookup alone, one tied to a Linear, a convolution, `x @ W`, and a layer used twice."""

    def __init__(self, classes):
        super().__init__()
        self.words, self.kinds = nn.Embedding(7, 4), nn.Embedding(7, 4, padding_idx=0)
        self.conv, self.twice = nn.Conv1d(4, 4, 2, groups=2), nn.Linear(4, 20)
        self.right, self.unused = nn.Parameter(torch.randn(20, 4) / 4), nn.Linear(2, 2)
        self.head = nn.Linear(7, classes)

    def forward(self, tokens):
        h = self.conv((self.words(tokens) + self.kinds(tokens)).mT).mT.tanh()
        h = (self.twice(h).tanh() + self.twice(h[:, :1])) @ self.right
        return self.head(F.linear(h, self.words.weight).tanh().mean(1))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("by_layer, wide", [(True, True), (True, False), (False, False)])
def test_both_scores_match_the_oracle(classes, by_layer, wide, monkeypatch):
    monkeypatch.setattr(pages, "_LEAST_BYTES", 1)
    monkeypatch.setattr(squares, "_WIDE", 0 if wide else 10**9)
    wides = count_calls(monkeypatch, squares, "_add_wide")
    monkeypatch.setattr(scoring, "_BY_LAYER_FROM", 0 if by_layer else 10**9)
    monkeypatch.setattr(squares, "_TILE_ELEMENTS", 64)
    layers, lookups = (count_calls(monkeypatch, squares, f) for f in ("_add_layer", "_add_lookups"))
    shared, found = count_calls(monkeypatch, RowSampler, "both"), []

    class Scores(Greedy):
        def _select(self, task):
            found.extend(scoring.Scorer(task, 1, 0).both(task.subsample, 100))

    with seeded(0):
        model, x = Text(classes).double(), torch.randint(7, (6, 5))
    Scores(1)(model, batches(x, x[:, 0] % 2), "classification")
    curvature, rows = curvature_and_rows(model, x, "classification")
    sensitivity, diagonal = (torch.cat(list(map(torch.from_numpy, each))) for each in found)
    oracle.assert_matches(sensitivity, rows.square().sum(0) / 6)
    oracle.assert_matches(diagonal, curvature.diagonal())
    assert (len(layers), len(lookups)) == ((4 * (classes - 1), classes - 1) if by_layer else (0, 0))
    assert len(shared) == (classes == 2) and bool(wides) == wide


@pytest.mark.parametrize("busy", [[], [2], [0, 2, 3]])
def test_a_wide_layers_idle_positions_add_nothing(busy):
    with seeded(0):
        left, right, weights = torch.zeros(3, 5, 300), torch.randn(3, 5, 1000), torch.rand(2, 3)
        left[:, busy] = torch.randn(3, len(busy), 300)
    squares._add_wide(left, right, weights, sums := torch.ones(2, 300, 1000))
    wanted = torch.tensordot(weights.double(), (left.double().mT @ right.double()).square(), 1)
    oracle.assert_matches(sums, 1 + wanted, 1e-5)


@pytest.mark.parametrize("positions", [(), (2,)])
def test_few_examples_go_through_the_model_once_for_both_matrices(positions, monkeypatch):
    model, x, y = problem("classification", positions)
    separate = count_calls(monkeypatch, RowSampler, "curvature")
    wanted = brute_force(*curvature_and_rows(model, x, "classification"), 6)
    assert Greedy(6)(model, batches(x, y), "classification").indices.tolist() == wanted
    assert not separate


@pytest.mark.parametrize("inputs", [4, 400], ids=["all are candidates", "scored first"])
def test_among_keeps_to_some_weights(inputs):
    model, x, y = problem(inputs=inputs, examples=8)
    model[2].requires_grad_(False)
    pool = Trainable()(model).indices[1:].flip(0)
    subnet = Greedy(5, among=sl.Subnet.from_indices(model, pool))(
        model, batches(x, y), "classification"
    )
    J, f = oracle.jacobian(model, x, pool)
    rows, left = (J - J.mean(1, keepdim=True)).flatten(0, 1), oracle.ggn(J, f, "classification")
    # The oracle is quick enough among the picks and their best rivals.
    near = torch.isin(pool, subnet.indices)
    near[rows.square().sum(0).topk(25).indices] = True
    wanted = pool[near][brute_force(left[near][:, near], rows[:, near], 5)]
    assert subnet.indices.tolist() == sorted(wanted.tolist())
    laplace = sl.fit(model, batches(x, y), "classification", Greedy(0.5, among=Named("0.bias")))
    assert laplace.subnet.counts == {"0.bias": 3}


def test_among_refuses_what_it_cannot_give():
    model, x, y = problem()
    with refused("among= has 6"):
        Greedy(7, among=Named("0.bias"))(model, batches(x, y), "classification")
    for among in "trainable", LargestGradient(5):
        with refused("among takes"):
            Greedy(3, among=among)


def test_a_selection_shows_one_bar_with_a_total(capsys):
    model, x, y = problem(inputs=400)
    sl.fit(model, batches(x, y), "classification", 30, progress=True)
    shown = capsys.readouterr().err
    percents = list(map(int, re.findall(r"Select:.*?(\d+)/100", shown)))
    assert percents == sorted(percents) and (percents[0], percents[-1]) == (0, 100)
    assert len(percents) == shown.count("Select") and "Sample" not in shown
