"""The structures' closed forms and reuse: each is right, and saves the work that it should."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.operations import recorded, unwatched
from tests.helpers.problems.labelled import dense, normal, problem
from tests.helpers.zoo.case import Net

WIDTH, EXAMPLES, OUTPUTS = 40, 6, 20
ROWS, SIZE = EXAMPLES * OUTPUTS, WIDTH * OUTPUTS


@pytest.fixture(scope="module")
def layer(device):
    """A whole Linear weight on flat inputs, whose rows are held as two factors."""

    def make():
        return Net(lambda m, x: m.layer(x).tanh().cumsum(1), layer=nn.Linear(WIDTH, OUTPUTS, False))

    return problem(make, (WIDTH,), "regression", device, examples=EXAMPLES)


def assert_never_expanded(operations):
    assert operations.largest < ROWS * SIZE / 4


@pytest.mark.parametrize("structure", ["gram", "diag"])
def test_factored_rows_are_never_expanded(layer, structure):
    def use():
        laplace = layer.fit(structure=structure)
        prediction = laplace.predict(layer.x)
        return laplace, prediction, laplace.sample(3, seed=0), laplace.log_evidence()

    (laplace, prediction, *_), operations = recorded(use)
    precision = layer.precision() if structure == "gram" else layer.precision().diag().diag()
    layer.assert_predicted(prediction, precision)
    assert_never_expanded(operations)


def test_samples_from_factored_rows(layer):
    gram, full = (layer.fit(structure=structure) for structure in ("gram", "full"))
    draws, operations = recorded(gram.sample_outputs, layer.x, OUTPUTS, seed=0)
    J, f = layer.jacobian
    offsets = full.sample(OUTPUTS, seed=0).cpu() - layer.theta
    oracle.assert_matches(draws, f + torch.inner(offsets, J))
    assert_never_expanded(operations)


def test_factored_rows_are_clipped_as_factors(layer):
    laplace, operations = recorded(layer.fit, structure="gram", clip=0.5)
    J = layer.jacobian[0]
    rows = (0.5 * J / J.norm(dim=(1, 2), keepdim=True)).flatten(0, 1)
    oracle.assert_matches(laplace.precision(), rows.T @ rows + layer.eye)
    assert_never_expanded(operations)


def test_factored_rows_under_a_prior_for_each_tensor(device):
    p = dense(device=device, size=None)
    laplace = p.fit(structure="gram", prior_precision={"0.weight": 0.2, "2.weight": 3, "*": 7})
    prior = torch.tensor([0.2] * 30 + [7] * 6 + [3] * 18 + [7] * 3, dtype=torch.float64)
    p.assert_predicted(laplace.predict(p.x), p.precision() - p.eye + prior.diag())


@pytest.mark.parametrize("left_out", [0, 1], ids=["factored", "dense"])
def test_many_wide_rows_are_multiplied_a_range_of_columns_at_a_time(left_out, device):
    p = problem(lambda: nn.Linear(301, 30, False), (301,), "regression", device, examples=40)
    p.indices = p.indices[left_out:]
    prior = normal(len(p.indices)).exp()
    laplace = p.fit([(p.x[:1], p.y[:1])], structure="gram", prior_precision=prior)
    seen, new = oracle.jacobian(p.model, p.x[[0, -1]], p.indices)[0] / prior.sqrt()
    cross, inner = new @ seen.T, seen @ seen.T + torch.eye(30)
    covariance = new @ new.T - cross @ torch.linalg.solve(inner, cross.T)
    oracle.assert_matches(laplace.predict(p.x).covariance[-1], covariance)


def test_the_gramian_of_factored_rows(layer):
    gramian, operations = recorded(sl.gramian, layer.model, layer.indices, layer.x)
    oracle.assert_matches(gramian, torch.inner(layer.jacobian[0], layer.jacobian[0]))
    assert_never_expanded(operations)


def test_a_jacobian_is_written_from_its_factors_with_no_copy(layer):
    (J, _), operations = recorded(sl.jacobian, layer.model, layer.indices, layer.x)
    oracle.assert_matches(J, layer.jacobian[0])
    assert 1 <= operations.peak / J.numel() < 1.5


def test_the_full_sum_adds_up_the_directions_first(layer):
    """Without a noise, as regression keeps each output's sum apart."""
    options = {"likelihood": "bernoulli", "structure": "full"}
    laplace, operations = recorded(layer.fit, [(layer.x, layer.y.sigmoid())], **options)
    wanted = oracle.ggn(*layer.jacobian, "bernoulli") + torch.eye(SIZE)
    oracle.assert_matches(laplace.precision(), wanted)
    assert operations.multiplications < ROWS * SIZE**2 / 2 / 4


def test_the_full_posterior_whitens_each_input_once_and_not_once_a_direction(layer):
    laplace = layer.fit(structure="full")
    laplace.predict(layer.x[:1])
    prediction, operations = recorded(laplace.predict, layer.x)
    layer.assert_predicted(prediction)
    assert not operations.named("linalg_solve_triangular")
    assert operations.multiplications < ROWS * SIZE**2 / 4


def test_the_full_sum_takes_one_triangle(device):
    p = problem(lambda: nn.Linear(600, 1, bias=False), (600,), "regression", device)
    with unwatched():
        laplace, operations = recorded(p.fit, structure="full")
    oracle.assert_matches(laplace.precision(), p.precision())
    assert 0.5 < operations.multiplications / (len(p.x) * 600**2) < 0.65


def test_small_batches_go_through_the_model_together(device):
    p = dense(device=device, examples=40)
    laplace, operations = recorded(p.fit, p.batches(2))
    p.assert_fitted(laplace)
    assert [len(each.inputs[0]) for each in operations.named("tanh")].count(40) == 1


@pytest.mark.parametrize("size, count", [(30, 1), (None, 5)], ids=["dense", "two factored"])
def test_a_gram_posteriors_products_do_not_grow_with_its_chunks_or_tensors(size, count, device):
    p = dense(device=device, size=size)

    def products(memory_limit):
        laplace = p.fit(structure="gram", memory_limit=memory_limit)
        evidence, operations = recorded(laplace.log_evidence)
        p.assert_fitted(laplace)
        return sum(bool(each.multiplications) for each in operations.ran)

    assert products(1) == products(2**30) == count


def test_gram_repairs_only_the_examples_whose_variance_cancelled(device):
    p = problem(lambda: nn.Linear(500, 1, bias=False), (500,), "regression", device, examples=4)
    laplace = p.fit(structure="gram", prior_precision=1e-9)
    x = torch.cat([normal(30, 500), p.x[:1].cpu()]).to(device)
    laplace.predict(x[:2])  # the first prediction also factorises
    plain, repaired = (recorded(laplace.predict, each) for each in (x[:30], x))
    # The data alone pins a training input's variance, at 1 less a share of the order of the prior.
    oracle.assert_matches(repaired[0].variance[-1], [1.0])
    one_product = len(x) * len(p.x) * 500
    assert plain[1].multiplications < repaired[1].multiplications < 2 * one_product


@pytest.mark.parametrize("structure", ["full", "gram"])
def test_one_factorisation_serves_every_prediction_and_one_spectrum_every_prior(structure, device):
    p = dense(device=device)
    laplace = p.fit(structure=structure)

    def factorisations(function, *args):
        names = "linalg_cholesky_ex", "_linalg_eigh", "linalg_qr"
        result, operations = recorded(function, *args)
        return result, [each.name for each in operations.named(*names) if each.inputs[0].ndim == 2]

    assert factorisations(laplace.predict, p.x)[1] == ["linalg_cholesky_ex"]
    assert factorisations(laplace.predict, p.x)[1] == []
    tuned, names = factorisations(laplace.tune)
    assert names == ["_linalg_eigh"]
    assert factorisations(tuned.sample, 2)[1] == []
    for other in tuned, laplace.replace(prior_precision=5.0):  # to which the factor must not pass
        p.assert_predicted(other.predict(p.x), p.precision() + (other.prior_precision - 1) * p.eye)


def test_tuning_scores_all_candidate_priors_at_once(device):
    p = dense("regression", device)
    laplace = p.fit(structure="full")

    def count(bounds):
        return len(recorded(laplace.tune, p.batches(), noise=False, bounds=bounds)[1].ran)

    count((1e-2, 1e2))  # the first call also finds the spectrum
    assert count((1e-6, 1e6)) == count((1e-2, 1e2))


def test_tuning_a_large_diagonal_posterior_never_expands_the_rows(device):
    p = problem(lambda: nn.Linear(2000, 10, False), (2000,), "regression", device, examples=200)
    x, y = p.x.cpu(), p.y.cpu()
    laplace = p.fit([(p.x[:100], p.y[:100])], structure="diag")
    tuned, operations = recorded(laplace.tune, [(p.x[100:], p.y[100:])], noise=False)
    assert operations.largest < 100 * 10 * len(p.indices) / 10

    priors = torch.logspace(2, 6, 2000, dtype=torch.float64)
    variances = 1 + x[100:].square() @ (1 / (x[:100].square().sum(dim=0)[:, None] + priors))
    squares = (p.model(p.x[100:]).detach().cpu() - y[100:]).square().mean(dim=1, keepdim=True)
    best = priors[(squares / variances + variances.log()).sum(dim=0).argmin()]
    assert tuned.prior_precision == pytest.approx(best.item(), rel=0.05)
