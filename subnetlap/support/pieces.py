"""Bounding the working memory of tensor code that treats each row alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ELEMENTS = 2**23


def slices(rows: int, width: int, device: torch.device) -> list[slice]:
    """Cut `rows` of this `width` into few enough at once for several copies to stay in a cache."""
    step = max(1, (2**18 if device.type == "cpu" else 2**22) // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def in_pieces(function: Callable[..., Any], row_elements: int, *tensors: Tensor | None) -> Any:
    """Compute `function(*tensors)` a few rows at a time, and join the results.

    It gives a tensor or a tuple, with the rows on axis 0, and needs `row_elements` for each row.
    A traced program takes all rows at once, as a loop would fix their number.
    """
    step = max(1, _ELEMENTS // max(1, row_elements))
    first = tensors[0]
    if first is None or torch.compiler.is_compiling() or first.shape[0] <= step:
        return function(*tensors)
    pieces = []
    for start in range(0, len(first), step):
        cut = [None if tensor is None else tensor[start : start + step] for tensor in tensors]
        pieces.append(function(*cut))
    if isinstance(pieces[0], Tensor):
        return torch.cat(pieces)
    results = zip(*pieces, strict=True)
    return tuple(None if parts[0] is None else torch.cat(parts) for parts in results)
