"""Float32 models and batches that are large enough for the CPU's shortcuts."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers.zoo import randomise_norms, seeded

EXAMPLES = 600


class Wide(nn.Module):
    """Maps that shrink below the kernel, under a choice of what follows the first layers."""

    def __init__(self, middle, **options):
        super().__init__()
        self.middle = middle
        self.first = nn.Sequential(nn.Conv2d(2, 32, 3, 2, 1), nn.BatchNorm2d(32, 0.1), nn.Tanh())
        self.second = nn.Sequential(
            nn.Conv2d(32, 32, 3, **options), nn.BatchNorm2d(32, affine=False), nn.Tanh()
        )
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.middle(self, self.first(x)).mean(dim=(2, 3)))


MIDDLES = {
    "plain": lambda model, h: model.second(h),
    "in place": lambda model, h: model.second[0](h).mul_(2).tanh_(),
    "two sizes": lambda model, h: model.second(model.second(h)[..., 1:]),
    "view": lambda model, h: model.second(h).view(len(h), -1).view(h.shape),
    "checkpoint": lambda model, h: checkpoint(model.second, h, use_reentrant=False),
}


def wide_problem(middle="plain", size=(5, 6), **options):
    with seeded(0):
        model = Wide(MIDDLES[middle], **options)
        randomise_norms(model)
        return model, torch.randn(EXAMPLES, 2, *size)
