"""Structures and likelihoods are reached through one interface each, so a new one is one file."""

import ast
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.likelihoods.base import FoldedLikelihood
from subnetlap.likelihoods.registry import LIKELIHOODS
from subnetlap.structures.registry import STRUCTURES
from subnetlap.structures.responses import SearchSpace, log_det_near
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import Poisson, mlp, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*at the edge")

PACKAGE = Path(sl.__file__).parent


@pytest.mark.parametrize(
    "folder, table", [("structures", STRUCTURES), ("likelihoods", LIKELIHOODS)]
)
def test_nothing_outside_asks_which_it_has(folder, table):
    names = {kind.__name__ for kind in table.values()}
    names |= {"Custom", "Discrete"} if folder == "likelihoods" else set()
    asking = [
        f"{path.name}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if folder not in path.parts
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
        if names & {getattr(each, "id", "") for each in ast.walk(node.args[1])}
    ]
    assert asking == []


@dataclass(frozen=True)
class Counts(FoldedLikelihood):
    def log_prob(self, f, y):
        return Poisson().log_prob(f, y).sum(dim=(1, 2))

    def hessian_root(self, f, y):
        return (f / 2).exp().unsqueeze(3)

    def sample(self, f, layout, rng):
        return layout.unfold(torch.from_numpy(rng.poisson(f.exp().numpy())))


def test_a_new_likelihood_averages_each_position_on_its_own(monkeypatch):
    monkeypatch.setitem(LIKELIHOODS, "counts", Counts)
    x, y = normal(8, 4), torch.arange(24.0).view(8, 3) % 4
    laplace = sl.fit(mlp(), [(x, y)], "counts", range(30), prior_precision=0.3)
    prediction = laplace.predict(x)
    nodes = torch.linspace(-7, 7, 401, dtype=torch.float64)
    f = prediction.mean[..., None] + prediction.variance[..., None].sqrt() * nodes
    densities = Poisson().log_prob(f, y[..., None]).exp() @ (-nodes.square() / 2).softmax(dim=0)
    nll = laplace.evaluate([(x, y)]).scores["nll"]["laplace"].value
    assert nll == pytest.approx(float(-densities.log().sum(dim=1).mean()), abs=0.01)


def test_a_new_likelihood_needs_only_its_line_in_the_registry(monkeypatch, tmp_path):
    monkeypatch.setitem(LIKELIHOODS, "counts", Counts)
    model, data = mlp(outputs=1), [(normal(6, 4), torch.arange(6.0)[:, None])]
    sl.fit(model, data, "counts", range(30)).save(tmp_path / "file")
    loaded = sl.load(tmp_path / "file", model).tune(data)
    wanted = sl.fit(model, data, Poisson(), range(30)).tune(data)
    assert_matches(loaded.precision(), wanted.precision(), 1e-5)
    assert loaded.sample_targets(data, 2).shape == (2, 6, 1)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("prior", [0.7, {"*.bias": 5.0, "*": 0.3}], ids=["one", "by tensor"])
def test_the_log_determinant_is_differentiable_in_the_prior(structure, prior):
    model, data = mlp(), [(normal(6, 4), torch.arange(6) % 3)]
    subnet = sl.Subnet.whole(model)
    options = {"structure": structure, "prior_precision": prior, "temperature": 0.5}
    laplace = sl.fit(model, data, "classification", subnet, **options)
    logs = normal(4).requires_grad_()
    log_det = log_det_near(laplace._state.covariance, SearchSpace(range(4), by_noise_group=False))
    found = log_det(logs, torch.zeros(1, dtype=torch.float64))
    old = torch.as_tensor(laplace.prior_precision, dtype=torch.float64).expand(len(subnet))
    new = old * logs.exp().repeat_interleave(torch.tensor(list(subnet.counts.values())))
    wanted = (laplace.precision() + (new - old).diag()).logdet() - new.log().sum()
    assert_matches(found, wanted.detach())
    assert_matches(torch.autograd.grad(found, logs)[0], torch.autograd.grad(wanted, logs)[0])


class Delegate:
    """Shows the package nothing but the public protocol."""

    def __init__(self, inner):
        self.log_prob, self.hessian_root = inner.log_prob, inner.hessian_root


@pytest.mark.parametrize(
    "likelihood, targets",
    [
        (sl.likelihoods.Categorical(weight=[1, 2, 3, 4]), torch.arange(15).view(5, 3) % 4),
        (sl.likelihoods.Bernoulli(pos_weight=2), normal(5, 4, 3).sigmoid()),
        (sl.likelihoods.Gaussian(), normal(5, 4, 3)),
        (sl.likelihoods.Heteroscedastic(), normal(5, 2, 3)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_the_built_in_likelihoods_meet_the_public_protocol(likelihood, targets):
    model, x = nn.Conv1d(2, 4, 1).double(), normal(5, 2, 3, seed=1)
    assert isinstance(likelihood, sl.likelihoods.Likelihood)
    own, wrapped = (
        sl.fit(model, [(x, targets)], each, range(12))
        for each in (likelihood, Delegate(likelihood))
    )
    assert_matches(wrapped.precision(), own.precision())
    assert_matches(wrapped.log_evidence(), own.log_evidence())
    drawn = likelihood.sample(model(x).detach(), torch.Generator().manual_seed(0), class_dim=1)
    assert drawn.shape == targets.shape


def test_log_prob_is_that_of_torch_distributions():
    f, labels = normal(5, 4), torch.arange(5) % 4
    wanted = torch.distributions.Categorical(logits=f).log_prob(labels)
    assert_matches(sl.likelihoods.Categorical().log_prob(f, labels), wanted)
    wanted = torch.distributions.Normal(f, 1.0).log_prob(f / 3).sum(dim=1)
    assert_matches(sl.likelihoods.Gaussian().log_prob(f, f / 3), wanted)


def test_an_overridden_log_prob_is_not_ignored_in_silence():
    class Smoothed(sl.likelihoods.Categorical):
        def log_prob(self, outputs, targets):
            return outputs.log_softmax(dim=1).mean(dim=1)

    with pytest.warns(sl.SubnetlapWarning, match="Smoothed overrides"):
        sl.fit(mlp(), [(normal(6, 4), torch.arange(6) % 3)], Smoothed(), range(30))
