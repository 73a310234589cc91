"""The tangent kernel against J Jᵀ, whole and in chunks."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.labelled import convolutional, dense, problem
from tests.helpers.zoo.case import Net


def called_twice():
    return Net(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.Linear(3, 3))


PROBLEMS = {
    "some weights": lambda device: dense(device=device, examples=5),
    "whole layers": lambda device: dense(device=device, examples=5, size=None),
    "convolution": lambda device: convolutional(device=device, examples=5, size=None),
    "called twice": lambda device: problem(called_twice, (3,), "regression", device, examples=5),
    "sequence": lambda device: problem(
        lambda: nn.Linear(3, 2), (2, 3), "regression", device, examples=3
    ),
}


@pytest.mark.covering(2)
@pytest.mark.parametrize("memory_limit", [1, 10_000, 2**30])
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_gramian_in_chunks(device, name, memory_limit):
    p = PROBLEMS[name](device)
    J = p.jacobian[0]
    found = sl.gramian(p.model, p.indices, p.x, memory_limit=memory_limit)
    oracle.assert_matches(found, torch.inner(J, J))
    square = found.reshape(J[..., 0].numel(), -1)
    assert torch.equal(square, square.T)
    across = sl.gramian(p.model, p.indices, p.x[:2], p.x[1:], memory_limit=memory_limit)
    oracle.assert_matches(across, torch.inner(J[:2], J[1:]))


def test_many_rows_and_many_columns(device):
    p = problem(lambda: nn.Linear(30, 10), (30,), "regression", device, examples=30, size=290)
    J = p.jacobian[0]
    oracle.assert_matches(sl.gramian(p.model, p.indices, p.x), torch.inner(J, J))


def test_the_two_inputs_may_differ_in_length(device):
    p = PROBLEMS["sequence"](device)
    J = p.jacobian[0]
    found = sl.gramian(p.model, p.indices, p.x, p.x[:, :1])
    oracle.assert_matches(found, torch.inner(J, J[:, :1]))
