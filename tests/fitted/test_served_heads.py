"""Heads and rewards as modules, and on another device."""

import copy

import pytest

import subnetlap as sl
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.fitted_heads import BOTH, MODEL, sample
from tests.helpers.problems.heads import Detector, quiet
from tests.helpers.problems.posterior import mlp, normal
from tests.helpers.second_device.backend import NO_FLOAT64
from tests.helpers.second_device.comparing import assert_close

pytestmark = quiet

X, Y = sample(30)


def assert_served(served, prediction):
    assert {"mean", "variance", "novelty"} <= set(served)
    for name, values in served.items():
        assert_matches(values, getattr(prediction, name), 1e-6)


def test_heads_are_served_in_their_form():
    laplace = sl.fit(MODEL, [(X, Y)], BOTH).calibrate([sample(30, seed=1)])
    module = copy.deepcopy(laplace.to_module())
    served, wanted = module(X[:3]), laplace.predict(X[:3])
    assert not module.exportable
    for key in BOTH:
        assert_served(served[key], wanted[key])


def test_heads_of_one_last_layer_are_tensor_code():
    model, data = mlp(outputs=5), [(X, (Y["label"], Y["box"]))]
    options = {"subnet": sl.select.LastLayer(), "output": lambda f: (f[:, :3], f[:, 3:])}
    laplace = sl.fit(model, data, tuple(BOTH.values()), **options).calibrate(data)
    module = laplace.to_module()
    assert module.exportable
    for served, wanted in zip(module(-X[:3]), laplace.predict(-X[:3]), strict=True):
        assert_served(served, wanted)


def test_each_head_is_served_at_its_moved_mean():
    laplace = sl.fit(MODEL, [(X, Y)], BOTH, sl.select.Named("label", "box"))
    moved = laplace.update([sample(30, seed=1)], move_mean=True)
    module = moved.to_module()
    assert module.exportable
    served, wanted = module(X[:3]), moved.predict(X[:3])
    for key in BOTH:
        assert not wanted[key].mean.allclose(MODEL(X[:3])[key], atol=1e-3)
        assert_served(served[key], wanted[key])


@pytest.mark.parametrize("subnet", [sl.select.LastLayer(), None])
def test_a_reward_is_served_for_single_inputs(subnet):
    data = [((X, normal(30, 4, seed=5)), Y["label"] % 2)]
    laplace = sl.fit(mlp(outputs=1), data, "preference", subnet).calibrate(data)
    module = copy.deepcopy(laplace.to_module())
    assert module.exportable == (subnet is not None)
    assert_served(module(-X[:3]), laplace.predict(-X[:3]))


@pytest.mark.second_device
def test_on_a_device_without_float64():
    x, y = X.float(), Y | {"box": Y["box"].float()}

    def results(device):
        model, pairs = Detector().float().to(device), [((x, -x), y["label"] % 2)]
        heads = sl.fit(model, [(x, y)], BOTH, range(50)).tune().calibrate([(x, y)]).to(device)
        rewards = sl.fit(model, pairs, "preference", range(25), output=lambda r: r["box"][:, 0])
        known = [(x, y["box"], 1 + x[:, 0].abs())]
        noisy = sl.fit(model, known, "regression", range(25), output="box", noise_std="per_example")
        return (
            heads.predict(x)["box"].total_variance,
            rewards.compare(x, -x).probs,
            noisy.precision(),
        )

    assert_close(results(NO_FLOAT64), results("cpu"), 1e-2)
