"""`Laplace.evaluate`, against computations that share no code with it."""

import math

import matplotlib
import numpy as np
import pytest
import torch
from scipy import stats
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

import subnetlap as sl
from subnetlap.evaluation import statistics
from tests.helpers.operations import Operations
from tests.helpers.problems.decisions import TASKS, network


def near(value):
    return pytest.approx(float(value), rel=1e-3, abs=1e-5)


def near_mean(values):
    return near(values.double().mean()), near(stats.sem(values.double().numpy()))


def best_temperature(loss):
    return math.exp(minimize_scalar(lambda log: float(loss(math.exp(log))), (-1, 1)).x)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_classification():
    task = TASKS["classes"]
    laplace, (x, y), strange = task.calibrated, task.draw(400, 5), 3 * task.draw(150, 6)[0]
    report = laplace.evaluate(iter([(x, y)]), unfamiliar=strange)
    seen, labels = task.draw(300, 1001)
    temperature = best_temperature(lambda t: cross_entropy(task.model(seen).double() / t, labels))
    assert (report.temperature, report.examples) == (near(temperature), 400)
    both, prediction = torch.cat([x, strange]), laplace.predict(x)
    logits = {
        "laplace": laplace.predict(both).probs.double().log(),
        "temperature": task.model(both).double() / temperature,
        "plain": task.model(both).double(),
    }
    losses = {name: cross_entropy(each[:400], y, reduction="none") for name, each in logits.items()}
    for name, each in logits.items():
        probs, wrong = each[:400].softmax(dim=1), each[:400].argmax(dim=1) != y
        found = {metric: row.get(name) for metric, row in report.scores.items()}
        assert found["nll"] == near_mean(losses[name])
        assert found["accuracy"] == near_mean(~wrong)
        assert found["calibration_error"].value == near(sl.metrics.calibration_error(probs, y))
        assert found["error_auroc"].value == near(roc_auc_score(wrong, -probs.amax(dim=1)))
        likelier = (probs * (probs > probs.gather(1, y[:, None]))).sum(dim=1)
        assert found["coverage"] == near_mean(likelier < 0.9)
        alarm = torch.distributions.Categorical(logits=each).entropy()
        alarm = laplace.predict(both).novelty if name == "laplace" else alarm
        assert found["unfamiliar_auroc"].value == near(roc_auc_score(np.arange(550) >= 400, alarm))
    for rival in "temperature", "plain":
        assert report.differences["nll"][rival] == near_mean(losses["laplace"] - losses[rival])
    sets = prediction.prediction_set(0.9)
    assert report.scores["conformal_coverage"]["laplace"] == near_mean(sets[range(400), y])
    assert report.scores["conformal_size"]["laplace"] == near_mean(sets.sum(dim=1))
    text = str(report)
    assert "{:.3f} ± {:.3f}".format(*report.scores["nll"]["plain"]) in text
    assert "fitted on the calibration data" in text and "better than plain network" in text
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize("name", ["regression", "heteroscedastic"])
def test_real_targets(name):
    task = TASKS[name]
    laplace, (x, y) = task.calibrated, task.draw(400, 5)
    report, prediction = laplace.evaluate([(x, y)]), laplace.predict(x)

    def plain(x, factor=1.0):
        f = task.model(x).double()
        deviation = laplace.noise_std if name == "regression" else (f[:, 2:] / 2).exp()
        return torch.distributions.Normal(f[:, :2], factor * deviation)

    seen, values = task.draw(300, 1001)
    factor = best_temperature(lambda t: -plain(seen, t).log_prob(values).mean())
    assert report.temperature == near(factor)
    ours = torch.distributions.Normal(prediction.target_mean, prediction.total_variance.sqrt())
    for method, normal in ("laplace", ours), ("temperature", plain(x, factor)), ("plain", plain(x)):
        found = {metric: row.get(method) for metric, row in report.scores.items()}
        errors = (y - normal.mean).abs()
        inside = [errors <= stats.norm.ppf(0.5 + n / 40) * normal.stddev for n in range(1, 20)]
        assert found["nll"] == near_mean(-normal.log_prob(y).mean(dim=1))
        assert found["coverage"] == near_mean(inside[17].double().mean(dim=1))
        assert found["size"].value == near(2 * stats.norm.ppf(0.95) * normal.stddev.mean())
        gaps = [abs(each.double().mean() - n / 20) for n, each in enumerate(inside, start=1)]
        assert found["calibration_error"].value == near(np.mean(gaps))
        large = (errors > errors.quantile(0.9)).flatten()
        assert found["error_auroc"].value == near(roc_auc_score(large, normal.stddev.flatten()))
    low, high = prediction.interval(0.9, conformal=True)
    inside = ((low <= y) & (y <= high)).double().mean(dim=1)
    assert report.scores["conformal_coverage"]["laplace"] == near_mean(inside)


@pytest.mark.parametrize(
    ("name", "structure"), [*zip([*TASKS] * 2, ["gram", "kron", "full", "diag"] * 3, strict=True)]
)
def test_every_structure_and_likelihood_without_calibration(name, structure):
    task = TASKS[name]
    laplace, (x, y) = task.fit(subnet=sl.select.Trainable(), structure=structure), task.draw(60, 5)
    report = laplace.evaluate([(x, y)], unfamiliar=[(5 * x, y)])
    assert report.scores["nll"]["laplace"].value == near(sl.metrics.nll(laplace.predict(x), y))
    assert np.isfinite([each for row in report.scores.values() for each in row.values()]).all()
    assert "cross-fitted" in str(report) and "conformal" not in str(report)


def test_no_example_is_scored_at_a_temperature_that_it_helped_to_fit():
    task, x = TASKS["classes"], TASKS["classes"].draw(5, 5)[0]
    f = task.model(x).double()
    y = (f / torch.tensor([[1], [3], [9], [4], [2]])).softmax(dim=1)  # five folds of one each
    losses = []
    for rest in torch.eye(5) == 0:
        t = best_temperature(lambda t, rest=rest: cross_entropy(f[rest] / t, y[rest]))
        losses.append(cross_entropy(f[~rest] / t, y[~rest]))
    report = task.fitted.evaluate([(x, y)])
    assert report.scores["nll"]["temperature"] == near_mean(torch.stack(losses))


def test_without_errors_the_temperature_stays_finite_and_detection_is_undefined():
    task, x = TASKS["classes"], TASKS["classes"].draw(40, 5)[0]
    report = task.fitted.evaluate([(x, task.model(x).argmax(dim=1))])
    assert 0.1 < report.temperature < 10
    assert math.isnan(report.scores["error_auroc"]["plain"].value) and "undefined" in str(report)


def test_weights_are_left_out_and_ignored_targets_too():
    task = TASKS["labels"]
    x, y = task.draw(100, 5)
    y[::3, 1] = -100
    laplace = sl.fit(task.model, [(x, y)], sl.likelihoods.Bernoulli(pos_weight=5.0), 20)
    expected = binary_cross_entropy_with_logits(task.model(x)[y >= 0], y[y >= 0])
    assert laplace.evaluate([(x, y)]).scores["nll"]["plain"].value == near(expected)


def test_repeated_positions_do_not_shrink_a_standard_error():
    task = TASKS["classes"]
    x, y = task.draw(80, 5)
    long_x, long_y = x[:, None].repeat(1, 6, 1), y[:, None].repeat(1, 6)
    laplace = sl.fit(task.model, [(long_x, long_y)], "classification", 20)
    flat, long = task.fitted.evaluate([(x, y)]), laplace.evaluate([(long_x, long_y)])
    for metric in "nll", "calibration_error", "error_auroc":
        assert long.scores[metric]["plain"] == tuple(map(near, flat.scores[metric]["plain"]))


def test_standard_errors_match_the_spread_over_draws():
    rng, owners, found = torch.Generator().manual_seed(0), torch.arange(400), []
    for _ in range(120):
        confidence, coin, noise = torch.rand(3, 400, generator=rng, dtype=torch.float64)
        right = coin < confidence**2
        one, other = (statistics.auroc(s, right, owners) for s in (confidence, confidence + noise))
        errors = statistics.calibration_error(confidence, right, owners)
        all_four = one, one - other, errors, statistics.interval_error(coin**2, owners)
        calibrated = statistics.calibration_error(confidence, coin < confidence, owners)
        all_six = *all_four, calibrated, statistics.interval_error(coin, owners)
        found.append([each.estimate() for each in all_six])
    values, errors = np.transpose(found, (2, 0, 1))
    ratios = errors.mean(axis=0) / values.std(axis=0)
    np.testing.assert_allclose(ratios[:2], 1, atol=0.15)
    np.testing.assert_allclose(ratios[2:], 1, atol=0.25)


def test_conformal_metrics_weigh_each_example_alike_as_the_promise_does():
    """One example in eight is long, and its labels are noise."""
    task = TASKS["classes"]

    def draw(examples, seed):
        x, y = (each.unflatten(0, (examples, 16)) for each in task.draw(16 * examples, seed))
        is_long = torch.arange(examples)[:, None] % 8 == 0
        noise = torch.randint(4, y.shape, generator=torch.Generator().manual_seed(seed))
        return x, noise.where(is_long, y.masked_fill(torch.arange(16) > 0, -100))

    laplace = sl.fit(task.model, [draw(40, 0)], "classification", sl.select.LastLayer())
    laplace, (x, y) = laplace.calibrate([draw(600, 1)]), draw(600, 2)
    report, sets = laplace.evaluate([(x, y)]), laplace.predict(x).prediction_set(0.9)
    inside = sets.gather(2, y.clamp(min=0)[..., None])[..., 0]

    def by_example(values, among):
        means = (values * among).sum(dim=1) / among.sum(dim=1)
        return means[~means.isnan()]

    found = {metric: row["laplace"] for metric, row in report.scores.items()}
    assert found["conformal_coverage"] == near_mean(by_example(inside, y >= 0))
    assert inside[y >= 0].float().mean() + 0.1 < found["conformal_coverage"].value
    assert found["conformal_size"] == near_mean(by_example(sets.sum(dim=2), y >= 0))
    assert found["conformal_empty"] == near_mean(by_example(~sets.any(dim=2), y >= 0))
    worst = min(range(4), key=lambda label: by_example(inside, y == label).mean())
    assert found["conformal_worst_class"] == near_mean(by_example(inside, y == worst))
    assert f"Class {worst} is covered worst" in str(report)


def test_the_worst_class_of_yes_or_no_outputs_is_an_output():
    laplace, (x, y) = TASKS["labels"].calibrated, TASKS["labels"].draw(300, 5)
    coverage = (laplace.predict(x).prediction_set(0.9) * y).sum(dim=0) / y.sum(dim=0)
    scores = laplace.evaluate([(x, y)]).scores
    assert scores["conformal_worst_class"]["laplace"].value == near(coverage.min())
    assert "conformal_empty" not in scores


def test_batches_and_one_hot_labels_change_nothing():
    task = TASKS["tags"]
    x, y = task.draw(15, 5)
    pieces = [
        (a[:, : int((b >= 0).sum())], b[b >= 0][None]) for a, b in zip(x.split(1), y, strict=True)
    ]
    whole, cut = (task.calibrated.evaluate(data).scores for data in ([(x, y)], pieces))
    assert all(cut[name]["laplace"] == tuple(map(near, whole[name]["laplace"])) for name in whole)
    task = TASKS["classes"]
    x, y = task.draw(90, 5)
    assert str(task.fitted.evaluate([(x, one_hot(y, 4))])) == str(task.fitted.evaluate([(x, y)]))


def test_beyond_the_memory_limit_a_fair_sample_is_scored():
    task = TASKS["classes"]
    x, y = task.draw(4000, 5)
    losses, order = cross_entropy(task.model(x), y, reduction="none").sort()
    report = task.fit(subnet=10, memory_limit=2**21).evaluate([(x[order], y[order])])
    value, error = report.scores["nll"]["plain"]
    assert "of 4,000 targets were drawn at random" in str(report) and report.examples == 4000
    assert abs(value - losses.mean()) < 3 * error and error > 1.5 * stats.sem(losses)


def test_many_classes_take_few_backward_passes():
    model, rng = network(100, gain=20), torch.Generator().manual_seed(0)
    x = torch.randn(30, 3, generator=rng)
    y = torch.multinomial(model(x).softmax(dim=1), 1, generator=rng)[:, 0]
    laplace = sl.fit(model, [(x, y)], "classification", 10, curvature="mc").calibrate([(x, y)])
    with Operations() as operations:
        report = laplace.evaluate([(x, y)])
    with Operations() as every_class:
        prediction = laplace.predict(x)
    assert 4 * operations.largest < every_class.largest
    assert report.scores["nll"]["laplace"].value == near(sl.metrics.nll(prediction, y))


class Poisson:
    def log_prob(self, outputs, targets):
        return targets * outputs - outputs.exp() - torch.lgamma(targets + 1)


def test_a_likelihood_of_ones_own():
    model, rng = network(1), torch.Generator().manual_seed(0)
    x = torch.randn(40, 3, generator=rng)
    y = torch.poisson(model(x).exp(), generator=rng)
    laplace = sl.fit(model, [(x, y)], Poisson(), 20)
    for each in laplace, laplace.calibrate([(x, y)]):
        report, prediction = each.evaluate([(x, y)], unfamiliar=9 * x), each.predict(x)
        points, weights = np.polynomial.hermite_e.hermegauss(30)
        rates = np.exp(prediction.mean.numpy() + prediction.variance.sqrt().numpy() * points)
        expected = -np.log(stats.poisson.pmf(y, rates) @ weights / weights.sum()).mean()
        assert report.scores["nll"]["laplace"].value == near(expected)
        assert report.scores["nll"]["plain"] == near_mean(-Poisson().log_prob(model(x), y)[:, 0])
        assert list(report.scores) == ["nll", "unfamiliar_auroc"] and report.temperature is None
        assert "plain network" in str(report)


def test_bad_data_is_refused():
    task = TASKS["tags"]
    x, y = task.draw(9, 5)
    for data, unfamiliar, message in [
        ([], None, "empty"),
        ([(x, y)], [], "empty"),
        ([(x, torch.full_like(y, -100))], None, "at least 2 examples"),
        ([(x, y + 9)], None, "invalid"),
        ([(x, y)], torch.full_like(x, torch.nan), "row 0 of unfamiliar"),
    ]:
        with pytest.raises(sl.SubnetlapError, match=message):
            task.fitted.evaluate(data, unfamiliar=unfamiliar)


def test_the_plot_shows_the_reports_numbers():
    matplotlib.use("agg")
    task = TASKS["classes"]
    x, y = task.draw(200, 5)
    report = task.calibrated.evaluate([(x, y)], unfamiliar=4 * x)
    reliability, risk, novelty = report.plot().axes
    plain = task.model(x).softmax(dim=1)
    wrong = (plain.argmax(dim=1) != y)[plain.amax(dim=1).argsort(descending=True)].float()
    shares, risks = next(e for e in risk.lines if e.get_label() == "plain network").get_data()
    assert np.interp([0.5, 1], shares, risks).tolist() == [
        near(wrong[:100].mean()),
        near(wrong.mean()),
    ]
    assert len(reliability.get_legend().texts) == 3
    assert [text.get_text() for text in novelty.get_legend().texts] == ["data", "unfamiliar"]
    matplotlib.pyplot.close("all")
