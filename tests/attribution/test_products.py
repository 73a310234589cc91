"""`precision_times`, `covariance_times` and `penalty`, against dense matrices."""

import copy

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.operations import recorded
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.heads import curvature, every_structure, everything
from tests.helpers.problems.labelled import dense, normal
from tests.helpers.problems.posterior import mlp


def fitted(structure, **options):
    """A model, its posterior over all weights, and the oracle's precision."""
    model, x = mlp(), normal(9, 4)
    options |= {"structure": structure, "prior_precision": 0.3, "temperature": 2.0}
    laplace = sl.fit(
        model, (x, torch.arange(9) % 3), "classification", everything(model), **options
    )
    precision = curvature(model, x, "classification", structure) / 2
    return model, laplace, precision + 0.3 * torch.eye(len(precision), dtype=torch.float64)


def train(model):
    with torch.no_grad():
        for number, weight in enumerate(model.parameters()):
            weight += normal(*weight.shape, seed=number)


@every_structure
def test_products_and_their_gradients(structure):
    _, laplace, precision = fitted(structure, memory_limit=20_000)  # three vectors at once
    v, slope = normal(2, 4, 51).requires_grad_(), normal(2, 4, 51, seed=2)
    calls = (laplace.precision_times, precision), (laplace.covariance_times, precision.inverse())
    for times, matrix in calls:
        with torch.inference_mode():  # which must leave nothing behind that a gradient refuses
            assert_matches(times(v[0, 0]), v[0, 0] @ matrix)
        assert_matches(times(v), v @ matrix)
        assert_matches(torch.autograd.grad(times(v), v, slope)[0], slope @ matrix)
        assert_matches(times(slope.numpy()), slope @ matrix)
        assert times(v.float()).dtype == torch.float32
        assert times(v[:0]).shape == (0, 4, 51)


@every_structure
def test_the_penalty_of_a_model_that_has_trained_on(structure):
    model, laplace, precision = fitted(structure)
    mean = oracle.weights(model, everything(model))
    train(model)
    offset = oracle.weights(model, everything(model)) - mean
    penalty = laplace.penalty(model)
    assert_matches(penalty, offset @ precision @ offset / 2)
    weights = list(model.parameters())
    slopes = torch.autograd.grad(3 * penalty, weights, create_graph=True)
    slope = nn.utils.parameters_to_vector(slopes)
    assert_matches(slope, 3 * precision @ offset)
    second = torch.autograd.grad(slope[7], weights)
    assert_matches(nn.utils.parameters_to_vector(second), 3 * precision[7])
    assert_matches(laplace.precision_times(offset), precision @ offset)


def test_the_penalty_follows_a_subnet_into_copies_wrappers_and_new_heads():
    p = dense("regression")
    laplace = p.fit().update(p.batches(), move_mean=True)
    mean = laplace._state.mean
    assert not torch.equal(mean, p.theta)
    trained = copy.deepcopy(p.model)
    train(trained)
    offset = oracle.weights(trained, p.indices) - mean
    wanted = offset @ (2 * p.precision() - p.eye) @ offset / 2
    assert_matches(laplace.penalty(nn.Sequential(trained)), wanted)
    trained.register_parameter("first_of_all", nn.Parameter(torch.ones(2)))
    assert_matches(laplace.penalty(nn.DataParallel(trained)), wanted)
    assert laplace.penalty(trained.float()).dtype == torch.float32


@pytest.mark.parametrize("structure", ["gram", "diag", "kron"])
def test_no_dense_matrix_is_formed(structure):
    model = mlp(inputs=30, hidden=30)
    data = normal(5, 30), torch.arange(5) % 3
    laplace = sl.fit(model, data, "classification", everything(model), structure=structure)
    v = normal(len(laplace.subnet))
    _, operations = recorded(lambda: (laplace.covariance_times(v), laplace.penalty(model)))
    assert operations.largest < 4 * len(v)


def test_mistakes_name_the_cure():
    _, laplace, _ = fitted("diag")
    for v in torch.ones(51, 2), 1.0, torch.ones(51, dtype=torch.complex64):
        with pytest.raises(sl.SubnetlapError, match=r"shaped \(\.\.\., 51\)"):
            laplace.covariance_times(v)
    with pytest.raises(sl.SubnetlapError, match=r"covers 2.weight.*\(3, 6\).*out of the subnet"):
        laplace.penalty(mlp(outputs=4))
    with pytest.raises(sl.SubnetlapError, match="must be a torch.nn.Module"):
        laplace.penalty(torch.ones(51))
