"""The covariance as an operator, against the dense inverse in float64, in every structure."""

from functools import cache

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.laplace import fitted_of
from subnetlap.posterior.linearisation import linearise
from subnetlap.structures.kron import sizes
from subnetlap.structures.registry import STRUCTURES
from tests.helpers import oracle
from tests.helpers.new_structure import ByTensor
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import conv_net, normal, seeded

NAMES = [*STRUCTURES, "by_tensor"]
PRIORS = {"one": 0.3, "by tensor": {"*.bias": 0.05, "*": 2.0}, "by weight": normal(83).exp()}

pytestmark = pytest.mark.parametrize("structure", NAMES)
every_prior = pytest.mark.parametrize("prior", PRIORS)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(STRUCTURES, "by_tensor", ByTensor)


def fit(model, x, structure, prior):
    options = {"structure": structure, "prior_precision": prior, "noise_std": 0.7}
    return sl.fit(model, [(x, model(x).detach())], "regression", sl.Subnet.whole(model), **options)


@cache
def conv_case(structure, prior):
    """The posterior, and its precision, which the structure's own tests compare with the oracle."""
    laplace = fit(conv_net(), normal(9, 1, 4, 4), structure, PRIORS[prior])
    return laplace, laplace.precision()


def jacobian_rows(laplace, *inputs):
    """One segment of rows for each batch of inputs, with a row for each output."""
    fitted, segments = fitted_of(laplace), []
    with fitted.session() as session:
        for x in inputs:
            for batch in fitted.inputs(x, "Rows"):
                group = linearise(session, fitted.state.spec, batch)
                request = group.covariance_request(0, cure="")
                for chunk in group.chunks(request, group.each_output):
                    segments += [rows.for_keeping() for rows in chunk.pieces()]
    return segments


def jacobian(model, *inputs):
    weights = range(sum(weight.numel() for weight in model.parameters()))
    return oracle.jacobian(model, torch.cat(inputs), weights)[0].reshape(-1, len(weights))


@every_prior
@pytest.mark.parametrize("shape", [(), (5,), (2, 3)], ids=str)
def test_products_with_vectors_form_no_matrix(structure, prior, shape, monkeypatch):
    laplace, precision = conv_case(structure, prior)
    covariance, vectors = laplace._state.covariance, normal(*shape, 83)
    if structure != "full":
        monkeypatch.setattr(type(covariance.curvature), "dense", None)
    assert_matches(covariance.precision_matmul(vectors), vectors @ precision)
    assert_matches(covariance.matmul(vectors), vectors @ precision.inverse())
    transposed_root = covariance.root_matmul(torch.eye(83, dtype=torch.float64))
    assert_matches(transposed_root.T @ transposed_root, precision.inverse())
    assert_matches(covariance.root_matmul(vectors), vectors @ transposed_root)
    assert torch.equal(vectors, normal(*shape, 83))


@every_prior
def test_products_are_differentiable_in_the_vectors(structure, prior):
    laplace, precision = conv_case(structure, prior)
    covariance, vector = laplace._state.covariance, normal(83).requires_grad_()
    for product, matrix in [
        (covariance.precision_matmul, precision),
        (covariance.matmul, precision.inverse()),
    ]:
        (slope,) = torch.autograd.grad(vector @ product(vector) / 2, vector)
        assert_matches(slope, matrix @ vector.detach())


def assert_products_with_rows(laplace, model, first, second):
    covariance, inverse = laplace._state.covariance, laplace.precision().inverse()
    rows, other_rows = jacobian_rows(laplace, *first), jacobian_rows(laplace, *second)
    J, other_J = jacobian(model, *first), jacobian(model, *second)
    assert_matches(covariance.between(rows, other_rows), J @ inverse @ other_J.T)
    assert_matches(covariance.between(other_rows, rows), other_J @ inverse @ J.T)
    assert_matches(covariance.between(rows), J @ inverse @ J.T)
    for size in 1, rows[0].directions:
        blocks = J.unflatten(0, (-1, size))
        found = torch.cat([covariance.diagonal_blocks(segment, size) for segment in rows])
        assert_matches(found, blocks @ inverse @ blocks.mT)


@every_prior
def test_products_with_rows(structure, prior):
    x = normal(10, 1, 4, 4, seed=1).split([2, 3, 1, 4])
    assert_products_with_rows(conv_case(structure, prior)[0], conv_net(), x[:2], x[2:])


def test_products_with_rows_of_other_tokens(structure):
    model = seeded(nn.Sequential(nn.Embedding(9, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 2)))
    laplace = fit(model, torch.arange(14).view(7, 2) % 8, structure, 0.5)
    first = [torch.tensor([[0, 1], [1, 1]]), torch.tensor([[8, 2]])]
    assert_products_with_rows(laplace, model, first, [torch.tensor([[2, 5], [7, 1], [8, 8]])])


def test_a_wide_layer_whose_kronecker_factor_is_a_sketch(structure, monkeypatch):
    monkeypatch.setattr(sizes, "_ALL_BYTES", 0)  # which leaves factors whole up to order 257
    model, x = seeded(nn.Linear(260, 2), 0.1), normal(9, 260)
    laplace = fit(model, x[:4], structure, {"bias": 0.1, "*": 2.0})
    assert ("remainder" in repr(laplace)) == (structure == "kron")
    assert_products_with_rows(laplace, model, [x[3:6]], [x[6:]])
    vectors, covariance = normal(2, 522), laplace._state.covariance
    assert_matches(covariance.precision_matmul(vectors), vectors @ laplace.precision())
    assert_matches(covariance.matmul(vectors @ laplace.precision()), vectors)


def test_under_a_weak_prior_the_covariance_of_two_sets_keeps_its_digits(structure):
    """At a training input the variance is 13 orders of magnitude below the prior's."""
    model, x = seeded(nn.Linear(20, 1, bias=False), 1e-3), 1000 * normal(8, 20)
    laplace = fit(model, x[:5], structure, 1e-6)
    rows, other_rows = jacobian_rows(laplace, x[:2]), jacobian_rows(laplace, x[1:5])
    if structure == "diag":
        expected = x[:2] / laplace.precision().diagonal() @ x[1:5].T
    else:
        kernel = x[:5] @ x[:5].T
        expected = 0.49 * torch.linalg.solve(kernel + 0.49e-6 * torch.eye(5), kernel)[:2, 1:]
    assert_matches(laplace._state.covariance.between(rows, other_rows), expected, 1e-7)
