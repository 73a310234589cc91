"""Odd requests to a served module, and torch's tools that do not suit one."""

import io
import tempfile
from functools import cache

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.checks import refused
from tests.helpers.problems.fitted_heads import BOTH, MODEL, sample
from tests.helpers.problems.serving import Net, assert_same, fitted, head
from tests.helpers.zoo import seeded

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")

ROUTES = ["last layer", "general", "forward only"]
X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
IMAGES = X.repeat(1, 4).reshape(60, 1, 4, 4)


class ImageNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(1, 2, 3), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.body(x).tanh().view(len(x), -1))


@cache
def posterior(route, images=False):
    """With as many outputs as features, so that a lone example's output looks like a batch's."""
    with seeded(0):
        model = ImageNet() if images else Net(4)
        subnet = head(model) if route == "last layer" else sl.Subnet.whole(model)
        x = IMAGES if images else X
        return fitted(model, x, "regression", subnet, calibrated=True, structure="kron")


@cache
def served(route, images=False):
    module = posterior(route, images).to_module(backward=route != "forward only")
    assert module.exportable == (route != "general")
    return module


@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_batch_is_refused_before_the_model_fails_on_it(route):
    with refused("batch is empty"):
        served(route, images=True)(IMAGES[:0])


@pytest.mark.parametrize("images", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_an_example_without_a_batch_axis(route, images):
    module, x = served(route, images), IMAGES if images else X
    if module.exportable:
        assert_same(module(x[0]), module(x[:1]), 0)
    with refused("without a batch axis", r"x\[None\]"):
        module(x[0, ..., :3] if module.exportable else x[0])


@pytest.mark.parametrize("length", [3, 5], ids=["as many as the classes", "another"])
def test_an_extra_axis_is_not_taken_for_the_classes(length):
    with seeded(0):
        model = Net(3)
        laplace = fitted(model, X, "classification", head(model), calibrated=True, structure="kron")
    for answer in laplace.predict, laplace.to_module():
        with refused("put the examples on axis 0"):
            answer(X[: 2 * length].view(2, length, 4))


@pytest.mark.parametrize("route", ROUTES)
def test_an_extra_axis(route):
    with refused("put the examples on axis 0"):
        served(route, images=True)(IMAGES[None, :5])
    if route == "forward only":
        with refused(r"shape \(2, 5, 4\)", "2 axes"):
            served(route)(X[:10].view(2, 5, 4))
    else:
        assert_same(served(route)(x := X[:10].view(2, 5, 4)), posterior(route).predict(x))


@pytest.mark.parametrize("route", ROUTES)
def test_tracing_and_the_older_onnx_exporter(route):
    module = served(route)
    if not module.exportable:
        with refused("cannot be exported or traced", "backward=False"):
            torch.jit.trace(module, X[:3], strict=False)
        return
    assert_same(torch.jit.trace(module, X[:3], strict=False)(3 * X[3:10]), module(3 * X[3:10]))
    with refused("older ONNX exporter", "dynamo=True"):
        torch.onnx.export(module, (X[:3],), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("route", ROUTES)
def test_a_dynamically_quantised_module_is_refused(route):
    quantised = torch.ao.quantization.quantize_dynamic(served(route), {nn.Linear})
    with refused("quantize_dynamic", "bfloat16", error=sl.UnsupportedModelError):
        quantised(X[:3])


def test_heads_take_the_state_dict_of_another_calibration_with_no_temporary_folder(monkeypatch):
    laplace = sl.fit(MODEL, [sample(30)], BOTH, range(50))
    first, second = (laplace.calibrate([sample(n, seed=n)]).to_module() for n in (30, 40))
    x = sample(3, seed=9)[0]
    wanted = second(x)
    assert not torch.allclose(first(x)["box"]["total_variance"], wanted["box"]["total_variance"])
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    first.load_state_dict(second.state_dict())
    torch.testing.assert_close(first(x), wanted)
