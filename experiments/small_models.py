"""Classifiers so small that the posterior over all their weights, or many of them, is cheap."""

from torch import nn


def deep_conv() -> nn.Module:
    """5,206 weights, 210 in the last layer: (batch, 1, 28, 28) -> (batch, 10)."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64, 20),
        nn.ReLU(),
        nn.Linear(20, 10),
    )


def wide_conv() -> nn.Module:
    """21,114 weights, 490 in the last layer: (batch, 1, 28, 28) -> (batch, 10)."""
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 48),
        nn.ReLU(),
        nn.Linear(48, 10),
    )


def tanh_mlp() -> nn.Module:
    """196-24-24-10 on halved images, 5,578 weights: (batch, 1, 28, 28) -> (batch, 10)."""
    return nn.Sequential(
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(196, 24),
        nn.Tanh(),
        nn.Linear(24, 24),
        nn.Tanh(),
        nn.Linear(24, 10),
    )


def digits_mlp() -> nn.Module:
    """64-64-32-10 with 6,570 weights: (batch, 1, 8, 8) -> (batch, 10)."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )
