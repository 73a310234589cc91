"""Gradients of sampled functions in their inputs, against central differences."""

from functools import partial

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import Problem, mlp, normal, seeded


def assert_gradient(function, x):
    """`function(x, differentiable=...)` has the same values either way, and their slope."""
    direction = normal(*x.shape, seed=7)
    above, below = (function(x + step * direction).cpu() for step in (1e-5, -1e-5))
    x = x.clone().requires_grad_()
    values = function(x, differentiable=True).cpu()
    weights = normal(*values.shape, seed=8)
    (gradient,) = torch.autograd.grad((values * weights).sum(), x)
    assert_matches(values, (above + below) / 2, 1e-6)
    assert_matches((gradient * direction).sum(), ((above - below) * weights).sum() / 2e-5, 1e-6)


@pytest.mark.covering(1)
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
@pytest.mark.parametrize(
    "count, linearised, memory_limit",
    [(2, True, 2**30), (6, True, 2**30), (6, True, 8000), (2, False, 2**30)],
    ids=["forward mode", "rows", "draws in blocks", "network"],
)
def test_each_route(count, linearised, memory_limit, structure, device):
    problem = Problem.of(mlp(), "regression", (4,), range(51), device)
    laplace = problem.fit(structure, memory_limit=memory_limit)
    moved = laplace.update([(problem.x[:3], 1 + problem.y[:3])], move_mean=True)
    with state.unchanged(problem.model):
        draw = partial(moved.sample_outputs, n=count, linearised=linearised, seed=0)
        assert_gradient(draw, problem.x_new)


def test_norms_in_forward_mode(device):
    """Torch's own formulas give wrong gradients for the layer and instance norms."""
    norms = nn.LayerNorm((4, 3)), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True)
    layers = [each for norm in (*norms, nn.RMSNorm(3)) for each in (norm, nn.Tanh())]
    model = seeded(nn.Sequential(nn.Conv1d(2, 4, 1), *layers))
    laplace = Problem.of(model, "regression", (2, 3), range(55), device).fit()
    assert_gradient(partial(laplace.sample_outputs, n=2, seed=0), normal(2, 2, 3))


def test_heads():
    x = normal(8, 4)
    heads = lambda f: f[:, :1], lambda f: f[:, 1:]
    data = [(x, (normal(8, 1), torch.arange(8) % 2))]
    laplace = sl.fit(mlp(), data, ("regression", "classification"), range(51), output=heads)

    def draw(x, **options):
        return torch.cat(laplace.sample_outputs(x, 3, seed=0, **options), dim=2)

    assert_gradient(draw, x[:2])


def test_no_graph_unless_asked_for():
    problem = Problem.of(mlp(), "regression", (4,), range(51))
    assert not problem.fit().sample_outputs(problem.x_new.requires_grad_(), 2).requires_grad
