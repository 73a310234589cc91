import copy

import pytest
import torch
from laplace import DiagLaplace
from laplace.utils import subnetmask

import subnetlap as sl
from tests.helpers.problems.laplace_torch import conv_net, inputs, loader
from tests.helpers.state import assert_unchanged, snapshot

MASKS = {
    "RandomSubnetMask": lambda model: [9],
    "LargestMagnitudeSubnetMask": lambda model: [9],
    "LargestVarianceDiagLaplaceSubnetMask": lambda model: [9, DiagLaplace(model, "classification")],
    "LargestVarianceSWAGSubnetMask": lambda model: [9, "classification", 3],
    "ParamNameSubnetMask": lambda model: [["0.bias", "5.weight"]],
    "ModuleNameSubnetMask": lambda model: [["3"]],
    "LastLayerSubnetMask": lambda model: [],
}


@pytest.mark.parametrize("form", [lambda data: data, list], ids=["loader", "list"])
@pytest.mark.parametrize("name", sorted(set(subnetmask.__all__) - {"SubnetMask"}))
def test_each_mask_selects_what_it_would_there_and_leaves_the_model_alone(name, form):
    torch.manual_seed(0)
    model, data = conv_net().requires_grad_(), loader(inputs(), torch.randint(3, (7,)))
    model(inputs()).sum().backward()
    ours, theirs = (
        getattr(subnetmask, name)(each, *MASKS[name](each))
        for each in (model, copy.deepcopy(model))
    )
    before = snapshot(model)
    with torch.random.fork_rng([]):  # the random mask is seeded by the global generator
        subnet = sl.fit(model, form(data), "classification", subnet=ours).subnet
    assert_unchanged(model, before)
    assert torch.equal(subnet.indices, theirs.select(data))


def test_a_mask_that_has_selected_keeps_its_indices_whatever_is_frozen():
    torch.manual_seed(0)
    model, data = conv_net(), loader(inputs(), torch.randint(3, (7,)))
    mask = subnetmask.ModuleNameSubnetMask(model, ["3"])
    mask.select()
    assert sl.fit(model, data, "classification", mask).subnet.counts == {
        "3.weight": 36,
        "3.bias": 4,
    }
    with pytest.raises(sl.SubnetlapError, match="made for a model with 70"):
        sl.fit(conv_net(4), data, "classification", mask)
