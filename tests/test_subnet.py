"""Which weights a Subnet stands for, and in which order."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, jacrev

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.labelled import convolutional, dense
from tests.helpers.state import unchanged

INDICES = [40, 3, 56, 0, 31, 29, 30]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 56), min_size=1, unique=True))
def test_split_and_combine_follow_the_order_given(device, indices):
    model = dense(device=device).model
    subnet = sl.Subnet.from_indices(model, indices)
    theta, rest = subnet.split(model)
    assert subnet.indices.tolist() == indices
    assert len(subnet) == sum(subnet.counts.values()) == len(indices)
    assert torch.equal(theta.cpu(), oracle.weights(model, indices))

    expected = oracle.weights(model, range(57))
    expected[indices] = 100 + torch.arange(len(indices), dtype=torch.float64)
    with unchanged(model):
        combined = subnet.combine(expected[indices].to(device), rest)
    assert torch.equal(torch.cat([each.flatten() for each in combined.values()]).cpu(), expected)


@pytest.mark.parametrize(
    "convert",
    [list, tuple, np.array, lambda i: np.array(i, np.uint8), lambda i: torch.tensor(i).int()],
    ids=["list", "tuple", "array", "uint8", "int32"],
)
def test_every_form_of_indices_gives_the_same_subnet(convert):
    subnet = sl.Subnet.from_indices(dense().model, convert(INDICES))
    assert subnet.indices.dtype == torch.int64
    assert subnet.indices.tolist() == INDICES


def test_a_mask_selects_in_ascending_order(device):
    model, mask = dense().model, torch.zeros(57, dtype=torch.bool)
    mask[INDICES] = True
    for form in mask.to(device), mask.numpy(), mask.tolist():
        assert sl.Subnet.from_indices(model, form).indices.tolist() == sorted(INDICES)


@pytest.mark.parametrize("indices", [INDICES, sorted(INDICES)])
def test_no_later_edit_of_the_indices_reaches_the_subnet(device, indices):
    mine = torch.tensor(indices, device=device)
    subnet = sl.Subnet.from_indices(dense().model, mine)
    mine.zero_()
    subnet.indices.zero_()
    assert subnet.indices.tolist() == indices


def test_theta_is_a_copy():
    model = nn.Linear(3, 2, bias=False)
    with unchanged(model):
        sl.Subnet.whole(model).split(model)[0].zero_()


def test_frozen_tensors_count_like_any_other():
    model = dense().model
    model[0].requires_grad_(False)
    theta, _ = sl.Subnet.from_indices(model, INDICES).split(model)
    assert torch.equal(theta, oracle.weights(model, INDICES))


def test_channels_last_weights_are_counted_in_logical_order():
    model = nn.Conv2d(3, 2, 2).double().to(memory_format=torch.channels_last)
    theta, _ = sl.Subnet.from_indices(model, [1, 4, 13]).split(model)
    assert torch.equal(theta, model.weight[[0, 0, 1], [0, 1, 0], 0, [1, 0, 1]])


def test_a_shared_weight_is_counted_once():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    assert sl.Subnet.whole(model).counts == {"0.weight": 9, "0.bias": 3, "1.bias": 3}


def test_combine_is_differentiable_in_theta(device):
    p = convolutional(device=device)
    subnet = sl.Subnet.from_indices(p.model, p.indices)
    theta, rest = subnet.split(p.model)
    J = jacrev(lambda t: functional_call(p.model, subnet.combine(t, rest), p.x))(theta)
    oracle.assert_matches(J, p.jacobian[0])


def test_counts_and_repr_name_the_selected_tensors():
    subnet = sl.Subnet.from_indices(dense().model, [0, 3, 29, 56])
    assert subnet.counts == {"0.weight": 3, "2.bias": 1}
    assert "4 of 57" in repr(subnet)
    assert "3 of 30" in repr(subnet)
    assert "2.weight" not in repr(subnet)


def test_subnets_are_equal_when_weights_and_order_are():
    model = dense().model
    whole, listed = sl.Subnet.whole(model), sl.Subnet.from_indices(model, range(57))
    assert whole == listed
    assert hash(whole) == hash(listed)
    assert whole != sl.Subnet.from_indices(model, range(56, -1, -1))


def test_another_architecture_and_a_wrong_theta_are_refused():
    model = dense().model
    subnet = sl.Subnet.from_indices(model, INDICES)
    with pytest.raises(sl.SubnetlapError, match="other parameter shapes"):
        subnet.split(dense(outputs=4).model)
    with pytest.raises(sl.SubnetlapError, match=r"shape \(7,\)"):
        subnet.combine(torch.zeros(8), subnet.split(model)[1])
