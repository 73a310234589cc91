"""The selectors that read data, against float64 loops over the oracle's Jacobian."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.select import Greedy, LargestGradient, LargestVariance, Swag
from tests.helpers import oracle
from tests.helpers.operations import recorded
from tests.helpers.problems.selection import (
    batches,
    brute_force,
    curvature_and_rows,
    everything,
    problem,
    variance,
)
from tests.helpers.state import unchanged
from tests.helpers.zoo import seeded

QuickSwag = partial(Swag, snapshots=3, steps_between=2)
SELECTORS = [Greedy, LargestGradient, LargestVariance, QuickSwag]
each_selector = pytest.mark.parametrize(
    "selector", SELECTORS, ids=["Greedy", "LargestGradient", "LargestVariance", "Swag"]
)
# The likelihood, and the axes between an input's example and its features.
OUTPUTS = [("classification", ()), ("regression", ()), ("bernoulli", ()), ("classification", (2,))]


def largest(scores, count):
    return sorted(scores.topk(count).indices.tolist())


@pytest.mark.parametrize(("likelihood", "positions"), OUTPUTS)
def test_greedy_matches_brute_force(likelihood, positions, device):
    model, x, y = problem(likelihood, positions)
    expected = brute_force(*curvature_and_rows(model, x, likelihood), 12)
    assert Greedy(12)(model.to(device), batches(x, y), likelihood).indices.tolist() == expected


def test_greedy_takes_the_prior_and_noise_of_the_fit():
    model, x, y = problem("regression")
    curvature, rows = curvature_and_rows(model, x, "regression", noise_std=3.0)
    expected = brute_force(curvature, rows, 8, prior=20.0)
    assert expected != brute_force(curvature, rows, 8)
    laplace = sl.fit(model, batches(x, y), "regression", 8, prior_precision=20.0, noise_std=3.0)
    alone = Greedy(8, prior_precision=20.0)(model, batches(x, y), "regression", noise_std=3.0)
    assert laplace.subnet.indices.tolist() == alone.indices.tolist() == expected


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.numpy(), lambda x: iter(x.split(4))])
def test_greedy_aims_at_unlabelled_inputs(form):
    model, x, y = problem()
    elsewhere = torch.randn(9, 4, dtype=torch.float64) + torch.tensor([6.0, 0, 0, 0])
    curvature, at_home = curvature_and_rows(model, x, "classification")
    expected = brute_force(curvature, curvature_and_rows(model, elsewhere, "classification")[1], 8)
    assert expected != brute_force(curvature, at_home, 8)
    subnet = Greedy(8, inputs=form(elsewhere))(model, batches(x, y), "classification")
    assert subnet.indices.tolist() == expected


def test_greedy_in_rounds_of_shortlists_is_nearly_as_good_as_brute_force():
    model, x, y = problem(hidden=14)
    curvature, rows = curvature_and_rows(model, x, "classification")
    best = variance(curvature, rows, brute_force(curvature, rows, 50))
    subnet, operations = recorded(Greedy(50), model, batches(x, y), "classification")
    assert 10 < len(operations.named("_linalg_eigh")) < 30, "one for each round of several weights"
    assert variance(curvature, rows, subnet.indices) > 0.99 * best


def test_greedy_among_scored_candidates_beats_the_simple_rules():
    model, x, y = problem(inputs=30, hidden=64)
    curvature, rows = curvature_and_rows(model, x, "classification")
    ours, *others = (
        variance(curvature, rows, selector(model, batches(x, y), "classification").indices)
        for selector in (Greedy(40), LargestGradient(40), sl.select.LargestMagnitude(40))
    )
    assert ours > max(others)


@pytest.mark.parametrize(("likelihood", "positions"), OUTPUTS)
def test_scores_match_the_oracle(likelihood, positions, device):
    model, x, y = problem(likelihood, positions)
    curvature, rows = curvature_and_rows(model, x, likelihood)
    for selector, scores in [
        (LargestGradient, rows.square().sum(dim=0)),
        (LargestVariance, 1 / (curvature.diagonal() + 1)),
    ]:
        # The weights from one hidden unit tie, so compare the scores and not the indices.
        indices = selector(10)(model.to(device), batches(x, y), likelihood).indices.cpu()
        oracle.assert_matches(scores[indices].sort().values, scores.sort().values[-10:])


def test_scores_from_a_subsample_and_random_directions_find_the_right_weights():
    model, x, y = problem(examples=30)
    squares = curvature_and_rows(model, x, "classification")[1].square().sum(dim=0)
    x, y = x.repeat(300, 1), y.repeat(300)
    x = x + 1e-6 * torch.randn_like(x)  # or the copies would count as 30 examples with weights
    indices = LargestGradient(10)(model, batches(x, y, 1000), "classification").indices
    assert squares[indices].sum() > 0.98 * squares.topk(10).values.sum()


def test_repeated_examples_count_each_time():
    model, x, y = problem()
    x, y = torch.cat([x, *[x[:2]] * 30]), torch.cat([y, *[y[:2]] * 30])
    expected = brute_force(*curvature_and_rows(model, x, "classification"), 8)
    assert Greedy(8)(model, batches(x, y), "classification").indices.tolist() == expected


@each_selector
@pytest.mark.parametrize("memory_limit", [2**30, 2**16], ids=["all examples", "a subsample"])
def test_batch_size_and_order_change_nothing(selector, memory_limit):
    model, x, y = problem(examples=300)
    order = torch.randperm(len(x))
    first, second = (
        selector(9)(model, data, "classification", memory_limit=memory_limit).indices.tolist()
        for data in (batches(x, y, 300), batches(x[order], y[order], 23))
    )
    assert first == second == sorted(set(first))
    assert len(first) == 9


@each_selector
def test_the_model_and_the_global_generators_are_left_alone(selector, device):
    _, x, y = problem()
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 3)
    model = nn.Sequential(*layers).double().to(device).train()
    model[0].bias.requires_grad_(False)
    model(x.to(device)).sum().backward()
    with unchanged(model):
        subnet = selector(0.25)(model, batches(x, y), "classification")
    assert len(subnet) == 16


@each_selector
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_changes_nothing(selector, mode):
    model, x, y = problem()
    expected = selector(9)(model, batches(x, y), "classification").indices.tolist()
    with mode():
        assert selector(9)(model, batches(x, y), "classification").indices.tolist() == expected


@each_selector
def test_selecting_without_data_says_what_to_pass(selector):
    with pytest.raises(sl.SubnetlapError, match="needs data"):
        selector(3)(problem()[0])


def test_swag_matches_plain_sgd_on_a_copy():
    model, x, y = problem()
    twin, snapshots = copy.deepcopy(model), []
    optimiser = torch.optim.SGD(twin.parameters(), lr=0.01, momentum=0.9)
    for step in range(1, 7):
        optimiser.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimiser.step()
        if step % 2 == 0:
            snapshots.append(oracle.weights(twin, everything(twin)))
    subnet = QuickSwag(10)(model, batches(x, y), "classification")
    assert subnet.indices.tolist() == largest(torch.stack(snapshots).var(dim=0), 10)


@pytest.mark.parametrize(("likelihood", "positions"), OUTPUTS)
def test_swag_passes_over_weights_that_nothing_moves(likelihood, positions):
    model, x, y = problem(likelihood, positions)
    x[..., 0] = 0
    unmoved = set(range(0, 24, 4))
    subnet = QuickSwag(51 - len(unmoved))(model, batches(x, y), likelihood)
    assert set(subnet.indices.tolist()) == set(range(51)) - unmoved


def test_swag_that_diverges_says_so_and_leaves_the_model_alone():
    model, x, y = problem("regression")
    selector = Swag(3, snapshots=4, steps_between=10, learning_rate=1e12)
    with unchanged(model), pytest.raises(sl.SubnetlapError, match="learning_rate"):
        selector(model, batches(x, y), "regression")


def test_dead_weights_warn_and_the_default_does_not():
    model, x, y = problem()
    x[:, 0] = 0
    with pytest.warns(sl.SubnetlapWarning, match="almost no variance"):
        dead = sl.fit(model, batches(x, y), "classification", LargestVariance(6))
    assert dead.subnet.indices.tolist() == list(range(0, 24, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sl.fit(model, batches(x, y), "classification", 6)


@pytest.mark.parametrize("memory_limit", [2**22, 2**19, 2**16])
def test_greedy_under_a_small_memory_limit_still_beats_magnitude(memory_limit):
    model, x, y = problem(hidden=14)
    curvature, rows = curvature_and_rows(model, x, "classification")
    subnet = Greedy(10)(model, batches(x, y), "classification", memory_limit=memory_limit)
    rival = sl.select.LargestMagnitude(10)(model)
    assert len(subnet) == 10
    assert variance(curvature, rows, subnet.indices) > variance(curvature, rows, rival.indices)


def test_greedy_for_all_weights_takes_all():
    model, x, y = problem()
    assert Greedy(1.0)(model, batches(x, y), "classification").indices.tolist() == list(range(51))


def test_equal_inputs_with_other_labels_count_in_any_order():
    with seeded(0):
        model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)), torch.randn(9, 3)
    labelled, ignored = (x, torch.arange(9) % 3), (x, torch.full((9,), -100))
    wanted = sl.select.LargestVariance(8)(model, [labelled], "classification")
    for data in [labelled, ignored], [ignored, labelled]:
        assert sl.select.LargestVariance(8)(model, data, "classification") == wanted


def test_the_inputs_to_aim_at_go_through_the_adapter():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    x, y, aimed = (torch.randn(30, size, generator=generator) for size in (4, 2, 4))
    wanted = sl.fit(model, [(x, y)], "regression", sl.select.Greedy(10, inputs=3 * aimed)).subnet
    for inputs in [{"thirds": aimed, "y": y}], 3 * aimed, [3 * aimed]:
        laplace = sl.fit(
            model,
            [{"thirds": x / 3, "y": y}],
            "regression",
            sl.select.Greedy(10, inputs=inputs),
            adapter=lambda batch: (3 * batch["thirds"], batch["y"]),
        )
        assert laplace.subnet == wanted
