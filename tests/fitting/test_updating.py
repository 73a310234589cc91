"""Updates that move the mean or have no targets, against closed forms and the float64 oracle."""

import copy
import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn
from torch.nn.utils import vector_to_parameters

import subnetlap as sl
from subnetlap.jacobians import session
from subnetlap.likelihoods import Bernoulli, Categorical
from tests.helpers import oracle
from tests.helpers.checks import count_calls, refused
from tests.helpers.custom_likelihoods import Huber
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.labelled import convolutional, dense, normal, problem
from tests.helpers.second_device.backend import NO_FLOAT64, OTHER
from tests.helpers.second_device.comparing import assert_close, assert_same_on_devices, moved
from tests.helpers.side_effects import net

pytestmark = pytest.mark.filterwarnings(
    "error::subnetlap.SubnetlapWarning", "ignore:Kronecker factors are poor"
)

STRUCTURES = ["full", "gram", "diag", "kron"]


def bayes(x, y, prior, noise):
    """Linear regression without a bias: the mean, the precision and the log-evidence."""
    precision = x.T @ x / noise**2 + torch.diag(prior)
    kernel = x / prior @ x.T + noise**2 * torch.eye(len(x), dtype=x.dtype)
    marginal = torch.distributions.MultivariateNormal(0 * y[:, 0], kernel)
    mean = torch.linalg.solve(precision, x.T @ y[:, 0]) / noise**2
    return mean, precision, marginal.log_prob(y[:, 0])


def linear(weights):
    model = nn.Linear(len(weights), 1, bias=False).double()
    model.weight.data[0] = weights
    return model


def mean_of(laplace, size):
    return laplace.predict(torch.eye(size, dtype=torch.float64)).mean[:, 0]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.sampled_from([*STRUCTURES, "auto"]),
    st.lists(st.integers(1, 5), min_size=2, max_size=4),
    st.sampled_from([1e-4, 1.0, 30.0]),
    st.sampled_from([0.1, 2.0]),
)
def test_linear_regression_gets_the_bayesian_update(structure, sizes, level, noise):
    x, y = normal(sum(sizes), 6, seed=len(sizes)), 3 * normal(sum(sizes), 1, seed=7)
    prior = level * torch.linspace(1, 3 if structure != "kron" else 1, 6, dtype=torch.float64)
    if structure == "diag":  # exact if each example has one feature
        x = x * (x == x.amax(dim=1, keepdim=True))
    first, *later = zip(x.split(sizes), y.split(sizes), strict=True)
    model = linear(start := bayes(*first, prior, noise)[0])
    options = {"structure": structure, "prior_precision": prior, "noise_std": noise}
    laplace = sl.fit(model, [first], "regression", range(6), **options)
    for batch in later:
        laplace = laplace.update(iter([batch]), move_mean=True)
    mean, precision, evidence = bayes(x, y, prior, noise)
    assert_matches(mean_of(laplace, 6), mean, 1e-7)
    assert_matches(laplace.precision(), precision)
    assert_matches(laplace.log_evidence(), evidence, 1e-7)
    assert torch.equal(model.weight[0], start)


@pytest.mark.filterwarnings("ignore:.*at the edge")
@pytest.mark.parametrize("structure", ["full", "kron"])
def test_every_call_acts_as_on_a_linear_model_with_the_moved_weights(structure, tmp_path):
    x = normal(150, 3)
    y, prior = x.sum(1, keepdim=True) + normal(150, 1, seed=2), torch.ones(3, dtype=torch.float64)
    first, second, third, held = zip(*(t.split([4, 20, 6, 120]) for t in (x, y)), strict=True)
    model, options = linear(bayes(*first, prior, 1)[0]), {"structure": structure}
    ours = sl.fit(model, [first], "regression", range(3), **options).update(
        [second], move_mean=True
    )
    ours.save(tmp_path / "moved")
    with safe_open(tmp_path / "moved", "pt") as file:
        assert file.metadata()["version"] == "2"
    retrained = linear(bayes(x[:24], y[:24], prior, 1)[0])
    wanted = sl.fit(retrained, [first, second], "regression", range(3), **options)

    def results(laplace):
        calibrated = laplace.calibrate([held])
        yield from calibrated.predict(x).interval(0.8, conformal=True)
        yield from (laplace.predict(x, link).mean for link in ("auto", "sampled", "network"))
        yield laplace.to_module()(x)["mean"]
        yield laplace.sample(3, seed=0)
        yield laplace.sample_targets(x, 3, seed=0)
        yield laplace.sample_outputs(x, 3, linearised=False, seed=0)
        yield laplace.update([third]).log_evidence()
        yield torch.tensor(laplace.evaluate([held]).scores["nll"]["laplace"])
        yield from (laplace.tune(*data).predict(x).total_variance for data in ([], [[held]]))

    assert_close(list(results(sl.load(tmp_path / "moved", model))), list(results(wanted)), 1e-5)
    assert "mean was moved" in str(ours.evaluate([held])) and "moved mean" in repr(ours)
    with refused("mean has moved"):
        sl.laplace_torch.to_laplace_torch(ours)


def gradient(p, f, rows):
    f, y = f[rows], p.y[rows]
    if p.likelihood == "classification":
        f, y = f.softmax(1), torch.eye(3)[y]
    residuals = (f.sigmoid() if p.likelihood == "bernoulli" else f) - y
    return torch.einsum("bos,bo->s", p.jacobian[0][rows], residuals)


@pytest.mark.parametrize(
    ("structure", "likelihood", "engine"),
    [
        ("full", "classification", "auto"),
        ("gram", "bernoulli", "loop"),
        ("diag", "regression", "layerwise"),
        ("kron", "classification", "auto"),
    ],
)
def test_two_steps_in_a_linearised_network(structure, likelihood, engine, monkeypatch):
    p = convolutional(likelihood, size=None if structure == "kron" else 30)
    (J, f), shift = p.jacobian, torch.zeros(len(p.indices), dtype=torch.float64)
    prior = {"0.bias": 9.0, "*": 5.0}
    laplace = p.fit(p.batches()[:1], structure=structure, engine=engine, prior_precision=prior)
    laplace = laplace.replace(temperature=2.0)
    for rows in slice(4, 7), slice(7, 9):
        before, now = laplace.precision(), f + J @ shift
        laplace = laplace.update([(p.x[rows], p.y[rows])], move_mean=True)
        if structure in ("full", "gram"):
            added = oracle.ggn(J[rows], now[rows], likelihood) / 2
            assert_matches(laplace.precision(), before + added)
        shift -= torch.linalg.solve(laplace.precision(), gradient(p, now, rows) / 2)
    by_rows = count_calls(monkeypatch, session, "by_rows")
    prediction = laplace.predict(p.x)
    assert bool(by_rows) == (engine != "auto")
    assert_matches(prediction.mean, f + J @ shift)
    assert_matches(prediction.covariance, oracle.output_covariance(J, laplace.precision()))
    if likelihood == "classification":
        sure = laplace.replace(prior_precision=1e14)
        assert_matches(sure.predict(p.x).probs, (f + J @ shift).softmax(1), 1e-6)
        assert_matches(sure.predict(p.x, top_k=1).mean[:, 0], (f + J @ shift).amax(1))
        there = copy.deepcopy(p.model).eval()
        weights = oracle.weights(p.model, range(51)).index_add(0, p.indices, shift)
        vector_to_parameters(weights, there.parameters())
        assert_matches(sure.predict(p.x, "network").mean, there(p.x), 1e-6)


@pytest.mark.parametrize("engine", ["auto", "layerwise"])
def test_a_moved_mean_is_differentiable_in_the_input(engine):
    p = dense("regression", outputs=1)
    laplace = p.fit(engine=engine).update(p.batches(), move_mean=True)
    x, step = p.x.clone().requires_grad_(), 1e-5 * normal(9, 5)
    laplace.predict(x, differentiable=True).mean.sum().backward()
    rise = laplace.predict(p.x + step).mean - laplace.predict(p.x - step).mean
    assert_matches(2e5 * (x.grad * step).sum(1), 1e5 * rise[:, 0], 1e-6)


def test_a_step_that_overshoots_is_shortened():
    x = 1 + 0.1 * normal(20, 16)  # so alike that a diagonal step goes 16 times too far
    y, model = torch.ones(20, 1, dtype=torch.float64), linear(torch.zeros(16))
    laplace = sl.fit(model, [(x[:1], 0 * y[:1])], "regression", range(16), structure="diag")
    with pytest.warns(sl.SubnetlapWarning, match="of it was taken"):
        laplace = laplace.update([(x, y)], move_mean=True)
    assert float((laplace.predict(x).mean - y).abs().max()) < 0.3


def test_weights_far_from_the_mode_lose_the_evidence():
    x, model = normal(9, 2), linear(torch.tensor([5.0, 5.0]))
    laplace = sl.fit(model, [(x, model(x).detach())], "regression", 2, prior_precision=50.0)
    with refused("far from the posterior's mode"):
        laplace.update([(x, 2 * model(x).detach())], move_mean=True).log_evidence()


def test_data_that_is_too_large_to_keep_is_read_again():
    p = dense("regression")
    laplace = p.fit(memory_limit=1000)
    wanted = p.fit().update(p.batches(), move_mean=True).predict(p.x).mean
    assert_matches(laplace.update(p.batches(), move_mean=True).predict(p.x).mean, wanted)
    with refused("one-shot", "memory_limit"):
        laplace.update(iter(p.batches()), move_mean=True)


FORMS = {
    "full": lambda x: x,
    "gram": lambda x: iter(x.split(4)),
    "diag": lambda x: [(x[:5],), (x[5:],)],
    "kron": lambda x: {"input": x},
}


@pytest.mark.parametrize(
    ("structure", "likelihood", "curvature"),
    [
        ("full", "regression", "ggn"),
        ("gram", "classification", "mc"),
        ("diag", "bernoulli", "ggn"),
        ("kron", "heteroscedastic", "ggn"),
    ],
)
def test_inputs_alone_give_the_variance_of_any_targets(structure, likelihood, curvature, tmp_path):
    p = dense(likelihood, outputs=2, size=None)
    p.y = p.y[:, :1] if likelihood == "heteroscedastic" else p.y
    laplace = p.fit(structure=structure, curvature=curvature)
    laplace.update(FORMS[structure](p.x)).save(tmp_path / "pending")
    pending, wanted = sl.load(tmp_path / "pending", p.model), laplace.update(p.batches())
    assert pending.examples == 18
    assert_matches(pending.precision(), wanted.precision())
    later = pending.update(p.batches())
    assert_matches(later.precision(), wanted.update(p.batches()).precision())
    for call in later.log_evidence, later.tune, lambda: sl.laplace_torch.to_laplace_torch(later):
        with refused("inputs without targets"):
            call()
    with warnings.catch_warnings(action="ignore"):
        tuned = [each.tune(p.batches()).predict(p.x).variance for each in (pending, wanted)]
    assert_matches(*tuned, 1e-3)


@pytest.mark.parametrize("likelihood", [Categorical(ignore_index=0), Bernoulli()])
def test_padding_without_targets_adds_nothing(likelihood):
    model = net(lambda self, x, attention_mask: self.b(self.a(x).tanh()))
    model.forward = lambda x, attention_mask: model.b(model.a(x).tanh())
    mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
    inputs, labels = {"x": normal(2, 3, 4), "attention_mask": mask}, mask
    if isinstance(likelihood, Bernoulli):
        labels = (101 * mask - 100)[..., None].expand(2, 3, 2)
    laplace = sl.fit(model, [(inputs, labels)], likelihood, range(30))
    assert_matches(laplace.update(inputs).precision(), 2 * laplace.precision() - torch.eye(30))


def test_what_needs_targets_is_refused():
    p, real = dense(), dense("regression")
    for laplace in (
        p.fit(likelihood=Categorical(weight=[1, 2, 3])),
        dense("bernoulli").fit(likelihood=Bernoulli(pos_weight=2.0)),
        real.fit(likelihood=Huber()),
        p.fit(curvature="ef"),
    ):
        with refused("targets", r"pass batches \(inputs, targets\)"):
            laplace.update(p.x)
    with refused("move_mean=True needs targets"):
        p.fit().update(p.x, move_mean=True)
    with refused("clip"):
        p.fit(clip=1.0).update(p.batches(), move_mean=True)
    with refused("NaN"):
        p.fit().update(p.x * math.nan)
    with refused("empty"):
        p.fit().update([], move_mean=True)


@pytest.mark.second_device
@pytest.mark.parametrize("structure", ["gram", "kron"])
def test_updates_on_other_devices(structure):
    def compute(p):
        laplace = p.fit(structure=structure, prior_precision=10.0).update(p.x)
        laplace = laplace.update(p.batches(), move_mean=True)
        return laplace.predict(p.x).probs, laplace.sample(2, seed=0)

    assert_same_on_devices(compute, dense(examples=4, size=None))


@pytest.mark.second_device
@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_posterior_follows_its_model_to_a_device_and_back(structure):
    likelihood = "regression" if structure in ("gram", "kron") else "classification"
    p = moved(problem(lambda: nn.Linear(3, 2), (3,), likelihood, examples=45), "cpu", torch.float32)
    laplace = p.fit([(p.x[:5], p.y[:5])], structure=structure)
    laplace = laplace.calibrate([(p.x[5:], p.y[5:])])

    def results(prediction):
        return prediction.variance, prediction.entropy, prediction.novelty_p_value

    first = laplace.predict(p.x[:4] + 0.5)
    for device in OTHER, NO_FLOAT64, torch.device("cpu"):
        with refused("never changes its model"):
            laplace.to(device)
        p.model.to(device)
        laplace = laplace.to(device)
        prediction = laplace.predict(p.x[:4] + 0.5)
        for each in prediction, first.to(device):
            assert {value.device for value in results(each)} == {p.model.weight.device}
            assert_close(results(each), results(first), 1e-4)
    assert laplace._state.curvature.noise_groups == (2 if likelihood == "regression" else 0)
    for call in laplace.to, first.to:
        with refused("takes a device"):
            call(torch.float64)
