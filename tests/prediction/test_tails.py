"""The steps that real models take after their last layer, against a float64 loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.oracle import assert_matches
from tests.helpers.problems.serving import Net, fitted, head


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pixels(tail, outputs=3):
    model = Net(outputs, tail)
    model.body, model.head = nn.Conv2d(4, 5, 1), nn.Conv2d(5, outputs, 1)
    return model.double(), torch.randn(6, 4, 2, 3).double()


def tokens(tail, outputs=3):
    return Net(outputs, tail).double(), torch.randn(6, 4, 4).double()


def upsampled(mode):
    return lambda z: F.interpolate(z, size=(3, 5), mode=mode)


REAL = torch.tensor([1.0, 1, 1, 0]).double()[:, None]

# By name: the model with its inputs, and the class axis.
TAILS = {
    "bilinear": lambda: (*pixels(upsampled("bilinear")), 1),
    "nearest, cropped": lambda: (*pixels(lambda z: upsampled("nearest")(z)[..., 1:, :4]), 1),
    "cropped, bicubic": lambda: (*pixels(lambda z: upsampled("bicubic")(z[..., 1:] / 2)), 1),
    "upsampled log-softmax": lambda: (
        *pixels(lambda z: upsampled("bilinear")(z).log_softmax(1).permute(0, 2, 3, 1)),
        3,
    ),
    "shuffled": lambda: (*pixels(lambda z: F.pixel_shuffle(z, 2), outputs=8), 1),
    "pooled": lambda: (*pixels(lambda z: F.adaptive_avg_pool2d(z, 1).flatten(1)), 1),
    "padded pool": lambda: (*pixels(lambda z: F.avg_pool2d(z, 2, padding=1)), 1),
    "two means": lambda: (*pixels(lambda z: z.mean(3).mean(dim=2)), 1),
    "rows swapped": lambda: (*pixels(lambda z: z.transpose(2, 3).movedim(1, -1)), 3),
    "masked mean": lambda: (*tokens(lambda z: (z * REAL).sum(1) / REAL.sum()), 1),
    "frames": lambda: (*tokens(lambda z: F.interpolate(z.transpose(1, 2), 7, mode="linear")), 1),
    "repeated": lambda: (*tokens(lambda z: z.repeat_interleave(2, dim=1)), 2),
    "clamped": lambda: (*tokens(lambda z: torch.where(REAL > 0, z.clamp(-0.3, 0.3), 0.0)), 2),
    "last token": lambda: (*tokens(lambda z: z[torch.arange(len(z)), -1]), 1),
}


def true_variances(laplace, model, x):
    jacobian, _ = oracle.jacobian(model, x, laplace.subnet.indices)
    return (jacobian @ torch.linalg.inv(laplace.precision()) * jacobian).sum(dim=-1)


@pytest.mark.parametrize("name", TAILS)
def test_the_closed_form_follows(name):
    model, x, axis = TAILS[name]()
    laplace = fitted(model, x, subnet=head(model), structure="kron", class_dim=axis)
    module = laplace.to_module()
    assert module.exportable, module.reason
    assert_matches(module(x[:2])["variance"], true_variances(laplace, model, x[:2]))


class Unseen(torch.autograd.Function):
    """Its steps hide from torch, and its derivative is 0 but for rare values."""

    @staticmethod
    def forward(context, z):
        context.save_for_backward(z)
        return torch.from_numpy(z.detach().numpy().clip(min=5) - 5)

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0] > 5)


def through_a_view(z):
    buffer = torch.zeros(z.shape, dtype=z.dtype)
    buffer[:, 0].add_(z[:, 1])
    return z + buffer


def hooked(z):
    if z.requires_grad:
        z.register_hook(lambda gradient: gradient / 2)
    return z


NO_CLOSED_FORM = {
    "a hidden function": lambda: tokens(lambda z: z + Unseen.apply(z)),
    "a write through a view": lambda: tokens(through_a_view),
    "a hook": lambda: tokens(hooked),
    "an index by value": lambda: tokens(lambda z: z.gather(2, z.argsort(dim=2))),
    "a mean after a ReLU": lambda: pixels(lambda z: z.relu().mean((2, 3))),
    "a mean over units": lambda: tokens(lambda z: z.transpose(1, 2).mean(1), outputs=4),
}


@pytest.mark.parametrize("name", NO_CLOSED_FORM)
def test_a_step_that_cannot_be_followed_gives_no_wrong_number(name):
    model, x = NO_CLOSED_FORM[name]()
    model.head.weight.data[0] *= 5
    model.body.weight.data /= 100
    laplace = fitted(model, x, "regression", head(model), structure="diag")
    far = 1000 * x[:2]
    wanted = true_variances(laplace, model, far)
    module = laplace.to_module()
    assert not module.exportable
    assert_matches(module(far)["variance"], wanted)
    assert_matches(laplace.predict(far).variance, wanted)


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.head_2 = nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.head(hidden), self.head_2(hidden)


@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
def test_each_head_has_the_closed_form_of_its_own_layer(structure):
    model, x = TwoHeads().double(), torch.randn(6, 4).double()
    data = [(x, (torch.arange(6) % 3, torch.ones(6, 2)))]
    laplace = sl.fit(model, data, ("classification", "bernoulli"), head(model), structure=structure)
    module = laplace.to_module()
    assert module.exportable
    for index, answer in enumerate(module(x)):
        model.register_forward_hook(lambda _, __, both, index=index: both[index])
        wanted = true_variances(laplace, model, x)
        model._forward_hooks.clear()
        assert_matches(answer["variance"], wanted)
