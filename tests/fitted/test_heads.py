"""Several heads under one posterior."""

import math
import tempfile
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.fitted_heads import BOTH, MODEL, sample
from tests.helpers.problems.heads import (
    Detector,
    Wrapped,
    assert_predicted,
    curvature,
    every_structure,
    everything,
    quiet,
    with_prior,
)
from tests.helpers.problems.posterior import normal, seeded
from tests.helpers.zoo.case import Net

pytestmark = quiet

LABEL, BOX = (Wrapped(MODEL, lambda result, key=key: result[key]) for key in BOTH)


X, Y = sample(9)


def fit(data=((X, Y),), likelihood=BOTH, model=MODEL, **options):
    return sl.fit(model, data, likelihood, everything(model), **options)


def wanted_precision(structure, noise):
    """Both heads see the same inputs, so Kronecker factors add up too."""
    label = curvature(LABEL, X, "classification", structure)
    return with_prior(label + curvature(BOX, X, "regression", structure) / noise**2)


@every_structure
def test_a_dict_of_heads_matches(structure, tmp_path):
    first, second = [(X[rows], oracle.take(Y, rows)) for rows in (slice(4), slice(4, None))]
    fitted = fit([first], structure=structure, noise_std={"box": 0.5}).update([second])
    assert_matches(fitted.precision(), wanted_precision(structure, 0.5))
    fitted.save(tmp_path / "posterior")
    laplace = sl.load(tmp_path / "posterior", MODEL).replace(noise_std=0.2)
    assert_matches(laplace.precision(), precision := wanted_precision(structure, 0.2))
    assert laplace.noise_std == {"label": None, "box": pytest.approx(0.2)}

    f, theta = MODEL(X), oracle.weights(MODEL, everything(MODEL))
    fits = [oracle.log_likelihood(f[key], Y[key], BOTH[key], 0.2) for key in BOTH]
    assert_matches(laplace.log_evidence(), sum(fits) - (theta @ theta + precision.logdet()) / 2)
    prediction = laplace.predict(iter([-X[:2], -X[2:5]]))
    assert_predicted(prediction["label"], LABEL, -X[:5], laplace)
    assert_predicted(prediction["box"], BOX, -X[:5], laplace)
    assert_matches(prediction["box"].total_variance, prediction["box"].variance + 0.04)
    assert prediction["label"].probs.shape == (5, 3)


def test_the_empirical_fisher_is_of_the_summed_loss():
    (J, f), (K, g) = (oracle.jacobian(each, X, everything(MODEL)) for each in (LABEL, BOX))
    slopes = f.softmax(1) - nn.functional.one_hot(Y["label"], 3), (g - Y["box"]) / 0.25
    rows = torch.einsum("bc,bcs->bs", torch.cat(slopes, 1), torch.cat([J, K], 1))
    assert_matches(fit(curvature="ef", noise_std=0.5).precision(), with_prior(rows.T @ rows))
    assert_matches(sl.gradients.per_example(MODEL, X, Y, BOTH, noise_std=0.5), rows)


class Poisson:
    def log_prob(self, outputs, targets):
        return targets * outputs - outputs.exp()


HEADS = {  # the likelihood, one example's output, its class axis, and its targets
    "pixels": ("classification", (3, 2, 2), 1, lambda n: torch.arange(4 * n).view(n, 2, 2) % 3),
    "soft": ("classification", (2, 3), 2, lambda n: normal(n, 2, 3).softmax(2)),
    "tags": ("bernoulli", (3,), None, lambda n: normal(n, 3) > 0),
    "scalar": ("regression", (), None, normal),
    "spread": ("heteroscedastic", (4,), None, lambda n: normal(n, 2)),
    "counts": (Poisson(), (2,), None, lambda n: torch.ones(n, 2)),
}


def shaped_heads(names):
    sizes = [math.prod(HEADS[name][1]) for name in names]

    def forward(model, x):
        pieces = zip(names, model.layer(x).tanh().split(sizes, dim=1), strict=True)
        return tuple(piece.reshape(len(x), *HEADS[name][1]) for name, piece in pieces)

    return seeded(Net(forward, layer=nn.Linear(4, sum(sizes))))


@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(list(HEADS)), min_size=1, max_size=3))
def test_the_curvature_is_the_sum_of_each_head_alone(names):
    model, (likelihoods, _, axes, makers) = (
        shaped_heads(names),
        zip(*map(HEADS.get, names), strict=True),
    )
    y = tuple(make(len(X)) for make in makers)
    alone = [
        fit([(X, y[i])], likelihoods[i], model, output=i, class_dim=axes[i]).precision()
        for i in range(len(names))
    ]
    together = fit([(X, y)], likelihoods, model, class_dim=axes)
    assert_matches(together.precision(), sum(alone) - (len(names) - 1) * with_prior(0 * alone[0]))


def test_random_directions_estimate_the_same_curvature():
    names = "pixels", "scalar"
    data, likelihoods = (
        [(X, [HEADS[n][3](len(X)) for n in names])],
        ("classification", "regression"),
    )
    exact, drawn = (
        fit(data, likelihoods, shaped_heads(names), curvature=kind, mc_samples=400).precision()
        for kind in ("ggn", "mc")
    )
    assert_matches(drawn, exact, 0.02)
    quieter = fit(curvature="mc", structure="kron", noise_std=0.1).precision()
    assert_matches(
        fit(curvature="mc", structure="kron").replace(noise_std=0.1).precision(), quieter
    )


def test_updates_without_targets_and_with_a_moved_mean():
    laplace, (x, y) = fit(), sample(5, seed=3)
    moved = laplace.update([(x, y)], move_mean=True)
    assert_matches(laplace.update(x).precision(), moved.precision())
    (J, f), (K, g) = (oracle.jacobian(each, x, everything(MODEL)) for each in (LABEL, BOX))
    slopes = f.softmax(1) - nn.functional.one_hot(y["label"], 3), g - y["box"]
    gradient = torch.einsum("bc,bcs->s", torch.cat(slopes, 1), torch.cat([J, K], 1))
    step = -torch.linalg.solve(moved.precision(), gradient)
    assert_matches(moved.predict(x)["box"].mean, g + K @ step)


@every_structure
def test_tuning_by_evidence_finds_the_prior_and_the_noise(structure):
    tuned = fit([sample(40)], structure=structure).tune()
    noise, prior, best = tuned.noise_std["box"], tuned.prior_precision, tuned.log_evidence()
    again = fit([sample(40)], structure=structure, noise_std=noise, prior_precision=prior)
    assert_matches(again.log_evidence(), best)
    for factor in 0.95, 1.05:
        assert tuned.replace(noise_std=factor * noise).log_evidence() < best
        assert tuned.replace(prior_precision=factor * prior).log_evidence() < best
    assert tuned.tune(separately=True).log_evidence() > best


def test_tuning_on_data_lowers_the_nll_of_both():
    laplace, validation = fit([sample(40)]), [sample(60, seed=1)]

    def nll(posterior):
        reports = posterior.evaluate(validation)
        return sum(
            reports[k].scores["nll"]["laplace"].value * n for k, n in (("label", 1), ("box", 2))
        )

    tuned = laplace.tune(iter(validation))
    best, noise = nll(tuned), tuned.noise_std["box"]
    assert 0.07 < noise < 0.13
    assert all(nll(tuned.replace(noise_std=factor * noise)) > best for factor in (0.8, 1.25))
    assert best < nll(laplace.tune(validation, noise=False)) < nll(laplace)
    with pytest.warns(sl.SubnetlapWarning, match="only the prior is tuned"):
        assert fit(curvature="ef").tune().noise_std["box"] == 1


@pytest.mark.parametrize(("structure", "kind", "noise"), [("kron", "ggn", 1), ("full", "ef", 0.2)])
def test_each_head_is_calibrated_under_one_prior(structure, kind, noise, tmp_path):
    laplace = fit([sample(60)], structure=structure, curvature=kind, noise_std=noise)
    calibrated = laplace.calibrate(iter([sample(600, seed=1)]))
    calibrated.save(tmp_path / "posterior")
    (x, y), loaded = sample(1000, seed=2), sl.load(tmp_path / "posterior", MODEL)
    label, box = loaded.predict(x).values()
    assert_predicted(loaded.predict(x[:2])["box"], BOX, x[:2], loaded, 1e-6)
    assert_matches(label.probs, calibrated.predict(x)["label"].probs, 1e-7)
    low, high = box.interval(0.9, conformal=True)
    assert 0.85 < ((low < y["box"]) & (y["box"] < high)).double().mean() < 0.95
    assert 0.85 < label.prediction_set(0.9).gather(1, y["label"][:, None]).double().mean() < 0.95
    assert 0.09 < box.total_variance.sqrt().median() < 0.14
    assert loaded.predict(30 * x[:50])["box"].novelty_p_value.median() < 0.1
    reports = loaded.evaluate([(x, y)], unfamiliar=30 * x[:50])
    assert reports["label"].differences["nll"]["plain"].value < 0
    assert "Head 'box'" in str(reports)


def test_heads_share_each_draw_of_the_weights_but_not_their_noise():
    model = Detector(lambda label, box: (box, None, box.clone()))
    laplace = fit([(X, (Y["box"], None, Y["box"]))], ("regression", None, "regression"), model)
    first, absent, second = laplace.sample_outputs(X[:2], 300)
    assert absent is None
    assert_matches(first, second)
    first, _, second = laplace.sample_targets(X[:2], 300, seed=0)
    assert 1.8 < (first - second).var() < 2.2


def test_data_beyond_the_memory_limit_is_still_read_once(monkeypatch):
    x = normal(12, 4)
    wide = Net(lambda model, x: model.inner(x[:, :4]), inner=MODEL)
    laplace = sl.fit(wide, [(X, Y)], BOTH, [0, 50, 51], memory_limit=2**17)
    opened = Mock(wraps=tempfile.TemporaryFile)
    monkeypatch.setattr(tempfile, "TemporaryFile", opened)
    found = laplace.predict(iter(x.repeat(1, 128).split(5)))["box"]
    assert opened.call_count == 1
    assert_predicted(found, BOX, x, laplace)


def test_other_forms_of_data_and_selectors():
    precision = fit().precision()
    rows = [(x, {key: Y[key][i] for key in Y} | {"name": "text"}) for i, x in enumerate(X)]
    for data in DataLoader(rows, 4), [{"x": X, **Y}], [{"x": X, "labels": Y}]:
        assert_matches(fit(data).precision(), precision)
    last = sl.select.LastLayer()(MODEL, [{"x": X, **Y}], BOTH)
    assert list(last.counts) == ["label.weight", "label.bias", "box.weight", "box.bias"]
    for subnet in 5, sl.select.Swag(5, snapshots=2, steps_between=2):
        assert (
            sl.fit(MODEL, [(X, Y)], BOTH, subnet).predict(X, top_k=2)["label"].probs.shape[1] == 2
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"likelihood": ("classification", "regression")}, "targets of batch 0 are a dict"),
        ({"likelihood": "classification"}, "not one array"),
        ({"data": [(X, Y["label"])]}, "targets in the likelihood's form"),
        ({"model": LABEL}, "the output is one torch.float64 tensor"),
        ({"data": [(X, Y | {"label": Y["label"] + 3})]}, "head 'label': Label . in batch 0, row 0"),
        ({"data": [(X, Y | {"box": Y["box"] / 0})]}, "NaN or infinity in the target"),
        ({"noise_std": {"label": 2.0}}, "head 'label': noise_std belongs"),
        ({"noise_std": [1.0, 2.0]}, "one number or have that form"),
        ({"likelihood": {"label": "preference"}}, "cannot hold further heads"),
        ({"output": lambda r: r | {"label": r["label"].sigmoid()}}, "'label'.*already prob"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(sl.SubnetlapError, match=words):
        fit(**options)


@pytest.mark.parametrize("method", ["predict", "evaluate", "tune", "calibrate"])
def test_a_changed_model_is_refused_before_the_data_is_looked_at(method):
    model = Detector()
    laplace = sl.fit(model, [(X, Y)], BOTH, everything(model))
    with torch.no_grad():
        next(model.parameters()).add_(1)
    with pytest.raises(sl.SubnetlapError, match=r"^The posterior is stale"):
        getattr(laplace, method)(3)


def test_a_heads_noise_stays_at_or_above_its_training_residuals():
    """Errors that grow away from the data could all be put down to a wide prior."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).requires_grad_(False)
    x = torch.randn(60, 2)
    residuals = 0.3 * torch.randn(60, 1)
    far = 3 * torch.randn(24, 2)
    errors = 0.3 * torch.randn(24, 1) * far.norm(dim=1, keepdim=True)
    one_head = Wrapped(model, lambda result: (result,))
    laplace = sl.fit(one_head, [(x, (model(x) + residuals,))], ("regression",))
    (prediction,) = laplace.calibrate([(far, (model(far) + errors,))]).predict(x[:1])
    trained = float(residuals.square().mean())
    assert float(prediction.noise_variance) == pytest.approx(trained, rel=1e-2)


def test_a_head_that_reads_no_variance_is_calibrated_once(monkeypatch):
    counting = Mock(wraps=sl.fitted.single.calibrate)
    monkeypatch.setattr("subnetlap.fitted.single.calibrate", counting)
    laplace = sl.fit(MODEL, [sample(60)], BOTH)
    calibrated = laplace.calibrate([sample(90, seed=1)])
    softmaxes = [call.args[1].likelihood.link.is_softmax for call in counting.call_args_list]
    assert softmaxes.count(True) == 1
    assert_predicted(calibrated.predict(X)["box"], BOX, X, calibrated, 1e-6)
