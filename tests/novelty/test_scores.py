"""A new score is one class and a line in the table, and files say which scores they have."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import subnetlap as sl
from subnetlap.novelty.activations import Neighbours
from subnetlap.novelty.base import Score
from subnetlap.novelty.registry import SCORES
from tests.helpers.problems.serving import Net, assert_same, fitted, head

X = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))


class Flatness(Score):
    """How much closer together the logits are than they usually were."""

    name = "flatness"
    reads_variances = False

    @classmethod
    def applies(cls, features):
        return features.outputs.shape[1] > 0

    @classmethod
    def weight(cls, features):
        return 100.0

    @classmethod
    def learn(cls, features, state):
        return cls(usual=features.outputs.mean(dim=0))

    def forward(self, features):
        return (self.usual - features.outputs)[:, 0]


def calibrated(last_layer=True):
    torch.manual_seed(0)
    model = Net()
    subnet = head(model) if last_layer else None
    return model, fitted(model, X, "classification", subnet, calibrated=True, structure="kron")


def assert_follows_flatness(novelty, model):
    flatness = -(model(X).var(dim=1) + 0.01).log()
    assert torch.corrcoef(torch.stack([novelty, flatness]))[0, 1] > 0.99


def test_a_new_score_works_on_every_route(monkeypatch, tmp_path):
    plain = calibrated()[1]
    monkeypatch.setitem(SCORES, Flatness.name, Flatness)
    model, laplace = calibrated()
    wanted = laplace.predict(X)
    assert_follows_flatness(wanted.novelty, model)
    test = [(X, wanted.probs.argmax(dim=1))]
    assert str(laplace.evaluate(test, unfamiliar=X / 9)) != str(
        plain.evaluate(test, unfamiliar=X / 9)
    )

    laplace.save(tmp_path / "file")
    module = copy.deepcopy(sl.load(tmp_path / "file", model).to_module())
    assert module.exportable
    assert_same(module(X), wanted)
    shapes = ({0: torch.export.Dim("batch")},)
    assert_same(torch.export.export(module, (X[:3],), dynamic_shapes=shapes).module()(X), wanted)

    assert "novelty.weights" not in load_file(tmp_path / "file")  # which older releases insist on
    monkeypatch.delitem(SCORES, Flatness.name)
    with pytest.raises(sl.CheckpointError, match="'flatness'"):
        sl.load(tmp_path / "file", model)


def test_a_new_score_works_without_a_backward_pass(monkeypatch, tmp_path):
    monkeypatch.setitem(SCORES, Flatness.name, Flatness)
    model, laplace = calibrated(last_layer=False)
    laplace.save(tmp_path / "file")
    module = sl.load(tmp_path / "file", model).to_module(backward=False)
    assert_follows_flatness(module(X)["novelty"], model)


def test_a_file_keeps_a_score_that_new_calibrations_drop(monkeypatch, tmp_path):
    model, laplace = calibrated()
    wanted = laplace.predict(X).novelty
    laplace.save(tmp_path / "file")
    monkeypatch.setattr(Neighbours, "weight", lambda features: 0.0)
    assert not torch.allclose(calibrated()[1].predict(X).novelty, wanted, atol=0.01)
    torch.testing.assert_close(sl.load(tmp_path / "file", model).predict(X).novelty, wanted)
