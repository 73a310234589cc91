"""Graphs and packed sequences are taken whole, with an example for each row of the output."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_packed_sequence
from torch.utils.data import DistributedSampler
from torch_geometric.data import Batch, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, SAGEConv, global_mean_pool
from torch_geometric.nn.models import GCN

import subnetlap as sl
from subnetlap.data.graphs import Split
from subnetlap.jacobians.whole.recording import WholeRecording
from subnetlap.model.calling import ModelCall
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.operations import unwatched
from tests.helpers.problems import whole_batches as cases
from tests.helpers.problems.labelled import normal
from tests.helpers.problems.whole_batches import CASES, Whole, built, case, molecules, path
from tests.helpers.state import unchanged
from tests.helpers.whole_batch_oracle import jacobian, kronecker_block
from tests.helpers.zoo.case import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*at the edge")


@pytest.mark.covering(2)
@pytest.mark.parametrize("structure", ["full", "gram", "diag", "kron"])
@pytest.mark.parametrize("name", CASES)
def test_each_form_in_each_structure_before_and_after_saving(name, structure, tmp_path):
    p = case(name)
    with unchanged(p.model):
        laplace = p.fit(structure=structure)
    assert laplace.examples == len(p.y)
    if structure == "diag":
        oracle.assert_matches(laplace.precision(), p.precision().diag().diag())
    elif structure != "kron":
        theta = oracle.weights(p.model, laplace.subnet.indices)
        evidence = oracle.log_evidence(*p.jacobian, p.y, theta, "classification")
        oracle.assert_matches(laplace.precision(), p.precision())
        oracle.assert_matches(laplace.log_evidence(), evidence)
    engines = laplace.plan.engines
    assert all((engine == "layerwise") != ("lstm" in each) for each, engine in engines.items())
    laplace.save(tmp_path / "posterior")
    p.assert_predicted(sl.load(tmp_path / "posterior", p.model))


@pytest.mark.parametrize("name", ["graphs", "nodes"])
def test_kronecker_factors_count_the_rows_that_each_label_depends_on(name):
    p, rows = case(name), [0, 2]
    labels = torch.full_like(p.y, -100).index_copy(0, torch.tensor(rows), p.y[rows])
    laplace = p.fit([(p.inputs, labels)], sl.select.Named("first.lin"), structure="kron")
    block = kronecker_block(p.model, p.own_call, p.model.first.lin, "classification", rows)
    oracle.assert_matches(laplace.precision(), block + torch.eye(12))


def test_kronecker_factors_do_not_depend_on_how_graphs_are_batched():
    p = cases.graphs((3, 1, 4, 2, 5, 2, 3))
    apart = DataLoader(p.inputs.to_data_list(), batch_size=2)
    wanted = p.fit(structure="kron").precision()
    oracle.assert_matches(p.fit(apart, structure="kron").precision(), wanted)


@pytest.fixture
def passes(monkeypatch):
    counted, pull_back = [], WholeRecording.pull_back
    monkeypatch.setattr(
        WholeRecording, "pull_back", lambda *each: counted.append(1) or pull_back(*each)
    )
    return counted


@pytest.mark.parametrize(
    "make, most", [(lambda: cases.graphs([2, 3] * 10), 6 + 3), (lambda: cases.nodes(count=40), 65)]
)
def test_examples_that_reach_no_common_row_share_their_backward_passes(make, most, passes):
    p = make()
    laplace = p.fit()
    passes.clear()
    p.assert_predicted(laplace)
    assert 0 < len(passes) <= most < 3 * len(p.y)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.data())
def test_any_graph_subnet_and_memory_limit(data):
    count = data.draw(st.integers(1, 8))
    pairs = data.draw(st.lists(st.tuples(*[st.integers(0, count - 1)] * 2), max_size=10))
    graph, model = path(count), built(cases.NodeClassifier, SAGEConv)
    graph.edge_index = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
    indices = data.draw(st.lists(st.integers(0, 42), min_size=1, max_size=43, unique=True))
    limit = data.draw(st.sampled_from([1, 20_000, 2**30]))
    J, f = jacobian(model, lambda model: model(graph.x, graph.edge_index))
    found = sl.jacobian(model, indices, graph, memory_limit=limit)
    torch.testing.assert_close(found, (J[..., indices], f), rtol=0, atol=1e-12)


def test_edges_whose_cotangents_cancel_at_a_shared_node():
    def run(self, x, edges):
        hidden = self.layer(x)
        return hidden[edges[0]] - hidden[edges[1]]

    model, graph = built(lambda: Net(run, layer=nn.Linear(3, 3))), path(8)
    p = Whole(model, (graph.x, graph.edge_index), torch.arange(14) % 3)
    oracle.assert_matches(p.fit().precision(), p.precision())


@pytest.mark.parametrize("engine", ["auto", "forward", "loop"])
def test_a_tensor_without_a_rule(engine):
    p = cases.nodes(cases.gin)
    laplace = p.fit(engine=engine)
    oracle.assert_matches(laplace.precision(), p.precision())
    taken = {laplace.plan.engines[name] for name in ("second.eps", "first.bias")}
    assert taken == ({"forward", "layerwise"} if engine == "auto" else {engine})
    with refused("layerwise", "second.eps"):
        p.fit(engine="layerwise")


@pytest.mark.parametrize("name", ["graphs", "nodes as tensors", "sequences"])
def test_every_reader_of_rows(name):
    p = case(name)
    (J, f), laplace, whole = p.jacobian, p.fit(memory_limit=30_000), sl.Subnet.whole(p.model)
    joint = oracle.output_covariance(J[None], p.precision())[0].view(*f.shape, *f.shape)
    oracle.assert_matches(laplace.predict(p.inputs, joint=True).joint_covariance, joint)
    for n in 2, 5:  # by forward mode where it can, and by rows
        offsets = laplace.sample(n, seed=0) - oracle.weights(p.model, whole.indices)
        drawn = laplace.sample_outputs(p.inputs, n, seed=0)
        oracle.assert_matches(drawn, f + (J @ offsets.T).movedim(2, 0))
    oracle.assert_matches(sl.gramian(p.model, whole, p.inputs), torch.tensordot(J, J, ([2], [2])))
    gradients = sl.gradients.per_example(p.model, p.inputs, p.y, "classification")
    oracle.assert_matches(gradients, ((f.softmax(1) - F.one_hot(p.y, 3))[:, None] @ J)[:, 0])
    twice = laplace.update([(p.inputs, p.y)])
    oracle.assert_matches(twice.precision(), 2 * p.precision() - torch.eye(len(whole)))


def test_gradients_in_the_input():
    p = case("nodes with a matrix")
    laplace, (x, adjacency) = p.fit(), p.inputs
    step, free = normal(9, 9), adjacency.clone().requires_grad_()
    laplace.predict((x, free), differentiable=True).variance.sum().backward()
    ends = [laplace.predict((x, adjacency + h * step)).variance.sum() for h in (1e-6, -1e-6)]
    oracle.assert_matches((free.grad * step).sum(), (ends[0] - ends[1]) / 2e-6, 1e-6)


@pytest.mark.parametrize("name", ["graphs", "graphs as an object"])
def test_loaders_datasets_and_single_graphs(name):
    p = case(name)
    dataset = torch.utils.data.Subset(molecules(), range(3))
    for data in DataLoader(molecules(), batch_size=2), dataset, molecules(), p.inputs:
        laplace = p.fit(data)
        oracle.assert_matches(laplace.precision(), p.precision())
        p.assert_predicted(laplace, data)
    assert torch.equal(p.inputs.x[:3], path(3).x)


class Pooled(nn.Module):
    """The graph classifier as a model of single graphs, all of four nodes, which can be cut."""

    def __init__(self, model):
        super().__init__()
        self.model, self.edges = model, path(4).edge_index

    def forward(self, x):
        return torch.cat([self.model(each, self.edges, None) for each in x])


def test_selectors_tuning_calibration_and_reports_agree_with_a_model_that_can_be_cut():
    p = cases.graphs([4] * 14)
    twin, x = Pooled(p.model), p.inputs.x.view(14, 4, 3)
    batches = Batch.from_data_list(p.inputs[:5]), Batch.from_data_list(p.inputs[5:])
    results = []
    for model, train, held in (p.model, *batches), (twin, (x[:5], p.y[:5]), (x[5:], p.y[5:])):
        chosen = sl.select.LargestVariance(9)(model, train, "classification")
        with unwatched():  # only the twin's first layer has a row for each example
            laplace = sl.fit(model, train, "classification", 8).tune(held)
        calibrated = laplace.calibrate(held)
        nll = calibrated.evaluate(held).scores["nll"]["laplace"]
        probs = calibrated.predict([held]).probs
        results.append((chosen.indices, laplace.subnet.indices, laplace.precision(), nll, probs))
    torch.testing.assert_close(*results, rtol=1e-5, atol=0)


def test_a_graphs_masks_say_which_labels_each_call_reads():
    p, numbers = cases.nodes(count=16), torch.arange(16)
    graph, labels = p.inputs, p.y.clone()
    graph.train_mask, graph.val_mask, graph.test_mask = (numbers % 4 == 0, numbers > 8, numbers < 3)
    laplace = p.fit(graph)
    assert laplace.examples == 4 and laplace.evaluate(graph).examples == 3
    hidden = np.ma.array(labels.numpy(), mask=~graph.train_mask.numpy())
    inputs, ignored = (graph.x, graph.edge_index), labels.masked_fill(~graph.train_mask, -100)
    for fitted in laplace, p.fit((graph, ignored)), p.fit((inputs, hidden)):
        oracle.assert_matches(fitted.precision(), p.precision(graph.train_mask))
    p.assert_predicted(laplace)
    held = graph, np.ma.array(labels.numpy(), mask=~graph.val_mask.numpy())
    assert laplace.tune(graph).prior_precision == laplace.tune(held).prior_precision
    probs = [laplace.calibrate(data).predict(graph).probs for data in (graph, held)]
    assert torch.equal(*probs)
    del graph.val_mask
    with refused("val_mask", "-100"):
        laplace.tune(graph)


def test_only_the_seeds_of_a_sampled_neighbourhood_are_examples():
    p = cases.nodes()
    p.inputs.batch_size, p.inputs.input_id = 2, torch.arange(2)
    laplace = p.fit()
    oracle.assert_matches(laplace.precision(), p.precision(slice(2)))
    oracle.assert_matches(laplace.predict(p.inputs).mean, p.jacobian[1][:2])


@pytest.mark.parametrize("size, rank, nodes", [(2, 0, 7), (1, 1, 5), (2, 1, None)])
def test_a_samplers_padding_is_counted_in_graphs_and_not_in_nodes(size, rank, nodes):
    graphs = [path(n, y=torch.zeros(n, dtype=torch.long)) for n in (3, 5, 4)]
    sampler = DistributedSampler(graphs, 2, rank, shuffle=False)
    loader = DataLoader(graphs, size, sampler=sampler)
    groups = (
        ModelCall(case("nodes").model)
        .stream(loader, 2**30, stop_after=2 - rank)
        .labelled("", split=Split.TRAINING)
    )
    with nullcontext() if nodes else refused("drop_last"):
        assert sum(map(len, groups)) == nodes


def test_the_default_for_a_graph_network():
    model, graph = built(GCN, 3, 64, 3, 3), path(9, y=torch.arange(9) % 3)
    p = Whole(model, graph, graph.y, lambda model: model(graph.x, graph.edge_index))
    assert sl.fit(model, graph, "classification", structure="kron").subnet == sl.Subnet.whole(model)
    laplace = sl.fit(model, graph, "classification")
    assert laplace.structure == "gram" and len(laplace.subnet) == 3 * 65
    oracle.assert_matches(laplace.predict(graph).mean, p.own_call(model))


def test_other_containers():
    class Typed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = SAGEConv(3, 3)

        def forward(self, x_dict, edge_index_dict):
            return self.layer((x_dict["a"], x_dict["b"]), edge_index_dict["a", "to", "b"])

    typed, edges = HeteroData(), torch.tensor([[0, 1, 4], [1, 1, 0]])
    typed["a"].x, typed["b"].x, typed["a", "to", "b"].edge_index = normal(5, 3), normal(2, 3), edges
    own = SimpleNamespace(**case("graphs").inputs.to_dict())
    for p in (
        Whole(built(Typed), typed, edges[1, 1:], lambda m: m(typed.x_dict, typed.edge_index_dict)),
        Whole(built(cases.TakesTheGraph), own, own.y, case("graphs as an object").call),
    ):
        laplace = p.fit()
        oracle.assert_matches(laplace.precision(), p.precision())
        p.assert_predicted(laplace)


def test_a_model_that_holds_its_own_graph():
    x, adjacency = case("nodes with a matrix").inputs
    model = built(lambda: Net(lambda self, x: adjacency @ self.layer(x), layer=nn.Linear(3, 3)))
    p = Whole(model, (x,), torch.arange(9) % 3)
    laplace = p.fit()
    oracle.assert_matches(laplace.precision(), p.precision())
    p.assert_predicted(laplace)


def pooled_after(between, **modules):
    def run(self, x, edge_index, batch):
        return global_mean_pool(between(self, self.layer(x, edge_index)), batch)

    model = built(lambda: Net(run, layer=GCNConv(3, 3), **modules))
    return Whole(model, case("graphs as tensors").inputs, case("graphs").y)


def test_accidents_are_still_refused():
    norm, nine = nn.BatchNorm1d(3, track_running_stats=False), case("nodes as tensors")
    for p, cause in [
        (pooled_after(lambda self, h: h - h.mean(0).detach()), "mixes examples"),
        (pooled_after(lambda self, h: self.norm(h), norm=norm), "running statistics"),
        (pooled_after(lambda self, h: F.dropout(h, 0.5)), "dropout"),
        (pooled_after(lambda self, h: h + torch.randn_like(h)), "random"),
    ]:
        with pytest.raises(sl.UnsupportedModelError, match=cause):
            p.fit()
    model = built(lambda: Net(lambda m, x, e: m.norm(m.net(x, e)), net=nine.model, norm=norm))
    with pytest.raises(sl.UnsupportedModelError, match="running statistics"):
        Whole(model, nine.inputs, nine.y).fit()
    time_first = Net(lambda m, x: pad_packed_sequence(m.rnn(x)[0])[0], rnn=nn.GRU(3, 3)).double()
    with pytest.raises(sl.UnsupportedModelError, match="batch_first"):
        sl.jacobian(time_first, [0], case("sequences").inputs)
    centred = Net(lambda m, g: m.layer(g.x - g.x.mean(0)), layer=nn.Linear(3, 3)).double()
    with pytest.raises(sl.UnsupportedModelError, match="mixes examples"):
        sl.jacobian(centred, [0], case("graphs").inputs)


def test_mistakes_name_the_cure():
    p = case("graphs")
    with refused("12 targets", r"\(3, 3\)"):
        p.fit((p.inputs, torch.zeros(12, dtype=torch.long)))
    x, *edges = case("graphs as tensors").inputs
    with pytest.raises(RuntimeError, match="12x2"):  # the model's own error, on all the nodes
        p.fit(((x[:, :2], *edges), p.y))
    with refused("no labels in .y"):
        p.fit().calibrate(path(3))
    with refused("'adjacency'", "adapter"):
        sl.fit(Adjacent(3, 3), p.inputs, "classification")
    with refused("inputs alone"):
        case("graphs as an object").fit().predict((p.inputs, p.y))


class Adjacent(nn.Linear):
    def forward(self, x, adjacency):
        return adjacency @ super().forward(x)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_no_edge_is_followed_beyond_a_part_of_the_nodes():
    """On a GPU, that would end the process."""
    graph, beyond = path(9), []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            try:
                return func(*args, **(kwargs or {}))
            except (IndexError, RuntimeError):
                beyond.append(func)
                raise

    def by_matrix(self, x, edges):
        return torch.sparse_coo_tensor(edges, x.new_ones(16), [len(x)] * 2) @ self.layer(x)

    by_index = Net(lambda m, x, e: m.layer(x[e[0]]), layer=nn.Linear(3, 3)).double()
    for model in case("nodes").model, by_index, Net(by_matrix, layer=by_index.layer):
        with Watch():
            sl.plan(model, [0], (graph.x, graph.edge_index))
    assert not beyond
