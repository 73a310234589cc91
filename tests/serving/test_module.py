"""What any `nn.Module` is expected to do, on each of the three routes."""

import copy
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.problems.serving import Net, Poisson, Pooled, assert_same, fitted, head, padded
from tests.helpers.second_device.backend import NO_FLOAT64, OTHER
from tests.helpers.state import unchanged

ROUTES = ["last layer", "general", "forward only"]
X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))


@cache
def posterior(route, seed=0):
    torch.manual_seed(seed)
    model = Net()
    model.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
    subnet = head(model) if route == "last layer" else None
    laplace = fitted(model.eval(), X, "classification", subnet, True, structure="kron")
    return model.train(), laplace


def served(route, seed=0):
    module = posterior(route, seed)[1].to_module(backward=route != "forward only")
    assert module.exportable == (route != "general")
    return module


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_any_subnet_gives_predicts_numbers_after_loading(structure, calibrated, tmp_path):
    torch.manual_seed(0)
    model, likelihood = Net(2), "regression" if structure == "gram" else "classification"
    laplace = fitted(model, X, likelihood, torch.arange(44), calibrated, structure=structure)
    laplace.save(tmp_path / "file")
    assert_same(sl.load(tmp_path / "file", model).to_module()(X[:5]), laplace.predict(X[:5]))


@pytest.mark.parametrize("last", [True, False])
def test_inputs_by_position_and_keyword_bypass_the_adapter(last):
    torch.manual_seed(0)
    model, (tokens, mask) = Pooled(), padded(20)
    data, subnet = [(tokens, mask, torch.randint(3, (20,)))], head(model) if last else None
    laplace = sl.fit(model, data, "classification", subnet, adapter=lambda b: (b[:2], b[2]))
    module, wanted = laplace.to_module(), laplace.predict(data)
    assert module.exportable == last
    assert_same(module(tokens, mask), wanted)
    assert_same(module(tokens, attention_mask=mask), wanted)
    assert_same(module(attention_mask=mask, tokens=tokens, labels=data[0][2]), wanted)


@pytest.mark.parametrize("route", ROUTES)
def test_it_and_the_users_model_leave_each_other_alone(route):
    model, laplace = posterior(route)
    with unchanged(model):
        module = served(route)
        wanted = module(X)
        assert_same(nn.Sequential(module).train()(X), wanted, 0)
        with torch.inference_mode(), torch.autocast("cpu"):
            assert_same(module(X), wanted, 0)
        served(route).half()
    assert not any(value.requires_grad for value in wanted.values())
    state = copy.deepcopy(model.state_dict())
    model.head.weight.data += 1
    try:
        assert_same(module(X), wanted, 0)
        with pytest.raises(sl.StalePosteriorError):
            laplace.to_module()
    finally:
        model.load_state_dict(state)


@pytest.mark.parametrize("route", ROUTES)
def test_copies_pickles_and_state_dicts(route):
    with torch.inference_mode():
        module, other = served(route), served(route, seed=1)
    wanted, file = module(X), io.BytesIO()
    assert not torch.allclose(other(X)["novelty"], wanted["novelty"], atol=0.1)
    assert_same(copy.deepcopy(module)(X), wanted, 1e-6)
    torch.save(module, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(X), wanted, 1e-6)
    torch.save(module.state_dict(), file := io.BytesIO())
    before = posterior(route, 1)[1].predict(X)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(other(X), wanted, 1e-6)
    assert torch.equal(posterior(route, 1)[1].predict(X).novelty, before.novelty)
    weights = {key: value for key, value in module.state_dict().items() if "model." in key}
    with pytest.raises(sl.SubnetlapError, match="whole state dict"):
        other.load_state_dict(weights, strict=False)


@pytest.mark.parametrize("route", ROUTES)
def test_a_cast_reaches_the_model_and_not_the_posterior(route):
    module = served(route)
    wanted = module(X)
    own = {k: v.clone() for k, v in module.named_buffers() if not k.startswith("model.")}
    found = copy.deepcopy(module.double())(X.double())
    assert all(value.dtype == torch.float64 for value in found.values())
    assert_same({name: value.float() for name, value in found.items()}, wanted, 1e-3)
    assert_same(module.float()(X), wanted, 1e-6)
    found = module.half()(X.half())
    assert found["mean"].dtype == torch.float16
    torch.testing.assert_close(found["probs"], wanted["probs"], atol=0.02, rtol=0)
    assert all(torch.equal(module.get_buffer(name), value) for name, value in own.items())


@pytest.mark.parametrize("route", ROUTES)
def test_threads_that_overlap_inside_the_model(route):
    module, inputs = served(route), X.split(15)
    wanted = [module(x) for x in inputs]
    if module.exportable:  # which takes no lock, so all are inside at once
        together = threading.Barrier(4, timeout=120)
        module.model.register_forward_hook(lambda *_: together.wait() and None or None)
    with ThreadPoolExecutor(4) as pool:
        for found, own in zip(pool.map(module, inputs), wanted, strict=True):
            assert_same(found, own, 1e-6)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_gradients_reach_the_input(route):
    x = X[:3].clone().requires_grad_()
    wanted = posterior(route)[1].predict(x, differentiable=True).probs[:, 0].sum()
    found = served(route)(x)["probs"][:, 0].sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (found, wanted)))


def test_a_likelihood_of_ones_own_is_copied_with_the_module():
    laplace = fitted(Net(2), X, Poisson())
    assert_same(copy.deepcopy(laplace.to_module())(X), laplace.predict(X))


class Shrinking(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))
        self.lock, self.cached = threading.Lock(), 2 * self.body.weight

    def forward(self, x):
        return super().forward(x * self.gain.clamp_(max=0.5))


def test_a_model_that_changes_itself_or_resists_copying():
    model = Shrinking()
    laplace = sl.fit(model, [(X, X[:, :3])], "regression", head(model))
    module = laplace.to_module()
    assert "changes its own gain" in repr(module)
    for _ in range(2):
        assert_same(module(X), laplace.predict(X))


class KeepsFeatures(Net):
    def forward(self, x):
        self.features = self.body(x).tanh()
        time.sleep(0.002)  # in which another thread could replace them
        return self.head(self.features)


def test_threads_take_turns_in_a_model_that_keeps_values_on_itself():
    laplace = fitted(model := KeepsFeatures(), X, subnet=head(model))
    module, inputs = laplace.to_module(), X.split(15)
    assert module.exportable
    with ThreadPoolExecutor(4) as pool:
        for found, x in zip(list(pool.map(module, inputs)), inputs, strict=True):
            assert_same(found, laplace.predict(x))


class OwnTrain(Net):
    def train(self, mode=True):
        super().train(mode)


def test_a_model_whose_train_returns_nothing():
    laplace = fitted(model := OwnTrain(), X, subnet=head(model))
    assert_same(laplace.to_module()(X), laplace.predict(X))


class TakesAnObject(Net):
    def forward(self, request):
        return super().forward(request.x)


def test_an_object_of_tensors():
    model, request = TakesAnObject(), SimpleNamespace(x=X[:5])
    laplace = sl.fit(model, [(request, X[:5, :3])], "regression", head(model))
    assert (module := laplace.to_module(example=request)).exportable
    assert_same(module(request), laplace.predict(request))


class Picky(Net):
    def forward(self, x):
        """The index is out of range for values below 1, as made-up ones are."""
        return super().forward(x + nn.functional.one_hot((x.amax(1) > 1).long() - 1, 4))


@pytest.mark.parametrize("build", [Net, Picky])
def test_a_copy_that_would_reach_the_original_is_refused(build):
    model = build()
    model.tail = lambda z: z + model.head.bias
    laplace = fitted(model, X[:10] + 5, subnet=head(model))
    with pytest.raises(sl.UnsupportedModelError, match="original's weights"):
        laplace.to_module()(X[:10] + 5)


def test_a_model_that_takes_no_made_up_example_is_given_one():
    model = Picky()
    laplace = fitted(model, x := X[:10] + 5, subnet=head(model))
    assert "example=" in repr(laplace.to_module())
    assert (module := laplace.to_module(example=x)).exportable
    assert_same(module(x), laplace.predict(x))


@pytest.mark.second_device
@pytest.mark.parametrize("route", ROUTES)
def test_it_moves_to_another_device_and_is_made_on_one(route):
    model, laplace = posterior(route)
    wanted = served(route)(X[:4])
    for device in OTHER, NO_FLOAT64:
        moved = served(route).to(device)
        model.to(device)
        there = laplace.to(device).to_module(backward=route != "forward only")
        for module in moved, there:
            assert module.exportable == (route != "general")
            found = module(X[:4].to(device))
            assert all(value.device == torch.device(device) for value in found.values())
            assert_same({name: value.cpu() for name, value in found.items()}, wanted, 1e-3)
        model.cpu()
