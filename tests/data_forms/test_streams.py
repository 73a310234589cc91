"""What a stream says about its data before it is read."""

import pytest
import torch
from torch import nn

from subnetlap.data.graphs import Split
from subnetlap.model.calling import ModelCall

X = torch.arange(12.0).reshape(4, 3).clone()
Y = torch.tensor([0, 1, 1, 0])


def stream_of(data, model=None, **options):
    return ModelCall(model or nn.Linear(3, 2), **options).stream(data, 2**30)


@pytest.mark.parametrize(
    "data, wanted",
    [
        ((X, Y), True),
        ([(X[:1], Y[:1]), (X[1:], Y[1:])], True),
        ({"input": X, "labels": Y}, True),
        (list(zip(X, Y, strict=True)), True),
        (X, False),
        (X.numpy(), False),
        (X.split(2), False),
        ([(X,)], False),
        ([(X, None)], False),
        ({"input": X}, False),
    ],
)
def test_whether_the_data_has_targets(data, wanted):
    stream = stream_of(data)
    assert stream.has_targets() is wanted
    (group,) = stream.labelled("", split=Split.TRAINING) if wanted else stream.without_targets()
    assert torch.equal(group.tensors[0], X)
    assert (group.targets is not None) is wanted


def test_data_without_batches_gives_no_answer():
    assert stream_of([]).has_targets() is None


def test_asking_uses_up_no_batch_of_an_iterator():
    stream = stream_of(iter(X.split(1)))
    assert stream.has_targets() is False
    assert stream.has_targets() is False
    assert sum(map(len, stream.without_targets())) == 4


def test_two_arrays_are_both_inputs_if_the_model_needs_both():
    assert stream_of([(X, X)], nn.Bilinear(3, 3, 2), arity=2).has_targets() is False
    assert stream_of([((X, X), Y)], nn.Bilinear(3, 3, 2), arity=2).has_targets() is True


@pytest.mark.parametrize("row, split", list(enumerate(Split)))
def test_the_split_picks_a_graphs_mask_whatever_the_caption(row, split):
    from torch_geometric.data import Data

    class OnNodes(nn.Linear):
        def forward(self, graph):
            return super().forward(graph.x)

    masks = {each.value: torch.arange(4) == index for index, each in enumerate(Split)}
    (group,) = stream_of(Data(x=X, y=Y, **masks), OnNodes(3, 2)).labelled("Tune", split=split)
    assert group.origin[:, 1].tolist() == [row]


def test_a_loader_may_refuse_to_give_its_length():
    class Endless:
        def __iter__(self):
            yield X, Y

        def __len__(self):
            raise NotImplementedError

    (group,) = stream_of(Endless()).labelled("", split=Split.TRAINING)
    assert torch.equal(group.tensors[0], X)
