"""What `calibrate` finds, against the truth that made the labels and against closed forms."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.calibration.sweep import Sweep
from subnetlap.decisions.held_back import held_back
from tests.helpers.problems.calibration import (
    NOISE,
    OVERCONFIDENCE,
    STRUCTURES,
    Problem,
    assert_same,
    batches,
)

KINDS = ("classification", "positions", "bernoulli", "regression", "heteroscedastic", "own")


def excess_nll(problem, prediction, y):
    """Above the truth's, for each target."""
    f = prediction.mean
    if problem.kind == "bernoulli":
        truth = F.binary_cross_entropy_with_logits(f / OVERCONFIDENCE, y)
        return F.binary_cross_entropy(prediction.probs, y) - truth
    if hasattr(prediction, "probs"):
        truth = F.cross_entropy(f.flatten(0, -2) / OVERCONFIDENCE, y.flatten())
        return F.nll_loss(prediction.probs.log().flatten(0, -2), y.flatten()) - truth
    noise = NOISE**2 * (f[:, 2:].exp() if problem.kind == "heteroscedastic" else torch.ones_like(f))
    mean = prediction.target_mean
    return F.gaussian_nll_loss(mean, y, prediction.total_variance) - F.gaussian_nll_loss(
        mean, y, noise
    )


def saved_header(laplace, path):
    laplace.save(path)
    with safe_open(path, "pt") as file:
        return file.metadata()["version"], json.loads(file.metadata()["header"])


@pytest.mark.covering(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_every_structure_and_likelihood(kind, structure, tmp_path):
    problem = Problem(kind)
    laplace = problem.fit(structure).calibrate([problem.draw(45 if kind == "own" else 450)])
    x, y = problem.draw(600)
    prediction = laplace.predict(x)
    assert torch.allclose(prediction.mean, problem.model(x))
    assert prediction.novelty.shape == ((600, 3) if kind == "positions" else (600,))
    if kind != "own":
        assert excess_nll(problem, prediction, y) < 0.05
    if kind == "bernoulli":
        assert torch.equal(prediction.probs > 0.5, prediction.mean > 0)
    elif hasattr(prediction, "probs"):
        assert torch.equal(prediction.probs.argmax(dim=-1), prediction.mean.argmax(dim=-1))
    strange = laplace.predict(problem.inputs(100, off_plane=2.0)).novelty
    if structure != "diag":  # which knows nothing of a plane that follows no axis
        assert sl.metrics.ood_auroc(prediction.novelty.flatten(), strange.flatten()) > 0.9
    assert saved_header(laplace, tmp_path / "file")[0] == "3"
    loaded = sl.load(tmp_path / "file", problem.model, likelihood=problem.likelihood)
    assert_same(loaded.predict(x[:20]), laplace.predict(x[:20]))
    assert torch.equal(loaded.predict(x).novelty_p_value, prediction.novelty_p_value)


@pytest.mark.parametrize("classes", [2, 4, 13])
def test_the_link_is_the_documented_formula(classes, tmp_path):
    problem = Problem("classification", classes)
    laplace = problem.fit().calibrate([problem.draw(200)])
    found = saved_header(laplace, tmp_path / "file")[1]["calibration"]
    x = torch.cat([problem.inputs(5), problem.inputs(5, off_plane=0.3)])
    prediction, plain = laplace.predict(x), laplace.predict(x, "probit")
    assert torch.allclose(prediction.covariance, plain.covariance)
    for row, (f, covariance) in enumerate(zip(plain.mean, plain.covariance, strict=True)):
        top = f.argsort(descending=True)[:10]
        gaps = [
            covariance[i, i] + covariance[j, j] - 2 * covariance[i, j]
            for i, j in torch.combinations(top)
        ]
        scale, alarm = found["scale"], 1.5 * (2 * (plain.novelty[row] - found["onset"])).sigmoid()
        heat = (1 + math.pi / 8 * scale**2 * torch.stack(gaps).mean()).sqrt() * (1 + alarm)
        expected = (1 - alarm / 4) * (scale * f / heat).softmax(dim=0) + alarm / 4 / classes
        assert torch.allclose(prediction.probs[row], expected)


@pytest.mark.parametrize("curvature", ["ggn", "ef"])
def test_regression_keeps_the_posterior_of_its_prior_and_noise(curvature, tmp_path):
    problem = Problem("regression", width=2)
    fitted = problem.fit("full", 300, curvature=curvature, temperature=2.0, noise_std=[1.0, 1.1])
    laplace = fitted.calibrate([problem.draw(600)], tolerance=0.05)
    assert laplace.noise_std == pytest.approx([NOISE, NOISE], rel=0.15)
    same = fitted.replace(prior_precision=laplace.prior_precision, noise_std=laplace.noise_std)
    x = torch.cat([problem.inputs(5), problem.inputs(5, off_plane=1.0)])
    prediction, plain = laplace.predict(x), same.predict(x)
    onset = saved_header(laplace, tmp_path / "file")[1]["calibration"]["onset"]
    factor = 1 + (prediction.novelty - onset).relu().unsqueeze(1)
    assert factor.min() == 1 < 2 < factor.max()
    assert torch.allclose(prediction.variance, plain.variance)
    epistemic, noise = load_file(tmp_path / "file")["link.by_output"]
    total = epistemic * plain.variance + noise * plain.noise_variance
    assert torch.allclose(prediction.total_variance, total * factor.square())


@pytest.mark.parametrize("kind", ["classification", "regression"])
def test_tolerance_buys_caution(kind):
    problem = Problem(kind)
    fitted, data, far = problem.fit("full", 15), [problem.draw(450)], problem.inputs(50, 0.1)
    strict, loose = (fitted.calibrate(data, tolerance=each) for each in (0, 0.1))
    assert loose.prior_precision < strict.prior_precision
    assert loose.predict(far).entropy.mean() > strict.predict(far).entropy.mean()
    x, y = problem.draw(2000)
    costs = [excess_nll(problem, each.predict(x), y) for each in (strict, loose)]
    assert costs[0] < 0.01 < costs[1] < 0.13


def test_shifted_data_says_whether_novelty_harms():
    problem = Problem("classification")
    fitted, data = problem.fit(), [problem.draw(300)]
    x = problem.inputs(800, off_plane=0.5)
    harmless = torch.distributions.Categorical(logits=problem.model(x) / OVERCONFIDENCE).sample()
    unaided = fitted.calibrate(data).predict(x[300:])
    for y in harmless, torch.randint(4, (800,)):
        aided = fitted.calibrate(data, shifted=iter([(x[:300], y[:300])])).predict(x[300:])
        assert sl.metrics.nll(aided, y[300:]) < sl.metrics.nll(unaided, y[300:]) - 0.03


def test_flawless_data_gives_no_certainty():
    problem = Problem("classification")
    x = problem.inputs(60)
    laplace = problem.fit().calibrate([(x, problem.model(x).argmax(dim=1))])
    x, y = problem.draw(500)
    assert sl.metrics.nll(laplace.predict(x), y) < 3 * F.cross_entropy(problem.model(x), y)


def test_held_back_examples_tune_nothing():
    problem = Problem("classification")
    fitted, (x, y), new = problem.fit(), problem.draw(150), problem.inputs(40)
    back = held_back(0, 150)
    changed = x.where(~back[:, None], -x), y.where(~back, (y + 1) % 4)
    first, second = (fitted.calibrate([data]).predict(new) for data in ((x, y), changed))
    assert_same(first, second)
    assert second.prediction_set(0.8).sum() > first.prediction_set(0.8).sum()


@pytest.mark.parametrize("kind", ["positions", "regression"])
def test_one_pass_keeps_a_bounded_sample_whatever_the_batches(kind, monkeypatch):
    problem, kept, sample = Problem(kind), [], Sweep.sample

    def noting(*arguments):
        kept.append(sample(*arguments))
        return kept[-1]

    monkeypatch.setattr(Sweep, "sample", noting)
    fitted, data, x = problem.fit(memory_limit=2**20), problem.draw(700), problem.inputs(10)
    first, second = (fitted.calibrate(iter(batches(data, n))).predict(x) for n in (700, 37))
    assert_same(first, second, 1e-4)
    assert 2**17 < sum(len(part) * part.example_bytes for part in kept[0].parts) <= 2**18
    numbers = np.concatenate([part.notes["number"] for part in kept[0].parts])
    assert float(numbers.mean()) == pytest.approx(350, abs=50)


def test_ignored_targets_count_for_nothing():
    problem = Problem("positions")
    fitted, (x, y), new = problem.fit(), problem.draw(90), problem.inputs(10)
    y[::2] = -100
    moved = x.clone()
    moved[::2] += 5
    assert_same(*(fitted.calibrate([(each, y)]).predict(new) for each in (x, moved)))


@pytest.mark.covering(1)
@pytest.mark.parametrize("top_k", [1, 3, 12, 13])
@pytest.mark.parametrize("differentiable", [False, True])
def test_top_k_changes_no_number(top_k, differentiable):
    problem = Problem("classification", 13)
    laplace, x = problem.fit().calibrate([problem.draw(30)]), problem.inputs(6, off_plane=0.1)
    whole, top = laplace.predict(x), laplace.predict(x, top_k=top_k, differentiable=differentiable)
    assert torch.allclose(top.novelty, whole.novelty)
    for name in "probs", "variance":
        assert torch.allclose(getattr(top, name), getattr(whole, name).gather(1, top.classes))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_gradients_match_differences(structure):
    problem = Problem("classification")
    laplace = problem.fit(structure).calibrate([problem.draw(60)])
    x, step = problem.inputs(2, off_plane=0.1).requires_grad_(), 1e-5 * torch.randn(2, 6).double()

    def value(inputs, **options):
        prediction = laplace.predict(inputs, **options)
        return prediction.probs[:, 0].log().sum() + prediction.novelty.sum()

    (slope,) = torch.autograd.grad(value(x, differentiable=True), x)
    expected = (value(x.detach() + step) - value(x.detach() - step)) / 2
    assert float((slope * step).sum()) == pytest.approx(float(expected), rel=1e-2)


@pytest.mark.parametrize(
    "change",
    [
        lambda laplace, data: laplace.tune(),
        lambda laplace, data: laplace.tune(data),
        lambda laplace, data: laplace.replace(temperature=2.0),
        lambda laplace, data: laplace.update(data),
    ],
)
def test_a_changed_posterior_drops_its_calibration(change):
    problem = Problem("classification")
    data, x = [problem.draw(60)], problem.inputs(5)
    laplace = problem.fit().calibrate(data)
    with pytest.warns(sl.SubnetlapWarning) as caught:
        changed = change(laplace, data)
    assert any("Call calibrate on it again" in str(each.message) for each in caught)
    assert "calibrated" in repr(laplace) and "calibrated" not in repr(changed)
    assert_same(changed.predict(x), changed.predict(x, "sobol"))
    assert not hasattr(changed.predict(x), "novelty_p_value")


def test_calibrating_again_starts_afresh():
    problem = Problem("regression")
    fitted, first, second = problem.fit(), [problem.draw(30)], [problem.draw(60)]
    x = problem.inputs(5)
    twice = fitted.calibrate(first).calibrate(second)
    assert_same(twice.predict(x), fitted.calibrate(second).predict(x), 1e-4)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (5, {}, "at least 6 examples.* has 5"),
        (30, {"tolerance": -0.1}, "tolerance must be"),
        (30, {"tolerance": math.nan}, "tolerance must be"),
        (30, {"shifted": [(torch.zeros(3, 6).double(), torch.full((3,), -100))]}, "no targets"),
    ],
)
def test_mistakes(count, options, message):
    problem = Problem("classification")
    with pytest.raises(sl.SubnetlapError, match=message):
        problem.fit().calibrate([problem.draw(count)], **options)
