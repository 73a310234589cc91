"""Shifts of images (batch, channels, h, w) with values in [0, 1]."""

import math

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn import functional as F


def rotated(x: Tensor, degrees: float) -> Tensor:
    """Turn the images about their centre, bilinearly, on a black ground."""
    if not degrees:
        return x
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    turn = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).expand(len(x), 2, 3)
    grid = F.affine_grid(turn, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


def noisy(x: Tensor) -> Tensor:
    """Add Gaussian noise, the same in every run."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return (x + 0.15 * noise).clamp(0, 1)


def blurred(x: Tensor) -> Tensor:
    """Blur with a Gaussian filter."""
    return torch.from_numpy(gaussian_filter(x.numpy(), sigma=1.5, axes=(2, 3)))


def moved(x: Tensor) -> Tensor:
    """Move the images four pixels right and down, on a black ground."""
    return F.pad(x, (4, -4, 4, -4))


def faded(x: Tensor) -> Tensor:
    """Keep three tenths of each pixel's distance from its image's mean."""
    return x.mean(dim=(1, 2, 3), keepdim=True).lerp(x, 0.3)


CORRUPTIONS = {"noise": noisy, "blur": blurred, "translation": moved, "low contrast": faded}
