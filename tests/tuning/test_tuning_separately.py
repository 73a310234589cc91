"""`tune(separately=True)` against dense float64 optimisation, and against fresh fits."""

import functools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.distributions import Normal

import subnetlap as sl
from subnetlap.structures import responses, summed
from subnetlap.structures.kron import structure as kron
from subnetlap.structures.responses import kron as kron_log_det
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import (
    Poisson,
    assert_relative,
    batches,
    mlp,
    normal,
    seeded,
    targets,
)
from tests.helpers.problems.tuning import Counted, labels, log_prob, quadrature

pytestmark = pytest.mark.filterwarnings("ignore:.*at the edge")
STRUCTURES = ["full", "gram", "diag", "kron"]
every_structure = pytest.mark.parametrize("structure", STRUCTURES)
PATTERNS = {"*.bias": 2.0, "*": 0.5}
COUNTS = [24, 6, 12, 2]  # of the four tensors
NOISES = torch.tensor([0.1, 0.6], dtype=torch.float64)


@functools.cache
def case(name):
    """A model, and training and validation data. The truth has another first layer."""
    model, other = mlp(outputs=2), mlp(outputs=2)
    other[0].weight.data += 0.3 * normal(6, 4, seed=7)
    other[2].bias.data += 0.1
    x, x_new = normal(14, 4, seed=1), 1.5 * normal(90, 4, seed=2)
    if name == "regression":
        y, y_new = targets(model(x), name, 3, NOISES), targets(other(x_new), name, 4, NOISES)
    else:
        y, y_new = labels(model(x), name, 3), labels(other(x_new), name, 4)
    return model, (x, y), (x_new, y_new)


def fit(name, structure, data=None, **options):
    model, train, _ = case(name)
    likelihood = Poisson() if name == "poisson" else name
    data = data or batches(*train, 5)
    return sl.fit(model, data, likelihood, sl.Subnet.whole(model), structure=structure, **options)


class Dense:
    """Both criteria by plain linear algebra. Curvatures come from fits that tuning never sees."""

    def __init__(self, name, structure, groups):
        self.name, (model, (x, self.y), (x_new, self.y_new)) = name, case(name)
        self.groups = torch.tensor(groups).repeat_interleave(torch.tensor(COUNTS))
        self.f, self.theta = model(x).detach(), oracle.weights(model, torch.arange(44))
        self.J, self.f_new = oracle.jacobian(model, x_new, torch.arange(44))
        noises = [[1, 1e8], [1e8, 1]] if name == "regression" else [1]
        fits = [fit(name, structure, noise_std=noise, prior_precision=1e-30) for noise in noises]
        self.shares = torch.stack([each.precision() for each in fits], dim=2)

    def precision(self, prior, noise):
        return self.shares @ noise**-2 + prior.diag()

    def evidence(self, prior, noise):
        volume = self.precision(prior, noise).logdet() - prior.log().sum()
        fitted = log_prob(self.name, self.f, self.y, noise).sum()
        return (prior @ self.theta**2 + volume) / 2 - fitted

    def nll(self, prior, noise):
        f, y = self.f_new, self.y_new
        covariance = self.J @ torch.linalg.solve(self.precision(prior, noise), self.J.mT)
        variance = covariance.diagonal(dim1=1, dim2=2)
        if self.name == "regression":
            values = Normal(f, (variance + noise**2).sqrt()).log_prob(y)
        elif self.name == "heteroscedastic":
            total = variance[:, :1] + (f[:, 1:] + variance[:, 1:] / 2).exp()
            values = Normal(f[:, :1], total.sqrt()).log_prob(y)
        else:
            points, log_weights = quadrature()
            draws = f + (torch.linalg.cholesky(covariance) @ points.T).movedim(2, 0)
            values = (log_prob(self.name, draws, y) + log_weights[:, None, None]).logsumexp(dim=0)
        return -values.sum() / len(f)

    def at(self, loss, laplace):
        prior, noise = (
            torch.as_tensor(each, dtype=torch.float64)
            for each in (laplace.prior_precision, laplace.noise_std)
        )
        return float(loss(prior.expand(44), noise.expand(self.shares.shape[2])))

    def lowest(self, loss, bounds=(1e-4, 1e8), noise=None):
        count, noises = int(self.groups.max()) + 1, self.shares.shape[2]

        def with_slopes(point):
            point = torch.tensor(point, requires_grad=True)
            value = loss(point[self.groups].exp(), point[count:].exp())
            return float(value.detach()), torch.autograd.grad(value, point)[0].numpy()

        fixed = math.log(noise or 1)
        free = (-8, 3) if self.name == "regression" and noise is None else (fixed, fixed)
        box = [np.log(bounds)] * count + [free] * noises
        start = np.clip([1.0] * count + [-1.0] * noises, *np.transpose(box))
        options = {"ftol": 1e-13, "gtol": 1e-8}
        return minimize(with_slopes, start, jac=True, bounds=box, options=options).fun

    def assert_grouped(self, tuned):
        for group in self.groups.unique():
            assert len(tuned.prior_precision[self.groups == group].unique()) == 1


def assert_like_a_fresh_fit(tuned, name, structure, data=None, **options):
    found = {"prior_precision": tuned.prior_precision, "noise_std": tuned.noise_std}
    fresh, x = fit(name, structure, data, **options | found), case(name)[2][0][:4]
    assert_matches(tuned.precision(), fresh.precision())
    assert_matches(tuned.log_evidence(), fresh.log_evidence())
    assert_matches(tuned.predict(x).covariance, fresh.predict(x).covariance, 1e-7)
    assert_matches(tuned.predict(x).entropy, fresh.predict(x).entropy, 1e-7)


@every_structure
@pytest.mark.parametrize("patterns", [False, True], ids=["layers", "patterns"])
def test_it_finds_the_optimum_of_both_criteria(patterns, structure):
    name = ["classification", "regression"][(STRUCTURES.index(structure) + patterns) % 2]
    dense = Dense(name, structure, [0, 1, 0, 1] if patterns else [0, 0, 1, 1])
    laplace = fit(name, structure, prior_precision=PATTERNS if patterns else 1.0)
    for data, loss in (None, dense.evidence), (batches(*case(name)[2], 40), dense.nll):
        tuned = laplace.tune(data, separately=True)
        dense.assert_grouped(tuned)
        assert dense.at(loss, tuned) <= dense.lowest(loss) + 3e-4
        assert_like_a_fresh_fit(tuned, name, structure)


@pytest.mark.parametrize(
    "name, structure", [("bernoulli", "kron"), ("heteroscedastic", "gram"), ("poisson", "full")]
)
def test_the_other_likelihoods(name, structure):
    dense, laplace = Dense(name, structure, [0, 0, 1, 1]), fit(name, structure)
    slack = 5e-3 if name == "poisson" else 3e-4  # 512 points see little of its long tail
    for data, loss in (None, dense.evidence), ([case(name)[2]], dense.nll):
        assert dense.at(loss, laplace.tune(data, separately=True)) <= dense.lowest(loss) + slack


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_bounds_and_a_kept_noise(structure):
    dense = Dense("regression", structure, [0, 0, 1, 1])
    laplace, options = fit("regression", structure, noise_std=0.4), {"bounds": (5.0, 30.0)}
    for data, loss in (None, dense.evidence), ([case("regression")[2]], dense.nll):
        with pytest.warns(sl.SubnetlapWarning, match="prior precision.*edge.*'[02]'"):
            tuned = laplace.tune(data, separately=True, noise=False, **options)
        assert tuned.noise_std == 0.4
        assert 5 <= tuned.prior_precision.min() <= tuned.prior_precision.max() <= 30
        assert dense.at(loss, tuned) <= dense.lowest(loss, noise=0.4, **options) + 1e-4


@pytest.mark.covering(1)
@pytest.mark.parametrize("structure", ["diag", "kron"])
@pytest.mark.parametrize("name", ["classification", "regression"])
def test_large_posteriors_take_a_table_and_still_come_close(name, structure, monkeypatch):
    """Their model is inexact for a noise by output, and for a bias with a prior of its own."""
    monkeypatch.setattr(responses, "_DENSE_WEIGHTS", 0)
    monkeypatch.setattr(responses, "DenseResponse", None)
    monkeypatch.setattr(kron_log_det, "_LARGE", 0)
    dense, data = Dense(name, structure, [0, 1, 2, 2]), [case(name)[2]]
    laplace = fit(name, structure, prior_precision={"0.weight": 1, "0.bias": 1, "2": 1})
    tuned, lowest = laplace.tune(data, separately=True), dense.lowest(dense.nll)
    common = dense.at(dense.nll, laplace.tune(data))
    share = 1 if (name, structure) == ("classification", "kron") else 0.2  # all gain is the bias's
    assert dense.at(dense.nll, tuned) <= lowest + share * (common - lowest)
    assert_like_a_fresh_fit(tuned, name, structure)
    by_evidence = dense.at(dense.evidence, laplace.tune(separately=True))
    assert by_evidence <= dense.lowest(dense.evidence) + 2e-3


def validation_nll(laplace, x, y):
    return -float(laplace.predict(x).probs.gather(1, y[:, None]).log().mean())


def test_many_classes_take_a_table_of_variances(monkeypatch):
    model, other, made = mlp(6, 30, 30), mlp(6, 30, 30), []
    other[2].weight.data += 0.4 * normal(6, 30, seed=5)
    x, x_new = normal(30, 30, seed=1), normal(80, 30, seed=2)
    train, y_new = [(x, model(x).argmax(dim=1))], other(x_new).argmax(dim=1)
    record = responses.TableResponse.record
    monkeypatch.setattr(
        responses.TableResponse, "record", lambda s, *a: made.append(s.compact) or record(s, *a)
    )
    nlls = []
    for limit, compact in (2**30, False), (2**21, True):
        laplace = sl.fit(model, train, "classification", structure="kron", memory_limit=limit)
        nlls.append(validation_nll(laplace.tune([(x_new, y_new)], separately=True), x_new, y_new))
        assert made[-1] == compact
    common = validation_nll(laplace.tune([(x_new, y_new)]), x_new, y_new)
    assert nlls[1] <= nlls[0] + 0.3 * (common - nlls[0]) < common


def test_data_is_read_once_and_the_model_runs_a_fixed_number_of_times():
    model, _, validation = case("classification")
    laplace, data, seen = fit("classification", "kron"), Counted(batches(*validation, 30)), []
    laplace.tune(data)
    with model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))):
        tuned = laplace.tune(data, separately=True)
    assert data.passes == 2
    assert sum(seen) < 4 * 90
    with torch.inference_mode():
        again = laplace.tune(
            iter(batches(*(each.flip(0) for each in validation), 7)), separately=True
        )
    assert validation_nll(again, *validation) == pytest.approx(
        validation_nll(tuned, *validation), 1e-5
    )


def test_data_beyond_the_limit_never_ends_worse():
    other = mlp(outputs=2)
    other[0].weight.data += 0.3 * normal(6, 4, seed=7)
    x = normal(100, 4, seed=8)
    y, laplace = (
        labels(other(x), "classification", 9),
        fit("classification", "diag", memory_limit=2**17),
    )
    with pytest.warns(sl.SubnetlapWarning, match="Only .* examples fit in memory_limit"):
        tuned = laplace.tune([(x, y)], separately=True)
    common = laplace.tune([(x, y)])
    assert validation_nll(tuned, x, y) <= validation_nll(common, x, y) + 1e-12


@every_structure
def test_patterns_and_outputs_outlive_replace_update_and_the_file(structure, tmp_path):
    model, train, _ = case("regression")
    first, second = batches(*train, 7)
    # A limit of 1 cuts each example's directions into pieces.
    laplace = fit("regression", structure, [first], prior_precision=PATTERNS, memory_limit=1)
    laplace = laplace.tune(separately=True).replace(prior_mean=0.1, temperature=2.0)
    laplace.save(tmp_path / "file")
    tuned = sl.load(tmp_path / "file", model).update([second]).tune(separately=True)
    options = {"prior_mean": 0.1, "temperature": 2.0}
    assert_like_a_fresh_fit(tuned, "regression", structure, **options)
    direct = fit("regression", structure, prior_precision=PATTERNS, **options).tune(separately=True)
    assert float(tuned.log_evidence()) == pytest.approx(float(direct.log_evidence()), abs=1e-3)
    prior = tuned.prior_precision
    assert prior[0] == prior[30] != prior[24] == prior[43]
    prior = tuned.replace(prior_precision=1.0).tune(separately=True).prior_precision
    assert prior[0] == prior[24] != prior[30] == prior[43]


def test_stored_rows_keep_their_outputs_when_they_become_a_matrix():
    data = [case("regression")[1], case("regression")[2]]
    laplace = fit("regression", "auto", data[:1])
    assert laplace.structure == "gram"
    tuned = laplace.update(data[1:]).tune(separately=True)
    assert tuned.structure == "full"
    assert tuned.noise_std[0] != tuned.noise_std[1]
    assert_like_a_fresh_fit(tuned, "regression", "full", data)


@pytest.mark.covering(1)
@pytest.mark.parametrize("structure", ["gram", "kron"])
@pytest.mark.parametrize("noise, shape", [(1.0, (2,)), ([[1.0], [2.0], [1.0]], (3, 1))])
def test_a_noise_for_each_channel_of_a_sequence(noise, shape, structure):
    model = seeded(nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 2)))
    x, sizes = normal(70, 3, 4), torch.tensor([1e-3, 1.0, 0.1])[: shape[0]].view(shape)
    data = [(x[:30], targets(model(x[:30]), "regression", 1, sizes))]
    options = {"subnet": sl.Subnet.whole(model), "structure": structure}
    laplace = sl.fit(model, data, "regression", noise_std=noise, **options)
    for validation in None, [(x[30:], targets(model(x[30:]), "regression", 2, sizes))]:
        tuned = laplace.tune(validation, separately=True)
        assert_relative(tuned.noise_std, sizes, 0.35)
        found = {"noise_std": tuned.noise_std, "prior_precision": tuned.prior_precision}
        fresh = sl.fit(model, data, "regression", **options, **found)
        assert_matches(tuned.precision(), fresh.precision())
        assert_matches(tuned.log_evidence(), fresh.log_evidence(), 1e-7)


@pytest.mark.parametrize(
    "structure, options, reason",
    [
        ("full", {"curvature": "mc"}, '"mc" mixes'),
        ("kron", {"curvature": "ef"}, '"ef" mixes'),
        ("gram", {"clip": 2.0}, "clip mixes"),
        ("diag", {}, "too many outputs"),
    ],
)
def test_a_noise_that_cannot_be_kept_apart_keeps_its_proportions(
    structure, options, reason, monkeypatch
):
    for module in summed, kron:
        monkeypatch.setattr(module, "SHARES_BYTES", 100)
    laplace = fit("regression", structure, noise_std=[1.0, 2.0], **options)
    for data in None, [case("regression")[2]]:
        with pytest.warns(sl.SubnetlapWarning, match=f"common to all outputs.*{reason}"):
            tuned = laplace.tune(data, separately=True)
        assert tuned.noise_std[1] == pytest.approx(2 * tuned.noise_std[0])
        if "clip" not in options:
            assert_like_a_fresh_fit(tuned, "regression", structure, **options)
    assert tuned.prior_precision[0] != tuned.prior_precision[43]


def test_outputs_whose_number_varies_share_a_noise():
    model = seeded(nn.Sequential(nn.Linear(4, 1), nn.Flatten()))
    data = [(normal(5, length, 4), normal(5, length, seed=1)) for length in (2, 3)]
    laplace = sl.fit(model, data, "regression", range(5), structure="full")
    J = torch.cat([nn.functional.pad(x, (0, 1), value=1).flatten(0, 1) for x, _ in data])
    assert_matches(laplace.precision(), J.T @ J + torch.eye(5))
    with pytest.warns(sl.SubnetlapWarning, match="number varies"):
        assert isinstance(laplace.tune(separately=True).noise_std, float)
