"""Generated layer configurations against the oracle, with the layer-wise engine forced."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import subnetlap as sl
from tests.helpers import oracle
from tests.helpers.zoo import randomise_norms, seeded

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

generated = partial(
    settings,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
seeds = st.integers(0, 2**16)
batch_sizes = st.integers(1, 4)
# A share of 0 selects one weight.
shares = st.sampled_from([1.0, 0.0, 0.01, 0.1, 0.5, 0.9])
widths = st.sampled_from([2, 1, 3, 5, 16, 33, 64])


def per_axis(draw, rank, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(rank))


@st.composite
def channels(draw):
    """(inputs, outputs, groups), with up to 64 channels."""
    groups = draw(st.sampled_from([1, 1, 2, 3, 8, 64]))
    inputs, outputs = (groups * min(draw(widths), 64 // groups) for _ in range(2))
    return inputs, outputs, groups


@st.composite
def convolutions(draw, rank, mode):
    """(constructor, shape of one example). Sizes start at the smallest that torch accepts."""
    inputs, outputs, groups = draw(channels())
    kernel, dilation = per_axis(draw, rank, 1, 5 - rank), per_axis(draw, rank, 1, 2)
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = draw(st.sampled_from([None, None, "same", "valid"])) or per_axis(draw, rank, 0, 2)
    stride = 1 if padding == "same" else per_axis(draw, rank, 1, 3)
    sizes = []
    for axis, span in enumerate(spans):
        if padding == "same":
            widest, total = span // 2, span - 1
        else:
            widest = 0 if padding == "valid" else padding[axis]
            total = 2 * widest
        needed = {"reflect": widest + 1, "circular": widest}.get(mode, 1)
        sizes.append(max(1, span - total, needed) + draw(st.integers(0, 5 - rank)))
    kind = getattr(nn, f"Conv{rank}d")
    bias = draw(st.booleans())
    make = partial(kind, inputs, outputs, kernel, stride, padding, dilation, groups, bias, mode)
    return make, (inputs, *sizes)


@st.composite
def transposed_convolutions(draw, rank):
    inputs, outputs, groups = draw(channels())
    kernel, dilation = per_axis(draw, rank, 1, 5 - rank), per_axis(draw, rank, 1, 2)
    stride, sizes = per_axis(draw, rank, 1, 3), per_axis(draw, rank, 1, 5 - rank)
    padding, extra = [], []
    for k, d, s, size in zip(kernel, dilation, stride, sizes, strict=True):
        padding.append(draw(st.integers(0, min(2, ((size - 1) * s + d * (k - 1)) // 2))))
        extra.append(draw(st.integers(0, max(s, d) - 1)))
    kind = getattr(nn, f"ConvTranspose{rank}d")
    bias = draw(st.booleans())
    make = partial(kind, inputs, outputs, kernel, stride, padding, extra, groups, bias, dilation)
    return make, (inputs, *sizes)


@st.composite
def linears(draw):
    inputs, outputs = draw(widths), draw(widths)
    leading = per_axis(draw, draw(st.integers(0, 2)), 1, 4)
    return partial(nn.Linear, inputs, outputs, draw(st.booleans())), (*leading, inputs)


@st.composite
def norms(draw, family):
    eps = draw(st.sampled_from([1e-5, 0.1]))
    width, _, groups = draw(channels())
    rank = draw(st.integers(1, 3))
    sizes = per_axis(draw, rank, 1, 3)
    # Statistics of one example need more than one value.
    several = (*sizes[:-1], sizes[-1] + 1)
    if family == "BatchNorm":
        flat = rank == 1 and draw(st.booleans())
        make = partial(getattr(nn, f"BatchNorm{rank}d"), width, eps)
        return make, (width,) if flat else (width, *sizes)
    if family == "InstanceNorm":
        tracked = draw(st.booleans())
        kind = getattr(nn, f"InstanceNorm{rank}d")
        make = partial(kind, width, eps, affine=True, track_running_stats=tracked)
        return make, (width, *(sizes if tracked else several))
    if family == "GroupNorm":
        tail = several if width == groups else sizes[: draw(st.integers(0, rank))]
        return partial(nn.GroupNorm, groups, width, eps), (width, *tail)
    shape = (*sizes[1:], width)
    normalised = shape[draw(st.integers(0, rank - 1)) :]
    if family == "LayerNorm":
        return partial(nn.LayerNorm, normalised, eps, bias=draw(st.booleans())), shape
    return partial(nn.RMSNorm, normalised, draw(st.sampled_from([None, eps]))), shape


@st.composite
def embeddings(draw):
    rows = draw(st.integers(1, 9))
    padding_idx = draw(st.none() | st.integers(-rows, rows - 1))
    shape = per_axis(draw, draw(st.integers(0, 2)), 1, 4)
    return partial(nn.Embedding, rows, draw(widths), padding_idx), shape


def network(layer, x, outputs):
    """The layer, then a head that gives each of its outputs a cotangent of its own."""
    randomise_norms(layer)
    width = layer.double().eval()(x)[0].numel()
    return nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(width, outputs)).double()


def check_layer(data, configurations, device):
    make, shape = data.draw(configurations, label="layer and input shape")
    size, share = data.draw(batch_sizes, label="batch"), data.draw(shares, label="share")
    with seeded(data.draw(seeds, label="seed")):
        layer = make()
        if isinstance(layer, nn.Embedding):
            x = torch.randint(layer.num_embeddings, (size, *shape))
        else:
            x = torch.randn(size, *shape, dtype=torch.float64)
        model = network(layer, x, outputs=2)
        total = sum(p.numel() for p in layer.parameters())
        indices = torch.randperm(total)[: max(1, round(share * total))]
    J, f = oracle.jacobian(model, x, indices)
    model, x = model.to(device), x.to(device)
    actual_J, actual_f = sl.jacobian(model, sl.Subnet.from_indices(model, indices), x, "layerwise")
    oracle.assert_matches(actual_f, f)
    oracle.assert_matches(actual_J, J)


@pytest.mark.covering(2)
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@generated(max_examples=15)
@given(data=st.data())
def test_convolution(rank, mode, device, data):
    check_layer(data, convolutions(rank, mode), device)


@pytest.mark.parametrize("rank", [1, 2, 3])
@generated(max_examples=20)
@given(data=st.data())
def test_transposed_convolution(rank, device, data):
    check_layer(data, transposed_convolutions(rank), device)


@pytest.mark.parametrize("share", [0.0, 0.05, 1.0])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (2, 1), (2, 2)])
def test_wide_convolution_on_a_map_smaller_than_its_kernel(size, stride, share, device):
    """The last stage of a ResNet on small images, where most taps see only padding."""
    with seeded(0):
        x = torch.randn(3, 64, size, size, dtype=torch.float64)
        model = network(nn.Conv2d(64, 64, 3, stride, padding=1), x, outputs=2)
        total = model[0].weight.numel()
        indices = torch.randperm(total)[: max(1, round(share * total))]
    J, _ = oracle.jacobian(model, x, indices)
    model, x = model.to(device), x.to(device)
    actual, _ = sl.jacobian(model, sl.Subnet.from_indices(model, indices), x, "layerwise")
    oracle.assert_matches(actual, J)


@generated(max_examples=30)
@given(data=st.data())
def test_linear(device, data):
    check_layer(data, linears(), device)


@pytest.mark.parametrize(
    "family", ["BatchNorm", "InstanceNorm", "GroupNorm", "LayerNorm", "RMSNorm"]
)
@generated(max_examples=15)
@given(data=st.data())
def test_norm(family, device, data):
    check_layer(data, norms(family), device)


@generated(max_examples=30)
@given(data=st.data())
def test_embedding(device, data):
    check_layer(data, embeddings(), device)


@generated(max_examples=20)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    # The smallest limit holds the posterior, but not the activations of a large batch.
    memory_limit=st.sampled_from([2**18, 2**20, 2**30]),
    selected=st.integers(1, 40),
    likelihood=st.sampled_from(["classification", "regression", "bernoulli"]),
    structure=st.sampled_from(["full", "gram", "diag"]),
    seed=seeds,
)
def test_fit_ignores_batch_splits_and_memory_limits(
    device, sizes, memory_limit, selected, likelihood, structure, seed
):
    with seeded(seed):
        x = torch.randn(sum(sizes), 2, 12, 12, dtype=torch.float64)
        body = nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Tanh(), nn.Conv2d(8, 2, 3, 3)
        model = network(nn.Sequential(*body), x, outputs=3)
        indices = torch.randperm(sum(p.numel() for p in model.parameters()))[:selected]
        if likelihood == "classification":
            y = torch.randint(3, (len(x),))
        else:
            y = torch.randint(2, (len(x), 3)).double()
    curvature = oracle.ggn(*oracle.jacobian(model, x, indices), likelihood)
    if structure == "diag":
        curvature = curvature.diag().diag()
    model, x, y = model.to(device), x.to(device), y.to(device)
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    laplace = sl.fit(
        model,
        [(x[start:stop], y[start:stop]) for start, stop in edges],
        likelihood,
        sl.Subnet.from_indices(model, indices),
        structure=structure,
        engine="layerwise",
        memory_limit=memory_limit,
    )
    oracle.assert_matches(laplace.precision(), curvature + torch.eye(selected))
