"""Per-example gradients, and their clipping, noise and compression."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import subnetlap as sl
from subnetlap.gradients import clip, compress, noisy_sum, per_example, top_k_mask
from tests.helpers import oracle
from tests.helpers.problems.labelled import convolutional, dense, normal, problem
from tests.helpers.zoo import ENGINES

# Columns 0, 2 and 5 belong to the bias, the other six to the weight.
SUBNET = sl.Subnet.from_indices(nn.Linear(2, 3), [7, 0, 6, 4, 2, 8, 1, 5, 3])
TENSORS = [0, 2, 5], [1, 3, 4, 6, 7, 8]


def expected_gradients(p, **options):
    J, f = p.jacobian
    f = f.clone().requires_grad_()
    if p.likelihood == "classification":
        loss = F.cross_entropy(f.flatten(0, -2), p.y.cpu().flatten(), reduction="sum")
    elif p.likelihood == "bernoulli":
        loss = F.binary_cross_entropy_with_logits(f, p.y.cpu(), reduction="sum")
    else:
        loss = ((f - p.y.cpu()) / options.get("noise_std", 1)).square().sum() / 2
    (slopes,) = torch.autograd.grad(loss, f)
    return (slopes[..., None] * J).flatten(1, -2).sum(dim=1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("likelihood", ["classification", "regression", "bernoulli"])
def test_gradients_on_a_subnet(device, likelihood, engine):
    p = convolutional(likelihood, device)
    found = per_example(p.model.train(), p.x, p.y, likelihood, p.indices, engine=engine)
    oracle.assert_matches(found, expected_gradients(p))


@pytest.mark.parametrize("memory_limit", [1, 2**30])
@pytest.mark.parametrize("shape", [(5,), (4, 5)], ids=["flat", "sequence"])
def test_whole_gradients_sum_to_that_of_the_batch(device, shape, memory_limit):
    p = problem(lambda: dense().model, shape, "classification", device)
    p.y.view(-1)[1] = -100
    found = per_example(p.model, p.x, p.y, "classification", memory_limit=memory_limit)
    oracle.assert_matches(found, expected_gradients(p))
    loss = F.cross_entropy(p.model(p.x).flatten(0, -2), p.y.flatten(), reduction="sum")
    total = torch.autograd.grad(loss, list(p.model.parameters()))
    oracle.assert_matches(found.sum(dim=0), nn.utils.parameters_to_vector(total))
    assert not found.requires_grad


@pytest.mark.parametrize("noise_std", [0.5, torch.tensor([0.5, 1, 2])], ids=["one", "per output"])
def test_gradients_with_a_noise(device, noise_std):
    p = dense("regression", device)
    found = per_example(p.model, p.x, p.y, "regression", p.indices, noise_std=noise_std)
    oracle.assert_matches(found, expected_gradients(p, noise_std=noise_std))


def test_clip_scales_only_the_long_rows(device):
    gradients = torch.tensor([[3.0, 4], [0.3, 0.4], [0, 0], [-3e30, 4e30]], device=device)
    expected = [[1.2, 1.6], [0.3, 0.4], [0, 0], [-1.2, 1.6]]
    oracle.assert_matches(clip(gradients, 2), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_clip_does_not_overflow_in_half_precision(device, dtype):
    clipped = clip(torch.full((1, 100), 6e4, dtype=dtype, device=device), 10)
    assert clipped.dtype == dtype
    oracle.assert_matches(clipped, torch.ones(1, 100), 1e-2)


def test_clip_per_tensor_keeps_the_whole_bound(device):
    gradients = normal(20, 9)
    clipped = clip(gradients.to(device), 2.5, per_tensor=SUBNET)
    for columns in TENSORS:
        own = gradients[:, columns]
        factors = (2.5 / math.sqrt(2) / own.norm(dim=1, keepdim=True)).clamp(max=1)
        oracle.assert_matches(clipped[:, columns], own * factors)


@pytest.mark.parametrize("examples", [1, 16])
def test_the_noise_is_added_once_to_the_clipped_sum(device, examples):
    gradients = normal(examples, 20000).to(device)
    clean = (3 * F.normalize(gradients)).sum(dim=0)
    oracle.assert_matches(noisy_sum(gradients, 3, 0), clean)
    noise = noisy_sum(gradients, 3, 0.5, seed=0) - clean
    assert noise.std().item() == pytest.approx(1.5, rel=0.02)
    assert noise.mean().abs() < 4 * 1.5 / math.sqrt(20000)


def test_the_noise_repeats_only_with_a_seed():
    def draw(**options):
        return noisy_sum(normal(2, 5), 1, 1, **options)

    assert torch.equal(draw(seed=3), draw(seed=3))
    assert not torch.equal(draw(seed=3), draw(seed=4))
    assert not torch.equal(draw(), draw())


def largest(row, columns, k):
    return sorted(columns, key=lambda column: -abs(row[column]))[:k]


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    st.lists(st.lists(st.integers(-3, 3), min_size=9, max_size=9), min_size=1, max_size=3),
    st.integers(1, 9),
)
def test_top_k_keeps_exactly_k_and_compress_loses_nothing(device, rows, k):
    gradients = torch.tensor(rows, dtype=torch.float32, device=device)
    mask, (kept, dropped) = top_k_mask(gradients, k), compress(gradients, k)
    for row, chosen in zip(rows, mask, strict=True):
        assert chosen.nonzero().flatten().tolist() == sorted(largest(row, range(9), k))
    assert torch.equal(kept, gradients * mask)
    assert torch.equal(kept + dropped, gradients)


@pytest.mark.parametrize(
    ("k", "shares"), [(1, (0, 1)), (3, (1, 2)), (2 / 3, (2, 4)), (1.0, (3, 6))]
)
def test_top_k_per_tensor_shares_k_by_size(device, k, shares):
    gradients = normal(4, 9)
    mask = top_k_mask(gradients.to(device), k, per_tensor=SUBNET)
    for row, chosen in zip(gradients, mask, strict=True):
        expected = largest(row, TENSORS[0], shares[0]) + largest(row, TENSORS[1], shares[1])
        assert chosen.nonzero().flatten().tolist() == sorted(expected)


TOOLS = {
    "clip": lambda gradients, **options: clip(gradients, 0.1, **options),
    "noisy_sum": lambda gradients, **options: noisy_sum(gradients, 0.1, 1, **options),
    "top_k_mask": lambda gradients, **options: top_k_mask(gradients, 2, **options),
    "compress": lambda gradients, **options: compress(gradients, 2, **options),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("per_tensor", [None, SUBNET], ids=["globally", "per tensor"])
def test_no_tool_changes_its_input(device, tool, per_tensor):
    gradients = normal(1, 9).to(device)
    TOOLS[tool](gradients, per_tensor=per_tensor)
    assert torch.equal(gradients.cpu(), normal(1, 9))


@pytest.mark.parametrize("tool", TOOLS)
def test_bad_gradients_are_refused(tool):
    gradients = normal(3, 9)
    with pytest.raises(sl.SubnetlapError, match=r"\(batch, S\)"):
        TOOLS[tool](gradients[0])
    with pytest.raises(sl.SubnetlapError, match="per_tensor"):
        TOOLS[tool](gradients[:, :8], per_tensor=SUBNET)
    gradients[2, 4] = math.nan
    with pytest.raises(sl.SubnetlapError, match="Row 2"):
        TOOLS[tool](gradients)
