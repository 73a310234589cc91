"""What a plan saves, and what it must still notice."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.wide import wide_problem


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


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
