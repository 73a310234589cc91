"""Each route to J·v against float64 autograd, and which of them a session picks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.jacobians.differentiator import Differentiator
from subnetlap.jacobians.front import one_batch
from subnetlap.jacobians.jvp import Route
from subnetlap.jacobians.session import Session
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.problems.posterior import normal, seeded
from tests.helpers.zoo.case import Net

INDICES = torch.tensor([2, 7, *range(12, 31), 0])  # out of order, with whole and cut tensors


class Cube(torch.autograd.Function):
    """It has no forward-mode formula, but its backward pass is differentiable."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


class HiddenCube(Cube):
    @staticmethod
    def backward(ctx, cotangent):
        return Cube.backward(ctx, cotangent.detach())


def problem(activation=torch.tanh, count=2):
    def run(self, x):
        return self.last(activation(self.first(x)))

    model = seeded(Net(run, first=nn.Linear(3, 4), last=nn.Linear(4, 3)), 0.5)
    x, offsets = normal(5, 2, 3), normal(count, len(INDICES))
    wanted = torch.einsum("bpws,ns->nbpw", oracle.jacobian(model, x, INDICES)[0], offsets)
    return Differentiator.of(model, INDICES, "auto", 2**30), one_batch(x), offsets, wanted


@pytest.fixture
def routes(monkeypatch):
    """Those that gave a result."""
    ran, jvp = set(), Session.jvp

    def recorded(self, batch, offsets, route=None):
        changes = jvp(self, batch, offsets, route)
        ran.update({route} - {None})
        return changes

    monkeypatch.setattr(Session, "jvp", recorded)
    return ran


@pytest.mark.parametrize("route", Route)
def test_each_route_matches_autograd(route):
    differentiator, batch, offsets, wanted = problem()
    with differentiator.open() as session:
        changes = session.jvp(batch, offsets, route)
    assert not changes.requires_grad
    oracle.assert_matches(changes, wanted)


@pytest.mark.parametrize(
    "activation, count, route",
    [
        (torch.tanh, 1, Route.FORWARD_MODE),
        (torch.tanh, 5, Route.FORWARD_MODE),
        (torch.tanh, 6, Route.ROWS),
        (Cube.apply, 1, Route.ROWS),
    ],
)
def test_a_session_takes_the_fewest_passes_that_work(activation, count, route, routes):
    differentiator, batch, offsets, wanted = problem(activation, count)
    with differentiator.open() as session:
        oracle.assert_matches(session.jvp(batch, offsets), wanted)
    assert routes == {route}


@pytest.mark.parametrize(
    "activation, route", [(torch.tanh, Route.FORWARD_MODE), (Cube.apply, Route.TWO_BACKWARD_PASSES)]
)
def test_a_caller_may_rule_rows_out(activation, route):
    differentiator, batch, offsets, wanted = problem(activation, count=9)
    with differentiator.open() as session:
        assert session.jvp_route(batch, len(offsets), allow_rows=False) is route
        oracle.assert_matches(session.jvp(batch, offsets, route), wanted)


def test_rows_stand_in_for_a_batch_that_forward_mode_cannot_trace(routes):
    differentiator, batch, offsets, wanted = problem(
        lambda h: Cube.apply(h) if h[2:].numel() else h**3
    )
    with differentiator.open() as session:
        assert session.jvp_route(batch, len(offsets)) is Route.FORWARD_MODE
        oracle.assert_matches(session.jvp(batch, offsets), wanted)
    assert routes == {Route.ROWS}


def test_a_backward_pass_that_hides_from_autograd_is_refused():
    differentiator, batch, offsets, _ = problem(HiddenCube.apply)
    with differentiator.open() as session, refused("neither", error=sl.UnsupportedModelError):
        session.jvp(batch, offsets, Route.TWO_BACKWARD_PASSES)


def test_a_layer_can_be_substituted():
    def first_class(inputs, weight, bias):
        return F.linear(inputs, weight[:1], bias[:1])

    def substitute(func, args, kwargs):
        return first_class if func is F.linear and len(args[1]) == 3 else func

    differentiator, batch, offsets, wanted = problem()
    with differentiator.open() as session:
        outputs, changes = session.outputs_and_jvp(batch, offsets, substitute)
    oracle.assert_matches(outputs, differentiator.model(*batch.tensors)[..., :1])
    oracle.assert_matches(changes, wanted[..., :1])
