"""Storage: the diagonal, the automatic choice, and adding data later."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.operations import Operations, unwatched
from tests.helpers.problems.labelled import dense, normal, problem


@pytest.mark.parametrize("likelihood", ["classification", "regression", "bernoulli"])
@pytest.mark.parametrize("size", [20, 57, None], ids=["some", "all shuffled", "all"])
def test_diag_is_the_diagonal_of_the_ggn(device, likelihood, size):
    p = dense(likelihood, device, size=size)
    prior = normal(len(p.indices)).exp()
    laplace = p.fit(structure="diag", prior_precision=prior)
    diagonal = p.precision().diag() - 1 + prior
    penalty = (prior * p.theta**2).sum() + (diagonal / prior).log().sum()
    evidence = oracle.log_likelihood(p.jacobian[1], p.y, likelihood) - penalty / 2
    oracle.assert_matches(laplace.precision(), diagonal.diag())
    oracle.assert_matches(laplace.log_evidence(), evidence)
    p.assert_predicted(laplace.predict(p.x), diagonal.diag())


@pytest.mark.covering(2)
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "auto"])
@pytest.mark.parametrize("size", [20, None], ids=["some", "all"])
def test_updates_equal_one_fit_and_leave_the_old_posterior(device, likelihood, structure, size):
    p = dense(likelihood, device, size=size)
    first, second, third = ([batch] for batch in p.batches(4))
    options = {"structure": structure, "prior_precision": 0.3, "temperature": 2}
    old = p.fit(first, **options)
    before = old.precision(), old.predict(p.x).variance
    new, whole = old.update(second).update(third), p.fit(**options)

    assert (old.examples, new.examples) == (4, 9)
    oracle.assert_matches(new.precision(), whole.precision())
    oracle.assert_matches(new.log_evidence(), whole.log_evidence())
    p.assert_predicted(new.predict(p.x), whole.precision())
    oracle.assert_matches(old.precision(), before[0])
    oracle.assert_matches(old.predict(p.x).variance, before[1])


@pytest.mark.parametrize("structure", ["full", "gram", "diag"])
def test_a_failed_update_leaves_the_posterior(structure):
    p = dense()
    laplace = p.fit(structure=structure, memory_limit=1)
    before = laplace.precision()
    with pytest.raises(sl.SubnetlapError, match="Label"):
        laplace.update([*p.batches(), (p.x, p.y + 3)])
    assert torch.equal(laplace.precision(), before)


@pytest.mark.parametrize("memory_limit", [1, 2**30])
@pytest.mark.parametrize("sized", [True, False], ids=["with a length", "without"])
@pytest.mark.parametrize(("size", "structure"), [(5, "full"), (15, "full"), (40, "gram")])
def test_auto_takes_the_smaller_space(device, size, structure, sized, memory_limit):
    p = dense(device=device, size=size)  # 9 examples of 3 classes give 18 rows
    loader = DataLoader(TensorDataset(p.x, p.y), batch_size=2)
    laplace = p.fit(loader if sized else iter(loader), memory_limit=memory_limit)
    assert laplace.structure == structure
    p.assert_fitted(laplace)


def test_only_auto_changes_space_in_an_update():
    p = dense(size=15)
    for structure, after in ("auto", "full"), ("gram", "gram"):
        old = p.fit(p.batches()[:1], structure=structure)
        new = old.update(p.batches()[1:])
        assert (old.structure, new.structure) == ("gram", after)
        p.assert_fitted(new)


@pytest.mark.parametrize("structure", ["full", "gram"])
def test_more_examples_than_one_group_holds(device, structure):
    p = dense("regression", device, outputs=1, examples=3)
    laplace = p.fit([(p.x.repeat(7, 1), p.y.repeat(7, 1))] * 50, structure=structure)
    assert laplace.examples == 1050
    oracle.assert_matches(laplace.precision(), 350 * (p.precision() - p.eye) + p.eye)


@pytest.mark.parametrize("size", [None, 440], ids=["in order", "shuffled"])
def test_columns_of_zeros_are_left_out_of_the_product(device, size):
    def make():
        return nn.Linear(450, 1, bias=False)

    p = problem(make, (450,), "regression", device, examples=300, size=size)
    p.x[:, torch.arange(450) % 5 > 0] = 0
    p.x[7, 201], p.x[299, 202], p.x[150, 449] = -1, 2, -3  # columns that only one row touches
    rows = p.x.cpu()[:, p.indices]
    with unwatched(), Operations() as operations:
        laplace = p.fit(p.batches(300), structure="full")
    oracle.assert_matches(laplace.precision(), rows.T @ rows + p.eye)
    oracle.assert_matches(laplace.update(p.batches(300)).precision(), 2 * rows.T @ rows + p.eye)
    if device.type == "cpu":  # elsewhere, counting the columns would wait for the device
        live = int(rows.any(dim=0).sum())
        assert live**2 / 2 < operations.multiplications / len(rows) < live**2


def test_float32_rows_are_multiplied_in_float64(device):
    p = problem(
        lambda: nn.Linear(6, 1, bias=False), (6,), "regression", device, dtype=torch.float32
    )
    p.x += 1000
    x = p.x.cpu().double()
    for structure in "full", "gram":
        oracle.assert_matches(p.fit(structure=structure).precision(), x.T @ x + p.eye, 1e-14)
