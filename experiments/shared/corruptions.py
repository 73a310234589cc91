"""Shifts of images (batch, channels, h, w) with values in [0, 1]."""

import math
from functools import partial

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


def noisy(x: Tensor, deviation: float) -> Tensor:
    """Add Gaussian noise, the same in every run."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return (x + deviation * noise).clamp(0, 1)


def blurred(x: Tensor, pixels: float) -> Tensor:
    """Blur with a Gaussian filter of this deviation."""
    return torch.from_numpy(gaussian_filter(x.numpy(), sigma=pixels, axes=(2, 3)))


def moved(x: Tensor, pixels: int) -> Tensor:
    """Move the images right and down, on a black ground."""
    return F.pad(x, (pixels, -pixels, pixels, -pixels))


def faded(x: Tensor, contrast: float) -> Tensor:
    """Keep this share of each pixel's distance from its image's mean."""
    return x.mean(dim=(1, 2, 3), keepdim=True).lerp(x, contrast)


def brightened(x: Tensor, factor: float) -> Tensor:
    """Multiply the pixels, as a longer exposure would."""
    return (factor * x).clamp(max=1)


CORRUPTIONS = {
    "noise": partial(noisy, deviation=0.15),
    "blur": partial(blurred, pixels=1.5),
    "translation": partial(moved, pixels=4),
    "low contrast": partial(faded, contrast=0.3),
}
MILD_SHIFTS = {
    "5°": partial(rotated, degrees=5),
    "faint noise": partial(noisy, deviation=0.04),
    "slight blur": partial(blurred, pixels=0.5),
    "one pixel": partial(moved, pixels=1),
    "less contrast": partial(faded, contrast=0.7),
    "brighter": partial(brightened, factor=1.3),
}
