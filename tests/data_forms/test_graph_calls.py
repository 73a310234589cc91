"""Graphs for models whose forward takes a graph's attributes."""

import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.problems.heads import quiet, with_prior
from tests.helpers.problems.posterior import normal, seeded

pyg = pytest.importorskip("torch_geometric")
pytestmark = quiet

EDGES = torch.tensor([[0, 1, 2, 3, 3, 1], [1, 2, 0, 4, 5, 3]])
LABELS = torch.tensor([0, 2, 1, 1, 0, 2])


class Sage(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = pyg.nn.SAGEConv(2, 3), nn.Linear(3, 3)

    def forward(self, x, edge_index):
        return self.head(self.conv(x, edge_index).tanh())


def test_a_model_from_to_hetero_gets_dicts_by_type():
    graph = pyg.data.HeteroData()
    graph["paper"].update({"x": normal(6, 2), "y": LABELS, "train_mask": torch.arange(6) < 4})
    graph["author"].x = normal(4, 2, seed=1)
    graph["author", "writes", "paper"].edge_index = EDGES
    graph["paper", "credits", "author"].edge_index = EDGES.flip(0)
    model = seeded(pyg.nn.to_hetero(Sage(), graph.metadata()))
    laplace = sl.fit(model, graph, "classification", output="paper")
    f, weights = model(graph.x_dict, graph.edge_index_dict)["paper"], list(model.parameters())
    options = {"retain_graph": True, "materialize_grads": True}
    rows = [torch.autograd.grad(logit, weights, **options) for logit in f.flatten()]
    J = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows]).view(6, 3, -1)
    assert laplace.examples == 4
    wanted = with_prior(oracle.ggn(J[:4], f[:4].detach(), "classification"))
    oracle.assert_matches(laplace.precision(), wanted)
    oracle.assert_matches(laplace.predict(graph).covariance, oracle.output_covariance(J, wanted))


def test_a_graph_with_its_labels_is_not_two_arguments():
    model, graph = seeded(Sage()), pyg.data.Data(x=normal(6, 2), edge_index=EDGES)
    laplace = sl.fit(model, (graph, LABELS), "classification", sl.select.LastLayer())
    assert laplace.subnet.counts == {"head.weight": 9, "head.bias": 3}
    oracle.assert_matches(laplace.predict([(graph, LABELS)]).mean, model(graph.x, EDGES))
    with refused("the graph alone"):
        laplace.predict((graph, LABELS))
