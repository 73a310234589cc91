"""`calibrate` notices examples that the posterior has seen, and no natural repeats."""

import re
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import pad
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from subnetlap.data.reading import make_batch
from subnetlap.data.seen import MOST_HASHES, Hasher
from tests.helpers.problems.heads import Detector
from tests.helpers.problems.posterior import normal, seeded
from tests.helpers.zoo.case import Net

X, Y = normal(90, 4), torch.arange(90) % 3


def reused(read):
    """The percentage that a warning names, or None."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        read()
    (*found,) = (str(each.message) for each in caught if "data of the fit" in str(each.message))
    assert len(found) <= 1
    return int(re.search(r"(\d+)%", found[0])[1]) if found else None


def fit(data, **options):
    return sl.fit(seeded(nn.Linear(4, 3)), data, "classification", range(6), **options)


def test_any_overlap_with_the_fit_or_an_update_is_noticed_after_loading(tmp_path):
    updated = fit((X[:40], Y[:40])).update((X[40:50], Y[40:50])).update(X[50:60])
    updated.save(tmp_path / "posterior")
    laplace = sl.load(tmp_path / "posterior", seeded(nn.Linear(4, 3)))
    loader = DataLoader(TensorDataset(X[:40], Y[:40]), 16, drop_last=True)
    assert reused(lambda: laplace.calibrate(loader)) == 100
    assert reused(lambda: laplace.calibrate((X[40:80].numpy(), Y[40:80].int()))) == 50
    assert reused(lambda: laplace.calibrate((X[60:], Y[60:]))) is None


def test_heads_give_one_warning():
    likelihood = {"label": "classification", "box": "regression"}
    laplace = sl.fit(
        Detector(), (X[:30], {"label": Y[:30], "box": X[:30, :2]}), likelihood, range(6)
    )
    held = X[20:40], {"label": Y[20:40], "box": X[20:40, :2]}
    assert reused(lambda: laplace.calibrate(held)) == 50


def test_a_fit_with_clip_keeps_no_hashes(tmp_path):
    laplace = fit((X[:20], Y[:20]), clip=1.0)
    laplace.update((X[20:], Y[20:])).save(tmp_path / "posterior")
    assert not any(name.startswith("seen") for name in load_file(tmp_path / "posterior"))
    with pytest.warns(sl.SubnetlapWarning, match="data of the fit"):
        laplace.calibrate((X[:20], Y[:20]))


def test_the_nodes_of_one_graph_are_told_apart_by_their_labels():
    model = seeded(Net(lambda self, x, near: near @ self.layer(x), layer=nn.Linear(4, 3)))
    graph = X[:45], normal(45, 45) / 7
    train, held = ((graph, Y[:45].masked_fill(torch.arange(45) // 15 != k, -100)) for k in (0, 1))
    laplace = sl.fit(model, [train], "classification")
    assert reused(lambda: laplace.calibrate([held])) is None
    assert reused(lambda: laplace.calibrate([(graph, Y[:45])])) == 33


def share(seen, new):
    hasher = Hasher(reads_targets=True, ignore_index=-100)
    list(hasher.reading(seen))
    return reused(lambda: list(hasher.seen().checked(new, -100)))


def test_neither_padding_nor_the_order_of_arguments_hides_an_example():
    ids = torch.randint(2, 99, (20, 5), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for sides in (3, 0), (0, 4):
        padded = {"attention_mask": pad(torch.ones_like(ids), sides), "x": pad(ids, sides, value=1)}
        new = make_batch(padded, pad(ids, sides, value=-100))
        assert share([make_batch(inputs, ids)], [new[:12]]) == 100


@pytest.mark.parametrize("kinds", [2, 30, 300, 3000])
def test_rows_that_repeat_by_nature_raise_no_alarm(kinds):
    generator = torch.Generator().manual_seed(kinds)
    for _ in range(10):
        rows = (kinds * torch.rand(800, 1, generator=generator) ** 2).floor()
        batch = make_batch(rows, rows[:, 0] % 2)
        assert share([batch[:500]], [batch[500:]]) is None
    assert share([batch[:500]], [batch[:500]]) == 100
    if kinds > 30:
        assert share([batch[:500]], [batch[:300]]) == 100


def test_the_sample_is_bounded_and_still_shows_a_part_of_large_data():
    batch = make_batch(normal(101_000, 1), torch.zeros(101_000))
    hasher = Hasher(reads_targets=True, ignore_index=-100)
    list(hasher.reading([batch[:70_000], batch[70_000:100_000]]))
    assert hasher.seen().saved()["seen.labelled"].shape == (2, MOST_HASHES)
    assert share([batch[:100_000]], [batch[99_800:100_800]]) == pytest.approx(20, abs=8)
    assert share([batch[:100_000]], [batch[100_000:]]) is None
