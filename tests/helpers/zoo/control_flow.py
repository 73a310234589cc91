"""Models that only plain autograd can follow."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers.zoo.case import Net, case, head, inputs


@case()
def non_reentrant_checkpoint():
    """Backward runs the block again, and with it any hook."""

    def run(self, x):
        return self.head(checkpoint(self.block, self.first(x), use_reentrant=False))

    block = nn.Sequential(nn.Tanh(), nn.Linear(5, 5), nn.Tanh())
    return Net(run, first=nn.Linear(5, 5), block=block, head=head()), inputs(5)


def _branch(keys):
    """An `if` on a sum over the batch. The truth is the branch that each example takes alone."""

    def run(self, x):
        hidden = self.layer(x)
        if x[:, 0].sum() > 0:
            return self.head(hidden.tanh())
        return self.head(hidden.cos())

    x = inputs(5)
    x[:, 0] = torch.tensor(keys)
    return Net(run, layer=nn.Linear(5, 5), head=head()), x


@case()
def data_dependent_if():
    return _branch([1.0, 0.5, 2.0, 0.3])


@case()
def batch_wide_if_overrules_the_first_example():
    return _branch([-0.5, 1.0, 2.0, 0.3])


@case()
def batch_wide_if_overrules_a_middle_example():
    return _branch([1.0, 2.0, -0.5, 0.3])


@case()
def data_dependent_number_of_calls():
    def run(self, x):
        outputs = []
        for row in x.split(1):
            for _ in range(1 + int(row[0, 0] > 0)):
                row = self.layer(row).tanh()
            outputs.append(row)
        return self.head(torch.cat(outputs))

    x = inputs(5)
    x[:, 0] = torch.tensor([1.0, -1.0, 0.5, -0.5])
    return Net(run, layer=nn.Linear(5, 5), head=head()), x


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class SineThroughNumpy(Sine):
    @staticmethod
    def backward(ctx, grad):
        return grad.new_tensor(grad.detach().cpu().numpy()) * ctx.saved_tensors[0].cos()


def _custom(function):
    def run(self, x):
        return self.head(function.apply(self.layer(x)))

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case()
def function_without_setup_context():
    return _custom(Sine)


@case()
def function_whose_backward_cannot_be_batched():
    return _custom(SineThroughNumpy)
