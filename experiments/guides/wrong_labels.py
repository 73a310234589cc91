"""docs/guides/wrong-labels.md, as `python -m experiments.guides.wrong_labels --data FOLDER`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import command, datasets


def follow(options: argparse.Namespace) -> Figure:
    """Find the wrong labels in a training set, and the examples behind a mistake."""
    folder: Path = options.data
    size, epochs = (100, 40) if options.quick else (4000, 40)

    known, other = datasets.fashion_mnist(folder)
    x, right = known.rows(slice(size))
    is_wrong = torch.rand(size) < 0.05
    y = torch.where(is_wrong, (right + torch.randint(1, 10, (size,))) % 10, right)

    model = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 128), nn.ReLU())
    model.append(nn.Linear(128, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1 / size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(size).split(100):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
        schedule.step()

    laplace = sl.fit(model, (x, y), "classification", structure="kron")
    on_itself = laplace.influence((x, y))
    loss = nn.functional.cross_entropy(model(x), y, reduction="none")
    for name, score in {"influence": on_itself, "loss": loss}.items():
        found = is_wrong[score.topk(size // 10).indices].sum()
        print(f"{name:9} finds {found} of {is_wrong.sum()} wrong labels in its top tenth")

    test = other.rows(slice(1000))
    losses = nn.functional.cross_entropy(model(test.x), test.y, reduction="none")
    mistakes = test.rows(losses.topk(20).indices)
    scores = laplace.influence((x, y), queries=mistakes)  # (20, size)
    culprits = scores.topk(5, largest=False).indices
    print(f"{is_wrong[culprits[:, 0]].float().mean():.0%} of the first culprits have a wrong label")

    figure, axes = command.panels(4, 6, (9, 7))
    for row, shown in enumerate(culprits[:4]):
        images = [mistakes.x[row], *x[shown]]
        titles = [f"test, class {mistakes.y[row]}", *(f"labelled {label}" for label in y[shown])]
        for ax, image, title in zip(axes[6 * row :], images, titles, strict=False):
            ax.imshow(image[0], cmap="gray_r")
            ax.set(title=title, xticks=[], yticks=[])
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    runner.run("guide-wrong-labels", follow, command.FASHION, arguments)


if __name__ == "__main__":
    main()
