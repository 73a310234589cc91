"""The selectors that need no data, against plain sorting."""

import copy
import math
import tracemalloc
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import subnetlap as sl
from subnetlap.select import LargestMagnitude, LargestUpdate, LastLayer, LayerWise, Named, Random
from tests.helpers.problems.labelled import dense
from tests.helpers.zoo.case import Net

generated = settings(derandomize=True, database=None, deadline=None, max_examples=40)
# Few distinct values, so that most draws have ties.
tensors = st.lists(st.lists(st.integers(-4, 4), min_size=1, max_size=12), min_size=1, max_size=5)
dtypes = st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16])

SIZED = {
    "random": lambda n, model: Random(n),
    "magnitude": lambda n, model: LargestMagnitude(n),
    "layer-wise": lambda n, model: LayerWise(n),
    "update": lambda n, model: LargestUpdate(n, model),
    "layer-wise update": lambda n, model: LargestUpdate(n, model, layerwise=True),
}


def holding(values, dtype=torch.float32, device="cpu"):
    return nn.ParameterList(torch.tensor(each, dtype=dtype, device=device) for each in values)


def top(values, n):
    """The positions of the n largest magnitudes, ascending; the earlier wins a tie."""
    return sorted(sorted(range(len(values)), key=lambda i: -abs(values[i]))[:n])


@generated
@given(tensors, dtypes, st.data())
def test_largest_magnitude_is_the_top_of_a_stable_sort(device, values, dtype, data):
    flat = sum(values, [])
    n = data.draw(st.integers(1, len(flat)))
    assert LargestMagnitude(n)(holding(values, dtype, device)).indices.tolist() == top(flat, n)


@generated
@given(tensors, st.data())
def test_a_threshold_keeps_every_weight_that_reaches_it(values, data):
    flat = sum(values, [])
    threshold = abs(data.draw(st.sampled_from(flat)))
    found = LargestMagnitude(threshold=threshold)(holding(values)).indices.tolist()
    assert found == [i for i, value in enumerate(flat) if abs(value) >= threshold]


@generated
@given(tensors, st.data())
def test_layer_wise_takes_each_tensors_largest_in_proportion(values, data):
    total = sum(map(len, values))
    n = data.draw(st.integers(1, total))
    found, start = LayerWise(n)(holding(values)).indices.tolist(), 0
    assert len(found) == n
    for each in values:
        own = [i - start for i in found if start <= i < start + len(each)]
        assert abs(len(own) - Fraction(n * len(each), total)) < 1
        assert own == top(each, len(own))
        start += len(each)


@generated
@given(tensors, st.booleans(), st.data())
def test_largest_update_ranks_the_movement(device, moves, as_state_dict, data):
    before = [[3 * i for i in range(len(each))] for each in moves]
    after = [[3 * i + move for i, move in enumerate(each)] for each in moves]
    model, reference = holding(after, device=device), holding(before)
    reference = reference.state_dict() if as_state_dict else reference
    n = data.draw(st.integers(1, sum(map(len, moves))))
    assert LargestUpdate(n, reference)(model).indices.tolist() == top(sum(moves, []), n)
    assert LargestUpdate(n, reference, layerwise=True)(model) == LayerWise(n)(holding(moves))


@generated
@given(tensors, st.integers(0, 2**32), st.data())
def test_random_draws_are_ascending_distinct_and_repeatable(values, seed, data):
    model = holding(values)
    n = data.draw(st.integers(1, sum(map(len, values))))
    found = Random(n, seed=seed)(model).indices.tolist()
    assert found == sorted(set(found)) == Random(n, seed=seed)(model).indices.tolist()
    assert len(found) == n


def test_random_draws_are_uniform_over_seeds():
    model = holding([[0], [0] * 9, [0] * 10])
    drawn = torch.cat([Random(5, seed=seed)(model).indices for seed in range(600)])
    assert (drawn.bincount(minlength=20) - 150).abs().max() < 4 * math.sqrt(600 * 0.25 * 0.75)


@pytest.mark.parametrize("name", SIZED)
def test_one_rule_turns_a_fraction_into_a_count(name):
    model = holding([[1], [2] * 3, [3] * 16])
    for n, count in [(1, 1), (1.0, 20), (0.5, 10), (0.125, 3), (0.12, 2), (0.13, 3), (1e-9, 1)]:
        assert len(SIZED[name](n, model)(model)) == count


@pytest.mark.parametrize("name", SIZED)
def test_everything_includes_scalars_and_one_element_tensors(name):
    model = holding([2, [0], [], [[1, -1]]])
    assert SIZED[name](1.0, model)(model).indices.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize("n", [0, -1, 0.0, 1.5, math.nan, True, "3"])
def test_a_bad_size_is_refused_at_once(name, n):
    with pytest.raises(sl.SubnetlapError, match="size"):
        SIZED[name](n, nn.Linear(2, 2))


def test_thousands_of_ties_give_exactly_n():
    model = nn.Sequential(*[nn.BatchNorm1d(480) for _ in range(10)])
    ones = [960 * layer + i for layer in range(10) for i in range(480)]
    assert LargestMagnitude(1000)(model).indices.tolist() == ones[:1000]


def test_float64_weights_are_ranked_in_float64():
    model = holding([[1, 1 + 1e-12, 1 - 1e-12]], torch.float64)
    assert LargestMagnitude(1)(model).indices.tolist() == [1]


@pytest.mark.parametrize("selector", [Random(1000), LargestMagnitude(1000), LayerWise(1000)])
def test_a_large_model_needs_no_table_per_weight(selector):
    # Every tensor is a view of the same million numbers, so the model itself is small.
    shared = torch.linspace(-1, 1, 10**6)
    model = nn.ParameterList(shared.view(1000, 1000) for _ in range(100))
    tracemalloc.start()
    try:
        subnet = selector(model)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(subnet) == 1000
    assert peak < 10**8 // 2


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["1"], ["1.weight", "1.bias"]),
        (["10.weight"], ["10.weight"]),
        (["1*.bias"], ["1.bias", "10.bias"]),
        (["3.bias", "2", "2.bias"], ["2.weight", "2.bias", "3.bias"]),
    ],
)
def test_named_takes_whole_tensors_in_the_models_order(patterns, names):
    model = nn.Sequential(*[nn.Linear(1, 1) for _ in range(11)])
    assert list(Named(*patterns)(model).counts) == names
    assert Named(*patterns)(nn.DataParallel(model)) == Named(*patterns)(model)


def test_a_shared_weight_answers_to_each_of_its_names():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert Named("1")(model).indices.tolist() == [0, 1, 2, 3, 6, 7]


def head_first(run):
    return Net(run, head=nn.Linear(4, 2), body=nn.Linear(3, 4), unused=nn.Linear(2, 2))


def test_last_layer_follows_the_forward_pass_not_the_registration():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(4, 2), nn.Linear(3, 4)

        def forward(self, x):
            return self.head(self.body(x))

    assert LastLayer()(HeadFirst()).counts == {"head.weight": 8, "head.bias": 2}


def test_last_layer_reads_the_data_where_the_model_cannot_be_traced():
    model = head_first(lambda m, x: m.head(m.body(x if x.sum() > 0 else -x)))
    data = [(torch.ones(2, 3), torch.tensor([0, 1]))]
    assert LastLayer()(model, data).counts == {"head.weight": 8, "head.bias": 2}
    assert sl.fit(model, data, "classification", LastLayer()).subnet == LastLayer()(model, data)


def test_last_layer_keeps_a_parametrised_layer_whole():
    model = nn.Sequential(nn.Linear(3, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)))
    assert LastLayer()(model).indices.tolist() == list(range(16, 28))


def test_a_reference_of_another_shape_or_without_the_tensor_is_refused():
    model = dense().model
    with pytest.raises(sl.SubnetlapError, match=r"2\.weight.*\(3, 6\).*\(4, 6\)"):
        LargestUpdate(5, dense(outputs=4).model)(model)
    state = copy.copy(model.state_dict())
    del state["2.bias"]
    with pytest.raises(sl.SubnetlapError, match=r"2\.bias"):
        LargestUpdate(1, state, layerwise=True)(model)


@pytest.mark.parametrize("selector", [LargestMagnitude(1), LayerWise(1)])
def test_a_nan_weight_is_not_ranked(selector):
    with pytest.raises(sl.SubnetlapError, match="1 holds.*NaN"):
        selector(holding([[1, 2, 3], [math.nan]]))


def test_a_threshold_that_nothing_reaches_names_the_largest_magnitude():
    with pytest.raises(sl.SubnetlapError, match=r"threshold=9.*3\.5"):
        LargestMagnitude(threshold=9)(holding([[1, -3.5]]))


def test_a_half_rounds_up_though_its_float_lies_below():
    assert len(sl.select.Random(0.285)(nn.Linear(9, 10))) == 29
