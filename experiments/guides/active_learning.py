"""docs/guides/active-learning.md: `python -m experiments.guides.active_learning --data FOLDER`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import datasets


def follow(options: argparse.Namespace) -> Figure:
    """Which poses of a robot arm to measure next."""
    folder: Path = options.data
    batch, steps = (8, 10) if options.quick else (100, 400)

    table = datasets.read_table(folder / "standard/kin8nm/data/data.txt", columns=9).float()
    table = (table - table.mean(dim=0)) / table.std(dim=0)
    pool, test = table[torch.randperm(len(table))].tensor_split([len(table) * 4 // 5])
    x, hidden_labels = pool[:, :8], pool[:, 8:]

    def train(x, y):
        model = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU())
        model.append(nn.Linear(32, 1))
        optimiser = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=0.3 / len(x))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            optimiser.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimiser.step()
            schedule.step()
        return model

    def rmse(model):
        return nn.functional.mse_loss(model(test[:, :8]), test[:, 8:]).sqrt().item()

    is_labelled = torch.arange(len(x)) < batch
    data = x[is_labelled], hidden_labels[is_labelled]
    model = train(*data)
    errors = [rmse(model)]
    for _ in range(3):
        laplace = sl.fit(model, data, "regression").tune()
        left = (~is_labelled).nonzero()[:, 0]
        picks = left[laplace.choose(x[left], batch)]
        is_labelled[picks] = True  # here you would send x[picks] to be measured
        data = x[is_labelled], hidden_labels[is_labelled]
        model = train(*data)
        errors.append(rmse(model))

    at_random = train(x[: 4 * batch], hidden_labels[: 4 * batch])
    print(f"RMSE with {len(data[0])} labels: {errors[-1]:.3f} chosen, {rmse(at_random):.3f} random")

    laplace = sl.fit(model, data, "regression").tune()
    left = (~is_labelled).nonzero()[:, 0]
    bent = x[x[:, 2] > 1]
    aimed = left[laplace.choose(x[left], batch, targets=bent)]
    print(f"The third joint's mean in the aimed picks: {x[aimed, 2].mean():.2f}")

    figure = Figure(figsize=(4.5, 3.5), layout="constrained")
    ax = figure.subplots()
    ax.plot(batch * torch.arange(1, 5), errors, marker="o")
    ax.set(xlabel="labels", ylabel="test RMSE")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    data = "experiments/data/UCI_for_sharing in github.com/cambridge-mlg/DUN"
    runner.run("guide-active-learning", follow, data, arguments)


if __name__ == "__main__":
    main()
