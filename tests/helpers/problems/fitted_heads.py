"""One model with two heads, its likelihoods, and data for it."""

import torch

from tests.helpers.problems.heads import Detector
from tests.helpers.problems.posterior import normal

MODEL, BOTH = Detector(), {"label": "classification", "box": "regression"}


def sample(count, seed=0):
    x = normal(count, 4, seed=seed)
    with torch.no_grad():
        f, generator = MODEL(x), torch.Generator().manual_seed(seed)
    labels = torch.multinomial((f["label"] / 2).softmax(1), 1, generator=generator)[:, 0]
    return x, {"box": f["box"] + 0.1 * normal(count, 2, seed=seed + 99), "label": labels}
