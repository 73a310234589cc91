"""Tensors that change after a hook has seen them."""

import torch
from torch import nn

from tests.helpers.zoo.case import Case, Net, case, head, inputs, with_head


def _relu(*shape):
    return with_head(inputs(*shape), nn.Linear(5, 6), nn.ReLU(inplace=True))


def _residual(*shape):
    def run(self, x):
        skip = self.first(x).tanh()
        hidden = self.second(skip)
        hidden += skip
        hidden *= 1.5
        return hidden

    return with_head(inputs(*shape), Net(run, first=nn.Linear(5, 5), second=nn.Linear(5, 5)))


VARIANTS = [
    Case("in_place_relu_2d", lambda: _relu(5)),
    Case("in_place_relu_3d", lambda: _relu(2, 5)),
    Case("in_place_add_2d", lambda: _residual(5)),
    Case("in_place_add_3d", lambda: _residual(2, 5)),
]


@case()
def in_place_relu_after_conv_and_norm():
    layers = nn.Conv2d(2, 3, 2), nn.ReLU(True), nn.BatchNorm2d(3), nn.ReLU(True)
    return with_head(inputs(2, 3, 4), *layers)


@case()
def input_changed_in_place_later():
    """Autograd allows the change, as the padded convolution saved a copy of its input."""

    def run(self, x):
        hidden = self.first(x)
        hidden += self.second(hidden).tanh()
        return hidden

    second = nn.Conv1d(3, 3, 3, padding=1, padding_mode="circular")
    return with_head(inputs(2, 5), Net(run, first=nn.Conv1d(2, 3, 1), second=second))


@case()
def linear_input_changed_in_place_later():
    """Autograd allows the change, as Linear saved a contiguous copy of the transposed input."""

    def run(self, x):
        hidden = self.first(x).transpose(1, 3)
        output = self.second(hidden)
        return output + hidden.mul_(2)

    return with_head(inputs(5, 2, 3), Net(run, first=nn.Linear(3, 3), second=nn.Linear(5, 5)))


@case()
def buffer_changed_in_forward():
    """The outputs ignore both buffers, but the user must get them back as they were."""

    def run(self, x):
        self.calls += 1
        hidden = self.layer(x).tanh()
        self.last_mean = hidden.detach().mean(0)
        return self.head(hidden)

    model = Net(run, layer=nn.Linear(5, 5), head=head())
    model.register_buffer("calls", torch.tensor(0))
    model.register_buffer("last_mean", torch.zeros(5))
    return model, inputs(5)
