"""The structures by name. A new one is one more line in `STRUCTURES`."""

from collections.abc import Sequence

import torch

from ..subnet import TensorPart
from . import diag, full, gram, kron
from .base import Structure

STRUCTURES: dict[str, type[Structure]] = {
    "full": full.Full,
    "diag": diag.Diag,
    "gram": gram.Gram,
    "kron": kron.Kron,
}


def require_room(name: str, size: int, device: torch.device, examples: int) -> None:
    """Refuse a structure that cannot fit. `name` may be "auto", and `examples` 0 if unknown."""
    _kind(name, size, examples).require_room(size, device, examples)


def new_structure(
    name: str, parts: Sequence[TensorPart], device: torch.device, examples: int
) -> Structure:
    """An empty structure. "auto" is exact, in data space until the rows outnumber the weights."""
    size = sum(part.count for part in parts)
    require_room(name, size, device, examples)
    if name == "auto" and examples <= size:
        return gram.Gram(parts, device, may_switch=True)
    return _kind(name, size, examples)(parts, device)


def _kind(name: str, size: int, examples: int) -> type[Structure]:
    if name == "auto":
        return gram.Gram if examples <= size else full.Full
    return STRUCTURES[name]
