"""What a pass shows of an input, with one row for each number in `Prediction.novelty`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batch
from ..likelihoods.base import FoldedLikelihood
from ..model.layout import OutputLayout, real_positions
from ..support.devices import CPU

_TINY = 1e-300
ROW_FIELDS = ("log_spreads", "layers", "outputs", "classes")  # of `NoveltyFeatures`


class NoveltyFeatures(NamedTuple):
    """All that a score may read of n examples or positions. Its real numbers are in float64."""

    log_spreads: Tensor  # (n, 2): of the outputs' variance, under the weak and the reference prior
    layers: Tensor  # (n, L, 2), as `InputScores.of_layers`; L is 0 without input factors
    outputs: Tensor  # (n, m): what the link reads from the outputs themselves
    classes: Tensor  # (n,): the predicted ones, or zeros
    has_variances: bool = True  # if not, `log_spreads` are 0, or NaN where the outputs are
    distances: Tensor | None = None  # (n or fewer, layers + 1), as `Reference` gives them
    # (n,): each row's place among the distances, where several share one, as pixels do
    owners: Tensor | None = None

    @classmethod
    def of(
        cls,
        likelihood: FoldedLikelihood,
        layout: OutputLayout,
        f: Tensor,
        spreads: Tensor,
        layers: Tensor | None = None,
        distances: Tensor | None = None,
    ) -> "NoveltyFeatures":
        """Gather the features of folded outputs f. Any `distances` take the place of `layers`.

        `spreads` (2 or none, batch, positions, ...) are under the weak and the reference prior.
        `distances` are (batch, 1 or tokens, layers + 1).
        """
        has_variances = spreads.shape[0] > 0
        if not has_variances:
            undefined = torch.zeros_like(f).masked_fill(f.isnan(), torch.nan)
            log_spreads = _per_novelty(undefined.sum(dim=2, keepdim=True), layout).expand(-1, 2)
        else:
            log_spreads = _log_traces(spreads, layout)
        has_own = distances is None or is_flat(layout) or distances.shape[1] == layout.positions
        classes, outputs = likelihood.link.output_features(f if has_own else f[:, :1])
        if not has_own:  # no score reads the outputs of positions that share their distances
            classes = torch.zeros_like(classes).expand(-1, f.shape[1])
            outputs = torch.zeros_like(outputs).expand(-1, f.shape[1], -1)
        if is_flat(layout) and layout.positions > 1:
            classes = torch.zeros_like(classes[:, 0])  # no one class stands for the example
        if layers is None or not layers.shape[1] or distances is not None:
            layers = log_spreads.new_zeros(log_spreads.shape[0], 0, 2)
        outputs = _per_novelty(outputs, layout)
        features = cls(log_spreads, layers, outputs, classes.flatten(), has_variances)
        if distances is None:
            return features

        rows = distances.flatten(0, 1)
        if has_own:
            return features._replace(distances=rows)
        places = torch.arange(rows.shape[0], device=f.device)
        sharers = layout.positions // distances.shape[1]
        owners = places.unsqueeze(1).expand(-1, sharers).flatten()
        return features._replace(distances=rows, owners=owners)

    @classmethod
    def joined(cls, parts: Sequence["NoveltyFeatures"]) -> "NoveltyFeatures":
        """The rows of one part after those of another."""
        columns: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in ROW_FIELDS
        }
        features = parts[0]._replace(**columns)
        tables = [part.distances for part in parts if part.distances is not None]
        if not tables:
            return features
        distances = torch.cat(tables)
        if all(part.owners is None for part in parts):
            return features._replace(distances=distances)
        places = torch.arange(len(distances), device=distances.device)
        by_part = places.split([len(table) for table in tables])
        owners = [part.for_each_row(own) for part, own in zip(parts, by_part, strict=True)]
        return features._replace(distances=distances, owners=torch.cat(owners))

    @property
    def has_classes(self) -> bool:
        """Whether the outputs stand for classes, and not for real targets."""
        return self.outputs.shape[1] > 0

    @property
    def has_layers(self) -> bool:
        """Whether any layer's inputs were compared with its Kronecker factor."""
        return self.layers.shape[1] > 0

    def rows(self, which: Tensor) -> "NoveltyFeatures":
        """The rows that an index or a mask picks."""
        picked = self._replace(**{name: getattr(self, name)[which] for name in ROW_FIELDS})
        if self.distances is None:
            return picked
        if self.owners is None:
            return picked._replace(distances=self.distances[which])
        places, owners = self.owners[which].unique(return_inverse=True)
        return picked._replace(distances=self.distances[places], owners=owners)

    def for_each_row(self, values: Tensor) -> Tensor:
        """From values for each row of the distances, to those for each of the n rows."""
        return values if self.owners is None else values[self.owners]


def is_flat(layout: OutputLayout) -> bool:
    """Whether an example has one novelty, and not one at each position."""
    return len(layout.shape) <= 1


def real_rows(batch: Batch, layout: OutputLayout) -> Tensor:
    """Booleans on the CPU, shaped like the batch's `Prediction.novelty`, and false at padding."""
    if is_flat(layout):
        return torch.ones(len(batch), dtype=torch.bool, device=CPU)
    real = real_positions(batch, layout)
    if real is None:
        return torch.ones(len(batch), *layout.position_shape, dtype=torch.bool, device=CPU)
    return real


def as_field(novelty: Tensor, layout: OutputLayout) -> Tensor:
    """Give one novelty for each row, (n,), the shape of `Prediction.novelty`."""
    return novelty if is_flat(layout) else novelty.view(-1, *layout.position_shape)


def share_of_prior(spread: Tensor, prior_spread: Tensor, layout: OutputLayout) -> Tensor:
    """The novelty before calibration, (n,): the log of the share of the prior's variance left."""
    log_spreads = _log_traces(torch.stack([spread, prior_spread]), layout)
    return log_spreads[:, 0] - log_spreads[:, 1]


def _log_traces(spreads: Tensor, layout: OutputLayout) -> Tensor:
    """(R, batch, positions, g, g or 1) -> (n, R)."""
    if spreads.shape[4] == 1:
        traces = spreads[..., 0].sum(dim=3)
    else:
        traces = spreads.diagonal(dim1=3, dim2=4).sum(dim=3)
    logs = _per_novelty(traces.movedim(0, 2), layout).clamp(min=_TINY).log()
    return logs.clamp(min=math.log(_TINY))  # ONNX rounds the first bound to float32, and so to 0


def _per_novelty(values: Tensor, layout: OutputLayout) -> Tensor:
    """(batch, positions, m) -> (n, m)."""
    return values.mean(dim=1) if is_flat(layout) else values.flatten(0, 1)
