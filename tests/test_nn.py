import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import subnetlap as sl
from subnetlap.nn import SpatialAvgGroupLinear, repeated_dot
from tests.helpers import oracle

ENGINES = ["auto", "layerwise", "functional", "forward", "loop"]
BATCH, POSITIONS, GROUPS, CHANNELS, OUT = 2, 4, 3, 2, 5
CHECKS = {"check_forward_ad": True, "check_batched_grad": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def arguments(positions=POSITIONS, groups=GROUPS):
    return normal(BATCH, positions, groups, CHANNELS), normal(OUT, groups * CHANNELS), normal(OUT)


def layer_function(local, groups=GROUPS):
    layer = SpatialAvgGroupLinear(groups, CHANNELS, OUT, local=local)
    return lambda x, weight, bias: functional_call(layer, {"weight": weight, "bias": bias}, x)


def layer_reference(x, weight, bias, local):
    def true(x):
        pooled = x.sum(dim=1).flatten(1) / x.shape[1]
        return (pooled @ weight.T + bias)[:, None, None].repeat(1, *x.shape[1:3], 1)

    if not local:
        return true(x)
    blocks = weight.detach().reshape(OUT, -1, CHANNELS)
    return true(x.detach()) + torch.einsum("bpgc,ogc->bpgo", x - x.detach(), blocks) / x.shape[1]


@pytest.mark.parametrize("local", [False, True])
def test_outputs_repeat_without_a_copy_and_are_multiplied_once(local):
    y, matrix = layer_function(local)(*arguments()), normal(OUT, 7)
    with FlopCounterMode(display=False) as counter:
        product = repeated_dot(y.detach(), matrix.detach(), local=local)
    assert y.stride()[1:3] == product.stride()[1:3] == (0, 0)
    assert counter.get_total_flops() == 2 * BATCH * OUT * 7
    assert_close(product, y @ matrix)


def test_true_rules_pass_gradcheck_in_both_modes():
    def expanded(row, matrix):
        return repeated_dot(row.expand(BATCH, POSITIONS, GROUPS, OUT), matrix)

    for function, inputs in [
        (layer_function(False), arguments()),
        (expanded, (normal(BATCH, 1, 1, OUT), normal(OUT, 2))),
        (repeated_dot, (normal(BATCH, 2, 2, OUT), normal(OUT, 2))),
    ]:
        assert torch.autograd.gradcheck(function, inputs, **CHECKS)
        assert torch.autograd.gradgradcheck(
            function, inputs, check_fwd_over_rev=True, fast_mode=True
        )


def test_a_local_layers_own_weights_pass_gradcheck():
    (x, *weights), layer = arguments(), layer_function(True)
    assert torch.autograd.gradcheck(lambda *w: layer(x.detach(), *w), weights, **CHECKS)


@pytest.mark.parametrize("sizes", [(POSITIONS, GROUPS), (1, 1)])
@pytest.mark.parametrize("local_dot", [False, True])
@pytest.mark.parametrize("local", [False, True])
def test_transforms_match_a_stop_gradient_formulation(local, local_dot, sizes):
    layer, inputs = layer_function(local, sizes[1]), (*arguments(*sizes), normal(OUT, 3))

    def ours(x, weight, bias, matrix):
        return repeated_dot(layer(x, weight, bias), matrix, local=local_dot).sin()

    def reference(x, weight, bias, matrix):
        matrix = matrix.detach() if local_dot else matrix
        return (layer_reference(x, weight, bias, local) @ matrix).sin()

    def each_example(function):
        return lambda x, *rest: vmap(lambda one: function(one[None], *rest)[0])(x)

    everything = (0, 1, 2, 3)
    expected = torch.autograd.functional.jacobian(reference, inputs)
    slopes = torch.autograd.grad(reference(*inputs).sum(), inputs, materialize_grads=True)
    assert_close(torch.autograd.grad(ours(*inputs).sum(), inputs), slopes)
    for function in (ours, each_example(ours)):
        assert_close(function(*inputs), reference(*inputs))
        assert_close(jacrev(function, everything)(*inputs), expected)
        assert_close(jacfwd(function, everything)(*inputs), expected)
    for alone in everything:
        assert_close(jacfwd(ours, alone)(*inputs), expected[alone])
    per_example = vmap(grad(lambda one: ours(one[None], *inputs[1:]).sum()))(inputs[0])
    assert_close(per_example, slopes[0])


class Net(nn.Module):
    def __init__(self, local):
        super().__init__()
        self.before = nn.Linear(CHANNELS, CHANNELS)
        self.layer = SpatialAvgGroupLinear(GROUPS, CHANNELS, OUT, local=local)
        self.matrix = nn.Parameter(torch.randn(OUT, 2))
        self.after = nn.Linear(2, 2)
        self.double()

    def forward(self, x):
        y = self.layer(self.before(x).tanh())
        y = repeated_dot(y, self.matrix.tanh(), local=self.layer.local)
        return self.after((y * x).tanh().mean(dim=(1, 2)))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("local", [False, True])
def test_selectable_weights_get_true_jacobians_on_every_engine(local, engine):
    model, x = Net(local), normal(3, POSITIONS, GROUPS, CHANNELS).detach()
    names = ["layer", "after"] if local else ["before", "layer", "after"]
    indices = sl.select.Named(*names)(model).indices[::2].flip(0)
    found = sl.jacobian(model, indices, x, engine)[0]
    model.layer.local = False
    oracle.assert_matches(found, oracle.jacobian(model, x, indices)[0])


def test_the_layer_is_layerwise_through_its_registered_rule(monkeypatch):
    from subnetlap.jacobians.engines.rules.registry import LAYER_RULES

    rule, served = LAYER_RULES[SpatialAvgGroupLinear], set()
    spy = lambda layer, name, *rest: served.add(name) or rule(layer, name, *rest)  # noqa: E731
    monkeypatch.setitem(LAYER_RULES, SpatialAvgGroupLinear, spy)
    model, x = Net(True), normal(3, POSITIONS, GROUPS, CHANNELS)
    plan = sl.plan(model, sl.select.Named("layer")(model), x)
    assert set(plan.engines.values()) == {"layerwise"}
    assert served == {"weight", "bias"}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "reason"), [("before", "upstream"), ("matrix", "constant")])
def test_weights_that_would_get_a_surrogate_are_refused(name, reason, engine):
    model, x = Net(True), normal(3, POSITIONS, GROUPS, CHANNELS).detach()
    with pytest.raises(sl.UnsupportedModelError, match=reason):
        sl.fit(model, [(x, [0, 1, 0])], "classification", sl.select.Named(name), engine=engine)


def test_wrong_shapes_are_refused():
    with pytest.raises(sl.SubnetlapError, match="positions, 3, 2"):
        SpatialAvgGroupLinear(3, 2, 4)(torch.zeros(1, 4, 2, 3))
    with pytest.raises(sl.SubnetlapError, match=r"\(D, K\)"):
        repeated_dot(torch.zeros(1, 4, 2, 3), torch.zeros(2, 3))
