"""A Kronecker posterior does all that the others do, and speaks of one Gaussian throughout."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.structures.kron import inputs, sizes, solve, tiles
from tests.data.make_v2 import OPTIONS, tied_problem
from tests.helpers import oracle
from tests.helpers.kron_checks import assert_factors, fit, kronecker_modules
from tests.helpers.kron_oracle import assert_one_gaussian
from tests.helpers.operations import Operations, unwatched
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Poisson,
    batches,
    conv_net,
    mlp,
    normal,
    seeded,
    targets,
)
from tests.helpers.zoo.case import Net

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")

PRIORS = {"one": 0.3, "by tensor": {"*.bias": 0.05, "*": 2.0}, "by weight": normal(89).exp()}


def problem(likelihood="classification", device="cpu", examples=11):
    model, x = conv_net(4), normal(examples, 1, 4, 4)
    y = targets(model(x), "bernoulli" if likelihood == "custom" else likelihood)
    return model.to(device), x, y, Poisson() if likelihood == "custom" else likelihood


@pytest.mark.covering(2)
@pytest.mark.parametrize("curvature", ["ggn", "mc", "ef"])
@pytest.mark.parametrize(
    "name", ["classification", "bernoulli", "regression", "heteroscedastic", "custom"]
)
def test_every_likelihood_and_curvature(name, curvature, device):
    """With one example, a flat layer's factors are exact, so `full` shows what they must be."""
    model, x, y, likelihood = problem(name, device)
    options = {"curvature": curvature, "mc_samples": 2, "clip": 0.5, "temperature": 0.7}
    kron = fit(model, [(x[:1], y[:1])], likelihood, **options)
    full = sl.fit(model, [(x[:1], y[:1])], likelihood, range(89), structure="full", **options)
    for layer in slice(20, 65), slice(65, 89):
        assert_matches(kron.precision()[layer, layer], full.precision()[layer, layer])
    laplace = fit(model, [(x, y)], likelihood, **options)
    assert_one_gaussian(laplace, model, x[:3] + 1)
    stepwise = fit(model, batches(x[:5], y[:5], 2), likelihood, memory_limit=1, **options)
    assert_matches(stepwise.update([(x[5:], y[5:])]).precision(), laplace.precision())
    assert stepwise.examples == 5


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
def test_priors_samples_and_links(prior, device):
    model, x, y, _ = problem(device=device)
    laplace = fit(model, [(x, y)], prior_precision=prior)
    assert_one_gaussian(laplace, model, x[:3] + 1)
    offsets = laplace.sample(40000, seed=0).cpu() - oracle.weights(model, range(89))
    whitened = offsets @ torch.linalg.cholesky(laplace.precision().cpu())
    assert_matches(whitened.T @ whitened / 40000, torch.eye(89), 0.03)
    wanted = laplace.predict(x[:3])
    for link in "mc", "sampled":
        assert_matches(laplace.predict(x[:3], link, samples=20000).probs, wanted.probs, 0.03)
    top = laplace.predict(x[:3], top_k=2)
    assert_matches(top.variance, wanted.variance.gather(1, top.classes))


def test_predictions_are_differentiable_in_the_input(device):
    model, x, y, _ = problem(device=device)
    laplace, x = fit(model, [(x, y)]), x[:1].to(device)
    assert torch.autograd.gradcheck(
        lambda x: laplace.predict(x, differentiable=x.requires_grad).variance,
        x.requires_grad_(),
        fast_mode=True,
    )


@pytest.mark.parametrize("name", ["classification", "regression"])
def test_tuning_finds_the_best_of_a_grid(name, device):
    model, x, y, _ = problem(name, device, examples=40)
    laplace = fit(model, [(x[:20], y[:20])], name, prior_precision=PRIORS["by tensor"])
    scores = {
        None: lambda each: -float(each.log_evidence()),
        "held out": lambda each: sl.metrics.nll(each.predict(x[20:]), y[20:]),
    }
    for data, score in scores.items():
        tuned = laplace.tune(data and [(x[20:], y[20:])])
        near = (
            tuned.replace(prior_precision=tuned.prior_precision * f) for f in (0.1, 0.7, 1.4, 10)
        )
        assert score(tuned) <= min(map(score, near)) + 1e-5


def test_tuning_a_large_layer_groups_its_eigenvalues_at_no_real_cost(device):
    model = seeded(
        nn.Sequential(nn.Linear(260, 270), nn.Tanh(), nn.Flatten(), nn.Linear(540, 2)), 0.1
    )
    x = normal(60, 2, 260) * torch.logspace(-2, 0, 260)
    y, model = targets(model(x), "regression"), model.to(device)
    laplace = fit(model, [(x[:40], y[:40])], "regression", noise_std=0.1)
    for data, score in [
        (None, lambda each: -float(each.log_evidence())),
        ([(x[40:], y[40:])], lambda each: sl.metrics.nll(each.predict(x[40:]), y[40:])),
    ]:
        tuned = laplace.tune(data, noise=False)
        near = (tuned.replace(prior_precision=tuned.prior_precision * f) for f in (0.9, 1.1))
        assert score(tuned) <= min(map(score, near)) + 1e-9


def test_merged_eigenvalues_give_nearly_the_exact_variances_at_every_prior(monkeypatch):
    monkeypatch.setattr(solve, "_LARGE", 0)
    monkeypatch.setattr(tiles, "_TILE_ELEMENTS", 2000)  # several tiles for each example
    model = seeded(
        nn.Sequential(nn.Linear(40, 50), nn.Tanh(), nn.Flatten(), nn.Linear(150, 2)), 0.2
    )
    x = normal(33, 3, 40) * torch.logspace(-1, 0, 40)
    laplace = fit(model, [(x[3:], normal(30, 2))], "regression")
    ridges, posterior = torch.logspace(-3, 3, 4, dtype=torch.float64), laplace._state.covariance
    found, sweep = [], posterior.sweep
    monkeypatch.setattr(
        type(posterior), "with_prior", lambda _, *a: found.append(sweep(*a, ridges)) or found[0][:2]
    )
    monkeypatch.setattr(inputs.KronInputScores, "of_last_layer", lambda *_: None)
    laplace.predict(x[:3])
    monkeypatch.undo()
    assert len(posterior.layers[0].grid.products) < 50
    for ridge, merged in zip(ridges, found[0], strict=True):
        assert_matches(
            merged, laplace.replace(prior_precision=ridge).predict(x[:3]).covariance, 0.01
        )


def test_a_flat_layer_is_predicted_without_forming_its_rows():
    model, x = mlp(inputs=200, hidden=300), normal(20, 200)
    laplace = fit(model, [(x, torch.arange(20) % 3)])
    laplace.predict(x)
    with Operations() as operations:
        laplace.predict(x)
    assert operations.largest < 2 * 300 * 300


@pytest.mark.parametrize("side, positions", [("inputs", 2), ("outputs", 1)])
def test_a_wide_factor_is_a_sketch_which_is_exact_at_low_rank(side, positions, device, monkeypatch):
    monkeypatch.setattr(sizes, "_ALL_BYTES", 0)  # which leaves factors whole up to order 257

    def run(self, x):
        return self.layer(x).tanh().mean(1)[:, :2] + self.layer(x).square().mean((1, 2))[:, None]

    shape = (300, 1) if side == "inputs" else (1, 300)
    model = Net(run, layer=nn.Linear(*shape, bias=side == "inputs"))
    model, x = seeded(model, 0.05).to(device), normal(5, positions, shape[0])
    laplace = fit(
        model,
        [(x[:3], x[:3, 0, :1].expand(3, 1 + (side == "outputs")))],
        "regression",
        prior_precision={"*.weight": 2.0, "*": 0.5},
    )
    assert f"(rank {128 if side == 'inputs' else 96} and a remainder)" in repr(laplace)
    assert_factors(laplace, model, x[:3], "regression", tolerance=1e-7)
    wanted = oracle.output_covariance(
        oracle.jacobian(model, x[3:], laplace.subnet.indices)[0], laplace.precision()
    )
    assert_matches(laplace.predict(x[3:]).covariance, wanted, 1e-7)


@pytest.mark.parametrize("examples, most", [(800, 1.4), (6000, 1.6)])
def test_a_sketch_is_not_overconfident(examples, most, tmp_path, device):
    """With fewer examples than inputs, new inputs must keep nearly the prior's variance."""
    model, scales = seeded(nn.Linear(2100, 1), 0.05).to(device), 0.2 + 0.99 ** torch.arange(2100)
    x, y, new = (
        normal(examples, 2100) * scales,
        normal(examples, 1),
        normal(4, 2100, seed=1) * scales,
    )
    fit(
        model, [(x[:100], y[:100])], "regression", prior_precision={"weight": 2.0, "bias": 0.5}
    ).save(tmp_path / "file")
    laplace = sl.load(tmp_path / "file", model).update([(x[100:], y[100:])])
    inputs, wanted = (nn.functional.pad(each, (0, 1), value=1.0) for each in (x, new))
    precision = inputs.T @ inputs + torch.tensor([2.0] * 2100 + [0.5]).diag()
    exact = (wanted * torch.linalg.solve(precision, wanted.T).T).sum(dim=1)
    variance = laplace.predict(new).variance.cpu()
    assert (variance[:, 0] / exact > 0.85).all() and (variance[:, 0] / exact < most).all()
    assert_matches(laplace.sample_outputs(new, 1500, seed=0).var(dim=0), variance, 0.15)


@pytest.mark.parametrize("offset, spread", [(2000.0, 1.0), (1.0, 1e-3)])
def test_unscaled_float32_inputs_lose_no_digits(offset, spread, device):
    """One output at each position of a 1×1 convolution is linear regression."""
    model = seeded(nn.Conv1d(4, 1, 1)).float().to(device)
    x, y = (offset + spread * normal(50, 4, 40)).float(), normal(50, 1, 40).float()
    kron = fit(model, [(x, y)], "regression", noise_std=spread)
    exact = sl.fit(model, [(x, y)], "regression", range(5), structure="full", noise_std=spread)
    ratios = kron.predict(x[:2]).variance / exact.predict(x[:2]).variance
    assert_matches(ratios, torch.ones_like(ratios), 0.01)


def test_a_vocabulary_is_never_spread_into_one_hot_vectors():
    model = seeded(nn.Sequential(nn.Embedding(5000, 2), nn.Flatten(), nn.Linear(80, 2)))
    tokens = torch.arange(160).view(4, 40) * 31 % 97
    with Operations() as operations:
        laplace = fit(model, [(tokens, torch.arange(4) % 2)])
        prediction = laplace.predict(tokens, joint=True)
    assert operations.largest < 160 * 5000 / 4
    assert_matches(prediction.joint_covariance.view(8, 8).diagonal(), prediction.variance.flatten())


def test_a_layer_that_only_later_examples_use_joins_then(device):
    def run(self, x):
        return self.often(x) + (self.seldom(x) if x.max() > 50 else 0)

    model = seeded(Net(run, often=nn.Linear(2, 3), seldom=nn.Linear(2, 3)), 0.01).to(device)
    x, y = normal(6, 2), torch.arange(6) % 3
    x[4:] += 100
    early = fit(model, [(x[:4], y[:4])])
    assert kronecker_modules(early) == {"often"} and "the prior alone" in repr(early)
    assert_one_gaussian(early, model, x)
    later = early.update([(x[4:], y[4:])])
    assert kronecker_modules(later) == {"often", "seldom"}
    assert_matches(later.precision(), fit(model, [(x, y)]).precision())


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
def test_the_file_holds_all_and_does_not_grow_with_the_data(prior, tmp_path, device):
    model, x, y, _ = problem(device=device)
    path = tmp_path / "file"
    with unwatched():  # whose sample has a bound of its own
        laplace = fit(model, [(x, y)], prior_precision=prior)
    laplace.save(path)
    loaded, size = sl.load(path, copy.deepcopy(model)), path.stat().st_size
    assert repr(loaded) == repr(laplace)
    for step in lambda p: p, lambda p: p.update([(x / 2, y)]).tune():
        assert_matches(step(loaded).precision(), step(laplace).precision(), 1e-12)
        assert_matches(step(loaded).predict(x).probs, step(laplace).predict(x).probs)
    laplace.update([(x, y)] * 50).save(path)
    assert abs(path.stat().st_size - size) < 40  # the header's numbers have other lengths


def test_the_version_2_file_still_opens(device):
    model, x, y = tied_problem(device)
    loaded = sl.load(Path(__file__).parents[1] / "data" / "posterior-v2-kron.safetensors", model)
    assert all(kind in repr(loaded) for kind in ("remainder", "(diagonal)", "exact block"))
    wanted = sl.fit(model, [(x, y)], "regression", sl.Subnet.whole(model), **OPTIONS)
    assert_matches(loaded.predict(x.flip(1)).variance, wanted.predict(x.flip(1)).variance, 1e-7)
    assert_matches(loaded.log_evidence(), wanted.log_evidence(), 1e-7)


def test_what_kronecker_factors_cannot_take_is_refused_before_the_data_is_read():
    model, unread = nn.Linear(60, 50), (pytest.fail("read") for _ in "1")
    with pytest.raises(
        sl.SubnetlapError, match="differs within weight.*one number for each tensor"
    ):
        fit(model, unread, prior_precision=normal(3050).exp())
    with pytest.raises(sl.SubnetlapError, match='engine="loop".*use engine="auto"'):
        fit(model, unread, engine="loop")


@pytest.mark.parametrize("structure", ["auto", "gram", "full"])
def test_rows_that_will_not_fit_are_refused_early_and_the_error_names_kron(structure):
    calls = []
    model = nn.Sequential(nn.Linear(1000, 1000), nn.Flatten(), nn.Linear(2000, 3))
    model.register_forward_hook(lambda *_: calls.append(1))
    data = [(torch.randn(4, 2, 1000), torch.arange(4) % 3)] * 2500
    with pytest.raises(sl.TooLargeError, match='"kron"'):
        sl.fit(model, data, "classification", sl.Subnet.whole(model), structure=structure)
    assert len(calls) < 50
