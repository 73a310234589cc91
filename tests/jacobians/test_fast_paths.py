"""What only large float32 batches reach: the CPU shortcuts, dead columns, and a reused plan."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import subnetlap as sl
from tests import oracle, state
from tests.zoo import randomise_norms


class Wide(nn.Module):
    """Maps that shrink below the kernel, under a choice of what follows the first layers."""

    def __init__(self, middle, **options):
        super().__init__()
        self.middle = middle
        self.first = nn.Sequential(nn.Conv2d(2, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.Tanh())
        self.second = nn.Sequential(nn.Conv2d(32, 32, 3, **options), nn.BatchNorm2d(32), nn.Tanh())
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.middle(self, self.first(x)).mean(dim=(2, 3)))


MIDDLES = {
    "plain": lambda model, h: model.second(h),
    "in_place": lambda model, h: model.second[0](h).mul_(2).tanh_(),
    "view": lambda model, h: model.second(h.view(len(h), -1).view(h.shape)),
    "checkpoint": lambda model, h: checkpoint(model.second, h, use_reentrant=False),
}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


def wide_problem(middle="plain", size=(5, 6), **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Wide(MIDDLES[middle], **options)
        randomise_norms(model)
        return model, torch.randn(600, 2, *size)


@pytest.mark.parametrize(
    "middle, size, options",
    [
        *((middle, (5, 6), {"padding": 1}) for middle in MIDDLES),
        ("plain", (5, 6), {"padding": (2, 1), "stride": (2, 1), "bias": False}),
        ("plain", (3, 7), {"padding": 2, "dilation": 2}),
        ("plain", (5, 6), {"padding": 1, "groups": 4}),
        ("plain", (5, 6), {"padding": "same"}),
        ("plain", (8, 8), {"padding": 1, "padding_mode": "reflect"}),
    ],
)
def test_shortcuts_change_no_jacobian(middle, size, options):
    model, x = wide_problem(middle, size, **options)
    for selector in sl.select.LayerWise(400), sl.select.Named("first"):
        subnet = selector(model)
        with state.unchanged(model), Calls() as calls:
            J, f = sl.jacobian(model, subnet, x)
        assert "addcmul" in calls.names or middle != "plain", "the shortcuts were not reached"
        wanted = oracle.jacobian(model, x[-3:], subnet.indices)
        oracle.assert_matches(J[-3:], wanted[0], 1e-5)
        oracle.assert_matches(f[-3:], wanted[1], 1e-5)


def test_columns_that_are_zero_for_most_examples_still_count():
    generator = torch.Generator().manual_seed(0)
    model = nn.Linear(500, 1, bias=False).double()
    x = torch.randn(700, 500, dtype=torch.float64, generator=generator)
    x[:, torch.arange(500) % 5 != 0] = 0
    x[333, 7], x[1, 499] = -2.0, 3.0
    laplace = sl.fit(model, [(x, x[:, 0])], "regression", sl.Subnet.whole(model), structure="full")
    oracle.assert_matches(laplace.precision(), x.T @ x + torch.eye(500))


def test_a_plan_serves_later_calls_with_the_current_weights():
    model, x = wide_problem(padding=1)
    model, x = model.double(), x[:8].double()
    subnet = sl.select.LayerWise(60)(model)
    plan = sl.plan(model, subnet, x)
    with torch.no_grad():
        model.first[0].weight.mul_(1.5)
    J, _ = oracle.jacobian(model, x, subnet.indices)
    oracle.assert_matches(sl.jacobian(model, subnet, x, plan)[0], J)
    with Calls() as calls:
        sl.jacobian(model, subnet, x, plan)
    assert calls.names.count("conv2d") == 2, "one forward pass, and no trials"
    kernel = sl.gramian(model, subnet.indices, x, engine=plan)
    oracle.assert_matches(kernel, torch.tensordot(J, J, dims=([-1], [-1])))
    with pytest.raises(sl.SubnetlapError, match="another model or subnet"):
        sl.jacobian(model, [0, 1], x, plan)


def test_a_fit_waits_for_the_device_no_more_with_more_classes():
    def waits(classes):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, classes))
        data = [(torch.randn(20, 4), torch.zeros(20, dtype=torch.long))]
        with Calls() as calls:
            sl.fit(model, data, "classification", sl.select.Named("0"), structure="full")
        return sum(name in ("__bool__", "__float__", "item", "tolist") for name in calls.names)

    assert 0 < waits(3) == waits(12)


def test_time_first_rows_are_caught_when_the_sequences_grow():
    class Flattened(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 2)

        def forward(self, x):
            rows = self.layer(x.transpose(0, 1).contiguous().view(-1, 3)).tanh()
            return rows.view(x.shape[1], len(x), 2).sum(dim=0)

    model = Flattened().double()
    inputs = [torch.randn(6, steps, 3, dtype=torch.float64) for steps in (1, 4)]
    data = [(x, torch.zeros(6, 2)) for x in inputs]
    laplace = sl.fit(model, data, "regression", sl.Subnet.whole(model), structure="full")
    parts = [oracle.ggn(*oracle.jacobian(model, x, torch.arange(8)), "regression") for x in inputs]
    oracle.assert_matches(laplace.precision(), sum(parts) + torch.eye(8))


def test_a_loaded_posterior_prints_its_empty_plan(tmp_path):
    model, x = nn.Linear(3, 2), torch.ones(4, 3).cumsum(0)
    sl.fit(model, [(x, x[:, :2])], "regression", [0, 1]).save(tmp_path / "posterior")
    assert repr(sl.load(tmp_path / "posterior", model).plan) == "Plan: tensor, engine, reason"
