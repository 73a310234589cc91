"""Samples of outputs and of targets."""

import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call

import subnetlap as sl
from subnetlap.prediction import sample_readers
from tests.helpers import state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Poisson,
    Problem,
    assert_relative,
    conv_problem,
    every_structure,
    mlp,
    seeded,
    shuffled,
)


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(2, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.cell(x)[0])


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class ReverseOnly(nn.Linear):
    def forward(self, x):
        return _Cube.apply(super().forward(x))


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y.tanh() if x.sum() > 0 else 2 * y


def linearised(problem, laplace, count, seed):
    J, f = problem.new
    offsets = laplace.sample(count, seed=seed).cpu() - problem.theta
    return f + (J @ offsets.T).movedim(-1, 0)


@pytest.mark.covering(2)
@every_structure
@pytest.mark.parametrize("memory_limit", [2**30, 10_000])
@pytest.mark.parametrize("count", [2, 6])  # fewer and more than the outputs
def test_each_draw_is_the_linear_model_at_one_sample(count, structure, memory_limit, device):
    problem = conv_problem("classification", device)
    laplace = problem.fit(structure, memory_limit=memory_limit)
    with state.unchanged(problem.model):
        draws = laplace.sample_outputs(problem.x_new, count, seed=2)
    assert_matches(draws, linearised(problem, laplace, count, 2))


MODELS = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "reverse mode only": lambda: ReverseOnly(2, 2),
    "branching": lambda: Branching(2, 2),
}


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.float64, 1e-9)])
@pytest.mark.parametrize("name", MODELS)
def test_models_that_forward_mode_may_not_trace(name, dtype, tolerance, device):
    model = seeded(MODELS[name]())
    problem = Problem.of(model, "regression", (3, 2), shuffled(model, 20), device, examples=4)
    problem.model.to(dtype)
    problem.x, problem.x_new = problem.x.to(dtype), problem.x_new.to(dtype)
    laplace = problem.fit()
    with state.unchanged(model):
        draws = laplace.sample_outputs(problem.x_new, 4, seed=0)
        prediction = laplace.predict(problem.x_new, "sampled", samples=4, seed=0)
    expected = linearised(problem, laplace, 4, 0)
    assert draws.dtype == dtype
    assert_matches(draws, expected, tolerance)
    assert_matches(prediction.variance, (expected - problem.new[1]).square().mean(0), tolerance)


@pytest.mark.parametrize("name", ["lstm", "branching"])
def test_draws_of_the_real_network(name, device):
    model = seeded(MODELS[name]())
    problem = Problem.of(model, "regression", (3, 2), shuffled(model, 20), device, examples=4)
    laplace, x = problem.fit(), problem.x_new.to(device)
    with state.unchanged(model):
        draws = laplace.sample_outputs(x, 3, linearised=False, seed=5)
    rest = laplace.subnet.split(model)[1]
    for draw, theta in zip(draws, laplace.sample(3, seed=5), strict=True):
        weights = laplace.subnet.combine(theta, rest)
        assert_matches(draw, torch.cat([functional_call(model, weights, e) for e in x.split(1)]))


def test_sampled_moments_approach_the_exact_ones(device):
    problem = conv_problem("regression", device)
    prediction = problem.fit(noise_std=0.5).predict(problem.x_new, "sampled", samples=10_000)
    covariance = problem.covariance(noise=0.5)
    assert_matches(prediction.mean, problem.new[1])
    assert_matches(prediction.covariance, covariance, 0.06)
    assert_relative(prediction.total_variance, covariance.diagonal(dim1=1, dim2=2) + 0.25, 0.06)


def test_labels_follow_the_predicted_probabilities(device):
    for likelihood in "classification", "bernoulli":
        problem = conv_problem(likelihood, device)
        laplace = problem.fit()
        labels = laplace.sample_targets(problem.x_new, 5000, seed=0)
        assert labels.dtype == torch.int64
        hits = nn.functional.one_hot(labels, 3) if likelihood == "classification" else labels
        assert_matches(hits.double().mean(dim=0), laplace.predict(problem.x_new).probs, 0.03)


def test_real_targets_add_independent_noise_to_the_sampled_outputs(device):
    problem = conv_problem("regression", device)
    laplace = problem.fit(noise_std=[0.2, 0.5, 2.0]).replace(noise_std=[0.4, 1.0, 4.0])
    outputs = laplace.sample_outputs(problem.x_new, 4000, seed=1).cpu()
    noise = laplace.sample_targets(problem.x_new, 4000, seed=1).cpu() - outputs
    assert_relative(noise.std(dim=0), torch.tensor([0.4, 1.0, 4.0]).expand(5, 3), 0.05)
    correlations = torch.corrcoef(torch.cat([noise.flatten(1), outputs.flatten(1)], dim=1).T)
    assert_matches(correlations[:15], torch.eye(30)[:15], 0.07)


def test_targets_of_other_likelihoods(device):
    problem = Problem.of(mlp(outputs=2), "heteroscedastic", (4,), range(44), device)
    laplace = problem.fit(prior_precision=20.0)
    draws = laplace.sample_targets(problem.x_new, 10_000, seed=0)
    assert_relative(draws.var(dim=0), laplace.predict(problem.x_new).total_variance, 0.08)

    problem.likelihood, problem.y = Poisson(), torch.ones(11, 2)
    laplace = problem.fit(prior_precision=20.0)
    prediction = laplace.predict(problem.x_new)
    counts = laplace.sample_targets(problem.x_new, 10_000, seed=0)
    assert_matches(counts.mean(dim=0), (prediction.mean + prediction.variance / 2).exp(), 0.05)


def test_seeds_and_counts(device):
    problem = conv_problem("regression", device)
    laplace, x = problem.fit(), problem.x_new
    with state.unchanged(problem.model):
        assert torch.equal(*(laplace.sample_targets(x, 2, seed=1) for _ in range(2)))
        assert not torch.equal(*(laplace.sample_targets(x, 2) for _ in range(2)))
    with pytest.raises(sl.SubnetlapError, match="at least 1"):
        laplace.sample_outputs(x, 0)


@pytest.mark.parametrize("name", ["Moments", "Samples"])
def test_what_was_read_of_some_examples_is_freed_before_the_next(name, monkeypatch):
    reader_class = getattr(sample_readers, name)
    start = reader_class.__init__
    alive = weakref.WeakSet()
    earlier = []

    def noting(reader, *args, **kwargs):
        earlier.append(len(alive))
        alive.add(reader)
        start(reader, *args, **kwargs)

    monkeypatch.setattr(reader_class, "__init__", noting)
    batches = [torch.ones(1, length, 2) for length in (3, 4, 5)]  # which cannot share a pass
    model = nn.Sequential(nn.Linear(2, 1), nn.Flatten(), nn.AdaptiveAvgPool1d(1))
    laplace = sl.fit(model, [(batches[0], torch.ones(1, 1))], "regression", 2)
    if name == "Moments":
        laplace.predict(batches, "sampled")
    else:
        laplace.sample_targets(batches, 2)
    assert earlier == [0, 0, 0]
