"""The greedy choice of labels, by a dense inverse for each candidate at each step."""

import torch


def greedy(precision, pool, n, targets=None):
    """Each pick most lowers the summed variance of the `targets`' rows, (examples, k, S).

    A label adds RᵀR to the precision, for its rows R in the `pool`.
    """
    targets = (pool if targets is None else targets).flatten(0, 1)
    picks = []
    for _ in range(n):
        after = precision + pool.mT @ pool
        left = (torch.linalg.inv(after) * (targets.T @ targets)).sum(dim=(1, 2))
        left[picks] = torch.inf
        picks.append(int(left.argmin()))
        precision = after[picks[-1]]
    return picks


def gap_rows(J, logits, precision, real=None):
    """The rows of labels and of targets, for J (examples, positions, C, S) and its logits.

    A target's have the variance (1 − margin)², summed over its `real` positions.
    """
    probs, classes = logits.softmax(dim=2).topk(2, dim=2)
    first, second = probs.unbind(dim=2)
    real = torch.ones_like(first) if real is None else real
    pairs = J.gather(2, classes[..., None].expand(-1, -1, -1, J.shape[3]))
    curvatures = real * first * second / (first + second)
    rows = (pairs[:, :, 0] - pairs[:, :, 1]) * curvatures.sqrt()[..., None]
    variances = (rows @ torch.linalg.inv(precision) * rows).sum(dim=(1, 2))
    doubts = (real * (1 - (first - second)) ** 2).sum(dim=1)
    return rows, rows * (doubts / variances).sqrt()[:, None, None]
