"""The one walk from examples to rows, against plain autograd."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.data.graphs import Split
from subnetlap.laplace import fitted_of
from subnetlap.posterior.linearisation import linearise
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import normal

EXAMPLES = 300


@pytest.fixture(params=[2**30, 2**17], ids=["one chunk", "several"])
def problem(request):
    """A tagger's posterior, one group of its data, and the Jacobian (examples, 5, 3, S)."""
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    nn.utils.vector_to_parameters(normal(51, seed=1), model.parameters())
    x = normal(EXAMPLES, 5, 4)
    y = torch.arange(5 * EXAMPLES).view(-1, 5) % 3
    laplace = sl.fit(model, [(x, y)], "classification", range(51), memory_limit=request.param)
    fitted = fitted_of(laplace)
    batch = next(fitted.labelled([(x, y)], "Test", Split.TEST))
    theta, rest = laplace.subnet.split(model)

    def outputs(weights):
        named = laplace.subnet.combine(weights, rest)
        return torch.func.functional_call(model, named, x[: len(batch)])

    return (
        laplace,
        batch,
        y[: len(batch)],
        outputs(theta).detach(),
        torch.func.jacfwd(outputs)(theta),
    )


def test_blocks_are_the_covariance_at_each_position(problem):
    laplace, batch, _, f, jacobian = problem
    fitted = fitted_of(laplace)
    covariance = fitted.state.covariance
    with fitted.session() as session:
        group = linearise(session, fitted.state.spec, batch)
        request = group.covariance_request(covariance.row_bytes, cure="")
        for chunk in group.chunks(request, group.each_output):
            rows = jacobian[chunk.place]
            blocks = chunk.blocks(lambda piece: covariance.diagonal_blocks(piece, 3))
            assert_matches(chunk.f, f[chunk.place])
            assert_matches(blocks, rows @ laplace.precision().inverse() @ rows.mT)
    assert chunk.place.stop == len(batch)


def test_both_products_with_the_jacobian(problem):
    laplace, batch, y, f, jacobian = problem
    fitted = fitted_of(laplace)
    offsets = normal(2, 51, seed=2)
    slopes = f.softmax(dim=2) - nn.functional.one_hot(y, 3)
    gradient = torch.zeros(51, dtype=torch.float64)
    with fitted.session() as session:
        for chunk in linearise(session, fitted.state.spec, batch).gradient_chunks():
            gradient += chunk.vjp()
            assert_matches(chunk.jvp(offsets), (jacobian[chunk.place] @ offsets.T).movedim(3, 0))
    assert_matches(gradient, torch.einsum("bpc,bpcs->s", slopes, jacobian))
