"""Reading the watched layers' inputs off a forward pass, in tensor code that can be traced."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.layout import OutputLayout
from ..support.devices import widen
from .products import Product
from .watched import Projections

_LARGEST = 1e18  # stands for a value that overflowed
# A channel's deviation is at least this share of its mean, which keeps it above the rounding.
_LEAST_DEVIATION = 0.03


class Activations(NamedTuple):
    """What the watched layers saw, with a row for each example or for each of its tokens.

    The leading axes are (examples, 1 or tokens), or one for all rows. A layer that the input did
    not reach has a huge summary, which is as unusual as can be, and an embedding of zeros.
    """

    summaries: Tensor  # (..., layers, summary width)
    embeddings: Tensor  # (..., embedding width): of the last layer's input

    def rows(self, which: Tensor | slice) -> "Activations":
        """What an index or a mask picks on the leading axes."""
        return Activations(self.summaries[which], self.embeddings[which])

    def flat(self) -> "Activations":
        """The same with one leading axis."""
        return Activations(self.summaries.flatten(0, -3), self.embeddings.flatten(0, -2))


class Watcher:
    """Sees the products of one pass. `weights` are the watched layers', in their order.

    `real` (examples, positions) is false at any padding.
    """

    def __init__(
        self, projections: Projections, weights: Sequence[Tensor], real: Tensor | None
    ) -> None:
        self.weights = weights
        self._projections = projections
        self._watched = projections.watched
        self._real = real
        self._summaries: list[Tensor | None] = [None] * len(weights)
        self._embedding: Tensor | None = None

    def see(self, product: Product) -> None:
        """Take note of one call of any layer."""
        for index, layer in enumerate(self._watched.layers):
            if self.weights[index] is not product.weight:
                continue
            vectors = vectors_of(product, layer.is_pooled, self._real)
            if vectors.shape[1] != layer.width:
                continue
            self._summaries[index] = self._projections(vectors, self._watched.summary_width)
            if index == len(self.weights) - 1:
                self._embedding = self._projections(vectors, self._watched.embedding_width)

    @property
    def has_seen_all(self) -> bool:
        """Whether the pass has called every watched layer."""
        return all(summary is not None for summary in self._summaries)

    def finish(self, outputs: Tensor, layout: OutputLayout) -> Activations:
        """What the pass showed of the examples that gave these outputs, on their device."""
        examples = outputs.shape[0]
        tokens = 1 if self._watched.layers[-1].is_pooled else token_count(layout)
        if self._embedding is None or self._embedding.shape[0] != examples * tokens:
            tokens = 1

        def by_example(vectors: Tensor | None, width: int, unreached: float) -> Tensor:
            if vectors is None or vectors.shape[0] != examples * tokens:
                return widen(outputs.new_zeros(examples, tokens, width)) + unreached
            finite = vectors.to(outputs.device).nan_to_num(_LARGEST).clamp(-_LARGEST, _LARGEST)
            return finite.reshape(examples, tokens, width)

        summaries = [
            by_example(each, self._watched.summary_width, _LARGEST) for each in self._summaries
        ]
        embeddings = by_example(self._embedding, self._watched.embedding_width, 0.0)
        return Activations(torch.stack(summaries, dim=2), embeddings)


def token_count(layout: OutputLayout) -> int:
    """How many tokens an example has, if its outputs are a vector for each; or else 1."""
    if len(layout.shape) != 2:
        return 1
    return layout.shape[0] if layout.axis is None else layout.positions


def vectors_of(product: Product, is_pooled: bool, real: Tensor | None) -> Tensor:
    """A layer's input as (rows, width), in float32 at least.

    Pooled, a row is an example's mean input, and for a convolution also its channels' deviations.
    """
    inputs = widen(product.inputs)
    if product.is_convolution:
        inputs = inputs.flatten(2).mT
    if not is_pooled or inputs.ndim < 3:
        return inputs.reshape(-1, inputs.shape[-1])
    inputs = inputs.flatten(1, -2)
    count: Tensor | int = inputs.shape[1]
    if real is not None and real.shape == inputs.shape[:2]:
        real = real.to(inputs.device)
        inputs = inputs.masked_fill(~real.unsqueeze(2), 0)
        count = real.to(inputs.dtype).sum(dim=1, keepdim=True).clamp(min=1)
    means = inputs.sum(dim=1) / count
    if not product.is_convolution:
        return means
    # Two plain sums are several times as quick as torch's variance.
    squares = torch.linalg.vector_norm(inputs, dim=1).square() / count
    variances = squares - (1 - _LEAST_DEVIATION**2) * means.square()
    return torch.cat([means, variances.clamp(min=1e-30).sqrt()], dim=1)
