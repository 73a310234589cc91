"""The same functions in other states: frozen, other dtypes, other memory formats."""

import torch
from torch import nn

from tests.helpers.zoo.case import ENGINES, Case, Net, case, head, inputs, mlp, with_head


def _frozen(*prefixes):
    model = mlp()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(prefixes))
    return model, inputs(5)


def _conv_net():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, (2, 3))
    return with_head(inputs(3, 4, 5), *layers)


def _channels_last(model, x):
    return model.to(memory_format=torch.channels_last)


def _autocast(device):
    return torch.autocast(device.type, torch.bfloat16)


VARIANTS = [
    Case("frozen_before_the_selection", lambda: _frozen("0."), engines=ENGINES, skip=("0.",)),
    Case("frozen_among_the_selection", lambda: _frozen("2."), engines=ENGINES, skip=("2.",)),
    Case("frozen_inside_the_selection", lambda: _frozen("0.weight", "2."), engines=ENGINES),
    Case("wholly_frozen", lambda: _frozen(""), engines=ENGINES),
    Case("channels_last_weights", _conv_net, engines=ENGINES, finish=_channels_last),
    Case("float64", _conv_net, torch.float64, ENGINES),
    Case("float32", _conv_net, torch.float32, ENGINES),
    Case("float16", _conv_net, torch.float16, ENGINES),
    Case("bfloat16", _conv_net, torch.bfloat16, ENGINES),
    Case("callers_autocast", _conv_net, torch.float32, ENGINES, context=_autocast),
]


@case(engines=ENGINES)
def channels_last_inputs():
    model, x = _conv_net()
    return model, x.contiguous(memory_format=torch.channels_last)


@case(engines=ENGINES)
def mixed_modes_and_leftover_gradients():
    """`model.train()` afterwards, or `zero_grad`, would not restore this state."""
    model, x = _conv_net()
    model[1].eval()
    model(x).sum().backward()
    return model, x


def quantised_net():
    """A network whose first parameter, `codes`, holds int8 weights."""

    def run(self, x):
        return self.head((self.layer(x) @ self.codes.to(x.dtype) / 128).tanh())

    codes = nn.Parameter(torch.randint(-127, 128, (5, 5), dtype=torch.int8), requires_grad=False)
    return Net(run, codes=codes, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case(skip=("codes",))
def quantised_weights_outside_the_selection():
    return quantised_net()
