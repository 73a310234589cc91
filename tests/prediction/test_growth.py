"""How the work of a default posterior grows with positions, classes and heads, in operations."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import subnetlap as sl
from tests.helpers.operations import recorded
from tests.helpers.saved_files import checksum, contents
from tests.helpers.zoo import seeded


def small_tagger(length):
    model = nn.Sequential(nn.Embedding(20, 4), nn.Tanh(), nn.Linear(4, 3))
    return model, torch.randint(20, (9, length)), "classification", {}


def segmenter(length):
    model = nn.Sequential(nn.Conv2d(20, 18, 3, padding=1), nn.ReLU(), nn.Conv2d(18, 3, 1))
    return model, torch.randn(9, 20, 8, length // 8), "classification", {"class_dim": 1}


def sequence_regressor(length):
    model = nn.Sequential(nn.Linear(60, 60), nn.Tanh(), nn.Linear(60, 2))
    return model, torch.randn(9, length, 60), "regression", {}


def targets(model, x, likelihood, class_dim=-1):
    f = model(x).detach()
    f = f + f.std() * torch.randn_like(f)
    return f if likelihood == "regression" else f.argmax(dim=class_dim)


def work(call, *arguments):
    """The call's result; and its multiplications, and the elements of the tensors that it made."""
    result, operations = recorded(call, *arguments)
    elements = sum(each.allocated for each in operations.ran)
    return result, torch.tensor([operations.multiplications, elements])


@pytest.mark.parametrize("build", [small_tagger, segmenter, sequence_regressor])
def test_the_work_is_linear_in_the_positions(build, monkeypatch):
    # The search is bounded, and its many small operations are slow to record.
    monkeypatch.setattr("subnetlap.calibration.search.Search._clean_nll", lambda *_: 1.0)
    with seeded(0):
        model, x, likelihood, options = build(512)
        y = targets(model, x, likelihood, **options)
    laplace = sl.fit(model, [(x[:2], y[:2])], likelihood, **options)
    counts = []
    for length in 32, 128:
        with seeded(1):
            x = build(length)[1]
            data = [(x, targets(model, x, likelihood, **options))]
        calibrated, calibrating = work(laplace.calibrate, data)
        calls = (calibrated.evaluate, data), (calibrated.predict, x), (calibrated.predict, x[:1])
        counts.append(torch.stack([calibrating, *(work(*call)[1] for call in calls)]))
    assert (counts[1] <= 4.1 * counts[0]).all(), counts[1] / counts[0]


class Scaled(nn.Linear):
    def forward(self, x):
        return (3 * super().forward(x)).log_softmax(dim=1)


@pytest.mark.parametrize(("head", "classes"), [(Scaled, 2500), (nn.Linear, 40)])
def test_plain_probabilities_of_many_classes_take_no_matrix(head, classes, monkeypatch):
    monkeypatch.setattr("subnetlap.prediction.closed_form.many_classes._MOST_FACTORISED", 10)
    with seeded(0):
        model = head(3, classes)
        x = torch.randn(40, 3)
    model.bias.data[:3] += 7 if head is nn.Linear else 2.5
    options = {
        "structure": "kron",
        "curvature": "mc",
        "prior_precision": 3 if head is nn.Linear else 20,
    }
    laplace = sl.fit(model, [(x, targets(model, x, "classification"))], "classification", **options)
    assert ("remainder" in repr(laplace)) == (classes > 40)
    found, operations = recorded(laplace.predict, x[:2], samples=1024, covariance=False)
    assert not operations.named("linalg_cholesky_ex")

    draws = laplace.sample_outputs(x[:2], 300, seed=0) - found.mean
    probs = (found.mean + torch.cat([draws, -draws])).softmax(dim=2)
    information = torch.special.entr(probs.mean(dim=0)) - torch.special.entr(probs).mean(dim=0)
    torch.testing.assert_close(found.probs, probs.mean(dim=0), rtol=0.1, atol=2e-3)
    torch.testing.assert_close(found.mutual_information, information.sum(dim=1), rtol=0.15, atol=0)


def test_an_earlier_file_of_many_classes_keeps_its_points(tmp_path, monkeypatch):
    with seeded(0):
        model = nn.Linear(3, 12)
        x = torch.randn(20, 3)
    laplace = sl.fit(model, x, "classification", structure="kron")
    with_root = laplace.predict(x).probs
    laplace.save(tmp_path / "new")
    tensors, metadata = contents(tmp_path / "new")
    entries = json.loads(metadata["header"])
    del entries["may_skip_root"]
    header = json.dumps(entries)
    metadata |= {"header": header, "sha256": checksum(header, tensors)}
    save_file(tensors, tmp_path / "old", metadata)

    monkeypatch.setattr("subnetlap.prediction.closed_form.many_classes._MOST_FACTORISED", 10)
    new, old = (sl.load(tmp_path / name, model).predict(x).probs for name in ("new", "old"))
    assert torch.equal(old, with_root)
    assert torch.equal(new, laplace.predict(x).probs) and not torch.equal(new, with_root)


class Heads(nn.Module):
    def __init__(self, scale, mixes):
        super().__init__()
        self.body = nn.Linear(3, 4)
        self.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(4))
        self.scale = scale
        self.mixes = mixes

    def forward(self, x):
        first, *others = (head(self.body(x).tanh()) for head in self.heads)
        if self.mixes:
            first = first - first.mean()
        return first, *(self.scale * other for other in others)


def test_a_heads_guards_are_not_repeated_for_each_posterior():
    with seeded(0):
        model = Heads(scale=1, mixes=False)
        x = torch.randn(40, 3)
        y = tuple(torch.randn(4, 40, 1))
    laplace = sl.fit(model, [(x, y)], ("regression",) * 4)
    passes = []
    hook = model.register_forward_hook(lambda *_: passes.append(1))
    laplace.predict(x)
    assert len(passes) <= 4 * 9
    passes.clear()
    laplace.replace(prior_precision=2.0).predict(x)
    hook.remove()
    assert len(passes) <= 4 * 2


def test_a_head_that_mixes_examples_does_not_hide_among_larger_ones():
    with seeded(0):
        model = Heads(scale=1e9, mixes=True)
        x = torch.randn(40, 3)
    y = tuple(head.detach() for head in model(x))
    with pytest.raises(sl.UnsupportedModelError, match="mixes examples"):
        sl.fit(model, [(x, y)], ("regression",) * 4).predict(x)
