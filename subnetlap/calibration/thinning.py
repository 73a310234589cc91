"""Keeping a sample of a large image's pixels, so that many images fit in calibration's memory."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..likelihoods.axes import squeezed
from ..likelihoods.links.classes import ClassLink
from ..model.layout import OutputLayout
from ..support.devices import CPU, send
from ..support.randomness import generator
from .measured import Measured

_SIDE = 64  # of the image that the kept pixels are laid out as


def thinned(part: Measured) -> Measured:
    """The same examples with at most 4,096 pixels each, if they are images that have classes."""
    layout = part.layout
    is_image = len(layout.shape) > 2 and len(squeezed(layout.position_shape)) > 1
    has_classes = isinstance(part.likelihood.link, ClassLink)
    if not (is_image and has_classes) or layout.positions <= _SIDE**2:
        return part
    counted = part.likelihood.labels.counted(part.y, layout).to(CPU)
    labels = part.observed.to(CPU)
    if labels.ndim == 3:
        labels = labels.argmax(dim=2)
    numbers = part.notes["number"].tolist()
    kept = torch.stack(
        [_pixels(*example) for example in zip(numbers, labels, counted, strict=True)]
    )
    notes = part.notes.copy()
    notes["targets"] = counted.gather(1, kept).sum(dim=1).numpy()
    smaller = _smaller(layout)
    columns = {name: _at(part.columns[name], kept) for name in ("y", "outputs", "spreads")}
    real = _at(part.columns["real"].flatten(1), kept)
    columns["real"] = real.view(len(real), *smaller.position_shape)
    return replace(part, columns={**part.columns, **columns}, notes=notes, layout=smaller)


def _at(values: Tensor, kept: Tensor) -> Tensor:
    """From (examples, positions, ...), each example's `kept` positions."""
    examples = torch.arange(len(values), device=values.device).unsqueeze(1)
    return values[examples, send(kept, values.device)]


def _pixels(number: int, labels: Tensor, counted: Tensor) -> Tensor:
    """A random choice among those that count, with one at least of each class that is present.

    So sets for each class still see every image that has the class, however small the object.
    """
    order = generator(number).permutation(len(labels))
    _, firsts = np.unique(labels.numpy()[order], return_index=True)
    priority = np.ones(len(order), dtype=np.int8)
    priority[firsts] = 0
    priority[~counted.numpy()[order]] = 2
    return torch.from_numpy(order[priority.argsort(kind="stable")[: _SIDE**2]])


def _smaller(layout: OutputLayout) -> OutputLayout:
    """With the class axis where it was, as the guarantees remember that."""
    shape = [_SIDE, _SIDE] + [1] * (len(layout.position_shape) - 2)
    if layout.axis:
        shape.insert(layout.axis - 1, layout.width)
    return OutputLayout(tuple(shape), layout.axis)
