"""`fit` on inputs alone gives the posterior that any targets would."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import mlp, normal, seeded
from tests.helpers.problems.serving import Net, Pooled, Segmenter, assert_same, padded, targets

pytestmark = pytest.mark.filterwarnings("error:.*(mean|Kronecker):subnetlap.SubnetlapWarning")

FORMS = {
    "a tensor": lambda x: x,
    "an array": lambda x: x.numpy(),
    "a frame": lambda x: pd.DataFrame(x.numpy(), columns=list("abcd")),
    "a mapping": lambda x: {"input": x},
    "two halves": lambda x: x.split(6),
    "a list": lambda x: [x[:7].clone(), x[7:].clone()],
    "tuples": lambda x: [(x[:0],), (x[:5],), (x[5:],)],
    "an iterator": lambda x: iter(x.split(5)),
    "a dataset": TensorDataset,
    "a loader": lambda x: DataLoader(TensorDataset(x), batch_size=5),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_ggn(form):
    model, x = mlp(), normal(12, 4)
    laplace = sl.fit(model, FORMS[form](x), "classification")
    ggn = oracle.ggn(*oracle.jacobian(model, x, range(51)), "classification")
    assert laplace.examples == 12
    assert_matches(laplace.precision(), ggn + torch.eye(51))


class Masked(Net):
    def forward(self, x, attention_mask):
        return super().forward(x)


def problem(kind):
    """A model, its inputs, their targets, the likelihood and other options."""
    torch.manual_seed(0)
    x, (tokens, mask) = normal(8, 4), padded(8)
    labels = torch.arange(8) % 2
    if kind == "two inputs":
        return seeded(Pooled()), (tokens, mask), labels, "classification", {}
    if kind == "tagger":
        inputs = {"x": normal(8, 5, 4), "attention_mask": mask}
        return seeded(Masked()), inputs, (tokens % 3).where(mask > 0, -100), "classification", {}
    if kind == "segmenter":
        pixels = torch.zeros(8, 4, 5).long()
        return seeded(Segmenter(1)), normal(8, 2, 4, 5), pixels, "classification", {}
    if kind == "heads":
        model = seeded(Net(4, lambda z: z.chunk(2, dim=1)))
        return model, x, (labels, x[:, :2]), ("classification", "regression"), {}
    if kind == "pairs":
        return mlp(outputs=1), (x, -x), labels, "preference", {}
    if kind == "known noise":
        return mlp(outputs=1), x, x[:, :1], "regression", {"noise_std": x[:, 1].exp()}
    subnets = {"greedy": 9, "last layer": sl.select.LastLayer()}
    return mlp(), x, labels, "classification", {"subnet": subnets[kind]}


@pytest.mark.parametrize(
    "kind",
    ["two inputs", "tagger", "segmenter", "heads", "pairs", "known noise", "greedy", "last layer"],
)
def test_it_equals_the_fit_with_targets(kind):
    model, x, y, likelihood, options = problem(kind)
    wanted = sl.fit(model, [(x, y)], likelihood, **options)
    found = sl.fit(model, [(x,)] if kind == "pairs" else x, likelihood, **options)
    assert found.subnet == wanted.subnet
    assert_matches(found.precision(), wanted.precision())


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_it_saves_calibrates_and_serves(likelihood, tmp_path):
    torch.manual_seed(0)
    model, x = mlp(hidden=(400 if likelihood == "classification" else 6)), normal(160, 4)
    y = targets(likelihood, model(x).detach())
    sl.fit(model, x[:40], likelihood).save(tmp_path / "file")
    laplace = sl.load(tmp_path / "file", model)
    for call in (laplace.log_evidence, laplace.tune):
        with pytest.raises(sl.SubnetlapError, match=r"without targets.*tune\(validation\)"):
            call()
    validation = [(x[40:], y[40:])]
    tuned = laplace.tune(validation)
    if likelihood == "regression":
        assert 0.2 < tuned.noise_std < 0.4
    calibrated = laplace.update([(x[:2], y[:2])]).calibrate(validation)
    assert_same(calibrated.to_module()(x[:3]), calibrated.predict(x[:3]))


@pytest.mark.parametrize(
    ("likelihood", "options", "cause"),
    [
        ("classification", {"curvature": "ef"}, "made of the targets"),
        ("classification", {"subnet": sl.select.Swag(5)}, "Swag trains on the targets"),
        (sl.likelihoods.Categorical(weight=[1, 2, 3]), {}, "class weights"),
        ("regression", {"noise_std": "per_example"}, "has no noise"),
    ],
)
def test_what_needs_targets_is_refused(likelihood, options, cause):
    with pytest.raises(sl.SubnetlapError, match=cause):
        sl.fit(mlp(), normal(12, 4), likelihood, **options)


def test_two_arrays_that_may_be_inputs_and_targets_still_are():
    model, x = seeded(nn.Linear(4, 4)), normal(12, 4)
    assert sl.fit(model, [x, x.tanh()], "regression").examples == 12
    with pytest.raises(sl.SubnetlapError, match="12 inputs, but targets"):
        sl.fit(model, [x, x[:11].tanh()], "regression")
    stacked = torch.stack([x, -x])
    assert sl.fit(model, stacked, "regression", adapter=lambda rows: (rows, rows)).examples == 24
