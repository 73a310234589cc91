"""Classes that are unit Gaussians, so that the right probabilities are known for any shares."""

from functools import cache

import torch
from torch import nn

import subnetlap as sl

CENTRES = 1.5 * torch.eye(3, 6)


def draw(count, shares=(1, 1, 1), seed=0, noise=1.0):
    """Inputs (count, 6) and labels. As many classes take part as there are `shares`."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.multinomial(torch.tensor(shares).float(), count, True, generator=generator)
    return CENTRES[y] + noise * torch.randn(count, 6, generator=generator), y


def true_probs(x, shares=(1, 1, 1), noise=1.0):
    """Bayes' rule, (count, classes)."""
    distances = torch.cdist(x, CENTRES[: len(shares)]).square()
    return (torch.tensor(shares).log() - distances / (2 * noise**2)).softmax(dim=1)


def best_model(weight=CENTRES):
    """Two layers that give the true logits for equal shares."""
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, len(weight), bias=False))
    model.load_state_dict({"0.weight": torch.eye(6), "1.weight": weight})
    return model.eval()


@cache
def calibrated():
    """The default posterior of the `best_model`, calibrated on 900 examples."""
    laplace = sl.fit(best_model(), [draw(300, seed=1)], "classification")
    return laplace.calibrate([draw(900, seed=2)])
