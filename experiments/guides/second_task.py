"""docs/guides/second-task.md, as `python -m experiments.guides.second_task --data FOLDER`."""

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import command, datasets


def follow(options: argparse.Namespace) -> Figure:
    """Learn clothes that lie on their side, and keep the upright ones without their data."""
    folder: Path = options.data
    size, epochs = (75, 15) if options.quick else (4000, 10)

    known, test = datasets.fashion_mnist(folder)
    upright = known.rows(slice(size))
    x, y = known.rows(slice(size, 2 * size))
    sideways = x.mT, y

    def train(model, x, y, penalty):
        optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).split(100):
                optimiser.zero_grad()
                loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
                (loss + penalty(model) / len(y)).backward()
                optimiser.step()
            schedule.step()
        return model

    def prior(model):
        return sum(weight.square().sum() for weight in model.parameters()) / 2

    model = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 64), nn.Tanh())
    model.append(nn.Linear(64, 10))
    train(model, *upright, prior)

    networks = {"first task alone": model}
    networks["no penalty"] = train(copy.deepcopy(model), *sideways, prior)
    for structure in "diag", "kron":
        laplace = sl.fit(model, upright, "classification", structure=structure)
        for temperature in 1, 0.1, 0.01:
            penalty = laplace.replace(temperature=temperature).penalty
            network = train(copy.deepcopy(model), *sideways, penalty)
            networks[f"{structure} at {temperature}"] = network

    figure, (ax,) = command.panels(1, 1, (5, 4))
    for name, network in networks.items():
        hits = [network(x).argmax(dim=1) == test.y for x in (test.x, test.x.mT)]
        first, second = (each.float().mean() for each in hits)
        print(f"{name:16} upright {first:.1%}, sideways {second:.1%}")
        ax.scatter(first, second, label=name)
    ax.set(xlabel="accuracy on upright images", ylabel="accuracy on sideways images")
    ax.legend()
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    runner.run("guide-second-task", follow, command.FASHION, arguments)


if __name__ == "__main__":
    main()
