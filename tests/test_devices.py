"""The main paths on a CPU model while the default device is another one.

A tensor that is made without naming its device lands on "meta", where it cannot meet the model's.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import subnetlap as sl
from subnetlap import gradients, select
from subnetlap.likelihoods import Bernoulli, Categorical
from tests.likelihoods.test_custom import CorrelatedWithLowRank, Softmax
from tests.problem import convolutional, dense, normal
from tests.zoo import ENGINES

pytestmark = pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")

STRUCTURES = ["full", "gram", "diag"]
LINKS = ["sobol", "mc", "probit", "bridge", "sampled", "network"]


def assert_same_under_meta(compute):
    with torch.device("meta"):  # first, so that no cache can hide a fault
        found = compute()
    torch.testing.assert_close(found, compute())  # which compares the devices too


def summary(laplace, p):
    return laplace.precision(), laplace.log_evidence(), laplace.predict(p.x).covariance


@pytest.mark.parametrize(
    ("structure", "options"),
    [
        ("full", {"memory_limit": 1}),
        ("gram", {"curvature": "mc"}),
        ("diag", {"curvature": "ef", "clip": 0.5}),
        ("auto", {"clip": 0.5}),
    ],
)
def test_fit_and_update(structure, options):
    p = convolutional(examples=3)
    assert_same_under_meta(
        lambda: summary(p.fit(structure=structure, **options).update(p.batches()), p)
    )


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("prior", [normal(57).exp(), {"0.*": 2.0, "*": 0.5}], ids=["each", "named"])
def test_whole_layers_with_several_priors(structure, prior):
    p = dense(size=None)
    assert_same_under_meta(lambda: summary(p.fit(structure=structure, prior_precision=prior), p))


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        ("classification", {"likelihood": Categorical([1, 2, 3])}),
        ("classification", {"likelihood": Softmax()}),
        ("bernoulli", {"likelihood": Bernoulli([2.0])}),
        ("regression", {"noise_std": [0.5, 1, 2]}),
        ("regression", {"likelihood": CorrelatedWithLowRank()}),
    ],
)
def test_likelihoods(targets, options):
    p = dense(targets)
    assert_same_under_meta(lambda: summary(p.fit(**options).tune(p.batches(), bounds=(1, 9)), p))


def test_a_predicted_noise():
    p = dense("heteroscedastic", outputs=4)
    p.y = p.y[:, :2]
    assert_same_under_meta(lambda: p.fit().predict(p.x).interval())
    assert_same_under_meta(lambda: p.fit().sample_targets(p.x, 2, seed=0))


@pytest.mark.parametrize("engine", ENGINES)
def test_engines(engine):
    p = convolutional(examples=3)
    assert_same_under_meta(lambda: sl.jacobian(p.model, p.indices, p.x, engine))
    assert_same_under_meta(lambda: summary(p.fit(engine=engine), p))


@pytest.mark.parametrize(
    "selector",
    [
        select.Random(5),
        select.LargestMagnitude(5),
        select.LargestMagnitude(threshold=0.3),
        select.LayerWise(5),
        select.Named("*.bias"),
        select.LastLayer(),
        select.LargestUpdate(5, convolutional().model),
        select.LargestGradient(5),
        select.LargestVariance(5),
        select.Swag(5, snapshots=2, steps_between=2),
        select.Greedy(5),
    ],
    ids=lambda selector: type(selector).__name__,
)
def test_selectors(selector):
    p = convolutional(examples=4)
    assert_same_under_meta(lambda: selector(p.model, p.batches(), p.likelihood).indices)


@pytest.mark.parametrize("link", LINKS)
def test_links(link):
    p = convolutional(examples=4)

    def compute():
        prediction = p.fit().predict(p.x, link, samples=6)
        return prediction.probs, prediction.mutual_information, prediction.covariance

    assert_same_under_meta(compute)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_top_k_and_the_joint_covariance(structure):
    p = convolutional(examples=4)

    def compute():
        laplace = p.fit(structure=structure)
        joint = laplace.predict(p.x, joint=True).joint_covariance
        return joint, laplace.predict(p.x, top_k=1).probs

    assert_same_under_meta(compute)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_tune_sample_save_and_load(tmp_path, likelihood, structure):
    p, path = convolutional(likelihood, examples=4), tmp_path / "posterior.safetensors"

    def compute():
        laplace = p.fit(structure=structure)
        laplace.tune().save(path)
        return (
            *summary(sl.load(path, p.model), p),
            laplace.tune(p.batches(), bounds=(0.1, 100)).prior_precision,
            laplace.sample(2, seed=0),
            laplace.sample_outputs(p.x, 2, seed=0),
            laplace.sample_targets(p.x, 2, linearised=False, seed=0),
        )

    assert_same_under_meta(compute)


@pytest.mark.parametrize("size", [30, None], ids=["some", "all"])
def test_gramians_and_gradients(size):
    p = convolutional(size=size)

    def compute():
        subnet = sl.Subnet.from_indices(p.model, p.indices)
        each = gradients.per_example(p.model, p.x, p.y, p.likelihood, subnet)
        return (
            sl.gramian(p.model, subnet, p.x),
            sl.gramian(p.model, subnet, p.x, p.x[:2]),
            gradients.noisy_sum(each, 0.1, 1, per_tensor=subnet, seed=0),
            *gradients.compress(each, 7, per_tensor=subnet),
        )

    assert_same_under_meta(compute)


def test_importing_the_package_does_not_import_laplace_torch():
    code = "import sys, subnetlap; print(*sys.modules)"
    root = Path(__file__).parents[1]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert "subnetlap" in loaded
    assert "laplace" not in loaded
