"""Whole batches and frames beside heads, pairs, updates, modules and other devices."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch_geometric.data import Batch

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.problems import whole_batches as cases
from tests.helpers.problems.labelled import dense, normal
from tests.helpers.problems.whole_batches import built, case, molecules
from tests.helpers.second_device.backend import NO_FLOAT64, OTHER
from tests.helpers.second_device.comparing import assert_close
from tests.helpers.whole_batch_oracle import jacobian
from tests.helpers.zoo.case import Net


def test_heads_on_the_masked_nodes_of_a_graph():
    p = cases.nodes()
    graph, (J, f), rows = p.inputs, p.jacobian, torch.arange(9) < 4
    graph.y, graph.train_mask = {"kind": p.y % 2, "size": normal(9)}, rows
    likelihood = {"kind": "classification", "size": "regression"}
    output = {"kind": lambda f: f[:, :2], "size": lambda f: f[:, 2]}
    laplace = sl.fit(p.model, graph, likelihood, sl.Subnet.whole(p.model), output=output)
    wanted = oracle.ggn(J[rows, :2], f[rows, :2], "classification") + torch.eye(J.shape[2])
    wanted += oracle.ggn(J[rows, 2], f[rows, 2], "regression")
    oracle.assert_matches(laplace.precision(), wanted)
    variance = oracle.output_covariance(J[:, 2], wanted).flatten()
    oracle.assert_matches(laplace.predict(graph)["size"].variance, variance)


def test_a_mask_on_one_of_several_targets_is_not_lost():
    p = dense("regression", outputs=2)
    hidden, output = np.ma.array(p.y[:, 1], mask=np.arange(9) == 3), (lambda f: f[:, 0],) * 2
    with refused("masked"):
        p.fit((p.x, (p.y[:, 0], hidden)), likelihood=("regression",) * 2, output=output)


def test_preferences_between_graphs():
    p, second = case("graphs as an object"), Batch.from_data_list(molecules((2, 2, 6)))
    data, whole = [((p.inputs, second), torch.tensor([0, 1, 1]))], sl.Subnet.whole(p.model)
    laplace = sl.fit(p.model, data, "preference", whole, output=lambda f: f[:, 0])
    J, f = jacobian(p.model, lambda model: (model(second.clone()) - p.own_call(model))[:, 0])
    wanted = oracle.ggn(J, f, "bernoulli") + torch.eye(len(whole))
    oracle.assert_matches(laplace.precision(), wanted)
    variance = oracle.output_covariance(p.jacobian[0][:, 0], wanted).flatten()
    oracle.assert_matches(laplace.predict(p.inputs).variance.flatten(), variance)


def test_a_pairs_frames_have_one_order_of_columns():
    model, sides, y = built(nn.Linear, 2, 1), normal(2, 4, 2), torch.arange(4) % 2
    first, second = (pd.DataFrame(each.numpy(), columns=["a", "b"]) for each in sides)
    pairs = (first, second[["b", "a"]]), tuple(sides)
    found, wanted = (sl.fit(model, [(pair, y)], "preference") for pair in pairs)
    oracle.assert_matches(found.precision(), wanted.precision())
    oracle.assert_matches(found.predict(first[["b", "a"]]).mean.flatten(), model(sides[0])[:, 0])


def test_updates_without_labels_and_with_a_moved_mean():
    p = cases.nodes()
    laplace, (J, f) = p.fit(memory_limit=40_000), p.jacobian
    twice = 2 * p.precision() - torch.eye(J.shape[2])
    oracle.assert_matches(laplace.update(cases.path(9)).precision(), twice)
    gradient = torch.einsum("nc,ncs->s", torch.eye(3)[p.y] - f.softmax(dim=1), J)
    moved = laplace.update(p.inputs, move_mean=True)
    shift = moved._state.shift
    assert shift @ gradient > 0
    oracle.assert_matches(moved.predict(p.inputs).mean, f + J @ shift)


def test_two_arrays_in_an_update():
    p = dense("regression", outputs=5)
    laplace, twice = p.fit(), 2 * p.precision() - p.eye
    for data in (p.x, p.y), p.x.split(5), [p.x[:5].clone(), p.x[5:].clone()]:
        oracle.assert_matches(laplace.update(data).precision(), twice)
    with refused("two batches", r"\[\(x, y\)\]"):
        laplace.update([p.x, p.y])


@pytest.mark.parametrize(
    "name, subnet", [("graphs as an object", None), ("graphs as tensors", sl.select.LastLayer())]
)
def test_the_module_takes_what_the_model_does(name, subnet):
    p = case(name)
    laplace, arguments = p.fit(subnet=subnet), p.inputs if "tensors" in name else (p.inputs,)
    wanted = laplace.predict(p.inputs)
    for module in laplace.to_module(), copy.deepcopy(laplace.to_module(example=p.inputs)):
        found = module(*copy.deepcopy(arguments))
        for field in "variance", "probs", "novelty":
            oracle.assert_matches(found[field], getattr(wanted, field), 1e-6)


def test_half_precision():
    def run(self, x, adjacency):
        return adjacency @ self.last(adjacency @ self.first(x).tanh())

    model = built(lambda: Net(run, first=nn.Linear(3, 1), last=nn.Linear(1, 3)))
    inputs, whole = case("nodes with a matrix").inputs, sl.Subnet.whole(model)
    wanted = jacobian(model, lambda model: model(*inputs))[0]
    found = sl.jacobian(model.bfloat16(), whole, tuple(each.bfloat16() for each in inputs))[0]
    oracle.assert_matches(found, wanted, 0.03)


@pytest.mark.second_device
def test_other_devices():
    def run(self, x, adjacency, scale):
        return self.last(adjacency @ self.first(x * scale).relu())

    model = built(lambda: Net(run, first=nn.Linear(3, 4), last=nn.Linear(4, 3)))
    x, adjacency = (each.numpy() for each in case("nodes with a matrix").inputs)
    inputs, results = (pd.DataFrame(x), adjacency, sl.shared(x[0])), []
    for device, dtype in (
        ("cpu", torch.float64),
        (OTHER, torch.float64),
        (NO_FLOAT64, torch.float32),
    ):
        own = copy.deepcopy(model).to(dtype).to(device)
        with torch.device("meta"):
            laplace = sl.fit(own, (inputs, np.arange(9) % 3), "classification", structure="kron")
            results.append([laplace.precision(), laplace.predict(inputs).covariance])
    for found in results[1:]:
        assert_close(found, results[0], 1e-4)
