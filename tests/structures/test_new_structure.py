"""A structure written from the base classes works in every call, after one line in the registry."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import subnetlap as sl
from subnetlap.structures.full import FullCovariance
from subnetlap.structures.registry import STRUCTURES
from tests.helpers import oracle
from tests.helpers.new_structure import ByTensor
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.posterior import mlp, normal, targets

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")

EVERY_WEIGHT = range(51)
FIRST_WEIGHT = range(24)  # one tensor, whose block is all of the exact curvature


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(STRUCTURES, "by_tensor", ByTensor)


def data(likelihood="regression", seed=0):
    x = normal(40, 4, seed=seed)
    return [(x, targets(mlp()(x), likelihood, seed=seed + 10))]


def fit(subnet, likelihood="regression", structure="by_tensor", **options):
    return sl.fit(mlp(), data(likelihood), likelihood, subnet, structure=structure, **options)


def assert_same(actual, expected, tolerance=1e-9):
    x = normal(3, 4, seed=5)
    assert actual.structure == "by_tensor"
    assert_matches(actual.precision(), expected.precision(), tolerance)
    assert_matches(actual.log_evidence(), expected.log_evidence(), tolerance)
    assert_matches(actual.predict(x).covariance, expected.predict(x).covariance, tolerance)


def test_it_fits_predicts_and_samples():
    model, x = mlp(), normal(3, 4, seed=5)
    laplace = fit(EVERY_WEIGHT, prior_precision=0.5)
    curvature = oracle.ggn(*oracle.jacobian(model, data()[0][0], EVERY_WEIGHT), "regression")
    mask = torch.block_diag(*(torch.ones(p.numel(), p.numel()) for p in model.parameters()))
    precision = curvature * mask + 0.5 * torch.eye(51)
    assert_matches(laplace.precision(), precision)
    J, _ = oracle.jacobian(model, x, EVERY_WEIGHT)
    prediction = laplace.predict(x, joint=True)
    assert_matches(prediction.covariance, oracle.output_covariance(J, precision))
    joint = oracle.output_covariance(J[None], precision)
    assert_matches(prediction.joint_covariance.view(9, 9), joint.view(9, 9))
    offsets = laplace.sample(40000, seed=0) - oracle.weights(model, EVERY_WEIGHT)
    whitened = offsets @ torch.linalg.cholesky(precision)
    assert_matches(whitened.T @ whitened / 40000, torch.eye(51), 0.03)


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda fitted, new: fitted.tune(), id="tune"),
        pytest.param(lambda fitted, new: fitted.tune(separately=True), id="tune separately"),
        pytest.param(lambda fitted, new: fitted.tune(new), id="tune on data"),
        pytest.param(lambda fitted, new: fitted.tune(new, separately=True), id="both"),
        pytest.param(lambda fitted, new: fitted.calibrate(new), id="calibrate"),
        pytest.param(lambda fitted, new: fitted.update(new), id="update"),
        pytest.param(lambda fitted, new: fitted.update(new, move_mean=True), id="move the mean"),
    ],
)
def test_on_one_tensor_every_call_gives_the_exact_structures_result(call, likelihood):
    new = data(likelihood, seed=1)
    expected = call(fit(FIRST_WEIGHT, likelihood, "full"), new)
    assert_same(call(fit(FIRST_WEIGHT, likelihood), new), expected, 1e-4)


def test_it_is_saved_and_loaded_with_each_outputs_share(tmp_path):
    laplace = fit(EVERY_WEIGHT)
    laplace.save(tmp_path / "file")
    tuned = sl.load(tmp_path / "file", mlp()).tune(separately=True)
    assert len(set(tuned.noise_std.tolist())) == 3
    found = {"prior_precision": tuned.prior_precision, "noise_std": tuned.noise_std}
    assert_same(tuned, fit(EVERY_WEIGHT, **found))
    assert tuned.log_evidence() > laplace.tune().log_evidence()


def test_the_dense_covariance_serves_a_structure_that_writes_none(monkeypatch):
    expected = fit(EVERY_WEIGHT).tune(separately=True)
    monkeypatch.setattr(ByTensor, "covariance", lambda *arguments: FullCovariance(*arguments))
    assert_same(fit(EVERY_WEIGHT).tune(separately=True), expected, 1e-4)


def fit_on_one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    STRUCTURES["by_tensor"] = ByTensor
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    shard = [(x[rank::2], y[rank::2]) for x, y in data()]
    options = {"structure": "by_tensor", "group": dist.group.WORLD}
    assert_same(sl.fit(mlp(), shard, "regression", EVERY_WEIGHT, **options), fit(EVERY_WEIGHT))
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform == "win32" or not dist.is_available(), reason="needs gloo")
def test_two_ranks_get_the_posterior_of_one_process(tmp_path):
    torch.multiprocessing.start_processes(
        fit_on_one_rank, (tmp_path,), 2, start_method="forkserver"
    )
