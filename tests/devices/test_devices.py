"""The main paths on a second device, and on one without float64, against the CPU's results."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap import gradients, select
from subnetlap.likelihoods import Bernoulli, Categorical
from tests.helpers.custom_likelihoods import CorrelatedWithLowRank, Softmax
from tests.helpers.problems.labelled import convolutional, dense, normal, problem
from tests.helpers.second_device.comparing import assert_same_on_devices, few_priors
from tests.helpers.zoo import ENGINES

on_devices = pytest.mark.second_device

STRUCTURES = ["full", "gram", "diag", "kron"]
LINKS = ["sobol", "mc", "probit", "bridge", "sampled", "network"]


def summary(laplace, p):
    prediction = laplace.predict(p.x)
    assert prediction.variance.device == next(p.model.parameters()).device
    return laplace.precision(), laplace.log_evidence(), prediction.covariance


def small(structure, likelihood="classification"):
    """Shuffled single weights, or for Kronecker factors whole layers."""
    return convolutional(likelihood, examples=4, size=None if structure == "kron" else 30)


@on_devices
@pytest.mark.parametrize(
    ("structure", "options"),
    [
        ("full", {"memory_limit": 1}),
        ("gram", {"curvature": "mc"}),
        ("diag", {"curvature": "ef", "clip": 0.5}),
        ("kron", {"clip": 0.5}),
        ("auto", {"clip": 0.5}),
    ],
)
def test_fit_and_update_with_the_data_on_the_device(structure, options):
    def compute(p):
        return summary(p.fit(structure=structure, **options).update(p.batches()), p)

    assert_same_on_devices(compute, small(structure), data_too=True)


def wide():
    return nn.Sequential(nn.Linear(5, 64), nn.LayerNorm(64), nn.Linear(64, 48), nn.Linear(48, 3))


@on_devices
@pytest.mark.parametrize("choice", ["all", "the last layer", "whole layers"])
def test_the_default_with_no_subnet(choice):
    def compute(p):
        laplace = sl.fit(p.model, p.batches(), p.likelihood)
        assert f"chose {choice}" in repr(laplace)
        return laplace.log_evidence(), laplace.predict(p.x).covariance

    large = problem(wide, (5,), "regression" if choice == "whole layers" else "classification")
    assert_same_on_devices(compute, dense() if choice == "all" else large)


@on_devices
@pytest.mark.parametrize("structure", STRUCTURES)
def test_whole_layers_with_several_priors(structure):
    priors = normal(57).exp(), {"0.*": 2.0, "*": 0.5}

    def compute(p):
        laplace = p.fit(structure=structure, prior_precision=priors[0])
        return *summary(laplace, p), *summary(laplace.replace(prior_precision=priors[1]), p)

    assert_same_on_devices(compute, dense(size=None))


LIKELIHOODS = {
    "class weights": ("classification", {"likelihood": Categorical([1, 2, 3])}),
    "own softmax": ("classification", {"likelihood": Softmax()}),
    "bernoulli": ("bernoulli", {"likelihood": Bernoulli([2.0])}),
    "noises": ("regression", {"noise_std": [0.5, 1, 2]}),
    "own root": ("regression", {"likelihood": CorrelatedWithLowRank()}),
}


@on_devices
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihoods(name):
    targets, options = LIKELIHOODS[name]

    def compute(p):
        return summary(p.fit(**options).tune(p.batches(), bounds=(1, 9)), p)

    assert_same_on_devices(compute, dense(targets))


@on_devices
def test_a_predicted_noise():
    def compute(p):
        laplace = p.fit()
        return *laplace.predict(p.x).interval(), laplace.sample_targets(p.x, 2, seed=0)

    p = dense("heteroscedastic", outputs=4)
    p.y = p.y[:, :2]
    assert_same_on_devices(compute, p)


@on_devices
@pytest.mark.parametrize("engine", ENGINES)
def test_engines(engine):
    def compute(p):
        return *sl.jacobian(p.model, p.indices, p.x, engine), p.fit(engine=engine).precision()

    assert_same_on_devices(compute, convolutional(examples=3))


SELECTORS = {
    "random": select.Random(5),
    "magnitude": select.LargestMagnitude(5),
    "threshold": select.LargestMagnitude(threshold=0.3),
    "layer-wise": select.LayerWise(5),
    "named": select.Named("*.bias"),
    "last layer": select.LastLayer(),
    "update": select.LargestUpdate(5, convolutional().model),
    "gradient": select.LargestGradient(5),
    "variance": select.LargestVariance(5),
    "swag": select.Swag(5, snapshots=2, steps_between=2),
    "greedy": select.Greedy(5),
}


@on_devices
@pytest.mark.parametrize("name", SELECTORS)
def test_selectors(name):
    def compute(p):
        return [SELECTORS[name](p.model, p.batches(), p.likelihood).indices]

    assert_same_on_devices(compute, convolutional(examples=4))


@on_devices
@pytest.mark.parametrize("structure", STRUCTURES)
def test_links_top_k_and_the_joint_covariance(structure):
    def compute(p):
        laplace = p.fit(structure=structure)
        links = LINKS if structure in ("full", "kron") else ["sampled"]
        each = [laplace.predict(p.x, link, samples=6) for link in links]
        return (
            *(field for one in each for field in (one.probs, one.covariance)),
            each[0].mutual_information,
            laplace.predict(p.x, joint=True).joint_covariance,
            laplace.predict(p.x, top_k=1).probs,
        )

    assert_same_on_devices(compute, small(structure))


@on_devices
@pytest.mark.parametrize("structure", STRUCTURES)
def test_tune_sample_save_and_load(tmp_path, structure):
    def compute(p):
        laplace, path = p.fit(structure=structure), tmp_path / "posterior.safetensors"
        laplace.tune().save(path)
        return (
            *summary(sl.load(path, p.model), p),
            laplace.tune(p.batches(), bounds=(0.1, 100)).prior_precision,
            laplace.sample(2, seed=0),
            laplace.sample_outputs(p.x, 2, seed=0),
            laplace.sample_targets(p.x, 2, linearised=False, seed=0),
        )

    likelihood = "classification" if structure == "gram" else "regression"
    assert_same_on_devices(compute, small(structure, likelihood))


@on_devices
@pytest.mark.parametrize("structure", STRUCTURES)
def test_tuning_separately(structure):
    def compute(p):
        laplace = p.fit(structure=structure).tune(separately=True, bounds=(0.5, 4))
        return laplace.prior_precision, laplace.noise_std

    assert_same_on_devices(compute, dense("regression", size=None))


@on_devices
@pytest.mark.parametrize(
    ("likelihood", "structure"), [("classification", "kron"), ("regression", "full")]
)
def test_calibrate_decide_and_evaluate(likelihood, structure, tmp_path):
    @few_priors()
    def compute(p):
        data, path = [(p.x[20:], p.y[20:])], tmp_path / "posterior.safetensors"
        p.fit([(p.x[:20], p.y[:20])], structure=structure).calibrate(data).save(path)
        laplace = sl.load(path, p.model)
        prediction = laplace.predict(p.x[:8])
        if likelihood == "regression":
            decided = prediction.interval(0.8, conformal=True)
        else:
            decided = prediction.probs, prediction.prediction_set(0.8), prediction.accepted(0.9)
        scores = laplace.evaluate(data, unfamiliar=p.x + 3).scores
        numbers = [[value] for name in sorted(scores)[:3] for value in scores[name].values()]
        return *decided, prediction.novelty, prediction.novelty_p_value, *numbers

    p = dense(likelihood, size=None, examples=80)
    if likelihood == "classification":
        p.y[::2] = p.model(p.x).argmax(dim=1)[::2]
    assert_same_on_devices(compute, p)


@on_devices
def test_a_prediction_is_differentiable_in_the_input():
    def compute(p):
        x = p.x.clone().requires_grad_()
        return torch.autograd.grad(p.fit().predict(x, differentiable=True).variance.sum(), x)

    assert_same_on_devices(compute, dense(), data_too=True)


@on_devices
@pytest.mark.parametrize("size", [30, None], ids=["some", "all"])
def test_gramians_and_gradients(size):
    def compute(p):
        subnet = sl.Subnet.from_indices(p.model, p.indices)
        each = gradients.per_example(p.model, p.x, p.y, p.likelihood, subnet)
        return (
            sl.gramian(p.model, subnet, p.x),
            sl.gramian(p.model, subnet, p.x, p.x[:2]),
            gradients.noisy_sum(each, 0.1, 1, per_tensor=subnet, seed=0),
            *gradients.compress(each, 7, per_tensor=subnet),
        )

    assert_same_on_devices(compute, convolutional(size=size, examples=4))


@on_devices
@pytest.mark.parametrize("structure", ["full", "diag", "kron"])
def test_the_backends_for_laplace_torch(structure):
    from subnetlap.laplace_torch import SubnetEF, SubnetGGN

    def compute(p):
        with torch.device("cpu"):  # laplace-torch's own code relies on it
            weights = torch.tensor([0.5, 2.0, 1.0]).to(p.x.dtype).to(p.x.device)
            loss = nn.CrossEntropyLoss(weights)
            ggn, ef = (backend(p.model, loss) for backend in (SubnetGGN, SubnetEF))
            if structure == "kron":
                value, factors = ggn.kron(p.x, p.y, len(p.x))
                return value, *(factor for layer in factors.kfacs for factor in layer)
            each = (getattr(backend, structure)(p.x, p.y) for backend in (ggn, ef))
            return *next(each), *next(each), *ggn.jacobians(p.x), *ef.gradients(p.x, p.y)

    assert_same_on_devices(compute, dense(), data_too=True)


@on_devices
def test_the_export_to_laplace_torch():
    def compute(p):
        laplace = p.fit(noise_std=[0.5, 1, 2], prior_precision=2.0)
        with torch.device("cpu"):
            return [sl.laplace_torch.to_laplace_torch(laplace).posterior_precision]

    assert_same_on_devices(compute, dense("regression"))
