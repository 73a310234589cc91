"""Small float64 problems whose batches cannot be cut."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv, global_mean_pool

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.problems.labelled import normal
from tests.helpers.whole_batch_oracle import jacobian
from tests.helpers.zoo import randomise_norms, seeded
from tests.helpers.zoo.case import Net


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = GCNConv(3, 4), nn.BatchNorm1d(4), SAGEConv(4, 3)
        self.head = nn.Linear(3, 3)

    def forward(self, x, edge_index, batch):
        hidden = self.second(self.norm(self.first(x, edge_index)).tanh(), edge_index).tanh()
        return self.head(global_mean_pool(hidden, batch))


class TakesTheGraph(GraphClassifier):
    def forward(self, data):
        data.x = 2 * data.x  # as models do; the user's graph must not see it
        return super().forward(data.x, data.edge_index, data.batch)


class NodeClassifier(nn.Module):
    def __init__(self, second=GCNConv):
        super().__init__()
        self.first, self.second = GCNConv(3, 4), second(4, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 2), nn.Linear(2, 3)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0][-1])


def path(nodes, seed=0, **attributes):
    """Each node is joined to the next."""
    steps = torch.stack([torch.arange(nodes - 1), torch.arange(1, nodes)])
    edges = torch.cat([steps, steps.flip(0)], dim=1)
    return Data(x=normal(nodes, 3, seed=seed), edge_index=edges, **attributes)


def molecules(sizes=(3, 5, 4)):
    return [path(n, seed, y=torch.tensor([seed % 3])) for seed, n in enumerate(sizes)]


def built(make, *arguments):
    with seeded(0):
        model = make(*arguments).double()
        randomise_norms(model)
    return model.eval()


@dataclass
class Whole:
    model: nn.Module
    inputs: Any  # as `predict` takes them
    y: torch.Tensor
    call: Any = None  # the user's own, if that is not `model(*inputs)`
    batch: Any = None  # if that is not `(inputs, y)`

    def own_call(self, model):
        return self.call(model) if self.call else model(*self.inputs)

    @cached_property
    def jacobian(self):
        return jacobian(self.model, self.own_call)

    def fit(self, data=None, subnet=None, **options):
        batch = (self.inputs, self.y) if self.batch is None else self.batch
        subnet = sl.Subnet.whole(self.model) if subnet is None else subnet
        data = [batch] if data is None else data
        return sl.fit(self.model, data, "classification", subnet, **options)

    def precision(self, rows=slice(None), columns=slice(None)):
        J, f = self.jacobian
        curvature = oracle.ggn(J[rows][..., columns], f[rows], "classification")
        return curvature + torch.eye(len(curvature))

    def assert_predicted(self, laplace, inputs=None):
        J, f = self.jacobian
        prediction = laplace.predict(self.inputs if inputs is None else inputs)
        wanted = oracle.output_covariance(J[..., laplace.subnet.indices], laplace.precision())
        oracle.assert_matches(prediction.mean, f)
        oracle.assert_matches(prediction.covariance, wanted)


def graphs(sizes=(3, 5, 4)):
    b = Batch.from_data_list(molecules(sizes))
    return Whole(built(GraphClassifier), b, b.y, lambda m: m(b.x, b.edge_index, b.batch), b)


def graphs_as_an_object():
    b = Batch.from_data_list(molecules())
    return Whole(built(TakesTheGraph), b, b.y, lambda model: model(b.clone()), b)


def graphs_as_tensors():
    b = Batch.from_data_list(molecules())
    return Whole(built(GraphClassifier), (b.x, b.edge_index, b.batch), b.y)


def nodes(second=GCNConv, count=9):
    g = path(count, y=torch.arange(count) % 3)
    return Whole(built(NodeClassifier, second), g, g.y, lambda m: m(g.x, g.edge_index), g)


def nodes_as_tensors():
    g = path(9)
    return Whole(built(NodeClassifier, GATConv), (g.x, g.edge_index), torch.arange(9) % 3)


def nodes_with_a_matrix(sparse=False):
    def run(self, x, adjacency):
        return self.second(adjacency @ self.first(x).relu())

    g, model = path(9), built(lambda: Net(run, first=nn.Linear(3, 4), second=nn.Linear(4, 3)))
    adjacency = torch.eye(9).double().index_put(tuple(g.edge_index), torch.tensor(0.5).double())
    return Whole(model, (g.x, adjacency.to_sparse() if sparse else adjacency), torch.arange(9) % 3)


def gin(inputs, outputs):
    return GINConv(nn.Linear(inputs, outputs), train_eps=True)


def sequences():
    packed = pack_sequence([normal(n, 3, seed=n) for n in (2, 4, 1, 3)], enforce_sorted=False)
    return Whole(built(Recurrent), packed, torch.tensor([0, 2, 1, 1]), lambda m: m(packed))


CASES = {
    "graphs": graphs,
    "graphs as an object": graphs_as_an_object,
    "graphs as tensors": graphs_as_tensors,
    "nodes": nodes,
    "nodes as tensors": nodes_as_tensors,
    "nodes with a matrix": nodes_with_a_matrix,
    "nodes with a sparse matrix": lambda: nodes_with_a_matrix(sparse=True),
    "sequences": sequences,
}


@cache
def case(name):
    return CASES[name]()
