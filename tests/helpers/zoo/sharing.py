"""Parameters that are used more often, less often or elsewhere than their module is called."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers.zoo.case import BATCH, Net, case, head, inputs, with_head


@case()
def module_called_twice():
    def run(self, x):
        return self.head(self.layer(self.layer(x).tanh()).tanh())

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case()
def module_called_on_two_shapes():
    def run(self, x):
        return self.head(self.conv(x).tanh().mean(2) * self.conv(x[..., ::2]).sum(2))

    return Net(run, conv=nn.Conv1d(2, 5, 2), head=head()), inputs(2, 6)


@case()
def weight_shared_by_two_modules():
    first, second = nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight
    return with_head(inputs(5), first, nn.Tanh(), second)


@case(per_tensor=15)
def embedding_tied_to_head():
    table, output = nn.Embedding(5, 3), nn.Linear(3, 5)
    output.weight = table.weight
    return nn.Sequential(table, nn.Tanh(), output), torch.randint(5, (BATCH, 2))


@case()
def module_registered_twice():
    layer = nn.Linear(5, 5)
    return with_head(inputs(5), layer, nn.Tanh(), layer)


@case()
def module_never_called():
    def run(self, x):
        return self.head(self.layer(x).tanh())

    return Net(run, layer=nn.Linear(5, 5), unused=nn.Linear(5, 5), head=head()), inputs(5)


@case()
def one_call_discarded_and_one_detached():
    def run(self, x):
        self.layer(x.flip(1))
        return self.head(self.layer(x).tanh() * self.layer(2 * x).detach())

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case()
def functional_linear_on_a_module_weight():
    def run(self, x):
        return self.head(F.linear(x, self.layer.weight, self.layer.bias).tanh())

    return Net(run, layer=nn.Linear(5, 5), head=head()), inputs(5)


@case()
def weight_used_inside_and_outside_its_module():
    """The hook fires, but sees one use of two."""

    def run(self, x):
        return self.head((self.layer(x).tanh() @ self.layer.weight).tanh())

    return Net(run, layer=nn.Linear(5, 6), head=head()), inputs(5)


@case()
def bare_parameters():
    def run(self, x):
        return self.head((x @ self.matrix).tanh()) * self.scale

    matrix, scale = nn.Parameter(torch.randn(5, 5) / 2), nn.Parameter(torch.tensor(1.3))
    return Net(run, matrix=matrix, scale=scale, head=head()), inputs(5)


@case()
def parameter_also_in_a_plain_list():
    """Swapping the module's attribute, as `functional_call` does, misses the second use."""

    def run(self, x):
        return self.head((self.layer(x).tanh() @ self.kept[0]).tanh())

    layer = nn.Linear(5, 5)
    return Net(run, layer=layer, kept=[layer.weight], head=head()), inputs(5)
