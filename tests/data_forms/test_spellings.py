"""Other ways to write the data for heads, pairs and a known noise, with targets or without."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import Subset
from torch_geometric.data import HeteroData
from torch_geometric.nn import GCN

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.checks import refused
from tests.helpers.oracle import assert_matches
from tests.helpers.problems import whole_batches as cases
from tests.helpers.problems.heads import Detector
from tests.helpers.problems.labelled import normal
from tests.helpers.problems.whole_batches import built
from tests.helpers.whole_batch_oracle import jacobian

X, Y, NOISE = normal(6, 4), normal(7, 2)[1:], normal(8)[2:].exp()
LABELS = torch.arange(6) % 3
TARGETS, HEADS = {"label": LABELS, "box": Y}, {"label": "classification", "box": "regression"}
LINEAR, DETECTOR, HALVES = built(nn.Linear, 4, 2), Detector(), (slice(3), slice(3, 6))


def with_prior(J, f, likelihood):
    return oracle.ggn(J, f, likelihood) + torch.eye(J.shape[-1])


def weighted(noise):
    return with_prior(*jacobian(LINEAR, lambda model: model(X) / noise[:, None]), "regression")


def with_noise(data, noise_std="per_example"):
    return sl.fit(LINEAR, data, "regression", noise_std=noise_std)


def rows_of(rows):
    return X[rows], {name: values[rows] for name, values in TARGETS.items()}


def test_heads():
    wanted = sl.fit(DETECTOR, [(X, TARGETS)], HEADS)
    batches = Subset([rows_of(rows) for rows in HALVES], range(2))
    for data in ({"x": X}, TARGETS), ((X,), TARGETS), [*map(rows_of, range(6))], batches:
        laplace = sl.fit(DETECTOR, data, HEADS)
        assert laplace.examples == 6
        assert_matches(laplace.log_evidence(), wanted.log_evidence())
    for data in batches, {"x": X, **TARGETS}:
        assert_matches(wanted.predict(data)["box"].mean, DETECTOR(X)["box"])
        assert_matches(wanted.update(data).log_evidence(), wanted.update(batches).log_evidence())


def test_a_known_noise():
    batches = Subset([(X[rows], Y[rows], NOISE[rows]) for rows in HALVES], range(2))
    for data in [X, Y, NOISE], ({"input": X}, (Y, NOISE)), zip(X, Y, NOISE, strict=True), batches:
        assert_matches((laplace := with_noise(data)).precision(), weighted(NOISE))
    for inputs in (X, None, 2 * NOISE), {"input": X, "noise_std": 2 * NOISE}:
        assert_matches(laplace.update(inputs).precision(), weighted(NOISE / 1.25**0.5))
    assert laplace.update(X.split(2)).examples == 12


def test_examples_with_several_targets_and_arrays_of_objects():
    for data in [*zip(X, Y, strict=True)], (X.numpy().astype(object), Y):
        assert_matches(with_noise(data, 1.0).precision(), weighted(torch.ones(6)))
    for y in Y[:5], LABELS[:2]:
        with refused("6 inputs"):
            with_noise([(X, y)], 1.0)


def test_tables_of_targets_and_noises_go_by_their_names():
    x, y = (
        pd.DataFrame(X.numpy(), range(10, 16)),
        pd.DataFrame(Y.numpy(), range(10, 16), ["u", "v"]),
    )
    noise, labels = pd.Series(NOISE.numpy(), x.index), pd.Categorical(LABELS.numpy())
    halves = [(x[rows], y[rows]) for rows in HALVES]
    for own in noise, noise.reset_index(drop=True):
        assert_matches(with_noise(halves, own).precision(), weighted(NOISE))
    both = pd.DataFrame({"v": 2 * noise, "u": noise})
    assert_matches(*(with_noise((x, y, s)).precision() for s in (both, both[["u", "v"]].values)))
    for data, noise_std in ((x, y), noise[::-1]), ((X, y, noise[::-1]), "per_example"):
        with refused("not aligned"):
            with_noise(data, noise_std)
    for laplace, batch in (
        (with_noise((x, y, noise)), lambda y: (x, y, noise)),
        (
            sl.fit(DETECTOR, (X, TARGETS | {"box": y}), HEADS),
            lambda y: (X, {"label": labels, "box": y}),
        ),
    ):
        found, wanted = (laplace.update(batch(each)) for each in (y[["v", "u"]], Y))
        assert_matches(found.log_evidence(), wanted.log_evidence())


def test_only_the_training_nodes_count_without_labels_and_for_the_typical_noise():
    p, rows, noise = cases.nodes(), torch.arange(9) < 4, normal(9).exp()
    graph, (J, f) = p.inputs, p.jacobian
    graph.train_mask, graph.y = rows, f
    laplace = sl.fit(p.model, graph, "regression", noise_std=noise)
    assert laplace.noise_std == pytest.approx(float(noise[rows].square().mean().sqrt()))
    with pytest.warns(sl.SubnetlapWarning, match="whatever its masks say"):
        sl.fit(p.model, graph, "regression", adapter=lambda graph: (graph, graph.y))
    del graph.y
    added = oracle.ggn(J[rows] / laplace.noise_std, f[rows], "regression")
    assert_matches(laplace.update(graph).precision() - laplace.precision(), added)


def test_the_labels_masks_and_seeds_of_one_type_of_node():
    class Papers(nn.Linear):
        def forward(self, x_dict, edge_index_dict):
            return super().forward(x_dict["paper"] + x_dict["author"].mean(0))

    model, graph = built(Papers, 4, 3), HeteroData()
    graph["author"].x, papers = X[:2], graph["paper"]
    graph["author", "paper"].edge_index = torch.zeros(2, 1, dtype=torch.long)
    papers.x, papers.y, papers.train_mask = X, LABELS, torch.arange(6) > 1
    J, f = jacobian(model, lambda model: model(graph.x_dict, None))
    laplace = sl.fit(model, graph, "classification")
    assert_matches(laplace.precision(), with_prior(J[2:], f[2:], "classification"))
    papers.input_id, papers.batch_size = torch.arange(2), 2
    assert_matches(laplace.update(graph).precision(), with_prior(J, f, "classification"))


@pytest.mark.filterwarnings("error::subnetlap.SubnetlapWarning")
def test_a_layer_that_caches_its_graph_is_no_changed_model():
    model, graph = built(lambda: GCN(3, 2, 1, 3, cached=True)), cases.path(9)
    laplace = sl.fit(model, (graph, np.arange(9) % 3), "classification")
    wanted = model(graph.x, graph.edge_index)
    assert_matches(laplace.predict(graph).mean, wanted)


def test_pairs_of_packed_sequences():
    class Reward(nn.Linear):
        def forward(self, packed):
            return super().forward(nn.utils.rnn.pad_packed_sequence(packed)[0].sum(0))

    model = built(Reward, 4, 1)
    first, second = (pack_sequence(X.split(n), enforce_sorted=False) for n in ([2, 4], [5, 1]))
    laplace = sl.fit(model, [((first, second), LABELS[:2])], "preference")
    J, f = jacobian(model, lambda model: (model(second) - model(first))[:, 0])
    assert_matches(laplace.precision(), with_prior(J, f, "bernoulli"))
    twice = with_prior(2**0.5 * J, f, "bernoulli")
    assert_matches(laplace.update((first, second)).precision(), twice)


def test_update_takes_one_input_as_predict_does():
    adapted = sl.fit(LINEAR, [{"a": X, "b": Y}], "regression", adapter=lambda b: (b["a"], b["b"]))
    assert_matches(adapted.update(X).precision(), weighted(torch.full((6,), 0.5).double().sqrt()))

    class Tagger(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    inputs = X.view(2, 3, 4), torch.tensor([[1, 1, 0], [1, 0, 0]])
    data = inputs, torch.where(inputs[1] == 1, 0, -100)
    tags = sl.fit(built(Tagger, 4, 5), data, "classification")
    for alone in inputs, [list(inputs)]:
        assert_matches(tags.update(alone).precision(), tags.update(data).precision())
