"""Which layers are watched, and the fixed projections that keep their summaries short."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..support.buffers import Constants
from ..support.devices import CPU
from ..support.randomness import signs

_SEED = 2  # of the projections; saved files depend on it
_WIDEST = 1024  # of a projection's rows, which bounds its memory


class WatchedLayer(NamedTuple):
    """A Linear or a convolution, whose input gives one vector for each example or token."""

    position: int  # of its weight in `model.parameters()`
    width: int  # of that vector
    is_pooled: bool  # over the pixels or tokens of each example


@dataclass(frozen=True)
class WatchedLayers:
    """The layers whose inputs novelty reads, in the order of their calls."""

    layers: tuple[WatchedLayer, ...]
    summary_width: int
    embedding_width: int

    def saved(self) -> dict[str, object]:
        """Its entry in a file's header."""
        return {**vars(self), "layers": [layer._asdict() for layer in self.layers]}

    @classmethod
    def restore(cls, entry: dict[str, Any], weight_count: int) -> Self:
        """Read what `saved` gave. A KeyError says that it does not fit the model."""
        layers = tuple(WatchedLayer(**layer) for layer in entry["layers"])
        watched = cls(layers, entry["summary_width"], entry["embedding_width"])
        widest = max(watched.summary_width, watched.embedding_width)
        if max(layer.position for layer in layers) >= weight_count or widest > _WIDEST:
            raise KeyError("layers")
        return watched


class Projections(Constants):
    """Brings the layers' vectors to one width: by random signs if they are wider, or else zeros."""

    beside_float64: ClassVar[bool] = False

    def __init__(self, watched: WatchedLayers, device: torch.device) -> None:
        super().__init__()
        self.watched = watched
        shapes = {(layer.width, watched.summary_width) for layer in watched.layers}
        shapes.add((watched.layers[-1].width, watched.embedding_width))
        for width, columns in sorted(shapes):
            rows = min(width, _WIDEST)
            if width > columns:
                self.keep(**{f"signs_{rows}_{columns}": _signs(rows, columns).to(device)})
            if width > _WIDEST:
                self.keep(**{f"flips_{width}": _signs(1, width).to(device)})

    def forward(self, vectors: Tensor, columns: int) -> Tensor:
        """(n, width) -> a new tensor (n, columns), with about the same distances between rows."""
        if vectors.shape[1] > _WIDEST:
            vectors = self._folded(vectors)
        width = vectors.shape[1]
        if width <= columns:
            return pad(vectors, (0, columns - width))
        matrix = getattr(self, f"signs_{width}_{columns}")
        return vectors @ matrix.to(vectors.device, vectors.dtype) / math.sqrt(columns)

    def _folded(self, vectors: Tensor) -> Tensor:
        """A count sketch: the sum of the vectors' segments, after flipping signs at random."""
        width = vectors.shape[1]
        flips = getattr(self, f"flips_{width}").to(vectors.device, vectors.dtype)
        segments = pad(vectors * flips, (0, -width % _WIDEST)).unflatten(1, (-1, _WIDEST))
        return segments.sum(dim=1)


@lru_cache(maxsize=16)
def _signs(width: int, columns: int) -> Tensor:
    return signs(_SEED, 0, (width, columns), CPU).float()
