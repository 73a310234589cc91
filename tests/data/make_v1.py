"""The problem behind posterior-v1-*.safetensors, and the code that wrote those files.

Every release must open them as they are, so `python -m tests.data.make_v1` replaces none.
"""

from pathlib import Path

import torch
from torch import nn

from tests.helpers.problems.posterior import Problem

OPTIONS = {
    "prior_precision": [0.5 + index / 8 for index in range(16)],
    "prior_mean": 0.125,
    "noise_std": 0.25,
    "temperature": 2.0,
}


def formula(*shape, start):
    """Sixteenths between −1 and 1, which have the same bits on every machine."""
    steps = torch.arange(start, start + torch.Size(shape).numel())
    return ((steps**2 * 7 + steps * 3) % 31 - 15).double().view(shape) / 16


def formula_problem(device="cpu"):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    for number, weight in enumerate(model.parameters()):
        weight.data = formula(*weight.shape, start=20 * number)
    model.register_buffer("steps", torch.tensor(3))
    # The last weight is whole, so `gram` stores factored rows as well as dense ones.
    indices = torch.tensor([9, 2, 25, 13, 0, 7, 14, 4, *range(16, 24)])
    x, y, x_new = formula(5, 3, start=3), formula(5, 2, start=11), formula(3, 3, start=21)
    return Problem(model.to(device), "regression", indices, x, y, x_new)


if __name__ == "__main__":
    for structure in "full", "diag", "gram":
        path = Path(__file__).with_name(f"posterior-v1-{structure}.safetensors")
        if not path.exists():
            formula_problem().fit(structure, **OPTIONS).save(path)
