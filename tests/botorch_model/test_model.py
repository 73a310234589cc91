"""`LaplaceModel` against dense Gaussians in float64, and under BoTorch's own optimiser."""

import importlib
import sys

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.prediction import joint_blocks
from subnetlap.structures import full
from subnetlap.structures.kron import tiles
from tests.helpers import oracle, state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.labelled import problem as labelled_problem
from tests.helpers.problems.posterior import Problem, mlp, normal, seeded
from tests.helpers.second_device.comparing import assert_same_on_devices

botorch = pytest.importorskip("botorch")

from botorch import acquisition, optim, sampling  # noqa: E402

NOISE = 0.3
every_structure = pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])


class Positions(nn.Module):
    """Its layers see several positions of a point, or look a part of it up."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 2, 2)
        self.table = nn.Embedding(2, 2)
        self.head = nn.Linear(2, 2)

    def forward(self, x):
        signs = self.table((x > 0).long()).sum(dim=1)
        return self.head(self.conv(x[:, None]).tanh().mean(dim=2) + signs)


def fitted(structure="full", network=None, outputs=2, device="cpu", **options):
    network = seeded(network or mlp(outputs))
    weights = sum(weight.numel() for weight in network.parameters())
    problem = Problem.of(network, "regression", (4,), range(weights), device)
    return problem, problem.fit(structure, **{"noise_std": NOISE} | options)


def dense(problem, laplace, x, observed=None, values=None, noise=NOISE**2):
    """The mean and covariance at x (q, d), conditioned in the space of the weights."""
    J, f = oracle.jacobian(problem.model, x, problem.indices)
    J = J.reshape(f.numel(), -1)
    precision = laplace.precision().cpu()
    mean = f.flatten()
    if observed is not None:
        rows, outputs = oracle.jacobian(problem.model, observed, problem.indices)
        weighted = (rows / torch.as_tensor(noise, dtype=f.dtype)[..., None]).flatten(0, 1)
        precision = precision + weighted.T @ rows.flatten(0, 1)
        mean = mean + J @ torch.linalg.solve(precision, weighted.T @ (values - outputs).flatten())
    return mean, J @ torch.linalg.solve(precision, J.T)


def assert_gaussian(posterior, index, wanted, tolerance=1e-9):
    assert_matches(posterior.mean[index].flatten(), wanted[0], tolerance)
    assert_matches(posterior.distribution.covariance_matrix[index], wanted[1], tolerance)


@every_structure
@pytest.mark.parametrize("make", [lambda: mlp(2), Positions], ids=["flat", "positions"])
def test_blocks_match_the_dense_posterior(make, structure, device, monkeypatch):
    prior = {"*.bias": 2.0, "*": 0.5}
    problem, laplace = fitted(structure, make(), device=device, prior_precision=prior)
    monkeypatch.setattr(type(laplace._state.covariance), "between", None)  # no joint is formed
    x = normal(2, 2, 3, 4)
    with state.unchanged(problem.model):
        posterior = sl.botorch.LaplaceModel(laplace).posterior(x)
    assert posterior.mean.shape == (2, 2, 3, 2) and not posterior.mean.requires_grad
    for index in (0, 1), (1, 0):
        assert_gaussian(posterior, index, dense(problem, laplace, x[index]))


@pytest.mark.covering(1)
@every_structure
@pytest.mark.parametrize("memory_limit", [4000, 60_000], ids=["blocks are cut", "several spans"])
def test_a_small_memory_limit(memory_limit, structure):
    problem, laplace = fitted(structure, memory_limit=memory_limit)
    x = normal(7, 3, 4)
    posterior = sl.botorch.LaplaceModel(laplace).posterior(x)
    assert_gaussian(posterior, 6, dense(problem, laplace, x[6]))


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_no_slab_or_tile_cuts_a_block(structure, monkeypatch):
    monkeypatch.setattr(full, "_SLAB_ELEMENTS", 1)
    monkeypatch.setattr(tiles, "_TILE_ELEMENTS", 50)
    problem, laplace = fitted(structure, Positions())
    x = normal(4, 3, 4)
    posterior = sl.botorch.LaplaceModel(laplace).posterior(x)
    assert_gaussian(posterior, 2, dense(problem, laplace, x[2]))


def test_kronecker_factors_in_groups_and_with_a_remainder(monkeypatch):
    monkeypatch.setattr("subnetlap.structures.kron.structure.largest_whole_order", lambda _: 16)
    grouped = nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 20, 2, groups=2), nn.Flatten(), nn.Tanh()
    network = nn.Sequential(*grouped, nn.Linear(20, 3), nn.LayerNorm(3))
    _, laplace = fitted("kron", network)
    assert any(layer.right.has_remainder for layer in laplace._state.covariance.layers)
    x = normal(2, 3, 4)
    wanted = laplace.predict(x[1], joint=True)
    posterior = sl.botorch.LaplaceModel(laplace).posterior(x)
    assert_gaussian(posterior, 1, (wanted.mean.flatten(), wanted.joint_covariance.view(9, 9)))


def test_where_gram_avoids_cancellation():
    problem, laplace = fitted("gram", outputs=1, noise_std=1e-4)
    x = torch.stack([normal(3, 4), problem.x[:3], normal(3, 4, seed=5)])
    posterior = sl.botorch.LaplaceModel(laplace).posterior(x)
    for index, points in enumerate(x):
        assert_gaussian(posterior, index, dense(problem, laplace, points), 1e-6)


@every_structure
@pytest.mark.parametrize("sets", [1, 12], ids=["one pass", "in spans"])
def test_conditioning_matches_an_exact_update_of_the_weights(sets, structure, device):
    problem, laplace = fitted(structure, device=device)
    model = sl.botorch.LaplaceModel(laplace)
    shared, batched, x = normal(3, 4, seed=4), normal(2, 1, 4, seed=5), normal(sets, 1, 2, 2, 4)
    y, fantasies = normal(3, 2, seed=7), normal(5, 2, 1, 2, seed=8)
    noise = torch.cat([normal(2, 2).square(), torch.full((2, 2), NOISE**2, dtype=y.dtype)])
    conditioned = (
        model.condition_on_observations(shared[:2], y[:2], noise=noise[:2])
        .condition_on_observations(batched, fantasies)
        .condition_on_observations(shared[2:], y[2:])
    )
    assert conditioned.batch_shape == (5, 2) and model.batch_shape == ()
    seen = torch.cat([shared, batched[1]]), torch.cat([y, fantasies[3, 1]]), noise
    assert_gaussian(
        conditioned.posterior(x), (-1, 3, 1), dense(problem, laplace, x[-1, 0, 1], *seen)
    )


@every_structure
@pytest.mark.covering(1)
@pytest.mark.parametrize("few_rows", [0, 128])
def test_gradients_reach_the_points_and_the_observations(few_rows, structure, monkeypatch):
    monkeypatch.setattr(joint_blocks, "_FEW_ROWS", few_rows)
    model = sl.botorch.LaplaceModel(fitted(structure)[1])

    def value(points):
        conditioned = model.condition_on_observations(points[0], points[0, :, :2])
        conditioned = conditioned.condition_on_observations(points[1:3], points[1:3, :, 2:])
        posterior = conditioned.posterior(points[3:])
        covariance = posterior.distribution.covariance_matrix
        return posterior.mean.sum() + (covariance * normal(*covariance.shape)).sum()

    points, direction = normal(5, 2, 4), normal(5, 2, 4, seed=1)
    slope = (value(points + 1e-5 * direction) - value(points - 1e-5 * direction)) / 2e-5
    (gradient,) = torch.autograd.grad(value(points.requires_grad_()), points)
    assert_matches((gradient * direction).sum(), slope, 1e-6)


def test_outputs_noise_and_transforms():
    deviations = torch.tensor([0.1, 0.2, 0.4], dtype=torch.float64)
    problem, laplace = fitted(outputs=3, noise_std=deviations)
    model, x = sl.botorch.LaplaceModel(laplace), normal(2, 4)
    mean, covariance = dense(problem, laplace, x)
    kept = [2, 0, 5, 3]
    noisy = mean[kept], (covariance + deviations.repeat(2).square().diag())[kept][:, kept]
    for noise in True, deviations.square().expand(2, 3), deviations[[2, 0]].square():
        assert_gaussian(model.posterior(x, [2, 0], noise), (), noisy)
    weights = normal(3)
    transform = acquisition.objective.ScalarizedPosteriorTransform(weights)
    mix = torch.block_diag(weights, weights)
    scalarised = model.posterior(x, posterior_transform=transform)
    assert_gaussian(scalarised, (), (mix @ mean, mix @ covariance @ mix.T))


def test_draws_of_several_outputs_have_the_covariance():
    problem, laplace = fitted()
    x = normal(2, 4)
    sampler = sampling.SobolQMCNormalSampler(torch.Size([2048]), seed=0)
    draws = sampler(sl.botorch.LaplaceModel(laplace).posterior(x))
    assert_matches(draws.flatten(1).T.cov(), dense(problem, laplace, x)[1], 0.01)


def test_a_float32_network_with_one_axis_and_a_moved_mean():
    network = nn.Sequential(mlp(1).float(), nn.Flatten(0))
    x, y = normal(9, 4).float(), normal(9, seed=1).float()
    laplace = sl.fit(network, (x[:6], y[:6]), "regression", range(37), noise_std=NOISE)
    moved = laplace.update((x[6:], y[6:]), move_mean=True)
    wanted = moved.predict(x, joint=True)
    conditioned = sl.botorch.LaplaceModel(laplace).condition_on_observations(x[6:], y[6:, None])
    for model in conditioned, sl.botorch.LaplaceModel(moved):
        posterior = model.posterior(x.double())
        assert posterior.mean.dtype == torch.float64 and model.num_outputs == 1
        assert_gaussian(posterior, (), (wanted.mean, wanted.joint_covariance), 1e-5)


def test_rewards():
    x = normal(8, 4)
    laplace = sl.fit(mlp(1), [((x, x.flip(0)), torch.arange(8) % 2)], "preference", range(37))
    model, wanted = sl.botorch.LaplaceModel(laplace), laplace.predict(x, joint=True)
    gaussian = wanted.mean.flatten(), wanted.joint_covariance.view(8, 8)
    assert_gaussian(model.posterior(x), (), gaussian)
    with pytest.raises(sl.SubnetlapError, match="no noise; pass a tensor"):
        model.posterior(x, observation_noise=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["qLogEI", "qLogNEI", "qKG"])
def test_optimize_acqf_improves_on_its_start(name):
    problem, laplace = fitted("kron", outputs=1)
    model = sl.botorch.LaplaceModel(laplace)
    function = {
        "qLogEI": lambda: acquisition.qLogExpectedImprovement(model, problem.y.max()),
        "qLogNEI": lambda: acquisition.qLogNoisyExpectedImprovement(model, problem.x),
        "qKG": lambda: acquisition.qKnowledgeGradient(model, num_fantasies=4),
    }[name]()
    bounds = torch.tensor([[-3.0] * 4, [3.0] * 4], dtype=torch.float64)
    start = normal(2, 6 if name == "qKG" else 2, 4) / 2
    options = {"batch_initial_conditions": start, "options": {"maxiter": 3}}
    before = function(start).max()
    with state.unchanged(problem.model):
        points, value = optim.optimize_acqf(function, bounds, q=2, num_restarts=2, **options)
    assert points.shape == (2, 4) and value > before + 0.1


@pytest.mark.second_device
@pytest.mark.parametrize("structure", ["gram", "kron"])
def test_on_devices(structure):
    def compute(p):
        model = sl.botorch.LaplaceModel(p.fit(structure=structure, subnet=sl.Subnet.whole(p.model)))
        model = model.condition_on_observations(p.x[:2], p.y[:2])
        posterior = model.posterior(p.x.view(2, 2, -1), [1], observation_noise=True)
        return [posterior.mean, posterior.distribution.covariance_matrix]

    def make():
        return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2))

    assert_same_on_devices(compute, labelled_problem(make, (5,), "regression", examples=4))


def test_mistakes_name_the_cure():
    model = sl.botorch.LaplaceModel(fitted()[1])
    x, y = normal(3, 4), normal(3, 2)
    batched = model.condition_on_observations(x, y.expand(5, 3, 2))

    def of(network, data, likelihood, **options):
        return lambda: sl.botorch.LaplaceModel(sl.fit(network, [data], likelihood, [0], **options))

    heads = lambda f: f[:, 0], lambda f: f[:, 1]
    mistakes = {
        "what sl.fit returns": lambda: sl.botorch.LaplaceModel(mlp()),
        "predict.x, differentiable": of(mlp(), (x, torch.arange(3)), "classification"),
        "joins them": of(mlp(2), (x, y.unbind(1)), ("regression",) * 2, output=heads),
        "one vector": of(mlp(2), (x[:, None], y[:, None]), "regression"),
        "shaped .*points, d": lambda: model.posterior(x[0]),
        "4 columns": lambda: model.posterior(x[:, :3]),
        "some of the 2 outputs": lambda: model.posterior(x, [2]),
        "none negative": lambda: model.posterior(x, observation_noise=-y.abs()),
        "Y must be": lambda: model.condition_on_observations(x, y[:, 0]),
        "finite values": lambda: model.condition_on_observations(x, y / 0),
        "noise must be": lambda: model.condition_on_observations(x, y, noise=x.abs()),
        "batch_shape .5,": lambda: batched.posterior(x.expand(2, 3, 4)),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(sl.SubnetlapError, match=words):
            mistake()


def test_without_botorch_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "subnetlap.botorch", raising=False)
    monkeypatch.setitem(sys.modules, "botorch", None)
    with pytest.raises(ImportError, match=r"subnetlap\[botorch\]"):
        importlib.import_module("subnetlap.botorch")
