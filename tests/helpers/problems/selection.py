"""Problems for the selectors that read data, and a greedy search by brute force."""

import torch
from torch import nn

from tests.helpers import oracle


def problem(likelihood="classification", positions=(), examples=20, inputs=4, hidden=6):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 3)).double()
    x = 2 * torch.randn(examples, *positions, inputs, dtype=torch.float64)
    y = {
        "classification": torch.randint(3, (examples, *positions)),
        "regression": torch.randn(examples, *positions, 3, dtype=torch.float64),
        "bernoulli": torch.randint(2, (examples, *positions, 3)).double(),
    }[likelihood]
    return model, x, y


def batches(x, y, size=7):
    return list(zip(x.split(size), y.split(size), strict=True))


def everything(model):
    return torch.arange(sum(weight.numel() for weight in model.parameters()))


def curvature_and_rows(model, x, likelihood, noise_std=1.0):
    """The whole GGN (P, P), and the Jacobian's rows (n, P) with logits centred."""
    J, f = oracle.jacobian(model, x, everything(model))
    rows = J - J.mean(dim=-2, keepdim=True) if likelihood == "classification" else J
    return oracle.ggn(J, f, likelihood, noise_std), rows.flatten(0, -2)


def variance(curvature, rows, indices, prior=1.0):
    precision = curvature[indices][:, indices] + prior * torch.eye(len(indices))
    own = rows[:, indices]
    return float((own.T * torch.linalg.solve(precision, own.T)).sum())


def brute_force(curvature, rows, count, prior=1.0):
    chosen = []
    for _ in range(count):
        left = [j for j in range(len(curvature)) if j not in chosen]
        chosen.append(max(left, key=lambda j: variance(curvature, rows, [*chosen, j], prior)))
    return sorted(chosen)
