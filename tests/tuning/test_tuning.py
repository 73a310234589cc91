"""`Laplace.tune` against brute-force grids of the oracle's evidence and validation NLL."""

import functools
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import subnetlap as sl
from tests.helpers import oracle, state
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Poisson,
    Problem,
    assert_relative,
    batches,
    every_structure,
    mlp,
    normal,
    seeded,
    shuffled,
    targets,
)
from tests.helpers.problems.tuning import Counted, labels, log_prob, quadrature
from tests.helpers.second_device import FIRST, Meter

pytestmark = pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")
LIKELIHOODS = ["classification", "bernoulli", "regression", "heteroscedastic", "poisson"]
every_curvature = pytest.mark.parametrize("curvature", ["ggn", "mc", "ef"])


@functools.cache
def case(name, device):
    """A problem, and validation targets for its new inputs from a network with other weights."""
    model, other = mlp(outputs=2), mlp(outputs=2)
    indices, x, x_new = shuffled(model, 30), normal(12, 4, seed=1), normal(80, 4, seed=2)
    flat = nn.utils.parameters_to_vector(other.parameters()).detach()
    flat[indices] += 0.4 * normal(30, seed=7)
    nn.utils.vector_to_parameters(flat, other.parameters())
    y, likelihood = labels(model(x), name, 3), Poisson() if name == "poisson" else name
    return Problem(model.to(device), likelihood, indices, x, y, x_new), labels(
        other(x_new), name, 4
    )


class Criteria:
    """Losses in the logarithms of a factor on the prior and on the noise of a given fit."""

    def __init__(self, name, device, structure="full", curvature="ggn", **options):
        self.name, (self.problem, self.y_new) = name, case(name, device)
        self.laplace = self.problem.fit(structure, curvature=curvature, **options)
        self.prior, self.noise = as_tensor(self.laplace.prior_precision), self.laplace.noise_std
        self.prior, self.data = self.prior.expand(30), batches(self.problem.x_new, self.y_new, 33)
        self.G = self.laplace.precision().cpu() - self.prior.diag()
        self.power = 4 if curvature == "ef" else 2
        self.temperature, self.mean = options.get("temperature", 1), options.get("prior_mean", 0)

    def precision(self, level, noise):
        return self.G * math.exp(-self.power * noise) + math.exp(level) * self.prior.diag()

    def evidence(self, level, noise):
        problem, prior = self.problem, math.exp(level) * self.prior
        fit = log_prob(self.name, problem.train[1], problem.y, self.noise * math.exp(noise)).sum()
        volume = self.precision(level, noise).logdet() - prior.log().sum()
        penalty = (prior * (problem.theta - self.mean) ** 2).sum()
        return float((penalty + volume) / 2 - fit / self.temperature)

    def nll(self, level, noise):
        """For each validation example, by closed forms or by Gauss-Hermite quadrature."""
        (J, f), y = self.problem.new, self.y_new
        covariance = J @ self.precision(level, noise).inverse() @ J.mT
        variance = covariance.diagonal(dim1=1, dim2=2)
        if self.name == "regression":
            total = variance + (self.noise * math.exp(noise)) ** 2
            values = Normal(f, total.sqrt()).log_prob(y)
        elif self.name == "heteroscedastic":
            total = variance[:, :1] + (f[:, 1:] + variance[:, 1:] / 2).exp()
            values = Normal(f[:, :1], total.sqrt()).log_prob(y)
        else:
            points, log_weights = quadrature()
            draws = f + (torch.linalg.cholesky(covariance) @ points.T).movedim(2, 0)
            values = (log_prob(self.name, draws, y) + log_weights[:, None, None]).logsumexp(dim=0)
        return -float(values.sum()) / len(f)

    def point_of(self, tuned):
        levels = as_tensor(tuned.prior_precision) / self.prior
        noises = (as_tensor(tuned.noise_std) / self.noise).reshape(-1)
        for ratios in levels, noises:  # several values keep their proportions
            assert_relative(ratios, ratios[0].expand_as(ratios), 1e-12)
        return math.log(levels[0]), math.log(noises[0])

    def assert_best(self, tuned, loss, slack, noise=True, levels=(-4, 6)):
        """No point of a wide grid, or of finer ones around the tuned values, has a lower loss."""
        found, noise = self.point_of(tuned), noise and self.name == "regression"
        assert noise or found[1] == 0
        noises = np.linspace(-3, 1, 9) if noise else [0]
        grid = [(a, b) for a in np.linspace(*levels, 11) for b in noises]
        for step in 0.3, 0.1, 0.01:
            near = np.clip([found[0] - step, found[0], found[0] + step], *levels)
            grid += [(a, found[1] + b) for a in near for b in ([-step, 0, step] if noise else [0])]
        assert loss(*found) <= min(loss(*point) for point in grid) + slack
        assert_matches(tuned.precision(), self.precision(*found))
        assert_matches(tuned.log_evidence(), -self.evidence(*found))
        expected = oracle.output_covariance(self.problem.new[0][:3], self.precision(*found))
        assert_matches(tuned.predict(self.problem.x_new[:3]).covariance, expected)

    def assert_both_best(self, **options):
        self.assert_best(self.laplace.tune(**options), self.evidence, 1e-9, **options)
        slack = 2e-3 if self.name == "poisson" else 2e-4  # 512 points see little of its long tail
        self.assert_best(self.laplace.tune(self.data, **options), self.nll, slack, **options)


def as_tensor(value):
    return torch.as_tensor(value, dtype=torch.float64)


@pytest.mark.covering(2)
@every_curvature
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_each_likelihood_and_curvature(name, curvature, device):
    Criteria(name, device, curvature=curvature).assert_both_best()


@every_structure
@pytest.mark.parametrize("name", ["classification", "regression"])
def test_a_prior_and_noise_with_several_values_keep_their_proportions(name, structure, device):
    options = {"prior_precision": normal(30, seed=5).exp(), "prior_mean": 0.1, "temperature": 2.0}
    noise = [0.5, 1.5] if name == "regression" else 1.0
    Criteria(name, device, structure, noise_std=noise, **options).assert_both_best()


@every_curvature
def test_the_noise_can_be_kept(curvature, device):
    Criteria("regression", device, "gram", curvature, noise_std=0.4).assert_both_best(noise=False)


@pytest.mark.parametrize("validate", [False, True])
def test_the_result_does_not_depend_on_the_start_or_the_batches(validate, device):
    problem, y_new = case("regression", device)
    results = []
    for prior, noise, size, limit in (1e-3, 50.0, 80, 2**30), (1e5, 1e-3, 7, 200_000):
        laplace = problem.fit(prior_precision=prior, noise_std=noise, memory_limit=limit)
        tuned = laplace.tune(batches(problem.x_new, y_new, size) if validate else None)
        results.append([tuned.prior_precision, tuned.noise_std])
        assert (laplace.prior_precision, laplace.noise_std) == (prior, noise)
    assert_relative(*results, 1e-5)


@pytest.mark.parametrize("name", ["classification", "regression"])
def test_validation_data_is_read_once_and_training_data_never(name, device):
    problem, y_new = case(name, device)
    train = Counted(batches(problem.x, problem.y, 5))
    validation = Counted(batches(problem.x_new, y_new, 30))
    laplace = sl.fit(problem.model, train, name, problem.indices)
    with state.unchanged(problem.model):
        tuned = laplace.tune().tune(validation)
    assert (train.passes, validation.passes) == (1, 1)
    one_shot = laplace.tune(iter(validation.data))
    assert one_shot.prior_precision == pytest.approx(tuned.prior_precision, rel=1e-5)


@pytest.mark.covering(3)
@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("name", ["classification", "regression"])
@pytest.mark.parametrize("bounds, edge", [((1e-3, 0.1), 0.1), ((100, 1e4), 100), ((50, 50.1), 50)])
def test_an_optimum_at_the_edge_warns(bounds, edge, name, validate, device):
    criteria = Criteria(name, device)
    with pytest.warns(sl.SubnetlapWarning, match="prior precision.*edge") as caught:
        tuned = criteria.laplace.tune(criteria.data if validate else None, bounds=bounds)
    assert [warning.filename for warning in caught] == [__file__]
    assert tuned.prior_precision == pytest.approx(edge)
    loss = criteria.nll if validate else criteria.evidence
    criteria.assert_best(tuned, loss, 2e-4, levels=np.log(bounds))


def test_a_plateau_that_runs_to_the_edge_warns(device):
    problem, _ = case("classification", device)
    with pytest.warns(sl.SubnetlapWarning, match="plain network"):
        tuned = problem.fit().tune([(problem.x_new, problem.new[1].argmax(dim=1))])
    assert tuned.prior_precision == pytest.approx(1e8)


def test_a_noise_at_the_edge_warns(device):
    # Errors that the weights explain completely leave nothing for the noise.
    model, x = seeded(nn.Linear(20, 1, bias=False)), normal(42, 20)
    x[:2, :10] = x[2:, 10:] = 0  # the two training examples say nothing about the others
    y = model(x).detach() + 0.1 * x.norm(dim=1, keepdim=True)
    laplace = sl.fit(model.to(device), [(x[:2], y[:2])], "regression", range(20))
    with pytest.warns(sl.SubnetlapWarning, match="noise_std.*edge"):
        tuned = laplace.tune([(x[2:], y[2:])])
    assert tuned.prior_precision == pytest.approx(100, rel=0.02)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_targets_in_other_units(scale, device):
    x, x_new, truth = normal(9, 12), normal(50, 12, seed=1), normal(12, 1, seed=2)
    results = []
    for unit in 1.0, scale:
        model = seeded(nn.Linear(12, 1, bias=False))
        model.weight.data = unit * (truth.T + 0.5 * normal(1, 12, seed=3))
        y, y_new = (unit * targets(each @ truth, "regression", noise=1.0) for each in (x, x_new))
        laplace = sl.fit(model.to(device), [(x, y)], "regression", range(12))
        for data in None, [(x_new, y_new)]:
            tuned = laplace.tune(data, bounds=(1e-9, 1e9))
            results.append([tuned.prior_precision * unit**2, tuned.noise_std / unit])
    assert_relative(results[2:], results[:2], 0.01)


@pytest.mark.parametrize("bounds", [(1, 1), (2, 1), (0, 1), (1, math.inf), 5, (1, 2, 3)])
def test_bad_bounds(bounds, device):
    with pytest.raises(sl.SubnetlapError, match="bounds"):
        case("regression", device)[0].fit().tune(bounds=bounds)


def test_bad_validation_data(device):
    problem, y_new = case("regression", device)
    laplace, y = problem.fit(), y_new.clone()
    y[3] = torch.inf
    with pytest.raises(sl.SubnetlapError, match="empty"):
        laplace.tune([])
    with pytest.raises(sl.SubnetlapError, match="row 3"):
        laplace.tune([(problem.x_new, y)])


def test_the_noise_does_not_depend_on_the_order_of_the_rows(device):
    model, x = seeded(nn.Linear(3, 1)), normal(2600, 3)
    sizes = torch.where(torch.arange(2600) < 1200, 1e-3, 3.0)[:, None]
    y = model(x).detach() + sizes * normal(2600, 1, seed=1)
    laplace = sl.fit(model.to(device), [(x[:100], y[:100])], "regression", range(4))
    x, y = x[100:], y[100:]
    with pytest.warns(sl.SubnetlapWarning, match="prior precision.*edge"):
        noises = [laplace.tune([data]).noise_std for data in ((x, y), (x.flip(0), y.flip(0)))]
    assert noises[0] == pytest.approx(noises[1], rel=1e-6)
    assert noises[0] == pytest.approx(3 * math.sqrt(1400 / 2500), rel=0.05)


@pytest.mark.second_device
@pytest.mark.parametrize(
    "name, structure",
    [("classification", "kron"), ("regression", "gram")],
)
def test_a_chunk_waits_for_the_device_at_most_once(name, structure):
    (problem, y), waits = case(name, "cpu"), []
    model, train = mlp(outputs=2).to(FIRST), [(problem.x, problem.y)]
    options = {"structure": structure, "memory_limit": 1, "progress": False}
    laplace = sl.fit(model, train, name, sl.Subnet.whole(model), **options)
    for count in 2, 2, 3:  # the first call makes the decompositions
        with Meter() as meter, warnings.catch_warnings(action="ignore"):
            laplace.tune([(problem.x_new[:count], y[:count])], noise=False, bounds=(0.1, 10))
        waits.append(meter.waits)
    assert (waits[2] - waits[1]).total() <= 1, waits[2] - waits[1]
