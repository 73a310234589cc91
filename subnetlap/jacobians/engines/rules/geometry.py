"""Which inputs a convolution reads at each position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import torch.nn.functional as F
from torch import Tensor

from ....model.interceptor import Kwargs


@dataclass(frozen=True)
class Geometry:
    """A convolution's options, with a number for each spatial axis."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]  # padding
    groups: int

    @classmethod
    def of(cls, arguments: Kwargs, kernel: Sequence[int]) -> "Geometry":
        """Read the options from a call's arguments, in any form that torch takes."""

        def per_axis(value: int | Sequence[int]) -> list[int]:
            values = [value] if isinstance(value, int) else list(value)
            return values * (len(kernel) // len(values))

        dilation = per_axis(arguments.get("dilation", 1))
        padding = arguments.get("padding", 0)
        if padding == "same":
            padding = [d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True)]
        before = per_axis(0 if padding == "valid" else padding)
        stride = per_axis(arguments.get("stride", 1))
        return cls(kernel, stride, dilation, before, arguments.get("groups", 1))

    def windows(self, images: Tensor, grid: Sequence[int]) -> Tensor:
        """A view (N, channels, *grid, *kernel) of what each output reads of the padded images."""
        extents = [d * (k - 1) + 1 for d, k in zip(self.dilation, self.kernel, strict=True)]
        pads: list[int] = []
        for axis, extent in enumerate(extents):
            needed = (grid[axis] - 1) * self.stride[axis] + extent
            after = max(0, needed - self.before[axis] - images.shape[2 + axis])
            pads = [self.before[axis], after, *pads]
        view = F.pad(images, pads) if any(pads) else images
        for axis, extent in enumerate(extents):
            view = view.unfold(2 + axis, extent, self.stride[axis]).narrow(2 + axis, 0, grid[axis])
        return view[_every(self.dilation)]

    def transposed_windows(self, images: Tensor, grid: Sequence[int]) -> Tensor:
        """`windows` for a transposed convolution, which reads its inputs spread out by zeros."""
        sizes = [(n - 1) * s + 1 for n, s in zip(images.shape[2:], self.stride, strict=True)]
        spread = images.new_zeros(*images.shape[:2], *sizes)
        spread[_every(self.stride)] = images
        axes = zip(self.dilation, self.kernel, self.before, strict=True)
        plain = replace(self, stride=[1] * len(sizes), before=[d * (k - 1) - p for d, k, p in axes])
        return plain.windows(spread, grid).flip(list(range(-len(sizes), 0)))


def _every(steps: Sequence[int]) -> tuple[EllipsisType | slice, ...]:
    """An index that strides along the last axes."""
    return (..., *(slice(None, None, step) for step in steps))
