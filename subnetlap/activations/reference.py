"""How far activations are from the training data's. Saved calibrations depend on these formulas."""

import torch
from torch import Tensor

from ..support.buffers import Constants
from ..support.devices import to_float64
from ..support.pieces import in_pieces
from .watched import Projections, WatchedLayers
from .watcher import Activations

_SHRINKAGE = 0.01  # of a layer's covariance, towards a multiple of the identity
_NEIGHBOURS = 5
_EMBEDDING_SHRINKAGE = 2.0  # so large that only the strongest directions are damped
_NEAREST = 1e-4  # square distance, so that a repeated input does not seem extreme


class Reference(Constants):
    """The training data's activations, as tensor code that measures distances from them.

    `moments` and `embeddings` are those of `ActivationStatistics`.
    """

    means: Tensor  # (layers, 1, summary width)
    whiteners: Tensor  # (layers, summary width, summary width)
    embedding_whitener: Tensor  # (embedding width, embedding width)
    directions: Tensor  # (k, embedding width), of length 1

    def __init__(self, watched: WatchedLayers, moments: Tensor, embeddings: Tensor) -> None:
        super().__init__()
        self.projections = Projections(watched, moments.device)
        means, whiteners = _means_and_whiteners(watched, moments)
        self.keep(means=means.unsqueeze(1), whiteners=whiteners)
        self.keep(embedding_whitener=_embedding_whitener(embeddings))
        self.keep(directions=self._directions(embeddings))

    def forward(self, activations: Activations) -> Tensor:
        """The log distances (examples, 1 or tokens, layers + 1), in float64.

        Each layer's is the Mahalanobis distance of its summary. The last is the mean of those to
        the five nearest training embeddings, by direction (Sun et al., 2022).
        """
        rows = activations.flat()
        row_elements = 16 * (self.directions.shape[0] + 2 * self.means.numel())
        distances = in_pieces(self._of_rows, row_elements, rows.summaries, rows.embeddings)
        return distances.unflatten(0, activations.embeddings.shape[:2])

    def _of_rows(self, summaries: Tensor, embeddings: Tensor) -> Tensor:
        centred = to_float64(summaries).to(self.means.device).transpose(0, 1) - self.means
        by_layer = (centred @ self.whiteners).square().sum(dim=2).log1p().T

        cosines = self._directions(embeddings) @ self.directions.T
        count = min(_NEIGHBOURS, self.directions.shape[0])
        squares = 2 - 2 * cosines.topk(count, dim=1).values
        to_neighbours = (squares.clamp(min=0) + _NEAREST).log().mean(dim=1, keepdim=True) / 2
        return torch.cat([by_layer, to_neighbours], dim=1)

    def _directions(self, embeddings: Tensor) -> Tensor:
        whitened = to_float64(embeddings).to(self.means.device) @ self.embedding_whitener
        # A floor, and no small term, which ONNX's optimiser would drop as a zero.
        return whitened / whitened.square().sum(dim=1, keepdim=True).clamp(min=1e-30).sqrt()


def _means_and_whiteners(watched: WatchedLayers, moments: Tensor) -> tuple[Tensor, Tensor]:
    moments = moments / moments[:, -1:, -1:]
    means = moments[:, -1, :-1]
    covariances = moments[:, :-1, :-1] - means.unsqueeze(2) * means.unsqueeze(1)

    # Layers narrower than the summaries end in zeros, which tell nothing of their scale.
    widths = means.new_tensor([layer.width for layer in watched.layers])
    totals = covariances.diagonal(dim1=1, dim2=2).sum(dim=1)
    floors = _SHRINKAGE * totals / widths.clamp(max=watched.summary_width)
    floors = floors + 1e-9 * means.square().sum(dim=1) + 1e-30  # above the sums' rounding
    values, vectors = torch.linalg.eigh(covariances)
    deviations = (values.clamp(min=0) + floors.unsqueeze(1)).sqrt()
    return means, vectors / deviations.unsqueeze(1)


def _embedding_whitener(embeddings: Tensor) -> Tensor:
    """The strongest directions only tell the known classes apart, and would drown all others."""
    rows = to_float64(embeddings)
    second_moment = rows.T @ rows / len(rows)
    floor = _EMBEDDING_SHRINKAGE * second_moment.diagonal().mean() + 1e-30
    values, vectors = torch.linalg.eigh(second_moment)
    return vectors / (values.clamp(min=0) + floor).sqrt()
