"""docs/guides/tabular.md, as `python -m experiments.guides.tabular --data FOLDER`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

import subnetlap as sl
from experiments.guides import runner
from experiments.shared import datasets


def follow(options: argparse.Namespace) -> Figure:
    """Intervals for the strength of concrete, from a DataFrame."""
    folder: Path = options.data
    steps = 100 if options.quick else 2000

    features = ["cement", "slag", "ash", "water", "plasticiser", "gravel", "sand", "age"]
    table = datasets.read_table(folder / "standard/concrete/data/data.txt", columns=9)
    frame = pd.DataFrame(table.numpy(), columns=[*features, "strength"])
    frame = frame.sample(frac=1, random_state=torch.initial_seed())
    parts = frame.iloc[:-430], frame.iloc[-430:-200], frame.iloc[-200:]
    train, validation, test = ((part[features], part["strength"]) for part in parts)

    class Strength(nn.Module):
        def __init__(self, x, y):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 50), nn.ReLU(), nn.Linear(50, 1))
            self.register_buffer("centre", x.mean(dim=0))
            self.register_buffer("spread", x.std(dim=0))
            self.level, self.unit = float(y.mean()), float(y.std())

        def forward(self, x):
            return self.level + self.unit * self.net((x - self.centre) / self.spread)[:, 0]

    x, y = (torch.tensor(part.to_numpy(), dtype=torch.float32) for part in train)
    model = Strength(x, y)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        ((model(x) - y) / model.unit).square().mean().backward()
        optimiser.step()

    laplace = sl.fit(model, train, "regression").calibrate(validation)
    report = laplace.evaluate(test)
    print(report)

    mixes = test[0].iloc[:2]
    mixes = pd.concat([mixes, mixes.assign(age=730), mixes.assign(water=300)])
    prediction = laplace.predict(mixes)
    low, high = prediction.interval(0.9, conformal=True)
    answers = {"mean": prediction.mean, "low": low, "high": high, "p": prediction.novelty_p_value}
    print(mixes[["water", "age"]].assign(**answers).to_string(float_format="%.2f"))
    return report.plot()


def main(arguments: Sequence[str] | None = None) -> None:
    data = "experiments/data/UCI_for_sharing in github.com/cambridge-mlg/DUN"
    runner.run("guide-tabular", follow, data, arguments)


if __name__ == "__main__":
    main()
