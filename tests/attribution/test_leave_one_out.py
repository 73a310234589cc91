"""`leave_one_out`, against real refits and against a dense precision without each example."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.attribution_oracle import left_out
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.heads import Detector, Wrapped, everything
from tests.helpers.problems.labelled import dense, normal, problem
from tests.helpers.problems.language import causal, text
from tests.helpers.problems.posterior import mlp, seeded
from tests.helpers.problems.whole_batches import nodes

exact_structures = pytest.mark.parametrize("structure", ["full", "gram"])


def assert_left_out(prediction, mean, covariance):
    assert_matches(prediction.mean, mean)
    assert_matches(prediction.variance, covariance.diagonal(dim1=1, dim2=2).view_as(mean))


@exact_structures
@pytest.mark.parametrize("by_update", [False, True])
def test_it_equals_real_refits_of_ridge_regression(structure, by_update):
    x, y = normal(12, 5), normal(12, 2, seed=2)
    prior, noise = 0.7, 0.5

    def refit(rows):
        precision = x[rows].T @ x[rows] / noise**2 + prior * torch.eye(5, dtype=torch.float64)
        return torch.linalg.solve(precision, x[rows].T @ y[rows] / noise**2), precision

    known = slice(6 if by_update else 12)
    model = nn.Linear(5, 2, bias=False)
    model.weight.data = refit(known)[0].T
    options = {"structure": structure, "prior_precision": prior, "noise_std": noise}
    laplace = sl.fit(model, (x[known], y[known]), "regression", **options)
    if by_update:
        laplace = laplace.update((x[6:], y[6:]), move_mean=True)
    prediction = laplace.leave_one_out((x, y))
    for row in range(12):
        weights, precision = refit(torch.arange(12) != row)
        variance = x[row] @ torch.linalg.solve(precision, x[row])
        assert_matches(prediction.mean[row], x[row] @ weights)
        assert_matches(prediction.total_variance[row], (variance + noise**2).expand(2))


@exact_structures
@pytest.mark.parametrize("likelihood", ["classification", "bernoulli", "regression"])
def test_it_matches_the_oracle(structure, likelihood):
    p = dense(likelihood)
    laplace = p.fit(structure=structure, prior_precision=0.3, temperature=2.0, memory_limit=20_000)
    mean, covariance = left_out(*p.jacobian, p.y, likelihood, prior=0.3, temperature=2.0)
    prediction = laplace.leave_one_out(p.batches())
    assert_left_out(prediction, mean, covariance)
    assert_matches(prediction.covariance, covariance)
    assert_matches(laplace.leave_one_out((p.x[4:6], p.y[4:6])).mean, mean[4:6])
    if likelihood == "classification":
        draws = mean[:, None] + normal(40_000, 3) @ torch.linalg.cholesky(covariance).mT
        assert_matches(prediction.probs, draws.softmax(dim=2).mean(dim=1), 0.02)


def test_all_of_an_examples_positions_leave_together():
    model, x = seeded(nn.Conv1d(2, 3, 2)), normal(5, 2, 5)
    y = torch.randint(3, (5, 4))
    prediction = sl.fit(model, (x, y), "classification").leave_one_out((x, y))
    J, f = oracle.jacobian(Wrapped(model, lambda out: out.mT), x, everything(model))
    mean, covariance = left_out(J, f, y, "classification")
    assert_matches(prediction.mean, mean.mT)
    by_position = covariance.view(5, 4, 3, 4, 3).diagonal(dim1=1, dim2=3).movedim(3, 1)
    assert_matches(prediction.covariance, by_position)


def test_a_language_model_leaves_out_sequences():
    model, tokens = causal(5), text(4, 3, seed=0, vocabulary=5)
    laplace = sl.fit(model, [tokens], "next_token", everything(model), structure="gram")
    J, f = oracle.jacobian(model, tokens, everything(model))
    mean, _ = left_out(J[:, :-1], f[:, :-1], tokens[:, 1:], "classification")
    assert_matches(laplace.leave_one_out([tokens]).mean[:, :-1], mean)


def test_a_missing_target_leaves_nothing_out():
    p = dense("regression")
    p.y[3] = torch.nan
    laplace = p.fit()
    found, plain = laplace.leave_one_out(p.batches()), laplace.predict(p.x)
    assert_matches(found.mean[3], plain.mean[3])
    assert_matches(found.variance[3], plain.variance[3])
    assert (found.variance[:3] > plain.variance[:3]).all()


def test_an_examples_own_noise_must_come_with_it():
    model, x, y = mlp(1), normal(6, 4), normal(6, 1, seed=2)
    sigma = torch.linspace(0.5, 2, 6, dtype=torch.float64).view(6, 1)
    laplace = sl.fit(model, (x, y), "regression", noise_std=sigma)
    others = sl.fit(model, (x[1:], y[1:]), "regression", noise_std=sigma[1:])
    found = laplace.leave_one_out((x, y, sigma))
    assert_matches(found.variance[:1], others.predict(x[:1]).variance)
    with pytest.raises(sl.SubnetlapError, match=r"own noise.*\(inputs, targets, noise_std\)"):
        laplace.leave_one_out((x, y))


def test_a_graph_leaves_out_each_training_label():
    case = nodes()
    case.batch.train_mask = torch.arange(9) % 2 == 0
    J, f = case.jacobian
    wanted = left_out(J[::2], f[::2], case.y[::2], "classification")
    assert_left_out(case.fit().leave_one_out([case.batch]), *wanted)


def test_preferences_leave_out_pairs():
    model, first, second, y = mlp(1), normal(6, 4), normal(6, 4, seed=2), torch.arange(6) % 2
    data = [((first, second), y)]
    sides = [oracle.jacobian(model, x, everything(model)) for x in (first, second)]
    J, f = (torch.cat(pair, dim=1) for pair in zip(*sides, strict=True))
    prediction = sl.fit(model, data, "preference").leave_one_out(data)
    assert_left_out(prediction, *left_out(J, f, y, "classification"))


REFUSED = {
    "kron": (lambda p: p.fit(structure="kron"), 'structure="gram" for few examples, or "full"'),
    "diag": (lambda p: p.fit(structure="diag"), 'structure="gram" for few examples, or "full"'),
    "mc": (lambda p: p.fit(curvature="mc"), 'curvature="ggn"'),
    "clip": (lambda p: p.fit(clip=1.0), "without clip"),
    "moved": (lambda p: p.fit().update(p.batches(), move_mean=True), "the mean has moved"),
    "no targets": (lambda p: p.fit(p.x), r"Fit on \(inputs, targets\)"),
    "unseen": (lambda p: p.fit(p.batches()[:2]), "own examples.*use predict"),
    "seen without a target": (lambda p: p.fit(p.batches()[:2]).update(p.x[8:]), "own examples"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_it_cannot_give_is_refused_with_the_cure(name):
    fit, cure = REFUSED[name]
    p = dense(size=None)
    laplace = fit(p)
    with pytest.raises(sl.SubnetlapError, match=cure):
        laplace.leave_one_out(p.batches())


def test_heads_are_refused():
    data = [(normal(6, 4), {"label": torch.arange(6) % 3, "box": normal(6, 2)})]
    laplace = sl.fit(Detector(), data, {"label": "classification", "box": "regression"})
    with pytest.raises(sl.SubnetlapError, match="several heads.*output="):
        laplace.leave_one_out(data)


def test_a_leverage_within_rounding_of_one_is_refused():
    p = problem(lambda: nn.Linear(9, 1), (9,), "regression", examples=4, dtype=torch.float32)
    with pytest.raises(sl.SubnetlapError, match="leverage of .* Raise prior_precision"):
        p.fit(prior_precision=1e-7).leave_one_out(p.batches())
