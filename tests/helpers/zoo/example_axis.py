"""Layers whose axis 0 is not the example, though each output depends on its own example alone."""

import torch
from torch import nn

from tests.helpers.zoo.case import BATCH, Net, case, head, inputs


@case()
def time_first_with_as_many_steps_as_examples():
    def run(self, x):
        return self.head(self.layer(x.transpose(0, 1)).tanh().cumsum(0).mean(0))

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(BATCH, 5)


@case()
def windows_folded_into_the_batch():
    def run(self, x):
        windows = self.layer(x.reshape(-1, 5)).tanh()
        return self.head(windows.reshape(len(x), 10))

    return Net(run, layer=nn.Linear(5, 5), head=head(10)), inputs(2, 5)


@case()
def windows_folded_window_first():
    def run(self, x):
        windows = self.layer(torch.cat(x.unbind(1))).tanh()
        return self.head(torch.cat(windows.chunk(2), dim=1))

    return Net(run, layer=nn.Linear(5, 5), head=head(10)), inputs(2, 5)


def _positions(shape):
    def run(self, x):
        steps = torch.arange(x.shape[1], device=x.device).reshape(shape)
        return self.head((self.layer(x) + self.positions(steps)).tanh().mean(1))

    model = Net(run, layer=nn.Linear(5, 5), positions=nn.Embedding(BATCH, 5), head=head())
    return model, inputs(BATCH, 5)


@case()
def positions_broadcast_over_the_batch():
    return _positions((1, -1))


@case()
def as_many_positions_as_examples():
    return _positions((-1,))


@case()
def examples_reversed_and_restored():
    def run(self, x):
        return self.head(self.layer(x.flip(0)).tanh().flip(0))

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case()
def examples_sorted_and_unsorted():
    """The first two examples are already in order, so a check on those alone sees nothing."""

    def run(self, x):
        order = x[:, 0].argsort()
        return self.head(self.layer(x[order]).tanh()[order.argsort()])

    x = inputs(5)
    x[:, 0] = torch.tensor([-1.0, -0.5, 1.0, 0.5])
    return Net(run, layer=nn.Linear(5, 5), head=head()), x


@case()
def mixture_of_experts():
    """The first two examples go to one expert, so a check on those alone misses the other."""

    def run(self, x):
        gates = self.gate(x).softmax(1)
        hidden = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where((x[:, 0] > 0) == bool(number))
            if len(rows):
                hidden = hidden.index_add(0, rows, gates[rows, number, None] * expert(x[rows]))
        return self.head(hidden.tanh())

    x = inputs(5)
    x[:, 0] = torch.tensor([-1.0, -0.5, 1.0, -0.2])
    experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
    return Net(run, gate=nn.Linear(5, 2), experts=experts, head=head()), x
