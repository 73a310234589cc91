"""The reductions over a few classes at many positions have torch's own values."""

import pytest
import torch

from subnetlap.cpu.few_classes import log_softmax, two_largest


@pytest.mark.parametrize("shape", [(4000, 3), (4000, 1, 3), (2, 2000, 3)])
@pytest.mark.parametrize("classes_first", [False, True])
def test_in_any_layout(shape, classes_first):
    logits = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits[..., 0] = -torch.inf
    if classes_first:
        logits = logits.mT.contiguous().mT
    found = log_softmax(logits)
    assert found.stride(-1) > 1
    torch.testing.assert_close(found, logits.log_softmax(dim=-1))
    assert torch.equal(torch.cat(two_largest(logits), dim=-1), logits.topk(2).values)
