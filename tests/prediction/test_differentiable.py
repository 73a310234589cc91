"""Gradients of a prediction in its input, against central differences."""

import pytest
import torch
from torch import nn

from tests.helpers import state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Problem,
    conv_problem,
    every_structure,
    mlp,
    normal,
    seeded,
)

REAL = ["mean", "variance", "covariance", "total_variance", "entropy"]
CLASSES = ["variance", "probs", "entropy", "mutual_information"]


def assert_gradients(laplace, x, names, tolerance=1e-6, **options):
    direction, step = normal(*x.shape, seed=7), 3e-5
    above, below = (laplace.predict(x + sign * step * direction, **options) for sign in (1, -1))
    x = x.clone().requires_grad_()
    prediction = laplace.predict(x, differentiable=True, **options)
    for name in names:
        value, high, low = (getattr(each, name).cpu() for each in (prediction, above, below))
        weights = normal(*value.shape, seed=8)
        (gradient,) = torch.autograd.grad((value * weights).sum(), x, retain_graph=True)
        assert_matches(value, (high + low) / 2, 1e-5)
        expected = ((high - low) * weights).sum() / (2 * step)
        assert_matches((gradient * direction).sum(), expected, tolerance)


@pytest.mark.covering(2)
@every_structure
@pytest.mark.parametrize("engine", ["auto", "layerwise", "functional", "forward", "loop"])
def test_each_engine_and_structure(engine, structure, device):
    problem = conv_problem("regression", device)
    laplace = problem.fit(structure, engine=engine)
    with state.unchanged(problem.model):
        assert_gradients(laplace, problem.x_new[:2], [*REAL, "joint_covariance"], joint=True)


@every_structure
def test_factored_rows(structure, device):
    problem = Problem.of(mlp(), "classification", (4,), range(51), device)
    assert_gradients(problem.fit(structure), problem.x_new, CLASSES, 1e-5)


def test_a_wide_last_layer(device):
    model = seeded(nn.Linear(20, 24), scale=0.2)
    problem = Problem.of(model, "regression", (20,), range(504), device, examples=3, new=2)
    assert_gradients(problem.fit(), problem.x_new, ["covariance"])


@pytest.mark.parametrize("link", ["sobol", "mc", "probit", "bridge", "sampled", "network"])
def test_each_link(link, device):
    problem = conv_problem("classification", device)
    assert_gradients(problem.fit(), problem.x_new, CLASSES, 1e-5, link=link, samples=16)


def test_bernoulli(device):
    problem = conv_problem("bernoulli", device)
    assert_gradients(problem.fit(), problem.x_new, CLASSES)


def test_sampled_link_by_forward_mode(device):
    problem = conv_problem("regression", device)  # with more outputs than samples
    assert_gradients(problem.fit(), problem.x_new, REAL, link="sampled", samples=2)


@pytest.mark.parametrize("k", [2, 5])
def test_top_k(k, device):
    problem = Problem.of(mlp(outputs=5), "classification", (4,), range(65), device)
    assert_gradients(problem.fit(), problem.x_new, ["mean", "covariance", *CLASSES], 1e-5, top_k=k)


def test_where_gram_avoids_cancellation(device):
    problem = Problem.of(mlp(outputs=1), "regression", (4,), range(30, 37), device)
    assert_gradients(problem.fit("gram", prior_precision=1e-8), problem.x_new, ["variance"], 1e-5)


def test_a_posterior_first_used_in_inference_mode(device):
    problem = conv_problem("regression", device)
    with torch.inference_mode():
        laplace = problem.fit().replace(prior_precision=torch.linspace(1, 2, 40))
        laplace.precision()
        laplace.predict(problem.x_new)
    assert_gradients(laplace, problem.x_new, ["variance"])


def test_no_graph_unless_asked_for(device):
    problem = conv_problem("classification", device)
    prediction = problem.fit().predict(problem.x_new.clone().requires_grad_())
    assert not any(getattr(prediction, name).requires_grad for name in ["mean", *CLASSES])
