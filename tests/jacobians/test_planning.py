"""A plan never changes. A chunk that it does not suit gives a failure, which leads to a new one."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from subnetlap.jacobians.differentiator import Differentiator
from subnetlap.jacobians.front import one_batch
from subnetlap.jacobians.guarded import GuardedPass, run_guarded
from subnetlap.jacobians.planning.failures import EngineFailed, ModelBranches, OutOfMemory
from subnetlap.jacobians.planning.sizes import RowRequest

REQUEST = RowRequest(2)


class Surprising(nn.Module):
    """A plain layer for up to four examples, and something else for more."""

    def __init__(self, surprise):
        super().__init__()
        self.layer, self.surprise = nn.Linear(3, 2, bias=False), surprise

    def forward(self, x):
        return self.layer(x) if len(x) <= 4 else self.surprise(self.layer, x)


def differentiator_of(model):
    return Differentiator.of(model, sl.Subnet.whole(model), "auto", 2**30)


def run(session, plan, batch):
    return run_guarded(session.planner, plan, batch)


def batch_of(examples):
    return one_batch(torch.arange(3.0 * examples).reshape(examples, 3).sin())


@pytest.mark.parametrize(
    "surprise, reason",
    [
        (lambda layer, x: torch.einsum("bi,oi->bo", x, layer.weight), "no rule covers"),
        (lambda layer, x: layer(x.flip(0)).flip(0), "not the example"),
    ],
    ids=["coverage", "attribution"],
)
def test_a_failed_guard_changes_nothing_until_its_failure_is_applied(surprise, reason):
    differentiator, batch = differentiator_of(Surprising(surprise)), batch_of(6)
    with differentiator.open() as session:
        plan = session.planner.plan(batch, REQUEST)
        shown = differentiator.plan
        failure = run(session, plan, batch)
        assert isinstance(failure, EngineFailed) and reason in failure.faults[0]
        assert list(session.planner.plan(batch, REQUEST).parts_by_engine) == ["layerwise"]
        revised = session.planner.plan_again(batch, REQUEST, failure)
        assert isinstance(run(session, revised, batch), GuardedPass)
    assert list(plan.parts_by_engine) == ["layerwise"]
    assert shown.engines == {"layer.weight": "layerwise"}
    assert differentiator.plan.engines == {"layer.weight": "functional"}


@pytest.mark.parametrize(
    "failure, examples",
    [(lambda batch: ModelBranches(batch.form), 1), (lambda _: OutOfMemory(6, 2), 3)],
    ids=["branches", "memory"],
)
def test_a_failure_makes_the_next_plan_smaller(failure, examples):
    batch = batch_of(6)
    with differentiator_of(nn.Linear(3, 2)).open() as session:
        plan = session.planner.plan(batch, REQUEST)
        revised = session.planner.plan_again(batch, REQUEST, failure(batch))
    assert (plan.sizes.examples, plan.profile.branches) == (6, False)
    assert revised.sizes.examples <= examples
