"""Gradients, and predictions without one example, from dense Jacobians in float64."""

import torch

from tests.helpers import oracle


def gradients(J, f, y, likelihood, noise_std=1.0):
    """Of each example's NLL, (examples, S)."""
    if likelihood == "classification":
        slope = f.softmax(dim=-1) - torch.nn.functional.one_hot(y, f.shape[-1])
    else:
        slope = f.sigmoid() - y if likelihood == "bernoulli" else (f - y) / noise_std**2
    return (slope.unsqueeze(-1) * J).reshape(len(f), -1, J.shape[-1]).sum(dim=1)


def left_out(J, f, y, likelihood, prior=1.0, noise_std=1.0, temperature=1.0):
    """Each example's mean, and its flat outputs' covariance, under the others' own precision."""
    shares = [oracle.ggn(*each, likelihood, noise_std) for each in zip(J, f, strict=True)]
    shares = torch.stack(shares) / temperature
    without = shares.sum(dim=0) - shares + prior * torch.eye(J.shape[-1], dtype=torch.float64)
    slopes = gradients(J, f, y, likelihood, noise_std) / temperature
    J = J.reshape(len(f), -1, J.shape[-1])
    steps = torch.linalg.solve(without, slopes.unsqueeze(2))
    return f + (J @ steps).view_as(f), J @ torch.linalg.solve(without, J.mT)
