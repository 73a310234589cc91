"""Estimates over a large vocabulary, against exact values and plain softmaxes."""

import functools
from dataclasses import dataclass

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.evaluation.scorers import ClassScorer
from subnetlap.jacobians.differentiator import Session
from subnetlap.jacobians.jvp import Route
from subnetlap.prediction.drawn import passes
from tests.helpers.oracle import assert_matches
from tests.helpers.peak import peak_of
from tests.helpers.problems.language import causal, text
from tests.helpers.second_device.comparing import assert_same_on_devices

MIX = sl.select.Named("mix")
X = text(2, 3, seed=1)
FIXED, NARROWED = "changes_of_all", "changes_of_few"
FORWARD, BACKWARD = Route.FORWARD_MODE, Route.TWO_BACKWARD_PASSES
HOT = {"temperature": 1.4}


def fit(model=None, subnet=MIX, **options):
    return sl.fit(model or causal(), [text(8, 5, seed=0)], "next_token", subnet, **options)


@functools.cache
def calibrated():
    return fit(subnet=None).calibrate([text(60, 6, seed=2, **HOT)])


def sampled_logits(model, laplace, x, count):
    """f and J·(θ − θ̂) for the posterior's own draws, by central differences of plain calls."""
    theta, rest = laplace.subnet.split(model)

    def at(weights):
        return torch.func.functional_call(model, laplace.subnet.combine(weights, rest), x).detach()

    steps = 1e-6 * (laplace.sample(count, seed=0) - theta)
    return at(theta), torch.stack([(at(theta + each) - at(theta - each)) / 2e-6 for each in steps])


def plain_nll(tokens, scale=1.0):
    logits = scale * causal()(tokens)[:, :-1].detach()
    return float(F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()))


class Opaque(torch.autograd.Function):
    """tanh, without forward mode."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, slope):
        return slope / ctx.saved_tensors[0].cosh().square()


class OnceOnly(Opaque):
    backward = staticmethod(torch.autograd.function.once_differentiable(Opaque.backward))


@pytest.mark.parametrize(
    "model, subnet, structure, roads",
    [
        ({}, "mix", "full", {FIXED, NARROWED}),
        ({}, "head", "kron", {FORWARD, NARROWED}),
        ({"after": lambda f: 3 * f.tanh()}, "mix", "gram", {FORWARD, NARROWED}),
        ({"after": lambda f: f.log_softmax(2)}, "mix", "diag", {FORWARD}),
        ({"after": lambda f: f.clamp(min=-2)}, "mix", "kron", {FORWARD, NARROWED}),
        ({"inside": Opaque.apply}, "mix", "full", {BACKWARD}),
    ],
)
def test_each_road_gives_the_draws_own_moments(model, subnet, structure, roads, monkeypatch):
    model, taken = causal(**model), set()
    laplace = fit(model, sl.select.Named(subnet), structure=structure, prior_precision=30.0)
    for name in FIXED, NARROWED:

        def noting(*args, name=name, road=getattr(passes, name)):  # noqa: B008
            taken.update([] if (result := road(*args)) is None else [name])
            return result

        monkeypatch.setattr(passes, name, noting)

    def noting_route(session, batch, offsets, route, jvp=Session.jvp):
        taken.add(route)
        return jvp(session, batch, offsets, route)

    monkeypatch.setattr(Session, "jvp", noting_route)
    prediction, (f, changes) = laplace.predict(X, samples=4), sampled_logits(model, laplace, X, 4)
    assert taken == roads
    draws = torch.cat([f + changes, f - changes]).softmax(dim=3)
    entropy = torch.special.entr(draws.mean(dim=0)).sum(dim=2)
    information = entropy - torch.special.entr(draws).sum(dim=3).mean(dim=0)
    prior = fit(model, laplace.subnet, structure=structure, prior_precision=30.0, temperature=1e18)
    gaps = [
        each.gather(3, f.topk(10).indices.expand(4, -1, -1, -1)).var(dim=3).mean(dim=0)
        for each in (changes, sampled_logits(model, prior, X, 4)[1])
    ]
    assert_matches(prediction.mean, f)
    assert_matches(prediction.variance, changes.square().mean(dim=0), 1e-6)
    assert_matches(prediction.probs, draws.mean(dim=0), 1e-6)
    assert_matches(prediction.entropy, entropy, 1e-6)
    assert_matches(prediction.mutual_information, information, 1e-6)
    assert_matches(prediction.novelty, (gaps[0] / gaps[1]).log(), 1e-5)


def test_a_model_that_takes_no_draws_is_refused():
    with pytest.raises(sl.UnsupportedModelError, match="forward mode"):
        fit(causal(inside=OnceOnly.apply)).predict(X)


def test_estimates_are_as_near_the_exact_values_as_their_draws_allow():
    model, x = causal(), X[:1, :2]
    laplace = fit(model, structure="full", prior_precision=30.0)
    theta, rest = laplace.subnet.split(model)

    def at(weights):
        return torch.func.functional_call(model, laplace.subnet.combine(weights, rest), x).detach()

    steps = 1e-6 * torch.eye(len(theta), dtype=theta.dtype)  # fewer than there are outputs
    J, f = torch.stack([at(theta + e) - at(theta - e) for e in steps], dim=3) / 2e-6, at(theta)
    exact = (J @ laplace.precision().inverse() * J).sum(dim=3)
    errors = laplace.predict(x).variance / exact - 1
    assert 0.02 < errors.square().mean().sqrt() < 2 * (2 / 100) ** 0.5
    noise = torch.randn(2000, J.shape[3], dtype=J.dtype, generator=torch.Generator().manual_seed(0))
    changes = (J @ torch.linalg.cholesky(laplace.precision().inverse()) @ noise.T).movedim(3, 0)
    probs = torch.cat([f + changes, f - changes]).softmax(dim=3).mean(dim=0)
    for link in "auto", "sobol":
        top = laplace.predict(x, link, top_k=3, samples=1000)
        assert torch.equal(top.classes, f.topk(3).indices)
        assert_matches(top.variance, exact.gather(2, top.classes), 1e-6)
        assert_matches(top.probs, probs.gather(2, top.classes), 0.05)


def test_top_k_is_estimated_where_exact_variances_are_dear(monkeypatch):
    monkeypatch.setattr("subnetlap.prediction.drawn.predictor._CHEAP_WORK", 0)
    top, whole = (calibrated().predict(X, top_k=k) for k in (12, None))
    for name in "mean", "variance", "probs":
        assert_matches(getattr(top, name), getattr(whole, name).gather(2, top.classes))
    assert_matches(top.covariance.diagonal(dim1=2, dim2=3), top.variance)


def test_neither_batches_nor_the_limit_nor_the_file_change_a_prediction(tmp_path):
    calibrated().save(tmp_path / "posterior")
    loaded = sl.load(tmp_path / "posterior", causal(), memory_limit=2**19)  # it keeps no draws
    whole, parts = calibrated().predict(X), loaded.predict(list(X.split(1)))
    answer = loaded.predict_generated(X, X[:, :1])
    for name in "probs", "variance", "mutual_information", "novelty", "novelty_p_value":
        assert_matches(getattr(parts, name), getattr(whole, name), 1e-7)
    assert_matches(answer.probs, whole.probs[:, :2].gather(2, X[:, 1:, None])[..., 0], 1e-7)
    assert_matches(loaded.to_module()(X)["probs"], whole.probs, 1e-7)


def test_calibration_finds_the_temperature_and_keeps_its_guarantee():
    test = text(150, 6, seed=3, **HOT)
    report, prediction = calibrated().evaluate([test]), calibrated().predict(test)
    nll = {method: each.value for method, each in report.scores["nll"].items()}
    assert report.temperature == pytest.approx(1.4, abs=0.15)
    assert nll["plain"] == pytest.approx(plain_nll(test))
    assert nll["temperature"] == pytest.approx(plain_nll(test, 1 / report.temperature))
    assert nll["laplace"] == pytest.approx(sl.metrics.nll(prediction, test))
    assert nll["laplace"] < min(nll["temperature"] + 0.02, nll["plain"] - 0.05)
    assert prediction.mutual_information.mean() > 1e-3
    inside = prediction.prediction_set(0.9)[:, :-1].gather(2, test[:, 1:, None]).double().mean()
    assert report.scores["conformal_coverage"]["laplace"].value == pytest.approx(float(inside))
    assert inside > 0.86


def test_the_report_is_that_of_the_exact_road(monkeypatch):
    """For the plain network and its temperature, which no posterior changes."""
    test, laplace = [text(12, 4, seed=4, **HOT)], fit(prior_precision=1e4)
    found = laplace.evaluate(test, unfamiliar=X)
    monkeypatch.setattr(
        "subnetlap.evaluation.steps.choose_scorer",
        lambda *args: ClassScorer(),
    )
    wanted = laplace.evaluate(test, unfamiliar=X)
    assert found.temperature == pytest.approx(wanted.temperature, 2e-3)
    for metric, scores in wanted.scores.items():
        for method, (value, _) in scores.items():
            tolerance = 3e-3 if method == "temperature" else 1e-6
            own = found.scores[metric][method].value
            assert own == pytest.approx(value, tolerance, tolerance, nan_ok=True), (metric, method)


def test_unfamiliar_text_may_have_tokens_ruled_out():
    def report(logit, first_masked=500, real=7):
        def mask_seventh_token(logits):
            masked = torch.arange(600) >= first_masked
            is_seventh = torch.arange(logits.shape[1])[:, None] == 6
            return logits.masked_fill(masked & is_seventh, logit)

        laplace = fit(causal(after=mask_seventh_token))
        mask = (torch.arange(7) < real).long().expand(4, -1)
        strange = {"input_ids": text(4, 7, seed=5), "attention_mask": mask}
        return laplace.evaluate([text(6, 4, seed=4)], unfamiliar=strange).scores["unfamiliar_auroc"]

    assert report(-torch.inf) == report(-1e9)
    assert report(-torch.inf, first_masked=0, real=6) == report(0.0, real=6)
    for logit, first_masked in (torch.inf, 599), (torch.nan, 599), (-torch.inf, 0):
        with pytest.raises(sl.SubnetlapError, match="of unfamiliar .* holds NaN or infinity"):
            report(logit, first_masked)


def test_tuning_finds_the_prior_with_the_lowest_nll():
    laplace, validation = (
        fit(subnet=sl.select.Named("head"), structure="diag"),
        text(12, 4, 5, **HOT),
    )

    def nll(log_prior):
        posterior = laplace.replace(prior_precision=10**log_prior)
        return sl.metrics.nll(posterior.predict(validation), validation)

    best = minimize_scalar(nll, bounds=(-1, 3), method="bounded", options={"maxiter": 6})
    tuned = sl.metrics.nll(laplace.tune([validation]).predict(validation), validation)
    assert tuned < best.fun + 0.005 and tuned < plain_nll(validation)
    with pytest.warns(sl.SubnetlapWarning, match="plain network does as well"):
        assert laplace.tune([text(4, 3, 5, temperature=1e-3)]).prior_precision == pytest.approx(1e8)


def test_shifted_data_widens_a_prediction():
    clean, shifted = text(20, 6, seed=6), text(20, 6, seed=7, temperature=3.0)
    nlls = [
        sl.metrics.nll(fit().calibrate([clean], shifted=given).predict(shifted), shifted)
        for given in (None, [shifted])
    ]
    assert nlls[1] < nlls[0] - 0.2


def test_what_cannot_be_had_is_said():
    laplace = fit(subnet=sl.select.Named("mix", "head"), structure="diag")
    for separately in False, True:
        with pytest.warns(sl.SubnetlapWarning, match="worse than the plain network"):
            laplace.tune(separately=separately)
    with pytest.warns(sl.SubnetlapWarning, match="data of the fit"):
        laplace.calibrate([text(8, 5, seed=0)])
    for call, words in [
        (lambda: laplace.tune([X], separately=True), "common factor"),
        (lambda: laplace.tune([(X, 0 * X - 100)]), "No target"),
        (lambda: laplace.calibrate([X]), "at least 6"),
        (lambda: laplace.evaluate([(X, 0 * X - 100)]), "at least 2"),
        (lambda: laplace.predict(X, top_k=601), "600 classes"),
        (lambda: calibrated().predict(X, joint=True), "sobol"),
    ]:
        with pytest.raises(sl.SubnetlapError, match=words):
            call()


def test_the_default_leaves_out_what_is_too_large_to_draw(monkeypatch):
    monkeypatch.setattr("subnetlap.fitting.whole_layers._DRAWN_WEIGHTS", 1000)
    assert list(fit(subnet=None).subnet.counts) == ["mix.weight", "mix.bias"]


@pytest.mark.filterwarnings("ignore:.*edge of the range")
@pytest.mark.parametrize("likelihood", ["next_token", "classification"])
def test_a_real_vocabulary_stays_within_the_limit(likelihood):
    classes, limit = 50_257 if likelihood == "next_token" else 5000, 2**25
    tokens = torch.randint(classes, (14, 3), generator=torch.Generator().manual_seed(0))
    train, data = ([(each, each.flip(0))] for each in (tokens[:2], tokens[2:]))
    options = {"curvature": "mc"} if likelihood == "classification" else {}
    model = causal(classes, torch.float32)
    laplace = sl.fit(model, train, likelihood, MIX, memory_limit=limit, **options)
    assert peak_of(lambda: laplace.tune(data))[1] < limit
    if likelihood == "next_token":  # once, as the search is slow to record
        laplace, peak = peak_of(lambda: laplace.calibrate(data))
        assert peak < limit
        assert peak_of(lambda: laplace.evaluate(data))[1] < limit
    prediction, peak = peak_of(lambda: laplace.predict(data, samples=8))
    assert peak < limit + 4 * prediction.probs.nbytes
    assert peak_of(lambda: sl.metrics.nll(prediction, tokens[2:]))[1] < limit


@dataclass
class Text:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.second_device
def test_on_another_device():
    def compute(p):
        laplace = sl.fit(p.model, [p.x], "next_token", MIX, structure="kron").tune([p.y])
        plain = laplace.predict(p.x[:2], samples=2)
        top = laplace.predict(p.x[:1], "sobol", top_k=1, samples=2)
        laplace = laplace.calibrate([p.y])
        nll = torch.tensor(laplace.evaluate([p.x]).scores["nll"]["laplace"].value, device="cpu")
        answer = laplace.predict_generated(p.x, p.x[:, :1])
        return plain.variance, plain.probs, top.probs, answer.probs, nll

    assert_same_on_devices(compute, Text(causal(), text(3, 3, 0), text(9, 3, 5, temperature=3.0)))
