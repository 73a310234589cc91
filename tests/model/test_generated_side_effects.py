"""Random models with side effects, on random batches with lists and shared tensors."""

import copy
from collections import OrderedDict

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import subnetlap as sl
from tests.helpers.problems.labelled import normal
from tests.helpers.side_effects import assert_matches_own_call
from tests.helpers.state import unchanged
from tests.helpers.zoo import seeded

WIDTH = 3


def cache(self, h, _):
    if h.shape[1] > self.length:
        self.length = h.shape[1]
        self.table = torch.arange(self.length)[:, None].double().sin()
    return h + self.table[: h.shape[1]]


def cached_weight(self, h, _):
    if "gain" not in self.memo:
        self.memo["gain"] = self.layer.bias.exp()
    return h * self.memo["gain"]


def counters(self, h, _):
    self.calls += 1
    self.count.add_(1)
    self.total += len(h)
    self.log.append(h.detach())
    return h


def renorm(self, h, _):
    self.layer.weight.data = self.layer.weight.data.renorm(2, 0, 0.4)
    return h


def clamp(self, h, _):
    self.layer.weight.data.clamp_(-0.3, 0.3)
    return h


def mask(self, h, _):
    with torch.no_grad():
        self.layer.weight *= torch.ones(WIDTH, WIDTH).tril()
    return h


def looks_at_values(self, h, _):
    return h / 100 if h.abs().max() > 1e3 else h


def listed_lengths(self, h, extras):
    kept = torch.arange(h.shape[1]) < torch.tensor(extras["lengths"])[:, None]
    return h * kept[..., None]


def listed_names(self, h, extras):
    pairs = zip(h, extras["names"], strict=True)
    return torch.stack([row if name == "plain" else row.cos() for row, name in pairs])


def own_scale(self, h, extras):
    return h * extras["own"][:, None, None]


def shared_vector(self, h, extras):
    return h * extras["vector"]


def shared_list(self, h, extras):
    return h * sum(extras["factors"])


def shared_mask(self, h, extras):
    return extras["mask"] @ h


def shared_edges(self, h, extras):
    sources, targets = extras["edges"]
    return h.index_add(2, targets, h[..., sources])


def decay(self, h, _):
    self.layer.weight.data *= 0.99
    return h


def counted_gain(self, h, _):
    self.total += 1
    return h * self.total


def batch_mean(self, h, _):
    return h - h.mean(0) / 2


HARMLESS = [cache, cached_weight, counters, renorm, clamp, mask, looks_at_values]
HARMLESS += [listed_lengths, listed_names, own_scale]
HARMLESS += [shared_vector, shared_list, shared_mask, shared_edges]
HARMFUL = [decay, counted_gain, batch_mean]


class Block(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.layer = effect, nn.Linear(WIDTH, WIDTH)
        self.length, self.table, self.memo = 0, None, OrderedDict()
        self.calls, self.count, self.log = 0, torch.zeros(()), []
        self.register_buffer("total", torch.ones(()))

    def forward(self, h, extras):
        return self.layer(self.effect(self, h, extras)).tanh()


class Model(nn.ModuleList):
    def forward(self, h, extras):
        for block in self:
            h = block(h, extras)
        return h.mean(1)[:, :2]


@st.composite
def batches(draw):
    """Sizes are as small as the shared inputs' lengths, so that they often coincide."""
    size, length, seed = (draw(st.integers(*ends)) for ends in ((1, 4), (2, 4), (0, 99)))

    def each(values):
        return draw(st.lists(values, min_size=size, max_size=size))

    extras = {
        "lengths": each(st.integers(1, length)),
        "names": each(st.sampled_from(["plain", "cosine"])),
        "own": normal(size, seed=seed + 1),
        "vector": normal(WIDTH, seed=seed + 2),
        "factors": [0.5, 0.25, 1.0],
        "mask": normal(length, length, seed=seed + 3),
        "edges": torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]),
    }
    return normal(size, length, WIDTH, seed=seed), extras


NEEDS = {listed_lengths: "lengths", listed_names: "names", own_scale: "own"}
NEEDS |= {
    shared_vector: "vector",
    shared_list: "factors",
    shared_mask: "mask",
    shared_edges: "edges",
}


@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@settings(max_examples=40, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(
    effects=st.lists(st.sampled_from(HARMLESS), min_size=1, max_size=4),
    harmful=st.sampled_from([None] * 9 + HARMFUL),
    data=st.lists(batches(), min_size=2, max_size=3),
    memory_limit=st.sampled_from([1, 2**30]),
    called_before=st.booleans(),
)
def test_a_model_matches_its_own_call_or_is_refused(
    effects, harmful, data, memory_limit, called_before
):
    with seeded(0):
        model = Model(map(Block, [*effects, *filter(None, [harmful])])).double()
    needed = [NEEDS[effect] for effect in effects if effect in NEEDS]
    *fitted, later = [(x, {name: extras[name] for name in needed}) for x, extras in data]
    if called_before and cached_weight not in effects:  # whose cache the user's call would pin
        model(*fitted[0])
    held = [(b.length, b.calls, len(b.log), dict(b.memo)) for b in model]
    inputs = copy.deepcopy(fitted)

    with unchanged(model):
        try:
            assert_matches_own_call(model, fitted, later, memory_limit=memory_limit)
        except sl.UnsupportedModelError:
            if harmful is None:
                raise
    assert held == [(b.length, b.calls, len(b.log), b.memo) for b in model]
    assert repr(inputs) == repr(fitted)
