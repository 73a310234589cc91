"""Small float64 problems in laplace-torch's conventions."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def conv_net(outputs=3):
    """With a frozen tensor between trainable ones, which shifts laplace-torch's indices."""
    layers = [nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 4), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(4, outputs)).double()
    model[0].bias.requires_grad_(False)
    return model


def token_net(outputs=3):
    """(batch, 2, 4) -> (batch, 2, outputs), each position depending on both."""
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh(), nn.Linear(4, outputs)).double()
    model[0].bias.requires_grad_(False)
    return model


def inputs(examples=7):
    return torch.randn(examples, 2, 4, dtype=torch.float64)


def loader(x, y):
    return DataLoader(TensorDataset(x, y), batch_size=4, generator=torch.Generator())


def shuffled_indices(model, count=15):
    return torch.randperm(sum(w.numel() for w in model.parameters() if w.requires_grad))[:count]
